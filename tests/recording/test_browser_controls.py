"""End-to-end tests of the dashboard's comparisons and controls, with Chromium and a running server."""

import contextlib
import json
import re

import pytest
from browser_support import forward_port, get_subjects, get_traces, locate_pane, wait_for_playing
from dashboard_support import add_episodes, get_panes_by_id, make_noise_video, make_visdom_sink, post_run, run_dashboard
from support import collect_rollout, skip_if_missing, wait_until
from video_support import ColorFrameEnv, find_free_port, get_panes, list_videos, needs_video, needs_visdom, take_steps

from envfactory import vectorized
from envfactory.recording.dashboard import get_page_url
from envfactory.recording.sink import Video

pytestmark = [
    needs_visdom,
    needs_video,
    skip_if_missing("playwright", programs=["chromium"]),
    pytest.mark.usefixtures("short_post_intervals"),
]


def test_comparison_names_long_pages_shows_every_task_and_enables_button_after_back(server, tab):
    page = "other task"
    names = [f"ppo_learning_rate_0.0003_clip_0.{index}" for index in (1, 2)]
    with vectorized(ColorFrameEnv, visdom=True, visdom_server=server, visdom_name=page, vis_interval=0) as envs:
        collect_rollout(envs, 5)
    for name in names:
        post_run(server, name)
    tab.goto(server)
    for name in (page, *names):
        tab.get_by_label(f"Compare {name}", exact=True).check()
    tab.get_by_role("button", name="Compare").click()
    wait_until(lambda: get_traces(tab, "ColorFrameEnv: episode return") == [[5]])
    legend = locate_pane(tab, "Long: episode return").locator(".legendtext")
    wait_until(lambda: [text.partition(":")[0] for text in legend.all_text_contents()] == names)
    assert get_subjects(tab) == ["episode return", "episode length", "steps per second"] * 2
    locate_pane(tab, "ColorFrameEnv: episode return").get_by_title("close").click()
    assert tab.locator("button[title=comment]:visible").count() == 0
    tab.go_back()
    wait_until(lambda: tab.locator("input:checked").count() == 3 and tab.locator("#compare").is_enabled())
    assert "ColorFrameEnv: episode return" in get_panes(server, page)


def test_legend_names_the_directories_that_differ(server, tab):
    tab.goto(get_page_url(server, "algorithms"))
    for algorithm in ("ppo", "dqn"):
        post_run(server, "algorithms", seed=7, log_dir=f"/runs/{algorithm}/seed7")
    legend = locate_pane(tab, "episode return").locator(".legendtext")
    wait_until(lambda: [text.partition(",")[0] for text in legend.all_text_contents()] == ["ppo/seed7", "dqn/seed7"])


def test_restart_removes_stale_panes_and_keeps_colors(tab, tmp_path):
    port = find_free_port()
    with contextlib.ExitStack() as stack:
        with run_dashboard(tmp_path, port=port) as (_, address):
            post_run(address, "main")
            sink = stack.enter_context(contextlib.closing(make_visdom_sink(address, "main")))
            add_episodes(sink, [2])
            tab.goto(get_page_url(address, "main"))
            wait_until(lambda: get_traces(tab, "episode return") == [[1], [2]] and len(get_subjects(tab)) == 7)
            colors = get_traces(tab, "episode return", "line.color")
        tab.get_by_role("button", name="offline").wait_for()
        stack.enter_context(run_dashboard(tmp_path, port=port))
        wait_until(lambda: get_traces(tab, "episode return") == [[2]] and len(get_subjects(tab)) == 5)
        wait_until(lambda: get_traces(tab, "episode return", "line.color") == colors[1:])
        assert colors[1] in locate_pane(tab, "settings").inner_html()
        sink.close()
        tab.goto("about:blank")


def test_undo_close_restores_plot_and_run_list_keeps_steps(server, tab):
    page = "undo"
    sink = make_visdom_sink(server, page)
    sink.flush(1)
    sink.flush(54_321)
    sink.close()
    tab.goto(get_page_url(server, page))
    wait_until(lambda: get_traces(tab, "per second") and len(get_subjects(tab)) == 5)
    expected = get_traces(tab, "per second")
    locate_pane(tab, "per second").get_by_title("close").click()
    wait_until(lambda: len(get_panes(server, page)) == 4)
    assert re.search(rf"{page}</a>((?!<tr>).)*<td>Long</td><td>54,321<", tab.request.get(server).text())
    tab.get_by_title("Undo Close").click()
    wait_until(lambda: get_traces(tab, "per second") == expected)


def test_download_of_deleted_video_shows_message(server, browser, tmp_path):
    options = {"visdom_name": "deleted", "log_dir": tmp_path, "vis_interval": 1, "video_budget": None}
    with vectorized(ColorFrameEnv, 0, visdom=True, visdom_server=server, **options) as envs:
        collect_rollout(envs, 10)
    with browser.new_page() as tab:  # The `tab` fixture would fail on the expected 404.
        tab.set_default_timeout(60_000)
        downloads = []
        tab.on("download", lambda download: downloads.append(download))
        tab.goto(get_page_url(server, "deleted"))
        tab.get_by_title("Select an episode").select_option(index=1)
        file = list_videos(tmp_path)[0]
        wait_for_playing(tab.locator(f"video[src$='{file.name}']"))
        file.unlink()
        locate_pane(tab, ": training").get_by_title("save").click()
        assert (
            tab.locator(".envfactory-alert").inner_text() == f"Cannot download {file.name}: the file no longer exists."
        )
        assert not downloads


def test_full_screen_continues_with_next_video(server, tab):
    with contextlib.closing(make_visdom_sink(server, "full screen")) as sink:
        add_episodes(sink, [1])
        sink.add_video(Video(0, 1, 1, make_noise_video(3)))
        tab.goto(get_page_url(server, "full screen"))
        wait_until(lambda: get_subjects(tab)[:1] == ["training"])
        sink.add_video(Video(0, 2, 2, make_noise_video(3)))  # This arrives after all messages of the page load.
        tab.get_by_text("episode 2, return 2").wait_for()
        video = tab.locator("video")
        wait_for_playing(video)
        video.evaluate("video => video.requestFullscreen()")
        source = video.get_attribute("src")
        sink.add_video(Video(0, 3, 3, make_noise_video(4)))
        wait_until(lambda: video.get_attribute("src") != source)
        wait_for_playing(video)
        assert video.evaluate("video => document.fullscreenElement === video")
        tab.evaluate("document.exitFullscreen()")
        tab.get_by_text("episode 3, return 3").wait_for()
        wait_for_playing(video)


def test_address_follows_selected_page(server, tab):
    for index in (1, 2):
        post_run(server, f"next é {index}", [index])
    tab.goto(get_page_url(server, "next é 1"))
    wait_until(lambda: get_traces(tab, "episode return") == [[1]])
    tab.get_by_title("Next Environment").click()
    tab.wait_for_url(get_page_url(server, "next é 2"))
    tab.reload()
    wait_until(lambda: get_traces(tab, "episode return") == [[2]])


def test_narrow_window_shows_all_controls_and_export_is_named_after_plot(server, tab):
    post_run(server, "narrow")
    tab.set_viewport_size({"width": 900, "height": 900})
    tab.goto(get_page_url(server, "narrow"))
    wait_until(lambda: get_traces(tab, "episode return") == [[1]])
    script = "controls => controls.map(control => control.getBoundingClientRect().right)"
    assert max(tab.locator(".navbar-form :is(button, input)").evaluate_all(script)) <= 900
    assert tab.get_by_title("Save All Environments").is_hidden()
    locate_pane(tab, "episode return").get_by_title("export", exact=True).click()
    with tab.expect_download() as download_info:
        tab.get_by_text("PNG").first.click()
    assert download_info.value.suggested_filename == "Long_episode_return.png"


def test_remaining_controls_take_effect(server, tab, tmp_path):
    post_run(server, "controls")
    tab.goto(get_page_url(server, "controls"))
    wait_until(lambda: len(get_subjects(tab)) == 5)
    dialog = tab.locator(".ReactModal__Content")
    tab.get_by_title("Manage Views").click()
    dialog.locator("input").fill("my view")
    dialog.get_by_role("button").first.click()
    tab.keyboard.press("Escape")
    tab.get_by_title("Manage Environments").click()
    dialog.get_by_label("Tag environment").select_option("controls")
    dialog.get_by_role("button", name="Add Tag").click()
    dialog.locator("input[type=text]").nth(1).fill("baseline")
    dialog.get_by_role("button", name="Update Tags").click()
    wait_until(lambda: "baseline" in tab.request.get(f"{server}/experiments/tags").text())
    dialog.get_by_label("Environment name").fill("forked")
    dialog.get_by_role("button", name="fork").click()
    wait_until(lambda: len(get_panes(server, "forked")) == 5)
    tab.goto(get_page_url(server, "controls"))
    tab.locator(".dropdown-menu a", has_text="my view").wait_for(state="attached")
    upload = tmp_path / "page.json"
    upload.write_text(json.dumps({"jsons": get_panes_by_id(server, "controls"), "reload": {}}))
    tab.locator("input[type=file]").set_input_files(upload)
    wait_until(lambda: "/env/uploaded_page" in tab.evaluate("location.pathname"))
    wait_until(lambda: get_traces(tab, "episode return") == [[1]])


def test_dashboard_works_through_forwarded_port(server, tab, tmp_path):
    options = {"visdom_name": "tunnel", "log_dir": tmp_path, "vis_interval": 1, "video_budget": None}
    with (
        forward_port(server) as address,
        vectorized(ColorFrameEnv, visdom=True, visdom_server=server, **options) as envs,
    ):
        request_urls = []
        tab.on("request", lambda request: request_urls.append(request.url))
        tab.on("websocket", lambda websocket: request_urls.append(websocket.url))
        collect_rollout(envs, 5)
        tab.goto(address)
        tab.get_by_role("link", name="tunnel").click()
        wait_until(lambda: get_traces(tab, "episode return") == [[5]])
        take_steps(envs, 5)
        wait_until(lambda: get_traces(tab, "episode return") == [[5, 10]])
        tab.get_by_title("Select an episode").select_option(label="episode 0, step 5, return 5")
        wait_for_playing(tab.locator("video[src$='episode000000.mp4']"))
        assert all(address.removeprefix("http://") in url for url in request_urls if not url.startswith("data:"))
        tab.goto("about:blank")


def test_invalid_restored_colors_are_rejected(server, tab):
    for body in ('{"run": "\\"><b>"}', '{"run": 1}', "[]", "{"):
        assert tab.request.post(f"{server}/envfactory/colors", data=body).status == 400


def test_seeds_are_drawn_as_mean_with_band_and_each_run_can_be_shown(server, tab):
    name = "<b>$ppo$"
    post_run(server, "seeds", [9, 9, 9], seed=1, log_dir="/runs/dqn/seed1")
    post_run(server, "seeds", [1, 2, 3], seed=1, log_dir=f"/runs/{name}/seed1")
    tab.goto(get_page_url(server, "seeds"))
    wait_until(lambda: get_traces(tab, "episode return") == [[9, 9, 9], [1, 2, 3]])
    plot = locate_pane(tab, "episode return")
    lines = plot.locator(".scatterlayer .js-line")
    with contextlib.closing(make_visdom_sink(server, "seeds", seed=2, log_dir=f"/runs/{name}/seed2")) as sink:
        add_episodes(sink, [3, 6])
        wait_until(lambda: get_traces(tab, "episode return")[-1] == [2, 4, 3] and lines.count() == 2)
        assert plot.locator(".legendtext").first.text_content() == f"{name}/seeds, mean ± SD of 2 seeds"
        assert plot.locator(".scatterlayer .js-fill").count() == 1
        plot.locator(".legend .traces", has_text=f"{name}/seed1").locator(".legendtoggle").click()
        wait_until(lambda: lines.count() == 3)
        add_episodes(sink, [7])
        wait_until(lambda: get_traces(tab, "episode return")[-1] == [2, 4, 5])
        assert lines.count() == 3


def test_comparison_averages_seeds_of_different_pages_and_keeps_legend_clicks(server, tab):
    post_run(server, "sac/seed1", [1, 2], seed=1)
    with contextlib.closing(make_visdom_sink(server, "sac/seed2", seed=2)) as sink:
        add_episodes(sink, [3])
        tab.goto(f"{server}/compare/sac_seed1+sac_seed2")
        wait_until(lambda: (get_traces(tab, "episode return") or [None])[-1] == [2, 2])
        plot = locate_pane(tab, "episode return")
        lines = plot.locator(".scatterlayer .js-line")
        plot.locator(".legend .traces", has_text="sac_seed1: ").locator(".legendtoggle").click()
        wait_until(lambda: lines.count() == 2)
        add_episodes(sink, [6])
        wait_until(lambda: get_traces(tab, "episode return")[-1] == [2, 4])
        assert lines.count() == 2
