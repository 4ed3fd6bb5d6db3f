"""Tests of `envfactory bench gpu` on Warp's CPU device, and of `envfactory check gpu`. None asserts a speed."""

import json
import re
import sys
from pathlib import Path
from types import SimpleNamespace

import mujoco
import numpy as np
import pytest
import torch

from envfactory.bench import gpu, gpu_steppers
from envfactory.bench.gpu_bare import BarePhysics, mjw, wp
from envfactory.cli import check, main


def test_bench_measures_the_other_steppers_if_a_peer_is_missing_or_fails(monkeypatch, tmp_path, capsys):
    (tmp_path / "mujoco_playground.py").write_text("raise ImportError('not installed')")
    (tmp_path / "mjlab.py").write_text("raise RuntimeError('injected fault')")
    monkeypatch.setenv("PYTHONPATH", str(tmp_path))
    arguments = ["--device", "cpu", "--num-envs", "2", "--rounds", "1", "--seconds", "0.02", "--out", str(tmp_path)]
    selection = ["--only", "cartpole-euler", "--peers", "bare", "mjlab", "Playground jax"]
    assert main(["bench", "gpu", *arguments, *selection]) == 1
    (result,) = json.loads((tmp_path / "gpu.json").read_text())["results"]
    assert result["ratios"] == {"bare": result["rates"]["envfactory"][0] / result["rates"]["bare"][0]}
    assert result["episode_ratio"] > 0
    output = capsys.readouterr().out
    assert re.search(r"Playground jax +not run: .*not installed\n", output)
    assert re.search(r"mjlab +FAILED: .*injected fault", output, re.DOTALL)
    assert f"| {result['ratios']['bare']:.2f} " in (tmp_path / "gpu.md").read_text()


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("--only pixel", "Did you mean pixels"),
        ("--peers mjlabs", "Did you mean mjlab"),
        ("--mjlab-python /missing/python", "does not exist"),
    ],
)
def test_bench_rejects_unknown_names(arguments, message, capsys):
    assert main(["bench", "gpu", "--device", "cpu", *arguments.split()]) == 1
    assert message in capsys.readouterr().err


def test_bare_physics_follows_mujoco_and_grows_its_buffers_at_a_reset():
    python = Path(sys.executable)
    stepper = gpu.make_workloads("cpu", python, python)["cartpole-euler"].steppers[gpu.BARE]
    options = {name: value for name, value in stepper.keywords.items() if name != "device"}
    task = gpu_steppers.load_task_physics(**options)._replace(substep_count=3)
    actions = gpu_steppers.sample_actions(2, task.model.nu)
    expected = mujoco.MjData(task.model)
    expected.qpos[:] = task.initial_qpos[1]
    expected.qvel[:] = task.initial_qvel[1]
    with wp.ScopedDevice("cpu"):
        physics = BarePhysics(task, actions, episode_length=10, image_size=None, deterministic=True)
        for batch in actions[:9]:
            physics.step()
            expected.ctrl[:] = batch[1]
            mujoco.mj_step(task.model, expected, task.substep_count)
        np.testing.assert_allclose(physics.data.qpos.numpy()[1], expected.qpos, atol=1e-5)
        contact_capacity = physics.data.naconmax
        physics.data.overflow.fill_(int(mjw.OverflowType.NARROWPHASE))
        physics.step()
        assert physics.data.naconmax == 2 * contact_capacity
        np.testing.assert_allclose(physics.data.qpos.numpy(), task.initial_qpos[:2], atol=1e-7)


def test_check_gives_the_reason_why_no_gpu_can_be_used(monkeypatch, capsys):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    assert main(["check", "-q", "gpu"]) == 1
    assert re.fullmatch(r"gpu +MISSING .* because (no NVIDIA driver|Warp finds no GPU).*\n", capsys.readouterr().out)


def test_check_reports_each_gpu_and_the_versions(monkeypatch, capsys):
    gpus = [SimpleNamespace(alias=f"cuda:{index}", name="Test GPU", total_memory=8 * 10**9) for index in range(2)]
    monkeypatch.setattr("envfactory.tasks.warp.device.resolve_device", str)
    monkeypatch.setattr(wp, "get_cuda_devices", lambda: gpus)
    monkeypatch.setattr(wp, "get_cuda_driver_version", lambda: (13, 0))
    check.probe_component("gpu", "")
    assert capsys.readouterr().out == (
        "cuda:0 Test GPU, 8.0 GB; cuda:1 Test GPU, 8.0 GB; driver for CUDA 13.0; "
        f"Warp {wp.__version__}, MuJoCo Warp {mjw.__version__}, PyTorch {torch.__version__}\n"
    )
