"""The wrapper for `add_timestep`."""

from typing import Any

import numpy as np
from gymnasium import Space, spaces

from envfactory.config.sensors import DEFAULT_SENSOR_NAME
from envfactory.core.batch import Step
from envfactory.core.errors import OptionError
from envfactory.utils import trees
from envfactory.utils.array_ops import concatenate_arrays
from envfactory.utils.tensors import upload_array
from envfactory.utils.trees import Tree
from envfactory.wrappers.base import Wrapper

TIMESTEP_KEY = "timestep"


class Timestep(Wrapper):
    """Adds the agent steps since the last reset: as the last element of a 1-D Box, or else as an entry of a Dict."""

    def __init__(self, input_space: Space, env_count: int) -> None:
        self._step_counts = np.zeros((env_count, 1), np.int64)
        self._appends_to_vector = isinstance(input_space, spaces.Box) and len(input_space.shape) == 1
        self._device: str | None = None
        self._is_dict = isinstance(input_space, spaces.Dict)
        super().__init__(self._make_output_space(input_space))

    def _make_output_space(self, input_space: Space) -> Space:
        if isinstance(input_space, spaces.Box) and self._appends_to_vector:
            dtype = np.result_type(input_space.low, np.float32)
            low = np.array([*input_space.low, 0], dtype)
            high = np.array([*input_space.high, np.inf], dtype)
            return spaces.Box(low, high, dtype=dtype.type)
        if isinstance(input_space, spaces.Dict) and TIMESTEP_KEY in input_space.spaces:
            raise OptionError(f"add_timestep would overwrite the observation's own {TIMESTEP_KEY!r} entry.")
        timestep_space = spaces.Box(0, np.inf, (1,))
        return trees.tree_to_space(self.combine_trees(trees.space_to_tree(input_space), timestep_space))

    def combine_trees(self, obs_tree: Tree, timestep: Tree) -> Tree:
        """Return a tree with the structure of this wrapper's output. A 1-D observation is the one leaf `timestep`."""
        if self._appends_to_vector:
            return timestep
        if self._is_dict:
            return {**obs_tree, TIMESTEP_KEY: timestep}
        return {DEFAULT_SENSOR_NAME: obs_tree, TIMESTEP_KEY: timestep}

    def move_to_device(self, device: str) -> None:
        self._device = device

    def on_reset(self, rows: np.ndarray, obs: Tree, new_episode: np.ndarray) -> Tree:
        self._step_counts[rows] = 0
        return self._add_timestep(rows, obs)

    def on_step(self, rows: np.ndarray, step: Step) -> None:
        self._step_counts[rows] += 1
        step.obs = self._add_timestep(rows, step.obs)

    def get_state(self, row: int) -> dict[str, Any]:
        return {TIMESTEP_KEY: self._step_counts.item(row)}

    def set_state(self, rows: np.ndarray, state: dict[str, Any]) -> None:
        self._step_counts[rows] = state[TIMESTEP_KEY]

    def _add_timestep(self, rows: np.ndarray, obs: Tree) -> Tree:
        timesteps = self._step_counts[rows].astype(np.float32)
        if self._device:
            timesteps = upload_array(timesteps, self._device)
        if self._appends_to_vector:
            return concatenate_arrays((obs, timesteps), 1)
        return self.combine_trees(obs, timesteps)
