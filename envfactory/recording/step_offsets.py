"""Tracks the difference between the steps taken and the summed lengths of logged episodes."""

from collections.abc import Iterable, Sequence

import numpy as np

from envfactory.core.episodes import Episode


class StepOffsets:
    """Accumulates that difference for each of `ranks`.

    An episode that `reset` or `set_state` interrupts has steps and no log row. An episode that `set_state` starts has
    a length that includes the state's steps, which were not taken in it.

    Attributes:
        is_active: False while `pop_offsets` would return nothing, so that callers can skip it.
    """

    def __init__(self, ranks: range) -> None:
        self.is_active = False
        self._first_rank = ranks.start
        self._offsets = np.zeros(len(ranks), np.int64)
        # The length that each env's current episode had when `set_state` started it.
        self._initial_lengths = np.zeros(len(ranks), np.int64)

    def replace_episodes(self, ranks: np.ndarray, lengths: np.ndarray, new_length: int) -> None:
        """Record that the episodes of `ranks`, which have `lengths`, are replaced by ones of `new_length`."""
        indices = ranks - self._first_rank
        self._offsets[indices] += lengths - self._initial_lengths[indices]
        self._initial_lengths[indices] = new_length
        self.is_active = True

    def pop_offsets(self, finished_episodes: Iterable[Episode]) -> dict[int, int]:
        """Return and clear the offsets by rank, including those that `finished_episodes` need."""
        for episode in finished_episodes:
            index = episode.rank - self._first_rank
            self._offsets[index] -= self._initial_lengths[index]
            self._initial_lengths[index] = 0
        indices = self._offsets.nonzero()[0]
        offsets = dict(zip((indices + self._first_rank).tolist(), self._offsets[indices].tolist(), strict=True))
        self._offsets.fill(0)
        self.is_active = bool(np.count_nonzero(self._initial_lengths))
        return offsets

    def get_state(self) -> list[list[int]]:
        """Return the nonzero initial lengths as pairs of rank and length. Call `pop_offsets` first."""
        indices = self._initial_lengths.nonzero()[0]
        return np.column_stack([indices + self._first_rank, self._initial_lengths[indices]]).tolist()

    def set_state(self, state: Iterable[Sequence[int]], ranks: range) -> None:
        """Return `ranks` to a result of `get_state`."""
        indices = slice(ranks.start - self._first_rank, ranks.stop - self._first_rank)
        self._offsets[indices] = 0
        self._initial_lengths[indices] = 0
        for rank, length in state:
            if rank in ranks:
                self._initial_lengths[rank - self._first_rank] = length
                self.is_active = True
