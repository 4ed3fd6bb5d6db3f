"""Operations on trees: an array with one row per env, or nested dicts and tuples of such arrays.

Values without a fixed size (text, sequences, graphs) are stored in object arrays, so every leaf is indexed by row.
With `engine="warp"`, the leaves of observations and actions are tensors, which take the same indices.
"""

import copy
import sys
from collections.abc import Callable, Iterator, Sequence
from types import ModuleType
from typing import Any

import numpy as np
from gymnasium import Space, spaces

from envfactory.utils import tensors

Tree = Any
_ARRAY_SPACES = (spaces.Box, spaces.Discrete, spaces.MultiDiscrete, spaces.MultiBinary)


def map_leaves(function: Callable[..., Any], tree: Tree, *other_trees: Tree) -> Tree:
    """Return a tree of `function(leaf, *other_leaves)`, with the structure and key order of `tree`."""
    if isinstance(tree, dict):
        return {
            key: map_leaves(function, subtree, *(other[key] for other in other_trees)) for key, subtree in tree.items()
        }
    if isinstance(tree, tuple):
        return tuple(map_leaves(function, *subtrees) for subtrees in zip(tree, *other_trees, strict=True))
    return function(tree, *other_trees)


def iterate_leaves(tree: Tree) -> Iterator[Any]:
    """Yield the leaves of `tree`, depth first."""
    if isinstance(tree, dict | tuple):
        subtrees = tree.values() if isinstance(tree, dict) else tree
        for subtree in subtrees:
            yield from iterate_leaves(subtree)
    else:
        yield tree


def space_to_tree(space: Space) -> Tree:
    """Convert nested Dict and Tuple spaces to dicts and tuples, whose leaves are the other spaces."""
    if isinstance(space, spaces.Dict):
        return {key: space_to_tree(subspace) for key, subspace in space.items()}
    if isinstance(space, spaces.Tuple):
        return tuple(map(space_to_tree, space.spaces))
    return space


def tree_to_space(tree: Tree) -> Space:
    """Invert `space_to_tree`. Keys keep their order."""
    if isinstance(tree, dict):
        return spaces.Dict([(key, tree_to_space(subtree)) for key, subtree in tree.items()])
    if isinstance(tree, tuple):
        return spaces.Tuple(map(tree_to_space, tree))
    return tree


def has_fixed_size(space: Space) -> bool:
    """Return whether every leaf of `space` has a fixed shape and dtype."""
    return all(isinstance(leaf, _ARRAY_SPACES) for leaf in iterate_leaves(space_to_tree(space)))


def allocate_tree(space: Space, row_count: int, make_zeros: Callable[..., np.ndarray] = np.zeros) -> Tree:
    """Allocate `row_count` rows of `space`, calling `make_zeros(shape, dtype)` for each leaf of fixed size."""

    def allocate_leaf(leaf: Any) -> np.ndarray:
        if has_fixed_size(leaf):
            return make_zeros((row_count, *leaf.shape), leaf.dtype)
        return np.full(row_count, None)

    return map_leaves(allocate_leaf, space_to_tree(space))


def any_true(flags: np.ndarray) -> bool:
    """Return `flags.any()` for a boolean array, in a fifth of the time."""
    return 1 in flags.tobytes()


def make_object_array(values: Sequence[Any]) -> np.ndarray:
    """Return a 1-D object array of `values`, even if they are sequences themselves."""
    return np.fromiter(values, object, len(values))


def group_by_identity(values: Sequence[Any] | np.ndarray) -> list[tuple[Any, np.ndarray]]:
    """Return each distinct object in `values`, with the indices at which it occurs."""
    object_ids = list(map(id, values))
    if object_ids.count(object_ids[0]) == len(object_ids):
        return [(values[0], np.arange(len(values)))]
    indices_by_id: dict[int, list[int]] = {}
    for index, object_id in enumerate(object_ids):
        indices_by_id.setdefault(object_id, []).append(index)
    return [(values[indices[0]], np.array(indices)) for indices in indices_by_id.values()]


def unstack_tree(tree: Tree, row_count: int) -> Sequence[Any]:
    """Return one value per row of `tree`."""
    return list(tree) if type(tree) is np.ndarray else [take_rows(tree, row) for row in range(row_count)]


def unstack_to_object_array(tree: Tree, row_count: int) -> np.ndarray:
    """Return an object array with one value per row of `tree`."""
    return np.fromiter(tree if type(tree) is np.ndarray else unstack_tree(tree, row_count), object, row_count)


def take_rows(tree: Tree, index: Any) -> Tree:
    """Return `leaf[index]` for each leaf. As in NumPy, a slice or an integer gives views."""
    if type(tree) is dict:
        return {
            key: subtree[index] if type(subtree) is np.ndarray else take_rows(subtree, index)
            for key, subtree in tree.items()
        }
    if type(tree) is np.ndarray:
        return tree[index]
    if tensors.is_tensor(tree):
        return tree[tensors.convert_index(index, tree.device)]
    return map_leaves(lambda leaf: take_rows(leaf, index), tree) if isinstance(tree, dict | tuple) else tree[index]


def put_rows(tree: Tree, index: Any, values: Tree) -> None:
    """Assign each leaf of `values` to `leaf[index]` of `tree`."""
    if type(tree) is dict:
        for key, subtree in tree.items():
            put_rows(subtree, index, values[key])
    elif type(tree) is not np.ndarray:
        if tensors.is_tensor(tree):
            tensors.assign_items(tree, index, values)
        else:
            map_leaves(lambda leaf, leaf_values: put_rows(leaf, index, leaf_values), tree, values)
    elif tree.ndim > 1 and type(index) is np.ndarray and index.shape == (1,) and index.dtype != bool:
        tree[index.item()] = values[0]  # Usually one episode ends at a time, and an integer index is much faster.
    else:
        tree[index] = values


def copy_rows(tree: Tree, index: Any) -> Tree:
    """Return the rows at `index`, sharing no memory with `tree`."""
    if type(tree) is not np.ndarray:
        if tensors.is_tensor(tree):
            return tree[index].clone() if type(index) is slice else take_rows(tree, index)
        return map_leaves(lambda leaf: copy_rows(leaf, index), tree)
    return tree[index].copy() if type(index) is slice else tree.take(index, 0)


def copy_leaves(tree: Tree) -> Tree:
    """Return a copy of a tree of arrays or of tensors."""
    return tree.copy() if type(tree) is np.ndarray else copy_rows(tree, slice(None))


def upload_tree(tree: Tree, device: str) -> Tree:
    """Return a tree of arrays as new tensors on `device`."""
    return map_leaves(lambda leaf: tensors.upload_array(leaf, device), tree)


def download_tree(tree: Tree) -> Tree:
    """Return `tree` with its tensors as new arrays, after one wait for their device."""
    leaves = list(filter(tensors.is_tensor, iterate_leaves(tree)))
    if not leaves:
        return tree
    arrays, fill_arrays = tensors.prepare_download(leaves)
    arrays.reverse()
    result = map_leaves(lambda leaf: arrays.pop() if tensors.is_tensor(leaf) else leaf, tree)
    fill_arrays()
    return result


def copy_tree(value: Any) -> Any:
    """Copy arrays and built-in containers recursively. Other objects, which may not be copyable, are shared."""
    if isinstance(value, np.ndarray):
        return value.copy()
    if type(value) is dict:
        return {key: copy_tree(item) for key, item in value.items()}
    return type(value)(map(copy_tree, value)) if type(value) in (list, tuple, set) else value


def deep_copy_value(value: Any) -> Any:
    """Return a deep copy that shares the proxies of a `multiprocessing.Manager`, which copying would disconnect."""
    proxy_type = getattr(sys.modules.get("multiprocessing.managers"), "BaseProxy", ())
    proxies = {}
    pending_items = [value]
    visited_ids = set()
    while proxy_type and pending_items:
        item = pending_items.pop()
        if isinstance(item, proxy_type):
            proxies[id(item)] = item
        elif id(item) not in visited_ids and not isinstance(item, type | ModuleType):
            visited_ids.add(id(item))
            if isinstance(item, list | tuple):
                pending_items.extend(item)
            elif isinstance(item, dict):
                pending_items.extend(item.values())
            else:
                pending_items.extend(getattr(item, "__dict__", {}).values())
    return copy.deepcopy(value, proxies)
