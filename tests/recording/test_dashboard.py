"""Tests of `envfactory dashboard`."""

import signal
import socket
import sys
from pathlib import Path

import pytest
from dashboard_support import find_panes, get_caption, run_dashboard
from process_support import get_descendants, get_listening_addresses, have_exited
from support import collect_rollout, run_script, wait_until
from video_support import ColorFrameEnv, find_free_port, get_curves, get_panes, needs_video, needs_visdom

from envfactory import vectorized
from envfactory.cli import main
from envfactory.recording.dashboard import assets as visdom_assets


@needs_visdom
@pytest.mark.parametrize("signal_number", [signal.SIGINT, signal.SIGKILL])
def test_server_listens_on_loopback_and_leaves_no_process_or_file(tmp_path, signal_number):
    with run_dashboard(tmp_path) as (process, address):
        assert get_panes(address) == {}
        children = get_descendants(process.pid)
        assert [f"http://{host}:{port}" for host, port in get_listening_addresses(children)] == [address]
        assert "127.0.0.1" in address
        process.send_signal(signal_number)
        assert process.communicate(timeout=60) == ("", "")
        assert process.returncode == (0 if signal_number == signal.SIGINT else -signal_number)
        wait_until(lambda: have_exited(children))
    assert not list(tmp_path.iterdir())


@needs_visdom
def test_required_visdom_internals_exist(tmp_path):
    code = """
        import asyncio, inspect
        from visdom.server.build import download_scripts
        from envfactory.recording.dashboard.private import make_application

        async def get_static_path():
            return make_application(0, "custom", bool).settings["static_path"]

        print(asyncio.run(get_static_path()), "install_dir" in inspect.signature(download_scripts).parameters)
    """
    assert run_script(tmp_path, code) == "custom True\n"


@needs_visdom
def test_busy_port_is_an_error(capsys):
    with socket.create_server(("127.0.0.1", 0)) as listener:
        assert main(["dashboard", "--port", str(listener.getsockname()[1])]) == 1
    assert "it is in use" in capsys.readouterr().err


@needs_visdom
@needs_video
def test_dashboard_shows_finished_run(tmp_path):
    options = {"num_envs": 2, "num_val_processes": 1, "vis_interval": 2, "visdom_name": "my run [1]"}
    with vectorized(ColorFrameEnv, 4, log_dir=tmp_path / "runs", video_budget=None, **options) as envs:
        collect_rollout(envs, 20)
    with run_dashboard(tmp_path, "runs/") as (process, address):
        assert process.stdout.readline().endswith(f"{address}/env/my%20run%20%5B1%5D\n")
        panes = get_panes(address, "my run [1]")
    for split in ("training", "validation"):
        assert get_caption(panes, f"ColorFrameEnv: {split}") == "episode 2, step 15, return 15"
    curves = get_curves(panes, "ColorFrameEnv: episode return")
    assert [y for _, _, y in curves] == [[5, 10, 15, 20]] * 2
    assert curves[0][1] == [5, 10, 15, 20]
    assert "my run [1]" in find_panes(panes, "ColorFrameEnv: settings")[0]["content"]


@needs_visdom
def test_dashboard_separates_tasks_and_skips_invalid_files(tmp_path):
    for length in (2, 3):
        with vectorized(lambda n=length: ColorFrameEnv(length=n), 0, log_dir=tmp_path, vis_interval=None) as envs:
            collect_rollout(envs, 3)
    min(tmp_path.glob("main/*.json")).write_text('{"options": 5}')
    (tmp_path / "main" / "bad.monitor.csv").write_bytes(bytes(range(256)))
    (tmp_path / "main" / "monitor.csv").write_text('#{"t_start": 1.0, "env_id": "Taxi-v3"}\nr,l,t\n7,4,0.5\n')
    with run_dashboard(tmp_path, ".") as (process, address):
        panes = get_panes(address)
        errors = process.stderr.readline() + process.stderr.readline()
    plots = [[y for _, _, y in get_curves(panes, title)] for title in panes if title.endswith("episode return")]
    assert sorted(plots) == [[[2]], [[3]], [[7]]]
    assert "bad.monitor.csv" in errors
    assert ".json is not" in errors


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [(["."], "no episode logs"), (["absent"], "not a directory"), (["--port", "70000"], "65,535")],
)
def test_invalid_arguments_are_reported(tmp_path, monkeypatch, capsys, arguments, cause):
    monkeypatch.chdir(tmp_path)
    assert main(["dashboard", *arguments]) == 1
    assert cause in capsys.readouterr().err


@pytest.mark.skipif(sys.version_info >= (3, 12), reason="needs Python 3.11")
def test_python_3_11_error_names_required_version(capsys):
    assert main(["dashboard"]) == 1
    assert "Python 3.12" in capsys.readouterr().err


@pytest.fixture
def empty_cache(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    return tmp_path / "cache" / "envfactory"


@needs_visdom
def test_assets_are_fetched_with_npm_once(empty_cache, monkeypatch):
    import visdom

    monkeypatch.setattr(visdom_assets, "_fetch_with_visdom", None)
    package = Path(visdom.__file__).parent
    installed = sorted((package / "static").rglob("*"))
    static = visdom_assets.prepare_static_directory(package, "test")
    assert list(empty_cache.iterdir()) == [static]
    assert sorted((package / "static").rglob("*")) == installed
    assert b"plotly.js v3.7.0" in (static / "js" / "plotly-plotly.min.js").read_bytes()
    monkeypatch.setattr(visdom_assets, "_fetch_with_npm", None)
    assert visdom_assets.prepare_static_directory(package, "test") == static


@needs_visdom
def test_failed_asset_download_gives_hint_and_caches_nothing(empty_cache, monkeypatch, capsys):
    monkeypatch.setenv("PATH", str(empty_cache))
    for name in ("https_proxy", "HTTPS_PROXY"):  # Visdom's downloader runs, and fails at the closed port.
        monkeypatch.setenv(name, f"http://127.0.0.1:{find_free_port()}")
    for name in ("no_proxy", "NO_PROXY"):
        monkeypatch.delenv(name, raising=False)
    assert main(["dashboard", "--port", "0"]) == 1
    error = capsys.readouterr().err
    assert "Visdom's download failed" in error
    assert "Install npm" in error
    assert not list(empty_cache.iterdir())
