"""`evaluate`."""

import doctest
import math
import sys
import tempfile
from dataclasses import replace

import gymnasium
import numpy as np
import pytest
from gymnasium import spaces
from support import AUTORESET_MODES, read_log_rows, skip_if_missing
from toys import NESTED_SPACE, VARIABLE_SIZE_SPACE, Counter, Faulty, Sampler
from video_support import (
    BLUE,
    RED,
    ColorFrameEnv,
    compute_frame_distance,
    decode_video,
    get_warnings,
    list_videos,
    needs_video,
)

from envfactory import EnvError, Evaluation, evaluate, train_test, vectorized
from envfactory.vector import evaluation


class RandomLengthEnv(gymnasium.Env):
    """An episode lasts 1 or 100 steps with equal probability. Each step has reward 1."""

    observation_space = spaces.Box(0, 100, (1,))
    action_space = spaces.Discrete(2)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.steps = 0
        self.length = 1 if self.np_random.random() < 0.5 else 100
        return np.zeros(1, np.float32), {}

    def step(self, action):
        self.steps += 1
        info = {"is_success": True} if self.length == 100 else {}
        return np.full(1, self.steps, np.float32), 1.0, self.steps == self.length, False, info


def select_zero_actions(obs):
    return np.zeros(len(obs), int)


def follow_pole_angle(obs):
    return (obs[:, 2] > 0).astype(int)


def average_first_finished(envs, episodes, seed):
    returns = []
    envs.reset(seed=seed)
    while len(returns) < episodes:
        info = envs.step(np.zeros(envs.num_envs, int))[4]
        if "episode" in info:
            returns += info["episode"]["r"][info["_episode"]].tolist()
    return np.mean(returns[:episodes])


def test_mean_is_unbiased_and_interval_has_nominal_coverage_unlike_a_naive_loop():
    with vectorized(RandomLengthEnv, 0, 32, backend="inline") as envs:
        results = [evaluate(envs, select_zero_actions, 32, seed=32 * trial) for trial in range(100)]
        naive = [average_first_finished(envs, 32, seed=32 * trial) for trial in range(20)]
    expected_returns = [1 if np.random.default_rng(seed).random() < 0.5 else 100 for seed in range(3200)]
    assert np.concatenate([result.returns for result in results]).tolist() == expected_returns
    assert np.mean([result.mean for result in results]) == pytest.approx(50.5, abs=2.7)  # three standard errors
    # The lengths equal the seeds' draws, so the number of long episodes is binomial and the coverage is exact.
    intervals = [replace(results[0], returns=np.repeat([100, 1], [k, 32 - k])).interval for k in range(33)]
    coverage = sum(math.comb(32, k) / 2**32 for k, (low, high) in enumerate(intervals) if low <= 50.5 <= high)
    assert coverage == pytest.approx(0.95, abs=0.005)
    assert np.mean(naive) < 25


@skip_if_missing("scipy")
@pytest.mark.parametrize("count", [2, 3, 10, 100, 100_000])
def test_the_interval_is_students(count):
    from scipy import stats

    returns = np.random.default_rng(0).normal(size=count)
    result = Evaluation(returns, returns, {}, ("A",) * count, ("train",) * count, (None,) * count)
    assert result.interval == pytest.approx(stats.ttest_1samp(returns, 0).confidence_interval(), rel=1e-5)


@pytest.mark.parametrize("episodes", [1, 4, 11])
def test_runs_the_exact_episode_count_and_matches_gymnasium(tmp_path, episodes):
    with vectorized("Gym_CartPole-v1", None, 4, tmp_path, vis_interval=None) as envs:
        result = evaluate(envs, follow_pole_angle, episodes, seed=7)
    singles = [gymnasium.make("CartPole-v1") for _ in range(4)]
    expected = []
    for episode_index in range(episodes):
        env = singles[episode_index % 4]
        length = 0
        ended = False
        obs = env.reset(seed=7 + episode_index if episode_index < 4 else None)[0]
        while not ended:
            obs, _, ended, _, _ = env.step(int(obs[2] > 0))
            length += 1
        expected.append(length)
    assert result.returns.tolist() == result.lengths.tolist() == expected
    assert sorted(row["r"] for row in read_log_rows(tmp_path)) == sorted(expected)
    assert math.isinf(result.interval[1]) == (episodes == 1)


@pytest.mark.parametrize(
    ("mode", "backend"), [*((mode, "inline") for mode in AUTORESET_MODES), ("next_step", "process")]
)
def test_seed_reproduces_the_result_on_any_backend_in_any_mode_and_inside_a_wrapper(mode, backend):
    with vectorized("Gym_CartPole-v1", 1, 3) as envs:
        expected = evaluate(envs, follow_pole_angle, 10, seed=5).returns.tolist()
    with vectorized("Gym_CartPole-v1", 2, 3, autoreset_mode=mode, backend=backend, num_workers=2) as envs:
        assert evaluate(envs, follow_pole_angle, 10, seed=5).returns.tolist() == expected
        wrapped = gymnasium.wrappers.vector.ClipReward(envs, 0, 0.1)
        assert evaluate(wrapped, follow_pole_angle, 10, seed=5).returns.tolist() == expected


@pytest.mark.parametrize("mode", AUTORESET_MODES)
def test_recurrent_policy_gets_a_start_flag_for_each_first_observation(mode):
    calls = []

    def policy(obs, starts):
        calls.append((obs[:, 0] == 0, starts.copy()))
        return select_zero_actions(obs)

    with vectorized([lambda: Counter(2), Counter], 0, 2, autoreset_mode=mode, backend="inline") as envs:
        evaluate(envs, policy, 6, recurrent=True)
    is_first, starts = np.array(calls).transpose(1, 2, 0)
    assert starts[1].sum() == 3 and (is_first[1] == starts[1]).all() and (is_first[0] == starts[0])[:6].all()


@pytest.mark.parametrize("space", [NESTED_SPACE, VARIABLE_SIZE_SPACE])
def test_policy_always_gets_a_full_batch(space):
    def policy(obs):
        assert envs.observation_space.contains(obs) or space is VARIABLE_SIZE_SPACE and len(obs["word"]) == 3  # noqa: RUF021
        return np.zeros(3, int)

    with vectorized(lambda: Sampler(space), 0, 3, backend="inline") as envs:
        assert len(evaluate(envs, policy, 7).returns) == 7


@pytest.mark.parametrize("frozen", [False, True])
def test_scores_are_raw_and_the_normalizer_is_left_as_it_was(frozen):
    with vectorized(Counter, 0, 2, gae_gamma=0.9, backend="inline") as envs:
        envs.reset()
        normalizer = envs.normalizer
        envs.normalizer.frozen = frozen
        counts = normalizer.observations.count, normalizer.returns.count
        assert evaluate(envs, select_zero_actions, 3).returns.tolist() == [3, 3, 3]
        with pytest.raises(ZeroDivisionError):
            evaluate(envs, lambda obs: 1 / 0, 3)
        assert (normalizer.frozen, normalizer.observations.count, normalizer.returns.count) == (frozen, *counts)


def test_tasks_get_equal_episode_counts_and_separate_results():
    def make_long_env():
        return Counter(5)

    with vectorized([Counter, make_long_env], 0, 8, log_info=["n"], backend="inline") as envs:
        result = evaluate(envs, select_zero_actions, 5)
    assert {task: group.info["n"].tolist() for task, group in result.by_task.items()} == {
        "Counter": [3, 3, 3],
        "make_long_env": [5, 5],
    }
    assert str(result).splitlines()[2] == "  make_long_env: return 5 (95%: 5 to 5), length 5, n 5, over 2 episodes"


def get_length_for_rank(rank):
    return {"length": 2 if rank < 6 else 5}


def test_training_and_validation_envs_get_equal_shares_and_are_reported_separately():
    options = {"num_val_processes": 2, "env_specific_kwargs": get_length_for_rank, "backend": "inline"}
    with vectorized(Counter, 0, 8, **options) as envs:
        result = evaluate(envs, select_zero_actions, 4)
    assert result.splits == ("train", "val", "train", "val")
    assert {split: group.returns.tolist() for split, group in result.by_split.items()} == {
        "train": [2, 2],
        "val": [5, 5],
    }
    assert result.interval == (3.5, 3.5)
    assert str(result).splitlines() == [
        "Training envs:",
        "  Counter: return 2 (95%: 2 to 2), length 2, over 2 episodes",
        "Validation envs:",
        "  Counter: return 5 (95%: 5 to 5), length 5, over 2 episodes",
    ]


def test_each_split_has_a_result_for_each_task():
    tasks = ["Gym_CartPole-v1", "CartPole-v1"]
    with vectorized(tasks, 0, 6, num_val_processes=2, backend="inline") as envs:
        result = evaluate(envs, follow_pole_angle, 8, seed=0)
    for group in result.by_split.values():
        assert [len(group.by_task[task].returns) for task in tasks] == [2, 2]
    assert [line.split(":")[0] for line in str(result).splitlines()[4:]] == [
        "Validation envs",
        "  All tasks",
        *(f"    {task}" for task in tasks),
    ]


def test_the_test_env_of_train_test_has_only_the_validation_split():
    train, test = train_test(Counter, 0, num_train=2, num_test=2, backend="inline")
    with train, test:
        assert list(evaluate(train, select_zero_actions, 2).by_split) == ["train"]
        assert list(evaluate(test, select_zero_actions, 2).by_split) == ["val"]


@pytest.mark.parametrize("episodes", [4, 12])
def test_the_blocks_of_an_id_that_is_listed_twice_get_equal_shares(episodes):
    options = {"env_specific_kwargs": lambda rank: {"length": 1 if rank < 4 else 5}, "backend": "inline"}
    with vectorized([Counter, Counter], 0, 8, **options) as envs:
        assert evaluate(envs, select_zero_actions, episodes).mean == 3


def test_the_interval_over_several_tasks_covers_their_mean_95_times_in_100():
    rng = np.random.default_rng(0)
    tasks = ("easy", "hard") * 6
    covered = 0
    for _ in range(400):
        returns = rng.normal([1000, 0] * 6, [10, 1] * 6)
        low, high = Evaluation(returns, returns, {}, tasks, ("train",) * 12, (None,) * 12).interval
        covered += low < 500 < high
    assert 370 <= covered <= 390


@pytest.mark.parametrize("wrap", [lambda envs: envs, gymnasium.wrappers.vector.DictInfoToList])
def test_episode_without_a_logged_entry_has_nan(wrap):
    with vectorized(RandomLengthEnv, 0, 4, log_info=["is_success"], backend="inline") as envs:
        result = evaluate(wrap(envs), select_zero_actions, 8)
    assert set(result.lengths) == {1, 100}
    np.testing.assert_array_equal(result.info["is_success"], np.where(result.lengths == 100, 1, np.nan))
    assert f"is_success 1 (of {sum(result.lengths == 100)})" in str(result)


def test_episode_that_always_crashes_raises(monkeypatch):
    monkeypatch.setattr(evaluation, "MAX_CONSECUTIVE_CRASHES", 2)
    with vectorized(Faulty, on_crash="restart") as envs, pytest.raises(EnvError, match="in 2 consecutive episodes"):
        evaluate(envs, lambda obs: [2 if obs[0, 0] == 25 else 0], 1)


def test_episode_interrupted_by_a_crash_is_rerun():
    actions = iter([0, 3, 0, 0, 0])
    with vectorized(lambda: Faulty(3), 0, 1, on_crash="restart") as envs:
        assert evaluate(envs, lambda obs: [next(actions)], 1).lengths.tolist() == [3]


@skip_if_missing("envpool")
@pytest.mark.parametrize("mode", ["same_step", "disabled"])
def test_atari_episodes_include_all_lives_on_training_envs(mode):
    with vectorized("Atari_Breakout", 0, 2, autoreset_mode=mode) as envs:
        result = evaluate(envs, lambda obs: np.ones(2, int), 3)
    assert len(result.lengths) == 3 and result.lengths.min() > 90  # a life lasts about 23 steps


@pytest.mark.parametrize(
    ("arguments", "error", "message"),
    [
        ({"episodes": 0}, ValueError, "episodes must be at least 1"),
        ({"episodes": 2.5}, TypeError, "must be an integer"),
        ({"policy": "agent"}, TypeError, "policy must be a function"),
        ({"videos": 3}, ValueError, "videos must be from 0 to 2"),
        ({"seed": -1}, ValueError, "seed must be at least 0"),
        ({"envs": Counter()}, TypeError, "takes an env from vectorized"),
    ],
)
def test_invalid_input_is_rejected_before_any_reset(arguments, error, message):
    with vectorized(lambda: Faulty(fails_in="reset"), backend="inline") as envs, pytest.raises(error, match=message):
        evaluate(**{"envs": envs, "policy": select_zero_actions, "episodes": 2} | arguments)


@needs_video
@pytest.mark.parametrize("backend", ["inline", "process"])
def test_first_episodes_are_recorded_without_video_options(tmp_path, monkeypatch, backend):
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    with vectorized(
        ColorFrameEnv, 0, 2, backend=backend, env_specific_kwargs=lambda rank: {"length": 3 + rank}
    ) as envs:
        result = evaluate(envs, select_zero_actions, 5, videos=3)
        assert evaluate(envs, select_zero_actions, 2).videos == [] and envs.get_attr("frames") == (8, 5)
    video_frames = [decode_video(path)[0] for path in result.videos]
    assert [len(frames) - 1 for frames in video_frames] == result.lengths[:3].tolist() == [3, 4, 3]
    assert all(
        compute_frame_distance(frames[0], RED) < 10 and compute_frame_distance(frames[-1], BLUE) < 10
        for frames in video_frames
    )


@needs_video
def test_videos_are_saved_in_the_run_directory_separately_from_periodic_videos(tmp_path):
    train, test = train_test(ColorFrameEnv, 0, log_dir=tmp_path, vis_interval=2, backend="inline")
    with train, test:
        result = evaluate(test, select_zero_actions, 3, videos=2)
    assert result.videos == sorted(tmp_path.glob("main/evaluation/*/*.mp4")) and len(result.videos) == 2
    assert [path.name[-10:-4] for path in list_videos(tmp_path, "val")] == ["000000", "000002"]


@needs_video
def test_an_env_that_cannot_render_still_gives_its_result(tmp_path, caplog):
    with vectorized(Counter, 0, 1, tmp_path, vis_interval=None, backend="inline") as envs:
        result = evaluate(envs, select_zero_actions, 1, videos=1)
    assert (result.mean, result.videos) == (3, []) and "has no video" in get_warnings(caplog)[0]


@needs_video
def test_unwritable_video_directory_logs_a_warning_and_returns_the_result(tmp_path, caplog):
    with vectorized(ColorFrameEnv, 0, 1, tmp_path, vis_interval=None, backend="inline") as envs:
        (tmp_path / "main/evaluation").touch()
        result = evaluate(envs, select_zero_actions, 1, videos=1)
    assert (result.mean, result.videos) == (5, []) and "has no videos" in get_warnings(caplog)[0]


@pytest.mark.parametrize("is_terminal", [True, False])
def test_there_is_a_progress_bar_only_on_a_terminal(capsys, monkeypatch, is_terminal):
    monkeypatch.setattr(sys.stderr, "isatty", lambda: is_terminal)
    with vectorized(Counter, 0, 2, backend="inline") as envs:
        evaluate(envs, select_zero_actions, 5)
    assert ("0/5" in capsys.readouterr().err) == is_terminal


def test_the_docstring_example():
    results = doctest.testmod(evaluation)
    assert results.attempted and not results.failed
