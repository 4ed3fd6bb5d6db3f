"""Calls an object in an external Python interpreter, which needs NumPy but not envfactory."""

import contextlib
import math
import os
import shutil
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, NoReturn

from envfactory.core.errors import MissingDependency, OptionError
from envfactory.ipc.child import ChildProcess, WorkerError
from envfactory.ipc.reaper import ProcessGroupReaper
from envfactory.ipc.standalone import server
from envfactory.utils import system

CLOSE_TIMEOUT_SECONDS = 10
_PACKAGE_DIRECTORY = Path(__file__).parents[1]
_PACKAGE_ALIAS = "_envfactory"
"""The package name of standalone modules in the external interpreter, which avoids envfactory's `__init__`."""
# This code is valid in every Python version. Its exit statuses are the keys of _STARTUP_ERRORS.
_BOOTSTRAP_CODE = f"""
import sys, types
if sys.version_info < (3, 8):
    sys.exit(78)
sys.path[:] = filter(None, sys.path)
try:
    import numpy
except ImportError:
    sys.exit(79)
package = sys.modules["{_PACKAGE_ALIAS}"] = types.ModuleType("{_PACKAGE_ALIAS}")
package.__path__ = [sys.argv.pop(1)]
from {_PACKAGE_ALIAS}.ipc.standalone.server import main
main()
"""
_STARTUP_ERRORS = {
    78: "{python} is older than Python 3.8.",
    79: "{python} cannot import NumPy. Run: {python} -m pip install numpy",
}
_EXCEPTION_TYPES: dict[str, type[Exception]] = {
    "OptionError": OptionError,
    "AttributeError": AttributeError,
    "TypeError": TypeError,
    "ValueError": ValueError,
    "KeyError": KeyError,
    "IndexError": IndexError,
    "OSError": OSError,
    "ImportError": MissingDependency,
    "DependencyNotInstalled": MissingDependency,
}
"""The type to raise for a remote exception, by the name of its class or a base class. The default is RuntimeError."""


def find_interpreter(python: Path) -> Path:
    """Return the executable for `python`: an executable, a venv or conda env directory, or a command on PATH."""
    # Do not resolve symlinks: a venv's `python` links to an interpreter outside the venv.
    path = python.expanduser().absolute()
    for candidate in (path, path / "bin" / "python", path / "python", python):
        executable = shutil.which(candidate)
        if executable:
            return Path(executable).absolute()
    if path.is_dir():
        problem = "has no bin/python that is executable"
    elif path.exists():
        problem = "is not executable"
    else:
        problem = "does not exist"
    raise OptionError(
        f"python={str(path)!r} {problem}. Pass a Python executable, or the directory of a venv or conda env."
    )


def _get_module_name(script: Path) -> str:
    """Return the module name of `script` in the external interpreter, which resolves its relative imports."""
    if not script.is_relative_to(_PACKAGE_DIRECTORY):
        return script.stem
    return ".".join([_PACKAGE_ALIAS, *script.relative_to(_PACKAGE_DIRECTORY).with_suffix("").parts])


class Interpreter(ChildProcess):
    """Calls methods of an object in an external interpreter. `server.Codec` defines which values can be sent.

    Args:
        python: The executable.
        script: The file that defines the served class.
        class_name: The served class. The subprocess creates one instance, and calls its `close` on exit.
        default_env_vars: Environment variables for the subprocess. Those of the main process take precedence.
        spins: Whether both processes busy-wait briefly before they block.
        descriptors: File descriptors that the subprocess inherits.
        temporary_directory: If set, the working directory of the subprocess. It is deleted after the subprocess exits.
    """

    def __init__(
        self,
        python: Path,
        script: Path,
        class_name: str,
        default_env_vars: Mapping[str, str] = {},
        spins: bool = False,
        descriptors: Sequence[int] = (),
        temporary_directory: str = "",
    ) -> None:
        self.python = python
        env_vars = {**default_env_vars, **system.copy_environ()}
        env_vars["PATH"] = os.pathsep.join([str(python.parent), env_vars.get("PATH", os.defpath)])
        env_vars.pop("PYTHONHOME", None)  # It applies to the main process's interpreter only.
        with contextlib.ExitStack() as resources:
            self.reaper = resources.enter_context(contextlib.closing(ProcessGroupReaper(temporary_directory)))
            memory_descriptor = resources.enter_context(system.create_anonymous_file()).fileno()
            server_arguments = [str(script), _get_module_name(script), class_name, str(memory_descriptor)]
            command = [str(python), "-c", _BOOTSTRAP_CODE, str(_PACKAGE_DIRECTORY), *server_arguments]
            inherited_descriptors = [memory_descriptor, *descriptors]
            try:
                super().__init__(command, env_vars, self.reaper, inherited_descriptors, spins, temporary_directory)
            except OSError as error:
                raise OptionError(f"Cannot run python={str(python)!r}: {error}") from error
            self._resources = resources.pop_all()
        self._codec = server.Codec(memory_descriptor, self._reject_value)
        self._has_replied = False

    def call(self, method: str, *arguments: Any) -> Any:
        """Call a method of the served object and return its result."""
        self.send(self.encode_request(method, *arguments))
        return self.receive()

    def encode_request(self, method: str, *arguments: Any) -> bytes:
        """Return a message for `send`. A message that contains no arrays may be cached and sent repeatedly."""
        self._finish_interrupted_call()  # An interrupted call may still be using the shared memory.
        return self._codec.dumps((method, arguments))

    def send(self, request: bytes) -> None:
        """Start the call that `request` encodes."""
        self._finish_interrupted_call()
        self.send_message(request)

    def _finish_interrupted_call(self) -> None:
        if not self.discard_reply(math.inf):
            raise RuntimeError(f"{self.python} has exited, or a large request to it was interrupted. Close this env.")

    def receive(self) -> Any:
        """Wait for the call that `send` started. Return its result, or raise its exception."""
        self.wait_until_ready(math.inf)
        try:
            data = self.receive_message()
        except WorkerError as error:
            exit_status = self.process.returncode
            if not self._has_replied and exit_status in _STARTUP_ERRORS:
                raise MissingDependency(_STARTUP_ERRORS[exit_status].format(python=self.python)) from None
            raise RuntimeError(f"{self.python} {error}") from None
        self._has_replied = True
        if not data:
            return None
        result, remote_error = self._codec.loads(data)
        if remote_error:
            raise self._rebuild_exception(*remote_error)
        return result

    def _rebuild_exception(self, class_names: list[str], message: str, traceback_text: str) -> Exception:
        """Return the local equivalent of a remote exception whose MRO has `class_names`."""
        error_type = next((_EXCEPTION_TYPES[name] for name in class_names if name in _EXCEPTION_TYPES), RuntimeError)
        if error_type is MissingDependency:
            return MissingDependency(f"{self.python} lacks a package: {message}\n\n{traceback_text}")
        if error_type is RuntimeError:
            message = f"{class_names[0]}: {message}"
        error = error_type(message)
        if error_type is not OptionError:
            error.add_note(f"\nIn {self.python}:\n{traceback_text}")
        return error

    def _reject_value(self, value: Any) -> NoReturn:
        raise TypeError(
            f"{value!r} cannot be sent to {self.python}. An external interpreter accepts only numbers, strings, bytes, "
            "paths, arrays and containers of them."
        )

    def close(self) -> None:
        """Stop the subprocess and its descendants."""
        with self._resources:
            self.stop(timeout=1 if self._reply_pending else CLOSE_TIMEOUT_SECONDS)
        vars(self).pop("_codec", None)  # Unmaps the shared memory.
