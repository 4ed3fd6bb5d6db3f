"""Tests of `to_torch`, and of `evaluate` with the trainers."""

import numpy as np
import pytest
import torch
from gymnasium import spaces
from support import AUTORESET_MODES, assert_trees_equal
from toys import NESTED_SPACE, VARIABLE_SIZE_SPACE, Counter, Sampler

from envfactory import evaluate, vectorized
from envfactory.adapters import to_sb3, to_tianshou, to_torch
from envfactory.utils import trees

ACTION_SPACE = spaces.Dict(move=spaces.Box(-1, 1, (2,)), fire=spaces.Discrete(3))


def to_numpy(tree):
    return trees.map_leaves(torch.Tensor.numpy, tree)


def select_actions(obs):
    return (obs[:, 2] > 0) * 1


@pytest.mark.parametrize("mode", AUTORESET_MODES)
@pytest.mark.parametrize("space", [spaces.Box(-1, 1, (2,)), spaces.Discrete(3), NESTED_SPACE])
def test_results_match_numpy_env_with_dense_final_obs(space, mode):
    def make_envs():
        return vectorized(lambda: Sampler(space, ACTION_SPACE), 0, 4, autoreset_mode=mode, backend="inline")

    with make_envs() as numpy_envs, to_torch(make_envs()) as envs:
        assert_trees_equal(to_numpy(envs.reset()[0]), numpy_envs.reset()[0])
        for _ in range(20):
            actions = numpy_envs.action_space.sample()
            tensor_actions = {
                "move": torch.tensor(actions["move"], requires_grad=True),
                "fire": torch.tensor(actions["fire"]),
            }
            (*actual, info) = envs.step(tensor_actions)
            (*expected, expected_info) = numpy_envs.step(actions)
            assert_trees_equal(to_numpy(tuple(actual)), expected)
            done = expected[2] | expected[3]
            assert_trees_equal(info["_final_obs"], done)
            for row in range(4):
                expected_final_obs = (
                    expected_info["final_obs"][row]
                    if done[row] and mode == "same_step"
                    else trees.take_rows(expected[0], row)
                )
                assert_trees_equal(trees.take_rows(to_numpy(info["final_obs"]), row), expected_final_obs)
            if mode == "disabled" and done.any():
                obs = envs.reset(options={"reset_mask": actual[2] | actual[3]})[0]
                assert_trees_equal(to_numpy(obs), numpy_envs.reset(options={"reset_mask": done})[0])
    assert envs.vector_env.closed


def test_tensors_share_memory_with_arrays_and_final_obs_is_a_copy(monkeypatch):
    with to_torch(vectorized(Counter, 0, 2, backend="inline")) as envs:
        envs.reset()
        result = envs.vector_env.step([0, 0])
        monkeypatch.setattr(envs.vector_env, "step", lambda *_: result)
        *tensors, info = envs.step(torch.zeros(2))
    assert [tensor.data_ptr() for tensor in tensors] == [array.ctypes.data for array in result[:4]]
    assert info["final_obs"].data_ptr() != tensors[0].data_ptr()


def test_every_method_returns_observations_on_the_device():
    with to_torch(vectorized("Gym_CartPole-v1", 0, 4), "meta") as envs:
        actions = torch.zeros(2, dtype=torch.int64)
        env_ids = torch.tensor([3, 1])
        results = [envs.reset()[0], *envs.step(actions, env_ids)[:4], envs.restore(envs.checkpoint())[0]]
        results.append(envs.set_state(envs.get_state([0, 1]), env_ids))
        envs.step_async(actions, env_ids)
        results.append(envs.step_wait()[4]["final_obs"])
        envs.send(actions, env_ids)
        results.append(envs.recv()[0])
        envs.reset_async()
        results.append(envs.reset_wait()[0])
    assert {result.device.type for result in results} == {"meta"}


def test_variable_size_observations_are_rejected():
    with (
        vectorized(lambda: Sampler(VARIABLE_SIZE_SPACE), backend="inline") as envs,
        pytest.raises(ValueError, match="fixed size"),
    ):
        to_torch(envs)


def test_evaluate_passes_tensors_to_the_policy():
    def policy(obs, starts):
        assert starts.dtype is torch.bool
        assert not torch.is_grad_enabled()
        return select_actions(obs).long()

    with vectorized("Gym_CartPole-v1", 0, 3) as envs:
        expected = evaluate(envs, select_actions, 7, seed=1).returns
        assert_trees_equal(evaluate(to_torch(envs), policy, 7, seed=1, recurrent=True).returns, expected)
        with pytest.raises(TypeError, match="Pass its vector_env"):
            evaluate(to_tianshou(envs), select_actions, 1)


def test_evaluate_agrees_with_sb3_on_a_trained_agent():
    from stable_baselines3 import PPO
    from stable_baselines3.common.evaluation import evaluate_policy

    with vectorized("Gym_CartPole-v1", 0, 8) as envs:
        model = PPO("MlpPolicy", to_sb3(envs), 1e-3, n_steps=64, batch_size=256, seed=0).learn(512)
        result = evaluate(envs, lambda obs: model.predict(obs, deterministic=True)[0], 16, seed=100)
        adapter = to_sb3(envs)
        adapter.seed(100)
        expected_returns, _ = evaluate_policy(model, adapter, 16, return_episode_rewards=True)
    assert sorted(result.returns) == sorted(expected_returns)
    assert result.mean > 30
    assert np.ptp(expected_returns) > 0


def test_device_0_is_an_accelerator_index():
    with vectorized("Gym_CartPole-v1", seed=0) as envs:
        if torch.accelerator.is_available():
            assert to_torch(envs, device=0).reset()[0].device == torch.empty(0, device=0).device
        else:
            with pytest.raises((RuntimeError, AssertionError), match=r"(?i)accelerator|cuda|nvidia"):
                to_torch(envs, device=0)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_lists_of_tensors_with_gradients_are_accepted(dtype):
    actions = {"move": torch.ones(2, 2, dtype=dtype, requires_grad=True), "fire": torch.tensor([1, 2])}
    with to_torch(vectorized(lambda: Sampler(NESTED_SPACE, ACTION_SPACE), num_envs=2, record_rollouts=True)) as envs:
        envs.reset(seed=0)
        expected = [envs.step(actions, [1, 0])[4].get("rollout") for _ in range(20)]
        envs.reset(seed=0)
        action_lists = {key: list(values) for key, values in actions.items()}
        actual = [envs.step(action_lists, list(torch.tensor([1, 0])))[4].get("rollout") for _ in range(20)]
    assert any(expected)
    assert_trees_equal(actual, expected)
