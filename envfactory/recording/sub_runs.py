"""Groups processes into runs, and gives runs and tasks distinct colors and names."""

import colorsys
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

PALETTE = ("#1f77b4", "#ff7f0e", "#2ca02c", "#d62728", "#9467bd", "#8c564b", "#e377c2", "#17becf", "#bcbd22", "#7f7f7f")
GOLDEN_RATIO = 0.618034


class RunIdentity(NamedTuple):
    """The properties of a run that determine which other runs differ from it only in their seed."""

    path: str
    """The run's directory, or else its page name, with a wildcard instead of each seed."""
    options_key: str
    seed: int | None
    start_time: float


@dataclass(frozen=True)
class SubRun:
    """The portion of a run in one process: the entire run, a replica, or a thunk of `call_to_run`."""

    id: str
    group_key: str
    """Equal for sub-runs that may belong to one run: those with the same task and directory."""
    first_rank: int
    last_rank: int
    seed: int | None
    start_time: float
    """The Unix time of the start."""
    label: str = ""
    directory: str = ""
    """The run directory, or "" if there is none."""
    identity: RunIdentity | None = None

    def overlaps(self, other: "SubRun") -> bool:
        return self.first_rank <= other.last_rank and other.first_rank <= self.last_rank


def group_runs(sub_runs: Iterable[SubRun]) -> list[list[SubRun]]:
    """Group sub-runs into runs, oldest run first. Each run is a list that starts with its lowest rank.

    A sub-run joins a run that has its `group_key` and none of its ranks. A run with the same seed is preferred, and
    then the one with the nearest start time.
    """
    runs: dict[SubRun, list[SubRun]] = {}
    remaining = sorted(sub_runs, key=lambda sub_run: (sub_run.first_rank, sub_run.start_time))
    while remaining:
        # Each iteration assigns the sub-runs with one first rank, best match first, so none displaces a better one.
        unassigned = [sub_run for sub_run in remaining if sub_run.first_rank == remaining[0].first_rank]
        del remaining[: len(unassigned)]
        pairs = [
            (sub_run, leader) for sub_run in unassigned for leader in runs if leader.group_key == sub_run.group_key
        ]
        pairs.sort(key=lambda pair: (pair[0].seed != pair[1].seed, abs(pair[0].start_time - pair[1].start_time)))
        for sub_run, leader in pairs:
            if sub_run in unassigned and not any(map(sub_run.overlaps, runs[leader])):
                runs[leader].append(sub_run)
                unassigned.remove(sub_run)
        runs |= {sub_run: [sub_run] for sub_run in unassigned}
    return sorted(runs.values(), key=lambda run: run[0].start_time)


def get_color(index: int) -> str:
    """Return the color of the run with `index`. Beyond `PALETTE`, each hue is far from the previous few."""
    if index < len(PALETTE):
        return PALETTE[index]
    rgb = colorsys.hsv_to_rgb(index * GOLDEN_RATIO % 1, 0.8, 0.75)
    return "#" + bytes(round(255 * channel) for channel in rgb).hex()


def count_common_parts(paths: Sequence[Sequence[str]]) -> int:
    """Return the number of leading parts that all `paths` share."""
    levels = list(zip(*paths, strict=False))
    return next((index for index, names in enumerate(levels) if len(set(names)) > 1), len(levels))


def disambiguate_names(names: dict[str, str]) -> dict[str, str]:
    """Return `names`, which is keyed by a hash, with a prefix of the key appended to each repeated name."""
    first_ids = {name: task_id for task_id, name in reversed(names.items())}
    return {key: name if first_ids[name] == key else f"{name} [{key[:6]}]" for key, name in names.items()}
