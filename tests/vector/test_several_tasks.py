"""Envs that differ: a list of IDs, settings per rank, and replicas."""

import functools

import gymnasium
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from support import AUTORESET_MODES, LOCAL_BACKENDS, assert_trees_equal, collect_rollout, read_log_rows, skip_if_missing
from toys import Counter, Faulty

from envfactory import call_to_run, evaluate, train_test, vectorized
from envfactory.factory import _apply_defaults
from envfactory.preparation import prepare_run
from envfactory.utils import trees
from envfactory.utils.infos import split_vector_info


def get_env_results(results, row):
    """Return the results of the env at `row` for each step."""
    return [
        (*(trees.take_rows(part, row) for part in parts), split_vector_info(info, len(parts[1]))[row])
        for *parts, info in results
        if len(parts) > 1
    ]


def assert_matches_single_task_runs(env_ids, steps, **options):
    with vectorized(env_ids, seed=3, **options) as envs:
        mixed = collect_rollout(envs, steps)
        tasks = envs.tasks
    for env_id in env_ids:
        with vectorized(env_id, seed=3, **options | {"backend": "inline", "num_workers": None}) as envs:
            single_task = collect_rollout(envs, steps)
        rows = [row for row, task in enumerate(tasks) if task == envs.tasks[0]]
        assert len(rows) == len(tasks) // len(env_ids)
        for row in rows:
            assert_trees_equal(trees.take_rows(mixed[0][0], row), trees.take_rows(single_task[0][0], row))
            assert_trees_equal(get_env_results(mixed, row), get_env_results(single_task, row))


def make_short_env():
    return Counter(2)


def make_long_env():
    return Counter(5)


@pytest.mark.parametrize("backend", LOCAL_BACKENDS)
@pytest.mark.parametrize("mode", AUTORESET_MODES)
def test_each_env_matches_a_single_task_run(mode, backend):
    options = {"num_envs": 6, "num_val_processes": 2, "frame_stack": 2, "autoreset_mode": mode, "backend": backend}
    assert_matches_single_task_runs([make_short_env, make_long_env], 12, **options)


@skip_if_missing("envpool")
def test_atari_tasks_match_single_task_runs():
    settings = {"full_action_space": True}
    env_ids = ["Atari_Breakout", "Atari_Qbert"]
    assert_matches_single_task_runs(env_ids, 60, num_envs=4, num_val_processes=2, env_specific_kwargs=settings)


@skip_if_missing("envpool")
def test_each_task_keeps_its_route():
    def make_cartpole():
        return gymnasium.make("CartPole-v1")

    env_ids = ["Gym_CartPole-v1", make_cartpole, "Envpool_CartPole-v1"]

    def convert_to_common_space(space):
        return np.float32, gymnasium.spaces.Box(-np.inf, np.inf, (4,))

    assert_matches_single_task_runs(env_ids, 30, num_envs=9, preprocessing_fn=convert_to_common_space)
    with vectorized(env_ids[:2], num_envs=8) as envs:
        assert envs.options.route.startswith("Gym_CartPole-v1: batched; make_cartpole: one env per rank")


@skip_if_missing("dm_control")
def test_dm_control_tasks_from_pixels():
    sensors = {"rgb": {"size": 16, "fast": True}}
    assert_matches_single_task_runs(["dm_cheetah.run", "dm_walker.walk"], 2, num_envs=2, sensors=sensors)


@settings(derandomize=True, deadline=None, database=None, max_examples=30)
@given(st.integers(1, 4), st.integers(0, 3), st.integers(0, 3), st.integers(0, 2))
def test_training_and_validation_ranks_are_each_split_into_equal_blocks(tasks, train, val, replica):
    if train == val == 0:
        train = 1
    arguments = {"num_envs": tasks * (train + val), "num_val_processes": tasks * val, "replica": replica}
    run = prepare_run(
        _apply_defaults("", {"env_id": [functools.partial(Counter, n) for n in range(tasks)], **arguments}, ())
    )
    expected = [task for share in (train, val) for task in range(tasks) for _ in range(share)]
    assert list(map(run.options.get_task_index, run.options.ranks)) == expected
    assert [run.get_simulator(rank).make_env(rank).unwrapped.length for rank in run.options.ranks] == expected


def test_functions_with_the_same_name_are_separate_tasks(tmp_path):
    first = functools.partial(Counter, 2)
    second = functools.partial(Counter, 5)
    with vectorized([first, second, first, make_long_env], 0, 4, tmp_path, vis_interval=None, backend="inline") as envs:
        assert envs.tasks == ("partial[0]", "partial[1]", "partial[0]", "make_long_env")
        by_task = evaluate(envs, lambda obs: [0] * 4, 6).by_task
    assert {task: part.mean for task, part in by_task.items()} == {"partial[0]": 2, "partial[1]": 5, "make_long_env": 5}
    assert {row["task"] for row in read_log_rows(tmp_path)} == set(by_task)


def test_tasks_lists_the_task_of_each_env_in_train_test():
    train, test = train_test([make_short_env, make_long_env], num_train=4, num_test=2, backend="inline")
    with train, test:
        assert (train.tasks, test.tasks) == (
            ("make_short_env", "make_short_env", "make_long_env", "make_long_env"),
            ("make_short_env", "make_long_env"),
        )
        assert test.get_attr("length") == (2, 5)


@pytest.mark.parametrize(
    ("env_ids", "options", "message"),
    [
        ([], {}, "empty list"),
        ([make_short_env, make_long_env], {"num_envs": 3}, "3 training envs cannot be shared equally among 2 tasks"),
        ([make_short_env, make_long_env], {"num_envs": 3, "num_val_processes": 1}, "1 validation envs .* 2 tasks"),
        (
            ["Gym_CartPole-v1", "Gym_Acrobot-v1"],
            {"num_envs": 2},
            r"(?s)CartPole-v1 has Box.*Acrobot-v1 has Box.*sensors=",
        ),
        pytest.param(
            ["Atari_Pong", "Atari_Breakout"],
            {"num_envs": 2},
            r"Atari_Pong has Discrete\(6\) and Atari_Breakout has Discrete\(4\).*full_action_space",
            marks=skip_if_missing("envpool"),
        ),
        (Counter, {"env_specific_kwargs": lambda rank: rank}, r"env_specific_kwargs\(0\) must be a dict"),
        (Counter, {"replica": -1}, "replica"),
    ],
)
def test_errors_name_the_cause(env_ids, options, message):
    with pytest.raises((TypeError, ValueError), match=message):
        vectorized(env_ids, **options)


@pytest.mark.parametrize("backend", ["auto", *LOCAL_BACKENDS])
def test_envs_with_different_settings_share_workers(backend):
    options = {"env_specific_kwargs": lambda rank: {"length": rank + 1}, "backend": backend, "num_workers": 2}
    with vectorized(Counter, num_envs=12, **options) as envs:
        assert envs.get_attr("length") == tuple(range(1, 13))
        assert len(set(envs.call("pid"))) == (1 if backend == "inline" else 2)


@pytest.mark.parametrize(("group_size", "route"), [(1, "one env per rank"), (8, "batched")])
def test_settings_per_rank_give_gymnasiums_trajectories(group_size, route):
    def get_settings(rank):
        return {"g": 2.0 + rank // group_size}

    with vectorized("Gym_Pendulum-v1", seed=0, num_envs=16, env_specific_kwargs=get_settings, backend="inline") as envs:
        actual = collect_rollout(envs, 5)
        assert envs.options.route.startswith(route)
    env_fns = [functools.partial(gymnasium.make, "Pendulum-v1", **get_settings(rank)) for rank in range(16)]
    expected = collect_rollout(gymnasium.vector.SyncVectorEnv(env_fns), 5, seed=0)
    assert_trees_equal([result[0] for result in actual], [result[0] for result in expected])


@skip_if_missing("envpool")
def test_settings_per_rank_on_envpool():
    with vectorized(
        "Mujoco_Hopper-v5", num_envs=3, env_specific_kwargs=lambda rank: {"frame_skip": 1 + rank // 2}
    ) as envs:
        collect_rollout(envs, 2, seed=1)
        assert envs.get_attr("frame_skip") == (1, 1, 2)


def test_settings_are_not_compared_pair_by_pair():
    class Level(int):
        comparisons = 0

        def __eq__(self, other):
            Level.comparisons += 1
            return int(self) == int(other)

    settings = {"env_specific_kwargs": lambda rank: {"length": Level(rank % 50)}, "num_envs": 100}
    run = prepare_run(_apply_defaults("vectorized", settings, ()) | {"env_id": Counter})
    assert Level.comparisons < 200
    assert [int(run.get_simulator(rank).kwargs["length"]) for rank in range(100)] == [*range(50)] * 2
    assert run.get_simulator(7) is run.get_simulator(57)


def test_restarted_worker_keeps_its_per_rank_settings():
    options = {"env_specific_kwargs": lambda rank: {"length": 50 + rank}, "on_crash": "restart", "num_workers": 2}
    with vectorized(Faulty, num_envs=4, **options) as envs:
        envs.reset()
        assert envs.step([0, 0, 0, 3])[4]["restarted"].tolist() == [False, False, True, True]
        assert envs.get_attr("length") == (50, 51, 52, 53)


@pytest.mark.parametrize(
    "env_id", ["Gym_CartPole-v1", pytest.param("Envpool_CartPole-v1", marks=skip_if_missing("envpool"))]
)
@pytest.mark.parametrize("seed", [None, 40])
def test_replicas_match_slices_of_one_large_run(env_id, seed):
    with vectorized(env_id, seed=7, num_envs=12) as envs:
        all_obs = envs.reset(seed=seed)[0]
    for replica in range(3):
        with vectorized(env_id, seed=7, num_envs=4, replica=replica) as envs:
            assert_trees_equal(envs.reset(seed=seed)[0], all_obs[4 * replica : 4 * replica + 4])


def test_replica_has_separate_ranks_and_validation_envs():
    options = {"env_specific_kwargs": lambda rank: {"length": rank}, "reset_options": lambda rank: {"goal": rank}}
    with vectorized(Counter, num_envs=3, num_val_processes=1, replica=2, backend="inline", **options) as envs:
        envs.reset()
        assert envs.get_attr("length") == (6, 7, 8)
        assert envs.get_attr("options") == ({"goal": 6}, {"goal": 7}, {"goal": 8})
        assert envs.is_validation.tolist() == [False, False, True]
    with call_to_run(Counter, rank=1, num_envs=3, replica=2, **options)() as env:
        assert env.get_wrapper_attr("length") == 7


@pytest.mark.parametrize(
    ("env_id", "options", "expected"),
    [
        ("Gym_CartPole-v1", {}, 500),
        ("Gym_CartPole-v1", {"num_envs": 8, "addl_repeat_count": 2}, 167),
        ("Gym_CartPole-v1", {"max_episode_steps": 7, "addl_repeat_count": 2}, 7),
        (["Gym_CartPole-v1", lambda: gymnasium.make("CartPole-v1", max_episode_steps=600)], {"num_envs": 2}, 600),
        (Counter, {}, None),
        pytest.param("dm_cartpole.swingup", {"addl_repeat_count": 7}, 125, marks=skip_if_missing("dm_control")),
        pytest.param("Atari_Pong", {}, 27_000, marks=skip_if_missing("envpool")),
        pytest.param("Mujoco_Hopper-v5", {"addl_repeat_count": 1}, 500, marks=skip_if_missing("envpool")),
    ],
)
def test_max_episode_steps(env_id, options, expected):
    with vectorized(env_id, backend="inline", **options) as envs:
        assert envs.max_episode_steps == expected


@skip_if_missing("envpool")
def test_envpool_task_is_seeded_while_another_task_gets_options_per_env():
    with vectorized(["Gym_CartPole-v1", "Envpool_CartPole-v1"], 0, 4) as envs:
        obs = envs.reset(seed=5, options=[{"low": 0, "high": 0}] * 2 + [None] * 2)[0]
        assert not obs[:2].any() and (obs[2:] == envs.reset(seed=5)[0][2:]).all()
