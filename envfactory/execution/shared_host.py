"""Runs several shards in one worker or actor, if `num_workers` or Ray's resources do not allow one each."""

from dataclasses import dataclass
from typing import Any

from envfactory.execution.hosts import Host
from envfactory.execution.messages import Request, Shard
from envfactory.ipc.child import WorkerError
from envfactory.ipc.pickling import dump_reply, dump_request, load_reply, load_request


@dataclass
class ServeShards:
    """Pickled requests by shard index. The replies are pickled one by one too, so that a failure stays separate."""

    requests: dict[int, bytes]

    def run(self, shard: Shard) -> dict[int, bytes]:
        replies = {}
        for index, data in self.requests.items():
            if index not in shard.subshards:
                shard.subshards[index] = Shard()
            replies[index] = dump_reply(shard.subshards[index].serve_request(load_request(data)))
        return replies


class HostMultiplexer:
    """Collects the requests of several shards, and sends them to one host as a single message."""

    def __init__(self, host: Host) -> None:
        self.host = host
        self.queued_requests: dict[int, bytes] = {}
        self.replies: dict[int, bytes] = {}
        self.failure: str | None = None
        """Once the host is lost or closed, the message of the WorkerError that each of its shards gets."""
        self._is_busy = False
        self._is_closed = False

    def flush(self) -> None:
        """Send the queued requests, unless the host is still serving earlier ones."""
        if self.queued_requests and not self._is_busy and self.failure is None:
            request = ServeShards(self.queued_requests)
            self.queued_requests = {}
            self._is_busy = True
            self.host.send(request, by_value=False)

    def has_result(self, index: int) -> bool:
        return index in self.replies or self.failure is not None

    def wait_for_result(self, index: int, timeout: float) -> bool:
        """Return whether shard `index` has a result. The timeout applies to each of at most two messages."""
        while not self.has_result(index):
            self.flush()
            if not self.host.wait_until_ready(timeout):
                return False
            self._receive_replies()
        self.flush()
        return True

    def _receive_replies(self) -> None:
        try:
            replies = self.host.receive()
        except WorkerError as error:
            self.failure = str(error)
            return
        if isinstance(replies, Exception):
            self.failure = f"could not read a request: {replies!r}"
            return
        self.replies.update(replies)
        self._is_busy = False

    def discard_replies(self, timeout: float) -> bool:
        """Drop all requests and replies. Return False if the host has to be replaced."""
        self.queued_requests = {}
        self.replies.clear()
        self._is_busy = False
        return self.failure is None and self.host.discard_reply(timeout)

    def close(self, timeout: float) -> bool:
        """Close the host, and with it all of its shards. Return False if it had to be killed."""
        if self._is_closed:
            return True
        self.failure = self.failure or "was stopped to restart another of its shards."
        closed_in_time = self.host.close(timeout)
        self._is_closed = True
        return closed_in_time


class SharedHost(Host):
    """One shard's connection to a `HostMultiplexer`."""

    is_multiplexed = True

    def __init__(self, multiplexer: HostMultiplexer, index: int) -> None:
        self._multiplexer = multiplexer
        self._index = index
        self.shares_memory = multiplexer.host.shares_memory

    def send(self, request: Request, by_value: bool) -> None:
        self._multiplexer.queued_requests[self._index] = dump_request(request, by_value)

    def begin_request(self) -> None:
        self._multiplexer.flush()

    def wait_until_ready(self, timeout: float) -> bool:
        return self._multiplexer.wait_for_result(self._index, timeout)

    def receive(self) -> Any:
        if self._index not in self._multiplexer.replies:
            raise WorkerError(self._multiplexer.failure)
        return load_reply(self._multiplexer.replies.pop(self._index))

    def get_wait_target(self) -> Host | None:
        return None if self._multiplexer.has_result(self._index) else self._multiplexer.host

    def discard_reply(self, timeout: float) -> bool:
        return self._multiplexer.discard_replies(timeout)

    def begin_close(self) -> None:
        self._multiplexer.host.begin_close()

    def close(self, timeout: float) -> bool:
        return self._multiplexer.close(timeout)
