"""The returns and lengths of episodes. They are counted in the main process, so they survive a worker's crash."""

import time
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from envfactory.core.agents import AGENT_RETURNS_KEY
from envfactory.core.episodes import Episode
from envfactory.core.transition import Transition
from envfactory.vector.info_aggregates import REDUCTIONS, InfoAggregate, read_numbers


class EpisodeStatistics:
    """The return, length, duration and info aggregates of each env's current episode.

    Args:
        ranks: The ranks of the envs.
        info_aggregates: The aggregate of each info entry to log, by name.
        report_episode: Called with each finished or interrupted episode.
        reward_shape: The shape of one env's reward. With an agent axis, an episode's return is the sum over agents.
    """

    def __init__(
        self,
        ranks: range,
        info_aggregates: Mapping[str, str],
        report_episode: Callable[[Episode], None] | None,
        reward_shape: tuple[int, ...] = (),
    ) -> None:
        env_count = len(ranks)
        self.aggregates = {
            name: InfoAggregate(name, aggregate, env_count)
            for name, aggregate in info_aggregates.items()
            if aggregate in REDUCTIONS
        }
        self._first_rank = ranks.start
        self._logged_info = list(info_aggregates)
        self._report_episode = report_episode
        self._returns = np.zeros((env_count, *reward_shape))
        self._has_agents = bool(reward_shape)
        self._start_times = np.zeros(env_count)
        # Counts are relative to `vector_step_count`, so that a step of all envs increments only one integer.
        self.vector_step_count = 0
        self._start_steps = np.zeros(env_count, np.int64)  # episode length = vector_step_count - start step
        self._step_count_offsets = np.zeros(env_count, np.int64)  # total steps = vector_step_count + offset

    def add_transition(self, env_ids: np.ndarray | None, transition: Transition) -> None:
        """Add the raw rewards and the steps of `transition`, whose rows belong to `env_ids`, or to all for None."""
        if env_ids is None:
            self._returns += transition.score
            self.vector_step_count += 1
            if transition.stepped is not None:
                is_idle = ~transition.stepped
                self._start_steps += is_idle
                self._step_count_offsets -= is_idle
        else:
            self._returns[env_ids] += transition.score
            step_counts = 1 if transition.stepped is None else transition.stepped
            self._start_steps[env_ids] -= step_counts
            self._step_count_offsets[env_ids] += step_counts

    def aggregate_infos(self, env_ids: np.ndarray | None, info: dict[str, Any], selected: np.ndarray | None) -> None:
        """Add the `selected` rows of a step's vector info, or all rows for None, to the aggregates."""
        for aggregate in self.aggregates.values():
            aggregate.update(env_ids, info, selected)

    def get_step_counts(self) -> np.ndarray:
        """Return the number of steps that each env has taken in this process."""
        return self.vector_step_count + self._step_count_offsets

    def get_lengths(self, env_ids: np.ndarray) -> np.ndarray:
        """Return the lengths of the current episodes of `env_ids`."""
        return self.vector_step_count - self._start_steps[env_ids]

    def finish_episodes(
        self, env_ids: np.ndarray | None, transition: Transition, last_info: dict[str, Any]
    ) -> dict[str, Any]:
        """Report the episodes of `transition.episode_over`, and return the info entries "episode" and "_episode"."""
        episode_over = transition.episode_over
        assert episode_over is not None
        now = time.monotonic()
        row_count = len(episode_over)
        finished_rows = episode_over.nonzero()[0]
        if not len(finished_rows):
            return {}
        # Indexing with an integer is faster than with an array of one element.
        index: Any = finished_rows.item() if len(finished_rows) == 1 else finished_rows
        finished_ids = index if env_ids is None else env_ids[index]

        returns = np.zeros(row_count)
        lengths = np.zeros(row_count, np.int64)
        durations = np.zeros(row_count)
        lengths[index] = self.vector_step_count - self._start_steps[finished_ids]
        durations[index] = now - self._start_times[finished_ids]
        episode = {
            "r": returns,
            "_r": episode_over.copy(),
            "l": lengths,
            "_l": episode_over.copy(),
            "t": durations,
            "_t": episode_over.copy(),
        }
        if self._has_agents:
            agent_returns = np.zeros((row_count, self._returns.shape[1]))
            agent_returns[index] = self._returns[finished_ids]
            np.add.reduce(agent_returns, axis=1, out=returns)
            episode[AGENT_RETURNS_KEY] = agent_returns
            episode[f"_{AGENT_RETURNS_KEY}"] = episode_over.copy()
        else:
            returns[index] = self._returns[finished_ids]
        logged_keys = self._logged_info
        for key in logged_keys:
            if key in self.aggregates:
                episode[key], episode[f"_{key}"] = self.aggregates[key].get_results(env_ids, episode_over)
            else:
                episode[key], episode[f"_{key}"] = read_numbers(last_info, key, episode_over)
        self.reset_counters(finished_ids, now)

        if self._report_episode:
            for row in finished_rows.tolist():
                rank = self._first_rank + (row if env_ids is None else env_ids.item(row))
                timed_out = transition.truncated.item(row) and not transition.terminated.item(row)
                info_values: Any = ()
                if logged_keys:
                    info_values = [episode[key].item(row) if episode[f"_{key}"][row] else None for key in logged_keys]
                if self._has_agents:
                    info_values = [*info_values, *agent_returns[row].tolist()]
                self._report_episode(
                    Episode(rank, returns.item(row), lengths.item(row), now, timed_out, False, info_values)
                )
        return {"episode": episode, "_episode": episode_over}

    def get_state(self, env_id: int) -> dict[str, Any]:
        """Return the counters of one env's current episode as plain data."""
        state: dict[str, Any] = {
            "return": self._returns[env_id].tolist(),
            "length": self.vector_step_count - self._start_steps.item(env_id),
            "seconds": time.monotonic() - self._start_times.item(env_id),
        }
        if self.aggregates:
            state["info_aggregates"] = {
                name: aggregate.get_state(env_id) for name, aggregate in self.aggregates.items()
            }
        return state

    def set_state(self, env_ids: np.ndarray, state: dict[str, Any]) -> None:
        """Load one result of `get_state` into `env_ids`."""
        self._returns[env_ids] = state["return"]
        self._start_steps[env_ids] = self.vector_step_count - state["length"]
        self._start_times[env_ids] = time.monotonic() - state["seconds"]
        for name, aggregate in self.aggregates.items():
            aggregate.set_state(env_ids, state.get("info_aggregates", {}).get(name), state["length"])

    def reset_counters(self, env_ids: Any, start_time: float) -> None:
        """Start counting a new episode in `env_ids`, which may be any NumPy index."""
        self._returns[env_ids] = 0
        self._start_steps[env_ids] = self.vector_step_count
        self._start_times[env_ids] = start_time
        if self.aggregates:
            for aggregate in self.aggregates.values():
                aggregate.reset(env_ids)

    def log_interrupted_episodes(self, env_ids: slice) -> None:
        """Report the episodes of `env_ids` as interrupted by a crash, unless they have no steps, and reset them."""
        now = time.monotonic()
        for env_id in range(env_ids.start, env_ids.stop):
            length = self.vector_step_count - self._start_steps.item(env_id)
            if self._report_episode and length:
                rank = self._first_rank + env_id
                info_values: list[float | None] = [None] * len(self._logged_info)
                if self._has_agents:
                    info_values += self._returns[env_id].tolist()
                score = self._returns[env_id].sum().item()
                self._report_episode(Episode(rank, score, length, now, True, True, info_values))
        self.reset_counters(env_ids, now)
