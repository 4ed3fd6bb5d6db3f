"""File system operations that several packages share."""

import contextlib
import fcntl
import secrets
from pathlib import Path
from typing import Any, BinaryIO

from envfactory.utils import system


def write_atomically(path: Path, content: bytes) -> None:
    """Create or replace a file, so that a reader sees either the old content or all of the new content.

    Args:
        path: The file to write. Missing parent directories are created.
        content: The new content.

    Raises:
        OSError: If the file cannot be written. An existing file is then unchanged.
    """
    path.parent.mkdir(parents=True, exist_ok=True)
    temporary_path = path.with_name(f".{path.name}.{secrets.token_hex(4)}.part")
    try:
        temporary_path.write_bytes(content)
        temporary_path.replace(path)
    finally:
        temporary_path.unlink(missing_ok=True)


def open_locked(path: Path, mode: str) -> BinaryIO:
    """Open an unbuffered binary file, and wait for an exclusive lock that lasts until the file is closed."""
    file: Any = path.open(mode, buffering=0)
    system.close_after_fork.add(file)
    with contextlib.suppress(OSError):  # Some file systems have no locks.
        fcntl.flock(file, fcntl.LOCK_EX)
    return file


def has_writer(path: Path) -> bool:
    """Return whether some process holds the lock of `open_locked` on `path`."""
    try:
        with path.open("rb") as file:
            fcntl.flock(file, fcntl.LOCK_SH | fcntl.LOCK_NB)
    except OSError as error:  # The file may be missing, or its file system may have no locks.
        return isinstance(error, BlockingIOError)
    return False
