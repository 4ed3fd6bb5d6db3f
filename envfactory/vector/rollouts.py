"""The buffer for `record_rollouts`."""

from typing import Any

import numpy as np
from gymnasium import Space

from envfactory.core.transition import Transition
from envfactory.utils import trees
from envfactory.utils.trees import Tree

BUFFER_BYTES = 32_000_000
MAX_ENVS_PER_BUFFER = 4000
"""With more envs the buffer exceeds `BUFFER_BYTES`. Otherwise segments would be so short that every episode spills."""


class RolloutBuffer:
    """Stores each episode's raw observations, actions and rewards, and returns them when the episode ends.

    Each env has a segment of one shared buffer, so a step is a single write. A segment that is half full is spilled
    into a list of chunks. An action and its reward are stored in the same row as the resulting observation, so an
    episode's first row has only an observation.
    """

    def __init__(
        self, observation_space: Space, action_space: Space, env_count: int, reward_shape: tuple[int, ...] = ()
    ) -> None:
        def allocate_buffer(row_count: int) -> dict[str, Tree]:
            return {
                "obs": trees.allocate_tree(observation_space, row_count),
                "acts": trees.allocate_tree(action_space, row_count),
                "rews": np.zeros((row_count, *reward_shape)),
            }

        row_bytes = sum(leaf.nbytes for leaf in trees.iterate_leaves(allocate_buffer(1)))
        half_segment_length = BUFFER_BYTES // (2 * min(env_count, MAX_ENVS_PER_BUFFER) * row_bytes)
        self._spill_interval = min(max(half_segment_length, 2), 512)
        segment_length = 2 * self._spill_interval
        self._buffer = allocate_buffer(segment_length * env_count)
        self._all_env_ids = np.arange(env_count)
        self._segment_starts = self._all_env_ids * segment_length
        self._cursors = self._segment_starts.copy()
        self._spilled_chunks: dict[int, list[dict[str, Tree]]] = {}
        self._step_count = 0

    def start_episodes(self, env_ids: np.ndarray, obs: Tree) -> None:
        """Discard the data of `env_ids`, and store the first observations of their new episodes."""
        starts = self._segment_starts[env_ids]
        trees.put_rows(self._buffer["obs"], starts, obs)
        self._cursors[env_ids] = starts + 1
        if self._spilled_chunks:
            for env_id in env_ids.tolist():
                self._spilled_chunks.pop(env_id, None)

    def add_actions(self, env_ids: np.ndarray | None, actions: Tree) -> None:
        """Store `actions`. Call this before the step, because an env may modify its action in place."""
        action_buffer = trees.map_leaves(_widen_dtype, self._buffer["acts"], actions)
        self._buffer["acts"] = action_buffer
        trees.put_rows(action_buffer, self._cursors if env_ids is None else self._cursors[env_ids], actions)

    def add_transition(self, env_ids: np.ndarray | None, transition: Transition) -> dict[str, Any]:
        """Store a step's results, and return the info entries "rollout" and "_rollout" if an episode has ended."""
        buffer = self._buffer
        ended_rows = transition.ended
        cursors = self._cursors if env_ids is None else self._cursors[env_ids]
        trees.put_rows(buffer["obs"], cursors, transition.obs)
        buffer["rews"][cursors] = transition.reward
        if transition.final_obs is not None:
            trees.put_rows(buffer["obs"], cursors[ended_rows], transition.final_obs)
        if env_ids is None:
            env_ids = self._all_env_ids
            self._cursors += 1
        else:
            self._cursors[env_ids] += 1

        info_entries = self._build_info_entries(env_ids[ended_rows], transition) if len(ended_rows) else {}
        starting_rows = ended_rows
        if transition.stepped is not None:
            starting_rows = np.union1d(ended_rows, np.flatnonzero(~transition.stepped))
        if len(starting_rows):
            self.start_episodes(env_ids[starting_rows], trees.copy_rows(transition.obs, starting_rows))

        self._step_count += 1
        if self._step_count % self._spill_interval == 0:
            self._spill_segments(np.flatnonzero(self._cursors - self._segment_starts >= self._spill_interval))
        return info_entries

    def get_state(self, env_id: int) -> dict[str, Tree]:
        """Return a copy of all rows of one env's current episode."""
        chunks = [*self._spilled_chunks.get(env_id, ()), trees.take_rows(self._buffer, self._get_filled_slice(env_id))]
        return trees.map_leaves(lambda *arrays: np.concatenate(arrays), *chunks)

    def set_state(self, env_ids: np.ndarray, episode: dict[str, Tree]) -> None:
        """Continue `env_ids` from one result of `get_state`."""
        self._cursors[env_ids] = self._segment_starts[env_ids]
        self._spilled_chunks |= {env_id: [episode] for env_id in env_ids.tolist()}

    def _spill_segments(self, env_ids: np.ndarray) -> None:
        for env_id in env_ids.tolist():
            chunk = trees.copy_rows(self._buffer, self._get_filled_slice(env_id))
            self._spilled_chunks.setdefault(env_id, []).append(chunk)
        # An env that is still stepping has its pending action at the cursor.
        action_buffer = self._buffer["acts"]
        starts = self._segment_starts[env_ids]
        trees.put_rows(action_buffer, starts, trees.copy_rows(action_buffer, self._cursors[env_ids]))
        self._cursors[env_ids] = starts

    def _build_info_entries(self, ended_ids: np.ndarray, transition: Transition) -> dict[str, Any]:
        """Return the rollouts of `ended_ids`, which are the envs of the rows `transition.ended`."""
        ended_mask = transition.terminated | transition.truncated
        bounds = list(zip(self._segment_starts[ended_ids].tolist(), self._cursors[ended_ids].tolist(), strict=True))
        rollout = {}
        for key, values in self._buffer.items():
            offset = 0 if key == "obs" else 1
            if type(values) is np.ndarray:
                episodes = [values[start + offset : stop].copy() for start, stop in bounds]
            else:
                episodes = [trees.copy_rows(values, slice(start + offset, stop)) for start, stop in bounds]
            rollout[key] = np.empty(len(ended_mask), object)
            rollout[key][transition.ended] = trees.make_object_array(episodes)
            rollout[f"_{key}"] = ended_mask.copy()

        if self._spilled_chunks:  # The segment of a spilled episode holds only its last rows.
            for row, env_id in zip(transition.ended.tolist(), ended_ids.tolist(), strict=True):
                if env_id in self._spilled_chunks:
                    for key, values in self.get_state(env_id).items():
                        rollout[key][row] = values if key == "obs" else trees.take_rows(values, slice(1, None))
        return {"rollout": rollout, "_rollout": ended_mask}

    def _get_filled_slice(self, env_id: int) -> slice:
        return slice(self._segment_starts[env_id], self._cursors[env_id])


def _widen_dtype(action_buffer: np.ndarray, actions: np.ndarray) -> np.ndarray:
    """Convert the buffer to a wider dtype of `actions`. Envs get actions uncast, and a replay needs the same bits."""
    return action_buffer.astype(actions.dtype) if actions.itemsize > action_buffer.itemsize else action_buffer
