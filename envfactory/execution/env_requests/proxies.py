"""Proxies in the main process for the objects of batched envs in workers.

A proxy holds the operations that lead from an env's attribute to its object. Each use sends them to the worker, which
repeats them on the batch's own proxy. So reads, writes and unbatching follow the same rules in every layout.
"""

import dataclasses
import operator
import os
import pickle
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, NoReturn

import cloudpickle
import numpy as np

from envfactory.core.protocols import SupportsUnbatching
from envfactory.execution.env_requests.calls import Call
from envfactory.pipeline.autoreset import Autoreset
from envfactory.single_env.attribute_proxy import ArrayProxy, AttributeProxy, MethodProxy, make_proxy_or_copy
from envfactory.utils import trees
from envfactory.utils.copying import copy_for_env

Operation = tuple[Callable[..., Any], Sequence[Any], dict[str, Any]]
"""`function(value, *args, **kwargs)` gives the next value."""
RunRequest = Callable[["ProxyCall"], Sequence[Any]]


class _ProxyReply(NamedTuple):
    """Replaces a result that is a proxy in the worker."""

    operations: tuple[Operation, ...]
    is_callable: bool
    array: np.ndarray | None


@dataclass
class ProxyCall(Call):
    """A `Call`, followed by `operations`. `create_proxies` must convert its results."""

    operations: tuple[Operation, ...] = ()
    main_process_id: int = dataclasses.field(default_factory=os.getpid)

    def apply_to_envs(self, envs: Autoreset) -> Sequence[Any]:
        if os.getpid() == self.main_process_id or not isinstance(envs.pipeline.batch, SupportsUnbatching):
            return super().apply_to_envs(envs)
        return [self._evaluate_for_env(envs, env_id) for env_id in self.ids.tolist()]

    def _evaluate_for_env(self, envs: Autoreset, env_id: int) -> Any:
        attribute = envs.pipeline.call(env_id, self.name, None)
        # An unbatched env returns its own objects, which would be pickled as copies.
        value = attribute if issubclass(type(attribute), AttributeProxy) else make_proxy_or_copy(lambda _: attribute)
        operations = self.operations
        if self.arguments is not None and callable(value):
            operations = ((operator.call, *self.arguments),)
        for function, args, kwargs in operations:
            value = function(value, *copy_for_env(args), **copy_for_env(kwargs))
        if issubclass(type(value), AttributeProxy):
            return _ProxyReply(operations, type(value) is MethodProxy, None)
        if type(value) is ArrayProxy and self.operations:  # `get_attr` itself returns copies of arrays.
            return _ProxyReply(operations, False, value.copy())
        return trees.copy_tree(value)

    def create_proxies(self, results: Sequence[Any], run_request: RunRequest) -> tuple[Any, ...]:
        """Return `results` with proxies, which use `run_request` to reach their envs."""
        values = list(results)
        for index, reply in enumerate(results):
            if type(reply) is _ProxyReply:
                reference = _Reference(run_request, self.ids.item(index), self.name, reply.operations)
                if reply.array is not None:
                    values[index] = _RemoteArray.from_array(reply.array, reference.get_resolver())
                else:
                    values[index] = _RemoteMethod(reference) if reply.is_callable else _RemoteObject(reference)
        return tuple(values)


@dataclass
class _Reference:
    """Identifies an object of one env."""

    run_request: RunRequest
    env_id: int
    name: str
    operations: tuple[Operation, ...]

    def apply_function(self, function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        """Return `function(object, *args, **kwargs)`, as evaluated in the worker."""
        request = ProxyCall(np.array([self.env_id]), self.name, None, (*self.operations, (function, args, kwargs)))
        return self.run_request(request)[0]

    def __getitem__(self, key: Any) -> "_Reference":
        return dataclasses.replace(self, operations=(*self.operations, (operator.getitem, (key,), {})))

    def get_resolver(self) -> Callable[[bool], "_Reference"]:
        return lambda for_writing: self


class _RemoteObject:
    """Behaves like an `AttributeProxy`."""

    __slots__ = ("_reference",)

    def __init__(self, reference: _Reference) -> None:
        object.__setattr__(self, "_reference", reference)

    @property  # type: ignore[misc]
    def __class__(self) -> type:  # type: ignore[override]
        return self._reference.apply_function(getattr, "__class__")

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_pybind11_"):  # MuJoCo's functions call this method to get the object's address.
            return _reject_native_call
        return self._reference.apply_function(getattr, name)

    def __setattr__(self, name: str, value: Any) -> None:
        self._reference.apply_function(setattr, name, value)

    def __getitem__(self, key: Any) -> Any:
        return self._reference.apply_function(operator.getitem, key)

    def __setitem__(self, key: Any, value: Any) -> None:
        self._reference.apply_function(operator.setitem, key, value)

    def __iter__(self) -> Iterator[Any]:
        return iter([self._reference.apply_function(_get_iterated_item, index) for index in range(len(self))])

    def __len__(self) -> int:
        return self._reference.apply_function(len)

    def __bool__(self) -> bool:
        return self._reference.apply_function(bool)

    def __eq__(self, other: Any) -> bool:
        if issubclass(type(other), _RemoteObject):
            return other is self
        return self._reference.apply_function(operator.eq, other)

    __hash__ = object.__hash__

    def __dir__(self) -> list[str]:
        return self._reference.apply_function(dir)

    def __repr__(self) -> str:
        return self._reference.apply_function(repr)

    def __copy__(self) -> Any:
        return pickle.loads(self._reference.apply_function(cloudpickle.dumps))

    def __deepcopy__(self, memo: Any) -> Any:
        return self.__copy__()

    def __reduce_ex__(self, protocol: Any) -> Any:
        return pickle.loads, (self._reference.apply_function(cloudpickle.dumps),)


class _RemoteMethod(_RemoteObject):
    __slots__ = ()

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        return self._reference.apply_function(operator.call, *args, **kwargs)


class _RemoteArray(ArrayProxy):
    """An `ArrayProxy` whose resolver returns a `_Reference`."""

    def _modify_original(self, modify: Callable[[np.ndarray], Any]) -> None:
        if self._resolve is None:
            super()._modify_original(modify)
            return
        reference = self._resolve(True)
        values = reference.apply_function(np.array)  # The env may have changed since the snapshot.
        modify(values)
        reference.apply_function(operator.setitem, ..., values)
        self._values[...] = values


def _get_iterated_item(value: Any, index: int) -> Any:
    return list(value)[index]


def _reject_native_call(*args: Any) -> NoReturn:
    raise TypeError(
        "A MuJoCo function cannot take this object, because its env runs in a worker process. Pass copy.copy() of it "
        'to read it, call the function inside envs.apply to modify it, or create the envs with backend="inline".'
    )
