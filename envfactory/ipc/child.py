"""A subprocess that sends one reply for each request."""

import contextlib
import os
import signal
import subprocess
from collections.abc import Mapping, Sequence

from envfactory.ipc.reaper import ProcessGroupReaper
from envfactory.ipc.signals import block_job_signals
from envfactory.ipc.standalone.transport import ECHO_PREFIX, MAX_ATOMIC_MESSAGE_SIZE, Channel
from envfactory.utils import system

ECHO_TIMEOUT = 1.0
"""The seconds that an idle subprocess may take to return an echo request."""
SINGLE_THREAD_ENV_VARS = {
    "OMP_NUM_THREADS": "1",
    "OPENBLAS_NUM_THREADS": "1",
    "MKL_NUM_THREADS": "1",
    "NUMEXPR_NUM_THREADS": "1",
    "VECLIB_MAXIMUM_THREADS": "1",
    "OPENCV_FOR_THREADS_NUM": "1",
    "LP_NUM_THREADS": "0",  # Mesa's software renderer then draws on the calling thread.
}


class WorkerError(Exception):
    """The worker exited or its object raised. The message completes a sentence that starts with "The worker"."""


class ChildProcess:
    """Exchanges bytes with a subprocess. Subclasses define the encoding.

    Each `send_message` must be followed by one `receive_message`.

    Args:
        command: The command line. It gets three more arguments: the descriptor to read from, the descriptor to write
            to, and `spins` as 0 or 1.
        env_vars: The environment variables of the subprocess.
        reaper: The leader of the process group that the subprocess joins.
        descriptors: Further file descriptors that the subprocess inherits.
        spins: Whether both processes busy-wait briefly before they block.
        working_directory: The working directory of the subprocess. If empty, it is inherited.
    """

    def __init__(
        self,
        command: list[str],
        env_vars: Mapping[str, str],
        reaper: ProcessGroupReaper,
        descriptors: Sequence[int],
        spins: bool,
        working_directory: str = "",
    ) -> None:
        self.channel, child_descriptors = _open_pipes(spins)
        self._reply_pending = False
        self._request_incomplete = False
        try:
            with contextlib.closing(Channel(*child_descriptors)) as child_channel, block_job_signals():
                system.close_after_fork.update([self.channel, child_channel])
                self.process = subprocess.Popen(
                    [*command, *map(str, child_descriptors), str(int(spins))],
                    cwd=working_directory or None,
                    stdin=subprocess.DEVNULL,
                    pass_fds=[*child_descriptors, *descriptors],
                    env={**env_vars, **SINGLE_THREAD_ENV_VARS},
                    process_group=reaper.process_group_id,
                )
        except BaseException:
            self.channel.close()
            raise

    def send_message(self, data: bytes) -> None:
        """Send a request without waiting for the reply."""
        self._reply_pending = True
        self._request_incomplete = len(data) > MAX_ATOMIC_MESSAGE_SIZE
        try:  # noqa: SIM105
            self.channel.send(data)
        except (OSError, ValueError):
            pass  # The subprocess has exited, which `receive_message` reports.
        self._request_incomplete = False

    def wait_until_ready(self, timeout: float) -> bool:
        """Return whether the subprocess replies or exits within `timeout` seconds.

        The wait is counted in one-second polls, so time during which the job is suspended does not use it up.
        """
        while not self.channel.wait_until_readable(min(timeout, 1.0)):
            timeout -= 1.0
            # A descendant can keep the pipe open after the subprocess has exited, so also check the exit status.
            if self.process.poll() is not None or timeout <= 0:
                return self.process.returncode is not None
        return True

    def receive_message(self) -> bytes | bytearray:
        """Return the reply. `wait_until_ready` must have returned True.

        Raises:
            WorkerError: The subprocess has exited.
        """
        try:
            if self.process.returncode is not None and not self.channel.wait_until_readable(0):
                raise EOFError
            data = self.channel.receive()
        except (EOFError, OSError, ValueError):
            raise WorkerError(self._describe_exit()) from None
        self._reply_pending = False
        return data

    def mark_busy(self) -> None:
        """Make `discard_reply` wait for the subprocess, which has been given work other than by `send_message`."""
        self._reply_pending = True

    def discard_reply(self, timeout: float) -> bool:
        """Resynchronize after an interrupted call, and return whether the subprocess can take further requests.

        Any part of a reply may be unread, so this sends a unique echo request and discards all bytes up to its echo.

        Args:
            timeout: The seconds to wait for the interrupted call to finish.
        """
        if not self._reply_pending:
            return True
        if self._request_incomplete or self.process.returncode is not None:
            return False
        marker = ECHO_PREFIX + os.urandom(16)
        self.send_message(marker)
        received = b""
        while not received.endswith(marker):
            if not self.wait_until_ready(timeout) or self.process.returncode is not None:
                return False
            chunk = self.channel.read_available_bytes()
            if not chunk:
                return False
            received = received[-len(marker) :] + chunk
            timeout = max(timeout, ECHO_TIMEOUT)
        self._reply_pending = False
        return True

    def close_channel(self) -> None:
        """Close the pipes, which makes the subprocess close its object and exit."""
        self.channel.close()

    def stop(self, timeout: float) -> bool:
        """Wait up to `timeout` seconds for the subprocess to exit. Return False if it had to be killed."""
        self.close_channel()
        try:
            self.process.wait(timeout)
        except subprocess.TimeoutExpired:
            return False
        finally:  # Also runs after KeyboardInterrupt.
            self.process.kill()
            self.process.wait()
        return True

    def _describe_exit(self) -> str:
        self.stop(timeout=1)
        exit_status = self.process.returncode
        if exit_status >= 0:
            return f"exited with status {exit_status}."
        try:
            signal_name = signal.Signals(-exit_status).name
        except ValueError:
            signal_name = f"signal {-exit_status}"
        description = f"was killed by {signal_name}."
        if signal_name == "SIGKILL":
            description += " The system may have run out of memory."
        return description


def _open_pipes(spins: bool) -> tuple[Channel, tuple[int, int]]:
    """Return the main process's channel, and the descriptors that the subprocess reads from and writes to."""
    request_reader, request_writer = os.pipe()
    try:
        reply_reader, reply_writer = os.pipe()
    except OSError:
        os.close(request_reader)
        os.close(request_writer)
        raise
    return Channel(reply_reader, request_writer, spins), (request_reader, reply_writer)
