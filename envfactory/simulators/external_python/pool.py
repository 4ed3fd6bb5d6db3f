"""Distributes the rows of a batch over several processes of an external interpreter."""

import contextlib
from bisect import bisect_left
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from envfactory.core.errors import RowError
from envfactory.ipc.interpreter import Interpreter
from envfactory.simulators.external_python.standalone import env_server
from envfactory.utils import system


class Partition(NamedTuple):
    """The rows of one request that belong to one process."""

    interpreter: Interpreter
    process_rows: range
    """All batch rows that the process hosts."""
    indices: slice
    """The indices of this partition's rows among the requested rows."""
    local_rows: list[int]
    """This partition's rows, counted from the first row of the process."""

    def receive_reply(self) -> Any:
        """Wait for the reply. An exception becomes the `RowError` of its env; a process exit belongs to no row."""
        try:
            return self.interpreter.receive()
        except Exception as error:
            local_row = None
            with contextlib.suppress(RuntimeError, ImportError):
                local_row = self.interpreter.call("get_current_row")
            if local_row is None:
                raise
            raise RowError(self.process_rows[local_row]) from error


GetArguments = Callable[[Partition], tuple[Any, ...]]


class InterpreterPool:
    """Processes that each run an `EnvServer` for a contiguous range of rows, and serve requests concurrently."""

    def __init__(
        self, python: Path, row_count: int, process_count: int, busy_wait: bool, descriptors: Sequence[int]
    ) -> None:
        self._processes: list[tuple[Interpreter, range]] = []
        try:
            for index in range(process_count):
                rows = range(row_count * index // process_count, row_count * (index + 1) // process_count)
                self._processes.append((start_env_server(python, busy_wait, descriptors), rows))
        except BaseException:
            self.close()
            raise
        self.all_partitions = self.partition_rows(list(range(row_count)))
        self.pending_step: list[Partition] | None = None
        """The partitions of a step whose replies have not been received. A later request discards those replies."""

    def partition_rows(self, rows: list[int]) -> list[Partition]:
        """Group the sorted `rows` by process, omitting processes that host none of them."""
        partitions = []
        for interpreter, process_rows in self._processes:
            indices = slice(bisect_left(rows, process_rows.start), bisect_left(rows, process_rows.stop))
            local_rows = [row - process_rows.start for row in rows[indices]]
            if local_rows:
                partitions.append(Partition(interpreter, process_rows, indices, local_rows))
        return partitions

    def send_requests(self, partitions: list[Partition], method: str, get_arguments: GetArguments) -> None:
        """Start `EnvServer.<method>(*get_arguments(partition))` for each partition, without waiting."""
        self.pending_step = None
        for partition in partitions:
            interpreter = partition.interpreter
            interpreter.send(interpreter.encode_request(method, *get_arguments(partition)))

    def call_method(self, partitions: list[Partition], method: str, get_arguments: GetArguments) -> list[Any]:
        """Send the requests as `send_requests` does, and return one result per partition."""
        self.send_requests(partitions, method, get_arguments)
        return [partition.receive_reply() for partition in partitions]

    def call_all(self, method: str, *arguments: Any) -> list[Any]:
        """Call a method with the same arguments in every process, and return one result per process."""
        return self.call_method(self.all_partitions, method, lambda partition: arguments)

    def call_for_row(self, row: int, method: str, *arguments: Any) -> Any:
        """Return `EnvServer.<method>(local_row, *arguments)` from the process that hosts `row`."""
        partitions = self.partition_rows([row])
        return self.call_method(partitions, method, lambda partition: (*partition.local_rows, *arguments))[0]

    def close(self) -> None:
        with contextlib.ExitStack() as stack:
            for interpreter, _ in self._processes:
                interpreter.close_channel()  # All processes start to exit before the first one is awaited.
                stack.callback(interpreter.close)


def start_env_server(python: Path, busy_wait: bool = False, descriptors: Sequence[int] = ()) -> Interpreter:
    """Start one process of `python` that runs an `EnvServer` and inherits the file `descriptors`."""
    variables = {"SDL_VIDEODRIVER": "dummy", "SDL_AUDIODRIVER": "dummy"} if system.is_headless() else {}
    return Interpreter(python, Path(env_server.__file__), "EnvServer", variables, busy_wait, descriptors)
