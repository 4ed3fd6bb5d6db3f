"""Copies the main process's module globals and class attributes to a worker, which imports every module anew.

After each import, the worker takes the main process's value wherever the imported one differs. Variables that share an
object are replaced together, so that they still share it. A value that cannot be sent raises when it is used.
"""

import enum
import functools
import importlib.machinery
import importlib.util
import os
import sys
import types
import warnings
from collections.abc import Iterator
from typing import Any, NamedTuple

import gymnasium

from envfactory.ipc.state_pickling import (
    PickledValue,
    UnavailableValue,
    dump_state,
    get_source_file,
    is_user_module,
    load_state,
)

_TASK_PACKAGES = ("gymnasium", "dm_control.suite", "dm_control.rl", "dm_control.utils.rewards")
_METHOD_TYPES = (types.FunctionType, staticmethod, classmethod, property)


class Variable(NamedTuple):
    """A global of a module or, with `class_name`, an attribute of one of its classes."""

    module_name: str
    class_name: str | None
    name: str


class SavedValue(NamedTuple):
    """The value of one variable in the main process."""

    digest: Any
    group: list[Variable]
    """This variable and those that share objects with it."""
    data: bytes | None
    """The pickled value or, for a larger group, list of values. None if it cannot be sent."""


class ModuleState(NamedTuple):
    """The source file and variables of one module in the main process."""

    file: str
    values: dict[Variable, SavedValue]


def save_modules(payload: Any) -> dict[str, ModuleState]:
    """Save the libraries that define envs, and the user's modules that they or `payload` refer to."""
    modules = {
        name: module
        for name, module in list(sys.modules.items())
        if get_source_file(module)
        and module.__name__ == name
        and name.partition(".")[0] not in ("envfactory", "__main__", "__mp_main__")
    }
    user_modules = {name for name, module in modules.items() if is_user_module(module)}
    entry_points = [spec.entry_point for spec in gymnasium.registry.values()]
    referenced_names = {entry.partition(":")[0] for entry in entry_points if isinstance(entry, str)}
    pending_modules = _select_env_modules(modules.keys() - user_modules, referenced_names)
    states: dict[str, ModuleState] = {}
    values: dict[Variable, Any] = {}
    pickles: dict[Variable, PickledValue] = {}
    with warnings.catch_warnings(action="ignore"):
        referenced_names |= dump_state([entry for entry in entry_points if callable(entry)]).names
        referenced_names |= dump_state(payload).names
        while True:
            pending_modules |= {name for name in user_modules if {name, name.rpartition(".")[2]} & referenced_names}
            pending_modules -= states.keys()
            if not pending_modules:
                break
            for name in sorted(pending_modules):
                states[name] = ModuleState(get_source_file(modules[name]), {})
                for variable, value in _get_variables(modules[name]).items():
                    values[variable] = value
                    pickles[variable] = dump_state(value)
                    referenced_names |= pickles[variable].names
        for group in _group_by_shared_objects(pickles):
            data = _dump_group(group, values, pickles)
            for variable in group:
                states[variable.module_name].values[variable] = SavedValue(pickles[variable].digest, group, data)
    return states


def _dump_group(
    group: list[Variable], values: dict[Variable, Any], pickles: dict[Variable, PickledValue]
) -> bytes | None:
    """Return `SavedValue.data` for `group`. A single pickle of all its values preserves their shared objects."""
    if len(group) == 1:
        return pickles[group[0]].data
    if any(pickles[variable].data is None for variable in group):
        return None
    return dump_state([values[variable] for variable in group]).data


def _select_env_modules(module_names: set[str], entry_point_modules: set[str]) -> set[str]:
    """Return the modules that define an env class, or belong to a package that registers an env."""
    packages = {*_TASK_PACKAGES, *(name.partition(".")[0] for name in entry_point_modules)}
    prefixes = tuple(f"{package}." for package in packages)
    defining_modules = {cls.__module__ for cls in _iterate_subclasses(gymnasium.Env)}
    return {name for name in module_names if name in defining_modules or f"{name}.".startswith(prefixes)}


def _iterate_subclasses(cls: type) -> Iterator[type]:
    subclass: type
    for subclass in type.__subclasses__(cls):
        yield subclass
        yield from _iterate_subclasses(subclass)


def _group_by_shared_objects(pickles: dict[Variable, PickledValue]) -> list[list[Variable]]:
    groups = {variable: [variable] for variable in pickles}
    first_owners: dict[int, Variable] = {}
    for variable, pickled in pickles.items():
        for owner in {first_owners.setdefault(object_id, variable) for object_id in pickled.objects}:
            if groups[owner] is not groups[variable]:
                groups[owner].extend(groups[variable])
                groups.update(dict.fromkeys(groups[variable], groups[owner]))
    return list({id(group): group for group in groups.values()}.values())


def _get_variables(module: types.ModuleType) -> dict[Variable, Any]:
    values: dict[Variable, Any] = {}
    for name, value in list(vars(module).items()):
        values[Variable(module.__name__, None, name)] = value
        if issubclass(type(value), type) and value.__module__ == module.__name__ and not issubclass(value, enum.Enum):
            values |= {Variable(module.__name__, name, key): attribute for key, attribute in vars(value).items()}
    is_user_code = is_user_module(module)
    return {variable: value for variable, value in values.items() if _should_copy(variable, value, is_user_code)}


def _should_copy(variable: Variable, value: Any, is_user_code: bool) -> bool:
    cls = type(value)
    if issubclass(cls, _METHOD_TYPES):
        return True
    if variable.name.startswith(("__", "_abc_")) or hasattr(cls, "__set__") or value is gymnasium.registry:
        return False
    if issubclass(cls, types.ModuleType):  # A worker need not import the submodules of a package.
        return is_user_code and not value.__name__.startswith(f"{variable.module_name}.")
    return is_user_code or variable.name.isupper() or not variable.name.startswith("_")


class ModuleRestorer:
    """An import hook for workers. It waits for the outermost import to end, since modules patch one another."""

    def __init__(self, states: dict[str, ModuleState], first_rank: int) -> None:
        self._pending_states = dict(states)
        self._first_rank = first_rank
        self._replacements: dict[Variable, Any] = {}
        self._applied_patches: dict[Variable, Any] = {}
        self._import_depth = 0
        self._searched_names: set[str] = set()

    def install(self) -> None:
        """Restore the modules that are imported already, and the others when they are imported."""
        sys.meta_path.insert(0, self)
        self._restore_imported_modules()

    def find_spec(self, name: str, path: Any = None, target: Any = None) -> Any:
        if name not in self._pending_states or name in self._searched_names:
            return None
        self._searched_names.add(name)
        try:
            spec: Any = importlib.util.find_spec(name)
        finally:
            self._searched_names.remove(name)
        if type(getattr(spec, "loader", None)) is importlib.machinery.SourceFileLoader:
            spec.loader.exec_module = functools.partial(self._execute_module, spec.loader.exec_module)
        return spec

    def _execute_module(self, execute: Any, module: types.ModuleType) -> None:
        self._import_depth += 1
        try:
            execute(module)
        finally:
            self._import_depth -= 1
        if not self._import_depth:
            self._restore_imported_modules()

    def _restore_imported_modules(self) -> None:
        self._import_depth += 1  # Unpickling may import more modules.
        try:
            with warnings.catch_warnings(action="ignore"):
                while imported_names := [name for name in self._pending_states if name in sys.modules]:
                    for name in imported_names:
                        self._load_changed_values(sys.modules[name], self._pending_states.pop(name))
        finally:
            self._import_depth -= 1
        # Earlier patches are set again, since this import may have patched the same functions a second time.
        for variable, value in (self._applied_patches | self._replacements).items():
            module = sys.modules.get(variable.module_name)
            owner = getattr(module, variable.class_name, None) if variable.class_name else module
            if owner is not None:
                setattr(owner, variable.name, value)
                self._replacements.pop(variable, None)
                if isinstance(value, _METHOD_TYPES):
                    self._applied_patches[variable] = value

    def _load_changed_values(self, module: types.ModuleType, state: ModuleState) -> None:
        local_values = _get_variables(module)
        # On a node that has the module in another directory, paths below the main process's directory are invalid.
        depth = module.__name__.count(".")
        if state.file.endswith("__init__.py"):
            depth += 1
        source_root = os.fsencode(state.file.rsplit(os.sep, depth + 1)[0])
        is_relocated = get_source_file(module) != state.file
        for variable, saved in state.values.items():
            has_invalid_path = is_relocated and source_root and source_root in (saved.data or b"")
            if variable in self._replacements or has_invalid_path:
                continue
            if variable in local_values and dump_state(local_values[variable]).digest == saved.digest:
                continue
            full_name = ".".join(filter(None, variable))
            try:
                loaded = load_state(saved.data or b"", self._first_rank, full_name)
                group_values = loaded if len(saved.group) > 1 else [loaded]
                self._replacements.update(zip(saved.group, group_values, strict=True))
            except Exception:
                self._replacements[variable] = UnavailableValue(full_name)
