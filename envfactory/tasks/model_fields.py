"""The values of an `MjModel`'s fields in each row of a `Physics`."""

from collections.abc import Mapping
from typing import Any

import mujoco
import numpy as np

from envfactory.tasks import field_names
from envfactory.tasks.physics import Physics
from envfactory.tasks.task import Rows

Fields = dict[str, np.ndarray]

FLAG_INPUT_FIELDS = frozenset({"body_gravcomp", "geom_surfacevel", "geom_adhesion", "pair_adhesion"})
"""The fields from which `mj_setConst` derives scalars of the model, which a batch does not expose."""


class ModelFields:
    """Reads, writes and saves the fields of `list_per_env_model_fields`. Only fields that were written use memory."""

    def __init__(self, model: mujoco.MjModel, physics: Physics) -> None:
        """Take the default values from `model`, which `physics` was created from."""
        self._physics = physics
        self.defaults = read_model_fields(model)
        self.per_row = physics.model_fields
        """The fields that have a value per row."""

    def expand(self, field: str) -> np.ndarray:
        """Give each row a separate value of `field`, and return a view of these values."""
        return self._physics.expand_model_field(field)

    def read(self, rows: Rows, field: str) -> np.ndarray:
        """Return a new array with the value of `field` in each of `rows`."""
        if field in self.per_row:
            values = self.per_row[field][rows]
            return values.astype(self.defaults[field].dtype, copy=isinstance(rows, slice))
        if field not in self.defaults:
            raise field_names.make_unknown_field_error(field, self.defaults, "model.")
        row_count = len(self._physics.state) if isinstance(rows, slice) else len(rows)
        return self.defaults[field][None].repeat(row_count, 0)

    def write(self, rows: Rows, values: Mapping[str, np.ndarray]) -> None:
        """Assign one value per row to each field, and run `mj_setConst`."""
        for field, field_values in values.items():
            self.expand(field)[rows] = field_values
        self._physics.set_const(rows)

    def copy_to_model(self, model: mujoco.MjModel, row: int, overrides: Mapping[str, np.ndarray] | None = None) -> None:
        """Copy the per-row fields to `model`. Entries of `overrides` take precedence over the values of `row`."""
        for field, values in self.per_row.items():
            value = overrides[field] if overrides and field in overrides else values[row]
            field_names.assign_model_field(model, field, value)

    def copy_from_model(self, model: mujoco.MjModel, row: int, ignored_fields: frozenset[str] = frozenset()) -> None:
        """Load the fields of `model` into `row`, except for `ignored_fields`."""
        for field, value in read_model_fields(model).items():
            is_changed = field in self.per_row or value.tobytes() != self.defaults[field].tobytes()
            if is_changed and field not in ignored_fields:
                self.expand(field)[row] = value

    def get_state(self, row: int) -> Fields:
        return {field: np.array(values[row]) for field, values in self.per_row.items()}

    def is_valid_state(self, state: Mapping[str, Any]) -> bool:
        return all(
            field in self.defaults and value.shape == self.defaults[field].shape for field, value in state.items()
        )

    def set_state(self, rows: np.ndarray, state: Mapping[str, np.ndarray]) -> None:
        self._assign_state(rows, state)
        if not FLAG_INPUT_FIELDS.isdisjoint(self.per_row):
            self._physics.set_const(rows)
            self._assign_state(rows, state)

    def _assign_state(self, rows: np.ndarray, state: Mapping[str, np.ndarray]) -> None:
        for field in {*self.per_row, *state}:
            self.expand(field)[rows] = state.get(field, self.defaults[field])


def read_model_fields(model: mujoco.MjModel) -> Fields:
    """Return a copy of each field that can differ per env. `bvh_aabb` has only the volumes of the bodies."""
    fields = {}
    for field in sorted(field_names.list_per_env_model_fields()):
        struct = model.opt if field.startswith("opt.") else model
        value = getattr(struct, field.removeprefix("opt."))
        fields[field] = np.array(value[: model.body_bvhnum.sum()] if field == "bvh_aabb" else value)
    return fields
