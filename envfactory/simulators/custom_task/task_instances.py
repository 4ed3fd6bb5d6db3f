"""The instances of a task class in one batch: one for each distinct set of values from `set_attr`."""

import copy
import functools
import inspect
import pickle
import weakref
from collections.abc import Mapping
from typing import Any

import numpy as np

from envfactory.simulators.mujoco.task import compute_model_checksum
from envfactory.tasks.mujoco_task import MujocoTask
from envfactory.utils import trees


class TaskInstances:
    """Assigns each env an instance. All envs share `default_task` until one of their attributes is set."""

    def __init__(self, default_task: MujocoTask, row_count: int) -> None:
        self.default_task = default_task
        self._tasks = np.full(row_count, default_task, object)
        self._overrides: list[dict[str, Any]] = [{}] * row_count
        """The attributes that have been set in each env. The dicts are replaced, and never modified."""
        self._task_by_key: weakref.WeakValueDictionary[Any, MujocoTask] = weakref.WeakValueDictionary()
        self._task_by_key[()] = default_task
        self.model_checksum = compute_model_checksum(default_task.model)
        self.needs_model_check = False

    def check_model_is_unchanged(self) -> None:
        """Raise RuntimeError if a method has written to `self.model`, which the physics would ignore."""
        self.needs_model_check = False
        if compute_model_checksum(self.default_task.model) != self.model_checksum:
            raise RuntimeError(
                f"A method of {type(self.default_task).__name__} has modified self.model, which holds the defaults of "
                "all envs. Change it only in __init__. For values per env, use randomize={'model.<field>': fn} or "
                "set_attr('model.<field>', value)."
            )

    @functools.cached_property
    def shared_task(self) -> MujocoTask | None:
        """The instance of all envs, or None if they have several."""
        first_task = self._tasks[0]
        return first_task if all(task is first_task for task in self._tasks) else None

    def get_task(self, row: int) -> MujocoTask:
        return self._tasks[row]

    def group_rows(self, rows: np.ndarray) -> list[tuple[MujocoTask, np.ndarray]]:
        """Return each instance among `rows`, with the indices into `rows` of its envs."""
        return trees.group_by_identity(self._tasks[rows])

    def set_attributes(self, row: int, values: Mapping[str, Any]) -> None:
        if values:
            self._replace_overrides(row, self._overrides[row] | dict(values))

    def call_method(self, row: int, name: str, args: Any, kwargs: Mapping[str, Any]) -> Any:
        """Call a method for one env. The attributes that it assigns change in that env only."""
        task = self._tasks[row]
        task_copy = copy.copy(task)
        result = getattr(task_copy, name)(*args, **kwargs)
        self.needs_model_check = True  # The check takes a millisecond, so the next step makes one for all envs.
        old_values = vars(task)
        new_values = {
            name: value
            for name, value in vars(task_copy).items()
            if (name not in old_values or old_values[name] is not value) and not _is_cached_property(task, name)
        }
        self.set_attributes(row, new_values)
        return result

    def get_state(self, row: int) -> dict[str, Any]:
        """Return the attributes that have been set in one env, and are plain data."""
        return {name: copy.deepcopy(value) for name, value in self._overrides[row].items() if _is_plain_data(value)}

    def set_state(self, rows: np.ndarray, state: dict[str, Any]) -> None:
        for row in rows.tolist():
            if state or self._overrides[row]:
                unsaved = {name: value for name, value in self._overrides[row].items() if not _is_plain_data(value)}
                self._replace_overrides(row, unsaved | copy.deepcopy(state))

    def _replace_overrides(self, row: int, overrides: dict[str, Any]) -> None:
        key = tuple((name, _make_value_key(overrides[name])) for name in sorted(overrides))
        task = self._task_by_key.get(key)
        if task is None:
            task = copy.copy(self.default_task)
            for name in [name for name in vars(task) if _is_cached_property(task, name)]:
                delattr(task, name)  # Its value may depend on a setting.
            for name, value in overrides.items():
                setattr(task, name, value)
            self._task_by_key[key] = task
        self._tasks[row] = task
        self._overrides[row] = overrides
        vars(self).pop("shared_task", None)


def _is_cached_property(task: MujocoTask, name: str) -> bool:
    return isinstance(inspect.getattr_static(type(task), name, None), functools.cached_property)


def _make_value_key(value: Any) -> bytes | int:
    return pickle.dumps(value) if _is_plain_data(value) else id(value)


def _is_plain_data(value: Any) -> bool:
    if type(value) in (list, tuple):
        return all(map(_is_plain_data, value))
    if type(value) is dict:
        return all(type(key) is str and _is_plain_data(item) for key, item in value.items())
    if isinstance(value, np.ndarray | np.generic):
        return value.dtype.kind in "biuf"
    return value is None or type(value) in (bool, int, float, str, bytes)
