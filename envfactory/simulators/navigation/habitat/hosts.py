"""Hosts an env's `Lab` in this process or, with `python=`, in an external interpreter."""

import importlib
import threading
from pathlib import Path
from typing import Any

from envfactory.core.errors import OptionError
from envfactory.ipc.interpreter import Interpreter
from envfactory.utils import system

QUIET_VARIABLES = {"MAGNUM_LOG": "quiet", "HABITAT_SIM_LOG": "quiet", "HABITAT_LAB_LOG": "40"}
LAB_SCRIPT = Path(__file__).parent / "standalone" / "lab.py"
_SCENE_LOADING_METHODS = ("create_env", "start_episode")


def start_lab(python: Path) -> Interpreter:
    """Start a process of `python` that serves a `Lab`."""
    return Interpreter(python, LAB_SCRIPT, "Lab", QUIET_VARIABLES)


class LocalLab:
    """A `Lab` in this process, with the interface of an `Interpreter`. Rejects uses that would crash Habitat."""

    _has_open_instance = False

    def __init__(self) -> None:
        if LocalLab._has_open_instance:
            raise OptionError(
                "A Habitat env is open in this process, and a second would crash it. "
                "Close the first, or use vectorized() with its default backend, which gives each env a process."
            )
        with system.set_environ_defaults(**QUIET_VARIABLES):
            self._module = importlib.import_module(f"{__package__}.standalone.lab")
        self.lab = self._module.Lab()
        self._thread_id = threading.get_ident()
        LocalLab._has_open_instance = True

    def call(self, method: str, *arguments: Any) -> Any:
        if threading.get_ident() != self._thread_id:
            raise RuntimeError("A Habitat env must be used on the thread that created it, or Habitat would crash.")
        if method not in _SCENE_LOADING_METHODS:
            return getattr(self.lab, method)(*arguments)
        try:
            with system.set_environ_defaults(**QUIET_VARIABLES):
                return getattr(self.lab, method)(*arguments)
        except self._module.OptionError as error:
            raise OptionError(str(error)) from error

    def close(self) -> None:
        if self.lab is not None:
            self.call("close")
            self.lab = None
            LocalLab._has_open_instance = False
