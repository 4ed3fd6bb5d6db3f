"""Rows, steps and videos survive full disks, interrupted episodes and kills."""

import contextlib
import errno
import json
import os
import resource
from pathlib import Path

import psutil
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from support import collect_rollout, read_log_rows, skip_if_missing, start_script, wait_until
from toys import Counter
from video_support import (
    BLUE,
    ColorFrameEnv,
    compute_frame_distance,
    decode_video,
    get_curves,
    get_panes,
    list_video_episodes,
    list_videos,
    needs_video,
    needs_visdom,
    take_steps,
)

from envfactory import train_test, vectorized
from envfactory.recording.curve import STEPS
from envfactory.recording.dashboard import serve_dashboard
from envfactory.recording.logs.saved_runs import find_runs


def make_envs(log_dir, **options):
    """Return a vector env with one env, whose episodes have 3 steps."""
    return vectorized(Counter, 0, 1, log_dir, **{"vis_interval": None, "backend": "inline"} | options)


@contextlib.contextmanager
def simulate_full_disk():
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (0, limits[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)


def read_curve_steps(log_dir):
    (run,) = find_runs([log_dir])
    return run.get_curve(run.record["task_id"], "train", "r").points[:, STEPS].tolist()


@pytest.mark.parametrize("is_full_at_close", [False, True])
def test_checkpoint_on_a_full_disk_holds_the_buffered_rows_and_steps(tmp_path, is_full_at_close):
    with make_envs(tmp_path) as envs:
        collect_rollout(envs, 4)
        with simulate_full_disk():
            collect_rollout(envs, 6)
            checkpoint = envs.checkpoint()
            if is_full_at_close:
                envs.close()
    with make_envs(tmp_path) as envs:
        envs.restore(checkpoint)
        take_steps(envs, 3)
    assert read_curve_steps(tmp_path) == [3, 7, 10, 13]


def test_checkpoint_holds_a_log_that_was_never_written(tmp_path):
    with simulate_full_disk(), make_envs(tmp_path) as envs:
        collect_rollout(envs, 6)
        checkpoint = envs.checkpoint()
    with make_envs(tmp_path) as envs:
        envs.restore(checkpoint)
    assert len(read_log_rows(tmp_path)) == 2


def test_restore_on_a_full_disk_writes_the_log_once_there_is_space(tmp_path):
    with make_envs(tmp_path) as envs:
        collect_rollout(envs, 1)
        collect_rollout(envs, 6)
        checkpoint = envs.checkpoint()
    with make_envs(tmp_path) as envs, simulate_full_disk():
        envs.restore(checkpoint)
        take_steps(envs, 3)
    assert read_curve_steps(tmp_path) == [4, 7, 10]
    assert not list(tmp_path.rglob("*.bak"))


def test_restore_retries_after_an_io_error(tmp_path, monkeypatch):
    def raise_permission_error(*args):
        raise PermissionError(errno.EACCES, os.strerror(errno.EACCES))

    with make_envs(tmp_path) as envs:
        collect_rollout(envs, 3)
        checkpoint = envs.checkpoint()
        take_steps(envs, 9)
        with monkeypatch.context() as patch:
            patch.setattr(Path, "rename", raise_permission_error)
            envs.restore(checkpoint)
            take_steps(envs, 3)
        wait_until(lambda: len(read_log_rows(tmp_path)) == 2)
        take_steps(envs, 3)
    assert read_curve_steps(tmp_path) == [3, 6, 9]
    assert len(list(tmp_path.rglob("*.csv.*.bak"))) == 1


@needs_video
def test_video_is_written_once_the_disk_has_space(tmp_path):
    paths = []
    with vectorized(
        ColorFrameEnv, 0, 1, tmp_path, backend="inline", on_video=lambda path, _: paths.append(path)
    ) as envs:
        blocking_file = tmp_path / "main/train/videos"
        blocking_file.touch()
        collect_rollout(envs, 5)
        wait_until(lambda: paths)
        blocking_file.unlink()
    assert list_video_episodes(tmp_path) == [0]


@settings(max_examples=15, deadline=None, derandomize=True, database=None)
@given(st.lists(st.sampled_from(["step", "step", "step", "reset", "get_state", "set_state", "restore"]), max_size=25))
def test_curves_count_every_step_taken(tmp_path_factory, operations):
    log_dir = tmp_path_factory.mktemp("run")
    episodes = []
    with make_envs(log_dir, on_episode=episodes.append) as envs:
        collect_rollout(envs, 1)
        states = envs.get_state()
        for operation in operations:
            if operation == "step":
                take_steps(envs, 1)
            elif operation == "reset":
                envs.reset()
            elif operation == "get_state":
                states = envs.get_state()
            elif operation == "set_state":
                envs.set_state(states)
            else:
                envs.restore(envs.checkpoint())
        collect_rollout(envs, 3)
    assert episodes[-1].step == 4 + operations.count("step")
    assert read_curve_steps(log_dir) == [episode.step for episode in episodes]


def test_curve_steps_never_decrease_when_many_envs_get_one_state(tmp_path):
    with vectorized(Counter, 0, 4, tmp_path, vis_interval=None, backend="inline") as envs:
        collect_rollout(envs, 2)
        state = envs.get_state()[0]
        envs.set_state(state)
        envs.step([0], [0])
        envs.step([0, 0, 0], [1, 2, 3])
    steps = read_curve_steps(tmp_path)
    assert steps == sorted(steps)
    assert (steps[0], steps[-1]) == (9, 12)


@needs_visdom
def test_live_curves_count_the_steps_of_interrupted_episodes():
    with serve_dashboard(0) as address:
        with make_envs(None, visdom=True, visdom_server=address) as envs:
            for step_count in (2, 4, 3):
                collect_rollout(envs, step_count)
        panes = get_panes(address)
    (title,) = [title for title in panes if "return" in title]
    assert [x for _, x, _ in get_curves(panes, title) if x] == [[5, 9]]


@skip_if_missing("tensorboard", "av")
def test_tensorboard_has_every_validation_video(tmp_path):
    from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

    options = {"tensorboard": True, "vis_interval": 1, "video_budget": None, "backend": "inline"}
    train_envs, test_envs = train_test(ColorFrameEnv, 0, log_dir=tmp_path, **options)
    with train_envs, test_envs:
        collect_rollout(train_envs, 4)
        collect_rollout(test_envs, 15)
    (directory,) = tmp_path.glob("main/tensorboard/*/val")
    assert [image.step for image in EventAccumulator(str(directory)).Reload().Images("ColorFrameEnv/video")] == [
        4,
        5,
        6,
    ]


@pytest.mark.parametrize(("mode", "expected_step"), [("same_step", 12), ("next_step", 9)])
def test_step_count_continues_through_runs_without_a_sink(tmp_path, mode, expected_step):
    with make_envs(None, autoreset_mode=mode) as envs:
        collect_rollout(envs, 5)
        checkpoint = envs.checkpoint()
    with make_envs(None, autoreset_mode=mode) as envs:
        envs.restore(checkpoint)
        take_steps(envs, 5)
        checkpoint = envs.checkpoint()
    episodes = []
    with make_envs(tmp_path, autoreset_mode=mode, on_episode=episodes.append) as envs:
        envs.restore(checkpoint)
        take_steps(envs, 2)
    assert [episode.step for episode in episodes] == [expected_step]
    assert read_curve_steps(tmp_path) == [expected_step]


KILLED_SCRIPT = """
    import os, psutil, envfactory, support, video_support
    envs = envfactory.vectorized({env_id}, 0, 1, "runs", vis_interval=1, max_episode_steps=5, backend="inline")
    support.collect_rollout(envs, 10)
    if {kills_descendants}:
        for child in psutil.Process().children(recursive=True):
            child.kill()
    os.killpg(0, 9)
"""


def run_killed_script(directory, env_id, kills_descendants):
    code = KILLED_SCRIPT.format(env_id=env_id, kills_descendants=kills_descendants)
    with start_script(directory, code, start_new_session=True) as script:
        script.communicate(timeout=120)
    assert script.returncode == -9


def assert_videos_are_complete(log_dir):
    assert list_video_episodes(log_dir) == [0, 1]
    lines = [line for path in log_dir.rglob("*.timeline.jsonl") for line in path.read_text().splitlines()]
    entries = [entry for entry in map(json.loads, lines) if "file" in entry]
    expected = [(path.name, step) for path, step in zip(list_videos(log_dir), (5, 10), strict=True)]
    assert [(entry["file"], entry["step"]) for entry in entries] == expected
    assert not list(log_dir.glob("main/.*"))


@needs_video
@pytest.mark.parametrize("env_id", ["video_support.ColorFrameEnv", "'Gym_CartPole-v1'"])
def test_videos_are_finished_after_sigkill_of_the_process_group(tmp_path, env_id):
    run_killed_script(tmp_path, env_id, kills_descendants=False)
    wait_until(lambda: not list(tmp_path.glob("runs/main/.*")))
    assert_videos_are_complete(tmp_path / "runs")


@needs_video
def test_next_run_finishes_the_videos_after_sigkill_of_all_processes(tmp_path):
    run_killed_script(tmp_path, "video_support.ColorFrameEnv", kills_descendants=True)
    make_envs(tmp_path / "runs").close()
    assert_videos_are_complete(tmp_path / "runs")
    assert compute_frame_distance(decode_video(list_videos(tmp_path / "runs")[-1])[0][-1], BLUE) < 4


@needs_video
def test_close_leaves_no_clip_and_no_process(tmp_path):
    children = set(psutil.Process().children())
    with vectorized(ColorFrameEnv, 0, 1, tmp_path, vis_interval=1, backend="inline") as envs:
        collect_rollout(envs, 10)
        make_envs(tmp_path).close()  # A second run must leave the clips of a live one alone.
    assert_videos_are_complete(tmp_path)
    assert set(psutil.Process().children()) <= children


def test_record_options_have_the_keys_of_the_stored_format(tmp_path):
    stored_path = next(Path(__file__).parents[1].glob("stored/logged-checkpoint/runs/main/*.json"))
    make_envs(tmp_path).close()
    options = json.loads(next(tmp_path.glob("main/*.json")).read_text())["options"]
    assert options.keys() >= json.loads(stored_path.read_text())["options"].keys()
    assert options["log_info"] == []
