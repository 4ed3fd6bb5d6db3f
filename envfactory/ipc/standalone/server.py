"""The subprocess side of an `Interpreter`, which serves the methods of one object. Both sides use `Codec`."""

from __future__ import annotations

import contextlib
import io
import mmap
import os
import pickle
import runpy
import sys
import traceback
from collections.abc import Callable, Mapping, Sequence, Set
from pathlib import Path
from typing import Any

import numpy as np

from .signals import ignore_job_signals
from .transport import open_server_channel, serve_requests

_ARRAY_ALIGNMENT = 64
# An instance of a subclass, such as an OrderedDict or an IntEnum, is sent as the built-in type.
_BUILTIN_CONVERSIONS: Any = (
    (Mapping, dict),
    (tuple, tuple),
    (str, str),
    (int, int),
    (float, float),
    (Set, set),
    (Sequence, list),
)


class Codec:
    """Serializes values so that any version of Python and NumPy can read them. Array data is in shared memory.

    The pickles hold only built-in types and `_mark_description`. Each message must be read before the next is written.

    Args:
        memory_descriptor: The file descriptor of the shared memory.
        fallback: Called with each object of an unsupported type. Its result is sent instead.
    """

    def __init__(self, memory_descriptor: int, fallback: Callable[[Any], Any]) -> None:
        self._descriptor = memory_descriptor
        self._fallback = fallback
        self._mapping: Any = bytearray()
        self._used_bytes = 0

    def dumps(self, value: Any) -> bytes:
        """Serialize `value`, overwriting the array data of the previous message."""
        self._used_bytes = 0
        file = io.BytesIO()
        pickler = _Pickler(file, 4)
        pickler.reducer_override = self._reduce_value  # type: ignore[assignment]
        pickler.dump(value)
        return file.getvalue()

    def loads(self, data: bytes | bytearray) -> Any:
        """Deserialize a message. Arrays are copied out of the shared memory."""
        unpickler = _Unpickler(io.BytesIO(data))
        unpickler.rebuild_value = self._rebuild_value
        return unpickler.load()

    def _reduce_value(self, value: Any) -> Any:
        if value is _mark_description:
            return NotImplemented
        return _mark_description, self._describe_value(value)

    def _describe_value(self, value: Any) -> tuple[Any, ...]:
        """Return the arguments from which `_rebuild_value` recreates `value`."""
        if isinstance(value, np.ndarray):
            if value.dtype.hasobject:
                return "objects", value.shape, list(value.flat)
            layout = (value.shape, _describe_dtype(value.dtype), self._used_bytes, value.nbytes)
            self._used_bytes += (value.nbytes + _ARRAY_ALIGNMENT - 1) // _ARRAY_ALIGNMENT * _ARRAY_ALIGNMENT
            self._get_array_view(*layout)[...] = value
            return ("array", *layout)
        if isinstance(value, np.generic) and value.dtype.kind in "biuf" and value.itemsize <= 8:
            return "number", value.dtype.str, value.item()
        if isinstance(value, os.PathLike):
            return "path", os.fspath(value)
        for base_type, builtin_type in _BUILTIN_CONVERSIONS:
            if isinstance(value, base_type):
                return "plain", builtin_type(value)
        if isinstance(value, complex) or hasattr(value, "__array__"):  # For example a tensor, or gym's LazyFrames.
            with contextlib.suppress(Exception):
                return "plain", np.asarray(value)
        return "plain", self._fallback(value)

    def _rebuild_value(self, tag: str, *fields: Any) -> Any:
        if tag == "array":
            return self._get_array_view(*fields).copy()
        if tag == "number":
            dtype, number = fields
            return np.dtype(dtype).type(number)
        if tag == "objects":
            shape, items = fields
            array = np.empty(shape, object)
            for flat_index, index in enumerate(np.ndindex(shape)):
                array[index] = items[flat_index]
            return array
        return Path(fields[0]) if tag == "path" else fields[0]

    def _get_array_view(self, shape: tuple[int, ...], dtype: Any, offset: int, size: int) -> np.ndarray:
        """Return an array over `size` bytes of the shared memory, which grows if necessary."""
        end = offset + size
        if end > len(self._mapping):
            if end > os.fstat(self._descriptor).st_size:
                os.ftruncate(self._descriptor, 2 * end)
            self._mapping = mmap.mmap(self._descriptor, 0)
        return np.ndarray(shape, dtype, self._mapping, offset if size else 0)


def _describe_dtype(dtype: np.dtype) -> Any:
    """Describe a dtype with built-in types. `dtype.descr` would turn alignment padding into extra fields."""
    if dtype.subdtype:
        return _describe_dtype(dtype.subdtype[0]), dtype.subdtype[1]
    if dtype.names is None or dtype.fields is None:
        return dtype.str
    fields: list[Any] = [dtype.fields[name] for name in dtype.names]
    return {
        "names": list(dtype.names),
        "formats": [_describe_dtype(field[0]) for field in fields],
        "offsets": [field[1] for field in fields],
        "titles": [field[2] if len(field) > 2 else None for field in fields],
        "itemsize": dtype.itemsize,
        "aligned": dtype.isalignedstruct,
    }


def _mark_description(*description: Any) -> None:
    """Marks a description in a pickle. `_Unpickler` replaces it with `Codec._rebuild_value`."""


class _Pickler(pickle.Pickler):
    """Allows instance attributes, which `pickle.Pickler` does not."""


class _Unpickler(pickle.Unpickler):
    rebuild_value: Callable[..., Any]

    def find_class(self, module: str, name: str) -> Any:
        return self.rebuild_value


def main() -> None:
    """Reply to each (method, arguments) with (result, error), or with no bytes if the result is None.

    The command-line arguments are SCRIPT MODULE_NAME CLASS_NAME MEMORY READ_DESCRIPTOR WRITE_DESCRIPTOR SPINS.
    """
    script, module_name, class_name = sys.argv[1:4]
    memory_descriptor, *channel_arguments = map(int, sys.argv[4:])
    del sys.argv[1:]  # An env may parse them.
    ignore_job_signals()
    os.set_inheritable(memory_descriptor, False)
    channel = open_server_channel(*channel_arguments)
    codec = Codec(memory_descriptor, repr)
    served_object = None

    def handle_request(request: bytes | bytearray) -> bytes:
        nonlocal served_object
        try:
            method, arguments = codec.loads(request)
            if served_object is None:  # Created here, so that a failed import is reported like any other error.
                served_object = runpy.run_path(script, run_name=module_name)[class_name]()
            result = getattr(served_object, method)(*arguments)
            return b"" if result is None else codec.dumps((result, None))
        except Exception as error:
            class_names = [cls.__name__ for cls in type(error).__mro__]
            return codec.dumps((None, (class_names, str(error), traceback.format_exc())))

    serve_requests(channel, handle_request)
    if served_object is not None:
        served_object.close()
    channel.close()
