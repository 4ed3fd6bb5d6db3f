"""Chooses the GPU on which this process renders: the visible GPU whose index is the process's local rank."""

import ctypes
import functools
import os
from typing import Any, NamedTuple

from envfactory.utils import launcher

DEVICE_VARIABLE = "MUJOCO_EGL_DEVICE_ID"
_EGL_CUDA_DEVICE_NV = 0x323A
_MAX_DEVICES = 64


class RenderDevice(NamedTuple):
    """One GPU, in the two numberings that libraries use for `MUJOCO_EGL_DEVICE_ID`."""

    cuda_index: int
    """The index among the visible GPUs, for MuJoCo."""
    egl_index: int
    """The index among all EGL devices, for envpool."""


def choose_device(egl: Any) -> RenderDevice | None:
    """Return this process's GPU, or None if the user has chosen one or each library's default is right.

    Args:
        egl: The EGL library, or None if it is not installed.
    """
    local_rank = launcher.get_local_rank()
    visible_devices = os.environ.get("CUDA_VISIBLE_DEVICES")
    if egl is None or os.environ.get(DEVICE_VARIABLE) or not (local_rank or visible_devices):
        return None
    egl_indices = query_cuda_devices(egl)
    if not egl_indices:
        return None
    # A driver reports either the physical IDs of all GPUs, or only the visible GPUs, numbered from 0.
    entries = [entry.strip() for entry in (visible_devices or "").split(",")]
    cuda_ids = [int(entry) for entry in entries if entry.isdigit()]
    if not cuda_ids or not egl_indices.keys() >= set(cuda_ids):
        cuda_ids = sorted(egl_indices)
    cuda_index = local_rank % len(cuda_ids)
    return RenderDevice(cuda_index, egl_indices[cuda_ids[cuda_index]])


@functools.cache
def query_cuda_devices(egl: Any) -> dict[int, int]:
    """Return the index of each EGL device that is an NVIDIA GPU, by the CUDA ID that its driver reports."""
    get_address = ctypes.CFUNCTYPE(ctypes.c_void_p, ctypes.c_char_p)(("eglGetProcAddress", egl))
    addresses = [get_address(name) for name in (b"eglQueryDevicesEXT", b"eglQueryDeviceAttribEXT")]
    if not all(addresses):
        return {}
    query_devices = ctypes.CFUNCTYPE(ctypes.c_uint, ctypes.c_int, ctypes.c_void_p, ctypes.c_void_p)(addresses[0])
    query_attribute = ctypes.CFUNCTYPE(ctypes.c_uint, ctypes.c_void_p, ctypes.c_int, ctypes.c_void_p)(addresses[1])
    devices = (ctypes.c_void_p * _MAX_DEVICES)()
    device_count = ctypes.c_int()
    query_devices(_MAX_DEVICES, devices, ctypes.byref(device_count))
    egl_indices: dict[int, int] = {}
    for egl_index in range(device_count.value):
        cuda_id = ctypes.c_ssize_t()
        if query_attribute(devices[egl_index], _EGL_CUDA_DEVICE_NV, ctypes.byref(cuda_id)):
            egl_indices.setdefault(cuda_id.value, egl_index)
    egl.eglGetError()  # Clears the error from a device that is not a CUDA device.
    return egl_indices
