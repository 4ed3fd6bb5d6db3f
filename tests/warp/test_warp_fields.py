"""Every field and array function that a task can use gives the CPU's result with engine="warp", or an error."""

import operator

import mujoco
import numpy as np
import pytest
import torch
from custom_tasks import HOPPER_XML
from warp_support import DEVICE, assert_trees_close, make_cpu_envs, make_warp_envs, run_rollout, run_steps, to_arrays
from warp_tasks import make_task_class

import envfactory
from envfactory.tasks import field_names

RICH_XML = (
    HOPPER_XML.replace('timestep="0.005"', 'timestep="0.005" density="30" viscosity=".1" wind=".1 0 0"')
    .replace('name="coupling"', 'name="coupling" stiffness="1" damping=".1" range="-.1 .1"')
    .replace('mocap="true"', 'mocap="true" simple="false"')
    .replace('pos="0 0 .33"', 'pos="0 0 .33" euler="3 5 0"')
)
MODEL = mujoco.MjModel.from_xml_string(RICH_XML)
NORMALIZED_FIELDS = ("quat", "jnt_axis", "light_dir")
MODEL_FIELDS = [
    name
    for name in sorted(field_names.list_per_env_model_fields())
    if np.size(field_names.get_field(MODEL, name)) and np.asarray(field_names.get_field(MODEL, name)).dtype.kind == "f"
]


class Fall(envfactory.MujocoTask):
    xml_string = RICH_XML
    frame_skip = 3

    def reset_state(self, data, rng):
        data.qvel[:] = rng.normal(0, 1, self.model.nv)

    def compute_observation(self, data):
        poses = [data.geom_xpos, data.geom_xmat, data.site_xpos, data.cam_xpos, data.light_xpos, data.xipos]
        return self.xp.concat(
            [data.qpos, data.qvel, *(self.xp.reshape(pose, (len(pose), -1)) for pose in poses)], axis=1
        )

    def compute_reward(self, data, action):
        return data.time


def test_each_derived_field_matches_cpu():
    names = sorted(field_names.DERIVED_FIELD_STAGES)

    def compute_info(self, data):
        return {name: getattr(data, name) for name in self.field_names}

    # A field that is read alone must not rely on a computation for another one.
    groups = [["crb", "M", "qfrc_actuator", "act_dot"], ["subtree_angmom"], ["cvel", "qfrc_passive"], ["ncon"], names]
    for group in groups:
        task_class = type("Reader", (Fall,), {"compute_info": compute_info, "field_names": group})
        assert_trees_close(run_rollout(make_warp_envs(task_class), 3), run_rollout(make_cpu_envs(task_class), 3), 5e-3)


def test_each_model_field_has_the_effect_of_the_cpu_or_is_rejected():
    rng = np.random.default_rng(0)
    changed_names = []
    with make_warp_envs(Fall, 2) as envs, make_cpu_envs(Fall, 2) as cpu_envs:
        envs.reset(seed=0)
        default_obs = run_steps(envs, 4)[-1][0]
        for name in MODEL_FIELDS:
            default = np.asarray(field_names.get_field(MODEL, name))
            values = default * rng.uniform(0.8, 0.95, default.shape) + rng.uniform(0, 0.02, default.shape)
            if name.endswith(NORMALIZED_FIELDS):
                values /= np.linalg.norm(values, axis=-1, keepdims=True)
            if name.startswith("body_"):
                values[0] = default[0]  # The world.
            try:
                envs.set_attr(f"model.{name}", [values], [1])
            except AttributeError as error:
                assert "the model's XML" in str(error)
                continue
            cpu_envs.set_attr(f"model.{name}", [values], [1])
            observations = []
            for each_envs in (envs, cpu_envs):
                each_envs.reset(seed=0)
                observations.append(run_steps(each_envs, 4)[-1][0])
                each_envs.set_attr(f"model.{name}", [default], [1])
            assert_trees_close(*observations, tolerance=3e-3, path=name)
            if not np.allclose(observations[0][1], default_obs[1], atol=1e-2):
                changed_names.append(name)
    assert {"body_mass", "geom_size", "geom_pos", "dof_frictionloss", "actuator_gear", "opt.timestep"} <= set(
        changed_names
    )


def test_center_of_mass_of_a_simple_body_cannot_move():
    xml = RICH_XML.replace("</worldbody>", '<body pos="2 0 1"><freejoint/><geom size=".1"/></body></worldbody>')
    with make_warp_envs(Fall, env_specific_kwargs={"xml_string": xml}) as envs:
        positions = envs.get_attr("model.body_ipos")[0]
        positions[-1] = 0.01
        with pytest.raises(ValueError, match='simple="false"'):
            envs.set_attr("model.body_ipos", positions)


EXPRESSIONS = {
    "operators": lambda xp, x: np.array([1.0, 2.0]) * x - x / [2, 3] + np.float32(2) ** x + (x > np.zeros(2)),
    "creation": lambda xp, x: x + xp.zeros(2) + xp.ones((len(x), 2)) + xp.full((2,), 0.5) + xp.arange(2) + xp.eye(2)[0],
    "numbers": lambda xp, x: xp.minimum(0.1, x) + xp.sqrt(2.0) + xp.where(x > 0, x, 0) + xp.atan2(x, 1.0) + xp.pi,
    "reductions": lambda xp, x: xp.stack(
        [xp.max(x, axis=1), xp.mean(x, axis=1), xp.std(x, axis=1), x.sum(axis=1)], axis=1
    ),
    "logic": lambda xp, x: xp.astype(xp.any(x > 0, axis=1) & ~xp.all(xp.isfinite(x), axis=1), xp.float32) + 1,
    "matrices": lambda xp, x: x @ np.array([[1.0, 2], [3, 4]]) + xp.vecdot(x, x)[:, None],
    "cross": lambda xp, x: xp.linalg.cross(xp.concat([x, x[:, :1]], axis=1), xp.asarray([[0.0, 0, 1]])),
    "methods": lambda xp, x: x.copy().clip(-0.1, np.array([0.1, 0.2])).reshape(-1, 2, 1).astype(xp.float32),
    "reducing methods": lambda xp, x: x.std(axis=1) + x.var(axis=1) + x.max(axis=1) + x.min(1),
    "shaping methods": lambda xp, x: x.repeat(2, 1).reshape(-1, 2, 2).transpose(0, 2, 1).take([1], axis=2),
    "cross of 3 rows": lambda xp, x: xp.cross(xp.eye(3)[[1, 1, 2]], xp.eye(3))[0] * x[:, :1],
    "separated indices": lambda xp, x: xp.stack([x, 2 * x], axis=1)[:, :, None][:, 1, :, [0, 1]].transpose(1, 0, 2),
    "promotion": lambda xp, x: (1.0 - (x > 0)) * (x @ np.array([0, -1]))[:, None].astype(np.float32),
    "modified constant": lambda xp, x: operator.iadd(xp.reshape(np.zeros(x.shape), x.shape), x),
    "take": lambda xp, x: xp.take(x, xp.asarray([1, 0, 1]), axis=1) + x[:, np.array([0, 0, 1])],
    "constants": lambda xp, x: xp.concat([x, xp.broadcast_to(xp.asarray([[0.5]]), (len(x), 1))], axis=1),
}


def test_array_expressions_match_numpy():
    def compute_info(self, data):
        return {name: expression(self.xp, data.qpos) for name, expression in EXPRESSIONS.items()}

    def apply_action(self, data, action):
        controls = data.ctrl
        controls[:] = action
        controls += np.array([0.1, 0.2])
        controls[controls > 0.5] = 0.5
        controls[:, [1]] = 0

    task_class = make_task_class(compute_info=compute_info, apply_action=apply_action, max_episode_steps=None)
    expected = run_rollout(make_cpu_envs(task_class), 2)
    with torch.autocast(DEVICE):  # A policy's lower precision must not reach the task.
        assert_trees_close(run_rollout(make_warp_envs(task_class), 2), expected, 1e-4)


@pytest.mark.parametrize("seed", range(3))
def test_random_draws_equal_those_of_the_cpu(seed):
    def reset_state(self, data, rng):
        bounds = rng.uniform(1, 2, 1)
        draws = [rng.uniform(-bounds, bounds, 3), rng.normal([0, 5], 2.0, 2), 1.0 * rng.integers(-9, 9, 4), bounds]
        data.draws = self.xp.concat(draws, axis=1)

    task_class = make_task_class(
        state_fields={"draws": (10,), "previous_height": (), "goal": (2,)},
        reset_state=reset_state,
        compute_observation=lambda self, data: data.draws,
    )
    with make_warp_envs(task_class, 50, seed) as envs, make_cpu_envs(task_class, 50, seed) as cpu_envs:
        for options in (None, None, {"reset_mask": torch.arange(50) % 3 == 0}):
            obs, expected = to_arrays(envs.reset(options=options)[0]), cpu_envs.reset(options=options)[0]
            np.testing.assert_allclose(obs, expected, atol=1e-6)
