"""`normalize`, and the arithmetic of the running statistics."""

import functools

import numpy as np
import pytest
from gymnasium import spaces
from gymnasium.wrappers.utils import RunningMeanStd
from hypothesis import given, settings
from hypothesis import strategies as st
from support import AUTORESET_MODES, assert_trees_equal, collect_rollout, continue_rollout
from toys import Sampler

from envfactory import train_test, vectorized
from envfactory.vector.running_statistics import update_statistics

VECTOR_SPACE = spaces.Box(-3, 50, (3,), np.float64)
DICT_SPACE = spaces.Dict(
    state=VECTOR_SPACE,
    mask=spaces.Box(0, 1, (4,)),
    grid=spaces.Box(0, 255, (2, 2), np.uint8),
    pair=spaces.Tuple((VECTOR_SPACE, spaces.Discrete(3))),
    level=spaces.Discrete(3),
)


def make_envs(space=DICT_SPACE, **options):
    return vectorized(functools.partial(Sampler, space), 0, 3, **{"backend": "inline"} | options)


def collect_steps(space=DICT_SPACE, **options):
    with make_envs(space, **options) as envs:
        steps = [result for result in collect_rollout(envs, 12) if len(result) == 5]
        return envs.single_observation_space, steps


@pytest.mark.parametrize("mode", AUTORESET_MODES)
@pytest.mark.parametrize("names", [["reward"], ["observation"], ["state"], ["pair", "reward", "state"]])
def test_listed_entries_are_normalized_as_by_default_and_the_others_are_raw(mode, names):
    raw_space, raw_steps = collect_steps(autoreset_mode=mode)
    full_space, full_steps = collect_steps(autoreset_mode=mode, gae_gamma=0.9)
    space, steps = collect_steps(autoreset_mode=mode, gae_gamma=0.9, normalize=names)

    def select_entries(raw, full):
        return {key: full[key] if key in names or "observation" in names else raw[key] for key in DICT_SPACE}

    assert dict(space) == select_entries(raw_space, full_space)
    for step, raw_step, full_step in zip(steps, raw_steps, full_steps, strict=True):
        assert_trees_equal(step[0], select_entries(raw_step[0], full_step[0]))
        assert_trees_equal(step[1], (full_step if "reward" in names else raw_step)[1])
        for row in np.flatnonzero(step[4].get("_final_obs", ())):
            expected = select_entries(raw_step[4]["final_obs"][row], full_step[4]["final_obs"][row])
            assert_trees_equal(step[4]["final_obs"][row], expected)


def test_reward_alone_leaves_an_array_observation_raw():
    space, steps = collect_steps(VECTOR_SPACE, gae_gamma=0.9, normalize="reward")
    assert space == VECTOR_SPACE
    assert_trees_equal([step[::4] for step in steps], [step[::4] for step in collect_steps(VECTOR_SPACE)[1]])


@pytest.mark.parametrize("entry_space", [DICT_SPACE["grid"], spaces.Box(0, 255, ())])
def test_key_selects_a_box_of_any_shape_and_dtype(entry_space):
    space = spaces.Dict(entry=entry_space)
    with make_envs(space) as envs:
        raw_values = envs.reset()[0]["entry"].astype(float)
    with make_envs(space, gae_gamma=0.9, normalize=["entry"]) as envs:
        obs, _ = envs.reset()
        assert envs.observation_space.contains(obs)
    np.testing.assert_allclose(obs["entry"], (raw_values - raw_values.mean(0)) / raw_values.std(0), atol=0.01)


def test_key_named_observation_selects_only_that_entry():
    space = spaces.Dict(observation=VECTOR_SPACE, action_mask=DICT_SPACE["mask"])
    with make_envs(space, gae_gamma=0.9, normalize=["observation"]) as envs:
        assert envs.single_observation_space["observation"] == spaces.Box(-10, 10, (3,))
        assert envs.single_observation_space["action_mask"] == DICT_SPACE["mask"]


def test_checkpoint_and_statistics_file_need_the_same_entries(tmp_path):
    with make_envs(gae_gamma=0.9, normalize=["state", "reward"]) as envs:
        collect_rollout(envs, 5)
        data = envs.checkpoint()
        envs.normalizer.save(tmp_path / "normalizer.json")
        expected = continue_rollout(envs, 5)
    with make_envs(gae_gamma=0.9, normalize={"reward", "state"}) as envs:
        envs.restore(data)
        assert_trees_equal(continue_rollout(envs, 5), expected)
    with make_envs(gae_gamma=0.9) as envs:
        with pytest.raises(ValueError, match=r"whose normalize is .*reward.*state"):
            envs.restore(data)
        with pytest.raises(ValueError, match="statistics of shapes"):
            envs.normalizer.load(tmp_path / "normalizer.json")


def test_restoring_the_test_env_keeps_newer_training_statistics():
    options = {"gae_gamma": 0.9, "normalize": ["observation"], "backend": "inline"}
    train, test = train_test(functools.partial(Sampler, VECTOR_SPACE), 0, 2, 1, **options)
    with train, test:
        test.reset()
        data = test.checkpoint()
        collect_rollout(train, 5)
        expected = train.normalizer.get_state()
        test.restore(data)
        assert train.normalizer.get_state() == expected


@pytest.mark.parametrize(
    ("space", "options", "message"),
    [
        (DICT_SPACE, {"normalize": ["stat"]}, "cannot have 'stat' here. Did you mean.*state"),
        (DICT_SPACE, {"normalize": ["level"]}, r"'level', but Discrete\(3\) has no float vector"),
        (VECTOR_SPACE, {"normalize": ["state"]}, "not a Dict"),
        (DICT_SPACE["grid"], {"normalize": ["observation"]}, "transforms.rescale"),
        (VECTOR_SPACE, {"normalize": []}, "normalize is empty"),
        (VECTOR_SPACE, {"normalize": True}, "gae_gamma turns normalization on"),
        (VECTOR_SPACE, {"normalize": {"reward": False}}, "normalize must be a list"),
        (VECTOR_SPACE, {"normalize": ["reward"], "gae_gamma": None}, "Pass gae_gamma too"),
    ],
)
def test_errors_name_the_cause_and_leave_no_log(space, options, message, tmp_path):
    with pytest.raises((TypeError, ValueError), match=message):
        make_envs(space, **{"gae_gamma": 0.9, "log_dir": tmp_path, "vis_interval": None} | options)
    assert not [path for path in tmp_path.rglob("*") if path.is_file()]


@settings(max_examples=150, deadline=None, derandomize=True, database=None)
@given(
    row_count=st.sampled_from([1, 7, 63, 64, 200, 9000]),
    shape=st.sampled_from([(), (1,), (2,), (4,), (8,), (9,), (33,), (1, 1), (3, 1), (4, 5)]),
    seed=st.integers(0, 2**31),
)
def test_statistics_are_bit_identical_to_gymnasiums(row_count, shape, seed):
    rng = np.random.default_rng(seed)
    stats = RunningMeanStd(shape=shape)
    expected = RunningMeanStd(shape=shape)
    for _ in range(3):
        values = rng.normal(3, 10 ** rng.uniform(-3, 6), (row_count, *shape))
        update_statistics(stats, values)
        expected.update(values)
    assert_trees_equal(vars(stats), vars(expected))
