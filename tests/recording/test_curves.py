"""Tests of curves, and of the grouping of processes into runs."""

import itertools

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from envfactory.recording.curve import MAX_POINTS, Curve, CurveSet, merge_curves, sum_speeds
from envfactory.recording.sub_runs import SubRun, get_color, group_runs


def make_curve(values, times=None, steps=None):
    counts = np.arange(1, len(values) + 1)
    return Curve().with_values(
        counts if times is None else times, counts if steps is None else steps, values, counts * 0 + 1
    )


@settings(max_examples=60, deadline=None, derandomize=True)
@given(st.integers(1, 5000), st.lists(st.integers(0, 5000), max_size=6), st.floats(-1e6, 1e6))
def test_curve_is_bounded_spans_run_and_is_independent_of_chunking(count, boundaries, level):
    x = np.arange(1, count + 1)
    y = level + x % 7
    chunked_curve = Curve()
    for start, end in itertools.pairwise([0, *sorted(boundaries), count]):
        chunked_curve = chunked_curve.with_values(x[start:end], x[start:end], y[start:end], np.ones(count)[start:end])
    xs, ys = make_curve(y).compute_xy("steps")
    assert xs == chunked_curve.compute_xy("steps")[0]
    assert ys == pytest.approx(chunked_curve.compute_xy("steps")[1], abs=1e-6)
    assert min(count, MAX_POINTS // 2) <= len(xs) <= MAX_POINTS
    assert xs[-1] == count
    assert (np.diff(xs) > 0).all()
    assert level - 1e-6 <= min(ys)
    assert max(ys) <= level + 6 + 1e-6


@pytest.mark.parametrize("count", [5, 30, 100, 400, 100_000])
def test_smoothing_does_not_lag(count):
    x, y = make_curve(np.arange(1, count + 1)).compute_xy("steps")
    assert y == pytest.approx(x, abs=0 if count <= 30 else count * 0.011)


def test_validation_round_is_one_unsmoothed_point():
    training_curve = make_curve(np.zeros(80), times=np.arange(80) // 10 * 100)
    round_indices = np.repeat(np.arange(8), 50)
    rounds = make_curve(round_indices**2 + np.tile([-1, 1], 200), times=round_indices * 100 + 1 + np.arange(400) % 50)
    assert rounds.compute_xy("steps", training_curve) == ([10 * (n + 1) for n in range(8)], [n**2 for n in range(8)])


def test_curves_are_merged_by_episode_end_time():
    first = make_curve([1, 3], [1, 3], [10, 20])
    second = make_curve([2, 4], [1, 3], [5, 10])
    assert merge_curves([first, Curve(), second], [100, 100, 101]).compute_xy("steps") == (
        [10, 15, 25, 30],
        [1, 2, 3, 4],
    )


def test_speeds_of_running_processes_are_summed():
    speeds = []
    for rate, seconds in ((100, 30), (10, 10)):
        curve_set = CurveSet()
        times = np.arange(0, seconds + 0.1, 0.25)
        curve_set.add_step_counts(times, rate * times)
        speeds.append(curve_set.speed)
    minutes, speed = sum_speeds(speeds, [0, 0]).compute_xy("minutes")
    assert minutes[-1] == 0.5
    assert speed[:10] == pytest.approx([110] * 10)
    assert speed[-10:] == pytest.approx([100] * 10)


@settings(max_examples=60, deadline=None, derandomize=True)
@given(st.lists(st.integers(1, 4), min_size=1, max_size=5), st.randoms(), st.booleans())
def test_group_runs_separates_launches_in_any_replica_order(sizes, random, same_seed):
    launches = [
        [
            SubRun(f"{n} {k}", "", 8 * k, 8 * k + 7, 0 if same_seed else n, 100 * n + random.random())
            for k in range(size)
        ]
        for n, size in enumerate(sizes)
    ]
    sub_runs = list(itertools.chain(*launches))
    assert group_runs(random.sample(sub_runs, len(sub_runs))) == launches


def test_runs_have_distinct_colors():
    assert len(set(map(get_color, range(100)))) == 100
