"""End-to-end tests of the dashboard's main features in Firefox."""

import contextlib
import shutil

import pytest
from dashboard_support import add_episodes, make_noise_video, make_visdom_sink, post_run, run_dashboard
from support import collect_rollout, skip_if_missing, wait_until
from video_support import ColorFrameEnv, find_free_port, needs_video, needs_visdom

from envfactory import vectorized
from envfactory.recording.dashboard import get_page_url
from envfactory.recording.sink import Video

pytestmark = [
    needs_visdom,
    needs_video,
    skip_if_missing("selenium", programs=["firefox-esr", "geckodriver"]),
    pytest.mark.usefixtures("short_post_intervals"),
]

PREFERENCES = {
    "app.normandy.enabled": False,
    "datareporting.healthreport.uploadEnabled": False,
    "datareporting.policy.dataSubmissionEnabled": False,
    "network.captive-portal-service.enabled": False,
    "network.connectivity-service.enabled": False,
    "network.dns.disabled": True,  # This stops all remaining background requests.
    "network.proxy.type": 0,
    "toolkit.telemetry.enabled": False,
}
CSS = "css selector"
FIND_PANE = """const pane = [...document.querySelectorAll(".window")]
    .find((pane) => pane.querySelector(".bar").textContent.includes(arguments[0]));"""


@pytest.fixture(scope="module")
def firefox():
    from selenium import webdriver

    options = webdriver.FirefoxOptions()
    options.binary_location = shutil.which("firefox-esr")
    options.add_argument("--headless")
    for name, value in PREFERENCES.items():
        options.set_preference(name, value)
    # With an explicit driver, Selenium downloads nothing and sends no usage statistics.
    with webdriver.Firefox(options, webdriver.FirefoxService(shutil.which("geckodriver"))) as driver:
        driver.set_window_size(1300, 1400)
        yield driver


def get_traces(firefox, title, field="y"):
    script = f"{FIND_PANE} return pane?.querySelector('.js-plotly-plot')?.data?.map((trace) => trace.{field}) ?? []"
    return firefox.execute_script(script, title)


def get_legend(firefox, title):
    script = f"{FIND_PANE} return [...pane?.querySelectorAll('.legendtext') ?? []].map((text) => text.textContent)"
    return firefox.execute_script(script, title)


def count_panes(firefox):
    return len(firefox.find_elements(CSS, ".window"))


def test_comparison_names_runs_averages_seeds_and_enables_button_after_back(server, firefox):
    names = [f"firefox_learning_rate_0.0003_seed{seed}" for seed in (1, 2)]
    with vectorized(ColorFrameEnv, visdom=True, visdom_server=server, visdom_name="firefox", vis_interval=0) as envs:
        collect_rollout(envs, 5)
    for seed, name in enumerate(names, 1):
        post_run(server, name, [seed, 10 * seed], seed=seed)
    firefox.get(server)
    check_boxes = "for (const name of arguments[0]) document.querySelector(`input[value='${name}']`).click()"
    firefox.execute_script(check_boxes, ["firefox", *names])
    firefox.find_element(CSS, "#compare").click()
    expected = ["firefox_learning_rate_0.0003_seed*, mean ± SD of 2 seeds", *names]
    wait_until(lambda: [text.partition(":")[0] for text in get_legend(firefox, "Long: episode return")] == expected)
    assert get_traces(firefox, "Long: episode return")[-1] == [1.5, 15]
    wait_until(lambda: get_traces(firefox, "ColorFrameEnv: episode return") == [[5]])
    firefox.back()
    wait_until(lambda: len(firefox.find_elements(CSS, "input:checked, #compare:enabled")) == 4)


def test_restart_keeps_colors_and_undo_close_restores_plot(firefox, tmp_path):
    port = find_free_port()
    with contextlib.ExitStack() as stack:
        with run_dashboard(tmp_path, port=port) as (_, address):
            post_run(address, "main")
            sink = stack.enter_context(contextlib.closing(make_visdom_sink(address, "main")))
            add_episodes(sink, [2])
            firefox.get(get_page_url(address, "main"))
            wait_until(lambda: get_traces(firefox, "episode return") == [[1], [2]] and count_panes(firefox) == 7)
            colors = get_traces(firefox, "episode return", "line.color")
        wait_until(lambda: firefox.find_elements(CSS, ".navbar-form .btn-danger"))
        stack.enter_context(run_dashboard(tmp_path, port=port))
        wait_until(
            lambda: get_traces(firefox, "episode return", "line.color") == colors[1:] and count_panes(firefox) == 5
        )
        sink.close()
        firefox.execute_script(f"{FIND_PANE} pane.querySelector('[title=close]').click()", "episode return")
        wait_until(lambda: count_panes(firefox) == 4 and firefox.find_elements(CSS, "[title='Undo Close']:enabled"))
        firefox.find_element(CSS, "[title='Undo Close']").click()
        wait_until(lambda: get_traces(firefox, "episode return") == [[2]])
        firefox.get("about:blank")


def test_live_video_plays_and_stays_in_full_screen(server, firefox):
    def evaluate(expression):
        return firefox.execute_script(f"const video = document.querySelector('video'); return video && {expression}")

    with contextlib.closing(make_visdom_sink(server, "firefox video")) as sink:
        add_episodes(sink, [1])
        firefox.get(get_page_url(server, "firefox video"))
        wait_until(lambda: get_traces(firefox, "episode return") == [[1]])
        sink.add_video(Video(0, 1, 1, make_noise_video(3)))
        wait_until(lambda: evaluate("video.currentTime > 0"))
        evaluate("addEventListener('click', () => video.requestFullscreen(), { once: true })")
        firefox.find_element(CSS, ".navbar-form input.form-control").click()  # Full screen needs a user gesture.
        wait_until(lambda: evaluate("document.fullscreenElement === video"))
        source = evaluate("video.src")
        sink.add_video(Video(0, 2, 2, make_noise_video(4)))
        wait_until(lambda: evaluate(f"video.src !== '{source}' && video.currentTime > 0"))
        assert evaluate("document.fullscreenElement === video")
        firefox.get("about:blank")
