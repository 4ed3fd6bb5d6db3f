"""Wakes all workers with one system call, and wakes the main process once, when the last worker has finished.

All synchronization goes through `eventfd` descriptors. Their system calls also order the accesses to shared memory.
"""

import contextlib
import functools
import os
import select
from collections.abc import Callable
from typing import NamedTuple

from envfactory.ipc.standalone.transport import BusyWaiter, Channel

IS_SUPPORTED = hasattr(os, "eventfd")


class BroadcastDescriptors(NamedTuple):
    """The `eventfd` descriptors that the main process shares with its workers."""

    start: int
    """Written by the main process. It is never read, and each write is an edge-triggered event in every worker."""
    countdown: int
    """A semaphore that starts at one less than the number of workers. The last worker to finish finds it at zero."""
    finish: int
    """Written by the last worker, and edge-triggered in the main process."""


class Broadcaster:
    """The endpoint of the main process.

    Args:
        worker_count: The number of workers that each have a `BroadcastListener`.
        spins: Whether `wait_until_finished` busy-waits briefly before it blocks.
    """

    def __init__(self, worker_count: int, spins: bool) -> None:
        self._worker_count = worker_count
        self._spins = spins
        self._is_finished = True
        with contextlib.ExitStack() as resources:
            descriptors = []
            for _ in BroadcastDescriptors._fields:
                descriptors.append(os.eventfd(0, os.EFD_CLOEXEC | os.EFD_NONBLOCK | os.EFD_SEMAPHORE))
                resources.callback(os.close, descriptors[-1])
            self.descriptors = BroadcastDescriptors(*descriptors)
            self._poller = resources.enter_context(select.epoll())
            self._poller.register(self.descriptors.finish, select.EPOLLIN | select.EPOLLET)
            self._resources = resources.pop_all()
        self._waiter = BusyWaiter(functools.partial(self._poller.poll, 0, 1))

    def wake_workers(self) -> None:
        """Start a broadcast. All workers must be idle."""
        if not self._is_finished:  # The previous broadcast was abandoned, so its signals may remain.
            self._poller.poll(0, 1)
            while _try_decrement(self.descriptors.countdown):
                pass
        self._is_finished = False
        if self._worker_count > 1:
            os.eventfd_write(self.descriptors.countdown, self._worker_count - 1)
        os.eventfd_write(self.descriptors.start, 1)

    def wait_until_finished(self, timeout: float) -> bool:
        """Return whether all workers finish within `timeout` seconds. A worker that has exited never does."""
        if not self._is_finished:
            self._is_finished = bool((self._spins and timeout and self._waiter.wait()) or self._poller.poll(timeout, 1))
        return self._is_finished

    def close(self) -> None:
        """Close the descriptors."""
        self._resources.close()


class BroadcastListener:
    """The endpoint of one worker. It must be created while no broadcast can start."""

    def __init__(self, descriptors: BroadcastDescriptors, channel: Channel) -> None:
        for descriptor in descriptors:
            os.set_inheritable(descriptor, False)
        self._descriptors = descriptors
        self._channel = channel
        self._poller = select.epoll()
        self._poller.register(descriptors.start, select.EPOLLIN | select.EPOLLET)
        self._poller.poll(0)  # Discards the event of the broadcasts before this worker started.
        self._poller.register(channel, select.EPOLLIN)
        self._waiter = BusyWaiter(functools.partial(self._poller.poll, 0, 2))

    def serve_until_message(self, handle_broadcast: Callable[[], None]) -> None:
        """Call `handle_broadcast` for each broadcast, until the channel has a message or EOF.

        A broadcast is always handled before a message that was sent after it.
        """
        channel = self._channel
        start_event = (self._descriptors.start, select.EPOLLIN)
        while True:
            events: list[tuple[int, int]] = []
            if not channel.has_buffered_data():
                events = (channel.spins and self._waiter.wait()) or self._poller.poll(-1, 2)
            # epoll does not check its descriptors atomically, so it can report a message and omit an earlier broadcast.
            # A poll that starts after the message has arrived cannot omit it.
            if start_event not in events and start_event not in self._poller.poll(0, 2):
                return
            handle_broadcast()
            if not _try_decrement(self._descriptors.countdown):
                os.eventfd_write(self._descriptors.finish, 1)


def _try_decrement(semaphore_descriptor: int) -> bool:
    """Decrement a semaphore atomically. Return False if it is zero."""
    try:
        os.eventfd_read(semaphore_descriptor)
    except BlockingIOError:
        return False
    return True
