"""Converts the observations, actions and infos of a Gymnasium vector env to and from those of a batch."""

import copy
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
from gymnasium import Space

from envfactory.utils import infos, trees
from envfactory.utils.dtypes import make_cast_fn
from envfactory.utils.infos import Info
from envfactory.utils.trees import Tree

FINAL_KEYS = ("final_obs", "final_info")
_MAX_COLUMN_COPIES = 8


def make_observation_copier(space: Space, env_count: int) -> Callable[..., Tree]:
    """Return `copy(obs, rows=None)`, which validates batched observations, and copies them or some of their rows.

    The copy is needed because an env may reuse its arrays.
    """
    cast = make_cast_fn(space)
    leaf_spaces = trees.space_to_tree(space)

    def copy_observations(obs: Any, rows: np.ndarray | None = None) -> Tree:
        if leaf_spaces is space:
            return _copy_leaf(cast(obs, env_count), rows)
        return trees.map_leaves(lambda _, leaf: _copy_leaf(leaf, rows), leaf_spaces, cast(obs, env_count))

    return copy_observations


def _copy_leaf(leaf: Any, rows: np.ndarray | None) -> np.ndarray:
    if isinstance(leaf, tuple | list):  # Gymnasium batches values that have no fixed size as tuples.
        leaf = trees.make_object_array(copy.deepcopy(leaf))
    if rows is not None:
        return leaf[rows]
    if leaf.ndim != 2 or leaf.flags.c_contiguous or leaf.shape[1] > _MAX_COLUMN_COPIES:
        return leaf.copy()
    result = np.empty(leaf.shape, leaf.dtype)
    for column in range(leaf.shape[1]):  # For a transposed array, this is twice as fast as a loop over short rows.
        result[:, column] = leaf[:, column]
    return result


def convert_actions(actions: Tree) -> Any:
    """Return a copy of `actions`, which an env may modify, in Gymnasium's layout."""
    if type(actions) is not np.ndarray:
        return trees.map_leaves(convert_actions, actions)
    return tuple(actions) if actions.dtype.hasobject else actions.copy()


def read_info_rows(info: Any, rows: np.ndarray, env_count: int) -> Info:
    """Copy `rows` of a vector info, without the keys in `FINAL_KEYS`.

    An entry without a mask belongs to every env. A value without one item per env is repeated for each.
    """
    if not info:
        return {}
    if isinstance(info, list | tuple):  # from Gymnasium's DictInfoToList
        return [_remove_final_keys(trees.copy_tree(info[row])) for row in rows.tolist()]
    return _read_entries(_remove_final_keys(info), rows, env_count)


def merge_info_rows(first: Info, first_rows: np.ndarray, second: Info, second_rows: np.ndarray) -> Info:
    """Return the infos of all envs from those of two complementary sets of rows."""
    if not len(first_rows):
        return second
    env_count = len(first_rows) + len(second_rows)
    indices = np.zeros(env_count, np.intp)
    indices[first_rows] = np.arange(len(first_rows))
    return infos.replace_info_rows(infos.select_info_rows(first, indices), second_rows, second, env_count)


def get_final_entry(info: Any, key: str) -> Any:
    """Return the entry `key` of a vector info, or of a list of infos, or None if no env has it."""
    if not isinstance(info, list | tuple):
        return info.get(key)
    values = [env_info.get(key) for env_info in info]
    return trees.make_object_array(values) if any(value is not None for value in values) else None


def _remove_final_keys(info: Mapping[str, Any]) -> dict[str, Any]:
    return {key: value for key, value in info.items() if str(key).removeprefix("_") not in FINAL_KEYS}


def _read_entries(info: Mapping[str, Any], rows: np.ndarray, env_count: int) -> Info:
    """Return columns if all of `rows` have the same keys, and otherwise one dict per row."""
    entries: list[tuple[str, Any, np.ndarray | None]] = []
    has_uniform_keys = True
    for key, values in info.items():
        if isinstance(key, str) and key.startswith("_") and key[1:] in info:
            continue
        mask = info.get(f"_{key}")
        if mask is not None:
            mask = np.asarray(mask, bool)[rows]
            if not trees.any_true(mask):
                continue
            if mask.all():
                mask = None
        selected_rows = rows if mask is None else rows[mask]
        if isinstance(values, Mapping):
            column: Any = _read_entries(values, selected_rows, env_count)
        else:
            column = _read_column(values, selected_rows, env_count)
        has_uniform_keys &= mask is None and not isinstance(column, list)
        entries.append((key, column, mask))
    if has_uniform_keys:
        return {key: column for key, column, _ in entries}

    env_infos: list[dict[str, Any]] = [{} for _ in rows]
    for key, column, mask in entries:
        positions = range(len(rows)) if mask is None else mask.nonzero()[0].tolist()
        env_values = column if isinstance(column, list) else trees.unstack_tree(column, len(positions))
        for position, value in zip(positions, env_values, strict=True):
            env_infos[position][key] = value
    return env_infos


def _read_column(values: Any, rows: np.ndarray, env_count: int) -> np.ndarray:
    if isinstance(values, list | tuple) and len(values) == env_count:
        is_numeric = all(isinstance(value, int | float | np.number | np.bool_) for value in values)
        values = np.array(values) if is_numeric else trees.make_object_array(values)
    elif hasattr(values, "__array__") or isinstance(values, int | float):
        values = np.asarray(values)
    else:
        return trees.make_object_array([trees.copy_tree(values) for _ in rows])
    if values.shape[:1] != (env_count,):
        return np.repeat(values[None], len(rows), 0)
    if values.dtype == object:
        return trees.make_object_array(list(map(trees.copy_tree, values[rows])))
    return values.take(rows, 0)
