"""The array operations that NumPy and PyTorch spell differently. A tensor implies that PyTorch is imported."""

import sys
from collections.abc import Sequence
from typing import Any

import numpy as np


def concatenate_arrays(arrays: Sequence[Any], axis: int) -> Any:
    """Concatenate NumPy arrays, or tensors, along `axis`."""
    if isinstance(arrays[0], np.ndarray):
        return np.concatenate(arrays, axis)
    return sys.modules["torch"].cat(tuple(arrays), axis)


def cast_tensor(tensor: Any, dtype: np.dtype) -> Any:
    """Return `tensor` in the PyTorch dtype that corresponds to `dtype`."""
    return tensor.to(getattr(sys.modules["torch"], dtype.name))


class ArrayConstant:
    """An operand for NumPy arrays and for tensors. It is copied to each device once."""

    def __init__(self, array: np.ndarray) -> None:
        self._array = array
        self._tensors: dict[Any, Any] = {}

    def get_like(self, values: Any) -> Any:
        """Return the constant, in its own dtype, with the array type and the device of `values`."""
        if isinstance(values, np.ndarray):
            return self._array
        if values.device not in self._tensors:
            self._tensors[values.device] = sys.modules["torch"].tensor(self._array, device=values.device)
        return self._tensors[values.device]
