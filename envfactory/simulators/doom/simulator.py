"""`Doom_`: ViZDoom's built-in scenarios, users' .cfg files, and navigation tasks on generated maps."""

import os
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np

from envfactory.config.options import Options
from envfactory.config.sensors import TASK_ID_SENSOR_NAME, get_canonical_name
from envfactory.config.validation import check_flag, check_int, check_number
from envfactory.core.errors import OptionError
from envfactory.core.traits import Traits
from envfactory.simulator import Simulator
from envfactory.simulators.doom.config import RESOLUTIONS, SCENARIO_DIRECTORY, read_config
from envfactory.simulators.doom.env import IMAGE_SENSORS, DoomEnv, EnvSettings
from envfactory.simulators.doom.layouts import MAX_GOALS, MAX_OBSTACLES
from envfactory.simulators.doom.tasks import ExplorationEnv, GoalEnv, make_task_config
from envfactory.simulators.doom.textures import split_textures
from envfactory.utils.containers import is_sequence
from envfactory.utils.names import normalize_name

SCENARIO_RESOLUTION = (120, 160)
TASK_RESOLUTION = (240, 320)
MAX_BUTTONS = 64
BUILTIN_SCENARIOS = {
    file.title().replace("_", ""): SCENARIO_DIRECTORY / f"{file}.cfg"
    for file in (
        *("basic", "simpler_basic", "rocket_basic", "deadly_corridor", "deathmatch", "defend_the_center"),
        *("defend_the_line", "health_gathering", "health_gathering_supreme", "my_way_home", "predict_position"),
        *("take_cover", "freedoom1", "freedoom2"),
    )
}
TASKS: dict[str, dict[str, int]] = {
    "PointGoal": {"distance_to_goal_thresh": 40},
    "PointGoalWithClutter": {"distance_to_goal_thresh": 40, "n_clutter_objects": 8},
    "MultiGoalWithClutter": {"distance_to_goal_thresh": 55, "n_clutter_objects": 8, "n_goal_objects": 3},
    "NearestGoalWithClutter": {"distance_to_goal_thresh": 55, "n_clutter_objects": 8, "n_goal_objects": 3},
    "Exploration": {},
}
_ALIASES = {"defendcenter": "DefendTheCenter", "defendline": "DefendTheLine"}
_UNSUPPORTED = {
    ("basicaudio", "basicnotifications"): "is solved by sound or text, for which there is no sensor. Use Doom_Basic.",
    ("cig", "multi", "multiduel"): (
        "is a multiplayer game, which is not supported because its engine listens on every network interface. "
        "Doom_Deathmatch is a game against monsters, and PettingZoo_ IDs have several agents."
    ),
    ("doom", "doom2"): "needs the commercial game. Use Doom_Freedoom2, or set doom_game_path in a custom .cfg file.",
    ("oblige",): "comes with no maps. Set doom_scenario_path in a custom .cfg file.",
}


class Doom(Simulator):
    """The simulator for `Doom_` IDs."""

    def __init__(self, scenario: str, options: Options) -> None:
        super().__init__(scenario, options)
        kwargs = self.kwargs
        is_task = self.scenario in TASKS
        self._main_pid = os.getpid()
        self.env_type: type[DoomEnv]
        if is_task:
            task_type = ExplorationEnv if self.scenario == "Exploration" else GoalEnv
            self.env_type = task_type
            config = make_task_config(task_type)
        else:
            self.env_type = DoomEnv
            config = read_config(BUILTIN_SCENARIOS.get(self.scenario, Path(self.scenario)))
            config.select_map(kwargs["map"])
        self.config = config

        self._sensor_names = list(IMAGE_SENSORS)
        if config.make_game().get_available_game_variables():
            self._sensor_names.append("state")
        if is_task:
            self._sensor_names.append("time")
        if self.env_type is GoalEnv:
            self._sensor_names.append("goal")
        requested = {spec.get_type(name) for name, spec in (options.sensors or {}).items()}
        requested.discard(TASK_ID_SENSOR_NAME)  # The pipeline provides it.
        reads_default_obs = not options.sensors or not requested <= set(self._sensor_names) or bool(options.wrappers)
        default_obs = self.env_type.default_obs if is_task else ["rgb"]
        self.sensors_read = requested.union(map(get_canonical_name, default_obs)) if reads_default_obs else requested
        config.resolution = self._select_resolution(reads_default_obs)

        self.textures = None
        if kwargs["randomize_textures"]:
            if not is_task and config.load_editable_wad() is None:
                raise OptionError(f"randomize_textures needs a map in the UDMF format, and {config.map} is not one.")
            self.textures = split_textures(config.game_wad)

    def traits(self) -> Traits:
        return Traits(
            supports_reset_options=False,
            repeats_natively=not self.options.wrappers,  # Wrappers must see every repeated step.
            sensor_names=self._sensor_names,
            default_obs_is_dict=self.scenario in TASKS,
            logged_info=["success"] if self.env_type is GoalEnv else [],
            step_cost=100e-6,
            memory_per_env=16_000_000,
        )

    @classmethod
    def scenarios(cls) -> list[str]:
        return [*BUILTIN_SCENARIOS, *TASKS]

    def resolve_scenario(self, scenario: str) -> str:
        if scenario.lower().endswith(".cfg") or "/" in scenario:
            path = Path(scenario).expanduser().absolute()
            if path.exists() or "/" in scenario or not (SCENARIO_DIRECTORY / scenario).exists():
                return str(path)
        name = re.sub(r"(?i)^vizdoom[_-]?|(env)?(\.\w+)?(-v\d+)?$", "", scenario)
        for names, reason in _UNSUPPORTED.items():
            if normalize_name(name) in names:
                raise OptionError(f"Doom_{scenario} {reason}")
        return super().resolve_scenario(_ALIASES.get(normalize_name(name), name))

    def get_default_settings(self) -> Mapping[str, Any]:
        specific_defaults = TASKS.get(self.scenario, {"map": None})
        return {
            **specific_defaults,
            "randomize_textures": self.scenario in TASKS,
            "resolution": None,
            "max_buttons_pressed": None,
        }

    def resolve_settings(self, overrides: dict[str, Any]) -> dict[str, Any]:
        kwargs = super().resolve_settings(overrides)
        check_flag("randomize_textures", kwargs["randomize_textures"])
        check_int("n_clutter_objects", kwargs.get("n_clutter_objects", 0), 0, MAX_OBSTACLES)
        check_int("n_goal_objects", kwargs.get("n_goal_objects", 1), 1, MAX_GOALS)
        check_number("distance_to_goal_thresh", kwargs.get("distance_to_goal_thresh", 40), 10, 120)
        if kwargs["max_buttons_pressed"] is not None:
            check_int("max_buttons_pressed", kwargs["max_buttons_pressed"], 0, MAX_BUTTONS)
        if not isinstance(kwargs.get("map"), str | None):
            raise TypeError(f"map must be a name such as 'MAP02', not {kwargs['map']!r}.")
        size = kwargs["resolution"]
        if is_sequence(size) or isinstance(size, np.ndarray):
            size = tuple(np.asarray(size, object).ravel().tolist())
            kwargs["resolution"] = size
        if size is not None and not (isinstance(size, tuple) and size in RESOLUTIONS):
            raise OptionError(
                f"resolution must be (height, width), one of {', '.join(map(str, RESOLUTIONS))}. Got {size!r}. "
                "For other sizes, resize a sensor: sensors={'rgb': {'size': (84, 84)}}."
            )
        return kwargs

    def _select_resolution(self, reads_default_obs: bool) -> tuple[int, int]:
        """Return the configured resolution, or else the smallest 4:3 screen from which no sensor is upscaled."""
        size = self.kwargs["resolution"]
        if not size and self.scenario not in BUILTIN_SCENARIOS:
            size = self.config.resolution
        if size:
            return size[0], size[1]
        default_size = TASK_RESOLUTION if self.scenario in TASKS else SCENARIO_RESOLUTION
        specs = (self.options.sensors or {}).items()
        sizes = [spec.size or default_size for name, spec in specs if spec.get_type(name) in IMAGE_SENSORS]
        if reads_default_obs or (not sizes and (self.options.render_mode or self.options.records_video(0))):
            sizes.append(default_size)
        min_height = max((height for height, _ in sizes), default=0)
        min_width = max((width for _, width in sizes), default=0)
        screens = [(height, width) for height, width in RESOLUTIONS if 4 * height == 3 * width]
        for height, width in screens:
            if height >= min_height and width >= min_width:
                return height, width
        return screens[-1]

    def make_env(self, rank: int) -> DoomEnv:
        options = self.options
        kwargs = self.kwargs
        textures = self.textures[options.is_validation(rank)] if self.textures else None
        settings = EnvSettings(
            self.config,
            self.sensors_read,
            use_scenario_timeout=not options.max_episode_steps,
            tics_per_step=options.repeat if self.traits().repeats_natively else 1,
            video_enabled=options.records_video(rank),
            textures=textures,
            max_buttons_pressed=kwargs["max_buttons_pressed"],
            in_main_process=os.getpid() == self._main_pid,
        )
        if self.env_type is not GoalEnv:
            return self.env_type(settings)
        return GoalEnv(
            settings,
            goal_count=kwargs.get("n_goal_objects", 1),
            obstacle_count=kwargs.get("n_clutter_objects", 0),
            threshold=kwargs["distance_to_goal_thresh"],
            nearest_only=self.scenario == "NearestGoalWithClutter",
        )
