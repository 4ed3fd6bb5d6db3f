"""envpool's multi-player tasks as batches: PGX's turn-based games, MarlGrid and highway's intersection."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np
from gymnasium import spaces

from envfactory.config.sensors import SensorSpec
from envfactory.core.agents import (
    ACTION_MASK_KEY,
    AGENT_MASK_KEY,
    AGENT_TERMINATED_KEY,
    CURRENT_PLAYER_KEY,
    AgentLayout,
    add_agent_axis,
)
from envfactory.core.batch import Step
from envfactory.core.errors import OptionError
from envfactory.core.sensors import Sensor, make_sensor_factory
from envfactory.simulators.envpool.ordered_pool import CHUNK_SECONDS, OrderedPool, choose_chunk_size
from envfactory.simulators.envpool.pool import PoolBatch, make_pool
from envfactory.simulators.envpool.private import NativePool, State
from envfactory.utils.trees import Tree

_UNUSED_KEYS = ("info:players.env_id", "info:players.id", "discount", "step_type")
_LEGAL_ACTIONS_KEY = "info:legal_action_mask"


class MultiPlayerPool(PoolBatch):
    """What turn-based and simultaneous tasks share. The arrays of a state have an axis for the players.

    Args:
        task: The task's envpool ID.
        config: Its settings.
        *args: The other arguments of `PoolBatch`.
        prefers_full_steps: Whether nearly every call is for all envs, as in next-step mode.
    """

    is_turn_based: bool

    def __init__(self, task: str, config: dict[str, Any], *args: Any, prefers_full_steps: bool = False) -> None:
        self._prefers_full_steps = prefers_full_steps
        super().__init__(task, config, *args)
        self._player_count = self._settings["max_num_players"]
        names = tuple(f"player_{index}" for index in range(self._player_count))
        self.agents = AgentLayout(names, is_turn_based=self.is_turn_based)
        self._info_indices.pop("players.id", None)  # It equals the index on the agent axis.
        (self._obs_index,) = (index for key, index in self._state_indices.items() if key.startswith("obs"))
        self._player_space: Any = self.observation_space
        self.sensors["state"] = self._open_state

    def _make_pool(self, seeds: Sequence[int]) -> NativePool:
        chunk_size = choose_chunk_size(len(seeds), self._family.step_cost)
        if self._prefers_full_steps and self._family.step_cost < CHUNK_SECONDS:
            chunk_size = len(seeds)
        config = self._config | {"batch_size": chunk_size}
        padded_seeds = [*seeds, *range(chunk_size - 1)]
        unused_keys = (*_UNUSED_KEYS, "trunc") if self._limit.truncates_externally else _UNUSED_KEYS
        return OrderedPool(make_pool(self._task, config, padded_seeds, self._thread_count), unused_keys)

    def advance(self, rows: np.ndarray, actions: Tree) -> Step:
        step = super().advance(rows, actions)
        step.reward = step.reward.astype(np.float64)
        return step

    def _read_info(self, rows: np.ndarray, state: State) -> dict[str, Any]:
        """Return the pool's own info entries, and update the sensors' buffers."""
        for index, buffer in self._sensor_buffers.items():
            buffer[rows] = state[index]
        return {name: state[index] for name, index in self._info_indices.items()}

    def _repeat_done(self, state: State) -> np.ndarray:
        """Return the pool's `done` flags with an agent axis."""
        return state[self._state_indices["done"]].repeat(self._player_count).reshape(-1, self._player_count)

    def _open_state(self, spec: SensorSpec) -> Sensor:
        """Open the sensor that concatenates the observations of all players."""
        shape = (len(self._seeds), self._player_count, *self._player_space.shape)
        buffer = self._sensor_buffers.setdefault(self._obs_index, np.zeros(shape, np.float32))
        space = spaces.Box(-np.inf, np.inf, (math.prod(shape[1:]),))
        return make_sensor_factory(space, lambda rows: buffer[rows].reshape(len(rows), -1))(spec)


class TurnBasedPool(MultiPlayerPool):
    """Returns only the observation of the player to move, since the others' hold their hidden cards."""

    is_turn_based = True

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self._info_indices[ACTION_MASK_KEY] = self._info_indices.pop("legal_action_mask")
        self._agent_masks = np.eye(self._player_count, dtype=bool)
        self._flat_obs_shape = (-1, *self._player_space.shape)
        self._first_player_rows = self._rows * self._player_count
        action_count = int(self._pool.public.action_space.n)
        self._add_state_sensor(ACTION_MASK_KEY, _LEGAL_ACTIONS_KEY, spaces.MultiBinary(action_count))

    def _parse_state(self, rows: np.ndarray, state: State) -> tuple[Tree, dict[str, Any]]:
        info = self._read_info(rows, state)
        players = info[CURRENT_PLAYER_KEY].astype(np.int64)
        info[CURRENT_PLAYER_KEY] = players
        info[AGENT_MASK_KEY] = self._agent_masks.take(players, axis=0)
        info[AGENT_TERMINATED_KEY] = self._repeat_done(state)
        all_obs = state[self._obs_index].reshape(self._flat_obs_shape)
        obs = all_obs.take(self._first_player_rows[: len(rows)] + players, axis=0)
        return obs.view(self._player_space.dtype), info  # The pool has booleans where MultiBinary has int8.

    def _open_rgb(self, spec: SensorSpec) -> Sensor:
        if self._family.has_hidden_cards:
            raise OptionError(
                f"The frames of {self._task} show every player's cards, so they cannot be an observation. Remove the "
                "sensor 'rgb'. Videos and render() are available."
            )
        return super()._open_rgb(spec)


class SimultaneousPool(MultiPlayerPool):
    """All players act in each step. In MarlGrid, a player that has reached the goal terminates before the others."""

    is_turn_based = False

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self.observation_space = add_agent_axis(self.observation_space, self._player_count)
        self.action_space = add_agent_axis(self.action_space, self._player_count)

    def advance(self, rows: np.ndarray, actions: Tree) -> Step:
        step = super().advance(rows, actions)
        info: Any = step.info
        step.terminated = info[AGENT_TERMINATED_KEY].all(axis=1)  # The pool reports only a timeout on its last step.
        return step

    def _parse_state(self, rows: np.ndarray, state: State) -> tuple[Tree, dict[str, Any]]:
        info = self._read_info(rows, state)
        agent_terminated = info["players.done"].copy() if "players.done" in info else self._repeat_done(state)
        info[AGENT_MASK_KEY] = ~agent_terminated
        info[AGENT_TERMINATED_KEY] = agent_terminated
        return state[self._obs_index], info
