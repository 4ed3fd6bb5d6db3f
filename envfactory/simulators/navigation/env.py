"""The base class and the common settings of navigation envs."""

import functools
import math
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from gymnasium import spaces

from envfactory.config.options import Options
from envfactory.config.sensors import DEFAULT_SENSOR_NAME, MAX_IMAGE_SIDE, SensorSpec
from envfactory.config.validation import check_flag, check_int, check_number
from envfactory.core.sensors import Sensor, SensorFactory, make_rgb_space, make_sensor_factory
from envfactory.simulators.navigation.drawing import (
    MAP_SIDE,
    MAX_DEPTH,
    VISITED_CELL_SIZE,
    Point,
    Pose,
    draw_egocentric_map,
)
from envfactory.simulators.navigation.scenes import SceneSchedule
from envfactory.single_env.sensor_env import SensorEnv

STOP, FORWARD, LEFT, RIGHT = range(4)
"""Habitat's action indices. With `auto_stop`, the action space omits STOP and each index is one lower."""
FORWARD_DISTANCE = 0.25
TURN_ANGLE = math.radians(10)
CAMERA_HEIGHT = 1.25
DEFAULTS = {"scenes": None, "val_scenes": None, "swap_building_k_episodes": 10, "blind": False}

_VALIDATORS: dict[str, Any] = {
    "swap_building_k_episodes": lambda name, value: check_int(name, value, 1, 2**62),
    "target_dim": lambda name, value: None if value is None else check_int(name, value, 1, MAX_IMAGE_SIDE),
    "success_reward": lambda name, value: check_number(name, value, -1e9, 1e9),
    "success_distance": lambda name, value: check_number(name, value, 0.05, 1e3),
    "collision_penalty": lambda name, value: check_number(name, value, 0, 1e9),
    "blind": check_flag,
    "blank_sensor": check_flag,
    "auto_stop": check_flag,
}


def check_settings(settings: dict[str, Any]) -> dict[str, Any]:
    """Return `settings` with the common navigation settings validated and converted."""
    validated = {name: validate(name, settings[name]) for name, validate in _VALIDATORS.items() if name in settings}
    return settings | validated


def needs_default_obs(options: Options) -> bool:
    """Return whether the agent or a wrapper reads the env's default observation."""
    return not options.sensors or bool(options.wrappers) or options.requests_sensor(DEFAULT_SENSOR_NAME)


class NavigationEnv(SensorEnv):
    """Switches scenes, tracks the path and the time limit, and provides the sensors.

    A subclass moves the agent, computes the reward and renders.
    """

    dt = 0.1
    read_only_attributes = ("scenes", "scene", "settings", "pose", "goal", "image_size", "dt")
    no_saved_states_message = (
        "This simulator cannot save states. Indoor_PointNav can, and it reads the same scene files."
    )
    sensor_names: tuple[str, ...] = ("rgb", "depth", "target", "map", "global_pos")
    default_obs: tuple[str, ...] = ("rgb", "depth", "target")
    image_size: tuple[int, int]
    time_limit: float

    scene: str
    """The name of the current scene."""
    pose: Pose
    goal: Point | None = None

    def __init__(self, scenes: Sequence[Any], settings: Mapping[str, Any], options: Options) -> None:
        self.scenes = scenes
        self.settings = settings
        self._schedule = SceneSchedule(settings["swap_building_k_episodes"])
        self._first_action = FORWARD if settings.get("auto_stop", True) else STOP
        self.action_space = spaces.Discrete(4 - self._first_action)
        if options.max_episode_steps:
            self.time_limit = math.inf
        target_space = _make_box(self._tile_target([-1, -1, 0]), self._tile_target([1, 1, np.inf]))
        pose_space = _make_box([-np.inf] * 3 + [-np.pi], [np.inf] * 3 + [np.pi])
        sensors: dict[str, SensorFactory] = {
            "rgb": functools.partial(self._make_camera_sensor, "rgb"),
            "depth": functools.partial(self._make_camera_sensor, "depth"),
            "target": make_sensor_factory(target_space, self._read_target),
            "map": make_sensor_factory(make_rgb_space(MAP_SIDE, MAP_SIDE), self._draw_map),
            "global_pos": make_sensor_factory(pose_space, lambda: np.array(self.pose, np.float32)),
        }
        self.declare_sensors({name: sensors[name] for name in self.sensor_names}, list(self.default_obs))

    @property
    def step_limit(self) -> float:
        return self.time_limit

    def start_episode(self, scene: Any) -> None:
        """Start an episode in `scene`, and set the attributes `scene`, `pose` and `goal`."""
        raise NotImplementedError

    def apply_action(self, action: int) -> tuple[float, bool]:
        """Apply one of Habitat's four actions and update `pose`. Return the reward and `terminated`."""
        raise NotImplementedError

    def get_info(self) -> dict[str, Any]:
        """Return the info of the current state."""
        raise NotImplementedError

    def render_camera(self, sensor: str, size: tuple[int, int]) -> np.ndarray:
        """Return the current image of the `rgb` or `depth` sensor."""
        raise NotImplementedError

    def get_expert_action(self) -> int:
        """Return the one of Habitat's four actions that follows the shortest path to the goal."""
        raise NotImplementedError

    def shortest_path_action(self) -> int:
        """Return the expert's action in this env's action space. Users call this through `envs.call`."""
        return max(self.get_expert_action() - self._first_action, 0)

    def begin_episode(self, seed: int | None) -> dict[str, Any]:
        if seed is not None:
            self._schedule.restart()
        self.start_episode(self._schedule.next_scene(self.scenes, self.np_random))
        self.set_path([self.pose])
        return self.get_info()

    def set_path(self, path: Sequence[Pose]) -> None:
        """Replace the current episode's path, and recompute the visited cells."""
        self.path: list[Pose] = []
        self._visited_cells: set[tuple[int, int]] = set()
        for pose in path:
            self._record_pose(pose)

    def step_without_observation(self, action: Any) -> tuple[float, bool, bool, dict[str, Any]]:
        reward, terminated = self.apply_action(self.convert_action(action))
        self._record_pose(self.pose)
        return reward, terminated, len(self.path) > self.time_limit, self.get_info()

    def convert_action(self, action: Any) -> Any:
        """Convert an action of the action space to the argument of `apply_action`."""
        return int(action) + self._first_action

    def get_step_distance(self) -> float:
        """Return the distance moved in this step. Valid in `apply_action`, once `pose` has been updated."""
        return math.dist(self.path[-1][:3], self.pose[:3])

    def _record_pose(self, pose: Pose) -> None:
        self.path.append(pose)
        self._visited_cells.add((int(pose.x // VISITED_CELL_SIZE), int(pose.y // VISITED_CELL_SIZE)))

    def _make_camera_sensor(self, sensor: str, spec: SensorSpec) -> Sensor:
        spec.reject_camera_options()
        size = spec.size or self.image_size
        space = make_rgb_space(*size) if sensor == "rgb" else spaces.Box(0, MAX_DEPTH, (*size, 1), np.float32)
        if self.settings["blind"]:
            fill_value = 128 if sensor == "rgb" else MAX_DEPTH / 2
            return Sensor(space, lambda: np.full(space.shape, fill_value, space.dtype))
        return Sensor(space, lambda: self.render_camera(sensor, size))

    def _read_target(self) -> np.ndarray:
        assert self.goal is not None
        dx = self.goal[0] - self.pose.x
        dy = self.goal[1] - self.pose.y
        bearing = math.atan2(dy, dx) - self.pose.yaw
        return self._tile_target([math.cos(bearing), math.sin(bearing), math.hypot(dx, dy)])

    def _tile_target(self, values: list[float]) -> np.ndarray:
        """Return `values` with shape (3,) or, if `target_dim` is set, (3, target_dim, target_dim)."""
        vector = np.array(values, np.float32)
        side = self.settings.get("target_dim")
        return np.tile(vector[:, None, None], (1, side, side)) if side else vector

    def _draw_map(self) -> np.ndarray:
        visible_goal = self.goal if "target" in self.sensor_names else None
        return draw_egocentric_map(self.pose, self._visited_cells, visible_goal)


def _make_box(low: Any, high: Any) -> spaces.Box:
    return spaces.Box(np.array(low, np.float32), np.array(high, np.float32))
