"""Captures the frames of episodes during stepping. Rendering and encoding happen later, in the video worker."""

import math
import time
from collections.abc import Callable, Sequence
from typing import Any

import cloudpickle
import numpy as np

from envfactory.core.batch import Batch, Step
from envfactory.core.batch_features import BatchFeatures
from envfactory.core.clips import CaptureFailure, Clip, encode_jpeg
from envfactory.core.errors import RowError
from envfactory.utils.trees import Tree
from envfactory.wrappers.base import Wrapper

MAX_FRAMES_PER_SECOND = 60
MAX_CAPTURES = 2400
MAX_BYTES = 40_000_000
SLOW_SECONDS = 3.0
"""The capture rate is halved each time that the captures of one episode have taken this much longer."""


class VideoCapture(Wrapper):
    """Captures episodes 0, `interval`, 2 * `interval`, ... of one env, while the video budget allows its rank.

    Args:
        batch: The batch that has the env.
        row: The env's index in the batch.
        rank: The env's rank.
        interval: The episodes from one scheduled video to the next. With 0, only requested episodes are captured.
        repeat: The simulator steps per agent step.
        episode_count: The number of episodes that the env has already finished.
    """

    def __init__(self, batch: Batch, row: int, rank: int, interval: int, repeat: int, episode_count: int) -> None:
        super().__init__(batch.observation_space)
        self.row = row
        self.episode_count = episode_count
        self.recording_ranks: Sequence[int] = [rank]
        """The ranks that the video budget currently allows."""
        self.finished_clips: list[Clip | CaptureFailure] = []
        """The results of scheduled episodes, until the executor collects them."""
        self.requested_count = 0
        """How many of the next episodes to capture regardless of the interval and the budget."""
        self.requested_clips: list[Clip | CaptureFailure] = []
        self._features = BatchFeatures(batch)
        self._rank = rank
        self._interval = interval
        self._step_seconds = batch.step_seconds * repeat
        self._clip: Clip | None = None
        self._is_scheduled = False
        self._has_failed = False

    def on_reset(self, rows: np.ndarray, obs: Tree, new_episode: np.ndarray) -> Tree:
        if self.row in rows.tolist() and new_episode[rows.searchsorted(self.row)]:
            self._discard_clip()
            is_on_interval = self._interval > 0 and self.episode_count % self._interval == 0
            self._is_scheduled = is_on_interval and self._rank in self.recording_ranks and not self._has_failed
            if self._is_scheduled or self.requested_count:
                self._clip = Clip(self._rank, self.episode_count, self._step_seconds)
                self._run_timed(self._begin_clip)
        return obs

    def on_step(self, rows: np.ndarray, step: Step) -> None:
        index = rows.searchsorted(self.row) if self.row else 0
        if index == len(rows) or rows.item(index) != self.row:
            return
        is_done = step.terminated.item(index) or step.truncated.item(index)
        episode_over = is_done and step.get_episode_over().item(index)
        self.episode_count += episode_over
        clip = self._clip
        if clip is None:
            return
        scores = step.reward if step.score is None else step.score
        clip.score += float(scores[index].sum() if scores.ndim > 1 else scores[index])
        clip.length += 1
        if episode_over:
            self._run_timed(self._end_clip)
        elif clip.length % self._stride == 0:
            self._run_timed(self._capture_frame)

    def set_state(self, rows: np.ndarray, state: dict[str, Any]) -> None:
        if self.row in rows:
            self._discard_clip()

    def add_score(self, rows: np.ndarray, scores: np.ndarray) -> None:
        """Add the rewards of the no-op frames that follow a lost life."""
        if self._clip:
            self._clip.score += float(scores[rows == self.row].sum())

    def _discard_clip(self) -> None:
        """Replace an interrupted episode's clip by an empty one, so that the budget still counts its capture time."""
        clip = self._clip
        if clip and self._is_scheduled:
            empty_clip = Clip(self._rank, clip.episode, clip.step_seconds, capture_seconds=clip.capture_seconds)
            self.finished_clips.append(empty_clip)
        self._clip = None

    def _begin_clip(self, clip: Clip) -> None:
        self._camera = self._features.camera(self.row)
        self._stride = math.ceil(1 / (MAX_FRAMES_PER_SECOND * self._step_seconds) - 1e-6)
        self._byte_count = 0
        self._slowdown_threshold = math.inf
        self._capture_frame(clip)

    def _capture_frame(self, clip: Clip) -> None:
        self._adjust_stride(clip)
        capture = self._camera.capture()
        if self._camera.render_frames is None:
            capture = encode_jpeg(capture)
            self._byte_count += len(capture)
        clip.steps.append(clip.length)
        clip.captures.append(capture)

    def _adjust_stride(self, clip: Clip) -> None:
        """Halve the capture rate if the clip has become too large or too slow."""
        if len(clip.captures) >= MAX_CAPTURES or self._byte_count > MAX_BYTES:
            self._stride *= 2
            clip.steps = clip.steps[::2]
            clip.captures = clip.captures[::2]
            if self._byte_count:
                self._byte_count = sum(map(len, clip.captures))
        if len(clip.captures) == 1:  # The first frame includes the renderer's start-up, so it does not count.
            self._slowdown_threshold = clip.capture_seconds + SLOW_SECONDS
        elif clip.capture_seconds > self._slowdown_threshold:
            self._stride *= 2
            self._slowdown_threshold = clip.capture_seconds + SLOW_SECONDS

    def _end_clip(self, clip: Clip) -> None:
        self._capture_frame(clip)
        if self._camera.render_frames is not None:
            clip.render_frames = cloudpickle.dumps(self._camera.render_frames)
        self._publish_result(clip)

    def _publish_result(self, result: Clip | CaptureFailure) -> None:
        self._clip = None
        if self._is_scheduled:
            self.finished_clips.append(result)
        if self.requested_count:
            self.requested_count -= 1
            self.requested_clips.append(result)

    def _run_timed(self, operation: Callable[[Clip], None]) -> None:
        """Apply `operation` to the current clip, and add its duration. An exception ends the clip, not the run."""
        clip = self._clip
        assert clip is not None
        start_time = time.perf_counter()
        try:
            operation(clip)
        except Exception as error:
            cause = error.__cause__ if isinstance(error, RowError) else error
            self._publish_result(CaptureFailure(f"{type(cause).__name__}: {cause}"))
            self._has_failed |= self._is_scheduled
        clip.capture_seconds += time.perf_counter() - start_time
