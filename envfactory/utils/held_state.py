"""Detects the state that a user's function keeps between calls, which cannot follow an env from shard to shard."""

import functools
import inspect
import pickle
import random
from typing import Any

import numpy as np

_RNG_TYPES = (np.random.Generator, np.random.RandomState, random.Random)


def snapshot_held_state(function: Any, row_count: int) -> dict[str, bytes]:
    """Return the content, by name, of each generator and each array of `row_count` rows that `function` holds.

    Only direct references count: closure and global variables, bound arguments, and the attributes of an instance.
    """
    snapshots = {}
    for name, value in _get_variables(function).items():
        if isinstance(value, _RNG_TYPES) and not isinstance(value, random.SystemRandom):
            snapshots[name] = pickle.dumps(value)
        elif type(value) is np.ndarray and value.shape[:1] == (row_count,):
            snapshots[name] = value.tobytes()
    return snapshots


def _get_variables(function: Any) -> dict[str, Any]:
    if isinstance(function, functools.partial):
        arguments = {f"args[{index}]": value for index, value in enumerate(function.args)}
        return _get_variables(function.func) | arguments | function.keywords
    if inspect.isfunction(function):
        code = function.__code__
        variables = {name: function.__globals__[name] for name in code.co_names if name in function.__globals__}
        for name, cell in zip(code.co_freevars, function.__closure__ or (), strict=True):
            try:
                variables[name] = cell.cell_contents
            except ValueError:  # The variable has no value yet.
                continue
        return variables
    instance = function.__self__ if inspect.ismethod(function) else function
    return {f"self.{name}": value for name, value in getattr(instance, "__dict__", {}).items()}
