"""Applies `reset_options` to every reset."""

import enum
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from envfactory.core.batch import Batch, Start
from envfactory.utils import trees
from envfactory.utils.copying import copy_for_env

_STATELESS_TYPES = (type(None), int, float, complex, str, bytes, range, type, enum.Enum, np.generic)


class Resetter:
    """Resets envs with their options. Every new episode starts here, so that automatic resets get the options too.

    Each reset gets a copy of the containers and arrays in the options. Any other object, such as a space that goals are
    sampled from, is copied once per env, so that its state continues from reset to reset whatever the sharding.
    """

    def __init__(self, batch: Batch, env_count: int) -> None:
        self.reset_batch = batch.reset
        """Resets envs that have the same options. `randomize` replaces it."""
        self._options = np.full(env_count, None)
        self.has_options = False
        self.before_hooks: list[Callable[[np.ndarray, Sequence[int | None] | None], None]] = []

    def set_options(self, rows: np.ndarray, options: np.ndarray) -> None:
        """Replace the options of `rows`. `options` is an object array with a dict or None for each."""
        for value, positions in trees.group_by_identity(options):
            if _contains_objects(value):
                for row in rows[positions].tolist():
                    self._options[row] = copy_for_env(value)
            else:
                self._options[rows[positions]] = value  # Envs that share a dict are reset in one call.
        self.has_options = any(self._options)

    def get_stateful_options(self, row: int) -> dict[str, Any] | None:
        """Return the env's options if they hold objects, which resets may have changed."""
        return self._options[row] if _contains_objects(self._options[row]) else None

    def adopt_options(self, row: int, options: dict[str, Any]) -> None:
        """Replace an env's options by restored ones, without a copy, since the env may hold the same objects."""
        self._options[row] = options

    def reset(self, rows: np.ndarray, seeds: Sequence[int | None] | None, overrides: dict[str, Any] | None) -> Start:
        """Reset `rows`. `overrides` are the options of this call, which take precedence over each env's."""
        for before_reset in self.before_hooks:
            before_reset(rows, seeds)
        needs_copies = overrides is not None and _contains_objects(overrides)
        if not self.has_options and not needs_copies:
            return self.reset_batch(rows, seeds, overrides)
        if needs_copies:
            groups = [(self._options[row], np.array([position])) for position, row in enumerate(rows.tolist())]
        else:
            groups = trees.group_by_identity(self._options[rows])
        starts = []
        for env_options, positions in groups:
            group_overrides = copy_for_env(overrides) if needs_copies else overrides
            options = trees.copy_tree((env_options or {}) | (group_overrides or {})) or None
            group_seeds = [seeds[position] for position in positions] if seeds else None
            starts.append((positions, self.reset_batch(rows[positions], group_seeds, options)))
        return merge_starts(starts)


def _contains_objects(value: Any) -> bool:
    """Return whether `value` has a mutable part that `trees.copy_tree` does not copy."""
    if type(value) is dict:
        return any(map(_contains_objects, value.values()))
    if type(value) in (list, tuple, set):
        return any(map(_contains_objects, value))
    if isinstance(value, np.ndarray):
        return value.dtype.hasobject
    return not isinstance(value, _STATELESS_TYPES)


def merge_starts(starts: Sequence[tuple[np.ndarray, Start]]) -> Start:
    """Merge the observations and infos of several resets. Each comes with the positions of its rows in the result."""
    if len(starts) == 1:
        return starts[0][1]
    order = np.concatenate([positions for positions, _ in starts]).argsort()
    env_infos: list[Any] = []
    for positions, start in starts:
        env_infos.extend(trees.unstack_tree(start.info, len(positions)) if isinstance(start.info, dict) else start.info)
    info = [env_infos[index] for index in order.tolist()]
    observations = [start.obs for _, start in starts]
    if observations[0] is None:
        return Start(None, info)
    return Start(trees.map_leaves(lambda *leaves: np.concatenate(leaves)[order], *observations), info)
