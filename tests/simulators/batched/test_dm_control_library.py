"""`dm_` envs match dm_control after a patch or a change to the model."""

import functools
import pickle

import numpy as np
import pytest
from batched_support import IGNORE_LIBRARY_WARNINGS, assert_same_bytes, compare_rollouts, make_env_pair
from support import skip_if_missing

import envfactory

pytestmark = [IGNORE_LIBRARY_WARNINGS, skip_if_missing("dm_control")]


def flatten_observation(time_step):
    return np.concatenate(list(time_step.observation.values()), None, dtype=np.float32)


def zero_control(original, physics, *arguments):
    physics.data.ctrl[0] = 0
    return original(physics, *arguments)


def shift_observation(original, environment, *arguments):
    time_step = original(environment, *arguments)
    return time_step._replace(observation={key: value + 1 for key, value in time_step.observation.items()})


def repeat_action(original, environment, action):
    first = original(environment, action)
    second = original(environment, action)
    return second._replace(reward=first.reward + second.reward)


def check_episode(envs, reference):
    np.testing.assert_array_equal(envs.reset()[0][0], flatten_observation(reference.reset()))
    action = np.ones(1, np.float32)
    is_last = False
    while not is_last:
        time_step = reference.step(action)
        is_last = time_step.last()
        observation, reward, terminated, truncated, info = envs.step(action[None])
        actual = info["final_obs"][0] if "final_obs" in info else observation[0]
        np.testing.assert_array_equal(actual, flatten_observation(time_step))
        assert (reward[0], terminated[0], truncated[0]) == (time_step.reward, False, is_last)


@pytest.mark.parametrize(
    ("class_name", "method_name", "patch"),
    [
        ("Physics", "step", zero_control),
        ("Physics", "_step_with_up_to_date_position_velocity", zero_control),
        ("Environment", "step", shift_observation),
        ("Environment", "step", repeat_action),
        ("Environment", "reset", shift_observation),
    ],
)
def test_patched_method_is_called(class_name, method_name, patch, monkeypatch):
    from envfactory.simulators.dm_control.env import suite

    owner = {"Physics": suite.cartpole.mujoco.Physics, "Environment": suite.control.Environment}[class_name]
    original = getattr(owner, method_name)
    monkeypatch.setattr(owner, method_name, functools.wraps(original)(lambda *arguments: patch(original, *arguments)))
    reference = suite.load("cartpole", "swingup", {"random": 0, "time_limit": 0.06})
    options = {"backend": "inline", "env_specific_kwargs": {"time_limit": 0.06}}
    with envfactory.vectorized("dm_cartpole.swingup", seed=0, **options) as envs:
        assert envs.options.route.endswith(f"{class_name}.{method_name} has been patched")
        check_episode(envs, reference)


def test_state_replays_with_a_patched_step(monkeypatch):
    from envfactory.simulators.dm_control.env import suite

    environment_class = suite.control.Environment
    monkeypatch.setattr(environment_class, "step", functools.partialmethod(environment_class.step))
    options = {"backend": "inline", "env_specific_kwargs": {"time_limit": 0.06}}
    actions = np.ones((1, 1), np.float32)
    with envfactory.vectorized("dm_cartpole.swingup", seed=0, **options) as envs:
        envs.reset()
        envs.step(actions)
        states = envs.get_state()
        expected = tuple(envs.step(actions)[:4] for _ in range(8))
        envs.set_state(states)
        assert_same_bytes(tuple(envs.step(actions)[:4] for _ in range(8)), expected)


def test_changed_integrator_is_used():
    from envfactory.simulators.dm_control.env import suite

    reference = suite.load("pendulum", "swingup", {"random": 0, "time_limit": 0.1})
    reference.physics.model.opt.integrator = 1  # RK4
    with envfactory.vectorized("dm_pendulum.swingup", seed=0, env_specific_kwargs={"time_limit": 0.1}) as envs:
        envs.set_attr("model.opt.integrator", 1)
        check_episode(envs, reference)


@pytest.mark.parametrize(
    ("env_id", "name"), [("dm_quadruped.walk", "actuator_biasprm"), ("dm_hopper.hop", "actuator_gear")]
)
def test_batched_reset_disables_actuation(env_id, name):
    with make_env_pair(env_id) as (batched, expected):
        values = batched.get_attr(f"model.{name}")[0] + 5
        for envs in (batched, expected):
            envs.set_attr(f"model.{name}", values)
        assert_same_bytes(batched.reset(), expected.reset())
        compare_rollouts(batched, expected, 3)
        assert batched.options.route == "batched"


@pytest.mark.parametrize("options", [{}, {"wrappers": [lambda env, rank: env]}], ids=["batched", "python_envs"])
def test_named_fields_from_a_worker_can_be_indexed_by_name(options):
    with envfactory.vectorized("dm_cartpole.swingup", seed=0, num_envs=2, backend="process", **options) as envs:
        envs.reset()
        expected = [qpos[1] for qpos in envs.get_attr("data.qpos")]
        assert [qpos["hinge_1"][0] for qpos in envs.get_attr("physics.named.data.qpos")] == expected
        named = pickle.loads(pickle.dumps(envs.get_attr("physics.named.model.body_mass")[0]))
        assert named["cart"] == 1
        assert [named.data.qpos["hinge_1"][0] for named in envs.get_attr("physics.named")] == expected


def test_reset_options_are_rejected():
    with envfactory.vectorized("dm_cartpole.swingup", seed=0) as envs, pytest.raises(ValueError, match="angle"):
        envs.reset(options={"angle": 0.5})
