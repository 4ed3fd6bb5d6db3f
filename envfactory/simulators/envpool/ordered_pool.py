"""The synchronous interface of a single-player pool, on top of a multi-player pool.

A pool with several players is always asynchronous. It returns results in the order in which they finish, and only in
chunks of exactly `batch_size` envs, so a request for fewer envs would never return.
"""

import math
from collections.abc import Collection

import numpy as np

from envfactory.simulators.envpool.private import NativePool, State

_ENV_ID_KEY = "info:env_id"
CHUNK_SECONDS = 20e-6
"""The approximate cost of receiving one more chunk."""


def choose_chunk_size(env_count: int, step_cost: float) -> int:
    """Return the size that minimizes the cost of a step of all envs, followed by a reset of a few.

    Args:
        env_count: The number of envs.
        step_cost: The seconds for one step or reset of one env, which padding wastes.
    """
    chunk_count = round(math.sqrt(env_count * step_cost / CHUNK_SECONDS))
    return math.ceil(env_count / max(chunk_count, 1))


class OrderedPool(NativePool):
    """Steps or resets any ascending env IDs, and returns their results in that order.

    Each request is padded to whole chunks with extra envs, whose results are discarded. An array with one entry per
    player gets the shape (envs, players, ...).

    Args:
        pool: A pool whose last `batch_size - 1` envs are the extra ones.
        unused_keys: The keys whose arrays are not needed. Their content in a result is unspecified, like the env IDs'.
    """

    def __init__(self, pool: NativePool, unused_keys: Collection[str]) -> None:
        super().__init__(pool.public)
        self.core_reservation = pool.core_reservation
        config = pool.public.config
        self._player_count = config["max_num_players"]
        self._chunk_size = config["batch_size"]
        self._padding_ids = np.arange(config["num_envs"] - self._chunk_size + 1, config["num_envs"], dtype=np.int32)
        self._used_indices = [index for index, key in enumerate(self.keys) if key not in {*unused_keys, _ENV_ID_KEY}]
        self._env_id_index = self.keys.index(_ENV_ID_KEY)
        self._player_shapes: dict[int, tuple[int, ...]] | None = None
        """The shape with a player axis, for the index of each used array that has a row per player."""
        self._sent_ids = self._padding_ids[:0]
        self._row_count = 0

    def reset(self, env_ids: np.ndarray) -> State:
        return self._collect_chunks(super().reset(self._pad_env_ids(env_ids)))

    def send(self, env_ids: np.ndarray, actions: np.ndarray) -> None:
        """Start a step. `actions` is flat, with one entry per env or one per player."""
        actions_per_env = len(actions) // len(env_ids)
        sent_ids = self._pad_env_ids(env_ids)
        if sent_ids is not env_ids:
            padding_actions = np.zeros((len(sent_ids) - len(env_ids)) * actions_per_env, actions.dtype)
            actions = np.concatenate((actions, padding_actions))
        # The pool aborts the process unless it gets the env ID of each action.
        self._send([sent_ids, sent_ids if actions_per_env == 1 else sent_ids.repeat(actions_per_env), actions])

    def recv(self) -> State:
        return self._collect_chunks(self._recv())

    def _pad_env_ids(self, env_ids: np.ndarray) -> np.ndarray:
        self._row_count = len(env_ids)
        padding_count = -len(env_ids) % self._chunk_size
        self._sent_ids = np.concatenate((env_ids, self._padding_ids[:padding_count])) if padding_count else env_ids
        return self._sent_ids

    def _collect_chunks(self, state: State) -> State:
        """Receive the chunks that follow the first one, `state`, and return the requested rows in order."""
        sent_count = len(self._sent_ids)
        if sent_count > self._chunk_size:
            chunks = [state, *(self._recv() for _ in range(1, sent_count // self._chunk_size))]
            for index in (self._env_id_index, *self._used_indices):
                state[index] = np.concatenate([chunk[index] for chunk in chunks])
        if self._player_shapes is None:
            self._player_shapes = {
                index: (-1, self._player_count, *state[index].shape[1:])
                for index in self._used_indices
                if len(state[index]) > sent_count
            }
        for index, shape in self._player_shapes.items():
            state[index] = state[index].reshape(shape)
        received_ids = state[self._env_id_index]
        if received_ids.tobytes() != self._sent_ids.tobytes():
            order = received_ids.argsort()[: self._row_count]
            for index in self._used_indices:
                state[index] = state[index].take(order, axis=0)
        elif sent_count > self._row_count:
            for index in self._used_indices:
                state[index] = state[index][: self._row_count]
        return state
