"""`rescale_actions`."""

import functools
import sys

import gymnasium
import numpy as np
import pytest
from gymnasium import spaces
from hypothesis import given, settings
from hypothesis import strategies as st
from support import AUTORESET_MODES, assert_trees_equal, collect_rollout, continue_rollout, skip_if_missing

from envfactory import call_to_run, vectorized


class ActionEcho(gymnasium.Env):
    """Returns each action as its observation and in its info."""

    def __init__(self, space=None, low=-2.0, high=6.0):
        self.action_space = self.observation_space = space or spaces.Box(low, high, (2,))

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.observation_space.seed(0)
        return self.observation_space.sample(), {}

    def step(self, action):
        return action, 0.0, False, False, {"action": action}


def make_envs(space=None, num_envs=1, **options):
    options = {"rescale_actions": True, "backend": "inline"} | options
    return vectorized(functools.partial(ActionEcho, space), 0, num_envs, **options)


def get_applied_actions(envs, actions, env_ids=None):
    return envs.step(actions, env_ids)[4]["action"]


@pytest.mark.parametrize("space_dtype", [np.float32, np.float64])
@pytest.mark.parametrize("action_dtype", [np.float32, np.float64])
@settings(max_examples=25, deadline=None, derandomize=True, database=None)
@given(bounds=st.lists(st.floats(-1e30, 1e30), min_size=2, max_size=2))
def test_unit_interval_maps_onto_the_bounds_and_never_beyond(space_dtype, action_dtype, bounds):
    low, high = np.array(sorted(bounds), space_dtype)
    actions = np.array([[-1, -0.5, 0, 0.25, 1]], action_dtype)
    with make_envs(spaces.Box(np.full(5, low), np.full(5, high), dtype=space_dtype)) as envs:
        assert envs.single_action_space == spaces.Box(-1, 1, (5,), np.float32)
        envs.reset()
        applied = get_applied_actions(envs, actions)
    assert ((low <= applied) & (applied <= high)).all()
    expected = float(low) + (actions.astype(float) + 1) / 2 * (float(high) - float(low))
    np.testing.assert_allclose(applied, expected, rtol=0, atol=4 * float(np.spacing(max(abs(low), abs(high)))))


def test_actions_beyond_the_unit_interval_are_not_clipped():
    with make_envs() as envs:
        envs.reset()
        assert get_applied_actions(envs, [[-2.0, 1.5]]).tolist() == [[-6, 8]]


def test_only_float_boxes_of_a_composite_space_change():
    integer_box = spaces.Box(0, 9, (1,), np.int64)
    space = spaces.Dict(arm=spaces.Box(0, 10, ()), rest=spaces.Tuple((spaces.Discrete(3), integer_box)))
    with make_envs(space) as envs:
        assert envs.single_action_space == spaces.Dict(arm=spaces.Box(-1, 1, ()), rest=space["rest"])
        envs.reset()
        obs = envs.step({"arm": [0.5], "rest": ([2], [[7]])})[0]
    assert_trees_equal(obs, {"arm": np.float32([7.5]), "rest": (np.array([2]), np.array([[7]]))})


def test_task_changes_see_simulator_units_and_rollouts_hold_the_agents_actions():
    options = {"action_fn": lambda actions: actions / 2, "reward_fn": lambda step: step.action[:, 0]}
    with make_envs(action_delay=1, record_rollouts=True, max_episode_steps=2, **options) as envs:
        envs.reset()
        assert envs.step([[1.0, -1.0]])[1].tolist() == [0]
        _, rewards, _, _, info = envs.step([[0.0, 0.0]])
    assert rewards.tolist() == [3]
    assert info["rollout"]["acts"][0].tolist() == [[1, -1], [0, 0]]


@pytest.mark.parametrize("options", [{"backend": "inline"}, {"backend": "process", "num_workers": 2}])
def test_each_rank_gets_its_own_bounds(options):
    options = options | {"env_specific_kwargs": lambda rank: {"low": rank, "high": 3 * rank + 2}, "action_delay": 1}
    with make_envs(num_envs=4, **options) as envs:
        envs.reset()
        assert get_applied_actions(envs, np.tile([-1.0, 1.0], (4, 1)))[:, 0].tolist() == [0, 1, 2, 3]
        assert get_applied_actions(envs, np.zeros((2, 2)), [3, 1]).tolist() == [[3, 11], [1, 5]]
        assert get_applied_actions(envs, np.zeros((1, 2)), [3]).tolist() == [[7, 7]]


@pytest.mark.parametrize(
    ("env_id", "options"),
    [
        *(("Gym_Pendulum-v1", {"autoreset_mode": mode}) for mode in AUTORESET_MODES),
        ("Pendulum-v1", {"python": sys.executable, "addl_repeat_count": 1}),
        pytest.param("Envpool_Pendulum-v1", {"autoreset_mode": "next_step"}, marks=skip_if_missing("envpool")),
        pytest.param("Gym_Humanoid-v5", {}, marks=skip_if_missing("mujoco")),
    ],
)
def test_simulators_equal_a_run_with_actions_scaled_by_hand(env_id, options):
    options = options | {"seed": 0, "num_envs": 2, "max_episode_steps": 3, "backend": "inline"}
    with vectorized(env_id, rescale_actions=True, **options) as envs, vectorized(env_id, **options) as plain_envs:
        assert envs.options.route == plain_envs.options.route
        assert_trees_equal(envs.reset(), plain_envs.reset())
        for _ in range(8):
            actions = envs.action_space.sample()
            result = envs.step(actions)
            assert_trees_equal(result, plain_envs.step(actions * plain_envs.single_action_space.high))
            if options.get("autoreset_mode") == "disabled" and result[3].any():
                assert_trees_equal(envs.reset(), plain_envs.reset())


@skip_if_missing("dm_control")
def test_quadruped_reaches_its_asymmetric_control_ranges():
    with vectorized("dm_quadruped.walk", 0, 2, rescale_actions=True, backend="inline") as envs:
        envs.reset()
        envs.step(np.float32([[-1] * 12, [1] * 12]))
        control_ranges = envs.get_attr("physics.model.actuator_ctrlrange")[0]
        np.testing.assert_array_equal(envs.get_attr("physics.data.ctrl"), control_ranges.T.astype(np.float32))


def test_checkpoint_continues_and_needs_the_same_setting():
    with vectorized("Gym_Pendulum-v1", 0, 2, rescale_actions=True) as envs:
        collect_rollout(envs, 3)
        data = envs.checkpoint()
        expected = continue_rollout(envs, 3)
        envs.restore(data)
        assert_trees_equal(continue_rollout(envs, 3), expected)
    with vectorized("Gym_Pendulum-v1", 0, 2) as envs, pytest.raises(ValueError, match="is from an env whose"):
        envs.restore(data)


def test_single_env_is_rescaled():
    with call_to_run(ActionEcho, rescale_actions=True)() as env:
        env.reset()
        assert env.step(np.float32([-1, 0.5]))[0].tolist() == [-2, 4]


@pytest.mark.parametrize(
    ("space", "message"),
    [(spaces.Discrete(2), r"continuous actions.*Discrete\(2\)"), (spaces.Box(0, np.inf, (2,)), "finite bounds.*inf")],
)
def test_spaces_that_cannot_be_rescaled_are_rejected(space, message):
    with pytest.raises(ValueError, match=f"rescale_actions needs {message}"):
        make_envs(space)
