"""End-to-end tests of the dashboard, with Chromium and a running server."""

import contextlib
import functools
import json
import re
import subprocess
import sys
import threading
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
from browser_support import get_subjects, get_traces, locate_pane, wait_for_playing
from dashboard_support import (
    add_episodes,
    get_caption,
    get_plot_points,
    make_noise_video,
    make_visdom_sink,
    run_dashboard,
    write_log,
)
from process_support import get_descendants, get_resident_bytes
from support import collect_rollout, skip_if_missing, wait_until
from toys import Faulty
from video_support import ColorFrameEnv, find_free_port, get_panes, list_videos, needs_video, needs_visdom, take_steps

from envfactory import vectorized
from envfactory.core.episodes import Episode
from envfactory.recording.dashboard import get_page_url
from envfactory.recording.sink import Video
from envfactory.recording.visdom import page

pytestmark = [
    needs_visdom,
    needs_video,
    skip_if_missing("playwright", programs=["chromium"]),
    pytest.mark.usefixtures("short_post_intervals"),
]


def download_video(tab, title):
    with tab.expect_download() as download_info:
        locate_pane(tab, title).get_by_title("save").click()
    return download_info.value.suggested_filename, download_info.value.path().read_bytes()


def drag_corner(tab, item, right, down):
    item.hover()
    box = item.bounding_box()
    x = box["x"] + box["width"] - 6
    y = box["y"] + box["height"] - 6
    tab.mouse.move(x, y)
    tab.mouse.down()
    for fraction in (0.25, 0.5, 0.75, 1):
        tab.wait_for_timeout(120)
        tab.mouse.move(x + fraction * right, y + fraction * down, steps=3)
    tab.mouse.up()
    return pytest.approx([box["width"] + right, box["height"] + down], abs=15)


def get_size(item):
    """Return the client size, or zeros after a redraw. A bounding box would be None then, and inexact in motion."""
    return item.evaluate("item => [item.clientWidth, item.clientHeight]")


def test_page_opened_before_run_updates_and_escapes_user_text(server, tab, tmp_path):
    markup = "<img src=x onerror='window.ran=1'> & $x$"
    name = "é #1, <i>lr=1e+3? 50%25"

    def make_env(render_mode=None, note=None):
        return ColorFrameEnv(render_mode, length=30, size=(200, 100))

    make_env.__name__ = "<b>maker</b>"
    tab.goto(get_page_url(server, name))
    tab.get_by_role("button", name="online").wait_for()
    assert "fills when a run posts" in tab.evaluate("getComputedStyle(findElement('.layout'), '::before').content")
    options = {"visdom_name": name, "vis_interval": 100, "env_specific_kwargs": {"note": markup}}
    with vectorized(
        make_env, 0, visdom=True, visdom_server=server, log_dir=tmp_path / "<b>$x$ &lt;", **options
    ) as envs:
        collect_rollout(envs, 60)
        wait_for_playing(tab.locator("video"))
        plot = locate_pane(tab, re.compile(r"<b>maker</b> \(note=<img.*\): episode return"))
        wait_until(lambda: plot.locator(".scatterlayer .point").count() == 2)
        take_steps(envs, 60)
        wait_until(lambda: plot.locator(".scatterlayer .point").count() == 4)
    assert get_traces(tab, "episode return") == [[30, 60, 90, 120]]
    assert plot.locator(".legendtext").text_content().startswith("<b>$x$ &lt;, seed 0")
    assert markup in locate_pane(tab, "settings").inner_text()
    assert "<b>$x$ &lt;" in locate_pane(tab, "settings").inner_text()
    assert download_video(tab, ": training")[1] == list_videos(tmp_path / "<b>$x$ &lt;")[0].read_bytes()
    assert tab.evaluate("window.ran") is None
    tab.locator(".navbar-brand").click()
    wait_until(lambda: "<b>maker</b> (note=<img" in tab.locator("#runs").inner_text())
    assert "<i>lr" in tab.locator("#runs").inner_text()
    assert tab.evaluate("window.ran") is None


def test_tab_reconnects_after_server_restart_and_shows_live_run_once(tab, tmp_path):
    port = find_free_port()
    options = {"visdom": True, "visdom_port": port, "log_dir": tmp_path / "ppo"}
    write_log(tmp_path / "dqn" / "main" / "train" / "a.monitor.csv", ["1,10,5,0,0,0\n"])  # Its page is also main.
    with vectorized(ColorFrameEnv, 0, **options) as envs:
        with run_dashboard(tmp_path, port=port) as (_, address):
            tab.goto(get_page_url(address, "main"))
            collect_rollout(envs, 10)
            wait_until(lambda: get_traces(tab, "episode return") == [[5, 10]])
            tab.evaluate("window.isSameTab = true")
        tab.get_by_role("button", name="offline").wait_for()
        take_steps(envs, 5)
        with run_dashboard(tmp_path, ".", port=port):
            take_steps(envs, 5)
            wait_until(lambda: get_traces(tab, "episode return") == [[5, 10, 15, 20]])
            wait_until(lambda: len(get_subjects(tab)) == 5)
            assert tab.evaluate("window.isSameTab")
            tab.get_by_role("button", name="online").click()  # A manual pause disables reconnection.
            tab.wait_for_timeout(1500)
            assert tab.get_by_role("button", name="offline").is_visible()
            tab.goto(address)
            assert tab.locator("#runs tr", has_text="ColorFrameEnv").count() == 1


def test_saved_videos_can_be_selected_and_downloaded_and_invalid_files_are_reported(tab, tmp_path):
    with vectorized(ColorFrameEnv, 0, log_dir=tmp_path / "runs", vis_interval=2, video_budget=None) as envs:
        collect_rollout(envs, 25)
    (tmp_path / "runs" / "main" / "train" / "broken.monitor.csv").write_bytes(bytes(range(256)))
    (tmp_path / "runs" / "<b>prices.csv").write_text("apples,3\n")
    files = list_videos(tmp_path / "runs")
    with run_dashboard(tmp_path, "runs") as (_, address):
        tab.goto(address)
        assert all(name in tab.inner_text("body") for name in ("broken.monitor.csv", "<b>prices.csv"))
        tab.get_by_role("link", name="main").click()
        texts = [f"episode {n}, step {5 * n + 5}, return {5 * n + 5}" for n in (0, 2, 4)]
        wait_until(
            lambda: tab.locator("envfactory-videos option").all_inner_texts() == [f"{texts[2]} (latest)", *texts]
        )
        wait_for_playing(tab.locator("video"))
        assert download_video(tab, ": training") == (files[2].name, files[2].read_bytes())
        tab.get_by_title("Select an episode").select_option(label=texts[0])
        wait_for_playing(tab.locator(f"video[src$='{files[0].name}']"))
        assert download_video(tab, ": training") == (files[0].name, files[0].read_bytes())


def test_selected_video_and_pane_size_persist_across_updates(server, tab, tmp_path):
    options = {"visdom_name": "drag", "log_dir": tmp_path, "vis_interval": 1, "video_budget": None}
    with vectorized(ColorFrameEnv, 0, visdom=True, visdom_server=server, **options) as envs:
        collect_rollout(envs, 10)
        wait_until(
            lambda: get_caption(get_panes(server, "drag"), "ColorFrameEnv: training") == "episode 1, step 10, return 10"
        )
        tab.goto(get_page_url(server, "drag"))
        video_pane = locate_pane(tab, ": training")
        plot = locate_pane(tab, "episode return")
        menu = tab.locator("envfactory-videos select")
        wait_until(lambda: menu.locator("option").count() == 3)
        stop = threading.Event()

        def step_until_stopped():
            while not stop.wait(0.05):
                take_steps(envs, 1)

        thread = threading.Thread(target=step_until_stopped)
        thread.start()
        try:
            menu.select_option(label="episode 0, step 5, return 5")
            sizes = [drag_corner(tab, plot, 200, 150), drag_corner(tab, video_pane, -60, -45)]
            count = len(get_traces(tab, "episode return")[0])
            wait_until(lambda: len(get_traces(tab, "episode return")[0]) > count + 1)
            assert video_pane.locator("video").get_attribute("src").endswith("episode000000.mp4")
        finally:
            stop.set()
            thread.join()
    menu.select_option(index=0)
    wait_until(
        lambda: menu.locator("option").first.inner_text().startswith(f"episode {len(list_videos(tmp_path)) - 1},")
    )
    for _ in range(2):
        wait_until(
            lambda: (
                [get_size(plot), get_size(video_pane)] == sizes and get_size(plot.locator(".main-svg").first)[0] > 550
            )
        )
        tab.wait_for_timeout(500)
        assert [get_size(plot), get_size(video_pane)] == sizes
        tab.reload()


def test_panes_of_runs_on_one_page_are_sorted_and_videos_fill_them(server, tab):
    options = {"visdom": True, "visdom_server": server, "visdom_name": "same", "num_envs": 2, "num_val_processes": 1}
    tab.goto(get_page_url(server, "same"))
    for seed, shape in enumerate([(120, 320), (210, 160)]):  # The frame sizes of Doom and Atari.
        with vectorized(functools.partial(ColorFrameEnv, size=shape), seed, backend="inline", **options) as envs:
            collect_rollout(envs, 5)
        wait_until(lambda seed=seed: tab.locator("video").count() == 2 * seed + 2)
    with (
        pytest.raises(Exception, match="broken reset"),
        vectorized(
            functools.partial(Faulty, fails_in="reset"), 2, backend="inline", vis_interval=None, **options
        ) as envs,
    ):
        envs.reset()
    expected = ["training", "validation"] * 2 + ["episode return", "episode length", "steps per second"] * 3
    for _ in range(2):
        wait_until(lambda: get_subjects(tab) == expected + ["settings"] * 3)
        for subject, seeds in (("training", "01"), ("validation", "01"), ("settings", "012")):
            titles = locate_pane(tab, f": {subject}").locator(".bar").all_inner_texts()
            assert sorted(re.search(r"seed (\d), \w+ \d+ \d\d:", title)[1] for title in titles) == list(seeds)
        for video in tab.locator("video").all():
            wait_for_playing(video)
            (width, height) = get_size(video)
            parent_size = get_size(video.locator(".."))
            aspect = video.evaluate("video => video.videoWidth / video.videoHeight")
            assert 0.85 < aspect / (width / height) < 1.1
            assert width == parent_size[0]
            assert height > parent_size[1] - 40
        tab.reload()


def test_panes_are_sorted_when_rendering_is_delayed(server, tab):
    tab.add_init_script("window.setImmediate = (work) => setTimeout(work, 300)")  # React renders through this.
    sink = make_visdom_sink(server, "late")
    add_episodes(sink, [1])
    sink.close()
    tab.goto(get_page_url(server, "late"))
    plots = ["episode return", "episode length", "steps per second"]
    wait_until(lambda: get_subjects(tab) == ["training", *plots, "settings"])
    tab.wait_for_timeout(1000)
    with vectorized(ColorFrameEnv, visdom=True, visdom_server=server, visdom_name="late", backend="inline"):
        pass
    wait_until(lambda: get_subjects(tab) == ["training"] * 2 + plots * 2 + ["settings"] * 2)


def test_moved_pane_keeps_its_position_until_repack(server, tab):
    make_visdom_sink(server, "moved").close()
    tab.goto(get_page_url(server, "moved"))
    order = ["training", "episode return", "episode length", "steps per second", "settings"]
    wait_until(lambda: get_subjects(tab) == order)
    locate_pane(tab, "settings").locator(".bar > div.pull-right").hover()
    tab.mouse.down()
    tab.mouse.move(200, 62, steps=10)
    tab.mouse.up()
    wait_until(lambda: get_subjects(tab)[0] == "settings")
    make_visdom_sink(server, "moved").close()
    wait_until(lambda: len(get_subjects(tab)) == 7)
    tab.wait_for_timeout(500)
    assert get_subjects(tab)[0] == "settings"
    tab.get_by_title("Repack").click()
    wait_until(lambda: get_subjects(tab) == ["training", *order, "settings"])


def test_many_runs_have_readable_legend_and_stable_colors_and_can_be_compared(server, tab):
    for seed in range(14):
        name = "<b>sweep" if seed < 12 else "best"
        log_dir = f"/{'a long name ' * 9}{seed}"  # With one directory, the seeds would be averaged.
        sink = make_visdom_sink(server, name, seed=seed, ranks=range(2), num_envs=2, num_val=1, log_dir=log_dir)
        for second in range(5):
            add_episodes(sink, [seed + second] * 30, second)
            add_episodes(sink, [seed + 100 * second], second, "val", 1)
        sink.close()
    tab.goto(get_page_url(server, "<b>sweep"))
    wait_until(
        lambda: len(get_traces(tab, "episode return") or ()) == 24 and locate_pane(tab, "settings").count() == 12
    )
    colors = get_traces(tab, "episode return", "line.color")
    assert len(set(colors)) == 12
    assert colors[::2] == colors[1::2]
    wait_until(lambda: get_traces(tab, "per second", "line.color") == colors[::2])
    assert all(
        color in settings_pane.inner_html()
        for color, settings_pane in zip(colors[::2], locate_pane(tab, "settings").all(), strict=True)
    )
    assert get_traces(tab, "episode return")[1] == [0, 100, 200, 300, 400]  # A short validation curve is not smoothed.
    plot = locate_pane(tab, "episode return")
    script = "(plot, names) => names.map(name => [...plot.querySelectorAll(name)].map(e => e.getBoundingClientRect()))"
    selectors = [".content", ".nsewdrag", ".legend .bg", ".legendtext"]
    (frame, *_), (area, *_), (legend, *_), names = plot.evaluate(script, selectors)  # One call, as the pane may move.
    assert area["height"] > 0.6 * frame["height"]
    assert area["width"] > 0.75 * frame["width"]
    assert legend["y"] > area["y"] + area["height"]
    assert len(names) == 12
    assert all(name["x"] + name["width"] < frame["x"] + frame["width"] for name in names)
    assert min(np.diff([name["y"] for name in names])) >= names[0]["height"]

    tab.goto(server)
    assert tab.locator("#runs tr", has_text="seed 11,").locator("span").get_attribute("style") == f"color:{colors[-1]}"
    for name in ("<b>sweep", "best"):
        tab.get_by_label(f"Compare {name}").check()
    tab.get_by_role("button", name="Compare").click()
    wait_until(lambda: len(get_traces(tab, "episode return") or ()) == 28)
    compared = get_traces(tab, "episode return", "line.color")
    assert compared[:24] == colors
    assert len(set(compared)) == 14
    assert plot.locator(".legendtext").first.text_content().startswith("<b>sweep: a long")
    late_sink = make_visdom_sink(server, "best")
    add_episodes(late_sink, [7])
    late_sink.close()
    wait_until(lambda: (get_traces(tab, "episode return") or [None])[-1] == [7])


def test_saved_speed_curve_matches_live_curve(tab, tmp_path, server, monkeypatch):
    from envfactory.recording import recorder
    from envfactory.recording.logs import run_directory

    clock = SimpleNamespace(now=0.0)
    for module in (recorder, page, run_directory):
        monkeypatch.setattr(module, "time", SimpleNamespace(monotonic=lambda: clock.now))
    options = {"visdom_server": server, "visdom_name": "speed", "log_dir": tmp_path, "vis_interval": None}
    monkeypatch.setattr(recorder, "FLUSH_INTERVAL", 1e6)
    with vectorized(functools.partial(ColorFrameEnv, length=1000), 0, visdom=True, **options) as envs:
        envs.reset()
        for steps in [0] * 80 + [5] * 40 + [10] * 40:  # 20 s of setup, then two speeds within one episode.
            clock.now += 0.25
            take_steps(envs, steps)
            envs.checkpoint()  # This flushes the sinks.
    ((minutes, live),) = get_plot_points(server, "speed", "ColorFrameEnv (length=1000): steps per second")
    assert live[:9] == [20] * 9
    assert live[-9:] == [40] * 9
    with run_dashboard(tmp_path, ".") as (_, address):
        tab.goto(get_page_url(address, "speed"))
        wait_until(lambda: get_traces(tab, "per second"))
        (x,) = get_traces(tab, "per second", "x")
        (y,) = get_traces(tab, "per second")
    assert y[:8] == [20] * 8
    assert y[-8:] == [40] * 8
    assert [x[0], x[-1]] == pytest.approx([minutes[0], minutes[-1]], abs=0.02)


def test_week_of_points_and_videos_keeps_dom_and_server_memory_bounded(tab, tmp_path, monkeypatch):
    clock = SimpleNamespace(now=0)
    mp4 = make_noise_video(60)
    monkeypatch.setattr(page, "time", SimpleNamespace(monotonic=lambda: clock.now))
    with run_dashboard(tmp_path) as (process, address):
        tab.goto(get_page_url(address, "main"))
        sink = make_visdom_sink(address, "main")
        memory = []
        for hour in range(1, 169):
            clock.now = 3600 * hour
            sink.add_episodes("train", [Episode(0, hour, 10, clock.now, False, False, ())] * 6000, 0)
            sink.add_video(Video(0, hour, hour, mp4))
            sink.flush(60_000 * hour)
            if hour % 4 == 0:  # Without waiting, the client would send only the last state.
                wait_until(lambda hour=hour: get_last_step(address) == 60_000 * hour)
                memory.append(sum(map(get_resident_bytes, get_descendants(process.pid))))
        sink.close()
        tab.get_by_text("episode 168, return 168").wait_for()
        wait_until(lambda: get_traces(tab, "episode return", "x")[0][-1] == 60_000 * 168)
        wait_for_playing(tab.locator("video"))
        assert tab.locator("video").get_attribute("src").startswith("blob:")  # Chromium would keep every data URL
        assert max(memory) - memory[5] < 20 * len(mp4)
        assert tab.locator("*").count() < 4000
        plot = locate_pane(tab, "episode return")
        expected_size = drag_corner(tab, plot, 100, 60)
        wait_until(lambda: get_size(plot) == expected_size)


def get_last_step(address):
    curves = get_plot_points(address, "main", "Long: episode return")
    return curves and curves[0][0] and curves[0][0][-1]


def test_stored_event_log_is_sorted_and_tab_stays_responsive(server, tab):
    stored = Path(__file__).parents[1] / "stored" / "before-timelines" / "events.log"
    tab.goto(get_page_url(server, "replayed old"))
    for endpoint, body in map(json.loads, stored.read_text().splitlines()):
        if "training episode 0" in body.get("opts", {}).get(
            "title", ""
        ):  # Until now, the video panes have had placeholders.
            wait_until(lambda: len(get_subjects(tab)) == 6)
            tab.wait_for_timeout(500)
        assert tab.request.post(f"{server}/{endpoint}", data=body | {"eid": "replayed old"}).ok
    curves = ["episode return", "episode length", "steps per second"]
    wait_until(lambda: get_subjects(tab) == ["training episode 4", "validation episode 4", *curves, "settings"])
    tab.get_by_title("Repack").click()  # This redraws the plots several times in a row.
    name, content = download_video(tab, "validation")
    assert name == "video.mp4"
    assert content[4:8] == b"ftyp"


def test_stock_visdom_server_shows_videos_and_curves(tab, tmp_path, server):
    port = find_free_port()
    code = f"""if True:
        import importlib.metadata, pathlib, visdom.server.app, visdom.server.run_server
        from envfactory.recording.dashboard.assets import prepare_static_directory
        package, version = pathlib.Path(visdom.__file__).parent, importlib.metadata.version("visdom")
        static_directory = prepare_static_directory(package, version)  # This replaces Visdom's download.
        visdom.server.app.tornado_settings["static_path"] = static_directory
        visdom.server.run_server.start_server({port}, base_url="", env_path={str(tmp_path)!r}, bind_local=True)
    """
    output_options = {"stdout": subprocess.DEVNULL, "stderr": subprocess.DEVNULL}
    with subprocess.Popen([sys.executable, "-c", code], **output_options) as process, contextlib.ExitStack() as stack:
        stack.callback(process.kill)
        address = f"http://127.0.0.1:{port}"
        envs = stack.enter_context(
            vectorized(ColorFrameEnv, 0, num_envs=2, num_val_processes=1, visdom=True, visdom_port=port)
        )
        collect_rollout(envs, 10)
        wait_until(lambda: try_get_returns(address))
        tab.goto(get_page_url(address, "main"))
        wait_until(lambda: get_traces(tab, "episode return") == [[5, 10]] * 2)
        wait_for_playing(locate_pane(tab, ": validation").locator("video"))
        assert "episode 0, step 5, return 5" in locate_pane(tab, ": training").inner_text()
        plot = locate_pane(tab, "episode return")
        expected_size = drag_corner(tab, plot, -40, 90)
        take_steps(envs, 5)
        wait_until(lambda: get_traces(tab, "episode return") == [[5, 10, 15]] * 2)
        wait_until(lambda: get_size(plot) == expected_size)
        tab.goto("about:blank")


def try_get_returns(address):
    with contextlib.suppress(OSError):
        return get_plot_points(address, "main", "ColorFrameEnv: episode return")
