"""A checkpoint of batched rows reproduces the trajectory or is rejected, and equal settings are accepted."""

import dataclasses
from pathlib import Path

import gymnasium
import numpy as np
import pytest
from support import skip_if_missing

import envfactory

ASSET_DIRECTORY = Path(gymnasium.__file__).parent / "envs/mujoco/assets"
pytestmark = skip_if_missing("mujoco")


def create_envs(env_id="Gym_Hopper-v5", num_envs=4, **settings):
    return envfactory.vectorized(env_id, seed=0, num_envs=num_envs, backend="inline", env_specific_kwargs=settings)


def collect_observations(envs, step_count, action=0.5):
    actions = np.full(envs.action_space.shape, action, np.float32)
    return np.array([envs.step(actions)[0] for _ in range(step_count)])


def test_restore_keeps_sleeping_bodies_asleep(tmp_path):
    box = '<body pos="3 0 .1"><freejoint/><geom type="box" size=".1 .1 .1" conaffinity="1"/></body>'
    option = '<option integrator="Euler"><flag sleep="enable"/></option>'
    text = (ASSET_DIRECTORY / "ant.xml").read_text().replace("</worldbody>", f"{box}</worldbody>")
    (tmp_path / "ant.xml").write_text(text.replace("</mujoco>", f"{option}</mujoco>"))
    settings = {"xml_file": str(tmp_path / "ant.xml"), "terminate_when_unhealthy": False}
    with create_envs("Gym_Ant-v5", **settings) as source, create_envs("Gym_Ant-v5", **settings) as target:
        source.reset()
        collect_observations(source, 40, 0)
        assert max(source.get_attr("data.tree_asleep")[0]) >= 0
        target.restore(source.checkpoint())
        np.testing.assert_array_equal(collect_observations(target, 5, 0), collect_observations(source, 5, 0))


@pytest.mark.parametrize("target_count", [1, 4], ids=["python_env", "batched"])
@pytest.mark.parametrize(
    ("old_text", "new_text"), [('gear="200.0"', 'gear="20.0"'), ('timestep="0.002"', 'timestep="0.001"')]
)
def test_state_of_another_included_file_is_rejected_and_changes_nothing(tmp_path, old_text, new_text, target_count):
    text = (ASSET_DIRECTORY / "hopper.xml").read_text()
    (tmp_path / "main.xml").write_text('<mujoco><include file="robot.xml"/></mujoco>')
    (tmp_path / "robot.xml").write_text(text)
    settings = {"xml_file": str(tmp_path / "main.xml")}
    with create_envs(**settings) as source:
        source.reset()
        checkpoint = source.checkpoint()
        state = source.get_state()[0]
    (tmp_path / "robot.xml").write_text(text.replace(old_text, new_text))
    with (
        create_envs(num_envs=target_count, **settings) as target,
        create_envs(num_envs=target_count, **settings) as reference,
    ):
        target.reset(seed=5)
        reference.reset(seed=5)
        with pytest.raises(ValueError, match="another compiled MuJoCo model"):
            target.set_state(state)
        if target_count == 4:
            with pytest.raises(ValueError, match="another compiled MuJoCo model"):
                target.restore(checkpoint)
        np.testing.assert_array_equal(collect_observations(target, 3), collect_observations(reference, 3))


def test_state_of_another_registered_time_limit_is_rejected(monkeypatch):
    with create_envs() as source:
        source.reset()
        checkpoint = source.checkpoint()
    spec = dataclasses.replace(gymnasium.spec("Hopper-v5"), max_episode_steps=7)
    monkeypatch.setitem(gymnasium.registry, spec.id, spec)
    with create_envs() as target, pytest.raises(ValueError, match="step_limit 1000"):
        target.restore(checkpoint)


def test_equal_settings_are_accepted_with_other_types_and_print_options():
    with (
        np.printoptions(precision=3, floatmode="fixed"),
        create_envs(healthy_z_range=(0.7, 2.0), healthy_reward=np.float64(0.5)) as source,
    ):
        source.reset()
        checkpoint = source.checkpoint()
        expected = collect_observations(source, 3)
    with create_envs(healthy_z_range=[0.7, 2], healthy_reward=0.5) as target:
        target.restore(checkpoint)
        np.testing.assert_array_equal(collect_observations(target, 3), expected)
