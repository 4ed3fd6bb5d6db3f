"""The values that fields had before a user changed them, which the replay of a row's last step needs."""

from collections.abc import Mapping

import numpy as np

from envfactory.tasks.model_fields import Fields
from envfactory.tasks.task import Rows

_NO_ROWS = np.zeros(0, np.intp)


class _Snapshots:
    """Per row, optionally, a copy of all fields."""

    def __init__(self, row_count: int) -> None:
        self.mask = np.zeros(row_count, bool)
        self.fields: Fields = {}

    def get_row(self, row: int) -> Fields:
        return {field: np.array(values[row]) for field, values in self.fields.items()} if self.mask[row] else {}


class ChangeHistory:
    """Stores a row's old values if they changed after its last step or reset, or just before that step."""

    def __init__(self, fields: Fields, defaults: Mapping[str, np.ndarray], row_count: int) -> None:
        """`fields` has the current values. It may gain entries later, which until then had the value in `defaults`."""
        self._fields = fields
        self._defaults = defaults
        self._all_rows = np.arange(row_count)
        self._after_step = _Snapshots(row_count)
        self._before_step = _Snapshots(row_count)
        self._is_empty = True

    def record(self, rows: np.ndarray) -> None:
        """Store the values of `rows`, which are about to change, unless older values since their last step exist."""
        self._allocate_new_fields()
        rows = rows[~self._after_step.mask[rows]]
        if len(rows):
            index = rows.item() if len(rows) == 1 else rows  # Indexing with an integer is faster.
            self._after_step.mask[index] = True
            for field, values in self._fields.items():
                self._after_step.fields[field][index] = values[index]
            self._is_empty = False

    def _allocate_new_fields(self) -> None:
        if len(self._after_step.fields) < len(self._fields):
            for field in self._fields.keys() - self._after_step.fields.keys():
                for snapshots in (self._after_step, self._before_step):
                    snapshots.fields[field] = np.full_like(self._fields[field], self._defaults[field])

    def advance(self, rows: Rows) -> np.ndarray:
        """Record a step of `rows`, and return the rows that have changed since their previous step."""
        if self._is_empty:
            return _NO_ROWS
        changed_rows = self._all_rows[rows][self._after_step.mask[rows]]
        self._before_step.mask[rows] = self._after_step.mask[rows]
        if len(changed_rows):
            self._after_step.mask[rows] = False
            for field, values in self._after_step.fields.items():
                self._before_step.fields[field][changed_rows] = values[changed_rows]
        else:
            self._is_empty = not (self._after_step.mask.any() or self._before_step.mask.any())
        return changed_rows

    def clear(self, rows: np.ndarray | int) -> None:
        if not self._is_empty:
            self._after_step.mask[rows] = False
            self._before_step.mask[rows] = False

    def get_row(self, row: int) -> tuple[Fields, Fields]:
        """Return the values at the end of the row's last step, and at the end of the step before it.

        A dict is empty if no field changed between that time and the following step.
        """
        if self._is_empty:
            return {}, {}
        self._allocate_new_fields()
        return self._after_step.get_row(row), self._before_step.get_row(row)

    def get_values_before_step(self, field: str) -> np.ndarray:
        """Return the old values of `field`, which are valid in the rows that the last `advance` has returned."""
        return self._before_step.fields[field]

    def set_rows(self, rows: np.ndarray, after_step: Fields, before_step: Fields) -> None:
        """Load a result of `get_row`, once `rows` have their current values. An omitted field was not changed."""
        self.clear(rows)
        self._allocate_new_fields()
        for snapshots, old_values in ((self._after_step, after_step), (self._before_step, before_step)):
            if old_values:
                self._is_empty = False
                snapshots.mask[rows] = True
                for field, values in self._fields.items():
                    snapshots.fields[field][rows] = old_values.get(field, after_step.get(field, values[rows]))
