"""Divides a multi-agent env's observations and actions between the learner's seat and the opponent's seats.

Both classes have the same methods, which `TurnBasedSeating` documents. `seats` has the learner's seat in each row.
"""

from collections.abc import Callable
from typing import Any

import numpy as np

from envfactory.adapters.info_rows import omit_entries
from envfactory.adapters.uniform_agents import UniformAgents
from envfactory.core.agents import ACTION_MASK_KEY, AGENT_MASK_KEY, AGENT_TERMINATED_KEY, CURRENT_PLAYER_KEY
from envfactory.utils import trees
from envfactory.utils.trees import Tree

Opponent = Callable[[Tree, int], Tree]
"""Takes observations and their number of rows, and returns validated actions."""

_AGENT_KEYS = (AGENT_MASK_KEY, AGENT_TERMINATED_KEY, CURRENT_PLAYER_KEY)


class TurnBasedSeating:
    """One seat acts in each step, and the observation is that seat's."""

    def __init__(self, envs: Any) -> None:
        self.observation_space = envs.single_observation_space
        self.action_space = envs.single_action_space
        self._obs = trees.allocate_tree(self.observation_space, envs.num_envs)

    def record_observations(self, env_ids: np.ndarray, obs: Tree, info: dict[str, Any]) -> None:
        """Keep the latest results of `env_ids`, for the opponent's next move."""
        trees.put_rows(self._obs, env_ids, obs)

    def select_observations(self, obs: Tree, rows: np.ndarray, seats: np.ndarray) -> Tree:
        """Return the learner's observations from `rows` of `obs`, which must have one."""
        return trees.take_rows(obs, rows)

    def select_info(self, info: dict[str, Any], seats: np.ndarray) -> dict[str, Any]:
        """Return `info` as that of a single-agent env."""
        return omit_entries(info, _AGENT_KEYS)

    def find_last_views(
        self, env_ids: np.ndarray, seats: np.ndarray, info: Any, last_info: Any, is_ended: np.ndarray
    ) -> np.ndarray:
        """Return a mask of the rows in which a step gave the learner its last observation of the game."""
        return is_ended & (last_info[CURRENT_PLAYER_KEY] == seats)

    def combine_actions(self, env_ids: np.ndarray, seats: np.ndarray, actions: Tree, opponent: Opponent) -> Tree:
        """Return the actions for a step in which the learner takes `actions`."""
        return actions

    def choose_opponent_actions(self, env_ids: np.ndarray, opponent: Opponent) -> Tree:
        """Return the actions for a step in which the learner does not act."""
        return opponent(trees.take_rows(self._obs, env_ids), len(env_ids))


class SimultaneousSeating:
    """All seats that have not ended act in each step. The opponent gets one row for each of its seats among them."""

    def __init__(self, envs: Any) -> None:
        self._agents = UniformAgents(envs.agent_layout, envs.single_observation_space, envs.single_action_space)
        self.observation_space = self._agents.observation_space
        self.action_space = self._agents.action_space
        self._obs = trees.allocate_tree(envs.single_observation_space, envs.num_envs)
        self._is_active = np.zeros((envs.num_envs, len(envs.agents)), bool)
        self._unused_action = trees.map_leaves(
            lambda space: np.full((1, *space.shape), getattr(space, "start", 0), space.dtype),
            trees.space_to_tree(self.action_space),
        )

    def record_observations(self, env_ids: np.ndarray, obs: Tree, info: dict[str, Any]) -> None:
        trees.put_rows(self._obs, env_ids, obs)
        self._is_active[env_ids] = info[AGENT_MASK_KEY]

    def select_observations(self, obs: Tree, rows: np.ndarray, seats: np.ndarray) -> Tree:
        return trees.take_rows(self._agents.stack_observations(obs), (rows, seats))

    def select_info(self, info: dict[str, Any], seats: np.ndarray) -> dict[str, Any]:
        result = omit_entries(info, _AGENT_KEYS)
        if ACTION_MASK_KEY in info:
            masks = self._agents.stack_action_masks(info[ACTION_MASK_KEY])
            result[ACTION_MASK_KEY] = masks[np.arange(len(seats)), seats]
        return result

    def find_last_views(
        self, env_ids: np.ndarray, seats: np.ndarray, info: Any, last_info: Any, is_ended: np.ndarray
    ) -> np.ndarray:
        continues = info[AGENT_MASK_KEY][np.arange(len(seats)), seats] & ~is_ended
        return self._is_active[env_ids, seats] & ~continues

    def combine_actions(self, env_ids: np.ndarray, seats: np.ndarray, actions: Tree, opponent: Opponent) -> Tree:
        learner_index = (np.arange(len(env_ids)), seats)
        is_opponent = self._is_active[env_ids]
        is_opponent[learner_index] = False
        all_actions = self._choose_actions(env_ids, is_opponent, opponent)
        trees.put_rows(all_actions, learner_index, actions)
        return self._agents.split_actions(all_actions)

    def choose_opponent_actions(self, env_ids: np.ndarray, opponent: Opponent) -> Tree:
        return self._agents.split_actions(self._choose_actions(env_ids, self._is_active[env_ids], opponent))

    def _choose_actions(self, env_ids: np.ndarray, is_opponent: np.ndarray, opponent: Opponent) -> Tree:
        """Return actions of shape (envs, agents, ...), with the opponent's where `is_opponent` is set."""
        actions = trees.take_rows(self._unused_action, np.zeros(is_opponent.shape, np.intp))
        index = is_opponent.nonzero()
        if len(index[0]):
            obs = self._agents.stack_observations(trees.take_rows(self._obs, env_ids))
            trees.put_rows(actions, index, opponent(trees.take_rows(obs, index), len(index[0])))
        return actions
