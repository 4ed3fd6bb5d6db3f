"""Proxies that `get_attr` returns for objects of a batched row, such as `model`, which have no per-row instance.

Reading through a proxy keeps the row batched. A write, or a call that is not a query, unbatches the row.
"""

import copy
import functools
import pickle
from collections.abc import Callable, Iterator
from enum import Enum
from numbers import Number
from typing import Any

import cloudpickle
import numpy as np
from gymnasium import Space
from gymnasium.envs.registration import EnvSpec

from envfactory.single_env.queries import is_accessor, is_query

Resolver = Callable[[bool], Any]
"""`resolve(for_writing)` returns the proxied object.

With True, it unbatches the row first. With False, the object may belong to the scratch env, and is then valid only
until another row is read.
"""

_UNPROXIED_TYPES = (Number, str, bytes, type(None), np.generic, np.dtype, Enum, Space, EnvSpec, type)
"""Types that are immutable, or whose mutation does not affect episodes."""


def make_proxy(resolve: Resolver) -> Any:
    """Return a proxy of the object that `resolve` returns, or the object itself if it needs none."""
    value = resolve(False)
    if isinstance(value, _UNPROXIED_TYPES):
        return value
    if type(value) is tuple and all(isinstance(item, _UNPROXIED_TYPES) for item in value):
        return value
    if callable(value):
        return MethodProxy(resolve)
    if isinstance(value, np.ndarray):
        return ArrayProxy.from_array(value.copy(), resolve)
    return AttributeProxy(resolve)


def make_proxy_or_copy(resolve: Resolver) -> Any:
    """Return `make_proxy(resolve)`, but copy a dict or a list, as `get_attr` does for a Python env."""
    value = resolve(False)
    if type(value) in (dict, list):
        return copy.deepcopy(value)
    return make_proxy(resolve)


class AttributeProxy:
    """Behaves like the proxied object, and always reflects the row's current state."""

    __slots__ = ("_resolve",)

    def __init__(self, resolve: Resolver) -> None:
        object.__setattr__(self, "_resolve", resolve)

    @property  # type: ignore[misc]
    def __class__(self) -> type:  # type: ignore[override]
        return type(self._resolve(False))

    def __getattr__(self, name: str) -> Any:
        """Proxy an attribute. MuJoCo's functions get here too, because pybind11 calls a method to get the pointer."""
        return make_proxy(lambda for_writing: getattr(self._resolve(for_writing), name))

    def __setattr__(self, name: str, value: Any) -> None:
        setattr(self._resolve(True), name, value)

    def __getitem__(self, key: Any) -> Any:
        return make_proxy(lambda for_writing: self._resolve(for_writing)[key])

    def __setitem__(self, key: Any, value: Any) -> None:
        self._resolve(True)[key] = value

    def __iter__(self) -> Iterator[Any]:
        def resolve_item(index: int, for_writing: bool) -> Any:
            return list(self._resolve(for_writing))[index]

        return iter([make_proxy(functools.partial(resolve_item, index)) for index in range(len(self))])

    def __len__(self) -> int:
        return len(self._resolve(False))

    def __bool__(self) -> bool:
        return bool(self._resolve(False))

    def __eq__(self, other: Any) -> bool:
        return other is self or (not isinstance(other, AttributeProxy) and self._resolve(False) == other)

    __hash__ = object.__hash__

    def __dir__(self) -> list[str]:
        return dir(self._resolve(False))

    def __repr__(self) -> str:
        return repr(self._resolve(False))

    def __copy__(self) -> Any:
        return pickle.loads(cloudpickle.dumps(self._resolve(False)))

    def __deepcopy__(self, memo: Any) -> Any:
        return self.__copy__()

    def __reduce_ex__(self, protocol: Any) -> Any:
        # Serialize now, because the next row's proxy resolves to the same object of the scratch env.
        return pickle.loads, (cloudpickle.dumps(self._resolve(False)),)


class MethodProxy(AttributeProxy):
    """A method of a batched row. Fetching it keeps the row batched, and so does calling a query or an accessor."""

    __slots__ = ()

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        method = self._resolve(False)
        if is_query(method):
            return copy.deepcopy(method(*args, **kwargs))  # The result may be a view into the scratch env.
        if is_accessor(method):
            return make_proxy_or_copy(lambda for_writing: self._resolve(for_writing)(*args, **kwargs))
        return self._resolve(True)(*args, **kwargs)


class ArrayProxy(np.ndarray):
    """A read-only copy of an array that forwards item assignment and in-place arithmetic to the original."""

    _values: np.ndarray
    _resolve: Resolver | None = None
    """None in views that NumPy creates, for example in `reshape`. Writing to those raises an error."""

    @classmethod
    def from_array(cls, values: np.ndarray, resolve: Resolver) -> "ArrayProxy":
        proxy = values.view(cls)
        proxy.flags.writeable = False
        proxy._values = values
        proxy._resolve = resolve
        return proxy

    def __getitem__(self, key: Any) -> Any:
        resolve = self._resolve
        if resolve is None:
            return np.asarray(self)[key]
        selection = self._values[key]
        if isinstance(selection, np.ndarray) and np.may_share_memory(selection, self._values):
            return self.from_array(selection, lambda for_writing: resolve(for_writing)[key])
        return selection

    def __setitem__(self, key: Any, value: Any) -> None:
        self._modify_original(lambda original: original.__setitem__(key, value))

    def __array_ufunc__(self, ufunc: Any, method: str, *inputs: Any, **kwargs: Any) -> Any:
        def apply_ufunc(original: np.ndarray | None = None) -> Any:
            def unwrap_operand(operand: Any) -> Any:
                if operand is self and original is not None:
                    return original
                return np.asarray(operand) if isinstance(operand, ArrayProxy) else operand

            unwrapped_kwargs = dict(kwargs)
            if "out" in kwargs:
                unwrapped_kwargs["out"] = tuple(map(unwrap_operand, kwargs["out"]))
            return getattr(ufunc, method)(*map(unwrap_operand, inputs), **unwrapped_kwargs)

        if not any(output is self for output in kwargs.get("out", ())):
            return apply_ufunc()
        self._modify_original(apply_ufunc)
        return self

    def _modify_original(self, modify: Callable[[np.ndarray], Any]) -> None:
        if self._resolve is None:
            modify(np.asarray(self))  # NumPy raises an error, because the array is read-only.
            return
        original = self._resolve(True)
        modify(original)
        self._values[...] = original

    def copy(self, order: Any = "C") -> Any:
        return np.array(self, order=order)

    def __reduce_ex__(self, protocol: Any) -> Any:
        return self.copy().__reduce_ex__(protocol)

    def __repr__(self) -> str:
        return repr(np.asarray(self))
