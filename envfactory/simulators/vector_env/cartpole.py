"""Adds what Gymnasium's `CartPoleVectorEnv` lacks: `reset_mask`, which it ignores, and frames of single envs."""

import dataclasses
from collections.abc import Sequence
from typing import Any

import numpy as np
from gymnasium.envs.classic_control.cartpole import CartPoleEnv, CartPoleVectorEnv
from gymnasium.envs.classic_control.utils import maybe_parse_reset_bounds
from gymnasium.vector import VectorEnv, VectorWrapper

from envfactory.core.batch import Camera
from envfactory.simulators.gymnasium.classic import ClassicControlVideoWrapper
from envfactory.simulators.vector_env.batch import VectorEnvBatch
from envfactory.single_env.rendering import render_frame


def is_cartpole(envs: VectorEnv) -> bool:
    """Return whether `envs` is Gymnasium's class, possibly wrapped. A subclass may have more state to reset."""
    return type(envs.unwrapped) is CartPoleVectorEnv


def add_reset_mask(envs: VectorEnv) -> VectorEnv:
    """Insert `_MaskedReset` below the wrappers of `envs`."""
    if isinstance(envs, _MaskedReset):
        return envs
    if not isinstance(envs, VectorWrapper):
        return _MaskedReset(envs)
    envs.env = add_reset_mask(envs.env)
    return envs


class _MaskedReset(VectorWrapper):
    def reset(self, *, seed: int | None = None, options: dict[str, Any] | None = None) -> tuple[Any, dict[str, Any]]:
        if not options or "reset_mask" not in options:
            return self.env.reset(seed=seed, options=options)
        envs: Any = self.env
        _reset_rows(envs, options["reset_mask"].nonzero()[0], options)
        return envs.state.T.astype(np.float32), {}


def _reset_rows(envs: Any, rows: np.ndarray, options: dict[str, Any]) -> np.ndarray:
    """Reset `rows` with the draw that the env's autoreset would make, and return their states."""
    low, high = maybe_parse_reset_bounds(options or None, envs.low, envs.high)
    states = envs.np_random.uniform(low, high, (4, len(rows)))
    for index in range(4):  # This is faster than one assignment with a 2-D index.
        envs.state[index][rows] = states[index]
    envs.steps[rows] = 0
    envs.prev_done[rows] = False
    return states.T


class CartPoleBatch(VectorEnvBatch):
    """Renders through a single env, since the vector env would render every row for each frame."""

    def __init__(self, envs: VectorEnv, seed: int) -> None:
        super().__init__(envs, seed)
        self._base_envs: Any = envs.unwrapped
        self._has_wrappers = not isinstance(envs, _MaskedReset)

    def reset_envs(self, rows: np.ndarray, seed: int | None, options: dict[str, Any]) -> tuple[Any, Any]:
        if self._has_wrappers or seed is not None or len(rows) == self._base_envs.num_envs:
            return super().reset_envs(rows, seed, options)
        # Without wrappers, no mask and no observations of the other envs are needed.
        return _reset_rows(self._base_envs, rows, options).astype(np.float32, order="C"), {}

    def render(self, rows: np.ndarray) -> Sequence[np.ndarray]:
        render_env = self._make_render_env()
        frames = []
        for state in self._base_envs.state.T[rows]:
            render_env.state = state
            frames.append(render_frame(render_env))
        return frames

    def camera(self, row: int) -> Camera:
        camera = ClassicControlVideoWrapper(self._make_render_env()).make_camera()
        return dataclasses.replace(camera, capture=lambda: (self._base_envs.state[:, row].copy(), None))

    def _make_render_env(self) -> CartPoleEnv:
        env = CartPoleEnv(render_mode="rgb_array")
        env.length = self._base_envs.length
        env.x_threshold = self._base_envs.x_threshold
        return env
