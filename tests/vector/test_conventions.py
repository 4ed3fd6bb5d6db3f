"""Compatibility with Gymnasium's vector envs, copying, and attribute assignment."""

import copy
import json
import multiprocessing
import pickle

import cloudpickle
import gymnasium
import numpy as np
import pytest
from gymnasium import error
from support import LOCAL_BACKENDS, assert_trees_equal, collect_rollout, skip_if_missing
from toys import Counter, Faulty

from envfactory import vectorized

parametrize_backends = pytest.mark.parametrize("backend", LOCAL_BACKENDS)


def test_episode_statistics_match_gymnasiums_wrapper():
    def make_env_fn(length):
        return lambda: gymnasium.wrappers.RecordEpisodeStatistics(Counter(length))

    reference_envs = gymnasium.vector.SyncVectorEnv([make_env_fn(2), make_env_fn(9)], autoreset_mode="SameStep")
    with vectorized(Counter, 0, 2, backend="inline") as actual_envs:
        actual_envs.set_attr("length", [2, 9])
        info, expected = (collect_rollout(envs, 2)[-1][4] for envs in (actual_envs, reference_envs))
    assert_trees_equal(info["final_info"], expected["final_info"])
    assert_trees_equal(
        {key: info[key] for key in ("episode", "_episode")},
        {key: info["final_info"][key] for key in ("episode", "_episode")},
    )


@pytest.mark.parametrize("env_id", ["CartPole-v1", "FrozenLake-v1"])
def test_specs_can_be_saved_and_show_the_settings(env_id):
    settings = {"CartPole-v1": {"sutton_barto_reward": True}, "FrozenLake-v1": {"is_slippery": False}}[env_id]
    with vectorized(env_id, env_specific_kwargs=settings, max_episode_steps=7) as envs:
        for spec in (envs.spec, *envs.get_attr("spec")):
            saved = json.loads(spec.to_json())
            assert saved["id"] == env_id and saved["max_episode_steps"] == 7
            assert saved["kwargs"].items() >= settings.items()
            assert type(gymnasium.make(spec).unwrapped) is type(gymnasium.make(env_id).unwrapped)
    assert gymnasium.spec(env_id).max_episode_steps > 7


@pytest.mark.parametrize(("env_id", "name"), [(Counter, "Counter"), (lambda: Counter(), "_lambda_")])
def test_env_function_gets_a_minimal_spec(env_id, name):
    with vectorized(env_id) as envs:
        assert json.loads(envs.spec.to_json())["id"] == name


def test_calls_out_of_order_raise_gymnasiums_errors_which_are_value_errors_too():
    def assert_raises_value_error(error_type, call, *args):
        with pytest.raises(error_type) as raised:
            call(*args)
        assert isinstance(raised.value, ValueError)

    with vectorized(Counter) as envs:
        assert_raises_value_error(error.ResetNeeded, envs.step, [0])
        for wait in (envs.reset_wait, envs.step_wait, envs.call_wait):
            assert_raises_value_error(error.NoAsyncCallError, wait)
        envs.reset_async()
        for call, *args in [(envs.step, [0]), (envs.reset_async,), (envs.call, "length"), (envs.recv,)]:
            assert_raises_value_error(error.AlreadyPendingCallError, call, *args)
        envs.reset_wait()
        assert_raises_value_error(TypeError, envs.step, 0)
        envs.step_async([0])
        assert_raises_value_error(error.AlreadyPendingCallError, envs.reset_async)
        assert_raises_value_error(error.NoAsyncCallError, envs.reset_wait)
        assert envs.step_wait()[0][0, 0] == 1
    for call, *args in [(envs.step, [0]), (envs.reset,), (envs.call, "length"), (envs.step_wait,)]:
        assert_raises_value_error(error.ClosedEnvironmentError, call, *args)


@parametrize_backends
def test_different_spaces_are_a_runtime_error_and_a_value_error(backend):
    wrappers = [lambda env, rank: gymnasium.wrappers.FlattenObservation(env) if rank else env]
    with pytest.raises(RuntimeError, match="rank 1 differ") as raised:
        vectorized("FrozenLake-v1", 0, 2, wrappers=wrappers, backend=backend, num_workers=2)
    assert isinstance(raised.value, ValueError)


@parametrize_backends
def test_async_calls_match_synchronous_calls(backend):
    with vectorized(Counter, 0, 2, backend=backend) as envs:
        envs.call_async("add", 1, b=2)
        assert envs.call_wait(60) == (6, 6)
        envs.reset_async(seed=3, options={"level": 1})
        assert_trees_equal(envs.reset_wait(60), envs.reset(seed=3))


def test_timed_out_wait_can_be_retried():
    with vectorized(Faulty, env_specific_kwargs={"pause": 2}, backend="process") as envs:
        envs.reset()
        envs.step_async([4])
        for timeout in (0, 0.01):
            with pytest.raises(multiprocessing.TimeoutError):
                envs.step_wait(timeout)
        assert envs.step_wait(60)[0][0, :2].tolist() == [1, 4]


def test_np_random_seed_has_each_envs_seed():
    with vectorized(Counter, 5, 3, backend="inline") as envs:
        assert envs.np_random_seed == (5, 6, 7)
        envs.reset(seed=[1, None, 3])
        envs.reset()
        assert envs.np_random_seed == envs.get_attr("np_random_seed") == (1, 6, 3)


@pytest.mark.parametrize("copy_fn", [copy.copy, copy.deepcopy, pickle.dumps, cloudpickle.dumps])
def test_a_live_env_cannot_be_copied(copy_fn):
    with vectorized(Counter) as envs, pytest.raises(TypeError, match="Make another"):
        copy_fn(envs)


def test_an_assigned_normalizer_takes_effect():
    def create_envs(env_id="CartPole-v1", **options):
        return vectorized(env_id, 0, 2, **options)

    with create_envs(gae_gamma=0.9) as trained, create_envs(gae_gamma=0.9) as envs, create_envs() as raw:
        collect_rollout(trained, 30)
        trained.normalizer.freeze()
        envs.normalizer = copy.deepcopy(trained.normalizer)
        assert_trees_equal(envs.reset()[0], trained.normalizer.normalize(raw.reset()[0]))
        with create_envs("Pendulum-v1", gae_gamma=0.9) as other:
            for target, value in [(raw, trained.normalizer), (envs, None), (other, trained.normalizer)]:
                with pytest.raises((TypeError, ValueError), match="normalizer"):
                    target.normalizer = value


@pytest.mark.parametrize("name", ["seed", "options", "num_envs", "autoreset_mode", "render_mode", "is_validation"])
def test_assigning_a_read_only_property_raises(name):
    with vectorized(Counter) as envs, pytest.raises(AttributeError, match=name):
        setattr(envs, name, getattr(envs, name))


def test_assigning_seed_raises_with_a_hint():
    with vectorized(Counter) as envs, pytest.raises(AttributeError, match=r"seed cannot be assigned.*reset\(seed="):
        envs.seed = 1


@skip_if_missing("mujoco")
@parametrize_backends
def test_dotted_names_access_nested_attributes(backend):
    reference = gymnasium.make("Hopper-v5")
    reference.reset(seed=1)
    reference.unwrapped.model.opt.gravity[:] = 0, 0, -1.6
    with vectorized("Hopper-v5", 0, 2, backend=backend) as envs:
        envs.reset()
        envs.set_attr("unwrapped.model.opt.gravity", [np.array([0, 0, -1.6])], [1])
        assert [gravity[2] for gravity in envs.get_attr("model.opt.gravity")] == [-9.81, -1.6]
        assert envs.call("model.opt.gravity.sum") == (-9.81, -1.6)
        with pytest.raises(AttributeError, match="gravty"):
            envs.set_attr("model.opt.gravty", 0)
        assert_trees_equal(envs.step(np.ones((2, 3)))[0][1], reference.step(np.ones(3))[0])


@pytest.mark.parametrize(
    ("env_id", "name"),
    [
        ("FrozenLake-v1", "action_space"),
        pytest.param("dm_cheetah.run", "physics", marks=skip_if_missing("dm_control")),
        pytest.param("Doom_Basic", "game", marks=skip_if_missing("vizdoom")),
    ],
)
def test_attribute_cached_at_construction_cannot_be_replaced(env_id, name):
    with vectorized(env_id) as envs, pytest.raises(AttributeError, match=f"Cannot replace '{name}'"):
        envs.set_attr(name, None)


def test_custom_space_actions_are_not_validated():
    class WordSpace(gymnasium.Space):
        def __eq__(self, other):
            return isinstance(other, WordSpace)

    class EchoEnv(Counter):
        observation_space = action_space = WordSpace()

        def step(self, action):
            return action * 2, 0, False, False, {}

    with vectorized(EchoEnv, 0, 2, backend="inline") as envs:
        envs.reset()
        assert envs.step(("a", "b"))[0] == ("aa", "bb")
