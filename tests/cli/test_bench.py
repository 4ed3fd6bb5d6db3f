"""Tests of the output of `envfactory bench`. They make no assertion about speed."""

import inspect
import json

import numpy as np
import pytest
from support import skip_if_missing
from video_support import needs_visdom

import envfactory
from envfactory.bench import custom_task, option_overhead
from envfactory.bench.envs import make_half_cheetah
from envfactory.bench.workloads import SUITES, select_workloads
from envfactory.cli import main


@skip_if_missing("matplotlib")
def test_bench_writes_table_json_and_chart(tmp_path, capsys):
    arguments = ["--rounds", "3", "--seconds", "0.02", "--num-envs", "2", "--peers", "Sync", "Async", "ceiling"]
    assert main(["bench", "cartpole", *arguments, "--out", str(tmp_path)]) == 0
    (result,) = json.loads((tmp_path / "bench.json").read_text())["results"]
    assert list(result["ratios"]) == ["Sync", "Async", "ceiling", "in step"]
    rates = result["rates"]
    assert result["ratios"]["Sync"] == sorted(a / b for a, b in zip(rates["envfactory"], rates["Sync"], strict=True))[1]
    assert f"{result['ratios']['Async']:.2f}" in capsys.readouterr().out
    assert (tmp_path / "bench.png").read_bytes().startswith(b"\x89PNG")


@skip_if_missing("matplotlib", "mujoco", "envpool")
def test_bench_reports_geometric_means_of_suites(tmp_path, capsys):
    arguments = ["--rounds", "1", "--seconds", "0.02", "--num-envs", "256", "--out", str(tmp_path)]
    assert main(["bench", "Gym_CartPole-v1", "Gym_InvertedPendulum-v5", *arguments]) == 0
    classic, mujoco = (result["ratios"] for result in json.loads((tmp_path / "bench.json").read_text())["results"])
    assert (list(classic), list(mujoco)) == (["envpool", "Gymnasium vector"], ["envpool", "physics"])
    last_line = capsys.readouterr().out.splitlines()[-1].replace(" ", "")
    assert last_line == f"|**allsuites**|||{(classic['envpool'] * mujoco['envpool']) ** 0.5:.2f}|||"


@skip_if_missing("envpool")
def test_envpool_has_every_task_of_the_suites():
    envpool_tasks = {
        workload.steppers["envpool"].keywords["task"] for suite in SUITES for workload in select_workloads(suite)
    }
    assert len(envpool_tasks) == 27
    assert {f"Envpool_{task}" for task in envpool_tasks} <= set(envfactory.list_scenarios("Envpool"))


@skip_if_missing("mujoco")
def test_custom_half_cheetah_matches_gymnasium():
    with envfactory.vectorized(custom_task.HalfCheetah, seed=0, num_envs=1) as envs, make_half_cheetah() as reference:
        assert envs.single_action_space == reference.action_space
        envs.reset()
        reference.reset()
        reference.unwrapped.set_state(envs.get_attr("data.qpos")[0], envs.get_attr("data.qvel")[0])
        envs.action_space.seed(0)
        for _ in range(100):
            actions = envs.action_space.sample()
            obs, reward, _, _, info = envs.step(actions)
            expected_obs, expected_reward, _, _, expected_info = reference.step(actions[0])
            np.testing.assert_array_equal(obs[0], expected_obs)
            assert reward[0] == pytest.approx(expected_reward, abs=1e-6)  # Gymnasium's control cost is float32.
            assert {key: info[key][0] for key in expected_info} == pytest.approx(expected_info, abs=1e-6)


@skip_if_missing("mujoco")
@pytest.mark.parametrize("name", ["custom-task", "custom-reward", "randomized", "randomized-hopper"])
def test_customized_workload_steps(name):
    (workload,) = select_workloads(name, [8])
    for stepper_name in ("envfactory", "stock"):
        with workload.steppers[stepper_name](8) as step:
            assert sum(step() for _ in range(60)) == 480


def test_custom_task_workload_omits_async_at_1024_envs():
    assert {workload.num_envs: list(workload.steppers) for workload in select_workloads("custom-task")} == {
        64: ["envfactory", "stock", "envpool", "Sync", "Async"],
        1024: ["envfactory", "stock", "envpool", "Sync"],
    }


def test_a_mistyped_workload_is_an_error(capsys):
    assert main(["bench", "cartpol"]) == 1
    assert "Did you mean cartpole" in capsys.readouterr().err


def run_wide_benchmark(capsys, *arguments):
    assert main(["bench", "--wide", "--num-envs", "4", "--rounds", "1", "--seconds", "0.01", *arguments]) == 0
    return [line.split(" | ") for line in capsys.readouterr().out.splitlines()[2:]]


@needs_visdom
@skip_if_missing("av", "pygame", "tensorboard")
def test_wide_lists_every_option_and_interface_slowest_first(capsys):
    names = {name for name in option_overhead.VARIANTS if not name.startswith("to_")}
    names -= {"backend=ray", "rescale_actions"}  # test_ray.py covers Ray, and CartPole's actions are discrete.
    rows = run_wide_benchmark(capsys, "CartPole-v1", "--only", *names)
    assert {row[1] for row in rows} == names
    speeds = [float(row[0][2:]) for row in rows]
    assert speeds == sorted(speeds)


def test_wide_covers_every_argument_that_affects_speed():
    arguments = set(inspect.signature(envfactory.vectorized).parameters) - {"seed", "num_processes", "num_envs"}
    missing = arguments - {name.partition("=")[0] for name in option_overhead.VARIANTS}
    missing -= {"engine", "device"}  # They need a GPU, and have workloads of their own.
    assert {name for name in missing if not name.startswith("visdom_")} == {"video_budget", "ray_options"}


def test_wide_measures_options_that_need_continuous_actions_or_infos(capsys):
    rows = run_wide_benchmark(capsys, "Pendulum-v1", "Taxi-v4", "--only", "rescale_actions", "log_info=max")
    expected = {("rescale_actions", "Pendulum-v1"), ("log_info=max", "Pendulum-v1"), ("log_info=max", "Taxi-v4")}
    assert {(row[1], row[2]) for row in rows} == expected


def test_wide_passes_settings_to_every_env(capsys):
    names = ["call_to_run", "env_ids", "env_specific_kwargs=fn"]
    assert (
        sorted(row[1] for row in run_wide_benchmark(capsys, "FrozenLake-v1", "--set", "map_name=8x8", "--only", *names))
        == names
    )
    assert main(["bench", "--wide", "FrozenLake-v1", "--set", "map=8x8", "--only", *names]) == 1
    assert "map_name" in capsys.readouterr().err
