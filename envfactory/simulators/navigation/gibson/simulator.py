"""The Gibson simulator: validates settings, and assigns scenes and starts to ranks."""

import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from gymnasium import Env

from envfactory.config.options import Options
from envfactory.core.errors import MissingDependency, OptionError
from envfactory.core.traits import Traits
from envfactory.ipc.interpreter import find_interpreter
from envfactory.simulator import Simulator
from envfactory.simulators.navigation.env import DEFAULTS, NavigationEnv, check_settings
from envfactory.simulators.navigation.gibson.config import read_config
from envfactory.simulators.navigation.gibson.env import EpisodeSpec, GibsonEnv, Scene
from envfactory.simulators.navigation.scenes import assign_scenes, check_file, parse_name_list
from envfactory.simulators.navigation.starts import StartLocations, read_starts_by_scene
from envfactory.utils.names import normalize_name

PHYSICS_MESH_NAME = "mesh_z_up.obj"
RENDER_MESH_NAME = "mesh.obj"
_INDOOR_TASKS_BY_KEYWORD = {"findob": "FindObject", "explor": "Explore"}
"""Gibson tasks that only Indoor implements, by a substring of their normalized names."""


class BaseHuskySimulator(Simulator):
    """The scenario and the settings that `Gibson` and `DummyGibson` share."""

    defaults = (
        DEFAULTS
        | dict.fromkeys(["gibson_config", "assets_dir", "start_locations_file", "val_start_locations_file"])
        | {"target_dim": None, "blank_sensor": False, "success_distance": 0.5}
    )
    route = Traits.route
    memory_per_env = 0

    @classmethod
    def scenarios(cls) -> list[str]:
        return ["HuskyNavigate"]

    def resolve_scenario(self, scenario: str) -> str:
        name = normalize_name(scenario)
        for keyword, task in _INDOOR_TASKS_BY_KEYWORD.items():
            if keyword in name:
                raise OptionError(f"{self.name} has only HuskyNavigate. Indoor_{task} runs on Gibson's scene files.")
        return super().resolve_scenario(name.removesuffix("env"))  # Gibson's class is named HuskyNavigateEnv.

    def resolve_settings(self, overrides: dict[str, Any]) -> dict[str, Any]:
        settings = check_settings(super().resolve_settings(overrides))
        return settings | {"gibson_config": read_config(settings["gibson_config"])}

    def traits(self) -> Traits:
        return Traits(
            supports_reset_options=False,
            route=self.route,
            sensor_names=(*NavigationEnv.sensor_names, "state"),
            default_obs_is_dict=True,
            logged_info=("success",),
            memory_per_env=self.memory_per_env,
        )


class Gibson(BaseHuskySimulator):
    memory_per_env = 300_000_000

    def __init__(self, scenario: str, options: Options) -> None:
        super().__init__(scenario, options)
        if options.python is None:
            raise MissingDependency(
                "Gibson needs Python 3.10 or older. In a clone of envfactory, run scripts/install_gibson, and pass the "
                "directory that it creates as python=. DummyGibson_ and Indoor_ need no other interpreter."
            )
        self._python = find_interpreter(options.python)
        self.route = f"one env per rank, each with an engine in {self._python}"
        if self.kwargs["assets_dir"] is not None:
            self.kwargs["assets_dir"] = Path(self.kwargs["assets_dir"]).expanduser().absolute()
        self._scenes_by_rank = self._assign_scenes()

    def _assign_scenes(self) -> dict[int, list[Scene]]:
        """Return each rank's scenes. Validation uses held-out scenes or, if there are none, held-out starts."""
        settings = self.kwargs
        scene_setting = settings["scenes"] or settings["gibson_config"].get("model_id")
        directories = self._find_scene_directories("scenes", scene_setting)
        if not directories:
            raise OptionError(
                "Gibson needs a scene: set `scenes` in env_specific_kwargs, or model_id in gibson_config. "
                "DummyGibson_ and Indoor_ run without any files."
            )
        held_out_directories = self._find_scene_directories("val_scenes", settings["val_scenes"])
        scene_names = [directory.name for directory in directories + held_out_directories]
        starts = read_starts_by_scene(settings["start_locations_file"], scene_names, with_goals=True)
        val_starts = read_starts_by_scene(settings["val_start_locations_file"], scene_names, with_goals=True)
        if self.options.num_val_processes and not (held_out_directories or val_starts):
            raise OptionError("Validation envs need `val_scenes` or `val_start_locations_file` in env_specific_kwargs.")

        if held_out_directories:
            val_directories = held_out_directories
            held_out_starts = {}
        else:
            val_directories = [directory for directory in directories if directory.name in val_starts]
            held_out_starts = val_starts
        assignments = assign_scenes(directories, val_directories, self.options, allow_overlap=not held_out_directories)
        train_scenes = {
            directory: self._make_scene(directory, starts, held_out_starts)
            for directory in directories
            if directory not in held_out_directories
        }
        val_scenes = {directory: self._make_scene(directory, starts | val_starts, {}) for directory in val_directories}
        scenes_by_rank = {}
        for rank, rank_directories in assignments.items():
            scenes = val_scenes if self.options.is_validation(rank) else train_scenes
            scenes_by_rank[rank] = [scenes[directory] for directory in rank_directories]
        return scenes_by_rank

    def _find_scene_directories(self, setting_name: str, value: Any) -> list[Path]:
        """Resolve each entry of `value`: a scene directory, a parent of some, or a name in `assets_dir/dataset`."""
        if value is None:
            return []
        directories = []
        for name in parse_name_list(setting_name, value):
            candidates = [Path(os.path.abspath(Path(name).expanduser()))]
            if self.kwargs["assets_dir"]:
                candidates.append(self.kwargs["assets_dir"] / "dataset" / name)
            path = next(filter(Path.is_dir, candidates), None)
            if path is None:
                raise OptionError(
                    f"There is no scene directory at {' or '.join(map(str, candidates))}. Check `{setting_name}`."
                )
            scene_subdirectories = sorted(mesh.parent for mesh in path.glob(f"*/{PHYSICS_MESH_NAME}"))
            directories += scene_subdirectories or [path]
        for directory in directories:
            for mesh_name in (PHYSICS_MESH_NAME, RENDER_MESH_NAME):
                check_file("Gibson mesh", directory / mesh_name)
        return directories

    def _make_scene(
        self, directory: Path, starts: Mapping[str, StartLocations], held_out_starts: Mapping[str, StartLocations]
    ) -> Scene:
        """Return the scene with the episodes of `starts`, except those whose x and y are in `held_out_starts`."""
        episodes = self._list_episodes(directory, starts.get(directory.name))
        if directory.name in held_out_starts:
            held_out_episodes = self._list_episodes(directory, held_out_starts[directory.name])
            held_out_points = {tuple(episode.start[:2]) for episode in held_out_episodes}
            episodes = [episode for episode in episodes if tuple(episode.start[:2]) not in held_out_points]
            if not episodes:
                raise OptionError(f"No start is left for training in {directory}: all are in val_start_locations_file.")
        return Scene(directory, episodes)

    def _list_episodes(self, directory: Path, locations: StartLocations | None) -> list[EpisodeSpec]:
        """Return one episode per row of `locations` or, if it is None, the one episode of `gibson_config`."""
        config = self.kwargs["gibson_config"]
        default_goal = config.get("target_pos")
        if locations is None:
            episodes = [EpisodeSpec("initial_pos of gibson_config", config.get("initial_pos"), default_goal)]
        else:
            episodes = [
                EpisodeSpec(f"{locations.path}, line {line}", start, locations.goals_by_line.get(line, default_goal))
                for line, start in locations.starts_by_line.items()
            ]
        if any(episode.start is None or episode.goal is None for episode in episodes):
            raise OptionError(
                f"{directory} needs starts and goals. Set a start_locations_file with the columns x, y, goal_x and "
                "goal_y, or initial_pos and target_pos in gibson_config."
            )
        return episodes

    def make_env(self, rank: int) -> Env:
        return GibsonEnv(self._python, self._scenes_by_rank[rank], self.kwargs, self.options)
