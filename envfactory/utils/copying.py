"""Copies of the user's values, so that sub-environments in one process share no more than those in several."""

from typing import Any

import numpy as np

from envfactory.utils import trees

_IMMUTABLE_TYPES = frozenset({type(None), bool, int, float, complex, str, bytes, np.float64, np.float32, np.int64})


def copy_for_env(value: Any) -> Any:
    """Return a deep copy of `value` for one sub-environment.

    Functions, classes, proxies of a `multiprocessing.Manager` and objects that cannot be copied, such as locks and
    open files, are returned as they are, also from inside a dict, list, tuple or set.
    """
    if _is_plain_data(value):
        return trees.copy_tree(value)  # This is several times faster than deepcopy.
    try:
        return trees.deep_copy_value(value)
    except Exception:  # __deepcopy__ and __reduce__ may raise any type.
        if type(value) is dict:
            return {key: copy_for_env(item) for key, item in value.items()}
        if type(value) in (list, tuple, set):
            return type(value)(map(copy_for_env, value))
        return value


def _is_plain_data(value: Any, remaining_depth: int = 8) -> bool:
    """Return whether `value` has only scalars, numeric arrays and built-in containers. A cycle exceeds the depth."""
    value_type = type(value)
    if value_type in _IMMUTABLE_TYPES:
        return True
    if value_type is np.ndarray:
        return not value.dtype.hasobject
    if value_type not in (dict, list, tuple) or not remaining_depth:
        return False
    items = value.values() if value_type is dict else value
    return all(_is_plain_data(item, remaining_depth - 1) for item in items)
