"""Decorators for the vector env's class and methods."""

import functools
from collections.abc import Callable
from typing import Any, NoReturn, TypeVar, cast

Method = TypeVar("Method", bound=Callable[..., Any])
Class = TypeVar("Class", bound=type)


def synchronized(method: Method) -> Method:
    """Hold the vector env's lock during `method`, so that calls from different threads run one at a time."""

    @functools.wraps(method)
    def call_with_lock(self: Any, /, *args: Any, **kwargs: Any) -> Any:
        with self._lifecycle.lock:
            return method(self, *args, **kwargs)

    return cast(Method, call_with_lock)


def reject_property_assignment(cls: Class) -> Class:
    """Give each read-only property of `cls` a setter that raises `AttributeError` with a hint and its docstring."""
    for name, member in list(vars(cls).items()):
        if isinstance(member, property) and member.fset is None:
            message = f"{name} cannot be assigned: make a new env with other arguments. {name}: {member.__doc__}"
            setattr(cls, name, member.setter(functools.partial(_raise_attribute_error, message)))
    return cls


def _raise_attribute_error(message: str, instance: object, value: object) -> NoReturn:
    raise AttributeError(message)
