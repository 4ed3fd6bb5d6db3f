"""`record_rollouts`. tests/adapters/test_sb3.py passes the rollouts to the imitation library."""

from unittest import mock

import gymnasium
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from support import AUTORESET_MODES, LOCAL_BACKENDS, assert_trees_equal, collect_rollout, skip_if_missing
from toys import NESTED_SPACE, Counter, Faulty, Sampler

from envfactory import call_to_run, vectorized
from envfactory.utils.dtypes import make_stack_fn
from envfactory.utils.infos import split_vector_info


def get_rollouts(results, row):
    infos = (split_vector_info(info, len(info["_rollout"]))[row] for *_, info in results if "rollout" in info)
    return [info["rollout"] for info in infos if "rollout" in info]


@pytest.mark.parametrize("backend", LOCAL_BACKENDS)
@pytest.mark.parametrize("mode", AUTORESET_MODES)
@pytest.mark.parametrize("buffer_bytes", [1, 10**6])
def test_rollouts_match_a_single_env(mode, backend, buffer_bytes, monkeypatch):
    monkeypatch.setattr("envfactory.vector.rollouts.BUFFER_BYTES", buffer_bytes)  # With 1, long episodes spill.
    options = {"autoreset_mode": mode, "backend": backend, "record_rollouts": True}
    with vectorized(lambda: Sampler(NESTED_SPACE), seed=0, num_envs=2, **options) as envs:
        results = collect_rollout(envs, 40)
    for row in range(2):
        reference_env = Sampler(NESTED_SPACE)
        rollouts = get_rollouts(results, row)
        assert len(rollouts) > 3
        for episode_index, rollout in enumerate(rollouts):
            obs = [reference_env.reset(seed=None if episode_index else row)[0]]
            rewards = []
            ended = False
            while not ended:
                next_obs, reward, terminated, truncated, _ = reference_env.step(0)
                obs.append(next_obs)
                rewards.append(reward)
                ended = terminated or truncated
            assert len(rollout.pop("acts")) == len(rewards)
            assert_trees_equal(rollout, {"obs": make_stack_fn(NESTED_SPACE)(obs, None), "rews": np.array(rewards)})


@pytest.mark.parametrize("mode", AUTORESET_MODES)
@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_the_actions_replay_the_episode(mode, dtype, monkeypatch):
    monkeypatch.setattr("envfactory.vector.rollouts.BUFFER_BYTES", 1000)
    options = {"autoreset_mode": mode, "max_episode_steps": 9, "record_rollouts": True}
    with vectorized("Gym_Pendulum-v1", seed=0, num_envs=3, **options) as envs:
        envs.action_space = gymnasium.spaces.Box(-2, 2, (3, 1), dtype)
        rollouts = get_rollouts(collect_rollout(envs, 30), 2)
    assert len(rollouts) == 3
    with gymnasium.make("Pendulum-v1") as env:
        for episode_index, rollout in enumerate(rollouts):
            obs = [
                env.reset(seed=None if episode_index else 2)[0],
                *(env.step(action)[0] for action in rollout["acts"]),
            ]
            assert_trees_equal(rollout["obs"], np.array(obs))
            assert rollout["acts"].dtype == dtype


def test_nested_actions_are_kept_as_they_were_sent():
    with vectorized(
        lambda: Sampler(NESTED_SPACE, NESTED_SPACE), seed=0, record_rollouts=True, max_episode_steps=1
    ) as envs:
        envs.reset()
        actions = envs.action_space.sample()
        assert_trees_equal(envs.step(actions)[4]["rollout"]["acts"][0], actions)


def test_rollout_is_unnormalized_and_unaffected_by_changes_to_returned_arrays():
    with vectorized(Counter, seed=0, gae_gamma=0.9, record_rollouts=True) as normalized:
        (expected,) = get_rollouts(collect_rollout(normalized, 3), 0)
    with vectorized(Counter, seed=0, record_rollouts=True) as envs:
        envs.reset()[0][:] = -1
        for action in expected["obs"][1:, 1]:
            obs, reward, _, _, info = envs.step([action])
            obs[:] = -1
            reward[:] = -1
    assert_trees_equal(split_vector_info(info, 1)[0]["rollout"], expected)
    assert expected["obs"][:, 0].tolist() == [0, 1, 2, 3] and expected["rews"].tolist() == [1, 1, 1]


def test_partial_steps_and_masked_resets():
    with vectorized(Counter, seed=0, num_envs=3, record_rollouts=True, backend="inline") as envs:
        envs.reset()
        envs.step([1, 1, 1])
        envs.reset(options={"reset_mask": np.array([True, False, False])})
        envs.step([2, 3], env_ids=[2, 0])
        info = envs.step([4, 4], env_ids=[2, 0])[4]
        assert info["_rollout"].tolist() == [True, False]
        assert info["rollout"]["obs"][0][:, 1].tolist() == [0, 1, 2, 4]
        assert info["rollout"]["acts"][0].tolist() == [1, 2, 4]
        assert envs.step([1], env_ids=[0])[4]["rollout"]["obs"][0][:, 1].tolist() == [0, 3, 4, 1]


@settings(max_examples=60, deadline=None, derandomize=True)
@given(st.integers(1, 3000), st.sampled_from(AUTORESET_MODES[:2]), st.integers(0, 99))
def test_any_order_of_steps_and_resets_gives_complete_rollouts(buffer_bytes, mode, seed):
    rng = np.random.default_rng(seed)
    options = {"autoreset_mode": mode, "backend": "inline", "batch_size": 2}
    with (
        mock.patch("envfactory.vector.rollouts.BUFFER_BYTES", buffer_bytes),
        vectorized(Counter, 0, 4, record_rollouts=True, **options) as envs,
    ):
        envs.set_attr("length", rng.integers(1, 15, 4).tolist())
        envs.reset()
        sent_actions = [[] for _ in range(4)]
        awaiting_reset = set()
        stepping_ids = set()
        rollout_count = 0
        for _ in range(150):
            if not stepping_ids and rng.random() < 0.05:
                env_id = rng.integers(4)
                envs.reset(options={"reset_mask": np.arange(4) == env_id})
                sent_actions[env_id] = []
                awaiting_reset.discard(env_id)
            for shard in ([0, 1], [2, 3]):
                if stepping_ids & set(shard):
                    continue
                env_ids = [env_id for env_id in shard if rng.random() < 0.8]
                if not env_ids:
                    continue
                actions = rng.integers(0, 5, len(env_ids))
                envs.send(actions, env_ids)
                stepping_ids.update(env_ids)
                for env_id, action in zip(env_ids, actions.tolist(), strict=True):
                    if env_id not in awaiting_reset:
                        sent_actions[env_id].append(action)
                    awaiting_reset.discard(env_id)
            if not stepping_ids:
                continue
            info = envs.recv(rng.choice([1, len(stepping_ids)]))[4]
            for env_info in split_vector_info(info, len(info["env_id"])):
                env_id = env_info["env_id"]
                stepping_ids.remove(env_id)
                rollout = env_info.get("rollout")
                if rollout:
                    expected_actions = sent_actions[env_id]
                    assert rollout["acts"].tolist() == rollout["obs"][1:, 1].tolist() == expected_actions
                    assert rollout["obs"][:, 0].tolist() == list(range(len(expected_actions) + 1))
                    assert rollout["rews"].tolist() == [1] * len(expected_actions)
                    sent_actions[env_id] = []
                    rollout_count += 1
                    if mode == "next_step":
                        awaiting_reset.add(env_id)
    assert rollout_count > 10


@pytest.mark.parametrize("mode", AUTORESET_MODES)
def test_episode_interrupted_by_a_crash_has_a_step_for_each_action(mode):
    with vectorized(Faulty, seed=0, record_rollouts=True, on_crash="restart", autoreset_mode=mode) as envs:
        envs.reset()
        envs.step([1])
        rollout = split_vector_info(envs.step([3])[4], 1)[0]["rollout"]
    assert rollout["obs"][:, 0].tolist() == [0, 1, 1] and rollout["rews"].tolist() == [1, 0]
    assert rollout["acts"].tolist() == [1, 3]


@skip_if_missing("envpool")
def test_each_atari_life_is_a_rollout():
    with vectorized("Atari_Breakout", seed=0, record_rollouts=True) as envs:
        results = collect_rollout(envs, 200)
    ends = [step for step, result in enumerate(results[1:], 1) if result[2][0]]
    assert len(ends) > 2
    assert [len(rollout["obs"]) - 1 for rollout in get_rollouts(results, 0)] == np.diff([0, *ends]).tolist()


def test_single_env_returns_rollouts():
    with call_to_run(Counter, seed=0, record_rollouts=True)() as env:
        env.reset()
        infos = [env.step(action)[4] for action in (1, 2, 3)]
    assert "rollout" not in infos[1] and infos[2]["rollout"]["obs"][:, 1].tolist() == [0, 1, 2, 3]
