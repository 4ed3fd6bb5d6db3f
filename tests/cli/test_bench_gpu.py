"""The parts of `envfactory bench gpu` and `envfactory check gpu` that need no PyTorch. See also tests/warp."""

import re

import numpy as np
import pytest
from support import skip_if_missing

import envfactory
from envfactory.bench.gpu_cartpole import PlaygroundCartpole
from envfactory.cli import check, main


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("gpu cartpole", "cannot be combined with cartpole"),
        ("gpu --busy --policy-ms 1", "cannot be combined with --busy, --policy-ms"),
        ("gpu --device tpu", "--device must be 'cuda'"),
        ("cartpole --device cuda", "Only `envfactory bench gpu` takes --device"),
    ],
)
def test_bench_rejects_arguments(arguments, message, capsys):
    assert main(["bench", *arguments.split()]) == 1
    assert message in capsys.readouterr().err


@skip_if_missing("dm_control")
def test_playground_cartpole_has_the_observation_and_reward_of_dm_control():
    from dm_control.suite import cartpole

    reference = cartpole.balance()
    reference.reset()
    settings = {"xml_file": cartpole.__file__.replace(".py", ".xml")}
    with envfactory.vectorized(PlaygroundCartpole, seed=0, num_envs=1, env_specific_kwargs=settings) as envs:
        assert envs.get_attr("model.opt.iterations")[0] == 1
        envs.reset()
        envs.action_space.seed(0)
        for _ in range(100):
            actions = envs.action_space.sample()
            obs, reward, *_ = envs.step(actions)
            with reference.physics.reset_context():
                reference.physics.data.qpos[:] = envs.get_attr("data.qpos")[0]
                reference.physics.data.qvel[:] = envs.get_attr("data.qvel")[0]
            reference.physics.set_control(actions[0])
            expected_obs = np.concatenate(list(reference.task.get_observation(reference.physics).values()))
            np.testing.assert_allclose(obs[0], expected_obs, atol=1e-6)
            assert reward[0] == pytest.approx(reference.task.get_reward(reference.physics), abs=1e-6)


def test_check_fails_without_the_warp_extra_only_if_gpu_is_named(monkeypatch, tmp_path, capsys):
    (tmp_path / "torch.py").write_text("raise ImportError('gone')")
    monkeypatch.setenv("PYTHONPATH", str(tmp_path))
    monkeypatch.setattr(check.registry, "list_simulator_names", list)
    monkeypatch.setattr(check, "_FEATURE_CHECKS", {"gpu": check._FEATURE_CHECKS["gpu"]})
    for arguments, exit_code in [([], 0), (["gpu"], 1)]:
        assert main(["check", "-q", *arguments]) == exit_code
        assert re.fullmatch(r'gpu +MISSING .*pip install "\.\[warp\]"\n', capsys.readouterr().out)
