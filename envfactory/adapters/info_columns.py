"""Numeric info entries as arrays whose keys, shapes and dtypes are the same at every step."""

import logging
from collections.abc import Iterable
from typing import Any

import numpy as np

from envfactory.utils import trees
from envfactory.utils.trees import Tree
from envfactory.vector.env import FactoryVectorEnv
from envfactory.vector.info_probe import collect_sample_infos

logger = logging.getLogger("envfactory")

_EXCLUDED_KEYS = ("episode", "final_obs", "final_info", "rollout", "restarted")


class InfoColumns:
    """Reads the same entries from every vector info. An env that lacks an entry gets zeros.

    Args:
        envs: The vector env. Unless `keys` is empty, a temporary copy of each of its tasks shows the entries.
        keys: The dotted names of the entries. None selects all numeric ones, and those in `log_info`. An entry that
            the copy does not report is taken to be one float.

    Attributes:
        templates: For each entry, an array of zeros with the shape and dtype of one env's value, in nested dicts.
    """

    def __init__(self, envs: FactoryVectorEnv, keys: Iterable[str] | None) -> None:
        names = list(envs.logged_info_keys) if keys is None else _check_keys(keys)
        found_templates: dict[str, Any] = {}
        if keys is None or names:
            for info in _collect_infos(envs):
                _add_templates(found_templates, {key: info[key] for key in info if key not in _EXCLUDED_KEYS})
        self.templates: dict[str, Any] = dict(found_templates) if keys is None else {}
        for name in names:
            _copy_template(found_templates, self.templates, name)
        self._reported_keys: set[str] = set()

    def read_info(self, info: dict[str, Any], row_count: int) -> Tree:
        """Return the entries that belong to the observations of a reset or a step."""
        return self._read_columns(self.templates, info, row_count)

    def read_step_info(self, info: dict[str, Any], row_count: int) -> tuple[Tree, Tree]:
        """Return the entries of the step itself, and those of `read_info`. They differ after a same-step reset."""
        columns = self.read_info(info, row_count)
        if not self.templates or "final_info" not in info:
            return columns, columns
        rows = info["_final_info"].nonzero()[0]
        step_columns = trees.copy_leaves(columns)
        trees.put_rows(step_columns, rows, trees.take_rows(self.read_info(info["final_info"], row_count), rows))
        return step_columns, columns

    def _read_columns(self, templates: dict[str, Any], info: dict[str, Any], row_count: int) -> Tree:
        columns = {}
        for key, template in templates.items():
            values: Any = info.get(key)
            if type(template) is dict:
                columns[key] = self._read_columns(template, values if type(values) is dict else {}, row_count)
                continue
            mask = info.get(f"_{key}")
            shape = (row_count, *template.shape)
            is_complete = type(values) is np.ndarray and mask is not None and 0 not in mask.tobytes()
            if is_complete and values.dtype == template.dtype and values.shape == shape:
                columns[key] = values
                continue
            columns[key] = np.zeros(shape, template.dtype)
            if values is not None and mask is not None:
                self._assign_values(key, columns[key], mask, values)
        return columns

    def _assign_values(self, key: str, column: np.ndarray, mask: np.ndarray, values: Any) -> None:
        if not trees.any_true(mask):
            return
        try:
            values = np.array(values[mask].tolist()) if values.dtype == object else values[mask]
            with np.errstate(all="ignore"):
                cast_values = values.astype(column.dtype)
            if values.shape[1:] == column.shape[1:] and (column.dtype.kind == "f" or (cast_values == values).all()):
                column[mask] = cast_values
                return
        except (AttributeError, TypeError, ValueError):  # It is a dict, or holds objects that are not numbers.
            pass
        if key not in self._reported_keys:
            self._reported_keys.add(key)
            logger.warning(
                "info[%r] was %s with shape %s at first, and a later value does not fit that, so the adapter returns "
                "zeros for it. Give it a constant type and shape in the env, or omit it from info_keys.",
                key,
                column.dtype,
                column.shape[1:],
            )


def _check_keys(keys: Any) -> list[str]:
    names = list(keys) if isinstance(keys, Iterable) and not isinstance(keys, str) else [None]
    if not all(isinstance(name, str) for name in names):
        raise TypeError(f"info_keys must be a list of info keys, such as ['success'], or None, not {keys!r}.")
    return names  # type: ignore[return-value]


def _collect_infos(envs: FactoryVectorEnv) -> list[dict[str, Any]]:
    try:
        return collect_sample_infos(envs)
    except Exception as error:  # Some envs can be built only once, and the adapter works without their infos.
        logger.warning(
            "The adapter could not run a second env to find the info entries, so it returns only those that info_keys "
            "or log_info names, as floats. With info_keys=[] it does not try. %s",
            error,
        )
        return []


def _add_templates(templates: dict[str, Any], info: dict[str, Any]) -> None:
    """Add the numeric entries of a vector info to `templates`, and widen the dtypes of those that it has."""
    for key, values in info.items():
        if not isinstance(key, str) or f"_{key}" not in info:
            continue
        template = templates.get(key)
        if type(values) is dict:
            nested_templates = template if type(template) is dict else {}
            _add_templates(nested_templates, values)
            if nested_templates:
                templates[key] = nested_templates
        elif values.dtype.kind in "biuf":
            # A Python int, such as an initial 0, is often followed by floats.
            dtype = np.float64 if values.dtype == np.int64 and values.ndim == 1 else values.dtype
            if isinstance(template, np.ndarray):
                dtype = np.result_type(dtype, template.dtype)
            templates[key] = np.zeros(values.shape[1:], dtype)


def _copy_template(source: dict[str, Any], target: dict[str, Any], name: str) -> None:
    """Copy the entry with the dotted `name`, or add a scalar if `source` lacks it."""
    if name in source or "." not in name:
        target.setdefault(name, source.get(name, np.zeros(())))
        return
    key, remainder = name.split(".", 1)
    if type(source.get(key, {})) is dict and type(target.setdefault(key, {})) is dict:
        _copy_template(source.get(key, {}), target[key], remainder)
