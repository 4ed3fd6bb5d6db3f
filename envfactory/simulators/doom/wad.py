"""Reading and writing WAD files: a header, named lumps of bytes, and their directory."""

import struct
from dataclasses import dataclass
from pathlib import Path

from envfactory.core.errors import OptionError

_HEADER = struct.Struct("<4sII")
_ENTRY = struct.Struct("<II8s")
_MIN_CAPACITY = 32_000
_MARGIN = b" " * 8192
"""Padding around the map's text, so that the engine's read buffer never holds part of the previous text."""


class Wad:
    """The directory of a WAD file. Lumps are read on demand."""

    def __init__(self, path: Path) -> None:
        self.path = path
        with path.open("rb") as file:
            magic, count, offset = _HEADER.unpack(file.read(_HEADER.size).ljust(_HEADER.size))
            if magic not in (b"IWAD", b"PWAD") or offset + count * _ENTRY.size > path.stat().st_size:
                raise OptionError(f"{path} is not a WAD file, or is truncated.")
            file.seek(offset)
            self._entries = list(_ENTRY.iter_unpack(file.read(count * _ENTRY.size)))
        self.names = [decode_lump_name(name) for _, _, name in self._entries]

    def read(self, index: int) -> bytes:
        offset, size, _ = self._entries[index]
        with self.path.open("rb") as file:
            file.seek(offset)
            return file.read(size)

    def list_maps(self) -> list[str]:
        return [
            name
            for name, next_name in zip(self.names, self.names[1:], strict=False)
            if next_name in ("THINGS", "TEXTMAP")
        ]

    def make_editable(self, map_name: str) -> "EditableWad | None":
        """Return a copy of this WAD, or None unless it has the map `map_name` in the UDMF text format."""
        if map_name not in self.list_maps():
            return None
        text_index = self.names.index(map_name) + 1
        if self.names[text_index] != "TEXTMAP":
            return None
        return EditableWad([(name, self.read(index)) for index, name in enumerate(self.names)], text_index)


@dataclass
class EditableWad:
    """A WAD with one map whose text can be replaced between the episodes of a running engine.

    Loading each text from a separate file would rename the map, which disables scripts that refer to it by number.
    """

    lumps: list[tuple[str, bytes]]
    text_index: int

    @property
    def text(self) -> str:
        return self.lumps[self.text_index][1].decode("latin-1")

    @property
    def capacity(self) -> int:
        """The maximum length of the map's text."""
        return max(2 * len(self.lumps[self.text_index][1]), _MIN_CAPACITY)

    def save(self, path: Path) -> int:
        """Write the WAD to `path`, and return the byte offset of the map's text."""
        with path.open("wb") as file:
            file.seek(_HEADER.size)
            entries = []
            text_offset = 0
            for index, (name, data) in enumerate(self.lumps):
                if index == self.text_index:
                    text_offset = file.tell() + len(_MARGIN)
                    data = _MARGIN + data.ljust(self.capacity) + _MARGIN
                entries.append(_ENTRY.pack(file.tell(), len(data), name.encode("latin-1")))
                file.write(data)
            header = _HEADER.pack(b"PWAD", len(entries), file.tell())
            file.writelines(entries)
            file.seek(0)
            file.write(header)
        return text_offset

    def replace_text(self, path: Path, text_offset: int, text: str) -> None:
        assert len(text) <= self.capacity
        with path.open("r+b", buffering=0) as file:
            file.seek(text_offset)
            file.write(text.encode("latin-1").ljust(self.capacity))


def decode_lump_name(field: bytes) -> str:
    return field.partition(b"\0")[0].decode("latin-1").upper()
