"""The spaces of a user's task, and the checks of what its methods return."""

import reprlib
from collections.abc import Mapping
from typing import Any

import mujoco
import numpy as np
from gymnasium import Space, spaces

from envfactory.core.errors import OptionError
from envfactory.utils import tensors, trees
from envfactory.utils.trees import Tree
from envfactory.utils.user_outputs import check_output


def make_action_space(model: mujoco.MjModel, task_name: str) -> spaces.Box:
    """Return a float32 Box with the bounds of `ctrlrange`. An actuator without one is unbounded."""
    if not model.nu:
        raise OptionError(f"The model of {task_name} has no actuators. Add one, or set action_space and apply_action.")
    low, high = model.actuator_ctrlrange.astype(np.float32).T
    has_range = low < high
    infinity = np.float32(np.inf)
    return spaces.Box(np.where(has_range, low, -infinity), np.where(has_range, high, infinity))


def infer_observation_space(obs: Any) -> Space:
    """Return an unbounded space for each array of `obs`, which `check_arrays` has returned."""
    return trees.tree_to_space(trees.map_leaves(_infer_box, obs))


def _infer_box(array: np.ndarray) -> spaces.Box:
    dtype: Any = array.dtype
    if dtype.kind == "f":
        return spaces.Box(-np.inf, np.inf, array.shape[1:], dtype)
    if dtype.kind == "b":
        return spaces.Box(0, 1, array.shape[1:], dtype)
    return spaces.Box(np.iinfo(dtype).min, np.iinfo(dtype).max, array.shape[1:], dtype)


def check_arrays(value: Any, label: str, row_count: int, device: Any = None) -> Tree:
    """Return copies of an array, or of nested dicts of arrays, that may have any shape after the env axis.

    With `device`, they are tensors, and floats are float32.
    """
    if isinstance(value, Mapping):
        return {key: check_arrays(item, f"{label}[{key!r}]", row_count, device) for key, item in value.items()}
    if isinstance(value, np.ndarray | np.generic | int | float):
        value = np.asarray(value)
        dtype = value.dtype if value.dtype.kind in "biuf" else np.dtype(np.float64)
    elif device is not None and tensors.is_tensor(value):
        dtype = tensors.to_numpy_dtype(value.dtype)
    else:
        raise ValueError(f"{label} must return an array with one row per env, but returned {reprlib.repr(value)}.")
    if device is not None and dtype.kind == "f":
        dtype = np.dtype(np.float32)
    return check_output(value, label, (row_count, *value.shape[1:]), dtype, device)


def check_info(value: Any, label: str, row_count: int, device: Any = None) -> dict[str, Any]:
    if not isinstance(value, dict):
        raise ValueError(f"{label} must return a dict of arrays, but returned {reprlib.repr(value)}.")
    return check_arrays(value, label, row_count, device)


def check_observation(value: Any, label: str, row_count: int, space_tree: Tree, device: Any = None) -> Tree:
    """Return copies of the arrays of `value`, in the dtypes of `space_tree`, which is from `trees.space_to_tree`."""
    if isinstance(space_tree, dict):
        if not isinstance(value, Mapping) or value.keys() != space_tree.keys():
            actual = f"the keys {list(value)}" if isinstance(value, Mapping) else reprlib.repr(value)
            raise ValueError(f"{label} must return a dict with the keys {list(space_tree)}, but returned {actual}.")
        return {
            key: check_observation(value[key], f"{label}[{key!r}]", row_count, subtree, device)
            for key, subtree in space_tree.items()
        }
    return check_output(value, label, (row_count, *space_tree.shape), space_tree.dtype, device)


def check_observation_space(space: Space, task_name: str) -> None:
    """Raise OptionError unless `space` is a space of arrays, or a Dict of such spaces."""
    if isinstance(space, spaces.Dict):
        for subspace in space.values():
            check_observation_space(subspace, task_name)
    elif space.shape is None:
        raise OptionError(f"{task_name}.observation_space must be a space of arrays or a Dict of them, not {space}.")
