"""Compare throughput with other vector envs.

envfactory and its peers run in short interleaved rounds with random actions, and the table reports median ratios.
Peers that are not installed are skipped. The machine should be otherwise idle. --scaling repeats the comparison
for several numbers of cores.
"""

import argparse
import contextlib
import json
import subprocess
import sys
from pathlib import Path
from typing import Any

from envfactory.bench import option_overhead, report, scaling
from envfactory.bench.timing import measure_workload
from envfactory.bench.workloads import (
    CUSTOMIZED_WORKLOADS,
    DEFAULT_WORKLOADS,
    SUITES,
    WORKLOAD_NAMES,
    WORKLOADS,
    Workload,
    select_workloads,
)
from envfactory.cli import bench_gpu, bench_scaling
from envfactory.cli.run import add_simulator_arguments
from envfactory.config.options import MAX_ENVS
from envfactory.config.validation import check_int, check_number
from envfactory.utils import system
from envfactory.utils.names import check_keys

_BUSY_LOOP_SCRIPT = "import os\nparent = os.getppid()\nwhile os.getppid() == parent: sum(range(100_000))"


def add_arguments(parser: argparse.ArgumentParser) -> None:
    names = ", ".join([*WORKLOADS, *CUSTOMIZED_WORKLOADS])
    workloads_help = (
        f"any of {names} (default: the first {len(DEFAULT_WORKLOADS)}), families for all envpool "
        f"families, a suite of batched tasks ({', '.join(SUITES)}), the ID of a task in a suite, or gpu for "
        "engine='warp'"
    )
    add_argument = parser.add_argument
    add_argument("workloads", nargs="*", metavar="WORKLOAD", help=workloads_help)
    add_argument("--peers", nargs="+", metavar="NAME", help="measure only these peers, such as Sync Async envpool")
    add_argument("--rounds", type=int, default=9, help="number of rounds (default: %(default)s)")
    add_argument("--seconds", type=float, default=0.4, help="duration of each measurement (default: %(default)s)")
    add_argument("--num-envs", type=int, nargs="+", help="numbers of envs (default: depends on the workload)")
    add_argument("--policy-ms", type=float, default=0, help="milliseconds of simulated policy CPU time per step")
    add_argument("--busy", action="store_true", help="run a background process that keeps one core busy")
    add_argument("--out", type=Path, metavar="DIR", help="output directory for bench.md, bench.json and bench.png")
    add_argument("--wide", action="store_true", help="measure every option and interface; each WORKLOAD is an ID")
    add_argument("--only", nargs="+", metavar="NAME", help="limit --wide to these rows, such as gae_gamma to_sb3")
    add_simulator_arguments(parser)
    bench_scaling.add_arguments(parser)
    bench_gpu.add_arguments(parser)


def main(arguments: argparse.Namespace) -> int:
    round_count = check_int("--rounds", arguments.rounds, 1)
    seconds = check_number("--seconds", arguments.seconds, 0.01, 3600)
    env_counts = [check_int("--num-envs", num_envs, 1, MAX_ENVS) for num_envs in arguments.num_envs or ()]
    bench_scaling.check_arguments(arguments)
    if arguments.out:
        arguments.out.mkdir(parents=True, exist_ok=True)
    if "gpu" in arguments.workloads:
        return bench_gpu.run_benchmark(arguments, env_counts, round_count, seconds)
    bench_gpu.reject_arguments(arguments)
    if arguments.scaling:
        bench_scaling.run_benchmark(arguments, _resolve_workloads(arguments, env_counts), round_count, seconds)
    elif arguments.wide:
        _run_option_benchmark(arguments, env_counts, round_count, seconds)
    else:
        _run_peer_benchmark(arguments, env_counts, round_count, seconds)
    return 0


def _run_peer_benchmark(arguments: argparse.Namespace, env_counts: list[int], round_count: int, seconds: float) -> None:
    if arguments.only or arguments.set or arguments.python:
        raise ValueError("--only, --set and --python require --wide. The named workloads have fixed settings.")
    workloads = _resolve_workloads(arguments, env_counts)
    results = []
    with contextlib.ExitStack() as stack:
        if arguments.busy:
            busy_process = stack.enter_context(subprocess.Popen([sys.executable, "-c", _BUSY_LOOP_SCRIPT]))
            stack.callback(busy_process.kill)
        for workload in workloads:
            results.append(measure_workload(workload, round_count, seconds, arguments.policy_ms / 1000))
            print(report.format_summary(results[-1]), file=sys.stderr, flush=True)
    table = report.format_table(results)
    print(table)
    if arguments.out:
        conditions = {"cores": system.count_usable_cores(), "policy_ms": arguments.policy_ms, "busy": arguments.busy}
        (arguments.out / "bench.md").write_text(table + "\n")
        (arguments.out / "bench.json").write_text(json.dumps({**conditions, "results": results}, indent=2))
        report.save_chart(results, arguments.out / "bench.png")


def _resolve_workloads(arguments: argparse.Namespace, env_counts: list[int]) -> list[Workload]:
    """Return the requested workloads, limited to the peers in --peers."""
    check_keys(arguments.workloads, WORKLOAD_NAMES, "the workloads")
    known_peers = {peer for name in WORKLOAD_NAMES for workload in select_workloads(name) for peer in workload.steppers}
    check_keys(arguments.peers or (), known_peers, "--peers")
    default_names = scaling.DEFAULT_ENV_COUNTS if arguments.scaling else DEFAULT_WORKLOADS
    workloads = []
    for workload_name in arguments.workloads or default_names:
        sizes = env_counts
        if arguments.scaling and not sizes and workload_name in scaling.DEFAULT_ENV_COUNTS:
            sizes = [scaling.DEFAULT_ENV_COUNTS[workload_name]]
        for workload in select_workloads(workload_name, sizes):
            default_peers = scaling.select_default_peers(workload) if arguments.scaling else known_peers
            selected_names = {"envfactory", *(arguments.peers or default_peers)}
            steppers = {name: stepper for name, stepper in workload.steppers.items() if name in selected_names}
            workloads.append(workload._replace(steppers=steppers))
    return workloads


def _run_option_benchmark(
    arguments: argparse.Namespace, env_counts: list[int], round_count: int, seconds: float
) -> None:
    if arguments.peers or arguments.policy_ms or arguments.busy:
        raise ValueError("--wide compares a task with itself, so it does not support --peers, --policy-ms or --busy.")
    variant_names = arguments.only or list(option_overhead.VARIANTS)
    check_keys(variant_names, option_overhead.VARIANTS, "--only")
    options: dict[str, Any] = {"env_specific_kwargs": dict(arguments.set)}
    if arguments.python:
        options["python"] = arguments.python
    results: list[option_overhead.VariantResult] = []
    for env_id in arguments.workloads or option_overhead.DEFAULT_TASKS:
        for num_envs in env_counts or option_overhead.DEFAULT_TASKS.get(env_id, (4, 64)):
            print(f"{env_id}, {num_envs} envs", file=sys.stderr)
            check_int("With --wide, --num-envs", num_envs, 2)
            results += option_overhead.measure_variants(env_id, num_envs, options, variant_names, round_count, seconds)
    table = option_overhead.format_table(results)
    print(table)
    if arguments.out:
        (arguments.out / "wide.md").write_text(table + "\n")
