"""Changing envs during a run with `reset_options`, `set_reset_options` and `apply`, and logging with `log_info`."""

import os
from types import SimpleNamespace

import gymnasium
import numpy as np
import pytest
from support import (
    AUTORESET_MODES,
    LOCAL_BACKENDS,
    assert_trees_equal,
    collect_rollout,
    continue_rollout,
    skip_if_missing,
)
from toys import Counter, Faulty

from envfactory import vectorized


@pytest.mark.parametrize("backend", LOCAL_BACKENDS)
@pytest.mark.parametrize("mode", AUTORESET_MODES)
def test_every_reset_gets_the_options(mode, backend):
    options = {"reset_options": lambda rank: {"goal": rank, "level": 0}, "autoreset_mode": mode, "backend": backend}
    with vectorized(Counter, num_envs=3, **options) as envs:
        envs.reset(options={"level": 9})
        assert envs.get_attr("options") == tuple({"goal": goal, "level": 9} for goal in range(3))
        continue_rollout(envs, 4)
        assert envs.get_attr("options") == tuple({"goal": goal, "level": 0} for goal in range(3))
        envs.set_reset_options([{"level": 2}, None], env_ids=[2, 0])
        assert envs.get_attr("options")[2] == {"goal": 2, "level": 0}
        continue_rollout(envs, 4)
        assert envs.get_attr("options") == (None, {"goal": 1, "level": 0}, {"level": 2})


@pytest.mark.parametrize("backend", LOCAL_BACKENDS)
def test_on_episode_can_drive_a_curriculum(backend):
    def advance_curriculum(episode):
        envs.set_reset_options({"after": episode.l}, [episode.rank])
        envs.set_attr("length", envs.get_attr("length")[episode.rank] + 1, [episode.rank])
        for forbidden_call in (envs.checkpoint, envs.reset, lambda: envs.step([0, 0]), lambda: envs.set_state(states)):
            with pytest.raises(RuntimeError, match="within a step"):
                forbidden_call()

    with vectorized(
        Counter, num_envs=2, backend=backend, autoreset_mode="next_step", on_episode=advance_curriculum
    ) as envs:
        envs.reset()
        states = envs.get_state()
        continue_rollout(envs, 4)
        for _ in range(5):
            envs.step([0], [1])
        assert (envs.get_attr("length"), envs.get_attr("options")) == ((4, 5), ({"after": 3}, {"after": 4}))


def test_reset_options_function_may_reuse_one_dict():
    options = {}
    with vectorized(Counter, 0, 3, backend="inline", reset_options=lambda r: options.update(goal=r) or options) as envs:
        envs.reset()
        assert [env_options["goal"] for env_options in envs.get_attr("options")] == [0, 1, 2]


@pytest.mark.parametrize("env_id", [Counter, pytest.param("Gym_InvertedPendulum-v5", marks=skip_if_missing("mujoco"))])
def test_envs_that_share_an_object_cannot_get_different_values_for_its_attribute(env_id):
    with vectorized(env_id, num_envs=3, backend="inline") as envs:
        shared_goal = SimpleNamespace(position=0)
        envs.apply(lambda env: setattr(env.unwrapped, "goal", shared_goal), [0, 2])
        envs.set_attr("goal", SimpleNamespace(position=0), [1])
        for values, env_ids in (([1, 2, 3], None), (1, [0, 1])):
            with pytest.raises(ValueError, match="same 'goal'"):
                envs.set_attr("goal.position", values, env_ids)
        assert envs.get_attr("goal.position") == (0, 0, 0)
        envs.set_attr("goal.position", [1.5, 2, 1.5])
        envs.set_attr("goal.position", 7, [1])
        assert envs.get_attr("goal.position") == (1.5, 7, 1.5)
        with pytest.raises(AttributeError, match="gaol"):
            envs.set_attr("gaol.position", 1)


@skip_if_missing("mujoco")
def test_list_that_is_ambiguous_between_a_vector_and_per_env_values_is_rejected():
    with vectorized("Gym_Hopper-v5", num_envs=3) as envs:
        with pytest.raises(ValueError, match="holds 3 numbers"):
            envs.set_attr("model.opt.gravity", [0, 0, -1.6])
        envs.set_attr("model.opt.timestep", [0.001, 0.002, 0.003])
        assert_trees_equal(envs.get_attr("model.opt.gravity"), [np.array([0, 0, -9.81])] * 3)
        assert envs.get_attr("model.opt.timestep") == (0.001, 0.002, 0.003)


def test_reset_options_are_isolated_from_mutation_by_the_user_and_the_env():
    class MutatingEnv(Counter):
        def reset(self, *, seed=None, options=None):
            self.goal = options["goals"].pop()
            return super().reset(seed=seed)

    options = {"goals": [1, 2]}
    with vectorized(MutatingEnv, num_envs=2, backend="inline") as envs:
        envs.set_reset_options(options)
        options["goals"].append(3)
        collect_rollout(envs, 7)
        assert envs.get_attr("goal") == (2, 2)


@pytest.mark.parametrize("mode", ["same_step", "next_step"])
@pytest.mark.parametrize("per_rank", [False, True])
def test_a_batched_task_gives_gymnasiums_trajectories_with_options(mode, per_rank):
    def get_bounds(rank):
        return {"low": 0.1, "high": 0.12 + 0.01 * rank * per_rank}

    class FixedOptionsWrapper(gymnasium.Wrapper):
        def reset(self, *, seed=None, options=None):
            return self.env.reset(seed=seed, options=self.bounds)

    def make_env(rank):
        env = FixedOptionsWrapper(gymnasium.make("CartPole-v1"))
        env.bounds = get_bounds(rank)
        return env

    reset_options = get_bounds if per_rank else get_bounds(0)
    with vectorized("Gym_CartPole-v1", seed=0, num_envs=4, reset_options=reset_options, autoreset_mode=mode) as envs:
        env_fns = [lambda rank=rank: make_env(rank) for rank in range(4)]
        reference_envs = gymnasium.vector.SyncVectorEnv(env_fns, autoreset_mode=envs.autoreset_mode)
        assert_trees_equal(
            [result[:-1] for result in collect_rollout(envs, 40)],
            [result[:-1] for result in collect_rollout(reference_envs, 40, 0)],
        )


def test_reset_options_survive_a_crash():
    with vectorized(Faulty, num_envs=2, num_workers=2, reset_options={"level": 1}, on_crash="restart") as envs:
        envs.reset()
        envs.set_reset_options({"level": 5}, [1])
        assert envs.step([3, 3])[4]["restarted"].all()
        assert envs.get_attr("options") == ({"level": 1}, {"level": 5})


@pytest.mark.parametrize(
    ("options", "message"),
    [([{}], "one for each of the 2"), (3, "must be a dict"), ({"reset_mask": np.ones(2, bool)}, "one call")],
)
def test_bad_options_change_nothing(options, message):
    with vectorized(Counter, num_envs=2, reset_options={"level": 1}, backend="inline") as envs:
        with pytest.raises((TypeError, ValueError), match=message):
            envs.set_reset_options(options)
        envs.reset()
        assert envs.get_attr("options") == ({"level": 1},) * 2


@skip_if_missing("envpool")
def test_envpool_rejects_reset_options_at_construction():
    with pytest.raises(ValueError, match="takes no reset option"):
        vectorized("Envpool_CartPole-v1", reset_options={"low": 0})


@pytest.mark.parametrize("backend", LOCAL_BACKENDS)
def test_apply_runs_on_the_env_object_in_its_process(backend):
    def increment_length(env):
        env.unwrapped.length += 1
        return env.unwrapped.length, os.getpid()

    with vectorized(
        Counter, num_envs=3, env_specific_kwargs=lambda rank: {"length": 10 * rank}, backend=backend
    ) as envs:
        lengths, pids = zip(*envs.apply(increment_length, [2, 0]), strict=True)
        assert lengths == (21, 1) and envs.get_attr("length") == (1, 10, 21)
        assert (os.getpid() in pids) == (backend == "inline")
        with pytest.raises(AttributeError, match="nothing"):
            envs.apply(lambda env: env.nothing)
        with pytest.raises(TypeError, match="use call"):
            envs.apply("add")
        assert len(collect_rollout(envs, 2)) == 3


class SuccessInfoEnv(Counter):
    """The action selects the info's "won" entry."""

    def step(self, action):
        *result, _ = super().step(action)
        return *result, [{"won": True}, {"won": np.array([0.5])}, {}, {"won": "yes"}, {"won": np.ones(2)}][action]


@pytest.mark.parametrize("mode", AUTORESET_MODES)
def test_log_info_is_in_episode_info_and_nan_without_a_number(mode):
    options = {"env_specific_kwargs": {"length": 1}, "autoreset_mode": mode, "backend": "inline"}
    with vectorized(SuccessInfoEnv, num_envs=5, log_info=["won"], **options) as envs:
        envs.reset()
        episode = envs.step(np.arange(5))[4]["episode"]
    assert_trees_equal(episode["won"], np.array([1, 0.5, np.nan, np.nan, np.nan]))
    assert episode["_won"].tolist() == [True, True, False, False, False]


@pytest.mark.parametrize("names", [["r"], ["task"], ["_won"], ["a\nb"], [""], [3], 3])
def test_log_info_rejects_invalid_column_names(names):
    with pytest.raises((TypeError, ValueError), match="log_info"):
        vectorized(SuccessInfoEnv, log_info=names)
