"""Comparison of `gae_gamma` with Stable-Baselines3's VecNormalize."""

import functools

import numpy as np
import pytest
from gymnasium import spaces
from stable_baselines3.common.vec_env import DummyVecEnv, VecNormalize
from support import AUTORESET_MODES
from toys import Sampler
from trainer_toys import SENSOR_SPACE

from envfactory import vectorized
from envfactory.utils import trees

GAMMA = 0.9
VECTOR_SPACE = spaces.Box(-3, 50, (3,))


def make_reference(space, env_count):
    keys = ["state", "speed"] if space is SENSOR_SPACE else None
    envs = VecNormalize(DummyVecEnv([lambda: Sampler(space)] * env_count), gamma=GAMMA, norm_obs_keys=keys)
    envs.seed(3)
    return envs


def assert_close(actual, expected):
    trees.map_leaves(functools.partial(np.testing.assert_allclose, rtol=1e-4, atol=1e-4), actual, expected)


def assert_same_statistics(normalizer, reference):
    pairs = [(normalizer.returns, reference.ret_rms)]
    if isinstance(reference.obs_rms, dict):
        pairs += [(normalizer.observations[key], expected) for key, expected in reference.obs_rms.items()]
    else:
        pairs.append((normalizer.observations, reference.obs_rms))
    for actual, expected in pairs:
        assert_close((actual.mean, actual.var, actual.count), (expected.mean, expected.var, expected.count))


@pytest.mark.parametrize("space", [VECTOR_SPACE, SENSOR_SPACE], ids=["vector", "dict"])
@pytest.mark.parametrize("validation_count", [0, 2])
@pytest.mark.parametrize("mode", AUTORESET_MODES)
def test_normalization_matches_vec_normalize_step_by_step(mode, validation_count, space):
    reference = make_reference(space, 3)
    env_count = 3 + validation_count
    episode_count = 0
    options = {"num_val_processes": validation_count, "autoreset_mode": mode, "backend": "inline"}
    with vectorized(lambda: Sampler(space), 3, env_count, gae_gamma=GAMMA, **options) as envs:
        assert_close(trees.take_rows(envs.reset()[0], slice(3)), reference.reset())
        for step in range(80):
            envs.normalizer.frozen = 40 <= step < 50
            reference.training = not envs.normalizer.frozen
            expected_obs, expected_reward, dones, infos = reference.step(np.zeros(3, int))
            obs, reward, terminated, truncated, info = envs.step(np.zeros(env_count, int))
            done_mask = terminated | truncated
            episode_count += dones.sum()
            assert_close(reward[:3], expected_reward)
            comparable_ids = np.arange(3)
            if mode == "same_step":
                for env_id in np.flatnonzero(dones):
                    assert_close(info["final_obs"][env_id], infos[env_id]["terminal_observation"])
            elif mode == "disabled" and done_mask.any():
                obs = envs.reset(options={"reset_mask": done_mask})[0]
            elif done_mask.any():  # Take the reset step of the finished envs, to reach the reference's state.
                env_ids = np.flatnonzero(done_mask)
                trees.put_rows(obs, env_ids, envs.step(np.zeros(len(env_ids), int), env_ids=env_ids)[0])
                comparable_ids = np.flatnonzero(dones)  # The other envs were normalized before these resets.
            assert_close(trees.take_rows(obs, comparable_ids), trees.take_rows(expected_obs, comparable_ids))
            assert_same_statistics(envs.normalizer, reference)
    assert episode_count > 30


def test_next_step_mode_with_full_steps_matches_vec_normalize():
    reference = make_reference(VECTOR_SPACE, 1)
    with vectorized(lambda: Sampler(VECTOR_SPACE), 3, gae_gamma=GAMMA, autoreset_mode="next_step") as envs:
        assert_close(envs.reset()[0], reference.reset())
        for _ in range(100):
            expected_obs, expected_reward, (done,), _ = reference.step(np.zeros(1, int))
            obs, reward, *_ = envs.step([0])
            if done:
                obs, reset_step_reward, *_ = envs.step([0])
                assert reset_step_reward == 0
            assert_close((obs, reward), (expected_obs, expected_reward))
        assert_same_statistics(envs.normalizer, reference)
