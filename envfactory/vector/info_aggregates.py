"""Reads the entries that `log_info` names from vector infos, and aggregates them over episodes."""

from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

_add_without_warnings = np.errstate(invalid="ignore", over="ignore")(np.add)  # Infinite values are valid.
REDUCTIONS: dict[str, tuple[Callable[..., np.ndarray], float]] = {
    "max": (np.maximum, -np.inf),
    "min": (np.minimum, np.inf),
    "sum": (_add_without_warnings, 0.0),
    "mean": (_add_without_warnings, 0.0),
}
"""The binary operation and its identity element, for each aggregate except "last", which needs no state."""
NUMERIC_KINDS = "biuf"


class InfoAggregate:
    """The running aggregate of one info entry over the current episode of each env.

    Args:
        name: The info key. Dots separate the keys of nested infos.
        aggregate: A key of `REDUCTIONS`.
        num_envs: The number of sub-environments.
    """

    def __init__(self, name: str, aggregate: str, num_envs: int) -> None:
        self._name = name
        self._mask_name = f"_{name}"
        self._aggregate = aggregate
        self._reduce, self._identity = REDUCTIONS[aggregate]
        self._values = np.full(num_envs, self._identity)
        self._counts = np.zeros(num_envs, np.int64)
        # True where the episode continues from a state that lacks this aggregate.
        self._is_incomplete = np.zeros(num_envs, bool)

    def update(self, env_ids: np.ndarray | None, info: Mapping[Any, Any], selected: np.ndarray | None) -> None:
        """Add the `selected` rows of a vector info, or all rows for None.

        The rows belong to `env_ids`, or to all envs for None.
        """
        if env_ids is None and self._update_from_column(info, selected):
            return
        if selected is None:
            selected = np.ones(len(self._values if env_ids is None else env_ids), bool)
        values, has_value = read_numbers(info, self._name, selected)
        rows = has_value.nonzero()[0]
        updated_ids = rows if env_ids is None else env_ids[rows]
        self._values[updated_ids] = self._reduce(self._values[updated_ids], values[rows])
        self._counts[updated_ids] += 1

    def _update_from_column(self, info: Mapping[Any, Any], selected: np.ndarray | None) -> bool:
        """Update all envs if the entry is a plain column of numbers, which is faster. Return whether it is one."""
        column = info.get(self._name)
        has_value = info.get(self._mask_name)
        if type(column) is not np.ndarray or column.ndim != 1 or column.dtype.kind not in NUMERIC_KINDS:
            return False
        if has_value is None or ("." in self._name and 0 in has_value.tobytes()):  # Other rows may have it nested.
            return False
        if selected is not None:
            has_value = has_value & selected
        self._reduce(self._values, column, out=self._values, where=has_value)
        self._counts += has_value
        return True

    def get_results(self, env_ids: np.ndarray | None, selected: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Return the aggregates of the `selected` rows and their mask, in the format of `read_numbers`."""
        index = slice(None) if env_ids is None else env_ids
        counts = self._counts[index]
        values = self._values[index]
        if self._aggregate == "mean":
            values = values / np.maximum(counts, 1)
        has_value = selected & (counts > 0) & ~self._is_incomplete[index]
        return np.where(has_value, values, np.where(selected, np.nan, 0.0)), has_value

    def reset(self, env_ids: Any) -> None:
        """Begin a new episode in `env_ids`, which may be any NumPy index."""
        self._values[env_ids] = self._identity
        self._counts[env_ids] = 0
        self._is_incomplete[env_ids] = False

    def get_state(self, env_id: int) -> dict[str, Any] | None:
        """Return one env's state as plain data, or None if its aggregate is incomplete."""
        if self._is_incomplete[env_id]:
            return None
        return {"aggregate": self._aggregate, "value": self._values.item(env_id), "count": self._counts.item(env_id)}

    def set_state(self, env_ids: np.ndarray, state: Mapping[str, Any] | None, episode_length: int) -> None:
        """Continue from `state`. If it is None or of another aggregate, an episode in progress gets no value."""
        self.reset(env_ids)
        if state is not None and state["aggregate"] == self._aggregate:
            self._values[env_ids] = state["value"]
            self._counts[env_ids] = state["count"]
        else:
            self._is_incomplete[env_ids] = episode_length > 0


def read_numbers(info: Mapping[Any, Any], name: str, selected: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Read one entry of a vector info as floats.

    Args:
        info: A vector info.
        name: A key, or a dotted path through nested infos. A key that contains dots takes precedence over a path.
        selected: A mask of the rows to read.

    Returns:
        The values, and a mask of the selected rows that hold a single number. The other selected rows are NaN, and
        unselected rows are 0.
    """
    values = np.where(selected, np.nan, 0.0)
    has_value = np.zeros(len(selected), bool)
    _read_column(info, name, selected, values, has_value)
    return values, has_value


def _read_column(
    info: Mapping[Any, Any], name: str, selected: np.ndarray, values: np.ndarray, has_value: np.ndarray
) -> None:
    """Fill in `values` and `has_value` for the selected rows that have no value yet."""
    for key, subpath in _split_path(name):
        if key not in info or f"_{key}" not in info:
            continue
        column = info[key]
        mask = selected & info[f"_{key}"] & ~has_value
        if isinstance(column, dict):
            if subpath:
                _read_column(column, subpath, mask, values, has_value)
        elif column.dtype == object:  # The envs returned values of different types or shapes.
            for row in mask.nonzero()[0].tolist():
                number = _find_number(column[row], subpath)
                if number is not None:
                    values[row] = number
                    has_value[row] = True
        elif not subpath and column.dtype.kind in NUMERIC_KINDS and column.size == len(mask):
            np.copyto(values, column.reshape(-1), where=mask)
            has_value |= mask


def _find_number(value: Any, path: str) -> float | None:
    """Return the single number at `path` within one env's info value, or None."""
    if not path:
        while isinstance(value, list | tuple) and len(value) == 1:
            value = value[0]
        if isinstance(value, list | tuple):
            return None
        array = np.asarray(value)
        return array.item() if array.size == 1 and array.dtype.kind in NUMERIC_KINDS else None
    if isinstance(value, Mapping):
        for key, subpath in _split_path(path):
            number = _find_number(value.get(key), subpath)
            if number is not None:
                return number
    return None


def _split_path(path: str) -> list[tuple[str, str]]:
    """Return each way to split a dotted path into a key and the remaining path, longest key first."""
    if "." not in path:
        return [(path, "")]
    parts = path.split(".")
    return [(".".join(parts[:count]), ".".join(parts[count:])) for count in range(len(parts), 0, -1)]
