"""Tests of video capture, with an env whose frames are known."""

import io
import os
import signal
import time
import tracemalloc
from types import SimpleNamespace

import numpy as np
import psutil
import pytest
from process_support import find_by_command_line
from support import (
    AUTORESET_MODES,
    LOCAL_BACKENDS,
    assert_trees_equal,
    collect_rollout,
    read_log_rows,
    run_script,
    wait_until,
)
from toys import Counter
from video_support import (
    BLUE,
    GREEN,
    RED,
    ColorFrameEnv,
    compute_frame_distance,
    decode_video,
    get_warnings,
    list_video_episodes,
    list_videos,
    needs_video,
    take_steps,
)

from envfactory import call_to_run, train_test, vectorized
from envfactory.core import clips
from envfactory.core.clips import Clip
from envfactory.recording.video import encoder, video_worker
from envfactory.wrappers import video_capture

pytestmark = needs_video


def make_envs(log_dir, vis_interval=1, settings=None, **options):
    options.setdefault("video_budget", None)
    return vectorized(
        ColorFrameEnv, 0, log_dir=log_dir, vis_interval=vis_interval, env_specific_kwargs=settings, **options
    )


@pytest.mark.parametrize(
    ("backend", "mode"), [*(("inline", mode) for mode in AUTORESET_MODES), ("process", "same_step")]
)
def test_videos_have_all_frames_colors_and_timestamps(tmp_path, backend, mode):
    with make_envs(tmp_path, num_envs=2, backend=backend, autoreset_mode=mode) as envs:
        collect_rollout(envs, 17)
    assert list_video_episodes(tmp_path) == [0, 1, 2]
    for path in list_videos(tmp_path):
        frames, times, duration = decode_video(path)
        for frame, color in zip(frames, [RED, GREEN, GREEN, GREEN, GREEN, BLUE], strict=True):
            assert frame.shape == (32, 48, 3)
            assert compute_frame_distance(frame, color) < 4
        assert times == pytest.approx([0, 0.1, 0.2, 0.3, 0.4, 0.5])
        assert duration == pytest.approx(0.6)


@pytest.mark.parametrize("backend", LOCAL_BACKENDS)
def test_only_first_training_and_validation_envs_record_at_interval(tmp_path, backend):
    with make_envs(tmp_path, 3, num_envs=5, num_val_processes=2, backend=backend, num_workers=2) as envs:
        collect_rollout(envs, 35)
        assert [count > 0 for count in envs.get_attr("frames")] == [True, False, False, True, False]
    for split, rank in (("train", 0), ("val", 3)):
        assert list_video_episodes(tmp_path, split) == [0, 3, 6]
        assert all(f"-rank{rank}-" in path.name for path in list_videos(tmp_path, split))


def test_thunk_records_videos_according_to_rank(tmp_path):
    for rank in range(3):
        with call_to_run(ColorFrameEnv, 0, rank, log_dir=tmp_path, num_envs=3, num_val_processes=1)() as env:
            env.reset()
            take_steps(env, 5)
    assert [path.stem.split("-")[-2] for path in list_videos(tmp_path) + list_videos(tmp_path, "val")] == [
        "rank0",
        "rank2",
    ]


@pytest.mark.parametrize("options", [{"log_dir": None}, {"vis_interval": None}, {"vis_interval": 0}])
def test_nothing_is_rendered_with_videos_off(tmp_path, options):
    with make_envs(**{"log_dir": tmp_path} | options) as envs:
        collect_rollout(envs, 10)
        assert envs.get_attr("frames") == (0,)
    assert not list_videos(tmp_path)


def test_video_is_independent_of_preprocessing_and_keeps_simulation_speed(tmp_path):
    def zero_observations(space):
        return np.zeros_like, space

    options = {"addl_repeat_count": 2, "max_episode_steps": 4, "preprocessing_fn": zero_observations, "frame_stack": 2}
    with make_envs(tmp_path, settings={"length": 100, "size": (33, 47)}, **options) as envs:
        collect_rollout(envs, 4)
    frames, times, _ = decode_video(*list_videos(tmp_path))
    assert times == pytest.approx([0, 0.3, 0.6, 0.9, 1.2])
    assert frames[-1].shape == (34, 48, 3)
    assert compute_frame_distance(frames[-1], GREEN) < 4


def test_fast_simulation_keeps_its_speed_and_last_frame_with_fewer_frames(tmp_path):
    with make_envs(tmp_path, settings={"length": 1001, "fps": 500, "size": (1000, 100)}) as envs:
        collect_rollout(envs, 1001)
    frames, times, _ = decode_video(*list_videos(tmp_path))
    assert 100 <= len(frames) <= 122
    assert times[-1] == pytest.approx(2.002)
    assert frames[-1].shape == (720, 72, 3)
    assert compute_frame_distance(frames[-1], BLUE) < 4


def test_long_episode_is_subsampled_evenly(tmp_path, monkeypatch):
    monkeypatch.setattr(video_capture, "SLOW_SECONDS", 1000)  # A busy machine must not count as a slow renderer.
    with make_envs(tmp_path, settings={"length": 20_001, "size": (16, 16)}) as envs:
        envs.reset()
        take_steps(envs, 20_001)
    frames, times, _ = decode_video(*list_videos(tmp_path))
    assert video_capture.MAX_CAPTURES // 2 <= len(frames) <= video_capture.MAX_CAPTURES
    assert np.diff(times).max() < 3 * 2000 / len(frames)
    assert times[-1] == pytest.approx(2000.1)
    assert compute_frame_distance(frames[0], RED) < 4
    assert compute_frame_distance(frames[-1], BLUE) < 4


def test_large_frames_use_bounded_memory(tmp_path, monkeypatch):
    monkeypatch.setattr(video_capture, "MAX_BYTES", 500_000)
    with make_envs(tmp_path, settings={"length": 1000, "size": (96, 96), "noise": True}) as envs:
        envs.reset()
        tracemalloc.start()
        take_steps(envs, 999)  # 9 MB of JPEGs
        peak = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
        take_steps(envs, 1)
    assert peak < 1_500_000
    frames, times, _ = decode_video(*list_videos(tmp_path))
    assert times[-1] == pytest.approx(100)
    assert compute_frame_distance(frames[-1], BLUE) < 4


@pytest.mark.parametrize("step_seconds", [1 / 60, 0.2, 2])
def test_video_of_noise_stays_within_a_few_megabytes(step_seconds):
    noise = np.random.default_rng(0).integers(0, 256, (7, 240, 320, 3), np.uint8)
    clip = Clip(0, 0, step_seconds, length=299, steps=list(range(300)))
    video = encoder._encode_h264(((step * step_seconds, noise[step % 7]) for step in clip.steps), clip)
    assert len(video) < 1.5 * encoder.MAX_VIDEO_BYTES
    assert len(decode_video(io.BytesIO(video))[0]) == 300


def test_slow_renderer_captures_fewer_frames(tmp_path, monkeypatch):
    monkeypatch.setattr(video_capture, "SLOW_SECONDS", 0.05)
    with make_envs(tmp_path, settings={"length": 1000, "pause": 0.01}) as envs:
        collect_rollout(envs, 1000)
    frames, times, _ = decode_video(*list_videos(tmp_path))
    assert len(frames) < 80
    assert times[-1] == pytest.approx(100)
    assert compute_frame_distance(frames[-1], BLUE) < 4


def test_slow_rendering_skips_frames_but_not_the_last(monkeypatch):
    monkeypatch.setattr(clips, "MAX_RENDER_SECONDS", 0.1)
    indices = [index for index in clips.iterate_capture_indices(1000) if not time.sleep(0.01)]
    assert len(indices) < 15
    assert indices == sorted(set(indices))
    assert (indices[0], indices[-1]) == (0, 999)


def test_memory_is_constant_over_200_clips(tmp_path):
    def measure_memory(count):
        take_steps(envs, 5 * count)
        wait_until(lambda: len(list_videos(tmp_path)) == envs.get_attr("episode")[0], 120)
        (encoder_process,) = find_by_command_line(":VideoEncoder") - existing_processes
        return np.array(
            [tracemalloc.get_traced_memory()[0], encoder_process.memory_info().rss, psutil.Process().num_fds()]
        )

    existing_processes = find_by_command_line(":VideoEncoder")
    tracemalloc.start()
    try:
        with make_envs(tmp_path, settings={"size": (96, 96), "noise": True}, video_budget=None) as envs:
            envs.reset()
            before = measure_memory(20)
            after = measure_memory(200)
    finally:
        tracemalloc.stop()
    assert (after - before < [1_000_000, 8_000_000, 3]).all()  # The clips total 7 MB as JPEGs, and 33 MB as frames.


def test_capture_pauses_while_over_budget_and_resumes(tmp_path, monkeypatch):
    monkeypatch.setattr(video_worker, "BURST_SECONDS", 0)
    with make_envs(tmp_path / "none", video_budget=0) as envs:
        collect_rollout(envs, 500)
        assert envs.get_attr("frames")[0] <= 12
    assert list_video_episodes(tmp_path / "none") in ([0], [0, 1])
    assert len(read_log_rows(tmp_path / "none")) == 100

    start_time = time.monotonic()
    with make_envs(tmp_path / "half", settings={"pause": 0.02}, video_budget=0.5) as envs:
        envs.reset()
        wait_until(lambda: take_steps(envs, 5) or len(list_videos(tmp_path / "half")) >= 6, 60)
        render_seconds = 0.02 * envs.get_attr("frames")[0]
        assert (
            render_seconds <= 0.5 * (time.monotonic() - start_time) + 2 * 0.12
        )  # Two clips may have started within the budget.


def test_interrupted_episodes_have_no_video_but_count_against_budget(tmp_path, monkeypatch):
    monkeypatch.setattr(video_worker, "BURST_SECONDS", 0.05)
    with make_envs(tmp_path, settings={"pause": 0.01}, video_budget=0) as envs:
        for _ in range(50):
            collect_rollout(envs, 3)
        assert envs.get_attr("frames")[0] <= 16
    assert not list_videos(tmp_path)


@pytest.mark.parametrize(("cost", "allowed_from"), [(2, 0), (2.5, 30), (3, 60), (10, 200)])
def test_burst_allowance_is_deducted_within_first_minute(monkeypatch, cost, allowed_from):
    now = 0
    monkeypatch.setattr(video_worker, "time", SimpleNamespace(monotonic=lambda: now))
    worker = video_worker.VideoWorker(0.05, [0], print)
    worker.add_clip(Clip(0, 0, 1, capture_seconds=cost))
    now = allowed_from - 0.01
    assert worker.get_recording_ranks() == (() if allowed_from else (0,))
    now = allowed_from + 0.01
    assert worker.get_recording_ranks() == (0,)
    worker.close(False)


def test_training_does_not_consume_validation_budget(tmp_path, monkeypatch):
    monkeypatch.setattr(video_worker, "BURST_SECONDS", 0)
    train, test = train_test(ColorFrameEnv, 0, log_dir=tmp_path, vis_interval=2, video_budget=0)
    with train, test:
        collect_rollout(train, 100)
        collect_rollout(test, 5)
        collect_rollout(test, 50)
    assert list_video_episodes(tmp_path) == list_video_episodes(tmp_path, "val") == [0]
    worker = video_worker.VideoWorker(0.05, [0, 1], print)
    worker.add_clip(Clip(0, 0, 1, capture_seconds=1000))
    assert worker.get_recording_ranks() == (1,)
    worker.close(False)


class RandomRenderEnv(ColorFrameEnv):
    def step(self, action):
        return self.np_random.random(1, np.float32), *super().step(action)[1:]

    def render(self):
        return self.np_random.integers(0, 256, (16, 16, 3), np.uint8)


def test_video_capture_keeps_rollout_when_render_uses_env_rng(tmp_path):
    with vectorized(RandomRenderEnv, 0, log_dir=tmp_path) as recorded, vectorized(RandomRenderEnv, 0) as plain:
        assert_trees_equal(collect_rollout(recorded, 10), collect_rollout(plain, 10))
    assert list_videos(tmp_path)


class FailingRenderEnv(ColorFrameEnv):
    def render(self):
        if self.steps == 2:
            raise RuntimeError("no screen")
        return super().render()


class TextRenderEnv(ColorFrameEnv):
    def render(self):
        return "not a frame"


@pytest.mark.parametrize(
    ("env", "backend", "cause"),
    [
        (Counter, "inline", "render_mode"),
        (FailingRenderEnv, "inline", "no screen"),
        (FailingRenderEnv, "process", "no screen"),
        (TextRenderEnv, "inline", "uint8"),
    ],
)
def test_render_failure_warns_once(tmp_path, caplog, env, backend, cause):
    options = {"num_envs": 2, "num_val_processes": 1, "vis_interval": 1, "env_specific_kwargs": {"length": 5}}
    with vectorized(env, log_dir=tmp_path, backend=backend, **options) as envs:
        collect_rollout(envs, 50)
    (warning,) = get_warnings(caplog)
    assert cause in warning
    assert "vis_interval=None" in warning
    assert len(read_log_rows(tmp_path)) == len(read_log_rows(tmp_path, "val")) == 10
    assert not list_videos(tmp_path)


def test_encoder_process_death_loses_no_video(tmp_path, caplog):
    existing_processes = find_by_command_line(":VideoEncoder")
    with make_envs(tmp_path, video_budget=None) as envs:
        collect_rollout(envs, 5)
        wait_until(lambda: list_videos(tmp_path))
        (encoder_process,) = find_by_command_line(":VideoEncoder") - existing_processes
        encoder_process.kill()
        take_steps(envs, 15)
    assert list_video_episodes(tmp_path) == [0, 1, 2, 3]
    assert not get_warnings(caplog)


def test_invalid_clip_is_skipped_and_three_consecutive_failures_disable_videos(caplog):
    videos = []
    valid_frame = clips.encode_jpeg(np.zeros((8, 8, 3), np.uint8))
    invalid_frame = b"no JPEG"
    worker = video_worker.VideoWorker(None, [0], videos.append)
    for episode, frame in enumerate(
        [invalid_frame, valid_frame, invalid_frame, invalid_frame, invalid_frame, valid_frame]
    ):
        worker.add_clip(Clip(0, episode, 0.1, steps=[0], captures=[frame]))
    worker.close(True)
    assert [video.episode for video in videos] == [1]
    assert worker.get_recording_ranks() == ()
    assert [warning[:9] for warning in get_warnings(caplog)] == ["Episode 0", "Episode 2", "No more v"]


def test_close_times_out_on_unresponsive_encoder(tmp_path, caplog, monkeypatch):
    monkeypatch.setattr(video_worker, "CLOSE_TIMEOUT", 0.2)
    existing_processes = find_by_command_line(":VideoEncoder")
    with make_envs(tmp_path) as envs:
        collect_rollout(envs, 5)
        wait_until(lambda: list_videos(tmp_path))
        (encoder_process,) = find_by_command_line(":VideoEncoder") - existing_processes
        os.kill(encoder_process.pid, signal.SIGSTOP)
        take_steps(envs, 5)
    wait_until(lambda: not encoder_process.is_running())
    (warning,) = get_warnings(caplog)
    assert "not finished" in warning
    wait_until(lambda: list_video_episodes(tmp_path) == [0, 1])


def test_script_without_close_leaves_no_helper_process(tmp_path):
    code = """
        import envfactory, psutil, support, video_support
        envs = envfactory.vectorized(video_support.ColorFrameEnv, log_dir="runs", vis_interval=1)
        support.collect_rollout(envs, 5)
        support.wait_until(lambda: video_support.list_videos("runs"))
        video_support.take_steps(envs, 500)
        print(*(child.pid for child in psutil.Process().children()))
    """
    children = list(map(int, run_script(tmp_path, code).split()))
    assert children
    wait_until(lambda: not any(map(psutil.pid_exists, children)))
    assert len(read_log_rows(tmp_path / "runs")) == 101


@pytest.mark.parametrize(
    "main", ["run()", "child = multiprocessing.get_context('fork').Process(target=run); child.start(); child.join()"]
)
def test_script_or_a_child_that_never_closes_still_gets_every_video(tmp_path, main):
    code = f"""
        import multiprocessing, envfactory, support, video_support
        from envfactory.recording.video import video_worker
        video_worker.INTERRUPT_TIMEOUT = 0

        def run():
            global envs
            options = dict(log_dir="runs", vis_interval=1, video_budget=None, backend="inline")
            envs = envfactory.vectorized(video_support.ColorFrameEnv, **options)
            support.collect_rollout(envs, 25)

        {main}
    """
    run_script(tmp_path, code)
    assert list_video_episodes(tmp_path / "runs") == [0, 1, 2, 3, 4]


def test_ctrl_c_does_not_wait_long_for_videos(tmp_path, caplog, monkeypatch):
    monkeypatch.setattr(video_worker, "INTERRUPT_TIMEOUT", 0)
    with pytest.raises(KeyboardInterrupt), make_envs(tmp_path, backend="inline") as envs:
        collect_rollout(envs, 5)
        raise KeyboardInterrupt
    assert "not finished" in get_warnings(caplog)[0]
    assert len(read_log_rows(tmp_path)) == 1
    wait_until(lambda: list_video_episodes(tmp_path) == [0])
