"""Two plug-in simulators of one task: `Walk` creates Python envs, and `FastWalk` steps all its envs in NumPy.

An agent on a line gets reward 1 for reaching the right end, and 0 for reaching the left end.
"""

from typing import ClassVar

import gymnasium
import numpy as np
from gymnasium import spaces

import envfactory
from envfactory import Batch, Simulator, Start, Step

TIME_LIMIT = 50
OBSERVATION_SPACE = spaces.Box(-1, 1, (1,))
ACTION_SPACE = spaces.Discrete(2)


class WalkEnv(gymnasium.Env):
    observation_space = OBSERVATION_SPACE
    action_space = ACTION_SPACE

    def __init__(self, stride):
        self.stride = stride

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.position = self.np_random.uniform(-0.5, 0.5)
        return np.float32([self.position]), {}

    def step(self, action):
        self.position = np.clip(self.position + self.stride * (2 * action - 1), -1, 1)
        return np.float32([self.position]), float(self.position == 1), abs(self.position) == 1, False, {}


class Walk(Simulator):
    defaults: ClassVar = {"stride": 0.1}  # The settings that env_specific_kwargs accepts.

    @classmethod
    def scenarios(cls):
        return ["Line"]

    def make_env(self, rank):
        env = WalkEnv(self.kwargs["stride"])
        return env if self.options.max_episode_steps else gymnasium.wrappers.TimeLimit(env, TIME_LIMIT)


class WalkBatch(Batch):
    observation_space = OBSERVATION_SPACE
    action_space = ACTION_SPACE

    def __init__(self, seeds, stride, time_limit):
        self.stride = stride
        self.time_limit = time_limit
        # One random generator per row, so that results do not depend on sharding.
        self.rngs = [np.random.default_rng(seed) for seed in seeds]
        self.positions = np.zeros(len(seeds))
        self.step_counts = np.zeros(len(seeds), int)

    def reset(self, rows, seeds, options):
        for index, row in enumerate(rows):
            if seeds and seeds[index] is not None:
                self.rngs[row] = np.random.default_rng(seeds[index])
            self.positions[row] = self.rngs[row].uniform(-0.5, 0.5)
            self.step_counts[row] = 0
        return Start(np.float32(self.positions[rows, None]), {})

    def advance(self, rows, actions):
        positions = np.clip(self.positions[rows] + self.stride * (2 * actions - 1), -1, 1)
        self.positions[rows] = positions
        self.step_counts[rows] += 1
        reward = np.float64(positions == 1)
        terminated = abs(positions) == 1
        truncated = self.step_counts[rows] >= self.time_limit
        return Step(np.float32(positions[:, None]), reward, terminated, truncated, {})


class FastWalk(Walk):
    def make_batch(self, ranks, seeds, threads):
        time_limit = np.inf if self.options.max_episode_steps else TIME_LIMIT
        return WalkBatch(seeds, self.kwargs["stride"], time_limit)


if __name__ == "__main__":
    envfactory.register("Walk", Walk)
    envfactory.register("FastWalk", FastWalk)
    for env_id in ("Walk_Line", "FastWalk_Line"):
        envfactory.testing.check_simulator(env_id)
        with envfactory.vectorized(env_id, seed=0, num_envs=4, backend="process") as envs:
            envs.reset()
            success_count = sum(envs.step(envs.action_space.sample())[1].sum() for _ in range(500))
        print(f"{env_id} conforms, and a random policy succeeded {success_count:.0f} times")
