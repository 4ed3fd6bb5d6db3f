"""The maps of the navigation tasks: random floor plans on a grid, and their UDMF text."""

import itertools
from collections.abc import Iterator
from dataclasses import dataclass, field

import numpy as np

PLAYER = 1
GOAL = 20000
OBSTACLES = (32, 33, 35, 37, 47, 48, 2028)
"""Editor numbers of pillars, lamps and the like. Like the player, each fills a square 32 units wide."""
ACTORS = f"actor Goal : GreenTorch {GOAL} {{ -SOLID +ISMONSTER +FRIENDLY }}"
"""Goals are not solid, so any distance to one is reachable. FRIENDLY gives them a distinct color on the automap."""

ROOM_SIZE = 384
CEILING_HEIGHT = 128
DOOR_HEIGHT = 96
OBSTACLE_SPACING = 80
CLEARANCE = 40
PLACEMENT_STEP = 8
MAX_OBSTACLES = 12
MAX_GOALS = 8
CELL = 40
"""The width of a house's grid cell, in map units."""
HOUSE_CELLS = 35
ROOMS_ACROSS = 3
DOOR_CELLS = 3
EXTRA_DOOR_PROBABILITY = 0.3
WALL = -1
# Rooms cycle through these textures. Randomization samples a replacement for each name.
_WALLS = ("STARTAN2", "BRICK7", "STONE2", "WOOD1", "GRAY1", "MARBLE1", "BROWN1", "STARG3", "PANEL4")
_FLOORS = ("FLOOR4_8", "FLOOR0_1", "FLAT5_1")
_CEILING = "CEIL3_5"


@dataclass
class Layout:
    """A floor plan with its objects. Cell `[i, j]` starts at x = `i * cell_size` and y = `j * cell_size`."""

    sectors: np.ndarray
    """For each cell, its sector's index or WALL. Rooms come first, then doorways."""
    cell_size: int
    room_count: int
    start: tuple[int, int]
    angle: int
    goals: list[tuple[int, int]] = field(default_factory=list)
    """The goals' positions, sorted by distance from `start`."""
    obstacles: dict[tuple[int, int], int] = field(default_factory=dict)

    def to_udmf(self) -> str:
        things = {self.start: PLAYER} | dict.fromkeys(self.goals, GOAL) | self.obstacles
        blocks = ['namespace="zdoom";']
        for (x, y), thing_type in things.items():
            blocks.append(f"thing{{x={x}.0;y={y}.0;angle={self.angle};type={thing_type};single=true;skill3=true;}}")
        for sector in range(self.sectors.max() + 1):
            blocks.append(
                f"sector{{heightceiling={CEILING_HEIGHT if sector < self.room_count else DOOR_HEIGHT};lightlevel=208;"
                f'texturefloor="{_FLOORS[sector % len(_FLOORS)]}";textureceiling="{_CEILING}";}}'
            )
        vertices: dict[tuple[int, int], int] = {}
        sidedef_indices = itertools.count()
        for start, end, right, left in self._iter_borders():
            v1, v2 = (vertices.setdefault(corner, len(vertices)) for corner in (start, end))
            line = f"linedef{{v1={v1};v2={v2};sidefront={next(sidedef_indices)};"
            if left == WALL:
                blocks += [line + "blocking=true;}", _format_sidedef(right, "middle")]
            else:
                blocks += [
                    line + f"sideback={next(sidedef_indices)};twosided=true;}}",
                    _format_sidedef(right, "top"),
                    _format_sidedef(left, "top"),
                ]
        blocks += [f"vertex{{x={i * self.cell_size}.0;y={j * self.cell_size}.0;}}" for i, j in vertices]
        return "\n".join(blocks)

    def _iter_borders(self) -> Iterator[tuple[tuple[int, int], tuple[int, int], int, int]]:
        """Yield each straight border between sectors as (start, end, right sector, left sector or WALL)."""
        padded = np.full(np.add(self.sectors.shape, 2), WALL)
        padded[1:-1, 1:-1] = self.sectors
        for is_vertical, grid in ((True, padded), (False, padded.T)):
            for line in np.flatnonzero((grid[1:] != grid[:-1]).any(1)).tolist():
                cell_pairs = zip(*grid[line : line + 2].tolist(), strict=True)
                run_end = -1
                for (before, after), run in itertools.groupby(cell_pairs):
                    run_start = run_end
                    run_end += len(list(run))
                    if before == after:
                        continue
                    start = (line, run_start) if is_vertical else (run_end, line)
                    end = (line, run_end) if is_vertical else (run_start, line)
                    if after == WALL:
                        yield end, start, before, after
                    else:
                        yield start, end, after, before


def _format_sidedef(sector: int, surface: str) -> str:
    return f'sidedef{{sector={sector};texture{surface}="{_WALLS[sector % len(_WALLS)]}";}}'


def generate_room(rng: np.random.Generator, goal_count: int, obstacle_count: int, goal_distance: float) -> Layout:
    """Generate a square room. The player fits between any two obstacles, so every free position is reachable."""
    axis = np.arange(32, ROOM_SIZE - 31, PLACEMENT_STEP)

    def sample_positions(allowed: np.ndarray, count: int, spacing: int) -> list[tuple[int, int]]:
        """Sample up to `count` positions, and clear the area around each in the masks `allowed` and `free`."""
        positions: list[tuple[int, int]] = []
        while len(positions) < count and allowed.any():
            candidates = np.flatnonzero(allowed)
            i, j = divmod(int(candidates[rng.integers(len(candidates))]), len(axis))
            positions.append((int(axis[i]), int(axis[j])))
            for mask, distance in ((allowed, spacing), (free, CLEARANCE)):
                radius = distance // PLACEMENT_STEP - 1
                mask[max(i - radius, 0) : i + radius + 1, max(j - radius, 0) : j + radius + 1] = False
        return positions

    while True:
        free = np.ones((len(axis), len(axis)), bool)
        [(x, y)] = sample_positions(free, 1, CLEARANCE)
        obstacle_positions = sample_positions(free.copy(), obstacle_count, OBSTACLE_SPACING)
        far_enough = (axis[:, None] - x) ** 2 + (axis - y) ** 2 >= (goal_distance + CLEARANCE) ** 2
        goal_positions = sample_positions(free & far_enough, goal_count, CLEARANCE)
        # Goals at equal distances share a key, which rejects the layout: the nearest goal must be unique.
        goals_by_distance = {(goal[0] - x) ** 2 + (goal[1] - y) ** 2: goal for goal in goal_positions}
        if len(obstacle_positions) == obstacle_count and len(goals_by_distance) == goal_count:
            obstacles = {position: OBSTACLES[rng.integers(len(OBSTACLES))] for position in obstacle_positions}
            goals = [goals_by_distance[distance] for distance in sorted(goals_by_distance)]
            return Layout(np.zeros((1, 1), int), ROOM_SIZE, 1, (x, y), int(rng.integers(360)), goals, obstacles)


def generate_house(rng: np.random.Generator) -> Layout:
    """Generate a grid of rooms of random sizes, all connected by doorways."""
    sectors = np.full((HOUSE_CELLS, HOUSE_CELLS), WALL)
    x_spans = _sample_room_spans(rng)
    y_spans = _sample_room_spans(rng)
    rooms = list(itertools.product(x_spans, y_spans))
    for index, cells in enumerate(rooms):
        sectors[cells] = index
    neighbors = [(index, index + ROOMS_ACROSS) for index in range(len(rooms) - ROOMS_ACROSS)]
    neighbors += [(index, index + 1) for index in range(len(rooms)) if (index + 1) % ROOMS_ACROSS]
    components = np.arange(len(rooms))  # The connected component of each room.
    for first, second in rng.permutation(neighbors).tolist():
        if components[first] != components[second] or rng.random() < EXTRA_DOOR_PROBABILITY:
            components[components == components[second]] = components[first]
            x_span, y_span = rooms[first]
            if second == first + 1:
                _add_doorway(rng, sectors.T, y_span.stop, x_span)
            else:
                _add_doorway(rng, sectors, x_span.stop, y_span)
    start_room = rooms[rng.integers(len(rooms))]
    x, y = (int(rng.integers(span.start + 1, span.stop) * CELL) for span in start_room)
    return Layout(sectors, CELL, len(rooms), (x, y), int(rng.integers(360)))


def _add_doorway(rng: np.random.Generator, sectors: np.ndarray, wall_index: int, span: slice) -> None:
    """Add a doorway sector to the wall `sectors[wall_index]`, at a random position within `span`."""
    start = rng.integers(span.start + 1, span.stop - DOOR_CELLS)
    sectors[wall_index, start : start + DOOR_CELLS] = sectors.max() + 1


def _sample_room_spans(rng: np.random.Generator) -> list[slice]:
    """Return the cells of each room along one axis, with a wall one cell thick between neighbors."""
    walls = [k * HOUSE_CELLS // ROOMS_ACROSS + int(rng.integers(-2, 3)) for k in range(1, ROOMS_ACROSS)]
    return [slice(before + 1, after) for before, after in itertools.pairwise([-1, *walls, HOUSE_CELLS])]
