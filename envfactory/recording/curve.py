"""Learning curves of bounded size, shared by the dashboard and `envfactory plot`."""

import math
from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

MAX_POINTS = 500
MAX_SMOOTHING_RADIUS = 5
"""The maximum number of neighbors on each side that a point is averaged with."""
POINTS_PER_RADIUS = 40
MAX_LAG_SECONDS = 5.0
"""How long the updates of one process may lag behind those of another."""
TIME, STEPS, SUM, WEIGHT = range(4)
TRAINING_STEP_CURVES = {"clock": ("train", "l"), "noted clock": ("val", "_step")}
"""The split and metric of each curve that gives the training step at a given time. Summed episode lengths lag behind
if episodes are long, and older logs lack the steps recorded during validation. The keys are part of the wire format."""


@dataclass(frozen=True, eq=False)
class Curve:
    """Weighted values, pooled into points of equal weight. The weight doubles when `MAX_POINTS` is exceeded."""

    points: np.ndarray = field(default_factory=lambda: np.empty((0, 4)))
    """One row per point: the time and step count of its last value, the sum of its values, and their total weight."""

    def __len__(self) -> int:
        return len(self.points)

    def with_values(self, *columns: np.ndarray) -> "Curve":
        """Return a curve with additional values, passed as the columns of `points`."""
        points = np.concatenate([self.points, np.column_stack(columns)])
        if not len(points):
            return self
        weights = points[:, WEIGHT].cumsum()
        size = 2 ** max(0, math.ceil(math.log2(weights[-1] / MAX_POINTS)))
        return Curve(_pool_points(points, np.ceil(weights / size)))

    def get_steps(self, times: np.ndarray) -> np.ndarray:
        """Return the step count of the last point at or before each of `times`, or 0 if there is none."""
        return np.append(0, self.points[:, STEPS])[self.points[:, TIME].searchsorted(times, "right")]

    def compute_xy(self, unit: str, *training_curves: "Curve") -> tuple[list[float], list[float]]:
        """Return the x values and the smoothed y values.

        Args:
            unit: The unit of x: "minutes" or "steps".
            *training_curves: For a validation curve, the `TRAINING_STEP_CURVES` that supply its steps.
        """
        points = self.points.copy()
        if not len(points):
            return [], []
        if unit == "minutes":
            points[:, STEPS] = points[:, TIME] / 60
        elif any(training_curves):
            points[:, STEPS] = np.max([curve.get_steps(points[:, TIME]) for curve in training_curves], axis=0)
        groups = points[:, STEPS].copy()  # The episodes of one validation round share an x value, and form one point.
        if len(points) > 1 and points[-1, WEIGHT] < points[-2, WEIGHT] / 2:  # The last point has too few values.
            groups[groups == groups[-2]] = groups[-1]
        points = _pool_points(points, groups)
        # The window is centered, so the curve does not lag. Short curves are not smoothed.
        radius = min(len(points) // POINTS_PER_RADIUS, MAX_SMOOTHING_RADIUS)
        window = np.ones(1 + 2 * radius)
        sums = np.convolve(points[:, SUM], window, "same")
        weights = np.convolve(points[:, WEIGHT], window, "same")
        return points[:, STEPS].tolist(), (sums / weights).tolist()


EMPTY_CURVE = Curve()


def _pool_points(points: np.ndarray, groups: np.ndarray) -> np.ndarray:
    """Merge consecutive points that have the same value in `groups`."""
    first_indices = np.flatnonzero(np.diff(groups, prepend=-math.inf))
    last_indices = np.append(first_indices[1:], len(points)) - 1
    with np.errstate(all="ignore"):  # A return can be infinite.
        sums = np.add.reduceat(points[:, SUM:], first_indices)
    return np.column_stack([points[last_indices, :SUM], sums])


def is_info_metric(metric: str) -> bool:
    """Return whether `metric` is a logged info key, which some episodes may lack."""
    return metric not in ("r", "l", "_step")


def merge_curves(curves: Sequence[Curve], start_times: Sequence[float], length_curves: Sequence[Curve] = ()) -> Curve:
    """Merge the curves of processes that started at `start_times` into one curve over their total steps.

    `length_curves` are the processes' episode lengths. They supply the steps of episodes that lack a value in `curves`.
    """
    if len(curves) == 1:
        return curves[0]
    point_arrays = _align_times(curves, start_times)
    for points in point_arrays:
        points[:, STEPS] = np.diff(points[:, STEPS], prepend=0)
    points = np.concatenate([EMPTY_CURVE.points, *point_arrays])
    points = points[points[:, TIME].argsort(kind="stable")]
    points[:, STEPS] = points[:, STEPS].cumsum()
    if any(length_curves):
        total_steps = merge_curves(length_curves, start_times).get_steps(points[:, TIME])
        points[:, STEPS] = np.maximum(points[:, STEPS], total_steps)
    return EMPTY_CURVE.with_values(*points.T)


def sum_speeds(speeds: Sequence[Curve], start_times: Sequence[float]) -> Curve:
    """Return the total speed of processes that started at `start_times`."""
    point_arrays = _align_times(speeds, start_times)
    if len(point_arrays) < 2:
        return Curve(*point_arrays)
    end_times = [points[-1, TIME] for points in point_arrays]
    times = np.linspace(max(end_times), min(points[0, TIME] for points in point_arrays), max(map(len, point_arrays)))[
        ::-1
    ]
    total = np.zeros(len(times))
    for points in point_arrays:
        is_running = (points[0, TIME] - points[0, WEIGHT] <= times) & (times <= points[-1, TIME] + MAX_LAG_SECONDS)
        total += is_running * np.interp(times, points[:, TIME], points[:, SUM] / points[:, WEIGHT])
    return Curve(np.column_stack([times, np.zeros(len(times)), total, np.ones(len(times))]))


def _align_times(curves: Sequence[Curve], start_times: Sequence[float]) -> list[np.ndarray]:
    """Return the points of each nonempty curve, with times relative to the earliest of `start_times`."""
    pairs = zip(curves, start_times, strict=True)
    return [curve.points + np.array([start - min(start_times), 0, 0, 0]) for curve, start in pairs if curve]


class CurveSet:
    """All curves of one process, built from the training loop or from its logs."""

    def __init__(self) -> None:
        self.curves: dict[tuple[str, str, str], Curve] = {}
        """By task ID, split and metric. A metric is a column of the episode log."""
        self.step_totals: dict[tuple[str, str], float] = {}
        """The steps of the episodes so far, by task ID and split."""
        self.speed = EMPTY_CURVE
        # The times and values of the step offsets that no episode has reached yet, by task id and split.
        self._step_offsets: defaultdict[tuple[str, str], list[tuple[float, int]]] = defaultdict(list)

    def get_curve(self, task_id: str, split: str, metric: str) -> Curve:
        return self.curves.get((task_id, split, metric), EMPTY_CURVE)

    def add_episodes(
        self, task_id: str, split: str, times: np.ndarray, restarted: np.ndarray, metrics: Mapping[str, np.ndarray]
    ) -> None:
        """Add episodes. `metrics` has "r", "l" and the logged info keys, which are NaN if an episode lacks them."""
        if not len(times):
            return
        previous_steps = self.step_totals.get((task_id, split), 0)
        steps = previous_steps + metrics["l"].cumsum() + self._pop_step_offsets(task_id, split, times)
        self.step_totals[task_id, split] = float(steps[-1])
        # Episodes that end together share one offset, which the first of them may not outweigh if it is negative.
        steps = np.maximum.accumulate(steps.clip(previous_steps))
        for name, values in metrics.items():
            mask = restarted == 0  # The return of a crashed episode does not measure the agent.
            if name != "r":
                mask &= ~np.isnan(values)
            count = np.count_nonzero(mask)
            if count:
                columns = times[mask], steps[mask], values[mask], np.ones(count)
                self.curves[task_id, split, name] = self.get_curve(task_id, split, name).with_values(*columns)

    def add_step_offset(self, task_id: str, split: str, seconds: float, offset: int) -> None:
        """Shift the episodes that end from `seconds` on by `offset` steps. Call it before they are added."""
        self._step_offsets[task_id, split].append((seconds, offset))

    def _pop_step_offsets(self, task_id: str, split: str, times: np.ndarray) -> np.ndarray | int:
        """Remove the offsets up to the last of `times`, and return their cumulative sum at each of `times`."""
        offsets = sorted(self._step_offsets.pop((task_id, split), ()))
        if not offsets:
            return 0
        offset_times, values = np.transpose(offsets)
        counts = offset_times.searchsorted(times, "right")
        self._step_offsets[task_id, split] = offsets[counts[-1] :]
        return np.append(0, values.cumsum())[counts]

    def add_training_steps(self, task_ids: Sequence[str], times: np.ndarray, steps: np.ndarray) -> None:
        """Add the training steps recorded at `times` during validation. `task_ids` has one ID per block of envs."""
        ones = np.ones(len(times))
        for task_id, block_count in Counter(task_ids).items():
            key = (task_id, *TRAINING_STEP_CURVES["noted clock"])
            task_steps = steps * block_count // len(task_ids)
            self.curves[key] = self.get_curve(*key).with_values(times, task_steps, ones, ones)

    def list_metrics(self, task_id: str) -> list[str]:
        """Return the metrics of a task that have values to plot."""
        keys = [key for key in self.curves if key[0] == task_id and key[1:] != TRAINING_STEP_CURVES["noted clock"]]
        return list(dict.fromkeys(metric for _, _, metric in keys))

    def add_step_counts(self, times: np.ndarray, steps: np.ndarray) -> None:
        """Extend the speed curve with the step rate between consecutive samples."""
        columns = np.array([times[1:], steps[1:], np.diff(steps), np.diff(times)])
        self.speed = self.speed.with_values(*columns[:, (columns[WEIGHT] > 0) & (columns[SUM] >= 0)])

    def get_state(self) -> dict[str, Any]:
        steps = dict(self.step_totals)
        for key, offsets in self._step_offsets.items():
            steps[key] = steps.get(key, 0) + sum(offset for _, offset in offsets)
        return {
            "curves": [(key, curve.points.copy()) for key, curve in self.curves.items()],
            "steps": list(steps.items()),
            "speed": self.speed.points.copy(),
        }

    def set_state(self, state: Mapping[str, Any], splits: Sequence[str]) -> None:
        """Restore the speed curve and the curves of `splits`."""
        self.curves = {key: curve for key, curve in self.curves.items() if key[1] not in splits}
        self.curves |= {key: Curve(np.array(points)) for key, points in state["curves"] if key[1] in splits}
        self.step_totals = {key: steps for key, steps in self.step_totals.items() if key[1] not in splits}
        self.step_totals |= {key: steps for key, steps in state["steps"] if key[1] in splits}
        self.speed = Curve(np.array(state["speed"]))
        for task_id, split in list(self._step_offsets):
            if split in splits:
                del self._step_offsets[task_id, split]
