"""`flatten_agents` and `add_opponent` under each trainer's adapter, and short runs of their examples."""

import runpy
import sys
from pathlib import Path

import jax
import numpy as np
import pytest
import torch
from game_toys import ScriptedTurns, Survival
from gymnasium.wrappers.vector import TransformReward
from stable_baselines3 import PPO
from stable_baselines3.common.evaluation import evaluate_policy
from stable_baselines3.common.vec_env import VecNormalize
from support import read_log_rows
from tianshou.algorithm.algorithm_base import RandomActionPolicy
from tianshou.data import Collector, VectorReplayBuffer
from torchrl.envs.utils import check_env_specs

from envfactory import adapters, evaluate, vectorized

EXAMPLES = Path(__file__).parents[2] / "examples"


def play_zero(obs):
    return np.zeros(len(obs), int)


@pytest.fixture(params=["flatten_agents", "add_opponent"])
def case(request):
    """An env, and the rewards of its rows in the first two steps. Row 0 terminates in the second."""
    if request.param == "flatten_agents":
        envs = adapters.flatten_agents(vectorized(Survival, 0, 2, backend="inline"))
        rewards = [[1, 11, 21] * 2, [2, 12, 0] * 2]
    else:
        envs = adapters.add_opponent(vectorized(ScriptedTurns, 0, 2, backend="inline"), play_zero)
        rewards = [[3, 14], [12, 16]]
    with envs:
        yield envs, rewards


@pytest.mark.parametrize("is_wrapped", [False, True])
def test_torch(case, is_wrapped):
    envs, expected_rewards = case
    envs = adapters.to_torch(TransformReward(envs, np.negative) if is_wrapped else envs)
    envs.reset()
    for expected in expected_rewards:
        obs, rewards, terminated, _, info = envs.step(torch.zeros(envs.num_envs, dtype=torch.int64))
        assert (-rewards if is_wrapped else rewards).tolist() == expected
    assert terminated[0]
    assert info["final_obs"].shape == obs.shape
    assert info["final_obs"][0, 1] >= 2
    assert len(evaluate(envs, lambda obs: torch.zeros(len(obs), dtype=torch.int64), 3).returns) == 3


def test_sb3(case):
    envs, expected_rewards = case
    expected_returns = evaluate(envs, play_zero, 12, seed=0).returns
    vec_env = adapters.to_sb3(envs)
    vec_env.seed(0)
    vec_env.reset()
    for expected in expected_rewards:
        _, rewards, dones, infos = vec_env.step(np.zeros(envs.num_envs, int))
        assert rewards.tolist() == expected
    assert dones[0]
    assert infos[0]["terminal_observation"][1] >= 2
    normalized_env = VecNormalize(vec_env)
    model = PPO("MlpPolicy", normalized_env, n_steps=8, batch_size=16, n_epochs=1).learn(32)
    assert {episode["r"] for episode in model.ep_info_buffer} == set(expected_returns)
    assert evaluate_policy(model, normalized_env, 12)[0] == pytest.approx(expected_returns.mean())
    assert evaluate(normalized_env, play_zero, 12, seed=0).returns.tolist() == expected_returns.tolist()


def test_sb3_serves_the_masks_that_maskable_ppo_requests():
    games = vectorized("Envpool_TicTacToe-v1", 0, 2, sensors=["DEFAULT", "action_mask"])
    with adapters.add_opponent(games, lambda obs: obs["action_mask"].argmax(axis=1)) as envs:
        vec_env = adapters.to_sb3(envs)
        assert vec_env.has_attr("action_masks")
        obs = vec_env.reset()
        for _ in range(6):
            masks = np.stack(vec_env.env_method("action_masks"))
            assert masks.tolist() == obs["action_mask"].astype(bool).tolist()
            obs = vec_env.step(masks.argmax(axis=1))[0]
    with adapters.flatten_agents(vectorized(lambda: Survival(masked=True), 0, backend="inline")) as envs:
        vec_env = adapters.to_sb3(envs)
        assert vec_env.has_attr("action_masks")
        vec_env.reset()
        assert np.stack(vec_env.env_method("action_masks"))[:, 2].tolist() == [True, False, True]


def test_tianshou_collects_whole_episodes_of_agents_that_end_together():
    with adapters.flatten_agents(vectorized(lambda: Survival((2, 2)), 0, 3, backend="inline")) as envs:
        collector = Collector(RandomActionPolicy(envs.single_action_space), adapters.to_tianshou(envs))
        assert collector.collect(n_episode=8, reset_before_collect=True).returns.tolist() == [3, 23] * 4


def test_tianshou(case):
    envs, expected_rewards = case
    buffer = VectorReplayBuffer(10 * envs.num_envs, envs.num_envs)
    collector = Collector(RandomActionPolicy(envs.single_action_space), adapters.to_tianshou(envs), buffer)
    collector.collect(n_step=10 * envs.num_envs, reset_before_collect=True)
    assert buffer.rew.reshape(-1, 10).T[:2].tolist() == expected_rewards
    assert buffer.terminated[:2].tolist() == [False, True]


def test_torchrl(case):
    envs, expected_rewards = case
    env = adapters.to_torchrl(envs)
    rollout = env.rollout(10, break_when_any_done=False)
    assert rollout["next", "reward"][:, :2, 0].T.tolist() == expected_rewards
    assert rollout["next", "terminated"][0, :2, 0].tolist() == [False, True]
    if envs.num_envs == 6:
        assert rollout["next", "is_padding"][2, :5, 0].tolist() == [False, True, True, True, False]
    else:
        assert rollout["seat"][0, :5, 0].tolist() == [0, 0, 1, 1, 0]
    check_env_specs(env)


def test_jax(case):
    envs, expected_rewards = case
    jax_envs = adapters.to_jax(envs)
    jax_envs.reset()
    actions = np.zeros((2, envs.num_envs), np.int32)
    _, rewards = jax.lax.scan(lambda _, step_actions: (None, jax_envs.step(step_actions)[1]), None, actions)
    assert rewards.tolist() == expected_rewards


def test_jax_keeps_the_agent_axis():
    with vectorized(Survival, 0, 2, backend="inline") as envs:
        jax_envs = adapters.to_jax(envs)
        jax_envs.reset()
        assert jax.jit(jax_envs.step)(np.zeros((2, 3), np.int32))[1].tolist() == [[1, 11, 21]] * 2


def test_rsl_rl():
    games = vectorized("PettingZoo_mpe2.simple_spread_v4", 0, 2, env_specific_kwargs={"continuous_actions": True})
    with adapters.flatten_agents(games) as envs:
        obs, rewards, dones, _ = adapters.to_rsl_rl(envs).step(torch.zeros(6, 5))
    assert obs.batch_size == rewards.shape == dones.shape == (6,)


def test_torchrl_has_the_action_mask_of_a_board_game():
    games = vectorized("Envpool_TicTacToe-v1", 0, 2, sensors=["DEFAULT", "action_mask"])
    with adapters.add_opponent(games, lambda obs: obs["action_mask"].argmax(axis=1)) as envs:
        data = adapters.to_torchrl(envs).reset()
    assert data["env_action_mask"].tolist() == data["action_mask"].bool().tolist()


@pytest.mark.parametrize("adapter", [adapters.to_sb3, adapters.to_tianshou, adapters.to_torchrl, adapters.to_rsl_rl])
def test_single_agent_trainers_reject_a_multi_agent_env(adapter):
    with vectorized(Survival, 0, backend="inline") as envs, pytest.raises(ValueError, match="flatten_agents"):
        adapter(envs)


@pytest.mark.parametrize(
    ("example", "arguments"),
    [("mappo.py", ["--steps", "200", "--backend", "inline"]), ("self_play.py", ["--steps", "640"])],
)
def test_example_runs(example, arguments, tmp_path, monkeypatch):
    common_arguments = ["--num-envs", "4", "--episodes", "8", "--log-dir", str(tmp_path)]
    monkeypatch.setattr(sys, "argv", [example, *arguments, *common_arguments])
    result = runpy.run_path(str(EXAMPLES / example), run_name="__main__")["result"]
    assert len(result.agent_returns) == 8
    assert sum(row["l"] for row in read_log_rows(tmp_path)) >= 200


def test_rsl_rl_shortens_the_episodes_of_all_agents_of_an_env_together():
    settings = {"continuous_actions": True, "max_cycles": 5}
    games = vectorized("PettingZoo_mpe2.simple_spread_v4", 0, 2, backend="inline", env_specific_kwargs=settings)
    with adapters.flatten_agents(games) as flat_envs:
        envs = adapters.to_rsl_rl(flat_envs)
        envs.episode_length_buf = torch.tensor([0, 4, 1, 2, 0, 3])
        time_outs = [envs.step(torch.zeros(6, 5))[3]["time_outs"].nonzero().ravel().tolist() for _ in range(7)]
    assert time_outs == [[0, 1, 2], [3, 4, 5], [], [], [], [0, 1, 2], [3, 4, 5]]
