"""Assigns an env's attributes, and raises if an assignment would have no effect."""

import functools
from collections.abc import Callable
from typing import Any

import numpy as np
from gymnasium import Env

from envfactory.single_env.sensor_env import SensorEnv

_READ_ONLY_ATTRIBUTES = ("observation_space", "action_space", "unwrapped")
"""The vector env reads these only at construction."""


def set_env_attribute(env: Env, name: str, value: Any) -> None:
    """Assign `value` to the attribute `name`, which may be a dotted path such as `model.opt.gravity`."""
    path = name.split(".")
    base_env = env.unwrapped
    if path[0] == "unwrapped" and len(path) > 1:
        env = base_env
        path = path[1:]
    first_name = path[0]
    if len(path) > 1:
        owner = functools.reduce(getattr, path[1:-1], env.get_wrapper_attr(first_name))
        _set_nested_attribute(owner, path[-1], value, name)
        return
    is_read_only_in_simulator = isinstance(base_env, SensorEnv) and first_name in base_env.read_only_attributes
    if first_name in _READ_ONLY_ATTRIBUTES or is_read_only_in_simulator:
        raise AttributeError(
            f"Cannot replace {name!r} once the env is built. Set one of its attributes with a dotted name, or make a "
            "new env."
        )
    _assign_or_fill(env.set_wrapper_attr, env.get_wrapper_attr, first_name, value)


def _set_nested_attribute(owner: Any, name: str, value: Any, full_name: str) -> None:
    if not hasattr(owner, name):  # Nothing would read a new attribute.
        raise AttributeError(f"Cannot set {full_name!r}: {type(owner).__name__} has no attribute {name!r}.")
    _assign_or_fill(functools.partial(setattr, owner), functools.partial(getattr, owner), name, value)


def _assign_or_fill(setter: Callable[[str, Any], Any], getter: Callable[[str], Any], name: str, value: Any) -> None:
    """Assign the attribute or, if it is an array that cannot be rebound, write `value` into it."""
    try:
        setter(name, value)
    except AttributeError:
        array = getter(name)
        if not isinstance(array, np.ndarray):
            raise
        array[...] = value
