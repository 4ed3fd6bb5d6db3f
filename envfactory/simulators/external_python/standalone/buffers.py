"""Trees (nested dicts and tuples) of arrays in shared memory."""

from __future__ import annotations

import mmap
from typing import Any

import numpy as np


def map_buffers(memory: mmap.mmap, layout: Any) -> Any:
    """Return a tree of arrays backed by `memory`. Each leaf of `layout` is a list of shape, dtype and offset."""
    if isinstance(layout, dict):
        return {key: map_buffers(memory, subtree) for key, subtree in layout.items()}
    if isinstance(layout, tuple):
        return tuple(map_buffers(memory, subtree) for subtree in layout)
    shape, dtype, offset = layout
    return np.ndarray(shape, dtype, memory, offset)


def select_rows(tree: Any, rows: int | slice) -> Any:
    """Index every leaf of `tree` with `rows`."""
    if isinstance(tree, dict):
        return {key: select_rows(subtree, rows) for key, subtree in tree.items()}
    if isinstance(tree, tuple):
        return tuple(select_rows(subtree, rows) for subtree in tree)
    return tree[rows]


def write_rows(buffer: Any, rows: Any, values: list[Any]) -> None:
    """Write one value to each of `rows`.

    Raises `ValueError` unless the values have the buffer's shape, and either its dtype or a float dtype that only
    needs rounding.
    """
    if not isinstance(buffer, np.ndarray):
        keys = buffer if isinstance(buffer, dict) else range(len(buffer))
        for key in keys:
            write_rows(buffer[key], rows, [value[key] for value in values])
        return
    stacked = np.array(values)
    if stacked.dtype != buffer.dtype:
        are_floats = stacked.dtype.kind == buffer.dtype.kind == "f"
        if not (are_floats and abs(stacked).max() <= np.finfo(buffer.dtype).max):
            raise ValueError("The values need a conversion to the buffer's dtype.")
    if stacked.shape[1:] != buffer.shape[1:]:
        raise ValueError("The values do not have the buffer's shape.")
    buffer[rows] = stacked
