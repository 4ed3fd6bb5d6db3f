"""Resets a subset of envs through Gymnasium's vector wrappers, several of which reject or ignore `reset_mask`."""

import contextlib
import functools
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
from gymnasium.vector import VectorEnv, VectorWrapper
from gymnasium.wrappers.vector import NormalizeObservation, NormalizeReward


def list_wrappers(envs: VectorEnv) -> list[VectorWrapper]:
    """Return the wrappers of `envs`, outermost first."""
    return [envs, *list_wrappers(envs.env)] if isinstance(envs, VectorWrapper) else []


def reset_through_wrappers(envs: VectorEnv, seed: Any, options: Any) -> tuple[Any, Any]:
    """Call `envs.reset`. With `options["reset_mask"]`, Gymnasium's wrappers keep their state for the other envs."""
    if not (isinstance(envs, VectorWrapper) and isinstance(options, dict) and "reset_mask" in options):
        return envs.reset(seed=seed, options=options)
    with contextlib.ExitStack() as stack:
        for wrapper in reversed(list_wrappers(envs)):
            reset_inner_envs = functools.partial(_reset_with_copied_options, wrapper.env.reset)
            stack.enter_context(replace_method(wrapper.env, "reset", reset_inner_envs))
            for wrapper_type, reset_masked_envs in _MASKED_RESETS.items():
                if isinstance(wrapper, wrapper_type):
                    stack.enter_context(replace_method(wrapper, "reset", functools.partial(reset_masked_envs, wrapper)))
        return envs.reset(seed=seed, options=options)


@contextlib.contextmanager
def replace_method(owner: object, name: str, method: Callable[..., Any]) -> Iterator[None]:
    """Replace the method `name` of the instance `owner` for the duration of the block."""
    attributes = vars(owner)
    previous_method = attributes.get(name)
    attributes[name] = method
    try:
        yield
    finally:
        if previous_method is None:
            del attributes[name]
        else:
            attributes[name] = previous_method


def _reset_with_copied_options(reset: Callable[..., Any], *, seed: Any = None, options: Any = None) -> tuple[Any, Any]:
    """`SyncVectorEnv` and others pop the mask from `options`, which would hide it from the wrappers around them."""
    return reset(seed=seed, options=options and dict(options))


def _reset_normalize_observation(wrapper: Any, *, seed: Any, options: dict[str, Any]) -> tuple[Any, Any]:
    """Update the statistics with the new observations only. The wrapper's own method rejects a mask."""
    mask = options["reset_mask"]
    obs, info = wrapper.env.reset(seed=seed, options=options)
    is_updating = wrapper.update_running_mean
    if is_updating and mask.any():
        wrapper.obs_rms.update(obs[mask])
    wrapper.update_running_mean = False
    try:
        return wrapper.observations(obs), info
    finally:
        wrapper.update_running_mean = is_updating


def _reset_normalize_reward(wrapper: Any, *, seed: Any, options: dict[str, Any]) -> tuple[Any, Any]:
    """Keep the discounted returns of the envs that continue. The wrapper's own method ignores the mask."""
    returns = np.where(options["reset_mask"], 0, wrapper.accumulated_reward)
    result = type(wrapper).reset(wrapper, seed=seed, options=options)
    wrapper.accumulated_reward[:] = returns
    return result


_MASKED_RESETS = {NormalizeObservation: _reset_normalize_observation, NormalizeReward: _reset_normalize_reward}
