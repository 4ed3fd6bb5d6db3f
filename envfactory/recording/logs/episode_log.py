"""The episode log, in the format of Stable-Baselines3's monitor files."""

import contextlib
import csv
import errno
import io
import json
import logging
import os
import shutil
import tempfile
import threading
import time
import zlib
from collections import deque
from collections.abc import Callable, Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any, BinaryIO

from envfactory.config.validation import LOG_COLUMNS
from envfactory.core.episodes import Episode
from envfactory.utils.files import open_locked

logger = logging.getLogger("envfactory")

FLAG_CELLS = ("0,0", "1,0", "1,1")
"""The `truncated` and `restarted` cells, indexed by their sum."""
FAST_WRITE_SECONDS = 50e-6
"""A write to a local disk takes a tenth of this. Any excess counts as waiting for a slow file system."""
WAIT_ALLOWANCE_SECONDS = 1.0
MAX_WAIT_FRACTION = 0.02


class EpisodeLog:
    """Writes one log file, which never contains a partial row.

    Rows are written before `add_episodes` returns, so a killed process loses none. They are deferred to `flush` only
    while the disk is full, or so slow that training has waited for `MAX_WAIT_FRACTION` of its time.
    """

    def __init__(
        self,
        path: Path,
        header: dict[str, Any],
        tasks: Mapping[int, str],
        info_names: Sequence[str],
        warn: Callable[[OSError], None],
        initial_table: bytes | None = None,
        vacate_path: Callable[[], None] | None = None,
    ) -> None:
        """Create the file, and write the header.

        Args:
            path: The path of the file.
            header: The JSON object of the first line.
            tasks: The `env_id` of each rank's task.
            info_names: The column names of `Episode.info_values`.
            warn: Called with each I/O error.
            initial_table: The column names and rows to start with.
            vacate_path: Moves an existing file away from `path`. If it is passed, an OSError from it or from creating
                the file is not raised: the rows are buffered, and each `flush` retries.
        """
        self.header = header
        self.start_time = self._open_time = time.monotonic()
        """The `time.monotonic` value at which `t` was 0."""
        self._path = path
        self._warn = warn
        cells = {task: _format_csv([[task]]).removesuffix("\n") for task in set(tasks.values())}
        self._cells = {rank: [f"{rank},{flags},{cells[task]}" for flags in FLAG_CELLS] for rank, task in tasks.items()}
        self._vacate_path = vacate_path
        self._file: BinaryIO | None = None
        if vacate_path is None:
            self._create_file()
        first_line = f"#{json.dumps(header)}\n"
        names = [*LOG_COLUMNS, *info_names]
        table = _convert_columns(initial_table.decode(), names) if initial_table else _format_csv([names])
        self._rows = deque([first_line, table])
        self._unwritten_bytes = b""
        self._size = 0
        self._table_start = len(first_line)
        self._empty_size = len((first_line + _format_csv([names])).encode())
        self._checksum_end = self._table_start
        self._crc = 0
        self._lock = threading.RLock()  # A signal handler may close the env during a write.
        self._wait_seconds = 0.0
        self._is_deleted = False
        self._write_rows()

    @property
    def is_empty(self) -> bool:
        return not self._rows and self._size + len(self._unwritten_bytes) == self._empty_size

    @property
    def has_file(self) -> bool:
        """False while `path` may still be the file from before a restore."""
        return self._file is not None

    @property
    def has_unwritten_rows(self) -> bool:
        return bool(self._rows or self._unwritten_bytes)

    def add_episodes(self, episodes: Sequence[Episode]) -> None:
        """Add the episodes of one step. On the cheapest tasks, each function call here costs about 1% of the speed."""
        rows = ""
        seconds = f"{episodes[-1].end_time - self.start_time:.4f}"
        for rank, score, length, _, truncated, restarted, info_values in episodes:
            rows += f"{score!r},{length},{seconds},{self._cells[rank][truncated + restarted]}"
            for value in info_values:
                rows += "," if value is None else f",{value!r}"
            rows += "\n"
        self._rows.append(rows)
        now = time.monotonic()
        max_wait_seconds = WAIT_ALLOWANCE_SECONDS + MAX_WAIT_FRACTION * (now - self._open_time)
        if not self._unwritten_bytes and self._wait_seconds <= max_wait_seconds:
            self._write_rows()
            seconds_taken = time.monotonic() - now
            if seconds_taken > FAST_WRITE_SECONDS:
                self._wait_seconds += seconds_taken - FAST_WRITE_SECONDS

    def flush(self, recreate: bool) -> bool:
        """Write the buffered rows. With `recreate`, recreate the file if it was deleted, and return whether it was."""
        if not self._lock.acquire(blocking=False):  # The training loop is writing.
            return False
        try:
            self._write_rows()
            if not (recreate and self._file and os.fstat(self._file.fileno()).st_nlink == 0):
                return False
            self._is_deleted = True
            self._path.parent.mkdir(parents=True, exist_ok=True)
            self._copy_to(self._path)
            self._is_deleted = False
            return True
        except OSError as error:
            self._warn(error)
            return False
        finally:
            self._lock.release()

    def get_state(self) -> dict[str, Any]:
        """Return the size and the checksum of the table on disk, and the part of the table that is still buffered."""
        with self._lock:
            self._write_rows()
            if self._file is not None:
                with contextlib.suppress(OSError):  # Some file systems do not support fsync.
                    os.fsync(self._file.fileno())  # The rows must be as durable as the checkpoint.
                if self._size > self._checksum_end:
                    new_bytes = os.pread(self._file.fileno(), self._size - self._checksum_end, self._checksum_end)
                    checksum_end = self._checksum_end + len(new_bytes)
                    # No call separates these assignments, so KeyboardInterrupt cannot leave them inconsistent.
                    self._crc = zlib.crc32(new_bytes, self._crc)
                    self._checksum_end = checksum_end
            unwritten_header_size = max(0, self._table_start - self._size)
            return {
                "size": self._checksum_end - self._table_start,
                "crc": self._crc,
                "unwritten_rows": self._unwritten_bytes[unwritten_header_size:],
            }

    def close(self) -> None:
        """Close the file. If it lacks rows, save the complete log in a temporary directory."""
        with self._lock:
            try:
                self._write_rows()
                if self._unwritten_bytes or self._is_deleted:
                    copy_path = Path(tempfile.mkdtemp(prefix="envfactory-log-"), self._path.name)
                    self._copy_to(copy_path)
                    self._write_rows()
                    if self._unwritten_bytes:
                        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
                    logger.warning("%s could not be written. The whole log is in %s.", self._path, copy_path)
            except OSError as error:
                logger.warning("%s lacks episodes, and no copy could be saved (%s).", self._path, error)
            finally:
                if self._file is not None:
                    self._file.close()

    def _create_file(self) -> BinaryIO:
        if self._vacate_path:
            self._vacate_path()
        self._path.parent.mkdir(parents=True, exist_ok=True)
        self._file = open_locked(self._path, "x+b")
        return self._file

    def _write_rows(self) -> None:
        with self._lock:
            while self._rows:
                self._unwritten_bytes += self._rows.popleft().encode()
            if not self._unwritten_bytes:
                return
            try:
                file = self._file or self._create_file()
                if file.closed:
                    return
                written = os.pwrite(file.fileno(), self._unwritten_bytes, self._size)
                if written < len(self._unwritten_bytes):
                    file.truncate(self._size)
                    raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
            except OSError as error:
                self._warn(error)
            else:
                self._unwritten_bytes = b""
                self._size += written

    def _copy_to(self, path: Path) -> None:
        """Continue in a copy at `path`. The previous file is open, so it is readable even after deletion."""
        previous_file = self._file
        with path.open("wb") as copy:
            if previous_file is not None:
                previous_file.seek(0)
                shutil.copyfileobj(previous_file, copy)
        self._file = open_locked(path, "r+b")
        if previous_file is not None:
            previous_file.close()


def _format_csv(rows: Iterable[Sequence[str]]) -> str:
    text = io.StringIO()
    csv.writer(text, lineterminator="\n").writerows(rows)
    return text.getvalue()


def _convert_columns(table: str, names: Sequence[str]) -> str:
    """Return `table` with the columns `names`, since a run may be restored with a different `log_info`."""
    if table.startswith(_format_csv([names])):
        return table
    return _format_csv([names, *([row.get(name, "") for name in names] for row in csv.DictReader(io.StringIO(table)))])
