"""Groups runs that differ only in their seed, and averages their curves, for the dashboard and `envfactory plot`."""

import json
import math
import re
from collections import defaultdict
from collections.abc import Mapping, Sequence
from pathlib import PurePath
from typing import Any, NamedTuple

import numpy as np

from envfactory.config.options import OPTION_SPECS, MustMatch
from envfactory.recording.curve import MAX_POINTS
from envfactory.recording.sub_runs import RunIdentity, count_common_parts, disambiguate_names
from envfactory.recording.task import compute_fingerprint

SEED_PATTERN = re.compile(r"(?<![a-z])seed[-_= ]?(\d{1,30})", re.IGNORECASE)
SEED_WILDCARD = "seed*"
DEFAULT_PAGE = "main"
BAND_OPACITY = 0.2
COMPARED_OPTIONS = (
    *(
        name
        for name, spec in OPTION_SPECS.items()
        if spec.must_match is not MustMatch.NOT_REQUIRED and name != "replica"
    ),
    "batch_size",
    "reset_options",
)
"""The options that change what an agent experiences."""


class SeedGroup(NamedTuple):
    """Two or more runs that differ only in their seed."""

    label: str
    indices: list[int]


class MeanCurve(NamedTuple):
    """The mean, the sample standard deviation and the number of the curves that cover each of `x`."""

    x: np.ndarray
    mean: np.ndarray
    deviation: np.ndarray
    run_count: np.ndarray


def identify_run(record: Mapping[str, Any], path: str, start_time: float) -> RunIdentity:
    """Return the identity of the run at `path`. If `record` has no seed, as in SB3's files, `path` may supply it."""
    seed = record["seed"]
    if seed is None:
        seed = next(map(int, reversed(SEED_PATTERN.findall(path))), None)
    parts = [
        SEED_WILDCARD if part == str(seed) else SEED_PATTERN.sub(SEED_WILDCARD, part) for part in PurePath(path).parts
    ]
    options = [record["options"].get(name) or None for name in COMPARED_OPTIONS]
    # A record describes some callables by their repr, which has a memory address.
    options = json.loads(re.sub(r" at 0x[0-9a-f]+", "", json.dumps(options)))
    return RunIdentity(str(PurePath(*parts)), compute_fingerprint([record["task_id"], options]), seed, start_time)


def find_seed_groups(runs: Sequence[RunIdentity]) -> list[SeedGroup]:
    """Return the groups among `runs`. If several runs of a group have the same seed, only the latest is a member."""
    indices_by_seed: defaultdict[tuple[str, str], dict[int, int]] = defaultdict(dict)
    for index, run in sorted(enumerate(runs), key=lambda item: item[1].start_time):
        if run.seed is not None:
            indices_by_seed[run.path, run.options_key][run.seed] = index
    groups = {key: sorted(indices.values()) for key, indices in indices_by_seed.items() if len(indices) > 1}
    path_names = _get_path_names({run.path for run in runs})
    names = disambiguate_names({f"{options_key}{path}": path_names[path] for path, options_key in groups})
    return [
        SeedGroup(f"{name}, mean ± SD of {len(indices)} seeds".removeprefix(", "), indices)
        for name, indices in zip(names.values(), groups.values(), strict=True)
    ]


def _get_path_names(paths: set[str]) -> dict[str, str]:
    """Name each path by its parts below the common ancestor, without those that are only a seed or the default page."""
    parts = {
        path: [part for part in PurePath(path).parts if part not in (SEED_WILDCARD, DEFAULT_PAGE)] for path in paths
    }
    depth = count_common_parts([path_parts[:-1] for path_parts in parts.values()])
    return {path: "/".join(path_parts[depth:]) for path, path_parts in parts.items()}


def compute_mean_curve(curves: Sequence[tuple[Sequence[float], Sequence[float | None]]]) -> MeanCurve:
    """Average `curves`, which are nonempty pairs of ascending x values and y values, at up to `MAX_POINTS` of their x.

    Each curve is interpolated linearly and never extrapolated, and non-finite values are excluded. The result is
    limited to the range that at least half of the curves cover, if there is one.
    """
    x = np.unique(np.concatenate([curve_x for curve_x, _ in curves]))
    is_in_range = np.sum([(curve_x[0] <= x) & (x <= curve_x[-1]) for curve_x, _ in curves], axis=0) >= len(curves) / 2
    if is_in_range.any():
        x = x[is_in_range]
    x = x[np.linspace(0, len(x) - 1, min(len(x), MAX_POINTS)).round().astype(int)]
    with np.errstate(all="ignore"):  # A return can be infinite, and then no value may remain at some x.
        values = np.array([np.interp(x, curve_x, np.array(y, float), math.nan, math.nan) for curve_x, y in curves])
        is_finite = np.isfinite(values)
        run_count = is_finite.sum(axis=0)
        mean = values.sum(axis=0, where=is_finite) / run_count
        variance = np.square(values - mean).sum(axis=0, where=is_finite) / np.maximum(run_count - 1, 1)
    return MeanCurve(x, mean, np.sqrt(variance), run_count)
