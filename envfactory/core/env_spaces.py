"""Merges the spaces of several envs or tasks into those of one batch or vector env."""

from collections.abc import Sequence
from typing import Any, NamedTuple

from gymnasium import Space, spaces

from envfactory.core.errors import SpaceMismatch
from envfactory.utils import trees
from envfactory.utils.space_bounds import are_all_equal, compute_covering_space, differ_only_in_bounds, is_float_box

_OBSERVATION_HINT = "Select a sensor that all tasks have, as in sensors={'rgb': {'size': 84}}, or use preprocessing_fn."
_ACTION_HINT = (
    "On Atari, pass env_specific_kwargs={'full_action_space': True}. Otherwise, use IDs of one simulator, and pad "
    "their action spaces with wrappers."
)
_DTYPE_HINT = "Their float dtypes differ, so pass preprocessing_fn=transforms.cast(np.float32)."
_RESCALE_HINT = "Pass rescale_actions=True, which maps Box(-1, 1) to the bounds of each env."
_WRAPPER_HINT = "Give all envs the same spaces, through their settings or with one of `wrappers`."


class PerEnvSpaces(NamedTuple):
    """The spaces of each env of a batch. A sequence is empty if all envs have the batch's own space."""

    observation_spaces: Sequence[Space] = ()
    action_spaces: Sequence[Space] = ()


def merge_env_spaces(
    ranks: range, observation_spaces: Sequence[Space], action_spaces: Sequence[Space], rescales_actions: bool
) -> tuple[Space, Space, PerEnvSpaces]:
    """Return the observation space and the action space of a batch, and those of its envs where they differ.

    Raises:
        SpaceMismatch: The spaces differ in more than their bounds, or the bounds of actions that are not rescaled do.
    """
    observation_space = merge_observation_spaces(ranks, observation_spaces)
    for rank, action_space in zip(ranks, action_spaces, strict=True):
        names = (f"rank {ranks[0]}", f"rank {rank}")
        if action_space == action_spaces[0]:
            continue
        is_rescalable = _is_rescalable(action_spaces[0], action_space)
        if not (is_rescalable and differ_only_in_bounds(action_spaces[0], action_space)):
            raise _make_error("action", names, action_spaces[0], action_space, _WRAPPER_HINT)
        if not rescales_actions:
            raise _make_error("action", names, action_spaces[0], action_space, _RESCALE_HINT)
    per_env_spaces = PerEnvSpaces(
        observation_spaces=() if are_all_equal(observation_spaces) else observation_spaces,
        action_spaces=() if are_all_equal(action_spaces) else action_spaces,
    )
    return observation_space, compute_covering_space(action_spaces), per_env_spaces


def merge_observation_spaces(ranks: range, env_spaces: Sequence[Space]) -> Space:
    """Return the space that covers those of `ranks`. Raise SpaceMismatch if they differ in more than their bounds."""
    for rank, space in zip(ranks, env_spaces, strict=True):
        if not differ_only_in_bounds(env_spaces[0], space):
            raise _make_error("observation", (f"rank {ranks[0]}", f"rank {rank}"), env_spaces[0], space, _WRAPPER_HINT)
    return compute_covering_space(env_spaces)


def merge_shard_spaces(
    tasks: Sequence[str], ranks: Sequence[int], observation_spaces: Sequence[Space], action_spaces: Sequence[Space]
) -> Space:
    """Return the observation space of a vector env, from the task, first rank and spaces of each of its shards.

    Raises:
        SpaceMismatch: The observation spaces differ in more than their bounds, or the action spaces differ.
    """
    for task, rank, observation_space, action_space in zip(
        tasks, ranks, observation_spaces, action_spaces, strict=True
    ):
        is_same_task = task == tasks[0]
        names = (f"rank {ranks[0]}", f"rank {rank}") if is_same_task else (tasks[0], task)
        if not differ_only_in_bounds(observation_spaces[0], observation_space):
            hint = _WRAPPER_HINT if is_same_task else _OBSERVATION_HINT
            if not is_same_task and _differ_only_in_float_boxes(observation_spaces[0], observation_space):
                hint = _DTYPE_HINT
            raise _make_error("observation", names, observation_spaces[0], observation_space, hint)
        if action_space != action_spaces[0]:
            hint = _WRAPPER_HINT if is_same_task else _ACTION_HINT
            if _is_rescalable(action_spaces[0], action_space):
                hint = _RESCALE_HINT
            raise _make_error("action", names, action_spaces[0], action_space, hint)
    return compute_covering_space(observation_spaces)


def _make_error(space_name: str, names: tuple[str, str], expected: Space, actual: Space, hint: str) -> SpaceMismatch:
    return SpaceMismatch(
        f"All envs need the same {space_name} space, but those of {names[0]} and {names[1]} differ: {names[0]} has "
        f"{expected} and {names[1]} has {actual}. {hint}"
    )


def _is_rescalable(first: Space, second: Space) -> bool:
    """Return whether `rescale_actions` accepts both spaces, and makes them equal."""
    leaves = trees.iterate_leaves((trees.space_to_tree(first), trees.space_to_tree(second)))
    are_bounded = all(leaf.is_bounded() for leaf in leaves if is_float_box(leaf))
    return are_bounded and _differ_only_in_float_boxes(first, second)


def _differ_only_in_float_boxes(first: Space, second: Space) -> bool:
    """Return whether the spaces are equal, apart from the bounds and the dtypes of float Boxes."""
    return make_unit_space(first) == make_unit_space(second)


def make_unit_space(space: Space) -> Space:
    """Return `space` with each float Box replaced by a float32 `Box(-1, 1)` of the same shape."""

    def replace_leaf(leaf: Any) -> Space:
        return spaces.Box(-1, 1, leaf.shape) if is_float_box(leaf) else leaf

    return trees.tree_to_space(trees.map_leaves(replace_leaf, trees.space_to_tree(space)))
