"""Finds the global random generators that an env's code refers to, by inspecting its objects and bytecode."""

from __future__ import annotations

import collections
import contextlib
import dis
import functools
import itertools
import os
import random
import sys
import sysconfig
import types
from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np

_TRUSTED_PACKAGES = {"envfactory", "gymnasium", "numpy", "mujoco", "dm_control", "dm_env", "ale_py", "vizdoom"}
"""Their envs draw only from generators that the env owns."""
_MAX_SCANNED_OBJECTS = 10_000
_MAX_SCANNED_ITEMS = 100
_STANDARD_LIBRARY_DIRECTORY = sysconfig.get_path("stdlib")
_SCALAR_TYPES = {type(None), bool, int, float, str, bytes, np.ndarray}


class RngReferenceScanner:
    """Follows attributes, methods and the names in functions, in search of the global generators.

    It reads the functions of the user's modules, and of the installed packages that define an env or a wrapper.

    Attributes:
        rng_names: The keys in `RNG_ACCESSORS` of the generators that were found.
        has_untrusted_code: Whether code outside the standard library and `_TRUSTED_PACKAGES` was found.
    """

    def __init__(self, ignored: Iterable[Any]) -> None:
        self.rng_names: set[str] = set()
        self.has_untrusted_code = False
        self._visited = {id(value): value for value in ignored}
        self._env_packages: set[str] = set()

    def scan(self, root: Any) -> None:
        """Search the objects that are reachable from `root`, breadth first."""
        queue = collections.deque([root])
        limit = len(self._visited) + _MAX_SCANNED_OBJECTS
        while queue and len(self._visited) < limit:
            value = queue.popleft()
            if type(value) in _SCALAR_TYPES or id(value) in self._visited:
                continue
            self._visited[id(value)] = value
            name = _get_rng_names_by_id().get(id(value))
            if name:
                self.rng_names.add(name)
            else:
                queue.extend(self._get_references(value))

    def _get_references(self, value: Any) -> Iterable[Any]:
        cls = type(value)
        if cls in (list, tuple, dict):
            return itertools.islice(value.values() if cls is dict else value, _MAX_SCANNED_ITEMS)
        if cls in (types.MethodType, staticmethod, classmethod):
            return [value.__func__, getattr(value, "__self__", None)]
        if cls in (types.BuiltinFunctionType, functools.partial, property):
            if str(getattr(value, "__module__", "")).partition(".")[0] == "torch":
                self.rng_names.add("torch")
            return [getattr(value, name, None) for name in ("func", "args", "keywords", "fget", "fset")]
        if issubclass(cls, types.ModuleType):
            return []
        if cls is types.FunctionType:
            is_readable = self._register_module(str(value.__globals__.get("__name__")))
            references: list[Any] = [value.__defaults__, value.__kwdefaults__, _get_closure_values(value)]
            if is_readable:
                references.extend(self._resolve_names(value))
            return references
        if issubclass(cls, type):
            if any(base.__name__ == "Env" for base in value.__mro__):
                self._env_packages.add(str(value.__module__).partition(".")[0])
            if _get_module_file(str(value.__module__)):  # The helper types of native bindings have no module file.
                self._register_module(str(value.__module__))
            return [] if _is_standard_module(str(value.__module__)) else [*value.__bases__, *vars(value).values()]
        if _is_standard_module(str(cls.__module__)):
            return [getattr(value, "__wrapped__", None)] if cls.__module__ == "functools" else []
        try:
            return [cls, *object.__getattribute__(value, "__dict__").values()]
        except AttributeError:
            return [cls]

    def _register_module(self, module_name: str) -> bool:
        """Record that the env refers to the module, and return whether to read its functions."""
        package = module_name.partition(".")[0]
        if package == "torch":
            self.rng_names.add("torch")
        if package in _TRUSTED_PACKAGES or _is_standard_module(module_name):
            return False
        self.has_untrusted_code = True
        return package in self._env_packages or "-packages" + os.sep not in _get_module_file(module_name)

    def _resolve_names(self, function: types.FunctionType) -> Iterator[Any]:
        """Yield the value of each global or imported name in `function`, following the attributes of modules."""
        local_values = _get_closure_values(function)
        code_objects = [function.__code__]
        for code in code_objects:
            code_objects.extend(constant for constant in code.co_consts if isinstance(constant, types.CodeType))
            value = imported_module = None
            for instruction in dis.get_instructions(code):
                opname = instruction.opname
                name = instruction.argval
                if opname == "EXTENDED_ARG":
                    continue
                if opname in ("LOAD_ATTR", "LOAD_METHOD") and issubclass(type(value), types.ModuleType):
                    self._register_module(value.__name__)  # type: ignore[attr-defined, union-attr]
                    value = vars(value).get(name)
                elif opname == "IMPORT_NAME":
                    self._register_module(name)
                    imported_module = sys.modules.get(name)
                    value = sys.modules.get(name.partition(".")[0])
                elif opname == "IMPORT_FROM":
                    value = getattr(imported_module, "__dict__", {}).get(name)
                elif opname in ("STORE_FAST", "STORE_DEREF") and value is not None:
                    local_values[name] = value
                    value = None
                else:
                    yield value
                    value = None
                    if opname == "LOAD_GLOBAL":
                        value = function.__globals__.get(name)
                    elif opname.startswith(("LOAD_FAST", "LOAD_DEREF")):
                        value = local_values.get(name[-1] if isinstance(name, tuple) else name)


def _get_closure_values(function: types.FunctionType) -> dict[str, Any]:
    values = {}
    for index, cell in enumerate(function.__closure__ or ()):
        with contextlib.suppress(ValueError):  # The cell is empty.
            values[function.__code__.co_freevars[index]] = cell.cell_contents
    return values


@functools.lru_cache(maxsize=None)  # Python 3.8 has no functools.cache.
def _get_rng_names_by_id() -> dict[int, str]:
    """Map the ID of each module, instance and function that exposes a global generator to that generator's name."""
    names = {}
    for name, module, cls in (("numpy", np.random, np.random.RandomState), ("random", random, random.Random)):
        functions = [value for key, value in vars(module).items() if key[0] != "_" and hasattr(cls, key)]
        functions += [vars(module).get(key, module) for key in ("ranf", "set_bit_generator", "get_bit_generator")]
        names.update({id(value): name for value in (module, module.uniform.__self__, *functions)})
    return names


def _get_module_file(module_name: str) -> str:
    return getattr(sys.modules.get(module_name), "__dict__", {}).get("__file__") or ""


def _is_standard_module(module_name: str) -> bool:
    file = _get_module_file(module_name)
    is_in_standard_directory = file.startswith(_STANDARD_LIBRARY_DIRECTORY) and "-packages" + os.sep not in file
    is_generated = module_name.startswith("namedtuple_")  # The namespace of a named tuple's constructor.
    return is_in_standard_directory or is_generated or module_name in sys.builtin_module_names
