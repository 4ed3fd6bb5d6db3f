"""Measures how step rates grow with the number of cores, and the two serial costs that limit that growth."""

import statistics
import time
from collections.abc import Iterator, Sequence
from functools import partial
from pathlib import Path
from typing import Any

from envfactory.bench import envs, report
from envfactory.bench.serial_share import format_auto_bound
from envfactory.bench.steppers import open_envfactory
from envfactory.bench.timing import measure_workload
from envfactory.bench.workloads import UPPER_BOUND, Workload
from envfactory.core.errors import require_module
from envfactory.utils import system

DEFAULT_ENV_COUNTS = {
    "Gym_HalfCheetah-v5": 1024,
    "Gym_InvertedPendulum-v5": 1024,
    "dm_cheetah.run": 128,  # envpool takes about 0.1 s of CPU time to build each dm_control env.
    "atari": 64,
    "own-100": 64,
}
"""The default workloads of the sweep."""
SERIAL_SHARE_TASKS = (
    "Gym_InvertedPendulum-v5",
    "Gym_InvertedDoublePendulum-v5",
    "Gym_Reacher-v5",
    "Gym_Hopper-v5",
    "Gym_HalfCheetah-v5",
    "dm_pendulum.swingup",
    "dm_reacher.hard",
    "dm_cartpole.swingup",
)
SERIAL_SHARE_ENV_COUNT = 1024
BOUND_CORE_COUNTS = (16, 64)
SHARD_CPU_WORKER_COUNT = 32


def list_core_counts() -> list[int]:
    """Return the powers of two below the number of usable cores, and that number."""
    core_count = system.count_usable_cores()
    return [2**exponent for exponent in range((core_count - 1).bit_length())] + [core_count]


def select_default_peers(workload: Workload) -> list[str]:
    """Return envpool if it has the task, and otherwise `AsyncVectorEnv` and the cores' limit."""
    return ["envpool"] if "envpool" in workload.steppers else ["Async", UPPER_BOUND]


def sweep_core_counts(
    workload: Workload, core_counts: Sequence[int], round_count: int, seconds: float
) -> Iterator[dict[str, Any]]:
    """Yield the result of `measure_workload` for each of the ascending `core_counts`, with "cores" and "efficiencies".

    A stepper's efficiency is its step rate per core, divided by that at the first core count.
    """
    base_rates: dict[str, float] = {}
    for core_count in core_counts:
        with system.restrict_affinity(core_count):
            result = measure_workload(workload, round_count, seconds, policy_seconds=0)
        rates_per_core = {name: statistics.median(rates) / core_count for name, rates in result["rates"].items()}
        base_rates = base_rates or rates_per_core
        efficiencies = {name: rate / base_rates[name] for name, rate in rates_per_core.items()}
        yield result | {"cores": core_count, "efficiencies": efficiencies}


def format_sweep(results: report.Results) -> str:
    """Format the results of `sweep_core_counts` in Markdown, with each suite's geometric means per core count."""
    peers = report.list_peers(results)
    header = ["Workload", "Envs", "Cores", "Steps/s", "Efficiency", "envpool's", *(f"x {peer}" for peer in peers)]
    rows = []
    for result in results:
        setup = [result["workload"], str(result["num_envs"]), str(result["cores"])]
        efficiencies = report.format_ratios(result["efficiencies"], ["envfactory", "envpool"])
        rows.append([*setup, report.format_rate(result), *efficiencies, *report.format_ratios(result["ratios"], peers)])
    for core_count in sorted({result["cores"] for result in results}):
        suite_means = report.compute_suite_means([result for result in results if result["cores"] == core_count])
        for title, means in suite_means.items():
            rows.append([f"**{title}**", "", str(core_count), "", "", "", *report.format_ratios(means, peers)])
    return report.format_markdown(header, rows)


def save_sweep_chart(results: report.Results, path: Path) -> None:
    """Save an image with one plot per workload of step rates against cores, and the line of perfect scaling."""
    sweeps: dict[str, report.Results] = {}
    for result in results:
        if result["rates"]:
            sweeps.setdefault(f"{result['workload']}, {result['num_envs']:,} envs", []).append(result)
    row_count = max(1, (len(sweeps) + 2) // 3)
    figure = require_module("matplotlib.figure", "dashboard").Figure((12, 3.2 * row_count), layout="constrained")
    for index, (title, sweep) in enumerate(sweeps.items(), 1):
        axes = figure.add_subplot(row_count, 3, index)
        core_counts = [result["cores"] for result in sweep]
        for name in sweep[0]["rates"]:
            rates = [statistics.median(result["rates"][name]) for result in sweep]
            axes.plot(core_counts, rates, "o-", label=name, color="#d9541e" if name == "envfactory" else None)
            if name == "envfactory":
                linear_rates = [rates[0] * core_count / core_counts[0] for core_count in core_counts]
                axes.plot(core_counts, linear_rates, ":", label="efficiency 1", color="#9aa5b1")
        axes.set_title(title, loc="left", fontsize=10)
        axes.set(xlabel="cores", ylabel="steps/s", xticks=core_counts, ylim=(0, None))
        axes.yaxis.set_major_formatter("{x:,.0f}")
        axes.spines[["top", "right"]].set_visible(False)
        axes.legend(frameon=False, fontsize=8)
    figure.savefig(path, dpi=100)


def format_serial_shares(results: report.Results) -> str:
    """Format each task's "serial_share" in Markdown, with Amdahl's bound on the efficiency of auto's layout."""
    header = ["Task", "Envs", "Serial share", *(f"Bound on {core_count} cores" for core_count in BOUND_CORE_COUNTS)]
    rows = []
    for result in results:
        share = result["serial_share"]
        bounds = [
            format_auto_bound(result["workload"], result["num_envs"], share, core_count)
            for core_count in BOUND_CORE_COUNTS
        ]
        rows.append([result["workload"], str(result["num_envs"]), f"{share:.1%}", *bounds])
    return report.format_markdown(header, rows)


def measure_cpu_per_shard(worker_count: int, info: dict[str, float], round_count: int, seconds: float) -> float:
    """Return the main process's CPU seconds per step, divided by `worker_count`, as the median over rounds.

    Each worker has one env that does no work and returns `info`. The fixed costs of a step are included.
    """
    env_fn = partial(envs.CpuBoundEnv, 0, info)
    round_results = []
    with open_envfactory(worker_count, env_fn, backend="process", num_workers=worker_count) as step:
        for _ in range(round_count + 1):
            shard_step_count = 0
            start_cpu_time = time.process_time()
            deadline = time.perf_counter() + seconds
            while not shard_step_count or time.perf_counter() < deadline:
                shard_step_count += step()
            round_results.append((time.process_time() - start_cpu_time) / shard_step_count)
    return statistics.median(round_results[1:])  # The first round is a warm-up.


def format_shard_cpu(results: report.Results) -> str:
    """Format each result's "cpu_seconds" in Markdown."""
    rows = [[result["infos"], str(result["workers"]), f"{result['cpu_seconds'] * 1e6:.1f} µs"] for result in results]
    return report.format_markdown(["Infos", "Workers", "Main process's CPU per shard and step"], rows)
