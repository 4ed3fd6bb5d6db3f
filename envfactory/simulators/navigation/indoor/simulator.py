"""The Indoor simulator: validates settings and assigns scenes to ranks."""

from collections.abc import Mapping
from numbers import Integral
from typing import Any

import numpy as np

from envfactory.config.options import Options
from envfactory.config.validation import check_int, check_number
from envfactory.core.errors import OptionError
from envfactory.core.traits import Traits
from envfactory.simulator import Simulator
from envfactory.simulators.navigation.env import DEFAULTS, check_settings
from envfactory.simulators.navigation.indoor.buildings import GeneratedScene, Scene, find_scene_files
from envfactory.simulators.navigation.indoor.tasks import TASKS, IndoorEnv, uses_camera
from envfactory.simulators.navigation.scenes import assign_scenes, parse_name_list
from envfactory.simulators.navigation.starts import read_starts_by_scene
from envfactory.utils.containers import is_sequence

DEFAULT_SCENE_COUNTS = {"scenes": 1000, "val_scenes": 100}
"""By setting: the number of generated floor plans."""


class Indoor(Simulator):
    def __init__(self, scenario: str, options: Options) -> None:
        super().__init__(scenario, options)
        scenes = self._list_scenes("scenes")
        val_scenes = self._list_scenes("val_scenes")
        self._all_scenes = scenes + val_scenes
        self._scenes_by_rank = assign_scenes(scenes, val_scenes, options)
        scene_names = [scene.name for scene in self._all_scenes]
        self._starts_by_scene = read_starts_by_scene(self.kwargs["start_locations_file"], scene_names)

    def traits(self) -> Traits:
        task_class = TASKS[self.scenario]
        return Traits(
            supports_reset_options=False,
            sensor_names=task_class.sensor_names,
            default_obs_is_dict=True,
            logged_info=task_class.logged_info,
            memory_per_env=20_000_000,
        )

    @classmethod
    def scenarios(cls) -> list[str]:
        return list(TASKS)

    def get_default_settings(self) -> Mapping[str, Any]:
        indoor_defaults = {"start_locations_file": None, "collision_penalty": 0.0, "up_axis": None}
        return DEFAULTS | indoor_defaults | TASKS[self.scenario].defaults

    def resolve_settings(self, overrides: dict[str, Any]) -> dict[str, Any]:
        settings = check_settings(super().resolve_settings(overrides))
        if settings["up_axis"] not in (None, "y", "z", "Y", "Z"):
            raise OptionError(f"up_axis must be 'y' or 'z', not {settings['up_axis']!r}.")
        if "goal_distance" in settings:
            settings["goal_distance"] = _check_goal_distance(settings["goal_distance"], settings["success_distance"])
        return settings

    def _list_scenes(self, setting_name: str) -> list[Scene]:
        value = self.kwargs[setting_name]
        if value is None and not isinstance(self.kwargs["scenes"], Integral | None):
            return []  # Validation in generated rooms would not measure performance in the user's scenes.
        if isinstance(value, Integral | None):
            count = DEFAULT_SCENE_COUNTS[setting_name] if value is None else check_int(setting_name, value, 0, 10**6)
            return [GeneratedScene(index, held_out=setting_name == "val_scenes") for index in range(count)]
        needs_textures = uses_camera(self.options, "rgb") and not self.kwargs["blind"]
        paths = parse_name_list(setting_name, value)
        return [scene for path in paths for scene in find_scene_files(path, self.kwargs["up_axis"], needs_textures)]

    def make_env(self, rank: int) -> IndoorEnv:
        task_class = TASKS[self.scenario]
        scenes = self._scenes_by_rank[rank]
        return task_class(scenes, self._all_scenes, self._starts_by_scene, self.kwargs, self.options)


def _check_goal_distance(limits: Any, success_distance: float) -> tuple[float, ...]:
    """Return the `goal_distance` setting as a tuple (minimum, maximum)."""
    if isinstance(limits, np.ndarray):
        limits = limits.tolist()
    if not is_sequence(limits) or len(limits) != 2:
        raise TypeError(f"goal_distance must be (minimum, maximum) in metres, not {limits!r}.")
    if check_number("goal_distance", limits[0], 0, 1e6) <= success_distance:
        raise OptionError(f"The minimum of goal_distance={limits} must exceed success_distance={success_distance}.")
    check_number("The maximum of goal_distance", limits[1], limits[0] + 0.1, float("inf"))
    return tuple(limits)
