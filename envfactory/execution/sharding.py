"""Splits the ranks of a vector env into shards, and decides which of them run in the main process.

Each group of ranks, which has one task and one set of settings, is split separately. `PLACEMENT_RULES` decides where
its shards run.
"""

import enum
import itertools
import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

from envfactory.config.options import Options
from envfactory.core.errors import OptionError
from envfactory.execution import batched_layout
from envfactory.execution.local import ShardPlan
from envfactory.execution.self_contained import is_self_contained
from envfactory.run import RankGroup
from envfactory.simulator import Simulator
from envfactory.utils import system

MIN_SECONDS_PER_WORKER = 100e-6
"""If a shard steps in less time, communicating with its worker costs more than the worker saves."""
SECONDS_PER_EXTRA_WORKER = 5e-6
"""The time that each further worker adds to a step in the main process."""
MAX_SHARDS_PER_CORE = 4


class ShardAssignment(NamedTuple):
    """The envs of one shard, and whether the main process runs them."""

    simulator: Simulator
    plan: ShardPlan
    in_main_process: bool


class ShardLocation(enum.Enum):
    """Where the shards of one group run."""

    MAIN_PROCESS = enum.auto()
    WORKERS = enum.auto()
    MIXED = enum.auto()
    """The main process may step the first shard while workers step the others."""


class GroupProfile:
    """The facts about one group of ranks that its placement depends on.

    Args:
        group: The ranks and their simulator.
        vector_env_options: The options of the vector env.
        vector_env_size: The number of envs in all groups.
        core_count: The number of usable cores.
    """

    def __init__(self, group: RankGroup, vector_env_options: Options, vector_env_size: int, core_count: int) -> None:
        self.ranks, self.simulator = group
        self.options = self.simulator.options
        self.traits = self.simulator.traits()
        self.env_count = len(self.ranks)
        self.vector_env_options = vector_env_options
        self.vector_env_size = vector_env_size
        self.core_count = core_count

        batch_count = math.ceil(self.env_count / (self.options.batch_size or self.env_count))
        self.batch_count = min(batch_count, MAX_SHARDS_PER_CORE * core_count)
        """The shards that `batch_size` needs. `recv` returns whole shards, so none should be larger than a batch."""
        step_seconds = self.env_count * self.options.repeat * self.traits.step_cost
        self.useful_worker_count = count_useful_workers(step_seconds)
        """How many workers would each save more time than their communication costs."""
        self.rendering_would_hang = not system.can_render_in_process() and not self.traits.safe_in_caller
        """Whether the envs may use GL, which hangs in a fork of a process that has rendered."""
        self.max_threads = min(self.options.num_workers or core_count, core_count)
        self.batched_layout = _choose_batched_layout(self)
        """How `"auto"` splits a batched task whose serial part is large, or None."""


def count_useful_workers(step_seconds: float) -> int:
    """Return the number of processes that gives the shortest step, if all envs together take `step_seconds`.

    With n processes, a step takes `step_seconds / n + n * SECONDS_PER_EXTRA_WORKER`.
    """
    if step_seconds < 2 * MIN_SECONDS_PER_WORKER:
        return 1
    return int(math.sqrt(step_seconds / SECONDS_PER_EXTRA_WORKER))


def is_inline_backend(group: GroupProfile) -> bool:
    """Return whether the user passed `backend="inline"`."""
    return group.options.backend == "inline"


def simulator_needs_workers(group: GroupProfile) -> bool:
    """Return whether the simulator is unable to run in the main process."""
    return group.traits.needs_worker or group.traits.process_per_env or group.rendering_would_hang


def options_need_workers(group: GroupProfile) -> bool:
    """Return whether the user chose workers, or an option that only works on a worker."""
    options = group.vector_env_options
    return options.backend != "auto" or bool(options.step_timeout) or options.on_crash != "raise"


def is_single_env(group: GroupProfile) -> bool:
    """Return whether the vector env has one env, so that nothing can run in parallel."""
    return group.vector_env_size == 1


def needs_workers_for_transform(group: GroupProfile) -> bool:
    """Return whether a batched task would call a user's transform for many envs on one core, and can be split."""
    if group.traits.serial_step_cost is None or group.env_count < batched_layout.MIN_ENVS_FOR_TRANSFORM_WORKERS:
        return False
    if group.max_threads == 1 or not _can_split_except_for_transform(group):
        return False
    user_transforms = batched_layout.find_user_transforms(group.options.preprocessing_fn)
    return bool(user_transforms) and all(map(is_self_contained, user_transforms))


def has_large_serial_part(group: GroupProfile) -> bool:
    """Return whether a batched task is faster in several processes, which also parallelize its NumPy code."""
    return group.batched_layout is not None


def is_parallel_without_workers(group: GroupProfile) -> bool:
    """Return whether the simulator steps on threads, and workers would not speed up `send` and `recv`."""
    if not group.traits.has_own_threads:
        return False
    return group.batch_count == 1 or group.traits.steps_in_background or group.useful_worker_count <= group.batch_count


def can_share_work_with_main_process(group: GroupProfile) -> bool:
    """Return whether the main process can step one shard during a synchronous step, with identical results.

    Workers get copies of the user's code. Only envs in the main process would see later changes to its variables.
    """
    return _can_split_except_for_transform(group) and not callable(group.options.preprocessing_fn)


def _can_split_except_for_transform(group: GroupProfile) -> bool:
    options = group.options
    functions = (options.action_fn, options.reward_fn, options.termination_fn)
    has_user_functions = bool(options.wrappers or options.randomize) or any(map(callable, functions))
    return group.traits.safe_in_caller and group.batch_count == 1 and not has_user_functions


PLACEMENT_RULES: tuple[tuple[Callable[[GroupProfile], bool], ShardLocation], ...] = (
    (is_inline_backend, ShardLocation.MAIN_PROCESS),
    (simulator_needs_workers, ShardLocation.WORKERS),
    (options_need_workers, ShardLocation.WORKERS),
    (is_single_env, ShardLocation.MAIN_PROCESS),
    (needs_workers_for_transform, ShardLocation.MIXED),
    (has_large_serial_part, ShardLocation.MIXED),
    (is_parallel_without_workers, ShardLocation.MAIN_PROCESS),
    (can_share_work_with_main_process, ShardLocation.MIXED),
)
"""The first rule that applies decides. If none does, the shards run in workers."""


def choose_location(group: GroupProfile) -> ShardLocation:
    """Apply `PLACEMENT_RULES` to `group`."""
    for rule_applies, location in PLACEMENT_RULES:
        if rule_applies(group):
            return location
    return ShardLocation.WORKERS


def fits_threads_to_cores(group: GroupProfile) -> bool:
    """Return whether `group` is a batched task in several processes, whose threads together have one core each."""
    return group.traits.serial_step_cost is not None and choose_location(group) is not ShardLocation.MAIN_PROCESS


def assign_shards(groups: Sequence[GroupProfile]) -> list[ShardAssignment]:
    """Return the shards of all groups, in rank order.

    Raises:
        OptionError: `backend="inline"` was passed for a simulator that does not support it.
    """
    assignments: list[ShardAssignment] = []
    for group in groups:
        if is_inline_backend(group):
            _check_inline_backend(group)
        location = choose_location(group)
        num_workers = group.options.num_workers
        if location is ShardLocation.MAIN_PROCESS:
            shard_count = group.batch_count
            num_threads = min(num_workers or group.core_count, math.ceil(group.env_count / shard_count))
            inline_shard_count = group.env_count  # No group has more shards than envs.
        else:
            shard_count = _count_worker_shards(group, location, len(groups))
            num_threads = group.batched_layout.threads_per_shard if group.batched_layout else 1
            # The main process counts as one of `num_workers`, so it then takes a shard of only one group.
            is_main_process_free = num_workers in (None, 1) or not any(shard.in_main_process for shard in assignments)
            inline_shard_count = 1 if location is ShardLocation.MIXED and is_main_process_free else 0
        for index, ranks in enumerate(_split_ranks(group, shard_count)):
            seeds = [group.options.seed + rank for rank in ranks]
            plan = ShardPlan(ranks, num_threads, seeds, initial_episode_counts=[0] * len(ranks))
            assignments.append(ShardAssignment(group.simulator, plan, in_main_process=index < inline_shard_count))
    return assignments


def _choose_batched_layout(group: GroupProfile) -> batched_layout.BatchedLayout | None:
    serial_step_cost = group.traits.serial_step_cost
    if serial_step_cost is None or group.env_count < group.vector_env_size:
        return None
    if simulator_needs_workers(group) or options_need_workers(group) or not can_share_work_with_main_process(group):
        return None
    env_step_count = group.env_count * group.options.repeat
    physics_seconds = env_step_count * (group.traits.step_cost - serial_step_cost)
    core_count = min(group.max_threads, group.env_count)
    return batched_layout.choose_layout(physics_seconds, env_step_count * serial_step_cost, core_count)


def _check_inline_backend(group: GroupProfile) -> None:
    if group.rendering_would_hang and group.options.renders:
        raise OptionError("This process is a fork of one that has rendered, where GL hangs. Remove backend='inline'.")
    if group.traits.process_per_env and group.vector_env_size > 1:
        raise OptionError(f"{group.options.env_id} needs a process per env. Remove backend='inline'.")


def _count_worker_shards(group: GroupProfile, location: ShardLocation, group_count: int) -> int:
    """Return the number of shards for a group whose location is `WORKERS` or `MIXED`."""
    if not group.traits.is_divisible:
        return 1
    if group.traits.process_per_env:
        return group.env_count
    if group.batched_layout:
        return group.batched_layout.shard_count
    if group.options.num_workers:
        proportional_count = group.options.num_workers * group.env_count // group.vector_env_size
        return min(max(1, proportional_count), group.env_count)
    # Tasks differ in cost, so each group is spread over all cores.
    shard_count = min(group.core_count, math.ceil(MAX_SHARDS_PER_CORE * group.core_count / group_count))
    # Where workers are required, only a batched task without user functions has a reliable enough `step_cost`.
    is_cost_known = group.traits.serial_step_cost is not None and can_share_work_with_main_process(group)
    is_split_by_cost = location is ShardLocation.MIXED and not needs_workers_for_transform(group)
    if is_split_by_cost or (is_cost_known and group.options.backend != "ray"):
        shard_count = min(shard_count, group.useful_worker_count)
    return max(min(shard_count, group.env_count), group.batch_count)


def _split_ranks(group: GroupProfile, shard_count: int) -> list[range]:
    """Split the ranks evenly, and also between training and validation if the simulator cannot mix them."""
    boundaries = {group.ranks.start + group.env_count * index // shard_count for index in range(shard_count + 1)}
    first_validation_rank = group.options.ranks.start + group.options.num_train
    if not group.traits.mixes_splits and first_validation_rank in group.ranks:
        boundaries.add(first_validation_rank)
    return [range(start, stop) for start, stop in itertools.pairwise(sorted(boundaries))]
