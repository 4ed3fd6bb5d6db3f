"""Plug-in simulators, tested with the `make_env` and the `make_batch` plug-in of examples/plugin_simulator.py."""

import shutil
import subprocess
import sys
from pathlib import Path

import gymnasium
import numpy as np
import pytest
from support import run_script, skip_if_missing

import envfactory
from envfactory import registry

EXAMPLE_PATH = Path(__file__).parents[1] / "examples" / "plugin_simulator.py"
PYPROJECT_TEXT = """
[project]
name = "walkers"
version = "1.0"

[project.entry-points."envfactory.simulators"]
Walk = "walkers:Named"
fast_walk = "walkers:FastWalk"
Atari = "walkers:Walk"
Absent = "no_such_module:Absent"
Wrong = "walkers:WalkEnv"
"""
NAMED_SIMULATOR_CODE = """

class Named(Walk):
    def make_env(self, rank):
        env = super().make_env(rank)
        env.simulator_name = self.name
        return env
"""


class Empty(envfactory.Simulator):
    @classmethod
    def scenarios(cls):
        return ["Room"]


@pytest.fixture(autouse=True)
def isolate_registry(monkeypatch):
    monkeypatch.setattr(registry, "_simulators", dict(registry._simulators))


@pytest.fixture(scope="module")
def plugin_environ(tmp_path_factory):
    """Install a package with entry points through pip, and return the environment variables that expose it."""
    source = tmp_path_factory.mktemp("source")
    target = tmp_path_factory.mktemp("site")
    (source / "pyproject.toml").write_text(PYPROJECT_TEXT)
    (source / "walkers.py").write_text(EXAMPLE_PATH.read_text() + NAMED_SIMULATOR_CODE)
    pip_arguments = ["install", "--no-index", "--no-deps", "--no-build-isolation", "--target", target, source]
    subprocess.run(
        [sys.executable, "-m", "pip", "--disable-pip-version-check", *pip_arguments], check=True, timeout=180
    )
    shutil.rmtree(source)
    return {"PYTHONPATH": str(target)}


def test_plugins_registered_in_a_script_work_in_workers(tmp_path):
    env_output, batch_output = run_script(tmp_path, EXAMPLE_PATH.read_text()).splitlines()
    assert env_output.startswith("Walk_Line conforms")
    assert batch_output == f"Fast{env_output}"


@skip_if_missing("pip", "setuptools")
def test_plugins_installed_as_entry_points_work_in_workers(tmp_path, plugin_environ):
    code = """
        import sys
        import envfactory

        envfactory.vectorized("Gym_CartPole-v1").close()
        assert "walkers" not in sys.modules
        for env_id in ("walk_line", "FastWalk_Line"):
            options = {"env_specific_kwargs": {"stride": 2}, "frame_stack": 2, "backend": "process", "num_workers": 2}
            with envfactory.vectorized(env_id, seed=0, num_envs=2, **options) as envs:
                envs.reset()
                obs, _, _, _, info = envs.step([0, 1])
                print(obs.shape, info["episode"]["r"].tolist())
                if env_id == "walk_line":
                    assert envs.get_attr("simulator_name") == ("Walk", "Walk")
    """
    assert run_script(tmp_path, code, plugin_environ).splitlines() == ["(2, 2, 1) [0.0, 1.0]"] * 2


@skip_if_missing("pip", "setuptools")
def test_invalid_entry_points_raise_import_error_and_do_not_affect_others(tmp_path, plugin_environ):
    code = """
        import pytest
        import envfactory

        env_ids = envfactory.list_scenarios()
        assert "Walk_Line" in env_ids and "Atari_Line" not in env_ids
        for env_id in [name for name in env_ids if name.endswith("_Line")]:
            envfactory.vectorized(env_id).close()
            print(env_id)
        with pytest.raises(ImportError, match="no_such_module"):
            envfactory.vectorized("Absent_Line")
        with pytest.raises(ImportError, match="walkers:WalkEnv.* subclass of envfactory.Simulator"):
            envfactory.vectorized("Wrong_Line")
    """
    assert len(run_script(tmp_path, code, plugin_environ).split()) == 2


def test_registered_path_is_imported_on_first_use():
    envfactory.register("Later", "no_such_module:Later")
    with pytest.raises(ImportError, match="no_such_module"):
        envfactory.list_scenarios("later")
    envfactory.register("Empty", f"{__name__}:Empty")
    assert envfactory.list_scenarios("empty") == ["Empty_Room"]


@pytest.mark.parametrize(
    ("simulator", "message"),
    [
        (f"{__name__}:Emty", "Emty, which cannot be loaded"),
        (envfactory.Simulator, "needs a @classmethod scenarios"),
        (type("Listed", (Empty,), {"scenarios": ["Room"]}), "needs a @classmethod scenarios"),
        (type("Undecorated", (Empty,), {"scenarios": lambda self: ["Room"]}), "needs a @classmethod scenarios"),
    ],
)
def test_invalid_plugin_raises_import_error_and_is_not_listed(simulator, message):
    registry._simulators.clear()
    envfactory.register("Faulty", simulator)
    envfactory.register("Empty", Empty)
    assert envfactory.list_scenarios() == ["Empty_Room"]
    with pytest.raises(ImportError, match=message):
        envfactory.vectorized("Faulty_Room")


def test_name_can_be_registered_again_only_for_the_same_class():
    envfactory.register("Empty", Empty)
    envfactory.register("Empty", Empty)
    with pytest.raises(ValueError, match="Did you mean Empty_Room"):
        envfactory.vectorized("Empty_Rom")
    with pytest.raises(ValueError, match="Atari is already registered for"):
        envfactory.register("atari", Empty)


@pytest.mark.parametrize(
    ("name", "simulator", "message"),
    [("my_sim", Empty, "only letters and digits"), ("", Empty, "only letters"), ("Mine", dict, "subclass")],
)
def test_invalid_registration_is_rejected(name, simulator, message):
    with pytest.raises((ValueError, TypeError), match=message):
        envfactory.register(name, simulator)


class IncompleteStateWrapper(gymnasium.Wrapper):
    def get_saved_state(self):
        return None

    def set_saved_state(self, state):
        self.unwrapped.state = np.zeros(4)


def test_check_simulator_detects_incomplete_state():
    with pytest.raises(AssertionError, match="a state must determine everything that follows"):
        envfactory.testing.check_simulator(lambda: IncompleteStateWrapper(gymnasium.make("CartPole-v1")))
