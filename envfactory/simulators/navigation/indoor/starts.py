"""Assigns the starts of a `start_locations_file` to the storeys of a scene."""

from envfactory.core.errors import OptionError
from envfactory.simulators.navigation.drawing import Point
from envfactory.simulators.navigation.indoor.floors import AGENT_HEIGHT, MAX_CLIMB, Floor
from envfactory.simulators.navigation.starts import StartLocations


def assign_starts_to_floors(locations: StartLocations, floors: list[Floor], scene: object) -> list[tuple[Floor, Point]]:
    """Return each start with its floor. A start without z gets the lowest floor on which it is walkable."""
    starts = []
    for line_number, start in locations.starts_by_line.items():
        x, y = start[:2]
        candidates = floors
        if len(start) == 3:
            candidates = [floor for floor in floors if -MAX_CLIMB <= start[2] - floor.height <= AGENT_HEIGHT]
        floor = next((floor for floor in candidates if floor.is_walkable(x, y)), None)
        if floor is None:
            raise OptionError(
                f"{locations.path}, line {line_number}: {tuple(start)} is off the floor of {scene}. A start must be in "
                "metres with z up, in the largest connected part of a storey, and 0.15 m clear of walls and furniture."
            )
        starts.append((floor, (x, y)))
    return starts
