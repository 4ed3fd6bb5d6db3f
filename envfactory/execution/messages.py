"""The requests that the main process sends to a shard, and the replies. A request's `run` executes in the host."""

import contextlib
import time
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, Protocol

import numpy as np

from envfactory.core.clips import CaptureFailure, Clip
from envfactory.core.transition import Transition
from envfactory.execution import env_errors
from envfactory.execution.buffers import SharedFile, StepBuffers
from envfactory.execution.executor import BatchSpec
from envfactory.execution.local import LocalExecutor, ShardPlan
from envfactory.execution.packed_infos import PackedInfos
from envfactory.ipc.parent_state import ParentProcessState
from envfactory.ipc.standalone.transport import Channel
from envfactory.pipeline.autoreset import ResetOptions
from envfactory.simulator import Simulator
from envfactory.utils import infos
from envfactory.utils.infos import InfoBlock
from envfactory.utils.standalone.global_rngs import seed_process_rngs
from envfactory.utils.trees import Tree


class Request(Protocol):
    """A message to a shard. The result of `run` is the reply."""

    def run(self, shard: "Shard") -> Any: ...


class StepReply(NamedTuple):
    """The fields of a transition that `StepBuffers` does not hold."""

    infos: Sequence[InfoBlock]
    final_infos: Sequence[InfoBlock]
    resumed: np.ndarray | None
    clips: Sequence[Clip | CaptureFailure]
    buffers: dict[str, Tree] | None
    """A copy of the buffers, if the shard shares no memory with the main process."""


class UnbatchReport(NamedTuple):
    """A reply, with the rank and the cause of each env that has been unbatched since the previous one."""

    reply: Any
    unbatched_envs: list[tuple[int, str]]


class Shard:
    """Consecutive envs of a vector env, in the process that runs them."""

    executor: LocalExecutor
    buffers: StepBuffers
    sends_buffers = False
    runs_in_worker = False
    busy_seconds = 0.0
    last_step: "StepRequest"
    channel: Channel
    """In a worker, its connection to the main process."""
    subscription: Any = None
    """In a worker that takes part in broadcast steps, the object that serves them."""

    def __init__(self) -> None:
        self.unbatched_envs: list[tuple[int, str]] = []
        self.subshards: dict[int, Shard] = {}
        """By index, the shards of a worker that holds several. This one then has no envs."""

    def wait_for_request(self, channel: Channel) -> None:
        """Serve broadcast steps, or busy-wait, until the worker should read from `channel`."""
        self.channel = channel
        if self.subscription:
            self.subscription.serve_until_message()
        else:
            channel.busy_wait()

    def serve_request(self, request: Request) -> Any:
        """Run `request` and return its reply. An exception is returned too, for the main process to raise."""
        try:
            reply = request.run(self)
        except Exception as error:
            return self._add_unbatch_report(error)
        return self._add_unbatch_report(reply) if self.unbatched_envs else reply

    def _add_unbatch_report(self, reply: Any) -> Any:
        if not self.unbatched_envs:
            return reply
        report = UnbatchReport(reply, self.unbatched_envs.copy())
        self.unbatched_envs.clear()
        return report

    def serve_bytes(self, data: bytes) -> Any:
        """Repeat the previous step request, with `data` as the contents of its action array."""
        actions = self.last_step.actions
        self.last_step.actions = np.ndarray(actions.shape, actions.dtype, bytearray(data))
        return self.serve_request(self.last_step)

    def step_envs(self, ids: np.ndarray | None, actions: Tree) -> StepReply | PackedInfos | None:
        """Step the envs `ids`, or all envs, and publish the transition."""
        start_time = time.perf_counter()
        transition = self.executor.step(actions, ids=ids, copy=False)
        self.busy_seconds += time.perf_counter() - start_time
        self.buffers.busy_seconds[0] = self.busy_seconds
        return self.publish_transition(ids, transition)

    def publish_transition(self, ids: np.ndarray | None, transition: Transition) -> StepReply | PackedInfos | None:
        """Write `transition` to the buffers, and return the smallest reply that holds its other fields."""
        self.buffers.write_transition(ids, transition)
        blocks = transition.infos
        needs_full_reply = (
            transition.final_infos or transition.clips or self.sends_buffers or transition.resumed is not None
        )
        if not needs_full_reply:
            if not blocks:
                return None
            if len(blocks) == 1 and type(blocks[0].rows) is slice:
                packed_infos = PackedInfos.pack(blocks[0].info)
                if packed_infos:
                    return packed_infos
        arrays = self.buffers.export_arrays() if self.sends_buffers else None
        columns = infos.convert_to_columns(blocks)
        return StepReply(columns, transition.final_infos, transition.resumed, transition.clips, arrays)

    def close(self) -> None:
        """Close the envs of this shard and of its subshards."""
        executor = vars(self).get("executor")
        subshards = vars(self).get("subshards", {})
        vars(self).clear()  # Frees the shared memory, even if a traceback refers to this shard.
        with contextlib.ExitStack() as stack:  # Closes all subshards, even if one raises.
            for subshard in subshards.values():
                stack.callback(subshard.close)
            if executor is not None:
                executor.close()


@dataclass
class BuildRequest:
    """Builds the shard's envs."""

    source: Simulator | ParentProcessState
    """The simulator or, for a worker, a snapshot of the main process with the simulator as its payload."""
    plan: ShardPlan
    env_id: str

    def run(self, shard: Shard) -> BatchSpec:
        if isinstance(self.source, ParentProcessState):
            try:
                simulator = self.source.restore(self.plan.ranks.start)
            except Exception as error:
                raise env_errors.wrap_env_exception(error, env_errors.BUILD, self.env_id, self.plan.ranks)  # noqa: B904
            shard.runs_in_worker = True
            seed_process_rngs(self.plan.seeds[0])
        else:
            simulator = self.source
        shard.executor = LocalExecutor(simulator, self.plan)
        unbatched_envs = shard.unbatched_envs
        shard.executor.set_unbatch_listener(lambda rank, cause: unbatched_envs.append((rank, cause)))
        return shard.executor.batch_spec


@dataclass
class AttachRequest:
    """Gives the shard its rows of the main process's buffers."""

    buffers: StepBuffers | SharedFile | dict[str, Tree]
    """A view of those rows, the file that holds all rows, or the initial values for separate buffers."""
    rows: slice

    def run(self, shard: Shard) -> None:
        spec = shard.executor.batch_spec
        if isinstance(self.buffers, SharedFile):
            shard.buffers = StepBuffers.map_shared_file(spec, self.buffers).get_view(self.rows)
        elif isinstance(self.buffers, StepBuffers):
            shard.buffers = self.buffers
        else:
            shard.buffers = StepBuffers.create(spec, len(shard.executor.rows))
            shard.buffers.restore_arrays(self.buffers)
            shard.sends_buffers = True


@dataclass(slots=True)
class StepRequest:
    """Steps the envs `ids`, which are indices in the shard, or all of its envs."""

    ids: np.ndarray | None
    actions: Tree
    video_ranks: Sequence[int] | None
    """The argument for `Executor.set_video_ranks`, or None if it has not changed."""

    def run(self, shard: Shard) -> StepReply | PackedInfos | None:
        shard.last_step = self
        if self.video_ranks is not None:
            shard.executor.set_video_ranks(self.video_ranks)
        return shard.step_envs(self.ids, self.actions)


@dataclass
class ResetRequest:
    """Resets the envs `ids`. In a worker, the first seed also seeds the process's random generators."""

    ids: np.ndarray
    seeds: Sequence[int | None] | None
    options: ResetOptions
    may_resume: bool

    def run(self, shard: Shard) -> StepReply | PackedInfos | None:
        if shard.runs_in_worker and self.seeds:
            first_seed = next((seed for seed in self.seeds if seed is not None), None)
            if first_seed is not None:
                seed_process_rngs(first_seed)
        finish_reset = shard.executor.start_reset(self.ids, self.seeds, self.options, self.may_resume)
        return shard.publish_transition(self.ids, finish_reset())


@dataclass
class SetStateRequest:
    """Loads one state into each env of `ids`."""

    ids: np.ndarray
    states: np.ndarray

    def run(self, shard: Shard) -> StepReply | PackedInfos | None:
        return shard.publish_transition(self.ids, shard.executor.set_state(self.ids, self.states))
