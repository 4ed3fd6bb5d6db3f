"""The vector env's `spec` and `max_episode_steps`."""

import dataclasses
import math
import re
from collections.abc import Mapping
from typing import Any

from gymnasium.envs.registration import EnvSpec

from envfactory.run import Run
from envfactory.wrappers.time_limit import TIME_LIMIT_ATTRIBUTE


def create_env_spec(run: Run, agent_step_limit: float) -> EnvSpec:
    """Return the task's spec with the run's settings and time limit. A run without a single spec gets a minimal one."""
    options = run.options
    spec = run.simulators[0].traits().spec if len(run.simulators) == 1 else None
    if spec is None:
        spec = EnvSpec(re.sub(r"[^\w.-]", "_", options.env_id) or "Env")
    step_limit = options.step_limit or spec.max_episode_steps
    if step_limit is None and agent_step_limit < math.inf:  # Only the constructed envs report this limit.
        step_limit = int(agent_step_limit) * options.repeat
    return dataclasses.replace(spec, kwargs=spec.kwargs | options.env_specific_kwargs, max_episode_steps=step_limit)


def get_longest_time_limit(
    assigned_attributes: Mapping[int, Mapping[str, Any]], env_count: int, agent_step_limit: float, repeat: int
) -> int | None:
    """Return the longest time limit among the envs in agent steps, or None if it is infinite.

    Args:
        assigned_attributes: The values from `set_attr` by env ID, which may include a new time limit.
        env_count: The number of envs.
        agent_step_limit: The time limit that the envs were created with.
        repeat: The number of simulator steps per agent step.
    """
    default_limit = agent_step_limit * repeat
    longest_limit = max(
        assigned_attributes.get(env_id, {}).get(TIME_LIMIT_ATTRIBUTE, default_limit) for env_id in range(env_count)
    )
    return math.ceil(longest_limit / repeat) if longest_limit < math.inf else None
