"""Envs with Gymnasium's API, for `python=sys.executable`."""

import gymnasium
import numpy as np


class NoConstructorEnv(gymnasium.Env):
    """Observes its reset count, needs a `goal` option, and doubles its action in place."""

    metadata = {"render_modes": ["rgb_array"]}  # noqa: RUF012
    observation_space = action_space = gymnasium.spaces.Box(-10, 10, (1,))
    reset_count = 0

    def reset(self, *, seed=None, options=None):
        self.goal = options["goal"]
        self.reset_count += 1
        return np.float32([self.reset_count]), {}

    def step(self, action):
        action *= 2
        return np.float32([self.reset_count]), action.item(), False, False, {}

    def render(self):
        return np.full((4, 6, 3), self.goal, np.uint8)


class GlobalRngEnv(gymnasium.Env):
    observation_space = action_space = gymnasium.spaces.Box(0, 1, (1,), np.float64)

    def reset(self, *, seed=None, options=None):
        return np.random.rand(1), {}

    def step(self, action):
        return np.random.rand(1), 0.0, np.random.rand() < 0.3, False, {}


def make_unlimited_cartpole():
    env = gymnasium.make("CartPole-v1").unwrapped
    env.spec = gymnasium.spec("CartPole-v1")
    return env


def make_pixel_hopper(**settings):
    """Return an env that renders inside `reset` and `step`."""
    return gymnasium.wrappers.AddRenderObservation(gymnasium.make("Hopper-v5", render_mode="rgb_array", **settings))
