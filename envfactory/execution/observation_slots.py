"""Returns large observations to the user without a copy in the main process, where it could not overlap any step.

Each worker copies its rows into a slot in shared memory, and the user gets arrays that are backed by that slot. The
slot is used again only after those arrays, and all views of them, have been garbage collected.
"""

import os
import weakref
from collections.abc import Sequence

import numpy as np

from envfactory.utils import trees
from envfactory.utils.trees import Tree

SLOT_COUNT = 3
"""A training loop keeps one or two observations. If it keeps more, the main process copies the further ones."""
MIN_OBSERVATION_BYTES = 500_000
"""The size of all envs' observations below which a copy is too fast to matter."""


class ObservationSlots:
    """Tracks which of `slots`, which are trees of arrays in shared memory, the user still refers to."""

    def __init__(self, slots: Sequence[Tree]) -> None:
        self._slots = slots
        self._references: dict[int, list[weakref.ref[np.ndarray]]] = {index: [] for index in range(len(slots))}
        """By slot index, the arrays that were last returned. A slot that has been retired has no entry."""
        _instances.add(self)

    def find_free_slot(self) -> int | None:
        """Return the index of a slot that may be overwritten, or None."""
        return next((index for index in list(self._references) if not self._is_used(index)), None)

    def export_slot(self, index: int) -> Tree:
        """Return new arrays that are backed by the slot."""
        references = []

        def export_leaf(leaf: np.ndarray) -> np.ndarray:
            base = np.frombuffer(leaf.data, leaf.dtype)  # NumPy makes this the base of all views of the result.
            references.append(weakref.ref(base))
            return base.reshape(leaf.shape)

        obs = trees.map_leaves(export_leaf, self._slots[index])
        self._references[index] = references
        return obs

    def _is_used(self, index: int) -> bool:
        references = self._references.get(index)
        return references is None or any(reference() is not None for reference in references)

    def retire_used_slots(self) -> None:
        """Never overwrite the slots that are in use, since a forked process keeps its references to them."""
        for index in list(self._references):
            if self._is_used(index):
                self._references.pop(index, None)


_instances: weakref.WeakSet[ObservationSlots] = weakref.WeakSet()


def _retire_slots_before_fork() -> None:
    for slots in list(_instances):
        slots.retire_used_slots()


os.register_at_fork(before=_retire_slots_before_fork)
