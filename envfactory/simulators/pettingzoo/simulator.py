"""`PettingZoo_`: the envs in PettingZoo's registries, and those of any module with `parallel_env` or `env`."""

import contextlib
import importlib
import importlib.util
import inspect
import pkgutil
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any

import pettingzoo
from gymnasium import Env

from envfactory.config.options import Options
from envfactory.core.errors import MissingDependency, OptionError
from envfactory.core.traits import Traits
from envfactory.simulator import Simulator
from envfactory.simulators.pettingzoo.conversion import convert_pettingzoo_env, is_pettingzoo_env
from envfactory.utils.names import check_keys, match_scenario, normalize_name
from envfactory.utils.trees import deep_copy_value

_STEP_COSTS = {"mpe2": 150e-6, "classic": 100e-6}
"""The seconds per step of the families that are safe to run in the main process."""
_ROM_SETTING = "auto_rom_install_path"


class PettingZoo(Simulator):
    """A scenario is `family.name_vN`. An env that has a parallel version runs as that, and any other is turn-based."""

    def __init__(self, scenario: str, options: Options) -> None:
        self._spec: Any = None
        """The registered env, or None for a module."""
        super().__init__(scenario, options)
        self._family = self.scenario.partition(".")[0]

    @classmethod
    def scenarios(cls) -> list[str]:
        return list(_get_specs())

    def resolve_scenario(self, scenario: str) -> str:
        specs = _get_specs()
        scenario = scenario.removeprefix("pettingzoo.")
        short_names = [name for name in specs if normalize_name(name.partition(".")[2]) == normalize_name(scenario)]
        try:
            name = short_names[0] if len(short_names) == 1 else match_scenario(scenario, specs, self.name)
        except OptionError:
            if not _is_env_module(scenario):
                raise
            return scenario
        self._spec = specs[name]
        return name

    def _load_creator(self) -> Callable[..., Any]:
        try:
            if self._spec is None:
                module = importlib.import_module(self.scenario)
                return getattr(module, "parallel_env", None) or module.env
            entry_point = self._spec.entry_point
            return pkgutil.resolve_name(entry_point) if isinstance(entry_point, str) else entry_point
        except ImportError as error:
            family = self.scenario.partition(".")[0]
            hint = f" Run: pip install 'pettingzoo[{family}]'" if self._spec else ""
            raise MissingDependency(f"Cannot load {self.options.env_id}: {error}.{hint}") from error

    def _find_parameters(self) -> dict[str, Any] | None:
        """Return the settings of a built-in env with their defaults, or None if they are not known."""
        creator = self._load_creator()
        if self._spec is None:
            return None
        module_name = str(self._spec.entry_point).partition(":")[0]
        if self.scenario.startswith("mpe2."):
            module_name = self.scenario
        raw_env = getattr(sys.modules.get(module_name), "raw_env", creator)
        parameters = inspect.signature(raw_env).parameters.values()
        if any(parameter.kind is parameter.VAR_KEYWORD for parameter in parameters):
            return None
        return {parameter.name: parameter.default for parameter in parameters if parameter.name != "render_mode"}

    def get_default_settings(self) -> dict[str, Any]:
        return self._find_parameters() or {}

    def resolve_settings(self, settings: dict[str, Any]) -> dict[str, Any]:
        if "render_mode" in settings:
            raise OptionError("Pass render_mode as an argument of vectorized(), not in env_specific_kwargs.")
        parameters = self._find_parameters()
        if parameters is not None:
            check_keys(settings, parameters, f"env_specific_kwargs of {self.options.env_id}")
        return settings

    def traits(self) -> Traits:
        if self._family not in _STEP_COSTS:
            return Traits()
        return Traits(safe_in_caller=not self.options.renders, step_cost=_STEP_COSTS[self._family])

    def make_env(self, rank: int) -> Env:
        creator = self._load_creator()
        kwargs = deep_copy_value((self._spec.kwargs if self._spec else {}) | self.kwargs)
        if self._spec and self._spec.max_cycles is not None:
            kwargs.setdefault("max_cycles", self._spec.max_cycles)
        if self._spec and (self.options.renders or self.options.records_video(rank)):
            kwargs["render_mode"] = "rgb_array"
        if self._family == "atari" and _ROM_SETTING not in kwargs:
            kwargs[_ROM_SETTING] = _find_rom_directory()
        env = creator(**kwargs)
        if not is_pettingzoo_env(env):
            raise OptionError(f"{self.scenario} must create a ParallelEnv or an AECEnv, not {env!r}.")
        return convert_pettingzoo_env(env, self.options)


def _get_specs() -> dict[str, Any]:
    """Return the spec of each scenario. MPE's family is the name of its package."""
    with contextlib.suppress(ImportError):
        importlib.import_module("mpe2")  # Registers its envs.
    specs = {}
    for spec in (*pettingzoo.aec_registry.values(), *pettingzoo.parallel_registry.values()):
        family = "mpe2" if spec.namespace == "mpe" else spec.namespace
        name = spec.name if spec.version is None else f"{spec.name}_v{spec.version}"
        specs[f"{family}.{name}" if family else name] = spec
    return specs


def _is_env_module(name: str) -> bool:
    try:
        if importlib.util.find_spec(name) is None:
            return False
    except (ImportError, ValueError):
        return False
    module = importlib.import_module(name)
    return any(callable(getattr(module, creator_name, None)) for creator_name in ("parallel_env", "env"))


def _find_rom_directory() -> str | None:
    """Return the directory of ale-py's ROMs, since multi-agent-ale-py has none, or None without ale-py."""
    spec = importlib.util.find_spec("ale_py")
    return str(Path(spec.origin).parent / "roms") if spec and spec.origin else None
