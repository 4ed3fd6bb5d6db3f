"""The sink that writes a run's files."""

import contextlib
import itertools
import json
import logging
import os
import pickle
import tempfile
import time
from collections import deque
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

from envfactory.core.clips import Clip
from envfactory.core.episodes import Episode
from envfactory.recording.logs.episode_log import EpisodeLog
from envfactory.recording.logs.rewind import Rewind
from envfactory.recording.logs.run_files import RunFiles
from envfactory.recording.logs.timeline import TimelineWriter
from envfactory.recording.sink import RestoreContext, Sink, Video
from envfactory.recording.video.clip_spool import ClipSpool, recover_abandoned_clips
from envfactory.utils.files import has_writer, write_atomically

logger = logging.getLogger("envfactory")

HEADER_KEYS = (
    "t_start",
    "env_id",
    "format_version",
    "task_id",
    "task_name",
    "seed",
    "run_id",
    "tasks",
    "replica",
    "ranks",
)
MAX_UNWRITTEN_VIDEOS = 30
"""The number of videos, of about 3 MB at most, that are kept in memory while the disk is full."""


def create_log_directory(path: Path) -> None:
    try:
        path.mkdir(parents=True, exist_ok=True)
        tempfile.TemporaryFile(dir=path).close()
    except OSError as error:
        raise type(error)(f"Cannot write logs to {path} ({error.strerror}). Choose another log_dir.") from error


def needs_new_run_id(directory: Path, run_id: str, state: Any) -> bool:
    """Return whether a run that is restored in `directory` needs a new ID, because `run_id` remains in use.

    It remains in use while a process writes its logs, and if they exist in another directory, even one of which
    `directory` is a copy. `state` is the saved state of the `RunDirectorySink`.
    """

    def find_logs(run_directory: Path) -> list[Path]:
        paths = [RunFiles(run_directory / split, run_id).log for split in ("train", "val")]
        return [path for path in paths if path.exists()]

    local_logs = find_logs(directory)
    original_logs = find_logs(Path(state["folder"])) if state else []
    if original_logs and not (local_logs and local_logs[0].samefile(original_logs[0])):
        return True
    return any(map(has_writer, local_logs))


class StepCountSampler:
    """Samples step counts for the speed curve. The interval grows, so that a week has under 10,000 samples."""

    def __init__(self, seconds: float, steps: int) -> None:
        self._steps = steps
        self._has_started = False
        self._next_sample_time = 0.0
        self._latest = [(seconds, steps)]

    def add_sample(self, seconds: float, steps: int) -> list[tuple[float, int]]:
        """Return the samples to write now. Idle time before the first step and after the last step is excluded."""
        if steps == self._steps:
            if not self._has_started:
                self._latest = [(seconds, steps)]
            return []
        due_samples = []
        if not self._has_started or seconds >= self._next_sample_time:
            due_samples = self._latest
            self._next_sample_time = seconds + max(1, seconds / 1000)
        self._steps = steps
        self._has_started = True
        self._latest = [(seconds, steps)]
        return due_samples

    def get_final_samples(self) -> list[tuple[float, int]]:
        return self._latest if self._has_started else []


class RunDirectorySink(Sink):
    """Writes a run's files. Their names contain the run ID, so runs that share a directory overwrite nothing."""

    def __init__(self, record: Mapping[str, Any], ranks: range) -> None:
        super().__init__(record, ranks)
        self._path = Path(record["options"]["log_dir"], record["options"]["visdom_name"])
        self._has_warned = self._has_new_rows = False
        self._writes_record = ranks.start % self.num_envs == 0  # Only the first thunk of `call_to_run` writes it.
        if self._writes_record:  # This comes first, since a restore must find these videos in the timeline.
            recover_abandoned_clips(self._path)
        self._is_record_outdated = False
        self._write_record()
        self._logs = {split: self._open_log(split, {}) for split in self.splits}
        self._timelines = {split: TimelineWriter(self._get_files(split).timeline) for split in self.splits}
        self._unfinished_rewinds: dict[str, Rewind] = {}
        self._spool = ClipSpool(self._path)
        self._unwritten_videos: deque[tuple[Video, dict[str, Any]]] = deque(maxlen=MAX_UNWRITTEN_VIDEOS)
        self._step_sampler = StepCountSampler(0.0, 0)
        self._initial_steps = 0

    def start(self, record: Mapping[str, Any], start_time: float) -> None:
        super().start(record, start_time)
        self._step_sampler = StepCountSampler(time.monotonic() - start_time, self._initial_steps)
        for log in self._logs.values():
            log.start_time = start_time

    def add_episodes(self, split: str, episodes: Sequence[Episode], step: int) -> None:
        self._logs[split].add_episodes(episodes)
        self._has_new_rows = True

    def add_training_step(self, seconds: float, step: int) -> None:
        self._add_step_counts([(seconds, step)], "val", "train_steps")

    def add_step_offset(self, split: str, task_index: int, seconds: float, offset: int) -> None:
        self._timelines[split].add_entry({"t": round(seconds, 4), "task_index": task_index, "step_offset": offset})

    def add_clip(self, clip: Clip, episode: Episode, step: int) -> None:
        entry = self._make_video_entry(Video(clip.rank, clip.episode, clip.score, b"", step, episode))
        try:
            self._spool.add_clip(clip, self.get_split(clip.rank), self.record["run_id"], entry)
        except OSError as error:
            self._warn_once(error)
        except (TypeError, pickle.PicklingError):
            pass  # The video worker reports a clip that cannot be pickled.

    def release_clip(self, clip: Clip) -> None:
        self._spool.remove_clip(clip)

    def add_video(self, video: Video) -> None:
        entry = self._make_video_entry(video)
        if not self._write_video(video, entry):
            self._unwritten_videos.append((video, entry))
        self._flush_timelines()

    def flush(self, steps: int) -> None:
        # Only a new episode recreates a deleted log. Otherwise an idle env would recreate a temporary directory.
        recreate = self._has_new_rows
        self._has_new_rows = False
        if sum(log.flush(recreate) for log in self._logs.values()):
            logger.warning("The log in %s was deleted during its run, and has been written again.", self._path)
            self._write_record()
        self._add_step_counts(
            self._step_sampler.add_sample(time.monotonic() - self.start_time, steps), self.splits[0], "steps"
        )
        self._write_buffered_files()

    def get_state(self) -> dict[str, Any]:
        logs = {}
        for split, log in self._logs.items():
            unwritten_entries = list(self._timelines[split].unwritten_entries)
            logs[split] = {"header": log.header, "unwritten_entries": unwritten_entries, **log.get_state()}
        return {"folder": str(self._path), "run_id": self.record["run_id"], "logs": logs}

    def set_state(self, state: Any, context: RestoreContext) -> None:
        self._write_buffered_files()
        if context.record["run_id"] != self.record["run_id"] and all(log.is_empty for log in self._logs.values()):
            for files in map(self._get_files, self.splits):
                for path in (files.log, files.timeline, self._get_record_path()):
                    with contextlib.suppress(OSError):
                        path.unlink()
        self.record = context.record
        self._initial_steps = context.total_steps
        if not os.path.exists(self._get_record_path()):
            self._write_record()
        for split in context.splits:
            self._rewind_split(split, state, context)
        self._write_buffered_files()

    def close(self) -> None:
        self._add_step_counts(self._step_sampler.get_final_samples(), self.splits[0], "steps")
        with contextlib.closing(self._spool):
            self._write_buffered_files()
            for log in self._logs.values():
                log.close()

    def _rewind_split(self, split: str, state: Any, context: RestoreContext) -> None:
        """Return a split's log and timeline to the checkpoint. After an I/O error, `flush` completes the work."""
        self._logs[split].close()
        files = self._get_files(split)
        log_state = state and state["logs"].get(split)
        directories = [self._path, state["folder"]] if log_state else []
        sources = [RunFiles(Path(directory, split), state["run_id"]) for directory in directories]
        rewind = Rewind(files, sources, log_state, context.seconds)
        if log_state and rewind.table is None:
            logger.warning("The rows up to the checkpoint were not found. %s begins there.", files.directory)
        header = log_state["header"] if rewind.table else {"missing_steps": context.step - context.unfinished_steps}
        self._logs[split] = self._open_log(split, header, rewind.table, rewind.move_to_backup)
        self._timelines[split] = TimelineWriter(files.timeline, rewind.timeline_entries)
        self._unfinished_rewinds[split] = rewind

    def _write_buffered_files(self) -> None:
        """Write the timelines, and retry whatever an I/O error has prevented."""
        if self._is_record_outdated:
            self._write_record()
        while self._unwritten_videos and self._write_video(*self._unwritten_videos[0]):
            self._unwritten_videos.popleft()
        self._flush_timelines()
        for split in list(self._unfinished_rewinds):
            if not (self._logs[split].has_unwritten_rows or self._timelines[split].unwritten_entries):
                with contextlib.suppress(OSError):  # Without a timeline, readers would list every video file.
                    self._get_files(split).timeline.touch()
                self._unfinished_rewinds.pop(split).remove_redundant_backup()

    def _flush_timelines(self) -> None:
        for split, timeline in self._timelines.items():
            if self._logs[split].has_file:
                timeline.flush()

    def _make_video_entry(self, video: Video) -> dict[str, Any]:
        """Return a video's timeline entry, with a file name that is not in use."""
        assert video.finished_episode
        files = self._get_files(self.get_split(video.rank))
        takes = itertools.chain([""], (f"take{number}-" for number in itertools.count(2)))  # After a restore.
        names = (f"{files.run_id}-{take}{video.name}" for take in takes)
        return {
            "file": next(name for name in names if not os.path.exists(files.videos / name)),
            "task": self.task_env_ids[video.rank],
            "rank": video.rank,
            "episode": video.episode,
            "step": video.step,
            "r": video.score,
            "l": video.finished_episode.length,
            "t": video.finished_episode.end_time - self.start_time,
        }

    def _write_video(self, video: Video, entry: Mapping[str, Any]) -> bool:
        """Write the MP4 file and list it in the timeline. Return whether that succeeded."""
        split = self.get_split(video.rank)
        path = self._get_files(split).videos / entry["file"]
        try:
            write_atomically(path, video.mp4)
        except OSError as error:
            self._warn_once(error)
            return False
        video.path = path
        self._timelines[split].add_entry(entry)
        return True

    def _add_step_counts(self, counts: Sequence[tuple[float, int]], split: str, key: str) -> None:
        for seconds, step_count in counts:
            self._timelines[split].add_entry({"t": round(seconds, 4), key: step_count})

    def _get_files(self, split: str) -> RunFiles:
        return RunFiles(self._path / split, self.record["run_id"])

    def _open_log(
        self,
        split: str,
        header: dict[str, Any],
        initial_table: bytes | None = None,
        vacate_path: Callable[[], None] | None = None,
    ) -> EpisodeLog:
        header = header | {key: self.record[key] for key in HEADER_KEYS}
        info_names = self.record["logged_info"]
        return EpisodeLog(
            self._get_files(split).log,
            header,
            self.task_env_ids,
            info_names,
            self._warn_once,
            initial_table,
            vacate_path,
        )

    def _get_record_path(self) -> Path:
        return self._path / f"{self.record['run_id']}.json"

    def _write_record(self) -> None:
        try:
            if self._writes_record:
                write_atomically(self._get_record_path(), json.dumps(self.record, indent=2).encode())
            self._is_record_outdated = False
        except OSError as error:
            self._is_record_outdated = True
            self._warn_once(error)

    def _warn_once(self, error: OSError) -> None:
        if not self._has_warned:
            self._has_warned = True
            logger.warning(
                "Cannot write to %s (%s). The run continues, and keeps its episodes in memory.", self._path, error
            )
