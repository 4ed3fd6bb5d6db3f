"""The batch of ale-py envs, which reports lost lives and continues an episode after one."""

from typing import Any

import numpy as np

from envfactory.core.batch import Start, Step
from envfactory.single_env.env_batch import EnvBatch
from envfactory.utils.trees import Tree


class AleBatch(EnvBatch):
    """An `EnvBatch` of `AtariGame` envs, whose lives and reset rewards it reads below the user's wrappers."""

    def __init__(self, *args: Any) -> None:
        super().__init__(*args)
        self._reads_base_envs = True

    def advance(self, rows: np.ndarray, actions: Tree) -> Step:
        step = super().advance(rows, actions)
        envs = [self._base_envs[row] for row in rows.tolist()]
        step.life_lost = np.array([env.life_lost for env in envs])
        raw_rewards = step.reward if step.score is None else step.score
        step.score = raw_rewards + [env.pending_reset_reward for env in envs]
        for env in envs:
            env.pending_reset_reward = 0.0
        return step

    def resume(self, rows: np.ndarray) -> Start:
        envs = [self._base_envs[row] for row in rows.tolist()]
        for env in envs:
            env.continue_episode = True
        try:
            start = self.reset(rows, None, None)
            start.new_episode = np.array([not env.continue_episode for env in envs])
            start.score = np.array([env.resume_reward for env in envs])
        finally:
            for env in envs:
                env.continue_episode = False
        return start
