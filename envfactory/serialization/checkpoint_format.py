"""A checkpoint's bytes: a line with the format version, the SHA-256 of the body, and the zlib-compressed body.

The body is one line of JSON, followed by a binary section with the bytes of arrays. A value that JSON cannot represent
is an object with a single tag as its key, such as {"$tuple": [...]}. Only values that are not plain data are pickled.
"""

import functools
import hashlib
import json
import re
import zlib
from typing import Any

import numpy as np

from envfactory.serialization import pickling
from envfactory.utils import trees

FORMAT_VERSION = 2
"""`vector/checkpoint_migration.py` converts the content of earlier versions. All versions have the same encoding."""


def dumps(content: Any) -> bytes:
    """Encode `content` as a checkpoint. Raise `TypeError` if it holds a value that cannot be pickled."""
    binary = bytearray()
    text = json.dumps(_encode_value(content, binary))
    body = zlib.compress(text.encode() + b"\n" + binary, 1)
    return b"envfactory checkpoint %d\n" % FORMAT_VERSION + hashlib.sha256(body).digest() + body


def loads(data: bytes) -> Any:
    """Decode a checkpoint. Raise `ValueError` if it is damaged or has a newer format."""
    if not isinstance(data, bytes | bytearray | memoryview):
        raise TypeError(f"restore takes the bytes that checkpoint() returned, not {data!r:.80}. Use path.read_bytes().")
    match = re.fullmatch(rb"envfactory checkpoint (\d{1,9})\n(.{32})(.*)", data, re.DOTALL)
    if not match:
        raise ValueError("data is not a result of checkpoint(), or its header is damaged.")
    version, checksum, body = match.groups()
    if not 1 <= int(version) <= FORMAT_VERSION:
        raise ValueError(f"This checkpoint has format version {int(version)}. Upgrade envfactory to read it.")
    if hashlib.sha256(body).digest() != checksum:
        raise ValueError("This checkpoint is damaged or truncated. Restore an earlier one.")
    text, _, binary = zlib.decompress(body).partition(b"\n")
    return json.loads(text, object_hook=functools.partial(_decode_object, binary))


def get_version(data: bytes) -> int:
    """Return the format version of a checkpoint that `loads` has accepted."""
    return int(bytes(data[:40]).split()[2])


def _encode_value(value: Any, binary: bytearray) -> Any:
    """Return `value` in a JSON-serializable form, and append its binary data to `binary`."""
    cls = type(value)
    if value is None or cls in (bool, int, float, str):
        return value
    if cls is list:
        return [_encode_value(item, binary) for item in value]
    if cls is tuple:
        return {"$tuple": [_encode_value(item, binary) for item in value]}
    if cls is dict:
        if all(type(key) is str and key[:1] != "$" for key in value):
            return {key: _encode_value(item, binary) for key, item in value.items()}
        return {"$dict": [_encode_value(pair, binary) for pair in value.items()]}
    if cls is bytes:
        return {"$bytes": _append_bytes(binary, value)}
    if cls is np.ndarray and value.dtype == object:
        return {"$objects": [value.shape, [_encode_value(item, binary) for item in value.flat]]}
    if (cls is np.ndarray or isinstance(value, np.generic)) and value.dtype.kind in "biufcSU":
        array = np.asarray(value)
        tag = "$array" if cls is np.ndarray else "$scalar"
        return {tag: [array.dtype.str, array.shape, _append_bytes(binary, array.tobytes())]}
    try:
        return {"$pickle": _append_bytes(binary, pickling.dumps(value))}
    except Exception as error:
        raise TypeError(f"A checkpoint cannot hold {value!r}, since it cannot be pickled: {error}") from error


def _append_bytes(binary: bytearray, data: bytes) -> list[int]:
    """Append `data` to `binary`, and return its start and stop offsets."""
    start = len(binary)
    binary.extend(data)
    return [start, len(binary)]


def _decode_object(binary: bytes, json_object: dict[str, Any]) -> Any:
    """Return the value that a tagged JSON object represents. Any other object is returned as it is."""
    if len(json_object) != 1:
        return json_object
    match next(iter(json_object.items())):
        case "$tuple", items:
            return tuple(items)
        case "$dict", items:
            return dict(items)
        case "$bytes", [start, stop]:
            return binary[start:stop]
        case "$objects", [shape, items]:
            return trees.make_object_array(items).reshape(shape)
        case "$array" | "$scalar" as tag, [dtype, shape, [start, stop]]:
            array = np.frombuffer(binary[start:stop], dtype).reshape(shape).copy()
            return array if tag == "$array" else array[()]
        case "$pickle", [start, stop]:
            try:
                return pickling.loads(binary[start:stop])
            except Exception as error:
                raise ValueError(f"This checkpoint holds an object that cannot be unpickled: {error}") from error
    return json_object
