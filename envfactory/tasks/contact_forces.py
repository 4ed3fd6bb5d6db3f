"""Steps a non-persistent `Physics` with `mj_rnePostConstraint`, which needs each simulation's own `MjData`."""

import mujoco
import numpy as np

from envfactory.core.errors import RowError
from envfactory.tasks.physics import Physics
from envfactory.tasks.task import ALL_ROWS, Rows

CHUNK_ROWS_PER_THREAD = 64


class ContactForceStepper:
    """Runs the rows in chunks on a small persistent batch, whose `MjData` structs stay in the CPU's cache."""

    def __init__(self, model: mujoco.MjModel, physics: Physics, substep_count: int) -> None:
        """`model` must equal that of `physics`, except in the fields that `physics` has expanded."""
        self._physics = physics
        self._substep_count = substep_count
        self._all_rows = np.arange(len(physics.state))
        self._chunk_size = min(len(self._all_rows), CHUNK_ROWS_PER_THREAD * physics.thread_count)
        self._chunk_physics = Physics(model, self._chunk_size, substep_count, physics.thread_count, persistent=True)
        self._inputs: list[tuple[np.ndarray, np.ndarray]] = []
        self._outputs: list[tuple[np.ndarray, np.ndarray]] = []
        self._paired_field_count = -1

    def _pair_arrays(self) -> None:
        """List each array that is copied to or from a chunk, with the chunk's own array."""
        physics = self._physics
        chunk_physics = self._chunk_physics
        self._inputs = [(physics.state, chunk_physics.state), (physics.warnings, chunk_physics.warnings)]
        self._outputs = self._inputs.copy()
        for field, values in physics.model_fields.items():
            self._inputs.append((values, chunk_physics.expand_model_field(field)))
        for field, values in physics.all_outputs.items():
            self._outputs.append((values, chunk_physics.get_unsaved_output(field)))

    def step(self, rows: Rows) -> None:
        """Step `rows`, run `mj_rnePostConstraint`, and update their states and all their outputs."""
        physics = self._physics
        chunk_physics = self._chunk_physics
        physics.record_previous_state(rows)
        field_count = len(physics.model_fields) + len(physics.all_outputs)
        if field_count != self._paired_field_count:
            self._pair_arrays()
            self._paired_field_count = field_count
        indices = self._all_rows[rows]
        for start in range(0, len(indices), self._chunk_size):
            count = min(self._chunk_size, len(indices) - start)
            selection = slice(start, start + count) if isinstance(rows, slice) else indices[start : start + count]
            chunk_rows = ALL_ROWS if count == self._chunk_size else self._all_rows[:count]
            for values, chunk_values in self._inputs:
                chunk_values[:count] = values[selection]
            try:
                chunk_physics.step(chunk_rows, self._substep_count)
                chunk_physics.compute_contact_forces(chunk_rows)
            except RowError as error:
                raise RowError(indices[start + error.row]) from error.__cause__
            for values, chunk_values in self._outputs:
                values[selection] = chunk_values[:count]
