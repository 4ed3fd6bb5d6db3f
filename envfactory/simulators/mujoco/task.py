"""A batched task on MuJoCo, whose rows can have different values of model fields."""

import contextlib
import functools
import zlib
from abc import abstractmethod
from collections.abc import Callable, Mapping
from typing import Any

import mujoco
import numpy as np

from envfactory.simulators.fallback.mirrored_task import MirroredTask
from envfactory.simulators.mujoco.change_history import ChangeHistory
from envfactory.tasks import field_names
from envfactory.tasks.model_fields import FLAG_INPUT_FIELDS, Fields, ModelFields
from envfactory.tasks.physics import Physics, set_data_state
from envfactory.tasks.task import ALL_ROWS, Rows

_MODEL = "model"
_DATA = "data"
_INTEGER_FIELDS = ("eq_active", "ncon")
"""The data fields whose dtype in a batch differs from that in Python."""
_STATE = "state"
"""The one field of the state's history."""
_POSE_FIELDS = (
    *("geom_xpos", "geom_xquat", "geom_xmat", "site_xpos", "site_xquat", "site_xmat", "flexvert_xpos"),
    *("xpos", "xquat", "xmat", "subtree_com"),
)
"""The derived fields that a renderer reads, and those from which the poses of cameras, lights and tendons follow."""

# Checkpoints store these keys.
_MODELS_KEY = "models"
_OLD_STATES_KEY = "old_states"


class PhysicsTask(MirroredTask):
    """A mirrored task that runs on `Physics`.

    A batch stores only the derived fields that the task or the user reads. A Python env recomputes all of them by
    replaying the row's last step with the model values of that step.
    """

    attribute_prefixes: tuple[str, ...] = ("",)
    """The prefixes under which the Python env has `model` and `data`, in dotted attribute names."""
    shared_model_fields = frozenset({"opt.timestep", *FLAG_INPUT_FIELDS})
    """The model fields that the task cannot vary between rows. Writing one unbatches the row."""
    replayed_data_fields = field_names.RENDERING_FIELDS
    """The derived fields that the batch does not compute as the Python env does."""

    def attach_physics(self, model: mujoco.MjModel, physics: Physics) -> None:
        """Initialize the task with the `model` of `self.env`. A subclass calls this before any other method."""
        self.model = model
        self.physics = physics
        self.qpos = physics.qpos
        self.qvel = physics.qvel
        self.model_fields = ModelFields(model, physics)
        self.per_row_fields = self.model_fields.per_row
        """The model fields that have a value per row."""
        self._default_fields = self.model_fields.defaults
        self.requested_fields: set[str] = set()
        """The derived fields that the user has read. From then on, each step and reset computes them."""
        self._has_requested_fields = np.zeros(self.row_count, bool)
        """Per row, whether the outputs of all `requested_fields` are current."""
        self._parsed_names: dict[str, tuple[str, str]] = {}
        self._model_history = ChangeHistory(self.per_row_fields, self._default_fields, self.row_count)
        self._state_history = ChangeHistory({_STATE: physics.state}, {_STATE: np.zeros(())}, self.row_count)

    @abstractmethod
    def get_model_and_data(self, env: Any) -> tuple[mujoco.MjModel, mujoco.MjData]:
        """Return the MuJoCo structs of a Python env."""

    @abstractmethod
    def copy_physics_to_env(self, env: Any, row: int, step_count: int) -> None:
        """Do the part of `copy_to_env` that concerns `model` and `data`, by calling `replay_last_step`."""

    def is_outdated(self) -> bool:
        return self.physics.has_callbacks()

    def suspend_global_changes(self) -> contextlib.AbstractContextManager[Any]:
        return self.physics.suspend_callbacks()

    def check_new_env(self, env: Any) -> None:
        model, _ = self.get_model_and_data(env)
        if compute_model_checksum(model) != self.model_checksum:
            raise RuntimeError(
                "Cannot unbatch this env, because the model's file has changed since the envs were created. Restore "
                "the file, or pass wrappers=[lambda env, rank: env] to use Python envs from the start."
            )

    def expand_model_field(self, field: str) -> np.ndarray:
        """Give each row a separate value of a model field, and return a view of these values."""
        return self.model_fields.expand(field)

    # Attribute access without unbatching.

    def _parse_name(self, name: str) -> tuple[str, str]:
        """Split a dotted name into `_MODEL` or `_DATA` and the field. Both are empty if no array can hold it."""
        if name not in self._parsed_names:
            self._parsed_names[name] = self._find_field(name)
        return self._parsed_names[name]

    def _find_field(self, name: str) -> tuple[str, str]:
        for prefix in self.attribute_prefixes:
            struct, _, field = name.removeprefix(prefix).partition(".")
            if struct == _MODEL and field in self._default_fields and field != "bvh_aabb":  # A row has only a part.
                self.prepare_model_access()
                return struct, field
            if struct == _DATA and (field in field_names.STATE_FIELDS or field in field_names.DERIVED_FIELD_STAGES):
                return struct, field
        return "", ""

    def prepare_model_access(self) -> None:
        """Called before the user reads or writes a model field."""

    def request_field(self, field: str) -> None:
        """Make each later step and reset compute the derived `field`."""
        self.physics.get_data_field(field)
        self.requested_fields.add(field)
        self._has_requested_fields[:] = False

    def read_field(self, rows: np.ndarray, name: str, step_counts: np.ndarray) -> np.ndarray | None:
        struct, field = self._parse_name(name)
        selection = ALL_ROWS if len(rows) == self.row_count else rows
        if struct == _MODEL:
            return self.model_fields.read(selection, field)
        if not struct or field in self.replayed_data_fields:
            return None
        if field in field_names.DERIVED_FIELD_STAGES:
            if field not in self.requested_fields:
                self.request_field(field)
            if np.count_nonzero(self._has_requested_fields[selection]) < len(rows):
                _, data = self.get_model_and_data(self.env)
                for row in rows[~self._has_requested_fields[rows]].tolist():
                    self.copy_physics_to_env(self.env, row, int(step_counts[row]))
                    self.physics.copy_outputs_from_data(data, row)
                    self._has_requested_fields[row] = True
        values = self.physics.get_data_field(field)[selection]
        if field in _INTEGER_FIELDS:
            return values.astype(np.asarray(getattr(self.get_model_and_data(self.env)[1], field)).dtype)
        return values.copy()

    def read_attribute(self, row: int, name: str, step_counts: np.ndarray) -> Any:
        struct, field = self._parse_name(name)
        if struct == _MODEL:
            value = self.per_row_fields[field][row] if field in self.per_row_fields else self._default_fields[field]
        elif field in ("qpos", "qvel") or (field in self.requested_fields and self._has_requested_fields[row]):
            value = self.physics.get_data_field(field)[row]
        elif field in self.replayed_data_fields:
            self.copy_physics_to_env(self.env, row, int(step_counts[row]))
            value = getattr(self.get_model_and_data(self.env)[1], field)
        else:
            values = self.read_field(np.array([row]), name, step_counts)
            if values is None:
                return None
            value = values[0]
        return value.copy() if value.ndim else value.item()

    def can_write_field(self, name: str) -> bool:
        struct, field = self._parse_name(name)
        return field not in self.shared_model_fields if struct == _MODEL else field in field_names.STATE_FIELDS

    def write_fields(self, rows: np.ndarray, values: Mapping[str, np.ndarray]) -> None:
        model_values = {}
        for name, field_values in values.items():
            struct, field = self._parse_name(name)
            if struct == _MODEL:
                model_values[field] = field_values
            else:
                self._write_state_field(rows, field, field_values)
        if model_values:
            self._model_history.record(rows)
            self.model_fields.write(rows, model_values)

    def write_attribute(self, row: int, name: str, assign_on_env: Callable[[], None]) -> bool:
        if not self.can_write_field(name):
            return False
        struct, field = self._parse_name(name)
        model, data = self.get_model_and_data(self.env)
        if struct == _MODEL:
            values = self.expand_model_field(field)
            assign_on_env()
            self._model_history.record(np.array([row]))
            values[row] = field_names.get_field(model, field)
        else:
            assign_on_env()
            self._write_state_field(np.array([row]), field, getattr(data, field))
        return True

    def _write_state_field(self, rows: np.ndarray, field: str, values: Any) -> None:
        self._state_history.record(rows)
        self.physics.get_data_field(field)[rows] = values

    # The history of changes, and replays.

    def advance_model_history(self, rows: Rows) -> tuple[np.ndarray, np.ndarray]:
        """Record a step of `rows`. Return the rows whose model, and those whose state, the user changed before it."""
        if self.requested_fields:
            self._has_requested_fields[rows] = True
        return self._model_history.advance(rows), self._state_history.advance(rows)

    def clear_model_history(self, rows: np.ndarray) -> None:
        """Record that the derived fields of `rows` are computed from their current model and state, as at a reset."""
        if self.requested_fields:
            self._has_requested_fields[rows] = True
        self._model_history.clear(rows)
        self._state_history.clear(rows)

    def get_state_changes(self, rows: np.ndarray) -> np.ndarray:
        """Return which state elements were changed before the last step, for `rows` of `advance_model_history`."""
        return self._state_history.get_values_before_step(_STATE)[rows] != self.physics.get_row_state(rows, True)

    def copy_overrides_to_env(self, env: Any, row: int, old_values: Fields | None = None) -> None:
        """Copy the per-row model fields to `env`. Entries of `old_values` take precedence over the current values."""
        self.model_fields.copy_to_model(self.get_model_and_data(env)[0], row, old_values)

    def replay_last_step(self, env: Any, row: int, prepare: Callable[[], Any], step: Callable[[], Any] | None) -> None:
        """Load the state before the last step of `row` into `env`, and call `prepare` and `step`.

        If `step` is None, load the state after the reset and call only `prepare`. Each change that the user has made
        is applied at the same point as originally.
        """
        model, data = self.get_model_and_data(env)
        model_after_step, model_before_step = self._model_history.get_row(row)
        state_after_step, state_before_step = self._state_history.get_row(row)
        self.copy_overrides_to_env(env, row, model_before_step or model_after_step)
        self.physics.copy_to_data(model, data, row, before_step=step is not None)
        old_state = state_before_step if step else state_after_step
        if old_state:
            set_data_state(model, data, old_state[_STATE])
        prepare()
        if model_before_step:
            self.copy_overrides_to_env(env, row, model_after_step)
        if step:
            if old_state:
                set_data_state(model, data, self.physics.get_row_state(row, before_step=True))
            step()
        if model_after_step:
            self.copy_overrides_to_env(env, row)
        if state_after_step:
            set_data_state(model, data, self.physics.state[row])

    @functools.cached_property
    def _pose_outputs(self) -> dict[str, np.ndarray]:
        _, data = self.get_model_and_data(self.env)
        fields = [field for field in _POSE_FIELDS if getattr(data, field).size]
        for field in fields:
            self.request_field(field)
        return {field: self.physics.get_data_field(field) for field in fields}

    def copy_scene_to_env(self, env: Any, row: int) -> bool:
        pose_outputs = self._pose_outputs
        if not self._has_requested_fields[row] or self._model_history.get_row(row)[0]:
            return False
        model, data = self.get_model_and_data(env)
        self.copy_overrides_to_env(env, row)
        for field, values in pose_outputs.items():
            getattr(data, field)[:] = values[row]
        mujoco.mj_camlight(model, data)
        mujoco.mj_tendon(model, data)
        return True

    def copy_physics_from_env(self, env: Any, row: int) -> None:
        model, data = self.get_model_and_data(env)
        self.physics.copy_from_data(model, data, row)
        self._model_history.clear(row)
        self._state_history.clear(row)
        self.model_fields.copy_from_model(model, row, self.shared_model_fields)

    # Saved states.

    def get_state_arrays(self) -> list[np.ndarray]:
        return self.physics.get_state_arrays()

    def get_state(self, row: int) -> dict[str, Any]:
        state = super().get_state(row)
        state[_MODELS_KEY] = [self.model_fields.get_state(row)]
        old_models = self._model_history.get_row(row)
        if any(old_models):
            state[_MODELS_KEY] += old_models
        old_states = self._state_history.get_row(row)
        if any(old_states):
            state[_OLD_STATES_KEY] = [fields.get(_STATE) for fields in old_states]
        return state

    def is_valid_state(self, state: dict[str, Any]) -> bool:
        if not super().is_valid_state(state) or len(state[_MODELS_KEY]) not in (1, 3):
            return False
        old_states = state.get(_OLD_STATES_KEY, (None, None))
        state_shape = self.physics.state.shape[1:]
        if len(old_states) != 2 or any(values is not None and values.shape != state_shape for values in old_states):
            return False
        return all(map(self.model_fields.is_valid_state, state[_MODELS_KEY]))

    def set_state(self, rows: np.ndarray, state: dict[str, Any]) -> None:
        super().set_state(rows, state)
        current_values, *old_models = state[_MODELS_KEY]
        self.model_fields.set_state(rows, current_values)
        self._model_history.clear(rows)
        self._state_history.clear(rows)
        if old_models:
            self._model_history.set_rows(rows, *old_models)
        if _OLD_STATES_KEY in state:
            old_states = [{} if values is None else {_STATE: values} for values in state[_OLD_STATES_KEY]]
            self._state_history.set_rows(rows, *old_states)
        if self.requested_fields:
            self._has_requested_fields[rows] = False


def compute_model_checksum(model: mujoco.MjModel) -> int:
    """Return a CRC of the model's numeric fields, without `vis.global_` and `vis.quality`, which renderers adjust.

    Saved states store the result, so a change to it needs a migration.
    """
    checksum = 0
    for struct in (model, model.opt, model.stat, model.vis.headlight, model.vis.map, model.vis.scale, model.vis.rgba):
        for name in dir(struct):
            if name.startswith("_") or name == "signature":
                continue
            value = getattr(struct, name)
            if isinstance(value, np.ndarray | int | float):
                checksum = zlib.crc32(np.ascontiguousarray(value), checksum)  # type: ignore[arg-type]
    return checksum
