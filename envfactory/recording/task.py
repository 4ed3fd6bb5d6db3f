"""Computes task IDs, so that curves share a plot only if their returns are comparable."""

import functools
import hashlib
import inspect
import os
import random
import secrets
import types
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from envfactory.config.options import is_option_set
from envfactory.run import Run
from envfactory.serialization.describe import describe_value
from envfactory.simulator import Simulator
from envfactory.utils.importable import is_importable

MAX_OBJECTS = 200_000
MAX_ARRAY_SIZE = 10_000_000
MAX_DETAILS_LENGTH = 60
_SCALAR_TYPES = (str, bytes, int, float, complex, type(None))
_RNG_TYPES = (np.random.Generator, np.random.RandomState, random.Random)
_TASK_CHANGING_OPTIONS = ("action_fn", "action_delay", "termination_fn", "randomize")
"""They change the logged returns. `reward_fn` does not, so runs that compare rewards share a plot."""


def describe_tasks(run: Run) -> dict[str, Any]:
    """Return the run record's `tasks`, and the `task_id` and `task_name` of the task list."""
    tasks = [
        {"env_id": env_id, **describe_task(simulator, run.options.settings_fn)}
        for env_id, simulator in zip(run.options.tasks, run.simulators, strict=True)
    ]
    task_ids = [task["task_id"] for task in tasks]
    return {
        "task_id": compute_fingerprint(task_ids) if len(task_ids) > 1 else task_ids[0],
        "task_name": ", ".join(task["task_name"] for task in tasks),
        "tasks": tasks,
    }


def describe_task(simulator: Simulator, settings_fn: Callable[[int], Any] | None) -> dict[str, str]:
    """Return a task's ID, which is independent of the seed and the process, and its display name."""
    options = simulator.options
    spec = simulator.traits().spec
    env_fns: list[Any] = []
    registration = None
    if spec:
        registration = (spec.entry_point, spec.kwargs, spec.max_episode_steps, spec.additional_wrappers)
    elif simulator.name in ("Gym", "MujocoTask"):  # The options hold only the name of a function or class.
        env_fns = list(filter(callable, vars(simulator).values()))
    episode_options = {name: getattr(options, name) for name in ("max_episode_steps", "addl_repeat_count")}
    kwargs = settings_fn or simulator.kwargs  # Unlike its results, `settings_fn` is the same in every replica.
    components = [simulator.name, simulator.scenario, env_fns, registration, kwargs, episode_options, options.wrappers]
    task_changes = {name: getattr(options, name) for name in _TASK_CHANGING_OPTIONS}
    task_changes = {name: value for name, value in task_changes.items() if is_option_set(value)}
    if task_changes:  # Stored IDs of tasks without these options have no such component.
        components.append(task_changes)
    settings = {"settings": settings_fn} if settings_fn else options.env_specific_kwargs
    settings = settings | {key: value for key, value in episode_options.items() if value}
    settings |= {name: _format_task_change(value) for name, value in task_changes.items()}
    task_name = _format_task_name(options.env_id, env_fns, settings)
    return {"task_id": compute_fingerprint(components), "task_name": task_name}


def _format_task_change(value: Any) -> str:
    """Return the name of a function, the fields of `randomize`, or a number."""
    if callable(value):
        function = getattr(value, "func", value)  # This unwraps a functools.partial.
        return getattr(function, "__name__", type(function).__name__)
    return "+".join(value) if isinstance(value, dict) else str(value)


def _format_task_name(name: str, env_fns: list[Any], settings: dict[str, Any]) -> str:
    """Return `name` with `settings` and the arguments of a partial, such as "CartPole-v1 (max_episode_steps=9)"."""
    arguments: list[Any] = []
    for env_fn in env_fns:
        if isinstance(env_fn, functools.partial):
            name = getattr(env_fn.func, "__name__", name)
            arguments = list(env_fn.args)
            settings = env_fn.keywords | settings
        elif name == "<lambda>" and hasattr(env_fn, "__code__"):
            code = env_fn.__code__
            name = f"<lambda> at {os.path.basename(code.co_filename)}:{code.co_firstlineno}"
    labels = [_format_setting(argument) for argument in arguments]
    labels += [f"{key}={_format_setting(value)}" for key, value in settings.items() if key != "seed"]
    details = ", ".join(labels)
    if len(details) > MAX_DETAILS_LENGTH:
        details = f"{details[:MAX_DETAILS_LENGTH]}..."
    return f"{name} ({details})" if details else name


def compute_fingerprint(value: Any) -> str:
    """Hash the contents of `value`, including functions and classes, but excluding every entry named `seed`.

    A pickle is unsuitable: it differs from process to process, and holds only the name of an importable class.
    So is `describe_value`: run records store this hash, so it must never change for a task, and two tasks differ
    also in the text and the objects that their functions read.
    """
    hashes: dict[int, tuple[Any, str]] = {}  # Holding the objects prevents the reuse of their IDs.

    def hash_value(value: Any) -> str:
        value = value.item() if isinstance(value, np.generic) else value
        if isinstance(value, _SCALAR_TYPES):
            return repr(value)
        if id(value) not in hashes:
            if len(hashes) > MAX_OBJECTS:
                raise RecursionError
            hashes[id(value)] = value, "cycle"
            if isinstance(value, Mapping):
                components = sorted(
                    f"{hash_value(key)}:{hash_value(item)}" for key, item in value.items() if key != "seed"
                )
            elif isinstance(value, set | frozenset):
                components = sorted(map(hash_value, value))
            else:
                components = list(map(hash_value, _get_contents(value)))
            hashes[id(value)] = value, hashlib.sha256(ascii(components).encode()).hexdigest()[:12]
        return hashes[id(value)][1]

    try:
        return hash_value([value])
    except Exception:  # A value that cannot be hashed gets a unique ID.
        return secrets.token_hex(6)


def _get_contents(value: Any) -> list[Any]:
    """Return the values that determine the hash of `value`."""
    if isinstance(value, list | tuple):
        return list(value)
    if isinstance(value, np.ndarray) and not value.dtype.hasobject:
        sample = value.flat[:: 1 + value.size // MAX_ARRAY_SIZE]  # A memory-mapped array may not fit in memory.
        return [value.shape, str(value.dtype), hashlib.sha256(sample.tobytes()).digest()]
    if isinstance(value, types.ModuleType):
        return [value.__name__]
    if isinstance(value, types.CodeType):
        return [value.co_code, value.co_consts, value.co_names]
    if isinstance(value, property):
        return [value.fget]
    if isinstance(value, staticmethod | classmethod):
        return [value.__func__]
    if isinstance(value, functools.partial):
        return [value.func, _bind_arguments(value)]
    if isinstance(value, type | types.FunctionType):
        inputs = _get_class_members(value) if isinstance(value, type) else _get_function_inputs(value)
        if not _is_importable(value):
            return [value.__qualname__, inputs]
        # The name identifies the code, but a script may have changed a constant that it reads.
        return [value.__module__, value.__qualname__, {k: v for k, v in inputs.items() if isinstance(v, _SCALAR_TYPES)}]
    try:
        state = () if isinstance(value, _RNG_TYPES) else value.__reduce_ex__(4)
    except Exception:  # The value cannot be pickled, such as a lock or a file.
        state = ()
    if isinstance(state, str):
        return [state]
    return [type(value).__qualname__, *state[:3], *(list(items or ()) for items in state[3:5])]


def _is_importable(value: Any) -> bool:
    is_in_script = value.__module__ in ("__main__", "__mp_main__")
    return not is_in_script and "." not in value.__qualname__ and is_importable(value)


def _get_class_members(cls: type) -> dict[str, Any]:
    members = {name: member for name, member in vars(cls).items() if not name.startswith("__") or callable(member)}
    for method in filter(inspect.isfunction, vars(cls).values()):
        members |= {f"global {name}": value for name, value in _get_globals(method).items()}
    return members | {"__bases__": cls.__bases__}


def _get_function_inputs(function: types.FunctionType) -> dict[str, Any]:
    code = function.__code__
    defaults = zip(reversed(code.co_varnames[: code.co_argcount]), reversed(function.__defaults__ or ()), strict=False)
    cells = zip(code.co_freevars, function.__closure__ or (), strict=True)
    closure = {name: cell.cell_contents for name, cell in cells if cell != types.CellType()}
    return _get_globals(function) | closure | dict(defaults) | (function.__kwdefaults__ or {}) | {"__code__": code}


def _get_globals(function: types.FunctionType) -> dict[str, Any]:
    """Return the globals that `function` references, and the attributes that it references on global modules."""
    names = _get_referenced_names(function.__code__) - {"__name__", "__file__"}
    variables = {name: function.__globals__[name] for name in names & function.__globals__.keys()}
    for module in list(filter(inspect.ismodule, variables.values())):
        variables |= {f"{module.__name__}.{name}": vars(module)[name] for name in names & vars(module).keys()}
    return variables


def _get_referenced_names(code: types.CodeType) -> set[str]:
    return set(code.co_names).union(*map(_get_referenced_names, filter(inspect.iscode, code.co_consts)))


def _bind_arguments(partial: functools.partial[Any]) -> Any:
    """Return the arguments of `partial` by name if possible, so that a positional `seed` is recognized."""
    try:
        return inspect.signature(partial.func).bind_partial(*partial.args, **partial.keywords).arguments
    except (TypeError, ValueError):
        return partial.args, partial.keywords


def _format_setting(value: Any) -> str:
    if isinstance(value, type | types.FunctionType):
        return value.__name__
    return describe_value(value) if isinstance(value, np.ndarray) else " ".join(str(value).split())
