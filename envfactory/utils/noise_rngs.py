"""Passes the per-env generators to `transforms.add_noise`, however deeply other transforms have nested it.

A transform takes only the observations, so the generators of their envs are in a context variable during the call.
"""

import contextvars
import secrets
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from envfactory.utils.env_rngs import BatchRng, EnvRngs

_active_call: contextvars.ContextVar[tuple["NoiseRngs", np.ndarray]] = contextvars.ContextVar("noise_rngs")


class NoiseRngs(EnvRngs):
    """The generators for the observation noise of a batch."""

    def __init__(self, seeds: Sequence[int]) -> None:
        super().__init__(seeds, "observation noise")
        self.is_used = False
        """Whether a transform has requested the generators."""

    def call_with_rows(self, rows: np.ndarray, function: Callable[[Any], Any], argument: Any) -> Any:
        """Return `function(argument)`, during which `get_noise_rng` returns the generators of `rows`."""
        token = _active_call.set((self, rows))
        try:
            return function(argument)
        finally:
            _active_call.reset(token)


def get_noise_rng(row_count: int) -> BatchRng:
    """Return the generators of the envs being transformed. Outside a vector env, return unseeded ones."""
    active_call = _active_call.get(None)
    if active_call is None:
        return NoiseRngs([secrets.randbits(64) for _ in range(row_count)]).select_rows(slice(None))
    rngs, rows = active_call
    rngs.is_used = True
    return rngs.select_rows(rows)
