"""NumPy under the names of the array API standard, which NumPy itself has only since version 2."""

import types
from typing import Any

import numpy as np

_ALIASES = {
    "acos": "arccos",
    "acosh": "arccosh",
    "asin": "arcsin",
    "asinh": "arcsinh",
    "atan": "arctan",
    "atan2": "arctan2",
    "atanh": "arctanh",
    "bitwise_invert": "invert",
    "bitwise_left_shift": "left_shift",
    "bitwise_right_shift": "right_shift",
    "bool": "bool_",
    "concat": "concatenate",
    "permute_dims": "transpose",
    "pow": "power",
}


def make_numpy1_namespace() -> Any:
    """Return NumPy's public names, and the array API functions that NumPy 1 lacks."""
    linalg = _copy_module(np.linalg)
    linalg.cross = np.cross
    linalg.vector_norm = _compute_vector_norm
    linalg.vecdot = _compute_vector_dot
    namespace = _copy_module(np)
    for alias, name in _ALIASES.items():
        setattr(namespace, alias, getattr(np, name))
    namespace.linalg = linalg
    namespace.vecdot = _compute_vector_dot
    namespace.asarray = lambda values, dtype=None, copy=None: (np.array if copy else np.asarray)(values, dtype)
    namespace.astype = lambda array, dtype, copy=True: array.astype(dtype, copy=copy)
    namespace.matrix_transpose = lambda array: np.swapaxes(array, -1, -2)
    namespace.clip = lambda array, min=None, max=None: np.clip(array, min, max)
    return namespace


def _copy_module(module: types.ModuleType) -> types.SimpleNamespace:
    return types.SimpleNamespace(**{name: value for name, value in vars(module).items() if not name.startswith("_")})


def _compute_vector_norm(array: np.ndarray, *, axis: int | None = None, keepdims: bool = False, ord: Any = 2) -> Any:
    if axis is None:
        norm = np.linalg.norm(array.ravel(), ord)
        return np.reshape(norm, (1,) * array.ndim) if keepdims else norm
    return np.linalg.norm(array, ord, axis, keepdims)


def _compute_vector_dot(first: np.ndarray, second: np.ndarray, *, axis: int = -1) -> np.ndarray:
    return np.sum(first * second, axis=axis)


NUMPY_NAMESPACE: Any = np if hasattr(np, "concat") else make_numpy1_namespace()
