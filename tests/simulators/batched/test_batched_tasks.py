"""Every batched task returns the same bytes as its library's Python env."""

import functools
import math
from pathlib import Path

import gymnasium
import numpy as np
import pytest
from batched_support import (
    CLASSIC_IDS,
    DM_IDS,
    IGNORE_LIBRARY_WARNINGS,
    MUJOCO_IDS,
    assert_same_bytes,
    compare_rollouts,
    get_spec,
    make_env_pair,
    parametrize_env_ids,
)
from hypothesis import given, settings
from hypothesis import strategies as st
from hypothesis.extra.numpy import arrays
from support import AUTORESET_MODES, skip_if_missing

import envfactory
from envfactory.tasks import exact
from envfactory.tasks.task import ALL_ROWS

pytestmark = IGNORE_LIBRARY_WARNINGS

POSITION_SETTINGS = {"exclude_current_positions_from_observation": False, "reset_noise_scale": 0.02}
LOCOMOTION_SETTINGS = POSITION_SETTINGS | {"forward_reward_weight": 1.7, "ctrl_cost_weight": 0.3}
NO_TERMINATION = {"terminate_when_unhealthy": False, "healthy_reward": 3}
REDUCED_OBSERVATION = {f"include_{field}_in_observation": False for field in ("cinert", "qfrc_actuator")}
ANT_SETTINGS = POSITION_SETTINGS | {
    "ctrl_cost_weight": 0.3,
    "contact_cost_weight": 0.01,
    "contact_force_range": (-2.0, 30.0),
}
SETTINGS = {
    "Gym_CartPole-v1": {"sutton_barto_reward": True},
    "Gym_Pendulum-v1": {"g": 3.7},
    "Gym_MountainCar-v0": {"goal_velocity": 0.02},
    "Gym_MountainCarContinuous-v0": {"goal_velocity": 0.02},
    "Gym_Reacher-v5": {"reward_dist_weight": 0.7, "reward_control_weight": 0.3, "frame_skip": 3},
    "Gym_Pusher-v5": {"reward_near_weight": 2, "reward_dist_weight": 0.7, "reward_control_weight": 0.3},
    "Gym_InvertedPendulum-v5": {"reset_noise_scale": 0.1, "frame_skip": 1},
    "Gym_InvertedDoublePendulum-v5": {"healthy_reward": 3, "reset_noise_scale": 0.01},
    "Gym_HalfCheetah-v4": LOCOMOTION_SETTINGS,
    "Gym_HalfCheetah-v5": LOCOMOTION_SETTINGS | {"frame_skip": 2},
    "Gym_Swimmer-v5": LOCOMOTION_SETTINGS,
    "Gym_Hopper-v4": LOCOMOTION_SETTINGS | NO_TERMINATION,
    "Gym_Hopper-v5": LOCOMOTION_SETTINGS | {"healthy_state_range": (-3, 3), "healthy_angle_range": (-1, 1)},
    "Gym_Walker2d-v4": LOCOMOTION_SETTINGS | {"healthy_z_range": (1.1, 1.3), "healthy_reward": 2},
    "Gym_Walker2d-v5": LOCOMOTION_SETTINGS | NO_TERMINATION | {"xml_file": "walker2d.xml"},
    "Gym_Ant-v4": ANT_SETTINGS | {"use_contact_forces": True, "healthy_z_range": (0.4, 0.9)},
    "Gym_Ant-v5": ANT_SETTINGS | NO_TERMINATION | {"main_body": "aux_1", "include_cfrc_ext_in_observation": False},
    "Gym_Humanoid-v4": LOCOMOTION_SETTINGS | NO_TERMINATION,
    "Gym_Humanoid-v5": LOCOMOTION_SETTINGS
    | REDUCED_OBSERVATION
    | {"contact_cost_weight": 1e-4, "contact_cost_range": (0.1, 2)},
    "Gym_HumanoidStandup-v5": POSITION_SETTINGS
    | REDUCED_OBSERVATION
    | {"impact_cost_range": (0.01, 0.2), "uph_cost_weight": 2},
}


@parametrize_env_ids(*CLASSIC_IDS, *MUJOCO_IDS, *DM_IDS)
def test_full_episodes_match_python_envs(env_id):
    step_count = 1000 if env_id in DM_IDS else get_spec(env_id).max_episode_steps
    with make_env_pair(env_id, None if env_id in CLASSIC_IDS else 2) as (batched, reference):
        assert_same_bytes(batched.reset(), reference.reset())
        results = compare_rollouts(batched, reference, step_count + 5)
    assert np.any([result[2] | result[3] for result in results], axis=0).all()


@parametrize_env_ids(*CLASSIC_IDS, *MUJOCO_IDS, *DM_IDS)
def test_custom_settings_and_float64_actions_match_python_envs(env_id):
    kwargs = {"time_limit": 0.31} if env_id in DM_IDS else SETTINGS.get(env_id)
    step_limit = None if env_id in DM_IDS else 30
    with make_env_pair(env_id, env_specific_kwargs=kwargs, max_episode_steps=step_limit) as (batched, reference):
        assert_same_bytes(batched.reset(seed=2**40), reference.reset(seed=2**40))
        results = compare_rollouts(batched, reference, 65, np.float64)
    assert np.any([result[2] | result[3] for result in results], axis=0).all()


@parametrize_env_ids("Gym_CartPole-v1", "Gym_Hopper-v5", "Gym_Ant-v5")
def test_results_match_sync_vector_env(env_id):
    def remove_added_entries(info):
        return {key: value for key, value in info.items() if key.removeprefix("_") not in ("episode", "is_first")}

    reference = gymnasium.vector.SyncVectorEnv([functools.partial(gymnasium.make, get_spec(env_id).id)] * 8)
    with make_env_pair(env_id, 8, autoreset_mode="next_step") as (batched, _):
        obs, info = batched.reset(seed=3)
        assert_same_bytes((obs, remove_added_entries(info)), reference.reset(seed=3))
        for _ in range(60):
            actions = batched.action_space.sample()
            *outputs, info = batched.step(actions)
            assert_same_bytes((*outputs, remove_added_entries(info)), reference.step(actions))


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
@pytest.mark.parametrize("env_id", ["Gym_MountainCar-v0", "Gym_MountainCarContinuous-v0", "Gym_Acrobot-v1"])
def test_position_limits_velocity_limits_and_goal_match_python_envs(env_id, dtype):
    rng = np.random.default_rng(0)
    termination_count = 0
    with make_env_pair(env_id) as (batched, reference):
        obs, _ = batched.reset()
        reference.reset()
        for _ in range(400):
            is_moving_forward = obs[:, -1] > 0
            if env_id == "Gym_MountainCarContinuous-v0":
                actions = ((2 * is_moving_forward - 1) * rng.uniform(0.8, 1.2, 8)).astype(dtype)[:, None]
            else:
                actions = 2 * is_moving_forward
            result = batched.step(actions)
            assert_same_bytes(result, reference.step(actions))
            obs = result[0]
            termination_count += result[2].sum()
    assert termination_count >= 8


@parametrize_env_ids(*DM_IDS)
def test_rewards_and_observations_match_in_extreme_states(env_id):
    rng = np.random.default_rng(0)
    simulator = envfactory.call_to_run(env_id, 0, num_envs=60).args[0].simulators[0]
    batch = simulator.make_batch(range(60), range(60), 1)
    env = simulator.make_env(0)
    rows = np.arange(60)
    batch.reset(rows, None, None)
    env.reset()
    task = batch._task
    scales = np.geomspace(0.003, 1, 60)[:, None]
    task.qpos[::2] = task.model.qpos0 + scales[::2] * rng.normal(size=task.qpos[::2].shape)
    task.qvel[:] = 12 * scales * rng.normal(size=task.qvel.shape)
    rewards = task.step(ALL_ROWS, rng.uniform(-1.2, 1.2, (60, task.model.nu)))[0]
    for row, obs in enumerate(task.compute_observation(ALL_ROWS)):
        task.copy_to_env(env, row, 1)
        assert_same_bytes(obs, env.observe())
        assert rewards[row] == env.task.get_reward(env.physics)


@pytest.mark.parametrize("mode", AUTORESET_MODES)
@parametrize_env_ids("Gym_CartPole-v1", "Gym_Humanoid-v5", "dm_finger.turn_hard")
def test_autoreset_action_repeat_and_frame_stack_match_python_envs(env_id, mode):
    options = {"autoreset_mode": mode, "addl_repeat_count": 2, "frame_stack": 2, "max_episode_steps": 9}
    with make_env_pair(env_id, **options) as (batched, reference):
        assert_same_bytes(batched.reset(), reference.reset())
        compare_rollouts(batched, reference, 30)


@parametrize_env_ids(*CLASSIC_IDS, *MUJOCO_IDS, *sorted({*DM_IDS[::2], "dm_cheetah.run"}))
def test_subset_steps_and_masked_resets_match_python_envs(env_id):
    rng = np.random.default_rng(1)
    with make_env_pair(env_id, max_episode_steps=5) as (batched, reference):
        env_count = batched.num_envs
        assert_same_bytes(batched.reset(), reference.reset())
        for step in range(20):
            env_ids = rng.permutation(env_count)[: rng.integers(1, env_count + 1)]
            actions = batched.action_space.sample()[env_ids]
            assert_same_bytes(batched.step(actions, env_ids), reference.step(actions, env_ids))
            if step % 7 == 3:
                seeds = [step, None, *range(env_count - 2)]
                mask = np.isin(range(env_count), env_ids)
                assert_same_bytes(
                    *(envs.reset(seed=seeds, options={"reset_mask": mask}) for envs in (batched, reference))
                )


@pytest.mark.parametrize("env_id", CLASSIC_IDS)
def test_reset_options_apply_once_and_are_validated(env_id):
    options = {"x_init": 0.5, "y_init": "7"} if "Pendulum" in env_id else {"low": -0.2, "high": 0.15}
    with make_env_pair(env_id, max_episode_steps=1) as (batched, reference):
        assert_same_bytes(batched.reset(options=options), reference.reset(options=options))
        compare_rollouts(batched, reference, 70)  # Refills the buffer of initial states twice.
        with pytest.raises(ValueError, match="could not be converted"):
            batched.reset(options=dict.fromkeys(options, "wide"))


@parametrize_env_ids("Gym_Pendulum-v1", "Gym_Reacher-v5")
def test_float16_actions_match_python_envs(env_id):
    with make_env_pair(env_id) as (batched, reference):
        assert_same_bytes(batched.reset(), reference.reset())
        for dtype in (np.float32, np.float16, np.float32):
            compare_rollouts(batched, reference, 5, dtype)


@skip_if_missing("mujoco")
def test_custom_xml_file_is_batched_and_must_not_change(tmp_path):
    original_path = Path(gymnasium.__file__).parent / "envs/mujoco/assets/hopper.xml"
    model_path = tmp_path / "moon.xml"
    model_path.write_text(original_path.read_text().replace("<option ", '<option gravity="0 0 -1.6" '))
    with make_env_pair("Gym_Hopper-v5", env_specific_kwargs={"xml_file": str(model_path)}) as (batched, reference):
        assert batched.get_attr("model.opt.gravity")[0][2] == -1.6
        assert_same_bytes(batched.reset(), reference.reset())
        compare_rollouts(batched, reference, 50)
        batched.set_attr("note", "unbatched", env_ids=[0])
        model_path.write_text(original_path.read_text())
        with pytest.raises(RuntimeError, match="file has changed"):
            batched.set_attr("note", "unbatched", env_ids=[1])
        compare_rollouts(batched, reference, 5)


@skip_if_missing("dm_control")
@pytest.mark.parametrize("env_id", ["dm_finger.turn_easy", "dm_walker.walk", "dm_quadruped.run"])
def test_observation_entries_are_available_as_sensors(env_id):
    with envfactory.vectorized(env_id) as envs:
        names = [name for name in envs.sensor_names if name not in ("rgb", "depth", "segmentation")]
    with make_env_pair(env_id, sensors=names) as (batched, reference):
        assert_same_bytes(batched.reset(), reference.reset())
        assert list(compare_rollouts(batched, reference, 5)[0][0]) == names


@parametrize_env_ids("Gym_Pendulum-v1", "Gym_Hopper-v5", "Gym_Pusher-v5", "dm_reacher.easy")
def test_image_sensors_match_python_envs(env_id):
    backend = "inline" if env_id.endswith("v5") else "auto"
    sensor_spec = {"size": (32, 32)} if env_id in CLASSIC_IDS else {"size": (32, 32), "fast": True}
    sensors = (
        {"rgb": sensor_spec} if env_id in CLASSIC_IDS else {"rgb": sensor_spec, "depth": sensor_spec, "state": None}
    )
    env_count = 8 if env_id in CLASSIC_IDS else 4
    with make_env_pair(env_id, env_count, sensors=sensors, max_episode_steps=2, backend=backend) as (
        batched,
        reference,
    ):
        assert_same_bytes(batched.reset(), reference.reset())
        frames = compare_rollouts(batched, reference, 3)[-1][0]["rgb"]
    assert len({frame.tobytes() for frame in frames}) > 1


@parametrize_env_ids("Gym_CartPole-v1", "Gym_Reacher-v5", "dm_reacher.easy")
def test_video_frames_match_python_envs(env_id, tmp_path):
    videos = []
    with make_env_pair(env_id, log_dir=tmp_path, vis_interval=1000) as env_pair:
        for envs in env_pair:
            envs.reset()
            camera = envs._executor._batch.camera(0)
            captures = []
            for step in range(3):
                captures.append(camera.capture())
                envs.step(envs.action_space.sample())
                if step == 1:
                    envs.set_attr("note", "unbatched")
            videos.append(np.array([frame for _, frame in camera.render_frames(captures)]))
    assert_same_bytes(*videos)
    assert len({frame.tobytes() for frame in videos[0]}) > 1


@parametrize_env_ids("Gym_CartPole-v1", "Gym_Ant-v5", "dm_cheetah.run")
def test_process_backend_matches_python_envs(env_id):
    with make_env_pair(env_id, 16, backend="process", num_workers=2, max_episode_steps=6) as (batched, reference):
        assert_same_bytes(batched.reset(), reference.reset())
        compare_rollouts(batched, reference, 8)


@skip_if_missing("mujoco")
def test_mujoco_profiler_stays_enabled_for_python_envs():
    with make_env_pair("Gym_Hopper-v5") as (batched, reference):
        assert_same_bytes(batched.reset(), reference.reset())
        compare_rollouts(batched, reference, 2)
        assert reference.get_attr("data")[0].timer[0].duration > 0


@skip_if_missing("dm_control")
def test_diverged_simulation_raises_error_with_row_index(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)  # MuJoCo writes MUJOCO_LOG.TXT to the working directory.
    simulator = envfactory.call_to_run("dm_walker.walk", 0, num_envs=4).args[0].simulators[0]
    batch = simulator.make_batch(range(4), range(4), 2)
    rows = np.arange(4)
    batch.reset(rows, None, None)
    batch._task.qvel[2] = 1e9
    with pytest.raises(envfactory.core.errors.RowError) as exc_info:
        batch.advance(rows[1:], np.zeros((3, 6)))
    assert exc_info.value.row == 2
    assert "physics state is invalid" in str(exc_info.value.__cause__)


@settings(max_examples=50, deadline=None, derandomize=True)
@given(arrays(np.float64, st.tuples(st.integers(1, 9), st.integers(1, 20)), elements=st.floats(-1e6, 1e6)))
def test_exact_functions_match_scalar_rounding(x):
    for values in (x, x.astype(np.float32), np.asfortranarray(x)):
        assert_same_bytes(exact.square(values), np.array([[scalar**2 for scalar in row] for row in values]))
        assert_same_bytes(exact.sum_squares(values), np.array([np.sum(np.square(row)) for row in values]))
    assert_same_bytes(exact.norm(x), np.array([np.linalg.norm(row) for row in x]))
    assert_same_bytes(exact.cos(x), np.array([[math.cos(scalar) for scalar in row] for row in x]))


def test_inexact_array_function_is_replaced_by_loop():
    x = np.random.default_rng(1).normal(size=(100, 100))
    function = exact._select_exact_fn(lambda x: np.nextafter(x * x, 0), lambda scalar: scalar**2, x.dtype)
    assert_same_bytes(function(x), np.array([[scalar**2 for scalar in row] for row in x]))


@parametrize_env_ids(*CLASSIC_IDS, *MUJOCO_IDS, *DM_IDS)
def test_results_are_new_arrays_of_the_declared_dtypes(env_id):
    """The pipeline neither checks nor copies them."""
    results = []
    with envfactory.vectorized(env_id, 0, 8, backend="inline") as envs:
        envs.reset()
        for env_ids in (None, None, [1, 5], [1, 5]):
            actions = envs.action_space.sample()[env_ids or slice(None)]
            *arrays, info = envs.step(actions, env_ids=env_ids)
            assert [array.dtype for array in arrays] == [envs.single_observation_space.dtype, np.float64, bool, bool]
            assert [array.shape for array in arrays[1:]] == [(len(actions),)] * 3
            assert all(array.flags.writeable for array in arrays)
            info_arrays = [value for value in info.values() if isinstance(value, np.ndarray)]
            for array in arrays:
                assert not any(np.shares_memory(array, other) for other in (*results, *info_arrays, actions))
                results.append(array)
