"""Each env has its own copy of the global random generators."""

import random
import sys

import gymnasium
import numpy as np
import pytest
from support import assert_trees_equal, collect_rollout

from envfactory import vectorized
from envfactory.utils.standalone.global_rngs import GlobalRngs

LAYOUTS = [{"backend": "inline"}, {"backend": "process", "num_workers": 2}]


def draw_values():
    """Each Gaussian leaves a second one in its generator's cache."""
    return np.array([np.random.randn(), random.gauss(0, 1)])


class BaseEnv(gymnasium.Env):
    observation_space = gymnasium.spaces.Box(-np.inf, np.inf, (2,), np.float64)
    action_space = gymnasium.spaces.Discrete(2)
    step_count = 0

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        return np.zeros(2), {}

    def step(self, action):
        self.step_count += 1
        return self.get_observation(), 0.0, self.step_count % 5 == 0, False, {}

    def get_observation(self):
        return self.np_random.random(2)


class DrawingEnv(BaseEnv):
    metadata = {"render_modes": ["rgb_array"], "render_fps": 30}  # noqa: RUF012

    def __init__(self, render_mode=None):
        self.render_mode = render_mode
        self.offset = draw_values()

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        return draw_values(), {}

    def get_observation(self):
        return self.offset + draw_values()

    def render(self):
        return np.random.randint(0, 256, (16, 16, 3), np.uint8)


class LateDrawingEnv(BaseEnv):
    def get_observation(self):
        return draw_values() if self.step_count > 6 else np.zeros(2)


class IndirectlyDrawingEnv(BaseEnv):
    """No name in its code resolves to a generator."""

    def get_observation(self):
        return np.array([sys.modules[name].random() for name in ("numpy.random", "random")])


class ReseedingEnv(BaseEnv):
    def reset(self, *, seed=None, options=None):
        if seed is not None:
            np.random.seed(seed)
            random.seed(seed)
        return draw_values(), {}

    def get_observation(self):
        return draw_values()


@pytest.mark.parametrize("env_class", [DrawingEnv, LateDrawingEnv, IndirectlyDrawingEnv])
def test_rollouts_are_equal_in_every_layout_and_differ_between_envs(env_class):
    rollouts = []
    for layout in LAYOUTS:
        with vectorized(env_class, 0, 3, **layout) as envs:
            rollouts.append(collect_rollout(envs, 9))
    assert_trees_equal(*rollouts)
    assert len(np.unique(rollouts[0][-1][0])) == 6


def test_call_apply_and_render_use_the_generators_of_the_env():
    results = []
    for layout in LAYOUTS:
        with vectorized(DrawingEnv, 0, 3, render_mode="rgb_array", **layout) as envs:
            envs.reset()
            results.append([envs.call("get_observation"), envs.apply(lambda env: draw_values()), envs.render()])
    assert_trees_equal(*results)


def test_env_that_seeds_the_global_generators_matches_a_plain_env():
    with vectorized(ReseedingEnv, 0, 2, backend="inline") as envs:
        actual = [envs.reset(seed=[7, 8])[0], *(envs.step([0, 0])[0] for _ in range(4))]
    for row, seed in enumerate([7, 8]):
        env = ReseedingEnv()
        expected = [env.reset(seed=seed)[0], *(env.step(0)[0] for _ in range(4))]
        np.testing.assert_array_equal(np.array(actual)[:, row], expected)


@pytest.mark.parametrize("env_class", [DrawingEnv, ReseedingEnv])
def test_inline_envs_leave_the_generators_of_the_main_process_unchanged(env_class):
    def start_sequence():
        np.random.seed(1)
        random.seed(1)
        draw_values()

    start_sequence()
    expected = [draw_values() for _ in range(3)]
    start_sequence()
    with vectorized(env_class, 0, 2, backend="inline") as envs:
        collect_rollout(envs, 7)
    np.testing.assert_array_equal([draw_values() for _ in range(3)], expected)


def test_exception_in_step_restores_the_generators_of_the_main_process():
    class FailingEnv(BaseEnv):
        def get_observation(self):
            raise KeyError(draw_values())

    expected = (np.random.get_bit_generator(), random.getstate())
    with vectorized(FailingEnv, 0, 2, backend="inline") as envs, pytest.raises(Exception, match="KeyError"):
        collect_rollout(envs, 1)
    assert (np.random.get_bit_generator(), random.getstate()) == expected


@pytest.mark.parametrize("step_count", [0, 1, 2])
@pytest.mark.parametrize("env_class", [DrawingEnv, LateDrawingEnv, IndirectlyDrawingEnv])
def test_states_and_checkpoints_continue_the_generators(env_class, step_count):
    def run_steps(envs):
        return [envs.step([0, 0])[0] for _ in range(9)]

    with vectorized(env_class, 0, 2, backend="inline") as envs:
        collect_rollout(envs, step_count)
        states = envs.get_state()
        checkpoint = envs.checkpoint()
        expected = run_steps(envs)
    with vectorized(env_class, 0, 2, backend="inline") as envs:
        envs.restore(checkpoint)
        assert_trees_equal(run_steps(envs), expected)
    with vectorized(env_class, 50, 2, backend="inline") as envs:
        envs.reset()
        envs.set_state(states)
        assert_trees_equal(run_steps(envs), expected)


def test_video_capture_does_not_change_the_rollout(tmp_path):
    with vectorized(DrawingEnv, 0, 2, backend="inline") as envs:
        expected = collect_rollout(envs, 7)
    with vectorized(DrawingEnv, 0, 2, backend="inline", log_dir=tmp_path) as envs:
        actual = collect_rollout(envs, 7)
    assert list(tmp_path.rglob("*.mp4"))
    assert_trees_equal([step[0] for step in actual], [step[0] for step in expected])


def test_env_without_global_draws_steps_without_swaps():
    env = BaseEnv()
    rngs = GlobalRngs([0])
    rngs.scan(env)
    for _ in range(2):
        rngs.call("step", 0, env.step, 0)
    assert "step" in rngs.direct_operations


def add_noise(space):
    return lambda observation: observation + draw_values(), space


class NoiseWrapper(gymnasium.ObservationWrapper):
    def observation(self, observation):
        return observation + draw_values()


@pytest.mark.parametrize(
    "options", [{"preprocessing_fn": add_noise}, {"wrappers": [lambda env, rank: NoiseWrapper(env)]}]
)
def test_transforms_and_wrappers_have_generators_per_env(options):
    rollouts = []
    for layout in LAYOUTS:
        with vectorized(BaseEnv, 0, 3, **options, **layout) as envs:
            first_observations = envs.reset()[0]
            assert len(np.unique(first_observations)) == 6
            states = envs.get_state()
            rollouts.append([envs.step([0, 0, 0])[0] for _ in range(4)])
            envs.set_state(states)
            assert_trees_equal([envs.step([0, 0, 0])[0] for _ in range(4)], rollouts[-1])
            assert_trees_equal(envs.reset(seed=0)[0], first_observations)
    assert_trees_equal(*rollouts)


def test_state_without_global_generators_leaves_them_running():
    with vectorized(DrawingEnv, 0, 1, backend="inline") as envs:
        envs.reset()
        states = envs.get_state()
        expected = [envs.step([0])[0] for _ in range(2)]
        envs.set_state(states)
        envs.step([0])
        del states[0].env["simulator"]["global_rngs"]
        envs.set_state(states)
        assert_trees_equal(envs.step([0])[0], expected[1])


def test_set_saved_state_reaches_the_generators_of_the_env():
    class SelfSavingEnv(DrawingEnv):
        def get_saved_state(self):
            return np.random.get_state(), random.getstate()

        def set_saved_state(self, state):
            np.random.set_state(state[0])
            random.setstate(state[1])

    with vectorized(SelfSavingEnv, 0, 1, backend="inline") as envs:
        envs.reset()
        states = envs.get_state()
        expected = envs.step([0])[0]
        del states[0].env["simulator"]["global_rngs"]
        envs.set_state(states)
        assert_trees_equal(envs.step([0])[0], expected)
