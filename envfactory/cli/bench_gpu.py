"""The arguments and the output of `envfactory bench gpu`."""

import argparse
import json
import sys
from pathlib import Path

from envfactory.bench import gpu, report
from envfactory.bench.workloads import Workload
from envfactory.config.validation import check_device
from envfactory.core.errors import require_module
from envfactory.ipc.interpreter import find_interpreter
from envfactory.utils.names import check_keys

_GPU_FLAGS = ("device", "playground_python", "mjlab_python")
_CPU_FLAGS = ("wide", "busy", "policy_ms", "set", "python")


def add_arguments(parser: argparse.ArgumentParser) -> None:
    group = parser.add_argument_group(
        "gpu",
        'The workload gpu compares engine="warp" with bare MuJoCo Warp, MuJoCo Playground and mjlab.\n'
        "With gpu, --only selects among halfcheetah, cartpole, cartpole-euler and pixels.",
    )
    group.add_argument("--device", help="cuda, cuda:N or cpu (default: cuda)")
    group.add_argument("--playground-python", metavar="PATH", help="Playground's interpreter (default: this one)")
    group.add_argument("--mjlab-python", metavar="PATH", help="mjlab's interpreter (default: this one)")


def reject_arguments(arguments: argparse.Namespace) -> None:
    """Raise ValueError if an argument of the GPU benchmark is given to another benchmark."""
    flags = _list_given_flags(arguments, _GPU_FLAGS)
    if flags:
        raise ValueError(f"Only `envfactory bench gpu` takes {', '.join(flags)}.")


def _list_given_flags(arguments: argparse.Namespace, names: tuple[str, ...]) -> list[str]:
    return [f"--{name.replace('_', '-')}" for name in names if getattr(arguments, name)]


def run_benchmark(arguments: argparse.Namespace, env_counts: list[int], round_count: int, seconds: float) -> int:
    """Print each workload's result when it is ready, and then the table. Return 1 if any stepper failed."""
    unsupported = [name for name in arguments.workloads if name != "gpu"] + _list_given_flags(arguments, _CPU_FLAGS)
    if unsupported:
        raise ValueError(f"The workload gpu cannot be combined with {', '.join(unsupported)}.")
    requested_device = check_device("--device", arguments.device or "cuda")
    device = require_module("envfactory.tasks.warp.device", "warp").resolve_device(requested_device)
    workloads = _resolve_workloads(arguments, device, env_counts)
    print(f"Starting on {device}. The first run compiles kernels, which takes minutes.", file=sys.stderr)
    results = []
    for result in gpu.measure_workloads(workloads, round_count, seconds):
        results.append(result)
        print(gpu.format_result(result), end="\n\n", flush=True)
        if arguments.out:
            (arguments.out / "gpu.json").write_text(json.dumps({"device": device, "results": results}, indent=2))
    table = report.format_table([result for result in results if gpu.SUBJECT in result["rates"]])
    print(table)
    if arguments.out:
        (arguments.out / "gpu.md").write_text(table + "\n")
    return int(any(result["failed"] or gpu.SUBJECT in result["absent"] for result in results))


def _resolve_workloads(arguments: argparse.Namespace, device: str, env_counts: list[int]) -> list[Workload]:
    """Return the workloads in --only, at each of `env_counts`, limited to the peers in --peers."""
    playground_python = find_interpreter(Path(arguments.playground_python or sys.executable))
    mjlab_python = find_interpreter(Path(arguments.mjlab_python or sys.executable))
    workloads_by_name = gpu.make_workloads(device, playground_python, mjlab_python)
    check_keys(arguments.only or (), workloads_by_name, "--only")
    known_peers = {peer for workload in workloads_by_name.values() for peer in workload.steppers}
    check_keys(arguments.peers or (), known_peers, "--peers")
    selected_names = {gpu.SUBJECT, *(arguments.peers or known_peers)}
    workloads = []
    for workload_name in arguments.only or workloads_by_name:
        workload = workloads_by_name[workload_name]
        steppers = {name: stepper for name, stepper in workload.steppers.items() if name in selected_names}
        for num_envs in env_counts or [workload.num_envs]:
            workloads.append(workload._replace(num_envs=num_envs, steppers=steppers))
    return workloads
