"""Generates floor plans: splits a rectangle into rooms, connects them with doors, and furnishes them.

A box is an array of two rows: its lower corner and its upper corner.
"""

import itertools
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import trimesh
from scipy.cluster.hierarchy import DisjointSet

from envfactory.simulators.navigation.indoor import decor

CEILING_HEIGHT = 2.6
WALL_HALF_THICKNESS = 0.06
DOOR_WIDTH = 1.0
DOOR_HEIGHT = 2.05
MIN_ROOM_SIDE = 2.8
MAX_ROOM_SIDE = 6.0
MIN_FURNITURE_GAP = 0.7
"""The free distance between pieces of furniture, which keeps every door reachable."""
PLACEMENT_ATTEMPTS = 8

SolidBoxes = list[tuple[np.ndarray, Any]]
"""Untextured boxes, each with its colour."""

_UNIT_CUBE = trimesh.creation.box(bounds=[[0, 0, 0], [1, 1, 1]])
_FACE_AXES = np.array([[1, 2], [0, 2], [0, 1]])[abs(_UNIT_CUBE.face_normals).argmax(1)]
"""For each triangle of a box, the two axes that span its plane."""


@dataclass
class Wall:
    """One side of a room."""

    axis: int
    """The axis that the wall runs along."""
    position: float
    """Its coordinate on the other axis."""
    inward_sign: int
    """The direction of the room's interior on the other axis: 1 or -1."""
    start: float
    end: float
    door_centres: list[float] = field(default_factory=list)

    def make_box(self, length_range: Any, depth_range: Any, z_range: Any) -> np.ndarray:
        """Return the box that spans the ranges along the wall, away from its surface and upwards."""
        across = sorted(self.position + self.inward_sign * (WALL_HALF_THICKNESS + depth) for depth in depth_range)
        ranges = [across, length_range, z_range] if self.axis else [length_range, across, z_range]
        return np.array(ranges, float).T

    def list_segments(self) -> list[tuple[float, float]]:
        """Return the ranges along the wall that lie between its doors."""
        door_edges = [centre + side * DOOR_WIDTH / 2 for centre in sorted(self.door_centres) for side in (-1, 1)]
        return list(zip([self.start, *door_edges[1::2]], [*door_edges[::2], self.end], strict=True))


class Room:
    """A rectangle between the corners `low` and `high`."""

    def __init__(self, low: np.ndarray, high: np.ndarray) -> None:
        self.low = low
        self.high = high
        self.walls = [
            Wall(axis, corner[1 - axis], inward_sign, low[axis], high[axis])
            for axis in (0, 1)
            for corner, inward_sign in ((low, 1), (high, -1))
        ]

    def make_box(self, inset: Any, bottom: float, top: float) -> np.ndarray:
        return np.array([[*self.low + inset, bottom], [*self.high - inset, top]])


def generate_floor_plan(rng: np.random.Generator) -> list[trimesh.Trimesh]:
    """Return a wall mesh and a floor mesh per room, followed by one mesh for all untextured boxes."""
    size = rng.uniform((8, 6.5), (13, 10)).round(1)
    rooms = _split_into_rooms(np.zeros(2), size, rng)
    _add_doors(rooms, rng)
    meshes: list[trimesh.Trimesh] = []
    solid_boxes: SolidBoxes = []
    for room in rooms:
        wall_boxes = []
        for wall in room.walls:
            wall_boxes += _make_wall_boxes(wall)
            solid_boxes += _make_wall_trim(wall)
            is_exterior = wall.position in (0, size[1 - wall.axis])
            solid_boxes += _make_wall_decorations(wall, is_exterior, rng)
        meshes.append(_make_textured_mesh(wall_boxes, decor.make_wall_texture(rng)))
        meshes.append(_make_textured_mesh([room.make_box(0, -0.1, 0)], decor.make_floor_texture(rng)))
        half_size = (room.high - room.low) / 2
        ceiling = room.make_box(0, CEILING_HEIGHT, CEILING_HEIGHT + 0.1)
        lamp = room.make_box(half_size - 0.25, CEILING_HEIGHT - 0.08, CEILING_HEIGHT)
        solid_boxes += [(ceiling, decor.OFF_WHITE), (lamp, decor.WHITE)]
        if rng.random() < 0.5:
            rug = room.make_box(half_size * 0.6, 0, 0.01)
            solid_boxes.append((rug, decor.sample_colour(rng, 0.4, 0.65)))
        solid_boxes += _make_furniture(room, rng)
    boxes, colours = zip(*solid_boxes, strict=True)
    face_colours = np.repeat(np.array(colours, np.uint8), 12, 0)
    return [*meshes, _make_mesh(_triangulate_boxes(boxes), face_colors=face_colours)]


def _split_into_rooms(low: np.ndarray, high: np.ndarray, rng: np.random.Generator) -> list[Room]:
    """Split a rectangle recursively across its longer side, until no side exceeds `MAX_ROOM_SIDE`."""
    axis = (high - low).argmax()
    if high[axis] - low[axis] <= MAX_ROOM_SIDE:
        return [Room(low, high)]
    split_position = round(rng.uniform(low[axis] + MIN_ROOM_SIDE, high[axis] - MIN_ROOM_SIDE), 1)
    is_split_axis = np.arange(2) == axis
    lower_rooms = _split_into_rooms(low, np.where(is_split_axis, split_position, high), rng)
    upper_rooms = _split_into_rooms(np.where(is_split_axis, split_position, low), high, rng)
    return lower_rooms + upper_rooms


def _add_doors(rooms: list[Room], rng: np.random.Generator) -> None:
    """Add the doors of a random spanning tree of `rooms`, and each other possible door with probability 0.3."""
    connected_rooms = DisjointSet(rooms)
    room_pairs = list(itertools.combinations(rooms, 2))
    margin = DOOR_WIDTH / 2 + 0.2
    for pair_index in rng.permutation(len(room_pairs)):
        room, other_room = room_pairs[pair_index]
        for wall, other_wall in itertools.product(room.walls, other_room.walls):
            min_centre = max(wall.start, other_wall.start) + margin
            max_centre = min(wall.end, other_wall.end) - margin
            if not (_are_back_to_back(wall, other_wall) and min_centre < max_centre + 1e-6):
                continue
            if connected_rooms.merge(room, other_room) or rng.random() < 0.3:
                centre = min_centre + rng.random() * (max_centre - min_centre)
                wall.door_centres.append(centre)
                other_wall.door_centres.append(centre)


def _are_back_to_back(wall: Wall, other: Wall) -> bool:
    return wall.axis == other.axis and wall.position == other.position and wall.inward_sign == -other.inward_sign


def _make_wall_boxes(wall: Wall) -> list[np.ndarray]:
    """Return the textured boxes of a wall: its segments, and the lintel above each door."""
    depth_range = (-WALL_HALF_THICKNESS, 0)
    boxes = [wall.make_box(segment, depth_range, (0, CEILING_HEIGHT)) for segment in wall.list_segments()]
    for centre in wall.door_centres:
        door_range = (centre - DOOR_WIDTH / 2, centre + DOOR_WIDTH / 2)
        boxes.append(wall.make_box(door_range, depth_range, (DOOR_HEIGHT, CEILING_HEIGHT)))
    return boxes


def _make_wall_trim(wall: Wall) -> SolidBoxes:
    """Return the skirting boards and the door frames of a wall."""
    boxes = [wall.make_box(segment, (0, 0.015), (0, 0.1)) for segment in wall.list_segments()]
    depth_range = (-WALL_HALF_THICKNESS, 0.02)
    for centre in wall.door_centres:
        left = centre - DOOR_WIDTH / 2
        right = centre + DOOR_WIDTH / 2
        boxes.append(wall.make_box((left - 0.06, right + 0.06), depth_range, (DOOR_HEIGHT - 0.02, DOOR_HEIGHT + 0.06)))
        for jamb_range in ((left - 0.06, left + 0.02), (right - 0.02, right + 0.06)):
            boxes.append(wall.make_box(jamb_range, depth_range, (0, DOOR_HEIGHT - 0.02)))
    return [(box, decor.WHITE) for box in boxes]


def _make_wall_decorations(wall: Wall, is_exterior: bool, rng: np.random.Generator) -> SolidBoxes:
    """Return windows for an exterior wall, or pictures for an interior one."""
    solid_boxes: SolidBoxes = []
    for start, end in wall.list_segments():
        decoration = decor.make_window() if is_exterior else decor.make_picture(rng)
        free_length = end - start - 0.6 - decor.measure_footprint(decoration)[0]
        if free_length > 0 and rng.random() < 0.8:
            solid_boxes += _align_to_wall(wall, start + 0.3 + rng.random() * free_length, decoration)
    return solid_boxes


def _make_furniture(room: Room, rng: np.random.Generator) -> SolidBoxes:
    """Return furniture at random positions along the walls, omitting pieces for which no position is found."""
    solid_boxes: SolidBoxes = []
    occupied_footprints = [
        wall.make_box((centre - 0.1, centre + 0.1), (0, 0.5), (0, 0))[:, :2]
        for wall in room.walls
        for centre in wall.door_centres
    ]
    for piece in decor.sample_furniture(rng):
        width, depth = decor.measure_footprint(piece)
        for _ in range(PLACEMENT_ATTEMPTS):
            wall = room.walls[rng.integers(4)]
            start = rng.uniform(wall.start + 0.1, wall.end - 0.1 - width)
            footprint = wall.make_box((start, start + width), (0, depth), (0, 0))[:, :2]
            room_depth = (room.high - room.low)[1 - wall.axis]
            fits = depth + MIN_FURNITURE_GAP + 2 * WALL_HALF_THICKNESS < room_depth
            if fits and all(_measure_gap(footprint, other) > MIN_FURNITURE_GAP for other in occupied_footprints):
                occupied_footprints.append(footprint)
                solid_boxes += _align_to_wall(wall, start, piece)
                break
    return solid_boxes


def _measure_gap(footprint: np.ndarray, other: np.ndarray) -> float:
    """Return the larger of the gaps between two rectangles along x and along y."""
    return np.maximum(footprint[0] - other[1], other[0] - footprint[1]).max()


def _align_to_wall(wall: Wall, start: float, boxes: list[decor.ColouredBox]) -> SolidBoxes:
    """Convert `boxes` to world coordinates, with their origin at `start` along `wall`."""
    return [
        (wall.make_box(np.add(length_range, start), depth_range, z_range), colour)
        for length_range, depth_range, z_range, colour in boxes
    ]


def _triangulate_boxes(boxes: Any) -> Any:
    """Return the vertices of the triangles, with shape (box count, 12, 3, 3)."""
    low, high = np.array(boxes).transpose(1, 0, 2)[:, :, None, None]
    return np.where(_UNIT_CUBE.triangles > 0.5, high, low)


def _make_textured_mesh(boxes: list[np.ndarray], image: Any) -> trimesh.Trimesh:
    triangles = _triangulate_boxes(boxes)
    uv = np.take_along_axis(triangles, _FACE_AXES[None, :, None], 3).reshape(-1, 2)  # The texture repeats every metre.
    material = trimesh.visual.material.PBRMaterial(baseColorTexture=image, metallicFactor=0.0)
    return _make_mesh(triangles, visual=trimesh.visual.TextureVisuals(uv, material))


def _make_mesh(triangles: np.ndarray, **appearance: Any) -> trimesh.Trimesh:
    vertices = triangles.reshape(-1, 3)
    return trimesh.Trimesh(vertices, np.arange(len(vertices)).reshape(-1, 3), process=False, **appearance)
