"""Finds a vector env's autoreset mode and time limit, and tests whether it implements `reset_mask` and `seed`."""

import contextlib
import copy
import math
import warnings
from collections.abc import Callable
from numbers import Integral
from typing import Any

import numpy as np
from gymnasium.utils.env_checker import data_equivalence
from gymnasium.vector import AsyncVectorEnv, AutoresetMode, VectorEnv
from gymnasium.vector.utils import batch_space
from gymnasium.wrappers.vector import NormalizeObservation

from envfactory.config.validation import check_autoreset_mode
from envfactory.simulators.vector_env.conversion import make_observation_copier
from envfactory.utils import trees
from envfactory.utils.vector_wrappers import list_wrappers, reset_through_wrappers

MAX_PROBE_STEPS = 100
SEED_PROBE_STEPS = 20
REQUIRED_MASKED_RESETS = 4
"""With few distinct observations, one reset of all envs may leave the others' observations equal by chance."""


def get_autoreset_mode(envs: VectorEnv) -> AutoresetMode:
    """Return the declared mode, or else Gymnasium's default, which is next-step."""
    # ale-py writes its mode into the dict of the base class, which every env without its own metadata shares.
    mode = None if envs.metadata is VectorEnv.metadata else envs.metadata.get("autoreset_mode")
    mode = mode or getattr(envs.unwrapped, "autoreset_mode", AutoresetMode.NEXT_STEP)
    return check_autoreset_mode("The vector env's autoreset_mode", mode)


def get_step_limit(envs: VectorEnv) -> float:
    """Return the env's own time limit, or infinity if it declares none."""
    for owner in (envs.unwrapped, envs.spec):
        limit = getattr(owner, "max_episode_steps", None)
        if isinstance(limit, Integral) and int(limit) > 0:
            return int(limit)
    return math.inf


def supports_reset_mask(envs: VectorEnv, make_probe: Callable[[], VectorEnv]) -> bool:
    """Return whether a reset with a mask leaves the other envs unchanged. Many envs ignore the mask silently.

    Args:
        envs: The env in question. It is not reset or stepped, which could change its later episodes.
        make_probe: Builds a small env of the same type, on which the test runs.
    """
    if isinstance(envs, AsyncVectorEnv) or get_autoreset_mode(envs) is AutoresetMode.DISABLED:
        return True
    try:
        with warnings.catch_warnings(action="ignore"):
            probe = make_probe()
            try:
                if probe.unwrapped is not envs.unwrapped:
                    _freeze_statistics(probe)
                return _run_masked_resets(probe)
            finally:
                if probe.unwrapped is not envs.unwrapped:
                    probe.close()
    except Exception:  # An env may reject the mask with any type of exception.
        return False


def has_fixed_seeds(make_probe: Callable[[int], VectorEnv]) -> bool:
    """Return whether an env's rows differ from each other, but are the same for every seed, as envpool's are.

    Instances of such an env with one row each would all run the same episodes.

    Args:
        make_probe: Builds a small env for a seed.
    """
    try:
        with warnings.catch_warnings(action="ignore"):
            first, second = (_collect_observations(make_probe, seed) for seed in (0, 1))
    except Exception:  # The env may have a fixed size.
        return False
    has_equal_rows = all(data_equivalence(*rows, exact=True) for rows in first)
    return not has_equal_rows and data_equivalence(first, second, exact=True)


def _collect_observations(make_probe: Callable[[int], VectorEnv], seed: int) -> list[tuple[Any, Any]]:
    """Return the observations of a new env's first and last row at each step. All rows take the same actions."""
    with contextlib.closing(make_probe(seed)) as envs:
        copy_observations = make_observation_copier(envs.single_observation_space, envs.num_envs)
        action_space = batch_space(envs.single_action_space, 1)  # envpool's `action_space` is not batched.
        action_space.seed(0)
        obs = envs.reset(seed=seed)[0]
        observations = []
        for _ in range(SEED_PROBE_STEPS):
            observations.append((copy_observations(obs, np.array([0])), copy_observations(obs, np.array([-1]))))
            obs = envs.step(trees.take_rows(action_space.sample(), np.zeros(envs.num_envs, np.intp)))[0]
        return observations


def _freeze_statistics(envs: VectorEnv) -> None:
    """Stop the updates of `NormalizeObservation`, with which a masked reset changes every observation."""
    for wrapper in list_wrappers(envs):
        if isinstance(wrapper, NormalizeObservation):
            wrapper.update_running_mean = False


def _run_masked_resets(envs: VectorEnv) -> bool:
    """Reset the first env whenever the observation of the last one differs from its initial observation."""
    copy_observations = make_observation_copier(envs.single_observation_space, envs.num_envs)

    def get_last_row(result: tuple[Any, ...]) -> Any:
        return copy_observations(result[0], np.array([-1]))

    action_space = copy.deepcopy(envs.action_space)
    action_space.seed(0)
    initial_obs = get_last_row(envs.reset(seed=0))
    reset_count = 0
    for _ in range(MAX_PROBE_STEPS):
        result = envs.step(action_space.sample())
        obs = get_last_row(result)
        if data_equivalence(obs, initial_obs, exact=True):
            continue
        masked_result = reset_through_wrappers(envs, None, {"reset_mask": np.arange(envs.num_envs) == 0})
        if not data_equivalence(get_last_row(masked_result), obs, exact=True):
            return False
        reset_count += 1
        if reset_count == REQUIRED_MASKED_RESETS:
            return True
    return False
