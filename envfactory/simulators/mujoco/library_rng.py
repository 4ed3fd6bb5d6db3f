"""The `rng` of built-in tasks, which draws from the same generators as their library's Python envs."""

from collections.abc import Callable
from typing import Any

import numpy as np

from envfactory.tasks.rngs import PerEnvRngs


class LibraryRng:
    """Each method draws `shape` values for each of the envs `rows`. Parameters are numbers or arrays."""

    def __init__(self, rngs: PerEnvRngs, rows: np.ndarray) -> None:
        self._rngs = rngs
        self._rows = rows

    def uniform(self, low: Any, high: Any, shape: int) -> np.ndarray:
        values = self._rngs.draw_uniform(self._rows, shape)
        values *= high - low
        values += low
        return values

    def normal(self, mean: Any, std: Any, shape: int) -> np.ndarray:
        return mean + std * self._rngs.draw_normal(self._rows, shape)

    def sample_with_rejection(self, sample: Callable[[Any], Any], is_rejected: Callable[[Any], Any]) -> np.ndarray:
        """Return `sample(rng)`, after calling it again for each env until `is_rejected(values)` is false for it."""
        values = sample(self)
        indices = np.flatnonzero(is_rejected(values))
        while len(indices):
            values[indices] = sample(LibraryRng(self._rngs, self._rows[indices]))
            indices = indices[is_rejected(values[indices])]
        return values
