"""One random generator per env, drawn from for many envs in one array operation.

The generator is SplitMix64 (Steele, Lea and Flood, 2014), whose state is one integer and whose n-th output is a hash of
that state plus n increments. An env's draws therefore depend only on its own seed, whatever the sharding.
"""

import functools
import hashlib
import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from envfactory.utils.tensors import is_tensor

Shape = int | Sequence[int]

# NumPy processes 0-d arrays faster than scalars.
_INCREMENT = np.array(0x9E3779B97F4A7C15, np.uint64)
MIXING_ROUNDS = tuple(
    (np.array(shift, np.uint64), np.array(multiplier, np.uint64))
    for shift, multiplier in ((30, 0xBF58476D1CE4E5B9), (27, 0x94D049BB133111EB))
)
FINAL_SHIFT = np.array(31, np.uint64)
UNUSED_BIT_COUNT = np.array(11, np.uint64)
FLOAT_SCALE = 2.0**-53


def hash_seeds(seeds: Sequence[int], purpose: str) -> np.ndarray:
    """Return the initial state of a generator for each seed, as uint64."""
    digests = (hashlib.blake2b(f"{purpose} {seed}".encode(), digest_size=8).digest() for seed in seeds)
    return np.array(list(map(int.from_bytes, digests)), np.uint64)


class EnvRngs:
    """The generators of all envs of a batch.

    Args:
        seeds: One seed per env.
        purpose: Instances with equal seeds and different purposes are independent. Trajectories depend on it.
    """

    def __init__(self, seeds: Sequence[int], purpose: str) -> None:
        self._purpose = purpose
        self.states = hash_seeds(seeds, purpose)

    def seed_rows(self, rows: np.ndarray, seeds: Sequence[int | None]) -> None:
        """Restart the generator of each env whose seed is not None."""
        for row, seed in zip(rows.tolist(), seeds, strict=True):
            if seed is not None:
                self.states[row] = hash_seeds([seed], self._purpose)[0]

    def select_rows(self, rows: np.ndarray | slice) -> "BatchRng":
        """Return the object that a user's function draws from for the envs `rows`."""
        return BatchRng(self.states, rows)

    def get_state(self, row: int) -> int:
        return self.states.item(row)

    def set_state(self, rows: np.ndarray, state: int) -> None:
        self.states[rows] = state


class BatchRng:
    """Each method makes one draw of `shape` per env, and so returns an array of shape `(env_count, *shape)`.

    The parameters of a distribution are numbers, or arrays that broadcast to that shape.
    """

    _xp: Any = np

    def __init__(self, states: np.ndarray, rows: np.ndarray | slice) -> None:
        self._states = states
        self._rows = rows

    def uniform(self, low: Any = 0.0, high: Any = 1.0, shape: Shape = ()) -> np.ndarray:
        """Draw floats from `low`, included, to `high`."""
        values = self._draw_unit_floats(_to_tuple(shape))
        values *= _broadcast_parameter(_compute_range_size(low, high), values, "low and high")
        values += low
        return values

    def normal(self, mean: Any = 0.0, std: Any = 1.0, shape: Shape = ()) -> np.ndarray:
        """Draw floats from a normal distribution, by the Box-Muller transform."""
        samples = self._draw_unit_floats((2, *_to_tuple(shape)))
        values = self._xp.sqrt(-2 * self._xp.log(1 - samples[:, 0]))
        values *= self._xp.cos(2 * np.pi * samples[:, 1])
        values *= _broadcast_parameter(std, values, "std")
        values += _broadcast_parameter(mean, values, "mean")
        return values

    def integers(self, low: Any, high: Any, shape: Shape = ()) -> np.ndarray:
        """Draw int64 values from `low`, included, to `high`, excluded."""
        range_size = _compute_range_size(low, high)
        if not is_tensor(range_size) and np.any(range_size < 1):
            raise ValueError(f"rng.integers needs low < high, not low={low} and high={high}.")
        offsets = self._draw_unit_floats(_to_tuple(shape))
        offsets *= _broadcast_parameter(range_size, offsets, "low and high")
        return offsets.astype(self._xp.int64) + low

    def _draw_unit_floats(self, shape: tuple[int, ...]) -> np.ndarray:
        """Return floats in [0, 1) with 53 random bits each, and advance the states."""
        draw_count = math.prod(shape)
        bits = self._states[self._rows][:, None] + compute_offsets(draw_count)
        if draw_count:
            self._states[self._rows] = bits[:, -1]
        for shift, multiplier in MIXING_ROUNDS:
            bits ^= bits >> shift
            bits *= multiplier
        bits ^= bits >> FINAL_SHIFT
        bits >>= UNUSED_BIT_COUNT
        return (bits.view(np.int64) * FLOAT_SCALE).reshape(len(bits), *shape)


@functools.lru_cache(16)
def compute_offsets(draw_count: int) -> np.ndarray:
    """Return the difference between a generator's state and the state of each of its next `draw_count` draws."""
    return np.arange(1, draw_count + 1, dtype=np.uint64) * _INCREMENT


def _compute_range_size(low: Any, high: Any) -> Any:
    return high - low if is_tensor(low) or is_tensor(high) else np.subtract(high, low)


def _to_tuple(shape: Shape) -> tuple[int, ...]:
    return (int(shape),) if isinstance(shape, int | np.integer) else tuple(shape)


def _broadcast_parameter(parameter: Any, values: np.ndarray, name: str) -> Any:
    """Return `parameter` if it fits `values`.

    One with as many axes as the result has a value per env. One with no entry in `shape` for its axis is rejected,
    since NumPy would spread it over the envs whenever their number happened to equal its length.
    """
    shape = () if isinstance(parameter, int | float) else np.shape(parameter)
    if not shape:
        return parameter
    fits = len(shape) <= values.ndim and all(
        size in (1, full) for size, full in zip(shape[::-1], values.shape[::-1], strict=False)
    )
    if not fits or values.ndim == 1:
        raise ValueError(
            f"The {name} of a random draw have shape {shape}, but each env draws shape {values.shape[1:]}. Pass a "
            "`shape` that they broadcast to, such as shape=3 for 3 bounds, or shape=1 for a column of per-env bounds."
        )
    return parameter
