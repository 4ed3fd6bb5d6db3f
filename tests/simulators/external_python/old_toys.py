"""Envs with gym's old API, for Python 3.8."""

import collections
import ctypes
import os
import random
import sys
import time
import types

import gym
import numpy as np
from gym import spaces


class Walk(gym.Env):
    """Takes random steps, and draws from the same random generator when it renders."""

    metadata = {"render.modes": ["rgb_array"], "video.frames_per_second": 10}  # noqa: RUF012
    observation_space = spaces.Box(-np.inf, np.inf, (2,), np.float32)
    action_space = spaces.Box(-1, 1, (2,), np.float32)

    def __init__(self, length=100, result=None):
        self.length = length
        self.result = result
        self.shared_info = {"seen": []}
        self.gravity = np.zeros(2)
        self.seed()

    def seed(self, seed=None):
        self.np_random = np.random.RandomState(seed)

    def reset(self):
        self.steps = 0
        self.position = self.np_random.rand(2)
        return self.position

    def step(self, action):
        self.steps += 1
        self.position += action + self.np_random.rand(2) + self.gravity
        info = {"steps": self.steps, "dtype": action.dtype.name}
        return self.result or (self.position, np.float32(self.steps), self.steps >= self.length, info)

    def render(self, mode="human"):
        assert mode == "rgb_array"
        return np.full((32, 48, 3), self.np_random.randint(200), np.uint8)

    def add_numbers(self, a, b=0):
        return a + b

    def get_pid(self):
        return os.getpid()


class FaultyWalk(Walk):
    """`action[0]` selects a failure: 1 raises, 2 aborts, 3 blocks indefinitely, and 4 sleeps for 2 s."""

    def step(self, action):
        print("noise")
        os.write(1, b"\0" * 100)
        if action[0] == 1:
            return self.divide_by_zero()
        if action[0] == 2:
            os.abort()
        if action[0] == 3:
            print("stuck", file=sys.stderr, flush=True)
            ctypes.PyDLL(None).sleep(1000)  # Holds the GIL.
        if action[0] == 4:
            time.sleep(2)
        return super().step(action)

    def divide_by_zero(self):
        return 1 / 0


class NestedSpacesEnv(gym.Env):
    """Observes its action. Its observation has the same structure as (observation, info)."""

    observation_space = action_space = spaces.Tuple(
        [
            spaces.Discrete(3, start=-1),
            spaces.Dict(
                collections.OrderedDict(
                    z=spaces.MultiBinary(2), a=spaces.MultiDiscrete([2, 5]), m=spaces.Box(0, 9, (2, 2), np.uint8)
                )
            ),
        ]
    )

    def reset(self):
        return 0, {"z": [0, 1], "a": (1, 4), "m": np.ones((2, 2), int)}

    def step(self, action):
        return action, 0, False, {"object": self, "nested": collections.OrderedDict(flag=np.bool_(True))}


class SharedStateWalk(Walk):
    """Ignores the keywords of `reset`, reuses one info dict, and shares `config` with all other instances."""

    config = types.SimpleNamespace(level=0)

    def reset(self, **_):
        return super().reset()

    def step(self, action):
        return (*super().step(action)[:3], self.shared_info)


class GlobalRngWalk(Walk):
    """Draws from the global generators in its constructor, `reset`, `step` and `render`."""

    def __init__(self):
        super().__init__(length=3)
        self.offset = np.random.normal()

    def reset(self):
        return super().reset() + self.draw_noise()

    def step(self, action):
        observation, *outcome = super().step(action)
        return (observation + self.draw_noise(), *outcome)

    def render(self, mode="human"):
        self.draw_noise()
        return super().render(mode)

    def draw_noise(self):
        return self.offset + np.array([np.random.normal(), random.random()])


class NoiseWrapper(gym.ObservationWrapper):
    def seed(self, seed=None):
        self.noise = np.random.RandomState(seed)
        self.env.no_such_method(seed)  # Raises AttributeError, as `seed` does on newer envs.

    def observation(self, obs):
        return obs + self.noise.rand()


def make_noisy_cartpole():
    return NoiseWrapper(NoiseWrapper(gym.make("CartPole-v1")))


def make_shared_state_walk(limit=3):
    return gym.wrappers.TimeLimit(SharedStateWalk(), limit)


def get_singleton_env(env=Walk()):  # noqa: B008
    return env


def make_double_reward_walk(**settings):
    return gym.wrappers.TransformReward(gym.make("Walk-v0", **settings), lambda reward: 2 * reward)


def make_custom_space_env():
    env = Walk()
    env.observation_space = gym.Space()
    return env


def import_missing_package():
    import no_such_engine  # noqa: F401


gym.register("Walk-v0", entry_point=Walk, max_episode_steps=5)
