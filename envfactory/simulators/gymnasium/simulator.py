"""`Gym_`: any Gymnasium env, by ID or from a function."""

import contextlib
import dataclasses
import importlib
import inspect
from collections.abc import Callable, Sequence
from typing import Any

import gymnasium
from gymnasium.envs import registration
from gymnasium.envs.registration import EnvSpec

from envfactory.config.options import Options
from envfactory.core.errors import MissingDependency, OptionError, require_module
from envfactory.core.traits import Traits
from envfactory.simulator import Simulator
from envfactory.simulators.fallback.mirrored_task import MirroredTask
from envfactory.simulators.fallback.simulator import BatchingSimulator
from envfactory.simulators.gymnasium import tasks
from envfactory.simulators.gymnasium.registry_copy import RegistryCopy
from envfactory.simulators.gymnasium.rendering import RenderableEnvBuilder
from envfactory.simulators.gymnasium.time_limits import replace_time_limit
from envfactory.simulators.pettingzoo.conversion import convert_pettingzoo_env, is_pettingzoo_env
from envfactory.utils.names import check_keys, match_scenario, normalize_name
from envfactory.utils.trees import deep_copy_value

STEP_COSTS = {"classic_control": 6e-6, "toy_text": 6e-6, "box2d": 60e-6, "mujoco": 40e-6}
"""The seconds per step of Gymnasium's built-in families, which are safe to run in the main process."""


class Gym(BatchingSimulator):
    @classmethod
    def create_for_task(cls, scenario: Any, options: Options) -> Simulator:
        if isinstance(scenario, str):
            spec = _find_spec(scenario)
            if str(spec.entry_point).startswith("ale_py."):
                from envfactory.simulators.atari.ale import AleAtari

                return AleAtari(spec, options)
            if spec.entry_point is None:
                from envfactory.simulators.vector_env.simulator import VectorEnvSimulator

                return VectorEnvSimulator(spec, options)
        return cls(scenario, options).select_route()

    def __init__(self, scenario: str | Callable[..., gymnasium.Env], options: Options) -> None:
        self._spec: EnvSpec | None = None
        self._family: str | None = None
        if isinstance(scenario, str):
            self._spec = _find_spec(scenario)
            self._creator = _load_creator(self._spec)
            self._family = _get_family(self._spec)
        else:
            self._creator = scenario
        self._is_builtin = self._family in STEP_COSTS
        super().__init__(self._spec.id if self._spec else options.env_id, options)
        self._registry = None if self._is_builtin else RegistryCopy()

    def find_task(self) -> tuple[type[MirroredTask], Sequence[str]]:
        return tasks.find_task(self._spec, self.kwargs)

    def get_python_env_traits(self) -> Traits:
        if self._family not in STEP_COSTS:
            return Traits(spec=self._spec)
        return Traits(
            spec=self._spec,
            sensor_names=("rgb", "depth", "segmentation", "state") if self._family == "mujoco" else ("rgb",),
            safe_in_caller=not self.options.renders,
            step_cost=STEP_COSTS[self._family],
            memory_per_env=500_000 if self._family == "mujoco" else 3000,
        )

    @classmethod
    def scenarios(cls) -> list[str]:
        with contextlib.suppress(ImportError):
            importlib.import_module("ale_py")  # Registers the Atari IDs.
        return list(gymnasium.registry)

    def resolve_scenario(self, scenario: str) -> str:
        return scenario

    def get_default_settings(self) -> dict[str, Any]:
        defaults = _get_keyword_defaults(self._creator, self._is_builtin) or {}
        if self._spec:
            defaults |= self._spec.kwargs
        defaults.pop("render_mode", None)
        return defaults

    def resolve_settings(self, overrides: dict[str, Any]) -> dict[str, Any]:
        for name in ("render_mode", "max_episode_steps"):
            if name in overrides and self._spec:
                raise OptionError(f"Pass {name} as an argument of vectorized(), not in env_specific_kwargs.")
        defaults = _get_keyword_defaults(self._creator, self._is_builtin)
        if defaults is not None:
            check_keys(overrides, defaults, f"env_specific_kwargs of {self.scenario}")
        return overrides

    def make_env(self, rank: int) -> gymnasium.Env:
        if self._registry:
            self._registry.install()
        builder = RenderableEnvBuilder(self.options, self._creator, self._spec is not None, self._family)
        return builder.build_env(self._make_base_env, deep_copy_value(self.kwargs), rank)

    def _make_base_env(self, /, **kwargs: Any) -> gymnasium.Env:
        if self._spec:
            spec = dataclasses.replace(self._spec, order_enforce=False)
            if str(spec.entry_point).startswith("__main__:"):  # A worker process cannot import that module.
                spec.entry_point = self._creator
            env = gymnasium.make(spec, disable_env_checker=True, **kwargs)
        else:
            env = self._creator(**kwargs)
        if is_pettingzoo_env(env):
            return convert_pettingzoo_env(env, self.options)
        if not isinstance(env, gymnasium.Env):
            raise OptionError(f"{self.scenario} must return a gymnasium.Env or a PettingZoo env, not {env!r}.")
        return replace_time_limit(env, self.options)


def _find_spec(scenario: str) -> EnvSpec:
    """Return the spec of `ID` or `module:ID`. An ID without a version selects the latest one."""
    module_name, _, name = scenario.rpartition(":")
    if module_name:
        try:
            importlib.import_module(module_name)
        except ModuleNotFoundError as error:
            raise MissingDependency(f"Cannot import {module_name}, which should register {name}: {error}") from error
    if name in gymnasium.registry:
        return gymnasium.registry[name]
    normalized_name = normalize_name(name)
    if normalized_name.startswith("ale") or "noframeskip" in normalized_name:
        require_module("ale_py", "atari")
    registered_ids = Gym.scenarios()
    versions = [
        spec for spec in gymnasium.registry.values() if normalize_name(spec.id.rpartition("-v")[0]) == normalized_name
    ]
    if len({(spec.namespace, spec.name) for spec in versions}) == 1:
        return max(versions, key=lambda spec: spec.version or 0)
    try:
        return gymnasium.registry[match_scenario(name, registered_ids, "Gym")]
    except OptionError as error:
        hint = "Write 'module:ID' if a package registers it, and 'simulator_scenario' for another simulator."
        raise OptionError(f"{error} {hint}") from None


def _get_family(spec: EnvSpec) -> str | None:
    """Return the package under `gymnasium.envs` that contains the entry point, if any."""
    if not isinstance(spec.entry_point, str) or not spec.entry_point.startswith("gymnasium.envs."):
        return None
    module_name = spec.entry_point.partition(":")[0]
    return module_name.split(".")[2]


def _load_creator(spec: EnvSpec) -> Any:
    if not isinstance(spec.entry_point, str):
        return spec.entry_point
    if _get_family(spec) == "mujoco":
        require_module("mujoco", "mujoco")
    try:
        return registration.load_env_creator(spec.entry_point)
    except (ImportError, gymnasium.error.DependencyNotInstalled) as error:
        raise MissingDependency(f"Cannot load {spec.id}: {error}") from error


def _get_keyword_defaults(creator: Any, include_bases: bool) -> dict[str, Any] | None:
    """Return the keyword parameters of `creator` with their defaults, or None if it accepts arbitrary keywords.

    With `include_bases`, the `**kwargs` of a class are assumed to be passed to its base class.
    """
    callables = creator.__mro__ if include_bases and isinstance(creator, type) else [creator]
    defaults: dict[str, Any] = {}
    for function in callables:
        parameters = inspect.signature(function).parameters.values()
        for parameter in parameters:
            if parameter.kind in (parameter.POSITIONAL_OR_KEYWORD, parameter.KEYWORD_ONLY):
                defaults.setdefault(parameter.name, parameter.default)
        if all(parameter.kind is not parameter.VAR_KEYWORD for parameter in parameters):
            return defaults
    return None
