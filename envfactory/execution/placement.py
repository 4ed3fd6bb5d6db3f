"""Assigns shards to workers, and starts their hosts. `sharding.py` has the rules that define the shards."""

import contextlib
import logging
import os
from collections.abc import Sequence
from typing import IO, TYPE_CHECKING

from envfactory.config.options import Options, check_memory
from envfactory.execution import sharding
from envfactory.execution.hosts import Host, InlineHost, ProcessHost
from envfactory.execution.shared_host import HostMultiplexer, SharedHost
from envfactory.execution.small_groups import merge_small_groups
from envfactory.ipc import broadcast
from envfactory.ipc.parent_state import ParentProcessState
from envfactory.ipc.reaper import ProcessGroupReaper
from envfactory.ipc.shared_bytes import FileBytesStore, SharedBytesStore
from envfactory.run import Run
from envfactory.simulator import Simulator
from envfactory.utils import launcher, system

if TYPE_CHECKING:
    from envfactory.execution.ray import RayActorFactory

logger = logging.getLogger("envfactory")

WORKER_MEMORY_BYTES = 30_000_000


class Placement:
    """The shards of one vector env, the worker of each, and the resources that their hosts share."""

    def __init__(self, run: Run, ranks: range) -> None:
        self._options = run.options
        rank_groups = merge_small_groups(run.slice_groups(ranks))
        self._ray = _create_actor_factory(run.options, ranks) if run.options.backend == "ray" else None
        self._core_count = self._ray.core_count if self._ray else system.count_usable_cores()
        groups = [sharding.GroupProfile(group, run.options, len(ranks), self._core_count) for group in rank_groups]
        self.assignments = sharding.assign_shards(groups)
        self._uses_main_process = any(assignment.in_main_process for assignment in self.assignments)
        self.is_local = len(self.assignments) == 1 and self._uses_main_process
        """Whether there is just one shard, in the main process."""

        self._worker_indices = self._assign_workers()
        """By shard index, for the shards outside the main process."""
        self._shard_indices: dict[int, list[int]] = {}
        """By worker index."""
        for shard_index, worker_index in self._worker_indices.items():
            self._shard_indices.setdefault(worker_index, []).append(shard_index)
        needs_workers = any(
            sharding.simulator_needs_workers(group) or sharding.options_need_workers(group) for group in groups
        )
        self.could_be_inline = bool(self._worker_indices) and not needs_workers
        """Whether envs run in workers only for speed."""
        self.forwards_proxies = self.could_be_inline and any(
            sharding.needs_workers_for_transform(group) or sharding.has_large_serial_part(group) for group in groups
        )
        """See `Executor.forwards_proxies`."""

        process_count = len(self._shard_indices) + int(self._uses_main_process)
        uses_threads = any(
            group.traits.has_own_threads and not sharding.fits_threads_to_cores(group) for group in groups
        )
        self._spins = self._core_count > 1 and process_count <= self._core_count and not uses_threads
        """Whether to busy-wait for messages, which is faster only if every process has a free core."""
        if not self._ray:
            env_bytes = sum(group.env_count * group.traits.memory_per_env for group in groups)
            description = f"{len(ranks):,} envs in {len(self.assignments)} shards"
            check_memory(env_bytes + process_count * WORKER_MEMORY_BYTES, description)
            _warn_if_share_is_unknown(run.options, process_count)

        self.shared_memory: IO[bytes] | None = None
        self.broadcaster: broadcast.Broadcaster | None = None
        """Set when the first worker starts, if the workers are on this machine and have one shard each."""
        self.broadcast_memory: IO[bytes]
        self._snapshot_store: SharedBytesStore | None = self._ray.object_store if self._ray else None
        self._descriptors: list[int] = []
        """The file descriptors that every worker inherits."""
        self._resources = contextlib.ExitStack()
        self._reaper: ProcessGroupReaper | None = None
        self._multiplexers: dict[int, HostMultiplexer] = {}
        self._parent_states: dict[Simulator, ParentProcessState] = {}

    def _assign_workers(self) -> dict[int, int]:
        """Return a worker index for each shard outside the main process. Shards beyond the limit share workers."""
        exclusive_shards = []
        shareable_shards = []
        for shard_index, assignment in enumerate(self.assignments):
            if assignment.in_main_process:
                continue
            if assignment.simulator.traits().process_per_env:
                exclusive_shards.append(shard_index)
            else:
                shareable_shards.append(shard_index)

        worker_limit = self._options.num_workers or sharding.MAX_SHARDS_PER_CORE * self._core_count
        if self._options.num_workers and self._uses_main_process:
            worker_limit -= 1
        if self._ray:
            self._ray.require_actors(len(exclusive_shards) + min(1, len(shareable_shards)))
            worker_limit = min(worker_limit, self._ray.actor_limit - len(exclusive_shards))
        env_counts = [0] * min(max(1, worker_limit), len(shareable_shards))
        worker_indices = {}
        for shard_index in shareable_shards:
            worker_index = env_counts.index(min(env_counts))
            env_counts[worker_index] += len(self.assignments[shard_index].plan.ranks)
            worker_indices[shard_index] = worker_index
        for worker_index, shard_index in enumerate(exclusive_shards, len(env_counts)):
            worker_indices[shard_index] = worker_index
        return worker_indices

    def count_concurrent_inline_shards(self) -> int:
        """Return how many shards in the main process can step on their background threads without sharing cores."""
        thread_count = max(assignment.plan.num_threads for assignment in self.assignments)
        return max(1, (self._options.num_workers or self._core_count) // thread_count)

    def get_worker_ranks(self, shard_index: int) -> Sequence[int]:
        """Return the ranks that fail if the shard's host fails."""
        if self.assignments[shard_index].in_main_process:
            return self.assignments[shard_index].plan.ranks
        shard_indices = self._shard_indices[self._worker_indices[shard_index]]
        return [rank for index in shard_indices for rank in self.assignments[index].plan.ranks]

    def start_host(self, shard_index: int) -> Host:
        """Return a host for the shard. A new process starts unless the shard shares a worker that is running."""
        if self.assignments[shard_index].in_main_process:
            return InlineHost()
        worker_index = self._worker_indices[shard_index]
        if len(self._shard_indices[worker_index]) == 1:
            return self._start_worker(worker_index)
        multiplexer = self._multiplexers.get(worker_index)
        if multiplexer is None or multiplexer.failure is not None:
            if multiplexer:
                multiplexer.close(timeout=0)
            multiplexer = HostMultiplexer(self._start_worker(worker_index))
            self._multiplexers[worker_index] = multiplexer
        return SharedHost(multiplexer, shard_index)

    def _start_worker(self, worker_index: int) -> Host:
        if self._ray:
            return self._ray.start_actor(worker_index)
        if self._reaper is None:
            self._open_shared_resources()
            self._reaper = self._resources.enter_context(contextlib.closing(ProcessGroupReaper()))
        return ProcessHost(self._reaper, self._descriptors, self._spins)

    def _open_shared_resources(self) -> None:
        self.shared_memory = self._open_shared_file()
        self._snapshot_store = FileBytesStore(self._open_shared_file())
        worker_count = len(self._shard_indices)
        if broadcast.IS_SUPPORTED and worker_count == len(self._worker_indices):
            self.broadcast_memory = self._open_shared_file()
            # Without a core of its own, a main process that spins would take time from a worker.
            has_free_core = self._uses_main_process or worker_count < self._core_count
            self.broadcaster = broadcast.Broadcaster(worker_count, spins=self._spins and has_free_core)
            self._resources.callback(self.broadcaster.close)
            self._descriptors += self.broadcaster.descriptors

    def _open_shared_file(self) -> IO[bytes]:
        file = self._resources.enter_context(system.create_anonymous_file())
        self._descriptors.append(file.fileno())
        return file

    def get_build_source(self, shard_index: int) -> Simulator | ParentProcessState:
        """Return `BuildRequest.source` for the shard. A snapshot is cached, so that a restart gets the same one."""
        assignment = self.assignments[shard_index]
        simulator = assignment.simulator
        if assignment.in_main_process:
            return simulator
        if simulator not in self._parent_states:
            actor_env_vars = self._options.ray_options.get("runtime_env", {}).get("env_vars", ())
            self._parent_states[simulator] = ParentProcessState.capture(
                simulator, same_machine=not self._ray, excluded_env_vars=actor_env_vars, store=self._snapshot_store
            )
        return self._parent_states[simulator]

    def close(self) -> None:
        """Kill any remaining subprocesses, and close the shared memory."""
        if self._ray:
            self._ray.object_store.object_refs.clear()
        self._resources.close()


def _warn_if_share_is_unknown(options: Options, process_count: int) -> None:
    """Warn if a replica starts a process on every core because nothing states how many replicas the machine has."""
    is_share_known = launcher.read_integer_variable(*launcher.PROCESS_COUNT_VARIABLES, "SLURM_CPUS_PER_TASK")
    takes_all_cores = process_count >= (os.cpu_count() or 1) > 1
    if options.replica and takes_all_cores and not (options.num_workers or is_share_known):
        logger.warning(
            "replica=%d uses all cores of this machine. If other replicas run on it, set the environment variables "
            "LOCAL_WORLD_SIZE and LOCAL_RANK, as torchrun does, or pass num_workers.",
            options.replica,
        )


def _create_actor_factory(options: Options, ranks: range) -> "RayActorFactory":
    from envfactory.execution import ray  # Ray is an optional dependency.

    factory = ray.RayActorFactory(options.ray_options)
    # The training env of `train_test` starts first, and must leave resources for the test env.
    later_fraction = (options.ranks.stop - ranks.stop) / options.num_envs
    factory.reserve_capacity(later_fraction, options.num_workers)
    return factory
