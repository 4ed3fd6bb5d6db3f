"""The bounds of the Boxes in a space."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from gymnasium import Space, spaces

from envfactory.utils import trees


def is_float_box(space: Space) -> bool:
    """Return whether `space` is a Box of floats."""
    return isinstance(space, spaces.Box) and space.low.dtype.kind == "f"


def are_all_equal(env_spaces: Sequence[Space]) -> bool:
    """Return whether all of `env_spaces` equal the first, as Gymnasium compares spaces."""
    return all(space == env_spaces[0] for space in env_spaces[1:])


def differ_only_in_bounds(first: Any, second: Any) -> bool:
    """Return whether two spaces are equal, apart from the bounds of the Boxes in their Dicts and Tuples."""
    if isinstance(first, spaces.Box) and isinstance(second, spaces.Box):
        return first.shape == second.shape and first.dtype == second.dtype
    if isinstance(first, spaces.Dict) and isinstance(second, spaces.Dict):
        return first.keys() == second.keys() and all(differ_only_in_bounds(first[key], second[key]) for key in first)
    if isinstance(first, spaces.Tuple) and isinstance(second, spaces.Tuple):
        return len(first) == len(second) and all(map(differ_only_in_bounds, first, second))
    return bool(first == second)


def compute_covering_space(env_spaces: Sequence[Space]) -> Space:
    """Return the smallest space that contains all of `env_spaces`, which differ only in bounds."""
    if are_all_equal(env_spaces):
        return env_spaces[0]
    return trees.tree_to_space(trees.map_leaves(_cover_leaves, *map(trees.space_to_tree, env_spaces)))


def _cover_leaves(*leaves: Any) -> Space:
    first_leaf = leaves[0]
    if not isinstance(first_leaf, spaces.Box):
        return first_leaf
    low = np.asarray(np.min([box.low for box in leaves], axis=0))
    high = np.asarray(np.max([box.high for box in leaves], axis=0))
    return spaces.Box(low, high, first_leaf.shape, low.dtype.type)
