"""The main process's handle to one shard."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from envfactory.core.errors import EnvError, describe_ranks
from envfactory.core.unbatching import UnbatchListener
from envfactory.execution.buffers import SharedFile, StepBuffers
from envfactory.execution.hosts import Host
from envfactory.execution.messages import AttachRequest, Request, StepRequest, UnbatchReport
from envfactory.ipc.child import WorkerError
from envfactory.utils.trees import Tree


class ShardHandle:
    """Holds a shard's host, its latest request and the reply to that request.

    Args:
        index: The index of the shard.
        env_id: The ID of the shard's task, for error messages.
        ranks: The ranks of the shard's envs.
        rows: The shard's rows in the arrays of the vector env.
        host: The host that runs the shard.
        worker_ranks: The ranks of all shards in the same process. Any of them may cause the process to fail.
    """

    request: Any

    def __init__(
        self, index: int, env_id: str, ranks: range, rows: slice, host: Host, worker_ranks: Sequence[int]
    ) -> None:
        self.index = index
        self.env_id = env_id
        self.ranks = ranks
        self.rows = rows
        self.host = host
        self._worker_ranks = worker_ranks
        self.on_unbatch: UnbatchListener | None = None
        self.subscribe_request: Request | None = None
        """The request that makes the shard's worker take part in broadcast steps, if it does."""
        self.reply: Any = None
        self.send_time = 0.0
        self.elapsed_seconds = 0.0
        """The duration of the latest request so far, excluding time during which the job was suspended."""
        self.env_ids = np.arange(rows.start, rows.stop)
        self._video_ranks: Sequence[int] | None = None
        self.unsent_video_ranks: Sequence[int] | None = None

    def send(self, request: Request, send_time: float, by_value: bool = True) -> None:
        """Start `request`. `send_time` is the current `time.monotonic()`."""
        self.host.send(request, by_value)
        self.record_request(request, send_time)

    def record_request(self, request: Request, send_time: float) -> None:
        """Set the request that the host is serving."""
        self.request = request
        self.send_time = send_time
        self.elapsed_seconds = 0.0

    def send_step(self, ids: np.ndarray | None, actions: Tree, send_time: float, by_value: bool = True) -> None:
        """Start a step. The request also carries the video ranks if they have changed."""
        self.send(StepRequest(ids, actions, self.unsent_video_ranks), send_time, by_value)
        self.unsent_video_ranks = None

    def set_video_ranks(self, ranks: Sequence[int]) -> None:
        """Send `ranks` with the next step."""
        self._video_ranks = ranks
        self.unsent_video_ranks = ranks

    def resend_video_ranks(self) -> None:
        """Send the video ranks with the next step, because the shard is new or has missed a request."""
        self.unsent_video_ranks = self._video_ranks

    def make_attach_request(self, buffers: StepBuffers, shared_file: SharedFile | None) -> AttachRequest:
        """Return the request that gives the shard its rows of `buffers`."""
        if self.host.is_inline:
            return AttachRequest(buffers.get_view(self.rows), self.rows)
        if shared_file and self.host.shares_memory:
            return AttachRequest(shared_file, self.rows)
        return AttachRequest(buffers.get_view(self.rows).export_arrays(), self.rows)

    def receive(self) -> Any:
        """Return the reply, or an exception if the request or the worker failed."""
        try:
            reply = self.host.receive()
        except WorkerError as error:
            return self.make_worker_error(str(error))
        return self.unwrap_reply(reply)

    def unwrap_reply(self, reply: Any) -> Any:
        """Return `reply` without its `UnbatchReport`, which goes to `on_unbatch`."""
        if type(reply) is not UnbatchReport:
            return reply
        if self.on_unbatch:
            for rank, cause in reply.unbatched_envs:
                self.on_unbatch(rank, cause)
        return reply.reply

    def make_worker_error(self, description: str) -> EnvError:
        """Return the error for a failed worker. `description` completes a sentence that starts with "the worker"."""
        ranks = self._worker_ranks
        return EnvError(f"{self.env_id}, {describe_ranks(ranks)}: the worker {description}", ranks)

    def get_request_ids(self) -> np.ndarray:
        """Return the envs of the latest step or reset, as indices in the vector env."""
        return self.env_ids if self.request.ids is None else self.env_ids[self.request.ids]
