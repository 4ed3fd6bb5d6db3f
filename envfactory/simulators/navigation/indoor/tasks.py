"""The Indoor envs: PointNav, FindObject and Explore."""

import functools
import math
from collections.abc import Mapping, Sequence
from typing import Any, ClassVar

import numpy as np

from envfactory.config.options import Options
from envfactory.core.batch import Camera
from envfactory.core.errors import OptionError
from envfactory.simulators.mujoco import gl
from envfactory.simulators.navigation.drawing import VIEW_SIZE, Point, Pose
from envfactory.simulators.navigation.env import (
    FORWARD,
    FORWARD_DISTANCE,
    LEFT,
    RIGHT,
    STOP,
    TURN_ANGLE,
    NavigationEnv,
    needs_default_obs,
)
from envfactory.simulators.navigation.indoor.buildings import Scene, SceneFile
from envfactory.simulators.navigation.indoor.floors import MIN_FLOOR_AREA, DistanceField, find_floors
from envfactory.simulators.navigation.indoor.starts import assign_starts_to_floors
from envfactory.simulators.navigation.indoor.view import CUBE_SIDE, EpisodeRenderer, SceneRenderer
from envfactory.simulators.navigation.point_goal import METRIC_KEYS, POINT_NAV_DEFAULTS, GoalTracker
from envfactory.simulators.navigation.scenes import select_scenes_to_preload
from envfactory.simulators.navigation.starts import StartLocations

MAX_GOAL_ATTEMPTS = 50


def uses_camera(options: Options, sensor: str) -> bool:
    return needs_default_obs(options) or options.requests_sensor(sensor)


class IndoorEnv(NavigationEnv):
    """Moves the agent on a scene's floors, and renders only the images that are read.

    `scenes` are this env's scenes. `all_scenes` are those of all envs, since restoring the state of another env also
    restores its list of scenes.
    """

    image_size = (128, 128)
    time_limit = 400
    defaults: ClassVar[dict[str, Any]] = {}
    logged_info: tuple[str, ...]
    has_cube = False
    saved_in_place = ("_schedule",)
    unsaved_attributes = (
        *NavigationEnv.unsaved_attributes,
        # Configuration and caches.
        *("settings", "_start_files", "_all_scenes", "_scene_indices", "_renderer", "_images", "_is_camera_used"),
        # Rebuilt by `set_saved_state`.
        *("scenes", "_current_scene", "_meshes", "_floors", "_starts", "floor", "pose", "path", "_visited_cells"),
        *("distance_field", "_tracker", "_seen_cells"),
    )

    def __init__(
        self,
        scenes: Sequence[Scene],
        all_scenes: Sequence[Scene],
        starts_by_scene: Mapping[str, StartLocations],
        settings: Mapping[str, Any],
        options: Options,
    ) -> None:
        super().__init__(scenes, settings, options)
        self._all_scenes = all_scenes
        self._start_files = starts_by_scene
        self._current_scene: Scene | None = None
        self._renderer: SceneRenderer | None = None
        self._images: dict[tuple[int, int], dict[str, Any]] = {}
        """The unread images of the current pose, by size and sensor."""
        self._is_camera_used = {sensor: uses_camera(options, sensor) for sensor in ("rgb", "depth")}
        if any(self._is_camera_used.values()) and not settings["blind"]:
            with gl.preserve_current_context():
                gl.create_context(1, 1).free()  # Reports a missing OpenGL driver at construction.
        scenes_with_files = [scene for scene in scenes if isinstance(scene, SceneFile) or scene.name in starts_by_scene]
        for scene in select_scenes_to_preload(scenes_with_files, lambda scene: scene.file_size):
            self.start_episode(scene)

    def _load_scene(self, scene: Scene) -> None:
        meshes = scene.load_meshes()
        floors = find_floors(meshes)
        if not floors:
            raise OptionError(
                f"The scene {scene} has no floor: no level surface that faces up and has {MIN_FLOOR_AREA:g} square "
                "metres of walkable area. It must be in metres, with z up unless up_axis is set."
            )
        locations = self._start_files.get(scene.name)
        self._starts = assign_starts_to_floors(locations, floors, scene) if locations else []
        self.close()
        self._current_scene = scene
        self.scene = scene.name
        self._meshes = meshes
        self._floors = floors

    def start_episode(self, scene: Scene) -> None:
        if scene != self._current_scene:
            self._load_scene(scene)
        self._images.clear()
        self.collisions = 0
        self._sample_start()

    def _sample_start(self) -> None:
        rng = self.np_random
        if self._starts:
            self.floor, start = self._starts[rng.integers(len(self._starts))]
        else:
            areas = np.array([floor.area for floor in self._floors])
            self.floor = self._floors[rng.choice(len(areas), p=areas / areas.sum())]
            start = self.floor.get_cell_centre(rng.choice(self.floor.cells))
        self.pose = Pose(*start, self.floor.height, rng.uniform(-math.pi, math.pi))

    def apply_action(self, action: int) -> tuple[float, bool]:
        x, y, z, yaw = self.pose
        collided = False
        if action == FORWARD:
            x, y, collided = self.floor.move_forward(x, y, yaw, FORWARD_DISTANCE)
        elif action != STOP:
            yaw = math.remainder(yaw + (TURN_ANGLE if action == LEFT else -TURN_ANGLE), math.tau)
        self.pose = Pose(x, y, z, yaw)
        self._images.clear()
        self.collisions += collided
        reward, terminated = self.compute_task_reward(action == STOP)
        return reward - collided * self.settings["collision_penalty"], terminated

    def compute_task_reward(self, stopped: bool) -> tuple[float, bool]:
        """Update the task's progress for the new pose, and return the reward and `terminated`."""
        raise NotImplementedError

    def render_camera(self, sensor: str, size: tuple[int, int]) -> np.ndarray:
        if self._images.get(size, {}).get(sensor) is None:
            if self._renderer is None:
                self._renderer = SceneRenderer(self._meshes, self.has_cube)
            cameras = self._is_camera_used | {sensor: True}
            self._images[size] = self._renderer.render(self.pose, self.goal, size, **cameras)
        return self._images[size].pop(sensor)  # Removed from the cache, so that two readers never share an array.

    def render(self) -> Any:
        return self.floor.top_down_map.compose_frame(self.render_camera("rgb", VIEW_SIZE), self.path, self.goal)

    def make_camera(self) -> Camera:
        assert self._current_scene is not None
        path = self.path
        renderer = EpisodeRenderer(self._current_scene, self.floor.top_down_map, path, self.goal, self.has_cube)
        return Camera(lambda: len(path), renderer)

    @functools.cached_property
    def _scene_indices(self) -> dict[Any, int]:
        return {scene: index for index, scene in enumerate(self._all_scenes)}

    def get_saved_state(self) -> dict[str, Any]:
        return {
            "scenes": np.array([self._scene_indices[scene] for scene in (self._current_scene, *self.scenes)]),
            "among": (len(self._all_scenes), self.scene),
            "floor": self._floors.index(self.floor),
            "pose": tuple(self.pose),
            "path": np.array(self.path),
        }

    def check_saved_state(self, state: dict[str, Any]) -> None:
        scene_count, scene_name = state["among"]
        scene_index = state["scenes"][0]
        if scene_count != len(self._all_scenes) or self._all_scenes[scene_index].name != scene_name:
            raise ValueError("it comes from other scenes")

    def set_saved_state(self, state: dict[str, Any]) -> None:
        scene, *self.scenes = (self._all_scenes[index] for index in state["scenes"].tolist())
        if scene != self._current_scene:
            self._load_scene(scene)
        self._images.clear()
        self.floor = self._floors[state["floor"]]
        self.pose = Pose(*state["pose"])
        self.set_path([Pose(*pose) for pose in state["path"].tolist()])

    def close(self) -> None:
        if self._renderer:
            self._renderer.close()
            self._renderer = None


class PointNav(IndoorEnv):
    """Reach a point whose bearing and distance the `target` sensor reports."""

    defaults = POINT_NAV_DEFAULTS | {"goal_distance": (1.0, 15.0)}
    logged_info = METRIC_KEYS
    goal_clearance = 0.2

    def start_episode(self, scene: Scene) -> None:
        super().start_episode(scene)
        for _ in range(MAX_GOAL_ATTEMPTS):
            goal = self._sample_goal()
            if goal is not None:
                break
            self._sample_start()
        else:
            limits = self.settings["goal_distance"]
            raise OptionError(f"The scene {scene} has no space for a goal at goal_distance={limits}. Lower it.")
        self.goal = goal
        self.distance_field = DistanceField(self.floor, goal)
        self._tracker = GoalTracker(
            self.distance_field(*self.pose[:2]), self.settings["success_distance"], self.settings.get("auto_stop", True)
        )

    def _sample_goal(self) -> Point | None:
        floor = self.floor
        min_distance, max_distance = self.settings["goal_distance"]
        distances = floor.compute_distances(*self.pose[:2], limit=max_distance)
        has_clearance = floor.clearance[floor.walkable] >= self.goal_clearance
        cells = floor.cells[has_clearance & (min_distance <= distances) & (distances <= max_distance)]
        return floor.get_cell_centre(self.np_random.choice(cells)) if len(cells) else None

    def compute_task_reward(self, stopped: bool) -> tuple[float, bool]:
        self._tracker.update(self.distance_field(*self.pose[:2]), self.get_step_distance(), stopped)
        return self._tracker.compute_reward(self.settings["success_reward"]), self._tracker.terminated

    def get_info(self) -> dict[str, Any]:
        return self._tracker.get_info() | {"collisions": self.collisions}

    def get_saved_state(self) -> dict[str, Any]:
        return super().get_saved_state() | {"tracker": self._tracker.get_state()}

    def set_saved_state(self, state: dict[str, Any]) -> None:
        super().set_saved_state(state)
        assert self.goal is not None
        self.distance_field = DistanceField(self.floor, self.goal)
        self._tracker = GoalTracker(0.0, 0.0)
        self._tracker.set_state(state["tracker"])

    def get_expert_action(self) -> int:
        if self._tracker.is_near_goal:
            return STOP
        x, y, _, yaw = self.pose

        def compute_cost(left_turns: int) -> float:
            """Return the distance to the goal after turning and moving forward once, plus a small cost per turn."""
            next_x, next_y, _ = self.floor.move_forward(x, y, yaw + left_turns * TURN_ANGLE, FORWARD_DISTANCE)
            return self.distance_field(next_x, next_y) + 0.005 * abs(left_turns)

        best_left_turns = min(range(-17, 19), key=compute_cost)  # All 36 headings.
        if best_left_turns == 0:
            return FORWARD
        return LEFT if best_left_turns > 0 else RIGHT


class FindObject(PointNav):
    """Reach a red cube, which only the cameras show."""

    sensor_names = ("rgb", "depth", "map", "global_pos")
    default_obs = ("rgb", "depth")
    defaults = {"success_reward": 10.0, "success_distance": 0.5, "goal_distance": (1.0, 3.0)}  # noqa: RUF012
    goal_clearance = CUBE_SIDE
    has_cube = True
    STEP_COST = 0.025

    def compute_task_reward(self, stopped: bool) -> tuple[float, bool]:
        _, is_found = super().compute_task_reward(stopped)
        return is_found * self.settings["success_reward"] - self.STEP_COST, is_found


class Explore(IndoorEnv):
    """See as many 1 m cells as possible."""

    sensor_names = ("rgb", "depth", "map", "global_pos")
    default_obs = ("rgb", "depth", "map")
    time_limit = 1000
    logged_info = ("cells_seen",)
    CELL_REWARD = 0.1
    RAY_LENGTH = 1.5
    RAY_ANGLES = np.radians(np.linspace(-45, 45, 19))

    def start_episode(self, scene: Scene) -> None:
        super().start_episode(scene)
        self._seen_cells: set[complex] = set()
        """Each cell is x + yj, which NumPy converts faster than a tuple."""
        self.compute_task_reward(stopped=False)  # Marks the initially visible cells as seen, without a reward.

    def compute_task_reward(self, stopped: bool) -> tuple[float, bool]:
        previous_count = len(self._seen_cells)
        angles = self.pose.yaw + self.RAY_ANGLES
        cells = np.floor(self.floor.find_visible_points(self.pose.x, self.pose.y, angles, self.RAY_LENGTH))
        self._seen_cells.update(cells.view(complex).ravel().tolist())
        return self.CELL_REWARD * (len(self._seen_cells) - previous_count), False

    def get_info(self) -> dict[str, Any]:
        return {"cells_seen": len(self._seen_cells), "collisions": self.collisions}

    def get_saved_state(self) -> dict[str, Any]:
        return super().get_saved_state() | {"seen": np.array([*self._seen_cells], complex).view(float).copy()}

    def set_saved_state(self, state: dict[str, Any]) -> None:
        super().set_saved_state(state)
        self._seen_cells = set(state["seen"].view(complex).tolist())

    def get_expert_action(self) -> int:
        raise OptionError("Indoor_Explore has no goal, so there is no shortest path to follow.")


TASKS: dict[str, type[IndoorEnv]] = {"PointNav": PointNav, "FindObject": FindObject, "Explore": Explore}
