"""Single envs for the peers, constructed as each simulator's users construct them, and two synthetic envs."""

import os
import tempfile
import time
from typing import Any

import gymnasium
import numpy as np
from gymnasium import Env, wrappers

from envfactory.factory import call_to_run


def make_dm_cheetah() -> Env:
    return gymnasium.make("shimmy:dm_control/cheetah-run-v0")


def make_dm_cheetah_pixels() -> Env:
    """Apply Gymnasium's wrappers in their fastest order: action repeat first, so skipped frames are not rendered."""
    os.environ.setdefault("MUJOCO_GL", "egl")
    render_kwargs = {"height": 84, "width": 84, "camera_id": 0}
    env = gymnasium.make("shimmy:dm_control/cheetah-run-v0", render_mode="rgb_array", render_kwargs=render_kwargs)
    env = wrappers.RepeatAction(env, 4)
    env = wrappers.AddRenderObservation(env)
    return wrappers.FrameStackObservation(env, 3)


def make_doom() -> Env:
    import vizdoom

    os.chdir(tempfile.mkdtemp(dir="."))  # Engines that start concurrently in the same directory can fail.
    return gymnasium.make(
        "vizdoom.gymnasium_wrapper:VizdoomHealthGathering-v1",
        frame_skip=4,
        screen_resolution=vizdoom.ScreenResolution.RES_160X120,
    )


def make_half_cheetah() -> Env:
    """Create Gymnasium's `MujocoEnv` subclass with only a time limit, without the checks of `gymnasium.make`."""
    from gymnasium.envs.mujoco.half_cheetah_v5 import HalfCheetahEnv

    return wrappers.TimeLimit(HalfCheetahEnv(), 1000)


def make_pong() -> Env:
    env = wrappers.AtariPreprocessing(gymnasium.make("ale_py:PongNoFrameskip-v4"), terminal_on_life_loss=True)
    return wrappers.FrameStackObservation(env, 4)


def make_unwrapped_env(env_id: str, **options: Any) -> Env:
    """Create the env of an envfactory simulator without any of envfactory's wrappers."""
    run = call_to_run(env_id, **options).args[0]  # type: ignore[attr-defined]
    return run.get_simulator(0).make_env(0)


def prepare_slow_transform(space: gymnasium.spaces.Box) -> tuple[Any, gymnasium.spaces.Box]:
    """A `preprocessing_fn` whose transform makes 20 NumPy calls per env."""

    def apply_tanh_repeatedly(obs: np.ndarray) -> np.ndarray:
        for _ in range(20):
            obs = np.tanh(obs)
        return obs

    return apply_tanh_repeatedly, space


class LatencyEnv(Env):
    """Models a remote simulator: each step sleeps for `seconds`, and 5% of steps sleep `slow_factor` times as long."""

    observation_space = gymnasium.spaces.Box(0, 1, (4,))
    action_space = gymnasium.spaces.Discrete(2)

    def __init__(self, seconds: float, slow_factor: float) -> None:
        self._seconds = seconds
        self._slow_factor = slow_factor

    def reset(self, *, seed: int | None = None, options: Any = None) -> Any:
        super().reset(seed=seed)
        return np.zeros(4, np.float32), {}

    def step(self, action: Any) -> Any:
        factor = self._slow_factor if self.np_random.random() < 0.05 else 1
        time.sleep(self._seconds * factor)
        return np.zeros(4, np.float32), 0.0, False, False, {}


class CpuBoundEnv(Env):
    """Models a custom Python env: each step uses `seconds` of CPU time, and returns a copy of `info`."""

    observation_space = gymnasium.spaces.Box(0, 1, (4,))
    action_space = gymnasium.spaces.Discrete(2)

    def __init__(self, seconds: float, info: dict[str, Any] | None = None) -> None:
        self._seconds = seconds
        self._info = info or {}

    def reset(self, *, seed: int | None = None, options: Any = None) -> Any:
        super().reset(seed=seed)
        self._step_count = 0
        return np.zeros(4, np.float32), self._info.copy()

    def step(self, action: Any) -> Any:
        self._step_count += 1
        if self._seconds:
            deadline = time.thread_time() + self._seconds
            while time.thread_time() < deadline:
                pass
        return np.zeros(4, np.float32), 0.0, False, self._step_count >= 200, self._info.copy()
