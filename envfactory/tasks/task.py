"""The interface of a batched task."""

import functools
from abc import ABC, abstractmethod
from collections.abc import Callable
from typing import Any

import numpy as np

from envfactory.tasks.rngs import PerEnvRngs

Rows = np.ndarray | slice
"""Ascending row indices, or `ALL_ROWS`. Indexing with `ALL_ROWS` gives a view, so copy that before returning it."""
ALL_ROWS = slice(None)
Info = dict[str, np.ndarray]
TaskStep = tuple[np.ndarray, np.ndarray, Info]
"""Float64 rewards, `terminated`, and the info."""

# Checkpoints store these keys.
_RNG_KEY = "stream"
_ARRAYS_KEY = "arrays"


def estimate_serial_step_cost(step_cost: float) -> float:
    """Return the seconds per env step that a MuJoCo task spends in NumPy, given those that it spends in total."""
    return min(2e-7, 0.05 * step_cost)


class NotBatchableError(Exception):
    """The configuration needs Python envs. The message completes "one env per rank, because ..."."""


class Task(ABC):
    """Many envs, stored as arrays with one row per env."""

    memory_per_env = 1000
    step_cost = 2e-5
    serial_step_cost = 0.0
    """See `Traits.serial_step_cost`."""
    may_step_ended_rows = False
    """Whether stepping rows whose episode has ended is harmless and faster than skipping them. Requires empty infos."""
    step_limit: float
    """The step count at which an episode is truncated."""
    rngs: PerEnvRngs
    model_checksum: int | None = None
    """Identifies the model that the task has loaded from files. A saved state is valid only for the same model."""

    def __init__(self, row_count: int) -> None:
        self.row_count = row_count

    def set_step_cost(self, physics_seconds: float) -> None:
        """Derive `step_cost` and `serial_step_cost` from the seconds of physics per env step."""
        self.step_cost = physics_seconds
        self.serial_step_cost = estimate_serial_step_cost(physics_seconds)

    def seed(self, row: int, seed: int) -> None:
        """Seed the random generator of `row`, as a Python env would be seeded."""
        self.rngs.seed(row, seed)

    @abstractmethod
    def reset(self, rows: np.ndarray, options: dict[str, Any] | None) -> Info:
        """Start a new episode in each of `rows`."""

    @abstractmethod
    def step(self, rows: Rows, actions: np.ndarray) -> TaskStep:
        """Apply one action to each of `rows`."""

    @abstractmethod
    def compute_observation(self, rows: Rows) -> np.ndarray:
        """Return the default observations of `rows`, in a new array of the observation space's dtype."""

    def get_sensor_reader(self, name: str) -> Callable[[Rows], np.ndarray] | None:
        """Return a function that reads the sensor `name` for many rows, or None if that needs a Python env."""
        return None

    # Saved states.

    @abstractmethod
    def get_state_arrays(self) -> list[np.ndarray]:
        """Return all arrays that a step changes, each with one row per env. Checkpoints depend on their order."""

    @functools.cached_property
    def _state_arrays(self) -> list[np.ndarray]:
        return self.get_state_arrays()

    @functools.cached_property
    def _state_shapes(self) -> list[tuple[int, ...]]:
        return [array.shape[1:] for array in self._state_arrays]

    def get_state(self, row: int) -> dict[str, Any]:
        return {_RNG_KEY: self.rngs.get_state(row), _ARRAYS_KEY: [array[row].copy() for array in self._state_arrays]}

    def is_valid_state(self, state: dict[str, Any]) -> bool:
        if not self.rngs.is_valid_state(state[_RNG_KEY]):
            return False
        return [array.shape for array in state[_ARRAYS_KEY]] == self._state_shapes

    def set_state(self, rows: np.ndarray, state: dict[str, Any]) -> None:
        self.rngs.set_state(rows, state[_RNG_KEY])
        index: int | Rows = rows
        # Indexing with an integer or a slice is faster than with an array.
        if len(rows) == 1:
            index = rows.item()
        elif len(rows) == self.row_count:
            index = ALL_ROWS
        for array, values in zip(self._state_arrays, state[_ARRAYS_KEY], strict=True):
            array[index] = values
