"""The agents of a multi-agent env, and where their axis is in its observations and actions."""

import dataclasses
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from gymnasium import Space, spaces
from gymnasium.vector.utils import batch_space

from envfactory.config.sensors import DEFAULT_SENSOR_NAME
from envfactory.core.errors import OptionError, SpaceMismatch
from envfactory.utils import trees
from envfactory.utils.trees import Tree

AGENT_MASK_KEY = "agent_mask"
"""The info entry of shape (rows, agents) that is true for the agents that act next."""
AGENT_TERMINATED_KEY = "agent_terminated"
"""The info entry of shape (rows, agents) that is true from the step on which an agent terminates."""
CURRENT_PLAYER_KEY = "current_player"
"""In a turn-based game, the info entry with the index of the agent whose observation is returned."""
ACTION_MASK_KEY = "action_mask"
"""The info entry that is true for legal actions. It has the structure of the actions, and one more axis."""
AGENT_RETURNS_KEY = "agent_returns"
"""The entry of `info["episode"]` with each agent's return."""
AGENT_ID_SENSOR_NAME = "agent_id"
"""The one-hot sensor that every multi-agent env has."""

SINGLE_GROUP = ""
"""The key of the only group in the results of `AgentLayout`, if all agents have the same spaces."""


@dataclass(frozen=True)
class AgentLayout:
    """Declares the agents of a `Batch`. Its rewards then have the shape (rows, agents).

    With simultaneous moves, one env's observation and action have a leading agent axis. In a turn-based game they
    are those of the player to move, and have no such axis.

    Attributes:
        names: The agents' names, in the order of the agent axis.
        is_turn_based: Whether one agent moves in each step.
        groups: If the agents' spaces differ, observations and actions are dicts, and this has the agents of each key.
        shared_sensors: The keys of the observation that have no agent axis, such as "state". The pipeline sets it.
        agent_sensors: The other keys of an observation with `sensors`. The value is the group of an entry that belongs
            to only one, or else None. The pipeline sets it.

    Example:
        >>> layout = AgentLayout(("a_0", "b_0", "a_1"), groups={"a": ("a_0", "a_1"), "b": ("b_0",)})
        >>> layout.get_group_indices()
        {'a': [0, 2], 'b': [1]}
    """

    names: tuple[str, ...]
    is_turn_based: bool = False
    groups: Mapping[str, tuple[str, ...]] = field(default_factory=dict)
    shared_sensors: tuple[str, ...] = ()
    agent_sensors: Mapping[str, str | None] = field(default_factory=dict)

    def get_group_indices(self) -> dict[str, list[int]]:
        """Return the indices in `names` of each group's agents. Equal spaces give the one key `SINGLE_GROUP`.

        Example:
            >>> AgentLayout(("first", "second")).get_group_indices()
            {'': [0, 1]}
        """
        groups = self.groups or {SINGLE_GROUP: self.names}
        return {group: list(map(self.names.index, names)) for group, names in groups.items()}

    def split_observation(self, obs: Tree) -> tuple[dict[str, Tree], dict[str, Tree]]:
        """Separate the parts of an observation with simultaneous moves, or of a tree with the same structure.

        Args:
            obs: The observation.

        Returns:
            For each group, the tree whose leaves have that group's agent axis. And the shared sensors, by key.

        Example:
            >>> layout = AgentLayout(("first", "second"), shared_sensors=("state",), agent_sensors={"DEFAULT": None})
            >>> layout.split_observation({"DEFAULT": [1, 2], "state": 3})
            ({'': {'DEFAULT': [1, 2]}}, {'state': 3})
        """
        if not (self.shared_sensors or self.agent_sensors):
            return (dict(obs) if self.groups else {SINGLE_GROUP: obs}), {}
        parts: dict[str, Tree] = {}
        for key, owner in self.agent_sensors.items():
            is_grouped = self.groups and owner is None
            entries = obs[key] if is_grouped else {owner or SINGLE_GROUP: obs[key]}
            for group, entry in entries.items():
                parts.setdefault(group, {})[key] = entry
        return parts, {key: obs[key] for key in self.shared_sensors}

    def merge_observation(self, parts: Mapping[str, Tree], shared: Mapping[str, Tree]) -> Tree:
        """Invert `split_observation`. A transform may have changed the structure of `parts`.

        Args:
            parts: The tree of each group.
            shared: The shared sensors.

        Returns:
            The observation. If it has sensors, a part that is no dict becomes the entry "DEFAULT".

        Example:
            >>> layout = AgentLayout(("first", "second"), shared_sensors=("state",), agent_sensors={"DEFAULT": None})
            >>> layout.merge_observation({"": [1, 2]}, {"state": 3})
            {'DEFAULT': [1, 2], 'state': 3}
        """
        if not (self.shared_sensors or self.agent_sensors):
            return dict(parts) if self.groups else parts[SINGLE_GROUP]
        obs: dict[str, Any] = {}
        for group, part in parts.items():
            entries = part if isinstance(part, dict) else {DEFAULT_SENSOR_NAME: part}
            for key, entry in entries.items():
                if self.groups and self.agent_sensors.get(key) is None:
                    obs.setdefault(key, {})[group] = entry
                else:
                    obs[key] = entry
        return obs | dict(shared)

    def adapt_to_observation(self, obs: Tree) -> "AgentLayout":
        """Return the layout of `obs`, a result of `merge_observation`.

        Example:
            >>> layout = AgentLayout(("first", "second"), agent_sensors={"DEFAULT": None})
            >>> layout.adapt_to_observation({"DEFAULT": 1, "timestep": 2}).agent_sensors
            {'DEFAULT': None, 'timestep': None}
        """
        if not self.agent_sensors:
            return self
        agent_sensors = {key: self.agent_sensors.get(key) for key in obs if key not in self.shared_sensors}
        return dataclasses.replace(self, agent_sensors=agent_sensors)


def get_reward_shape(layout: AgentLayout | None) -> tuple[int, ...]:
    """Return the shape of one env's reward. `layout` is None for a single-agent env."""
    return () if layout is None else (len(layout.names),)


def remove_agent_axis(space: Space) -> Space:
    """Return one agent's space, from a space whose leaves all have a leading agent axis."""

    def remove_axis(leaf: Any) -> Space:
        if isinstance(leaf, spaces.MultiDiscrete) and leaf.nvec.ndim == 1:
            return spaces.Discrete(leaf.nvec[0], start=leaf.start[0], dtype=leaf.dtype)  # type: ignore[arg-type]
        if isinstance(leaf, spaces.MultiDiscrete):
            return spaces.MultiDiscrete(leaf.nvec[0], leaf.dtype, start=leaf.start[0])  # type: ignore[arg-type]
        if isinstance(leaf, spaces.MultiBinary):
            return spaces.MultiBinary(leaf.shape[1:] if len(leaf.shape) > 2 else leaf.shape[1])
        return spaces.Box(leaf.low[0, ...], leaf.high[0, ...], dtype=leaf.dtype)

    return trees.tree_to_space(trees.map_leaves(remove_axis, trees.space_to_tree(space)))


def add_agent_axis(space: Space, agent_count: int) -> Space:
    """Invert `remove_agent_axis`. Unlike with Gymnasium's `batch_space`, a discrete space never becomes a Box."""

    def add_axis(leaf: Any) -> Space:
        if isinstance(leaf, spaces.MultiDiscrete):
            start = np.stack([leaf.start] * agent_count)
            return spaces.MultiDiscrete(np.stack([leaf.nvec] * agent_count), leaf.dtype, start=start)  # type: ignore[arg-type]
        if isinstance(leaf, spaces.MultiBinary):
            return spaces.MultiBinary((agent_count, *leaf.shape))
        return batch_space(leaf, agent_count)

    return trees.tree_to_space(trees.map_leaves(add_axis, trees.space_to_tree(space)))


def require_single_agent(layout: AgentLayout | None, feature: str, alternative: str) -> None:
    """Raise OptionError if `layout` has agents, which `feature` does not support. `alternative` is a sentence."""
    if layout is not None:
        raise OptionError(
            f"{feature} needs a single-agent env, but this one has the agents {list(layout.names)}. {alternative}"
        )


def check_same_agents(owners: Sequence[str], layouts: Sequence[AgentLayout | None]) -> None:
    """Raise SpaceMismatch unless all `layouts` are equal. `owners` names the task or the rank of each."""
    for owner, layout in zip(owners, layouts, strict=True):
        if layout != layouts[0]:
            raise SpaceMismatch(
                f"All envs need the same agents, but {owners[0]} has {_describe_agents(layouts[0])} and {owner} has "
                f"{_describe_agents(layout)}. Create a vector env for each."
            )


def _describe_agents(layout: AgentLayout | None) -> str:
    if layout is None:
        return "a single agent"
    return f"{'turn-based' if layout.is_turn_based else 'simultaneous'} agents {list(layout.names)}"
