"""Tests of the Visdom page, against a running server and against faulty mock servers."""

import base64
import contextlib
import functools
import io
import itertools
import json
import math
import re
import threading
import time
import urllib.error
import urllib.request
from types import SimpleNamespace

import pytest
from dashboard_support import add_episodes, find_panes, get_caption, get_panes_by_id, get_plot_points, make_visdom_sink
from support import collect_rollout, read_log_rows, run_script, skip_if_missing, start_script, wait_until
from toys import Counter, Faulty
from video_support import (
    BLUE,
    ColorFrameEnv,
    compute_frame_distance,
    decode_video,
    find_free_port,
    get_curves,
    get_panes,
    get_warnings,
    list_videos,
    needs_video,
    needs_visdom,
    run_mock_server,
    take_steps,
)

from envfactory import evaluate, train_test, vectorized
from envfactory.cli.plot import draw_curves
from envfactory.core.episodes import Episode
from envfactory.recording import run_record
from envfactory.recording.dashboard import get_page_url, serve_dashboard
from envfactory.recording.logs.run_files import RunFiles
from envfactory.recording.logs.saved_runs import find_runs
from envfactory.recording.logs.timeline import append_entries
from envfactory.recording.sink import Video
from envfactory.recording.visdom import client as visdom_client
from envfactory.recording.visdom import event_log, page
from envfactory.recording.visdom.saved_page import show_run

pytestmark = pytest.mark.usefixtures("short_post_intervals")


def make_counter_envs(address, seed=0, **options):
    return vectorized(Counter, seed, visdom=True, visdom_server=address, vis_interval=None, **options)


def get_returns(address, name="main"):
    return [y for _, _, y in get_curves(get_panes(address, name), "Counter: episode return")]


def get_status(*request):
    opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))
    try:
        reply = opener.open(urllib.request.Request(*request), timeout=60)
    except urllib.error.HTTPError as error:
        reply = error
    with reply:
        return reply.status


def replay_event_log(log_file, address):
    import visdom

    host, _, port = address.rpartition(":")
    visdom.Visdom(host, port=int(port), use_incoming_socket=False, raise_exceptions=True).replay_log(str(log_file))


@needs_visdom
@needs_video
def test_page_has_videos_curves_speed_and_settings_and_needs_no_log_dir(server, tmp_path, monkeypatch, caplog):
    monkeypatch.chdir(tmp_path)
    options = {"num_envs": 3, "num_val_processes": 1, "vis_interval": 2, "video_budget": None, "backend": "inline"}
    with vectorized(ColorFrameEnv, 7, visdom=True, visdom_server=server, visdom_name="a/b", **options) as envs:
        collect_rollout(envs, 5)
        wait_until(
            lambda: find_panes(get_panes(server, "a_b"), "ColorFrameEnv: steps per second")
        )  # The first step count.
        take_steps(envs, 10)
        wait_until(
            lambda: (
                get_caption(get_panes(server, "a_b"), "ColorFrameEnv: validation") == "episode 2, step 30, return 15"
            )
        )
        wait_until(
            lambda: any(x for _, x, _ in get_curves(get_panes(server, "a_b"), "ColorFrameEnv: steps per second"))
        )
    panes = get_panes(server, "a_b")
    assert len(panes) == 6
    assert not list(tmp_path.iterdir())
    assert not get_warnings(caplog)
    source = re.search(r'base64,([^"]+)', find_panes(panes, "ColorFrameEnv: training")[0]["content"])[1]
    assert compute_frame_distance(decode_video(io.BytesIO(base64.b64decode(source)))[0][-1], BLUE) < 4
    train, val = get_curves(panes, "ColorFrameEnv: episode return")
    assert train[0].startswith("seed 7")
    assert train[1:] == ([5, 10, 15, 20, 25, 30], [5, 5, 10, 10, 15, 15])
    assert val == (f"{train[0]}, validation", [10, 20, 30], [5, 10, 15])
    assert [y for _, _, y in get_curves(panes, "ColorFrameEnv: episode length")] == [[5] * 6, [5] * 3]
    assert "num_val_processes" in panes[f"ColorFrameEnv: settings, {train[0]}"]["content"]


@needs_visdom
@needs_video
def test_page_is_posted_after_late_server_start_and_restart(caplog):
    def is_page_complete():
        panes = get_panes(address)
        returns = [y for _, _, y in get_curves(panes, "ColorFrameEnv: episode return")]
        has_video = get_caption(panes, "ColorFrameEnv: training") == "episode 0, step 5, return 5"
        return returns == [[5, 10]] and has_video and find_panes(panes, "ColorFrameEnv: settings")

    port = find_free_port()
    with vectorized(ColorFrameEnv, visdom=True, visdom_port=str(port)) as envs:
        collect_rollout(envs, 10)
        wait_until(lambda: get_warnings(caplog))
        for _ in range(2):
            with serve_dashboard(port) as address:
                wait_until(is_page_complete)
    assert len(get_warnings(caplog)) == 1


@needs_visdom
def test_deleted_page_is_posted_again(server, caplog):
    import visdom

    with make_counter_envs(server, visdom_name="deleted") as envs:
        collect_rollout(envs, 6)
        wait_until(lambda: get_returns(server, "deleted") == [[3, 3]])
        visdom.Visdom("127.0.0.1", port=int(server.rpartition(":")[2]), use_incoming_socket=False).close(env="deleted")
        wait_until(lambda: get_returns(server, "deleted") == [[3, 3]])
        wait_until(lambda: find_panes(get_panes(server, "deleted"), "Counter: settings"))
    assert not get_warnings(caplog)


@needs_visdom
def test_crashed_episode_adds_steps_but_no_point(server):
    options = {"visdom_name": "crash", "vis_interval": None, "on_crash": "restart", "max_episode_steps": 3}
    with vectorized(Faulty, visdom=True, visdom_server=server, **options) as envs:
        envs.reset()
        for action in (0, 2, 0, 0, 0):
            envs.step([action])
    for metric in ("return", "length"):
        assert get_curves(get_panes(server, "crash"), f"Faulty (max_episode_steps=3): episode {metric}")[0][1:] == (
            [4],
            [3],
        )


@needs_visdom
def test_seeds_share_plot_and_different_settings_do_not(server):
    for seed, settings in [(0, {}), (1, {}), (0, {"length": 2})]:
        with make_counter_envs(
            server, seed, visdom_name="tasks", env_specific_kwargs=settings, backend="inline"
        ) as envs:
            collect_rollout(envs, 3)
    assert get_returns(server, "tasks") == [[3], [3], [3, 3], [3]]  # Both runs, their band and their mean.
    assert [y for _, _, y in get_curves(get_panes(server, "tasks"), "Counter (length=2): episode return")] == [[2]]


@needs_visdom
def test_page_url_opens_with_special_characters_in_name(server):
    make_visdom_sink(server, " a\\b\n/main").close()
    assert get_status(get_page_url(server, " a\\b\n/main")) == 200


@needs_visdom
def test_other_web_sites_can_neither_read_nor_write_pages(server):
    body = json.dumps({"win": None}).encode()
    for origin, status in [("http://localhost:9000", 200), ("https://site.example", 403), ("null", 403)]:
        assert get_status(f"{server}/win_data", body, {"Origin": origin}) == status
    assert [get_status(server, None, {"Host": host}) for host in ("localhost:9000", "site.example")] == [200, 403]


@needs_visdom
def test_thunks_merge_on_dashboard_and_keep_separate_curves_in_event_log(server, tmp_path):
    code = f"""
        import os, envfactory, toys, video_support
        from envfactory.recording.visdom import client as visdom_client
        visdom_client.CLOSE_TIMEOUT = 60
        rank = int(os.environ["TEST_RANK"])
        options = dict(num_envs=3, num_val_processes=1, vis_interval=0)
        page = dict(visdom_server="{server}", visdom_name="thunks", visdom_log_file="../events.log")
        with envfactory.call_to_run(toys.Counter, 0, rank, **options, **page)() as env:
            for _ in range(rank + 1):
                env.reset()
                video_support.take_steps(env, 3)
    """
    scripts = []
    for rank in range(3):
        (tmp_path / str(rank)).mkdir()
        scripts.append(start_script(tmp_path / str(rank), code, {"TEST_RANK": str(rank)}))
    assert [script.communicate(timeout=120) for script in scripts] == [("", "")] * 3
    train, val = get_plot_points(server, "thunks", "Counter: episode return")
    assert train == ([3, 6, 9], [3, 3, 3])
    assert set(val[1]) == {3}
    (tmp_path / "copy.log").write_text((tmp_path / "events.log").read_text().replace('"thunks"', '"copy"'))
    replay_event_log(tmp_path / "copy.log", server)
    assert sorted(get_returns(server, "copy")) == [[3], [3, 3], [3, 3, 3]]


@needs_visdom
@needs_video
def test_replay_log_restores_two_runs_that_had_no_server(server, tmp_path):
    log_file = tmp_path / "new" / "events.log"
    contents = [b""]
    options = {
        "visdom_log_file": log_file,
        "visdom_port": find_free_port(),
        "visdom_name": "replayed",
        "vis_interval": 1,
    }
    for steps in (10, 15):
        with vectorized(ColorFrameEnv, steps, **options) as envs:
            collect_rollout(envs, steps)
        contents.append(log_file.read_bytes())
        assert contents[-1].startswith(contents[-2])
        if steps == 10:
            log_file.write_bytes(contents[-1] + b'["events", {"eid": "cut off by kill -9')
    for _ in range(2):  # A second replay adds no points.
        replay_event_log(log_file, server)
        panes = get_panes(server, "replayed")
        assert [y for _, _, y in get_curves(panes, "ColorFrameEnv: episode return")] == [[5, 10], [5, 10, 15]]
        assert ["<video" in pane["content"] for pane in find_panes(panes, "ColorFrameEnv: training")] == [True, True]


def test_unwritable_event_log_raises_at_startup(tmp_path):
    (tmp_path / "file").touch()
    for path in (tmp_path, tmp_path / "file" / "events.log"):
        with pytest.raises(OSError, match="another visdom_log_file"):
            make_counter_envs(f"127.0.0.1:{find_free_port()}", visdom_log_file=path, log_dir=tmp_path / "runs")
    assert not list((tmp_path / "runs").rglob("*.*"))


def test_full_disk_warns_once_and_leaves_complete_event_lines(tmp_path):
    code = """
        import os, resource, signal, envfactory, support, toys, video_support
        signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
        resource.setrlimit(resource.RLIMIT_FSIZE, (6000, 6000))
        import logging, sys; logging.basicConfig(stream=sys.stdout)
        with video_support.run_mock_server("ok") as (address, _):
            with envfactory.vectorized(toys.Counter, vis_interval=0, visdom_server=address, visdom_log_file="log") as e:
                support.collect_rollout(e, 1)
                support.wait_until(lambda: os.path.getsize("log"))
                support.collect_rollout(e, 3000)
    """
    assert run_script(tmp_path, code, {"PYTHONDONTWRITEBYTECODE": "1"}).count("Cannot write to") == 1
    assert [json.loads(line) for line in (tmp_path / "log").read_text().splitlines()]


def test_day_of_episodes_and_videos_keeps_page_and_event_log_bounded(tmp_path, monkeypatch):
    clock = SimpleNamespace(now=0)
    for module in (event_log, page):
        monkeypatch.setattr(module, "time", SimpleNamespace(monotonic=lambda: clock.now))
    with run_mock_server("ok") as (address, posts):
        sink = make_visdom_sink(address, "main", tmp_path / "log")
        for minute in range(1, 1441):
            clock.now = 60 * minute
            episodes = [Episode(0, minute, 10, clock.now, False, False, ())] * 700
            sink.add_video(Video(0, minute, minute, bytes(100_000)))
            sink.add_episodes("train", episodes, 0)
            sink.flush(7000 * minute)
        sink.close()
    assert (tmp_path / "log").stat().st_size < 10_000_000  # The videos alone are 144 MB.
    for events in (posts, map(json.loads, (tmp_path / "log").read_text().splitlines())):
        last = {re.sub(r"-\d.*", "", body["win"]): body for _, body in events if "data" in body}
        assert "episode 1,440, return 1440" in last["video"]["data"][0]["content"]
        (trace,) = last["episode-return"]["data"]
        assert 250 <= len(trace["x"]) <= 501
        assert trace["x"][-1] == 1440 * 7000
        assert 1410 < trace["y"][-1] <= 1440
        assert set(last["steps-per-second"]["data"][0]["y"]) == {116.667}


@pytest.mark.parametrize("behavior", ["down", "stalled", "500", "login"])
def test_faulty_server_warns_once_and_never_blocks_step(tmp_path, caplog, monkeypatch, behavior):
    monkeypatch.setattr(visdom_client, "REQUEST_TIMEOUT", 1000)
    monkeypatch.setattr(visdom_client, "CLOSE_TIMEOUT", 0.5)
    with run_mock_server(behavior) as (address, posts):
        with make_counter_envs(
            f"127.0.0.1:{find_free_port()}" if behavior == "down" else address, log_dir=tmp_path
        ) as envs:
            envs.reset()
            wait_until(lambda: posts if behavior == "stalled" else get_warnings(caplog))
            for row_count in (1000, 2000):  # A step that waited for the stalled post would block forever.
                take_steps(envs, 3000)
                wait_until(lambda row_count=row_count: len(read_log_rows(tmp_path)) == row_count)
        assert behavior != "stalled" or len(posts) == 1
    wait_until(lambda: not any(thread.name == "envfactory-visdom" for thread in threading.enumerate()))
    (warning,) = get_warnings(caplog)
    assert "envfactory dashboard" in warning


def test_stalled_post_times_out_and_is_retried(caplog, monkeypatch):
    monkeypatch.setattr(visdom_client, "REQUEST_TIMEOUT", 0.1)
    with run_mock_server("stalled") as (address, posts), make_counter_envs(address):
        wait_until(lambda: len(posts) >= 3)
    assert len(get_warnings(caplog)) == 1


def test_idle_page_sends_only_existence_checks(monkeypatch):
    monkeypatch.setattr(page, "time", SimpleNamespace(monotonic=lambda: 0))  # A constant clock yields no speed points.
    with run_mock_server("ok") as (address, posts), make_counter_envs(f"{address}/prefix/") as envs:
        collect_rollout(envs, 3)
        wait_until(lambda: sum(body.get("data", [{}])[0].get("y") == [3] for _, body in posts) == 2)
        wait_until(lambda: [path for path, _ in posts[-2:]] == ["/prefix/win_exists"] * 2)  # All panes have been sent.
        del posts[:]
        time.sleep(0.3)
        wait_until(lambda: posts)
        assert {path for path, _ in posts} == {"/prefix/win_exists"}


@pytest.mark.parametrize("host", ["localhost", "127.0.0.1"])
def test_server_on_this_machine_is_reached_without_the_proxy(monkeypatch, host):
    with run_mock_server("ok") as (proxy, proxied), run_mock_server("ok") as (address, posts):
        monkeypatch.setenv("http_proxy", proxy)
        for name in ("no_proxy", "NO_PROXY"):
            monkeypatch.delenv(name, raising=False)
        make_counter_envs(address.replace("127.0.0.1", host)).close()
    assert posts
    assert not proxied


def test_returns_that_are_not_finite_leave_a_gap_and_strict_json(tmp_path):
    with run_mock_server("ok") as (address, posts):
        sink = make_visdom_sink(address, "main")
        add_episodes(sink, [1.0] * 10 + [math.inf, -math.inf, math.nan] + [2.0] * 10)
        sink.close()
    bodies = json.loads(json.dumps([body for _, body in posts if "return" in body["win"]], allow_nan=False))
    assert bodies[-1]["data"][0]["y"] == [1] * 10 + [None] * 3 + [2] * 10


class SuccessEnv(Counter):
    """Reports `is_success` in every second episode. It is True in every fourth."""

    episode_count = 0

    def step(self, action):
        obs, reward, ended, truncated, _ = super().step(action)
        self.episode_count += ended
        return (
            obs,
            reward,
            ended,
            truncated,
            {} if self.episode_count % 2 else {"is_success": self.episode_count % 4 == 0},
        )


def compare_live_and_saved_plots(server, log_dir, name):
    """Assert that the saved files give the same plots as the live run, and return them. Speed is excluded."""

    def get_plots(page_name):
        panes = get_panes(server, page_name)
        titles = [title for title, pane in panes.items() if pane["type"] == "plot" and "per second" not in title]
        return {title: get_plot_points(server, page_name, title) for title in titles}

    for run in find_runs([log_dir]):
        run.record["options"]["visdom_url"] = None
        show_run(run, server, f"{name} saved")
    assert get_plots(f"{name} saved") == get_plots(name)
    return get_plots(name)


@needs_visdom
def test_log_info_plot_includes_only_episodes_with_key(server, tmp_path):
    options = {"visdom_name": "info", "vis_interval": None, "log_info": ["is_success"], "log_dir": tmp_path}
    with vectorized(SuccessEnv, 0, visdom=True, visdom_server=server, **options) as envs:
        collect_rollout(envs, 18)
    assert compare_live_and_saved_plots(server, tmp_path, "info")["SuccessEnv: is_success"] == [
        ([6, 12, 18], [0, 1, 0])
    ]


@needs_visdom
@needs_video
def test_tasks_have_separate_panes_and_share_plots_with_single_task_runs(server, tmp_path):
    short = functools.partial(ColorFrameEnv, length=2)
    long = functools.partial(ColorFrameEnv, length=3)
    options = {"visdom": True, "visdom_server": server, "visdom_name": "mixed", "log_dir": tmp_path}
    with vectorized([short, long], 0, num_envs=4, num_val_processes=2, backend="inline", **options) as envs:
        collect_rollout(envs, 6)
    for name in ("mixed", "mixed saved"):
        if name == "mixed saved":
            with vectorized(long, 1, vis_interval=None, **options) as envs:
                collect_rollout(envs, 3)
            plots = compare_live_and_saved_plots(server, tmp_path, "mixed")
        panes = get_panes(server, name)
        for length, split in itertools.product((2, 3), ("training", "validation")):
            text = get_caption(panes, f"ColorFrameEnv (length={length}): {split}")
            assert text == f"episode 0, step {2 * length}, return {length}"
    assert plots["ColorFrameEnv (length=2): episode return"] == [([2, 4, 6], [2, 4, 6])] * 2
    assert plots["ColorFrameEnv (length=3): episode return"] == [([3, 6], [3, 6])] * 2 + [([3], [3])]


@needs_visdom
@skip_if_missing("matplotlib")
def test_validation_is_plotted_at_training_steps_before_any_training_episode_ends(server, tmp_path):
    options = {"visdom": True, "visdom_server": server, "visdom_name": "rounds", "vis_interval": None}
    options |= {"env_specific_kwargs": lambda rank: {"length": 1000}, "backend": "inline", "log_dir": tmp_path}
    train, test = train_test(Counter, 0, 4, 1, autoreset_mode="next_step", **options)
    with train, test:
        train.reset()
        for length in (1, 2, 3):
            take_steps(train, 25)
            test.set_attr("length", length)
            evaluate(test, lambda obs: [0], 2)
            time.sleep(0.001)  # The log's times have four decimals.
    (plot,) = [
        curves
        for title, curves in compare_live_and_saved_plots(server, tmp_path, "rounds").items()
        if "return" in title
    ]
    assert plot == [([], []), ([100, 200, 300], [1, 2, 3])]
    (line,) = draw_curves(find_runs([tmp_path]), "steps").axes[0].lines
    assert list(line.get_xdata()) == [100, 200, 300]


@needs_visdom
def test_restored_run_keeps_curve_when_captured_arguments_change(server):
    arguments = SimpleNamespace(length=2, resume=False)

    def make_env():
        return Counter(arguments.length)

    options = {"visdom": True, "visdom_server": server, "visdom_name": "resumed", "vis_interval": None}
    with vectorized(make_env, **options) as envs:
        collect_rollout(envs, 4)
        data = envs.checkpoint()
        arguments.resume = True
    with vectorized(make_env, **options) as envs:
        envs.restore(data)
        take_steps(envs, 2)
    wait_until(lambda: get_plot_points(server, "resumed", "make_env: episode return") == [([2, 4, 6], [2, 2, 2])])


@needs_visdom
def test_replicas_are_one_run_whichever_posts_first(server, tmp_path, monkeypatch):
    options = {"visdom_name": "replicas", "log_dir": tmp_path, "num_envs": 2, "backend": "inline"}
    with monkeypatch.context() as patch:
        patch.setattr(run_record, "time", SimpleNamespace(time=lambda: time.time() - 600, strftime=time.strftime))
        with make_counter_envs(server, **options) as earlier:  # It has the same seed, and no replica 1.
            collect_rollout(earlier, 3)
    with (
        make_counter_envs(server, replica=1, **options) as second,
        make_counter_envs(server, replica=0, **options) as first,
    ):
        collect_rollout(second, 6)
        wait_until(
            lambda: get_returns(server, "replicas") == [[3] * 6]
        )  # Until replica 0 posts, it is grouped with `earlier`.
        collect_rollout(first, 3)
    plots = compare_live_and_saved_plots(server, tmp_path, "replicas")
    assert [x for x, _ in plots["Counter: episode return"]] == [[3, 6], [3, 6, 9, 12, 15, 18]]
    assert len(get_plot_points(server, "replicas", "Counter: steps per second")) == 2
    assert sum(window.startswith("settings") for window in get_panes_by_id(server, "replicas")) == 2


class ConditionalInfo(Counter):
    """Has the info entry "goal" only in a step with action 1."""

    def step(self, action):
        *result, _ = super().step(action)
        return *result, {"goal": 1.0} if action == 1 else {}


@needs_visdom
def test_info_values_of_one_replica_are_plotted_over_steps_of_all(server, tmp_path):
    options = {"visdom": True, "visdom_server": server, "visdom_name": "sparse", "log_info": ["goal"]}
    options |= {"log_dir": tmp_path, "vis_interval": None, "backend": "inline"}
    with (
        vectorized(ConditionalInfo, 0, replica=0, **options) as first,
        vectorized(ConditionalInfo, 0, replica=1, **options) as second,
    ):
        first.reset()
        second.reset()
        for envs, action in [(second, 0), (second, 0), (first, 1), (second, 0), (first, 0), (first, 1)]:
            time.sleep(0.02)
            for _ in range(3):
                envs.step([action])
    plots = compare_live_and_saved_plots(server, tmp_path, "sparse")
    assert plots["ConditionalInfo: goal"] == [([9, 18], [1, 1])]
    (run,) = find_runs([tmp_path])
    assert run.get_curve(run.record["task_id"], "train", "goal").compute_xy("steps") == ([9, 18], [1, 1])


@needs_visdom
@pytest.mark.parametrize("posted_before", [True, False])
def test_restored_run_continues_curve_without_gaps_or_duplicates(server, tmp_path, posted_before):
    name = f"restored {posted_before}"
    options = {"visdom_name": name, "log_dir": tmp_path, "vis_interval": None, "backend": "inline"}
    live = {"visdom": True, "visdom_server": server}
    with vectorized(ColorFrameEnv, 0, **options, **(live if posted_before else {})) as envs:
        collect_rollout(envs, 12)
        checkpoint = envs.checkpoint()
        take_steps(envs, 20)  # The restore discards these steps.
    with vectorized(ColorFrameEnv, 0, **options, **live) as envs:
        envs.reset()  # A script that may have no checkpoint resets first.
        time.sleep(0.4)
        envs.restore(checkpoint)
        take_steps(envs, 8)
    assert compare_live_and_saved_plots(server, tmp_path, name)["ColorFrameEnv: episode return"] == [
        ([5, 10, 15, 20],) * 2
    ]
    assert len(get_panes_by_id(server, name)) == 4


@needs_visdom
def test_saved_files_do_not_replace_live_panes(server, tmp_path):
    with make_counter_envs(server, visdom_name="both", log_dir=tmp_path) as envs:
        collect_rollout(envs, 3)
        (run,) = find_runs([tmp_path])
        take_steps(envs, 3)
    assert show_run(run, server, "another name") == "both"
    assert get_returns(server, "both") == [[3, 3]]
    assert len(get_panes_by_id(server, "both")) == 4


@needs_visdom
@needs_video
def test_server_serves_only_videos_of_its_runs(server, tmp_path):
    with vectorized(ColorFrameEnv, visdom=True, visdom_server=server, visdom_name="files", log_dir=tmp_path) as envs:
        collect_rollout(envs, 5)
    (video,) = list_videos(tmp_path)
    for other in (video.with_name("other-rank0-episode000000.mp4"), video.with_name("notes.txt")):
        other.write_text("private")
    run_id = video.name.partition("-rank")[0]
    names = [video.name, "other-rank0-episode000000.mp4", "notes.txt", f"..%2F{run_id}.monitor.csv"]
    assert [get_status(f"{server}/envfactory/videos/{run_id}/train/{name}") for name in names] == [200, 404, 404, 404]
    assert get_status(f"{server}/envfactory/videos/other/train/{names[1]}") == 404


@needs_visdom
def test_slow_tab_skips_videos_and_receives_latest(server):
    import websocket

    with contextlib.closing(websocket.create_connection(f"{server.replace('http', 'ws')}/socket", timeout=60)) as tab:
        assert get_status(f"{server}/env/slow", json.dumps({"sid": json.loads(tab.recv())["data"]}).encode()) == 200
        sink = make_visdom_sink(server, "slow")
        for episode in range(30):
            sink.add_video(Video(0, episode, None, bytes(2_000_000)))
            wait_until(lambda episode=episode: get_caption(get_panes(server, "slow"), "Long") == f"episode {episode}")
        sink.close()
        received = [""]
        while "episode 29" not in received[-1]:
            received += re.findall(r"episode \d+", tab.recv()[-200:])
    assert len(received) < 15


@needs_visdom
def test_long_video_list_is_subsampled_and_complete_near_selection(server, tmp_path):
    def list_episodes(near):
        opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))
        with opener.open(f"{server}/envfactory/videos/{run_id}/train/?rank=0&near={near}", timeout=60) as reply:
            return [video["episode"] for video in json.load(reply)["videos"]]

    sink = make_visdom_sink(server, "many", log_dir=str(tmp_path))
    run_id = sink.record["run_id"]
    files = RunFiles(tmp_path / "many" / "train", run_id)
    files.videos.mkdir(parents=True)
    entries = [{"file": f"{run_id}-rank0-episode{n:06d}.mp4", "step": n, "r": n} for n in range(2000)]
    append_entries(files.timeline, entries)
    for entry in entries[1:]:  # The user has deleted the first.
        (files.videos / entry["file"]).touch()
    sink.close()
    overview = list_episodes(-1)
    assert len(overview) < 320
    assert (overview[0], overview[-1]) == (1, 1999)
    before, selected, after = overview[100:103]
    assert set(range(before, after + 1)) <= set(list_episodes(selected))
