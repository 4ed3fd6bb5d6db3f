"""Writes through the results of `get_attr` reach batched envs that `backend="auto"` has moved to workers."""

import copy
import pickle

import mujoco
import numpy as np
import pytest
from gymnasium.error import AlreadyPendingCallError, ClosedEnvironmentError
from support import assert_trees_equal, collect_rollout

from envfactory import vectorized
from envfactory.execution import batched_layout
from envfactory.utils import system

ENV_COUNT = 6


def keep_observation(space):
    return lambda obs: obs, space


@pytest.fixture(autouse=True)
def force_workers(monkeypatch):
    monkeypatch.setattr(system, "count_usable_cores", lambda: 2)
    monkeypatch.setattr(batched_layout, "choose_layout", lambda *_: batched_layout.BatchedLayout(2, 1))
    monkeypatch.setattr(batched_layout, "MIN_ENVS_FOR_TRANSFORM_WORKERS", ENV_COUNT)


def modify_gymnasium_envs(envs):
    """Write to the last three envs, both before and after they are unbatched, and return what was read."""
    model = envs.get_attr("model")[5]
    model.opt.gravity[2] = -1
    model.opt.timestep = 0.003
    masses = envs.get_attr("model")[5].body_mass
    model.body("thigh").mass[0] = 7
    masses[3:] *= 2
    model.geom_friction[1][0] = 0.1
    model.dof_damping *= 3
    envs.call("model.body", "torso")[4].mass = 9
    envs.call_async("data")
    envs.call_wait()[3].qvel[0] = 2
    sample = envs.get_attr("np_random")[4].random()
    return [sample, np.array(model.body_mass), envs.call("get_body_com", "foot"), envs.get_attr("model.opt.gravity")]


def modify_dm_control_envs(envs):
    physics = envs.get_attr("physics")[5]
    physics.named.model.body_mass["pole_1"] = 0.5
    physics.model.opt.gravity[2] = -1
    return [physics.time(), np.array(physics.named.data.xpos["cart"])]


@pytest.mark.parametrize(
    ("env_id", "modify_envs", "options"),
    [
        ("Gym_Hopper-v5", modify_gymnasium_envs, {}),
        ("Gym_Hopper-v5", modify_gymnasium_envs, {"preprocessing_fn": keep_observation}),
        ("dm_cartpole.swingup", modify_dm_control_envs, {}),
    ],
)
def test_writes_have_the_same_effect_as_in_the_main_process(env_id, modify_envs, options):
    results = []
    for backend in ("auto", "inline"):
        with vectorized(env_id, 0, ENV_COUNT, backend=backend, **options) as envs:
            envs.reset()
            values = modify_envs(envs)
            results.append([values, envs.step(np.zeros(envs.action_space.shape)), collect_rollout(envs, 5)])
            assert "unbatched" in envs.options.route
    assert_trees_equal(*results)


def test_reads_keep_the_env_batched_and_misuse_raises():
    with vectorized("Gym_Hopper-v5", 0, ENV_COUNT) as envs:
        envs.reset()
        model = envs.get_attr("model")[5]
        data = envs.get_attr("data")[5]
        actions = np.zeros(envs.action_space.shape)
        observation = envs.step(actions)[0][5]
        assert isinstance(data, mujoco.MjData)
        assert not hasattr(data, "missing")
        for current_data in (data, copy.deepcopy(data), pickle.loads(pickle.dumps(data))):
            np.testing.assert_array_equal(current_data.qpos[1:], observation[:5])
        assert mujoco.mj_name2id(copy.copy(model), mujoco.mjtObj.mjOBJ_BODY, "torso") == 1
        with pytest.raises(TypeError, match="runs in a worker process"):
            mujoco.mj_forward(model, data)
        with pytest.raises(ValueError, match="read-only"):
            data.qpos.fill(0)
        assert envs.options.route == "batched"

        envs.step_async(actions)
        with pytest.raises(AlreadyPendingCallError):
            data.time = 0
        envs.step_wait()
    with pytest.raises(ClosedEnvironmentError):
        data.time = 0


def test_process_backend_still_returns_copies():
    with vectorized("Gym_Hopper-v5", 0, 2, backend="process", num_workers=1) as envs:
        assert type(envs.get_attr("model")[0]) is mujoco.MjModel
