"""Returns a run's files to a checkpoint, and keeps backups of later data."""

import contextlib
import logging
import zlib
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from envfactory.recording.logs.run_files import RunFiles
from envfactory.recording.logs.timeline import read_entries
from envfactory.recording.run_record import generate_run_id

logger = logging.getLogger("envfactory")


class Rewind:
    """Finds the content of a split's files at a checkpoint, and moves the current files to backups.

    Args:
        files: The files that the restored run writes.
        sources: The files that may hold the content up to the checkpoint.
        log_state: The result of `EpisodeLog.get_state`, with the unwritten timeline entries. None if there was no log.
        seconds: The run's `t` at the checkpoint.

    Attributes:
        table: The column names and the rows up to the checkpoint, or None if no source has them.
        timeline_entries: The timeline up to the checkpoint.
    """

    def __init__(
        self, files: RunFiles, sources: Sequence[RunFiles], log_state: Mapping[str, Any] | None, seconds: float
    ) -> None:
        self._files = files
        self._backup = files._replace(backup_suffix=f".{generate_run_id()}.bak")
        self.table: bytes | None = None
        self.timeline_entries: list[dict[str, Any]] = []
        if log_state is None:
            return
        source, table = _find_table(sources, log_state)
        if source is None and log_state["size"] > 0:
            return
        self.table = (table or b"") + log_state.get("unwritten_rows", b"")
        entries = list(read_entries(source.timeline)) if source else []
        entries = [entry for entry in entries if _should_keep_entry(entry, files, seconds)]
        # The entries that were buffered at the checkpoint may have been written since.
        written = set(map(repr, entries))
        unwritten = [entry for entry in log_state.get("unwritten_entries", ()) if repr(entry) not in written]
        self.timeline_entries = entries + [entry for entry in unwritten if _should_keep_entry(entry, files, seconds)]

    def move_to_backup(self) -> None:
        """Rename the current files. After an OSError, this can be called again."""
        for path, backup in ((self._files.log, self._backup.log), (self._files.timeline, self._backup.timeline)):
            with contextlib.suppress(FileNotFoundError):
                path.rename(backup)

    def remove_redundant_backup(self) -> None:
        """Delete the backup if the new files hold all of its rows and videos, and otherwise report its path."""
        backup = self._backup
        if not backup.log.exists():
            return
        listed_videos = {entry["file"] for entry in read_entries(self._files.timeline, "file")}
        has_later_videos = any(entry["file"] not in listed_videos for entry in read_entries(backup.timeline, "file"))
        if _read_table(self._files.log).startswith(_read_table(backup.log)) and not has_later_videos:
            with contextlib.suppress(OSError):
                backup.log.unlink()
                backup.timeline.unlink(missing_ok=True)
        else:
            logger.warning("The log was rewound to the checkpoint. The previous version is in %s.", backup.log)


def _find_table(sources: Sequence[RunFiles], log_state: Mapping[str, Any]) -> tuple[RunFiles | None, bytes | None]:
    """Find the table that led to the checkpoint by its checksum. After an earlier restore, it may be in a backup."""
    for files in sources:
        for source in files.list_versions():
            table = _read_table(source.log)[: log_state["size"]]
            if table and zlib.crc32(table) == log_state["crc"]:
                return source, table
    return None, None


def _read_table(log: Path) -> bytes:
    return _read_bytes(log).partition(b"\n")[2]


def _read_bytes(path: Path) -> bytes:
    try:
        return path.read_bytes()
    except OSError:
        return b""


def _should_keep_entry(entry: Mapping[str, Any], files: RunFiles, seconds: float) -> bool:
    """Return whether `entry` is not later than `seconds` and, for a video, whether the file is in this directory."""
    return entry["t"] <= seconds and ("file" not in entry or (files.videos / entry["file"]).exists())
