"""Checks the arrays that users' functions return, such as `reward_fn` or the methods of a `MujocoTask`."""

import reprlib
from typing import Any

import numpy as np

from envfactory.utils import tensors

_ACCEPTED_KINDS = {"b": "b", "i": "biu", "u": "biu", "f": "biuf"}
_KIND_NAMES = {"b": "booleans", "i": "integers", "u": "integers", "f": "real numbers"}


def check_output(
    value: Any, function_name: str, shape: tuple[int, ...], dtype: Any = np.float64, device: Any = None
) -> Any:
    """Return what a user's function returned as a new array of `dtype`. Nothing is broadcast.

    Args:
        value: The return value.
        function_name: The name of the function in error messages.
        shape: The expected shape, whose first axis is over the envs of the call.
        dtype: The dtype of the result. A float dtype accepts any real numbers, an integer dtype accepts integers and
            booleans, and bool accepts only booleans.
        device: If set, the result is a tensor there. The caller must then check that a tensor `value` is finite, since
            that needs a wait for the device.

    Raises:
        ValueError: `value` has another shape or an unsuitable dtype, or is not finite in `dtype`.
    """
    if device is not None:
        return _check_tensor_output(value, function_name, shape, np.dtype(dtype), device)
    if type(value) is np.ndarray and value.dtype == dtype and value.shape == shape:
        array = value.copy()
    else:
        array = _convert_output(value, function_name, shape, np.dtype(dtype))
    if array.dtype.kind == "f" and 0 in np.isfinite(array).tobytes():  # Faster than `all()`.
        index = tuple(np.argwhere(~np.isfinite(array))[0].tolist())
        raise ValueError(
            f"{function_name} must return values that are finite in {array.dtype}, but its result of shape {shape} "
            f"has {np.asarray(value)[index]} at index {index}."
        )
    return array


def _check_tensor_output(value: Any, function_name: str, shape: tuple[int, ...], dtype: np.dtype, device: Any) -> Any:
    if not tensors.is_tensor(value):
        return tensors.upload_array(check_output(value, function_name, shape, dtype), device)
    _check_layout(tuple(value.shape), tensors.to_numpy_dtype(value.dtype), function_name, shape, dtype)
    return value.detach().to(device, tensors.to_torch_dtype(dtype), copy=True)


def _describe_expectation(function_name: str, shape: tuple[int, ...], dtype: np.dtype) -> str:
    return f"{function_name} must return {_KIND_NAMES[dtype.kind]} in an array of shape {shape}, one row per env"


def _check_layout(
    actual_shape: tuple[int, ...], actual_dtype: np.dtype, function_name: str, shape: tuple[int, ...], dtype: np.dtype
) -> None:
    if actual_shape != shape or actual_dtype.kind not in _ACCEPTED_KINDS[dtype.kind]:
        expected = _describe_expectation(function_name, shape, dtype)
        raise ValueError(f"{expected}, but returned shape {actual_shape} and dtype {actual_dtype}.")


def _convert_output(value: Any, function_name: str, shape: tuple[int, ...], dtype: np.dtype) -> np.ndarray:
    expected = _describe_expectation(function_name, shape, dtype)
    try:
        array = np.asarray(value)
    except ValueError:  # a ragged sequence
        array = np.empty(0, object)
    if array.dtype.kind not in "biufc":
        raise ValueError(f"{expected}, but returned {reprlib.repr(value)}.")
    _check_layout(array.shape, array.dtype, function_name, shape, dtype)
    if np.can_cast(array.dtype, dtype):
        return array.astype(dtype)
    with np.errstate(over="ignore"):  # The caller reports the infinite values.
        result = array.astype(dtype)
    if dtype.kind != "f" and (result != array).any():
        raise ValueError(f"{expected}, but returned {array[result != array][0]}, which does not fit {dtype}.")
    return result
