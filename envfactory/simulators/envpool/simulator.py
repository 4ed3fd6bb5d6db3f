"""`Envpool_`: any envpool task, with envpool's defaults. `Mujoco_`: envpool's versions of Gymnasium's MuJoCo tasks."""

import contextlib
import math
import os
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
from gymnasium.vector import AutoresetMode

from envfactory.config.options import Options
from envfactory.config.validation import check_int
from envfactory.core.batch import Batch
from envfactory.core.errors import OptionError
from envfactory.core.traits import Traits
from envfactory.ipc.child import WorkerError
from envfactory.ipc.helper_process import HelperProcess
from envfactory.simulator import Simulator
from envfactory.simulators.atari.pool import AtariPool
from envfactory.simulators.atari.rules import TALL_SCREEN_ROMS
from envfactory.simulators.doom.launcher import get_launcher
from envfactory.simulators.envpool.families import get_family
from envfactory.simulators.envpool.mujoco_pool import MujocoPool
from envfactory.simulators.envpool.multi_player import MultiPlayerPool, SimultaneousPool, TurnBasedPool
from envfactory.simulators.envpool.pool import PoolBatch
from envfactory.simulators.envpool.private import envpool, get_default_settings, get_registration
from envfactory.utils.names import normalize_name

RESERVED_SETTINGS = {
    "num_envs",
    "batch_size",
    "num_threads",
    "seed",
    "env_seed",
    "max_episode_steps",
    "max_num_players",
}
RENDER_DEFAULTS = {"from_pixels": False, "render_width": 0, "render_height": 0, "render_camera_id": -1}
POSITIVE_INT_SETTINGS = (
    "frame_skip",
    "frame_stack",
    "stack_num",
    "img_height",
    "img_width",
    "render_width",
    "render_height",
)
"""Settings with which envpool crashes or hangs unless they are positive."""
VALIDATED_SETTINGS = {*POSITIVE_INT_SETTINGS, "noop_max", "render_camera_id"}
PROBE_TIMEOUT = 60
PROBE_STEPS = 200


class PoolSimulator(Simulator):
    """The base class of the simulators that run on envpool."""

    def select_atari_simulator(self, rom: str, defaults: dict[str, Any]) -> Simulator:
        """Return `self` or, if envpool would crop the screen of `rom`, an ale-py simulator with these `defaults`."""
        if rom not in TALL_SCREEN_ROMS:
            return self
        # Imported here because it loads ale-py and OpenCV, which other tasks do not need.
        from envfactory.simulators.atari.ale import TallScreenAtari

        return TallScreenAtari(self, rom, defaults)


class Envpool(PoolSimulator):
    """The simulator for `Envpool_` IDs."""

    @classmethod
    def create_for_task(cls, scenario: str, options: Options) -> Simulator:
        simulator = cls(scenario, options)
        if get_registration(simulator.scenario).family != "atari":
            return simulator
        return simulator.select_atari_simulator(
            simulator.kwargs["task"], {"episodic_life": False, "reward_clip": False}
        )

    def __init__(self, scenario: str, options: Options) -> None:
        super().__init__(scenario, options)
        overrides = options.env_specific_kwargs
        family = get_family(self.scenario)
        self._check_values(overrides)
        self._config = {**overrides, **family.fixed_settings, **self._resolve_paths(overrides)}
        if "n_agents" in overrides:  # MarlGrid does not derive its number of players from this setting.
            self._config["max_num_players"] = check_int("n_agents", overrides["n_agents"], 1)
        unvalidated = {
            key: value
            for key, value in overrides.items()
            if key not in VALIDATED_SETTINGS and not isinstance(value, float | bool)
        }
        if unvalidated:
            _probe_in_subprocess(self.scenario, self._config, unvalidated)
        try:
            settings = envpool.make_spec(self.scenario, **self._config).config._asdict()
        except TypeError:
            raise TypeError(
                f"A value in env_specific_kwargs has the wrong type for {self.scenario}: {overrides}"
            ) from None
        family.make_limit(settings, self.options.step_limit)  # Raises if the task does not support this limit.

    def _check_values(self, overrides: dict[str, Any]) -> None:
        family = get_family(self.scenario)
        for name in overrides.keys() & POSITIVE_INT_SETTINGS:
            check_int(name, overrides[name], 1, 4096)
        check_int("noop_max", overrides.get("noop_max", 0))
        for name, value in family.fixed_settings.items():
            if overrides.get(name, value) != value:
                raise OptionError(f"{name}={overrides[name]!r} is not supported for {self.scenario}. Remove it.")
        if overrides.get("render_camera_id", -1) != -1 and not family.is_mujoco:
            raise OptionError(f"{self.scenario} has no cameras. Remove render_camera_id.")
        if self.scenario.startswith("FrozenLake") and self.kwargs["size"] not in (4, 8):
            # With other sizes envpool silently reads beyond the map.
            raise OptionError(f"size must be 4 or 8 for FrozenLake, not {self.kwargs['size']!r}.")
        if self.kwargs.get("cfg_path") == "":
            raise OptionError(f"{self.scenario} needs a cfg_path in env_specific_kwargs.")

    def _resolve_paths(self, overrides: dict[str, Any]) -> dict[str, str]:
        """Make the user's paths absolute: envpool searches its own directories, and Doom runs in a temporary one."""
        paths = {}
        for name, builtin_directory in {"base_path": None, **get_family(self.scenario).path_settings}.items():
            if not overrides.get(name):
                continue
            if not isinstance(overrides[name], str | os.PathLike):
                raise TypeError(f"{name} in env_specific_kwargs has the wrong type: {overrides[name]!r} is not a path.")
            path = os.fspath(overrides[name])
            # As in Gymnasium, a path without such a prefix may name a built-in file.
            if builtin_directory is not None and not path.startswith((".", "/", "~")):
                builtin_path = Path(self.kwargs["base_path"], builtin_directory, path)
                if builtin_path.exists() or Path(f"{builtin_path}.wad").exists():
                    paths[name] = path
                    continue
            paths[name] = os.path.realpath(os.path.expanduser(path))
            if not os.path.exists(paths[name]):
                raise OptionError(f"{name} in env_specific_kwargs names {paths[name]}, which does not exist.")
        return paths

    def traits(self) -> Traits:
        family = get_family(self.scenario)
        is_multi_player = issubclass(_get_batch_type(self.scenario, self._config), MultiPlayerPool)
        return Traits(
            has_own_threads=True,
            has_python_envs=False,
            has_per_env_seed=False,
            has_fields=False,
            supports_reset_options=False,
            steps_in_background=True,
            route="batched, on envpool",
            per_env_id="a PettingZoo_ ID" if is_multi_player else Traits.per_env_id,
            logged_info=family.logged_info,
            needs_worker=family.needs_worker,
            memory_per_env=family.memory_per_env,
        )

    @classmethod
    def scenarios(cls) -> list[str]:
        return envpool.list_all_envs()

    def resolve_scenario(self, scenario: str) -> str:
        versions = [
            task for task in self.scenarios() if normalize_name(task.rpartition("-v")[0]) == normalize_name(scenario)
        ]
        if versions and scenario not in self.scenarios():
            return max(versions, key=lambda task: int(task.rpartition("-v")[2]))
        return super().resolve_scenario(scenario)

    def get_default_settings(self) -> Mapping[str, Any]:
        config = get_default_settings(self.scenario)
        return RENDER_DEFAULTS | {
            key: config[key] for key in config if key not in {*RESERVED_SETTINGS, "gym_reset_return_info"}
        }

    def make_batch(self, ranks: range, seeds: Sequence[int], threads: int) -> Batch:
        family = get_family(self.scenario)
        config = self._config
        if family.renders_in_python and self.options.renders:
            config = config | {"render_mode": "rgb_array"}
        if not self.options.num_workers:
            threads = min(threads, math.ceil(len(ranks) / family.envs_per_thread))
        batch_type = _get_batch_type(self.scenario, config)
        arguments = (self.scenario, config, seeds, threads, self.options.step_limit)
        if issubclass(batch_type, MultiPlayerPool):
            return batch_type(*arguments, prefers_full_steps=self.options.autoreset_mode is AutoresetMode.NEXT_STEP)
        return batch_type(*arguments)


class Mujoco(Envpool):
    """The simulator for `Mujoco_` IDs."""

    @classmethod
    def scenarios(cls) -> list[str]:
        return [task for task in super().scenarios() if get_registration(task).family == "mujoco.gym"]

    def traits(self) -> Traits:
        return replace(super().traits(), sensor_names=("rgb", "state"), per_env_id=f"Gym_{self.scenario}")


class DoomPool(PoolBatch):
    """Starts its engines through `Launcher`, which removes their processes and files."""

    def __init__(self, task: str, config: dict[str, Any], *args: Any) -> None:
        settings = get_default_settings(task) | config
        self._launcher = get_launcher(os.path.join(settings["base_path"], settings["vzd_path"]))
        super().__init__(task, config | {"vzd_path": self._launcher.path}, *args)


def _get_batch_type(task: str, config: dict[str, Any]) -> type[PoolBatch]:
    if (get_default_settings(task) | config)["max_num_players"] > 1:
        return TurnBasedPool if get_registration(task).family == "pgx" else SimultaneousPool
    batch_types: dict[str, type[PoolBatch]] = {"atari": AtariPool, "vizdoom": DoomPool}
    return batch_types.get(get_registration(task).family, MujocoPool if get_family(task).is_mujoco else PoolBatch)


def _probe_in_subprocess(task: str, config: dict[str, Any], unvalidated: dict[str, Any]) -> None:
    """Run `task` in a subprocess first, since envpool crashes or hangs on many invalid sizes and names."""
    with contextlib.closing(HelperProcess(SettingsProbe)) as probe:
        try:
            probe.call("close", timeout=600)  # Waits for the imports, which do not count toward PROBE_TIMEOUT.
            probe.call("run_steps", (task, config), PROBE_TIMEOUT, by_value=True)
        except WorkerError as error:
            raise OptionError(
                f"{task} cannot run with {unvalidated} in env_specific_kwargs. A test run {error}"
            ) from None


class SettingsProbe:
    """Runs in the subprocess of `_probe_in_subprocess`."""

    def run_steps(self, task: str, config: dict[str, Any]) -> None:
        batch = _get_batch_type(task, config)(task, config, [0], 1, None)
        rows = np.zeros(1, np.intp)
        batch.reset(rows, None, None)
        batch.action_space.seed(0)
        for _ in range(PROBE_STEPS):
            step = batch.advance(rows, np.array([batch.action_space.sample()]))
            if step.get_episode_over().any():
                batch.reset(rows, None, None)
        batch.close()

    def close(self) -> None:
        pass
