"""Detects the results that MuJoCo Warp gets wrong without stopping: overflows, and values that are not finite."""

from collections.abc import Mapping
from typing import NoReturn

import numpy as np
import torch

from envfactory.core.errors import RowError
from envfactory.tasks.warp.model import mjw
from envfactory.utils import trees
from envfactory.utils.trees import Tree

CHECKED_FIELDS = ("qpos", "qvel")
ACTION_NAME = "the action"
UNSTABLE_FLAG = int(mjw.OverflowType.BADQACC)
_ITERATION_LIMITS = mjw.OverflowType.ITERATIONS | mjw.OverflowType.LS_ITERATIONS
_PROBLEM_FLAGS = int(mjw.OverflowType.ALL & ~_ITERATION_LIMITS)
"""As in MuJoCo, a solver that stops at the model's iteration limit is no error."""
_UNSTABLE_HINT = 'Limit the actions and forces, lower the model\'s timestep, or use integrator="implicitfast".'
_HINT_BY_FLAG = {
    mjw.OverflowType.CONTACT_MATCH: 'Add <numeric name="contact_sensor_maxmatch" data="256"/> to the model.',
    mjw.OverflowType.HFIELD: "Lower the resolution of the height field, or use smaller geoms.",
    mjw.OverflowType.EPA_HORIZON: "Use meshes with fewer vertices.",
}


def compute_checksums(state: Mapping[str, torch.Tensor], results: Tree) -> torch.Tensor:
    """Return each env's sum of `CHECKED_FIELDS` and the floats in `results`."""
    leaves = [*map(state.__getitem__, CHECKED_FIELDS), *trees.iterate_leaves(results)]
    columns = [leaf.reshape(len(leaf), -1) for leaf in leaves if leaf.is_floating_point() and leaf.numel()]
    return torch.cat(columns, 1).sum(1, dtype=torch.float64)


def combine_flags(overflow_flags: np.ndarray) -> int:
    """Return the flags that are set in any env, and mean a wrong result."""
    return int(np.bitwise_or.reduce(overflow_flags)) & _PROBLEM_FLAGS


def find_invalid_row(rows: np.ndarray, checksums: np.ndarray, overflow_flags: np.ndarray) -> int | None:
    """Return the first of `rows` whose results are wrong. The arrays have all envs."""
    is_invalid = ~np.isfinite(checksums[rows]) | (overflow_flags[rows] & _PROBLEM_FLAGS != 0)
    return rows.item(is_invalid.argmax()) if trees.any_true(is_invalid) else None


def raise_row_error(row: int, flags: int, tensors: Mapping[str, Tree]) -> NoReturn:
    """Raise RowError with the cause: the first of `tensors` that is not finite in `row`, or else one of `flags`."""
    raise RowError(row) from _make_error(row, flags & _PROBLEM_FLAGS, tensors)


def _make_error(row: int, flags: int, tensors: Mapping[str, Tree]) -> Exception:
    names = [
        name
        for name, tree in tensors.items()
        if not all(leaf[row].isfinite().all() for leaf in trees.iterate_leaves(tree))
    ]
    if flags & UNSTABLE_FLAG and ACTION_NAME not in names:
        names.insert(0, "data.qacc")
    if not names:
        overflow = next(overflow for overflow in mjw.OverflowType if overflow & flags)
        hint = _HINT_BY_FLAG.get(overflow, "Simplify the model, or omit engine.")
        return RuntimeError(f"MuJoCo Warp reports an overflow of the type {overflow.name}, which lost contacts. {hint}")
    if names[0].startswith("data."):
        return FloatingPointError(
            f"The simulation is unstable: {names[0]} has a NaN, infinite or huge value. {_UNSTABLE_HINT}"
        )
    return FloatingPointError(f"There is a NaN or an infinite value in {names[0]}, which must be finite in float32.")
