"""`dm_`: the DeepMind Control Suite."""

import inspect
import math
from collections.abc import Mapping, Sequence
from typing import Any

from envfactory.config.options import Options
from envfactory.config.validation import check_flag, check_number
from envfactory.core.errors import OptionError
from envfactory.core.traits import Traits
from envfactory.simulator import Simulator
from envfactory.simulators.dm_control import tasks
from envfactory.simulators.dm_control.env import ControlEnv, suite
from envfactory.simulators.fallback.mirrored_task import MirroredTask
from envfactory.simulators.fallback.simulator import BatchingSimulator


class DeepMindControl(BatchingSimulator):
    @classmethod
    def create_for_task(cls, scenario: str, options: Options) -> Simulator:
        return cls(scenario, options).select_route()

    def __init__(self, scenario: str, options: Options) -> None:
        super().__init__(scenario, options)
        if options.max_episode_steps and "time_limit" in options.env_specific_kwargs:
            raise OptionError("max_episode_steps replaces time_limit in env_specific_kwargs. Pass only one of them.")

    @classmethod
    def scenarios(cls) -> list[str]:
        return [f"{domain_name}.{task_name}" for domain_name, task_name in suite.ALL_TASKS]

    def get_default_settings(self) -> Mapping[str, Any]:
        domain_name, task_name = self.scenario.split(".")
        parameters = inspect.signature(getattr(suite, domain_name).SUITE[task_name]).parameters
        defaults = {name: parameter.default for name, parameter in parameters.items() if name != "random"}
        return defaults | {"visualize_reward": False}

    def resolve_settings(self, overrides: dict[str, Any]) -> dict[str, Any]:
        settings = super().resolve_settings(overrides)
        check_number("time_limit", settings["time_limit"], 0, math.inf)
        return settings | {"visualize_reward": check_flag("visualize_reward", settings["visualize_reward"])}

    def find_task(self) -> tuple[type[MirroredTask], Sequence[str]]:
        return tasks.find_task(self.scenario, self.options.env_specific_kwargs)

    def get_python_env_traits(self) -> Traits:
        return Traits(
            supports_reset_options=False,
            safe_in_caller=not self.options.renders,
            step_cost=40e-6,
            memory_per_env=1_000_000,
        )

    def make_env(self, rank: int) -> ControlEnv:
        settings = dict(self.kwargs)
        if self.options.max_episode_steps:
            settings["time_limit"] = math.inf
        return ControlEnv(self.scenario, settings, self.options.seed + rank)
