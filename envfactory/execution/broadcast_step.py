"""Steps all workers at once through shared memory, with no message to or from any one of them.

Only the common case is handled here. If a broadcast step is slow, a worker has died or a reply is too large, each
worker is asked for its reply through its pipe, and the step continues as if it had been sent as a `StepRequest`.
"""

import itertools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

from envfactory.execution.broadcast_memory import BroadcastLayout, BroadcastMemory
from envfactory.execution.handle import ShardHandle
from envfactory.execution.messages import Shard, StepRequest
from envfactory.execution.observation_slots import ObservationSlots
from envfactory.ipc.broadcast import BroadcastDescriptors, Broadcaster, BroadcastListener
from envfactory.utils import trees
from envfactory.utils.trees import Tree


class BroadcastStepper:
    """The main process's side of broadcast steps.

    Args:
        broadcaster: The signals that the workers have inherited.
        layout: The shared memory that the workers have inherited.
        shards: The shards in workers, in index order. Each has a separate worker.
    """

    def __init__(self, broadcaster: Broadcaster, layout: BroadcastLayout, shards: Sequence[ShardHandle]) -> None:
        self.shards = shards
        self.is_pending = False
        """Whether the workers may have a step whose replies neither this object nor the `ReplyPoller` has taken."""
        self._broadcaster = broadcaster
        self._memory = BroadcastMemory(layout)
        self._observation_slots = ObservationSlots(self._memory.observation_slots)
        self._slot_index: int | None = None
        self._actions: Tree = None
        self._send_time = 0.0
        for worker_index, shard in enumerate(shards):
            shard.subscribe_request = SubscribeRequest(broadcaster.descriptors, layout, worker_index, shard.rows)
        gaps = [index for index in range(1, len(shards)) if shards[index].rows.start != shards[index - 1].rows.stop]
        self._adjacent_workers = list(itertools.starmap(range, itertools.pairwise([0, *gaps, len(shards)])))
        """The ranges of workers that have no inline shard between them."""

    def start_step(self, actions: Tree, send_time: float) -> bool:
        """Start a step of all workers. Return False if this step needs a `StepRequest` for each shard instead."""
        for shard in self.shards:
            if shard.unsent_video_ranks is not None:
                return False
        if self._memory.observation_slots:
            self._slot_index = self._observation_slots.find_free_slot()
        if not self._memory.write_actions(actions, self._slot_index):
            return False
        self._actions = actions
        self._send_time = send_time
        self.is_pending = True
        self._broadcaster.wake_workers()
        return True

    def wait_for_replies(self, timeout: float) -> bool:
        """Return whether all replies are in the shared memory within `timeout` seconds."""
        if not self._broadcaster.wait_until_finished(timeout):
            return False
        return not (self._memory.has_replies() and self._memory.has_oversized_reply())

    def take_replies(self) -> list[tuple[Sequence[ShardHandle], Any]]:
        """Return each reply that is not None, with its shards. `wait_for_replies` must have returned True."""
        self.is_pending = False
        if not self._memory.has_replies():
            return []
        return [
            (self.shards[workers.start : workers.stop], reply)
            for adjacent_workers in self._adjacent_workers
            for workers, reply in self._memory.iterate_replies(adjacent_workers)
        ]

    def take_observations(self, all_obs: Tree, other_shards: Sequence[ShardHandle]) -> Tree:
        """Return the observations of the finished step, in arrays that no later step changes.

        Args:
            all_obs: The observations in the step buffers.
            other_shards: The shards whose observations are not from the broadcast.
        """
        if self._slot_index is None:
            return trees.copy_tree(all_obs)
        for shard in other_shards:
            self._memory.write_observations(shard.rows, trees.take_rows(all_obs, shard.rows))
        return self._observation_slots.export_slot(self._slot_index)

    def assign_request(self, shard: ShardHandle) -> None:
        """Set `shard.request` to its part of the latest step, for crash recovery and for the `ReplyPoller`."""
        shard.record_request(StepRequest(None, trees.take_rows(self._actions, shard.rows), None), self._send_time)

    def request_replies(self) -> Iterator[ShardHandle]:
        """Ask each worker to send its reply through its pipe, and yield its shard."""
        for shard in self.shards:
            shard.host.send(_ReplyRequest(), by_value=False)
            self.assign_request(shard)
            yield shard
        self.is_pending = False


@dataclass
class SubscribeRequest:
    """Makes a worker step its shard at each broadcast."""

    descriptors: BroadcastDescriptors
    layout: BroadcastLayout
    worker_index: int
    rows: slice

    def run(self, shard: Shard) -> None:
        shard.subscription = _Subscription(self, shard)


class _Subscription:
    """A worker's side of broadcast steps. It is also the request that its shard serves at each of them."""

    def __init__(self, request: SubscribeRequest, shard: Shard) -> None:
        self.reply: Any = None
        self._shard = shard
        self._worker_index = request.worker_index
        self._rows = request.rows
        self._memory = BroadcastMemory(request.layout)
        self._listener = BroadcastListener(request.descriptors, shard.channel)

    def serve_until_message(self) -> None:
        self._listener.serve_until_message(self._serve_step)

    def _serve_step(self) -> None:
        self.reply = self._shard.serve_request(self)
        self._memory.write_reply(self._worker_index, self.reply)

    def run(self, shard: Shard) -> Any:
        reply = shard.step_envs(None, self._memory.read_actions(self._rows))
        self._memory.write_observations(self._rows, shard.buffers.obs)
        return reply


class _ReplyRequest:
    """Returns the reply to the latest broadcast step."""

    def run(self, shard: Shard) -> Any:
        return shard.subscription.reply
