"""A faster parallel interface to the envs of mpe2, with the same results."""

import functools
import sys
from collections.abc import Callable
from typing import Any

import numpy as np
from pettingzoo.utils import wrappers
from pettingzoo.utils.conversions import aec_to_parallel_wrapper

from envfactory.simulators.fallback.patches import find_patch

_MIRRORED_VERSION_PREFIX = "1.2."


class ParallelMpeEnv(aec_to_parallel_wrapper):
    """Steps an unwrapped MPE env.

    PettingZoo's conversion computes each observation twice, and its wrappers repeat the checks of the vector env.
    """

    agents: list[str]

    def reset(self, seed: int | None = None, options: dict[str, Any] | None = None) -> tuple[dict[str, Any], ...]:
        _select_scenario_class(self.aec_env)
        return super().reset(seed=seed, options=options)

    def step(self, actions: dict[str, Any]) -> tuple[dict[str, Any], ...]:
        env = self.aec_env
        _select_scenario_class(env)
        rewards: dict[str, float] = dict.fromkeys(env.agents, 0.0)
        for agent in env.agents:
            action = actions[agent]
            if env.continuous_actions:
                space = env.action_space(agent)
                env.step(np.minimum(np.maximum(action, space.low), space.high))
            else:
                env.step(int(action))  # Its arithmetic is slower on a NumPy integer.
            if any(env.rewards.values()):
                rewards = {name: rewards.get(name, 0.0) + reward for name, reward in env.rewards.items()}
        observations = {agent: env.observe(agent) for agent in env.agents}
        result = observations, rewards, dict(env.terminations), dict(env.truncations), dict(env.infos)
        while env.agents and (env.terminations[env.agent_selection] or env.truncations[env.agent_selection]):
            env.step(None)
        self.agents = env.agents
        return result


def accelerate_mpe_env(env: Any) -> Any:
    """Return a `ParallelMpeEnv` if `env` is exactly what a `parallel_env` of mpe2 returns, and otherwise `env`."""
    if type(env) is not aec_to_parallel_wrapper:
        return env
    base_env = env.unwrapped
    if not (_is_mpe_object(base_env) and _is_mpe_object(base_env.scenario)):
        return env
    if not sys.modules["mpe2"].__version__.startswith(_MIRRORED_VERSION_PREFIX):
        return env
    if not _has_default_wrappers(env):
        return env
    instances = (env, env.aec_env, env.aec_env.env, base_env, base_env.scenario)
    if any(map(_has_replaced_method, instances)):
        return env
    return ParallelMpeEnv(base_env)


def _is_mpe_object(instance: Any) -> bool:
    return type(instance).__module__.startswith("mpe2.")


def _has_default_wrappers(env: Any) -> bool:
    """Return whether the wrappers of `env` have the types and the attributes that mpe2 gives them."""
    base_env = env.unwrapped
    bounds_type = wrappers.ClipOutOfBoundsWrapper if base_env.continuous_actions else wrappers.AssertOutOfBoundsWrapper
    actual: Any = env
    expected: Any = aec_to_parallel_wrapper(wrappers.OrderEnforcingWrapper(bounds_type(base_env)))
    for inner_name in ("aec_env", "env", "env"):
        actual_attributes = vars(actual)
        expected_attributes = vars(expected)
        if type(actual) is not type(expected) or actual_attributes.keys() != expected_attributes.keys():
            return False
        if any(value is not actual_attributes[key] for key, value in expected_attributes.items() if key != inner_name):
            return False
        actual = actual_attributes[inner_name]
        expected = expected_attributes[inner_name]
    return actual is base_env


def _has_replaced_method(instance: Any) -> bool:
    """Return whether a method has been replaced on `instance`, on its class or on a base class in the libraries."""
    if any(callable(getattr(type(instance), name, None)) for name in vars(instance)):
        return True
    classes = [cls for cls in type(instance).__mro__ if cls.__module__.startswith(("mpe2.", "pettingzoo."))]
    return any(_is_patched(cls, tuple(filter(callable, vars(cls).values()))) for cls in classes)


@functools.lru_cache
def _is_patched(cls: type, methods: tuple[Callable[..., Any], ...]) -> bool:
    """Return whether `cls` differs from its source. `methods` is only a part of the cache key."""
    return find_patch([f"{cls.__module__}:{cls.__name__}"]) is not None


def _select_scenario_class(env: Any) -> None:
    _import_scenario_selector()(env.scenario, env.world)


@functools.cache
def _import_scenario_selector() -> Callable[[Any, Any], None]:
    from envfactory.simulators.pettingzoo.simple_spread import select_scenario_class  # Imports the optional mpe2.

    return select_scenario_class
