"""Finds the runs in log directories."""

import os
import sys
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

from envfactory.recording.curve import Curve, is_info_metric, merge_curves
from envfactory.recording.logs.log_reader import InvalidLogError, ProblemCallback, SavedLog
from envfactory.recording.logs.saved_sub_run import SavedSubRun
from envfactory.recording.seed_groups import identify_run
from envfactory.recording.sub_runs import RunIdentity, group_runs

MAX_NAMED_FILES = 5


@dataclass
class SavedRun:
    """A run that was loaded from its files."""

    sub_runs: list[SavedSubRun]
    """The first has the lowest rank, and provides the run's directory and record."""

    def __post_init__(self) -> None:
        self.directory = self.sub_runs[0].directory
        self.record = self.sub_runs[0].record
        run_task_id = self.record["task_id"]
        for sub_run in self.sub_runs:
            task_id = sub_run.record["task_id"]
            if task_id != run_task_id:  # A thunk of 0.1.0 has no record, so it derives a different task ID.
                curves = sub_run.curve_set.curves.items()
                sub_run.curve_set.curves = {
                    (run_task_id, *key[1:]): curve for key, curve in curves if key[0] == task_id
                }

    def get_identity(self) -> RunIdentity:
        first = self.sub_runs[0]
        path = Path(os.path.realpath(self.directory))
        if not (first.logs[0].is_native or first.name.isdecimal()):  # Each such file of SB3 is a separate run.
            path /= first.name
        return identify_run(self.record, str(path), first.metadata.start_time)

    def get_curve(self, task_id: str, split: str, metric: str) -> Curve:
        """Return the merged curve of all sub-runs."""
        curves = [sub_run.curve_set.get_curve(task_id, split, metric) for sub_run in self.sub_runs]
        length_curves = [sub_run.curve_set.get_curve(task_id, split, "l") for sub_run in self.sub_runs]
        start_times = [sub_run.metadata.start_time for sub_run in self.sub_runs]
        return merge_curves(curves, start_times, length_curves if is_info_metric(metric) else ())


def print_problem(message: str) -> None:
    print(f"envfactory: {message}", file=sys.stderr)


def find_runs(roots: Sequence[Path], report: ProblemCallback = print_problem) -> list[SavedRun]:
    """Return every run below `roots`, oldest first. `report` receives a message for each unusable file."""
    logs: defaultdict[tuple[Path, str], list[SavedLog]] = defaultdict(list)
    paths = {os.path.realpath(path): path for root in roots for path in _find_logs(root.expanduser(), report)}
    for path in sorted(paths.values()):
        try:
            if path.stat().st_size:  # The file is empty while a run starts, or if its disk is full.
                log = SavedLog(path, report)
                logs[log.run_directory, log.name].append(log)
        except (OSError, InvalidLogError) as error:
            report(f"{path} is skipped: {getattr(error, 'strerror', error)}.")
    sub_runs = {}
    for sub_run_logs in logs.values():
        try:
            saved = SavedSubRun(sub_run_logs, report)
            sub_runs[saved.metadata] = saved
        except OSError as error:  # A concurrent restore may rename the log.
            report(f"{sub_run_logs[0].path} is skipped: {error.strerror}.")
    return [SavedRun([sub_runs[sub_run] for sub_run in run]) for run in group_runs(sub_runs)]


def get_short_names(runs: Sequence[SavedRun]) -> dict[Path, str]:
    """Map each run's directory to the path suffix that distinguishes it from the others."""
    common = os.path.commonpath([run.directory.parent for run in runs]) if runs else ""
    return {run.directory: run.directory.relative_to(common).as_posix() for run in runs}


def _walk_paths(root: Path) -> Iterator[Path]:
    """Yield the paths below `root`, visiting each directory once.

    Symbolic links to directories are followed last. They matter because runs are often on another disk.
    """
    visited = set()
    roots = [root.resolve()]
    for current_root in roots:
        for directory, subdirectories, file_names in os.walk(current_root):
            resolved = Path(directory).resolve()
            if resolved in visited:
                subdirectories.clear()
                continue
            visited.add(resolved)
            roots += filter(Path.is_symlink, (Path(directory, name) for name in sorted(subdirectories)))
            yield from (Path(directory, name) for name in (*file_names, *subdirectories))


def _find_logs(root: Path, report: ProblemCallback) -> list[Path]:
    if not root.is_dir():
        raise NotADirectoryError(f"{root} is not a directory. Pass the log_dir of a run.")
    csv_paths = sorted(path for path in _walk_paths(root) if path.suffix == ".csv" and not path.name.startswith("._"))
    ignored = [str(path) for path in csv_paths if not path.name.endswith("monitor.csv")]
    if ignored:
        suffix = f" and {len(ignored) - MAX_NAMED_FILES:,} more" if len(ignored) > MAX_NAMED_FILES else ""
        report(f"Only files named *monitor.csv are read, and not {', '.join(ignored[:MAX_NAMED_FILES])}{suffix}.")
    if len(ignored) == len(csv_paths):
        raise FileNotFoundError(f"{root} holds no episode logs (*monitor.csv). Pass the log_dir of a run.")
    return [path for path in csv_paths if path.name.endswith("monitor.csv")]
