"""Converts observations and rewards to arrays. A lossy cast raises an error that names the row and the key."""

import copy
import functools
import reprlib
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from gymnasium import Space, spaces

from envfactory.core.errors import RowError
from envfactory.utils import trees
from envfactory.utils.trees import Tree

FLOAT64 = np.dtype(np.float64)
Rows = np.ndarray | None
"""The row of each value, for `RowError`. With None, the `ValueError` is raised directly."""


def make_stack_fn(space: Space, label: str = "observation") -> Callable[[Sequence[Any], Rows], Tree]:
    """Return `stack(values, rows)`, which copies single values of `space` into a tree with one row per value.

    `label` names the value in error messages.
    """
    if isinstance(space, spaces.Dict | spaces.Tuple):
        return _make_composite_stack_fn(space, label)
    if not trees.has_fixed_size(space):
        return lambda values, rows: trees.make_object_array(copy.deepcopy(values))
    shape = space.shape
    dtype: Any = space.dtype

    def cast_value(value: Any) -> Any:
        return cast_array(np.array([value]), space, label, 1)[0]

    def stack_arrays(values: Sequence[Any], rows: Rows) -> np.ndarray:
        try:
            array = np.array(values)
            if array.dtype == dtype and array.shape[1:] == shape:
                return array
            # NumPy may have promoted large integers to floats, so those are cast one by one below.
            if array.dtype.kind != "f" or dtype.kind == "f":
                return cast_array(array, space, label, len(values))
        except ValueError:
            pass
        return np.array(_map_values(cast_value, values, rows), dtype)

    return stack_arrays


def _make_composite_stack_fn(space: spaces.Dict | spaces.Tuple, label: str) -> Callable[[Sequence[Any], Rows], Tree]:
    keys: Any = space.keys() if isinstance(space, spaces.Dict) else range(len(space))
    stack_fns = {key: make_stack_fn(space[key], f"{label}[{key!r}]") for key in keys}

    def stack_entries(values: Sequence[Any], rows: Rows) -> Tree:
        try:
            columns = {key: [value[key] for value in values] for key in stack_fns}
        except (LookupError, TypeError):
            _map_values(functools.partial(_check_entries, list(stack_fns), label), values, rows)
            raise
        stacked = {key: stack(columns[key], rows) for key, stack in stack_fns.items()}
        return stacked if isinstance(space, spaces.Dict) else tuple(stacked.values())

    return stack_entries


def make_cast_fn(space: Space, label: str = "observation") -> Callable[[Tree, int], Tree]:
    """Return `cast(tree, row_count)`, which checks a batch's arrays and casts them to the dtypes of `space`.

    `label` names the value in error messages.
    """
    if isinstance(space, spaces.Dict):
        casts_by_key = {key: make_cast_fn(subspace, f"{label}[{key!r}]") for key, subspace in space.items()}
        return lambda tree, row_count: {key: cast(tree[key], row_count) for key, cast in casts_by_key.items()}
    if isinstance(space, spaces.Tuple):
        casts = [make_cast_fn(subspace, f"{label}[{index}]") for index, subspace in enumerate(space.spaces)]
        return lambda tree, row_count: tuple(cast(tree[index], row_count) for index, cast in enumerate(casts))
    if not trees.has_fixed_size(space):
        return lambda array, row_count: array
    shape = space.shape or ()
    dtype: Any = space.dtype
    safely_castable_dtypes = {np.dtype(code) for code in "?bBhHiIf" if np.can_cast(code, dtype)}

    def cast_leaf(array: Any, row_count: int) -> np.ndarray:
        if type(array) is np.ndarray and array.shape == (row_count, *shape):
            if array.dtype == dtype and array.flags.writeable:
                return array
            if array.dtype in safely_castable_dtypes:
                return array.astype(dtype)
        return cast_array(np.array(array), space, label, row_count)

    return cast_leaf


def cast_array(array: np.ndarray, space: Any, label: str, row_count: int) -> np.ndarray:
    """Cast `row_count` values to `space.dtype`. Raise ValueError for any change other than float rounding."""
    if array.shape != (row_count, *space.shape):
        raise ValueError(f"The {label} has shape {array.shape[1:]}, but its declared space is {space}.")
    if array.dtype.kind == "O":  # An object array may hold plain numbers.
        array = np.array(array.tolist())
    if array.dtype == space.dtype:
        return array
    if array.dtype.kind in "biuf":
        result = _cast_without_warnings(array, space.dtype)
        if space.dtype.kind != "f":
            is_changed = result != array
        else:
            is_changed = np.isinf(result)
            if trees.any_true(is_changed):
                is_changed &= np.isfinite(array)
        if not trees.any_true(is_changed):
            return result
        array = array[is_changed]
    raise ValueError(
        f"The {label} holds {reprlib.repr(array.ravel().tolist())}, which does not fit the {space.dtype} of its "
        f"declared space, {space}. Fix the value, or declare a dtype that can represent it."
    )


@np.errstate(all="ignore")
def _cast_without_warnings(array: np.ndarray, dtype: Any) -> np.ndarray:
    return array.astype(dtype)


def stack_rewards(values: Sequence[Any], rows: Rows) -> np.ndarray:
    """Return the rewards in `values` as a float64 vector."""
    try:
        array = np.array(values)
        if array.ndim == 1 and (array.dtype is FLOAT64 or array.dtype.kind in "biuf"):
            return array if array.dtype is FLOAT64 else array.astype(FLOAT64)
    except ValueError:
        pass
    return np.array(_map_values(check_reward, values, rows))


def check_reward(value: Any) -> float:
    """Return `value` as a float. Raise ValueError unless it is one real number, or an array of one."""
    if isinstance(value, float):
        return value
    array = np.asarray(value)
    if array.size != 1 or array.dtype.kind not in "biuf":
        raise ValueError(
            f"The reward must be one real number, not {reprlib.repr(value)}. Put the components of a vector reward "
            "in the info, and return their sum."
        )
    return float(array.item())


def _check_entries(keys: list[Any], label: str, value: Any) -> None:
    for key in keys:
        try:
            value[key]
        except (LookupError, TypeError):
            raise ValueError(f"The {label} lacks the entry {key!r} of its space: {reprlib.repr(value)}") from None


def _map_values(function: Callable[[Any], Any], values: Sequence[Any], rows: Rows) -> list[Any]:
    """Apply `function` to each value, and attribute a ValueError to that value's row."""
    results = []
    for index, value in enumerate(values):
        try:
            results.append(function(value))
        except ValueError as error:
            if rows is None:
                raise
            raise RowError(rows[index]) from error
    return results
