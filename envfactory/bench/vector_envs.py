"""The workloads of `from_vector_env` and `to_jax`."""

from collections.abc import Callable
from contextlib import closing, contextmanager
from functools import partial
from typing import Any

import gymnasium
from gymnasium.vector import VectorEnv

from envfactory.bench import interfaces
from envfactory.bench.steppers import StepperContext, make_lockstep_fn
from envfactory.utils import system
from envfactory.vector_env_factory import from_vector_env


def make_cartpole(num_envs: int) -> VectorEnv:
    return gymnasium.make_vec("CartPole-v1", num_envs, "vector_entry_point")


def make_breakout(num_envs: int) -> VectorEnv:
    from ale_py.vector_env import AtariVectorEnv

    return AtariVectorEnv("breakout", num_envs, num_threads=min(num_envs, system.count_usable_cores()))


@contextmanager
def open_adapted_env(num_envs: int, make_envs: Callable[[int], VectorEnv], **options: Any) -> StepperContext:
    make_envs(1).close()  # This raises ImportError if the library is missing, which skips the workload.
    with from_vector_env(make_envs, 0, num_envs, **options) as envs:
        yield make_lockstep_fn(envs, envs.single_action_space, num_envs)


@contextmanager
def open_bare_env(num_envs: int, make_envs: Callable[[int], VectorEnv]) -> StepperContext:
    with closing(make_envs(num_envs)) as envs:
        yield make_lockstep_fn(envs, envs.single_action_space, num_envs)


def _bind_vector_env(make_envs: Callable[[int], VectorEnv], **options: Any) -> dict[str, Any]:
    return {
        "envfactory": partial(open_adapted_env, make_envs=make_envs, **options),
        "bare": partial(open_bare_env, make_envs=make_envs),
    }


def _bind_jax(gymnasium_id: str) -> dict[str, Any]:
    return {
        "envfactory": partial(interfaces.open_jax, env_id=f"Gym_{gymnasium_id}"),
        "envpool": partial(interfaces.open_envpool_xla, task=gymnasium_id),
    }


WORKLOAD_FIELDS: dict[str, tuple[str, int, dict[str, Any]]] = {
    "vector-atari": ("from_vector_env, AtariVectorEnv", 16, _bind_vector_env(make_breakout)),
    "vector-cartpole": ("from_vector_env, CartPoleVectorEnv", 4096, _bind_vector_env(make_cartpole)),
    "vector-cartpole-next-step": (
        "from_vector_env, CartPoleVectorEnv, next-step",
        4096,
        _bind_vector_env(make_cartpole, autoreset_mode="next_step"),
    ),
    "jax-cheetah": ("to_jax in lax.scan, Gym_HalfCheetah-v5", 64, _bind_jax("HalfCheetah-v5")),
    "jax-cartpole": ("to_jax in lax.scan, Gym_CartPole-v1", 1024, _bind_jax("CartPole-v1")),
}
"""The title, `num_envs` and steppers of each `Workload`, by name."""
