"""A run: its validated options, and the simulator of each of its envs."""

import bisect
import dataclasses
import functools
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from envfactory.config.options import Options
from envfactory.core.unbatching import UnbatchedEnvs
from envfactory.simulator import Simulator
from envfactory.utils.missing_info_keys import MissingInfoKeyWarner

AGENT_RETURN_PREFIX = "return_"
"""With an agent's name, it forms a column of the episode log."""


class RankGroup(NamedTuple):
    """Consecutive ranks with the same task and settings."""

    ranks: range
    simulator: Simulator


@dataclass
class Run:
    """The result of `prepare_run`. The two vector envs of `train_test` share one."""

    options: Options
    env_ids: Sequence[Any]
    """The entries of the argument `env_id`, unchanged."""
    groups: Sequence[RankGroup]
    """Sorted by rank. Most runs have one group."""
    agents: Sequence[str] = ()
    """The agents of a multi-agent env. The vector env sets them, once its envs exist."""

    @property
    def simulators(self) -> list[Simulator]:
        """For each of `options.tasks`, the simulator of its first env."""
        return [self.get_simulator(rank) for rank in self.options.first_ranks[: len(self.options.tasks)]]

    @property
    def logged_info(self) -> list[str]:
        """The info keys that are logged for each episode: those of the tasks, and then those in `log_info`."""
        task_keys = [key for simulator in self.simulators for key in simulator.traits().logged_info]
        return list(dict.fromkeys([*task_keys, *self.options.log_info]))

    @property
    def log_columns(self) -> list[str]:
        """The names of `Episode.info_values`: `logged_info`, and then each agent's return."""
        return [*self.logged_info, *(f"{AGENT_RETURN_PREFIX}{agent}" for agent in self.agents)]

    @property
    def info_aggregates(self) -> dict[str, str]:
        """The aggregate of each of `logged_info`: the one in `log_info`, or else that of a task, or else "last"."""
        aggregates = dict.fromkeys(self.logged_info, "last")
        for simulator in self.simulators:
            task_entries = simulator.traits().logged_info
            if isinstance(task_entries, Mapping):
                aggregates |= task_entries
        return aggregates | {key: aggregate for key, aggregate in self.options.log_info.items() if aggregate}

    @functools.cached_property
    def missing_info_key_warner(self) -> MissingInfoKeyWarner:
        """One instance per run, so that the two vector envs of `train_test` warn only once."""
        return MissingInfoKeyWarner(self.options.log_info)

    @functools.cached_property
    def _unbatched_envs(self) -> UnbatchedEnvs:
        return UnbatchedEnvs(self.options.route, sum(len(group.ranks) for group in self.groups))

    def record_unbatched_env(self, rank: int, cause: str) -> None:
        """Update `options.route` and log the cause. This is the `UnbatchListener` of the run's executors."""
        self._unbatched_envs.add(rank, cause)
        self.options = dataclasses.replace(self.options, route=self._unbatched_envs.describe_route())

    def get_simulator(self, rank: int) -> Simulator:
        """Return the simulator that builds the env of `rank`."""
        group_index = bisect.bisect(self.groups, rank, key=lambda group: group.ranks.stop)
        return self.groups[group_index].simulator

    def slice_groups(self, ranks: range) -> list[RankGroup]:
        """Return the non-empty intersections of the groups with `ranks`."""
        groups = []
        for group in self.groups:
            intersection = range(max(group.ranks.start, ranks.start), min(group.ranks.stop, ranks.stop))
            if intersection:
                groups.append(RankGroup(intersection, group.simulator))
        return groups
