"""Receives episodes and clips from the training loop, and dispatches episodes and videos to the run's sinks."""

import contextlib
import importlib.util
import multiprocessing
import pkgutil
import threading
import time
from collections import Counter
from collections.abc import Sequence
from typing import Any

import numpy as np

from envfactory.core.clips import CaptureFailure, Clip
from envfactory.core.episodes import Episode
from envfactory.core.errors import require_module
from envfactory.recording.callbacks import CallbackSink
from envfactory.recording.logs.run_directory import create_log_directory
from envfactory.recording.restore import RestoreRequest, RunRestorer
from envfactory.recording.run_record import describe_run
from envfactory.recording.sink import RestoreContext, Sink, Video
from envfactory.recording.step_offsets import StepOffsets
from envfactory.recording.video.video_worker import VideoWorker
from envfactory.run import Run

SINK_CLASSES = {
    "log_dir": "envfactory.recording.logs.run_directory:RunDirectorySink",
    "tensorboard": "envfactory.recording.tensorboard.sink:TensorBoardSink",
    "visdom_url": "envfactory.recording.visdom.page:VisdomSink",
}
"""Sink classes by the option that enables them, in call order: the later ones may read the run directory.

The keys are also stored in checkpoints, so they never change.

The classes are imported on demand, because HTTP and TLS would add megabytes to every worker.
"""
FLUSH_INTERVAL = 0.25
TIME_RESOLUTION = 1e-4
"""The precision of `t` in logs and timelines, in seconds."""
MIN_TRAINING_STEP_GROWTH = 1.001
"""The factor by which the training step must grow to be logged again. It keeps such entries under 20,000 per run."""


class Recorder:
    """The recorder of one run. Each vector env of the run calls `open` and `close`."""

    @classmethod
    def from_run(cls, run: Run, ranks: range) -> "Recorder | None":
        """Return a recorder for `ranks`, or None if the options enable no sink."""
        options = run.options
        if options.log_dir:  # Report an unwritable directory before any env is built.
            create_log_directory(options.log_dir / options.visdom_name)
        if options.tensorboard and not importlib.util.find_spec("tensorboard"):  # Only a helper process imports it.
            require_module("tensorboard", "tensorboard")
        if any(getattr(options, name) for name in (*SINK_CLASSES, "on_episode", "on_video")):
            return cls(run, ranks)
        return None

    def __init__(self, run: Run, ranks: range) -> None:
        self._train_steps = self._val_steps = 0
        self.recording_ranks: Sequence[int] = ()
        """The ranks for which the video budget allows a new video capture."""
        self._episode_buffers: list[list[Episode]] = []
        self._run = run
        self._ranks = ranks
        self._vector_env_ranks: list[range] = []
        self._num_train = run.options.ranks.start + run.options.num_train
        self._last_training_step = -1
        # If tasks step asynchronously, the total step count does not give the step count of each task.
        self._logs_training_steps = ranks.start < self._num_train and not (
            run.options.batch_size and run.options.tasks[1:]
        )
        self._step_offsets = StepOffsets(ranks)
        self._sinks: dict[str, Sink] = {}
        self._video_worker: VideoWorker | None = None
        self._open_count = 0
        self._started = False
        self._closing = threading.Event()
        self._lock = threading.RLock()  # The two envs of `train_test` may step on different threads.
        self._flush_lock = threading.RLock()
        # A child of multiprocessing may exit without running finalizers, but it does wait for its threads.
        in_child = multiprocessing.parent_process() is not None
        self._thread = threading.Thread(target=self._flush_until_closed, name="envfactory-log", daemon=not in_child)

    def open(self, ranks: range) -> None:
        """Add the vector env of `ranks`, and create the sinks if it is the first.

        Call it after the envs exist, so that a run that fails to start leaves no files.
        """
        self._vector_env_ranks.append(ranks)
        self._open_count += 1
        if self._open_count > 1:
            return
        options = self._run.options
        self._record = describe_run(self._run, self._ranks)
        self._start_time = time.monotonic()
        self._restorer = RunRestorer(options, self._ranks, self._record["run_id"])
        # The run directory's sink is created last, so that a failure leaves no files.
        for option, class_path in reversed(SINK_CLASSES.items()):
            if getattr(options, option):
                sink = pkgutil.resolve_name(class_path)(self._record, self._ranks)
                self._sinks = {option: sink} | self._sinks
        if options.on_episode or options.on_video:
            self._sinks["callbacks"] = CallbackSink(self._record, self._ranks, options, self._get_env_id)
        video_ranks = [rank for rank in options.first_ranks if rank in self._ranks and options.records_video(rank)]
        if video_ranks:
            self._video_worker = VideoWorker(options.video_budget, video_ranks, self._add_video, self._release_clip)
            self.recording_ranks = tuple(video_ranks)
        self._thread.start()

    def _get_env_id(self, rank: int) -> int:
        """Return the index of `rank` in its vector env. `train_test` has two of those."""
        return next(rank - ranks.start for ranks in self._vector_env_ranks if rank in ranks)

    def create_episode_buffer(self) -> list[Episode]:
        """Return a list for one vector env's finished episodes. `end_step` and `close` empty it."""
        episode_buffer: list[Episode] = []
        self._episode_buffers.append(episode_buffer)
        return episode_buffer

    def end_step(
        self, episode_buffer: list[Episode], train_steps: int, val_steps: int, clips: Sequence[Clip | CaptureFailure]
    ) -> None:
        """Count the agent steps, and pass the finished episodes to the sinks and `clips` to the video worker."""
        if not self._started and (train_steps or val_steps or not self._restorer.deferred_request):
            self._start_sinks()
        self._train_steps += train_steps
        self._val_steps += val_steps
        if clips:
            self._add_clips(episode_buffer, clips)
        elif episode_buffer:
            self._dispatch_episodes(episode_buffer)

    def replace_episodes(self, ranks: np.ndarray, lengths: np.ndarray, new_length: int) -> None:
        """Count the steps of episodes that `reset` or `set_state` interrupts. See `StepOffsets.replace_episodes`."""
        with self._lock:
            self._step_offsets.replace_episodes(ranks, lengths, new_length)

    def get_state(self, episode_buffer: list[Episode]) -> dict[str, Any]:
        """Return plain data from which `set_state` continues this run."""
        with self._flush_lock, self._lock:
            self._dispatch_episodes(episode_buffer)
            # The margin keeps the offsets within the checkpoint after their time is rounded for the timeline.
            self._send_step_offsets([], time.monotonic() - TIME_RESOLUTION)
            self._flush_sinks()
            return {
                "run": {key: self._record[key] for key in ("run_id", "started", "seed")},
                "t_start": self._record["t_start"],
                "task_ids": [task["task_id"] for task in (self._record, *self._record["tasks"])],
                "seconds": time.monotonic() - self._start_time,
                "train_steps": self._train_steps,
                "val_steps": self._val_steps,
                "initial_episode_lengths": self._step_offsets.get_state(),
                "sinks": {option: sink.get_state() for option, sink in self._sinks.items()},
            }

    def set_state(self, request: RestoreRequest) -> None:
        """Continue the run of a checkpoint that one vector env has restored."""
        if self._restorer.defer_request(request):
            return
        if self._video_worker:  # Videos of episodes after the checkpoint must not arrive after the rewind.
            self._video_worker.drain_queue()
        state = request.state
        with self._flush_lock, self._lock:
            point = self._restorer.resolve_request(request, self._record, time.monotonic() - self._start_time)
            self._record = point.record
            if "train" in point.splits:
                self._train_steps = state["train_steps"]
            if "val" in point.splits:
                self._val_steps = state["val_steps"]
            self._step_offsets.set_state(state.get("initial_episode_lengths", ()), request.ranks)
            self._start_time = time.monotonic() - point.elapsed_seconds
            self._last_training_step = -1
            total_steps = self._train_steps + self._val_steps
            lengths = request.episode_lengths
            if self._ranks.start < self._num_train:  # `_step` then counts only the training ranks.
                lengths = lengths[: self._num_train - request.ranks.start]
            unfinished_steps = int(lengths.sum())
            restore = RestoreContext(
                self._record, point.splits, state["seconds"], total_steps, self._step, unfinished_steps
            )
            for option, sink in self._sinks.items():
                sink.set_state(state["sinks"].get(option), restore)
            self._start_sinks()
            self._dispatch_episodes(
                [episode._replace(end_time=time.monotonic()) for episode in request.interrupted_episodes]
            )
        deferred_request = self._restorer.pop_deferred_request()
        if deferred_request:
            self.set_state(deferred_request)

    def close(self, wait_for_videos: bool) -> None:
        """Close the sinks on the last call. Unless `wait_for_videos` is set, Ctrl-C shortens the wait for videos."""
        self._open_count -= 1
        if self._open_count > 0:
            return
        # Garbage collection may call this on one of the threads that `_shut_down` joins.
        if _is_internal_thread(threading.current_thread()):
            threading.Thread(target=self._shut_down, args=[wait_for_videos], daemon=False).start()
        else:
            self._shut_down(wait_for_videos)

    def _shut_down(self, wait_for_videos: bool) -> None:
        if self._closing.is_set():
            return
        self._closing.set()
        if self._thread.is_alive() and self._thread is not threading.current_thread():
            self._thread.join()
        with contextlib.ExitStack() as stack:
            for sink in self._sinks.values():
                stack.callback(sink.close)
            if self._video_worker:
                stack.callback(self._video_worker.close, wait_for_videos)
            if not self._started:
                self._start_sinks()
            stack.callback(self._flush_sinks)
            for episode_buffer in self._episode_buffers:
                stack.callback(self._dispatch_episodes, episode_buffer)

    def _start_sinks(self) -> None:
        """Start the sinks. This is deferred until the first reset, because a restore may change the run ID."""
        with self._flush_lock:
            for sink in self._sinks.values():
                sink.start(self._record, self._start_time)
            self._started = True

    @property
    def _step(self) -> int:
        """The x value of curves: the training steps, or the validation steps if there is no training env."""
        return self._train_steps if self._ranks.start < self._num_train else self._val_steps

    def _add_clips(self, episode_buffer: list[Episode], clips: Sequence[Clip | CaptureFailure]) -> None:
        assert self._video_worker is not None
        episodes_by_rank = {episode.rank: episode for episode in episode_buffer}
        try:
            for clip in clips:  # This precedes `on_episode`, during which the process may be killed.
                if isinstance(clip, Clip) and clip.captures and clip.rank in episodes_by_rank:
                    self._add_clip(clip, episodes_by_rank[clip.rank])
            self._dispatch_episodes(episode_buffer)
        finally:
            for clip in clips:
                episode = episodes_by_rank.get(clip.rank) if isinstance(clip, Clip) else None
                self._video_worker.add_clip(clip, episode, self._step)
            self.recording_ranks = self._video_worker.get_recording_ranks()

    def _add_clip(self, clip: Clip, episode: Episode) -> None:
        start_time = time.monotonic()
        for sink in self._sinks.values():
            sink.add_clip(clip, episode, self._step)
        clip.capture_seconds += time.monotonic() - start_time

    def _release_clip(self, clip: Clip) -> None:
        for sink in self._sinks.values():
            sink.release_clip(clip)

    def _send_step_offsets(self, episodes: Sequence[Episode], timestamp: float) -> None:
        """Pass the accumulated offsets to the sinks, for the episodes that end from `timestamp` on."""
        options = self._run.options
        totals: Counter[tuple[str, int]] = Counter()
        for rank, offset in self._step_offsets.pop_offsets(episodes).items():
            split = "train" if rank < self._num_train else "val"
            totals[split, options.get_task_index(rank)] += offset
        for (split, task_index), offset in totals.items():
            for sink in self._sinks.values():
                sink.add_step_offset(split, task_index, timestamp - self._start_time, offset)

    def _add_video(self, video: Video) -> None:
        for sink in self._sinks.values():
            sink.add_video(video)

    def _dispatch_episodes(self, episode_buffer: list[Episode]) -> None:
        with self._lock:
            episodes = episode_buffer.copy()
            del episode_buffer[: len(episodes)]
            if self._step_offsets.is_active and episodes:
                self._send_step_offsets(episodes, episodes[0].end_time)
            splits = {"train": episodes}
            if self._ranks.stop > self._num_train:
                splits = {"train": [], "val": []}
                for episode in episodes:
                    splits["train" if episode.rank < self._num_train else "val"].append(episode)
                if (
                    splits["val"]
                    and self._logs_training_steps
                    and self._step > self._last_training_step * MIN_TRAINING_STEP_GROWTH
                ):
                    self._last_training_step = self._step
                    for sink in self._sinks.values():
                        sink.add_training_step(splits["val"][0].end_time - self._start_time, self._step)
            for sink in self._sinks.values():
                for split, split_episodes in splits.items():
                    if split_episodes:
                        sink.add_episodes(split, split_episodes, self._step)

    def _flush_until_closed(self) -> None:
        while not self._closing.wait(FLUSH_INTERVAL):
            self._flush_sinks()
            if not self._thread.daemon and not any(map(_is_user_thread, threading.enumerate())):
                self._shut_down(True)

    def _flush_sinks(self) -> None:
        with self._flush_lock:
            if self._started:
                for sink in self._sinks.values():
                    sink.flush(self._train_steps + self._val_steps)
        if self._video_worker:
            self.recording_ranks = self._video_worker.get_recording_ranks()


def _is_internal_thread(thread: threading.Thread) -> bool:
    return thread.name.startswith("envfactory-")


def _is_user_thread(thread: threading.Thread) -> bool:
    is_main = thread is threading.main_thread()  # After a fork from a daemon thread, the main thread is a daemon.
    return (is_main or not (thread.daemon or _is_internal_thread(thread))) and thread.is_alive()
