"""Steppers for the interfaces other than a plain `step`, and for the trainers' native vector envs."""

import itertools
import time
from collections.abc import Callable, Sequence
from contextlib import ExitStack, closing, contextmanager
from typing import Any

import numpy as np
from gymnasium import Env, Space

from envfactory import adapters
from envfactory.bench.steppers import (
    ACTION_CYCLE_LENGTH,
    StepperContext,
    make_lockstep_fn,
    open_envfactory,
    sample_action_cycle,
)
from envfactory.factory import call_to_run, vectorized
from envfactory.utils import system, trees

SCAN_LENGTH = 64
EnvSource = Callable[[], Env] | str
"""An env constructor, which selects the trainer's native vector env, or an ID, which selects envfactory's adapter."""


@contextmanager
def open_step_async(num_envs: int, env_id: Any, **options: Any) -> StepperContext:
    """Step with `step_async` and `step_wait`."""
    with vectorized(env_id, 0, num_envs, **options) as envs:
        actions = sample_action_cycle(envs.single_action_space, num_envs)
        envs.reset()

        def step() -> int:
            envs.step_async(next(actions))
            return len(envs.step_wait()[1])

        yield step


@contextmanager
def open_subset_step(num_envs: int, env_id: Any, **options: Any) -> StepperContext:
    """Step all envs except env 0."""
    with vectorized(env_id, 0, num_envs, **options) as envs:
        actions = sample_action_cycle(envs.single_action_space, num_envs - 1)
        env_ids = np.arange(1, num_envs)
        envs.reset()
        yield lambda: len(envs.step(next(actions), env_ids)[1])


@contextmanager
def open_masked_reset(num_envs: int, env_id: Any, **options: Any) -> StepperContext:
    """Step with autoreset disabled, and reset finished envs with `reset_mask`."""
    with vectorized(env_id, 0, num_envs, autoreset_mode="disabled", **options) as envs:
        actions = sample_action_cycle(envs.single_action_space, num_envs)
        envs.reset()

        def step() -> int:
            _, _, terminated, truncated, _ = envs.step(next(actions))
            done = terminated | truncated
            if done.any():
                envs.reset(options={"reset_mask": done})
            return num_envs

        yield step


@contextmanager
def open_single_env(num_envs: int, env_id: Any, **options: Any) -> StepperContext:
    """Step one env from `call_to_run`. `num_envs` is ignored."""
    with closing(call_to_run(env_id, 0, **options)()) as env:
        actions = sample_action_cycle(env.action_space, 1)
        env.reset()

        def step() -> int:
            if any(env.step(next(actions)[0])[2:4]):  # terminated or truncated
                env.reset()
            return 1

        yield step


@contextmanager
def open_sequential_tasks(num_envs: int, env_id: Sequence[Any], **options: Any) -> StepperContext:
    """Create one vector env per task in `env_id`, and step them sequentially."""
    envs_per_task = num_envs // len(env_id)
    with ExitStack() as stack:
        step_fns = [stack.enter_context(open_envfactory(envs_per_task, task, **options)) for task in env_id]
        yield lambda: sum(step() for step in step_fns)


@contextmanager
def open_set_state(num_envs: int, env_id: Any) -> StepperContext:
    """Copy the state of env 0 into all envs instead of stepping."""
    with vectorized(env_id, 0, num_envs) as envs:
        envs.reset()
        yield lambda: len(envs.set_state(envs.get_state([0])[0]))


@contextmanager
def open_torch(num_envs: int, env_id: Any, dtype_name: str | None = None, **options: Any) -> StepperContext:
    import torch

    envs = vectorized(env_id, 0, num_envs, **options)
    dtype = getattr(torch, dtype_name) if dtype_name else None
    with closing(adapters.to_torch(envs, dtype=dtype)) as torch_envs:
        array_actions = itertools.islice(sample_action_cycle(envs.single_action_space, num_envs), ACTION_CYCLE_LENGTH)
        actions = itertools.cycle([trees.map_leaves(torch.as_tensor, batch) for batch in array_actions])
        torch_envs.reset()
        yield lambda: len(torch_envs.step(next(actions))[1])


@contextmanager
def open_rsl_rl(num_envs: int, env_id: Any, **options: Any) -> StepperContext:
    import torch

    with vectorized(env_id, 0, num_envs, **options) as envs:
        adapter = adapters.to_rsl_rl(envs)
        array_actions = itertools.islice(sample_action_cycle(envs.single_action_space, num_envs), ACTION_CYCLE_LENGTH)
        actions = itertools.cycle([torch.as_tensor(batch).reshape(num_envs, -1) for batch in array_actions])
        yield lambda: len(adapter.step(next(actions))[1])


@contextmanager
def open_jax(num_envs: int, env_id: Any, **options: Any) -> StepperContext:
    """Step `to_jax` inside `lax.scan`."""
    with vectorized(env_id, 0, num_envs, **options) as envs, adapters.to_jax(envs) as jax_envs:
        jax_envs.reset()
        yield _make_scan_fn(lambda _, actions: (None, jax_envs.step(actions)), None, envs.single_action_space, num_envs)


@contextmanager
def open_envpool_xla(num_envs: int, task: str) -> StepperContext:
    """Step envpool's `xla()` interface inside `lax.scan`."""
    import envpool
    import jax

    pool = envpool.make_gymnasium(task, num_envs=num_envs, num_threads=min(num_envs, system.count_usable_cores()))
    pool.reset()
    with jax.enable_x64():  # Its MuJoCo tasks take and return float64.
        handle, _, _, step = pool.xla()
        action_dtype = pool.spec.action_array_spec["action"].dtype
        yield _make_scan_fn(
            lambda handle, actions: step(handle, actions.astype(action_dtype)), handle, pool.action_space, num_envs
        )


def _make_scan_fn(step: Callable[..., Any], carry: Any, single_space: Space, num_envs: int) -> Callable[[], int]:
    """Return a function that runs `step(carry, actions)` in a compiled loop, and keeps the results but the info."""
    import jax

    batches = list(itertools.islice(sample_action_cycle(single_space, num_envs), SCAN_LENGTH))
    all_actions = jax.device_put(trees.map_leaves(lambda *leaves: np.stack(leaves), *batches))

    def run_step(carry: Any, actions: Any) -> Any:
        carry, result = step(carry, actions)
        return carry, result[:4]

    scan = jax.jit(lambda carry, actions: jax.lax.scan(run_step, carry, actions))

    def run_scan() -> int:
        jax.block_until_ready(scan(carry, all_actions))
        return SCAN_LENGTH * num_envs

    run_scan()  # This call compiles.
    return run_scan


@contextmanager
def open_async_envpool(
    num_envs: int, task: str, batch_size: int, accelerator_seconds: float, **config: Any
) -> StepperContext:
    import envpool

    pool = envpool.make_gymnasium(
        task, num_envs=num_envs, batch_size=batch_size, num_threads=system.count_usable_cores(), **config
    )
    actions = sample_action_cycle(pool.action_space, batch_size)
    pool.async_reset()

    def step() -> int:
        env_ids = pool.recv()[4]["env_id"]
        time.sleep(accelerator_seconds * batch_size / num_envs)
        pool.send(next(actions), env_ids)
        return batch_size

    yield step


@contextmanager
def open_sb3(num_envs: int, source: EnvSource, **options: Any) -> StepperContext:
    from stable_baselines3.common.vec_env import DummyVecEnv

    if isinstance(source, str):
        envs: Any = adapters.to_sb3(vectorized(source, 0, num_envs, **options))
    else:
        envs = DummyVecEnv([source] * num_envs)
    with closing(envs):
        yield make_lockstep_fn(envs, envs.action_space, num_envs)


@contextmanager
def open_tianshou(
    num_envs: int, source: EnvSource, class_name: str = "DummyVectorEnv", **options: Any
) -> StepperContext:
    """Step and reset as tianshou's collector does."""
    import tianshou.env

    if isinstance(source, str):
        envs: Any = adapters.to_tianshou(vectorized(source, 0, num_envs, **options))
    else:
        envs = getattr(tianshou.env, class_name)([source] * num_envs)
    with closing(envs):
        actions = sample_action_cycle(envs.get_env_attr("action_space")[0], num_envs)
        env_ids = np.arange(num_envs)
        envs.reset()

        def step() -> int:
            _, _, terminated, truncated, _ = envs.step(next(actions), env_ids)
            done_ids = np.flatnonzero(terminated | truncated)
            if len(done_ids):
                envs.reset(done_ids)
            return num_envs

        yield step


@contextmanager
def open_torchrl(num_envs: int, source: EnvSource, **options: Any) -> StepperContext:
    """Step as TorchRL's collector does. Its fastest native option is `GymWrapper` around a Gymnasium vector env."""
    import torch
    from gymnasium.vector import SyncVectorEnv
    from torchrl.envs import GymWrapper

    if isinstance(source, str):
        env: Any = adapters.to_torchrl(vectorized(source, 0, num_envs, **options))
    else:
        gymnasium_envs = SyncVectorEnv([source] * num_envs, autoreset_mode="SameStep")
        env = GymWrapper(gymnasium_envs, categorical_action_encoding=True)
    with closing(env):
        actions = itertools.cycle([env.action_spec.rand() for _ in range(49)])
        tensordict = env.reset()

        def step() -> int:
            nonlocal tensordict
            with torch.no_grad():
                _, tensordict = env.step_and_maybe_reset(tensordict.set("action", next(actions)))
            return num_envs

        yield step
