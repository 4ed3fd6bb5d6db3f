"""Fields that are read and written without unbatching, compared with Python envs."""

import contextlib

import numpy as np
import pytest
from batched_support import (
    CLASSIC_IDS,
    IGNORE_LIBRARY_WARNINGS,
    assert_same_bytes,
    compare_rollouts,
    get_route,
    make_env_pair,
    parametrize_env_ids,
)
from states_support import collect_row_rollout, open_batch

from envfactory.randomization import add_normal, apply_every, scale_uniform
from envfactory.simulators.gymnasium.tasks import classic_control
from envfactory.tasks import field_names

pytestmark = IGNORE_LIBRARY_WARNINGS

MUJOCO_IDS = ("Gym_HalfCheetah-v5", "Gym_Hopper-v5", "Gym_Ant-v5", "dm_hopper.hop", "dm_cartpole.swingup")
DATA_NAMES = [f"data.{field}" for field in (*field_names.STATE_FIELDS, *field_names.DERIVED_FIELD_STAGES)]
CRITIC = {"critic": {"fields": ["data.xpos", "data.cfrc_ext", "data.qvel", "model.body_mass", "model.geom_rbound"]}}
RANDOMIZE = {
    "model.body_mass": scale_uniform(0.7, 1.3),
    "model.geom_size": scale_uniform(0.8, 1.2),
    "model.geom_friction": scale_uniform(0.5, 1.5),
    "model.body_pos": scale_uniform(0.95, 1.05),
    "data.xfrc_applied": apply_every(3, add_normal(1.0)),
    "data.qvel": apply_every(4, add_normal(0.1)),
}
MESH_MODEL = """
<mujoco>
  <asset><mesh name="tip" vertex="0 0 0  .1 0 0  0 .1 0  0 0 .1"/></asset>
  <worldbody>
    <body mocap="true" pos="0.1 0 0.3"><geom size="0.06"/></body>
    <body>
      <joint name="slider" type="slide" axis="1 0 0"/>
      <geom size="0.05"/>
      <body pos="0 0 0.1">
        <joint axis="0 1 0"/>
        <geom type="capsule" fromto="0 0 0 0 0 0.4" size="0.04"/>
        <geom type="mesh" mesh="tip" pos="0 0 0.4"/>
        <site name="imu"/>
      </body>
    </body>
  </worldbody>
  <actuator><motor joint="slider" gear="10" ctrlrange="-3 3"/></actuator>
  <sensor><accelerometer site="imu"/></sensor>
</mujoco>
"""
CLASSIC_TASKS = {
    "Gym_CartPole-v1": classic_control.CartPole,
    "Gym_Pendulum-v1": classic_control.Pendulum,
    "Gym_Acrobot-v1": classic_control.Acrobot,
    "Gym_MountainCar-v0": classic_control.MountainCar,
    "Gym_MountainCarContinuous-v0": classic_control.ContinuousMountainCar,
}


@contextlib.contextmanager
def make_started_pair(env_id, num_envs=None, **options):
    with make_env_pair(env_id, num_envs, **options) as env_pair:
        assert_same_bytes(*(envs.reset() for envs in env_pair))
        yield env_pair


def compare_attributes(env_pair, names):
    for name in names:
        assert_same_bytes(*(np.array(envs.get_attr(name)) for envs in env_pair), name)


def perturb_attribute(env_pair, name, rng, noise=0.0):
    values = [
        value * rng.uniform(0.8, 1.2, np.shape(value)) + noise * rng.normal(size=np.shape(value))
        for value in env_pair[1].get_attr(name)
    ]
    for envs in env_pair:
        envs.set_attr(name, values[:2], env_ids=[0, 1])


@parametrize_env_ids(*MUJOCO_IDS, "dm_reacher.easy", "dm_quadruped.walk", "Gym_Humanoid-v5", "Gym_Pusher-v5")
def test_data_fields_equal_those_of_python_envs(env_id):
    with make_started_pair(env_id, max_episode_steps=3) as env_pair:
        for _ in range(6):
            compare_attributes(env_pair, DATA_NAMES)
            compare_rollouts(*env_pair, 1)
        assert get_route(env_pair[0]) == "batched"


@parametrize_env_ids(*MUJOCO_IDS)
def test_random_assignments_steps_and_restores_match_python_envs(env_id):
    rng = np.random.default_rng(0)
    model_names = ["model.geom_size", "model.body_pos", "model.geom_rgba", "model.body_mass", "model.opt.gravity"]
    compared_names = ["data.xpos", "data.cfrc_ext", "data.qvel", "data.qacc", "data.cam_xpos", *model_names]
    with make_started_pair(env_id, max_episode_steps=4) as env_pair:
        saved_states = [envs.get_state() for envs in env_pair]
        for operation in rng.integers(7, size=60):
            if operation == 0:
                perturb_attribute(env_pair, str(rng.choice(model_names)), rng)
            elif operation < 3:
                perturb_attribute(env_pair, f"data.{rng.choice(['qvel', 'qpos', 'xfrc_applied'])}", rng, 0.01)
            elif operation == 3:
                saved_states = [envs.get_state() for envs in env_pair]
            elif operation == 4:
                for envs, states in zip(env_pair, saved_states, strict=True):
                    envs.set_state(states)
            else:
                compare_rollouts(*env_pair, 1)
            compare_attributes(env_pair, compared_names)
        assert get_route(env_pair[0]) == "batched"
        env_pair[0].apply(lambda env: None, env_ids=[0])
        compare_attributes(env_pair, compared_names)
        compare_rollouts(*env_pair, 6)


@parametrize_env_ids(*MUJOCO_IDS, "Gym_Humanoid-v5")
def test_randomized_envs_stay_batched_and_match_python_envs(env_id):
    options = {"randomize": RANDOMIZE, "sensors": {"state": {}} | CRITIC, "max_episode_steps": 6}
    with make_started_pair(env_id, **options) as env_pair:
        compare_rollouts(*env_pair, 16)
        assert get_route(env_pair[0]) == "batched"
        env_pair[0].apply(lambda env: None, env_ids=[1])
        compare_rollouts(*env_pair, 10)


@parametrize_env_ids(
    *("dm_acrobot.swingup", "dm_ball_in_cup.catch", "dm_cheetah.run", "dm_finger.spin", "dm_finger.turn_hard"),
    *("dm_reacher.hard", "dm_walker.walk", "Gym_Reacher-v5", "Gym_InvertedDoublePendulum-v5"),
)
def test_tasks_read_and_reset_model_fields_per_env(env_id):
    fields = ["geom_size", "geom_pos", "site_size", "site_pos", "site_rgba", "body_pos", "jnt_pos", "jnt_range"]
    names = [f"model.{field}" for field in (*fields, "dof_damping", "qpos0", "actuator_ctrlrange")]
    with make_started_pair(
        env_id, 2, randomize=dict.fromkeys(names, scale_uniform(0.9, 1.1)), max_episode_steps=3
    ) as env_pair:
        for _ in range(3):
            compare_attributes(env_pair, [*names, "model.geom_rbound", "model.geom_sameframe"])
            compare_rollouts(*env_pair, 3)
        assert get_route(env_pair[0]) == "batched"


@parametrize_env_ids("Gym_Hopper-v5", "dm_hopper.hop")
def test_images_show_randomized_sizes_and_colors(env_id):
    randomize = {"model.geom_size": scale_uniform(0.7, 1.3), "model.geom_rgba": scale_uniform(0.5, 1.0)}
    sensors = {"rgb": {"size": (32, 32)}}
    with make_started_pair(env_id, 2, randomize=randomize, sensors=sensors, max_episode_steps=2) as env_pair:
        compare_rollouts(*env_pair, 4)
        assert "unbatched" not in get_route(env_pair[0])


@parametrize_env_ids("Gym_InvertedPendulum-v5")
def test_model_with_a_mesh_a_mocap_body_and_sensors_matches_python_envs(env_id, tmp_path):
    model_path = tmp_path / "pendulum.xml"
    model_path.write_text(MESH_MODEL)
    options = {"env_specific_kwargs": {"xml_file": str(model_path)}, "randomize": RANDOMIZE, "max_episode_steps": 5}
    with make_started_pair(env_id, **options) as env_pair:
        for _ in range(8):
            compare_attributes(env_pair, [*DATA_NAMES, "model.bvh_aabb"])
            compare_rollouts(*env_pair, 1)
        saved_states = [envs.get_state() for envs in env_pair]
        for envs, states in zip(env_pair, saved_states, strict=True):
            envs.set_state(states[::-1])
        compare_rollouts(*env_pair, 3)
        assert get_route(env_pair[0]) == "batched"


@parametrize_env_ids("Gym_Hopper-v5")
def test_contact_forces_of_many_envs_match_python_envs(env_id, monkeypatch):
    from envfactory.tasks import contact_forces

    monkeypatch.setattr(contact_forces, "CHUNK_ROWS_PER_THREAD", 2)
    with make_started_pair(env_id, 5, randomize=RANDOMIZE, sensors=CRITIC) as env_pair:
        results = compare_rollouts(*env_pair, 40)
        assert any(terminated.any() for _, _, terminated, _, _ in results)


@parametrize_env_ids("Gym_Hopper-v5", "dm_hopper.hop")
def test_field_that_the_task_shares_between_envs_unbatches(env_id):
    with make_started_pair(env_id) as env_pair:
        for envs in env_pair:
            envs.set_attr("model.opt.timestep", 0.001, env_ids=[0])
        compare_rollouts(*env_pair, 3)
        assert "1 of 3 envs unbatched" in get_route(env_pair[0])


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
@parametrize_env_ids(*CLASSIC_IDS)
def test_classic_control_attributes_stay_batched_and_match_python_envs(env_id, dtype):
    rng = np.random.default_rng(0)
    task_class = CLASSIC_TASKS[env_id]
    with make_started_pair(env_id, max_episode_steps=40) as env_pair:
        default_states = [envs.get_state() for envs in env_pair]
        for name in task_class.attribute_names:
            values = [value * rng.uniform(0.5, 1.5) for value in env_pair[0].get_attr(name)]
            if name not in task_class.python_scalar_names:
                values[0] = np.float64(values[0])
            for envs in env_pair:
                envs.set_attr(name, values[:6], env_ids=range(6))
            assert_same_bytes(*(envs.get_attr(name) for envs in env_pair))
            compare_rollouts(*env_pair, 5, dtype)
        changed_states = [envs.get_state() for envs in env_pair]
        for states in (default_states, changed_states, [states[::-1] for states in changed_states]):
            for envs, env_states in zip(env_pair, states, strict=True):
                envs.set_state(env_states)
            compare_rollouts(*env_pair, 60, dtype)
        assert get_route(env_pair[0]) == "batched"
        env_pair[0].apply(lambda env: None, env_ids=[0, 1])
        compare_rollouts(*env_pair, 20, dtype)


def test_attribute_of_a_type_that_changes_rounding_unbatches():
    with make_started_pair("Gym_Pendulum-v1") as env_pair:
        for envs in env_pair:
            envs.set_attr("max_torque", np.float64(1.1), env_ids=[0])
            envs.set_attr("g", np.float32(3.3), env_ids=[1])
        compare_attributes(env_pair, ["max_torque", "g"])
        compare_rollouts(*env_pair, 10)
        assert "2 of 8 envs unbatched" in get_route(env_pair[0])


@parametrize_env_ids("Gym_Acrobot-v1", "Gym_Hopper-v5")
def test_state_of_a_python_env_with_changed_fields_loads_without_unbatching(env_id):
    name = "LINK_MASS_2" if env_id in CLASSIC_IDS else "model.geom_size"
    rows = np.arange(4)
    with open_batch(env_id, 4) as batch, open_batch(env_id, 1, seed=9) as python_batch:
        python_batch.write_fields(rows[:1], {name: python_batch.read_field(rows[:1], name) * 1.2})
        collect_row_rollout(python_batch, 0, 3)
        default_values = batch.read_field(rows, name)
        batch.set_state(rows[:1], python_batch.get_state(0))
        for target in (batch, python_batch):
            target.write_fields(rows[:1], {name: target.read_field(rows[:1], name) * 1.1})
        expected_values = np.concatenate([python_batch.read_field(rows[:1], name), default_values[1:]])
        assert_same_bytes(batch.read_field(rows, name), expected_values)
        assert_same_bytes(*(collect_row_rollout(target, 0, 5) for target in (batch, python_batch)))
        assert not batch.get_python_env_rows()
