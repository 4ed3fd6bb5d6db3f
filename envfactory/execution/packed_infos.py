"""A binary format for infos that hold only numbers. It is many times faster to send than pickled arrays."""

import functools
import struct
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from envfactory.utils.infos import Info

MAX_COLUMN_RECORD_BYTES = 1024
"""Columns with more bytes per env are not packed, since copying them would cost more than pickling."""
_FORMAT_CODES = {
    float: "d",
    int: "q",
    bool: "?",
    np.float64: "d",
    np.float32: "f",
    np.int64: "q",
    np.intc: "i",
    np.bool_: "?",
}


class PackedInfos(NamedTuple):
    """The infos of consecutive envs."""

    keys: tuple[Any, ...]
    format_codes: str | tuple[str, ...]
    """For each key, a `struct` format code or, for packed columns, a NumPy dtype string that includes the shape."""
    data: bytes
    """The values, with one record per env."""

    @classmethod
    def pack(cls, info: Info) -> "PackedInfos | None":
        """Pack columns, or one dict per env. Return None if `info` does not have the same numeric keys for all envs."""
        return cls._pack_columns(info) if isinstance(info, dict) else cls._pack_dicts(info)

    @classmethod
    def _pack_columns(cls, columns: dict[Any, Any]) -> "PackedInfos | None":
        arrays = list(columns.values())
        if set(map(type, arrays)) != {np.ndarray}:
            return None
        format_codes = _make_column_formats(tuple([(array.dtype, array.shape[1:]) for array in arrays]))
        if format_codes is None:
            return None
        dtype = _make_record_dtype(format_codes)
        records = np.empty(len(arrays[0]), dtype)
        for name, array in zip(dtype.names, arrays, strict=True):
            records[name] = array
        return cls(tuple(columns), format_codes, records.tobytes())

    @classmethod
    def _pack_dicts(cls, infos: Sequence[dict[Any, Any]]) -> "PackedInfos | None":
        """Pack `infos`. Return None unless all have the same keys in the same order, with scalars of the same types."""
        keys = [key for info in infos for key in info]
        values = [value for info in infos for value in info.values()]
        value_types = list(map(type, values))
        key_count = len(infos[0])
        env_count = len(infos)
        if (
            keys != keys[:key_count] * env_count
            or value_types != value_types[:key_count] * env_count
            or set(map(len, infos)) != {key_count}
        ):
            return None
        try:
            format_codes = "".join([_FORMAT_CODES[value_type] for value_type in value_types[:key_count]])
            return cls(tuple(keys[:key_count]), format_codes, struct.pack("=" + format_codes * env_count, *values))
        except (KeyError, struct.error):
            return None

    def concatenate(self, other: "PackedInfos") -> "PackedInfos | None":
        """Return the records of `self` and then `other`, or None if their keys or formats differ."""
        if self.keys != other.keys or self.format_codes != other.format_codes:
            return None
        return PackedInfos(self.keys, self.format_codes, self.data + other.data)

    def unpack(self) -> dict[Any, np.ndarray]:
        """Return an array for each key."""
        dtype = _make_record_dtype(self.format_codes)
        records = np.frombuffer(self.data, dtype)
        return {key: records[name].copy() for key, name in zip(self.keys, dtype.names, strict=True)}


@functools.lru_cache(32)
def _make_column_formats(layouts: tuple[tuple[np.dtype, tuple[int, ...]], ...]) -> tuple[str, ...] | None:
    """Return the format code for each (dtype, row shape), or None unless all are small, numeric and not empty."""
    if any(dtype.kind not in "biuf" or 0 in shape for dtype, shape in layouts):
        return None
    format_codes = tuple(f"{shape or ''}{dtype.str}" for dtype, shape in layouts)
    return format_codes if _make_record_dtype(format_codes).itemsize <= MAX_COLUMN_RECORD_BYTES else None


@functools.lru_cache(32)
def _make_record_dtype(format_codes: str | tuple[str, ...]) -> Any:
    return np.dtype([("", np.int64 if code == "q" else code) for code in format_codes])
