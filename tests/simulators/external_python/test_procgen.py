"""The original Procgen through `python=`: seeds, resets and time limits."""

import numpy as np
import pytest
from interpreters import OLD_GYM, needs_old_gym
from support import assert_trees_equal, collect_rollout

import envfactory

pytestmark = needs_old_gym
NO_OP = 4


def make_procgen(task, seed=0, num_envs=1, **options):
    env_id = f"procgen:procgen-{task}-v0"
    return envfactory.vectorized(env_id, seed, num_envs, python=OLD_GYM, num_workers=1, **options)


def test_seed_acts_as_rand_seed_and_rand_seed_replaces_only_first_seed():
    with (
        make_procgen("maze", 3, 2) as seeded_envs,
        make_procgen("maze", 0, 2, env_specific_kwargs=lambda rank: {"rand_seed": 3 + rank}) as configured_envs,
    ):
        expected = configured_envs.reset()[0]
        assert not np.array_equal(*expected)
        assert_trees_equal(seeded_envs.reset()[0], expected)
        assert not np.array_equal(configured_envs.reset(seed=7)[0], expected)
        assert_trees_equal(collect_rollout(configured_envs, 5, seed=7), collect_rollout(seeded_envs, 5, seed=7))


def test_reset_starts_new_level_and_only_time_limit_truncates():
    with make_procgen("maze", env_specific_kwargs={"start_level": 10, "num_levels": 1000}) as envs:
        assert envs.max_episode_steps == 500
        envs.reset()
        first_level = envs.step([NO_OP])[4]["level_seed"].item()
        envs.reset()
        steps = [envs.step([NO_OP]) for _ in range(500)]
        second_level = steps[0][4]["level_seed"].item()
        assert second_level != first_level
        assert {first_level, second_level} <= set(range(10, 1010))
        assert [step[3].item() for step in steps] == [False] * 499 + [True]
        assert not any(step[2].item() for step in steps)


def test_death_terminates_episode():
    with make_procgen("starpilot") as envs:
        envs.reset()
        steps = [envs.step([NO_OP]) for _ in range(300)]
    assert any(step[2].item() for step in steps)
    assert not any(step[3].item() for step in steps)


def test_evaluate_counts_whole_episode_after_partial_one():
    with make_procgen("maze") as envs:
        collect_rollout(envs, 20)
        assert list(envfactory.evaluate(envs, lambda obs: [NO_OP], 1).lengths) == [500]


def test_max_episode_steps_above_engine_limit_raises():
    with pytest.raises(ValueError, match="at most 500, not 501"):
        make_procgen("maze", max_episode_steps=501)
