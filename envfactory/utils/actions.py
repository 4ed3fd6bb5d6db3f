"""Validates batches of actions, so that no invalid action reaches native code.

In each function, `name` is the expression that error messages use for the checked value, such as `actions['arm']`.
"""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np
from gymnasium import Space, spaces

from envfactory.utils import tensors, trees
from envfactory.utils.containers import is_sequence
from envfactory.utils.trees import Tree

ActionChecker = Callable[[Any, int], Tree]
"""Takes a batch of actions and its expected number of rows, and returns a validated copy."""


class _ScalarActionsError(TypeError, ValueError):
    """A scalar was passed instead of a batch of actions. Gymnasium raises a `TypeError` in this case."""


def make_action_checker(space: Space, name: str = "actions", device: str | None = None) -> ActionChecker:
    """Return the checker for batches of actions from `space`. With `device`, it returns tensors there."""
    if isinstance(space, spaces.Dict):
        checkers = {key: make_action_checker(subspace, f"{name}[{key!r}]", device) for key, subspace in space.items()}
        return _make_dict_checker(checkers, name)
    if isinstance(space, spaces.Tuple):
        item_checkers = [
            make_action_checker(item, f"{name}[{index}]", device) for index, item in enumerate(space.spaces)
        ]
        return _make_tuple_checker(item_checkers, name)
    if device is not None:
        return _make_tensor_checker(space, name, device)
    if isinstance(space, spaces.Box) and space.low.dtype.kind == "f":
        return _make_float_checker(space, name)
    if isinstance(space, spaces.Box):
        return _make_integer_checker(space, space.low, space.high, name)
    if isinstance(space, spaces.Discrete):
        return _make_discrete_checker(space, name)
    if isinstance(space, spaces.MultiDiscrete):
        return _make_integer_checker(space, space.start, space.start + space.nvec - 1, name)
    if isinstance(space, spaces.MultiBinary):
        return _make_integer_checker(space, 0, 1, name)
    return _make_object_checker(space, name)


def _make_tensor_checker(space: Any, name: str, device: str) -> ActionChecker:
    """A float tensor stays on its device, so the batch has to check that it is finite. Others visit the host."""
    check_array = make_action_checker(space, name)
    is_float = space.dtype.kind == "f"
    dtype = tensors.to_torch_dtype(np.float32 if is_float else space.dtype)

    def check_actions(actions: Any, row_count: int) -> Tree:
        if is_float and tensors.is_tensor(actions) and actions.shape == (row_count, *space.shape):
            return actions.detach().to(device, dtype, copy=True)
        return tensors.upload_array(check_array(tensors.download_array(actions), row_count), device).to(dtype)

    return check_actions


def _make_dict_checker(checkers: dict[str, ActionChecker], name: str) -> ActionChecker:
    def check_actions(actions: Any, row_count: int) -> Tree:
        if not isinstance(actions, Mapping) or actions.keys() != checkers.keys():
            raise ValueError(f"{name} must be a dict with the keys {list(checkers)}, each with an entry per env.")
        return {key: checker(actions[key], row_count) for key, checker in checkers.items()}

    return check_actions


def _make_tuple_checker(checkers: list[ActionChecker], name: str) -> ActionChecker:
    def check_actions(actions: Any, row_count: int) -> Tree:
        if not is_sequence(actions) or len(actions) != len(checkers):
            raise ValueError(f"{name} must be a tuple of {len(checkers)} items, each with an entry per env.")
        return tuple(checker(item, row_count) for checker, item in zip(checkers, actions, strict=True))

    return check_actions


def _make_object_checker(space: Space, name: str) -> ActionChecker:
    is_builtin_space = type(space).__module__.startswith("gymnasium.")  # A custom space's `contains` may be a stub.

    def check_actions(actions: Any, row_count: int) -> Tree:
        if not isinstance(actions, Sequence | np.ndarray) or len(actions) != row_count:
            raise ValueError(f"{name} must be a sequence of {row_count} actions, one per env.")
        if is_builtin_space and not all(map(space.contains, actions)):
            raise ValueError(f"{name} must be in {space}.")
        return trees.make_object_array(list(actions))

    return check_actions


def _copy_numeric_array(actions: Any, shape: tuple[int, ...], name: str) -> np.ndarray:
    array = np.asarray(actions).copy()
    if array.dtype.kind not in "biuf":
        raise TypeError(f"{name} must be an array of numbers, not {actions!r}.")
    if array.shape != shape:
        error_type = ValueError if array.ndim else _ScalarActionsError
        raise error_type(f"{name} must have shape {shape}, one row per env stepped, not {array.shape}.")
    return array


def _make_float_checker(space: Any, name: str) -> ActionChecker:
    shape = space.shape
    dtype = space.low.dtype
    max_value = np.array(np.finfo(dtype).max)

    def check_actions(actions: Any, row_count: int) -> Tree:
        # As in Gymnasium's vector envs, floats keep their precision and are not clipped.
        array = _copy_numeric_array(actions, (row_count, *shape), name)
        if array.dtype.kind != "f":
            array = array.astype(dtype)
        is_finite = np.isfinite(array) if array.itemsize <= dtype.itemsize else abs(array) <= max_value
        if 0 in is_finite.tobytes():  # Faster than `not is_finite.all()`.
            raise ValueError(f"{name} must be finite in {dtype}, but row {np.argwhere(~is_finite)[0, 0]} is not.")
        return array

    return check_actions


def _make_discrete_checker(space: Any, name: str) -> ActionChecker:
    low = space.start
    high = space.start + space.n - 1
    dtype = space.dtype
    unsigned_dtype = np.dtype(f"u{dtype.itemsize}")
    valid_actions = frozenset(range(space.start, space.start + min(space.n, 1024)))
    check_integers = _make_integer_checker(space, low, high, name)

    def check_actions(actions: Any, row_count: int) -> Tree:
        # Two fast paths accept the common inputs. `check_integers` handles all others, and raises the errors.
        if type(actions) is np.ndarray and actions.dtype == dtype and actions.shape == (row_count,):
            if row_count < 64 and valid_actions.issuperset(actions.tolist()):
                return actions.copy()
            # In the unsigned view, a negative action exceeds `high`.
            if low == 0 and np.maximum.reduce(actions.view(unsigned_dtype)) <= high:
                return actions.copy()
        return check_integers(actions, row_count)

    return check_actions


def _make_integer_checker(space: Any, low: Any, high: Any, name: str) -> ActionChecker:
    shape = space.shape
    dtype = space.dtype
    low = np.asarray(low)
    high = np.asarray(high)

    def check_actions(actions: Any, row_count: int) -> Tree:
        array = _copy_numeric_array(actions, (row_count, *shape), name)
        is_invalid = (array < low) | (array > high)
        if array.dtype.kind == "f":
            is_invalid |= array != np.floor(array)
        if np.count_nonzero(is_invalid):
            row = np.argwhere(is_invalid)[0, 0]
            raise ValueError(f"{name} must be integers in {space}, but row {row} is {array[row]}.")
        return array if array.dtype == dtype else array.astype(dtype)

    return check_actions
