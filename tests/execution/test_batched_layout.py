"""`backend="auto"` splits a batched task over processes if that is faster, and the results stay the same."""

import functools
import threading

import mujoco
import numpy as np
import pytest
from custom_tasks import PLUGIN_XML, Hop
from gymnasium import spaces
from support import assert_trees_equal, collect_rollout

from envfactory import EnvError, transforms, vectorized
from envfactory.execution import batched_layout, placement
from envfactory.execution.batched_layout import BatchedLayout, choose_layout
from envfactory.utils import system

SCALE = 1
LOCK = threading.Lock()


class ScaledHop(Hop):
    def compute_reward(self, data, action):
        return self.xp.full(len(action), float(SCALE))


class PluginHop(ScaledHop):
    xml_string = PLUGIN_XML


def keep_observation(space, *arguments):
    return lambda obs: obs, space


def observe_scale(space):
    return lambda obs: np.float32(SCALE), spaces.Box(0, 2, ())


def observe_under_lock(space):
    with LOCK:
        return keep_observation(space)


def import_user_module(space):
    import toys  # noqa: F401

    return keep_observation(space)


def make_closure(scale):
    return lambda space: (lambda obs: scale * obs, space)


def add_global_noise(space):
    return lambda obs: obs + np.random.random(), spaces.Box(-np.inf, np.inf, space.shape, np.float64)


@pytest.fixture
def shard_plans(monkeypatch):
    """The env count and the thread count of each shard of the latest vector env, on a machine with 4 cores."""
    plans = []
    initialize = placement.Placement.__init__

    def record_plans(self, *args):
        initialize(self, *args)
        plans[:] = [(len(assignment.plan.ranks), assignment.plan.num_threads) for assignment in self.assignments]

    monkeypatch.setattr(placement.Placement, "__init__", record_plans)
    monkeypatch.setattr(system, "count_usable_cores", lambda: 4)
    return plans


def test_layout_depends_on_the_core_count_and_the_serial_part():
    assert choose_layout(physics_seconds=0.02, serial_seconds=0.001, core_count=2) is None
    assert choose_layout(physics_seconds=0.02, serial_seconds=0.001, core_count=64) == (8, 8)
    assert choose_layout(physics_seconds=0.002, serial_seconds=0.0001, core_count=64) is None
    assert choose_layout(physics_seconds=0, serial_seconds=0.001, core_count=2) == (2, 1)


def test_layout_never_exceeds_the_cores():
    rng = np.random.default_rng(0)
    for core_count in range(1, 130):
        layout = choose_layout(*10 ** rng.uniform(-5, 0, 2), core_count)
        if layout:
            assert 2 <= layout.shard_count <= layout.shard_count * layout.threads_per_shard <= core_count


@pytest.mark.parametrize(
    ("options", "expected_shard_count"),
    [
        ({}, 4),
        ({"num_workers": 2}, 2),
        ({"num_workers": 1}, 1),
        ({"backend": "inline"}, 1),
        ({"reward_fn": lambda step: step.reward}, 1),
    ],
)
def test_large_classic_control_batch_is_split_unless_the_options_need_one_batch(
    shard_plans, options, expected_shard_count
):
    vectorized("Gym_Acrobot-v1", 0, 1024, **options).close()
    assert len(shard_plans) == expected_shard_count


@pytest.mark.parametrize("task", ["Gym_Acrobot-v1", "Gym_InvertedPendulum-v5"])
def test_shards_with_threads_match_one_batch_and_load_its_states(shard_plans, monkeypatch, task):
    with vectorized(task, 0, 24) as one_batch:
        assert shard_plans == [(24, 4)]
        monkeypatch.setattr(batched_layout, "choose_layout", lambda *_: BatchedLayout(2, 2))
        with vectorized(task, 0, 24) as shards:
            assert shard_plans == [(12, 2), (12, 2)]
            assert_trees_equal(collect_rollout(shards, 25), collect_rollout(one_batch, 25))
            one_batch.reset(seed=7)
            shards.set_state(one_batch.get_state())
            assert_trees_equal(collect_rollout(shards, 12), collect_rollout(one_batch, 12))


@pytest.mark.parametrize(
    ("preprocessing_fn", "num_envs", "expected_shard_count"),
    [
        (add_global_noise, 63, 1),
        (add_global_noise, 64, 4),
        (transforms.compose(transforms.flatten, transforms.add_noise(0.1), transforms.cast(np.float32)), 64, 1),
        (transforms.compose(transforms.add_noise(0.1), add_global_noise), 64, 4),
        (transforms.compose(add_global_noise, observe_scale), 64, 1),
        (lambda space: keep_observation(space), 64, 4),
        (lambda space: observe_scale(space), 64, 1),
        (lambda space, size=(2, 3): keep_observation(space), 64, 4),
        (lambda space, statistics=[]: keep_observation(space), 64, 1),
        (functools.partial(lambda size, space: keep_observation(space), 2), 64, 4),
        (functools.partial(lambda settings, space: keep_observation(space), {}), 64, 1),
        (lambda space: keep_observation(space, globals()), 64, 1),
        (make_closure(1), 64, 1),
        (observe_under_lock, 64, 1),
        (import_user_module, 64, 1),
    ],
)
def test_user_transform_of_many_envs_is_split_only_if_it_is_self_contained(
    shard_plans, preprocessing_fn, num_envs, expected_shard_count
):
    vectorized("Gym_CartPole-v1", 0, num_envs, preprocessing_fn=preprocessing_fn).close()
    assert len(shard_plans) == expected_shard_count


def test_user_transform_in_workers_matches_one_batch(monkeypatch):
    monkeypatch.setattr(system, "count_usable_cores", lambda: 2)
    rollouts = []
    for backend in ("auto", "inline"):
        with vectorized("Gym_CartPole-v1", 0, 64, backend=backend, preprocessing_fn=add_global_noise) as envs:
            rollouts.append(collect_rollout(envs, 30))
    assert_trees_equal(*rollouts)


@pytest.mark.parametrize(
    ("task", "options", "result_index", "expected"),
    [
        (ScaledHop, {}, 1, 2),
        (ScaledHop, {"preprocessing_fn": keep_observation}, 1, 2),
        (PluginHop, {}, 1, 1),
        ("Gym_CartPole-v1", {"preprocessing_fn": observe_scale}, 0, 2),
        ("Gym_CartPole-v1", {"preprocessing_fn": keep_observation, "reward_fn": lambda s: SCALE * s.reward}, 1, 2),
    ],
)
@pytest.mark.parametrize("core_count", [1, 2])
def test_later_change_of_a_global_reaches_the_same_envs_on_any_core_count(
    monkeypatch, core_count, task, options, result_index, expected
):
    monkeypatch.setattr(system, "count_usable_cores", lambda: core_count)
    monkeypatch.setattr(batched_layout, "SECONDS_PER_ROUND_TRIP", -1)  # Every batch is faster when it is split.
    with vectorized(task, 0, 64, **options) as envs:
        envs.reset()
        monkeypatch.setitem(globals(), "SCALE", 2)
        assert np.unique(envs.step(envs.action_space.sample())[result_index]).tolist() == [expected]


def test_mujoco_function_accepts_the_model_of_the_first_env_with_a_user_transform(monkeypatch):
    monkeypatch.setattr(system, "count_usable_cores", lambda: 2)
    with vectorized("Gym_Hopper-v5", 0, 64, preprocessing_fn=keep_observation) as envs:
        envs.reset()
        assert mujoco.mj_name2id(envs.get_attr("model")[0], mujoco.mjtObj.mjOBJ_BODY, "foot") == 4


def test_later_mujoco_callback_raises_because_it_would_miss_the_workers(monkeypatch):
    monkeypatch.setattr(batched_layout, "choose_layout", lambda *_: BatchedLayout(2, 1))
    with vectorized("Gym_InvertedPendulum-v5", 0, 12) as envs:
        envs.reset()
        mujoco.set_mjcb_control(lambda model, data: None)
        try:
            with pytest.raises(EnvError, match=r"callback was installed.*before.*backend='inline'"):
                envs.step(envs.action_space.sample())
        finally:
            mujoco.set_mjcb_control(None)
