"""Tests of `on_episode`, `on_video` and the warning for `log_info` keys that no episode has."""

import json
import math
import re
import threading
from pathlib import Path

import pytest
from support import collect_rollout, read_log_rows, run_script, skip_if_missing, wait_until
from toys import Counter, Faulty
from video_support import ColorFrameEnv, decode_video, get_warnings, list_videos, needs_video, take_steps

from envfactory import train_test, vectorized

INLINE_NO_VIDEO = {"vis_interval": None, "backend": "inline"}


def test_on_episode_gets_the_rows_of_the_log_and_the_training_steps(tmp_path):
    reports = []
    tasks = [Counter, lambda: Counter(2)]
    options = {"log_info": ["n"], "num_val_processes": 2, **INLINE_NO_VIDEO}
    with vectorized(tasks, 0, 6, tmp_path, on_episode=reports.append, **options) as envs:
        collect_rollout(envs, 6)
    for split, validation in [("train", False), ("val", True)]:
        split_reports = [report for report in reports if report.validation is validation]
        rows = read_log_rows(tmp_path, split)
        assert [(report.r, report.l, report.rank, report.task, report.info) for report in split_reports] == [
            (row["r"], row["l"], row["rank"], row["task"], {"n": row["n"]}) for row in rows
        ]
        assert [report.t for report in split_reports] == pytest.approx([row["t"] for row in rows], abs=1e-4)
    assert [(report.task, report.step) for report in reports if report.rank == 2] == [
        ("<lambda>", step_once) for step_once in (8, 16, 24)
    ]


def test_on_episode_step_excludes_test_env_and_needs_no_log_dir():
    reports = []
    train, test = train_test(Counter, 0, 2, 1, on_episode=reports.append, **INLINE_NO_VIDEO)
    with train, test:
        collect_rollout(train, 2)
        collect_rollout(test, 6)
    assert [(report.validation, report.step) for report in reports] == [(True, 4), (True, 4)]


def test_on_episode_step_excludes_autoreset_steps():
    reports = []
    with vectorized(Counter, 0, 2, on_episode=reports.append, autoreset_mode="next_step", **INLINE_NO_VIDEO) as envs:
        collect_rollout(envs, 7)
    assert [report.step for report in reports] == [6, 6, 12, 12]


def test_on_episode_skips_crashed_episode(tmp_path):
    reports = []
    with vectorized(lambda: Faulty(2), 0, 1, on_episode=reports.append, on_crash="restart") as envs:
        envs.reset()
        for action in (0, 3, 0, 0):
            envs.step([action])
    assert [report.l for report in reports] == [2]


def test_on_episode_exception_propagates_from_step_and_loses_no_row(tmp_path):
    with vectorized(
        Counter, 0, 4, tmp_path, on_episode=lambda episode: 1 / 0, num_val_processes=1, **INLINE_NO_VIDEO
    ) as envs:
        collect_rollout(envs, 2)
        with pytest.raises(ZeroDivisionError):
            take_steps(envs, 1)
        assert (len(read_log_rows(tmp_path)), len(read_log_rows(tmp_path, "val"))) == (3, 1)
        collect_rollout(envs, 2)


@needs_video
@pytest.mark.parametrize("has_log_dir", [True, False])
def test_on_video_receives_path_and_episode(tmp_path, has_log_dir):
    reports = []

    def on_video(path, episode):
        reports.append((path, len(decode_video(path)[0]), episode.r, episode.step))

    options = {"vis_interval": 2, "video_budget": None, "on_video": on_video}
    with vectorized(ColorFrameEnv, 0, 2, tmp_path if has_log_dir else None, **options) as envs:
        collect_rollout(envs, 15)
    assert [report[1:] for report in reports] == [(6, 5, 10), (6, 15, 30)]
    assert [path for path, *_ in reports if path.exists()] == list_videos(tmp_path)


@needs_video
def test_on_video_exception_propagates_from_step_or_close(tmp_path, monkeypatch):
    monkeypatch.setattr("envfactory.recording.video.video_worker.BURST_SECONDS", math.inf)
    closing = threading.Event()

    def on_video(path, episode):
        if episode.r > 5:  # Only the first video's exception may surface in a step.
            closing.wait(30)
        raise KeyError(episode.r)

    def step_once():
        take_steps(envs, 1)

    envs = vectorized(ColorFrameEnv, 0, 1, tmp_path, vis_interval=1, on_video=on_video, backend="inline")
    collect_rollout(envs, 5)
    with pytest.raises(KeyError, match=r"5\.0"):
        wait_until(step_once)
    collect_rollout(envs, 5)
    closing.set()
    with pytest.raises(KeyError):
        envs.close()
    assert len(list_videos(tmp_path)) == len(read_log_rows(tmp_path)) >= 3


@pytest.mark.parametrize("steps", [3, 300])
def test_missing_log_info_key_warns_once_and_lists_available_keys(caplog, steps):
    train, test = train_test(Counter, 0, log_info=["n", "N"], backend="inline")
    with train, test:
        collect_rollout(train, steps)
        collect_rollout(test, steps)
        assert len(get_warnings(caplog)) == (steps == 300)
    (warning,) = get_warnings(caplog)
    assert "names 'N'" in warning
    assert "Did you mean n?" in warning
    assert warning.endswith("Keys seen: n.")


@skip_if_missing("wandb", "av")
def test_weights_and_biases_recipe_offline(tmp_path):
    page = (Path(__file__).parents[2] / "docs/evaluation.md").read_text()
    recipe = re.search(r"```py\n(import wandb.*?)```", page, re.DOTALL)[1]
    offline = {"WANDB_MODE": "offline", "WANDB_ERROR_REPORTING": "false", "WANDB_SILENT": "true"}
    offline |= {f"WANDB_{prefix}DIR": str(tmp_path) for prefix in ("", "CACHE_", "CONFIG_", "DATA_")}
    run_script(tmp_path, f"import envfactory\n{recipe}", offline)
    history = read_history(next(tmp_path.glob("wandb/offline-run-*/*.wandb")))
    assert [row["train/return"] for row in history if "train/return" in row] == [
        row["r"] for row in read_log_rows(tmp_path / "runs")
    ]
    uploaded = [path.read_bytes() for path in tmp_path.glob("wandb/offline-run-*/files/media/videos/**/*.mp4")]
    assert uploaded
    assert sorted(uploaded) == sorted(path.read_bytes() for path in list_videos(tmp_path / "runs"))


def read_history(file):
    """Parse a W&B file: a 7-byte header, followed by records that are fragmented into blocks of 32 KiB."""
    from wandb.proto.wandb_internal_pb2 import Record

    data = file.read_bytes()
    offset = 7
    record = b""
    rows = []
    while offset < len(data):
        size = int.from_bytes(data[offset + 4 : offset + 6], "little")
        record_type = data[offset + 6]
        record = record + data[offset + 7 : offset + 7 + size]
        offset = offset + 7 + size
        offset += -offset % 32768 if -offset % 32768 < 7 else 0
        if record_type in (1, 4):  # A complete record, or the last fragment of one.
            items = Record.FromString(record).history.item
            record = b""
            rows.append({item.key or ".".join(item.nested_key): json.loads(item.value_json) for item in items})
    return rows
