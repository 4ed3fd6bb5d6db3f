"""Describes a setting as text, so that two settings can be compared across processes and over time.

Checkpoints store these descriptions. A change to the text of any value needs a migration.
"""

import enum
import functools
import hashlib
import inspect
import numbers
import os
import types
from collections.abc import Mapping
from typing import Any

import numpy as np
from gymnasium import spaces

from envfactory.serialization.code_summary import VariableRead, get_tokens, get_variable_reads
from envfactory.serialization.stored_names import get_stored_name
from envfactory.utils.containers import is_sequence
from envfactory.utils.subspaces import get_subspaces

MAX_LISTED_SIZE = 100
"""An array or a list of more numbers than this is described by a hash."""
MAX_HASHED_SIZE = 100_000_000
"""A larger array, such as a memory-mapped data set, would take too long to read whenever an env is created. Evenly
spaced elements are hashed instead."""
_HASH_CHUNK_SIZE = 1 << 20
_HASH_DTYPES = {"b": ("?", "?"), "i": ("<i8", "u1"), "u": ("<i8", "u1"), "f": ("<f8", "<f4"), "c": ("<c16", "<c8")}
"""By dtype kind: the dtype that values are hashed in, and a smaller one for chunks that it holds without loss."""
_IGNORED: Any = object()


def describe_value(value: Any) -> str:
    """Return text that is equal for equal settings, in every process and with every version of Python and NumPy.

    - Numbers, text, enums, paths, sets, and any `Sequence`, array or `Mapping` are described by their content. A tuple
      equals a list and an array, `np.float64(2)` equals `2`, and the order of a mapping's keys is ignored.
    - A lambda or a local function is described by its names, operators and literals, nested functions included, and
      by the numbers and functions that it reads from outer variables, such as `scale` or `args.scale`. Text that it
      reads, a variable called `seed`, and a configuration that it passes on whole are ignored: they hold the log path
      or the command line, which differ in the job that resumes a run.
    - Any other function or class is described by its name, and any other object by the name of its class.

    Args:
        value: Any object.
    """
    return _describe_nested(value, ())


def _describe_nested(value: Any, ancestor_ids: tuple[int, ...]) -> str:
    if id(value) in ancestor_ids:
        return "itself"
    ancestor_ids = (*ancestor_ids, id(value))
    describe = functools.partial(_describe_nested, ancestor_ids=ancestor_ids)
    match value:
        case enum.Enum():
            return f"{type(value).__name__}.{value.name}"
        case None | bool() | np.bool_():
            return str(value)
        case np.datetime64() | np.timedelta64():
            return str(value)
        case numbers.Integral():
            return str(int(value))
        case numbers.Real():
            number = float(value)
            return str(int(number)) if number.is_integer() and abs(number) < 1e16 else repr(number)
        case numbers.Complex():
            return repr(complex(value))
        case str():
            return str.__repr__(value)
        case bytes() | bytearray():
            return repr(bytes(value))
        case os.PathLike():
            return repr(os.fspath(value))
        case np.ndarray() if value.size > MAX_LISTED_SIZE and value.dtype.kind in _HASH_DTYPES:
            return _describe_large_array(value)
        case np.ndarray() | np.generic():
            return describe(value.tolist())
        case spaces.Space():
            return _describe_space(value)
        case Mapping():
            return "{" + ", ".join(sorted(f"{describe(key)}: {describe(item)}" for key, item in value.items())) + "}"
        case set() | frozenset():
            return "{" + ", ".join(sorted(map(describe, value))) + "}"
        case range() if value[_HASH_CHUNK_SIZE:]:
            return f"range({value[0]}, {value[-1] + value.step}, {value.step})"
        case slice():
            return f"slice{describe([value.start, value.stop, value.step])}"
        case functools.partial():
            return f"{describe(value.func)} with {describe([*value.args, value.keywords])}"
        case types.FunctionType() if value.__name__ == "<lambda>" or "<locals>" in value.__qualname__:
            return _describe_local_function(value, ancestor_ids)
    if is_sequence(value):
        array = _to_numeric_array(value, 0)
        if array is not None and array.size > MAX_LISTED_SIZE:
            return _describe_large_array(array)
        return f"[{', '.join(map(describe, value))}]"
    if hasattr(type(value), "tolist"):  # a tensor of another library
        return describe(value.tolist())
    return get_stored_name(value if isinstance(getattr(value, "__name__", None), str) else type(value))


def _describe_space(space: spaces.Space) -> str:
    parts: list[Any]
    match space:
        case spaces.Discrete():
            parts = [space.n, space.start] if space.start else [space.n]
        case spaces.MultiDiscrete():
            parts = [space.nvec, space.start]
        case spaces.Box():
            bounds = [bound.flat[0] if len(np.unique(bound)) == 1 else bound for bound in (space.low, space.high)]
            parts = [*bounds, space.shape, str(space.dtype)]
        case _:
            subspaces = get_subspaces(space)
            parts = [subspaces] if subspaces else [space.shape, str(space.dtype)]
    return f"{type(space).__name__}({', '.join(map(describe_value, parts))})"


def _to_numeric_array(value: Any, depth: int) -> np.ndarray | None:
    """Return nested sequences of numbers as an array, or None if they are ragged or hold anything else."""
    if is_sequence(value) and depth < 32:
        items = []
        for item in value:
            if not isinstance(item, int | float):
                item = _to_numeric_array(item, depth + 1)
            if item is None:
                return None
            items.append(item)
        value = items
    elif not isinstance(value, np.ndarray | np.generic):
        return None
    try:
        array = np.asarray(value)
    except ValueError:
        return None
    return array if array.dtype.kind in _HASH_DTYPES else None


def _describe_large_array(array: np.ndarray) -> str:
    digest = hashlib.sha256()
    values = array.reshape(-1) if array.flags.c_contiguous else array.flat
    size = array.size
    if size > MAX_HASHED_SIZE:
        values = values[:: size // _HASH_CHUNK_SIZE]
        size = len(values)
    wide_dtype, narrow_dtype = _HASH_DTYPES[array.dtype.kind]
    for start in range(0, size, _HASH_CHUNK_SIZE):
        chunk = values[start : start + _HASH_CHUNK_SIZE]
        with np.errstate(all="ignore"):
            narrow_chunk = chunk.astype(narrow_dtype)
        is_lossless = np.array_equal(narrow_chunk, chunk, equal_nan=array.dtype.kind in "fc")
        digest.update((narrow_chunk if is_lossless else chunk.astype(wide_dtype)).tobytes())
    return f"an array of shape {array.shape} with the hash {digest.hexdigest()[:16]}"


def _describe_local_function(function: types.FunctionType, ancestor_ids: tuple[int, ...]) -> str:
    code = function.__code__
    is_lambda = function.__name__ == "<lambda>"
    parts = [
        _describe_nested(token.value, ancestor_ids) if token.is_literal else token.value for token in get_tokens(code)
    ]
    argument_names = reversed(code.co_varnames[: code.co_argcount])
    defaults = dict(zip(argument_names, reversed(function.__defaults__ or ()), strict=False))
    defaults |= function.__kwdefaults__ or {}
    inputs = set()
    for name, default in defaults.items():
        inputs.add(
            (name, _describe_nested(default, ancestor_ids) if is_lambda else _describe_input(default, ancestor_ids))
        )
    for read in get_variable_reads(code):
        value = _evaluate_read(function, read)
        is_named_by_token = read.is_global and callable(value) and "<" not in getattr(value, "__qualname__", "<")
        if not is_named_by_token:
            name = ".".join([read.name, *(str(accessor.key) for accessor in read.accessors)])
            inputs.add((name, _describe_input(value, ancestor_ids)))
    parts += sorted(f"{name}={text}" for name, text in inputs if text and name.rpartition(".")[2] != "seed")
    title = "a lambda" if is_lambda else f"a function {function.__name__}"
    return f"{title} that uses ({', '.join(parts)})"


def _evaluate_read(function: types.FunctionType, read: VariableRead) -> Any:
    """Return the value of the expression, or `_IGNORED` if it has none yet or only a property could compute it."""
    try:
        if read.is_global:
            value = function.__globals__[read.name]
        else:
            cells = dict(zip(function.__code__.co_freevars, function.__closure__ or (), strict=True))
            value = cells[read.name].cell_contents
        for is_attribute, key in read.accessors:
            if isinstance(value, Mapping) and key in value:
                value = value[key]
            elif isinstance(value, np.ndarray) or (is_sequence(value) and not is_attribute):
                if is_attribute:
                    return value
                value = value[key]
            elif is_attribute and not isinstance(inspect.getattr_static(value, key), property):
                value = getattr(value, key)
            else:
                return _IGNORED
    except (LookupError, AttributeError, TypeError, ValueError):
        return _IGNORED
    return value


def _describe_input(value: Any, ancestor_ids: tuple[int, ...]) -> str:
    """Describe the numbers and functions in a value that a function reads. Return "" if it has none."""
    if id(value) in ancestor_ids:
        return ""
    if isinstance(value, np.ndarray) and value.dtype.kind not in _HASH_DTYPES:
        return _describe_input(value.tolist(), (*ancestor_ids, id(value)))
    if isinstance(value, numbers.Number | np.bool_ | np.ndarray | enum.Enum | range | type | np.ufunc):
        return _describe_nested(value, ancestor_ids)
    if isinstance(value, types.FunctionType | types.BuiltinFunctionType):
        return _describe_nested(value, ancestor_ids)
    if is_sequence(value) and len(value) and _to_numeric_array(value, 0) is not None:
        return _describe_nested(value, ancestor_ids)
    describe = functools.partial(_describe_input, ancestor_ids=(*ancestor_ids, id(value)))
    if isinstance(value, functools.partial):
        keywords = [value.keywords[name] for name in sorted(value.keywords) if name != "seed"]
        texts = list(map(describe, [value.func, *value.args, *keywords]))
    elif isinstance(value, Mapping):
        texts = sorted(describe([key, value[key]]) for key in value if not isinstance(key, str))
    elif isinstance(value, set | frozenset):
        texts = sorted(map(describe, value))
    elif is_sequence(value):
        texts = list(map(describe, value))
    else:
        return ""
    return f"[{', '.join(filter(None, texts))}]" if any(texts) else ""
