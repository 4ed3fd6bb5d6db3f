"""Builds a vector info from the rows of several others, for `flatten_agents` and `add_opponent`."""

from collections.abc import Iterable
from typing import Any

import numpy as np

from envfactory.utils import trees

END_KEYS = ("final_obs", "final_info", "episode", "restarted")
"""The top-level info entries that describe the end of an episode, and not the returned observation."""


def omit_entries(info: dict[str, Any], keys: Iterable[str]) -> dict[str, Any]:
    """Return a shallow copy of `info` without the entries `keys` and their masks."""
    result = dict(info)
    for key in keys:
        result.pop(key, None)
        result.pop(f"_{key}", None)
    return result


def set_entry(info: dict[str, Any], key: str, values: Any, mask: np.ndarray) -> None:
    """Add an entry to a vector info, with a copy of `mask`."""
    info[key] = values
    info[f"_{key}"] = mask.copy()


def put_info_rows(info: dict[str, Any], row_count: int, rows: np.ndarray, source: dict[str, Any]) -> None:
    """Assign the vector info `source` to `rows` of `info`, and add the entries that `info` lacks."""
    for key, values in source.items():
        if type(values) is dict:
            put_info_rows(info.setdefault(key, {}), row_count, rows, values)
            continue
        if key not in info:
            fill_value = None if values.dtype == object else 0
            info[key] = np.full((row_count, *values.shape[1:]), fill_value, values.dtype)
        elif info[key].shape[1:] != values.shape[1:]:
            info[key] = trees.unstack_to_object_array(info[key], row_count)
            values = trees.unstack_to_object_array(values, len(rows))
        elif info[key].dtype != values.dtype:
            info[key] = info[key].astype(np.result_type(info[key], values))
        info[key][rows] = values


def set_final_obs(info: dict[str, Any], is_ended: np.ndarray, final_obs: Any) -> None:
    """Set `info["final_obs"]` from a tree with one row for each row in the mask `is_ended`."""
    rows = is_ended.nonzero()[0]
    column = np.full(len(is_ended), None)
    column[rows] = trees.unstack_to_object_array(final_obs, len(rows))
    set_entry(info, "final_obs", column, is_ended)
