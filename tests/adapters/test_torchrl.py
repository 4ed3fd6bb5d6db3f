import gc

import numpy as np
import pytest
import torch
from gymnasium import spaces
from support import LOCAL_BACKENDS, assert_trees_equal, read_log_rows
from torchrl.collectors import Collector
from torchrl.envs import FrameSkipTransform, RewardSum, StepCounter, TransformedEnv, check_env_specs
from toys import Counter, Sampler
from trainer_toys import (
    SENSOR_SPACE,
    VariableLengthEnv,
    assert_valid_transitions,
    generate_episode_tags,
    get_episode_length,
)

from envfactory import train_test, vectorized
from envfactory.adapters import to_torchrl

VECTOR_SPACE = spaces.Box(-np.inf, np.inf, (2,))
MIXED_SPACE = spaces.Dict(
    dials=spaces.MultiDiscrete([2, 5]), deep=spaces.Dict(on=spaces.MultiBinary(3), n=spaces.Discrete(3))
)


@pytest.mark.parametrize("env_count", [1, 3])
@pytest.mark.parametrize(
    ("observation_space", "action_space"),
    [
        (VECTOR_SPACE, spaces.Box(-1, 1, (2,))),
        (SENSOR_SPACE, spaces.Discrete(3)),
        (MIXED_SPACE, MIXED_SPACE),
        (spaces.Discrete(4), None),
    ],
)
def test_adapter_passes_check_env_specs(observation_space, action_space, env_count):
    with vectorized(
        lambda: Sampler(observation_space, action_space), seed=0, num_envs=env_count, backend="inline"
    ) as envs:
        env = to_torchrl(envs)
        check_env_specs(env, break_when_any_done="both")
        steps = env.rollout(20, break_when_any_done=False)
        assert steps.shape == (env_count, 20)
        assert steps["next", "done"].any()


@pytest.mark.parametrize("backend", LOCAL_BACKENDS)
def test_collector_stores_one_valid_transition_per_step(backend):
    with vectorized(VariableLengthEnv, seed=0, num_envs=3, max_episode_steps=4, backend=backend) as envs:
        env = to_torchrl(envs)
        collector = Collector(env, env.rand_action, frames_per_batch=3 * 40, total_frames=3 * 40)
        (batch,) = collector
        collector.shutdown()
        assert envs.closed
    assert batch.shape == (3, 40)
    for env_id, steps in enumerate(batch):
        obs = steps["observation"]
        next_data = steps["next"]
        columns = (next_data[key] for key in ("reward", "observation", "terminated", "truncated"))
        assert_valid_transitions(obs, steps["action"], *columns)
        tags = obs[obs[:, 0] == 0, 2].tolist()
        assert tags == generate_episode_tags(env_id, len(tags))
        assert (
            next_data["game_score"][next_data["game_over"]].tolist()
            == next_data["observation"][next_data["done"][:, 0], 0].tolist()
        )


def test_dict_observations_include_final_observations():
    options = {"seed": 0, "num_envs": 2, "backend": "inline"}
    with (
        vectorized(lambda: Sampler(SENSOR_SPACE), **options) as envs,
        vectorized(lambda: Sampler(SENSOR_SPACE), autoreset_mode="disabled", **options) as reference_envs,
    ):
        obs = reference_envs.reset()[0]
        for step in to_torchrl(envs).rollout(30, break_when_any_done=False).unbind(1):
            assert_trees_equal({key: step[key].numpy() for key in obs}, obs)
            obs, _, terminated, truncated, _ = reference_envs.step(step["action"].numpy())
            assert_trees_equal({key: step["next", key].numpy() for key in obs}, obs)
            done = terminated | truncated
            if done.any():
                obs = reference_envs.reset(options={"reset_mask": done})[0]


def test_breakout_continues_after_lost_life_and_reports_episodes_with_all_lives(tmp_path):
    options = {"log_dir": tmp_path, "vis_interval": None, "env_specific_kwargs": {"img_height": 8, "img_width": 8}}
    train, test = train_test("Atari_Breakout", 0, num_train=1, num_test=3, **options)
    with train, test:
        rng = np.random.default_rng(0)

        def policy(tensordict):
            return tensordict.set("action", rng.integers(4, size=tensordict.shape))

        next_data = to_torchrl(train).rollout(600, policy, break_when_any_done=False)["next"]
        test_data = to_torchrl(test).rollout(2000, policy, break_when_any_done=False, break_when_all_done=True)["next"]
    episodes = read_log_rows(tmp_path)
    assert next_data["game_over"][next_data["done"]].tolist()[:10] == [False, False, False, False, True] * 2
    assert next_data["game_score"][next_data["game_over"]].tolist() == [episode["r"] for episode in episodes]
    assert next_data["game_length"][next_data["game_over"]].tolist() == [episode["l"] for episode in episodes]
    episodes = sorted(read_log_rows(tmp_path, "val"), key=lambda episode: episode["rank"])
    assert test_data["game_score"][:, -1, 0].tolist() == [episode["r"] for episode in episodes]
    assert test_data["game_length"][:, -1, 0].tolist() == [episode["l"] for episode in episodes]


def test_partial_step_does_not_advance_other_envs():
    with vectorized(Counter, seed=0, num_envs=2, backend="inline") as envs:
        env = to_torchrl(envs)
        step = env.step_mdp(env.rand_step(env.reset())).set("_step", torch.tensor([False, True]))
        next_data = env.rand_step(step)["next"]
        assert next_data["observation"][:, 0].tolist() == [1, 2]
        assert next_data["reward"].tolist() == [[0], [1]]
        assert envs.get_attr("steps") == (1, 2)


def test_results_are_on_the_device_that_the_env_was_moved_to():
    with vectorized(VariableLengthEnv, seed=0, num_envs=2, backend="inline") as envs:
        env = to_torchrl(envs).to("cpu")  # As Collector(device=...) does.
        step = env.rand_step(env.reset())
        assert step.device == step["next"].device == torch.device("cpu")


def test_a_transform_can_end_episodes_and_seeds_apply():
    with vectorized(Counter, seed=0, num_envs=2, backend="inline") as envs:
        env = TransformedEnv(to_torchrl(envs), StepCounter(2)).append_transform(RewardSum())
        env.set_seed(5)
        steps = env.rollout(6, break_when_any_done=False)
        assert steps["next", "episode_reward"][0, :, 0].tolist() == [1, 2] * 3
        assert steps["observation"][1, ::2, 2].tolist() == generate_episode_tags(6, 3)
        del env
        gc.collect()
        assert not envs.closed


@pytest.mark.parametrize(
    ("space", "message"),
    [
        (spaces.Tuple([VECTOR_SPACE]), "arrays, and Dicts"),
        (spaces.Discrete(3, start=-1), "from 0"),
        (spaces.Dict(reward=VECTOR_SPACE), "Rename"),
    ],
)
def test_unsupported_spaces_are_rejected(space, message):
    with vectorized(lambda: Sampler(space)) as envs, pytest.raises(ValueError, match=message):
        to_torchrl(envs)


@pytest.mark.parametrize("frame_skip", [2, 4])
@pytest.mark.parametrize("env_count", [1, 3])
def test_frame_skip_transform_reports_every_episode_end(frame_skip, env_count):
    with vectorized(VariableLengthEnv, seed=0, num_envs=env_count, backend="inline") as envs:
        env = TransformedEnv(to_torchrl(envs), FrameSkipTransform(frame_skip))
        rollout = env.rollout(20, break_when_any_done=False)
    for env_id, steps in enumerate(rollout):
        step_counts = steps["observation"][:, 0].numpy()
        tags = steps["observation"][:, 2].numpy()
        expected_counts = np.minimum(step_counts + frame_skip, get_episode_length(tags))
        expected_done = expected_counts == get_episode_length(tags)
        assert steps["next", "observation"][:, 0].tolist() == expected_counts.tolist()
        assert steps["next", "reward"][:, 0].tolist() == (expected_counts - step_counts).tolist()
        assert steps["next", "done"][:, 0].tolist() == expected_done.tolist()
        assert steps["next", "game_over"][:, 0].tolist() == expected_done.tolist()
        assert tags[step_counts == 0].tolist() == generate_episode_tags(env_id, (step_counts == 0).sum())


def test_frame_skip_transform_runs_one_episode_per_env_in_a_rollout_until_all_are_done():
    with vectorized(VariableLengthEnv, seed=0, num_envs=6, backend="inline") as envs:
        env = TransformedEnv(to_torchrl(envs), FrameSkipTransform(2))
        results = env.rollout(20, break_when_any_done=False, break_when_all_done=True)["next"]
    lengths = [get_episode_length(generate_episode_tags(env_id, 1)[0]) for env_id in range(6)]
    assert results["game_over"][:, -1].all()
    assert results["game_score"][:, -1, 0].tolist() == lengths


def test_frame_skip_transform_works_with_dict_observations_and_actions():
    episodes = []
    with vectorized(
        lambda: Sampler(MIXED_SPACE, MIXED_SPACE), 0, 3, backend="inline", on_episode=episodes.append
    ) as envs:
        rollout = TransformedEnv(to_torchrl(envs), FrameSkipTransform(3)).rollout(20, break_when_any_done=False)
    assert rollout["next", "done"].sum() == len(episodes) > 0


@pytest.mark.parametrize("env_id", ["Gym_CartPole-v1", "Envpool_CartPole-v1"])
def test_collector_set_seed_determines_all_later_results(env_id):
    def push_left(tensordict):
        return tensordict.set("action", torch.zeros(tensordict.shape, dtype=torch.int64))

    with vectorized(env_id, seed=1, num_envs=3) as envs:
        env = to_torchrl(envs)
        env.set_seed(7)
        expected = env.rollout(30, push_left, break_when_any_done=False)["next", "observation"]
    with vectorized(env_id, seed=100, num_envs=3) as envs:
        collector = Collector(to_torchrl(envs), push_left, frames_per_batch=90, total_frames=90)
        collector.set_seed(7)
        (batch,) = collector
        collector.shutdown()
    assert torch.equal(batch["next", "observation"], expected)


def test_an_explicit_reset_seed_replaces_a_pending_one():
    with vectorized(Counter, seed=0, num_envs=2, backend="inline") as envs:
        env = to_torchrl(envs)
        env.set_seed(5)
        tags = env.rand_step(env.reset(seed=9))["next", "observation"][:, 2]
    assert tags.tolist() == generate_episode_tags(9, 1) + generate_episode_tags(10, 1)


def test_bfloat16_actions_with_gradients_are_accepted():
    with vectorized("Gym_Pendulum-v1", seed=0, num_envs=2) as envs:
        env = to_torchrl(envs)
        expected = env.step(env.reset(seed=0).set("action", torch.ones(2, 1)))["next", "observation"]
        actions = torch.ones(2, 1, dtype=torch.bfloat16, requires_grad=True)
        assert torch.equal(env.step(env.reset(seed=0).set("action", actions))["next", "observation"], expected)
