"""The arguments and the output of `envfactory bench --scaling`."""

import argparse
import json
import sys
from collections.abc import Sequence
from pathlib import Path

from envfactory.bench import report, scaling
from envfactory.bench.serial_share import measure_serial_share
from envfactory.bench.workloads import SUITES, Workload
from envfactory.config.validation import check_int
from envfactory.core.errors import MissingDependency
from envfactory.utils import system
from envfactory.utils.names import check_keys

SECTIONS = ("sweep", "serial-share", "shard-cpu")
CHART_FILE_NAME = "scaling.png"
_INFOS_BY_DESCRIPTION = {"none": {}, "two numbers": {"distance": 1.0, "speed": 2.0}}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    group = parser.add_argument_group("scaling", f"With --scaling, --only selects among {', '.join(SECTIONS)}.")
    scaling_help = f"sweep the number of cores, and plot the sweep in {CHART_FILE_NAME}, in --out or else here"
    group.add_argument("--scaling", action="store_true", help=scaling_help)
    cores_help = "numbers of cores; efficiency is relative to the lowest (default: 1, 2, 4 and so on, up to all)"
    group.add_argument("--cores", type=int, nargs="+", metavar="N", help=cores_help)


def check_arguments(arguments: argparse.Namespace) -> None:
    """Raise ValueError if an argument does not apply, with or without --scaling."""
    if not arguments.scaling:
        if arguments.cores:
            raise ValueError("--cores requires --scaling.")
        return
    flags = [f"--{name}" for name in ("wide", "busy", "policy_ms", "set", "python") if getattr(arguments, name)]
    if "gpu" in arguments.workloads:
        flags.append("the workload gpu")
    if flags:
        raise ValueError(f"--scaling cannot be combined with {', '.join(flags).replace('_', '-')}.")
    check_keys(arguments.only or (), SECTIONS, "--only")
    for core_count in arguments.cores or ():
        check_int("On this machine, --cores", core_count, 1, system.count_usable_cores())


def run_benchmark(
    arguments: argparse.Namespace, workloads: Sequence[Workload], round_count: int, seconds: float
) -> None:
    """Print each selected section's table when it is ready, and write the output files."""
    sections = arguments.only or SECTIONS
    results: dict[str, report.Results] = {}
    tables = []

    def add_section(name: str, section_results: report.Results, table: str) -> None:
        results[name] = section_results
        if section_results:
            tables.append(table)
            print(f"{table}\n", flush=True)

    if "sweep" in sections:
        core_counts = sorted(set(arguments.cores or scaling.list_core_counts()))
        sweep = _run_sweep(workloads, core_counts, round_count, seconds)
        add_section("sweep", sweep, scaling.format_sweep(sweep))
    if "serial-share" in sections:
        shares = _measure_serial_shares(arguments, workloads, seconds)
        add_section("serial_share", shares, scaling.format_serial_shares(shares))
    if "shard-cpu" in sections:
        shard_cpu = _measure_shard_cpu(round_count, seconds)
        add_section("shard_cpu", shard_cpu, scaling.format_shard_cpu(shard_cpu))
    if arguments.out:
        (arguments.out / "scaling.md").write_text("\n\n".join(tables) + "\n")
        (arguments.out / "scaling.json").write_text(json.dumps(results, indent=2))
    if "sweep" in sections:
        chart_path = (arguments.out or Path()) / CHART_FILE_NAME
        try:
            scaling.save_sweep_chart(results["sweep"], chart_path)
        except MissingDependency as error:
            print(f"Skipped the plot. {error}", file=sys.stderr)
        else:
            print(f"Saved the plot as {chart_path}", file=sys.stderr)


def _run_sweep(
    workloads: Sequence[Workload], core_counts: list[int], round_count: int, seconds: float
) -> report.Results:
    results = []
    for workload in workloads:
        for result in scaling.sweep_core_counts(workload, core_counts, round_count, seconds):
            results.append(result)
            print(f"cores={result['cores']}: {report.format_summary(result)}", file=sys.stderr, flush=True)
    return results


def _measure_serial_shares(
    arguments: argparse.Namespace, workloads: Sequence[Workload], seconds: float
) -> report.Results:
    """Measure the batched tasks among the named workloads or, if none is named, `SERIAL_SHARE_TASKS`."""
    if arguments.workloads:
        env_ids = [workload.title for workload in workloads if any(workload.title in ids for ids in SUITES.values())]
    else:
        env_ids = list(scaling.SERIAL_SHARE_TASKS)
    results = []
    for env_id in dict.fromkeys(env_ids):
        for num_envs in arguments.num_envs or [scaling.SERIAL_SHARE_ENV_COUNT]:
            try:
                share = measure_serial_share(env_id, num_envs, seconds)
            except ImportError as error:
                print(f"Skipped the serial share of {env_id}. {error}", file=sys.stderr)
            else:
                results.append({"workload": env_id, "num_envs": num_envs, "serial_share": share})
    return results


def _measure_shard_cpu(round_count: int, seconds: float) -> report.Results:
    worker_count = scaling.SHARD_CPU_WORKER_COUNT
    results = []
    for description, info in _INFOS_BY_DESCRIPTION.items():
        cpu_seconds = scaling.measure_cpu_per_shard(worker_count, info, round_count, seconds)
        results.append({"infos": description, "workers": worker_count, "cpu_seconds": cpu_seconds})
    return results
