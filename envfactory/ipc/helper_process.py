"""A single worker process that has a dedicated `ProcessGroupReaper`."""

import contextlib
import math
from collections.abc import Sequence
from typing import Any

from envfactory.ipc.child import WorkerError
from envfactory.ipc.reaper import ProcessGroupReaper
from envfactory.ipc.worker import Worker


class HelperProcess(Worker):
    """Serves one object in a subprocess. Neither it nor its descendants outlive `close` or the main process.

    Args:
        served_class: An importable class. The subprocess creates one instance, and calls its `close` on exit.
        descriptors: File descriptors that the subprocess inherits.
        close_timeout: The seconds that `close` waits for the subprocess to exit before it kills it.
    """

    def __init__(self, served_class: type, descriptors: Sequence[int] = (), close_timeout: float = 0.0) -> None:
        with contextlib.ExitStack() as resources:
            reaper = resources.enter_context(contextlib.closing(ProcessGroupReaper()))
            super().__init__(served_class, reaper, descriptors)
            resources.callback(self.stop, close_timeout)
            self._resources = resources.pop_all()

    def call(self, method: str, args: Sequence[Any] = (), timeout: float = math.inf, by_value: bool = False) -> Any:
        """Call a method of the served object and return its result. See `send` and `wait_for_result`."""
        self.send(method, args, by_value)
        return self.wait_for_result(timeout)

    def wait_for_result(self, timeout: float = math.inf) -> Any:
        """Return the result of the call that `send` started.

        Raises:
            WorkerError: The method raised, the subprocess exited, or `timeout` seconds passed.
        """
        if not self.wait_until_ready(timeout):
            raise WorkerError(f"has not answered for {timeout:g} s.")
        return self.receive()

    def close(self) -> None:
        """Stop the subprocess and its descendants. Further calls have no effect."""
        self._resources.close()
