"""Functions for the argument `randomize` of `vectorized`.

Each takes `values`, with one row per env, and `rng`, and returns the new values. Every element gets a separate draw.
A parameter is a number, or an array that broadcasts to the shape of one env's value.
"""

import functools
from collections.abc import Callable
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from envfactory.config.validation import check_callable, check_int
from envfactory.core.errors import OptionError
from envfactory.utils.env_rngs import BatchRng

__all__ = ["add_normal", "apply_every", "sample_uniform", "scale_uniform"]

RandomizeFn = Callable[[np.ndarray, BatchRng], np.ndarray]


class _BoundFunction(functools.partial):
    """A function with its parameters. As a partial, it can be pickled, and checkpoints describe it by value."""

    def __repr__(self) -> str:
        return f"{self.func.__name__.lstrip('_')}({', '.join(map(repr, self.args))})"


def sample_uniform(low: ArrayLike, high: ArrayLike) -> RandomizeFn:
    """Replace the values by uniform draws.

    Args:
        low: The lower bound.
        high: The upper bound.

    Returns:
        A function for `randomize`.

    Raises:
        OptionError: A bound is not finite, or `low` exceeds `high`.

    Example:
        >>> {"gravity": sample_uniform(5, 15)}
        {'gravity': sample_uniform(5.0, 15.0)}
    """
    return _BoundFunction(_sample_uniform, *_check_bounds("sample_uniform", low, high))


def scale_uniform(low: ArrayLike, high: ArrayLike) -> RandomizeFn:
    """Multiply the values by uniform draws.

    Args:
        low: The smallest factor.
        high: The largest factor.

    Returns:
        A function for `randomize`.

    Raises:
        OptionError: A bound is not finite, or `low` exceeds `high`.

    Example:
        >>> {"model.body_mass": scale_uniform(0.8, 1.2)}
        {'model.body_mass': scale_uniform(0.8, 1.2)}
    """
    return _BoundFunction(_scale_uniform, *_check_bounds("scale_uniform", low, high))


def add_normal(std: ArrayLike) -> RandomizeFn:
    """Add Gaussian noise with mean 0 to the values.

    Args:
        std: The standard deviation. Elements for which it is 0 keep their values.

    Returns:
        A function for `randomize`.

    Raises:
        OptionError: `std` is negative or not finite.

    Example:
        >>> {"model.opt.gravity": add_normal([0, 0, 0.5])}
        {'model.opt.gravity': add_normal([0.0, 0.0, 0.5])}
    """
    checked_std = _check_parameter("add_normal", "std", std)
    if np.any(np.less(checked_std, 0)):
        raise OptionError(f"add_normal needs std >= 0, not {std!r}.")
    return _BoundFunction(_add_normal, checked_std)


def apply_every(step_count: int, fn: RandomizeFn) -> RandomizeFn:
    """Apply a function to the current values during each episode, and not to the defaults at a reset.

    Args:
        step_count: The number of agent steps from the start of an episode to the first call, and between calls.
        fn: `fn(current_values, rng)` returns the new values.

    Returns:
        A function for `randomize`.

    Raises:
        OptionError: `step_count` is below 1, or `fn` is itself a result of `apply_every`.

    Example:
        >>> {"data.qvel": apply_every(100, add_normal(0.5))}
        {'data.qvel': apply_every(100, add_normal(0.5))}
    """
    step_count = check_int("The step_count of apply_every", step_count, 1)
    check_callable("The fn of apply_every", fn)
    if get_step_interval(fn):
        raise OptionError(f"The fn of apply_every cannot be {fn!r}. Use one apply_every.")
    return _BoundFunction(_apply_every, step_count, fn)


def get_step_interval(fn: RandomizeFn) -> int | None:
    """Return the `step_count` of a result of `apply_every`, or None for any other function."""
    return fn.args[0] if isinstance(fn, _BoundFunction) and fn.func is _apply_every else None


def _sample_uniform(low: Any, high: Any, values: np.ndarray, rng: BatchRng) -> np.ndarray:
    _check_broadcast(values, low=low, high=high)
    return rng.uniform(low, high, values.shape[1:])


def _scale_uniform(low: Any, high: Any, values: np.ndarray, rng: BatchRng) -> np.ndarray:
    return values * _sample_uniform(low, high, values, rng)


def _add_normal(std: Any, values: np.ndarray, rng: BatchRng) -> np.ndarray:
    _check_broadcast(values, std=std)
    return values + rng.normal(0.0, std, values.shape[1:])


def _apply_every(step_count: int, fn: RandomizeFn, values: np.ndarray, rng: BatchRng) -> np.ndarray:
    return fn(values, rng)


def _check_parameter(function_name: str, name: str, value: Any) -> Any:
    # The result is a float, or nested lists of floats.
    try:
        array = np.asarray(value)
    except ValueError:  # a ragged sequence
        array = np.empty(0, object)
    if array.dtype.kind not in "iuf" or not np.isfinite(array).all():
        raise OptionError(f"The {name} of {function_name} must be a finite number or an array of them, not {value!r}.")
    return array.astype(float).tolist()


def _check_bounds(function_name: str, low: Any, high: Any) -> tuple[Any, Any]:
    bounds = (_check_parameter(function_name, "low", low), _check_parameter(function_name, "high", high))
    try:
        is_ordered = np.less_equal(*bounds).all()
    except ValueError:  # The shapes do not broadcast.
        is_ordered = False
    if not is_ordered:
        raise OptionError(f"{function_name} needs low <= high in every element, not low={low!r} and high={high!r}.")
    return bounds


def _check_broadcast(values: np.ndarray, **parameters: Any) -> None:
    # A parameter must fit one env's value, and must not span the env axis.
    field_shape = values.shape[1:]
    for name, parameter in parameters.items():
        if type(parameter) is float:
            continue
        try:
            np.broadcast_to(parameter, field_shape)
        except ValueError:
            raise ValueError(
                f"{name} has shape {np.shape(parameter)}, which does not broadcast to the field's shape {field_shape}."
            ) from None
