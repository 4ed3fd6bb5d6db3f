"""Parses `start_locations_file`: a CSV of x,y or x,y,z with optional goals, typed or exported from a spreadsheet."""

import csv
import math
import re
from collections.abc import Collection, Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from envfactory.core.errors import OptionError
from envfactory.simulators.navigation.scenes import check_file
from envfactory.utils.names import check_keys

_COMMENT_PATTERN = re.compile(r"#(?!N/A|[A-Z/0]+[!?]|#+$)")  # Excludes spreadsheet errors, such as #REF!
_TITLE_PATTERN = re.compile(r"(?i)(?!(nan?|inf|none|null)$)[^\W\d]{2}\D*")
_GOAL_WORDS = {"goal", "target", "end"}
_COORDINATE_WORDS = {"x", "y", "gx", "gy"}


@dataclass
class StartLocations:
    """The contents of one file, by line number."""

    path: Path
    starts_by_line: dict[int, list[float]]
    goals_by_line: dict[int, list[float]]
    """Has only the lines with a goal."""


def read_start_locations(file: Any, with_goals: bool = False) -> StartLocations:
    """Parse a file. With `with_goals`, a goal may follow each start, or be in columns such as `goal_x`."""
    path = check_file("start_locations_file", file)
    locations = StartLocations(path, {}, {})
    start_columns: list[int] = []
    goal_columns: list[int] = []
    first_column = 0
    for line_number, cells in _read_rows(path):
        source = f"{path}, line {line_number}"
        if not locations.starts_by_line and _is_title_or_header(cells, after_header=bool(start_columns)):
            header = _parse_header(cells, with_goals, source)
            if header:
                start_columns, goal_columns = header
            continue
        if _COMMENT_PATTERN.match(cells[0]):
            continue
        if start_columns:
            selected_cells = [cells[column] if column < len(cells) else "" for column in start_columns + goal_columns]
        else:
            # Without a header, the empty cells before the first start are a margin that every row must have.
            if not locations.starts_by_line:
                first_column = next(column for column, cell in enumerate(cells) if cell)
            selected_cells = [] if any(cells[:first_column]) else cells[first_column:]
        numbers = [number for number in map(_parse_number, selected_cells) if number is not None]
        dimensions = len(start_columns) or _infer_dimensions(len(numbers), with_goals)
        if len(numbers) != len(selected_cells) or dimensions not in (2, 3):
            goal_hint = ", and as many for a goal if there is one" if with_goals else ""
            raise OptionError(f"{source}: expected the numbers x,y or x,y,z{goal_hint}, not {str(cells)[:80]}.")
        locations.starts_by_line[line_number] = numbers[:dimensions]
        if numbers[dimensions:]:
            locations.goals_by_line[line_number] = numbers[dimensions:]
    if not locations.starts_by_line:
        raise OptionError(f"{path} has no starts. Write one per row, as x,y or x,y,z.")
    return locations


def read_starts_by_scene(
    setting: Any, scene_names: Collection[str], with_goals: bool = False
) -> dict[str, StartLocations]:
    """Parse a `setting` that is None, one file for all scenes, or a dict from scene name to file."""
    if setting is None:
        return {}
    if not isinstance(setting, Mapping):
        return dict.fromkeys(scene_names, read_start_locations(setting, with_goals))
    check_keys(setting, scene_names, "start_locations_file, whose keys are scene names")
    return {name: read_start_locations(file, with_goals) for name, file in setting.items()}


def _read_rows(path: Path) -> Iterator[tuple[int, list[str]]]:
    """Yield the line number and the cells of each non-empty row, without trailing empty cells."""
    text = path.read_text("utf-8-sig", "replace")  # Only numbers are used, so a title may have another encoding.
    if "\0" in text:
        raise OptionError(f"{path} is not UTF-8 text. Save it as CSV UTF-8.")
    lines = text.split("\n")
    delimiter = _detect_delimiter(lines)
    for line_number, line in enumerate(lines, 1):
        try:
            cells = [cell.strip() for cell in next(csv.reader([line], delimiter=delimiter, skipinitialspace=True))]
        except csv.Error as error:
            raise OptionError(f"{path}, line {line_number}: {error}.") from error
        while cells and not cells[-1]:
            cells.pop()
        if cells:
            yield line_number, cells


def _detect_delimiter(lines: list[str]) -> str:
    """Return the first candidate that occurs in at least half of the lines with digits, or else a space."""
    data_lines = [line.strip() for line in lines if re.search(r"\d", line) and not line.startswith("#")]
    for delimiter in ";\t|,":
        if 2 * sum(delimiter in line for line in data_lines) >= len(data_lines):
            return delimiter
    return " "


def _is_title_or_header(cells: list[str], after_header: bool) -> bool:
    """Return whether a row is not data. A title may contain a number, as in `Floor, 2`; a mistyped start is data."""
    number_count = sum(_parse_number(cell) is not None for cell in cells)
    if number_count == 0:
        return not all(re.match(r"\W*\d", cell) for cell in cells)
    return number_count == 1 and not after_header and bool(_TITLE_PATTERN.fullmatch(cells[0]))


def _parse_header(cells: list[str], with_goals: bool, source: str) -> tuple[list[int], list[int]] | None:
    """Return the column indices of the start and of the goal, or None if the row is only a title."""
    start_columns = _find_axis_columns(cells, for_goal=False)
    goal_columns = _find_axis_columns(cells, for_goal=True)
    if not with_goals:
        start_columns = start_columns or goal_columns
        goal_columns = []
    if not start_columns:
        return None
    if with_goals and not goal_columns:
        other_cells = [cell for column, cell in enumerate(cells) if column not in start_columns]
        if any(_COORDINATE_WORDS & _split_words(cell) for cell in other_cells):
            raise OptionError(f"{source}: name the goal columns goal_x and goal_y, not {other_cells}.")
    return start_columns, goal_columns


def _find_axis_columns(cells: list[str], for_goal: bool) -> list[int]:
    """Return the indices of the x, y and optional z columns of a header, or an empty list.

    Start columns have names such as `X`, `start_x` or `x (m)`, and goal columns such as `goal_x` or `target x`.
    """
    columns_by_word: dict[str, int] = {}
    for column, cell in enumerate(cells):
        words = _split_words(cell)
        if for_goal == bool(_GOAL_WORDS & words):
            for word in words:
                columns_by_word.setdefault(word, column)
    x, y, z = map(columns_by_word.get, "xyz")
    if x is None or y is None or x == y:
        return []
    return [x, y] if z is None else [x, y, z]


def _infer_dimensions(number_count: int, with_goals: bool) -> int:
    """Return how many of the numbers in a row without a header belong to the start."""
    return number_count // 2 if with_goals and number_count in (4, 6) else number_count


def _split_words(cell: str) -> set[str]:
    """Return the lower-case words of a cell, splitting camelCase too."""
    return set(re.findall("[a-z]+", re.sub("(?<=[a-z])(?=[A-Z])", " ", cell).casefold()))


def _parse_number(cell: str) -> float | None:
    """Return a finite number, or None. A comma is a decimal separator, since coordinates are below 1,000 m."""
    try:
        number = float(cell.replace(",", ".").replace("\N{MINUS SIGN}", "-"))
    except ValueError:
        return None
    return number if math.isfinite(number) and abs(number) < 1e9 else None
