"""Moves data between NumPy arrays and the PyTorch tensors of `engine="warp"`. Importing this needs no PyTorch."""

import functools
import sys
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

Tensor = Any


def is_tensor(value: Any) -> bool:
    torch = sys.modules.get("torch")
    return torch is not None and isinstance(value, torch.Tensor)


def upload_array(values: Any, device: Any) -> Tensor:
    """Return a new tensor on `device`, without waiting for the operations that are queued there."""
    import torch

    return torch.from_numpy(np.array(values, order="C")).to(device, non_blocking=True)


def upload_arrays(arrays: Sequence[np.ndarray], device: Any) -> list[Tensor]:
    """Return 1-D arrays as tensors, with one transfer. No array may have larger elements than the one before it."""
    import torch

    buffer = torch.from_numpy(np.concatenate([array.view(np.uint8) for array in arrays])).to(device, non_blocking=True)
    parts = buffer.split_with_sizes([array.nbytes for array in arrays])
    return [part.view(to_torch_dtype(array.dtype)) for part, array in zip(parts, arrays, strict=True)]


def match_device(values: np.ndarray, reference: Any) -> Any:
    """Return `values` as the type of `reference`, which is an array or a tensor."""
    return values if type(reference) is np.ndarray else upload_array(values, reference.device)


def download_array(values: Any) -> Any:
    """Return a tensor as a new array, which waits for its device. Any other value is returned unchanged."""
    return values.detach().to("cpu", copy=True).numpy() if is_tensor(values) else values


def prepare_download(tensors: Sequence[Tensor]) -> tuple[list[np.ndarray], Callable[[], Any]]:
    """Return a new array for each tensor, and the function that fills them all with one transfer.

    Only that function waits for the device, so what the caller does before it overlaps the device's work.
    """
    import torch

    order = sorted(range(len(tensors)), key=lambda index: -tensors[index].itemsize)  # This aligns each array.
    source = torch.cat([_view_as_bytes(tensors[index]) for index in order])
    buffer = np.empty(len(source), np.uint8)
    arrays: list[Any] = [None] * len(tensors)
    offset = 0
    for index in order:
        arrays[index] = np.ndarray(tensors[index].shape, to_numpy_dtype(tensors[index].dtype), buffer, offset)
        offset += arrays[index].nbytes
    return arrays, functools.partial(torch.from_numpy(buffer).copy_, source)


def _view_as_bytes(tensor: Tensor) -> Tensor:
    """`contiguous` keeps any stride for an axis of length 0 or 1, which `view` would reject."""
    import torch

    return tensor.contiguous().as_strided((tensor.numel(),), (1,)).view(torch.uint8)


def convert_index(index: Any, device: Any) -> Any:
    """Return a NumPy index for tensors on `device`. PyTorch's own conversion would wait for the device."""
    if type(index) is tuple:
        return tuple(convert_index(item, device) for item in index)
    if type(index) is not np.ndarray:
        return index
    return upload_array(index.nonzero()[0] if index.dtype == bool else index, device)


def assign_items(tensor: Tensor, index: Any, values: Any) -> None:
    """Run `tensor[index] = values`, where `index` and `values` may be NumPy's."""
    import torch

    if not is_tensor(values):
        values = upload_array(values, tensor.device)
    with torch.inference_mode():  # Otherwise a tensor that a step has created in this mode cannot be written.
        tensor[convert_index(index, tensor.device)] = values.to(tensor.dtype)


def get_namespace() -> Any:
    """Return the array API functions for tensors."""
    import array_api_compat.torch

    return array_api_compat.torch


@functools.cache
def to_numpy_dtype(dtype: Any) -> np.dtype:
    """Return NumPy's equivalent of a PyTorch dtype. That of bfloat16, which NumPy lacks, is float32."""
    return np.dtype(str(dtype).removeprefix("torch.").replace("bfloat16", "float32"))


@functools.cache
def to_torch_dtype(dtype: Any) -> Any:
    """Return PyTorch's equivalent of a NumPy dtype."""
    import torch

    return getattr(torch, np.dtype(dtype).name)
