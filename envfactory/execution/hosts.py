"""Hosts run a shard in the main process or in a worker process. `ray.py` adds a host for Ray actors."""

import select
from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import Any

import numpy as np

from envfactory.execution.messages import Request, Shard, StepRequest
from envfactory.ipc.reaper import ProcessGroupReaper
from envfactory.ipc.worker import Worker


class Host(ABC):
    """Runs one shard. Each `send` must be followed by one `receive`."""

    is_inline = False
    """Whether the shard runs in the main process."""
    is_multiplexed = False
    """Whether other shards use the same process. `send` then only queues, until `begin_request` or a wait."""
    shares_memory = False
    """Whether the shard can map the shared file of the step buffers."""

    @abstractmethod
    def send(self, request: Request, by_value: bool) -> None:
        """Start `Shard.serve_request(request)`. Set `by_value` if the request may hold user-defined objects."""

    def begin_request(self) -> None:  # noqa: B027
        """Start work that `send` has deferred, such as the step of an inline batch with background threads."""

    @abstractmethod
    def wait_until_ready(self, timeout: float) -> bool:
        """Return whether the reply arrives, or the host fails, within `timeout` seconds."""

    @abstractmethod
    def receive(self) -> Any:
        """Return the reply. Raise WorkerError if the host has failed."""

    def get_wait_target(self) -> "Host | None":
        """Return the host to pass to `wait_for_any`, or None if the reply has already arrived."""
        return self

    @classmethod
    def wait_for_any(cls, hosts: Sequence[Any], timeout: float) -> None:
        """Block until one of `hosts` is ready, for at most `timeout` seconds."""
        raise NotImplementedError

    def mark_busy(self) -> None:
        """Make `discard_reply` wait for a broadcast step. Only a worker process takes part in those."""
        raise NotImplementedError

    def discard_reply(self, timeout: float) -> bool:
        """Discard any pending reply after an interruption. Return False if the host has to be replaced."""
        return self.wait_until_ready(timeout)

    def begin_close(self) -> None:  # noqa: B027
        """Start closing without waiting, so that several hosts close in parallel."""

    @abstractmethod
    def close(self, timeout: float) -> bool:
        """Close the envs. Return False if that took more than `timeout` seconds, and the host was killed."""


class InlineHost(Host):
    """Serves each request in `receive`, so that the main process steps its shard while the workers step the others."""

    is_inline = True

    def __init__(self) -> None:
        self._shard = Shard()

    def send(self, request: Request, by_value: bool) -> None:
        self._request = request
        self._has_begun = False

    def begin_request(self) -> None:
        if type(self._request) is StepRequest and not self._has_begun:
            self._has_begun = True
            self._shard.executor.begin_step(self._request.ids, self._request.actions)

    def wait_until_ready(self, timeout: float) -> bool:
        return True

    def receive(self) -> Any:
        request = self._request
        del self._request
        return self._shard.serve_request(request)

    def close(self, timeout: float) -> bool:
        self._shard.close()
        return True


class ProcessHost(Host):
    """Runs the shard in a worker process on this machine."""

    shares_memory = True

    def __init__(self, reaper: ProcessGroupReaper, descriptors: Sequence[int], spins: bool) -> None:
        self._worker = Worker(Shard, reaper, descriptors, spins)
        self._last_step_signature: tuple[Any, ...] | None = None
        """Set if the previous request was a step of all envs with a plain array of actions."""

    def send(self, request: Request, by_value: bool) -> None:
        signature = None
        if (
            type(request) is StepRequest
            and request.ids is None
            and not by_value
            and type(request.actions) is np.ndarray
        ):
            signature = (request.actions.dtype,)
            if signature == self._last_step_signature and request.video_ranks is None:
                # Only the action values differ from the previous request, so it needs no pickling.
                self._worker.send_bytes(request.actions.tobytes())
                return
        self._last_step_signature = None  # Stays None if `send` is interrupted.
        self._worker.send("serve_request", [request], by_value)
        self._last_step_signature = signature

    def wait_until_ready(self, timeout: float) -> bool:
        return self._worker.wait_until_ready(timeout)

    def receive(self) -> Any:
        return self._worker.receive()

    @classmethod
    def wait_for_any(cls, hosts: Sequence["ProcessHost"], timeout: float) -> None:
        poller = select.poll()
        for host in hosts:
            poller.register(host._worker.channel, select.POLLIN)
        poller.poll(timeout * 1000)

    def mark_busy(self) -> None:
        self._worker.mark_busy()

    def discard_reply(self, timeout: float) -> bool:
        return self._worker.discard_reply(timeout)

    def begin_close(self) -> None:
        self._worker.close_channel()

    def close(self, timeout: float) -> bool:
        return self._worker.stop(timeout)
