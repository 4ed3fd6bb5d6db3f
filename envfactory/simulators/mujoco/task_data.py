"""The `data` of built-in tasks, whose fields are the arrays of a batch."""

import functools
from typing import Any

import numpy as np

from envfactory.simulators.mujoco.builtin_task import TASK_MODEL_FIELDS, BuiltinTask
from envfactory.simulators.mujoco.task import PhysicsTask
from envfactory.tasks.data_view import DataView, FieldSource
from envfactory.tasks.task import Rows


class BatchFields(FieldSource):
    """The state, derived fields and `state_fields` of `task`, for all rows of `runner`."""

    def __init__(self, runner: PhysicsTask, task: BuiltinTask) -> None:
        model = runner.model
        physics = runner.physics
        super().__init__(lambda: model)
        self.state = physics.state
        self.state_columns = {name: physics.get_state_columns(name) for name in ("qpos", "qvel", "act", "ctrl")}
        self.arrays = {name: self.state[:, columns] for name, columns in self.state_columns.items()}
        self.arrays["time"] = self.state[:, 0]
        self.arrays |= {name: physics.get_output(name) for name in task.derived_fields}
        self.arrays |= {name: np.zeros((runner.row_count, *shape)) for name, shape in task.state_fields.items()}
        self.per_row_model_fields = runner.per_row_fields
        self.shared_model_fields = {name: getattr(model, name)[None].copy() for name in TASK_MODEL_FIELDS}

    def get_live_field(self, name: str) -> Any:
        return self.arrays.get(name)


class TaskData(DataView):
    """A `DataView` with the attribute `model`."""

    _source: BatchFields

    @functools.cached_property
    def model(self) -> "ModelView":
        return ModelView(self._source, self._rows, self._copies)


class SubsetData(TaskData):
    """The `data` of some rows. It copies their whole state at once, which is faster than copying each field.

    `write_back` covers the state and `model`, but not `state_fields`.
    """

    _rows: np.ndarray

    def __init__(self, source: BatchFields, rows: np.ndarray) -> None:
        state = source.state.take(rows, 0)
        columns = source.state_columns
        attributes = vars(self)
        attributes["_source"] = source
        attributes["_rows"] = rows
        attributes["_copies"] = [(source.state, state)]
        attributes["_state"] = state
        attributes["qpos"] = state[:, columns["qpos"]]
        attributes["qvel"] = state[:, columns["qvel"]]

    def __getattr__(self, name: str) -> Any:
        source = self._source
        if name in source.state_columns:
            values = self._state[:, source.state_columns[name]]
        elif name in source.arrays:
            values = source.arrays[name].take(self._rows, 0)
        else:
            return super().__getattr__(name)
        vars(self)[name] = values
        return values


class ModelView:
    """The fields of `MjModel`, with a leading env axis. Its length is 1 for a field that all envs share."""

    def __init__(self, source: BatchFields, rows: Rows, copies: list[tuple[Any, Any]]) -> None:
        self._source = source
        self._rows = rows
        self._copies = copies

    def __getattr__(self, name: str) -> np.ndarray:
        all_values = self._source.per_row_model_fields.get(name)
        if all_values is None:  # Not cached, because the field can get per-env values later.
            return self._source.shared_model_fields[name]
        values = all_values[self._rows]
        if not isinstance(self._rows, slice):
            self._copies.append((all_values, values))
        setattr(self, name, values)
        return values
