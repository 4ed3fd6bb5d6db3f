"""The methods of `Physics` that users' tasks need, with one `MjData` per simulation and no `mujoco.batch`."""

import copy
import importlib.util
from collections.abc import Callable

import mujoco
import numpy as np

from envfactory.core.errors import RowError
from envfactory.simulators.custom_task.callbacks import suspend_python_callbacks
from envfactory.tasks import field_names
from envfactory.tasks.model_constants import update_model_constants
from envfactory.tasks.task import Rows

_STATE_SPEC = int(mujoco.mjtState.mjSTATE_INTEGRATION)


class SerialPhysics:
    """Runs one simulation at a time. `Physics` documents the methods."""

    def __init__(self, model: mujoco.MjModel, row_count: int) -> None:
        self._model = model
        self._all_rows = np.arange(row_count)
        self._row_models = [model] * row_count
        self._row_data = [mujoco.MjData(model) for _ in range(row_count)]
        self._outputs: dict[str, np.ndarray] = {}
        self._model_fields: dict[str, np.ndarray] = {}
        self.state = np.zeros((row_count, mujoco.mj_stateSize(model, _STATE_SPEC)))
        self.warnings = np.zeros((row_count, int(mujoco.mjtWarning.mjNWARNING), 2), np.intc)
        self.reset(self._all_rows)

    def get_data_field(self, field: str) -> np.ndarray:
        template = np.asarray(field_names.get_field(self._row_data[0], field, "data."))
        shape = (len(self.state), *template.shape)
        if field in field_names.STATE_FIELDS:
            component = int(getattr(mujoco.mjtState, f"mjSTATE_{field_names.STATE_FIELDS[field]}"))
            start = mujoco.mj_stateSize(self._model, _STATE_SPEC & (component - 1))
            return self.state[:, start : start + template.size].reshape(shape)
        return self._outputs.setdefault(field, np.zeros(shape, template.dtype if template.ndim else np.intc))

    def expand_model_field(self, field: str) -> np.ndarray:
        if field not in self._model_fields:
            default = np.asarray(field_names.get_field(self._model, field, "model."))
            is_allowed = default.dtype.kind == "f"
            if importlib.util.find_spec("mujoco.batch"):
                with suspend_python_callbacks():
                    is_allowed = field in field_names.list_per_env_model_fields()
            if not is_allowed:
                raise ValueError(f"model.{field} cannot differ between envs: it is an asset or the model's structure.")
            self._model_fields[field] = np.repeat(default[None], len(self.state), axis=0)
        return self._model_fields[field]

    def set_const(self, rows: Rows) -> None:
        for row in self._all_rows[rows].tolist():
            model = copy.copy(self._model)
            for field, values in self._model_fields.items():
                field_names.assign_model_field(model, field, values[row])
            update_model_constants(model)
            self._row_models[row] = model

    def get_row_model(self, row: int) -> mujoco.MjModel:
        """Return the model of one simulation, which must not be modified."""
        return self._row_models[row]

    def has_callbacks(self) -> bool:
        """Return False, since callbacks do not prevent these simulations from running."""
        return False

    def reset(self, rows: Rows) -> None:
        self._advance_rows(rows, mujoco.mj_resetData)

    def step(self, rows: Rows, substep_count: int) -> None:
        self._advance_rows(rows, lambda model, data: mujoco.mj_step(model, data, substep_count))

    def forward(self, rows: Rows, stage: int) -> None:
        """Run all stages of `mj_forward`, and leave the state unchanged."""
        self._compute_outputs(rows, mujoco.mj_forward)

    forward_without_constraints = forward

    def compute_contact_forces(self, rows: Rows) -> None:
        self._compute_outputs(rows, mujoco.mj_rnePostConstraint)

    def compute_subtree_velocities(self, rows: Rows) -> None:
        self._compute_outputs(rows, mujoco.mj_subtreeVel)

    def _advance_rows(self, rows: Rows, function: Callable[..., None]) -> None:
        for row in self._all_rows[rows].tolist():
            data = self._run_function(row, function)
            mujoco.mj_getState(self._row_models[row], data, self.state[row], _STATE_SPEC)
            self.warnings[row, :, 1] = data.warning.number

    def _compute_outputs(self, rows: Rows, function: Callable[..., None]) -> None:
        for row in self._all_rows[rows].tolist():
            data = self._run_function(row, function)
            for field, values in self._outputs.items():
                values[row] = getattr(data, field)

    def _run_function(self, row: int, function: Callable[..., None]) -> mujoco.MjData:
        model = self._row_models[row]
        data = self._row_data[row]
        mujoco.mj_setState(model, data, self.state[row], _STATE_SPEC)
        data.warning.number[:] = self.warnings[row, :, 1]
        try:
            function(model, data)
        except mujoco.FatalError as error:
            raise RowError(row) from error
        return data
