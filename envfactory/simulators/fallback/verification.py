"""Compares a batched task with a Python env, in case the installed library differs from the one that it mirrors."""

from typing import Any

import numpy as np
from gymnasium import Env, spaces

from envfactory.simulators.fallback.mirrored_task import MirroredTask
from envfactory.tasks.task import ALL_ROWS, NotBatchableError

COMPARED_STEP_COUNT = 4


def verify_task(task: MirroredTask, env: Env) -> None:
    """Run a few steps of `task` and `env` per action dtype, and raise `NotBatchableError` if any result differs."""
    rows = np.arange(task.row_count)
    env.action_space.seed(0)
    for row in rows.tolist():
        task.seed(row, 0)
    for dtype, seed in ((np.float32, 0), (np.float64, None)):
        observation, info = env.reset(seed=seed)
        actual = task.reset(rows, None) | {"observation": task.compute_observation(ALL_ROWS)}
        _check_results_equal("reset", actual, info | {"observation": observation})
        if observation.shape != env.observation_space.shape:
            raise NotBatchableError(
                f"its observations have shape {observation.shape}, but its observation_space has shape "
                f"{env.observation_space.shape}"
            )
        _compare_steps(task, env, dtype)


def _compare_steps(task: MirroredTask, env: Env, dtype: type) -> None:
    for _ in range(COMPARED_STEP_COUNT):
        action = env.action_space.sample()
        if isinstance(env.action_space, spaces.Box):
            action = (action * 1.25).astype(dtype)  # Includes actions that are out of range.
        task_rewards, task_terminated, task_info = task.step(ALL_ROWS, np.array([action] * task.row_count))
        observation, reward, terminated, _, info = env.step(action)
        actual = task_info | {"observation": task.compute_observation(ALL_ROWS), "terminated": task_terminated}
        _check_results_equal("step", actual, info | {"observation": observation, "terminated": terminated})
        if not np.isclose(task_rewards[-1], float(reward), rtol=1e-12, atol=1e-12):
            raise NotBatchableError("the installed library's step returns a different reward")
        if terminated:
            break


def _check_results_equal(method_name: str, actual: dict[str, np.ndarray], expected: dict[str, Any]) -> None:
    """Compare the last row of each array in `actual` with the value in `expected`."""
    for key in [*expected, *actual]:
        value = np.asarray(expected.get(key))
        if key not in actual or actual[key].dtype != value.dtype or not np.array_equal(actual[key][-1], value):
            raise NotBatchableError(f"the installed library's {method_name} returns a different {key}")
