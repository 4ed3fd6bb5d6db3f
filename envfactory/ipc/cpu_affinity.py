"""Pins an engine process to the core of the thread that waits for it.

The thread and the engine alternate at every tic and never run concurrently. Without pinning, each switch wakes another
core, which takes longer than the tic itself.
"""

import contextlib
import ctypes
import os

from envfactory.utils import system

_get_current_core = ctypes.PyDLL(None).sched_getcpu if system.IS_LINUX else None


class SameCoreAffinity:
    """A context manager that pins the current thread and an engine to the thread's current core.

    On exit, it restores the affinity of the current thread only.

    Args:
        thread_ids: The ID of the engine's process, and of each thread that forwards calls to it.
    """

    def __init__(self, *thread_ids: int) -> None:
        self._thread_ids = thread_ids
        self._pinned_core = -1
        self._original_affinity: set[int] = set()

    def __enter__(self) -> None:
        if _get_current_core is None:
            return
        # A sandbox may forbid these calls. If the engine has exited, ViZDoom raises a clearer error.
        with contextlib.suppress(OSError):
            core = _get_current_core()
            affinity = os.sched_getaffinity(0)
            if core not in affinity:
                return
            os.sched_setaffinity(0, (core,))
            self._original_affinity = affinity
            if core != self._pinned_core:
                for thread_id in self._thread_ids:
                    os.sched_setaffinity(thread_id, (core,))
                self._pinned_core = core

    def __exit__(self, *exception_info: object) -> None:
        if self._original_affinity:
            os.sched_setaffinity(0, self._original_affinity)
