"""The suite's reward terms, for arrays. Each is 1 within its bounds, and decreases with the distance from them.

A 1-d array represents one scalar per env, and is rounded as in dm_control's scalar code.
"""

from typing import Any

import numpy as np

from envfactory.tasks import exact
from envfactory.tasks.exact import Array

_GAUSSIAN_SCALE = np.sqrt(-2 * np.log(0.1)).item()


class RewardTerms:
    """The terms, for arrays of the namespace `xp`."""

    def __init__(self, xp: Any) -> None:
        self._xp = xp
        # NumPy processes 0-d arrays in half the time of Python scalars.
        self._zero = xp.asarray(0.0)
        self._one = xp.asarray(1.0)
        self._dtype = self._one.dtype
        self._four = xp.asarray(4.0)
        self._five = xp.asarray(5.0)
        self._minus_half = xp.asarray(-0.5)
        self._gaussian_scale = xp.asarray(_GAUSSIAN_SCALE)

    def convert_condition(self, condition: Array) -> Array:
        """Return 1 where `condition` is true, and 0 elsewhere."""
        return self._xp.asarray(condition, dtype=self._dtype)

    def compute_indicator(self, x: Array, low: Any, high: Any) -> Array:
        """Return 1 where `low <= x <= high`, and 0 elsewhere."""
        return self._xp.asarray((low <= x) & (x <= high), dtype=self._dtype)

    def compute_gaussian(self, distance: Array, margin: float) -> Array:
        """Return a Gaussian that is 1 at a `distance` of 0, and 0.1 at `margin`."""
        scaled = distance / margin * self._gaussian_scale
        return self._xp.exp(self._minus_half * (exact.square(scaled) if scaled.ndim == 1 else scaled * scaled))

    def compute_gaussian_ramp(self, x: Array, low: Any, margin: float) -> Array:
        """Return 1 where `x >= low`, with a Gaussian decrease below."""
        return self.compute_gaussian(self._xp.maximum(low - x, self._zero), margin)

    def compute_linear_ramp(self, x: Array, low: float, margin: float, value_at_margin: float = 0) -> Array:
        """Return 1 where `x >= low`, with a linear decrease to 0 below."""
        decrease = (low - x) / margin
        if value_at_margin:
            decrease = decrease * (1 - value_at_margin)
        return self._one - exact.clip(decrease, self._zero, self._one)

    def compute_small_control(self, controls: Array) -> Array:
        """Return a factor that ranges from 1 if all `controls` are 0 to 0.8 if all are at their limit."""
        terms = self._xp.maximum(self._one - controls * controls, self._zero)
        mean = terms[:, 0] if terms.shape[1] == 1 else self._xp.sum(terms, axis=1) / float(terms.shape[1])
        return (self._four + mean) / self._five
