"""The navigation tasks: their rules and rewards."""

import math
from typing import Any

import numpy as np
from gymnasium import spaces
from vizdoom import GameVariable

from envfactory.core.sensors import SensorFactory, make_sensor_factory
from envfactory.simulators.doom import layouts
from envfactory.simulators.doom.config import Config
from envfactory.simulators.doom.env import DoomEnv, EnvSettings
from envfactory.simulators.doom.layouts import CELL, HOUSE_CELLS, ROOM_SIZE, WALL, Layout
from envfactory.simulators.doom.wad import EditableWad

GOAL_REWARD = 100.0
FORWARD = 2
MAX_SPEED = 12.0
ACCELERATION = 1.0
"""With MAX_SPEED, the upper bounds for a walking player, in map units and tics."""
VIEW_DISTANCE = 200
FIELD_OF_VIEW = math.radians(90)
HEADING_COUNT = 32


def make_task_config(env_type: type["TaskEnv"]) -> Config:
    return Config(
        [
            "available_buttons = { TURN_LEFT TURN_RIGHT MOVE_FORWARD }",
            "available_game_variables = { POSITION_X POSITION_Y ANGLE }",
            "episode_timeout = 1000",
            "doom_skill = 3",
            "render_hud = false",
            "render_weapon = false",
            "render_messages = false",
            "automap_render_textures = false",
            "game_args += +movebob 0 +am_backcolor 101010 +am_xhaircolor 101010 +am_yourcolor ffffff",
            "game_args += +am_wallcolor c0c0c0 +am_cdwallcolor 404040",
            "game_args += +am_thingcolor ff6020 +am_thingcolor_friend 40ff40",
            *env_type.automap_statements,
        ]
    )


class TaskEnv(DoomEnv):
    """The base class of tasks that generate a new layout for each episode."""

    automap_statements: tuple[str, ...]
    """The .cfg statements that configure the automap."""
    layout: Layout

    def make_wad(self) -> EditableWad:
        # The engine needs a map to start on. Each reset replaces it.
        initial_map = layouts.generate_room(np.random.default_rng(0), 0, 0, 0).to_udmf()
        lumps = {"MAP01": "", "TEXTMAP": initial_map, "ENDMAP": "", "DECORATE": layouts.ACTORS}
        return EditableWad([(name, text.encode()) for name, text in lumps.items()], text_index=1)

    def make_sensors(self) -> dict[str, SensorFactory]:
        space = spaces.Box(0, self.tic_limit, (1,), np.float32)
        return super().make_sensors() | {"time": make_sensor_factory(space, lambda: np.array([self.tics], np.float32))}

    def generate_layout(self) -> Layout:
        raise NotImplementedError

    def make_map_text(self) -> str:
        self.layout = self.generate_layout()
        return self.layout.to_udmf()


class GoalEnv(TaskEnv):
    """Reach a goal in a room. The reward is -1 per tic, plus GOAL_REWARD on success."""

    default_obs = ["color", "map", "goal", "time"]  # noqa: RUF012
    automap_statements = ("automap_mode = OBJECTS_WITH_SIZE", "game_args += +viz_am_center 1 +am_followplayer 0")

    def __init__(
        self, settings: EnvSettings, goal_count: int, obstacle_count: int, threshold: float, nearest_only: bool
    ) -> None:
        self._goal_count = goal_count
        self._obstacle_count = obstacle_count
        self._threshold = threshold
        self._nearest_only = nearest_only
        super().__init__(settings)

    def make_sensors(self) -> dict[str, SensorFactory]:
        diagonal = math.ceil(math.hypot(ROOM_SIZE, ROOM_SIZE))
        space = spaces.Box(-diagonal, diagonal, (2 * self._goal_count,), np.float32)
        return super().make_sensors() | {"goal": make_sensor_factory(space, self._compute_goal_offsets)}

    def generate_layout(self) -> Layout:
        return layouts.generate_room(self.np_random, self._goal_count, self._obstacle_count, self._threshold)

    def begin_episode(self, seed: int | None) -> dict[str, Any]:
        info = super().begin_episode(seed)
        self._targets = self.layout.goals[:1] if self._nearest_only else self.layout.goals
        self._update_pose()
        return info

    def step_without_observation(self, action: Any) -> tuple[float, bool, bool, dict[str, Any]]:
        start_tic = self.tics
        end_tic = start_tic + self._settings.tics_per_step
        success = False
        truncated = False
        while self.tics < end_tic and not (success or truncated):
            _, _, truncated, _ = self.repeat_action(action, self._compute_safe_tics(action, end_tic - self.tics))
            self._update_pose()
            success = self._remaining_distance <= 0
        reward = start_tic - self.tics + GOAL_REWARD * success
        # Every step reports success: max_episode_steps is enforced outside this env, so any step may be the last.
        return reward, success, truncated, {"success": success}

    def _compute_safe_tics(self, action: Any, max_tics: int) -> int:
        """Return how many tics, up to `max_tics`, can run without reaching a goal before the last of them.

        The engine reports the player's position only after the last tic of a call.
        """
        if self._remaining_distance > MAX_SPEED * (max_tics - 1):
            return max_tics
        speed = math.hypot(*map(self.game.get_game_variable, (GameVariable.VELOCITY_X, GameVariable.VELOCITY_Y)))
        speed += ACCELERATION * (max_tics if self.convert_action(action)[FORWARD] else 1)
        return min(max_tics, math.ceil(self._remaining_distance / min(speed, MAX_SPEED)))

    def _update_pose(self) -> None:
        self._pose = self.read_variables()
        x, y, _ = self._pose
        self._remaining_distance = min(math.dist(goal, (x, y)) for goal in self._targets) - self._threshold

    def _compute_goal_offsets(self) -> np.ndarray:
        """Return the distance ahead and the distance to the left of each goal."""
        x, y, degrees = self._pose
        cos = math.cos(math.radians(degrees))
        sin = math.sin(math.radians(degrees))
        offsets: list[float] = []
        for goal_x, goal_y in self.layout.goals:
            forward = (goal_x - x) * cos + (goal_y - y) * sin
            left = (goal_y - y) * cos - (goal_x - x) * sin
            offsets += forward, left
        return np.array(offsets, np.float32)


class ExplorationEnv(TaskEnv):
    """Explore a house. The reward is the number of floor cells that are seen for the first time."""

    default_obs = ["color", "depth", "map", "time"]  # noqa: RUF012
    automap_statements = ("automap_mode = WHOLE",)

    def generate_layout(self) -> Layout:
        return layouts.generate_house(self.np_random)

    def begin_episode(self, seed: int | None) -> dict[str, Any]:
        info = super().begin_episode(seed)
        self._coverage = CoverageMap(self.layout.sectors != WALL)
        self._coverage.mark_visible_cells(*self.read_variables())
        return info

    def step_without_observation(self, action: Any) -> tuple[float, bool, bool, dict[str, Any]]:
        _, _, truncated, _ = super().step_without_observation(action)
        return float(self._coverage.mark_visible_cells(*self.read_variables())), False, truncated, {}


class CoverageMap:
    """The floor cells of a house that have been seen, found by casting rays from the center of the player's cell."""

    _MARGIN = VIEW_DISTANCE // CELL + 1
    _WIDTH = HOUSE_CELLS + 2 * _MARGIN

    def __init__(self, floor: np.ndarray) -> None:
        self._floor = np.pad(floor, self._MARGIN).ravel()
        self._seen: set[int] = set()
        self._viewpoints: set[tuple[int, int]] = set()

    def mark_visible_cells(self, x: float, y: float, degrees: float) -> int:
        """Mark the cells that are visible from this pose, and return how many had not been seen before."""
        cell = (int(x // CELL) + self._MARGIN) * self._WIDTH + int(y // CELL) + self._MARGIN
        heading = round(degrees / 360 * HEADING_COUNT) % HEADING_COUNT
        if (cell, heading) in self._viewpoints:
            return 0
        self._viewpoints.add((cell, heading))
        rays = _RAY_OFFSETS[heading] + cell
        is_visible = np.logical_and.accumulate(self._floor.take(rays))
        previous_count = len(self._seen)
        self._seen.update(rays[is_visible].tolist())
        return len(self._seen) - previous_count


def _compute_ray_offsets() -> np.ndarray:
    """Return the flat `CoverageMap` index of each ray sample relative to the player, by heading, distance and ray."""
    headings = np.arange(HEADING_COUNT)[:, None, None] * math.tau / HEADING_COUNT
    angles = headings + np.linspace(-0.5, 0.5, 13) * FIELD_OF_VIEW
    distances = np.arange(0, VIEW_DISTANCE + 1, CELL / 2)[:, None] / CELL
    x_offsets = np.round(distances * np.cos(angles))
    y_offsets = np.round(distances * np.sin(angles))
    return (x_offsets * CoverageMap._WIDTH + y_offsets).astype(int)


_RAY_OFFSETS = _compute_ray_offsets()
