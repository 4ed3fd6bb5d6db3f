"""Pickles requests to workers, and their replies."""

import copyreg
import io
import pickle
import sys
import weakref
from typing import Any

import cloudpickle
import numpy as np

PICKLE_PROTOCOL = 5
_sent_by_value: weakref.WeakSet[Any] = weakref.WeakSet()
"""The classes and functions that this process has pickled by value, because a worker cannot import them."""


def _reduce_array(array: np.ndarray) -> Any:
    if array.dtype.kind not in "biuf" or not array.size:
        return array.__reduce__()
    return np.ndarray, (array.shape, array.dtype.str, bytearray(array.tobytes()))


class _FastPickler(pickle.Pickler):
    """Pickles small arrays several times faster than NumPy's reducer does."""

    dispatch_table: Any = None
    reducer_count = -1

    @classmethod
    def update_dispatch_table(cls) -> None:
        """Include the reducers that libraries have registered with `copyreg` so far."""
        cls.dispatch_table = copyreg.dispatch_table | {np.ndarray: _reduce_array}
        cls.reducer_count = len(copyreg.dispatch_table)


class RequestPickler(cloudpickle.Pickler):
    """Records the classes and functions that it pickles by value. `load_request` reads its output."""

    def dump(self, message: Any) -> None:
        self._by_value: list[Any] = []
        super().dump((message, _EndOfRequest))
        _sent_by_value.update(self._by_value)

    def reducer_override(self, value: Any) -> Any:
        if value is _EndOfRequest:  # This is pickled last, so `_by_value` is complete.
            return _add_to_main, (self._by_value.copy(),)
        reduction = super().reducer_override(value)
        if reduction is not NotImplemented:
            self._by_value.append(value)
        return reduction


class _EndOfRequest:
    """Marks the end of a request."""


def _add_to_main(definitions: list[Any]) -> None:
    """Add the script's classes and functions to the worker's `__main__`, so that an env's `Pool` can pickle them."""
    for definition in definitions:
        if definition.__module__ == "__main__" and definition.__qualname__.isidentifier():
            setattr(sys.modules["__main__"], definition.__qualname__, definition)


class _ReplyPickler(cloudpickle.Pickler):
    """Keeps cloudpickle from overwriting a class of the main process with the attributes of the worker's copy."""

    def reducer_override(self, value: Any) -> Any:
        match super().reducer_override(value):
            case (constructor, args, state, _, _, set_state) if isinstance(value, type):
                return constructor, args, (set_state, state), None, None, _set_state_unless_sent
            case reduction:
                return reduction


def _set_state_unless_sent(cls: type, setter_and_state: tuple[Any, Any]) -> None:
    if cls not in _sent_by_value:
        set_state, state = setter_and_state
        set_state(cls, state)


def _dump_with(pickler_type: type[pickle.Pickler], message: Any) -> bytes:
    if len(copyreg.dispatch_table) != _FastPickler.reducer_count:
        _FastPickler.update_dispatch_table()
    buffer = io.BytesIO()
    pickler_type(buffer, PICKLE_PROTOCOL).dump(message)
    return buffer.getvalue()


def dump_request(message: Any, by_value: bool = True) -> bytes:
    """Pickle `message`. Set `by_value` if it may hold functions or classes that the receiver cannot import."""
    if by_value:
        return _dump_with(RequestPickler, message)
    return _dump_with(_FastPickler, (message, None))


def load_request(data: bytes | bytearray | memoryview) -> Any:
    """Unpickle the result of `dump_request`."""
    return pickle.loads(data)[0]


def dump_reply(reply: Any) -> bytes:
    """Pickle `reply`. If that fails, pickle a TypeError instead."""
    try:
        data = _dump_with(_FastPickler, reply)
        if b"__main__" not in data:  # The main process's script may not define a class that the worker created.
            return data
    except Exception:
        pass
    try:
        return _dump_with(_ReplyPickler, reply)
    except Exception as error:
        return pickle.dumps(TypeError(f"The worker's result cannot be pickled: {error}"))


def load_reply(data: bytes | bytearray) -> Any:
    """Unpickle the result of `dump_reply`. If that fails, return a TypeError instead."""
    try:
        return pickle.loads(data)
    except Exception as error:
        return TypeError(f"The worker's result cannot be unpickled: {error}")
