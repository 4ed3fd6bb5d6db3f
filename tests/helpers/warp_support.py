"""Builds envs with engine="warp", on a GPU if there is one, and compares them with MuJoCo's own physics."""

import numpy as np
import torch

import envfactory
from envfactory.utils import trees

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
STATE_FIELDS = ("data.qpos", "data.qvel", "data.act", "data.qacc_warmstart")


def make_warp_envs(env_id, num_envs=4, seed=0, **options):
    return envfactory.vectorized(env_id, seed=seed, num_envs=num_envs, engine="warp", device=DEVICE, **options)


def make_cpu_envs(env_id, num_envs=4, seed=0, **options):
    """Return the same envs on MuJoCo's physics, with their results laid out as those of engine="warp"."""
    return envfactory.adapters.to_torch(envfactory.vectorized(env_id, seed=seed, num_envs=num_envs, **options))


def to_arrays(tree):
    return trees.download_tree(tree)


def copy_fields(source, target, names=STATE_FIELDS):
    for name in names:
        target.set_attr(name, list(source.get_attr(name)))


def run_steps(envs, step_count, seed=0):
    """Return the results of random steps as arrays, without the durations of episodes."""
    envs.action_space.seed(seed)
    results = []
    for _ in range(step_count):
        result = to_arrays(envs.step(trees.map_leaves(torch.as_tensor, envs.action_space.sample())))
        for info in (result[-1], result[-1].get("final_info", {})):
            info.get("episode", {}).pop("t", None)
        results.append(result)
    return results


def run_rollout(envs, step_count):
    with envs:
        return [to_arrays(envs.reset()), *run_steps(envs, step_count)]


def assert_trees_close(actual, expected, tolerance=2e-3, path="result"):
    """Compare nested results, whose floats may differ in their precision."""
    if isinstance(expected, dict):
        assert actual.keys() == expected.keys(), path
        for key in expected:
            assert_trees_close(actual[key], expected[key], tolerance, f"{path}[{key!r}]")
    elif isinstance(expected, list | tuple):
        for index, (item, expected_item) in enumerate(zip(actual, expected, strict=True)):
            assert_trees_close(item, expected_item, tolerance, f"{path}[{index}]")
    else:
        assert np.shape(actual) == np.shape(expected), path
        np.testing.assert_allclose(actual, expected, rtol=tolerance, atol=tolerance, err_msg=path)
