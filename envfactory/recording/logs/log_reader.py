"""Reads an episode log of envfactory, or a monitor file of Stable-Baselines3, in chunks."""

import contextlib
import csv
import itertools
import json
import math
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, TextIO

import numpy as np

from envfactory.config.validation import LOG_COLUMNS

CHUNK_SIZE = 2**20
"""In characters."""
MAX_HEADER_LINES = 100
BOUNDED_COLUMNS = ("l", "t", "rank", "restarted")
"""The columns whose values are between 0 and `MAX_COLUMN_VALUE` in every valid row."""
MAX_COLUMN_VALUE = 1e12
INTEGER_COLUMNS = ("l", "rank", "restarted")

ProblemCallback = Callable[[str], None]
"""Receives a message that describes a problem with a file."""


class InvalidLogError(ValueError):
    """The file is not an episode log."""


class SavedLog:
    """An episode log on disk. `is_native` is True if envfactory wrote it."""

    def __init__(self, path: Path, report: ProblemCallback) -> None:
        """Read the header and the column names, but no rows."""
        self.path = path
        self._report = report
        with self._open_file() as file:
            lines = [file.readline(CHUNK_SIZE) for _ in range(MAX_HEADER_LINES)]
        for (start, line), delimiter in itertools.product(enumerate(lines), ",;\t"):  # noqa: B007
            names = [name.strip() for name in _split_cells(line, delimiter)]
            if {"r", "l", "t"} <= {name.lower() for name in names}:
                break
        else:
            raise InvalidLogError("it has no line that names the columns r, l and t")
        names = [name if name.lower() in names or name.lower() not in LOG_COLUMNS else name.lower() for name in names]
        self._delimiter = delimiter
        self._column_count = len(names)
        self._first_row = start + 1
        self.header = _parse_header(lines[:start])
        self.is_native = "rank" in names
        if not self.header:
            report(f"{path} lacks a first line of # and JSON with t_start. Its rows are still used.")
        self.info_columns = [name for name in dict.fromkeys(names) if name and name not in LOG_COLUMNS]
        """The columns after `LOG_COLUMNS`."""
        numeric_columns = {
            name: names.index(name) for name in ("r", *BOUNDED_COLUMNS, *self.info_columns) if name in names
        }
        self._numeric_columns = numeric_columns
        self._converters: dict[Any, Callable[[str], float]] = {
            names.index(name): _parse_info_cell for name in self.info_columns if not self.is_native
        }
        self._task_column = names.index("task") if "task" in names else None
        # Parsing dominates the time to read a long log, so use the fastest sufficient types.
        types: dict[int | None, Any] = {
            index: np.int64 if name in INTEGER_COLUMNS else float for name, index in numeric_columns.items()
        }
        tasks = self.header.get("tasks")
        if isinstance(tasks, list) and len(tasks) > 1:
            types[self._task_column] = object
        self._dtype = np.dtype([("", types.get(index, "U1")) for index in range(len(names))])

    @property
    def name(self) -> str:
        """The run ID. In a file of Stable-Baselines3, it is the rank or a name that the user chose."""
        return self.path.name.removesuffix("monitor.csv").removesuffix(".")

    @property
    def split(self) -> str:
        return "val" if self.path.parent.name == "val" else "train"

    @property
    def run_directory(self) -> Path:
        return self.path.parents[1] if self.path.parent.name in ("train", "val") else self.path.parent

    def iter_chunks(self) -> Iterator[dict[str, np.ndarray]]:
        """Yield the valid rows as columns, and report invalid rows.

        The columns are `r`, `BOUNDED_COLUMNS`, `info_columns` and, if the run has several tasks, `task`.
        """
        last_time = time_offset = 0.0
        for table in self._iter_tables():
            times = table[f"f{self._numeric_columns['t']}"]
            if self.is_native and (np.diff(times) < 0).any():
                table = table[times.argsort(kind="stable")]
            chunk = {name: np.zeros(len(table), int) for name in ("rank", "restarted")}
            chunk |= {name: table[f"f{index}"] for name, index in self._numeric_columns.items()}
            chunk["task"] = np.full(len(table), "") if self._task_column is None else table[f"f{self._task_column}"]
            if not self.is_native:  # Stable-Baselines3 restarts `t` when it appends to a file.
                previous_times = np.append(last_time, chunk["t"][:-1])
                offsets = time_offset + np.where(chunk["t"] < previous_times, previous_times, 0).cumsum()
                last_time = chunk["t"][-1]
                time_offset = offsets[-1]
                chunk["t"] = chunk["t"] + offsets
            yield chunk

    def _open_file(self) -> TextIO:
        return self.path.open(encoding="utf-8-sig", errors="replace")

    def _iter_tables(self) -> Iterator[np.ndarray]:
        line_number = self._first_row
        damaged_count = 0
        first_damaged_line = 0
        with self._open_file() as file:
            for _ in range(self._first_row):
                file.readline(CHUNK_SIZE)
            while text := file.read(CHUNK_SIZE) + file.readline(CHUNK_SIZE):
                lines = self._fill_empty_cells(text).split("\n")
                table = self._parse_lines(lines)
                if table is None:
                    lines = text.split("\n")
                    rows = list(map(self._parse_line, lines))
                    table = np.array(list(filter(None, rows)), self._dtype)
                    for index, line in enumerate(lines[:-1]):  # The last line of a live run may be incomplete.
                        if not rows[index] and line.strip(",; \t"):
                            damaged_count += 1
                            if not first_damaged_line:
                                first_damaged_line = line_number + index + 1
                line_number += len(lines) - 1
                if len(table):
                    yield table
                if lines[-1] and len(text) < CHUNK_SIZE:  # Further data from a live run would continue that line.
                    break
        if damaged_count:
            location = f"{damaged_count:,}, from line {first_damaged_line:,} on"
            self._report(f"{self.path} has damaged lines, which are skipped: {location}.")

    def _fill_empty_cells(self, text: str) -> str:
        """Replace empty cells with "nan", because NumPy rejects an empty numeric cell."""
        delimiter = self._delimiter
        for _ in range(min(len(self.info_columns) - 1, 2)):  # One pass fills every second consecutive cell.
            text = text.replace(delimiter * 2, f"{delimiter}nan{delimiter}")
        return text.replace(f"{delimiter}\n", f"{delimiter}nan\n") if self.info_columns else text

    def _parse_lines(self, lines: list[str]) -> np.ndarray | None:
        """Parse all `lines` with NumPy, which is fast. Return None if any line is invalid."""
        lines = list(filter(None, lines))
        if not lines:
            return None
        try:
            table = np.loadtxt(
                lines,
                self._dtype,
                comments=None,
                delimiter=self._delimiter,
                converters=self._converters,
                quotechar='"',
                ndmin=1,
            )
        except ValueError:
            return None
        bounded_columns = [
            table[f"f{index}"] for name, index in self._numeric_columns.items() if name in BOUNDED_COLUMNS
        ]
        is_valid = all(0 <= column.min() <= column.max() < MAX_COLUMN_VALUE for column in bounded_columns)
        return table if is_valid and len(table) == len(lines) else None

    def _parse_line(self, line: str) -> tuple[Any, ...] | None:
        cells: list[Any] = _split_cells(line, self._delimiter)
        if len(cells) != self._column_count:
            return None
        for name, index in self._numeric_columns.items():
            is_missing_info = name in self.info_columns and not cells[index].strip()
            try:
                cells[index] = math.nan if is_missing_info else self._converters.get(index, float)(cells[index])
            except ValueError:
                return None
            if name in BOUNDED_COLUMNS and not 0 <= cells[index] < MAX_COLUMN_VALUE:
                return None
        return tuple(cells)


def _split_cells(line: str, delimiter: str) -> list[str]:
    """Split one line. Lines are parsed separately, so that a stray quote affects no other row."""
    try:
        return next(csv.reader([line], delimiter=delimiter)) if '"' in line else line.split(delimiter)
    except csv.Error:
        return []


def _parse_info_cell(cell: str) -> float:
    """Parse an info value, which Stable-Baselines3 writes with `str`. Return NaN unless it is a number or a bool."""
    text = cell.strip().lower()
    if text in ("true", "false"):
        return float(text == "true")
    try:
        return float(text)
    except ValueError:
        return math.nan


def _parse_header(lines: list[str]) -> dict[str, Any]:
    for line in lines:
        with contextlib.suppress(ValueError, KeyError, TypeError, RecursionError):
            header = json.loads(line.strip(",; \t\n").removeprefix("#"))
            if 0 <= header["t_start"] < 1e11:
                return header
    return {}
