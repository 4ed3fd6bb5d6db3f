"""Makes random actions legal, for the commands and checks that step any env without a policy."""

from collections.abc import Mapping
from typing import Any

import numpy as np
from gymnasium import Space

from envfactory.core.agents import ACTION_MASK_KEY, AgentLayout
from envfactory.utils import trees
from envfactory.utils.trees import Tree


def replace_illegal_actions(layout: AgentLayout | None, space: Space, actions: Tree, info: Mapping[str, Any]) -> Tree:
    """Return `actions`, with each illegal one replaced by a legal one that depends only on it and on the mask.

    Args:
        layout: The agents, or None for a single-agent env, whose masks are not enforced.
        space: The action space of one env.
        actions: One env's action, or a batch of them.
        info: The matching info.
    """
    if layout is None or ACTION_MASK_KEY not in info:
        return actions

    def replace_leaf(leaf_space: Any, leaf_actions: Any, masks: np.ndarray) -> np.ndarray:
        indices = np.expand_dims(leaf_actions - leaf_space.start, -1)
        legal_counts = masks.sum(-1, keepdims=True).clip(1)
        replacements = (masks.cumsum(-1) > indices % legal_counts).argmax(-1) + leaf_space.start
        is_legal = np.take_along_axis(masks, indices, -1)[..., 0]
        return np.where(is_legal, leaf_actions, replacements).astype(leaf_space.dtype)

    return trees.map_leaves(replace_leaf, trees.space_to_tree(space), actions, info[ACTION_MASK_KEY])
