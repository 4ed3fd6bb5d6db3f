"""Tests of `tensorboard=True`, through TensorBoard's event reader and its server."""

import contextlib
import io
import shutil
import subprocess
import sys
import urllib.request

import numpy as np
import pytest
from process_support import find_by_command_line, get_descendants, is_alive
from support import collect_rollout, read_log_rows, run_script, skip_if_missing, wait_until
from toys import Counter
from video_support import (
    BLUE,
    GREEN,
    RED,
    ColorFrameEnv,
    compute_frame_distance,
    find_free_port,
    get_warnings,
    take_steps,
)

from envfactory import vectorized
from envfactory.recording.tensorboard import sink

pytestmark = skip_if_missing("tensorboard", "av")


def load_events(log_dir, split="train"):
    from tensorboard.backend.event_processing.event_accumulator import STORE_EVERYTHING_SIZE_GUIDANCE, EventAccumulator

    (directory,) = log_dir.glob(f"main/tensorboard/*/{split}")
    return EventAccumulator(str(directory), STORE_EVERYTHING_SIZE_GUIDANCE).Reload()


def test_events_equal_the_log(tmp_path):
    tasks = ["FrozenLake-v1", "frozenlake-v1"]
    options = {"num_val_processes": 2, "log_info": ["prob"], "vis_interval": None, "backend": "inline"}
    with vectorized(tasks, 0, 18, tmp_path, tensorboard=True, **options) as envs:
        collect_rollout(envs, 200)
    for split in ("train", "val"):
        events = load_events(tmp_path, split)
        for task in tasks:
            rows = [row for row in read_log_rows(tmp_path, split) if row["task"] == task]
            for tag, column in [("return", "r"), ("length", "l"), ("info/prob", "prob")]:
                points = events.Scalars(f"{task}/{tag}")
                assert [point.value for point in points] == [np.float32(row[column]) for row in rows]
            steps = np.array([point.step for point in points])
            assert (np.diff(steps) > 0).all()
            assert 0.8 * 16 * 200 < steps[-1] < 16 * 201
            assert np.ptp([point.wall_time - row["t"] for point, row in zip(points, rows, strict=True)]) < 1e-3


def test_video_is_gif_and_main_process_imports_neither_tensorboard_nor_torch(tmp_path):
    from PIL import Image, ImageSequence

    code = """
        import sys, envfactory, support, video_support
        options = dict(tensorboard=True, backend="inline")
        with envfactory.vectorized(video_support.ColorFrameEnv, 0, 2, "logs", **options) as envs:
            support.collect_rollout(envs, 5)
        assert not {"tensorboard", "torch"} & set(sys.modules)
    """
    run_script(tmp_path, code)
    (image,) = load_events(tmp_path / "logs").Images("ColorFrameEnv/video")
    gif = ImageSequence.Iterator(Image.open(io.BytesIO(image.encoded_image_string)))
    frames, milliseconds = zip(
        *[(np.array(frame.convert("RGB")), frame.info["duration"]) for frame in gif], strict=True
    )
    assert (image.step, sum(milliseconds)) == (10, 600)
    assert max(map(compute_frame_distance, [frames[0], frames[1], frames[-1]], [RED, GREEN, BLUE])) < 10


def test_restore_discards_points_after_checkpoint(tmp_path):
    options = {"tensorboard": True, "vis_interval": None}
    with vectorized("Gym_CartPole-v1", 0, 8, tmp_path, **options) as envs:
        collect_rollout(envs, 100)
        checkpoint = envs.checkpoint()
        take_steps(envs, 200)
    with vectorized("Gym_CartPole-v1", 0, 8, tmp_path, **options) as envs:
        envs.restore(checkpoint)
        take_steps(envs, 100)
    points = load_events(tmp_path).Scalars("Gym_CartPole-v1/return")
    assert [point.value for point in points] == [row["r"] for row in read_log_rows(tmp_path)]
    gaps = np.diff([point.step for point in points])
    assert 0 < min(gaps) <= max(gaps) < 200


def test_excess_points_are_sampled_evenly(tmp_path, monkeypatch):
    monkeypatch.setattr(sink, "MAX_PENDING_POINTS", 1000)
    monkeypatch.setattr("envfactory.recording.recorder.FLUSH_INTERVAL", 100)
    options = {"max_episode_steps": 1, "tensorboard": True, "vis_interval": None}
    with vectorized("Gym_CartPole-v1", 0, 100, tmp_path, **options) as envs:
        collect_rollout(envs, 40)
    assert [point.step for point in load_events(tmp_path).Scalars("Gym_CartPole-v1/return")] == list(
        range(100, 4100, 4)
    )


def test_logging_continues_if_event_writer_dies(tmp_path, caplog):
    existing_processes = get_descendants()
    with vectorized(Counter, 0, 1, tmp_path, tensorboard=True, vis_interval=None, backend="inline") as envs:
        wait_until(lambda: find_by_command_line("EventFileWriter") - existing_processes)
        (writer,) = find_by_command_line("EventFileWriter") - existing_processes
        writer.kill()
        wait_until(lambda: not is_alive(writer))
        collect_rollout(envs, 6)
    (warning,) = get_warnings(caplog)
    assert "No more TensorBoard events" in warning
    assert len(read_log_rows(tmp_path)) == 2


@contextlib.contextmanager
def serve_tensorboard(log_dir):
    port = find_free_port()
    opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))
    arguments = ["--logdir", log_dir, "--host", "127.0.0.1", "--port", str(port), "--load_fast", "false"]

    def has_loaded():
        with contextlib.suppress(OSError), opener.open(f"http://127.0.0.1:{port}/data/plugin/images/tags") as reply:
            return b"video" in reply.read()

    with subprocess.Popen([sys.executable, "-m", "tensorboard.main", *arguments], stderr=subprocess.DEVNULL) as server:
        try:
            wait_until(has_loaded, 60)
            yield f"http://127.0.0.1:{port}"
        finally:
            server.kill()


@pytest.mark.skipif(sys.version_info < (3, 12), reason="the browser tests run on Python 3.12")
@skip_if_missing("playwright", programs=["chromium"])
def test_browser_shows_the_curves_and_plays_a_video(tmp_path):
    from playwright.sync_api import expect, sync_playwright

    with vectorized(ColorFrameEnv, 0, 1, tmp_path, tensorboard=True, backend="inline") as envs:
        collect_rollout(envs, 50)
    with serve_tensorboard(tmp_path) as address, sync_playwright() as playwright:
        page = playwright.chromium.launch(executable_path=shutil.which("chromium")).new_page()
        page.route("**", lambda route: route.continue_() if route.request.url.startswith(address) else route.abort())
        page.set_viewport_size({"width": 1600, "height": 1200})
        page.goto(address)
        curve = page.locator("scalar-card", has_text="return")
        expect(curve.locator("tb-data-table")).to_contain_text("50", timeout=60_000)
        expect(curve.locator("line-chart canvas, line-chart svg").first).to_be_visible(timeout=60_000)
        image = page.locator("image-card img")
        screenshots = set()
        expect(image).to_have_js_property("naturalWidth", 48, timeout=60_000)
        wait_until(lambda: screenshots.add(image.screenshot()) or len(screenshots) >= 3)
