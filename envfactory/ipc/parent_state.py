"""The state that a worker copies from the main process, so that both would build identical envs."""

import contextlib
import multiprocessing
import os
import pickle
import sys
from collections.abc import Collection
from typing import Any, NamedTuple

from envfactory.ipc.child import SINGLE_THREAD_ENV_VARS
from envfactory.ipc.module_state import ModuleRestorer, save_modules
from envfactory.ipc.pickling import dump_request, load_request
from envfactory.ipc.shared_bytes import SharedBytes, SharedBytesStore
from envfactory.utils import system

_RAY_ENV_VAR_PREFIXES = ("RAY_", "CUDA_VISIBLE_DEVICES", "ROCR_VISIBLE_DEVICES", "HIP_VISIBLE_DEVICES")
"""Ray sets these environment variables for each actor."""


class ParentProcessState(NamedTuple):
    """A snapshot of the main process. A worker that restarts after a crash gets the same one as the original."""

    payload: bytes | SharedBytes
    modules: bytes | SharedBytes
    """The result of `save_modules`, pickled once for all workers."""
    env_vars: dict[str, str | None]
    """A value of None unsets the variable."""
    working_directory: str
    argv: list[str]
    script_path: str | None
    start_method: str | None
    authkey: bytes
    """The key that a `multiprocessing.Manager` requires from its clients."""

    @classmethod
    def capture(
        cls, payload: Any, same_machine: bool, excluded_env_vars: Collection[str], store: SharedBytesStore | None = None
    ) -> "ParentProcessState":
        """Take a snapshot of this process.

        Args:
            payload: The object that `restore` returns.
            same_machine: Whether the workers run on this machine.
            excluded_env_vars: The environment variables that a worker must not overwrite.
            store: If given, it holds the payload and the modules, so that the snapshot itself stays small.
        """
        env_vars = _select_env_vars(same_machine, excluded_env_vars)
        pickled_payload = dump_request(payload)
        pickled_modules = pickle.dumps(save_modules(payload))
        return cls(
            payload=store.add_data(pickled_payload) if store else pickled_payload,
            modules=store.add_data(pickled_modules) if store else pickled_modules,
            env_vars=env_vars,
            working_directory=os.getcwd(),
            argv=sys.argv.copy(),
            script_path=getattr(sys.modules["__main__"], "__file__", None),
            start_method=multiprocessing.get_start_method(allow_none=True),
            authkey=bytes(multiprocessing.current_process().authkey),
        )

    def restore(self, first_rank: int) -> Any:
        """Apply the snapshot to the current worker process, and return the payload."""
        for name, value in self.env_vars.items():
            if value is None:
                os.environ.pop(name, None)
            else:
                os.environ[name] = value
        multiprocessing.current_process().authkey = self.authkey
        multiprocessing.set_start_method(self.start_method, force=True)
        with contextlib.suppress(OSError):  # The directory may not exist on another machine.
            os.chdir(self.working_directory)
        if self.script_path:  # If an env starts a multiprocessing.Pool, its processes import functions from this file.
            sys.modules["__main__"].__file__ = self.script_path
        sys.argv[:] = self.argv
        ModuleRestorer(pickle.loads(_get_data(self.modules)), first_rank).install()
        return load_request(_get_data(self.payload))


def _get_data(source: bytes | SharedBytes) -> bytes | memoryview:
    return source if isinstance(source, bytes) else source.load_data()


def _select_env_vars(same_machine: bool, excluded_names: Collection[str]) -> dict[str, str | None]:
    current_values = system.copy_environ()
    initial_values = system.INHERITED_VARIABLES
    names = (current_values | initial_values).keys() - {*SINGLE_THREAD_ENV_VARS, *excluded_names}
    if not same_machine:  # Each cluster node keeps its environment, apart from the variables that the script changed.
        changed_names = {name for name in names if current_values.get(name) != initial_values.get(name)}
        names = {name for name in changed_names if not name.startswith(_RAY_ENV_VAR_PREFIXES)}
    return {name: current_values.get(name) for name in names}
