"""Request-reply messaging over a pair of pipes, for workers and for external interpreters."""

from __future__ import annotations

import contextlib
import functools
import os
import select
import time
from collections.abc import Callable
from typing import Any

SPIN_SECONDS = 1e-3
MAX_BACKOFF_EXPONENT = 8
HEADER_SIZE = 8
MAX_ATOMIC_MESSAGE_SIZE = select.PIPE_BUF - HEADER_SIZE
"""A message of up to this many bytes is written completely or not at all."""
ECHO_PREFIX = b"#"
"""The server returns a message with this prefix unchanged. No pickle starts with it."""
_FIRST_READ_SIZE = 1 << 14
_READ_SIZE = 1 << 16


class BusyWaiter:
    """Calls `poll`, which must not block, for up to `SPIN_SECONDS`. It backs off while that finds nothing."""

    def __init__(self, poll: Callable[[], Any]) -> None:
        self._poll = poll
        self._backoff_exponent = 0
        self._spins_to_skip = 0

    def wait(self) -> Any:
        """Return the first true result of `poll()`, or None."""
        poll = self._poll
        events = poll()
        if events:
            return events
        if self._spins_to_skip:
            self._spins_to_skip -= 1
            return None
        deadline = time.perf_counter() + SPIN_SECONDS
        while time.perf_counter() < deadline:
            os.sched_yield()
            events = poll()
            if events:
                self._backoff_exponent = 0
                return events
        # The peer is too slow for busy-waiting, so back off exponentially.
        self._spins_to_skip = 2**self._backoff_exponent - 1
        self._backoff_exponent = min(self._backoff_exponent + 1, MAX_BACKOFF_EXPONENT)
        return None


class Channel:
    """One endpoint for length-prefixed messages. Pipes have half the latency of a socket.

    Args:
        read_descriptor: The pipe to read from. The channel closes it.
        write_descriptor: The pipe to write to. The channel closes it.
        spins: Whether to busy-wait briefly before blocking. Waking a process costs more than a cheap env's step.
    """

    def __init__(self, read_descriptor: int, write_descriptor: int, spins: bool = False) -> None:
        self._reader = open(read_descriptor, "rb", 0)  # noqa: SIM115
        self._writer = open(write_descriptor, "wb", 0)  # noqa: SIM115
        self.spins = spins
        self._poller = select.poll()
        self._poller.register(read_descriptor, select.POLLIN)
        self._waiter = BusyWaiter(functools.partial(self._poller.poll, 0))
        self._buffered: bytes | bytearray = b""

    def fileno(self) -> int:
        """Return the descriptor to poll for incoming messages."""
        return self._reader.fileno()

    def send(self, data: bytes) -> None:
        """Write one message."""
        message = len(data).to_bytes(HEADER_SIZE, "big") + data
        sent_size = self._writer.write(message)
        while sent_size < len(message):
            sent_size += self._writer.write(memoryview(message)[sent_size:])

    def wait_until_readable(self, timeout: float) -> bool:
        """Return whether data or EOF arrives within `timeout` seconds."""
        return bool(self._buffered or (timeout != 0 and self.busy_wait()) or self._poller.poll(timeout * 1000))

    def busy_wait(self) -> bool:
        """Poll for up to `SPIN_SECONDS` if this channel spins, and return whether that found data or EOF."""
        return self.spins and bool(self._buffered or self._waiter.wait())

    def has_buffered_data(self) -> bool:
        """Return whether a part of the next message has been read, so that polling the pipe may not report it."""
        return bool(self._buffered)

    def receive(self) -> bytes | bytearray:
        """Read one message.

        Raises:
            EOFError: The peer has closed its pipe.
        """
        data = self._buffered or self._reader.read(_FIRST_READ_SIZE)
        end = HEADER_SIZE + int.from_bytes(data[:HEADER_SIZE], "big")
        while len(data) < end:
            chunk = self._reader.read(_READ_SIZE)
            if not chunk:
                raise EOFError
            if not isinstance(data, bytearray):
                data = bytearray(data)
            data += chunk
            end = HEADER_SIZE + int.from_bytes(data[:HEADER_SIZE], "big")
        self._buffered = data[end:]  # An echo request can directly follow an interrupted request.
        return data[HEADER_SIZE:end]

    def read_available_bytes(self) -> bytes:
        """Read from the pipe without regard to message boundaries. The result is empty at EOF."""
        return self._reader.read(_READ_SIZE)

    def close(self) -> None:
        """Close both pipes."""
        self._reader.close()
        self._writer.close()


def open_server_channel(read_descriptor: int, write_descriptor: int, spins: int) -> Channel:
    """Open the subprocess's endpoint. Its own subprocesses do not inherit the pipes, which would hide its exit."""
    os.set_inheritable(read_descriptor, False)
    os.set_inheritable(write_descriptor, False)
    channel = Channel(read_descriptor, write_descriptor, bool(spins))
    os.register_at_fork(after_in_child=channel.close)
    return channel


def serve_requests(
    channel: Channel,
    handle_request: Callable[[bytes | bytearray], bytes],
    wait_for_request: Callable[[], object] | None = None,
) -> None:
    """Reply to each request with `handle_request(request)`, until the main process closes its pipes.

    `wait_for_request` is called before each blocking read. The default is `channel.busy_wait`.
    """
    wait_for_request = wait_for_request or channel.busy_wait
    with contextlib.suppress(EOFError, ConnectionError):
        while True:
            wait_for_request()
            request = channel.receive()
            channel.send(bytes(request) if request.startswith(ECHO_PREFIX) else handle_request(request))
