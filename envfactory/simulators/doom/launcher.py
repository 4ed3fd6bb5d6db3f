"""Starts Doom engines so that their processes and files are removed, however the parent process exits.

By default, an engine writes into the working directory, exits on the terminal's Ctrl-C, and outlives a killed parent
along with three shared-memory files. ViZDoom and envpool both accept the path of a program to run instead.
"""

import os
import shlex
import sys
import tempfile
import weakref
from pathlib import Path

from envfactory.core.errors import OptionError
from envfactory.ipc import reaper
from envfactory.ipc.join_reaper import CLEANUP_SUFFIX
from envfactory.ipc.standalone.signals import JOB_SIGNALS
from envfactory.utils import system

OVERRIDE_CONFIG_NAME = "_vizdoom.cfg"
"""ViZDoom reads this file from the working directory whenever a game starts. That cannot be disabled."""
_launchers: weakref.WeakValueDictionary[tuple[int, str], "Launcher"] = weakref.WeakValueDictionary()


class Launcher:
    """A script, at `path`, that runs the engine in a reaper's process group. Garbage collection cleans up both."""

    def __init__(self, engine_path: str) -> None:
        self.directory = Path(tempfile.mkdtemp(prefix="envfactory-doom-"))
        """The engines' working directory, which also holds generated maps."""
        self._reaper = reaper.ProcessGroupReaper(str(self.directory))
        join_command = [
            sys.executable,
            "-I",
            "-S",
            str(reaper.JOIN_SCRIPT),
            str(self.directory),
            str(self._reaper.process_group_id),
        ]
        ignored_signals = " ".join(str(int(signal_number)) for signal_number in JOB_SIGNALS)
        cleanup_glob = f"{system.SHARED_MEMORY_GLOB}/ViZDoom*${{id:?}}"
        script = (
            "#!/bin/sh\n"
            f"trap '' {ignored_signals}\n"  # Only the parent process stops an engine.
            'for word; do [ "$last" = +viz_instance_id ] && id=$word; last=$word; done\n'
            f'exec {shlex.join(join_command)} "{cleanup_glob}" {shlex.quote(engine_path)} "$@"\n'
        )
        self.path = str(self.directory / "vizdoom")
        Path(self.path).write_text(script)
        os.chmod(self.path, 0o700)
        if not os.access(self.path, os.X_OK):  # The directory is mounted with noexec.
            file, self.path = system.create_in_memory_executable(os.fsencode(script))
            weakref.finalize(self, file.close)

    def find_engine_pid(self, instance_id: str) -> int:
        """Return the process ID of the running engine with this `instance_id`."""
        cleanup_files = self.directory.glob(f"*{CLEANUP_SUFFIX}")
        return next(int(path.stem) for path in cleanup_files if path.read_text().endswith(instance_id))


def get_launcher(engine_path: str) -> Launcher:
    """Return the launcher that this process's engines share, and create it if necessary."""
    if os.path.isfile(OVERRIDE_CONFIG_NAME):
        raise OptionError(
            f"ViZDoom would apply {os.path.abspath(OVERRIDE_CONFIG_NAME)} on top of this scenario and your options. "
            "Rename or remove that file. To change a scenario, pass a custom .cfg file, as in Doom_custom.cfg."
        )
    key = os.getpid(), engine_path
    return _launchers.get(key) or _launchers.setdefault(key, Launcher(engine_path))
