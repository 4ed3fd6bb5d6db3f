"""The wrapper that keeps what `reward_fn` and `termination_fn` need from before a step."""

from typing import Any

import numpy as np
from gymnasium import Space

from envfactory.core.batch import Step
from envfactory.core.batch_features import BatchFeatures
from envfactory.tasks.step_view import StepFields, StepView
from envfactory.utils import trees
from envfactory.utils.trees import Tree
from envfactory.wrappers.base import Wrapper

_OBS_KEY = "simulator_obs"


class StepHistory(Wrapper):
    """Keeps copies of the simulator's observations and actions, which later wrappers and envs may modify in place."""

    def __init__(self, observation_space: Space, features: BatchFeatures, env_count: int) -> None:
        super().__init__(observation_space)
        self._env_count = env_count
        self._fields = StepFields(features)
        self._latest_obs = trees.allocate_tree(observation_space, env_count)
        # These two have the rows of the current step.
        self._previous_obs: Tree = None
        self._actions: Tree = None

    def make_view(self, rows: np.ndarray, step: Step, positions: slice) -> StepView:
        """Return the argument of a user's function for `positions` of the current step."""
        return StepView(rows, positions, self._previous_obs, self._actions, step, self._fields)

    def before_step(self, rows: np.ndarray, actions: Tree) -> Tree:
        self._actions = trees.copy_leaves(actions)
        return actions

    def on_reset(self, rows: np.ndarray, obs: Tree, new_episode: np.ndarray) -> Tree:
        trees.put_rows(self._latest_obs, rows, obs)
        return obs

    def on_step(self, rows: np.ndarray, step: Step) -> None:
        if len(rows) == self._env_count:
            self._previous_obs = self._latest_obs
            self._latest_obs = trees.copy_leaves(step.obs)
        else:
            self._previous_obs = trees.copy_rows(self._latest_obs, rows)
            trees.put_rows(self._latest_obs, rows, step.obs)

    def undo_step(self, rows: np.ndarray) -> None:
        trees.put_rows(self._latest_obs, rows, self._previous_obs)

    def move_to_device(self, device: str) -> None:
        self._latest_obs = trees.upload_tree(self._latest_obs, device)

    def get_state(self, row: int) -> dict[str, Any]:
        return {_OBS_KEY: trees.copy_rows(self._latest_obs, slice(row, row + 1))}

    def set_state(self, rows: np.ndarray, state: dict[str, Any]) -> None:
        trees.put_rows(self._latest_obs, rows, state[_OBS_KEY])
