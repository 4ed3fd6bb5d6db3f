"""Detects monkeypatches by executing a library's modules again and comparing the result with the imported ones."""

import importlib
import inspect
from collections.abc import Iterable, Mapping
from types import FunctionType
from typing import Any

import numpy as np

_IGNORED_CLASS_MEMBERS = {"metadata", "_abc_impl"}
"""Gymnasium's wrappers write to `metadata`, and `_abc_impl` is a cache."""


def find_patch(module_specs: Iterable[str]) -> str | None:
    """Return the name of the first function, class member or constant that was replaced at run time, or None.

    Each of `module_specs` is a module name, or `module:name1,name2` to check only these members.
    """
    for module_spec in module_specs:
        module_name, _, member_list = module_spec.partition(":")
        module = importlib.import_module(module_name)
        originals = {"__name__": module_name, "__file__": module.__file__, "__package__": module.__package__}
        exec(module.__loader__.get_code(module_name), originals)  # type: ignore[union-attr]
        keys = member_list.split(",") if member_list else [key for key in originals if not key.startswith("__")]
        patch = _find_first_difference((vars(module).get(key), originals[key], f"{module_name}.{key}") for key in keys)
        if patch:
            return patch
    return None


def _find_first_difference(comparisons: Iterable[tuple[Any, Any, str]]) -> str | None:
    for actual, expected, name in comparisons:
        difference = _find_difference(actual, expected, name)
        if difference:
            return difference
    return None


def _find_difference(actual: Any, expected: Any, name: str) -> str | None:
    """Return `name`, or the name of a member of it, if `actual` differs from `expected`."""
    if actual is expected:
        return None
    if type(actual) is not type(expected):
        return name
    if isinstance(expected, type):
        return _find_class_difference(actual, expected, name)
    if isinstance(expected, Mapping):  # Added entries, such as new tasks in a suite, do not affect the others.
        return _find_first_difference((actual.get(key), value, f"{name}[{key!r}]") for key, value in expected.items())
    actual_components = _get_components(actual)
    expected_components = _get_components(expected)
    if actual_components is not None and expected_components is not None:
        if len(actual_components) != len(expected_components):
            return name
        pairs = zip(actual_components, expected_components, strict=True)
        return _find_first_difference((*pair, name) for pair in pairs)
    if isinstance(expected, np.ndarray):
        return None if np.array_equal(actual, expected) else name
    compares_by_value = type(expected).__eq__ is not object.__eq__ and type(expected).__module__ != "typing"
    return name if compares_by_value and actual != expected else None


def _find_class_difference(actual: type, expected: type, name: str) -> str | None:
    if [base.__qualname__ for base in actual.__mro__] != [base.__qualname__ for base in expected.__mro__]:
        return name
    actual_members = vars(actual)
    expected_members = vars(expected)
    all_keys = {*actual_members, *expected_members} - _IGNORED_CLASS_MEMBERS
    keys = sorted(key for key in all_keys if not key.startswith("__") or inspect.isroutine(actual_members.get(key)))
    return _find_first_difference((actual_members.get(key), expected_members.get(key), f"{name}.{key}") for key in keys)


def _get_components(value: Any) -> list[Any] | None:
    """Return the objects that define a function, descriptor or sequence, or None for any other `value`."""
    if isinstance(value, FunctionType):
        return [value.__code__, value.__defaults__, value.__kwdefaults__, getattr(value, "__wrapped__", None)]
    if isinstance(value, property):
        return [value.fget, value.fset]
    if isinstance(value, staticmethod | classmethod):
        return [value.__func__]
    if isinstance(value, list | tuple):
        return list(value)
    return None
