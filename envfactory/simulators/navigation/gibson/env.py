"""The env of Gibson_HuskyNavigate. It manages episodes, sensors and videos; its engine simulates and renders."""

import functools
import math
import tempfile
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import cv2
import numpy as np
from gymnasium import spaces

from envfactory.config.options import Options
from envfactory.config.sensors import SensorSpec
from envfactory.core.sensors import Sensor, SensorFactory, make_sensor_factory
from envfactory.ipc.interpreter import Interpreter
from envfactory.simulators.navigation.drawing import VIEW_SIZE, Pose, TopDownMap, clip_depth, convert_depth_to_rgb
from envfactory.simulators.navigation.env import NavigationEnv, needs_default_obs
from envfactory.simulators.navigation.gibson.config import SENSORS_BY_OUTPUT
from envfactory.utils import system

ENGINE_SCRIPT = Path(__file__).parent / "standalone" / "engine.py"
STATE_SIZE = 23
MAX_TORQUE = 0.02
TOP_DOWN_CELL_SIZE = 0.1


class EpisodeSpec(NamedTuple):
    """The start and the goal of an episode."""

    source: str
    """Where they were defined, for error messages."""
    start: list[float]
    goal: list[float]


class Scene(NamedTuple):
    directory: Path
    episodes: Sequence[EpisodeSpec]


class BaseHuskyEnv(NavigationEnv):
    """The spaces, sensors and info that `GibsonEnv` and `DummyEnv` share."""

    time_limit = 251  # As in Gibson.

    def __init__(self, scenes: Sequence[Any], settings: Mapping[str, Any], options: Options) -> None:
        config = settings["gibson_config"]
        image_side = settings["target_dim"] or config["resolution"]
        self.image_size = (image_side, image_side)
        self.dt = config["speed"]["timestep"] * config["speed"]["frameskip"]
        # In Gibson, `target_dim` is the image size and does not tile the `target` sensor.
        super().__init__(scenes, {**settings, "target_dim": None}, options)
        self.action_space = spaces.Discrete(5) if config["is_discrete"] else spaces.Box(-MAX_TORQUE, MAX_TORQUE, (4,))
        self.state = np.zeros(STATE_SIZE, np.float32)
        state_space = spaces.Box(-np.inf, np.inf, (STATE_SIZE,))
        sensors = {**self.sensors, "state": make_sensor_factory(state_space, lambda: self.state)}
        if settings["blank_sensor"]:
            sensors |= {name: functools.partial(_make_blank_sensor, sensors[name]) for name in ("target", "state")}
        self.default_obs = (*dict.fromkeys(SENSORS_BY_OUTPUT[output] for output in config["output"]), "target")
        self.declare_sensors(sensors, list(self.default_obs))

    def get_info(self) -> dict[str, Any]:
        return {"success": float(self.has_reached_goal), "distance_to_goal": self._get_distance_to_goal()}

    def set_start_and_goal(self, pose: Sequence[float], goal: Sequence[float]) -> None:
        self.pose = Pose(*pose)
        self.goal = (goal[0], goal[1])
        self.has_reached_goal = False

    def apply_action(self, action: Any) -> tuple[float, bool]:
        reward, has_fallen, pose, self.state = self.step_robot(action)
        self.pose = Pose(*pose)
        self.has_reached_goal |= self._get_distance_to_goal() < self.settings["success_distance"]
        return reward, has_fallen

    def step_robot(self, action: Any) -> tuple[float, bool, Sequence[float], np.ndarray]:
        """Simulate one step. Return the reward, whether the Husky has fallen, its pose and its `state` vector."""
        raise NotImplementedError

    def convert_action(self, action: Any) -> Any:
        return action

    def _get_distance_to_goal(self) -> float:
        assert self.goal is not None
        return math.dist(self.pose[:2], self.goal)


def _make_blank_sensor(make_sensor: SensorFactory, spec: SensorSpec) -> Sensor:
    """Return a sensor that has the space of `make_sensor(spec)` and always reads zeros."""
    space = make_sensor(spec).space
    return Sensor(space, lambda: np.zeros(space.shape or (), space.dtype))


class GibsonEnv(BaseHuskyEnv):
    """Runs one `standalone.engine.Engine` in the interpreter `python`, and calls its methods by name."""

    def __init__(self, python: Path, scenes: Sequence[Scene], settings: Mapping[str, Any], options: Options) -> None:
        super().__init__(scenes, settings, options)
        uses_rgb = options.requests_sensor("rgb") or ("rgb" in self.default_obs and needs_default_obs(options))
        self._has_rgb = uses_rgb and not settings["blind"]
        self._current_scene: Scene | None = None
        self._top_down_maps: dict[int, TopDownMap] = {}
        self._engine = start_engine(python)
        try:
            config = {**settings["gibson_config"], "resolution": self.image_size[0]}
            self._engine.call("configure", config, settings["assets_dir"], self._has_rgb)
            self._load_scene(scenes[0])  # Reports an invalid scene or start at construction.
        except BaseException:
            self.close()
            raise

    def _load_scene(self, scene: Scene) -> None:
        self._current_scene = None  # If loading fails, the engine has no scene.
        self._engine.call("load_scene", scene.directory, scene.episodes)
        self._current_scene = scene
        self.scene = scene.directory.name
        self._top_down_maps.clear()

    def start_episode(self, scene: Scene) -> None:
        if scene is not self._current_scene:
            self._load_scene(scene)
        episode_index, seed = map(int, self.np_random.integers([len(scene.episodes), 2**32]))
        pose, self.state = self._engine.call("reset", episode_index, seed)
        self.set_start_and_goal(pose, scene.episodes[episode_index].goal)

    def step_robot(self, action: Any) -> tuple[float, bool, Sequence[float], np.ndarray]:
        return self._engine.call("step", action)

    def render_camera(self, sensor: str, size: tuple[int, int]) -> np.ndarray:
        if sensor == "rgb":
            return cv2.resize(self._engine.call("render_rgb"), size[::-1], interpolation=cv2.INTER_AREA)
        return clip_depth(self._engine.call("render_depth", size))

    def render(self) -> Any:
        if self._has_rgb:
            view = self.render_camera("rgb", VIEW_SIZE)
        else:
            view = convert_depth_to_rgb(self.render_camera("depth", VIEW_SIZE))
        start_height = self.path[0].z
        storey = round(start_height)
        if storey not in self._top_down_maps:
            walkable, origin = self._engine.call("compute_walkable_grid", start_height, TOP_DOWN_CELL_SIZE)
            self._top_down_maps[storey] = TopDownMap(walkable, origin, TOP_DOWN_CELL_SIZE)
        return self._top_down_maps[storey].compose_frame(view, self.path, self.goal)

    def close(self) -> None:
        self._engine.close()


def start_engine(python: Path) -> Interpreter:
    """Start an engine process in a temporary working directory, which is deleted when the process exits."""
    directory = tempfile.mkdtemp(prefix="envfactory-gibson-")
    env_vars = {"TORCHINDUCTOR_CACHE_DIR": directory}
    engine = Interpreter(python, ENGINE_SCRIPT, "Engine", env_vars, temporary_directory=directory)
    # PyTorch's OpenMP runtime does not delete this file if the process is killed.
    engine.reaper.add_cleanup_glob(f"{system.SHARED_MEMORY_GLOB}/__KMP_REGISTERED_LIB_{engine.process.pid}_*")
    return engine
