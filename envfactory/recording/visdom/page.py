"""The sink that draws a run's Visdom page."""

import base64
import contextlib
import logging
import os
import time
from collections import deque
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from envfactory.core.episodes import Episode
from envfactory.recording.curve import CurveSet
from envfactory.recording.logs.log_reader import InvalidLogError, SavedLog
from envfactory.recording.logs.run_files import RunFiles
from envfactory.recording.logs.saved_sub_run import SavedSubRun
from envfactory.recording.logs.timeline import VideoEntry
from envfactory.recording.seed_groups import identify_run
from envfactory.recording.sink import RestoreContext, Sink, Video
from envfactory.recording.sub_runs import SubRun
from envfactory.recording.visdom import layout
from envfactory.recording.visdom.client import VisdomClient
from envfactory.recording.visdom.event_log import EventLog
from envfactory.recording.visdom.panes import Pane, PlotPane, sanitize_page_name

logger = logging.getLogger("envfactory")


class VisdomSink(Sink):
    """Draws the panes of one process. Runs of the same task share their plots."""

    def __init__(self, record: Mapping[str, Any], ranks: range) -> None:
        super().__init__(record, ranks)
        self._ranks = ranks
        options = record["options"]
        self._first_ranks = {(self.get_task_index(rank), self.get_split(rank)): rank for rank in reversed(ranks)}
        self._episodes: dict[str, deque[Sequence[Episode]]] = {split: deque() for split in self.splits}
        self._training_steps: deque[tuple[float, int]] = deque()
        self._step_offsets: dict[str, deque[tuple[int, float, int]]] = {split: deque() for split in self.splits}
        self._curve_set = CurveSet()
        self._steps = 0
        self._is_restored = False
        self._last_step_count: tuple[float, int] | None = None
        self._panes: dict[str, Pane] = {}
        name = sanitize_page_name(options["visdom_name"])
        log_file = options["visdom_log_file"]
        self._event_log = EventLog(Path(log_file), name, self._panes) if log_file else None
        self._client = VisdomClient(options["visdom_url"], name, self._panes)

    def start(self, record: Mapping[str, Any], start_time: float) -> None:
        super().start(record, start_time)
        options = record["options"]
        ranks = self._ranks
        self._task_ids = np.array([task["task_id"] for task in self.tasks])[list(map(self.get_task_index, ranks))]
        log_dir = Path(options["log_dir"] or "")
        directory = str(log_dir / options["visdom_name"]) if options["log_dir"] else ""
        path = os.path.realpath(directory) if directory else options["visdom_name"]
        self._sub_run = SubRun(
            record["run_id"],
            layout.get_group_key(record),
            ranks[0],
            ranks[-1],
            record["seed"],
            record["t_start"],
            layout.format_run_label(record, log_dir.name),
            directory,
            identify_run(record, path, record["t_start"]),
        )
        self._settings_pane = layout.make_settings_pane(self._sub_run, record)

    def add_episodes(self, split: str, episodes: Sequence[Episode], step: int) -> None:
        self._episodes[split].append(episodes)

    def add_training_step(self, seconds: float, step: int) -> None:
        self._training_steps.append((seconds, step))

    def add_step_offset(self, split: str, task_index: int, seconds: float, offset: int) -> None:
        self._step_offsets[split].append((task_index, seconds, offset))

    def add_video(self, video: Video) -> None:
        entry = VideoEntry(video.path.name if video.path else "", video.rank, video.episode, video.step, video.score)
        task = self.tasks[self.get_task_index(video.rank)]
        split = self.get_split(video.rank)
        source = f"data:video/mp4;base64,{base64.b64encode(video.mp4).decode()}"
        pane = layout.make_video_pane(self._sub_run, task, split, [entry], video.mp4, source)
        self._panes[pane.window] = pane

    def flush(self, steps: int) -> None:
        for split, pending in self._episodes.items():
            episodes: list[Episode] = []
            for _ in range(len(pending)):
                episodes += pending.popleft()
            # An offset arrives before its episodes, so reading the offsets second misses none.
            while self._step_offsets[split]:
                task_index, seconds, offset = self._step_offsets[split].popleft()
                self._curve_set.add_step_offset(self.tasks[task_index]["task_id"], split, seconds, offset)
            if episodes:
                self._add_to_curves(split, episodes)
        training_steps = [self._training_steps.popleft() for _ in range(len(self._training_steps))]
        if training_steps:
            self._curve_set.add_training_steps([task["task_id"] for task in self.tasks], *np.transpose(training_steps))
        if steps != self._steps:  # The speed excludes idle time before the first step and after the last.
            step_count = time.monotonic() - self.start_time, steps
            if self._last_step_count:
                self._curve_set.add_step_counts(*np.array([self._last_step_count, step_count]).T)
            self._steps = steps
            self._last_step_count = step_count
        if steps or self._curve_set.step_totals:  # Before that, a restore may still change the run ID.
            self._update_panes()
        if self._event_log:
            self._event_log.write_changes()

    def get_state(self) -> dict[str, Any]:
        return self._curve_set.get_state()

    def set_state(self, state: Any, context: RestoreContext) -> None:
        for split in context.splits:
            self._episodes[split].clear()
            self._step_offsets[split].clear()
        if "val" in context.splits:
            self._training_steps.clear()
        self._curve_set.set_state(state or self._rebuild_curve_set(context).get_state(), context.splits)
        self._steps = context.total_steps
        self._last_step_count = None
        self._is_restored = True

    def close(self) -> None:
        self._update_panes()
        if self._event_log:
            self._event_log.write_changes(last=True)
        self._client.close()

    def _rebuild_curve_set(self, context: RestoreContext) -> CurveSet:
        """Rebuild the curves of a run that had no page from its logs, or else start them at the restored step."""
        options = context.record["options"]
        run_id = context.record["run_id"]
        if options["log_dir"]:
            files = [RunFiles(Path(options["log_dir"], options["visdom_name"], split), run_id) for split in self.splits]
            with contextlib.suppress(OSError, InvalidLogError):
                logs = [SavedLog(split_files.log, logger.warning) for split_files in files]
                return SavedSubRun(logs, logger.warning).curve_set
        curve_set = CurveSet()
        tasks = context.record["tasks"]
        missing_steps = context.step - context.unfinished_steps
        curve_set.step_totals = {(task["task_id"], self.splits[0]): missing_steps / len(tasks) for task in tasks}
        return curve_set

    def _add_to_curves(self, split: str, episodes: Sequence[Episode]) -> None:
        ranks, scores, lengths, end_times, _, restarts, info_values = zip(*episodes, strict=True)
        columns = {"r": np.array(scores, float), "l": np.array(lengths, float)}
        names = self.record["logged_info"]
        if names:
            columns |= dict(zip(names, np.array(info_values, float).T, strict=True))  # None becomes NaN.
        times = np.array(end_times) - self.start_time
        restarted = np.array(restarts)
        task_ids = self._task_ids[np.array(ranks) - self._ranks[0]] if len(self.tasks) > 1 else None
        for task in {task["task_id"] for task in self.tasks}:
            rows = slice(None) if task_ids is None else task_ids == task
            metrics = {name: values[rows] for name, values in columns.items()}
            self._curve_set.add_episodes(task, split, times[rows], restarted[rows], metrics)

    def _update_panes(self) -> None:
        sub_run = self._sub_run
        first_ranks = sorted(self._first_ranks.items())
        has_videos = self.record["options"]["films"]  # The stored key of `Options.video_enabled`.
        if has_videos and not self._is_restored:  # A placeholder must not replace a restored run's video.
            for (task_index, split), rank in first_ranks:
                if rank in (0, self.num_train) or self.get_task_index(rank - 1) != task_index:
                    placeholder = layout.make_video_placeholder(sub_run, self.tasks[task_index], split, rank)
                    self._panes.setdefault(placeholder.window, placeholder)
        task_splits = [(self.tasks[task_index], split) for (task_index, split), _ in first_ranks]
        for plot in layout.make_plot_panes(sub_run, self.record, task_splits, self._curve_set):
            current = self._panes.get(plot.window)
            if not isinstance(current, PlotPane) or (current.sub_run, current.curves) != (plot.sub_run, plot.curves):
                self._panes[plot.window] = plot
        if sub_run.first_rank == 0:
            self._panes.setdefault(self._settings_pane.window, self._settings_pane)
