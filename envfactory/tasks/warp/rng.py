"""The `rng` of a task with `engine="warp"`, which draws the values of `utils/env_rngs.py` on the device."""

import math
from collections.abc import Callable
from typing import Any

import numpy as np
import torch

from envfactory.tasks.warp.task_arrays import TaskArray
from envfactory.utils import env_rngs
from envfactory.utils.env_rngs import BatchRng, Shape

_CANDIDATE_COUNT = 64
"""If at most 2 in 3 samples are rejected, all candidates are rejected in fewer than 1 in 10**11 resets."""
_CANDIDATE_STRIDE = 2**32
"""The number of draws between the sequences of two candidates."""


class DeviceRng(BatchRng):
    """Draws for all envs. Floats are computed as float64 and then rounded, so they are the CPU's to that precision.

    Args:
        states: The state of each env's generator, as int64, whose arithmetic wraps around as that of uint64 does.
        xp: The task's namespace.
    """

    def __init__(self, states: torch.Tensor, xp: Any) -> None:
        super().__init__(states, slice(None))
        self._xp = xp

    def uniform(self, low: Any = 0.0, high: Any = 1.0, shape: Shape = ()) -> Any:
        return self._xp.astype(super().uniform(low, high, shape), torch.float32)

    def normal(self, mean: Any = 0.0, std: Any = 1.0, shape: Shape = ()) -> Any:
        return self._xp.astype(super().normal(mean, std, shape), torch.float32)

    def sample_with_rejection(self, sample: Callable[[Any], Any], is_rejected: Callable[[Any], Any]) -> Any:
        """Return each env's first accepted sample. A graph cannot loop, so all candidates are drawn at once."""
        states: Any = self._states
        offsets = env_rngs.compute_offsets(_CANDIDATE_COUNT) * np.uint64(_CANDIDATE_STRIDE)
        candidate_states = states[:, None] + self._xp.asarray(offsets.view(np.int64))
        candidate_rng = DeviceRng(candidate_states.as_subclass(torch.Tensor).flatten(), self._xp)
        candidates = sample(candidate_rng)
        states.copy_(candidate_states[:, -1])
        first_accepted = is_rejected(candidates).view(len(states), -1).to(torch.uint8).argmin(1)
        return candidates[self._xp.arange(len(states)) * _CANDIDATE_COUNT + first_accepted]

    def _draw_unit_floats(self, shape: tuple[int, ...]) -> Any:
        states: Any = self._states
        bits = states[:, None] + self._xp.asarray(env_rngs.compute_offsets(math.prod(shape)).view(np.int64))
        if bits.shape[1]:
            states.copy_(bits[:, -1])
        for shift, multiplier in env_rngs.MIXING_ROUNDS:
            bits ^= _shift_right(bits, shift.item())
            bits *= multiplier.view(np.int64).item()
        bits ^= _shift_right(bits, env_rngs.FINAL_SHIFT.item())
        floats = _shift_right(bits, env_rngs.UNUSED_BIT_COUNT.item()).double() * env_rngs.FLOAT_SCALE
        return floats.view(len(states), *shape).as_subclass(TaskArray)


def _shift_right(bits: Any, count: int) -> Any:
    """Shift in zeros, as for an unsigned integer, which PyTorch cannot shift."""
    return (bits >> count) & (2 ** (64 - count) - 1)
