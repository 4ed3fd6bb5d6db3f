"""The info that goes with each sub-environment's latest observation, which `restore` returns with it."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from envfactory.serialization import pickling
from envfactory.utils import infos, trees
from envfactory.utils.copying import copy_for_env
from envfactory.utils.infos import InfoBlock

_SCALAR_TYPES = frozenset({bool, int, float, str, np.bool_, np.int32, np.int64, np.float32, np.float64})


@dataclass(slots=True)
class _PartialResult:
    rows: np.ndarray
    blocks: Sequence[InfoBlock]
    """Their indices refer to `rows`."""


class LatestInfos:
    """Keeps references to the infos of the latest results. A row's info is extracted only when it is saved."""

    def __init__(self, row_count: int) -> None:
        self._row_count = row_count
        self._full_result: Sequence[InfoBlock] = ()
        self._partial_results: np.ndarray | None = None
        """For each row, the result of only some rows that has replaced `_full_result`, or None."""

    def record(self, rows: np.ndarray, blocks: Sequence[InfoBlock]) -> None:
        """Replace the infos of `rows`, which are ascending, by `blocks`."""
        if len(rows) == self._row_count:
            self._full_result = blocks
            self._partial_results = None
            return
        if self._partial_results is None:
            self._partial_results = np.full(self._row_count, None)
        self._partial_results[rows] = _PartialResult(rows, blocks)

    def get_info(self, row: int) -> dict[Any, Any]:
        """Return a copy of one row's info, without the entries that cannot be pickled."""
        result = None if self._partial_results is None else self._partial_results[row]
        blocks = self._full_result if result is None else result.blocks
        index = row if result is None else int(result.rows.searchsorted(row))
        entries: dict[Any, Any] = {}
        for block in blocks:
            position = _find_position(block.rows, index)
            if position is not None:
                entries |= (
                    trees.take_rows(block.info, position) if isinstance(block.info, dict) else block.info[position]
                )
        entries.pop(infos.RESTARTED_PLACEHOLDER_KEY, None)
        if _SCALAR_TYPES.issuperset(map(type, entries.values())):
            return entries
        return {key: copy_for_env(value) for key, value in entries.items() if _is_picklable(value)}


def _find_position(indices: slice | np.ndarray, index: int) -> int | None:
    if isinstance(indices, slice):
        return index - indices.start if indices.start <= index < indices.stop else None
    positions = np.flatnonzero(indices == index)
    return positions.item() if len(positions) else None


def _is_picklable(value: Any) -> bool:
    if type(value) in _SCALAR_TYPES or (type(value) is np.ndarray and not value.dtype.hasobject):
        return True
    try:
        pickling.dumps(value)
    except Exception:  # __reduce__ may raise any type
        return False
    return True
