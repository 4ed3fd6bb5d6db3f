"""The base class of the batched versions of the suite's tasks."""

from abc import abstractmethod
from collections.abc import Callable, Mapping
from typing import Any

import mujoco
import numpy as np

from envfactory.core.errors import RowError
from envfactory.simulators.dm_control import private
from envfactory.simulators.dm_control.env import INVALID_STATE_MESSAGE
from envfactory.simulators.mujoco.task import PhysicsTask, compute_model_checksum
from envfactory.tasks import field_names, physics
from envfactory.tasks.model_fields import read_model_fields
from envfactory.tasks.rngs import RandomStateRngs
from envfactory.tasks.task import Info, Rows, TaskStep

MAX_RESET_ATTEMPTS = 10_000

_FORCE_INPUT_FIELDS = ("ctrl", "qfrc_applied", "xfrc_applied", "qacc_warmstart")
"""The state fields that `mj_step1` does not read."""
_KINEMATIC_FIELDS = frozenset(
    {"xpos", "xquat", "xmat", "xipos", "ximat", "geom_xpos", "geom_xmat", "site_xpos", "site_xmat"}
    | {"geom_xquat", "site_xquat", "subtree_com", "cinert", "cvel"}
)
"""Fields that a step computes even with `Physics.skips_unused_stages`."""
_SENSOR_DEPENDENT_FIELDS = {"sensordata", *field_names.POST_CONSTRAINT_FIELDS, *field_names.SUBTREE_VELOCITY_FIELDS}
_SHARED_FIELDS_BY_TASK = {"Turn": {"body_quat"}}
"""By the name of dm_control's task class. `finger.Turn` computes its hinge's position without rotations."""


class ControlTask(PhysicsTask):
    """A subclass defines `reset_state`, `compute_observation_dict` and `compute_reward`. Episodes never terminate."""

    min_env_count = 1
    attribute_prefixes = ("", "physics.")
    shared_model_fields = PhysicsTask.shared_model_fields | {"jnt_limited"}
    replayed_data_fields = PhysicsTask.replayed_data_fields | {"act_dot"}  # A reset does not compute it.
    step_stage = physics.VELOCITY
    """The last stage of `mj_forward` that the observation and the reward need after a step."""
    reset_stage = physics.ACCELERATION
    """The last stage of `mj_forward` that the observation needs after a reset."""
    used_sensors: tuple[str, ...] | None = None
    """If set, only these MuJoCo sensors are computed. Use it for a model with expensive unused sensors."""

    def __init__(self, env: Any, settings: Mapping[str, Any], row_count: int, max_threads: int) -> None:
        super().__init__(env, settings, row_count, max_threads)
        model = env.physics.model.ptr
        self.model_checksum = compute_model_checksum(model)
        initial_fields = read_model_fields(model)
        env.reset(seed=0)  # Some tasks complete their model at a reset, for example by setting the target's size.
        self.step_limit = private.get_step_limit(env.dm_env)
        self._substep_count = private.get_substep_count(env.dm_env)
        self.attach_physics(
            model, physics.Physics(model, row_count, self._substep_count, max_threads, sensor_names=self.used_sensors)
        )
        self.set_step_cost(self.physics.step_cost)
        self.rngs = RandomStateRngs(row_count)
        self.shared_model_fields |= _SHARED_FIELDS_BY_TASK.get(type(env.task).__name__, set())
        if self.used_sensors is not None:
            self.replayed_data_fields |= _SENSOR_DEPENDENT_FIELDS
        self._initial_fields = {
            field: value
            for field, value in initial_fields.items()
            if value.tobytes() != self._default_fields[field].tobytes()
        }
        """The values before the first reset, of the fields that it changes."""
        self._has_started = np.zeros(row_count, bool)
        self._is_step1_input = np.ones(self.physics.state.shape[1], bool)
        for field in _FORCE_INPUT_FIELDS:
            self._is_step1_input[self.physics.get_state_columns(field)] = False

    @abstractmethod
    def reset_state(self, rows: np.ndarray) -> None:
        """Sample the initial state of `rows`, which start as after `mj_resetData`."""

    @abstractmethod
    def compute_observation_dict(self, rows: Rows) -> dict[str, np.ndarray]:
        """Return the entries of the observation, in order, as 2-d arrays. They can be views."""

    @abstractmethod
    def compute_reward(self, rows: Rows) -> np.ndarray:
        """Return the float64 rewards for the current state and controls."""

    def reset(self, rows: np.ndarray, options: dict[str, Any] | None) -> Info:
        if self._initial_fields:
            self._has_started[rows] = True
        self.physics.reset(rows)
        self.reset_state(rows)
        return self.refresh_start(rows)

    def refresh_start(self, rows: np.ndarray) -> Info:
        self.clear_model_history(rows)
        self.physics.forward_without_actuation(rows, self.reset_stage)  # As in dm_control's `Physics.after_reset`.
        return {}

    def step(self, rows: Rows, actions: np.ndarray) -> TaskStep:
        self.physics.ctrl[rows] = actions
        self.physics.step(rows, self._substep_count, self.step_stage)
        if np.count_nonzero(self.physics.warnings) and self.physics.warnings[rows].any():
            has_warning = self.physics.warnings[rows].any((1, 2))
            invalid_rows = np.arange(self.row_count)[rows][has_warning]
            raise RowError(invalid_rows[0]) from RuntimeError(INVALID_STATE_MESSAGE)
        # After a change, dm_control starts the step with fields that it has derived from the old model and state.
        changed_rows, written_rows = self.advance_model_history(rows)
        if len(written_rows):
            is_stale = (self.get_state_changes(written_rows) & self._is_step1_input).any(1)
            changed_rows = np.union1d(changed_rows, written_rows[is_stale])
        for row in changed_rows.tolist():
            self._replay_step_on_env(self.env, row)
            self.physics.copy_from_data(*self.get_model_and_data(self.env), row)
        return self.compute_reward(rows), np.zeros(len(actions), bool), {}

    def compute_observation(self, rows: Rows) -> np.ndarray:
        return np.concatenate(list(self.compute_observation_dict(rows).values()), 1, dtype=np.float32)

    def get_sensor_reader(self, name: str) -> Callable[[Rows], np.ndarray] | None:
        if name in self.compute_observation_dict(np.zeros(1, int)):
            return lambda rows: self.compute_observation_dict(rows)[name].astype(np.float32, order="C")
        return self.compute_observation if name == "state" else None

    def prepare_model_access(self) -> None:
        while self._initial_fields:
            field, value = self._initial_fields.popitem()
            self.expand_model_field(field)[~self._has_started] = value

    def request_field(self, field: str) -> None:
        super().request_field(field)
        self.reset_stage = physics.ACCELERATION
        self.step_stage = physics.VELOCITY
        if field not in _KINEMATIC_FIELDS:
            self.physics.skips_unused_stages = False

    def set_state(self, rows: np.ndarray, state: dict[str, Any]) -> None:
        super().set_state(rows, state)
        self._has_started[rows] = True

    def copy_to_env(self, env: Any, row: int, step_count: int) -> None:
        self.rngs.load_state(env.task.random, self.rngs.get_state(row))
        env.elapsed_steps = step_count
        self.copy_physics_to_env(env, row, step_count)

    def copy_physics_to_env(self, env: Any, row: int, step_count: int) -> None:
        if step_count:
            self._replay_step_on_env(env, row)
        else:
            self.replay_last_step(env, row, prepare=env.physics.after_reset, step=None)

    def _replay_step_on_env(self, env: Any, row: int) -> None:
        self.replay_last_step(
            env,
            row,
            prepare=lambda: mujoco.mj_step1(*self.get_model_and_data(env)),
            step=lambda: env.physics.step(self._substep_count),
        )

    def get_model_and_data(self, env: Any) -> tuple[mujoco.MjModel, mujoco.MjData]:
        return env.physics.model.ptr, env.physics.data.ptr

    # Helpers for subclasses.

    def repeat_until_no_contacts(self, rows: np.ndarray, set_pose: Callable[[np.ndarray], None]) -> None:
        """Call `set_pose(rows)`, and repeat that for the rows that have contacts until none has."""
        contact_counts = self.physics.get_unsaved_output("ncon")
        for _ in range(MAX_RESET_ATTEMPTS):
            set_pose(rows)
            self.physics.forward(rows, physics.POSITION)
            rows = rows[contact_counts[rows] > 0]
            if not len(rows):
                return
        message = f"Found no initial state without contacts in {MAX_RESET_ATTEMPTS} attempts."
        raise RowError(rows[0]) from RuntimeError(message)
