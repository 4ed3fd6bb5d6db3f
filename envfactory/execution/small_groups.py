"""Merges small groups of ranks with different settings into one, so that each does not need a separate shard."""

import dataclasses
import itertools
from collections.abc import Sequence
from typing import Any

from envfactory.core.batch import Batch
from envfactory.core.traits import Traits
from envfactory.run import RankGroup
from envfactory.simulator import Simulator


class PerRankSimulator(Simulator):
    """One task, where each rank's env comes from a simulator with that rank's settings."""

    def __init__(self, groups: Sequence[RankGroup]) -> None:
        self._first_simulator = groups[0].simulator
        self._simulators_by_rank = {rank: group.simulator for group in groups for rank in group.ranks}
        self.options = self._first_simulator.options

    def traits(self) -> Traits:
        return self._first_simulator.traits()

    def clips_rewards(self, rank: int) -> bool:
        return self._simulators_by_rank[rank].clips_rewards(rank)

    def make_batch(self, ranks: range, seeds: Sequence[int], threads: int) -> Batch:
        return self._first_simulator.make_single_envs(self._simulators_by_rank.__getitem__, ranks, seeds, threads)


def merge_small_groups(groups: Sequence[RankGroup]) -> list[RankGroup]:
    """Return `groups`, with adjacent ones merged where their envs can be in one batch."""
    merged_groups = []
    for _, group_iterator in itertools.groupby(groups, _get_merge_key):
        adjacent_groups = list(group_iterator)
        if len(adjacent_groups) == 1:
            merged_groups.append(adjacent_groups[0])
        else:
            ranks = range(adjacent_groups[0].ranks.start, adjacent_groups[-1].ranks.stop)
            merged_groups.append(RankGroup(ranks, PerRankSimulator(adjacent_groups)))
    return merged_groups


def _get_merge_key(group: RankGroup) -> Any:
    """Return a key that is equal for groups that can be merged, and unique for a group that cannot be."""
    simulator = group.simulator
    traits = simulator.traits()
    has_single_envs = traits.has_python_envs and type(simulator).make_env is not Simulator.make_env
    if not (simulator.options.is_small_group and (has_single_envs or traits.mixes_settings)):
        return group.ranks
    return simulator.options.env_id, dataclasses.replace(traits, spec=None, route="", step_cost=0, memory_per_env=0)
