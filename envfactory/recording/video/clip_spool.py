"""Keeps each clip on disk until its video exists, so that a killed process loses no video."""

import contextlib
import json
import os
import secrets
import shutil
import socket
import subprocess
import sys
import threading
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import cloudpickle

from envfactory.core.clips import Clip
from envfactory.ipc.child import SINGLE_THREAD_ENV_VARS
from envfactory.ipc.signals import block_job_signals
from envfactory.utils import system
from envfactory.utils.files import has_writer, open_locked, write_atomically

DIRECTORY_PREFIX = ".pending-videos-"
OWNER_LOCK_NAME = "owner.lock"
CLIP_SUFFIX = ".clip"
# A shell waits, since an idle Python would take 30 MB. End of input without a line starts the recovery command.
_WATCHER_SCRIPT = 'read -r line || exec "$@"'
_RECOVERY_PROGRAM = (
    "import json, sys; sys.path[:] = json.loads(sys.argv[1]); "
    "from envfactory.recording.video.clip_recovery import main; main(sys.argv[2])"
)


class ClipSpool:
    """A directory of clips that await encoding, and a detached process that encodes them if this process cannot.

    Both are created for the first clip.

    Args:
        run_directory: The directory that holds the run's `train` and `val` directories.
    """

    def __init__(self, run_directory: Path) -> None:
        self._directory = run_directory / f"{DIRECTORY_PREFIX}{secrets.token_hex(4)}"
        self._watcher: subprocess.Popen[bytes] | None = None
        self._resources = contextlib.ExitStack()

    def add_clip(self, clip: Clip, split: str, run_id: str, timeline_entry: Mapping[str, Any]) -> None:
        """Store a clip with the timeline entry of its video.

        Raises:
            OSError: If the clip cannot be written, or the watcher process cannot start.
        """
        if not self._directory.exists():  # The user may delete the run's directory at any time.
            self._directory.mkdir(mode=0o700, parents=True)
            self._resources.enter_context(open_locked(self._directory / OWNER_LOCK_NAME, "wb"))
        if self._watcher is None:
            self._start_watcher()
        content = {
            "split": split,
            "run_id": run_id,
            "timeline_entry": timeline_entry,
            "step_seconds": clip.step_seconds,
            "length": clip.length,
            "steps": clip.steps,
            "captures": clip.captures,
            "render_frames": clip.render_frames,
        }
        write_atomically(self._get_path(clip), cloudpickle.dumps(content))

    def remove_clip(self, clip: Clip) -> None:
        """Delete a stored clip, if it exists."""
        with contextlib.suppress(OSError):
            self._get_path(clip).unlink()

    def close(self) -> None:
        """Delete the directory. If clips remain, the watcher process first encodes them in the background."""
        has_clips = self._watcher is not None and any(self._directory.glob(f"*{CLIP_SUFFIX}"))
        if self._watcher and not has_clips:
            with contextlib.suppress(OSError):  # The watcher may have been killed.
                self._control_socket.send(b"\n")
        self._resources.close()
        if self._watcher and has_clips:
            with contextlib.suppress(RuntimeError):  # No thread can start during interpreter shutdown.
                threading.Thread(target=self._watcher.wait, name="envfactory-video-recovery", daemon=True).start()
            return
        if self._watcher:
            self._watcher.wait()
        shutil.rmtree(self._directory, ignore_errors=True)

    def _get_path(self, clip: Clip) -> Path:
        return self._directory / f"{clip.episode:012d}-{clip.rank}{CLIP_SUFFIX}"

    def _start_watcher(self) -> None:
        self._control_socket, watcher_socket = socket.socketpair()
        self._resources.enter_context(self._control_socket)
        system.close_after_fork.add(self._control_socket)
        watcher_socket.setblocking(True)  # Overrides socket.setdefaulttimeout.
        launcher = ["/bin/sh", "-c", _WATCHER_SCRIPT, "envfactory-video-recovery"]
        with watcher_socket, block_job_signals():
            self._watcher = _start_recovery(self._directory, launcher, watcher_socket.fileno())


def recover_abandoned_clips(run_directory: Path) -> None:
    """Encode the clips that dead processes have left in `run_directory`, and wait until that is done."""
    for directory in run_directory.glob(f"{DIRECTORY_PREFIX}*"):
        with contextlib.suppress(OSError):  # Another recovery process may delete the directory.
            # Clips are pickles, so those of other users are never loaded.
            if directory.lstat().st_uid != os.getuid() or has_writer(directory / OWNER_LOCK_NAME):
                continue
            if any(directory.glob(f"*{CLIP_SUFFIX}")):
                _start_recovery(directory, [], subprocess.DEVNULL).wait()
            elif (directory / OWNER_LOCK_NAME).exists():  # Without it, the owner is still creating the directory.
                shutil.rmtree(directory)


def _start_recovery(directory: Path, launcher: list[str], stdin: int) -> subprocess.Popen[bytes]:
    """Start the recovery command in a new session, which signals to this process group do not reach."""
    search_path = json.dumps(list(map(str, sys.path)))
    return subprocess.Popen(
        [*launcher, sys.executable, "-P", "-c", _RECOVERY_PROGRAM, search_path, str(directory)],
        stdin=stdin,
        stdout=subprocess.DEVNULL,
        stderr=subprocess.DEVNULL,
        env={**system.copy_environ(), **SINGLE_THREAD_ENV_VARS},
        start_new_session=True,
    )
