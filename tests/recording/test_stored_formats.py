"""Every later release must load all data that 0.1.0 stored. Never rewrite the files in stored/."""

import json
import urllib.request
from pathlib import Path

import numpy as np
import pytest
from dashboard_support import get_caption
from support import run_script
from video_support import get_curves, get_panes, needs_visdom

from envfactory import vectorized
from envfactory.recording.dashboard import serve_dashboard
from envfactory.recording.logs.saved_runs import find_runs
from envfactory.recording.visdom.saved_page import show_run

STORED = Path(__file__).parents[1] / "stored" / "0.1.0"


def test_stored_episode_logs_and_run_record_load():
    (run,) = find_runs([STORED / "runs"])
    assert (run.record["env_id"], run.record["seed"], run.record["options"]["gae_gamma"]) == (
        "Gym_CartPole-v1",
        0,
        0.99,
    )
    task = run.record["task_id"]
    assert run.get_curve(task, "train", "r").compute_xy("steps") == ([11, 26, 36, 51, 66, 81], [11, 15, 10, 15, 15, 15])
    assert run.get_curve(task, "val", "l").compute_xy("steps")[1] == [15, 15, 14]


def test_stored_run_without_timeline_has_episodes_videos_and_speed():
    (run,) = find_runs([STORED.with_name("before-timelines")], pytest.fail)
    task = run.record["task_id"]
    (sub_run,) = run.sub_runs
    assert run.get_curve(task, "train", "r").compute_xy("steps")[1] == [5, 5, 10, 10, 15, 15, 20, 20, 25, 25]
    assert run.get_curve(task, "val", "r").compute_xy("steps")[1] == [5, 10, 15, 20, 25]
    videos = {key: [video[2:] for video in videos] for key, videos in sub_run.videos.items()}
    assert videos["train", 0] == [(0, 5, 5), (2, 25, 15), (4, 45, 25)]
    assert videos["val", 2] == [(0, 10, 5), (2, 30, 15), (4, 50, 25)]
    # Its three envs took ten steps per second, after an idle period.
    assert sub_run.curve_set.speed.compute_xy("minutes")[1] == pytest.approx([30] * 3, rel=0.1)


def test_stored_run_with_two_tasks_log_info_and_timeline_loads():
    (run,) = find_runs([STORED.with_name("with-tasks")], pytest.fail)
    first, second = (task["task_id"] for task in run.record["tasks"])
    assert [run.get_curve(task, "train", "r").compute_xy("steps")[1] for task in (first, second)] == [[8, 9], [9, 9]]
    assert run.get_curve(first, "val", "is_success").compute_xy("steps")[1] == [1, 0]
    videos = {key: [video[2:] for video in videos] for key, videos in run.sub_runs[0].videos.items()}
    assert videos == {("train", 0): [(0, 16, 8)], ("train", 1): [(0, 18, 9)]} | {
        ("val", rank): [(0, 18, 9)] for rank in (2, 3)
    }


@needs_visdom
def test_dashboard_shows_a_run_from_before_timelines_with_every_video():
    (run,) = find_runs([STORED.with_name("before-timelines")])
    opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))
    with serve_dashboard(0) as address:
        panes = get_panes(address, show_run(run, address, ""))
        with opener.open(f"{address}/envfactory/videos/{run.sub_runs[0].name}/train/?rank=0", timeout=60) as reply:
            assert [video["episode"] for video in json.load(reply)["videos"]] == [0, 2, 4]
    assert len(panes) == 6
    assert get_caption(panes, "Painter: validation") == "episode 4, step 50, return 25"


def test_stored_normalization_statistics_load():
    with vectorized("Gym_CartPole-v1", gae_gamma=0.99) as envs:
        envs.normalizer.load(STORED / "normalizer.json")
    mean = [0.00171848, -0.06585396, 0.01474384, 0.12554248]
    np.testing.assert_allclose(envs.normalizer.observations.mean, mean, atol=1e-8)
    assert envs.normalizer.returns.var == pytest.approx(15.263302770741559)


@needs_visdom
def test_stored_event_logs_replay(tmp_path):
    with serve_dashboard(0) as address:
        code = f"""
            import visdom
            client = visdom.Visdom("127.0.0.1", port={address.rpartition(":")[2]}, use_incoming_socket=False)
            client.replay_log({str(STORED / "events.log")!r})
            client.replay_log({str(STORED.with_name("before-timelines") / "events.log")!r})
        """
        run_script(tmp_path, code)
        panes = get_panes(address)
    assert [len(y) for _, _, y in get_curves(panes, "Gym_CartPole-v1: episode return")] == [6, 3]
    assert [len(y) for _, _, y in get_curves(panes, "Painter: episode return")] == [10, 5]
    assert sum("<video" in str(pane["content"]) for pane in panes.values()) == 4
