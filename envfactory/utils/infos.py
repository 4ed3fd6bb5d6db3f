"""Converts between the infos of batches and Gymnasium's vector info, which has an array and a `_key` mask per key."""

import copy
import functools
import operator
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from envfactory.utils import trees

Info = dict[str, Any] | Sequence[dict[str, Any]]
"""Either columns, that is, a dict of arrays with one entry per row, or a sequence with one dict per row."""

_NUMERIC_TYPES = (int, float, np.number, np.bool_, np.ndarray)
_SCALAR_LAYOUTS: dict[type, tuple[np.dtype, tuple[()]]] = {
    scalar_type: (np.dtype(scalar_type), ())
    for scalar_type in (float, bool, np.float64, np.float32, np.bool_, np.int64, np.int32)
}
"""The dtype and shape of common scalars. The dtype of an `int` depends on its value."""
_PROMOTABLE_TYPES = {int, *_SCALAR_LAYOUTS}
_get_dtype = operator.attrgetter("dtype")
_PYTHON_DTYPES = frozenset(map(np.dtype, (bool, np.int64, np.uint64, np.float64, np.complex128)))
"""The dtypes that NumPy infers for Python's numbers."""
_MAX_EXACT_INTEGER = 2**53

RESTARTED_PLACEHOLDER_KEY = "restarted by envfactory"
"""Holds `info["restarted"]` until an env's entry with that key has been renamed."""


class InfoBlock(NamedTuple):
    """The infos of some rows of a result."""

    rows: slice | np.ndarray
    info: Info


class _LayoutMismatchError(Exception):
    """The rows differ in their keys, or in the dtype or shape of a value."""


def has_entries(info: Info) -> bool:
    """Return whether any row of `info` has a key."""
    return bool(info) if type(info) is dict else any(info)


def convert_to_columns(blocks: Sequence[InfoBlock]) -> list[InfoBlock]:
    """Return the same infos as columns, which share no memory with the envs' dicts.

    No value is promoted to another dtype here. Only `build_vector_info` promotes, over all rows, so that the result
    does not depend on how the rows were split into shards.
    """
    result = []
    for rows, info in blocks:
        try:
            result.append(InfoBlock(rows, info if isinstance(info, dict) else _build_columns(info)))
        except _LayoutMismatchError:
            row_indices = np.arange(rows.start, rows.stop) if isinstance(rows, slice) else rows
            indices_by_layout: dict[Any, list[int]] = {}
            for index, env_info in enumerate(info):
                indices_by_layout.setdefault(_get_dict_layout(env_info), []).append(index)
            for layout, indices in indices_by_layout.items():
                if layout:
                    result.append(InfoBlock(row_indices[indices], _build_columns(select_info_rows(info, indices))))
    return result


def select_info_rows(info: Info, indices: Any) -> Any:
    """Return the rows of `info` at `indices`."""
    return trees.take_rows(info, indices) if isinstance(info, dict) else [info[index] for index in indices]


def replace_info_rows(info: Info, indices: np.ndarray, new_info: Info, row_count: int) -> Info:
    """Return `info` with the rows at `indices` replaced by `new_info`. `info` may be modified in place."""
    if isinstance(info, dict) and isinstance(new_info, dict) and _have_same_layout(info, new_info):
        trees.put_rows(info, indices, new_info)
        return info
    env_infos = list(trees.unstack_tree(info, row_count) if isinstance(info, dict) else info)
    new_env_infos = trees.unstack_tree(new_info, len(indices)) if isinstance(new_info, dict) else new_info
    for index, env_info in zip(indices.tolist(), new_env_infos, strict=True):
        env_infos[index] = env_info
    return env_infos


def replace_info_rows_as_blocks(info: Info, indices: np.ndarray, new_info: Info, row_count: int) -> list[InfoBlock]:
    """Return the result of `replace_info_rows` as blocks, which is faster if `new_info` has different columns."""
    if not has_entries(info):
        return [InfoBlock(indices, new_info)] if has_entries(new_info) else []
    if not isinstance(info, dict):
        return [InfoBlock(slice(0, row_count), replace_info_rows(info, indices, new_info, row_count))]
    if _have_same_layout(info, new_info):
        trees.put_rows(info, indices, new_info)
        return [InfoBlock(slice(0, row_count), info)]
    is_kept = np.ones(row_count, bool)
    is_kept[indices] = False
    kept_indices = is_kept.nonzero()[0]
    if not len(kept_indices):
        return [InfoBlock(indices, new_info)]
    return [InfoBlock(kept_indices, trees.take_rows(info, kept_indices)), InfoBlock(indices, new_info)]


def build_vector_info(blocks: Sequence[InfoBlock], row_count: int) -> dict[Any, Any]:
    """Merge `blocks` into a vector info with `row_count` rows."""
    info: dict[Any, Any] = {}
    rows, columns = blocks[0]
    is_one_full_block = len(blocks) == 1 and type(rows) is slice and rows.stop - rows.start == row_count
    if is_one_full_block and not isinstance(columns, dict):
        try:
            columns = _build_columns(columns, allow_promotion=True)
        except _LayoutMismatchError:
            is_one_full_block = False
    if is_one_full_block:
        full_mask = _get_full_mask(row_count)
        for key, values in columns.items():  # type: ignore[union-attr]
            info[key] = build_vector_info([InfoBlock(rows, values)], row_count) if type(values) is dict else values
            info[f"_{key}"] = full_mask.copy()
    else:
        columns = {}
        for block in convert_to_columns(blocks):
            for key, values in block.info.items():  # type: ignore[union-attr]
                columns.setdefault(key, []).append((block.rows, values))
        masks: dict[tuple[int, ...], np.ndarray] = {}  # Keys that occur in the same blocks have equal masks.
        for key, segments in columns.items():
            block_ids = tuple([id(rows) for rows, _ in segments])
            if block_ids not in masks:
                masks[block_ids] = mask = np.zeros(row_count, bool)
                for rows, _ in segments:
                    mask[rows] = True
            info[key] = _merge_segments(segments, row_count)
            info[f"_{key}"] = masks[block_ids].copy()
    if len(info) < 2 * len(columns):  # A mask has the same key as another entry.
        return build_vector_info(_rename_mask_keys(blocks, list(columns)), row_count)
    return info


def _rename_mask_keys(blocks: Sequence[InfoBlock], keys: list[Any]) -> list[InfoBlock]:
    """Rename an env's key "_x" to "env__x" if "x" is among `keys`, since "_x" is the mask of "x"."""
    new_keys = {key: f"env_{key}" for key in keys if f"{key}".startswith("_") and f"{key}"[1:] in keys}
    if not new_keys:
        raise ValueError(f"Two info keys among {keys} would have the same mask. Rename one in the env.")
    column_blocks: list[Any] = convert_to_columns(blocks)
    return [
        InfoBlock(rows, {new_keys.get(key, key): values for key, values in columns.items()})
        for rows, columns in column_blocks
    ]


def split_vector_info(info: dict[Any, Any], row_count: int) -> list[dict[Any, Any]]:
    """Convert a vector info to one dict per env."""
    env_infos: list[dict[Any, Any]] = [{} for _ in range(row_count)]
    for key, values in info.items():
        mask = info.get(f"_{key}")
        if mask is None:  # `key` is itself a mask.
            continue
        rows = mask.nonzero()[0]
        if isinstance(values, dict):
            # A nested info usually covers few rows, such as those whose episode has ended, so this is fastest.
            values = [get_env_info(values, row) for row in rows.tolist()]
        elif len(rows) < row_count:
            values = values[rows]
        for row, value in zip(rows.tolist(), values, strict=True):
            env_infos[row][key] = value
    return env_infos


def get_env_info(info: dict[Any, Any], row: int) -> dict[Any, Any]:
    """Return the entries of the vector info `info` whose mask is set at `row`."""
    return {
        key: get_env_info(values, row) if isinstance(values, dict) else values[row]
        for key, values in info.items()
        if (mask := info.get(f"_{key}")) is not None and mask[row]
    }


@functools.lru_cache(16)
def _get_full_mask(row_count: int) -> np.ndarray:
    return np.ones(row_count, bool)


def _build_columns(infos: Sequence[dict[Any, Any]], allow_promotion: bool = False) -> dict[Any, Any]:
    """Stack one dict per row into columns, or raise `_LayoutMismatchError`.

    `allow_promotion` gives numbers of different types a common dtype. It requires `infos` to cover all rows.
    """
    try:
        keys = infos[0].keys()
        for info in infos:
            if info.keys() != keys:
                raise _LayoutMismatchError
    except AttributeError as error:
        raise TypeError(f"The info that an env returns must be a dict, not {error.obj!r:.80}.") from None
    return {key: _build_column([info[key] for info in infos], allow_promotion) for key in keys}


def _build_column(values: list[Any], allow_promotion: bool) -> Any:
    value_types = set(map(type, values))
    if value_types <= _PROMOTABLE_TYPES and (allow_promotion or len(value_types) == 1):
        array = np.array(values)
        if array.dtype.kind in "bi" or value_types.isdisjoint((int, np.int64)):
            return array
        if allow_promotion and array.dtype.kind == "f" and abs(array).max() < _MAX_EXACT_INTEGER:
            return array
    if value_types == {np.ndarray} and len(set(map(_get_dtype, values))) == 1 and not values[0].dtype.hasobject:
        try:
            return np.array(values)
        except ValueError:  # The shapes differ.
            raise _LayoutMismatchError from None
    if value_types == {str}:
        return trees.make_object_array(values)
    if {int, float} <= value_types:  # A fast path for the most common mismatch.
        raise _LayoutMismatchError
    if all(issubclass(value_type, dict) for value_type in value_types):
        return _build_columns(values, allow_promotion)
    layout, *other_layouts = set(map(_get_layout, values))
    if other_layouts:
        raise _LayoutMismatchError
    if layout is None:
        return trees.make_object_array(list(map(_copy_info_value, values)))
    return np.array(values)


def _get_layout(value: Any) -> Any:
    """Return a key that is equal for values that one column holds unchanged. None means an object column."""
    if type(value) in _SCALAR_LAYOUTS:
        return _SCALAR_LAYOUTS[type(value)]
    if type(value) is int and abs(value) < _MAX_EXACT_INTEGER:
        return _SCALAR_LAYOUTS[np.int64]
    if isinstance(value, dict):
        return _get_dict_layout(value)
    if not isinstance(value, _NUMERIC_TYPES) or type(value).__name__ == "MaskedArray":
        return None
    array = np.asarray(value)
    return None if array.dtype.hasobject else (array.dtype, array.shape)


def _get_dict_layout(info: Any) -> tuple[Any, ...]:
    return tuple(zip(info, map(_get_layout, info.values()), strict=True))


def _copy_info_value(value: Any) -> Any:
    """Copy `value`, since the env may modify it later, for example by clearing it in the next reset."""
    try:
        return copy.deepcopy(value)
    except Exception:  # A handle, such as an open file, cannot be copied.
        return trees.copy_tree(value)


def _have_same_layout(columns: dict[Any, Any], other_columns: Any) -> bool:
    """Return whether both have the same keys, and the same dtype and row shape for each key."""
    if type(other_columns) is not dict or columns.keys() != other_columns.keys():
        return False
    for key, column in columns.items():
        other_column = other_columns[key]
        if type(column) is dict or type(other_column) is dict:
            if type(column) is not dict or not _have_same_layout(column, other_column):
                return False
        elif column.dtype != other_column.dtype or column.shape[1:] != other_column.shape[1:]:
            return False
    return True


def _merge_segments(segments: list[Any], row_count: int) -> Any:
    """Merge the `(rows, values)` pairs of one key into a column with `row_count` rows."""
    first_values = segments[0][1]
    if type(first_values) is dict:
        if all(type(values) is dict for _, values in segments):
            return build_vector_info([InfoBlock(*segment) for segment in segments], row_count)
    else:
        dtype = _find_common_dtype(segments)
        if dtype is not None:
            column = np.zeros((row_count, *first_values.shape[1:]), dtype)
            for rows, values in segments:
                column[rows] = values
            return column
    column = np.full(row_count, None)
    for rows, values in segments:
        if type(values) is np.ndarray and values.ndim == 1 and values.dtype in _PYTHON_DTYPES:
            column[rows] = values.astype(object)
        else:
            column[rows] = trees.unstack_to_object_array(values, len(column[rows]))
    return column


def _find_common_dtype(segments: list[Any]) -> np.dtype | None:
    """Return a dtype that holds every value exactly, such as float64 for 0 and 0.75, or None if there is none."""
    first_values = segments[0][1]
    dtypes = {first_values.dtype}
    for _, values in segments[1:]:
        if type(values) is dict or values.shape[1:] != first_values.shape[1:]:
            return None
        dtypes.add(values.dtype)
    if len(dtypes) == 1:
        return None if first_values.dtype.hasobject else first_values.dtype
    try:
        dtype = np.result_type(*dtypes)  # One call, because pairwise promotion depends on the order.
    except TypeError:
        return None
    if dtype.hasobject or not all(_is_lossless_promotion(values, dtype) for _, values in segments):
        return None
    return dtype


def _is_lossless_promotion(values: np.ndarray, dtype: np.dtype) -> bool:
    """Return whether `dtype`, a result of `np.result_type` that includes `values.dtype`, holds `values` exactly."""
    if values.dtype.kind in "iu" and dtype.kind in "fc":
        return bool(np.all(abs(values.astype(float)) < _MAX_EXACT_INTEGER))
    return dtype.kind != "O" and (values.dtype.kind == dtype.kind or dtype.kind in "iufc")
