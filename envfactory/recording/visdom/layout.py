"""Builds the panes of one process, live or from its files: videos, then curves, then settings."""

import contextlib
import datetime
import os
import struct
from collections.abc import Mapping, Sequence
from pathlib import PurePath
from typing import Any

from envfactory.recording.curve import TRAINING_STEP_CURVES, CurveSet
from envfactory.recording.logs.timeline import VideoEntry
from envfactory.recording.sub_runs import SubRun, count_common_parts
from envfactory.recording.visdom.panes import (
    METRIC_LABELS,
    SPLIT_LABELS,
    Pane,
    PlotPane,
    TextPane,
    VideoPane,
    get_plot_window,
    render_settings_table,
)

MAX_NAME_LENGTH = 16

Task = Mapping[str, Any]
"""A mapping with `task_id` and `task_name`."""


def get_group_key(record: Mapping[str, Any]) -> str:
    """Return the `SubRun.group_key`. Only sub-runs on one page are compared, so `visdom_name` is not needed."""
    return f"{record['task_id']} {record['options'].get('log_dir')}"


def format_run_label(record: Mapping[str, Any], name: str) -> str:
    """Return a short label for a legend, such as "ppo, seed 3, Jan 2 12:54:35"."""
    started = record["started"][:19]
    with contextlib.suppress(ValueError):
        start_time = datetime.datetime.fromisoformat(started)
        started = f"{start_time:%b} {start_time.day} {start_time:%H:%M:%S}"
    seed = "" if record["seed"] is None else f"seed {record['seed']}"
    return ", ".join(filter(None, [_shorten_name(name), seed, started]))


def disambiguate_labels(sub_runs: Sequence[SubRun]) -> dict[str, str]:
    """Return labels by sub-run ID, in which each `log_dir` is named by its path below their common ancestor."""
    labels = {sub_run.id: sub_run.label for sub_run in sub_runs}
    paths = {}
    for sub_run in sub_runs:
        log_dir = PurePath(os.path.abspath(sub_run.directory)).parent
        if sub_run.directory and sub_run.label.startswith(f"{_shorten_name(log_dir.name)}, "):
            paths[sub_run.id] = log_dir.parts
    depth = count_common_parts([parts[:-1] for parts in paths.values()])
    short_names = {parts: "/".join(map(_shorten_name, parts[depth:])) for parts in paths.values()}
    for sub_run_id, parts in paths.items():
        is_unique = list(short_names.values()).count(short_names[parts]) == 1
        name = short_names[parts] if is_unique else "/".join(parts[depth:])
        labels[sub_run_id] = name + labels[sub_run_id].removeprefix(_shorten_name(parts[-1]))
    return labels


def _shorten_name(name: str) -> str:
    if len(name) <= MAX_NAME_LENGTH:
        return name
    return f"{name[: MAX_NAME_LENGTH // 2]}…{name[1 - MAX_NAME_LENGTH // 2 :]}"


def make_video_placeholder(sub_run: SubRun, task: Task, split: str, rank: int) -> Pane:
    return TextPane(
        *_get_video_pane_fields(sub_run, task, split, rank),
        '<div style="opacity:.65">No video has been recorded yet.</div>',
    )


def make_video_pane(
    sub_run: SubRun, task: Task, split: str, videos: Sequence[VideoEntry], mp4: bytes, source: str
) -> Pane:
    """Return a pane with the aspect ratio of `mp4`, the latest of `videos`."""
    aspect_ratio = 1.0
    offset = mp4.rfind(b"stsd") + 44  # The offset of the width and height in the first track's sample description.
    if 44 <= offset <= len(mp4) - 4:
        width, height = struct.unpack_from(">HH", mp4, offset)
        if width and height:
            aspect_ratio = width / height
    common_fields = _get_video_pane_fields(sub_run, task, split, videos[-1].rank)
    return VideoPane(*common_fields, split, videos, aspect_ratio, source)


def make_plot_panes(
    sub_run: SubRun, record: Mapping[str, Any], task_splits: Sequence[tuple[Task, str]], curve_set: CurveSet
) -> list[PlotPane]:
    """Return the plots for the process's pairs of task and split. A logged info key has one once it has a value."""
    options = record["options"]
    has_both_splits = 0 < options.get("num_val_processes", 0) < options.get("num_envs", 0)
    tasks_by_id = {task["task_id"]: task for task, _ in task_splits}
    panes = []
    for task_id, task in tasks_by_id.items():
        splits = sorted({split for other_task, split in task_splits if other_task["task_id"] == task_id})
        for metric in dict.fromkeys([*METRIC_LABELS, *curve_set.list_metrics(task_id)]):
            curves = {split: curve_set.get_curve(task_id, split, metric) for split in splits}
            if has_both_splits or len(splits) > 1:
                curves |= {name: curve_set.get_curve(task_id, *key) for name, key in TRAINING_STEP_CURVES.items()}
            subject = METRIC_LABELS.get(metric, metric)
            window = get_plot_window(metric, task_id)
            panes.append(PlotPane(sub_run, window, task_id, task["task_name"], subject, curves))
    task_id = record["task_id"]
    curves = {"speed": curve_set.speed}
    panes.append(
        PlotPane(sub_run, f"steps-per-second-{task_id}", task_id, record["task_name"], "steps per second", curves)
    )
    return panes


def make_settings_pane(sub_run: SubRun, record: Mapping[str, Any]) -> Pane:
    return TextPane(
        sub_run,
        f"settings-{sub_run.id}",
        record["task_id"],
        record["task_name"],
        "settings",
        render_settings_table(record),
    )


def _get_video_pane_fields(sub_run: SubRun, task: Task, split: str, rank: int) -> tuple[SubRun, str, str, str, str]:
    return sub_run, f"video-{sub_run.id}-{rank}", task["task_id"], task["task_name"], SPLIT_LABELS[split]
