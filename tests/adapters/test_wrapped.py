"""Every adapter over Gymnasium's vector wrappers, and over another library's vector env."""

import numpy as np
import pytest
import torch
from gymnasium import spaces
from gymnasium.vector import VectorWrapper
from gymnasium.wrappers import vector as wrappers
from gymnasium.wrappers.utils import RunningMeanStd
from support import AUTORESET_MODES, assert_trees_equal, read_log_rows
from toys import Counter
from trainer_toys import VariableLengthEnv
from vector_toys import StopVectorEnv

from envfactory import evaluate, from_vector_env, vectorized
from envfactory.adapters import to_jax, to_rsl_rl, to_sb3, to_tianshou, to_torch, to_torchrl

ENV_COUNT = 3
STEP_COUNT = 14
OBS_SPACE = spaces.Box(-1e9, 1e9, (2,), np.float64)


class BoxActionEnv(VariableLengthEnv):
    action_space = spaces.Box(-100, 100, (1,))

    def step(self, action):
        return super().step(action[0])


def transform_observation(obs):
    return -obs[..., :2]


def make_wrapped_envs(mode, **options):
    envs = vectorized(BoxActionEnv, 0, ENV_COUNT, max_episode_steps=4, autoreset_mode=mode, backend="inline", **options)
    envs = wrappers.TransformAction(envs, lambda actions: actions + 10)
    envs = wrappers.TransformReward(envs, lambda rewards: 3 * rewards)
    if mode != "same_step":  # Gymnasium's observation wrappers reject that mode.
        envs = wrappers.TransformObservation(envs, transform_observation, single_observation_space=OBS_SPACE)
    return wrappers.RecordEpisodeStatistics(envs, stats_key="wrapper_episode")


def make_reference_envs(mode):
    return vectorized(
        BoxActionEnv,
        0,
        ENV_COUNT,
        max_episode_steps=4,
        backend="inline",
        action_fn=lambda actions: actions + 10,
        reward_fn=lambda step: 3 * step.reward,
        preprocessing_fn=None if mode == "same_step" else lambda space: (transform_observation, OBS_SPACE),
    )


def get_actions(step_index):
    return np.arange(ENV_COUNT, dtype=np.float32)[:, None] + step_index


def run_sb3(envs):
    adapter = to_sb3(envs)
    results = [adapter.observation_space.shape, adapter.reset()]
    for step_index in range(STEP_COUNT):
        *columns, infos = adapter.step(get_actions(step_index))
        keys = ("terminal_observation", "TimeLimit.truncated", "n")
        results += [columns, [{key: info[key] for key in keys if key in info} for info in infos]]
        results.append([(info["episode"]["r"], info["episode"]["l"]) for info in infos if "episode" in info])
    return results


def run_tianshou(envs):
    adapter = to_tianshou(envs)
    results = [adapter.reset()[0]]
    for step_index in range(STEP_COUNT):
        env_ids = np.array([2, 0] if step_index % 3 else [0, 1, 2])
        *columns, infos = adapter.step(get_actions(step_index)[env_ids], env_ids)
        results += [columns, [info["n"] for info in infos]]
        ended_ids = env_ids[columns[2] | columns[3]]
        if len(ended_ids):
            obs, infos = adapter.reset(ended_ids)
            results += [obs, [info["began"] for info in infos]]
    return results


def run_torchrl(envs):
    actions = map(get_actions, range(STEP_COUNT))
    rollout = to_torchrl(envs).rollout(
        STEP_COUNT,
        lambda tensordict: tensordict.set("action", torch.from_numpy(next(actions))),
        break_when_any_done=False,
    )
    return rollout.exclude(("next", "began"), "is_first", ("next", "is_first")).numpy()


def run_rsl_rl(envs):
    adapter = to_rsl_rl(envs)
    results = [adapter.get_observations()["policy"].numpy()]
    for step_index in range(STEP_COUNT):
        obs, rewards, dones, extras = adapter.step(torch.from_numpy(get_actions(step_index)))
        columns = (obs["policy"], rewards, dones, extras["time_outs"], extras["final_obs"]["policy"])
        results += [column.numpy() for column in (*columns, *extras.get("log", {}).values())]
    return results


@pytest.mark.parametrize("mode", AUTORESET_MODES)
@pytest.mark.parametrize("run_adapter", [run_sb3, run_tianshou, run_torchrl, run_rsl_rl])
@pytest.mark.parametrize("has_list_infos", [False, True])
def test_wrappers_apply_to_every_result(run_adapter, mode, has_list_infos):
    envs = make_wrapped_envs(mode)
    with envs.unwrapped, make_reference_envs(mode) as reference_envs:
        actual = run_adapter(wrappers.DictInfoToList(envs) if has_list_infos else envs)
        assert_trees_equal(actual, run_adapter(reference_envs))


@pytest.mark.parametrize("mode", ["same_step", "next_step"])
@pytest.mark.parametrize("adapt", [to_torch, to_jax])
def test_array_adapters_keep_the_mode_and_apply_the_wrappers(adapt, mode):
    expected_envs = make_wrapped_envs(mode)
    with adapt(make_wrapped_envs(mode)) as envs, expected_envs.unwrapped:
        np.testing.assert_allclose(envs.reset()[0], expected_envs.reset()[0])
        for step_index in range(STEP_COUNT):
            *columns, info = envs.step(get_actions(step_index))
            *expected_columns, expected_info = expected_envs.step(get_actions(step_index))
            for column, expected_column in zip(columns, expected_columns, strict=True):
                np.testing.assert_allclose(column, expected_column)
            final_obs = expected_columns[0].copy()
            for row in np.flatnonzero(expected_info.get("_final_obs", ())):
                final_obs[row] = expected_info["final_obs"][row]
            np.testing.assert_allclose(info["final_obs"], final_obs)
    assert envs.unwrapped.closed


def test_no_method_of_to_torch_bypasses_the_wrappers():
    with to_torch(make_wrapped_envs("next_step")) as envs:
        envs.reset_async()
        envs.reset_wait()
        envs.step_async(torch.zeros(3, 1))
        obs, reward, *_ = envs.step_wait()
        assert (obs.tolist(), reward.tolist()) == ([[-1, -10]] * 3, [3] * 3)
        states = envs.get_state()
        data = envs.checkpoint()
        assert envs.step(torch.ones(1, 1), env_ids=torch.tensor([1]))[0].tolist() == [[-2, -11]]
        assert torch.equal(envs.restore(data)[0], obs)
        assert torch.equal(envs.set_state(states), obs)
        with pytest.raises(ValueError, match="would bypass"):
            envs.send(torch.zeros(3, 1))


def test_normalization_wrappers_count_each_observation_and_return_once():
    def wrap(envs):
        return wrappers.NormalizeReward(wrappers.NormalizeObservation(envs), gamma=0.9)

    obs_statistics = RunningMeanStd(shape=(4,))
    return_statistics = RunningMeanStd()
    returns = np.zeros(4)
    with (
        vectorized("Gym_CartPole-v1", 0, 4, autoreset_mode="next_step") as base_envs,
        vectorized("Gym_CartPole-v1", 0, 4) as raw_envs,
    ):
        adapter = to_sb3(wrap(base_envs))
        adapter.reset()
        obs_statistics.update(raw_envs.reset()[0])
        for _ in range(60):
            actions = raw_envs.action_space.sample()
            obs, rewards, dones, infos = adapter.step(actions)
            raw_obs, _, terminated, _, info = raw_envs.step(actions)
            step_obs = np.array([info["final_obs"][row] if dones[row] else raw_obs[row] for row in range(4)])
            obs_statistics.update(step_obs)
            expected = (step_obs - obs_statistics.mean) / np.sqrt(obs_statistics.var + 1e-8)
            actual = [env_info.get("terminal_observation", obs[row]) for row, env_info in enumerate(infos)]
            np.testing.assert_allclose(actual, expected, atol=1e-3)
            if dones.any():
                obs_statistics.update(raw_obs[dones])
            returns = returns * 0.9 * ~terminated + 1
            return_statistics.update(returns)
            returns[dones] = 0
            np.testing.assert_allclose(rewards, 1 / np.sqrt(return_statistics.var + 1e-8), rtol=1e-4)
    assert obs_statistics.count > 4 * 61 + 5


@pytest.mark.parametrize("mode", AUTORESET_MODES)
def test_entries_that_a_wrapper_adds_reach_the_final_step(mode, tmp_path):
    class AddEntry(VectorWrapper):
        def step(self, actions):
            *columns, info = self.env.step(actions)
            return *columns, info | {"doubled": 2 * actions, "label": "text"}

    options = {"autoreset_mode": mode, "backend": "inline", "log_dir": tmp_path, "vis_interval": None}
    with vectorized(Counter, 0, 2, **options) as envs:
        adapter = to_sb3(wrappers.RecordEpisodeStatistics(AddEntry(envs), stats_key="stats"))
        adapter.reset()
        infos = [adapter.step(np.array([1, 2]))[3][1] for _ in range(6)]
        assert evaluate(adapter, lambda obs: np.zeros(2, int), 4).lengths.tolist() == [3] * 4
    assert [(info["doubled"], info["label"]) for info in infos] == [(4, "text")] * 6
    assert [info["stats"]["l"] for info in infos if "stats" in info] == [3, 3]
    assert {row["l"] for row in read_log_rows(tmp_path)} == {3}


@pytest.mark.parametrize("adapt", [to_torch, to_sb3, to_tianshou, to_torchrl, to_rsl_rl, to_jax])
def test_other_objects_are_rejected(adapt):
    with pytest.raises(TypeError, match="from_vector_env"):
        adapt(StopVectorEnv(2))
    with to_torch(vectorized("Gym_Pendulum-v1")) as envs, pytest.raises(TypeError, match="inside that wrapper"):
        adapt(envs)


@pytest.mark.parametrize("env_mode", AUTORESET_MODES)
def test_trainer_adapters_take_another_librarys_vector_env(env_mode):
    with from_vector_env(lambda n: StopVectorEnv(n, env_mode), seed=0, num_envs=2) as envs:
        adapter = to_sb3(envs)
        adapter.reset()
        obs, _, _, infos = adapter.step(np.array([4, 1]))
        assert (obs[0].tolist(), infos[0]["terminal_observation"].tolist()) == ([0, 0, 0], [1, 4, 0])
        rollout = to_torchrl(envs).rollout(
            8, lambda tensordict: tensordict.set("action", torch.tensor([4, 1])), break_when_any_done=False
        )
        assert rollout["next", "n"].squeeze(-1).tolist() == [[1] * 8, [1, 2, 3, 4, 5, 6, 1, 2]]


def test_lost_life_continues_the_episode_under_wrappers():
    def run_steps(adapter):
        adapter.reset()
        results = [adapter.step(np.array([1, 3])) for _ in range(160)]
        episodes = [
            (info["episode"]["r"], info["episode"]["l"]) for *_, infos in results for info in infos if "episode" in info
        ]
        assert sum(dones.sum() for _, _, dones, _ in results) > len(episodes) > 0
        return [[result[:3] for result in results], episodes]

    with (
        vectorized("Atari_Breakout", 0, 2) as envs,
        vectorized("Atari_Breakout", 0, 2, autoreset_mode="next_step") as other_envs,
    ):
        assert_trees_equal(run_steps(to_sb3(VectorWrapper(other_envs))), run_steps(to_sb3(envs)))


@pytest.mark.parametrize("mode", AUTORESET_MODES)
def test_episode_statistics_wrapper_may_keep_its_default_key(mode):
    with vectorized(Counter, 0, 2, autoreset_mode=mode, backend="inline") as envs:
        wrapper = wrappers.RecordEpisodeStatistics(wrappers.TransformReward(envs, lambda rewards: 2 * rewards))
        adapter = to_sb3(wrapper)
        adapter.reset()
        info = [adapter.step(np.array([1, 2]))[3][0] for _ in range(6)][-1]
    assert (info["episode"]["r"], info["env_episode"]["r"]) == (3, 6)
    assert list(wrapper.return_queue) == [6] * 4
