"""Steppers for envfactory and its peers.

A stepper is a context manager that creates `num_envs` envs and yields a function that takes one vector step.
"""

import copy
import itertools
import time
from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager
from typing import Any

import gymnasium
import numpy as np
from gymnasium import Env, Space
from gymnasium.vector import AsyncVectorEnv, SyncVectorEnv
from gymnasium.vector.utils import batch_space

from envfactory.factory import vectorized
from envfactory.utils import system

StepperContext = Iterator[Callable[[], int]]
"""Yields a step function, which returns the number of env steps that it took."""
ACTION_CYCLE_LENGTH = 499


def sample_action_cycle(single_space: Space, num_envs: int) -> Iterator[Any]:
    """Return an endless cycle of random action batches, sampled in advance so that sampling is not timed."""
    space = batch_space(single_space, num_envs)
    space.seed(0)
    return itertools.cycle([space.sample() for _ in range(ACTION_CYCLE_LENGTH)])


def make_lockstep_fn(envs: Any, single_space: Space, num_envs: int, sleep_seconds: float = 0) -> Callable[[], int]:
    """Reset `envs`, and return a function that sleeps for `sleep_seconds` and then steps all envs."""
    actions = sample_action_cycle(single_space, num_envs)
    envs.reset()

    def step() -> int:
        if sleep_seconds:
            time.sleep(sleep_seconds)
        envs.step(next(actions))
        return num_envs

    return step


@contextmanager
def open_envfactory(num_envs: int, env_id: Any, accelerator_seconds: float = 0, **options: Any) -> StepperContext:
    with vectorized(env_id, 0, num_envs, **options) as envs:
        yield make_lockstep_fn(envs, envs.single_action_space, num_envs, accelerator_seconds)


@contextmanager
def open_first_ready(
    num_envs: int, env_id: Any, batch_size: int, accelerator_seconds: float = 0, **options: Any
) -> StepperContext:
    """Step with `send` and `recv`. `accelerator_seconds` is the policy latency for all envs, prorated per batch."""
    with vectorized(env_id, 0, num_envs, batch_size=min(batch_size, num_envs), **options) as envs:
        actions = sample_action_cycle(envs.single_action_space, num_envs)
        envs.reset()
        envs.send(next(actions))

        def step() -> int:
            env_ids = envs.recv()[4]["env_id"]
            if accelerator_seconds:
                time.sleep(accelerator_seconds * len(env_ids) / num_envs)
            envs.send(next(actions)[env_ids], env_ids)
            return len(env_ids)

        yield step


@contextmanager
def open_gymnasium_sync(num_envs: int, env_fn: Callable[[], Env]) -> StepperContext:
    with closing(SyncVectorEnv([env_fn] * num_envs)) as envs:
        yield make_lockstep_fn(envs, envs.single_action_space, num_envs)


@contextmanager
def open_gymnasium_async(num_envs: int, env_fn: Callable[[], Env], context: str = "fork") -> StepperContext:
    with closing(AsyncVectorEnv([env_fn] * num_envs, context=context)) as envs:
        yield make_lockstep_fn(envs, envs.single_action_space, num_envs)


@contextmanager
def open_sb3_subproc(num_envs: int, env_fn: Callable[[], Env]) -> StepperContext:
    from stable_baselines3.common.vec_env import SubprocVecEnv

    with closing(SubprocVecEnv([env_fn] * num_envs, start_method="fork")) as envs:
        yield make_lockstep_fn(envs, envs.action_space, num_envs)


@contextmanager
def open_pufferlib(num_envs: int, env_fn: Callable[[], Env]) -> StepperContext:
    from pufferlib import emulation, vector

    def make_emulated_env(buf: Any = None, seed: int = 0) -> Any:
        return emulation.GymnasiumPufferEnv(env_creator=env_fn, buf=buf)

    num_workers = np.gcd(num_envs, system.count_usable_cores()).item()
    envs = vector.make(
        make_emulated_env, backend=vector.Multiprocessing, num_envs=num_envs, num_workers=num_workers, overwork=True
    )
    with closing(envs):
        yield make_lockstep_fn(envs, envs.single_action_space, num_envs)


@contextmanager
def open_envpool(num_envs: int, task: str, **config: Any) -> StepperContext:
    """Step envpool directly, with envfactory's seeds, because the cost of a step depends on the generated level."""
    import envpool

    from envfactory.simulators.envpool.pool import make_pool_seeds

    num_threads = min(num_envs, system.count_usable_cores())
    seeds = make_pool_seeds(task, range(num_envs))
    pool = envpool.make_gymnasium(task, num_envs=num_envs, num_threads=num_threads, seed=seeds, **config)
    yield make_lockstep_fn(pool, pool.action_space, num_envs)


@contextmanager
def open_gymnasium_vector(num_envs: int, gymnasium_id: str) -> StepperContext:
    """Step the env's `vector_entry_point` implementation, whose envs share one random generator."""
    with closing(gymnasium.make_vec(gymnasium_id, num_envs, "vector_entry_point")) as envs:
        yield make_lockstep_fn(envs, envs.single_action_space, num_envs)


@contextmanager
def open_mujoco_batch(num_envs: int, env_id: str) -> StepperContext:
    """Step only `mujoco.batch`, from states that the task visited, because the cost of a step depends on contacts."""
    import mujoco
    from mujoco.batch import Batch

    if env_id.startswith("dm_"):
        model_path = "physics.model.ptr"
        data_path = "physics.data"
        stage = mujoco.mjtStage.mjSTAGE_VEL
    else:
        model_path = "model"
        data_path = "data"
        stage = mujoco.mjtStage.mjSTAGE_NONE
    with vectorized(env_id, 0, num_envs) as envs:
        model = copy.copy(envs.call_each([0], model_path, None)[0])
        substep_count = round(envs.call_each([0], "dt", None)[0] / model.opt.timestep)
        batch = Batch(model, num_envs, system.count_usable_cores())
        states = itertools.cycle(_collect_physics_states(envs, batch, data_path))

    def step() -> int:
        batch.state[:] = next(states)
        batch.step(None, substep_count, stage)
        return num_envs

    yield step


def _collect_physics_states(envs: Any, batch: Any, data_path: str) -> list[np.ndarray]:
    """Return 4 values of `batch.state`, copied from `envs` at intervals of 20 random steps."""
    step_envs = make_lockstep_fn(envs, envs.single_action_space, envs.num_envs)
    states = []
    for _ in range(4):
        for _ in range(20):
            step_envs()
        for row, data in enumerate(envs.get_attr(data_path)):
            for field in ("qpos", "qvel", "act", "qacc_warmstart"):
                batch.bind(field)[row] = getattr(data, field)
        batch.ctrl = envs.action_space.sample()
        states.append(batch.state.copy())
    return states


@contextmanager
def open_ale_vector(num_envs: int, game: str) -> StepperContext:
    from ale_py.vector_env import AtariVectorEnv

    num_threads = min(num_envs, system.count_usable_cores())
    with closing(AtariVectorEnv(game, num_envs, num_threads=num_threads, episodic_life=True)) as envs:
        yield make_lockstep_fn(envs, envs.single_action_space, num_envs)


@contextmanager
def open_plain_loop(num_envs: int, env_fn: Callable[[], Env]) -> StepperContext:
    """Step single envs in a loop and discard the results. One such process per core gives the "ceiling" peer."""
    envs = [env_fn() for _ in range(num_envs)]
    actions = sample_action_cycle(envs[0].action_space, num_envs)
    for env in envs:
        env.reset()

    def step() -> int:
        for env, action in zip(envs, next(actions), strict=True):
            if any(env.step(action)[2:4]):  # terminated or truncated
                env.reset()
        return num_envs

    try:
        yield step
    finally:
        for env in envs:
            env.close()
