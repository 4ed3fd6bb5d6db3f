"""Array functions that are bitwise equal to the scalar code of Python envs, where the obvious NumPy call is not.

NumPy selects its routines by CPU, so each is compared once with the scalar form, and replaced by a loop if it differs.
The functions are named after their NumPy counterparts. On another library's arrays, such as PyTorch tensors, all but
`cos` use that library's operations and rounding.
"""

import functools
import math
from collections.abc import Callable
from typing import Any

import numpy as np

Array = Any
"""A NumPy array, or an array of the namespace `MujocoTask.xp`."""
ArrayFunction = Callable[[np.ndarray], np.ndarray]
_TWO = np.array(2.0)
# NumPy 1 has no `vecdot`, which calls the same BLAS routine as `matmul` in half the time.
_dot_rows = getattr(np, "vecdot", lambda first, second: (first[:, None] @ second[:, :, None]).ravel())


def square(x: Array) -> Array:
    """Compute `scalar ** 2`, which calls C's `pow`. `array ** 2` multiplies, and 1 result in 1,000 differs."""
    if not isinstance(x, np.ndarray):
        return x * x
    return _get_square_fn(x.dtype)(x)


def cos(x: np.ndarray) -> np.ndarray:
    """Compute `math.cos` of each element of a float64 array."""
    return _get_cos_fn()(x)


def norm(vectors: Array) -> Array:
    """Compute `np.linalg.norm` of each row. Both use BLAS, which may fuse multiplications and additions."""
    if not isinstance(vectors, np.ndarray):
        return sum_squares(vectors) ** 0.5
    vectors = np.ascontiguousarray(vectors)
    return np.sqrt(_dot_rows(vectors, vectors))


def sum_squares(x: Array) -> Array:
    """Compute `np.sum(np.square(row))` of each row. NumPy's summation order depends on the memory layout."""
    if not isinstance(x, np.ndarray):
        return (x * x).reshape(len(x), -1).sum(1)
    return np.add.reduce(np.square(x, order="C").reshape(len(x), -1), 1)


def average(vectors: Array, weights: Array) -> Array:
    """Compute `np.einsum("b,bj->j", weights, vectors) / weights.sum()` of each row. `weights` can have one row."""
    if not isinstance(vectors, np.ndarray):
        return (weights[:, :, None] * vectors).sum(1) / weights.sum(1)[:, None]
    if len(weights) == 1:
        return np.einsum("b,nbj->nj", weights[0], vectors) / weights.sum()
    return np.einsum("nb,nbj->nj", weights, vectors) / weights.sum(1, keepdims=True)


def all_columns(x: Array) -> Array:
    """Compute `np.all(x, axis=1)` faster, especially if all of the boolean `x` is true."""
    if not isinstance(x, np.ndarray):
        return x.all(1)
    return x[:, 0] if np.count_nonzero(x) == x.size else np.logical_and.reduce(x, 1)


def clip(x: Array, low: Any, high: Any) -> Array:
    """Compute `np.clip` in half the time."""
    if not isinstance(x, np.ndarray):
        return x.clip(low, high)
    return np.minimum(np.maximum(x, low), high)


@functools.cache
def _get_square_fn(dtype: np.dtype) -> ArrayFunction:
    if dtype == np.float64:
        return _select_exact_fn(lambda x: np.float_power(x, _TWO), lambda scalar: scalar**2, dtype)
    # With a scalar exponent of 2, NumPy would multiply.
    get_exponents = functools.lru_cache(4)(lambda shape: np.full(shape, 2, dtype))
    return _select_exact_fn(lambda x: np.power(x, get_exponents(x.shape)), lambda scalar: scalar**2, dtype)


@functools.cache
def _get_cos_fn() -> ArrayFunction:
    return _select_exact_fn(np.cos, math.cos, np.dtype(np.float64))


def _select_exact_fn(array_fn: ArrayFunction, scalar_fn: Callable[[Any], Any], dtype: np.dtype) -> ArrayFunction:
    """Return `array_fn` if it equals `scalar_fn` on random samples, and otherwise a loop over `scalar_fn`."""

    def apply_elementwise(x: np.ndarray) -> np.ndarray:
        return np.fromiter(map(scalar_fn, x.flat), dtype, x.size).reshape(x.shape)

    samples = np.random.default_rng(0).uniform(-4, 4, 20_000).astype(dtype)
    if np.array_equal(array_fn(samples), apply_elementwise(samples)):
        return array_fn
    return apply_elementwise
