"""Presents a PettingZoo `AECEnv` as a turn-based game."""

from typing import Any

import numpy as np
from gymnasium import spaces

from envfactory.core.agents import (
    ACTION_MASK_KEY,
    AGENT_MASK_KEY,
    AGENT_TERMINATED_KEY,
    CURRENT_PLAYER_KEY,
    AgentLayout,
)
from envfactory.core.errors import OptionError
from envfactory.core.sensors import make_sensor_factory
from envfactory.simulators.pettingzoo.env import PettingZooEnv, read_action_mask, select_agent_infos


class TurnBasedEnv(PettingZooEnv):
    """Takes one move per step, and returns every agent's reward for it. It skips the turns of ended agents."""

    def __init__(self, env: Any, step_limit: int | None) -> None:
        super().__init__(env, step_limit)
        first_agent, *other_agents = env.possible_agents
        observation_space = env.observation_space(first_agent)
        self.action_space = env.action_space(first_agent)
        for agent in other_agents:
            if (env.observation_space(agent), env.action_space(agent)) != (observation_space, self.action_space):
                raise OptionError(
                    f"The players of a turn-based env need equal spaces, but those of {first_agent!r} and {agent!r} "
                    "differ. Return the parallel version of the env, or pad the spaces with a PettingZoo wrapper."
                )
        self.agent_layout = AgentLayout(tuple(env.possible_agents), is_turn_based=True)
        self._observation: Any = None
        self._action_mask: np.ndarray | None = None
        self._has_terminated = np.zeros(len(env.possible_agents), bool)
        self._has_truncated_agent = False
        sensors = {}
        if isinstance(self.action_space, spaces.Discrete):
            mask_space = spaces.Box(0, 1, (self.action_space.n,), np.int8)
            sensors[ACTION_MASK_KEY] = make_sensor_factory(mask_space, lambda: self._action_mask)
        self._declare_sensors(observation_space, sensors)

    def _get_observation(self) -> Any:
        return self._observation

    def reset_without_observation(
        self, *, seed: int | None = None, options: dict[str, Any] | None = None
    ) -> tuple[None, dict[str, Any]]:
        self.env.reset(seed=seed, options=options)
        self._has_terminated = np.zeros_like(self._has_terminated)
        self._has_truncated_agent = False
        return None, self._begin_turn(is_over=False)

    def step_without_observation(self, action: Any) -> tuple[Any, bool, bool, dict[str, Any]]:
        self.env.step(action)
        rewards = [0.0] * len(self._agent_indices)
        for agent, reward in self.env.rewards.items():
            rewards[self._agent_indices[agent]] = reward
        is_over = self._skip_ended_agents()
        truncated = is_over and self._has_truncated_agent
        return rewards, is_over and not truncated, truncated, self._begin_turn(is_over)

    def _skip_ended_agents(self) -> bool:
        """Record the agents that have ended, and select one that has not. Return whether there is none."""
        env = self.env
        while True:
            terminations = env.terminations
            truncations = env.truncations
            agents = env.agents
            ended_agents = [agent for agent in agents if terminations[agent] or truncations[agent]]
            for agent in ended_agents:
                self._has_terminated[self._agent_indices[agent]] = terminations[agent]
                self._has_truncated_agent |= not terminations[agent]
            if len(ended_agents) == len(agents):
                return True
            if env.agent_selection not in ended_agents:
                return False
            env.step(None)

    def _begin_turn(self, is_over: bool) -> dict[str, Any]:
        """Observe the selected agent, and return the info."""
        agent = self.env.agent_selection
        infos = self.env.infos
        player = self._agent_indices[agent]
        self._observation = self.env.observe(agent)
        agent_mask = np.zeros_like(self._has_terminated)
        agent_mask[player] = not is_over
        info = select_agent_infos(infos)
        info[CURRENT_PLAYER_KEY] = player
        info[AGENT_MASK_KEY] = agent_mask
        info[AGENT_TERMINATED_KEY] = self._has_terminated.copy()
        if isinstance(self.action_space, spaces.Discrete):
            mask = read_action_mask(self._observation, infos.get(agent))
            self._action_mask = np.ones(self.action_space.n, bool) if mask is None else mask
            info[ACTION_MASK_KEY] = self._action_mask
        return info
