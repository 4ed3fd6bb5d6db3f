"""Reading a batched row keeps it batched. A call or a write replaces it with a Python env in the same state."""

import copy
import gc
import pickle

import numpy as np
import psutil
import pytest
from batched_support import (
    CLASSIC_IDS,
    DM_IDS,
    IGNORE_LIBRARY_WARNINGS,
    MUJOCO_IDS,
    assert_same_bytes,
    compare_rollouts,
    make_env_pair,
    parametrize_env_ids,
)
from gymnasium.envs.classic_control import CartPoleEnv
from support import skip_if_missing, wait_until

import envfactory
from envfactory.simulators.fallback.batch import FallbackBatch

pytestmark = IGNORE_LIBRARY_WARNINGS
ONE_ID_PER_DOMAIN = {env_id.split(".")[0]: env_id for env_id in DM_IDS}.values()


@pytest.fixture
def unbatched_rows(monkeypatch):
    """Record the rows that are unbatched."""
    rows = set()
    unbatch_row = FallbackBatch._unbatch_row

    def record_and_unbatch(batch, row, cause):
        rows.add(row)
        return unbatch_row(batch, row, cause)

    monkeypatch.setattr(FallbackBatch, "_unbatch_row", record_and_unbatch)
    return rows


def reset_and_compare(batched, reference, step_count):
    assert_same_bytes(batched.reset(), reference.reset())
    compare_rollouts(batched, reference, step_count)


@parametrize_env_ids(*CLASSIC_IDS, *MUJOCO_IDS, *ONE_ID_PER_DOMAIN)
def test_unbatching_preserves_results_before_reset_after_reset_and_mid_episode(env_id, unbatched_rows):
    limit_options = {"env_specific_kwargs": {"time_limit": 0.3}} if env_id in DM_IDS else {"max_episode_steps": 20}
    with make_env_pair(env_id, 8 if env_id in CLASSIC_IDS else 4, **limit_options) as (batched, reference):
        batched.set_attr("note", "before", env_ids=[3])
        reset_and_compare(batched, reference, 0)
        batched.set_attr("note", "at the start", env_ids=[0])
        compare_rollouts(batched, reference, 7)
        batched.set_attr("note", "later", env_ids=[2])
        compare_rollouts(batched, reference, 35, seed=1)
        assert_same_bytes(batched.reset(seed=1), reference.reset(seed=1))
    assert unbatched_rows == {0, 2, 3}


@parametrize_env_ids("Gym_CartPole-v1", "Gym_InvertedPendulum-v5")
def test_action_repeat_continues_in_python_envs_after_batched_rows_end(env_id):
    with make_env_pair(env_id, 4, addl_repeat_count=3) as (batched, reference):
        batched.apply(lambda env: None, [0, 1, 2])
        reset_and_compare(batched, reference, 40)


def test_unbatched_row_keeps_time_limit_and_seed():
    with make_env_pair("Gym_Pendulum-v1") as (batched, reference):
        reset_and_compare(batched, reference, 195)
        batched.set_attr("g", 10.0)
        assert batched.get_attr("np_random_seed") == reference.get_attr("np_random_seed") == tuple(range(7, 15))
        assert compare_rollouts(batched, reference, 6)[4][3].all()


@pytest.mark.parametrize(
    ("env_id", "names"),
    [
        *((env_id, "state _elapsed_steps np_random_seed np_random.bit_generator.state") for env_id in CLASSIC_IDS),
        pytest.param("Gym_Ant-v5", "dt data.xpos data.cfrc_ext data.ncon is_healthy", marks=skip_if_missing("mujoco")),
        pytest.param("Gym_Reacher-v5", "goal data.qacc data.time model.body_mass", marks=skip_if_missing("mujoco")),
        pytest.param(
            "dm_reacher.hard", "physics.model.geom_pos physics.data.geom_xpos", marks=skip_if_missing("dm_control")
        ),
        pytest.param(
            "dm_cheetah.run", "physics.data.time physics.data.sensordata dt", marks=skip_if_missing("dm_control")
        ),
    ],
)
def test_get_attr_returns_current_values_without_unbatching(env_id, names, unbatched_rows):
    with make_env_pair(env_id) as (batched, reference):
        reset_and_compare(batched, reference, 0)
        for _ in range(3):
            for name in names.split():
                for actual, expected in zip(batched.get_attr(name), reference.get_attr(name), strict=True):
                    assert type(actual) is type(expected) or actual == expected, name
                    np.testing.assert_equal(actual, expected, name)
            compare_rollouts(batched, reference, 20)
    assert not unbatched_rows


@skip_if_missing("mujoco")
def test_proxies_behave_like_their_targets_and_reflect_current_state(unbatched_rows):
    import mujoco

    with make_env_pair("Gym_Hopper-v5") as (batched, reference):
        reset_and_compare(batched, reference, 3)
        models = batched.get_attr("model")
        data_proxies = batched.get_attr("data")
        specs = batched.get_attr("spec")
        copies = (pickle.loads(pickle.dumps(data_proxies)), copy.deepcopy(data_proxies))
        for expected, *actual in zip(reference.get_attr("data"), data_proxies, *copies, strict=True):
            assert all(np.array_equal(data.qpos, expected.qpos) for data in actual)
        compare_rollouts(batched, reference, 3)
        assert [data.qpos.tolist() for data in data_proxies] == [
            data.qpos.tolist() for data in reference.get_attr("data")
        ]
        assert isinstance(models[0], mujoco.MjModel)
        assert specs[0].max_episode_steps == 1000
        assert not unbatched_rows
        assert mujoco.mj_name2id(models[1], mujoco.mjtObj.mjOBJ_BODY, "torso") == 1
        compare_rollouts(batched, reference, 3)
    assert models[0].nq == 6


def _set_item(envs):
    envs.get_attr("model")[1].opt.gravity[2] = -1


def _scale_in_place(envs):
    envs.get_attr("model")[1].body_mass[1:] *= 2


def _write_to_view(envs):
    envs.get_attr("data")[1].xfrc_applied[1][0] = 50


def _set_scalar(envs):
    envs.get_attr("unwrapped")[1].model.opt.timestep = 0.001


def _write_through_accessor(envs):
    envs.get_attr("model")[1].body("torso").mass = 9


def _sample_from_rng(envs):
    envs.get_attr("np_random")[1].random()


def _call_method(envs):
    envs.call_each([1], "set_state", ((np.array([0, 1.3, 0, 0, 0, 0]), np.ones(6)), {}))


def _set_model_field(envs):
    envs.set_attr("model.opt.gravity", [np.array([0, 0, -1.0])], env_ids=[1])


@skip_if_missing("mujoco")
@pytest.mark.parametrize(
    "modify_env",
    [
        _set_item,
        _scale_in_place,
        _write_to_view,
        _set_scalar,
        _write_through_accessor,
        _sample_from_rng,
        _call_method,
        _set_model_field,
    ],
)
def test_modification_affects_only_one_row(modify_env, unbatched_rows):
    observations = []
    for is_modified in (False, True):
        with make_env_pair("Gym_Hopper-v5", max_episode_steps=6) as (batched, reference):
            reset_and_compare(batched, reference, 2)
            if is_modified:
                modify_env(batched)
                modify_env(reference)
            observations.append(np.array([result[0] for result in compare_rollouts(batched, reference, 6)]))
    assert (observations[0] != observations[1]).any((0, 2)).tolist() == [False, True, False]
    assert unbatched_rows == (set() if modify_env is _set_model_field else {1})


@skip_if_missing("mujoco")
def test_array_proxy_rejects_writes_that_it_cannot_forward():
    with envfactory.vectorized("Gym_Hopper-v5", 0, 3) as envs:
        envs.reset()
        velocity = envs.get_attr("data")[0].qvel
        for write in (lambda: velocity.fill(0), lambda: np.copyto(velocity, 0), lambda: velocity.T.__setitem__(0, 1)):
            with pytest.raises(ValueError, match="read-only"):
                write()


@skip_if_missing("dm_control")
def test_sensors_reflect_writes_to_named_physics_fields(unbatched_rows):
    sensors = {"rgb": {"size": (24, 24), "fast": True}, "to_target": None}
    with make_env_pair("dm_reacher.easy", sensors=sensors, render_mode="rgb_array") as (batched, reference):
        reset_and_compare(batched, reference, 2)
        for envs in (batched, reference):
            envs.get_attr("physics")[1].named.model.geom_pos["target", "x"] = 0.25
        compare_rollouts(batched, reference, 2)
        assert_same_bytes(batched.render(), reference.render())
    assert unbatched_rows == {1}


def test_error_in_unbatched_row_reports_rank():
    with envfactory.vectorized("Gym_CartPole-v1", 0, 8) as envs:
        envs.reset()
        assert isinstance(envs.get_attr("unwrapped")[5], CartPoleEnv)
        envs.set_attr("gravity", "strong", env_ids=[5])
        with pytest.raises(envfactory.EnvError) as exc_info:
            envs.step(envs.action_space.sample())
    assert exc_info.value.ranks == [5]


@skip_if_missing("mujoco")
def test_close_stops_threads_without_garbage_collection():
    gc.collect()
    gc.disable()
    try:
        with envfactory.vectorized("Gym_Ant-v5", 0, 8, num_workers=4) as envs:
            envs.reset()
            envs.get_attr("data.qpos")
            thread_count = psutil.Process().num_threads()
        wait_until(lambda: psutil.Process().num_threads() <= thread_count - 3)
    finally:
        gc.enable()
