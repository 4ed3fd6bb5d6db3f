"""Removes Gymnasium's `TimeLimit` wrappers, so that `max_episode_steps` replaces their limit."""

import dataclasses

import gymnasium

from envfactory.config.options import Options
from envfactory.core.errors import OptionError
from envfactory.simulators.gymnasium import private


def replace_time_limit(env: gymnasium.Env, options: Options) -> gymnasium.Env:
    """If `max_episode_steps` is set, return `env` without its limits and with the new one in its spec."""
    if not options.max_episode_steps:
        return env
    env = _remove_time_limits(env)
    if env.unwrapped.spec:
        env.unwrapped.spec = dataclasses.replace(env.unwrapped.spec, max_episode_steps=options.step_limit)
    return env


def _remove_time_limits(env: gymnasium.Env) -> gymnasium.Env:
    if isinstance(env, gymnasium.wrappers.TimeAwareObservation):
        raise OptionError("TimeAwareObservation would ignore max_episode_steps. Use add_timestep instead.")
    if isinstance(env, gymnasium.Wrapper):
        env.env = _remove_time_limits(env.env)
    if isinstance(env, gymnasium.wrappers.TimeLimit):
        private.disable_time_limit(env)  # Other objects may still hold a reference to this wrapper.
        return env.env
    return env
