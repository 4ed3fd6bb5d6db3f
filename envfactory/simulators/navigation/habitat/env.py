"""The env of Habitat_PointNav."""

import math
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import cv2
import numpy as np

from envfactory.config.options import Options
from envfactory.core.errors import OptionError
from envfactory.simulators.navigation.drawing import VIEW_SIZE, Pose, TopDownMap, clip_depth, convert_depth_to_rgb
from envfactory.simulators.navigation.env import STOP, NavigationEnv, needs_default_obs
from envfactory.simulators.navigation.habitat.episodes import Episode, Scene
from envfactory.simulators.navigation.habitat.hosts import LocalLab, start_lab
from envfactory.simulators.navigation.point_goal import GoalTracker
from envfactory.simulators.navigation.scenes import cycle_shuffled, select_scenes_to_preload

TOP_DOWN_CELL_SIZE = 0.05


class HabitatEnv(NavigationEnv):
    """Chooses the episodes. A `standalone.lab.Lab`, called by method name, moves the agent, measures and renders."""

    image_size = (256, 256)
    time_limit = 500

    def __init__(
        self,
        scenes: Sequence[Scene],
        settings: Mapping[str, Any],
        options: Options,
        rank: int,
        device: int,
        python: Path | None,
    ) -> None:
        super().__init__(scenes, settings, options)
        for scene in select_scenes_to_preload(scenes, Scene.get_file_size):
            scene.load_episodes()
        self._cameras = self._list_cameras(options, rank)
        self._current_scene: Scene | None = None
        self._top_down_maps: dict[tuple[str, int], TopDownMap] = {}
        # Habitat needs an initial scene. Using the one that the first reset will probably sample saves a scene load.
        first_scene = next(cycle_shuffled(scenes, np.random.default_rng(options.seed + rank)))
        self._lab = start_lab(python) if python else LocalLab()
        try:
            episode = first_scene.load_episodes()[0]._asdict()
            self._lab.call("create_env", episode, self._cameras, device)
            self._lab.call("start_episode", episode, settings["success_distance"])  # Reports an invalid scene now.
        except BaseException:
            self.close()
            raise

    def _list_cameras(self, options: Options, rank: int) -> list[tuple[str, tuple[int, int]]]:
        """Return the (sensor, size) of every camera, which Habitat needs up front. An RGB camera slows scene loads."""
        sensor_specs = options.sensors or {}
        sensors = [(spec.get_type(name), spec.size or self.image_size) for name, spec in sensor_specs.items()]
        if needs_default_obs(options):
            sensors += [(name, self.image_size) for name in self.default_obs]
        cameras = []
        if not self.settings["blind"]:
            cameras = [(name, size) for name, size in sensors if name in ("rgb", "depth")]
        if options.render_mode or options.records_video(rank):
            has_rgb = options.render_mode or any(name == "rgb" for name, _ in cameras)
            cameras.append(("rgb" if has_rgb else "depth", VIEW_SIZE))
        return list(dict.fromkeys(cameras)) or [("depth", (8, 8))]  # Without a camera, changing the scene crashes.

    @property
    def habitat_env(self) -> Any:
        """The `habitat.Env`."""
        if not isinstance(self._lab, LocalLab):
            raise ValueError("habitat_env is not available with python=, since it is in the external interpreter.")
        return self._lab.lab.env

    def begin_episode(self, seed: int | None) -> dict[str, Any]:
        if seed is not None or self._current_scene is None:
            self._episode_orders: dict[Scene, Iterator[int]] = {}
        return super().begin_episode(seed)

    def start_episode(self, scene: Scene) -> None:
        if scene != self._current_scene:
            self._episodes = scene.load_episodes()
            self._current_scene = scene
            self.scene = scene.name
            self._top_down_maps.clear()
        if scene not in self._episode_orders:
            self._episode_orders[scene] = cycle_shuffled(range(len(self._episodes)), self.np_random)
        self._episode: Episode = self._episodes[next(self._episode_orders[scene])]
        pose, distance = self._lab.call("start_episode", self._episode._asdict(), self.settings["success_distance"])
        goal_x, _, goal_z = self._episode.goals[0]
        self.episode_id = self._episode.episode_id
        self.goal = (goal_x, -goal_z)
        self._update_pose(pose, distance)
        self._tracker = GoalTracker(distance, self.settings["success_distance"], self.settings["auto_stop"])

    def apply_action(self, action: int) -> tuple[float, bool]:
        pose, distance = self._lab.call("step", action)
        self._update_pose(pose, distance)
        self._tracker.update(distance, self.get_step_distance(), action == STOP)
        return self._tracker.compute_reward(self.settings["success_reward"]), self._tracker.terminated

    def _update_pose(self, pose: list[float], distance_to_goal: float) -> None:
        """Set `pose`, and raise an error if the goal is unreachable from it."""
        self.pose = Pose(*pose)
        if not math.isfinite(distance_to_goal):
            assert self._current_scene is not None
            raise OptionError(
                f"In {self._current_scene.describe_files()}, episode {self.episode_id!r} has no path to its goal in "
                f"{self._episode.scene_id}. Start and goal must lie on the same part of the navmesh, with y up."
            )

    def get_info(self) -> dict[str, Any]:
        return self._tracker.get_info()

    def get_expert_action(self) -> int:
        return self._lab.call("get_expert_action")

    def render_camera(self, sensor: str, size: tuple[int, int]) -> np.ndarray:
        if (sensor, size) not in self._cameras:
            raise OptionError(
                f"This env has no {sensor} camera of size {size}. Pass render_mode='rgb_array' to render."
            )
        image = self._lab.call("render_camera", (sensor, size))
        return cv2.cvtColor(image, cv2.COLOR_RGBA2RGB) if sensor == "rgb" else clip_depth(image)

    def render(self) -> Any:
        if ("rgb", VIEW_SIZE) in self._cameras or ("depth", VIEW_SIZE) not in self._cameras:
            view = self.render_camera("rgb", VIEW_SIZE)
        else:
            view = convert_depth_to_rgb(self.render_camera("depth", VIEW_SIZE))
        floor_height = self._lab.call("get_floor_height", *self.pose[:3])  # A start may be above the floor.
        storey_key = (self._episode.scene_id, round(floor_height * 2))
        if storey_key not in self._top_down_maps:
            walkable, origin = self._lab.call("compute_walkable_grid", floor_height, TOP_DOWN_CELL_SIZE)
            self._top_down_maps[storey_key] = TopDownMap(walkable, origin, TOP_DOWN_CELL_SIZE)
        return self._top_down_maps[storey_key].compose_frame(view, self.path, self.goal)

    def close(self) -> None:
        self._lab.close()
