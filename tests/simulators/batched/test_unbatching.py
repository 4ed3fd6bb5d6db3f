"""Queries keep rows batched. Any unbatching is reported in `options.route`, and is logged once in the main process."""

import logging

import numpy as np
import pytest
from batched_support import (
    IGNORE_LIBRARY_WARNINGS,
    assert_same_bytes,
    compare_rollouts,
    make_env_pair,
    parametrize_env_ids,
)
from support import skip_if_missing

import envfactory

pytestmark = IGNORE_LIBRARY_WARNINGS
BACKENDS = [{"backend": "inline"}, {"backend": "process", "num_workers": 2}]


def get_messages(caplog):
    return [record.getMessage() for record in caplog.records if record.levelno >= logging.WARNING]


@pytest.mark.parametrize("options", BACKENDS, ids=["inline", "process"])
def test_route_and_log_report_unbatching_but_not_queries(options, caplog):
    with envfactory.vectorized("Gym_CartPole-v1", seed=0, num_envs=16, **options) as envs:
        assert envs.call("has_wrapper_attr", "action_masks") == (False,) * 16
        envs.reset()
        assert envs.call("has_wrapper_attr", "step") == (True,) * 16
        assert envs.call("get_wrapper_attr", "gravity") == (9.8,) * 16
        assert all(map(callable, envs.call_each([0, 9], "step", None)))
        assert envs.options.route == "batched"
        assert not get_messages(caplog)

        envs.set_attr("kinematics_integrator", "semi-implicit", env_ids=[0, 9])
        envs.set_attr("kinematics_integrator", "euler", env_ids=[0, 15])
        cause = "because set_attr assigned 'kinematics_integrator'"
        assert envs.options.route == f"batched, with 3 of 16 envs unbatched {cause}"
        (message,) = get_messages(caplog)
        assert cause in message

        envs.apply(lambda env: None)
        assert envs.options.route.startswith("one env per rank, unbatched because")
        assert "apply" in get_messages(caplog)[1]


@pytest.mark.parametrize("options", BACKENDS, ids=["inline", "process"])
def test_unbatching_during_a_step_is_reported(options):
    with (
        envfactory.vectorized("Gym_Pendulum-v1", seed=0, num_envs=8, **options) as envs,
        envfactory.vectorized("Gym_Pendulum-v1", seed=0, num_envs=8, wrappers=[lambda env, rank: env]) as expected,
    ):
        actions = np.ones((8, 1), np.float16)
        assert_same_bytes(envs.reset(), expected.reset())
        assert_same_bytes(envs.step(actions), expected.step(actions))
        assert envs.options.route == "one env per rank, unbatched because actions had dtype float16"


def test_fetched_method_unbatches_its_row_only_when_called():
    with make_env_pair("Gym_CartPole-v1") as (batched, expected):
        assert_same_bytes(batched.reset(), expected.reset())
        methods = [envs.call_each([2], "step", None)[0] for envs in (batched, expected)]
        assert batched.options.route == "batched"
        assert_same_bytes(methods[0](1), methods[1](1))
        assert "1 of 8 envs unbatched" in batched.options.route
        compare_rollouts(batched, expected, 5)


@pytest.mark.parametrize(
    ("env_id", "name", "arguments"),
    [
        ("Gym_Acrobot-v1", "_get_ob", ()),
        pytest.param("Gym_Ant-v5", "get_body_com", ("torso",), marks=skip_if_missing("mujoco")),
        pytest.param("Gym_Hopper-v5", "state_vector", (), marks=skip_if_missing("mujoco")),
        pytest.param("dm_walker.walk", "physics.torso_height", (), marks=skip_if_missing("dm_control")),
        pytest.param("dm_cartpole.swingup", "physics.get_state", (), marks=skip_if_missing("dm_control")),
    ],
)
def test_query_method_returns_the_value_of_each_row(env_id, name, arguments):
    with make_env_pair(env_id) as (batched, expected):
        assert_same_bytes(batched.reset(), expected.reset())
        compare_rollouts(batched, expected, 3)
        assert_same_bytes(batched.call(name, *arguments), expected.call(name, *arguments))
        compare_rollouts(batched, expected, 3)
        assert batched.options.route == "batched"


@skip_if_missing("mujoco")
def test_reading_through_a_named_accessor_keeps_rows_batched():
    with make_env_pair("Gym_Hopper-v5") as (batched, expected):
        assert_same_bytes(batched.reset(), expected.reset())
        compare_rollouts(batched, expected, 3)
        for actual_data, expected_data in zip(batched.get_attr("data"), expected.get_attr("data"), strict=True):
            np.testing.assert_array_equal(actual_data.body("foot").xpos, expected_data.body("foot").xpos)
        assert batched.options.route == "batched"


@parametrize_env_ids("Gym_Pendulum-v1", "Gym_HalfCheetah-v5", "dm_cartpole.swingup")
def test_set_attr_changes_the_time_limit(env_id):
    with make_env_pair(env_id, 3) as (batched, expected):
        assert_same_bytes(batched.reset(), expected.reset())
        for envs in (batched, expected):
            envs.set_attr("_max_episode_steps", 3, env_ids=[1])
        truncated = np.array([result[3] for result in compare_rollouts(batched, expected, 3)])
        assert np.argwhere(truncated).tolist() == [[2, 1]]


def test_rows_have_separate_action_spaces():
    with make_env_pair("Gym_Pendulum-v1") as (batched, expected):
        for envs in (batched, expected):
            envs.reset()
            envs.call("action_space.seed", 3)
        assert_same_bytes(batched.call("action_space.sample"), expected.call("action_space.sample"))
        assert batched.options.route == "batched"
        batched.apply(lambda env: None, [1])
        assert_same_bytes(batched.call("action_space.sample"), expected.call("action_space.sample"))
