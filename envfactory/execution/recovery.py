"""Rebuilds a shard after a crash with `on_crash="restart"`, or if its worker is still busy after Ctrl-C."""

import logging
import time
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np

from envfactory.core.errors import EnvError, OptionError, describe_ranks
from envfactory.execution.buffers import SharedFile, StepBuffers
from envfactory.execution.crash_resume import ResumeAfterCrash
from envfactory.execution.env_requests.settings import AssignmentLog, ReapplyAttributes, warn_about_missing_attributes
from envfactory.execution.env_requests.states import SetRestartSeeds
from envfactory.execution.env_requests.videos import SetEpisodeCounts
from envfactory.execution.handle import ShardHandle
from envfactory.execution.messages import BuildRequest, Request, ResetRequest, SetStateRequest, StepRequest
from envfactory.execution.placement import Placement
from envfactory.execution.reply_poller import POLL_INTERVAL_SECONDS, ReplyPoller
from envfactory.utils.trees import Tree

logger = logging.getLogger("envfactory")

MAX_CONSECUTIVE_CRASHES = 5
STEPS_TO_RESET_CRASH_COUNT = 20
"""The count of consecutive crashes is reset after this many successful steps, or when an episode ends."""


@dataclass
class _ShardHistory:
    """The data that is needed to rebuild one shard."""

    seeds: list[int]
    episode_counts: np.ndarray
    buffers: dict[str, Tree] | None = None
    """A copy from after the last successful step or reset. A crash may leave the live buffers partly written."""
    restart_count: int = 0
    consecutive_crashes: int = 0
    steps_since_restart: int = 0
    is_rebuilding: bool = False


class Recovery:
    """Records the requests that each shard has served, so that a new shard can replace it."""

    def __init__(
        self,
        placement: Placement,
        buffers: StepBuffers,
        shared_file: SharedFile | None,
        assignment_log: AssignmentLog,
        poller: ReplyPoller,
        *,
        restarts_on_crash: bool,
        on_restart: Callable[[slice], None],
    ) -> None:
        self._placement = placement
        self._buffers = buffers
        self._shared_file = shared_file
        self._assignment_log = assignment_log
        self._poller = poller
        self._restarts_on_crash = restarts_on_crash
        self._on_restart = on_restart
        self._histories = [
            _ShardHistory(list(plan.seeds), np.array(plan.initial_episode_counts))
            for _, plan, _ in placement.assignments
        ]

    def record_seeds(self, shard: ShardHandle, request: ResetRequest) -> None:
        """Record the seeds of a reset, from which those of a restart are derived."""
        if request.seeds is None:
            return
        for local_id, seed in zip(request.ids, request.seeds, strict=True):
            if seed is not None:
                self._histories[shard.index].seeds[local_id] = seed

    def record_request(self, shard: ShardHandle) -> None:
        """Record the effect of `shard.request`, which has succeeded."""
        history = self._histories[shard.index]
        request = shard.request
        self._assignment_log.record_request(request, shard.rows.start)
        if type(request) is SetEpisodeCounts:
            history.episode_counts[request.ids] = request.values
        elif type(request) is SetRestartSeeds:
            for local_id, seed in request.get_values_by_id().items():
                history.seeds[local_id] = seed
        elif self._restarts_on_crash and type(request) in (StepRequest, ResetRequest, SetStateRequest):
            history.buffers = self._buffers.get_view(shard.rows).export_arrays()
            episode_over = self._buffers.episode_over[shard.get_request_ids()]
            history.episode_counts[shard.get_request_ids() - shard.rows.start] += episode_over
            if type(request) is StepRequest:
                history.steps_since_restart += 1
            if history.steps_since_restart >= STEPS_TO_RESET_CRASH_COUNT or episode_over.any():
                history.consecutive_crashes = 0

    def handle_crash(self, shard: ShardHandle, error: EnvError) -> None:
        """Restart the shard and send its request again.

        Raises:
            EnvError: With `on_crash="raise"`, or after `MAX_CRASHES_IN_A_ROW` consecutive crashes.
        """
        if not self._restarts_on_crash:
            raise error
        history = self._histories[shard.index]
        request = shard.request
        while True:
            history.consecutive_crashes += 1
            if history.consecutive_crashes >= MAX_CONSECUTIVE_CRASHES:
                raise EnvError(
                    f"Aborted after {MAX_CONSECUTIVE_CRASHES} consecutive crashes. The last error was:\n{error}",
                    error.ranks,
                )
            try:
                self.restart_shard(shard, f"after this crash:\n{error}")
                break
            except EnvError as restart_error:
                error = restart_error
        if type(request) is StepRequest:
            shard.send_step(request.ids, request.actions, time.monotonic())
        else:
            shard.send(request, time.monotonic())

    def is_rebuilding(self, shard: ShardHandle) -> bool:
        """Return whether a restart of the shard was interrupted."""
        return self._histories[shard.index].is_rebuilding

    def restart_shard(self, shard: ShardHandle, reason: str) -> None:
        """Replace the shard's host, and rebuild its envs with new seeds. `reason` completes the log message."""
        logger.warning("Restarting %s %s", describe_ranks(shard.ranks), reason)
        self._on_restart(shard.rows)
        history = self._histories[shard.index]
        history.is_rebuilding = True
        history.steps_since_restart = 0
        history.restart_count += 1
        shard.host.close(timeout=0)
        try:
            shard.host = self._placement.start_host(shard.index)
        except OptionError as error:
            raise shard.make_worker_error(f"could not be restarted. {error}") from None
        shard.resend_video_ranks()
        if history.buffers:
            self._buffers.get_view(shard.rows).restore_arrays(history.buffers)
        for request in self._make_rebuild_requests(shard):
            reply = self._run_request(shard, request)
            if type(request) is ReapplyAttributes:
                warn_about_missing_attributes(reply)
        history.is_rebuilding = False

    def _make_rebuild_requests(self, shard: ShardHandle) -> list[Request]:
        history = self._histories[shard.index]
        seeds = [_derive_restart_seed(seed, history.restart_count) for seed in history.seeds]
        plan = self._placement.assignments[shard.index].plan._replace(
            seeds=seeds, initial_episode_counts=history.episode_counts.tolist()
        )
        requests: list[Request] = [
            BuildRequest(self._placement.get_build_source(shard.index), plan, shard.env_id),
            shard.make_attach_request(self._buffers, self._shared_file),
            *self._assignment_log.make_replay_requests(range(shard.rows.start, shard.rows.stop)),
        ]
        if shard.subscribe_request:
            requests.append(shard.subscribe_request)
        if history.buffers:
            requests.append(ResumeAfterCrash())
        return requests

    def _run_request(self, shard: ShardHandle, request: Request) -> Any:
        shard.send(request, time.monotonic())
        while not shard.host.wait_until_ready(POLL_INTERVAL_SECONDS):
            self._poller.update_elapsed_times([shard])
        reply = shard.receive()
        if isinstance(reply, Exception):
            raise reply if isinstance(reply, EnvError) else shard.make_worker_error(f"could not be rebuilt: {reply}")
        return reply


def _derive_restart_seed(seed: int, restart_count: int) -> int:
    """Return a 31-bit seed that differs for each restart."""
    return int(np.random.SeedSequence([seed, restart_count]).generate_state(1)[0] >> 1)
