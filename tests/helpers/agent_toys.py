"""PettingZoo envs with exact answers, plain PettingZoo loops, and a policy of legal random actions."""

import os
import signal

import numpy as np
from gymnasium import spaces
from pettingzoo import AECEnv, ParallelEnv

from envfactory.utils import trees


class Countdown(ParallelEnv):
    """Agent i terminates after `lifetimes[i]` steps, observes (step, i), and gets the reward 10 * i + action.

    With `mask_source`, the action `step % 3` is illegal. With `has_scout`, the middle agent has a fourth action.
    """

    metadata = {"name": "countdown"}  # noqa: RUF012

    def __init__(self, lifetimes=(2, 4, 3), mask_source=None, has_scout=False, crash_path=None):
        self.possible_agents = ["unit_0", "scout_0" if has_scout else "unit_1", "unit_2"]
        self.lifetimes = lifetimes
        self.mask_source = mask_source
        self.crash_path = crash_path
        self.state_space = spaces.Box(0, 100, (1,))

    def observation_space(self, agent):
        space = spaces.Box(0, 100, (2,))
        if self.mask_source == "observation":
            return spaces.Dict(observation=space, action_mask=spaces.MultiBinary([self.action_space(agent).n]))
        return space

    def action_space(self, agent):
        return spaces.Discrete(4 if agent == "scout_0" else 3)

    def state(self):
        return np.array([self.step_count], np.float32)

    def reset(self, seed=None, options=None):
        self.step_count = (options or {}).get("start", 0)
        self.agents = list(self.possible_agents)
        return self._observe()

    def _observe(self):
        observations = {}
        infos = {}
        for agent in self.agents:
            observation = np.array([self.step_count, self.possible_agents.index(agent)], np.float32)
            mask = (np.arange(self.action_space(agent).n) != self.step_count % 3).astype(np.int8)
            is_dict = self.mask_source == "observation"
            observations[agent] = {"observation": observation, "action_mask": mask} if is_dict else observation
            infos[agent] = {"action_mask": mask} if self.mask_source == "info" else {}
        return observations, infos

    def step(self, actions):
        assert list(actions) == self.agents
        assert not self.mask_source or self.step_count % 3 not in actions.values()
        if self.crash_path and os.path.exists(self.crash_path):
            os.remove(self.crash_path)
            os.kill(os.getpid(), signal.SIGKILL)
        self.step_count += 1
        indices = {agent: self.possible_agents.index(agent) for agent in self.agents}
        rewards = {agent: 10 * index + int(actions[agent]) for agent, index in indices.items()}
        terminations = {agent: self.step_count >= self.lifetimes[index] for agent, index in indices.items()}
        observations, infos = self._observe()
        self.agents = [agent for agent in self.agents if not terminations[agent]]
        return observations, rewards, terminations, dict.fromkeys(indices, False), infos


class Elimination(AECEnv):
    """Three players observe (move count, own index). The action 1 eliminates its player, and the last one wins."""

    metadata = {"name": "elimination"}  # noqa: RUF012

    def __init__(self):
        self.possible_agents = ["a", "b", "c"]

    def observation_space(self, agent):
        return spaces.Box(0, 100, (2,))

    def action_space(self, agent):
        return spaces.Discrete(2)

    def observe(self, agent):
        return np.array([self.move_count, self.possible_agents.index(agent)], np.float32)

    def reset(self, seed=None, options=None):
        self.agents = list(self.possible_agents)
        self.agent_selection = "a"
        self.move_count = 0
        self.rewards = dict.fromkeys(self.agents, 0)
        self._cumulative_rewards = dict.fromkeys(self.agents, 0)
        self.terminations = dict.fromkeys(self.agents, False)
        self.truncations = dict.fromkeys(self.agents, False)
        self.infos = {agent: {} for agent in self.agents}

    def step(self, action):
        agent = self.agent_selection
        if self.terminations[agent]:
            self._was_dead_step(action)
            return
        self.move_count += 1
        self._cumulative_rewards[agent] = 0
        self._clear_rewards()
        self.agent_selection = self.agents[(self.agents.index(agent) + 1) % len(self.agents)]
        if action == 1:
            self.terminations[agent] = True
            self.rewards[agent] = -1
            if len(self.agents) == 2:
                self.terminations[self.agent_selection] = True
                self.rewards[self.agent_selection] = 2
        self._accumulate_rewards()
        self._deads_step_first()


def sample_legal_actions(envs, info, rng):
    """Return a random action for each row of `info`, which is legal if the info has masks."""
    row_count = len(info["agent_mask"])
    if "action_mask" not in info:
        envs.action_space.seed(int(rng.integers(2**31)))
        return trees.take_rows(envs.action_space.sample(), slice(row_count))
    leaf_spaces = trees.space_to_tree(envs.single_action_space)
    return trees.map_leaves(
        lambda _, mask: (mask * rng.uniform(0.1, 1, mask.shape)).argmax(-1), leaf_spaces, info["action_mask"]
    )


def play_legal_actions(envs, info, step_count):
    """Take seeded legal actions and return every result. If autoreset is disabled, reset the ended envs by mask."""
    rng = np.random.default_rng(0)
    results = []
    for _ in range(step_count):
        results.append(envs.step(sample_legal_actions(envs, info, rng)))
        _, _, terminated, truncated, info = results[-1]
        if envs.autoreset_mode.name == "DISABLED" and (terminated | truncated).any():
            results.append(envs.reset(options={"reset_mask": terminated | truncated}))
            info = results[-1][-1]
    return results


def collect_episodes(envs, episode_count):
    """Return each env's first episodes, in any autoreset mode.

    An episode is a list of dicts. The first has "obs" and "info", and the others also "action", "reward",
    "terminated" and "truncated".
    """
    rng = np.random.default_rng(0)
    leaf_spaces = trees.space_to_tree(envs.single_observation_space)

    def select_entries(obs, info, row):
        keys = [key for key in ("agent_mask", "agent_terminated", "current_player", "action_mask") if key in info]
        row_obs = trees.map_leaves(lambda _, leaf: leaf[row], leaf_spaces, obs)
        return {"obs": row_obs, "info": {key: trees.take_rows(info[key], row) for key in keys}}

    obs, info = envs.reset()
    episodes = [[[select_entries(obs, info, row)]] for row in range(envs.num_envs)]
    while min(map(len, episodes)) <= episode_count:
        actions = sample_legal_actions(envs, info, rng)
        obs, rewards, terminated, truncated, info = envs.step(actions)
        assert envs.observation_space.contains(obs)
        ended = terminated | truncated
        for row, env_episodes in enumerate(episodes):
            if "is_first" in info and info["is_first"][row]:
                assert not rewards[row].any()
                env_episodes.append([select_entries(obs, info, row)])
                continue
            is_reset = ended[row] and "final_obs" in info
            step = select_entries(obs, info["final_info"] if is_reset else info, row)
            step |= {"action": trees.take_rows(actions, row), "reward": rewards[row]}
            env_episodes[-1].append(step | {"terminated": terminated[row], "truncated": truncated[row]})
            if is_reset:
                env_episodes[-1][-1]["obs"] = info["final_obs"][row]
                env_episodes.append([select_entries(obs, info, row)])
        if envs.autoreset_mode.name == "DISABLED" and ended.any():
            obs, info = envs.reset(options={"reset_mask": ended})
            for row in np.flatnonzero(ended):
                episodes[row].append([select_entries(obs, info, row)])
    return [env_episodes[:episode_count] for env_episodes in episodes]


def select_agent(envs, tree, agent):
    """Return one agent's part of one env's observation or action."""
    for group, agents in envs.agent_groups.items():
        if agent in agents:
            return trees.take_rows(tree[group], agents.index(agent))
    return trees.take_rows(tree, envs.agents.index(agent))


def assert_matches_parallel_loop(envs, env, episodes, seed):
    """Replay one env's `episodes` in the ParallelEnv `env`, and compare every result."""
    for episode in episodes:
        observations, _ = env.reset(seed=seed)
        seed = None
        has_terminated = dict.fromkeys(envs.agents, False)
        active_agents = env.agents
        for index, step in enumerate(episode):
            if index:
                actions = {agent: select_agent(envs, step["action"], agent).copy() for agent in env.agents}
                observations, rewards, terminations, truncations, _ = env.step(actions)
                has_terminated |= terminations
                active_agents = [agent for agent in env.agents if not (terminations[agent] or truncations[agent])]
                assert step["reward"].tolist() == [rewards.get(agent, 0) for agent in envs.agents]
                assert step["terminated"] == all(has_terminated.values())
                assert step["truncated"] == (not active_agents and not step["terminated"])
            for agent in envs.agents:
                actual = select_agent(envs, step["obs"], agent)
                np.testing.assert_equal(actual, observations.get(agent, trees.map_leaves(np.zeros_like, actual)))
            assert step["info"]["agent_mask"].tolist() == [agent in active_agents for agent in envs.agents]
            assert step["info"]["agent_terminated"].tolist() == list(has_terminated.values())
        assert not active_agents


def assert_matches_aec_loop(envs, env, episodes, seed):
    """Replay one env's `episodes` with `agent_iter`, and compare every turn and each agent's rewards between turns."""
    for episode in episodes:
        env.reset(seed=seed)
        seed = None
        index = 0
        pending_rewards = np.zeros(len(envs.agents))
        for agent in env.agent_iter():
            player = envs.agents.index(agent)
            observation, reward, terminated, truncated, _ = env.last()
            info = episode[index]["info"]
            assert reward == pending_rewards[player]
            pending_rewards[player] = 0
            if player == info["current_player"]:
                np.testing.assert_equal(episode[index]["obs"], observation)
            if terminated or truncated:
                assert info["agent_terminated"][player] == terminated
                env.step(None)
                continue
            assert info["agent_mask"].nonzero()[0].tolist() == [player] == [info["current_player"]]
            if isinstance(observation, dict):
                np.testing.assert_equal(info["action_mask"], observation["action_mask"].astype(bool))
            index += 1
            env.step(episode[index]["action"])
            pending_rewards += episode[index]["reward"]
        assert index == len(episode) - 1
        assert not episode[-1]["info"]["agent_mask"].any()
