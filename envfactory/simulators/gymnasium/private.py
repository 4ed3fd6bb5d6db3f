"""All access to private names of Gymnasium."""

import math
import sys
from collections.abc import Callable
from typing import Any


def get_viewers(renderer: Any) -> dict[str, Any]:
    """Return the open viewers of a `MujocoRenderer` by render mode. It reopens a viewer that is removed from these."""
    return renderer._viewers


def get_visual_flags(renderer: Any) -> dict[int, bool]:
    """Return the `visual_options` argument of a `MujocoRenderer`."""
    return renderer._vopt


def get_state_reader(env: Any) -> Callable[[], Any] | None:
    """Return the method that computes a `MujocoEnv`'s observation, if it is named as in Gymnasium's built-in envs."""
    return getattr(env, "_get_obs", None)


def get_time_limit(env: Any) -> float:
    """Return the step limit of the `TimeLimit` in `env`, or infinity if it has none."""
    return env.get_wrapper_attr("_max_episode_steps") if env.has_wrapper_attr("_max_episode_steps") else math.inf


def disable_time_limit(time_limit: Any) -> None:
    """Prevent a `TimeLimit` wrapper from truncating episodes."""
    time_limit._max_episode_steps = sys.maxsize


def set_progress(env: Any, step_count: int, seed: int) -> None:
    """Set the elapsed steps of the `TimeLimit` in `env`, and the seed that `np_random_seed` reports."""
    env.set_wrapper_attr("_elapsed_steps", step_count, force=False)
    env.unwrapped._np_random_seed = seed


def get_elapsed_steps(env: Any) -> int:
    """Return the elapsed steps of the `TimeLimit` in `env`, or 0 if it has none."""
    return env.get_wrapper_attr("_elapsed_steps") if env.has_wrapper_attr("_elapsed_steps") else 0
