"""Tests of `envfactory list`, `run` and `check`, and of the setup scripts."""

import json
import os
import pty
import re
import signal
import subprocess
import sys
import termios
import tomllib
from pathlib import Path

import pytest
from packaging.requirements import Requirement
from packaging.utils import canonicalize_name
from support import read_log_rows, run_script, skip_if_missing

import envfactory
from envfactory.cli import COMMANDS, main
from envfactory.core.errors import OptionError

ROOT = Path(__file__).parents[2]
CLI_COMMAND = [sys.executable, "-m", "envfactory"]


@pytest.fixture
def run_cli(capsys):
    def run_command(command_line, *extra_arguments, exit_code=0):
        assert main([*command_line.split(), *map(str, extra_arguments)]) == exit_code
        captured = capsys.readouterr()
        return captured.out + (captured.err if exit_code else "")

    return run_command


@pytest.mark.parametrize("name", COMMANDS)
def test_help_explains_every_argument(name, capsys):
    with pytest.raises(SystemExit, match="0"):
        main([name, "--help"])
    entries = re.split(r"\n(?=  -)", capsys.readouterr().out)[1:]
    assert entries
    assert all(re.search(r"\S\s{2,}\w", entry.split("\n\n")[0]) for entry in entries)


def test_help_imports_no_heavy_modules(tmp_path):
    code = """
        import contextlib, sys
        from envfactory.cli import main

        with contextlib.suppress(SystemExit):
            main(["--help"])
        heavy = {"envpool", "mujoco", "dm_control", "vizdoom", "ale_py", "cv2", "av", "visdom", "matplotlib", "ray"}
        assert not heavy & set(sys.modules), heavy & set(sys.modules)
    """
    assert "check" in run_script(tmp_path, code)


@skip_if_missing("envpool", "dm_control")
def test_list_prints_simulators_ids_and_suggestions(run_cli):
    assert re.search(r"^Atari +\d+ scenarios", run_cli("list"), re.MULTILINE)
    assert "Atari_Pong" in run_cli("list atari").splitlines()
    assert "dm_cheetah.run" in run_cli("list dm_control").splitlines()
    assert "Did you mean Atari_Pong" in run_cli("list Atari_Pnog", exit_code=1)
    assert "Did you mean Atari" in run_cli("list Atary", exit_code=1)


@skip_if_missing("envpool", "dm_control")
def test_list_finds_the_ids_that_contain_a_word(run_cli):
    matches = run_cli("list CHEETAH").splitlines()
    assert {"dm_cheetah.run", "Gym_HalfCheetah-v5", "Mujoco_HalfCheetah-v5"} <= set(matches)
    assert all("cheetah" in env_id.lower() for env_id in matches)
    assert sorted(run_cli("list dm_hopper").splitlines()) == ["dm_hopper.hop", "dm_hopper.stand"]
    assert "Discrete(2)" in run_cli("list cartpole-v1")
    assert "No simulator or ID has 'qqqq'" in run_cli("list qqqq", exit_code=1)


def test_errors_name_the_flag_for_settings(run_cli, monkeypatch):
    class MissingSettings(envfactory.Simulator):
        scenarios = classmethod(lambda cls: ["Task"])

        def resolve_settings(self, overrides):
            raise OptionError("MissingSettings_Task needs env_specific_kwargs={'scenes_dir': ..., 'hard': True}.")

    monkeypatch.setattr(envfactory.registry, "_simulators", {"MissingSettings": MissingSettings})
    output_text = run_cli("list MissingSettings_Task", exit_code=1)
    assert "scenes_dir" in output_text
    assert "env_specific_kwargs is --set KEY=VALUE" in output_text
    monkeypatch.undo()
    assert "Unknown key 'gravity' in env_specific_kwargs of" in run_cli("run CartPole-v1 --set gravity=3", exit_code=1)


def test_version_matches_pyproject(capsys):
    with pytest.raises(SystemExit, match="0"):
        main(["--version"])
    version = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["version"]
    assert capsys.readouterr().out == f"envfactory {version}\n"


@skip_if_missing("tensorboard")
def test_run_reports_multiple_ids_separately(run_cli, tmp_path):
    command_line = (
        "run FrozenLake-v1,FrozenLake-v1, frozenlake-v1 --steps 900 --backend inline --log-info prob --tensorboard"
    )
    output_text = run_cli(f"{command_line} --vis-interval 0 --log-dir", tmp_path)
    rows = read_log_rows(tmp_path)
    assert "9 envs" in output_text
    assert all(0 < row["prob"] <= 1 for row in rows)
    assert list(tmp_path.rglob("events.out.*"))
    for task in ("FrozenLake-v1", "frozenlake-v1"):
        assert f"{task}, episodes: {sum(row['task'] == task for row in rows)}," in output_text


@skip_if_missing("dm_control")
def test_list_describes_a_scenario(run_cli):
    output_text = " ".join(run_cli("list dm_cheetah.run --set time_limit=3").split())
    for fragment in ["action Box(-1, 1, (6,), float32)", "velocity Box(-inf, inf, (9,), float32)", "time_limit 3"]:
        assert fragment in output_text
    assert "rgb Box(0, 255, (240, 320, 3), uint8)" in output_text


def test_run_summarizes_what_it_logged(run_cli, tmp_path):
    output_text = run_cli("run CartPole-v1 -n 4 --num-val 1 --steps 800 --seed 5 --vis-interval 0 --log-dir", tmp_path)
    assert "(800 in " in output_text
    assert str(tmp_path / "main") in output_text
    for label, split in [("training", "train"), ("validation", "val")]:
        returns = [row["r"] for row in read_log_rows(tmp_path, split)]
        assert re.search(
            rf"{label} +episodes: {len(returns)},.* return: {sum(returns) / len(returns):.2f}", output_text
        )


@skip_if_missing("dm_control")
def test_run_forwards_its_options(run_cli, tmp_path):
    command_line = (
        "run dm_cheetah.run -n 1 --steps 2 --sensors rgb,velocity --size 20x30 --fast --repeat 4 --frame-stack 3"
    )
    output_text = run_cli(
        f"{command_line} --set visualize_reward=false --vis-interval 0 --name custom --log-dir", tmp_path
    )
    options = json.loads(next(tmp_path.glob("custom/*.json")).read_text())["options"]
    assert options["sensors"]["rgb"] == {"size": [20, 30], "camera": None, "fast": True}
    assert options["sensors"]["velocity"]["size"] is None
    assert (options["addl_repeat_count"], options["frame_stack"]) == (3, 3)
    assert options["env_specific_kwargs"] == {"visualize_reward": False}
    assert "no episode has ended" in output_text


@pytest.mark.parametrize(
    ("command_line", "message"),
    [
        ("run CartPol-v1", "Did you mean Gym_CartPole-v1"),
        ("run CartPole-v1 --steps 0", "--steps must be at least 1"),
        ("run CartPole-v1 --seconds nan", "--seconds must be"),
        ("run CartPole-v1 --repeat 0", "--repeat must be at least 1"),
        ("run CartPole-v1 --size 84", "Add --sensors rgb"),
        ("run CartPole-v1 --set gravity=3", "Unknown key 'gravity'"),
        ("run CartPole-v1 --visdom-port 9000", "Add --visdom"),
        ("run CartPole-v1 --vis-interval 2", "Add --log-dir"),
        ("run CartPole-v1 --tensorboard", "Add --log-dir"),
        ("check rendrer", "Did you mean renderer"),
    ],
)
def test_invalid_arguments_print_a_one_line_error(run_cli, command_line, message):
    output_text = run_cli(command_line, exit_code=1)
    assert message in output_text
    assert len(output_text.splitlines()) == 1


def test_run_shows_a_bar_on_a_terminal_and_a_summary_after_ctrl_c():
    master_fd, slave_fd = pty.openpty()
    termios.tcsetwinsize(slave_fd, (24, 80))
    command_line = [*CLI_COMMAND, "run", "CartPole-v1", "--seconds", "200", "--backend", "inline"]
    with subprocess.Popen(command_line, stdout=subprocess.PIPE, stderr=slave_fd, text=True) as process:
        os.close(slave_fd)
        try:
            terminal_output = b""
            while b"steps/s" not in terminal_output:
                terminal_output += os.read(master_fd, 1000)
            process.send_signal(signal.SIGINT)
            output = process.communicate(timeout=60)[0]
        finally:
            process.kill()
            os.close(master_fd)
    assert process.returncode == 130
    assert "mean return" in output


@skip_if_missing("mujoco")
def test_check_reports_renderer_or_install_hint(run_cli, monkeypatch, tmp_path):
    monkeypatch.delenv("MUJOCO_GL", raising=False)
    output_text = run_cli("check renderer")
    assert re.search(r"Usable: \d+ of \d+ cores", output_text)
    assert re.search(r"renderer +ok +\w+: \w", output_text)
    if sys.platform == "linux":
        monkeypatch.setenv("__EGL_VENDOR_LIBRARY_DIRS", str(tmp_path))
        assert re.fullmatch(
            r"renderer +MISSING .*apt-get install libegl1.*\n", run_cli("check -q renderer", exit_code=1)
        )


@pytest.mark.parametrize(
    ("module_source", "message"),
    [("raise ImportError('gone')", 'pip install ".[doom]"'), ("import os; os.kill(os.getpid(), 9)", "signal 9")],
)
def test_check_reports_a_broken_simulator(run_cli, monkeypatch, tmp_path, module_source, message):
    (tmp_path / "vizdoom.py").write_text(module_source)
    monkeypatch.setenv("PYTHONPATH", str(tmp_path))
    assert message in run_cli("check doom", exit_code=1)


def test_smoke_script_fails_when_a_simulator_does(tmp_path):
    (tmp_path / "vizdoom.py").write_text("raise ImportError('gone')")
    result = subprocess.run(
        [sys.executable, ROOT / "scripts" / "smoke.py", "gym", "Doom"],
        env=os.environ | {"PYTHONPATH": str(tmp_path)},
        capture_output=True,
        text=True,
    )
    assert result.returncode == 1
    assert re.search(r"Gym_CartPole-v1 .* ok: \d+ episodes\nDoom_\w+ .* FAILED: .*\[doom\]", result.stdout)


def test_setup_skips_broken_python_on_path(tmp_path):
    version = "{}.{}".format(*sys.version_info)
    (tmp_path / "bin").mkdir()
    (tmp_path / "bin" / f"python{version}").write_text("#!/bin/sh\nexit 127\n")
    (tmp_path / "bin" / f"python{version}").chmod(0o755)
    pyenv_python = tmp_path / "my pyenv" / "versions" / f"{version}.1" / "bin" / "python"
    pyenv_python.parent.mkdir(parents=True)
    pyenv_python.symlink_to(Path(sys.executable).resolve())

    def find_python(versions):
        env = {"PATH": str(tmp_path / "bin"), "PYENV_ROOT": str(tmp_path / "my pyenv")}
        command_line = ["/bin/sh", "-c", f". scripts/venv.sh; find_python {versions}"]
        return subprocess.run(command_line, cwd=ROOT, env=env, capture_output=True, text=True)

    assert find_python(f"3.99 {version}").stdout == f"{pyenv_python}\n"
    result = find_python("3.99")
    assert result.returncode == 1
    assert "uv python install" in result.stderr


@pytest.mark.parametrize("version", ["3.11", "3.12", "3.13"])
def test_pinned_versions_satisfy_project_requirements(version):
    """When this fails, run scripts/pin."""

    def parse_applicable_requirements(lines):
        python = {"python_version": version, "python_full_version": f"{version}.0"}
        return [
            requirement
            for requirement in map(Requirement, lines)
            if not requirement.marker or requirement.marker.evaluate(python)
        ]

    lines = [
        requirement_line
        for requirement_line in (ROOT / "requirements" / "dev.txt").read_text().splitlines()
        if requirement_line[0] != "#"
    ]
    pins = {pin.name: str(pin.specifier).removeprefix("==") for pin in parse_applicable_requirements(lines)}
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    del project["optional-dependencies"]["warp"]  # It needs PyTorch, so trainers.txt pins it.
    for group in (project["dependencies"], *project["optional-dependencies"].values()):
        for requirement in parse_applicable_requirements(
            entry for entry in group if not entry.startswith("envfactory")
        ):
            assert pins[canonicalize_name(requirement.name)] in requirement.specifier
