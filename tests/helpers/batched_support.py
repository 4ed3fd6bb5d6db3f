"""Helpers that compare a batched task with Python envs of the same ID."""

import contextlib

import gymnasium
import numpy as np
import pytest
from support import assert_trees_equal, skip_if_missing

import envfactory
from envfactory.simulators.dm_control.tasks import TASKS as DM_TASKS
from envfactory.simulators.gymnasium.tasks import TASKS as GYM_TASKS


def get_spec(env_id):
    return gymnasium.spec(env_id.removeprefix("Gym_"))


GYM_IDS = [
    f"Gym_{spec.id}"
    for spec in gymnasium.registry.values()
    if str(spec.entry_point).removeprefix("gymnasium.envs.") in GYM_TASKS and spec.id != "CartPole-v0"
]
CLASSIC_IDS = [env_id for env_id in GYM_IDS if "classic_control" in get_spec(env_id).entry_point]
MUJOCO_IDS = [env_id for env_id in GYM_IDS if env_id not in CLASSIC_IDS]
DM_IDS = [f"dm_{domain}.{task}" for domain, tasks in DM_TASKS.items() for task in tasks]
IGNORE_LIBRARY_WARNINGS = pytest.mark.filterwarnings(
    "ignore:np.append converted:FutureWarning",  # From Gymnasium's Acrobot.
    "ignore:Setting the shape:DeprecationWarning",  # From dm_control's indexing.
)


def parametrize_env_ids(*env_ids):
    """Run a test for each ID, and skip the IDs whose library is missing."""

    def get_required_modules(env_id):
        if env_id in CLASSIC_IDS:
            return []
        return ["dm_control" if env_id.startswith("dm_") else "mujoco"]

    parameters = [pytest.param(env_id, marks=skip_if_missing(*get_required_modules(env_id))) for env_id in env_ids]
    return pytest.mark.parametrize("env_id", parameters)


@contextlib.contextmanager
def make_env_pair(env_id, num_envs=None, **options):
    """Yield batched envs, and Python envs as a reference. An identity wrapper prevents batching of the latter."""
    num_envs = num_envs or (8 if env_id in CLASSIC_IDS else 3)
    batched_options = {"backend": "inline"} | options
    reference_options = options | {"wrappers": [lambda env, rank: env], "backend": "inline"}
    with (
        envfactory.vectorized(env_id, 7, num_envs, **batched_options) as batched,
        envfactory.vectorized(env_id, 7, num_envs, **reference_options) as reference,
    ):
        assert get_route(batched).startswith("batched"), get_route(batched)
        yield batched, reference


def get_route(envs):
    return envs.options.route


def generate_sticky_actions(envs, dtype=np.float32, seed=0):
    """Yield random actions, some out of range. Repeating an action reaches more states than resampling at each step."""
    rng = np.random.default_rng(seed)
    envs.action_space.seed(seed)
    actions = None
    while True:
        samples = envs.action_space.sample()
        if samples.dtype.kind == "f":
            samples = (samples * rng.uniform(0.5, 1.5, samples.shape)).astype(dtype)
        is_repeated = rng.random(len(samples)) < np.linspace(0, 0.95, len(samples))
        if actions is None:
            actions = samples
        else:
            actions = np.where(is_repeated.reshape(-1, *[1] * (samples.ndim - 1)), actions, samples)
        yield actions


def assert_same_bytes(actual, expected, path="result"):
    """Assert equality like `assert_trees_equal`, but faster for arrays, and distinguishing 0.0 from -0.0."""
    if type(expected) is dict and actual.keys() == expected.keys():
        for key in expected.keys() - {"episode"}:
            assert_same_bytes(actual[key], expected[key], f"{path}[{key!r}]")
        if "episode" in expected:
            assert_trees_equal(actual["episode"], expected["episode"], "['episode']")
    elif type(expected) is tuple:
        for index, pair in enumerate(zip(actual, expected, strict=True)):
            assert_same_bytes(*pair, f"{path}[{index}]")
    elif type(expected) is np.ndarray and expected.dtype != object:
        if (actual.dtype, actual.shape, actual.tobytes()) != (expected.dtype, expected.shape, expected.tobytes()):
            assert_trees_equal(actual, expected, path)
            pytest.fail(f"{path} differs in the sign of a zero")
    else:
        assert_trees_equal(actual, expected, path)


def compare_rollouts(batched, reference, step_count, dtype=np.float32, seed=0):
    """Step both vector envs with the same actions, assert that all results are equal, and return those of `batched`."""
    results = []
    for step, actions in zip(range(step_count), generate_sticky_actions(batched, dtype, seed), strict=False):
        result = batched.step(actions)
        results.append(result)
        assert_same_bytes(result, reference.step(actions), f"step {step}")
        _, _, terminated, truncated, _ = result
        ended = terminated | truncated
        if batched.metadata["autoreset_mode"].name == "DISABLED" and ended.any():
            assert_same_bytes(*(envs.reset(options={"reset_mask": ended}) for envs in (batched, reference)))
    return results
