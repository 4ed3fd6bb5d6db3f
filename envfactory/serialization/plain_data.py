"""Encodes an env's attributes as plain data, which is safe to load. Each encoded tuple starts with a type tag."""

import collections
from collections.abc import Callable
from types import CellType, FunctionType
from typing import Any

import numpy as np

from envfactory.serialization.object_graph import IMMUTABLE_TYPES, ObjectGraph, copy_with_closure, get_base_array

_MAPPING_TYPES: dict[str, Any] = {"dict": dict, "OrderedDict": collections.OrderedDict}
_BIT_GENERATOR_TYPES: dict[str, Any] = {
    name: getattr(np.random, name) for name in ("PCG64", "PCG64DXSM", "MT19937", "Philox", "SFC64")
}


class NotPlainDataError(Exception):
    """The value can only be saved in a pickle."""


class Encoder:
    """Encodes one state. The objects of `graph` are stored as references to their paths."""

    def __init__(self, graph: ObjectGraph) -> None:
        self._graph = graph
        # The index and the value of each encoded mutable object by `id`, so that aliases are decoded as aliases.
        self._memo: dict[int, tuple[int, Any]] = {}
        self._base_array_ids: set[int] = set()

    def encode(self, value: Any) -> Any:
        """Return `value` as plain data, or raise `NotPlainDataError`."""
        cls = type(value)
        if cls in IMMUTABLE_TYPES or isinstance(value, np.number | np.bool_ | np.character):
            return value
        if cls is tuple:
            return "tuple", list(map(self.encode, value))
        if id(value) in self._memo:
            return "again", self._memo[id(value)][0]
        path = self._graph.get_path(value)
        if path is None:
            encoded = self._encode_mutable(value, cls)
        elif cls is FunctionType:
            encoded = ("function", path, self.encode(value.__closure__))
        else:
            return "part", path
        self._memo[id(value)] = (len(self._memo), value)
        return encoded

    def _encode_mutable(self, value: Any, cls: type) -> Any:
        encode = self.encode
        if cls is list:
            return list(map(encode, value))
        if cls in _MAPPING_TYPES.values():
            return cls.__name__, list(map(encode, value)), list(map(encode, value.values()))
        if cls is np.ndarray and value.dtype.kind in "biufSU" and value.flags.c_contiguous:
            base_array_id = id(get_base_array(value))
            if base_array_id in self._base_array_ids or self._graph.locate_view(value):
                raise NotPlainDataError  # A copy would no longer share its memory.
            self._base_array_ids.add(base_array_id)
            return value.copy()
        if cls is collections.deque:
            return "deque", list(map(encode, value)), value.maxlen
        if cls is CellType:
            return "cell", encode(value.cell_contents)
        if cls is np.random.RandomState:
            state = value.get_state(legacy=False)
            if state["bit_generator"] == "MT19937":
                return "RandomState", state
        if cls is np.random.Generator and type(value.bit_generator) in _BIT_GENERATOR_TYPES.values():
            seed_sequence: Any = value.bit_generator.seed_seq  # It determines the results of `spawn`.
            if type(seed_sequence) is np.random.SeedSequence and type(seed_sequence.entropy) is int:
                return "Generator", value.bit_generator.state, seed_sequence.state
        raise NotPlainDataError


class Decoder:
    """Decodes one state, and resolves its references to the objects of `graph`."""

    def __init__(self, graph: ObjectGraph) -> None:
        self._graph = graph
        self._memo: list[Any] = []  # The decoded mutable objects, in the order of `Encoder`'s indices.

    def decode(self, data: Any) -> Any:
        """Return the value that `Encoder.encode` encoded as `data`."""
        decode: Callable[[Any], Any] = self.decode
        value: Any
        if type(data) is list:
            value = list(map(decode, data))
        elif type(data) is np.ndarray:
            value = data.copy()
        elif type(data) is not tuple:
            return data
        else:
            match data:
                case "tuple", items:
                    return tuple(map(decode, items))
                case "again", memo_index:
                    return self._memo[memo_index]
                case "part", path:
                    return self._graph.objects[path]
                case "function", path, closure:
                    value = copy_with_closure(self._graph.objects[path], decode(closure))
                case "deque", items, max_length:
                    value = collections.deque(map(decode, items), max_length)
                case "cell", contents:
                    value = CellType(decode(contents))
                case "RandomState", state:
                    value = np.random.RandomState(np.random.MT19937(0))
                    value.set_state(state)
                case "Generator", state, seed_state:
                    bit_generator_type = _BIT_GENERATOR_TYPES[state["bit_generator"]]
                    value = np.random.Generator(bit_generator_type(np.random.SeedSequence(**seed_state)))
                    value.bit_generator.state = state
                case type_name, keys, values:
                    decoded_keys = list(map(decode, keys))  # The memo has all keys before the values.
                    value = _MAPPING_TYPES[type_name](zip(decoded_keys, map(decode, values), strict=True))
                case _:
                    raise ValueError(f"{data!r} is not an encoded value.")
        self._memo.append(value)
        return value
