"""Reads, writes and saves the model and data fields of the envs, between operations."""

import copy
from collections.abc import Callable
from typing import Any

import mujoco
import numpy as np
import torch

from envfactory.simulators.warp.operations import Operations
from envfactory.simulators.warp.runners import DERIVED_PREFIX, MODEL_PREFIX
from envfactory.tasks import field_names
from envfactory.tasks.warp.model import BufferSizes
from envfactory.utils import tensors, trees

# Checkpoints store these keys.
_ARRAYS_KEY = "arrays"
_BUFFER_SIZES_KEY = "buffer_sizes"
_STEP_LIMIT_KEY = "step_limit"


class WarpFields:
    """Has the methods of `Simulation` that `TaskAttributes` and `TaskCameras` call, which work with NumPy arrays.

    Attributes:
        model: The model, with its default values.
        model_versions: The number of times that each env's model may have changed.
    """

    def __init__(self, operations: Operations) -> None:
        self._operations = operations
        self._runner = operations.runner
        self._physics = operations.runner.physics
        self._model_fields = self._physics.model_fields
        self.model = self._physics.model
        self.model_versions = np.zeros(self._physics.world_count, np.int64)
        self._host_copies: dict[int, np.ndarray] = {}
        """Downloaded tensors, by their IDs. `get_attr` and `get_state` ask for one env after the other."""
        self._host_version = -1

    # Tensors.

    def get_data_tensor(self, field: str) -> torch.Tensor:
        """Return the current values of a field of `data` in all envs. Later operations overwrite them."""
        if field in self._physics.state:
            return self._physics.state[field]
        return self._operations.get_derived_field(field)

    def get_model_tensor(self, field: str) -> torch.Tensor:
        """Return the current values of a model field in all envs."""
        if field in self._model_fields.per_world:
            self._operations.complete_constants()
        return self._model_fields.get_values(field)

    def _download(self, tensor: torch.Tensor) -> np.ndarray:
        if self._host_version != self._operations.version:
            self._host_version = self._operations.version
            self._host_copies.clear()
        if id(tensor) not in self._host_copies:
            self._host_copies[id(tensor)] = tensors.download_array(tensor)
        return self._host_copies[id(tensor)]

    def _read_rows(self, tensor: torch.Tensor, rows: Any) -> np.ndarray:
        """Return a new array with floats as float64, as in MuJoCo."""
        values = self._download(tensor)[rows]
        return np.array(values, np.float64 if values.dtype.kind == "f" else values.dtype)

    def _write_rows(self, tensor: torch.Tensor, rows: np.ndarray, values: np.ndarray) -> None:
        tensors.assign_items(tensor, rows, values)
        self._operations.record_write(rows)

    # Data fields.

    def get_live_field(self, name: str) -> "_HostField | None":
        tensor = self._physics.state.get(name)
        return None if tensor is None else _HostField(tensor, self._read_rows, self._write_rows)

    def compute_field(self, name: str, rows: np.ndarray) -> np.ndarray:
        return self._read_rows(self.get_data_tensor(name), rows)

    def load_row_state(self, row: int, model: mujoco.MjModel, data: mujoco.MjData) -> None:
        """Write the state of one env into `data`, without computing anything."""
        state = {name: values[row] for name, values in self._physics.state.items() if name in field_names.STATE_FIELDS}
        for name, values in trees.download_tree(state).items():
            setattr(data, name, values)

    # Model fields.

    def read_model_field(self, field: str, rows: np.ndarray) -> np.ndarray:
        if field in self._model_fields.per_world:
            return self._read_rows(self.get_model_tensor(field), rows)
        return np.repeat(np.asarray(field_names.get_field(self.model, field, "model."))[None], len(rows), axis=0)

    def get_writable_model_field(self, field: str) -> "_HostField":
        model_fields = self._model_fields
        model_fields.check_writable(field)
        needs_constants = model_fields.affects_constants(field)
        self._expand_model_fields([field, *model_fields.list_constant_fields()] if needs_constants else [field])

        def write_rows(tensor: torch.Tensor, rows: np.ndarray, values: np.ndarray) -> None:
            model_fields.check_values(field, values)
            self._write_rows(tensor, rows, values)
            self._operations.record_model_change(needs_constants)

        return _HostField(model_fields.per_world[field], self._read_rows, write_rows)

    def _expand_model_fields(self, fields: list[str]) -> None:
        if not self._model_fields.per_world.keys() >= set(fields):
            self._operations.record_layout_change()
            with self._operations.graphs.activate():
                for field in fields:
                    self._model_fields.expand(field)

    def update_constants(self, rows: np.ndarray) -> None:
        """Record writes to the model of `rows`. `mj_setConst` runs once for all envs, before their next operation."""
        self.model_versions[rows] += 1

    def record_reset(self, rows: np.ndarray) -> None:
        """Record that the task may have written to the model of `rows`."""
        if self._model_fields.per_world:
            self.model_versions[rows] += 1

    def load_row_model(self, row: int, model: mujoco.MjModel) -> None:
        """Write the model values of one env into `model`, which is a copy of the default model."""
        for field in self._model_fields.per_world:
            field_names.assign_model_field(model, field, self._read_rows(self.get_model_tensor(field), row))
        for flags in (model.geom_sameframe, model.site_sameframe):
            flags[:] = 0  # Otherwise `mj_kinematics` skips an offset whose default is 0.

    def copy_row_model(self, row: int) -> mujoco.MjModel:
        model = copy.copy(self.model)
        self.load_row_model(row, model)
        return model

    # Saved states.

    def _get_saved_tensors(self) -> dict[str, torch.Tensor]:
        model_tensors = {MODEL_PREFIX + field: values for field, values in self._model_fields.per_world.items()}
        return (
            self._runner.get_state_tensors() | model_tensors | {_STEP_LIMIT_KEY: self._operations.programs.step_limits}
        )

    def get_state(self, row: int) -> dict[str, Any]:
        """Return the state of one env. It has the buffer sizes, since rounding errors may depend on them."""
        self._operations.complete_constants()
        arrays = {key: np.array(self._download(values)[row]) for key, values in self._get_saved_tensors().items()}
        return {_ARRAYS_KEY: arrays, _BUFFER_SIZES_KEY: list(self._physics.buffer_sizes)}

    def is_valid_state(self, state: dict[str, Any]) -> bool:
        """The envs may differ in which model fields have been written, and in which derived fields have been read."""
        arrays = state[_ARRAYS_KEY]
        expected_shapes = {key: values.shape[1:] for key, values in self._get_saved_tensors().items()}
        for key in expected_shapes.keys() - arrays.keys():
            if key.startswith((MODEL_PREFIX, DERIVED_PREFIX)):
                del expected_shapes[key]
        for key in arrays.keys() - expected_shapes.keys():
            if key.startswith(MODEL_PREFIX):
                expected_shapes[key] = self._model_fields.get_default(key.removeprefix(MODEL_PREFIX)).shape[1:]
            elif key.startswith(DERIVED_PREFIX):
                expected_shapes[key] = self.get_data_tensor(key.removeprefix(DERIVED_PREFIX)).shape[1:]
        actual_shapes = {key: values.shape for key, values in arrays.items()}
        return actual_shapes == expected_shapes and len(state[_BUFFER_SIZES_KEY]) == len(BufferSizes._fields)

    def set_state(self, rows: np.ndarray, state: dict[str, Any]) -> None:
        """Load a state that `is_valid_state` has accepted."""
        operations = self._operations
        operations.complete_constants()
        arrays = state[_ARRAYS_KEY]
        sizes = BufferSizes(*map(max, state[_BUFFER_SIZES_KEY], self._physics.buffer_sizes))
        if sizes != self._physics.buffer_sizes:
            operations.resize_buffers(sizes)
        self._expand_model_fields([key.removeprefix(MODEL_PREFIX) for key in arrays if key.startswith(MODEL_PREFIX)])
        index = rows.item() if len(rows) == 1 else rows
        missing_fields = []
        for key, tensor in self._get_saved_tensors().items():
            if key in arrays:
                tensors.assign_items(tensor, index, arrays[key])
            elif key.startswith(MODEL_PREFIX):
                tensors.assign_items(tensor, index, self._model_fields.get_default(key.removeprefix(MODEL_PREFIX))[0])
            else:  # These envs have been asked for a derived field that the saved one has not.
                missing_fields.append((tensor, key.removeprefix(DERIVED_PREFIX)))
        for tensor, field in missing_fields:
            with operations.graphs.activate():
                trees.put_rows(tensor, rows, trees.take_rows(self._physics.compute_derived_field(field), rows))
        operations.record_model_change(needs_constants=False)
        self.model_versions[rows] += 1


class _HostField:
    """A tensor with one row per env, which is indexed as a NumPy array is."""

    def __init__(
        self, tensor: torch.Tensor, read_rows: Callable[..., np.ndarray], write_rows: Callable[..., None]
    ) -> None:
        self._tensor = tensor
        self._read_rows = read_rows
        self._write_rows = write_rows
        self.shape = tuple(tensor.shape)

    def __getitem__(self, rows: np.ndarray) -> np.ndarray:
        return self._read_rows(self._tensor, rows)

    def __setitem__(self, rows: np.ndarray, values: np.ndarray) -> None:
        self._write_rows(self._tensor, rows, values)
