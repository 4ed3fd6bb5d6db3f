"""Gives all agents of an env with simultaneous moves the same spaces, so that one policy can play any of them."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from gymnasium import Space, spaces

from envfactory.core.agents import SINGLE_GROUP, AgentLayout, remove_agent_axis
from envfactory.core.errors import OptionError
from envfactory.utils import trees
from envfactory.utils.trees import Tree


class UniformAgents:
    """Converts between an env's observations and actions and trees whose leaves have the shape (envs, agents, ...).

    Smaller arrays are padded with zeros, and shared sensors are repeated for each agent. An agent with fewer
    discrete actions takes an action modulo their number.

    Attributes:
        observation_space: The space of any agent's observation.
        action_space: The space of any agent's action.
    """

    def __init__(self, layout: AgentLayout, observation_space: Space, action_space: Space) -> None:
        self._layout = layout
        self._agent_count = len(layout.names)
        self._group_indices = layout.get_group_indices()
        group_spaces, shared_spaces = layout.split_observation(trees.space_to_tree(observation_space))
        agent_spaces = [_remove_agent_axis(tree) for tree in group_spaces.values()]
        observation_tree = _merge_space_trees("observation", agent_spaces) if agent_spaces else {}
        self.observation_space = trees.tree_to_space(
            observation_tree | shared_spaces if shared_spaces else observation_tree
        )
        action_tree = trees.space_to_tree(action_space)
        action_trees = action_tree if layout.groups else {SINGLE_GROUP: action_tree}
        self._action_trees = {group: _remove_agent_axis(tree) for group, tree in action_trees.items()}
        self.action_space = trees.tree_to_space(_merge_space_trees("action", list(self._action_trees.values())))

    def stack_observations(self, obs: Tree) -> Tree:
        """Return the observation of each agent of each env. The result may share memory with `obs`."""
        parts, shared = self._layout.split_observation(obs)
        agent_obs = self._stack_groups(parts) if parts else {}
        if not shared:
            return agent_obs
        return agent_obs | trees.map_leaves(lambda leaf: leaf[:, None].repeat(self._agent_count, axis=1), shared)

    def stack_action_masks(self, masks: Tree) -> Tree:
        """Return `info["action_mask"]` with a row for each agent. Padded actions are masked."""
        if not self._layout.groups:
            return masks
        return self._stack_groups({group: masks[group] for group in self._group_indices})

    def split_actions(self, actions: Tree) -> Tree:
        """Return the env's actions, from one action of `action_space` for each agent of each env."""
        if not self._layout.groups:
            return actions
        return {
            group: trees.map_leaves(
                _narrow_action, self._action_trees[group], trees.take_rows(actions, np.s_[:, index])
            )
            for group, index in self._group_indices.items()
        }

    def _stack_groups(self, parts: Mapping[str, Tree]) -> Tree:
        if not self._layout.groups:
            return parts[SINGLE_GROUP]

        def stack_leaves(*leaves: np.ndarray) -> np.ndarray:
            shape = _get_largest_shape([leaf.shape[2:] for leaf in leaves])
            result = np.zeros((len(leaves[0]), self._agent_count, *shape), np.result_type(*leaves))
            for group, leaf in zip(parts, leaves, strict=True):
                result[_index_block((slice(None), self._group_indices[group]), leaf.shape[2:])] = leaf
            return result

        return trees.map_leaves(stack_leaves, *parts.values())


def _remove_agent_axis(tree: Tree) -> Tree:
    return trees.map_leaves(remove_agent_axis, tree)


def _index_block(leading_index: tuple[Any, ...], shape: tuple[int, ...]) -> tuple[Any, ...]:
    """Return `leading_index`, followed by slices that select a block of `shape` at the start of the other axes."""
    return (*leading_index, *map(slice, shape))


def _get_largest_shape(shapes: Sequence[tuple[int, ...]]) -> tuple[int, ...]:
    return tuple(map(max, zip(*shapes, strict=True)))


def _narrow_action(space: Any, actions: np.ndarray) -> np.ndarray:
    """Convert actions of shape (envs, agents, ...) from the merged space to one group's `space`."""
    if isinstance(space, spaces.Discrete):
        return (actions - space.start) % space.n + space.start
    actions = actions[_index_block(np.s_[:, :], space.shape)]
    return actions.clip(space.low, space.high) if isinstance(space, spaces.Box) else actions


def _merge_space_trees(space_name: str, space_trees: Sequence[Tree]) -> Tree:
    """Return the tree of spaces that holds the padded values of all `space_trees`."""
    structures = [trees.map_leaves(_describe_structure, tree) for tree in space_trees]
    if any(structure != structures[0] for structure in structures):
        raise OptionError(
            f"One policy cannot play all agents, because their {space_name} spaces differ in more than their sizes: "
            f"{', '.join(str(trees.tree_to_space(tree)) for tree in space_trees)}. Give them the same structure, "
            "with preprocessing_fn or a PettingZoo wrapper."
        )
    return trees.map_leaves(_merge_leaf_spaces, *space_trees)


def _describe_structure(space: Any) -> Any:
    """Return a value that is equal for spaces that padding can merge."""
    if isinstance(space, spaces.Box | spaces.MultiBinary):
        return type(space), len(space.shape)
    return (spaces.Discrete, space.start) if isinstance(space, spaces.Discrete) else space


def _merge_leaf_spaces(*leaves: Any) -> Space:
    if all(leaf == leaves[0] for leaf in leaves):
        return leaves[0]
    if isinstance(leaves[0], spaces.Discrete):
        return max(leaves, key=lambda leaf: leaf.n)
    shape = _get_largest_shape([leaf.shape for leaf in leaves])
    if isinstance(leaves[0], spaces.MultiBinary):
        return spaces.MultiBinary(shape if len(shape) > 1 else shape[0])
    bounds = np.zeros((2, len(leaves), *shape), np.result_type(*(leaf.dtype for leaf in leaves)))
    for index, leaf in enumerate(leaves):
        bounds[_index_block((slice(None), index), leaf.shape)] = (leaf.low, leaf.high)
    return spaces.Box(bounds[0].min(axis=0), bounds[1].max(axis=0), shape, bounds.dtype.type)
