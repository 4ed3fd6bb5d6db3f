"""Detects patches to the methods of dm_control that `ControlEnv` otherwise bypasses for speed."""

import contextlib
from typing import Any

_DEFINING_FILES = ("dm_control/rl/control.py", "dm_control/mujoco/engine.py")


def is_patched(method: Any) -> bool:
    """Return whether a method of an `Environment` or a `Physics` is defined outside dm_control.

    The code object identifies its file even if the patch uses `functools.wraps`, or predates this module's import.
    """
    code = getattr(method, "__code__", None)
    if code is not None and code.co_filename == contextlib.contextmanager.__code__.co_filename:
        return is_patched(method.__wrapped__)
    return code is None or not code.co_filename.endswith(_DEFINING_FILES)
