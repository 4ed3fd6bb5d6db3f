"""Reads and removes an env's TimeLimit wrappers, which `max_episode_steps` replaces."""

from __future__ import annotations

import copy
from typing import Any

from .errors import OptionError
from .introspection import get_class_names, is_wrapper, list_layers


def list_time_limits(env: Any) -> list[int | None]:
    """Return the step limit of each TimeLimit wrapper of `env`."""
    return [getattr(layer, "_max_episode_steps", None) for layer in list_layers(env) if _is_time_limit(layer)]


def remove_time_limits(env: Any) -> Any:
    """Remove every TimeLimit wrapper from `env` in place, and return the outermost remaining layer."""
    if not is_wrapper(env):
        return env
    if type(env).__name__ == "TimeAwareObservation" and hasattr(env, "max_timesteps"):
        raise OptionError("TimeAwareObservation would not follow max_episode_steps. Use add_timestep instead.")
    env.env = remove_time_limits(env.env)
    return env.env if _is_time_limit(env) else env


def set_spec_step_limit(env: Any, step_limit: int) -> None:
    """Set `spec.max_episode_steps` of the base env, if it has a spec."""
    base_env = list_layers(env)[-1]
    if getattr(base_env, "spec", None) is not None:
        base_env.spec = copy.copy(base_env.spec)  # The registry may hold the same object.
        base_env.spec.max_episode_steps = step_limit


def _is_time_limit(env: Any) -> bool:
    return "TimeLimit" in get_class_names(env)
