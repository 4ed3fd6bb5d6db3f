"""Multi-agent toy envs whose observations and rewards identify the agent and the step."""

import os

import numpy as np
from gymnasium import spaces
from pettingzoo import AECEnv, ParallelEnv

CRASH_ACTION = 3
"""It ends the process of an env that was created with `may_crash`."""


class Survival(ParallelEnv):
    """Agent i terminates after `lifetimes[i]` steps. It sees (i + 1, step, its last action), and earns 10 * i + step.

    With `masked`, action 2 is illegal for agent 1.
    """

    metadata = {"name": "survival"}  # noqa: RUF012

    def __init__(self, lifetimes=(2, 4, 1), masked=False, may_crash=False):
        self.may_crash = may_crash
        self.lifetimes = lifetimes
        self.masked = masked
        self.possible_agents = [f"agent_{index}" for index in range(len(lifetimes))]

    def observation_space(self, agent):
        return spaces.Box(0, 100, (3,))

    def action_space(self, agent):
        return spaces.Discrete(4)

    def reset(self, seed=None, options=None):
        self.agents = list(self.possible_agents)
        self.step_count = 0
        return self.observe_agents(dict.fromkeys(self.agents, 0))

    def observe_agents(self, actions):
        obs = {agent: np.float32([int(agent[-1]) + 1, self.step_count, actions[agent]]) for agent in self.agents}
        masks = {agent: {"action_mask": np.int8([1, 1, agent != "agent_1", 1])} for agent in self.agents}
        return obs, masks if self.masked else {agent: {} for agent in self.agents}

    def step(self, actions):
        if self.may_crash and CRASH_ACTION in actions.values():
            os._exit(1)
        self.step_count += 1
        obs, infos = self.observe_agents(actions)
        rewards = {agent: 10 * int(agent[-1]) + self.step_count for agent in self.agents}
        terminated = {agent: self.step_count == self.lifetimes[int(agent[-1])] for agent in self.agents}
        self.agents = [agent for agent in self.agents if not terminated[agent]]
        return obs, rewards, terminated, dict.fromkeys(obs, False), infos


class ScriptedTurns(AECEnv):
    """The players move in the order `movers`, and see (player, step). Move t earns player p `(p + 1) * 2**t`."""

    metadata = {"name": "scripted_turns"}  # noqa: RUF012

    def __init__(self, movers=(0, 1, 0, 1), player_count=2, may_crash=False):
        self.may_crash = may_crash
        self.movers = movers
        self.possible_agents = [f"player_{index}" for index in range(player_count)]

    def observation_space(self, agent):
        return spaces.Box(0, 100, (2,))

    def action_space(self, agent):
        return spaces.Discrete(4)

    def reset(self, seed=None, options=None):
        self.agents = list(self.possible_agents)
        self.rewards = dict.fromkeys(self.agents, 0)
        self._cumulative_rewards = dict.fromkeys(self.agents, 0)
        self.terminations = dict.fromkeys(self.agents, False)
        self.truncations = dict.fromkeys(self.agents, False)
        self.infos = {agent: {} for agent in self.agents}
        self.step_count = 0
        self.agent_selection = self.agents[self.movers[0]]

    def observe(self, agent):
        return np.float32([int(agent[-1]), self.step_count])

    def step(self, action):
        if self.terminations[self.agent_selection]:
            self._was_dead_step(action)
            return
        if self.may_crash and action == CRASH_ACTION:
            os._exit(1)
        self._cumulative_rewards[self.agent_selection] = 0
        self.rewards = {agent: (index + 1) * 2**self.step_count for index, agent in enumerate(self.agents)}
        self._accumulate_rewards()
        self.step_count += 1
        if self.step_count == len(self.movers):
            self.terminations = dict.fromkeys(self.agents, True)
        else:
            self.agent_selection = self.agents[self.movers[self.step_count]]
