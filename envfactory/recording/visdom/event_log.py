"""Writes the file from which `visdom.Visdom.replay_log` restores a page."""

import contextlib
import errno
import fcntl
import json
import logging
import mmap
import os
import time
from collections.abc import Mapping
from pathlib import Path

from envfactory.recording.visdom.panes import Pane, RunStyle, VideoPane

logger = logging.getLogger("envfactory")

MIN_WRITE_INTERVAL = 5.0
MAX_CURVE_WRITE_INTERVAL = 300.0


class EventLog:
    """Appends pane states at growing intervals and at the end, since a replay shows only each pane's last state.

    The file size therefore grows logarithmically with the length of the run. Several processes may append concurrently.
    """

    def __init__(self, path: Path, page_name: str, panes: Mapping[str, Pane]) -> None:
        self._path = path
        self._page_name = page_name
        self._panes = panes
        self._written_panes: dict[str, tuple[Pane, float]] = {}
        self._start_time = time.monotonic()
        self._has_warned = False
        try:
            path.parent.mkdir(parents=True, exist_ok=True)
            self._append_lines(b"")
        except OSError as error:
            raise type(error)(f"Cannot write to {path} ({error.strerror}). Choose another visdom_log_file.") from error

    def write_changes(self, last: bool = False) -> None:
        """Append the changed panes that are due or, with `last`, all changed panes."""
        now = time.monotonic() - self._start_time
        for key, pane in dict(self._panes).items():
            written_pane, write_time = self._written_panes.get(key, (None, 0.0))
            interval = max(
                MIN_WRITE_INTERVAL,
                write_time if isinstance(pane, VideoPane) else min(write_time / 10, MAX_CURVE_WRITE_INTERVAL),
            )
            if pane is written_pane or (type(pane) is type(written_pane) and now < write_time + interval and not last):
                continue
            messages = pane.make_messages(RunStyle.from_sub_run(pane.sub_run))
            lines = [json.dumps([endpoint, {"eid": self._page_name, **body}]) + "\n" for endpoint, body in messages]
            try:
                self._append_lines("".join(lines).encode())
            except OSError as error:
                if not self._has_warned:
                    self._has_warned = True
                    logger.warning("Cannot write to %s (%s). The run continues.", self._path, error)
                return
            self._written_panes[key] = pane, now

    def _append_lines(self, lines: bytes) -> None:
        with self._path.open("a+b", buffering=0) as file, contextlib.ExitStack() as unlock:
            with contextlib.suppress(OSError):  # Some cluster file systems do not support locks.
                fcntl.flock(file, fcntl.LOCK_EX)
                unlock.callback(fcntl.flock, file, fcntl.LOCK_UN)  # Closing does not unlock if a fork has the file.
            size = _drop_partial_line(file.fileno())
            if file.write(lines) < len(lines):
                file.truncate(size)
                raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))


def _drop_partial_line(descriptor: int) -> int:
    """End the file with a complete line, and return its size. A killed run's partial event would stop a replay."""
    size = os.fstat(descriptor).st_size
    if not size or os.pread(descriptor, 1, size - 1) == b"\n":
        return size
    with mmap.mmap(descriptor, size, access=mmap.ACCESS_READ) as content:
        tail = content[content.rfind(b"\n") + 1 :]
    if tail.startswith((b'["events", {', b'["update", {')):
        try:
            json.loads(tail)
        except ValueError:
            os.ftruncate(descriptor, size - len(tail))
            return size - len(tail)
    return size + os.write(descriptor, b"\n")
