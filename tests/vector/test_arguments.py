"""Each argument is declared once, and takes effect as written or raises an error that names it."""

import collections
import inspect

import gymnasium
import numpy as np
import pytest
from gymnasium import spaces
from support import LOCAL_BACKENDS, skip_if_missing
from toys import Counter, Sampler

import envfactory
from envfactory import vectorized
from envfactory.config.options import OPTION_SPECS


class ConfigList(collections.UserList):
    """A sequence that is not a list or a tuple, like OmegaConf's ListConfig."""


def get_truncation_steps(envs, step_count):
    """Return, for each env, the 1-based steps at which it is truncated."""
    actions = np.zeros(envs.action_space.shape, envs.action_space.dtype)
    truncated = np.array([envs.step(actions)[3] for _ in range(step_count)])
    return [(np.flatnonzero(column) + 1).tolist() for column in truncated.T]


def test_declared_options_are_the_parameters_of_vectorized():
    assert list(OPTION_SPECS) == list(inspect.signature(vectorized).parameters)


def test_help_explains_every_parameter():
    text = " ".join(inspect.getdoc(vectorized).split())
    for name, spec in OPTION_SPECS.items():
        assert f"{name}: {spec.help}".replace(" ", "") in text.replace(" ", "")


@pytest.mark.parametrize("function", [vectorized, envfactory.train_test, envfactory.call_to_run])
@pytest.mark.parametrize(
    ("keyword", "suggestion"),
    [
        ("action_repeat", "addl_repeat_count"),
        ("n_envs", "num_envs"),
        ("framestack", "frame_stack"),
        ("env_kwargs", "env_specific_kwargs"),
        ("is_slippery", "go in env_specific_kwargs"),
    ],
)
def test_unknown_keyword_gets_a_suggestion(function, keyword, suggestion):
    with pytest.raises(TypeError, match=f"{function.__name__}.. takes no argument '{keyword}'.*{suggestion}"):
        function("CartPole-v1", **{keyword: 2})


@skip_if_missing("pygame", "cv2")
def test_any_sequence_counts_as_a_list():
    ids = ConfigList(["CartPole-v1", "Gym_CartPole-v1"])
    sensors = collections.UserDict(rgb=collections.UserDict(size=ConfigList([32, 48])))
    with vectorized(ids, num_envs=2, sensors=sensors, backend="inline") as envs:
        assert envs.tasks == ("CartPole-v1", "Gym_CartPole-v1")
        assert envs.single_observation_space["rgb"].shape == (32, 48, 3)


@pytest.mark.parametrize("backend", LOCAL_BACKENDS)
def test_methods_take_one_element_of_any_sequence_per_env(backend):
    with vectorized(Counter, num_envs=2, backend=backend) as envs:
        expected = envs.reset(seed=[3, 4])[0]
        options = ConfigList([{"goal": 1}, collections.UserDict(goal=2)])
        np.testing.assert_array_equal(envs.reset(seed=ConfigList([3, 4]), options=options)[0], expected)
        assert envs.get_attr("options") == ({"goal": 1}, {"goal": 2})
        envs.set_attr("length", ConfigList([5, 6]))
        assert envs.get_attr("length") == (5, 6)
        envs.set_reset_options(ConfigList([{"goal": 7}, {"goal": 8}]))
        envs.reset()
        assert envs.get_attr("options") == ({"goal": 7}, {"goal": 8})


@pytest.mark.parametrize("value", ["ab", b"ab", spaces.Tuple([spaces.Discrete(2), spaces.Discrete(3)])])
def test_text_and_spaces_are_single_values(value):
    with vectorized(Counter, num_envs=2, backend="inline") as envs:
        envs.set_attr("label", value)
        assert envs.get_attr("label") == (value, value)


def test_tuple_actions_may_be_any_sequence():
    action_space = spaces.Tuple([spaces.Discrete(2), spaces.Discrete(3)])
    with vectorized(lambda: Sampler(spaces.Discrete(2), action_space), num_envs=2, backend="inline") as envs:
        envs.reset()
        assert envs.step(ConfigList([[0, 1], [2, 2]]))[1].shape == (2,)


@pytest.mark.parametrize("backend", LOCAL_BACKENDS)
@pytest.mark.parametrize(
    "options",
    [{}, {"max_episode_steps": 4}, {"max_episode_steps": 4, "wrappers": [lambda env, rank: gymnasium.Wrapper(env)]}],
    ids=["own limit", "max_episode_steps", "wrappers"],
)
def test_set_attr_changes_the_time_limit(backend, options):
    with vectorized("Gym_Pendulum-v1", seed=0, num_envs=2, backend=backend, **options) as envs:
        envs.reset()
        envs.set_attr("_max_episode_steps", [3, 7])
        assert envs.get_attr("_max_episode_steps") == (3, 7)
        assert envs.max_episode_steps == 7
        assert get_truncation_steps(envs, 8) == [[3, 6], [7]]
        checkpoint = envs.checkpoint()
    with vectorized("Gym_Pendulum-v1", seed=0, num_envs=2, backend=backend, **options) as envs:
        envs.restore(checkpoint)
        assert get_truncation_steps(envs, 6) == [[1, 4], [6]]


def test_assigned_time_limit_counts_simulator_steps():
    with vectorized("Gym_Pendulum-v1", max_episode_steps=10, addl_repeat_count=2) as envs:
        envs.reset()
        assert envs.get_attr("_max_episode_steps") == (30,)
        envs.set_attr("_max_episode_steps", 7)
        assert envs.max_episode_steps == 3
        assert get_truncation_steps(envs, 6) == [[3, 6]]


def test_assigning_a_time_limit_that_nothing_reads_raises():
    with vectorized(Counter, backend="inline") as envs:
        with pytest.raises(AttributeError, match="Make it with max_episode_steps"):
            envs.set_attr("_max_episode_steps", 2)
        assert envs.max_episode_steps is None
