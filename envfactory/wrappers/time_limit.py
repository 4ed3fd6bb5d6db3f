"""The wrapper for `max_episode_steps`."""

from typing import Any

import numpy as np
from gymnasium import Space

from envfactory.core.batch import Step
from envfactory.utils.tensors import match_device
from envfactory.utils.trees import Tree
from envfactory.wrappers.base import Wrapper

TIME_LIMIT_ATTRIBUTE = "_max_episode_steps"
"""The attribute in which Gymnasium's `TimeLimit` keeps its limit, in simulator steps."""
_STEP_COUNT_KEY = "game_steps"
_LIMIT_KEY = "time_limit"


class TimeLimit(Wrapper):
    """Truncates an episode after `limit` agent steps. On Atari, the count spans all lives."""

    def __init__(self, observation_space: Space, env_count: int, limit: int) -> None:
        super().__init__(observation_space)
        self._default_limit = limit
        self.limits = np.full(env_count, float(limit))
        """The limit of each env, in agent steps. `set_attr` may change it."""
        self._step_counts = np.zeros(env_count, np.int64)

    def on_reset(self, rows: np.ndarray, obs: Tree, new_episode: np.ndarray) -> Tree:
        self._step_counts[rows[new_episode]] = 0
        return obs

    def on_step(self, rows: np.ndarray, step: Step) -> None:
        if len(rows) == len(self._step_counts):  # avoids the cost of index arrays
            self._step_counts += 1
            has_reached_limit = self._step_counts >= self.limits
        else:
            self._step_counts[rows] += 1
            has_reached_limit = self._step_counts[rows] >= self.limits[rows]
        step.truncated = step.truncated | match_device(has_reached_limit, step.truncated)

    def undo_step(self, rows: np.ndarray) -> None:
        self._step_counts[rows] -= 1

    def get_state(self, row: int) -> dict[str, Any]:
        state = {_STEP_COUNT_KEY: self._step_counts.item(row)}
        if self.limits[row] != self._default_limit:
            state[_LIMIT_KEY] = self.limits.item(row)
        return state

    def set_state(self, rows: np.ndarray, state: dict[str, Any]) -> None:
        self._step_counts[rows] = state[_STEP_COUNT_KEY]
        self.limits[rows] = state.get(_LIMIT_KEY, self._default_limit)
