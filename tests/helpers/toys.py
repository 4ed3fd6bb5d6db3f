"""Minimal envs with predictable results, and with faults that a test can inject."""

import os
import signal
import time

import gymnasium
import numpy as np
from gymnasium import spaces


class Counter(gymnasium.Env):
    """Observes [step count, last action, a random tag of the episode]. Each step has reward 1."""

    observation_space = spaces.Box(0, 1e9, (3,), np.float64)
    action_space = spaces.Discrete(5)

    def __init__(self, length=3):
        self.length = length

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.steps = 0
        self.tag = self.np_random.integers(10**9)
        self.options = options
        return np.array([0, 0, self.tag], float), {"began": True}

    def step(self, action):
        self.steps += 1
        obs = np.array([self.steps, action, self.tag], float)
        return obs, 1.0, self.steps >= self.length, False, {"n": self.steps}

    def add(self, a, b=0):
        return self.length + a + b

    def pid(self):
        return os.getpid()


class Faulty(Counter):
    """Actions 0 and 1 step normally, 2 raises, 3 kills the process and 4 sleeps for `pause` seconds."""

    def __init__(self, length=1000, fails_in=None, start_up=0, pause=1000):
        super().__init__(length)
        self.fails_in = fails_in
        self.pause = pause
        time.sleep(start_up)
        if fails_in == "constructor":
            raise KeyError("broken constructor")

    def reset(self, *, seed=None, options=None):
        if self.fails_in == "reset":
            raise KeyError("broken reset")
        return super().reset(seed=seed, options=options)

    def step(self, action):
        if action == 2 or self.fails_in == "step":
            raise KeyError("broken step")
        if action == 3:
            os.kill(os.getpid(), signal.SIGKILL)
        if action == 4:
            time.sleep(self.pause)
        return super().step(action)


class Sampler(gymnasium.Env):
    """Observes random values of any space, ends at random, and asserts that its actions are valid."""

    def __init__(self, space, action_space=None):
        self.observation_space = space
        self.action_space = action_space or spaces.Discrete(2)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        return self._sample_observation(), {}

    def step(self, action):
        assert self.action_space.contains(action)
        terminated, truncated = self.np_random.random(2) < 0.15
        return self._sample_observation(), self.np_random.normal(), bool(terminated), bool(truncated), {}

    def _sample_observation(self):
        self.observation_space.seed(int(self.np_random.integers(10**9)))
        return self.observation_space.sample()


class VariableInfoEnv(Counter):
    """Returns infos whose keys, types and shapes differ from env to env and from step to step."""

    def step(self, action):
        obs, reward, terminated, truncated, _ = super().step(action)
        infos = [{"x": 0}, {"x": 0.75, "deep": {"a": 1}}, {"deep": {"b": "text"}}, {"v": np.ones(2)}, {"v": np.ones(3)}]
        return obs, reward, terminated, truncated, infos[action]


class RunningSum:
    """A stateful transform."""

    total = 0.0

    def __call__(self, obs):
        self.total += obs[1]
        return obs + self.total


def prepare_running_sum(space):
    return RunningSum(), space


NESTED_SPACE = spaces.Dict(
    pose=spaces.Tuple((spaces.Box(-1, 1, (2, 3)), spaces.Discrete(4, start=-1))),
    flags=spaces.Dict(on=spaces.MultiBinary(3), dials=spaces.MultiDiscrete([2, 5])),
)
VARIABLE_SIZE_SPACE = spaces.Dict(
    word=spaces.Text(8),
    items=spaces.Sequence(spaces.Box(0, 1, (2,))),
    either=spaces.OneOf((spaces.Discrete(3), spaces.Box(0, 1, (2,)))),
    graph=spaces.Graph(spaces.Box(0, 1, (2,)), spaces.Discrete(3)),
    level=spaces.Discrete(3),
)
