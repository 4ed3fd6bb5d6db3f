"""Tests of the mean curves of runs that differ only in their seed."""

import functools
import math

import numpy as np
import pytest
from dashboard_support import get_plot_points, run_dashboard, write_log
from hypothesis import given, settings
from hypothesis import strategies as st
from support import collect_rollout, skip_if_missing, wait_until
from toys import Counter
from video_support import find_free_port, needs_visdom

from envfactory import vectorized
from envfactory.cli import main
from envfactory.cli.plot import draw_curves
from envfactory.recording.curve import MAX_POINTS
from envfactory.recording.logs.saved_runs import find_runs
from envfactory.recording.seed_groups import compute_mean_curve

needs_matplotlib = skip_if_missing("matplotlib")


def write_run(log_dir, seed, env="CartPole-v1", steps=60, **options):
    with vectorized(env, seed, log_dir=log_dir, vis_interval=None, backend="inline", **options) as envs:
        collect_rollout(envs, steps)


def get_legend(directory):
    return [text.get_text() for text in draw_curves(find_runs([directory]), "steps").legends[0].get_texts()]


def test_mean_interpolates_and_ends_where_most_runs_have_ended():
    curve = compute_mean_curve([([0, 10], [0, 10]), ([0, 5, 20], [2, 7, 22]), ([0, 20, 90], [4, 24, 0])])
    assert curve.x.tolist() == [0, 5, 10, 20]
    assert curve.mean.tolist() == [2, 7, 12, 23]
    assert curve.deviation == pytest.approx([2, 2, 2, math.sqrt(2)])
    assert curve.run_count.tolist() == [3, 3, 3, 2]


def test_mean_excludes_non_finite_values_and_accepts_disjoint_curves():
    curve = compute_mean_curve([([1, 2, 3], [math.inf, None, 1]), ([1, 2, 3], [4, math.nan, 3])])
    np.testing.assert_array_equal(curve.mean, [4, math.nan, 2])
    assert compute_mean_curve([([x], [2 * x]) for x in (1, 2, 3)]).mean.tolist() == [2, 4, 6]


@settings(max_examples=30, deadline=None, derandomize=True)
@given(st.integers(0, 1000), st.integers(2, 6), st.integers(1, 2 * MAX_POINTS))
def test_mean_of_aligned_curves_matches_numpy(seed, run_count, point_count):
    values = np.random.default_rng(seed).normal(size=(run_count, point_count))
    curve = compute_mean_curve([(range(point_count), row) for row in values])
    assert len(curve.x) == min(point_count, MAX_POINTS)
    assert curve.mean == pytest.approx(values.mean(axis=0)[curve.x])
    assert curve.deviation == pytest.approx(values.std(axis=0, ddof=1)[curve.x])


@needs_matplotlib
@pytest.mark.parametrize(
    ("runs", "expected"),
    [
        ([("ppo", 0), ("ppo", 1)], ["ppo"]),
        ([("ppo/seed1", 1), ("ppo/seed2", 2), ("dqn/seed1", 1), ("dqn/seed2", 2)], ["ppo", "dqn"]),
        ([("ppo/1", 1), ("ppo/2", 2)], ["ppo"]),
        ([("ppo_seed=1", 1), ("ppo_seed=20", 20)], ["ppo_seed*"]),
        ([("lr_1", 1), ("lr_2", 2)], [None, None]),
        ([("ppo", 0), ("ppo", 0)], [None, None]),
        ([("ppo", 0), ("ppo", 1), ("ppo", 1)], ["ppo", None]),
    ],
)
def test_runs_are_grouped_by_directory_and_seed(tmp_path, runs, expected):
    for directory, seed in runs:
        write_run(tmp_path / directory, seed, Counter, steps=3)
    names = [text.partition(",")[0] if text.endswith("mean ± SD of 2 seeds") else None for text in get_legend(tmp_path)]
    assert names == expected


@needs_matplotlib
def test_runs_with_different_options_form_separate_groups(tmp_path):
    reward_fns = [functools.partial(lambda step: step.reward) for _ in range(2)]  # Their reprs have addresses.
    for seed in (0, 1):
        write_run(tmp_path, seed, reward_fn=reward_fns[seed])
        write_run(tmp_path, seed + 2, num_envs=2)
    write_run(tmp_path, 4, steps=1, num_envs=2)  # It has no episode, so it is not counted.
    legend = get_legend(tmp_path)
    assert len(set(legend)) == 2
    assert all(text.endswith("of 2 seeds") for text in legend)


@needs_matplotlib
def test_plot_draws_band_and_separate_runs_of_sb3(tmp_path):
    for seed, name in [(1, "0"), (3, "0"), (1, "eval")]:
        rows = [f"{seed * n},10,{n}\n" for n in (1, 2)]
        write_log(tmp_path / f"seed{seed}" / f"{name}.monitor.csv", rows, "r,l,t", t_start=1e9 + len(name) + seed)
    expected = {
        "mean": [[2, 4], [1, 2]],
        "both": [[2, 4], [1, 2], [3, 6], [1, 2]],
        "separate": [[1, 2], [3, 6], [1, 2]],
    }
    for mode, y_values in expected.items():
        (axes,) = draw_curves(find_runs([tmp_path]), "steps", mode).axes
        assert [list(line.get_ydata()) for line in axes.lines] == y_values
        band_limits = [band.get_paths()[0].get_extents().intervaly for band in axes.collections]
        assert band_limits == ([] if mode == "separate" else [pytest.approx([2 - math.sqrt(2), 4 + math.sqrt(8)])])
    assert main(["plot", str(tmp_path), "--seeds", "both", "-o", str(tmp_path / "curves.png")]) == 0


@needs_matplotlib
@needs_visdom
@pytest.mark.usefixtures("short_post_intervals")
def test_dashboard_averages_saved_and_live_runs_as_plot_does(tmp_path):
    options = {"visdom": True, "visdom_port": find_free_port()}
    write_run(tmp_path / "ppo" / "seed1", 1, steps=200, **options)
    with run_dashboard(tmp_path, "ppo", port=options["visdom_port"]) as (_, address):
        write_run(tmp_path / "ppo" / "seed2", 2, steps=200, **options)
        wait_until(lambda: len(get_plot_points(address, "main", "CartPole-v1: episode return")) == 4)
        x, y = get_plot_points(address, "main", "CartPole-v1: episode return")[-1]
    (line,) = draw_curves(find_runs([tmp_path]), "steps").axes[0].lines
    assert x == list(line.get_xdata())
    assert y == pytest.approx(line.get_ydata(), rel=1e-5)
