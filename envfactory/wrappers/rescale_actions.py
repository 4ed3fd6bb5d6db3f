"""The wrapper for `rescale_actions`."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from gymnasium import Space

from envfactory.core.env_spaces import make_unit_space
from envfactory.core.errors import OptionError
from envfactory.utils import trees
from envfactory.utils.array_ops import ArrayConstant, cast_tensor
from envfactory.utils.space_bounds import is_float_box
from envfactory.utils.trees import Tree
from envfactory.wrappers.base import Wrapper


class RescaleActions(Wrapper):
    """Maps the actions of each float Box linearly from [-1, 1] to its bounds. Actions outside [-1, 1] are not clipped.

    Args:
        observation_space: The space of one observation, which is unchanged.
        simulator_spaces: The action space of all envs, or of each env if their bounds differ.

    Attributes:
        action_space: The space of one action before this wrapper.
        changes_actions: False if all bounds are -1 and 1 already.
    """

    def __init__(self, observation_space: Space, simulator_spaces: Sequence[Space]) -> None:
        super().__init__(observation_space)
        leaf_spaces = list(map(trees.space_to_tree, simulator_spaces))
        if not any(map(is_float_box, trees.iterate_leaves(leaf_spaces[0]))):
            raise OptionError(
                f"rescale_actions needs continuous actions, but the action space is {simulator_spaces[0]}. Remove it."
            )
        self.action_space = make_unit_space(simulator_spaces[0])
        self._linear_maps = trees.map_leaves(_create_linear_map, *leaf_spaces)
        self.changes_actions = any(trees.iterate_leaves(self._linear_maps))

    def before_step(self, rows: np.ndarray, actions: Tree) -> Tree:
        def rescale_leaf(linear_map: _LinearMap | None, values: Any) -> Any:
            return linear_map.map_actions(rows, values) if linear_map else values

        return trees.map_leaves(rescale_leaf, self._linear_maps, actions)


class _LinearMap:
    """The map from [-1, 1] to `low` and `high`, which have one row for all envs, or a row for each."""

    def __init__(self, low: np.ndarray, high: np.ndarray) -> None:
        self._dtype = low.dtype
        low = low.astype(np.float64)  # In float32, -1 and 1 would not give asymmetric bounds exactly.
        high = high.astype(np.float64)
        middle = (low / 2 + high / 2).clip(low, high)
        radius = np.minimum(high - middle, middle - low)
        # Rounding must not take -1 or 1 out of the bounds, since some envs assert that their actions are valid.
        while True:
            is_outside = (middle + radius > high) | (middle - radius < low)
            if not is_outside.any():
                break
            radius = np.where(is_outside, np.nextafter(radius, 0), radius)
        self._middle = ArrayConstant(middle)
        self._radius = ArrayConstant(radius)
        self._row_count = len(low)

    def map_actions(self, rows: np.ndarray, actions: Any) -> Any:
        middle = self._middle.get_like(actions)
        radius = self._radius.get_like(actions)
        if len(rows) < self._row_count:
            middle = middle[rows]
            radius = radius[rows]
        result = actions * radius + middle
        if actions.itemsize > self._dtype.itemsize:  # Actions keep their precision, as they do without rescaling.
            return result
        return result.astype(self._dtype) if isinstance(result, np.ndarray) else cast_tensor(result, self._dtype)


def _create_linear_map(*boxes: Any) -> _LinearMap | None:
    """Return the map for one leaf of the action spaces, or None if its actions stay as they are."""
    if not is_float_box(boxes[0]):
        return None
    for box in boxes:
        if not box.is_bounded():
            raise OptionError(
                f"rescale_actions needs finite bounds, but the action space has {box}. Remove it, and scale the "
                "actions with action_fn."
            )
    low = np.array([box.low for box in boxes])
    high = np.array([box.high for box in boxes])
    return None if (low == -1).all() and (high == 1).all() else _LinearMap(low, high)
