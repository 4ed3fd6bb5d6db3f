"""One random generator per row of a batch."""

from abc import ABC, abstractmethod
from typing import Any

import numpy as np
from gymnasium.utils import seeding
from numpy.lib.stride_tricks import sliding_window_view

from envfactory.utils.trees import any_true

BLOCK_SIZE = 128
"""The number of uniform samples that are buffered per row. Drawing them costs as much as two calls for one sample."""
_BLOCK_END = np.array(BLOCK_SIZE)  # NumPy processes 0-d arrays faster than Python scalars.
_NO_ROWS = np.zeros(0, np.intp)


class PerEnvRngs(ABC):
    """Saving or loading a row's generator costs as much as many steps, so both are lazy."""

    def __init__(self, row_count: int) -> None:
        self._rngs: list[Any] = [None] * row_count
        self._cached_states: list[Any] = [None] * row_count
        """Per row, the immutable state that was last saved or loaded, or None if the generator was accessed since."""
        self._is_load_pending = np.zeros(row_count, bool)
        """Per row, whether the cached state has yet to be loaded into the generator."""

    @abstractmethod
    def _seed_rng(self, rng: Any, seed: int) -> Any:
        """Return the generator that a Python env has after seeding. `rng` is the row's previous one, or None."""

    @abstractmethod
    def export_state(self, rng: Any) -> tuple[Any, ...]:
        """Return the state of `rng` as an immutable tuple."""

    @abstractmethod
    def load_state(self, rng: Any, state: tuple[Any, ...]) -> Any:
        """Load `state` into `rng` or into a new generator, and return that generator."""

    @abstractmethod
    def is_valid_state(self, state: Any) -> bool:
        """Return whether `state` has the format of `export_state`."""

    def draw_uniform(self, rows: np.ndarray, count: int) -> np.ndarray:
        """Return the next `count` results of `random()` for each of `rows`, in a new array."""
        return self._draw_per_row("random", rows, count)

    def draw_normal(self, rows: np.ndarray, count: int) -> np.ndarray:
        """Return the next `count` results of `standard_normal()` for each of `rows`, in a new array."""
        return self._draw_per_row("standard_normal", rows, count)

    def _draw_per_row(self, method_name: str, rows: np.ndarray, count: int) -> np.ndarray:
        return np.array([getattr(self._get_rng(row), method_name)(count) for row in rows.tolist()])

    def _get_rng(self, row: int) -> Any:
        state = self._cached_states[row]
        if state is not None:
            if self._is_load_pending[row]:
                self._rngs[row] = self.load_state(self._rngs[row], state)
            self._cached_states[row] = None
            self._is_load_pending[row] = False
        return self._rngs[row]

    def seed(self, row: int, seed: int) -> None:
        self._rngs[row] = self._seed_rng(self._rngs[row], seed)
        self._cached_states[row] = None
        self._is_load_pending[row] = False

    def get_state(self, row: int) -> tuple[Any, ...]:
        if self._cached_states[row] is None:
            self._cached_states[row] = self.export_state(self._rngs[row])
        return self._cached_states[row]

    def set_state(self, rows: np.ndarray, state: tuple[Any, ...]) -> None:
        self._is_load_pending[rows] = True
        for row in rows.tolist():
            self._cached_states[row] = state


class GymnasiumRngs(PerEnvRngs):
    """PCG64 generators, as in Gymnasium. A state is the seed, followed by the four integers of PCG64's state.

    Uniform samples are drawn in blocks, so that a reset of many rows needs no Python call per row. A generator is
    therefore ahead of a Python env's by the unused samples of its block, and is rewound before its state is read.
    """

    def __init__(self, row_count: int) -> None:
        super().__init__(row_count)
        self.blocks = np.zeros((row_count, BLOCK_SIZE))
        self._block_offsets = np.full(row_count, BLOCK_SIZE)
        """Per row, the index of the first unused sample in `blocks`."""
        self._block_windows: dict[int, np.ndarray] = {}
        """By sample count, a view of `blocks` that is indexed by the row and the offset of the first sample."""
        self._uses_blocks = True

    def reserve_samples(self, rows: np.ndarray, count: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Consume `count` uniform samples per row. Return their offsets in `blocks`, and the rows that were refilled.

        `count` is a 0-d array. If it is the same in all calls, it divides the offsets.
        """
        offsets = self._block_offsets[rows]
        next_offsets = offsets + count
        is_exhausted = next_offsets > _BLOCK_END
        refilled_rows = _NO_ROWS
        if any_true(is_exhausted):
            refilled_rows = rows[is_exhausted]
            for row in refilled_rows.tolist():
                self._refill_block(row)
            offsets[is_exhausted] = 0
            next_offsets[is_exhausted] = count
        self._block_offsets[rows] = next_offsets
        return offsets, refilled_rows

    def _refill_block(self, row: int) -> None:
        """Move the unused samples of `row` to the start of its block, and draw the rest."""
        block = self.blocks[row]
        unused_count = BLOCK_SIZE - self._block_offsets.item(row)
        if unused_count:
            block[:unused_count] = block[-unused_count:]
        self._get_rng(row).random(out=block[unused_count:])

    def draw_uniform(self, rows: np.ndarray, count: int) -> np.ndarray:
        if not (self._uses_blocks and 0 < 2 * count <= BLOCK_SIZE):
            return super().draw_uniform(rows, count)
        if count not in self._block_windows:
            self._block_windows[count] = sliding_window_view(self.blocks, count, axis=1)
        offsets, _ = self.reserve_samples(rows, np.array(count))
        return self._block_windows[count][rows, offsets]

    def _draw_per_row(self, method_name: str, rows: np.ndarray, count: int) -> np.ndarray:
        # A normal sample consumes a varying number of outputs, so a task that draws one would rewind at every reset.
        if self._uses_blocks:
            self._uses_blocks = False
            for row in np.flatnonzero(self._block_offsets < BLOCK_SIZE).tolist():
                self._discard_block(row)
        method = getattr(np.random.Generator, method_name)
        values = np.empty((len(rows), count))
        for index, row in enumerate(rows.tolist()):
            method(self._get_rng(row), out=values[index])
        return values

    def _discard_block(self, row: int) -> None:
        """Rewind the generator of `row` to its first unused sample."""
        unused_count = BLOCK_SIZE - self._block_offsets.item(row)
        if unused_count:
            bit_generator = self._get_rng(row).bit_generator
            old_state = bit_generator.state
            bit_generator.advance(-unused_count)
            if old_state["uinteger"] or old_state["has_uint32"]:  # `advance` clears both.
                bit_generator.state = old_state | {"state": bit_generator.state["state"]}
            self._block_offsets[row] = BLOCK_SIZE

    def seed(self, row: int, seed: int) -> None:
        super().seed(row, seed)
        self._block_offsets[row] = BLOCK_SIZE

    def get_state(self, row: int) -> tuple[Any, ...]:
        self._discard_block(row)
        return super().get_state(row)

    def set_state(self, rows: np.ndarray, state: tuple[Any, ...]) -> None:
        super().set_state(rows, state)
        self._block_offsets[rows] = BLOCK_SIZE

    def _seed_rng(self, rng: Any, seed: int) -> Any:
        return seeding.np_random(seed)[0]

    def export_state(self, rng: Any) -> tuple[Any, ...]:
        bit_generator = rng.bit_generator
        state = bit_generator.state
        return bit_generator.seed_seq.entropy, *state["state"].values(), state["has_uint32"], state["uinteger"]

    def load_state(self, rng: Any, state: tuple[Any, ...]) -> Any:
        seed, position, increment, has_uint32, cached_uint32 = state
        if rng is None or rng.bit_generator.seed_seq.entropy != seed:
            rng = self._seed_rng(None, seed)
        rng.bit_generator.state = {
            "bit_generator": "PCG64",
            "state": {"state": position, "inc": increment},
            "has_uint32": has_uint32,
            "uinteger": cached_uint32,
        }
        return rng

    def is_valid_state(self, state: Any) -> bool:
        return type(state) is tuple and len(state) == 5 and all(type(value) is int and value >= 0 for value in state)


class RandomStateRngs(PerEnvRngs):
    """`RandomState`s, as in dm_control. A state is the Mersenne Twister's key and position, and the cached Gaussian."""

    KEY_LENGTH = 624

    def _seed_rng(self, rng: Any, seed: int) -> Any:
        if rng is None:
            rng = np.random.RandomState(0)
        rng.seed(seed % 2**32)
        return rng

    def export_state(self, rng: Any) -> tuple[Any, ...]:
        _, key, *other_fields = rng.get_state()
        return key.tobytes(), *other_fields

    def load_state(self, rng: Any, state: tuple[Any, ...]) -> Any:
        if rng is None:
            rng = np.random.RandomState(0)
        key = np.frombuffer(state[0], np.uint32).tolist()  # `set_state` reads a list faster than an array.
        rng.set_state(("MT19937", key, *state[1:]))
        return rng

    def is_valid_state(self, state: Any) -> bool:
        if type(state) is not tuple or list(map(type, state)) != [bytes, int, int, float]:
            return False
        return len(state[0]) == 4 * self.KEY_LENGTH and 0 <= state[1] <= self.KEY_LENGTH
