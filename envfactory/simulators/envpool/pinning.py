"""Chooses the cores to which a pool pins its threads, so that no two processes pin theirs to the same core."""

import contextlib
import os
import socket
import weakref

from envfactory.utils import launcher, system

_LOCK_NAME_PREFIX = "\0envfactory-core-"


class CoreReservation:
    """Reserves `cores` among all processes that use envfactory, until it is garbage collected.

    The lock of a core is a name in Linux's abstract socket namespace. It needs no file, accepts no connections, and is
    released when its process exits.

    Raises:
        OSError: Another process has reserved one of the cores.
    """

    def __init__(self, cores: range) -> None:
        self.cores = cores
        with contextlib.ExitStack() as locks:
            for core in cores:
                lock = locks.enter_context(socket.socket(socket.AF_UNIX))
                system.close_after_fork.add(lock)
                lock.bind(f"{_LOCK_NAME_PREFIX}{core}")
            weakref.finalize(self, locks.pop_all().close)


_reservations: weakref.WeakValueDictionary[tuple[int, range], CoreReservation] = weakref.WeakValueDictionary()
"""By process ID and cores. The pools of one process share a reservation."""


def reserve_cores(thread_count: int) -> CoreReservation | None:
    """Return one core per thread, or None if the threads should not be pinned.

    They are pinned if the job's processes on this machine together have one thread per core, and the cores are free.
    """
    process_count = launcher.count_local_processes()
    local_rank = launcher.get_local_rank() % process_count
    if not system.is_pinned_to_first_cores(thread_count * process_count):
        return None
    cores = range(local_rank * thread_count, (local_rank + 1) * thread_count)
    key = (os.getpid(), cores)
    reservation = _reservations.get(key)
    if reservation is None:
        with contextlib.suppress(OSError):
            reservation = CoreReservation(cores)
            _reservations[key] = reservation
    return reservation
