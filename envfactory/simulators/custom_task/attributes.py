"""Reads and writes the attributes of a user's task by dotted name: data fields, model fields and settings."""

import copy
import functools
import inspect
from collections.abc import Mapping
from typing import Any

import mujoco
import numpy as np

from envfactory.core.batch_features import call_attribute
from envfactory.core.protocols import CallArguments
from envfactory.simulators.custom_task.definition import get_class_settings
from envfactory.simulators.custom_task.task_instances import TaskInstances
from envfactory.tasks import field_names
from envfactory.tasks.mujoco_task import MujocoTask

_FIXED_ATTRIBUTES = frozenset({*get_class_settings(MujocoTask), "model", "data", "xp", "dt"})
"""A batch reads these only at its construction."""


class TaskAttributes:
    """Implements `SupportsCall`, `SupportsSetAttr` and `SupportsFields`, over a `Simulation` or `WarpFields`."""

    def __init__(self, simulation: Any, tasks: TaskInstances) -> None:
        self._simulation = simulation
        self._tasks = tasks

    def call(self, row: int, name: str, arguments: CallArguments) -> Any:
        name = name.removeprefix("unwrapped.")
        if self._is_physics_field(name):
            value = self.read_field(np.array([row]), name)[0]
            return value if value.ndim else value.item()
        if arguments is not None and inspect.ismethod(getattr(self._tasks.get_task(row), name, None)):
            return self._tasks.call_method(row, name, *arguments)
        return call_attribute(self._get_attribute, row, name, arguments)

    def _is_physics_field(self, name: str) -> bool:
        """Return whether `name` is a field of `data` or `model`, as opposed to a method, a struct or a setting."""
        owner, _, field = name.partition(".")
        if owner == "data" and field:
            return "." not in field and not callable(getattr(mujoco.MjData, field, None))
        if owner == "model" and field:
            value = field_names.get_field(self._simulation.model, field, "model.")
            return isinstance(value, np.ndarray | float | int)
        return False

    def _get_attribute(self, row: int, name: str) -> Any:
        """Return an attribute of the task. `model`, `data` and arrays are copies, since envs share the originals."""
        if name == "model":
            return self._simulation.copy_row_model(row)
        if name == "data":
            model = self._simulation.copy_row_model(row)
            data = mujoco.MjData(model)
            self._simulation.load_row_state(row, model, data)
            mujoco.mj_forward(model, data)
            return data
        value = field_names.get_field(self._tasks.get_task(row), name)
        return copy.deepcopy(value) if isinstance(value, np.ndarray | list | dict) else value

    def read_field(self, rows: np.ndarray, name: str) -> np.ndarray:
        name = name.removeprefix("unwrapped.")
        owner, _, field = name.partition(".")
        if owner == "model" and field:
            return self._simulation.read_model_field(field, rows)
        if owner == "data" and field:
            live_values = self._simulation.get_live_field(field)
            return self._simulation.compute_field(field, rows).copy() if live_values is None else live_values[rows]
        return np.array([field_names.get_field(self._tasks.get_task(row), name) for row in rows.tolist()])

    def set_attr(self, row: int, name: str, value: Any) -> None:
        name = name.removeprefix("unwrapped.")
        if "." in name:
            self.write_fields(np.array([row]), {name: np.asarray(value)[None]})
        else:
            self._check_setting(name)
            self._tasks.set_attributes(row, {name: value})

    def write_fields(self, rows: np.ndarray, values: Mapping[str, np.ndarray]) -> None:
        """Validate all of `values`, and then write them."""
        writes = []
        has_model_fields = False
        for full_name, row_values in values.items():
            name = full_name.removeprefix("unwrapped.")
            if "." in name:
                target = self._get_writable_field(name)
                checked_values = _check_values(name, row_values, target)
                writes.append(functools.partial(target.__setitem__, rows, checked_values))
                has_model_fields |= name.startswith("model.")
            else:
                self._check_setting(name)
                writes.append(functools.partial(self._write_setting, rows, name, row_values))
        for write in writes:
            write()
        if has_model_fields:
            self._simulation.update_constants(rows)

    def _write_setting(self, rows: np.ndarray, name: str, values: np.ndarray) -> None:
        for row, value in zip(rows.tolist(), values, strict=True):
            self._tasks.set_attributes(row, {name: value.copy() if value.ndim else value.item()})

    def _check_setting(self, name: str) -> None:
        if name in _FIXED_ATTRIBUTES:
            raise AttributeError(
                f"Cannot replace {name!r} once the envs are built. Pass a setting in env_specific_kwargs, or set a "
                "field such as 'model.body_mass' or 'data.qvel'."
            )
        field_names.get_field(self._tasks.default_task, name)

    def _get_writable_field(self, name: str) -> np.ndarray:
        owner, _, field = name.partition(".")
        if owner == "model":
            return self._simulation.get_writable_model_field(field)
        if owner != "data":
            raise AttributeError(f"Cannot set {name!r}: envs share that object. Set {owner!r} as a whole instead.")
        target = self._simulation.get_live_field(field)
        if target is None:
            self._simulation.compute_field(field, np.zeros(1, np.intp))  # This raises for an unknown name.
            raise AttributeError(f"Cannot set {name!r}: MuJoCo derives it from the state, such as 'data.qpos'.")
        return target


def _check_values(name: str, values: np.ndarray, target: np.ndarray) -> np.ndarray:
    """Return `values`, which has one row per env, with axes inserted so that each row broadcasts to one of `target`."""
    row_shape = values.shape[1:]
    expected_shape = target.shape[1:]
    sizes = zip(row_shape[::-1], expected_shape[::-1], strict=False)
    fits = len(row_shape) <= len(expected_shape) and all(size in (1, expected) for size, expected in sizes)
    if not fits or values.dtype.kind not in "biuf":
        raise ValueError(
            f"{name!r} needs real numbers of shape {expected_shape} per env, not {values.dtype} of shape {row_shape}."
        )
    if not np.isfinite(values).all():
        raise ValueError(f"{name!r} needs finite values, not {values[~np.isfinite(values)][0]}.")
    return values.reshape(len(values), *(1,) * (len(expected_shape) - len(row_shape)), *row_shape)
