"""Runs envs in several shards that step in parallel. Splits each request among them, and gathers their results."""

import contextlib
import functools
import logging
import operator
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

import numpy as np
from gymnasium.vector import AutoresetMode

from envfactory.config.options import Options, check_memory
from envfactory.core.agents import check_same_agents
from envfactory.core.env_spaces import merge_shard_spaces
from envfactory.core.errors import EnvError, describe_ranks
from envfactory.core.transition import Transition
from envfactory.core.unbatching import CALLBACK_CAUSE, UnbatchListener
from envfactory.execution import env_errors
from envfactory.execution.broadcast_memory import BroadcastLayout
from envfactory.execution.broadcast_step import BroadcastStepper
from envfactory.execution.buffers import SharedFile, StepBuffers, compute_buffer_size
from envfactory.execution.env_requests.base import EnvRequest
from envfactory.execution.env_requests.settings import AssignmentLog
from envfactory.execution.executor import BatchSpec, Executor
from envfactory.execution.handle import ShardHandle
from envfactory.execution.inline_advisor import InlineBackendAdvisor
from envfactory.execution.messages import BuildRequest, ResetRequest, SetStateRequest, StepReply, StepRequest
from envfactory.execution.observation_slots import MIN_OBSERVATION_BYTES, SLOT_COUNT
from envfactory.execution.packed_infos import PackedInfos
from envfactory.execution.placement import Placement
from envfactory.execution.recovery import Recovery
from envfactory.execution.reply_merging import add_replies
from envfactory.execution.reply_poller import ReplyPoller
from envfactory.pipeline.autoreset import ResetOptions
from envfactory.utils import trees
from envfactory.utils.trees import Tree

logger = logging.getLogger("envfactory")

CLOSE_TIMEOUT_AFTER_FAILURE = 0.5


class DistributedExecutor(Executor):
    """Splits each call among the shards and merges their replies. `Recovery` handles a shard that fails."""

    def __init__(self, options: Options, placement: Placement) -> None:
        self._placement = placement
        self.forwards_proxies = placement.forwards_proxies
        self._same_step = options.autoreset_mode is AutoresetMode.SAME_STEP
        self._poller = ReplyPoller(options, placement.count_concurrent_inline_shards())
        self._shards: list[ShardHandle] = []
        self.assignment_log = AssignmentLog()
        self._recovery: Recovery | None = None
        """None during startup, when a failure is always raised."""
        self._broadcast: BroadcastStepper | None = None
        self._restarts_on_crash = options.on_crash == "restart"
        self._inline_advisor = InlineBackendAdvisor(options.env_id) if placement.could_be_inline else None
        try:
            self._start_hosts()
            self._build_envs()
            self._attach_buffers()
            self._subscribe_workers()
        except BaseException:
            env_errors.close_ignoring_errors(self.close, CLOSE_TIMEOUT_AFTER_FAILURE)
            raise

    def _start_hosts(self) -> None:
        first_rank = self._placement.assignments[0].plan.ranks.start
        for index, assignment in enumerate(self._placement.assignments):
            ranks = assignment.plan.ranks
            shard = ShardHandle(
                index=index,
                env_id=assignment.simulator.options.env_id,
                ranks=ranks,
                rows=slice(ranks.start - first_rank, ranks.stop - first_rank),
                host=self._placement.start_host(index),
                worker_ranks=self._placement.get_worker_ranks(index),
            )
            self._shards.append(shard)
        self._num_envs = self._shards[-1].rows.stop
        self._multiplexed_shards = [shard for shard in self._shards if shard.host.is_multiplexed]
        self._inline_shards = [shard for shard in self._shards if shard.host.is_inline]
        # Inline shards come first, so that the main process steps its envs while the workers step the others.
        self._shards_in_wait_order = sorted(self._shards, key=lambda shard: not shard.host.is_inline)

    def _build_envs(self) -> None:
        with _wrap_pickling_errors("The env, or one of its functions or settings,"):
            requests = {
                shard: BuildRequest(self._placement.get_build_source(shard.index), assignment.plan, shard.env_id)
                for shard, assignment in zip(self._shards, self._placement.assignments, strict=True)
            }
        self._send_requests(requests)
        self.batch_spec = _merge_specs(self._shards, self._collect_replies(requests))
        self._actions_by_value = not trees.has_fixed_size(self.batch_spec.action_space)

    def _attach_buffers(self) -> None:
        spec = self.batch_spec
        check_memory(3 * compute_buffer_size(spec, self._num_envs), f"The observations of {self._num_envs:,} envs")
        shared_memory = self._placement.shared_memory
        shared_file = None
        if shared_memory and trees.has_fixed_size(spec.observation_space):
            shared_file = SharedFile(shared_memory.fileno(), self._num_envs)
            self._buffers = StepBuffers.map_shared_file(spec, shared_file)
        else:
            self._buffers = StepBuffers.create(spec, self._num_envs)
        requests = {shard: shard.make_attach_request(self._buffers, shared_file) for shard in self._shards}
        self._send_requests(requests)
        self._collect_replies(requests)
        self._recovery = Recovery(
            self._placement,
            self._buffers,
            shared_file,
            self.assignment_log,
            self._poller,
            restarts_on_crash=self._restarts_on_crash,
            on_restart=lambda rows: self.on_restart(rows),  # The vector env sets `on_restart` later.
        )

    def _subscribe_workers(self) -> None:
        """Set up broadcast steps, if the workers and the spaces allow them."""
        placement = self._placement
        if not placement.broadcaster or self._actions_by_value:
            return
        if not trees.has_fixed_size(self.batch_spec.observation_space):
            return
        shards = [shard for shard in self._shards if not shard.host.is_inline]
        observation_bytes = sum(leaf.nbytes for leaf in trees.iterate_leaves(self._buffers.obs))
        layout = BroadcastLayout(
            descriptor=placement.broadcast_memory.fileno(),
            action_space=self.batch_spec.action_space,
            observation_space=self.batch_spec.observation_space,
            num_envs=self._num_envs,
            worker_count=len(shards),
            observation_slot_count=SLOT_COUNT if observation_bytes >= MIN_OBSERVATION_BYTES else 0,
        )
        self._broadcast = BroadcastStepper(placement.broadcaster, layout, shards)
        requests = {shard: shard.subscribe_request for shard in shards}
        self._send_requests(requests)
        self._collect_replies(requests)

    def set_unbatch_listener(self, listener: UnbatchListener) -> None:
        for shard in self._shards:
            shard.on_unbatch = listener
            if self.forwards_proxies and shard.host.is_inline:
                shard.on_unbatch = functools.partial(_reject_callback, listener, shard.env_id)

    def set_video_ranks(self, ranks: Sequence[int]) -> None:
        for shard in self._shards:
            shard.set_video_ranks(ranks)

    def step(self, actions: Tree) -> Transition:
        """Send the actions, wait for all replies, and read the results from the buffers."""
        start_time = time.monotonic()
        self._send_to_all(actions, start_time)
        transition = self._receive_from_all()

        if self._inline_advisor:
            step_seconds = time.monotonic() - start_time
            needs_more_steps = self._inline_advisor.record_step(step_seconds, self._buffers.busy_seconds)
            if not needs_more_steps:
                self._inline_advisor = None
        return transition

    def _send_to_all(self, actions: Tree, send_time: float) -> None:
        """Start a step of all envs: by broadcast in the workers if possible, and otherwise with a request per shard."""
        shards = self._shards_in_wait_order
        if self._broadcast and self._broadcast.start_step(actions, send_time):
            shards = self._inline_shards
        is_array = type(actions) is np.ndarray
        for shard in shards:
            shard_actions = actions[shard.rows] if is_array else trees.take_rows(actions, shard.rows)
            shard.send_step(None, shard_actions, send_time, self._actions_by_value)
            self._poller.running.append(shard)
        if self._multiplexed_shards:
            self._flush_requests()

    def _receive_from_all(self) -> Transition:
        """Return the transition of a step of all envs."""
        poller = self._poller
        for shard in poller.running:  # Inline batches with background threads then step concurrently.
            shard.host.begin_request()
        broadcast = self._broadcast
        if broadcast and broadcast.is_pending:
            if poller.running:
                poller.wait_for_all(self._handle_reply)  # Steps the inline shards.
            if broadcast.wait_for_replies(poller.poll_interval):
                return self._finish_broadcast(broadcast)
            self._convert_broadcast_to_requests()
        poller.wait_for_all(self._handle_reply)
        poller.finished.clear()
        return self._gather_transition(None, self._shards)

    def _finish_broadcast(self, broadcast: BroadcastStepper) -> Transition:
        """Return the transition of a broadcast step whose replies have all arrived."""
        replies = []
        handled_shards = list(self._inline_shards)
        for shards, reply in broadcast.take_replies():
            if type(reply) is PackedInfos:
                replies.append((shards[0].rows.start, shards[-1].rows.stop, reply))
                continue
            (shard,) = shards
            handled_shards.append(shard)
            broadcast.assign_request(shard)
            if not self._handle_reply(shard, shard.unwrap_reply(reply)):
                self._poller.running.append(shard)
        if self._restarts_on_crash:
            for shard in set(broadcast.shards).difference(handled_shards):
                broadcast.assign_request(shard)
                self._handle_reply(shard, None)
        restarted_shards = self._poller.running.copy()
        if restarted_shards:
            self._poller.wait_for_all(self._handle_reply)
        self._poller.finished.clear()

        obs = broadcast.take_observations(self._buffers.obs, self._inline_shards + restarted_shards)
        transition = self._buffers.read_transition(None, self._same_step, obs)
        for shard in handled_shards:
            if shard.reply:
                replies.append((shard.rows.start, shard.rows.stop, shard.reply))
        if replies:
            replies.sort(key=operator.itemgetter(0))
            add_replies(transition, replies)
        return transition

    def _convert_broadcast_to_requests(self) -> None:
        """Hand a pending broadcast step over to the poller, which tracks each shard separately."""
        if self._broadcast and self._broadcast.is_pending:
            self._poller.running += self._broadcast.request_replies()

    def _get_pending_shards(self) -> list[ShardHandle]:
        broadcast_shards = self._broadcast.shards if self._broadcast and self._broadcast.is_pending else ()
        return [*self._poller.running, *self._poller.finished, *broadcast_shards]

    def check_idle(self, ids: np.ndarray | None) -> None:
        for shard in self._get_pending_shards():
            if ids is None or ids.searchsorted(shard.rows.start) < ids.searchsorted(shard.rows.stop):
                raise env_errors.make_step_pending_error(shard.rows.start, shard.rows.stop)

    def send(self, ids: np.ndarray | None, actions: Tree) -> None:
        send_time = time.monotonic()
        self._inline_advisor = None  # The main process does other work while the envs step, so it needs the workers.
        if ids is None:
            self._send_to_all(actions, send_time)
        else:
            for shard, local_ids, positions in self._split_ids(ids):
                if len(local_ids) == len(shard.ranks):
                    local_ids = None
                shard.send_step(local_ids, trees.take_rows(actions, positions), send_time, self._actions_by_value)
                self._poller.running.append(shard)
            self._flush_requests()
        self._poller.begin_next_requests()

    def _flush_requests(self) -> None:
        """Start the requests of shards that share a worker, so that all workers run in parallel."""
        for shard in self._multiplexed_shards:
            shard.host.begin_request()

    def recv(self, count: int) -> tuple[np.ndarray | None, Transition]:
        if count == self._num_envs:
            return None, self._receive_from_all()
        self._convert_broadcast_to_requests()
        if count == sum(map(len, self.get_pending_ids())):
            shards = self._wait_for_all()
        else:
            shards = self._poller.wait_for_first(self._handle_reply, count)
        shards.sort(key=lambda shard: shard.index)
        received_ids = np.concatenate([shard.get_request_ids() for shard in shards])
        ids = None if len(received_ids) == self._num_envs else received_ids
        return ids, self._gather_transition(ids, shards)

    def get_pending_ids(self) -> list[np.ndarray]:
        if self._broadcast and self._broadcast.is_pending:
            return [shard.env_ids for shard in self._shards]
        return [shard.get_request_ids() for shard in self._get_pending_shards()]

    def _gather_transition(self, ids: np.ndarray | None, shards: Iterable[ShardHandle]) -> Transition:
        """Combine the buffers' rows `ids` with the replies of `shards`, which must be in index order."""
        transition = self._buffers.read_transition(ids, self._same_step)
        replies = []
        stop = 0
        for shard in shards:
            start = stop
            stop = shard.rows.stop if ids is None else start + len(shard.get_request_ids())
            if shard.reply:
                replies.append((start, stop, shard.reply))
        if replies:
            add_replies(transition, replies)
        return transition

    def start_reset(
        self, ids: np.ndarray, seeds: Sequence[int | None] | None, options: ResetOptions, may_resume: bool
    ) -> Callable[[], Transition]:
        assert self._recovery
        requests = {}
        for shard, local_ids, positions in self._split_ids(ids):
            shard_seeds = seeds[positions] if seeds else None
            shard_options = options[positions] if isinstance(options, list) else options
            requests[shard] = ResetRequest(local_ids, shard_seeds, shard_options, may_resume)
            self._recovery.record_seeds(shard, requests[shard])
        self._send_requests(requests)

        def finish_reset() -> Transition:
            self._collect_replies(requests)
            return self._gather_transition(ids, requests)

        return finish_reset

    def set_state(self, ids: np.ndarray, states: np.ndarray) -> Transition:
        requests = {
            shard: SetStateRequest(local_ids, states[positions]) for shard, local_ids, positions in self._split_ids(ids)
        }
        self._send_requests(requests)
        self._collect_replies(requests)
        return self._gather_transition(ids, requests)

    def start_request(self, request: EnvRequest) -> Callable[[], Sequence[Any]]:
        requests = {
            shard: request.select_envs(local_ids, positions)
            for shard, local_ids, positions in self._split_ids(request.ids)
        }
        self._send_requests(requests)
        return lambda: [result for reply in self._collect_replies(requests) for result in reply]

    def get_latest_obs(self) -> Tree:
        return trees.copy_tree(self._buffers.obs)

    def _split_ids(self, ids: np.ndarray) -> list[tuple[ShardHandle, Any, slice]]:
        """Return each shard that has envs of `ids`, with their indices in the shard and their positions in `ids`."""
        boundaries = ids.searchsorted([shard.rows.start for shard in self._shards] + [self._num_envs]).tolist()
        return [
            (shard, ids[start:stop] - shard.rows.start, slice(start, stop))
            for shard, start, stop in zip(self._shards, boundaries, boundaries[1:], strict=False)
            if start < stop
        ]

    def _send_requests(self, requests: dict[ShardHandle, Any]) -> None:
        """Start `requests`. `_collect_replies` waits for them."""
        try:
            with _wrap_pickling_errors("An argument"):
                for shard, request in requests.items():
                    shard.send(request, time.monotonic())
                    self._poller.running.append(shard)
        except TypeError:
            self._wait_for_all()
            raise
        self._flush_requests()

    def _collect_replies(self, requests: dict[ShardHandle, Any]) -> list[Any]:
        """Wait until all replies have arrived. Then return them, or raise the first that is an exception."""
        self._wait_for_all()
        for shard in requests:
            if isinstance(shard.reply, Exception):
                raise shard.reply
        return [shard.reply for shard in requests]

    def _wait_for_all(self) -> list[ShardHandle]:
        self._poller.wait_for_all(self._handle_reply)
        finished_shards = list(self._poller.finished)
        self._poller.finished.clear()
        return finished_shards

    def wait_for_replies(self, timeout: float) -> bool:
        poller = self._poller
        deadline = time.monotonic() + timeout
        if self._broadcast and self._broadcast.is_pending:
            poller.wait_for_all(self._handle_reply)  # Steps the inline shards.
            if self._broadcast.wait_for_replies(max(0, min(poller.poll_interval, deadline - time.monotonic()))):
                return True
            self._convert_broadcast_to_requests()
        return poller.wait_for_all(self._handle_reply, deadline)

    def has_pending_replies(self) -> bool:
        return bool(self._get_pending_shards())

    def _handle_reply(self, shard: ShardHandle, reply: Any) -> bool:
        """Store a reply. Return False if the shard was restarted, and its request is pending again."""
        shard.reply = reply
        is_step = type(shard.request) is StepRequest
        if reply is None and is_step and not self._restarts_on_crash:  # The fast path: the buffers hold everything.
            return True
        if isinstance(reply, Exception):
            if not (is_step or isinstance(reply, EnvError)):
                return True  # The shard is still usable. `_collect_replies` raises the error.
            error = reply if isinstance(reply, EnvError) else shard.make_worker_error(f"could not reply. {reply}")
            if not self._recovery:
                raise error
            self._recovery.handle_crash(shard, error)
            return False
        if type(reply) is StepReply and reply.buffers:
            self._buffers.get_view(shard.rows).restore_arrays(reply.buffers)
        if self._recovery:
            self._recovery.record_request(shard)
        return True

    def discard_pending_requests(self, timeout: float = 3.0) -> None:
        """Discard all pending replies, and restart each worker that is still busy after `timeout` seconds."""
        recovery = self._recovery
        assert recovery
        deadline = time.monotonic() + timeout
        if self._broadcast and self._broadcast.is_pending:
            for shard in self._broadcast.shards:
                shard.host.mark_busy()
            self._broadcast.is_pending = False
        self._poller.running.clear()
        self._poller.finished.clear()
        for shard in self._shards:
            shard.resend_video_ranks()
        # A restart stops the other shards of the same worker, so the check repeats until it finds none.
        while failed_shards := [
            shard
            for shard in self._shards
            if not shard.host.discard_reply(max(0, deadline - time.monotonic())) or recovery.is_rebuilding(shard)
        ]:
            for shard in failed_shards:
                recovery.restart_shard(shard, "because its worker did not finish an interrupted call.")

    def close(self, timeout: float) -> None:
        deadline = time.monotonic() + timeout
        is_busy = self._poller.running or (self._broadcast and self._broadcast.is_pending)
        warns_about_kills = not is_busy and timeout > CLOSE_TIMEOUT_AFTER_FAILURE
        shards = self._shards
        self._shards = []
        self._recovery = None
        self._broadcast = None
        vars(self).pop("_buffers", None)  # Frees the shared memory, even if a traceback refers to this executor.

        def close_shard(shard: ShardHandle) -> None:
            shard.request = None
            closed_in_time = shard.host.close(max(0, deadline - time.monotonic()))
            if warns_about_kills and not closed_in_time:
                ranks = describe_ranks(shard.ranks)
                logger.warning("Killed the worker of %s, whose envs did not close in time.", ranks)

        with contextlib.ExitStack() as stack:
            stack.callback(self._placement.close)
            for shard in reversed(shards):
                shard.host.begin_close()
                stack.callback(close_shard, shard)


def _reject_callback(listener: UnbatchListener, env_id: str, rank: int, cause: str) -> None:
    """Call `listener`, or raise EnvError for a MuJoCo callback, which would act only in the main process."""
    if cause == CALLBACK_CAUSE:
        raise EnvError(
            f"{env_id}: {cause} after the envs were created, and cannot reach those that run in workers. Install it "
            "before you create the envs, or pass backend='inline'.",
            [rank],
        )
    listener(rank, cause)


def _merge_specs(shards: Sequence[ShardHandle], specs: Sequence[BatchSpec]) -> BatchSpec:
    """Return the spec of the vector env. Raise SpaceMismatch unless the spaces of the shards can be merged."""
    check_same_agents([shard.env_id for shard in shards], [spec.agents for spec in specs])
    first_spec = specs[0]
    observation_space = merge_shard_spaces(
        tasks=[shard.env_id for shard in shards],
        ranks=[shard.ranks[0] for shard in shards],
        observation_spaces=[spec.observation_space for spec in specs],
        action_spaces=[spec.action_space for spec in specs],
    )
    common_names = [name for name in first_spec.sensor_names if all(name in spec.sensor_names for spec in specs)]
    step_limit = max(spec.step_limit for spec in specs)
    return first_spec._replace(observation_space=observation_space, sensor_names=common_names, step_limit=step_limit)


@contextlib.contextmanager
def _wrap_pickling_errors(subject: str) -> Iterator[None]:
    try:
        yield
    except Exception as error:
        raise TypeError(
            f"{subject} cannot be sent to a worker, because it cannot be pickled: {error}. Share such state through a "
            "multiprocessing.Manager, or pass backend='inline'."
        ) from error
