"""Reads and writes a field, which is a numeric attribute, in one env at a time."""

import contextlib
import re
import reprlib
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from envfactory.core.errors import OptionError
from envfactory.core.protocols import CallArguments

CallFn = Callable[[int, str, CallArguments], Any]

_MUJOCO_FIELD_PATTERN = re.compile(r"(?:unwrapped\.)?(?:physics\.)?((?:model|data)\..+)")


def normalize_field_name(name: str) -> str:
    """Return the shortest name of a field, such as "model.body_mass" for "unwrapped.physics.model.body_mass"."""
    match = _MUJOCO_FIELD_PATTERN.fullmatch(name)
    return match[1] if match else name.removeprefix("unwrapped.")


def find_struct_name(name: str, struct_name: str) -> str | None:
    """Return `name` up to its owner `struct_name`, such as "physics.model" for "physics.model.opt.wind"."""
    path = name.split(".")
    return ".".join(path[: path.index(struct_name) + 1]) if struct_name in path[:-1] else None


def describe_read_error(read_field: Callable[[np.ndarray, str], Any], name: str, error: AttributeError) -> str:
    """Return the message for an unknown field `name`, with its full name if it only lacks "model." or "data."."""
    for prefix in ("model.", "model.opt.", "data."):
        with contextlib.suppress(AttributeError, OptionError):
            read_field(np.zeros(1, np.intp), prefix + name)
            return f"Unknown field {name!r}. Did you mean {prefix}{name}?"
    return str(error)


def read_field_per_env(call: CallFn, rows: np.ndarray, name: str) -> np.ndarray:
    """Implement `read_field` with a batch's `call`."""
    return stack_field_values([call(row, name, None) for row in rows.tolist()], name)


def write_fields_per_env(
    call: CallFn, set_attr: Callable[[int, str, Any], None], rows: np.ndarray, values: Mapping[str, np.ndarray]
) -> None:
    """Implement `write_fields` with a batch's `call` and `set_attr`."""
    for index, row in enumerate(rows.tolist()):
        for name, column in values.items():
            set_attr(row, name, convert_to_attribute_type(column[index], call(row, name, None)))


def stack_field_values(values: Sequence[Any], name: str) -> np.ndarray:
    """Return the values of the field `name` as a new array with one row per env."""
    try:
        array = np.array(values)
    except ValueError:  # The shapes differ.
        array = np.empty(0, object)
    if array.dtype.kind not in "biuf":
        raise OptionError(
            f"A field must be a number, or an array of numbers with the same shape in every env, from the env's "
            f"construction on. {name!r} is {reprlib.repr(values[0])}."
        )
    return array


def convert_to_attribute_type(value: Any, attribute: Any) -> Any:
    """Return a copy of one env's `value` in the type of `attribute`. Fractions are never truncated to integers."""
    array = np.array(value)
    dtype = np.asarray(attribute).dtype
    if dtype.kind == "f" or (array.astype(dtype) == array).all():
        array = array.astype(dtype)
    if isinstance(attribute, np.ndarray):
        return array
    if isinstance(attribute, np.generic):
        return array[()]
    return tuple(array.tolist()) if isinstance(attribute, tuple) else array.tolist()
