"""Waits for the replies of shards, enforces `step_timeout`, and logs slow requests."""

import logging
import math
import time
from collections import deque
from collections.abc import Callable

from envfactory.config.options import Options
from envfactory.core.errors import describe_ranks
from envfactory.execution.handle import ShardHandle
from envfactory.execution.messages import BuildRequest, StepRequest

logger = logging.getLogger("envfactory")

POLL_INTERVAL_SECONDS = 0.25
SLOW_WARNING_INTERVAL_SECONDS = 60.0
_REQUEST_DESCRIPTIONS = {StepRequest: "a step", BuildRequest: "startup"}

ReplyHandler = Callable[[ShardHandle, object], bool]
"""Handles a reply or an exception. Returns False if it sent the request again, so that the shard is still running."""


class ReplyPoller:
    """A shard is in `running` from its request until its reply, and then in `finished` until the reply is consumed."""

    def __init__(self, options: Options, concurrent_shard_count: int) -> None:
        """`concurrent_shard_count` is the number of inline shards whose threads together occupy the cores."""
        self._concurrent_shard_count = concurrent_shard_count
        self._env_id = options.env_id
        self._step_timeout = options.step_timeout
        self.poll_interval = min(POLL_INTERVAL_SECONDS, (options.step_timeout or math.inf) / 8)
        self._last_poll_time = 0.0
        self.running: list[ShardHandle] = []
        self.finished: deque[ShardHandle] = deque()

    def wait_for_all(self, handle_reply: ReplyHandler, deadline: float = math.inf) -> bool:
        """Wait for all running shards. Return False if `time.monotonic()` reaches `deadline` first."""
        while self.running:
            shard = self.running[0]
            timeout = self.poll_interval
            if deadline != math.inf:
                timeout = max(0, min(timeout, deadline - time.monotonic()))
            if shard.host.wait_until_ready(timeout):
                self._process_reply(shard, shard.receive(), handle_reply)
            else:
                self._poll_workers(handle_reply)
                if self.running and time.monotonic() >= deadline:
                    return False
        return True

    def wait_for_first(self, handle_reply: ReplyHandler, env_count: int) -> list[ShardHandle]:
        """Consume and return the shards that finish their step first, until they have at least `env_count` envs."""
        self._poll_workers(handle_reply)
        while sum(len(shard.get_request_ids()) for shard in self.finished) < env_count:
            inline_shards = [shard for shard in self.running if shard.host.is_inline]
            if inline_shards:
                self._process_reply(inline_shards[0], inline_shards[0].receive(), handle_reply)
                self.begin_next_requests()
            else:
                self._wait_for_any_host()
            self._poll_workers(handle_reply)
        # An inline shard steps only in `receive`. To avoid starvation, step it once a worker finishes a later request.
        for shard in [shard for shard in self.running if shard.host.is_inline]:
            if shard.send_time <= self.finished[0].send_time and not self.finished[0].host.is_inline:
                self._process_reply(shard, shard.receive(), handle_reply)
        first_shards = []
        while env_count > 0:
            shard = self.finished.popleft()
            first_shards.append(shard)
            env_count -= len(shard.get_request_ids())
        return first_shards

    def _wait_for_any_host(self) -> None:
        targets = list(dict.fromkeys(shard.host.get_wait_target() for shard in self.running))
        if targets[0] is not None and None not in targets:
            targets[0].wait_for_any(targets, self.poll_interval)

    def begin_next_requests(self) -> None:
        """Start only the oldest requests. Inline batches that share cores finish together, and then all idle."""
        for shard in self.running[: self._concurrent_shard_count]:
            shard.host.begin_request()

    def _process_reply(self, shard: ShardHandle, reply: object, handle_reply: ReplyHandler) -> None:
        if handle_reply(shard, reply):
            self.running.remove(shard)
            self.finished.append(shard)

    def _poll_workers(self, handle_reply: ReplyHandler) -> None:
        """Process the replies that have arrived from workers, and fail each step that has exceeded `step_timeout`."""
        worker_shards = [shard for shard in self.running if not shard.host.is_inline]
        self.update_elapsed_times(worker_shards)
        timeout = self._step_timeout
        for shard in worker_shards:
            if shard.host.wait_until_ready(0):
                self._process_reply(shard, shard.receive(), handle_reply)
            elif timeout and type(shard.request) is StepRequest and shard.elapsed_seconds > timeout:
                error = shard.make_worker_error(f"did not finish a step within step_timeout={timeout:g} s.")
                self._process_reply(shard, error, handle_reply)

    def update_elapsed_times(self, shards: list[ShardHandle]) -> None:
        """Add the time since the last poll to each shard's `elapsed_seconds`, and log the slow shards.

        The time added per poll is capped at twice the poll interval, so that SIGSTOP does not trigger `step_timeout`.
        """
        now = time.monotonic()
        slow_shards = []
        for shard in shards:
            previous_warning_count = shard.elapsed_seconds // SLOW_WARNING_INTERVAL_SECONDS
            shard.elapsed_seconds += min(now - max(self._last_poll_time, shard.send_time), 2 * self.poll_interval)
            if shard.elapsed_seconds // SLOW_WARNING_INTERVAL_SECONDS > previous_warning_count:
                slow_shards.append(shard)
        self._last_poll_time = now
        if slow_shards:
            description = _REQUEST_DESCRIPTIONS.get(type(slow_shards[0].request), "a call")
            seconds = slow_shards[0].elapsed_seconds
            ranks = describe_ranks(sorted(rank for shard in slow_shards for rank in shard.ranks))
            logger.warning("%s: %s has taken %.0f s. Waiting for %s.", self._env_id, description, seconds, ranks)
