"""Calls an object in a worker process that runs the same Python executable."""

import functools
import gc
import json
import pkgutil
import sys
import traceback
from collections.abc import Sequence
from typing import Any

from envfactory.ipc.child import ChildProcess, WorkerError
from envfactory.ipc.pickling import dump_reply, dump_request, load_reply, load_request
from envfactory.ipc.reaper import ProcessGroupReaper
from envfactory.ipc.standalone.signals import ignore_job_signals
from envfactory.ipc.standalone.transport import open_server_channel, serve_requests
from envfactory.utils import system

# A worker is a new interpreter, because EGL and envpool hang after a fork. It never imports the parent's __main__.
_BOOTSTRAP_CODE = (
    "import gc, json, sys; gc.disable(); sys.path[:] = json.loads(sys.argv[1]); "
    f"from {__name__} import run_worker; run_worker()"
)
_RAW_BYTES_PREFIX = b"\0"
"""Marks a request from `send_bytes`. No pickle starts with it."""


class Worker(ChildProcess):
    """Calls methods of an object in a subprocess. Each `send` must be followed by one `receive`.

    Args:
        served_class: An importable class. The subprocess creates one instance, and calls its `close` on exit. If
            the class defines `wait_for_request(channel)`, that runs whenever the subprocess is idle.
        reaper: The leader of the process group that the subprocess joins.
        descriptors: File descriptors that the subprocess inherits.
        spins: Whether both processes busy-wait briefly before they block.
    """

    def __init__(
        self, served_class: type, reaper: ProcessGroupReaper, descriptors: Sequence[int] = (), spins: bool = False
    ) -> None:
        import_path = json.dumps(list(map(str, sys.path)))
        class_reference = f"{served_class.__module__}:{served_class.__name__}"
        command = [sys.executable, "-P", "-c", _BOOTSTRAP_CODE, import_path, class_reference]
        super().__init__(command, system.copy_environ(), reaper, descriptors, spins)

    def send(self, method: str, args: Sequence[Any], by_value: bool = False) -> None:
        """Start a call. Set `by_value` if `args` may hold functions or classes that the worker cannot import."""
        self.send_message(dump_request((method, args), by_value))

    def send_bytes(self, data: bytes) -> None:
        """Start a call of the object's `serve_bytes(data)`, without pickling."""
        self.send_message(_RAW_BYTES_PREFIX + data)

    def receive(self) -> Any:
        """Return the result of the call. `wait_until_ready` must have returned True.

        Raises:
            WorkerError: The method raised, or the subprocess exited.
        """
        data = self.receive_message()
        if not data:
            return None
        result = load_reply(data)
        if type(result) is WorkerError:
            raise result
        return result


def run_worker() -> None:
    """Serve requests until the parent closes its pipes.

    The command-line arguments are IMPORT_PATH CLASS_REFERENCE READ_DESCRIPTOR WRITE_DESCRIPTOR SPINS.
    """
    channel = open_server_channel(*map(int, sys.argv[3:]))
    ignore_job_signals()
    served_class = pkgutil.resolve_name(sys.argv[2])
    gc.freeze()  # Scanning the imported modules for garbage would take a sixth of a worker's startup and exit time.
    gc.enable()
    served_object = served_class()
    del sys.argv[1:]
    wait_for_request = None
    if hasattr(served_object, "wait_for_request"):
        wait_for_request = functools.partial(served_object.wait_for_request, channel)
    serve_requests(channel, functools.partial(_handle_request, served_object), wait_for_request)
    served_object.close()


def _handle_request(served_object: Any, request: bytes | bytearray) -> bytes:
    try:
        if request.startswith(_RAW_BYTES_PREFIX):
            result = served_object.serve_bytes(request[1:])
        else:
            method, args = load_request(request)
            result = getattr(served_object, method)(*args)
        return b"" if result is None else dump_reply(result)
    except Exception:
        return dump_reply(WorkerError(f"raised an exception.\n\n{traceback.format_exc()}"))
