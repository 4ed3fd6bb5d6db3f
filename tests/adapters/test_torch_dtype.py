"""The `dtype` of `to_torch`."""

import numpy as np
import pytest
import torch

from envfactory import evaluate, vectorized
from envfactory.adapters import to_torch


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_hopper_feeds_a_linear_layer(dtype):
    layer = torch.nn.Linear(11, 3, dtype=dtype)
    with (
        to_torch(vectorized("Gym_Hopper-v5", 0, 2, max_episode_steps=2), dtype=dtype) as envs,
        to_torch(vectorized("Gym_Hopper-v5", 0, 2, max_episode_steps=2)) as float64_envs,
    ):
        assert envs.single_observation_space.dtype == envs.observation_space.dtype == np.float32
        obs, _ = envs.reset()
        float64_envs.reset()
        for _ in range(3):
            actions = layer(obs)
            obs, reward, terminated, _, info = envs.step(actions)
            expected_obs, expected_reward, _, _, expected_info = float64_envs.step(actions)
            actual = (obs, reward, info["final_obs"])
            expected = (expected_obs, expected_reward, expected_info["final_obs"])
            torch.testing.assert_close(actual, [values.to(dtype) for values in expected], rtol=0, atol=0)
            assert terminated.dtype == torch.bool
        assert evaluate(envs, layer, 2).lengths.tolist() == [2, 2]


def test_integer_observations_keep_their_dtype():
    with to_torch(vectorized("Gym_FrozenLake-v1", add_timestep=True), dtype=torch.float16) as envs:
        obs, _ = envs.reset()
        assert (obs["DEFAULT"].dtype, obs["timestep"].dtype) == (torch.int64, torch.float16)


@pytest.mark.parametrize("dtype", [torch.int32, np.float32, "float32"])
def test_other_dtypes_are_rejected(dtype):
    with vectorized("Gym_CartPole-v1") as envs, pytest.raises(TypeError, match=r"such as torch\.float32"):
        to_torch(envs, dtype=dtype)
