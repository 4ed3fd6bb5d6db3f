"""The sink of `tensorboard=True`."""

import contextlib
import logging
import math
import threading
from collections import deque
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from envfactory.core.episodes import Episode
from envfactory.ipc.child import WorkerError
from envfactory.ipc.helper_process import HelperProcess
from envfactory.recording.sink import RestoreContext, Sink, Video
from envfactory.recording.tensorboard.event_files import EventFileWriter

logger = logging.getLogger("envfactory")

MAX_PENDING_POINTS = 100_000
"""If more points than this are pending, the helper process receives an even sample of them."""
REPLY_TIMEOUT = 120.0


class TensorBoardSink(Sink):
    """Converts each episode to a point, and sends the points to a helper process that writes the events."""

    def __init__(self, record: Mapping[str, Any], ranks: range) -> None:
        super().__init__(record, ranks)
        metrics = ["return", "length", *(f"info/{name}" for name in record["logged_info"])]
        self._tags = [[f"{task['env_id']}/{metric}" for metric in metrics] for task in self.tasks]
        self._first_rank = ranks.start
        self._task_indices = np.array([self.get_task_index(rank) for rank in ranks])
        self._episodes: dict[str, deque[tuple[Sequence[Episode], int]]] = {split: deque() for split in self.splits}
        self._points: dict[str, list[np.ndarray]] = {split: [] for split in self.splits}
        self._last_steps = dict.fromkeys(self.splits, -1)
        self._splits_to_open = self.splits
        self._lock = threading.RLock()  # Videos arrive on a separate thread.
        self._worker = HelperProcess(EventFileWriter, close_timeout=1)
        # The step of the latest video, by split and task ID.
        self._video_steps = {(self.get_split(rank), self.task_env_ids[rank]): -1 for rank in ranks}
        self._is_reply_pending = self._has_failed = False

    def start(self, record: Mapping[str, Any], start_time: float) -> None:
        super().start(record, start_time)
        directory = Path(
            record["options"]["log_dir"], record["options"]["visdom_name"], "tensorboard", record["run_id"]
        )
        with self._lock:
            self._send_request(
                "open", directory, {split: self._last_steps[split] + 1 for split in self._splits_to_open}
            )

    def add_episodes(self, split: str, episodes: Sequence[Episode], step: int) -> None:
        self._episodes[split].append((episodes, step))

    def add_video(self, video: Video) -> None:
        assert video.step is not None
        split = self.get_split(video.rank)
        task = self.task_env_ids[video.rank]
        with self._lock:
            # TensorBoard keeps one image per tag and step, and the training step is constant during validation.
            step = max(video.step, self._video_steps[split, task] + 1)
            self._video_steps[split, task] = step
            self._send_request("add_video", split, f"{task}/video", step, video.mp4)
            video.cost += self._receive_reply() or 0

    def flush(self, steps: int) -> None:
        for split, pending in self._episodes.items():
            step_batches = [pending.popleft() for _ in range(len(pending))]
            if step_batches and not self._has_failed:
                self._points[split].append(self._make_points(split, step_batches))
        if self._lock.acquire(blocking=False):
            try:
                if not self._is_reply_pending or self._worker.wait_until_ready(0):
                    self._send_points()
            finally:
                self._lock.release()

    def get_state(self) -> dict[str, int]:
        self._drain_points()
        return dict(self._last_steps)

    def set_state(self, state: Any, context: RestoreContext) -> None:
        self.flush(context.total_steps)
        self._drain_points()
        self._splits_to_open = list(context.splits)
        self._last_steps |= {split: state[split] if state else context.step for split in context.splits}
        for split, task in self._video_steps:
            if split in context.splits:
                self._video_steps[split, task] = self._last_steps[split]

    def close(self) -> None:
        with contextlib.closing(self._worker):
            self._drain_points()

    def _make_points(self, split: str, step_batches: Sequence[tuple[Sequence[Episode], int]]) -> np.ndarray:
        """Return one row per episode: its step, wall time, task index and metrics."""
        batches, batch_steps = zip(*step_batches, strict=True)
        episodes = [episode for batch in batches for episode in batch]
        ranks, scores, lengths, end_times, _, restarted, info_values = zip(*episodes, strict=True)
        # TensorBoard keeps one point per step, so episodes that end at the same step are moved one step apart.
        order = np.arange(len(episodes))
        earliest = (np.repeat(batch_steps, list(map(len, batches))) - order).clip(self._last_steps[split] + 1)
        steps = np.maximum.accumulate(earliest) + order
        self._last_steps[split] = int(steps[-1])
        wall_times = np.subtract(end_times, self.start_time) + self.record["t_start"]
        tasks = self._task_indices[np.subtract(ranks, self._first_rank)]
        columns = [steps, wall_times, tasks, scores, lengths, *zip(*info_values, strict=True)]
        return np.array(columns, float).T[np.logical_not(restarted)]  # Omit crashed episodes.

    def _send_points(self) -> None:
        tables = {split: np.concatenate(arrays) for split, arrays in self._points.items() if arrays}
        self._points = {split: [] for split in self.splits}
        if tables:
            stride = math.ceil(sum(map(len, tables.values())) / MAX_PENDING_POINTS) or 1
            sampled = {split: table[:: stride if len(table) > 1000 else 1] for split, table in tables.items()}
            self._send_request("add_points", sampled, self._tags)

    def _drain_points(self) -> None:
        with self._lock:
            self._send_points()
            self._receive_reply()

    def _send_request(self, method: str, *args: Any) -> None:
        self._receive_reply()
        if not self._has_failed:
            self._is_reply_pending = True
            self._worker.send(method, args)

    def _receive_reply(self) -> Any:
        """Wait for the reply to the request in progress, if there is one."""
        if not self._is_reply_pending:
            return None
        try:
            if not self._worker.wait_until_ready(REPLY_TIMEOUT):
                raise WorkerError(f"has not replied for {REPLY_TIMEOUT:g} s.")
            self._is_reply_pending = False
            return self._worker.receive()
        except WorkerError as error:
            self._is_reply_pending = False
            self._has_failed = True
            logger.warning(
                "No more TensorBoard events will be written; the episode log continues. The helper process %s", error
            )
            return None
