"""`flatten_agents`: one row per agent, whose episodes are that agent's own."""

from functools import partial

import numpy as np
import pytest
from game_toys import CRASH_ACTION, Survival
from gymnasium import spaces
from gymnasium.wrappers.vector import TransformReward
from hypothesis import given, settings
from hypothesis import strategies as st
from numpy.testing import assert_array_equal
from support import assert_trees_equal, collect_rollout, continue_rollout, skip_if_missing

from envfactory import evaluate, vectorized
from envfactory.adapters import flatten_agents

SPREAD = "PettingZoo_mpe2.simple_spread_v4"


def make_survival(lifetimes=(2, 4, 1), num_envs=2, masked=False, **options):
    options = {"backend": "inline"} | options
    return flatten_agents(
        vectorized(partial(Survival, lifetimes, masked, "on_crash" in options), 0, num_envs, **options)
    )


@settings(max_examples=25, deadline=None, derandomize=True)
@given(st.lists(st.integers(1, 5), min_size=2, max_size=4), st.integers(2, 6))
def test_each_step_is_the_agents_own_or_separate_padding(lifetimes, limit):
    env_length = min(max(lifetimes), limit)
    rng = np.random.default_rng(0)
    with make_survival(tuple(lifetimes), max_episode_steps=limit) as envs:
        envs.reset()
        for step in [*range(1, env_length + 1)] * 2:
            actions = rng.integers(3, size=envs.num_envs)
            obs, rewards, terminated, truncated, info = envs.step(actions)
            assert obs in envs.observation_space
            assert ("episode" in info) == (step == env_length)
            for row, lifetime in enumerate(lifetimes * 2):
                agent = row % len(lifetimes)
                is_real = step <= lifetime
                last_obs = info["final_obs"][row] if terminated[row] or truncated[row] else obs[row]
                assert last_obs.tolist() == ([agent + 1, step, actions[row]] if is_real else [0, 0, 0])
                assert rewards[row] == (10 * agent + step) * is_real
                assert info["is_padding"][row] != is_real
                assert terminated[row] == (step == lifetime or (step == env_length and not is_real))
                if lifetime != limit:
                    assert truncated[row] == (step == limit < lifetime)
                assert info["agent_mask"][row] == obs[row].any() == (step < lifetime or step == env_length)
                if step == env_length:
                    length = min(lifetime, limit)
                    assert obs[row].tolist() == [agent + 1, 0, 0]
                    assert info["episode"]["l"][row] == length
                    assert info["episode"]["r"][row] == sum(10 * agent + t + 1 for t in range(length))


def test_rows_equal_the_multi_agent_env_with_a_shared_state():
    options = {"sensors": ["DEFAULT", "state", "agent_id"], "max_episode_steps": 3, "backend": "inline"}
    with vectorized(SPREAD, 0, 2, **options) as reference, flatten_agents(vectorized(SPREAD, 0, 2, **options)) as envs:
        assert envs.single_action_space == spaces.Discrete(5)
        envs.reset()
        reference.reset()
        for _ in range(3):
            actions = envs.action_space.sample()
            obs, rewards, terminated, truncated, info = envs.step(actions)
            expected_obs, expected_rewards, _, _, expected_info = reference.step(actions.reshape(2, 3))
            assert obs in envs.observation_space
            assert_array_equal(obs["DEFAULT"], expected_obs["DEFAULT"].reshape(6, 18))
            assert_array_equal(obs["state"], expected_obs["state"].repeat(3, axis=0))
            assert obs["agent_id"].argmax(axis=1).tolist() == [0, 1, 2] * 2
            assert_array_equal(rewards, expected_rewards.ravel())
        assert truncated.all()
        assert not terminated.any()
        assert_array_equal(info["final_obs"][4]["DEFAULT"], expected_info["final_obs"][1]["DEFAULT"][1])


@pytest.mark.parametrize("continuous", [False, True])
def test_unequal_spaces_are_padded(continuous):
    task = "PettingZoo_mpe2.simple_speaker_listener_v4"
    make_envs = partial(vectorized, task, 0, backend="inline", env_specific_kwargs={"continuous_actions": continuous})
    actions = np.linspace(0, 1, 10, dtype=np.float32).reshape(2, 5) if continuous else np.array([4, 4])
    speaker_action = actions[0, :3] if continuous else 1
    with make_envs() as reference, flatten_agents(make_envs()) as envs:
        speaker, listener = reference.agent_groups
        envs.reset()
        reference.reset()
        obs = envs.step(actions)[0]
        expected = reference.step({speaker: [[speaker_action]], listener: [[actions[1]]]})[0]
        assert obs in envs.observation_space
        assert_array_equal(obs[0], [*expected[speaker][0, 0], *[0] * 8])
        assert_array_equal(obs[1], expected[listener][0, 0])


def test_each_row_has_its_agents_action_mask():
    with make_survival(masked=True) as envs:
        assert envs.reset()[1]["action_mask"][:, 2].tolist() == [True, False, True] * 2
        with pytest.raises(ValueError, match="illegal for agent_1 in env 1"):
            envs.step([0, 0, 0, 0, 2, 0])
        assert envs.step([2, 0, 2, 0, 0, 0])[0][:, 1].tolist() == [1, 1, 0] * 2


def test_subsets_need_all_acting_agents_of_an_env():
    with make_survival() as envs:
        envs.reset()
        with pytest.raises(ValueError, match=r"env_ids .* lacks the rows \[5\]"):
            envs.step([0, 0], [3, 4])
        assert envs.step([1, 2, 0], [4, 3, 5])[0].tolist() == [[2, 1, 1], [1, 1, 2], [0, 0, 0]]
        assert envs.step([0, 0], [3, 4])[1].tolist() == [2, 12]  # The agent of row 5 has ended.
        with pytest.raises(ValueError, match=r"reset_mask .* lacks the rows \[1, 2\]"):
            envs.reset(options={"reset_mask": np.arange(6) < 1})
        obs, info = envs.reset(options={"reset_mask": np.arange(6) < 3})
        assert obs[:, 1].tolist() == [0, 0, 0, 0, 2, 0]
        assert info["agent_mask"].tolist() == [True, True, True, False, True, False]


def test_crash_truncates_only_the_acting_agents():
    with make_survival(num_envs=1, backend="process", on_crash="restart") as envs:
        envs.reset()
        envs.step([0, 0, 0])
        obs, _, terminated, truncated, info = envs.step([CRASH_ACTION, 0, 0])
        assert truncated.tolist() == [True, True, False]
        assert terminated.tolist() == [False, False, True]
        assert info["restarted"].all()
        assert obs[:, 0].tolist() == [1, 2, 3]


def test_checkpoint_continues_exactly():
    def run_steps(envs):
        return [envs.step(np.ones(6, int)) for _ in range(5)]

    with make_survival() as envs, make_survival() as restored_envs:
        envs.reset()
        obs = envs.step(np.zeros(6, int))[0]
        assert_array_equal(restored_envs.restore(envs.checkpoint())[0], obs)
        assert_trees_equal(run_steps(restored_envs), run_steps(envs))
        with pytest.raises(ValueError, match="not from flatten_agents"):
            envs.restore(envs.multi_agent_env.checkpoint())


def test_seed_repeats_a_rollout():
    with flatten_agents(vectorized(SPREAD, 0, 2, backend="inline")) as envs:
        first_rollout = collect_rollout(envs, 2, seed=4)
        continue_rollout(envs, 1)
        assert_trees_equal(collect_rollout(envs, 2, seed=[4, 0, 0, 5, 0, 0]), first_rollout)


def test_attributes_have_one_entry_per_row():
    with make_survival() as envs:
        envs.set_attr("lifetimes", [(1, 1, 1)], [4])
        assert envs.get_attr("lifetimes") == ((2, 4, 1),) * 3 + ((1, 1, 1),) * 3
        with pytest.raises(AttributeError, match="multi_agent_env"):
            envs.send(np.zeros(6, int))
    assert envs.multi_agent_env.closed


def test_evaluate_counts_each_agents_episodes_and_no_padding():
    with make_survival() as envs:
        result = evaluate(envs, lambda obs: np.zeros(len(obs), int), 12)
    assert result.returns.tolist() == [3, 50, 21] * 4
    assert result.lengths.tolist() == [2, 4, 1] * 4


@skip_if_missing("av", "pygame")
def test_evaluate_records_the_env_of_each_row(tmp_path):
    with flatten_agents(vectorized(SPREAD, 0, max_episode_steps=2, log_dir=tmp_path, backend="inline")) as envs:
        result = evaluate(envs, lambda obs: np.zeros(len(obs), int), 3, videos=2)
    assert len(result.videos) == 2


def test_wrappers_apply_inside_and_outside():
    inner_envs = TransformReward(vectorized(Survival, 0, backend="inline"), lambda rewards: rewards * 2)
    envs = TransformReward(flatten_agents(inner_envs), lambda rewards: rewards + 1)
    envs.reset()
    assert envs.step([0, 0, 0])[1].tolist() == [3, 23, 43]
    envs.close()


@pytest.mark.parametrize(
    ("env_id", "options", "message"),
    [
        ("Gym_CartPole-v1", {}, "has a single agent"),
        ("Envpool_TicTacToe-v1", {}, "turn-based. Use add_opponent"),
        (Survival, {"autoreset_mode": "next_step"}, "default autoreset mode"),
        (Survival, {"record_rollouts": True}, "Remove record_rollouts"),
    ],
)
def test_unsuitable_envs_are_rejected(env_id, options, message):
    with vectorized(env_id, 0, backend="inline", **options) as envs, pytest.raises(ValueError, match=message):
        flatten_agents(envs)


@pytest.mark.parametrize("episode_count", [1, 4, 7])
def test_evaluate_takes_an_episode_count_that_is_no_multiple_of_the_agent_count(episode_count):
    with make_survival() as envs:
        result = evaluate(envs, lambda obs: np.zeros(len(obs), int), episode_count)
    assert result.returns.tolist() == ([3, 50, 21] * 3)[:episode_count]
