"""Batched versions of the suite's tasks. A domain's module is imported only when one of its tasks is requested."""

import pkgutil
from collections.abc import Mapping
from typing import Any

from envfactory.simulators.fallback.mirrored_task import MirroredTask
from envfactory.tasks.task import NotBatchableError

TASKS = {
    "acrobot": ("swingup", "swingup_sparse"),
    "ball_in_cup": ("catch",),
    "cartpole": ("balance", "balance_sparse", "swingup", "swingup_sparse"),
    "cheetah": ("run",),
    "finger": ("spin", "turn_easy", "turn_hard"),
    "hopper": ("stand", "hop"),
    "humanoid": ("stand", "walk", "run"),
    "pendulum": ("swingup",),
    "quadruped": ("walk", "run"),
    "reacher": ("easy", "hard"),
    "walker": ("stand", "walk", "run"),
}
"""For each domain, its tasks. Their modules and classes have the same names as in dm_control."""

_SHARED_MODULES = (
    "suite:load,build_environment",
    "suite.common:read_model",
    "suite.base",
    "suite.utils.randomizers",
    "utils.rewards",
    "rl.control",
    "mujoco.engine",
)


def find_task(scenario: str, settings: Mapping[str, Any]) -> tuple[type[MirroredTask], list[str]]:
    """Return the class that runs `domain.task` as a batch, and the modules whose code it mirrors."""
    domain_name, task_name = scenario.split(".")
    if task_name not in TASKS.get(domain_name, ()):
        raise NotBatchableError("it has no batched version")
    for name, value in settings.items():
        is_disabled = name in ("visualize_reward", "environment_kwargs") and not value
        if name != "time_limit" and not is_disabled:
            raise NotBatchableError(f"the batched version does not support the setting {name}")
    runner_class = pkgutil.resolve_name(f"{__name__}.runner:SuiteRunner")
    return runner_class, [f"dm_control.{module}" for module in (f"suite.{domain_name}", *_SHARED_MODULES)]
