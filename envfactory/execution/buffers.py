"""The arrays through which shards pass their results to the main process, in shared memory where possible."""

import functools
import math
import mmap
import os
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple, TypeVar

import numpy as np

from envfactory.core.agents import get_reward_shape
from envfactory.core.transition import ALL_ROWS, NO_ROWS, Transition
from envfactory.execution.executor import BatchSpec
from envfactory.utils import system, trees
from envfactory.utils.trees import Tree

Arrays = TypeVar("Arrays")


class SharedFile(NamedTuple):
    """The in-memory file that holds the buffers of all shards."""

    descriptor: int
    num_envs: int


@dataclass
class StepBuffers:
    """The latest transition, with a row per env. Each shard writes its rows, and the main process copies them."""

    obs: Tree
    final_obs: Tree
    reward: np.ndarray
    score: np.ndarray
    busy_seconds: np.ndarray
    """The first row of each shard holds the total duration of that shard's steps."""
    terminated: np.ndarray
    truncated: np.ndarray
    episode_over: np.ndarray
    skipped: np.ndarray
    """True where the action was not applied."""

    @classmethod
    def create(cls, spec: BatchSpec, num_envs: int, allocate: Callable[..., np.ndarray] = np.zeros) -> "StepBuffers":
        """Create buffers for the envs of `spec`. `allocate(shape, dtype)` provides each array."""
        space = spec.observation_space
        shape = (num_envs,)
        reward_shape = (num_envs, *get_reward_shape(spec.agents))
        return cls(
            obs=trees.allocate_tree(space, num_envs, allocate),
            final_obs=trees.allocate_tree(space, num_envs, allocate),
            reward=allocate(reward_shape, np.float64),
            score=allocate(reward_shape, np.float64),
            busy_seconds=allocate(shape, np.float64),
            terminated=allocate(shape, bool),
            truncated=allocate(shape, bool),
            episode_over=allocate(shape, bool),
            skipped=allocate(shape, bool),
        )

    @classmethod
    def map_shared_file(cls, spec: BatchSpec, file: SharedFile) -> "StepBuffers":
        """Create buffers that are backed by `file`. The first process to call this sets the file's size."""
        return map_shared_arrays(file.descriptor, functools.partial(cls.create, spec, file.num_envs))

    def get_view(self, rows: slice) -> "StepBuffers":
        """Return buffers that share the memory of `rows`."""
        return StepBuffers(**trees.take_rows(vars(self), rows))

    def write_transition(self, ids: np.ndarray | None, transition: Transition) -> None:
        """Store the arrays of `transition` in the rows `ids`, or in all rows if `ids` is None."""
        rows = ALL_ROWS if ids is None else ids
        trees.put_rows(self.obs, rows, transition.obs)
        self.reward[rows] = transition.reward
        self.score[rows] = transition.score
        self.terminated[rows] = transition.terminated
        self.truncated[rows] = transition.truncated
        if transition.episode_over is not None:
            self.episode_over[rows] = transition.episode_over
        elif trees.any_true(self.episode_over):
            self.episode_over[rows] = False
        if transition.stepped is not None:
            self.skipped[rows] = ~transition.stepped
        elif trees.any_true(self.skipped):
            self.skipped[rows] = False
        if transition.final_obs is not None:
            ended_rows = transition.ended if ids is None else ids[transition.ended]
            trees.put_rows(self.final_obs, ended_rows, transition.final_obs)

    def read_transition(self, ids: np.ndarray | None, same_step: bool, obs: Tree = None) -> Transition:
        """Return the transition of the rows `ids`, without the infos and clips, which the shards' replies hold.

        Args:
            ids: The rows to read, or None for all.
            same_step: Whether the autoreset mode is `SAME_STEP`, in which `final_obs` is read too.
            obs: If `ids` is None, a copy of the observations that has been made already.
        """
        if ids is None:
            transition = Transition(
                trees.copy_tree(self.obs) if obs is None else obs,
                self.reward.copy(),
                self.terminated.copy(),
                self.truncated.copy(),
                self.score,
                [],
                NO_ROWS,
            )
            episode_over = self.episode_over
            skipped = self.skipped
        else:
            obs = trees.copy_rows(self.obs, ids)
            transition = Transition(
                obs, self.reward[ids], self.terminated[ids], self.truncated[ids], self.score[ids], [], NO_ROWS
            )
            episode_over = self.episode_over[ids]
            skipped = self.skipped[ids]
        if trees.any_true(transition.terminated) or trees.any_true(transition.truncated):
            transition.ended = (transition.terminated | transition.truncated).nonzero()[0]
            if same_step:
                ended_rows = transition.ended if ids is None else ids[transition.ended]
                transition.final_obs = trees.copy_rows(self.final_obs, ended_rows)
        if trees.any_true(episode_over):
            transition.episode_over = episode_over.copy()
        if trees.any_true(skipped):
            transition.stepped = ~skipped
        return transition

    def export_arrays(self) -> dict[str, Tree]:
        """Return a copy of the arrays for `restore_arrays`. It has `final_obs` only if an episode has ended."""
        any_ended = (self.terminated | self.truncated).any()
        return {name: trees.copy_tree(tree) for name, tree in vars(self).items() if any_ended or name != "final_obs"}

    def restore_arrays(self, arrays: dict[str, Tree]) -> None:
        """Overwrite the buffers with the result of `export_arrays`."""
        for name, tree in arrays.items():
            trees.put_rows(getattr(self, name), ALL_ROWS, tree)


def map_shared_arrays(descriptor: int, create_arrays: Callable[[Callable[..., Any]], Arrays]) -> Arrays:
    """Return `create_arrays(allocate)`, where `allocate(shape, dtype)` returns consecutive regions of a shared file.

    `create_arrays` is called twice, first to compute the size. The file grows to that size if it is smaller.
    """
    memory = None
    offset = 0

    def allocate_array(shape: tuple[int, ...], dtype: Any) -> np.ndarray | None:
        nonlocal offset
        array = None if memory is None else np.ndarray(shape, dtype, memory, offset)
        offset += system.align_to_cache_line(math.prod(shape) * np.dtype(dtype).itemsize)
        return array

    create_arrays(allocate_array)
    if os.fstat(descriptor).st_size < offset:
        os.ftruncate(descriptor, offset)
    memory = mmap.mmap(descriptor, offset)
    offset = 0
    return create_arrays(allocate_array)


def compute_buffer_size(spec: BatchSpec, num_envs: int) -> int:
    """Return the bytes that `StepBuffers` needs for `num_envs` rows."""
    single_row = vars(StepBuffers.create(spec, 1))
    return sum(system.align_to_cache_line(leaf.nbytes * num_envs) for leaf in trees.iterate_leaves(single_row))
