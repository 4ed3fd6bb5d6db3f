"""Determines whether a worker's copy of a user's function always behaves like the original in the main process.

The check is conservative. A false negative only keeps envs in the main process.
"""

import builtins
import dis
import functools
import inspect
import sys
import types
from collections.abc import Iterator
from typing import Any

import numpy as np

_LIBRARIES = frozenset({"cv2", "envfactory", "gymnasium", "math", "numpy", "scipy"})
_REFLECTION_BUILTINS = frozenset({"__import__", "eval", "exec", "globals"})
_IMMUTABLE_TYPES = (types.NoneType, bool, int, float, str, bytes)
_GLOBAL_OPNAMES = frozenset({"LOAD_GLOBAL", "STORE_GLOBAL", "DELETE_GLOBAL", "LOAD_NAME"})


def is_self_contained(function: Any, callers: tuple[Any, ...] = ()) -> bool:
    """Return whether `function` refers only to `_LIBRARIES`, immutable arguments and other such functions.

    A global or closure variable that holds data fails the check, even a number, because the script may assign to it.

    Args:
        function: The object to check.
        callers: The functions whose check is in progress, to end a recursion.
    """
    if _is_library_object(function) or any(function is caller for caller in callers):
        return True
    callers = (*callers, function)
    if type(function) is functools.partial:
        arguments = (*function.args, *function.keywords.values())
        variables = [function.func]
    elif inspect.isfunction(function) and not vars(function):
        arguments = (*(function.__defaults__ or ()), *(function.__kwdefaults__ or {}).values())
        variables = list(_iterate_variables(function))
    else:
        return False
    variables += [argument for argument in arguments if not _is_immutable(argument)]
    return all(is_self_contained(value, callers) for value in variables)


def _iterate_variables(function: types.FunctionType) -> Iterator[Any]:
    """Yield the outer variables and the imported modules of `function`, and None for each whose value is unknown."""
    for cell in function.__closure__ or ():
        try:
            yield cell.cell_contents
        except ValueError:  # The variable has no value yet.
            yield None
    for instruction in _iterate_instructions(function.__code__):
        name = instruction.argval
        if instruction.opname == "IMPORT_NAME" and not _is_library_name(name):
            yield None
        elif instruction.opname in _GLOBAL_OPNAMES:
            is_builtin = hasattr(builtins, name) and name not in _REFLECTION_BUILTINS
            if name in function.__globals__ or not is_builtin:
                yield function.__globals__.get(name)


def _iterate_instructions(code: types.CodeType) -> Iterator[dis.Instruction]:
    yield from dis.get_instructions(code)
    for nested_code in filter(inspect.iscode, code.co_consts):
        yield from _iterate_instructions(nested_code)


def _is_library_object(value: Any) -> bool:
    """Return whether `value` is a module of `_LIBRARIES`, or a top-level function or class of one."""
    if isinstance(value, np.ufunc):
        return value is vars(np).get(value.__name__)
    if inspect.ismodule(value):
        return _is_library_name(value.__name__)
    module_name = str(getattr(value, "__module__", None))
    if not _is_library_name(module_name):
        return False
    return getattr(sys.modules.get(module_name), getattr(value, "__name__", ""), None) is value


def _is_library_name(module_name: str) -> bool:
    return module_name.partition(".")[0] in _LIBRARIES


def _is_immutable(value: Any) -> bool:
    return all(map(_is_immutable, value)) if type(value) is tuple else type(value) in _IMMUTABLE_TYPES
