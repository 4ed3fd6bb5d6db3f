"""Reads and writes a run's timeline, which lists its videos and step counts."""

import contextlib
import errno
import json
import os
import re
import threading
from collections import deque
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from envfactory.recording.logs.run_files import RunFiles


class VideoEntry(NamedTuple):
    """The metadata of a video file. Unknown values are None."""

    file: str
    rank: int
    episode: int
    step: int | None = None
    score: float | None = None

    def __str__(self) -> str:
        text = f"episode {self.episode:,}"
        if self.step is not None:
            text += f", step {self.step:,}"
        if self.score is not None:
            text += f", return {self.score:.6g}"
        return text


def parse_video_name(name: str, run_id: str) -> VideoEntry | None:
    """Parse a file name. Return None if it is not the name of a video of the run `run_id`."""
    match = re.fullmatch(r"(.*?)-(?:take\d+-)?rank(\d+)-episode(\d+)\.mp4", name)
    return VideoEntry(name, int(match[2]), int(match[3])) if match and match[1] == run_id else None


def read_videos(files: RunFiles) -> Iterator[VideoEntry]:
    """Yield the videos in the timeline, in recording order."""
    for entry in read_entries(files.timeline, "file"):
        with contextlib.suppress(KeyError, TypeError, ValueError, OverflowError):
            video = parse_video_name(entry["file"], files.run_id)
            if video:
                yield video._replace(step=int(entry["step"]), score=float(entry["r"]))


def read_step_counts(files: RunFiles, key: str = "steps") -> np.ndarray:
    """Return rows of seconds and steps. `key` is "steps" for all envs, or "train_steps" for the training envs."""
    rows = []
    for entry in read_entries(files.timeline, key):
        with contextlib.suppress(KeyError, TypeError, ValueError, OverflowError):
            rows.append((float(entry["t"]), float(entry[key])))
    counts = np.reshape(rows, (-1, 2))
    return counts[np.isfinite(counts).all(axis=1)]


def read_step_offsets(files: RunFiles) -> Iterator[tuple[int, float, int]]:
    """Yield the task index, the time and the value of each step offset. See `Sink.add_step_offset`."""
    for entry in read_entries(files.timeline, "step_offset"):
        with contextlib.suppress(KeyError, TypeError, ValueError, OverflowError):
            yield int(entry["task_index"]), float(entry["t"]), int(entry["step_offset"])


def read_entries(path: Path, key: str = "t") -> Iterator[dict[str, Any]]:
    """Yield the entries that have `key`. Damaged lines are skipped, and a missing file has no entries."""
    encoded_key = json.dumps(key).encode()
    with contextlib.suppress(OSError), path.open("rb") as lines:
        for line in lines:
            if encoded_key not in line:
                continue
            try:
                entry = json.loads(line)
            except ValueError:
                continue
            if isinstance(entry, dict) and key in entry:
                yield entry


def append_entries(path: Path, entries: Sequence[Mapping[str, Any]]) -> None:
    """Append all of `entries`, or raise OSError and leave the file's content unchanged."""
    content = "".join(f"{json.dumps(entry)}\n" for entry in entries).encode()
    with path.open("ab", buffering=0) as file:
        size = file.tell()
        if file.write(content) < len(content):
            file.truncate(size)
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))


class TimelineWriter:
    """Buffers the entries of the timeline at `path` until they can be written. It is thread-safe."""

    def __init__(self, path: Path, entries: Sequence[Mapping[str, Any]] = ()) -> None:
        self._path = path
        self.unwritten_entries = deque(entries)
        self._lock = threading.RLock()

    def add_entry(self, entry: Mapping[str, Any]) -> None:
        """Buffer an entry for the next `flush`."""
        self.unwritten_entries.append(entry)

    def flush(self) -> None:
        """Write the buffered entries. After an I/O error they stay buffered; the episode log reports such errors."""
        with self._lock, contextlib.suppress(OSError):
            entries = list(self.unwritten_entries)
            if entries:
                append_entries(self._path, entries)
            for _ in entries:
                self.unwritten_entries.popleft()
