"""Steppers that play random legal moves in envpool's board games. Both choose a move in the same way."""

import itertools
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

import numpy as np

from envfactory.bench.steppers import ACTION_CYCLE_LENGTH, StepperContext
from envfactory.factory import vectorized
from envfactory.utils import system


def _sample_priority_cycle(mask_shape: tuple[int, ...]) -> Iterator[np.ndarray]:
    """Return an endless cycle of positive random numbers. The legal action with the largest one is played."""
    return itertools.cycle(np.random.default_rng(0).uniform(1, 2, (ACTION_CYCLE_LENGTH, *mask_shape)))


@contextmanager
def open_envfactory_game(num_envs: int, task: str, **options: Any) -> StepperContext:
    with vectorized(f"Envpool_{task}", 0, num_envs, **options) as envs:
        info = envs.reset()[1]
        priorities = _sample_priority_cycle(info["action_mask"].shape)

        def step() -> int:
            nonlocal info
            info = envs.step((info["action_mask"] * next(priorities)).argmax(axis=1))[4]
            return num_envs

        yield step


@contextmanager
def open_envpool_game(num_envs: int, task: str, max_threads: int | None = None) -> StepperContext:
    """Step envpool directly. It permutes its rows, so each step must pass their env IDs."""
    import envpool

    num_threads = min(max_threads or num_envs, system.count_usable_cores())
    pool = envpool.make_gymnasium(task, num_envs=num_envs, num_threads=num_threads, seed=0)
    info = pool.reset()[1]
    priorities = _sample_priority_cycle(info["legal_action_mask"].shape)

    def step() -> int:
        nonlocal info
        info = pool.step((info["legal_action_mask"] * next(priorities)).argmax(axis=1), info["env_id"])[4]
        return num_envs

    yield step


def _make_workload_fields(task: str, num_envs: int, **options: Any) -> tuple[str, int, dict[str, Any]]:
    title = f"Envpool_{task}, next-step" if options else f"Envpool_{task}"
    steppers = {
        "envfactory": partial(open_envfactory_game, task=task, **options),
        "envpool": partial(open_envpool_game, task=task),
        "one thread": partial(open_envpool_game, task=task, max_threads=1),
    }
    return title, num_envs, steppers


WORKLOAD_FIELDS = {
    "connect-four": _make_workload_fields("ConnectFour-v1", 256),
    "connect-four-next-step": _make_workload_fields("ConnectFour-v1", 256, autoreset_mode="next_step"),
}
"""The arguments of `Workload`, by name. A bare pool resets on the next step, and counts that as a step."""
