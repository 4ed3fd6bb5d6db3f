"""Saves and restores MuJoCo's `MjModel` and `MjData` byte for byte.

`mj_getState` is not enough. Envs read derived fields, such as positions and contacts, which date from the last substep,
and dm_control begins a step with those of the previous step. A pickle has them, but also many MB of textures.
"""

import ctypes
import functools
import importlib
import zlib
from collections.abc import Iterator
from typing import Any

import numpy as np

from envfactory.core.errors import NoSavedStates
from envfactory.serialization.native_state import NativeStateHandler
from envfactory.utils import private

_C_TYPE_DTYPES = {
    "mjtNum": "f8",
    "double": "f8",
    "float": "f4",
    "int": "i4",
    "mjtByte": "u1",
    "mjtBool": "u1",
    "mjtSize": "i8",
    "uint64_t": "u8",
    "size_t": "uintp",
    "uintptr_t": "uintp",
}
_EXCLUDED_FIELD_PREFIXES = ("solver", "timer", "maxuse_", "thread", "signature", "vis.global", "vis.quality")
"""Diagnostics, and fields that belong to the process or to its renderer."""
_ASSET_FIELD_PREFIXES = ("mesh_", "skin_", "bvh_", "oct_")
MAX_SAVED_ASSET_BYTES = 50_000


class _StructStateHandler(NativeStateHandler):
    """Saves a C struct whose arrays are stored in one contiguous buffer."""

    def __init__(self, native_object: Any, struct_name: str) -> None:
        self._native_object = native_object
        self._struct_name = struct_name

    def get_state(self) -> Any:
        return {"description": self._get_fingerprint(), "bytes": b"".join(self._saved_blocks)}  # type: ignore[arg-type]

    def is_compatible(self, state: Any) -> bool:
        byte_count = sum(map(len, self._saved_blocks))
        return state["description"] == self._get_fingerprint() and len(state["bytes"]) == byte_count

    def set_state(self, state: Any) -> None:
        remaining_bytes = np.frombuffer(state["bytes"], np.uint8)
        for block in self._saved_blocks:
            block[:] = remaining_bytes[: len(block)]
            remaining_bytes = remaining_bytes[len(block) :]

    def _get_excluded_arrays(self) -> list[np.ndarray]:
        """Return the arrays in the buffer that are not saved."""
        raise NotImplementedError

    def _get_fingerprint(self) -> Any:
        """Return a value that is equal for two objects whose states are interchangeable."""
        return sum(map(len, self._saved_blocks))

    def _view_memory(self, address: int, size: int) -> np.ndarray:
        memory: Any = (ctypes.c_uint8 * size).from_address(int(address))
        memory.owner = self._native_object  # The view keeps the object alive.
        return np.frombuffer(memory, np.uint8)

    @functools.cached_property
    def _struct_bytes(self) -> np.ndarray:
        address = private.get_struct_address(self._native_object)
        return self._view_memory(address, _get_struct_dtype(self._struct_name).itemsize)

    @functools.cached_property
    def _fields(self) -> Any:
        """A NumPy record that is a view of the struct."""
        return self._struct_bytes.view(_get_struct_dtype(self._struct_name))[0]

    @functools.cached_property
    def _buffer(self) -> np.ndarray:
        if self._fields["nbuffer"] != self._native_object.nbuffer:
            raise NoSavedStates("The struct layout of this version of MuJoCo is not supported. Use MuJoCo 4.2.")
        return self._view_memory(self._fields["buffer"], self._native_object.nbuffer)

    @functools.cached_property
    def _saved_blocks(self) -> list[np.ndarray]:
        """Views of the saved fields of the struct, and of the buffer between the excluded arrays."""
        buffer_address = self._buffer.ctypes.data
        gaps = sorted((array.ctypes.data - buffer_address, array.nbytes) for array in self._get_excluded_arrays())
        gap_edges = [edge for start, size in gaps if size for edge in (start, start + size)]
        struct_blocks = [self._struct_bytes[span] for span in _get_saved_spans(self._struct_name)]
        return struct_blocks + np.split(self._buffer, gap_edges)[::2]


class ModelStateHandler(_StructStateHandler):
    """Saves an `MjModel` without its large meshes and its textures. Those must match, the textures as compiled."""

    def __init__(self, model: Any) -> None:
        super().__init__(model, "mjModel")
        self._texture_checksum = zlib.crc32(model.tex_data)

    @property
    def memory_blocks(self) -> list[np.ndarray]:  # type: ignore[override]
        return [self._buffer, self._struct_bytes]

    def get_state(self) -> Any:
        return super().get_state() | {"textures": self._texture_checksum}

    def is_compatible(self, state: Any) -> bool:
        saved_checksum = state.get("textures", self._texture_checksum)  # Format 1 has none.
        return super().is_compatible(state) and saved_checksum == self._texture_checksum

    def _get_excluded_arrays(self) -> list[np.ndarray]:
        return [self._native_object.tex_data, *self._large_assets]

    def _get_fingerprint(self) -> Any:
        checksum = zlib.crc32(self._size_fields)
        for array in self._large_assets:
            checksum = zlib.crc32(array, checksum)  # type: ignore[arg-type]
        return checksum

    @functools.cached_property
    def _large_assets(self) -> list[np.ndarray]:
        names = [name for name in self._fields.dtype.names if name.startswith(_ASSET_FIELD_PREFIXES)]
        arrays = [getattr(self._native_object, name, None) for name in names]
        return [array for array in arrays if array is not None and array.nbytes > MAX_SAVED_ASSET_BYTES]

    @functools.cached_property
    def _size_fields(self) -> bytes:
        """The fields before `nbuffer`, which are the model's sizes."""
        return self._struct_bytes[: self._fields.dtype.fields["nbuffer"][1]].tobytes()


class DataStateHandler(_StructStateHandler):
    """Saves an `MjData`. Its contacts and constraints are in the arena, at offsets that change with each step."""

    def __init__(self, data: Any) -> None:
        super().__init__(data, "mjData")

    @property
    def memory_blocks(self) -> list[np.ndarray]:  # type: ignore[override]
        return [self._buffer, self._arena]

    def get_state(self) -> Any:
        # A null pointer is stored as the offset -1.
        offsets = np.where(self._arena_pointers, self._arena_pointers - self._arena.ctypes.data, -1)
        return super().get_state() | {"arena": self._arena[: self._native_object.parena].tobytes(), "places": offsets}

    def is_compatible(self, state: Any) -> bool:
        offsets = state["places"]
        return (
            super().is_compatible(state)
            and offsets.shape == self._arena_pointers.shape
            and max(len(state["arena"]), *offsets) < len(self._arena)
        )

    def set_state(self, state: Any) -> None:
        super().set_state(state)
        offsets = state["places"]
        self._arena[: len(state["arena"])] = np.frombuffer(state["arena"], np.uint8)
        self._arena_pointers[:] = np.where(offsets < 0, 0, offsets + self._arena.ctypes.data)

    def _get_excluded_arrays(self) -> list[np.ndarray]:
        return [self._native_object.plugin_data]  # It holds addresses.

    @functools.cached_property
    def _arena(self) -> np.ndarray:
        return self._view_memory(self._fields["arena"], self._native_object.narena)

    @functools.cached_property
    def _arena_pointers(self) -> np.ndarray:
        """A view of the struct's pointers into the arena: `contact` and all pointers after it."""
        fields = self._fields.dtype.fields
        end = max(offset + dtype.itemsize for dtype, offset in fields.values() if dtype == np.intp)
        return self._struct_bytes[fields["contact"][1] : end].view(np.intp)


@functools.cache
def _get_struct_dtype(struct_name: str) -> np.dtype:
    """Return the structured dtype of a C struct, from MuJoCo's introspection data."""
    structs = importlib.import_module("mujoco.introspect.structs").STRUCTS

    def convert_type(c_type: Any) -> np.dtype:
        if hasattr(c_type, "fields"):  # a struct
            return np.dtype([(field.name, convert_type(field.type)) for field in c_type.fields], align=True)
        if hasattr(c_type, "extents"):  # an array
            return np.dtype((convert_type(c_type.inner_type), c_type.extents))
        if hasattr(c_type, "inner_type"):  # a pointer
            return np.dtype(np.intp)
        if c_type.name in _C_TYPE_DTYPES:
            return np.dtype(_C_TYPE_DTYPES[c_type.name])
        return convert_type(structs[c_type.name])

    return convert_type(structs[struct_name])


@functools.cache
def _get_saved_spans(struct_name: str) -> list[slice]:
    """Return the byte ranges of a struct's saved fields, which are between `nbuffer` and `buffer`."""
    struct_dtype: Any = _get_struct_dtype(struct_name)
    nbuffer_offset = struct_dtype.fields["nbuffer"][1]
    buffer_offset = struct_dtype.fields["buffer"][1]
    spans: list[slice] = []
    for name, start, stop in _iterate_fields(struct_dtype):
        if not nbuffer_offset < start < buffer_offset or name.startswith(_EXCLUDED_FIELD_PREFIXES):
            continue
        if spans and spans[-1].stop == start:
            spans[-1] = slice(spans[-1].start, stop)
        else:
            spans.append(slice(start, stop))
    return spans


def _iterate_fields(struct_dtype: Any, prefix: str = "", base_offset: int = 0) -> Iterator[tuple[str, int, int]]:
    """Yield the name, start and stop offset of each field. The nested struct `vis` is expanded into its fields."""
    for name, (dtype, offset) in struct_dtype.fields.items():
        if name == "vis":
            yield from _iterate_fields(dtype, "vis.", offset)
        else:
            yield prefix + name, base_offset + offset, base_offset + offset + dtype.itemsize
