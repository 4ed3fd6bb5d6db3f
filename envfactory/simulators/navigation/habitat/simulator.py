"""The Habitat simulator: validates settings, and assigns scenes and GPUs to ranks. It does not import Habitat."""

import ctypes.util
import importlib.util
import os
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from gymnasium import Env

from envfactory.config.options import Options
from envfactory.config.validation import check_int
from envfactory.core.errors import MissingDependency, OptionError
from envfactory.core.traits import Traits
from envfactory.ipc.interpreter import find_interpreter
from envfactory.simulator import Simulator
from envfactory.simulators.navigation.env import DEFAULTS, NavigationEnv, check_settings
from envfactory.simulators.navigation.habitat.env import HabitatEnv
from envfactory.simulators.navigation.habitat.episodes import Scene, find_scenes, get_scene_name
from envfactory.simulators.navigation.point_goal import METRIC_KEYS, POINT_NAV_DEFAULTS
from envfactory.simulators.navigation.scenes import assign_scenes, parse_name_list
from envfactory.utils import launcher
from envfactory.utils.names import format_suggestion, match_scenario

SCENARIOS = ["PointNav"]
SOFTWARE_DEVICE = -1
_MAX_LISTED_SCENES = 20


class Habitat(Simulator):
    defaults = (
        DEFAULTS
        | POINT_NAV_DEFAULTS
        | dict.fromkeys(["scenes_dir", "episodes_file", "val_episodes_file", "gpu_devices"])
    )

    def __init__(self, scenario: str, options: Options) -> None:
        super().__init__(scenario, options)
        self._python = find_interpreter(options.python) if options.python else None
        settings = self.kwargs
        if settings["scenes_dir"] is None or settings["episodes_file"] is None:
            raise OptionError(
                "Habitat_PointNav needs env_specific_kwargs={'scenes_dir': ..., 'episodes_file': ...}. "
                "Indoor_PointNav runs without any files."
            )
        scenes_directory = Path(settings["scenes_dir"]).expanduser().absolute()
        if not scenes_directory.is_dir():
            raise OptionError(f"scenes_dir {scenes_directory} is not a directory.")
        scenes = find_scenes(settings["episodes_file"], scenes_directory)
        if settings["val_episodes_file"] is not None:
            val_scenes = self._select_scenes("val_scenes", find_scenes(settings["val_episodes_file"], scenes_directory))
        elif settings["val_scenes"] is not None:
            val_scenes = self._select_scenes("val_scenes", scenes)
        else:
            val_scenes = []
        self._scenes_by_rank = assign_scenes(self._select_scenes("scenes", scenes), val_scenes, options)

    def traits(self) -> Traits:
        return Traits(
            supports_reset_options=False,
            sensor_names=NavigationEnv.sensor_names,
            default_obs_is_dict=True,
            logged_info=METRIC_KEYS,
            process_per_env=self._python is None,
            memory_per_env=300_000_000,
        )

    @classmethod
    def scenarios(cls) -> list[str]:
        if not all(map(importlib.util.find_spec, ("habitat", "habitat_sim"))):
            raise MissingDependency(
                "Habitat_PointNav needs habitat-sim and habitat-lab 0.3.3, here or in the interpreter that python= "
                "names. Follow the instructions at https://github.com/facebookresearch/habitat-lab#installation, "
                "or use Indoor_PointNav, which needs only pip."
            )
        return SCENARIOS

    def resolve_scenario(self, scenario: str) -> str:
        return match_scenario(scenario, SCENARIOS if self.options.python else self.scenarios(), self.name)

    def resolve_settings(self, overrides: dict[str, Any]) -> dict[str, Any]:
        settings = check_settings(super().resolve_settings(overrides))
        devices = settings["gpu_devices"]
        if devices is not None:
            if not isinstance(devices, Iterable):
                devices = [devices]
            settings["gpu_devices"] = [check_int("Each of gpu_devices", device, SOFTWARE_DEVICE) for device in devices]
        return settings

    def _select_scenes(self, setting_name: str, scenes: dict[str, Scene]) -> list[Scene]:
        """Return the scenes that the setting names or, if it is None, all `scenes`."""
        if self.kwargs[setting_name] is None:
            return list(scenes.values())
        entries = parse_name_list(setting_name, self.kwargs[setting_name])
        names = [entry if entry in scenes else get_scene_name(entry) for entry in entries]
        for name in names:
            if name not in scenes:
                listed_names = list(scenes)[:_MAX_LISTED_SCENES]
                if len(scenes) > _MAX_LISTED_SCENES:
                    listed_names.append("...")
                raise OptionError(
                    f"{setting_name} names {name!r}, which has no episodes.{format_suggestion(name, scenes)} "
                    f"The episodes file has: {', '.join(listed_names)}"
                )
        return [scenes[name] for name in names]

    def select_device(self, rank: int, has_gpu: bool) -> int:
        """Return the CUDA device index for `rank`, or `SOFTWARE_DEVICE`."""
        devices = self.kwargs["gpu_devices"] or [_choose_default_gpu() if has_gpu else SOFTWARE_DEVICE]
        device = devices[rank % len(devices)]
        if device != SOFTWARE_DEVICE and not has_gpu:  # Habitat would terminate the process.
            raise OptionError(
                f"gpu_devices contains {device}, but no NVIDIA GPU with an EGL driver is available. Remove gpu_devices."
            )
        return device

    def make_env(self, rank: int) -> Env:
        device = self.select_device(rank, _has_gpu())
        return HabitatEnv(self._scenes_by_rank[rank], self.kwargs, self.options, rank, device, self._python)


def _choose_default_gpu() -> int:
    """Return the index of the visible GPU that belongs to this process's local rank."""
    visible_devices = os.environ.get("CUDA_VISIBLE_DEVICES")
    gpus = visible_devices.split(",") if visible_devices else list(Path("/dev").glob("nvidia[0-9]*"))
    return launcher.get_local_rank() % max(1, len(gpus))


def _has_gpu() -> bool:
    if os.environ.get("CUDA_VISIBLE_DEVICES", "0").strip() in ("", "-1"):
        return False
    return any(Path("/dev").glob("nvidia[0-9]*")) and bool(ctypes.util.find_library("EGL_nvidia"))
