"""Computes the derived fields of `MjData` on demand, for the current state of each env."""

from typing import Any

import mujoco
import numpy as np

from envfactory.tasks import field_names
from envfactory.tasks.field_names import ACCELERATION, POSITION, VELOCITY
from envfactory.tasks.task import Rows
from envfactory.utils.trees import any_true

# The levels of computation. Each includes the lower ones. The first two skip collision detection and actuation.
_NOTHING, _POSES, _VELOCITIES, _CONTACTS, _FORCES = range(5)
_LEVEL_BY_STAGE = {POSITION: _POSES, VELOCITY: _VELOCITIES, ACCELERATION: _FORCES}
_FULL_PASS_FIELDS = (
    *("ncon", "sensordata", "actuator_length", "actuator_velocity"),
    *("qfrc_passive", "qfrc_spring", "qfrc_damper"),
)
"""The position and velocity fields that may depend on contacts or on actuation."""
PERSISTENT_FIELDS = field_names.POST_CONSTRAINT_FIELDS | field_names.SUBTREE_VELOCITY_FIELDS
"""The fields that need a further function after `mj_forward`, and so one `MjData` per simulation."""


class DerivedFields:
    """Runs as much of `mj_forward` as the fields that are read need, in the envs whose state has changed.

    Args:
        model: The model of the simulations.
        state: The live state of each env.
        physics: The `Physics` or `SerialPhysics` that computes the fields. It need not be the owner of `state`.
    """

    def __init__(self, model: mujoco.MjModel, state: np.ndarray, physics: Any) -> None:
        self._model = model
        self._state = state
        self._physics = physics
        self._all_rows = np.arange(len(state))
        self._computed_state = state.copy()
        self._computed_levels = np.zeros(len(state), np.int8)
        self._outputs: dict[str, tuple[np.ndarray, int]] = {}
        """The array and the level of each field that has been read."""
        self._highest_level = _NOTHING
        """The highest level that has been read since the last step."""
        self._expected_level = _NOTHING
        """That of the previous step. Computing it at the first read avoids one pass per level."""

    def invalidate_rows(self, rows: Rows) -> None:
        """Record that the outputs of `rows` have been overwritten, or that their model has changed."""
        self._computed_levels[rows] = _NOTHING

    def record_step(self, rows: Rows) -> None:
        self._computed_levels[rows] = _NOTHING
        self._expected_level = self._highest_level
        self._highest_level = _NOTHING

    def read_field(self, name: str, rows: Rows) -> np.ndarray:
        """Return a new array with the values that `mj_forward` gives in the current state of `rows`."""
        if name not in self._outputs:
            self._outputs[name] = (self._physics.get_data_field(name), self._get_level(name))
            self._computed_levels[:] = _NOTHING
        values, level = self._outputs[name]
        self._highest_level = max(self._highest_level, level)
        is_stale = self._computed_levels[rows] < level
        if not any_true(~is_stale):
            self._compute_rows(rows, max(level, self._expected_level))
        else:
            is_changed = self._computed_state[rows] != self._state[rows]
            if any_true(is_changed):  # A reduction per row takes longer than the comparison.
                is_stale |= is_changed.any(axis=1)
            if any_true(is_stale):
                self._compute_rows(self._all_rows[rows][is_stale], max(level, self._expected_level))
        return values[rows].copy()

    def _get_level(self, name: str) -> int:
        stage = field_names.DERIVED_FIELD_STAGES[name]
        if name == "sensordata":
            stage = max(self._model.sensor_needstage.tolist(), default=POSITION)
        return max(_LEVEL_BY_STAGE[stage], _CONTACTS if name in _FULL_PASS_FIELDS else _NOTHING)

    def _compute_rows(self, rows: Rows, level: int) -> None:
        physics = self._physics
        if physics.state is not self._state:
            physics.state[rows] = self._state[rows]
        if level < _CONTACTS:
            physics.forward_without_constraints(rows, POSITION if level == _POSES else VELOCITY)
        else:
            physics.forward(rows, VELOCITY if level == _CONTACTS else ACCELERATION)
        if level >= _VELOCITIES and not field_names.SUBTREE_VELOCITY_FIELDS.isdisjoint(self._outputs):
            physics.compute_subtree_velocities(rows)
        if level == _FORCES and not field_names.POST_CONSTRAINT_FIELDS.isdisjoint(self._outputs):
            physics.compute_contact_forces(rows)
        self._computed_state[rows] = self._state[rows]
        self._computed_levels[rows] = level
