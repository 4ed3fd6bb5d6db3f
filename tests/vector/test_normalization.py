"""`gae_gamma`. tests/adapters/test_vec_normalize.py compares it with Stable-Baselines3."""

import json
import pickle

import numpy as np
import pytest
from gymnasium import spaces
from hypothesis import given, settings
from hypothesis import strategies as st
from support import AUTORESET_MODES, assert_trees_equal, collect_rollout
from toys import Counter, Sampler

from envfactory import vectorized

VECTOR_SPACE = spaces.Box(-3, 50, (3,))
MIXED_SPACE = spaces.Dict(
    state=VECTOR_SPACE,
    rgb=spaces.Box(0, 255, (4, 4, 3), np.uint8),
    depth=spaces.Box(0, 9, (4, 4, 1)),
    ram=spaces.Box(0, 255, (8,), np.uint8),
    pair=spaces.Tuple((VECTOR_SPACE, spaces.Discrete(3))),
)


def create_envs(space=VECTOR_SPACE, **options):
    options = {"seed": 0, "num_envs": 3, "gae_gamma": 0.9, "backend": "inline"} | options
    return vectorized(lambda: Sampler(space), **options)


def get_moments(stats):
    return stats.mean, stats.var, stats.count


def assert_statistics_match(stats, values):
    """The running statistics begin with a count of 1e-4, at mean 0 and variance 1."""
    assert stats.count == pytest.approx(len(values) + 1e-4)
    np.testing.assert_allclose(stats.mean, np.mean(values, 0), rtol=1e-3, atol=1e-3)
    np.testing.assert_allclose(stats.var, np.var(values, 0), rtol=1e-3, atol=1e-2)


@pytest.mark.parametrize("mode", AUTORESET_MODES)
@pytest.mark.parametrize(("limit", "length"), [(None, 3), (2, 2)], ids=["terminated", "truncated"])
def test_statistics_count_only_stepped_transitions_and_returns_reset_at_episode_end(mode, limit, length):
    options = {"autoreset_mode": mode, "max_episode_steps": limit, "backend": "inline"}
    with vectorized(Counter, seed=0, num_envs=2, gae_gamma=0.5, **options) as envs:
        collect_rollout(envs, 10 * (length + (mode == "next_step")))
        assert_statistics_match(envs.normalizer.returns, [1, 1.5, 1.75][:length] * 20)
        obs_stats = envs.normalizer.observations
        assert obs_stats.count == pytest.approx(2 * (10 * length + 1) + 1e-4)
        assert obs_stats.mean[0] == pytest.approx(10 * sum(range(length)) / (10 * length + 1), rel=1e-4)


@settings(max_examples=20, deadline=None, derandomize=True, database=None)
@given(
    st.lists(st.tuples(st.booleans(), st.lists(st.integers(0, 3), min_size=1, unique=True)), min_size=5, max_size=30)
)
def test_partial_steps_and_resets_count_only_training_observations(calls):
    options = {"num_envs": 4, "num_val_processes": 1}
    with create_envs(**options) as envs, create_envs(gae_gamma=None, **options) as raw:
        envs.reset()
        counted_obs = list(raw.reset()[0][:3])
        returns = []
        discounted_returns = np.zeros(4)
        for is_reset, env_ids in calls:
            training = np.array(env_ids) < 3
            if is_reset:
                mask = {"reset_mask": np.isin(range(4), env_ids)}
                obs = envs.reset(options=mask)[0][env_ids]
                raw_obs = raw.reset(options=mask)[0][env_ids]
                discounted_returns[env_ids] = 0
            else:
                obs, reward, *_ = envs.step([0] * len(env_ids), env_ids)
                raw_obs, raw_reward, terminated, truncated, _ = raw.step([0] * len(env_ids), env_ids)
                discounted_returns[env_ids] = discounted_returns[env_ids] * 0.9 + raw_reward
                returns += list(discounted_returns[env_ids][training])
                discounted_returns[env_ids] *= ~(terminated | truncated)
                assert_trees_equal(reward[~training], raw_reward[~training])
            counted_obs += list(raw_obs[training])
            assert_trees_equal(obs, envs.normalizer.normalize(raw_obs))
        assert_statistics_match(envs.normalizer.observations, counted_obs)
        if returns:
            assert_statistics_match(envs.normalizer.returns, returns)


@pytest.mark.parametrize("frame_stack", [None, 2])
def test_only_float_vectors_are_normalized_including_final_observations(frame_stack):
    with (
        create_envs(MIXED_SPACE, frame_stack=frame_stack) as envs,
        create_envs(MIXED_SPACE, gae_gamma=None, frame_stack=frame_stack) as raw,
    ):
        envs.reset()
        raw.reset()
        for _ in range(20):
            (obs, *_, info) = envs.step([0] * 3)
            (raw_obs, *_, raw_info) = raw.step([0] * 3)
            assert obs in envs.observation_space
            final_pairs = zip(info.get("final_obs", ()), raw_info.get("final_obs", ()), strict=True)
            for normalized, original in [(obs, raw_obs), *(pair for pair in final_pairs if pair[0] is not None)]:
                assert_trees_equal(normalized, envs.normalizer.normalize(original))
                assert_trees_equal(*([tree[key] for key in ("rgb", "depth", "ram")] for tree in (normalized, original)))
                assert (normalized["state"] != original["state"]).all() and (
                    normalized["pair"][0] != original["pair"][0]
                ).all()
            if "episode" in info:
                assert_trees_equal(info["episode"]["r"], raw_info["episode"]["r"])


def test_results_do_not_depend_on_sharding():
    with create_envs() as inline, create_envs(backend="process", num_workers=2) as sharded:
        assert_trees_equal(collect_rollout(sharded, 20), collect_rollout(inline, 20))


def test_frozen_statistics_are_used_but_not_updated():
    with create_envs() as envs:
        collect_rollout(envs, 10)
        normalizer = envs.normalizer
        before = get_moments(normalizer.observations), get_moments(normalizer.returns)
        normalizer.freeze()
        assert_trees_equal(collect_rollout(envs, 10, seed=1), collect_rollout(envs, 10, seed=1))
        assert_trees_equal((get_moments(normalizer.observations), get_moments(normalizer.returns)), before)
        normalizer.unfreeze()
        envs.step([0] * 3)
        assert normalizer.returns.count == pytest.approx(before[1][2] + 3)


def test_non_finite_value_does_not_corrupt_the_statistics():
    class NonFiniteEnv(Counter):
        def step(self, action):
            obs, reward, *rest = super().step(action)
            return (np.array([np.nan, np.inf, 0]), np.nan, *rest) if action else (obs, reward, *rest)

    with vectorized(NonFiniteEnv, seed=0, gae_gamma=0.9) as envs:
        envs.reset()
        obs, reward, *_ = envs.step([1])
        assert np.isnan(obs[0, 0]) and obs[0, 1] == 10 and np.isnan(reward[0])
        obs, reward, *_ = envs.step([0])
        assert np.isfinite(obs).all() and np.isfinite(reward).all()


def test_half_precision_does_not_overflow():
    with create_envs(spaces.Box(-1000, 1000, (2,), np.float16)) as envs:
        collect_rollout(envs, 100)
        np.testing.assert_allclose(envs.normalizer.observations.var, 2000**2 / 12, rtol=0.2)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig"])
def test_loaded_normalizer_continues_exactly_like_the_saved_one(tmp_path, encoding):
    path = tmp_path / "new directory" / "normalizer.json"
    with create_envs(MIXED_SPACE) as trained, create_envs(MIXED_SPACE) as fresh:
        collect_rollout(trained, 20)
        trained.normalizer.save(path)
        assert json.loads(path.read_text())["format_version"] == 1 and list(path.parent.iterdir()) == [path]
        path.write_text(path.read_text(), encoding)
        fresh.normalizer.load(str(path))
        assert_trees_equal(collect_rollout(fresh, 10, seed=5), collect_rollout(trained, 10, seed=5))


@pytest.mark.parametrize("other", [{"space": spaces.Box(0, 1, (4,))}, {"space": MIXED_SPACE}, {"frame_stack": 2}])
def test_loading_into_other_spaces_is_rejected(tmp_path, other):
    with create_envs() as saved, create_envs(**other) as envs:
        saved.normalizer.save(tmp_path / "stats")
        with pytest.raises(ValueError, match=r"holds statistics of shapes .*\(3,\).* this env has"):
            envs.normalizer.load(tmp_path / "stats")


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda text: text[:-9], "damaged"),
        (lambda text: b"[]", "damaged"),
        (lambda text: pickle.dumps({}), "not written by normalizer.save"),
        (lambda text: text.replace(b'"var": [', b'"var": [-'), "damaged"),
        (lambda text: text.replace(b'"var": [', b'"var": [1, '), "damaged"),
        (lambda text: text.replace(b'"format_version": 1', b'"format_version": 2'), "version 2. Upgrade"),
    ],
)
def test_invalid_file_is_rejected_and_changes_nothing(tmp_path, damage, message):
    path = tmp_path / "stats"
    with create_envs() as saved, create_envs() as envs:
        collect_rollout(saved, 5)
        saved.normalizer.save(path)
        path.write_bytes(damage(path.read_bytes()))
        with pytest.raises(ValueError, match=message):
            envs.normalizer.load(path)
        assert envs.normalizer.returns.count == envs.normalizer.observations.count == 1e-4
