"""Draws the `map` sensor and video frames, and converts depth images."""

import math
from collections.abc import Collection, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import cv2
import numpy as np

MAX_DEPTH = 10.0
MAP_SIDE = 84
MAP_METRES_PER_PIXEL = 0.125
VISITED_CELL_SIZE = 0.25
VIEW_SIZE = (256, 256)

_WALL_COLOUR = (40, 44, 52)
_FLOOR_COLOUR = (228, 226, 220)
_PATH_COLOUR = (50, 120, 220)
_GOAL_COLOUR = (220, 50, 50)
_AGENT_COLOUR = (20, 150, 70)

Point = tuple[float, float]


class Pose(NamedTuple):
    x: float
    y: float
    z: float
    yaw: float

    def to_local_frame(self, x: float | np.ndarray, y: float | np.ndarray) -> np.ndarray:
        """Convert world coordinates to distances ahead of this pose and to its left."""
        cos = math.cos(self.yaw)
        sin = math.sin(self.yaw)
        dx = x - self.x
        dy = y - self.y
        return np.array([cos * dx + sin * dy, cos * dy - sin * dx])


def convert_depth_to_rgb(depth: np.ndarray) -> np.ndarray:
    """Return a grey RGB image in which nearer is brighter, for videos of an agent without a colour camera."""
    return (255 * (1 - depth / MAX_DEPTH)).astype(np.uint8).repeat(3, 2)


def clip_depth(depth: np.ndarray) -> np.ndarray:
    """Convert a renderer's depth in metres, where 0 means that no surface was hit, to the `depth` sensor's image."""
    return np.where(depth > 0, np.minimum(depth, MAX_DEPTH), np.float32(MAX_DEPTH))[..., None]


def draw_egocentric_map(pose: Pose, visited_cells: Collection[tuple[int, int]], goal: Point | None) -> np.ndarray:
    """Draw the agent (blue) in the centre facing up, `visited_cells` (green) and `goal` (red, clamped to the edge)."""
    image = np.zeros((MAP_SIDE, MAP_SIDE, 3), np.uint8)
    centre = MAP_SIDE // 2
    cell_centres = (np.array(list(visited_cells)) + 0.5) * VISITED_CELL_SIZE
    pixels = np.rint(centre - pose.to_local_frame(*cell_centres.T) / MAP_METRES_PER_PIXEL).astype(int)
    is_inside = ((pixels >= 0) & (pixels < MAP_SIDE)).all(0)
    rows, columns = pixels[:, is_inside]
    image[rows, columns, 1] = 255
    image[centre, centre, 2] = 255
    if goal is not None:
        offset = pose.to_local_frame(*goal) / MAP_METRES_PER_PIXEL
        clamp_factor = max(1, abs(offset).max() / (centre - 2))
        row, column = np.rint(centre - offset / clamp_factor).astype(int)
        image[row, column, 0] = 255
    return cv2.dilate(image, np.ones((3, 3), np.uint8))


@dataclass
class TopDownMap:
    """One storey seen from above, with x to the right and y up."""

    walkable: np.ndarray
    """An occupancy grid, indexed by x and then y."""
    origin: Point
    """The world coordinates of the corner of cell (0, 0)."""
    cell_size: float

    def __post_init__(self) -> None:
        side = VIEW_SIZE[0]
        cells = np.argwhere(self.walkable)
        low = cells.min(0)
        high = cells.max(0) + 1
        zoom = 0.92 * side / (high - low).max()
        x, y = side / 2 - zoom * (low + high) / 2
        cells_to_pixels = np.array([[0, zoom, x + zoom / 2], [-zoom, 0, side - y - zoom / 2]])
        colours = np.array([_WALL_COLOUR, _FLOOR_COLOUR], np.uint8)[self.walkable.astype(int)]
        self._background = cv2.warpAffine(colours, cells_to_pixels, (side, side), borderValue=_WALL_COLOUR)
        self._scale = np.array([zoom, -zoom]) / self.cell_size
        self._shift = np.array([x, side - y]) - self._scale * self.origin

    def compose_frame(self, view: np.ndarray, path: Sequence[Pose], goal: Point | None) -> np.ndarray:
        """Return a video frame: the agent's `view` on the left, and this map with `path` and `goal` on the right."""
        image = self._background.copy()
        cv2.polylines(image, [self._to_pixels(np.array(path)[:, :2])], False, _PATH_COLOUR, 2, cv2.LINE_AA)
        if goal is not None:
            cv2.circle(image, self._to_pixels(np.array(goal)).tolist(), 5, _GOAL_COLOUR, -1, cv2.LINE_AA)
        x, y, _, yaw = path[-1]
        angles = yaw + np.array([0, 2.5, -2.5])
        arrow = (x, y) + np.stack([np.cos(angles), np.sin(angles)], 1) * 8 / self._scale[0]
        cv2.fillConvexPoly(image, self._to_pixels(arrow), _AGENT_COLOUR, cv2.LINE_AA)
        return np.hstack([view, image])

    def _to_pixels(self, points: np.ndarray) -> np.ndarray:
        return np.rint(points * self._scale + self._shift).astype(np.int32)
