"""Plot the learning curves of finished or active runs to a PNG file.

Each task has one plot of its returns and one for each logged info entry. Each run has one color, with a solid line for
training and a dotted line for validation. Runs that differ only in their seed are drawn as one mean with a band.
"""

import argparse
import math
import textwrap
from pathlib import Path
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from envfactory.recording.logs.saved_runs import SavedRun

MAX_TITLE_CHARACTERS = 60
MAX_LEGEND_CHARACTERS = 80
DEFAULT_FILE_NAME = "curves.png"
_LINE_STYLES = {"train": ".-", "val": ".:"}

Curves = dict[str, tuple[list[float], list[float]]]
"""The x and y values of one run, by split."""


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("log_dirs", nargs="+", type=Path, metavar="LOG_DIR", help="directories to search for runs")
    add("-o", "--output", type=Path, default=Path(DEFAULT_FILE_NAME), help="output path (default: %(default)s)")
    add("--x", choices=["steps", "minutes"], default="steps", help="unit of the x axis (default: %(default)s)")
    add(
        "--seeds",
        choices=["mean", "separate", "both"],
        default="mean",
        help="how to draw runs that differ only in their seed (default: %(default)s)",
    )


def main(arguments: argparse.Namespace) -> int:
    from envfactory.recording.logs.saved_runs import find_runs

    figure = draw_curves(find_runs(arguments.log_dirs), arguments.x, arguments.seeds)
    output_path = _resolve_output_path(arguments.output.expanduser())
    output_path.parent.mkdir(parents=True, exist_ok=True)
    figure.savefig(output_path, dpi=120)
    print(output_path)
    return 0


def _resolve_output_path(path: Path) -> Path:
    if path.suffix:
        return path
    if path.is_dir():
        return path / DEFAULT_FILE_NAME
    return path.with_suffix(".png")


def draw_curves(runs: list["SavedRun"], x_axis: str, seed_mode: str = "mean") -> Any:
    """Return a matplotlib figure with one plot per task and metric, for the values of `--x` and `--seeds`."""
    from envfactory.core.errors import require_module
    from envfactory.recording.logs.saved_runs import get_short_names
    from envfactory.recording.seed_groups import find_seed_groups
    from envfactory.recording.sub_runs import disambiguate_names, get_color

    task_names = disambiguate_names(
        {task["task_id"]: task["task_name"] for run in runs for task in run.record["tasks"]}
    )
    plots = [(task_id, metric) for task_id in task_names for metric in _list_plotted_metrics(runs, task_id)]
    if not plots:
        raise ValueError("No episode has ended in these runs, so there is nothing to plot.")
    column_count = math.ceil(math.sqrt(len(plots)))
    row_count = math.ceil(len(plots) / column_count)
    figure = require_module("matplotlib.figure", "dashboard").Figure(layout="constrained")
    directory_names = get_short_names(runs)
    runs = [run for run in runs if any(sub_run.curve_set.curves for sub_run in run.sub_runs)]
    groups = [] if seed_mode == "separate" else find_seed_groups([run.get_identity() for run in runs])
    grouped_indices = {index for group in groups for index in group.indices}
    # Each mean and each remaining run has one color and one legend entry.
    entries = [(group.indices, group.label) for group in groups]
    entries += [
        ([index], _format_run_label(run, directory_names[run.directory]))
        for index, run in enumerate(runs)
        if index not in grouped_indices
    ]
    entries.sort()
    legend_entries: dict[int, tuple[Any, str]] = {}
    for plot_index, (task_id, metric) in enumerate(plots, 1):
        axes = figure.add_subplot(row_count, column_count, plot_index)
        run_curves = [_compute_curves(run, task_id, metric, x_axis) for run in runs]
        for entry_index, (run_indices, label) in enumerate(entries):
            members = {index: run_curves[index] for index in run_indices if run_curves[index]}
            if not members:
                continue
            color = get_color(entry_index)
            if len(run_indices) == 1:
                line = _draw_run(axes, run_curves[run_indices[0]], label, color=color)
            else:
                line = _draw_mean(axes, list(members.values()), label, color)
                if seed_mode == "both":
                    for index, curves in members.items():
                        run_label = _format_run_label(runs[index], directory_names[runs[index].directory])
                        _draw_run(axes, curves, run_label, color=color, linewidth=0.6, alpha=0.5)
            legend_entries.setdefault(entry_index, (line, label))
        _label_axes(axes, task_names[task_id], metric, x_axis)
    legend_inches = _add_legend(figure, [legend_entries[index] for index in sorted(legend_entries)], column_count)
    figure.set_size_inches(7 * column_count, 4.5 * row_count + legend_inches)
    return figure


def _list_plotted_metrics(runs: list["SavedRun"], task_id: str) -> list[str]:
    """Return the metrics that any run has for `task_id`, except the episode length."""
    sub_runs = [sub_run for run in runs for sub_run in run.sub_runs]
    metrics = dict.fromkeys(metric for sub_run in sub_runs for metric in sub_run.curve_set.list_metrics(task_id))
    return [metric for metric in metrics if metric != "l"]


def _compute_curves(run: "SavedRun", task_id: str, metric: str, x_axis: str) -> Curves:
    """Return the x and y values of `run` for each split that has any."""
    from envfactory.recording.curve import TRAINING_STEP_CURVES

    curves = {}
    for split in _LINE_STYLES:
        curve = run.get_curve(task_id, split, metric)
        if not curve:
            continue
        step_curves = []
        if split == "val":  # Validation points are plotted against training steps.
            step_curves = [run.get_curve(task_id, *key) for key in TRAINING_STEP_CURVES.values()]
        curves[split] = curve.compute_xy(x_axis, *step_curves)
    return curves


def _draw_run(axes: Any, curves: Curves, label: str, **style: Any) -> Any:
    """Draw the training and validation `curves` of a run, and return the first line."""
    lines = []
    for split, (x_values, y_values) in curves.items():
        lines += axes.plot(x_values, y_values, _LINE_STYLES[split], markersize=2, label=f"{split}: {label}", **style)
    return lines[0]


def _draw_mean(axes: Any, members: list[Curves], label: str, color: str) -> Any:
    """Draw the mean and the band of `members` for each split, and return the first line."""
    from envfactory.recording.seed_groups import BAND_OPACITY, compute_mean_curve

    means = {}
    for split in _LINE_STYLES:
        split_curves = [curves[split] for curves in members if split in curves]
        if split_curves:
            x_values, mean, deviation, _ = compute_mean_curve(split_curves)
            axes.fill_between(
                x_values, mean - deviation, mean + deviation, color=color, alpha=BAND_OPACITY, linewidth=0
            )
            means[split] = x_values.tolist(), mean.tolist()
    return _draw_run(axes, means, label, color=color)


def _label_axes(axes: Any, task_name: str, metric: str, x_axis: str) -> None:
    x_label = "minutes" if x_axis == "minutes" else "training steps"
    if any(line.get_linestyle() == ":" for line in axes.lines):
        x_label += " (validation is dotted)"
    title = task_name if metric == "r" else f"{task_name}: {metric}"
    y_label = "episode return" if metric == "r" else metric
    # parse_math=False, because a name may contain dollar signs.
    axes.set_title(textwrap.fill(title, MAX_TITLE_CHARACTERS), parse_math=False)
    axes.set_ylabel(y_label, parse_math=False)
    axes.set_xlabel(x_label)
    axes.grid(alpha=0.3)


def _add_legend(figure: Any, entries: list[tuple[Any, str]], column_count: int) -> float:
    """Add a legend of (line, label) `entries` below the plots, and return its height in inches."""
    lines = [line for line, _ in entries]
    labels = [textwrap.fill(label, MAX_LEGEND_CHARACTERS) for _, label in entries]
    legend = figure.legend(
        lines, labels, loc="outside lower center", ncols=column_count, fontsize="small", frameon=False
    )
    for text in legend.get_texts():
        text.set_parse_math(False)
    return legend.get_window_extent().height / figure.dpi


def _format_run_label(run: "SavedRun", directory_name: str) -> str:
    seed = run.record["seed"]
    identifier = run.sub_runs[0].logs[0].path.name if seed is None else f"seed {seed}"
    start_time = run.record["started"][:16].replace("T", " ")
    return f"{directory_name}, {identifier}, {start_time}"
