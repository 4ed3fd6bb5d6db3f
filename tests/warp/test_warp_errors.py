"""With engine="warp", no wrong result is silent, and what it cannot do is rejected with the alternative."""

import numpy as np
import pytest
import torch
from support import assert_trees_equal
from warp_support import DEVICE, assert_trees_close, make_cpu_envs, make_warp_envs, run_rollout, run_steps
from warp_tasks import ARM_XML, Reach, make_task_class

import envfactory
from envfactory.core.errors import MissingDependency
from envfactory.randomization import sample_uniform

pytestmark = pytest.mark.usefixtures("replay_graphs")

STUDS = "".join(f'<geom type="sphere" size=".02" pos="{index / 200 - 0.1} 0 -.03"/>' for index in range(36))
STUDDED_XML = ARM_XML.replace('<site name="imu"/>', f'<site name="imu"/>{STUDS}').replace("0 0 .7", "0 0 .08")


class Drop(Reach):
    """All studs touch the floor at once, which needs more constraints than the initial buffers hold."""

    xml_string = STUDDED_XML
    start_angle = -0.05

    def reset_state(self, data, rng):
        data.qpos[:, 0] = self.start_angle + rng.uniform(0, 0.002)
        data.qpos[:, 1] = -data.qpos[:, 0]

    def apply_action(self, data, action):
        data.ctrl[:] = action / 100

    def compute_termination(self, data):
        return data.time < 0

    def compute_info(self, data):
        return {"contact_count": data.ncon, "torque": data.qfrc_constraint / 100}


@pytest.mark.parametrize("start_angle", [-0.05, 0.12], ids=["in a step", "in a reset"])
def test_overflow_grows_the_buffers_and_repeats_the_operation(start_angle):
    options = {
        "env_specific_kwargs": {"start_angle": start_angle},
        "max_episode_steps": 8,
        "reward_fn": lambda step: step.next_obs[:, 0] - step.obs[:, 0],
    }
    expected = run_rollout(make_cpu_envs(Drop, **options), 12)
    contact_count = max(result[-1]["contact_count"].max() for result in expected)
    envs = make_warp_envs(Drop, **options)
    initial_sizes = envs.get_attr("buffer_sizes")[0]
    assert initial_sizes.constraint_count < 4 * contact_count
    assert_trees_close(run_rollout(envs, 12), expected, 1e-2)


def test_checkpoint_has_the_grown_buffers():
    with make_warp_envs(Drop) as envs, make_warp_envs(Drop) as new_envs:
        envs.reset()
        run_steps(envs, 8)
        assert envs.get_attr("buffer_sizes") != new_envs.get_attr("buffer_sizes")
        new_envs.restore(envs.checkpoint())
        assert envs.get_attr("buffer_sizes") == new_envs.get_attr("buffer_sizes")
        assert_trees_equal(run_steps(new_envs, 8), run_steps(envs, 8))


def test_unstable_env_is_named():
    with make_warp_envs(Reach) as envs:
        envs.reset()
        envs.set_attr("data.qvel", np.array([1e20, 0]), [2])
        with pytest.raises(envfactory.EnvError, match="The simulation is unstable") as error:
            run_steps(envs, 1)
    assert list(error.value.ranks) == [2]


@pytest.mark.parametrize(
    ("attributes", "options", "message"),
    [
        ({}, {"action_fn": lambda actions: actions / 0}, "infinite value in the action"),
        ({}, {"reward_fn": lambda step: step.reward / 0}, "reward_fn must return values that are finite"),
        ({}, {"reward_fn": lambda step: step.action}, r"reward_fn must return .* shape \(4,\)"),
        ({}, {"termination_fn": lambda step: step.reward}, "termination_fn must return booleans"),
        ({"compute_reward": lambda self, data, action: data.time / 0}, {}, "infinite value in the reward"),
        ({"compute_observation": lambda self, data: 1 / data.ctrl}, {}, "infinite value in the observation"),
        ({"compute_reward": lambda self, data, action: action}, {}, r"Variant.compute_reward must .* shape \(4,\)"),
        ({"compute_observation": lambda self, data: np.abs(data.qpos)}, {}, "self.xp"),
        ({"compute_observation": lambda self, data: np.stack([data.qpos])}, {}, "self.xp"),
        ({"compute_observation": lambda self, data: data.qposs}, {}, "Did you mean data.qpos"),
        ({"compute_observation": lambda self, data: data.qpos.zero_()}, {}, "data.qpos is read-only"),
        ({"reset_state": lambda self, data, rng: setattr(data, "xpos", 0)}, {}, "data.xpos is read-only"),
        ({"reset_state": lambda self, data, rng: self.model.body_mass.fill(1)}, {}, "has modified self.model"),
        ({}, {"randomize": {"model.opt.density": sample_uniform(1, 2)}}, "it is 0 in the model"),
        ({}, {"randomize": {"model.jnt_axis": lambda values, rng: values}}, "model.jnt_axis cannot change"),
        ({}, {"randomize": {"reward_scale": sample_uniform(1, 2)}}, "state_fields"),
    ],
)
def test_invalid_task_or_function_is_an_error(attributes, options, message):
    with pytest.raises((envfactory.EnvError, ValueError), match=message):
        run_rollout(make_warp_envs(make_task_class(**attributes), **options), 2)


def test_invalid_call_changes_nothing():
    expected = run_rollout(make_warp_envs(Reach), 3)[1:]
    with make_warp_envs(Reach) as envs:
        envs.reset()
        with pytest.raises(ValueError, match=r"shape \(4, 2\)"):
            envs.step(torch.zeros(4, 3, device=DEVICE))
        with pytest.raises(ValueError, match="state_fields"):
            envs.set_attr("reward_scale", [1, 2, 3, 4])
        with pytest.raises(TypeError, match="without engine='warp'"):
            envs.apply(lambda env: None)
        assert_trees_equal(run_steps(envs, 3), expected)


@pytest.mark.parametrize(
    ("env_id", "options", "message"),
    [
        ("Gym_CartPole-v1", {}, "does not use MuJoCo"),
        ("Gym_FrozenLake-v1", {}, "no batched version"),
        ("dm_fish.swim", {}, "no batched version"),
        ([Reach, make_task_class()], {}, "several tasks"),
        (Reach, {"wrappers": [lambda env, rank: env]}, "without engine='warp'"),
        (Reach, {"preprocessing_fn": envfactory.transforms.flatten}, "preprocessing_fn. Transform the tensors"),
        (Reach, {"record_rollouts": True}, "record_rollouts"),
        (Reach, {"backend": "process"}, "replica"),
        (Reach, {"num_workers": 2}, "replica"),
        (Reach, {"on_crash": "restart"}, "checkpoint"),
        (Reach, {"step_timeout": 5}, "step_timeout"),
        (Reach, {"batch_size": 2}, "batch_size"),
        (Reach, {"reset_options": {"level": 1}}, "reset option"),
        (Reach, {"sensors": {"rgb": {"size": (4096, 4096)}}, "num_envs": 4096}, "GB"),
    ],
)
def test_unsupported_request_is_rejected(env_id, options, message):
    with pytest.raises(ValueError, match=message):
        make_warp_envs(env_id, **options)


def test_missing_gpu_is_one_clear_error():
    with pytest.raises((MissingDependency, ValueError), match=r'device="cpu"|last visible GPU'):
        envfactory.vectorized(Reach, engine="warp", device=torch.cuda.device_count())
