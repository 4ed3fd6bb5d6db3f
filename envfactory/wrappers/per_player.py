"""Applies a wrapper of single observations to each player of a turn-based game separately."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from gymnasium import Space

from envfactory.core.agents import CURRENT_PLAYER_KEY
from envfactory.core.batch import Step
from envfactory.utils.infos import Info
from envfactory.utils.trees import Tree
from envfactory.wrappers.base import Wrapper
from envfactory.wrappers.per_agent import AgentRows, WrapperFactory


class CurrentPlayers(Wrapper):
    """Reads the player to move from each result, for the wrappers that follow it.

    Attributes:
        indices: The index of the player whose observation is being processed, for each env.
    """

    def __init__(self, observation_space: Space, env_count: int) -> None:
        super().__init__(observation_space)
        self.indices = np.zeros(env_count, np.int64)

    def read_info(self, rows: np.ndarray, info: Info) -> None:
        """Update `indices` from the info of a reset or a step."""
        if isinstance(info, dict):
            self.indices[rows] = info[CURRENT_PLAYER_KEY]
        else:
            self.indices[rows] = [env_info[CURRENT_PLAYER_KEY] for env_info in info]

    def on_step(self, rows: np.ndarray, step: Step) -> None:
        self.read_info(rows, step.info)


class PerPlayer(Wrapper):
    """Gives an inner wrapper a row for each player, so that no stack or transform shows one player another's view.

    Every observation goes to the inner `on_reset`, with `new_episode` set on a player's first turn. For the other
    rows, that method must do what `on_step` does.

    Args:
        players: The source of the player to move.
        player_count: The number of players.
        input_space: The space of one observation.
        env_seeds: The seed of each env.
        make_wrapper: Builds the inner wrapper, which may only change observations.
        state_key: The key of the inner wrapper's states in a saved state.
    """

    def __init__(
        self,
        players: CurrentPlayers,
        player_count: int,
        input_space: Space,
        env_seeds: Sequence[int],
        make_wrapper: WrapperFactory,
        state_key: str,
    ) -> None:
        self._players = players
        self._player_count = player_count
        self._state_key = state_key
        self._agent_rows = AgentRows.create(make_wrapper, input_space, env_seeds, range(player_count))
        self._is_first_turn = np.ones((len(env_seeds), player_count), bool)
        super().__init__(self._agent_rows.wrapper.observation_space)

    def before_reset(self, rows: np.ndarray, seeds: Sequence[int | None] | None) -> None:
        self._agent_rows.before_reset(rows, seeds)

    def on_reset(self, rows: np.ndarray, obs: Tree, new_episode: np.ndarray) -> Tree:
        self._is_first_turn[rows] = True
        return self._process_turn(rows, obs)

    def on_step(self, rows: np.ndarray, step: Step) -> None:
        step.obs = self._process_turn(rows, step.obs)

    def _process_turn(self, rows: np.ndarray, obs: Tree) -> Tree:
        players = self._players.indices[rows]
        is_first_turn = self._is_first_turn[rows, players]
        self._is_first_turn[rows, players] = False
        player_rows = rows * self._player_count + players
        return self._agent_rows.call(self._agent_rows.wrapper.on_reset, player_rows, obs, is_first_turn)

    def get_state(self, row: int) -> dict[str, Any]:
        state = {"players": self._agent_rows.get_state(row), "first_turn": self._is_first_turn[row].copy()}
        return {self._state_key: state}

    def set_state(self, rows: np.ndarray, state: dict[str, Any]) -> None:
        self._agent_rows.set_state(rows, state[self._state_key]["players"])
        self._is_first_turn[rows] = state[self._state_key]["first_turn"]
