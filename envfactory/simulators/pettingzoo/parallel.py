"""Presents a PettingZoo `ParallelEnv` as one env whose observations and actions have an agent axis."""

import re
from collections.abc import Callable
from typing import Any

import numpy as np
from gymnasium import Space, spaces

from envfactory.config.sensors import SensorSpec
from envfactory.core.agents import (
    ACTION_MASK_KEY,
    AGENT_MASK_KEY,
    AGENT_TERMINATED_KEY,
    SINGLE_GROUP,
    AgentLayout,
    add_agent_axis,
)
from envfactory.core.errors import OptionError
from envfactory.core.sensors import Sensor
from envfactory.simulators.pettingzoo.env import PettingZooEnv, has_mask_entry, read_action_mask, select_agent_infos
from envfactory.utils import trees
from envfactory.utils.trees import Tree


class SimultaneousEnv(PettingZooEnv):
    """Steps all agents at once. An agent that is absent observes zeros and gets no reward, and its action is unused.

    Args:
        env: The `ParallelEnv`.
        step_limit: As for `PettingZooEnv`.
        repeat_count: The number of steps per action. An agent that ends keeps its observation for the rest of them.
    """

    unsaved_attributes = (*PettingZooEnv.unsaved_attributes, "_groups", "_action_indices", "_zero_observations")

    def __init__(self, env: Any, step_limit: int | None, repeat_count: int) -> None:
        super().__init__(env, step_limit)
        self._repeat_count = repeat_count
        self._step_count = 0
        names = tuple(env.possible_agents)
        for agent in names:
            for space in (env.observation_space(agent), env.action_space(agent)):
                if not trees.has_fixed_size(space):
                    raise OptionError(
                        f"An agent axis needs spaces of a fixed size, but {agent!r} has {space}. Encode it as arrays "
                        "with a PettingZoo wrapper."
                    )
        self.agent_layout = AgentLayout(names, groups=_group_agents(env))
        self._groups = self.agent_layout.groups or {SINGLE_GROUP: names}
        self._action_indices = {
            agent: (group, index) for group, agents in self._groups.items() for index, agent in enumerate(agents)
        }
        self._zero_observations = {
            agent: trees.take_rows(trees.allocate_tree(env.observation_space(agent), 1), 0) for agent in names
        }
        self._observations: dict[Any, Any] = {}
        self._infos: dict[Any, Any] = {}
        self._has_terminated = np.zeros(len(names), bool)
        self._has_truncated_agent = False
        self._set_active_agents([])
        self._is_discrete = all(isinstance(env.action_space(agent), spaces.Discrete) for agent in names)
        self._has_action_masks = self._is_discrete and any(map(has_mask_entry, map(env.observation_space, names)))

        self.action_space = self._stack_spaces(env.action_space)
        sensors: dict[str, Any] = {ACTION_MASK_KEY: self._make_mask_sensor} if self._is_discrete else {}
        self._declare_sensors(self._stack_spaces(env.observation_space), sensors)
        self._is_array = not isinstance(self.observation_space, spaces.Dict | spaces.Tuple)

    def _stack_spaces(self, get_space: Callable[[Any], Space]) -> Space:
        """Return the space of all agents, from the function that returns the space of one."""
        parts = {group: add_agent_axis(get_space(agents[0]), len(agents)) for group, agents in self._groups.items()}
        return trees.tree_to_space(self.agent_layout.merge_observation(parts, {}))

    def _make_mask_sensor(self, spec: SensorSpec) -> Sensor:
        spec.reject_camera_options()
        space = self._stack_spaces(lambda agent: spaces.Box(0, 1, (self.env.action_space(agent).n,), np.int8))
        return Sensor(space, self._get_action_masks, has_agent_axis=True)

    def _get_observation(self) -> Tree:
        """Return lists in place of arrays, since the batch stacks the observations of all envs in one call."""
        observations = self._zero_observations | self._observations
        if self._is_array:
            return [observations[agent] for agent in self.agent_layout.names]
        parts = {}
        for group, agents in self._groups.items():
            values = [observations[agent] for agent in agents]
            structure = self._zero_observations[agents[0]]
            if isinstance(structure, dict | tuple):
                values = trees.map_leaves(lambda _, *leaves: list(leaves), structure, *values)
            parts[group] = values
        return parts if self.agent_layout.groups else parts[SINGLE_GROUP]

    def _get_action_masks(self) -> Tree:
        def get_mask(agent: Any) -> np.ndarray:
            mask = read_action_mask(self._observations.get(agent), self._infos.get(agent))
            return np.ones(self.env.action_space(agent).n, bool) if mask is None else mask

        parts = {group: np.array(list(map(get_mask, agents))) for group, agents in self._groups.items()}
        return self.agent_layout.merge_observation(parts, {})

    def reset_without_observation(
        self, *, seed: int | None = None, options: dict[str, Any] | None = None
    ) -> tuple[None, dict[str, Any]]:
        self._observations, self._infos = self.env.reset(seed=seed, options=options)
        self._step_count = 0
        self._has_terminated = np.zeros_like(self._has_terminated)
        self._has_truncated_agent = False
        self._set_active_agents(self.env.agents)
        if self._is_discrete:
            self._has_action_masks |= any(ACTION_MASK_KEY in self._infos.get(agent, ()) for agent in self.env.agents)
        return None, self._build_info()

    def step_without_observation(self, action: Tree) -> tuple[Any, bool, bool, dict[str, Any]]:
        env = self.env
        names = self.agent_layout.names
        observations, rewards, terminations, truncations, self._infos = env.step(self._split_action(action))
        is_repetition = self._step_count % self._repeat_count
        self._observations = {**self._observations, **observations} if is_repetition else observations
        self._step_count += 1
        if any(terminations.values()) or any(truncations.values()):
            self._record_ended_agents(terminations, truncations)
        elif env.agents != self._active_agents:
            self._set_active_agents(env.agents)
        is_over = not self._active_agents
        truncated = is_over and self._has_truncated_agent
        return [rewards.get(agent, 0.0) for agent in names], is_over and not truncated, truncated, self._build_info()

    def _split_action(self, action: Tree) -> dict[Any, Any]:
        """Return the action of each agent in the episode."""
        agents = self.env.agents
        if type(action) is np.ndarray and len(agents) == len(action):
            return dict(zip(self.agent_layout.names, action, strict=True))
        group_actions = action if self.agent_layout.groups else {SINGLE_GROUP: action}
        actions = {}
        for agent in agents:
            group, index = self._action_indices[agent]
            actions[agent] = trees.take_rows(group_actions[group], index)
        return actions

    def _record_ended_agents(self, terminations: dict[Any, Any], truncations: dict[Any, Any]) -> None:
        ended_agents = [agent for agent in self._agent_indices if terminations.get(agent) or truncations.get(agent)]
        self._has_terminated = self._has_terminated.copy()
        for agent in ended_agents:
            self._has_terminated[self._agent_indices[agent]] = bool(terminations.get(agent))
            self._has_truncated_agent |= not terminations.get(agent)
        # PettingZoo's Atari envs leave truncated agents in `agents`.
        self._set_active_agents([agent for agent in self.env.agents if agent not in ended_agents])

    def _set_active_agents(self, agents: list[Any]) -> None:
        """Replace the masks. They are never modified in place, so that the infos of many steps can share them."""
        self._active_agents = list(agents)
        self._agent_mask = np.array([agent in agents for agent in self._agent_indices])
        self._has_terminated = self._has_terminated & ~self._agent_mask  # An agent may return to the episode.

    def _build_info(self) -> dict[str, Any]:
        info = select_agent_infos(self._infos)
        info[AGENT_MASK_KEY] = self._agent_mask
        info[AGENT_TERMINATED_KEY] = self._has_terminated
        if self._has_action_masks:
            info[ACTION_MASK_KEY] = self._get_action_masks()
        return info


def _group_agents(env: Any) -> dict[str, tuple[Any, ...]]:
    """Return the groups of agents with equal spaces, or an empty dict if there is only one.

    The key of a group is its agents' name without the number, such as "adversary". If two groups would have the same
    key, each key is the full name of the group's first agent.
    """
    space_pairs = [(env.observation_space(agent), env.action_space(agent)) for agent in env.possible_agents]
    agents_by_pair: dict[int, list[Any]] = {}
    for agent, pair in zip(env.possible_agents, space_pairs, strict=True):
        agents_by_pair.setdefault(space_pairs.index(pair), []).append(agent)
    groups = list(map(tuple, agents_by_pair.values()))
    if len(groups) == 1:
        return {}
    keys = ["_".join(dict.fromkeys(re.sub(r"(?<=.)_\d+$", "", str(agent)) for agent in group)) for group in groups]
    if len(set(keys)) < len(keys):
        keys = [str(group[0]) for group in groups]
    return dict(zip(keys, groups, strict=True))
