"""The arrays and the namespace `xp` that task code gets with `engine="warp"`.

A graph cannot copy from the host. So each NumPy array, list of indices or number that task code combines with a tensor
becomes a constant on the device, which is uploaded once, in a trial run before the capture.
"""

import contextlib
import contextvars
import functools
import inspect
import types
from collections.abc import Callable, Iterator
from typing import Any

import array_api_compat.torch
import array_api_compat.torch.linalg
import numpy as np
import torch

from envfactory.utils.tensors import to_torch_dtype

_CREATION_FUNCTIONS = frozenset({"arange", "empty", "eye", "full", "linspace", "ones", "zeros"})
_BINARY_FUNCTIONS = frozenset(
    {"add", "atan2", "copysign", "divide", "floor_divide", "hypot", "logaddexp", "maximum", "minimum", "multiply"}
    | {"equal", "greater", "greater_equal", "less", "less_equal", "not_equal", "pow", "remainder", "subtract"}
)
_OPERAND_COUNTS = {
    "where": 3,
    "take": 2,
    "cross": 2,
    **dict.fromkeys(_BINARY_FUNCTIONS, 2),
    **dict.fromkeys(_CREATION_FUNCTIONS, 0),
}
"""How many leading arguments of a function are arrays, for which NumPy also takes numbers. The default is 1."""
_DIFFERENT_FUNCTIONS = frozenset(
    {"gradient", "histogram", "median", "nanmedian", "put", "random", "select", "split", "trace", "transpose", "unique"}
)
"""They are not in the array API, and PyTorch's have other results than NumPy's."""
_ARITHMETIC_OPERATORS = ("add", "sub", "mul", "truediv", "floordiv", "mod", "pow", "and", "or", "xor")
_OPERATORS = (
    *(prefix + name for name in _ARITHMETIC_OPERATORS for prefix in ("", "r", "i")),
    *("matmul", "rmatmul", "lt", "le", "gt", "ge", "eq", "ne"),
)
_NUMBER_TYPES = (int, float, np.generic)
_active_constants: contextvars.ContextVar["Constants | None"] = contextvars.ContextVar("constants", default=None)


class Constants:
    """The host values that a task has used, as tensors.

    Attributes:
        is_recording: Whether new values are kept. A task that is not captured may use new ones at every step.
    """

    def __init__(self, device: str) -> None:
        self.device = device
        self.is_recording = True
        self._tensors: dict[tuple[Any, ...], torch.Tensor] = {}

    @contextlib.contextmanager
    def activate(self) -> Iterator[None]:
        """Let the operators of `TaskArray` use these constants."""
        token = _active_constants.set(self)
        try:
            yield
        finally:
            _active_constants.reset(token)

    def get_tensor(self, values: Any) -> torch.Tensor:
        """Return `values` on the device, with floats as float32. The result must not be modified."""
        array = np.asarray(values)
        array = np.array(array, np.float32 if array.dtype.kind == "f" else array.dtype, order="C")
        key = (array.shape, array.dtype, array.tobytes())
        tensor = self._tensors.get(key)
        if tensor is None:
            tensor = torch.from_numpy(array).to(self.device)  # This waits, so a value that keeps changing is noticed.
            if self.is_recording:
                self._tensors[key] = tensor
        return tensor

    def convert_argument(self, value: Any) -> Any:
        """Replace the NumPy arrays in `value`, which may be a list or a tuple."""
        if type(value) in (list, tuple):
            return type(value)(map(self.convert_argument, value))
        if isinstance(value, np.ndarray):
            return self.get_tensor(value).clone()  # A function may return a view, which the task may modify.
        if isinstance(value, TaskArray):
            return value.as_subclass(torch.Tensor)
        return value.item() if isinstance(value, np.generic) else value

    def convert_index(self, index: Any) -> Any:
        """Replace the NumPy arrays and the lists in `index`. A mask becomes indices, whose number is then fixed."""
        if type(index) is tuple:
            if any(isinstance(item, list) or getattr(item, "ndim", 0) for item in index):
                # Beside an array, NumPy counts an integer as an array too, which can change the order of the axes.
                index = tuple(
                    [item] if type(item) is not bool and isinstance(item, int | np.integer) else item for item in index
                )
            return tuple(map(self.convert_index, index))
        if not isinstance(index, list | np.ndarray):
            return index
        array = np.asarray(index)
        if array.dtype != bool:
            return self.get_tensor(array.astype(np.int64, casting="same_kind" if array.size else "unsafe"))
        return self.get_tensor(array.nonzero()[0] if array.ndim == 1 else array)


class TaskArray(torch.Tensor):
    """A tensor whose operators and indices also accept NumPy's values, on every device.

    NumPy's functions reject it on every device too, so that a task that runs with `device="cpu"` also runs on a GPU.
    """

    __array_ufunc__ = None
    flags = types.SimpleNamespace(writeable=True)
    """For `DataView`. `WarpPhysics` detects writes to read-only fields afterwards."""

    def __array__(self, *args: Any, **kwargs: Any) -> np.ndarray:
        raise TypeError("NumPy cannot read a task's arrays with engine='warp'. Use the functions of self.xp.")

    def __getitem__(self, index: Any) -> Any:
        return super().__getitem__(_get_constants(self).convert_index(index))

    def __setitem__(self, index: Any, values: Any) -> None:
        constants = _get_constants(self)
        is_masked_fill = isinstance(index, torch.Tensor) and index.dtype == torch.bool and np.isscalar(values)
        if not is_masked_fill:  # PyTorch needs the number itself for that, or else it counts the mask on the host.
            values = (values if isinstance(values, torch.Tensor) else constants.get_tensor(values)).to(self.dtype)
        super().__setitem__(constants.convert_index(index), values.item() if isinstance(values, np.generic) else values)

    def numpy(self, *args: Any, **kwargs: Any) -> np.ndarray:
        return self.__array__()

    # NumPy's methods that PyTorch lacks, or defines differently.

    def astype(self, dtype: Any) -> Any:
        return self.to(_convert_dtype(dtype), copy=True)

    def transpose(self, *axes: Any) -> Any:
        return self.permute(*axes or reversed(range(self.ndim)))

    def repeat(self, repeats: Any, axis: int | None = None) -> Any:
        return TaskNamespace(_get_constants(self)).repeat(self, repeats, axis=axis)

    def take(self, indices: Any, axis: int | None = None) -> Any:
        return TaskNamespace(_get_constants(self)).take(self, indices, axis=axis)

    def nonzero(self) -> Any:
        return torch.nonzero(self, as_tuple=True)

    def copy(self) -> Any:
        return self.clone()

    def clip(self, min: Any = None, max: Any = None) -> Any:
        constants = _get_constants(self)
        bounds = [
            bound if bound is None or isinstance(bound, torch.Tensor) else constants.get_tensor(bound)
            for bound in (min, max)
        ]
        return torch.clamp(self, *bounds)


def _get_constants(array: torch.Tensor) -> Constants:
    """Return the constants of the running task, or new ones for an array that is used outside of a task."""
    return _active_constants.get() or Constants(str(array.device))


def _convert_dtype(dtype: Any) -> torch.dtype | None:
    """Accept Python's and NumPy's dtypes too."""
    if dtype is None or isinstance(dtype, torch.dtype):
        return dtype
    return torch.float32 if dtype is float else to_torch_dtype(dtype)


def _make_operator(name: str) -> Callable[[TaskArray, Any], Any]:
    operator = getattr(torch.Tensor, name)

    def apply_operator(self: Any, other: Any) -> Any:
        if isinstance(other, list | tuple | np.ndarray):
            other = _get_constants(self).get_tensor(other)
        elif isinstance(other, np.generic):
            other = other.item()
        if name.endswith(("matmul__", "sub__")) and name != "__isub__":  # PyTorch does not promote their operands.
            dtype = torch.result_type(self, other)
            self = self.to(dtype)
            other = other.to(dtype) if isinstance(other, torch.Tensor) else other
        return operator(self, other)

    return apply_operator


def _make_reduction(name: str) -> Callable[..., Any]:
    def reduce_array(self: TaskArray, axis: Any = None, *, keepdims: bool = False) -> Any:
        return getattr(TaskNamespace(_get_constants(self)), name)(self, axis=axis, keepdims=keepdims)

    return reduce_array


for _name in ("max", "min", "std", "var"):
    setattr(TaskArray, _name, _make_reduction(_name))
for _name in _OPERATORS:
    setattr(TaskArray, f"__{_name}__", _make_operator(f"__{_name}__"))


class TaskNamespace:
    """The array API for PyTorch, whose results are `TaskArray`s on one device."""

    def __init__(self, constants: Constants, module: Any = array_api_compat.torch) -> None:
        self._constants = constants
        self._module = module

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_"):
            raise AttributeError(name)
        if self._module is array_api_compat.torch and name in _DIFFERENT_FUNCTIONS:
            raise AttributeError(f"xp.{name} is not in the array API standard, so engine='warp' does not have it.")
        value = getattr(array_api_compat.torch.linalg if name == "cross" else self._module, name)
        if inspect.ismodule(value):
            return TaskNamespace(self._constants, value)
        return functools.partial(self._call_function, name, value) if callable(value) else value

    def asarray(self, values: Any, dtype: Any = None, copy: bool | None = None) -> Any:
        if not isinstance(values, torch.Tensor):
            values = self._constants.get_tensor(values)
            copy = True
        return values.to(dtype=_convert_dtype(dtype), copy=bool(copy)).as_subclass(TaskArray)

    def astype(self, values: Any, dtype: Any) -> Any:
        return self.asarray(values).astype(dtype)

    def clip(self, values: Any, min: Any = None, max: Any = None) -> Any:
        return self.asarray(values).clip(min, max)

    def _call_function(self, name: str, function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        constants = self._constants
        operand_count = _OPERAND_COUNTS.get(name, 1)
        arguments = [
            np.array(value) if index < operand_count and _is_host_operand(value) else value
            for index, value in enumerate(args)
        ]
        if name in _CREATION_FUNCTIONS:
            kwargs["device"] = constants.device
        if "dtype" in kwargs:
            kwargs["dtype"] = _convert_dtype(kwargs["dtype"])
        result = function(*constants.convert_argument(arguments), **kwargs)
        return _to_task_arrays(result)


def _to_task_arrays(result: Any) -> Any:
    if type(result) in (list, tuple):
        return type(result)(map(_to_task_arrays, result))
    return result.as_subclass(TaskArray) if isinstance(result, torch.Tensor) else result


def _is_host_operand(value: Any) -> bool:
    """Return whether `value` is a number or a nested list of numbers, as opposed to a list of arrays."""
    return all(map(_is_host_operand, value)) if isinstance(value, list | tuple) else isinstance(value, _NUMBER_TYPES)
