"""Loads the record, curves and videos of one process, in one pass over its logs."""

import contextlib
import json
import os
import sys
import time
from collections import defaultdict
from collections.abc import Mapping
from typing import Any

import numpy as np

from envfactory.recording.curve import MAX_POINTS, CurveSet
from envfactory.recording.logs.log_reader import ProblemCallback, SavedLog
from envfactory.recording.logs.run_files import RunFiles
from envfactory.recording.logs.timeline import (
    VideoEntry,
    parse_video_name,
    read_step_counts,
    read_step_offsets,
    read_videos,
)
from envfactory.recording.sink import Sink
from envfactory.recording.sub_runs import SubRun
from envfactory.recording.task import compute_fingerprint

RECORD_SCHEMA = {
    "env_id": str,
    "seed": int,
    "started": str,
    "simulator": {"name": str, "scenario": str, "settings": dict},
    "options": {"num_envs": int, "num_val_processes": int},
    "versions": dict,
}
TASK_SCHEMA = {"task_id": str, "task_name": str}
ANONYMOUS_ENV_IDS = ("<lambda>", "partial", "unknown task")
"""Values of `env_id` that do not identify a task."""


class SavedSubRun:
    """The data in the files of one process.

    Args:
        logs: The process's episode logs, one per split.
        report: Receives a message for each unusable file.
    """

    def __init__(self, logs: list[SavedLog], report: ProblemCallback) -> None:
        first_log = logs[0]
        header = first_log.header
        self.logs = logs
        self.directory = first_log.run_directory
        self.name = first_log.name
        record = _read_record(first_log, report) if first_log.is_native else None
        self.has_record = record is not None
        self.record = record or _make_minimal_record(first_log)
        self.record |= _identify_tasks(self.record, logs)
        self.curve_set = CurveSet()
        self.videos: defaultdict[tuple[str, int], list[VideoEntry]] = defaultdict(list)
        """By split and rank: the latest video, or all videos if no timeline lists them."""
        self._ranks: set[int] = set()
        self._duration = 0.0
        step_estimates = [self._read_log(log) for log in sorted(logs, key=lambda log: log.split)]
        self._add_speed(step_estimates)

        start_time = header.get("t_start", first_log.path.stat().st_mtime - self._duration)
        self.record.setdefault("started", time.strftime("%Y-%m-%dT%H:%M:%S%z", time.localtime(max(start_time, 0))))
        group_key = repr([self.directory, first_log.is_native, header.get("env_id"), header.get("task_id")])
        run_id = self.name if first_log.is_native else compute_fingerprint(str(first_log.path))
        first_rank, last_rank = self._get_rank_limits()
        self.metadata = SubRun(
            run_id, group_key, first_rank, last_rank, self.record["seed"], start_time, "", str(self.directory)
        )

    def _get_rank_limits(self) -> tuple[int, int]:
        """Return the first and the last rank."""
        if not self.logs[0].is_native:
            # Stable-Baselines3 numbers the files of a vector env. Any other file is a separate run.
            if self.name.isdecimal():
                return int(self.name), int(self.name)
            return 0, sys.maxsize
        match self.logs[0].header.get("ranks"):
            case [int(start), int(stop)]:
                return start, stop - 1
        ranks = set(self._ranks)
        if self.has_record:
            ranks.add(0)
        if not ranks:
            return sys.maxsize, -1  # An empty range can join any run.
        return min(ranks), max(ranks)

    def _read_log(self, log: SavedLog) -> np.ndarray:
        """Load a log and its videos. Return rows of seconds and total steps, estimated from the episodes."""
        files = RunFiles(log.path.parent, log.name)
        task_ids = [task["task_id"] for task in self.record["tasks"]]
        missing_steps = log.header.get("missing_steps")
        if isinstance(missing_steps, int):
            self.curve_set.step_totals |= {(task_id, log.split): missing_steps / len(task_ids) for task_id in task_ids}
        self._read_timeline(files, log.split, task_ids)
        unlisted_videos = _UnlistedVideos(files)
        ranks = set()
        step_counts = np.empty((0, 3))
        for chunk in log.iter_chunks():
            ranks.update(np.unique(chunk["rank"]).tolist())
            self._duration = max(self._duration, chunk["t"][-1])
            self._add_chunk(log, chunk, task_ids)
            unlisted_videos.match_episodes(chunk)
            step_counts = _extend_step_counts(step_counts, chunk)
        self._ranks |= ranks
        training_curve = self.curve_set.get_curve(task_ids[0], "train", "l")
        for video, end_time in unlisted_videos.list_videos():
            if log.split == "val" and training_curve and end_time is not None:
                video = video._replace(step=int(training_curve.get_steps(np.array(end_time))))
            self.videos[log.split, video.rank].append(video)
        return step_counts[:, :2] * [1, len(ranks)]

    def _read_timeline(self, files: RunFiles, split: str, task_ids: list[str]) -> None:
        if split == "val":
            training_steps = read_step_counts(files, "train_steps")
            if len(training_steps):
                self.curve_set.add_training_steps(task_ids, *training_steps.T)
        for task_index, offset_time, offset in read_step_offsets(files):
            if 0 <= task_index < len(task_ids):
                self.curve_set.add_step_offset(task_ids[task_index], split, offset_time, offset)
        for video in read_videos(files):
            self.videos[split, video.rank] = [video]

    def _add_chunk(self, log: SavedLog, chunk: Mapping[str, np.ndarray], task_ids: list[str]) -> None:
        task_indices = self._get_task_indices(chunk) if len(task_ids) > 1 else None
        for task_id in dict.fromkeys(task_ids):
            rows = slice(None) if task_indices is None else np.equal(task_ids, task_id)[task_indices]
            metrics = {name: chunk[name][rows] for name in ("r", "l", *log.info_columns)}
            self.curve_set.add_episodes(task_id, log.split, chunk["t"][rows], chunk["restarted"][rows], metrics)

    def _get_task_indices(self, chunk: Mapping[str, np.ndarray]) -> np.ndarray:
        """Return each row's index in `tasks`. Ranks are preferred to the `task` column, whose names may repeat."""
        if self.has_record:
            ranks, rank_indices = np.unique(chunk["rank"], return_inverse=True)
            sink = Sink(self.record, range(1))
            return np.array([sink.get_task_index(rank) for rank in ranks.tolist()])[rank_indices]
        return np.argmax([chunk["task"] == task["env_id"] for task in self.record["tasks"]], axis=0)

    def _add_speed(self, estimates: list[np.ndarray]) -> None:
        """Build the speed curve from the timeline or, for logs that have none, from `estimates`."""
        step_counts = max((read_step_counts(RunFiles(log.path.parent, log.name)) for log in self.logs), key=len)
        if len(step_counts):
            if len(step_counts) > 2:  # Stepping started at an unknown time after the first sample.
                step_counts = step_counts[1:]
            self.curve_set.add_step_counts(*step_counts.T)
            return
        estimates = [estimate for estimate in estimates if len(estimate) > 1]
        if not estimates:
            return
        times = np.unique(np.concatenate(estimates)[:, 0])
        overlap_start = max(estimate[0, 0] for estimate in estimates)
        overlap_end = min(estimate[-1, 0] for estimate in estimates)
        overlap_times = times[(overlap_start <= times) & (times <= overlap_end)]
        if len(overlap_times) > 1:
            times = overlap_times
        total_steps = np.sum([np.interp(times, *estimate.T) for estimate in estimates], axis=0)
        self.curve_set.add_step_counts(times, total_steps)


def _extend_step_counts(counts: np.ndarray, chunk: Mapping[str, np.ndarray]) -> np.ndarray:
    """Append rows of seconds, steps and rank for one env. Envs step together, so its speed represents all of them.

    The rows start at the end of the first episode, because the time before it includes setup.
    """
    steps, rank = counts[-1, 1:] if len(counts) else (0, chunk["rank"][0])
    mask = chunk["rank"] == rank
    new_counts = np.column_stack([chunk["t"][mask], steps + chunk["l"][mask].cumsum(), chunk["rank"][mask]])
    counts = np.concatenate([counts, new_counts])
    if len(counts) > 4 * MAX_POINTS:  # Keep the last row of each time interval.
        interval_ends = np.linspace(counts[0, 0], counts[-1, 0], 2 * MAX_POINTS)
        counts = counts[np.unique(counts[:, 0].searchsorted(interval_ends, "right").clip(1) - 1)]
    return counts


class _UnlistedVideos:
    """The videos of a run without a timeline, as 0.1.0 stores them. Their steps and returns come from the log."""

    def __init__(self, files: RunFiles) -> None:
        self._videos: defaultdict[int, dict[int, tuple[VideoEntry, float | None]]] = defaultdict(dict)
        self._episode_counts: defaultdict[int, int] = defaultdict(int)
        self._steps = 0.0
        with contextlib.suppress(OSError):
            if files.timeline.exists():
                return
            for name in os.listdir(files.videos):
                video = parse_video_name(name, files.run_id)
                if video:
                    self._videos[video.rank][video.episode] = video, None

    def match_episodes(self, chunk: Mapping[str, np.ndarray]) -> None:
        """Set the step, return and end time of the videos whose episodes are in `chunk`."""
        steps = self._steps + chunk["l"].cumsum()
        self._steps = steps[-1]
        for rank, videos in self._videos.items():
            rows = np.flatnonzero((chunk["rank"] == rank) & (chunk["restarted"] == 0))
            first_episode = self._episode_counts[rank]
            self._episode_counts[rank] += len(rows)
            for episode in videos.keys() & range(first_episode, self._episode_counts[rank]):
                row = rows[episode - first_episode]
                video = videos[episode][0]._replace(step=int(steps[row]), score=float(chunk["r"][row]))
                videos[episode] = video, chunk["t"][row]

    def list_videos(self) -> list[tuple[VideoEntry, float | None]]:
        """Return each video with the end time of its episode."""
        return [videos[episode] for videos in self._videos.values() for episode in sorted(videos)]


def _read_record(log: SavedLog, report: ProblemCallback) -> dict[str, Any] | None:
    path = log.run_directory / f"{log.name}.json"
    try:
        record = json.loads(path.read_bytes())
        _check_schema(record, RECORD_SCHEMA, "the top-level object")
        num_envs = record["options"]["num_envs"]
        if num_envs <= 0 or not 0 <= record["options"]["num_val_processes"] <= num_envs:
            raise ValueError("num_envs or num_val_processes is out of range")
    except FileNotFoundError:
        return None
    except (OSError, ValueError, RecursionError) as error:
        report(f"{path} is not a run record ({error}), and is skipped. The run's episodes are still used.")
        return None
    return record


def _check_schema(value: Any, schema: Any, name: str) -> None:
    """Raise ValueError unless `value` matches `schema`, which is a type or a dict of schemas."""
    expected_type = dict if isinstance(schema, dict) else schema
    if not isinstance(value, expected_type):
        raise ValueError(f"{name} is missing or of the wrong type")
    if isinstance(schema, dict):
        for key in schema:
            _check_schema(value.get(key), schema[key], key)


def _make_minimal_record(log: SavedLog) -> dict[str, Any]:
    """Build a record from the header of a log that has no run record."""
    env_id = str(log.header.get("env_id"))
    seed = log.header.get("seed")
    return {
        "env_id": "unknown task" if env_id == "None" else env_id,
        "seed": seed if isinstance(seed, int) else None,
        "options": {},
    }


def _identify_tasks(record: Mapping[str, Any], logs: list[SavedLog]) -> dict[str, Any]:
    """Return `task_id`, `task_name` and `tasks`. For files of 0.1.0 and SB3, derive them from the other entries."""
    env_id = record["env_id"]
    for source in (record, *(log.header for log in logs)):
        with contextlib.suppress(ValueError, TypeError):
            tasks = source.get("tasks") or [{key: source.get(key) for key in TASK_SCHEMA}]
            for task in (source, *tasks):
                _check_schema(task, TASK_SCHEMA, "a task")
            return {key: source[key] for key in TASK_SCHEMA} | {"tasks": [{"env_id": env_id} | task for task in tasks]}
    episode_options = [record["options"].get(key) for key in ("max_episode_steps", "addl_repeat_count", "wrappers")]
    unique_path = None
    if env_id in ANONYMOUS_ENV_IDS:
        unique_path = str(logs[0].run_directory if logs[0].name.isdecimal() else logs[0].path)
    task_id = compute_fingerprint([record.get("simulator", env_id), episode_options, unique_path])
    task = {"task_id": task_id, "task_name": env_id}
    return task | {"tasks": [{"env_id": env_id} | task]}
