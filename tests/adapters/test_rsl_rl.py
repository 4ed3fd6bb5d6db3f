"""`to_rsl_rl`, with rsl_rl's own runner."""

import numpy as np
import pytest
import torch
from gymnasium import spaces
from rsl_rl.runners import OnPolicyRunner
from toys import Counter
from trainer_toys import VariableLengthEnv, assert_valid_transitions

from envfactory import evaluate, train_test, vectorized
from envfactory.adapters import to_rsl_rl


class BoxActionEnv(VariableLengthEnv):
    """Its observations are small enough for float32."""

    action_space = spaces.Box(0, 4, (1,))

    def reset(self, **kwargs):
        obs, info = super().reset(**kwargs)
        self.tag = obs[2] = self.tag % 1000
        return obs, info

    def step(self, action):
        return super().step(action[0])


def make_config(obs_groups):
    network = {"class_name": "MLPModel", "hidden_dims": [32, 32], "activation": "tanh", "obs_normalization": True}
    return {
        "num_steps_per_env": 32,
        "save_interval": 1000,
        "obs_groups": obs_groups,
        "algorithm": {"class_name": "PPO", "entropy_coef": 0.0},
        "actor": network | {"distribution_cfg": {"class_name": "GaussianDistribution", "init_std": 0.5}},
        "critic": network,
    }


def test_ppo_learns_to_balance(tmp_path, single_thread):
    torch.manual_seed(0)
    sensors = {"DEFAULT": None, "privileged": {"fields": ["data.qvel", "model.body_mass"]}}
    train_envs, test_envs = train_test("Gym_InvertedPendulum-v5", 0, 64, 8, max_episode_steps=200, sensors=sensors)
    with train_envs, test_envs:
        config = make_config({"actor": ["DEFAULT"], "critic": ["DEFAULT", "privileged"]})
        runner = OnPolicyRunner(to_rsl_rl(train_envs), config, str(tmp_path))
        initial_result = evaluate(to_rsl_rl(test_envs), runner.get_inference_policy(), 8)
        runner.learn(20, init_at_random_ep_len=True)
        result = evaluate(to_rsl_rl(test_envs), runner.get_inference_policy(), 8)
    assert initial_result.returns.mean() < 50
    assert result.returns.mean() > 150


def test_transitions_timeouts_and_logs():
    with vectorized(BoxActionEnv, 0, 4, max_episode_steps=4, log_info={"n": "sum"}, backend="inline") as envs:
        adapter = to_rsl_rl(envs)
        assert (adapter.num_actions, adapter.max_episode_length) == (1, 4)
        transitions = []
        for step_index in range(30):
            obs = adapter.get_observations()["policy"]
            actions = torch.full((4, 1), step_index % 7 - 1.0)
            next_obs, rewards, dones, extras = adapter.step(actions)
            final_obs = extras["final_obs"]["policy"]
            assert obs.dtype == rewards.dtype == final_obs.dtype == torch.float32
            assert torch.equal(adapter.episode_length_buf, next_obs["policy"][:, 0].long())
            lengths = final_obs[dones, 0].tolist()
            expected_log = {"return": lengths, "length": lengths, "n": [n * (n + 1) / 2 for n in lengths]}
            log = {key.removeprefix("Episode/"): values.tolist() for key, values in extras.get("log", {}).items()}
            assert log == (expected_log if lengths else {})
            terminated = dones & ~extras["time_outs"]
            transitions.append((obs, actions.clamp(0, 4), rewards, final_obs, terminated, final_obs[:, 0] == 4))
    for row in range(4):
        assert_valid_transitions(
            *(np.array([values[row] for values in column]) for column in zip(*transitions, strict=True))
        )


def test_assigned_lengths_shorten_only_the_current_episodes():
    with vectorized("Gym_Pendulum-v1", 0, 3, max_episode_steps=5) as envs:
        adapter = to_rsl_rl(envs)
        adapter.episode_length_buf = torch.tensor([0, 2, 4])
        results = [adapter.step(torch.zeros(3, 1)) for _ in range(11)]
    time_outs = torch.stack([extras["time_outs"] for *_, extras in results])
    assert [(column.nonzero().ravel() + 1).tolist() for column in time_outs.T] == [[5, 10], [3, 8], [1, 6, 11]]
    obs, _, dones, extras = results[0]
    assert (obs["policy"] != extras["final_obs"]["policy"]).any(1).tolist() == dones.tolist() == [False, False, True]


def test_stacked_vectors_are_flattened():
    with vectorized("Gym_Pendulum-v1", 0, 2, frame_stack=4) as envs:
        assert to_rsl_rl(envs).get_observations()["policy"].shape == (2, 12)


def test_discrete_actions_are_rejected():
    with vectorized(Counter) as envs, pytest.raises(ValueError, match="need a Box of floats"):
        to_rsl_rl(envs)
