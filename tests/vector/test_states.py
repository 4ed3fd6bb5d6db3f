"""`get_state` and `set_state` through the vector env. The engines' own tests are in tests/simulators."""

import enum
import functools
import pickle
import re
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from support import (
    AUTORESET_MODES,
    LOCAL_BACKENDS,
    assert_trees_equal,
    collect_rollout,
    continue_rollout,
    run_script,
    skip_if_missing,
)
from toys import NESTED_SPACE, VARIABLE_SIZE_SPACE, Counter, Faulty, Sampler, prepare_running_sum

from envfactory import vectorized
from envfactory.utils import trees


def prepare_counting_transform(space):
    """Return a transform that keeps state in its closure."""
    call_count = 0

    def transform(obs):
        nonlocal call_count
        call_count += 1
        return obs + call_count

    return transform, space


ALL_WRAPPERS = {"frame_stack": 3, "add_timestep": True, "max_episode_steps": 7, "record_rollouts": True}


@pytest.mark.parametrize("backend", LOCAL_BACKENDS)
@pytest.mark.parametrize("mode", AUTORESET_MODES)
def test_same_actions_give_identical_results_in_the_same_and_in_a_new_env(mode, backend):
    def create_envs(seed, backend):
        options = {"autoreset_mode": mode, "backend": backend, **ALL_WRAPPERS}
        return vectorized(lambda: Sampler(NESTED_SPACE), seed=seed, num_envs=3, **options)

    with create_envs(0, backend) as envs, create_envs(50, "inline") as other:
        for steps in (0, 1, 4, 9):
            last_obs = collect_rollout(envs, steps)[-1][0]
            states = envs.get_state()
            envs.action_space.seed(1)
            expected = continue_rollout(envs, 15)
            for target in (envs, other):
                assert_trees_equal(target.set_state(pickle.loads(pickle.dumps(states))), last_obs)
                target.action_space.seed(1)
                assert_trees_equal(continue_rollout(target, 15), expected)


@settings(derandomize=True, deadline=None, database=None, max_examples=25)
@given(
    st.sampled_from(["same_step", "next_step"]), st.integers(0, 20), st.lists(st.integers(0, 3), min_size=4, max_size=4)
)
def test_state_continues_in_any_env(mode, steps, sources):
    options = {"autoreset_mode": mode, "addl_repeat_count": 1, **ALL_WRAPPERS}
    with vectorized("Gym_CartPole-v1", seed=0, num_envs=4, **options) as envs:
        collect_rollout(envs, steps)
        states = envs.get_state()
        actions = np.random.default_rng(0).integers(2, size=(16, 4))
        expected = [envs.step(step_actions) for step_actions in actions]
        envs.set_state([states[source] for source in sources])
        for step_actions, (*expected_arrays, info) in zip(actions, expected, strict=True):
            *actual, actual_info = envs.step(step_actions[sources])
            assert_trees_equal(tuple(actual), trees.take_rows(tuple(expected_arrays), sources))
            if "episode" in actual_info:
                assert_trees_equal(actual_info["episode"]["r"], info["episode"]["r"][sources])
                assert_trees_equal(actual_info["rollout"], trees.take_rows(info["rollout"], sources))


@pytest.mark.parametrize("backend", LOCAL_BACKENDS)
def test_subsets_of_env_ids_in_any_order(backend):
    with vectorized(lambda: Counter(100), seed=0, num_envs=4, backend=backend) as envs:
        envs.reset()
        before = envs.step([1, 2, 3, 4])[0]
        assert_trees_equal(envs.set_state(envs.get_state([3, 1]), [2, 0]), before[[3, 1]])
        assert_trees_equal(envs.reset(options={"reset_mask": np.arange(4) == 3})[0][:3], before[[1, 1, 3]])
        assert_trees_equal(envs.set_state(envs.get_state([2])[0]), before[[3] * 4])


@pytest.mark.parametrize(
    ("env_id", "options"),
    [
        (Counter, {"preprocessing_fn": prepare_running_sum}),
        (Counter, {"preprocessing_fn": prepare_counting_transform}),
        (lambda: Sampler(VARIABLE_SIZE_SPACE), {}),
        (Counter, {"gae_gamma": 0.9}),
    ],
)
def test_state_covers_stateful_transforms_variable_size_spaces_and_a_frozen_normalizer(env_id, options):
    with vectorized(env_id, seed=0, num_envs=2, backend="inline", **options) as envs:
        collect_rollout(envs, 4)
        if envs.normalizer:
            envs.normalizer.freeze()
        obs = continue_rollout(envs, 1)[-1][0]
        states = envs.get_state()
        envs.action_space.seed(1)
        expected = continue_rollout(envs, 8)
        assert_trees_equal(envs.set_state(states), obs)
        envs.action_space.seed(1)
        assert_trees_equal(continue_rollout(envs, 8), expected)


def test_loading_a_transform_leaves_the_scripts_class_as_it_is(tmp_path):
    code = """
        import envfactory, toys

        class Shift:
            def __call__(self, obs):
                return obs + SHIFT

        SHIFT = 0
        with envfactory.vectorized(toys.Counter, preprocessing_fn=lambda space: (Shift(), space)) as envs:
            envs.reset()
            states, SHIFT = envs.get_state(), 100
            envs.set_state(states)
            print(Shift()(0), envs.step([0])[0][0, 0])
    """
    assert run_script(tmp_path, code).split() == ["100", "101.0"]


def test_an_ended_episode_stays_ended():
    with vectorized(Counter, autoreset_mode="disabled") as envs, vectorized(Counter) as same_step:
        envs.reset()
        running_states = envs.get_state()
        for _ in range(3):
            envs.step([0])
        ended_states = envs.get_state()
        envs.set_state(running_states)
        envs.step([0])
        envs.set_state(ended_states)
        with pytest.raises(ValueError, match="have ended"):
            envs.step([0])
        assert same_step.set_state(running_states)[0, 0] == 0
        with pytest.raises(ValueError, match="has ended"):
            same_step.set_state(ended_states)


@pytest.mark.parametrize(
    ("env_id", "options", "name"),
    [
        ("Gym_MountainCar-v0", {}, "env_id"),
        ("Gym_CartPole-v1", {"env_specific_kwargs": {"sutton_barto_reward": True}}, "env_specific_kwargs"),
        ("Gym_CartPole-v1", {"frame_stack": 2}, "frame_stack"),
        ("Gym_CartPole-v1", {"addl_repeat_count": 1}, "addl_repeat_count"),
    ],
)
def test_incompatible_state_changes_nothing(env_id, options, name):
    with vectorized(env_id, **options) as other, vectorized("gym cartpole-v1", seed=0, num_envs=2) as envs:
        other.reset()
        expected = collect_rollout(envs, 5, seed=0)[3:]
        collect_rollout(envs, 2, seed=0)
        valid_states = envs.get_state([1])
        for states, message in [
            (valid_states + other.get_state(), name),
            ([*valid_states, {}], "from get_state"),
            (valid_states, "each of the 2"),
        ]:
            with pytest.raises((TypeError, ValueError), match=message):
                envs.set_state(states)
        assert_trees_equal(continue_rollout(envs, 3), expected)


@skip_if_missing("ale_py", "cv2")
def test_env_keeps_its_split_when_loading_an_atari_state_from_the_other_split():
    with vectorized("Gym_ALE/Breakout-v5", seed=0, num_envs=2, num_val_processes=1, backend="inline") as envs:
        envs.reset()
        envs.set_state(envs.get_state([1, 0]))
        assert sum(envs.step([1, 1])[2] for _ in range(40)).tolist() == [1, 0]


@pytest.mark.parametrize("values", [list(enum.Enum("Level", "EASY HARD")), [{1}, {1, 2}], [range(2), range(3)]])
def test_enums_sets_and_ranges_among_the_settings_count_by_value(values):
    options = {"num_envs": 2, "backend": "inline", "env_specific_kwargs": lambda rank: {"length": values[rank]}}
    with vectorized(Counter, **options) as envs:
        envs.reset()
        envs.set_state(envs.get_state())
        with pytest.raises(ValueError, match="env_specific_kwargs"):
            envs.set_state(envs.get_state()[0])


def test_settings_may_hold_a_cycle_or_a_data_set_beyond_memory():
    cycle = []
    data_set = np.broadcast_to(np.zeros(1), (10**12,))
    cycle.append(cycle)
    with vectorized(functools.partial(lambda *_: Counter(), cycle, data_set)) as envs:
        assert_trees_equal(envs.reset()[0], envs.set_state(envs.get_state()))


def test_batched_state_loads_into_another_group_with_equal_settings():
    with vectorized("Gym_Pendulum-v1", 0, 10, env_specific_kwargs=lambda rank: {"g": 5 if rank == 8 else 9}) as envs:
        envs.reset()
        envs.set_state(envs.get_state([1]), [9])
        obs = envs.step(np.ones((10, 1)))[0]
        assert envs.options.route.startswith("batched") and (obs[9] == obs[1]).all()


def test_state_of_one_listed_function_is_rejected_by_the_envs_of_another():
    def make_env_fn(length):
        return lambda: Counter(int(length))  # Captured text is no part of a signature.

    with vectorized([make_env_fn("2"), make_env_fn("5")], 0, 4, backend="inline") as envs:
        envs.reset()
        envs.set_state(envs.get_state([0]), [1])
        with pytest.raises(ValueError, match=r"<lambda>\[0\] is incompatible with the envs of <lambda>\[1\]"):
            envs.set_state(envs.get_state([0])[0])
        assert envs.get_attr("length") == (2, 2, 5, 5)


def test_new_vector_env_requires_a_state_for_every_env():
    with vectorized(Counter) as source, vectorized(Counter, num_envs=2, backend="inline") as envs:
        with pytest.raises(ValueError, match="reset"):
            source.get_state()
        source.reset()
        with pytest.raises(ValueError, match="reset"):
            envs.set_state(source.get_state(), [0])


@skip_if_missing("envpool")
@pytest.mark.parametrize("backend", LOCAL_BACKENDS)
def test_envpool_error_names_an_id_that_supports_states(backend):
    with vectorized("Mujoco_Hopper-v5", num_envs=2, backend=backend) as envs:
        envs.reset()
        with pytest.raises(NotImplementedError, match="Gym_Hopper-v5"):
            envs.get_state()
        assert len(continue_rollout(envs, 2)) == 2


def test_a_transform_that_cannot_be_pickled_is_named():
    def prepare_generator_transform(space):
        offsets = (step / 10 for step in range(100))
        return lambda obs: obs + next(offsets), space

    with vectorized(Counter, preprocessing_fn=prepare_generator_transform) as envs:
        envs.reset()
        with pytest.raises(NotImplementedError, match="preprocessing_fn"):
            envs.get_state()


def test_a_crash_after_set_state_reports_the_observation_that_was_set():
    with vectorized(Faulty, seed=0, on_crash="restart") as envs:
        first = envs.reset()[0]
        states = envs.get_state()
        envs.step([1])
        envs.set_state(states)
        assert_trees_equal(envs.step([3])[4]["final_obs"][0], first[0])
        assert_trees_equal(envs.set_state(states), first)
        assert_trees_equal(envs.step([1])[0], first + np.array([1, 1, 0]))


@skip_if_missing("dm_control")
def test_the_planning_example_swings_up_and_holds_the_pole():
    example = Path(__file__).parents[2] / "examples" / "mpc.py"
    output = subprocess.check_output([sys.executable, example], text=True)
    initial_reward, final_reward = map(float, re.findall(r"\d\.\d+", output))
    assert initial_reward < 0.2 and final_reward > 0.9
