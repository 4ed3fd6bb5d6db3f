"""`train_test`, and the checks that adapters make before they import a trainer."""

import json
import socket
import sys

import gymnasium
import numpy as np
import pytest
from gymnasium import spaces
from support import LOCAL_BACKENDS, assert_trees_equal, collect_rollout, read_log_rows, run_script, skip_if_missing
from toys import Counter, Sampler
from video_support import ColorFrameEnv, list_videos, needs_video

from envfactory import adapters, train_test, vectorized

TRAINER_MODULES = {
    adapters.to_sb3: "stable_baselines3",
    adapters.to_tianshou: "tianshou",
    adapters.to_torchrl: "torchrl",
}


def make_sampler():
    return Sampler(spaces.Box(5, 9, (2,)))


@pytest.mark.parametrize("backend", LOCAL_BACKENDS)
@pytest.mark.parametrize("seed", [None, 40])
def test_train_and_test_envs_match_one_combined_run(backend, seed):
    train, test = train_test(make_sampler, 3, num_train=2, num_test=1, backend=backend)
    with train, test, vectorized(make_sampler, 3, num_envs=3, num_val_processes=1, backend="inline") as combined:
        assert train.is_validation.tolist() == [False, False]
        assert test.is_validation.tolist() == [True]
        rollouts = [collect_rollout(envs, 10, seed) for envs in (train, test, combined)]
        for train_result, test_result, expected in zip(*rollouts, strict=True):
            assert_trees_equal(
                [np.concatenate(pair) for pair in zip(train_result[:-1], test_result[:-1], strict=True)], expected[:-1]
            )


def test_unseeded_envs_share_one_random_seed():
    train, test = train_test(Counter, backend="inline")
    with train, test:
        assert train.seed == test.seed
        assert train.reset()[0][0, 2] != test.reset()[0][0, 2]


def test_validation_env_uses_training_statistics_and_raw_rewards():
    train, test = train_test(make_sampler, 0, num_train=2, gae_gamma=0.9, backend="inline")
    with train, test, vectorized(make_sampler, seed=2) as raw:
        assert test.normalizer is train.normalizer
        for envs in (train, test, raw):
            envs.reset()
        for step in range(1, 20):
            train.step([0, 0])
            obs, reward, *_ = test.step([0])
            raw_obs, raw_reward, *_ = raw.step([0])
            assert_trees_equal((obs, reward), (train.normalizer.normalize(raw_obs), raw_reward))
            assert train.normalizer.observations.count == pytest.approx(2 + 2 * step + 1e-4)
            assert train.normalizer.returns.count == pytest.approx(2 * step + 1e-4)


@pytest.mark.parametrize("first_closed", [0, 1])
def test_envs_share_a_log_directory_and_close_independently(tmp_path, first_closed):
    pair = train_test(Counter, 0, log_dir=tmp_path, vis_interval=None, backend="inline")
    collect_rollout(pair[first_closed], 3)
    pair[first_closed].close()
    pair[first_closed].close()
    with pair[1 - first_closed] as other:
        collect_rollout(other, 6)
    ranks = [[row["rank"] for row in read_log_rows(tmp_path, split)] for split in ("train", "val")]
    assert ranks == [[0] * (1 + first_closed), [1] * (2 - first_closed)]
    assert len(list(tmp_path.glob("main/*.json"))) == 1


def test_envs_post_to_one_visdom_page(tmp_path):
    with socket.socket() as reserved_socket:  # It is bound but not listening, so the test reads the event log.
        reserved_socket.bind(("127.0.0.1", 0))
        options = {"visdom_server": "127.0.0.1", "visdom_port": reserved_socket.getsockname()[1], "vis_interval": None}
        train, test = train_test(Counter, 0, visdom_log_file=tmp_path / "events", visdom_name="pair", **options)
        with train, test:
            collect_rollout(train, 6)
            collect_rollout(test, 3)
    posts = [json.loads(line)[1] for line in (tmp_path / "events").read_text().splitlines()]
    assert {post["eid"] for post in posts} == {"pair"}
    curves = [post for post in posts if "return" in post["win"]]
    assert len({post["win"] for post in curves}) == 1
    names = {line["name"] for post in curves for line in post["data"] if "name" in line}
    assert sorted("validation" in name for name in names) == [False, True]


@skip_if_missing("envpool")
def test_validation_env_runs_full_atari_episodes_with_raw_rewards():
    train, test = train_test("Atari_SpaceInvaders", 1)
    with train, test:
        train_steps = collect_rollout(train, 300)[1:]
        test_steps = collect_rollout(test, 300)[1:]
    assert {step[1][0] for step in train_steps} == {0, 1}
    assert max(step[1][0] for step in test_steps) >= 5
    assert any(step[2][0] and "episode" not in step[4] for step in train_steps)
    assert len({step[4]["lives"][0] for step in test_steps}) > 1
    assert all(step[2][0] == ("episode" in step[4]) for step in test_steps)


def test_failure_to_build_validation_env_closes_training_env():
    closed_ranks = []

    def fail_in_rank_1(env, rank):
        if rank == 1:
            raise KeyError("no reserved_socket-out scene")
        env.close = lambda: closed_ranks.append(rank)
        return env

    with pytest.raises(RuntimeError, match="no reserved_socket-out scene"):
        train_test(Counter, wrappers=[fail_in_rank_1], backend="inline")
    assert closed_ranks == [0]


@pytest.mark.parametrize("options", [{"num_test": 0}, {"num_train": 1.5}, {"num_envs": 4}, {"num_val_processes": 1}])
def test_invalid_counts_are_rejected(options):
    with pytest.raises((ValueError, TypeError), match=next(iter(options))):
        train_test(Counter, **options)


@pytest.mark.parametrize("adapter", TRAINER_MODULES)
def test_adapters_reject_unsupported_envs(adapter, monkeypatch):
    with vectorized(Counter, num_envs=2, num_val_processes=1, backend="inline") as mixed:
        with pytest.raises(ValueError, match="train_test"):
            adapter(mixed)
        with pytest.raises(ValueError, match="train_test"):
            adapter(gymnasium.vector.VectorWrapper(mixed))
    with vectorized(Counter, autoreset_mode="next_step") as envs, pytest.raises(ValueError, match="autoreset_mode"):
        adapter(envs)
    monkeypatch.setitem(sys.modules, TRAINER_MODULES[adapter], None)
    with vectorized(Counter) as envs, pytest.raises(ImportError, match="pip install"):
        adapter(envs)


def test_importing_the_adapters_imports_no_trainer(tmp_path):
    code = "import json, sys, envfactory.adapters, envfactory.testing; print(json.dumps(list(sys.modules)))"
    assert not {"torch", *TRAINER_MODULES.values()} & set(json.loads(run_script(tmp_path, code)))


@needs_video
def test_video_keeps_its_episode_if_the_other_env_steps_concurrently(tmp_path):
    train, test = train_test(ColorFrameEnv, 0, log_dir=tmp_path, vis_interval=1, video_budget=None, backend="inline")
    with train, test:
        test.reset()
        end_step = train._results.end_step

        def step_other_env_first(*arguments):
            test.step([0])
            end_step(*arguments)

        train._results.end_step = step_other_env_first
        collect_rollout(train, 5)
    assert len(list_videos(tmp_path)) == len(list_videos(tmp_path, "val")) == 1
