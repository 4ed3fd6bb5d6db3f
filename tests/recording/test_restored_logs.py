"""Tests of how logs and videos continue after `restore`."""

import json
import os
import shutil
import tempfile
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from support import collect_rollout, read_log_rows, run_script, skip_if_missing, start_script
from toys import Counter
from video_support import ColorFrameEnv, get_warnings, list_videos, needs_video, take_steps

from envfactory import train_test, vectorized
from envfactory.recording.logs.saved_runs import find_runs

INLINE_NO_VIDEO = {"vis_interval": None, "backend": "inline"}


def make_cartpole_envs(log_dir, **options):
    return vectorized("Gym_CartPole-v1", 0, 4, log_dir, **INLINE_NO_VIDEO | options)


def repeat_action(envs, steps, action=0):
    for _ in range(steps):
        envs.step(np.full(envs.num_envs, action))


def read_episodes(log_dir, split="train"):
    return [(row["rank"], row["r"]) for row in read_log_rows(log_dir, split)]


def run_uninterrupted(log_dir, actions):
    with make_cartpole_envs(log_dir) as envs:
        envs.reset()
        for action in actions:
            repeat_action(envs, 30, action)
    return read_episodes(log_dir)


def read_files(directory):
    return {path.relative_to(directory): path.read_bytes() for path in directory.rglob("*") if path.is_file()}


def read_lines(directory, pattern):
    (path,) = directory.glob(f"main/train/{pattern}")
    return path.read_text().splitlines()


@pytest.fixture
def checkpoint(tmp_path):
    """A checkpoint of the run in `old`, which then continued for the same number of steps."""
    with make_cartpole_envs(tmp_path / "old") as envs:
        envs.reset()
        repeat_action(envs, 30)
        data = envs.checkpoint()
        repeat_action(envs, 30)
    return data


def resume_run(log_dir, checkpoint, **options):
    with make_cartpole_envs(log_dir, **options) as envs:
        envs.restore(checkpoint)
        repeat_action(envs, 30, 1)


def test_killed_and_restored_run_matches_uninterrupted_log(tmp_path):
    code = """
        import os, pathlib, time, envfactory
        envs = envfactory.vectorized("Gym_CartPole-v1", 0, 4, "logs", vis_interval=None)
        envs.reset()
        for step in range(1, 101):
            envs.step([0] * 4)
            if step == 30:
                time.sleep(0.3)
                pathlib.Path("checkpoint").write_bytes(envs.checkpoint())
        os.kill(os.getpid(), 9)
    """
    with start_script(tmp_path, code) as script:
        assert script.communicate(timeout=120) == ("", "")
    logs = tmp_path / "logs"
    reports = []
    before = read_files(logs)
    checkpoint_row_count = len(run_uninterrupted(tmp_path / "short", [0]))
    resume_run(logs, (tmp_path / "checkpoint").read_bytes(), on_episode=reports.append)
    assert read_episodes(logs) == run_uninterrupted(tmp_path / "uninterrupted", [0, 1])
    assert {path for path in read_files(logs) if path.suffix != ".bak"} >= set(before)
    assert len(list(logs.glob("main/*.json"))) == len(list(logs.rglob("*.csv"))) == 1
    assert next(text for path, text in before.items() if path.suffix == ".csv") in read_files(logs).values()
    times = [row["t"] for row in read_log_rows(logs)]
    assert times == sorted(times)
    assert times[checkpoint_row_count] > times[checkpoint_row_count - 1] + 0.3
    assert 120 < reports[0].step < reports[-1].step <= 240
    assert json.loads(read_lines(logs, "*.timeline.jsonl")[-1])["steps"] == 240


@settings(max_examples=10, deadline=None, derandomize=True, database=None)
@given(st.lists(st.tuples(st.integers(0, 9), st.integers(0, 1)), min_size=2, max_size=5))
def test_any_checkpoint_restores_its_log_history(operations):
    with tempfile.TemporaryDirectory() as directory:
        logs = Path(directory, "logs")
        with make_cartpole_envs(logs) as envs:
            envs.reset()
            saved = [(envs.checkpoint(), [])]
        for choice, action in operations:
            data, actions = saved[choice % len(saved)]
            with make_cartpole_envs(logs) as envs:
                envs.restore(data)
                repeat_action(envs, 30, action)
                saved.append((envs.checkpoint(), [*actions, action]))
        assert read_episodes(logs) == run_uninterrupted(Path(directory, "uninterrupted"), saved[-1][1])


def test_latest_checkpoint_leaves_no_backup_and_no_warning(tmp_path, caplog):
    with make_cartpole_envs(tmp_path) as envs:
        collect_rollout(envs, 30)
        data = envs.checkpoint()
    names = set(read_files(tmp_path))
    resume_run(tmp_path, data)
    assert set(read_files(tmp_path)) == names
    assert not get_warnings(caplog)


def test_restore_branches_from_live_run_without_modifying_it(tmp_path):
    with make_cartpole_envs(tmp_path / "logs") as live:
        live.reset()
        repeat_action(live, 30)
        (log,) = tmp_path.rglob("*.csv")
        resume_run(tmp_path / "logs", live.checkpoint())
        repeat_action(live, 30)
    (tmp_path / "live/main/train").mkdir(parents=True)
    log.rename(tmp_path / "live/main/train" / log.name)
    assert read_episodes(tmp_path / "live") == run_uninterrupted(tmp_path / "00", [0, 0])
    assert read_episodes(tmp_path / "logs") == run_uninterrupted(tmp_path / "01", [0, 1])


@pytest.mark.parametrize("moved", [True, False])
def test_log_is_complete_in_moved_or_different_directory(tmp_path, checkpoint, moved):
    before = read_files(tmp_path / "old")
    if moved:
        (tmp_path / "old").rename(tmp_path / "new")
    resume_run(tmp_path / "new", checkpoint)
    assert read_episodes(tmp_path / "new") == run_uninterrupted(tmp_path / "uninterrupted", [0, 1])
    assert read_files(tmp_path / "old") == ({} if moved else before)


def read_records(directory):
    return [json.loads(path.read_text()) for path in directory.glob("**/main/*.json")]


def test_forks_in_other_directories_are_separate_runs_with_checkpoint_seed(tmp_path, checkpoint):
    for name in ("fast", "slow"):
        with vectorized("Gym_CartPole-v1", None, 4, tmp_path / name, **INLINE_NO_VIDEO) as envs:
            envs.restore(checkpoint)
    assert [record["seed"] for record in read_records(tmp_path)] == [0, 0, 0]
    assert len({run.sub_runs[0].metadata.id for run in find_runs([tmp_path])}) == 3


def test_copied_directory_creates_new_run_but_symlink_does_not(tmp_path, checkpoint):
    shutil.copytree(tmp_path / "old", tmp_path / "copy")
    (tmp_path / "link").symlink_to("old")
    for name in ("copy", "link"):
        resume_run(tmp_path / name, checkpoint)
    assert [len(read_records(tmp_path / name)) for name in ("copy", "old")] == [2, 1]


def test_forked_child_does_not_keep_closed_run_locked(tmp_path):
    code = """
        import multiprocessing, envfactory, support
        make = lambda: envfactory.vectorized("Gym_CartPole-v1", 0, 4, "logs", vis_interval=None)
        with make() as envs:
            support.collect_rollout(envs, 30)
            loader = multiprocessing.get_context("fork").Pool(1)
            loader.apply(int)
            data = envs.checkpoint()
        with loader, make() as envs:
            envs.restore(data)
    """
    run_script(tmp_path, code)
    assert len(read_records(tmp_path)) == 1


def test_restoring_two_runs_keeps_logs_separate(tmp_path):
    checkpoints = []
    for seed in (1, 2):
        with vectorized("Gym_CartPole-v1", seed, 4, tmp_path, **INLINE_NO_VIDEO) as envs:
            collect_rollout(envs, 30)
            checkpoints.append(envs.checkpoint())
    before = {log: log.read_text() for log in tmp_path.rglob("*.csv")}
    with make_cartpole_envs(tmp_path) as envs:
        for data in (*checkpoints, checkpoints[0]):
            envs.restore(data)
    assert {log: log.read_text() for log in tmp_path.rglob("*.csv")} == before


def test_missing_rows_start_log_at_checkpoint_with_warning(tmp_path, checkpoint, caplog):
    shutil.rmtree(tmp_path / "old")
    resume_run(tmp_path / "old", checkpoint)
    assert run_uninterrupted(tmp_path / "0", [0]) + read_episodes(tmp_path / "old") == run_uninterrupted(
        tmp_path / "01", [0, 1]
    )
    missing_steps = sum(row["l"] for row in read_log_rows(tmp_path / "0"))
    assert json.loads(read_lines(tmp_path / "old", "*.csv")[0][1:])["missing_steps"] == missing_steps
    assert "were not found" in caplog.text


def test_restore_without_log_dir_modifies_no_file_and_continues_steps(tmp_path, checkpoint):
    before = read_files(tmp_path)
    reports = []
    resume_run(None, checkpoint, on_episode=reports.append)
    assert read_files(tmp_path) == before
    assert reports[0].step > 120


def test_new_name_in_log_info_is_empty_in_the_earlier_rows(tmp_path):
    with vectorized(Counter, 0, 1, tmp_path, **INLINE_NO_VIDEO) as envs:
        collect_rollout(envs, 3)
        data = envs.checkpoint()
    with vectorized(Counter, 0, 1, tmp_path, log_info=["n"], **INLINE_NO_VIDEO) as envs:
        envs.restore(data)
        take_steps(envs, 3)
    np.testing.assert_array_equal([row["n"] for row in read_log_rows(tmp_path)], [np.nan, 3])


def test_crash_detected_by_restore_logs_no_episode_after_checkpoint(tmp_path):
    with vectorized(Counter, 0, 1, tmp_path, on_crash="restart", vis_interval=None) as envs:
        envs.reset()
        data = envs.checkpoint()
        take_steps(envs, 2)
        os.kill(envs.call("pid")[0], 9)
        envs.restore(data)
        take_steps(envs, 3)
    assert read_episodes(tmp_path) == [(0, 3)]


def test_restore_in_same_env_rewinds_log(tmp_path):
    with make_cartpole_envs(tmp_path / "logs") as envs:
        envs.reset()
        repeat_action(envs, 30)
        data = envs.checkpoint()
        repeat_action(envs, 30)
        envs.restore(data)
        repeat_action(envs, 30, 1)
    assert read_episodes(tmp_path / "logs") == run_uninterrupted(tmp_path / "uninterrupted", [0, 1])


@pytest.mark.parametrize("order", [(0, 1), (1, 0)])
def test_train_test_envs_restore_their_splits(tmp_path, order):
    train, test = train_test(Counter, 0, log_dir=tmp_path, **INLINE_NO_VIDEO)
    with train, test:
        collect_rollout(train, 6)
        collect_rollout(test, 3)
        data = [train.checkpoint()]
        take_steps(train, 30)
        take_steps(test, 6)
        data.append(test.checkpoint())
        take_steps(test, 30)
    reports = []
    pair = train, test = train_test(Counter, 0, log_dir=tmp_path, on_episode=reports.append, **INLINE_NO_VIDEO)
    with train, test:
        for index in order:
            pair[index].restore(data[index])
        take_steps(train, 3)
        take_steps(test, 3)
    assert (len(read_episodes(tmp_path)), len(read_episodes(tmp_path, "val")), [report.step for report in reports]) == (
        3,
        4,
        [9, 9],
    )
    assert len(list(tmp_path.glob("main/*.json"))) == 1


@skip_if_missing("envpool")
def test_unsavable_episodes_are_logged_as_restarted_when_test_env_restores_first(tmp_path):
    train, test = train_test("Envpool_CartPole-v1", 0, log_dir=tmp_path, **INLINE_NO_VIDEO)
    with train, test:
        data = []
        for envs in (train, test):
            collect_rollout(envs, 2)
            data.append(envs.checkpoint())
    train, test = train_test("Envpool_CartPole-v1", 0, log_dir=tmp_path, **INLINE_NO_VIDEO)
    with train, test:
        test.restore(data[1])
        train.restore(data[0])
    assert [[row["restarted"] for row in read_log_rows(tmp_path, split)] for split in ("train", "val")] == [[1], [1]]
    assert len(read_records(tmp_path)) == 1


def test_restoring_only_test_env_leaves_run_unchanged(tmp_path):
    train, test = train_test(Counter, 0, log_dir=tmp_path, **INLINE_NO_VIDEO)
    with train, test:
        collect_rollout(train, 3)
        collect_rollout(test, 3)
        data = test.checkpoint()
        take_steps(train, 30)
        take_steps(test, 30)
    before = read_files(tmp_path)
    train, test = train_test(Counter, 0, log_dir=tmp_path, **INLINE_NO_VIDEO)
    with train, test:
        test.restore(data)
        take_steps(test, 3)
    assert before.items() < read_files(tmp_path).items()
    assert len(read_episodes(tmp_path, "val")) == 11 + 1


@needs_video
def test_restoring_train_and_test_rewinds_both_timelines(tmp_path):
    pair = train, test = train_test(
        ColorFrameEnv, 0, log_dir=tmp_path, vis_interval=1, video_budget=None, backend="inline"
    )
    with train, test:
        data = []
        for envs in pair:
            collect_rollout(envs, 5)
            data.append(envs.checkpoint())
        take_steps(train, 5)
        take_steps(test, 5)
        train.restore(data[0])
        test.restore(data[1])
    assert [path.read_text().count(".mp4") for path in tmp_path.rglob("*.timeline.jsonl")] == [1, 1]


@needs_video
def test_restore_overwrites_no_video_and_rewinds_timeline(tmp_path):
    options = {"vis_interval": 1, "video_budget": None, "backend": "inline"}
    with vectorized(ColorFrameEnv, 0, 1, tmp_path, **options) as envs:
        collect_rollout(envs, 7)
        data = envs.checkpoint()
        take_steps(envs, 8)
    before = {path: path.stat().st_ino for path in list_videos(tmp_path)}
    with vectorized(ColorFrameEnv, 0, 1, tmp_path, **options) as envs:
        envs.restore(data)
        take_steps(envs, 13)
    assert len(before) == 3
    assert before.items() < {path: path.stat().st_ino for path in list_videos(tmp_path)}.items()
    video_entries = [entry for entry in map(json.loads, read_lines(tmp_path, "*.timeline.jsonl")) if "file" in entry]
    assert [(entry["episode"], entry["step"], entry["r"], "take2" in entry["file"]) for entry in video_entries] == [
        (0, 5, 5, False),
        (2, 15, 15, True),
        (3, 20, 20, False),
    ]


@needs_video
def test_pending_videos_are_rewound_with_log(tmp_path):
    with vectorized("Gym_CartPole-v1", 0, 1, tmp_path, vis_interval=1, video_budget=None, max_episode_steps=4) as envs:
        envs.reset()
        data = envs.checkpoint()
        for _ in range(8):
            envs.step([0])
        envs.restore(data)
    assert len(list(tmp_path.rglob("*.mp4"))) == 2
    assert ".mp4" not in next(tmp_path.rglob("*.timeline.jsonl")).read_text()


def test_stored_checkpoint_continues_stored_log(tmp_path):
    stored = Path(__file__).parents[1] / "stored" / "logged-checkpoint"
    shutil.copytree(stored / "runs", tmp_path / "logs")
    resume_run(tmp_path / "logs", (stored / "cartpole.checkpoint").read_bytes())
    assert read_episodes(tmp_path / "logs") == run_uninterrupted(tmp_path / "uninterrupted", [0, 1])
