"""The walkable area of a scene: an occupancy grid per storey, and geodesic distances on it."""

import functools
import math

import cv2
import numpy as np
import trimesh
from scipy import ndimage, sparse

from envfactory.simulators.navigation.drawing import Point, TopDownMap

CELL_SIZE = 0.05
# The agent's dimensions and the highest obstacle that it steps over are Habitat's defaults.
AGENT_RADIUS = 0.1
AGENT_HEIGHT = 1.5
MAX_CLIMB = 0.2
MIN_FLOOR_AREA = 2.0
MIN_STOREY_SPACING = 2.0
# The 8 adjacent cells and the 8 knight's moves: a path on this graph is at most 2.8% longer than a straight line.
_NEIGHBOUR_OFFSETS = [(i, j) for i in range(-2, 3) for j in range(-2, 3) if math.gcd(i, j) == 1]
_PADDING_CELLS = 3


def find_floors(meshes: list[trimesh.Trimesh]) -> list["Floor"]:
    """Return the storeys with at least `MIN_FLOOR_AREA` of walkable area, lowest first."""
    triangles = np.concatenate([mesh.triangles for mesh in meshes])
    normals = trimesh.triangles.cross(triangles)
    is_level = normals[:, 2] > 0.7 * np.linalg.norm(normals, axis=1)
    level_triangles = triangles[is_level]
    if not len(level_triangles):
        return []
    areas = normals[is_level, 2] / 2
    heights = level_triangles[:, :, 2].mean(1)
    is_roof = heights > max(triangles[..., 2].max() - 1, heights.min() + MAX_CLIMB)
    areas[is_roof] = 0
    floors = []
    while areas.any():
        height_bins = np.rint((heights - heights.min()) / 0.1).astype(int)
        is_in_largest_bin = height_bins == np.bincount(height_bins, areas).argmax()
        height = float(np.average(heights[is_in_largest_bin], weights=areas[is_in_largest_bin]))
        areas[abs(heights - height) < MIN_STOREY_SPACING] = 0
        ground = _slice_triangles(level_triangles, height - MAX_CLIMB, height + MAX_CLIMB)
        if len(ground):
            obstacles = _slice_triangles(triangles, height + MAX_CLIMB, height + AGENT_HEIGHT)
            floors.append(Floor(height, ground, obstacles))
    return sorted((floor for floor in floors if floor.area >= MIN_FLOOR_AREA), key=lambda floor: floor.height)


def _slice_triangles(triangles: np.ndarray, min_z: float, max_z: float) -> np.ndarray:
    """Clip `triangles` to the range from `min_z` to `max_z`, and project them onto the xy plane."""
    for z, normal_z in ((min_z, 1.0), (max_z, -1.0)):
        vertices = triangles.reshape(-1, 3)
        vertices, faces, _ = trimesh.intersections.slice_faces_plane(
            vertices, np.arange(len(vertices)).reshape(-1, 3), np.array([0, 0, normal_z]), np.array([0, 0, z])
        )
        triangles = vertices[faces]
    return triangles[..., :2]


class Floor:
    """The largest connected walkable area of one storey. Grids are indexed by x and then y."""

    def __init__(self, height: float, ground: np.ndarray, obstacles: np.ndarray) -> None:
        self.height = height
        x, y = ground.min((0, 1)) - (_PADDING_CELLS + 0.5) * CELL_SIZE
        self.origin = (float(x), float(y))
        self._shape = tuple(((ground.max((0, 1)) - self.origin) / CELL_SIZE).astype(int) + 1 + _PADDING_CELLS)
        has_ground = ndimage.binary_closing(self._rasterize_triangles(ground), np.ones((3, 3)))  # Scans have holes.
        has_obstacle = self._rasterize_triangles(obstacles)
        self.clearance = ndimage.distance_transform_edt(has_ground & ~has_obstacle) * CELL_SIZE
        """The distance from each cell to the nearest obstacle or edge."""
        component_labels, _ = ndimage.label(self.clearance > AGENT_RADIUS + CELL_SIZE / 10)
        largest_label = 1 + np.bincount(component_labels.ravel(), minlength=2)[1:].argmax()
        self.walkable = component_labels == largest_label
        self.cells = np.argwhere(self.walkable)
        """The grid indices of the walkable cells."""
        self.area = len(self.cells) * CELL_SIZE**2

    def _rasterize_triangles(self, triangles: np.ndarray) -> np.ndarray:
        grid = np.zeros(self._shape, np.uint8)
        corners = np.floor((triangles - self.origin) / CELL_SIZE)[..., ::-1].astype(np.int32, order="C")
        cv2.polylines(grid, list(corners), True, (1,))
        for triangle in corners[np.ptp(corners, axis=1).min(1) > 1]:  # The outline covers thinner triangles.
            cv2.fillConvexPoly(grid, triangle, (1,))
        return grid.astype(bool)

    def get_cell(self, x: float, y: float) -> tuple[int, int]:
        return math.floor((x - self.origin[0]) / CELL_SIZE), math.floor((y - self.origin[1]) / CELL_SIZE)

    def get_cell_centre(self, cell: np.ndarray) -> Point:
        return self.origin[0] + (int(cell[0]) + 0.5) * CELL_SIZE, self.origin[1] + (int(cell[1]) + 0.5) * CELL_SIZE

    def is_walkable(self, x: float, y: float) -> bool:
        i, j = self.get_cell(x, y)
        return 0 <= i < self._shape[0] and 0 <= j < self._shape[1] and bool(self.walkable[i, j])

    def move_forward(self, x: float, y: float, yaw: float, distance: float) -> tuple[float, float, bool]:
        """Move by `distance` along `yaw`, sliding along obstacles. Return the new x and y, and whether it collided."""
        substep_count = math.ceil(distance / CELL_SIZE)
        dx = distance / substep_count * math.cos(yaw)
        dy = distance / substep_count * math.sin(yaw)
        slides = ((dx, 0.0), (0.0, dy)) if abs(dx) > abs(dy) else ((0.0, dy), (dx, 0.0))
        collided = False
        for _ in range(substep_count):
            for offset_x, offset_y in ((dx, dy), *slides):
                if self.is_walkable(x + offset_x, y + offset_y):
                    x += offset_x
                    y += offset_y
                    break
                collided = True
        return x, y, collided

    def find_visible_points(self, x: float, y: float, angles: np.ndarray, max_distance: float) -> np.ndarray:
        """Return sample points along the rays from (x, y) at `angles`, up to the first obstacle on each ray."""
        directions = np.stack([np.cos(angles), np.sin(angles)], 1)
        points = (x, y) + directions[:, None] * np.arange(0, max_distance, CELL_SIZE)[:, None]
        cells = ((points - self.origin) / CELL_SIZE).astype(int).clip(0, np.array(self._shape) - 1)
        i, j = cells.transpose(2, 0, 1)
        return points[np.logical_and.accumulate(self.clearance[i, j] > CELL_SIZE * 1.1, axis=1)]

    def compute_distances(self, x: float, y: float, limit: float = math.inf) -> np.ndarray:
        """Return the geodesic distance from (x, y) to each of `cells`. Distances above `limit` are infinite."""
        return sparse.csgraph.dijkstra(self._graph, indices=self._node_indices[self.get_cell(x, y)], limit=limit)

    @functools.cached_property
    def top_down_map(self) -> TopDownMap:
        return TopDownMap(self.walkable, self.origin, CELL_SIZE)

    @functools.cached_property
    def _node_indices(self) -> np.ndarray:
        """The grid of each cell's index in `cells`, or -1 where it is not walkable."""
        node_indices = np.full(self._shape, -1, np.int32)
        node_indices[self.walkable] = np.arange(len(self.cells))
        return node_indices

    @functools.cached_property
    def _graph(self) -> sparse.csr_matrix:
        i, j = self.cells.T
        neighbours = np.stack([self._node_indices[i + di, j + dj] for di, dj in _NEIGHBOUR_OFFSETS], 1)
        has_edge = neighbours >= 0
        edge_lengths = np.broadcast_to(np.linalg.norm(_NEIGHBOUR_OFFSETS, axis=1) * CELL_SIZE, has_edge.shape)
        row_offsets = np.append(0, has_edge.sum(1).cumsum())
        return sparse.csr_matrix((edge_lengths[has_edge], neighbours[has_edge], row_offsets), shape=(len(i), len(i)))


class DistanceField:
    """A function from a walkable point to its geodesic distance from the centre of the goal's cell."""

    def __init__(self, floor: Floor, goal: Point) -> None:
        self._floor = floor
        self._distances = np.full(floor.walkable.shape, np.inf)
        self._distances[floor.walkable] = floor.compute_distances(*goal)

    def __call__(self, x: float, y: float) -> float:
        i, j = self._floor.get_cell(x, y)
        # The offset from the centre of cell (i, j), in cells.
        offset_x = (x - self._floor.origin[0]) / CELL_SIZE - i - 0.5
        offset_y = (y - self._floor.origin[1]) / CELL_SIZE - j - 0.5
        neighbourhood = self._distances[i - 1 : i + 2, j - 1 : j + 2].tolist()
        return min(
            cell_distance + CELL_SIZE * math.hypot(offset_x - di, offset_y - dj)
            for di, row in enumerate(neighbourhood, -1)
            for dj, cell_distance in enumerate(row, -1)
        )
