"""Imports Warp without its startup messages, and shows the progress of kernel compilation."""

import contextlib
import functools
import os
import sys
import tempfile
import threading
from collections.abc import Iterator
from types import ModuleType
from typing import Any

from envfactory.core.errors import OptionError, require_module
from envfactory.tasks.warp.private import watch_compilation

_STDERR_FD = 2
_MISSING_DRIVER_WARNING = "Warp CUDA warning: Could not find or load the NVIDIA CUDA driver"
_progress_lock = threading.Lock()


@functools.cache
def import_warp() -> tuple[ModuleType, ModuleType]:
    """Return the modules `warp` and `mujoco_warp`, initialized.

    Warp's log level is raised from its default, which prints a banner and a line per kernel.

    Raises:
        MissingDependency: The extra `warp` is not installed.
    """
    warp = require_module("warp", "warp")
    if warp.config.log_level == warp.LOG_INFO:
        warp.config.log_level = warp.LOG_WARNING
    with _filter_native_stderr(_MISSING_DRIVER_WARNING):
        warp.init()
    return warp, require_module("mujoco_warp", "warp")


def find_device(name: str) -> Any:
    """Return the Warp device "cpu", "cuda" or "cuda:N".

    Raises:
        OptionError: Warp finds no such GPU.
    """
    warp, _ = import_warp()
    gpu_count = warp.get_cuda_device_count()
    if name != "cpu" and int(name.partition(":")[2] or 0) >= gpu_count:
        raise OptionError(
            f"device={name!r} is not available: Warp finds {gpu_count} NVIDIA GPUs with a working driver. Check "
            "nvidia-smi and CUDA_VISIBLE_DEVICES, or pass device='cpu'."
        )
    return warp.get_device(name)


@contextlib.contextmanager
def show_compile_progress(description: str) -> Iterator[None]:
    """Show one progress line on stderr, from the first kernel that is not in Warp's cache to the end of the block.

    Args:
        description: The start of the line, such as "Compiling the renderer". Of nested blocks, the outermost is shown.
    """
    from tqdm import tqdm

    import_warp()
    if not _progress_lock.acquire(blocking=False):
        yield
        return
    with contextlib.ExitStack() as stack:
        stack.callback(_progress_lock.release)

        @functools.cache
        def get_progress_bar() -> tqdm:
            bar_format = "{desc} (first use only): module {n} [{elapsed}]"
            return stack.enter_context(tqdm(desc=description, bar_format=bar_format, leave=False, mininterval=0))

        stack.enter_context(watch_compilation(lambda: get_progress_bar().update()))
        yield


@contextlib.contextmanager
def _filter_native_stderr(prefix: str) -> Iterator[None]:
    """Drop the lines starting with `prefix` from what native code writes to stderr during the block."""
    with tempfile.TemporaryFile("w+", errors="replace") as captured:
        stderr_copy = os.dup(_STDERR_FD)
        os.dup2(captured.fileno(), _STDERR_FD)
        try:
            yield
        finally:
            os.dup2(stderr_copy, _STDERR_FD)
            os.close(stderr_copy)
            captured.seek(0)
            sys.stderr.writelines(line for line in captured if not line.startswith(prefix))
