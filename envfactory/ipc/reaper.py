"""A subprocess that kills a process group and deletes its files when its parent exits, even by SIGKILL."""

import os
import socket
import subprocess
import tempfile
import weakref
from pathlib import Path

from envfactory.ipc.join_reaper import CLEANUP_SUFFIX
from envfactory.ipc.signals import block_job_signals
from envfactory.utils import system

JOIN_SCRIPT = Path(__file__).with_name("join_reaper.py")
# The reaper is a shell script, because a Python process would need 5 MB. Its arguments are the directory to delete and
# a grace period in seconds. `read` fails at EOF, when the parent has exited without calling `close`. The grace period
# then lets workers close their envs.
_REAPER_SCRIPT = f"""
trap '' INT TERM HUP QUIT USR1 USR2 XCPU
read -r close_request || sleep "$2"
if [ -n "$1" ]; then
    for cleanup_file in "$1"/*{CLEANUP_SUFFIX}; do
        [ -f "$cleanup_file" ] && rm -f -- $(cat "$cleanup_file")
    done
    rm -rf -- "$1"
fi
kill -9 0
"""


class ProcessGroupReaper:
    """Starts the leader of a new process group, which kills that group on `close` or when this process exits.

    The terminal's Ctrl-C does not reach the processes in the group.

    Args:
        directory: If set, a directory that the reaper deletes before it kills the group.
    """

    def __init__(self, directory: str = "") -> None:
        control_socket, reaper_socket = socket.socketpair()
        system.close_after_fork.add(control_socket)
        # After socket.setdefaulttimeout, the socket is non-blocking, and the reaper's `read` would fail immediately.
        reaper_socket.setblocking(True)
        grace_seconds = "0.2" if directory else "1.5"
        with reaper_socket, block_job_signals():
            try:
                process = subprocess.Popen(
                    ["/bin/sh", "-c", _REAPER_SCRIPT, "envfactory-reaper", directory, grace_seconds],
                    stdin=reaper_socket.fileno(),
                    stdout=subprocess.DEVNULL,
                    env=system.copy_environ(),
                    process_group=0,
                )
            except BaseException:
                control_socket.close()
                raise
        self.process_group_id = process.pid
        self._directory = directory
        self.close = weakref.finalize(self, _stop_reaper, control_socket, process, os.getpid())
        # At exit, the envs must close first. If nothing calls `close`, the reaper detects the exit of this process.
        self.close.atexit = False

    def add_cleanup_glob(self, pattern: str) -> None:
        """Also delete the files outside `directory` that match `pattern`, which must not contain spaces."""
        descriptor, _ = tempfile.mkstemp(CLEANUP_SUFFIX, dir=self._directory)
        with open(descriptor, "w") as cleanup_file:
            cleanup_file.write(pattern)


def _stop_reaper(control_socket: socket.socket, process: subprocess.Popen[bytes], parent_pid: int) -> None:
    if os.getpid() != parent_pid:  # A forked child must not stop its parent's reaper.
        return
    with control_socket:
        if process.poll() is None:
            control_socket.send(b"\n")
    process.wait()
