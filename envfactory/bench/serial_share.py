"""Measures the share of a batched task's CPU time during which MuJoCo's threads have no work."""

import contextlib
import inspect
import time
from collections.abc import Callable, Iterator
from typing import Any

from envfactory.bench.steppers import sample_action_cycle
from envfactory.execution.sharding import GroupProfile
from envfactory.factory import vectorized
from envfactory.preparation import prepare_run

PARALLEL_FUNCTIONS = ("mjb_step", "mjb_forward", "mjb_reset", "mjb_apply", "mjb_setConst")
"""The functions of MuJoCo's C API that run on a batch's thread pool."""


class _PhysicsTimer:
    """Sums the calling thread's CPU time inside `PARALLEL_FUNCTIONS`."""

    def __init__(self) -> None:
        self._physics_seconds = 0.0

    @contextlib.contextmanager
    def install_hooks(self) -> Iterator[None]:
        from envfactory.tasks import mujoco_api  # MuJoCo is an optional dependency.

        library = mujoco_api.load_library()
        with contextlib.ExitStack() as stack:
            for name in PARALLEL_FUNCTIONS:
                function = getattr(library, name)
                stack.callback(setattr, library, name, function)
                setattr(library, name, self._wrap_function(function))
            yield

    def _wrap_function(self, function: Callable[..., int]) -> Callable[..., int]:
        def call_timed(*arguments: Any) -> int:
            start_time = time.thread_time()
            failure_count = function(*arguments)
            self._physics_seconds += time.thread_time() - start_time
            return failure_count

        return call_timed

    def measure_call(self, function: Callable[[], Any]) -> tuple[Any, float, float]:
        """Return the result of `function()`, its CPU seconds, and the part of them that was spent in physics."""
        self._physics_seconds = 0.0
        start_time = time.thread_time()
        result = function()
        return result, time.thread_time() - start_time, self._physics_seconds


def measure_serial_share(env_id: Any, num_envs: int, seconds: float = 0.5, **options: Any) -> float:
    """Return the share of the CPU time of `step`, from 0 to 1, that cannot overlap physics.

    The envs take random actions in one batch with one thread. Everything outside MuJoCo's batch functions counts as
    serial: checks, copies, observations, rewards, resets, infos and statistics. Classic control therefore has a share
    of 1. Waking the threads and waiting for the slowest are not included, so `compute_efficiency_bound` is an upper
    bound.

    Args:
        env_id: A batched task.
        num_envs: The number of envs.
        seconds: The duration of the measurement, which follows a warm-up of the same length.
        **options: Further arguments of `vectorized`.
    """
    timer = _PhysicsTimer()
    with vectorized(env_id, 0, num_envs, backend="inline", num_workers=1, **options) as envs, timer.install_hooks():
        actions = sample_action_cycle(envs.single_action_space, num_envs)

        def run_steps() -> int:
            step_count = 0
            deadline = time.perf_counter() + seconds
            while not step_count or time.perf_counter() < deadline:
                envs.step(next(actions))
                step_count += 1
            return step_count

        envs.reset()
        run_steps()
        step_count, total_seconds, physics_seconds = timer.measure_call(run_steps)
        step_limit = envs.spec.max_episode_steps if envs.spec else None
        if step_limit and step_count < step_limit:  # The measurement may have missed the resets at the time limit.
            _, reset_seconds, reset_physics_seconds = timer.measure_call(envs.reset)
            total_seconds += reset_seconds * step_count / step_limit
            physics_seconds += reset_physics_seconds * step_count / step_limit
    return 1 - physics_seconds / total_seconds


def compute_efficiency_bound(serial_share: float, core_count: int, shard_count: int = 1) -> float:
    """Return the highest speedup per core that Amdahl's law allows, for `shard_count` batches in separate processes.

    With several, the bound assumes that they divide the whole serial part, although the main process keeps some of it.
    """
    thread_count = shard_count * (core_count // shard_count)
    return 1 / (core_count * (serial_share / shard_count + (1 - serial_share) / thread_count))


def format_auto_bound(env_id: Any, num_envs: int, serial_share: float, core_count: int) -> str:
    """Format the efficiency bound of the layout that `backend="auto"` chooses on `core_count` cores."""
    arguments = inspect.signature(vectorized).bind(env_id, 0, num_envs)
    arguments.apply_defaults()
    run = prepare_run(arguments.arguments)
    profile = GroupProfile(run.groups[0], run.options, num_envs, core_count)
    shard_count = profile.batched_layout.shard_count if profile.batched_layout else 1
    bound = f"{compute_efficiency_bound(serial_share, core_count, shard_count):.2f}"
    return f"{bound} in {shard_count} processes" if shard_count > 1 else bound
