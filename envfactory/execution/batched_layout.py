"""Decides whether a batched task is faster in several processes than as one batch in the main process.

MuJoCo's threads parallelize only the physics. The rest of a step holds the GIL, so only processes can parallelize it.
"""

import functools
from collections.abc import Iterable, Mapping
from typing import Any, NamedTuple

from envfactory import transforms

SECONDS_PER_ROUND_TRIP = 40e-6
"""The time per step that workers add, whatever their number."""
SECONDS_PER_SHARD = 10e-6
"""The main process's time per step for one more shard: its actions, its results, and the infos of its resets."""
MIN_SPEEDUP = 1.15
"""The estimated speedup that justifies the memory and the startup time of workers."""
MIN_ENVS_FOR_TRANSFORM_WORKERS = 64
"""With fewer envs, workers would slow down a cheap transform. The cost of a user's transform is unknown."""


class BatchedLayout(NamedTuple):
    """Equal shards, each in its own process."""

    shard_count: int
    threads_per_shard: int


def choose_layout(physics_seconds: float, serial_seconds: float, core_count: int) -> BatchedLayout | None:
    """Return the layout with the shortest estimated step, or None to keep one batch with a thread per core.

    Args:
        physics_seconds: The CPU time per step of all envs that runs on a batch's threads.
        serial_seconds: The rest of that time.
        core_count: The number of cores that the envs may use.
    """

    def estimate_step_seconds(shard_count: int) -> float:
        used_core_count = shard_count * (core_count // shard_count)
        communication_seconds = SECONDS_PER_ROUND_TRIP + SECONDS_PER_SHARD * shard_count if shard_count > 1 else 0
        return physics_seconds / used_core_count + serial_seconds / shard_count + communication_seconds

    shard_count = min(range(1, core_count + 1), key=estimate_step_seconds)
    if estimate_step_seconds(1) <= MIN_SPEEDUP * estimate_step_seconds(shard_count):
        return None
    return BatchedLayout(shard_count, core_count // shard_count)


def find_user_transforms(preprocessing_fn: Any) -> list[Any]:
    """Return the parts of `preprocessing_fn` that are not from `transforms`, and so are called once per env."""
    parts: Iterable[Any]
    if isinstance(preprocessing_fn, functools.partial) and not find_user_transforms(preprocessing_fn.func):
        parts = [*preprocessing_fn.args, preprocessing_fn.keywords]
    elif isinstance(preprocessing_fn, Mapping):
        parts = preprocessing_fn.values()
    elif isinstance(preprocessing_fn, list | tuple):
        parts = preprocessing_fn
    elif callable(preprocessing_fn) and getattr(preprocessing_fn, "__module__", None) != transforms.__name__:
        return [preprocessing_fn]
    else:
        return []
    return [function for part in parts for function in find_user_transforms(part)]
