"""The physics of a user's task: the state, the task's own fields and the model values of each env."""

import copy
from collections.abc import Mapping
from typing import Any

import mujoco
import numpy as np

from envfactory.core.errors import RowError
from envfactory.simulators.custom_task.derived_fields import PERSISTENT_FIELDS, DerivedFields
from envfactory.simulators.custom_task.serial_physics import SerialPhysics
from envfactory.tasks import field_names
from envfactory.tasks.data_view import FieldSource
from envfactory.tasks.physics import Physics
from envfactory.tasks.task import Rows

_UNSTABLE_FIELDS = {
    int(getattr(mujoco.mjtWarning, f"mjWARN_BAD{name.upper()}")): name for name in ("qpos", "qvel", "qacc", "ctrl")
}
"""By warning type: the field in which MuJoCo has found a NaN, infinite or huge value."""
_UNSTABLE_WARNINGS = slice(min(_UNSTABLE_FIELDS), max(_UNSTABLE_FIELDS) + 1)

# Checkpoints store these keys.
_PHYSICS_KEY = "physics"
_STATE_FIELDS_KEY = "state_fields"
_MODEL_FIELDS_KEY = "model_fields"


class Simulation(FieldSource):
    """Many simulations of one model, as the source of a task's `data`.

    Args:
        model: The model, with its default values.
        state_fields: The per-env shape of each of the task's own fields.
        row_count: The number of envs.
        frame_skip: The number of `mj_step` calls per step.
        max_threads: The number of threads for `mujoco.batch`, or None to run one simulation at a time.
    """

    def __init__(
        self,
        model: mujoco.MjModel,
        state_fields: Mapping[str, tuple[int, ...]],
        row_count: int,
        frame_skip: int,
        max_threads: int | None,
    ) -> None:
        super().__init__(lambda: model)
        self.model = model
        self._frame_skip = frame_skip
        self._max_threads = max_threads
        self._all_rows = np.arange(row_count)
        self._physics = self._make_physics(persistent=False)
        self._persistent_physics = self._physics if max_threads is None else None
        """Serves `PERSISTENT_FIELDS`. Steps do not use it, because one `MjData` per simulation slows them down."""
        self.state = self._physics.state
        self._derived_fields = DerivedFields(model, self.state, self._physics)
        self._task_fields = {name: np.zeros((row_count, *shape)) for name, shape in state_fields.items()}
        self._written_fields: dict[str, np.ndarray] = {}
        """The model fields that have been written in any env, without those that `mj_setConst` derives from them."""
        self.model_versions = np.zeros(row_count, np.int64)
        """The number of times that each env's model has changed."""

    def _make_physics(self, persistent: bool) -> Any:
        row_count = len(self._all_rows)
        if self._max_threads is None:
            return SerialPhysics(self.model, row_count)
        return Physics(self.model, row_count, self._frame_skip, self._max_threads, persistent, computes_all_fields=True)

    # Data fields.

    def get_live_field(self, name: str) -> np.ndarray | None:
        if name in field_names.STATE_FIELDS:
            return self._physics.get_data_field(name)
        return self._task_fields.get(name)

    def compute_field(self, name: str, rows: Rows) -> np.ndarray:
        if name not in field_names.DERIVED_FIELD_STAGES:
            raise field_names.make_unknown_data_field_error(name, self._task_fields)
        self._check_no_new_callbacks()
        if name in PERSISTENT_FIELDS and self._persistent_physics is None:
            self._persistent_physics = self._make_physics(persistent=True)
            self._update_persistent_models(self.model_versions.nonzero()[0])
            self._derived_fields = DerivedFields(self.model, self.state, self._persistent_physics)
        values = self._derived_fields.read_field(name, rows)
        values.flags.writeable = False
        return values

    def reset_rows(self, rows: Rows) -> None:
        """Run `mj_resetData`, and set the task's own fields to zero."""
        self._physics.reset(rows)
        self._derived_fields.invalidate_rows(rows)
        for values in self._task_fields.values():
            values[rows] = 0

    def step_rows(self, rows: Rows) -> None:
        """Run `mj_step` `frame_skip` times.

        Raises:
            RowError: The simulation of that row is unstable.
        """
        self._check_no_new_callbacks()
        self._physics.step(rows, self._frame_skip)
        self._derived_fields.record_step(rows)
        warning_counts = self._physics.warnings[rows, _UNSTABLE_WARNINGS, 1]
        if np.count_nonzero(warning_counts):
            index, warning_offset = np.argwhere(warning_counts)[0].tolist()
            field = _UNSTABLE_FIELDS[_UNSTABLE_WARNINGS.start + warning_offset]
            raise RowError(self._all_rows[rows][index]) from FloatingPointError(
                f"The simulation is unstable: MuJoCo found a NaN, infinite or huge value in data.{field}. Limit the "
                'actions and forces, lower the model\'s timestep, or use integrator="implicitfast".'
            )

    def _check_no_new_callbacks(self) -> None:
        if self._physics.has_callbacks():
            raise RuntimeError(
                "A MuJoCo callback (mjcb_*) was installed after these envs were created, and batched physics cannot "
                "call it. Install it before calling vectorized, or remove it."
            )

    # Model fields.

    def read_model_field(self, field: str, rows: np.ndarray) -> np.ndarray:
        """Return a new array with each env's value of a field such as "body_mass" or "opt.gravity"."""
        if isinstance(self._physics, SerialPhysics):
            models = map(self._physics.get_row_model, rows.tolist())
            return np.array([field_names.get_field(model, field, "model.") for model in models])
        default = np.asarray(field_names.get_field(self.model, field, "model."))
        row_values = self._physics.get_model_fields().get(field)
        if row_values is not None and row_values.shape[1:] == default.shape:
            return row_values[rows].astype(default.dtype, copy=False)
        values = np.repeat(default[None], len(rows), axis=0)
        if row_values is not None:  # bvh_aabb, of which only a prefix is per env.
            values[:, : row_values.shape[1]] = row_values[rows]
        return values

    def get_writable_model_field(self, field: str) -> np.ndarray:
        """Return the live values of all envs. Call `update_constants` after writing to them."""
        if field not in self._written_fields:
            self._written_fields[field] = self._physics.expand_model_field(field)
        return self._written_fields[field]

    def update_constants(self, rows: np.ndarray) -> None:
        """Run `mj_setConst` in `rows`."""
        self._physics.set_const(rows)
        self.model_versions[rows] += 1
        self._derived_fields.invalidate_rows(rows)
        if self._persistent_physics not in (None, self._physics):
            self._update_persistent_models(rows)

    def _update_persistent_models(self, rows: np.ndarray) -> None:
        physics: Any = self._persistent_physics
        if len(rows):
            for field, values in self._written_fields.items():
                physics.expand_model_field(field)[rows] = values[rows]
            physics.set_const(rows)

    def load_row_model(self, row: int, model: mujoco.MjModel) -> None:
        """Write the model values of one env into `model`, which is a copy of the default model."""
        if isinstance(self._physics, SerialPhysics):
            fields = {field: self.read_model_field(field, np.array([row]))[0] for field in self._list_serial_fields()}
        else:
            fields = {field: values[row] for field, values in self._physics.get_model_fields().items()}
        for field, values in fields.items():
            field_names.assign_model_field(model, field, values)

    def _list_serial_fields(self) -> list[str]:
        """Return the written fields, and those that `mj_setConst` derives for kinematics and cameras."""
        derived_names = (name for name in dir(self.model) if name.endswith(("0", "sameframe", "subtreemass")))
        return [*self._written_fields, *derived_names] if self._written_fields else []

    def copy_row_model(self, row: int) -> mujoco.MjModel:
        """Return a new model with the values of one env."""
        model = copy.copy(self.model)
        self.load_row_model(row, model)
        return model

    def load_row_state(self, row: int, model: mujoco.MjModel, data: mujoco.MjData) -> None:
        """Write the state of one env into `data`, without computing anything."""
        mujoco.mj_setState(model, data, self.state[row], int(mujoco.mjtState.mjSTATE_INTEGRATION))

    # Saved states.

    def get_state(self, row: int) -> dict[str, Any]:
        """Return the state of one env as plain data. It has only those model fields that differ from the defaults."""
        return {
            _PHYSICS_KEY: self.state[row].copy(),
            _STATE_FIELDS_KEY: {name: np.array(values[row]) for name, values in self._task_fields.items()},
            _MODEL_FIELDS_KEY: {
                field: np.array(values[row])
                for field, values in self._written_fields.items()
                if not np.array_equal(values[row], field_names.get_field(self.model, field))
            },
        }

    def is_valid_state(self, state: dict[str, Any]) -> bool:
        actual_shapes = {name: values.shape for name, values in state[_STATE_FIELDS_KEY].items()}
        return (
            state[_PHYSICS_KEY].shape == self.state.shape[1:]
            and actual_shapes == {name: values.shape[1:] for name, values in self._task_fields.items()}
            and all(
                values.shape == self.get_writable_model_field(field).shape[1:]
                for field, values in state[_MODEL_FIELDS_KEY].items()
            )
        )

    def set_state(self, rows: np.ndarray, state: dict[str, Any]) -> None:
        """Load a state that `is_valid_state` has accepted."""
        self.state[rows] = state[_PHYSICS_KEY]
        self._physics.warnings[rows] = 0
        for name, values in self._task_fields.items():
            values[rows] = state[_STATE_FIELDS_KEY][name]
        has_changed = np.zeros(len(rows), bool)
        for field, values in self._written_fields.items():
            new_values = state[_MODEL_FIELDS_KEY].get(field, field_names.get_field(self.model, field))
            has_changed |= (values[rows] != new_values).reshape(len(rows), -1).any(axis=1)
            values[rows] = new_values
        if has_changed.any():
            self.update_constants(rows[has_changed])
