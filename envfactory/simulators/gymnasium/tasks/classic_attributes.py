"""The numeric attributes of a classic control env, with a value per row."""

from collections.abc import Iterable, Mapping
from types import SimpleNamespace
from typing import Any

import numpy as np

from envfactory.tasks.task import Rows

_TYPES = (float, int, np.float64)
"""The types that a row can store. With a float32 operand, only the last gives a float64 result."""
_FLOAT, _INT, _NUMPY_FLOAT = range(3)


class AttributeArrays:
    """Stores each value with its type. An attribute has no array until it is first assigned."""

    def __init__(self, env: Any, names: Iterable[str], python_only_names: Iterable[str], row_count: int) -> None:
        """Read the defaults of `names` from `env`. Those in `python_only_names` cannot hold a NumPy scalar."""
        self._python_only_names = frozenset(python_only_names)
        self._row_count = row_count
        self._fixed_values = {name: getattr(env, name) for name in names}
        self.defaults = {name: value for name, value in self._fixed_values.items() if self.accepts(name, value)}
        """The attributes that can have a value per row."""
        self.per_row: dict[str, np.ndarray] = {}
        self._type_indices: dict[str, np.ndarray] = {}

    def accepts(self, name: str, value: Any) -> bool:
        return type(value) in (_TYPES[:_NUMPY_FLOAT] if name in self._python_only_names else _TYPES)

    def expand(self, name: str) -> None:
        if name not in self.per_row:
            default = self.defaults[name]
            self.per_row[name] = np.full(self._row_count, default, float)
            self._type_indices[name] = np.full(self._row_count, _TYPES.index(type(default)), np.int8)

    def assign(self, rows: np.ndarray | int, name: str, value: Any) -> None:
        """Assign one scalar to all of `rows`."""
        self.expand(name)
        self.per_row[name][rows] = value
        self._type_indices[name][rows] = _TYPES.index(type(value))

    def write(self, rows: np.ndarray, name: str, values: np.ndarray) -> None:
        """Assign each row its element of `values`, as a Python scalar."""
        self.expand(name)
        self.per_row[name][rows] = values
        self._type_indices[name][rows] = _FLOAT if values.dtype.kind == "f" else _INT

    def read(self, rows: np.ndarray, name: str) -> np.ndarray:
        if name not in self.per_row:
            return np.full(len(rows), self.defaults[name])
        values = self.per_row[name][rows]
        return values.astype(int) if (self._type_indices[name][rows] == _INT).all() else values

    def get_row(self, row: int) -> dict[str, Any]:
        """Return the row's value of each attribute in `per_row`."""
        return {name: _TYPES[self._type_indices[name][row]](values[row]) for name, values in self.per_row.items()}

    def set_rows(self, rows: np.ndarray, values: Mapping[str, Any]) -> None:
        """Load a result of `get_row`. An omitted attribute gets its default."""
        for name in {*self.per_row, *values}:
            self.assign(rows, name, values.get(name, self.defaults[name]))

    def select_rows(self, rows: Rows) -> Any:
        """Return a namespace of all attributes, each a scalar or an array over `rows`.

        Its `numpy_scalar_masks` has, for each array, the mask of the elements that are NumPy scalars.
        """
        arrays = {name: values[rows] for name, values in self.per_row.items()}
        masks = {name: indices[rows] == _NUMPY_FLOAT for name, indices in self._type_indices.items()}
        return SimpleNamespace(**self._fixed_values | arrays, numpy_scalar_masks=masks)
