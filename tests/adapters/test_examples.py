"""Short runs of the training examples, in this process to avoid importing PyTorch again."""

import os
import re
import runpy
import signal
import socket
import sys
import textwrap
from pathlib import Path

import pytest
import torch
from support import read_log_rows, run_script, skip_if_missing

EXAMPLES = Path(__file__).parents[2] / "examples"


@pytest.fixture(autouse=True)
def restore_sigterm_handler():
    handler = signal.getsignal(signal.SIGTERM)
    yield
    signal.signal(signal.SIGTERM, handler)


@pytest.fixture
def run_example(tmp_path, monkeypatch, capsys):
    def run_example(example, *arguments):
        monkeypatch.setattr(sys, "argv", [example, "--steps", "1024", "--log-dir", str(tmp_path), *arguments])
        runpy.run_path(str(EXAMPLES / example), run_name="__main__")
        assert " return " in capsys.readouterr().out
        assert 512 < sum(row["l"] for row in read_log_rows(tmp_path)) <= 1100

    return run_example


@pytest.mark.parametrize("env_id", ["Gym_CartPole-v1", "Mujoco_InvertedPendulum"])
def test_ppo_trains_when_dashboard_is_unreachable(run_example, env_id):
    with socket.socket() as unused_socket:  # Bound but not listening, so every connection fails.
        unused_socket.bind(("127.0.0.1", 0))
        run_example("ppo.py", "--env", env_id, "--visdom-server", f"127.0.0.1:{unused_socket.getsockname()[1]}")


def test_ppo_resumes_exactly_after_sigterm(tmp_path, monkeypatch):
    def run_ppo(log_dir):
        monkeypatch.setattr(sys, "argv", ["ppo.py", "--steps", "3072", "--no-visdom", "--log-dir", str(log_dir)])
        weights = runpy.run_path(str(EXAMPLES / "ppo.py"), run_name="__main__")["agent"].state_dict()
        episodes = [(row["rank"], row["r"]) for split in ("train", "val") for row in read_log_rows(log_dir, split)]
        return episodes, {name: tensor.tolist() for name, tensor in weights.items()}

    def send_sigterm_and_randperm(*arguments, original_randperm=torch.randperm, **options):
        os.kill(os.getpid(), signal.SIGTERM)
        return original_randperm(*arguments, **options)

    with monkeypatch.context() as patch, pytest.raises(SystemExit, match="Stopped at step 1024"):
        patch.setattr(torch, "randperm", send_sigterm_and_randperm)
        run_ppo(tmp_path / "stopped")
    assert run_ppo(tmp_path / "stopped") == run_ppo(tmp_path / "uninterrupted")
    assert [path.suffix for path in tmp_path.glob("stopped/*/*.*")] == [".json"]


@skip_if_missing("mujoco", "av")
def test_custom_robot_trains_actor_without_critic_fields(tmp_path, monkeypatch, capsys):
    monkeypatch.syspath_prepend(EXAMPLES)  # The example imports ppo.py.
    monkeypatch.setattr(sys, "argv", ["custom_robot.py", "--steps", "4096", "--log-dir", str(tmp_path)])
    agent = runpy.run_path(str(EXAMPLES / "custom_robot.py"), run_name="__main__")["agent"]
    assert "Mean distance" in capsys.readouterr().out
    assert agent.actor[0].in_features < agent.critic[0].in_features
    assert len(read_log_rows(tmp_path, "val")) == 8
    assert len((EXAMPLES / "custom_robot.py").read_text().splitlines()) < 100


@pytest.mark.parametrize("example", ["sb3_ppo.py", "tianshou_dqn.py", "torchrl_ppo.py"])
def test_trainer_example_runs(run_example, example):
    run_example(example)


def test_module_level_network_has_main_process_weights_in_workers(tmp_path):
    task = """
        import torch, toys
        NETWORK = torch.nn.Linear(2, 1, bias=False).requires_grad_(False)
        WEIGHTS = list(NETWORK.parameters())
        class Task(toys.Counter):
            def double_weights(self):
                WEIGHTS[0].mul_(2)
                return NETWORK(torch.ones(2)).item()
    """
    (tmp_path / "task.py").write_text(textwrap.dedent(task))
    code = """
        import envfactory, task
        task.NETWORK.weight.fill_(3)
        with envfactory.vectorized(task.Task, backend="process") as envs:
            print(*envs.call("double_weights"))
    """
    assert run_script(tmp_path, code) == "12.0\n"


@skip_if_missing("mujoco_warp")
def test_ppo_trains_with_warp_and_evaluates_on_both_engines(tmp_path, monkeypatch, capsys):
    arguments = ["--engine", "warp", "--device", "cpu", "--env", "Gym_InvertedPendulum-v5", "--num-envs", "32"]
    arguments += ["--steps", "16384", "--log-dir", str(tmp_path), "--no-visdom"]
    monkeypatch.setattr(sys, "argv", ["ppo.py", *arguments])
    runpy.run_path(str(EXAMPLES / "ppo.py"), run_name="__main__")
    warp_return, mujoco_return = map(float, re.findall(r" return ([\d.]+)", capsys.readouterr().out))
    assert warp_return > 20  # A random policy gets about 6.
    assert mujoco_return == pytest.approx(warp_return, rel=0.5)
