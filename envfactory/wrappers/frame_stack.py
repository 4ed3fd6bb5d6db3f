"""The wrapper for `frame_stack` and `frame_stack_axis`."""

from collections.abc import Collection
from typing import Any

import numpy as np
from gymnasium import Space, spaces
from gymnasium.vector.utils import batch_space

from envfactory.config.memory import check_observation_memory
from envfactory.core.batch import Step
from envfactory.core.errors import OptionError
from envfactory.utils import trees
from envfactory.utils.array_ops import concatenate_arrays
from envfactory.utils.trees import Tree
from envfactory.wrappers.base import Wrapper

_FRAMES_KEY = "frames"
_MAX_IMAGE_CHANNELS = 4


class FrameStack(Wrapper):
    """Stacks recent observations, oldest first. An episode's first observation fills the stack.

    Args:
        input_space: The space of one observation.
        env_count: The number of envs.
        stack_size: The number of observations in a stack.
        keys: The entries of a Dict observation to stack. None stacks the whole observation.
        axis: The axis of one observation along which to concatenate. None adds a leading axis, as scalars always do.
    """

    def __init__(
        self, input_space: Space, env_count: int, stack_size: int, keys: Collection[str] | None, axis: int | None
    ) -> None:
        self._env_count = env_count
        self._stack_size = stack_size
        self._keys = keys
        input_spaces = trees.space_to_tree(input_space)
        frame_spaces = self._select_entries(input_spaces)
        frame_space = trees.tree_to_space(frame_spaces)
        if not trees.has_fixed_size(frame_space):
            raise OptionError(f"frame_stack needs observations of a fixed size, not {input_space}.")
        check_observation_memory(frame_space, env_count, stack_size)
        self._axes = trees.map_leaves(lambda space: _get_batch_axis(space, axis), frame_spaces)
        """For each leaf, the axis of a batch along which frames are concatenated, or None for a new axis."""
        stack_spaces = trees.map_leaves(self._make_stack_space, frame_spaces, self._axes)
        self._stacks = trees.allocate_tree(trees.tree_to_space(stack_spaces), env_count)
        super().__init__(trees.tree_to_space({**input_spaces, **stack_spaces} if keys else stack_spaces))

    def _make_stack_space(self, frame_space: Space, batch_axis: int | None) -> Space:
        space: Any = batch_space(frame_space, self._stack_size)  # It is a Box unless `frame_space` is Discrete.
        if batch_axis is None:
            return space
        low = np.concatenate(space.low, batch_axis - 1)
        high = np.concatenate(space.high, batch_axis - 1)
        return spaces.Box(low, high, dtype=space.dtype.type)

    def on_reset(self, rows: np.ndarray, obs: Tree, new_episode: np.ndarray) -> Tree:
        def fill_stack(frame: Any, axis: int | None) -> Any:
            if axis is None:
                return frame[:, None]  # `put_rows` broadcasts it.
            return concatenate_arrays([frame] * self._stack_size, axis)

        first_frames = trees.take_rows(self._select_entries(obs), new_episode)
        trees.put_rows(self._stacks, rows[new_episode], trees.map_leaves(fill_stack, first_frames, self._axes))
        return self._push_frames(rows, obs)

    def on_step(self, rows: np.ndarray, step: Step) -> None:
        step.obs = self._push_frames(rows, step.obs)

    def move_to_device(self, device: str) -> None:
        self._stacks = trees.upload_tree(self._stacks, device)

    def get_state(self, row: int) -> dict[str, Any]:
        return {_FRAMES_KEY: trees.copy_rows(self._stacks, slice(row, row + 1))}

    def set_state(self, rows: np.ndarray, state: dict[str, Any]) -> None:
        trees.put_rows(self._stacks, rows, state[_FRAMES_KEY])

    def _select_entries(self, tree: Tree) -> Tree:
        return {key: tree[key] for key in self._keys} if self._keys else tree

    def _push_frames(self, rows: np.ndarray, obs: Tree) -> Tree:
        is_full_batch = len(rows) == self._env_count
        index = slice(None) if is_full_batch else rows

        def shift_stack(stack: Any, frame: Any, axis: int | None) -> Any:
            if axis is None:
                return concatenate_arrays((trees.take_rows(stack[:, 1:], index), frame[:, None]), 1)
            return _append_frame(trees.take_rows(stack, index), frame, axis)

        stacks = trees.map_leaves(shift_stack, self._stacks, self._select_entries(obs), self._axes)
        if is_full_batch:
            self._stacks = stacks  # No copy is needed, since the executor copies the observations for the user.
        else:
            trees.put_rows(self._stacks, rows, stacks)
        return {**obs, **stacks} if self._keys else stacks


def _get_batch_axis(frame_space: Any, axis: int | None) -> int | None:
    """Return the axis of a batch that corresponds to `axis` of `frame_space`, or None for a new axis."""
    dimension_count = len(frame_space.shape)
    if axis is None or not dimension_count:
        return None
    if not -dimension_count <= axis < dimension_count:
        raise OptionError(
            f"frame_stack_axis={axis} is out of range for an observation of shape {frame_space.shape}. Every array "
            "has the axes 0 and -1."
        )
    return 1 + axis % dimension_count


def _append_frame(stack: Any, frame: Any, axis: int) -> Any:
    """Return a copy of `stack` with the oldest frame removed from the start of `axis`, and `frame` at its end."""
    size = frame.shape[axis]
    if type(stack) is np.ndarray and 1 < axis == stack.ndim - 1 and size <= _MAX_IMAGE_CHANNELS:
        # NumPy would copy a few channels per inner loop. One flat shift and a copy per channel are 10 times faster.
        new_stack = np.empty(stack.shape, stack.dtype)
        new_stack.reshape(-1)[:-size] = stack.reshape(-1)[size:]
        for channel in range(-size, 0):
            new_stack[..., channel] = frame[..., channel]
        return new_stack
    newer_frames = stack[(slice(None),) * axis + (slice(size, None),)]
    return concatenate_arrays((newer_frames, frame), axis)
