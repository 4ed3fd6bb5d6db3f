"""Encodes clips outside the training loop, and enforces the video budget."""

import logging
import math
import queue
import sys
import threading
import time
from collections.abc import Callable, Sequence

from envfactory.core.clips import MAX_RENDER_SECONDS, CaptureFailure, Clip
from envfactory.core.episodes import Episode
from envfactory.ipc.child import WorkerError
from envfactory.ipc.helper_process import HelperProcess
from envfactory.recording.sink import Video
from envfactory.recording.video.encoder import VideoEncoder

logger = logging.getLogger("envfactory")

BURST_SECONDS = 2.0
BURST_WINDOW_SECONDS = 60.0
"""The cost that is allowed immediately, and the initial period whose budget it is deducted from."""
CLOSE_TIMEOUT = 60.0
"""The seconds that `close` waits for each video."""
INTERRUPT_TIMEOUT = 2.0
"""The seconds that `close` waits for all videos after Ctrl-C."""
MAX_CONSECUTIVE_FAILURES = 3
"""Video capture stops after this many consecutive failures."""
ENCODE_TIMEOUT = 600.0
MAX_PENDING_CLIPS = 8


class VideoWorker:
    """Encodes clips in a helper process, which a background thread controls.

    Args:
        budget: The fraction of wall time that videos may cost, or None for no limit.
        ranks: The ranks that record videos.
        add_video: Receives each finished video.
        release_clip: Receives each clip that is encoded or dropped, but none that `close` leaves unfinished.
    """

    def __init__(
        self,
        budget: float | None,
        ranks: Sequence[int],
        add_video: Callable[[Video], None],
        release_clip: Callable[[Clip], None] | None = None,
    ) -> None:
        self._release_clip = release_clip
        self._budget = budget
        self._add_video = add_video
        self._start_time = time.monotonic()
        self._measured_costs = dict.fromkeys(ranks, 0.0)
        self._estimated_costs = dict.fromkeys(ranks, 0.0)  # The costs of the queued clips.
        self._next_capture_times = dict.fromkeys(ranks, -math.inf)
        self._lock = threading.Lock()
        self._clips: queue.SimpleQueue[tuple[Clip, Episode | None, int | None] | threading.Event | None] = (
            queue.SimpleQueue()
        )
        self._queue_slots = threading.Semaphore(MAX_PENDING_CLIPS)
        self._is_disabled = self._is_aborted = False
        self._failure_count = 0
        self._process: HelperProcess | None = None
        self._thread = threading.Thread(target=self._process_queue, name="envfactory-videos", daemon=True)
        self._thread.start()

    def get_recording_ranks(self) -> tuple[int, ...]:
        """Return the ranks for which the budget allows a new video capture."""
        if self._is_disabled:
            return ()
        now = time.monotonic()
        return tuple(rank for rank, capture_time in self._next_capture_times.items() if capture_time <= now)

    def add_clip(
        self, clip: Clip | CaptureFailure, finished_episode: Episode | None = None, step: int | None = None
    ) -> None:
        """Charge `clip` to the budget, and queue it for encoding. A `CaptureFailure` disables videos."""
        if isinstance(clip, CaptureFailure):
            self._disable_videos(clip.reason)
            return
        self._add_cost(clip.rank, clip.capture_seconds, _estimate_cost(clip))
        if clip.captures:
            if self._budget is None:
                self._queue_slots.acquire()  # Without a budget to bound the queue, training waits for the encoder.
            self._clips.put((clip, finished_episode, step))

    def drain_queue(self) -> None:
        """Block until every queued clip has been encoded or dropped."""
        drained = threading.Event()
        self._clips.put(drained)
        drained.wait()

    def close(self, wait: bool) -> None:
        """Wait for the queued videos, and stop. Unless `wait` is set, Ctrl-C shortens the timeout."""
        self._clips.put(None)
        exception = sys.exception() or getattr(sys, "last_value", None)  # The exception that is ending the script.
        try:
            if not wait and isinstance(exception, KeyboardInterrupt):
                self._thread.join(INTERRUPT_TIMEOUT)
            else:
                pending_count = sys.maxsize
                while self._thread.is_alive() and self._clips.qsize() < pending_count:
                    pending_count = self._clips.qsize()
                    self._thread.join(CLOSE_TIMEOUT)
            if self._thread.is_alive():
                logger.warning("Some videos were not finished in time. Those for log_dir follow in the background.")
        finally:
            self._is_aborted = True
            self._thread.join(2)

    def _add_cost(self, rank: int, measured_cost: float, estimated_cost: float) -> None:
        with self._lock:
            self._measured_costs[rank] += measured_cost
            self._estimated_costs[rank] += estimated_cost
            costs = {
                other_rank: self._measured_costs[other_rank] + self._estimated_costs[other_rank]
                for other_rank in self._measured_costs
            }
            self._next_capture_times = {
                other_rank: self._compute_next_capture_time(other_rank, costs) for other_rank in costs
            }

    def _compute_next_capture_time(self, rank: int, costs: dict[int, float]) -> float:
        """Return the time from which `rank` is within the budget.

        Beyond `BURST_SECONDS`, each rank has an equal share, so that training cannot starve infrequent validation.
        """
        cost = min(sum(costs.values()), costs[rank] * len(costs))
        if self._budget is None or cost <= BURST_SECONDS:
            return -math.inf
        window_budget = self._budget * BURST_WINDOW_SECONDS
        if cost < window_budget:
            return self._start_time + BURST_WINDOW_SECONDS * (cost - BURST_SECONDS) / (window_budget - BURST_SECONDS)
        return self._start_time + cost / self._budget if self._budget else math.inf

    def _process_queue(self) -> None:
        try:
            while item := self._clips.get():
                if isinstance(item, threading.Event):
                    item.set()
                    continue
                clip = item[0]
                # Earlier clips may have cost more than expected. A clip that needs rendering is then dropped.
                is_over_budget = (
                    clip.render_frames
                    and self._compute_next_capture_time(clip.rank, self._measured_costs) > time.monotonic()
                )
                if not (is_over_budget or self._is_disabled or self._is_aborted):
                    self._make_video(*item)
                if self._release_clip and not self._is_aborted:
                    self._release_clip(clip)
                self._add_cost(clip.rank, 0, -_estimate_cost(clip))
                self._queue_slots.release()
        finally:
            self._close_process()

    def _make_video(self, clip: Clip, finished_episode: Episode | None, step: int | None) -> None:
        try:
            try:
                video = self._encode_clip(clip)
            except WorkerError:  # Retry in a new process, since a signal or the OOM killer may be the cause.
                video = self._encode_clip(clip)
            if isinstance(video, bytes):
                self._failure_count = 0
                result = Video(clip.rank, clip.episode, clip.score, video, step, finished_episode)
                self._add_video(result)
                self._add_cost(clip.rank, result.cost, 0)
        except WorkerError as error:
            video = CaptureFailure(f"The helper process {error}")
        except Exception as error:  # This thread must survive, because training may be waiting for it.
            video = CaptureFailure(f"{type(error).__name__}: {error}")
        if isinstance(video, CaptureFailure):
            self._failure_count += 1
            if self._failure_count >= MAX_CONSECUTIVE_FAILURES:
                self._disable_videos(video.reason)
            elif self._failure_count == 1:
                logger.warning("Episode %d of rank %d has no video. %s", clip.episode, clip.rank, video.reason)

    def _encode_clip(self, clip: Clip) -> bytes | CaptureFailure | None:
        """Encode `clip` in the helper process. Return None if `close` has stopped waiting for it."""
        if self._process is None:
            self._process = HelperProcess(VideoEncoder)
        deadline = time.monotonic() + ENCODE_TIMEOUT
        try:
            self._process.send("encode", [clip])
            while not self._process.wait_until_ready(0.1):
                if self._is_aborted:
                    return None
                if time.monotonic() > deadline:
                    raise WorkerError(f"has not replied for {ENCODE_TIMEOUT:g} s.")
            video, seconds = self._process.receive()
        except WorkerError:
            self._close_process()
            raise
        self._add_cost(clip.rank, seconds, 0)
        return video

    def _close_process(self) -> None:
        if self._process is not None:
            self._process.close()
            self._process = None

    def _disable_videos(self, reason: str) -> None:
        if not self._is_disabled:
            self._is_disabled = True
            logger.warning(
                "No more videos will be recorded; logging continues. Pass vis_interval=None to disable videos. %s",
                reason,
            )


def _estimate_cost(clip: Clip) -> float:
    """Return the seconds that `clip` is charged until the helper process has measured its cost."""
    if clip.render_frames:
        return min(0.25 + 0.01 * len(clip.captures), MAX_RENDER_SECONDS)
    return 0.002 * len(clip.captures)
