"""Stores large immutable data once for all workers, instead of sending it to each one."""

import hashlib
import mmap
from abc import ABC, abstractmethod
from typing import IO, NamedTuple, Protocol


class SharedBytes(Protocol):
    """A small, picklable reference to data in a `SharedBytesStore`."""

    def load_data(self) -> bytes | memoryview:
        """Return the data, in a worker."""


class SharedBytesStore(ABC):
    """Stores equal data only once."""

    def __init__(self) -> None:
        self._references: dict[bytes, SharedBytes] = {}

    def add_data(self, data: bytes) -> SharedBytes:
        """Store `data`, which must not be empty, and return its reference."""
        digest = hashlib.sha256(data).digest()
        if digest not in self._references:
            self._references[digest] = self._write_data(data)
        return self._references[digest]

    @abstractmethod
    def _write_data(self, data: bytes) -> SharedBytes: ...


class FileBytesStore(SharedBytesStore):
    """Appends the data to `file`, which the workers inherit."""

    def __init__(self, file: IO[bytes]) -> None:
        super().__init__()
        self._file = file

    def _write_data(self, data: bytes) -> SharedBytes:
        region = _FileRegion(self._file.fileno(), self._file.tell(), len(data))
        remaining = memoryview(data)
        while remaining:  # An unbuffered file writes at most 2 GB per call.
            remaining = remaining[self._file.write(remaining) :]
        self._file.flush()
        return region


class _FileRegion(NamedTuple):
    descriptor: int
    offset: int
    size: int

    def load_data(self) -> memoryview:
        memory = mmap.mmap(self.descriptor, self.offset + self.size, access=mmap.ACCESS_READ)
        return memoryview(memory)[self.offset :]
