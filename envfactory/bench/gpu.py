"""The workloads of `envfactory bench gpu`, and their measurement."""

import contextlib
import importlib.resources
import statistics
import time
from collections.abc import Iterator, Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from envfactory.bench import gpu_steppers
from envfactory.bench.gpu_cartpole import PlaygroundCartpole
from envfactory.bench.timing import call_workers, run_rounds, start_runners
from envfactory.bench.workloads import Workload
from envfactory.core.errors import require_module
from envfactory.ipc.child import WorkerError
from envfactory.ipc.worker import Worker
from envfactory.utils import system

SUBJECT = "envfactory"
BARE = "bare"
BARE_NONDETERMINISTIC = "bare nondeterministic"
START_TIMEOUT_SECONDS = 240
_POLL_SECONDS = 0.02


def make_workloads(device: str, playground_python: Path, mjlab_python: Path) -> dict[str, Workload]:
    """Return the workloads on `device` by name. Each peer runs in the given interpreter."""
    open_playground = partial(gpu_steppers.open_peer, python=playground_python, peer="mujoco_playground")
    engine_and_bare = {SUBJECT: gpu_steppers.open_engine, BARE: gpu_steppers.open_bare_physics}
    nondeterministic = {BARE_NONDETERMINISTIC: partial(gpu_steppers.open_bare_physics, deterministic=False)}
    peers = {
        "Playground jax": partial(open_playground, peer_settings={"implementation": "jax", "scan": False}),
        "Playground warp": partial(open_playground, peer_settings={"implementation": "warp", "scan": False}),
        "Playground jax scan": partial(open_playground, peer_settings={"implementation": "jax", "scan": True}),
        "Playground warp scan": partial(open_playground, peer_settings={"implementation": "warp", "scan": True}),
        "mjlab": partial(gpu_steppers.open_peer, python=mjlab_python, peer="mjlab", peer_settings={}),
    }

    def make_workload(
        env_id: Any, num_envs: int, steppers: dict[str, Any], title: str = "", **options: Any
    ) -> Workload:
        bound = {name: partial(stepper, env_id=env_id, device=device, **options) for name, stepper in steppers.items()}
        return Workload(title or env_id, num_envs, bound)

    cartpole_file = importlib.resources.files(require_module("dm_control", "dm")) / "suite/cartpole.xml"
    return {
        "halfcheetah": make_workload("Gym_HalfCheetah-v5", 4096, engine_and_bare | nondeterministic),
        "cartpole": make_workload("dm_cartpole.balance", 4096, engine_and_bare | nondeterministic | peers),
        "cartpole-euler": make_workload(
            PlaygroundCartpole,
            4096,
            engine_and_bare | peers,
            "cartpole with Playground's solver options",
            env_specific_kwargs={"xml_file": str(cartpole_file)},
        ),
        "pixels": make_workload("dm_cheetah.run", 1024, engine_and_bare, "dm_cheetah.run, 84x84", image_size=(84, 84)),
    }


def measure_workloads(workloads: Sequence[Workload], round_count: int, seconds: float) -> Iterator[dict[str, Any]]:
    """Yield the result of each workload, in the format of `timing.measure_workload`.

    `determinism_ratio` is the rate of deterministic bare physics divided by that of nondeterministic bare physics.
    `episode_ratio` compares envfactory with bare physics over one episode, since most rounds may have no reset.

    All steppers compile their kernels in parallel, before any is timed. A result's `failed` has the error of each
    stepper that raised or crashed, and the other steppers are still measured.
    """
    steppers = [(stepper, workload.num_envs) for workload in workloads for stepper in workload.steppers.values()]
    with start_runners(len(steppers)) as workers, contextlib.ExitStack() as stack:
        for worker in workers:
            stack.callback(worker.close_channel)  # The processes then exit in parallel.
        outcomes = _start_steppers(dict(zip(workers, steppers, strict=True)))
        remaining_workers = iter(workers)
        for workload in workloads:
            workers_by_name = {name: next(remaining_workers) for name in workload.steppers}
            yield _measure_workload(workload, workers_by_name, outcomes, round_count, seconds)


def _start_steppers(steppers: Mapping[Worker, tuple[Any, int]]) -> dict[Worker, str | WorkerError | None]:
    """Open each worker's stepper, one per core at a time. Return the result or error of `StepperRunner.start`."""
    pending = list(steppers)
    deadlines: dict[Worker, float] = {}
    outcomes: dict[Worker, str | WorkerError | None] = {}
    while pending or deadlines:
        while pending and len(deadlines) < system.count_usable_cores():
            worker = pending.pop(0)
            worker.send("start", steppers[worker], by_value=True)
            deadlines[worker] = time.monotonic() + START_TIMEOUT_SECONDS
        for worker, deadline in list(deadlines.items()):
            if worker.wait_until_ready(_POLL_SECONDS):
                try:
                    outcomes[worker] = worker.receive()
                except WorkerError as error:
                    outcomes[worker] = error
            elif time.monotonic() > deadline:
                worker.stop(timeout=0)
                outcomes[worker] = WorkerError(f"did not start within {START_TIMEOUT_SECONDS} s.")
            else:
                continue
            del deadlines[worker]
    return outcomes


def _measure_workload(
    workload: Workload,
    workers: Mapping[str, Worker],
    outcomes: Mapping[Worker, str | WorkerError | None],
    round_count: int,
    seconds: float,
) -> dict[str, Any]:
    import_errors = {}
    errors = {}
    running = {}
    for name, worker in workers.items():
        outcome = outcomes[worker]
        if isinstance(outcome, str):
            import_errors[name] = outcome.partition("\n")[0]
        elif outcome:
            errors[name] = str(outcome)
        else:
            try:
                call_workers([worker], "run", seconds, 0)  # Warm-up.
                running[name] = [worker]
            except WorkerError as error:
                errors[name] = str(error)
    try:
        rates = run_rounds(running, workload.num_envs, round_count, seconds, 0)
        episode_rates = {
            name: call_workers(running[name], "run_steps", gpu_steppers.EPISODE_LENGTH * workload.num_envs)
            for name in (SUBJECT, BARE)
            if running.keys() >= {SUBJECT, BARE}
        }
    except WorkerError as error:
        rates = episode_rates = {}
        errors["a timed round"] = str(error)
    ratios = {name: _compute_median_ratio(rates, SUBJECT, name) for name in rates if name != SUBJECT}
    return {
        "workload": workload.title,
        "suite": workload.suite,
        "num_envs": workload.num_envs,
        "rates": rates,
        "ratios": {name: ratio for name, ratio in ratios.items() if ratio is not None},
        "episode_ratio": _compute_median_ratio(episode_rates, SUBJECT, BARE),
        "determinism_ratio": _compute_median_ratio(rates, BARE, BARE_NONDETERMINISTIC),
        "absent": import_errors,
        "failed": errors,
    }


def _compute_median_ratio(rates: Mapping[str, list[float]], numerator: str, denominator: str) -> float | None:
    """Return the median ratio of two steppers' rates over the rounds, or None if either was not measured."""
    if numerator not in rates or denominator not in rates:
        return None
    return statistics.median(np.divide(rates[numerator], rates[denominator]).tolist())


def format_result(result: Mapping[str, Any]) -> str:
    """Format the rate of each stepper of one workload, and the reason for each that has none."""
    lines = [f"{result['workload']}, {result['num_envs']} envs"]
    for name, rates in result["rates"].items():
        ratio = f"  x {result['ratios'][name]:.2f}" if name in result["ratios"] else ""
        lines.append(f"  {name:24}{statistics.median(rates):>14,.0f} steps/s{ratio}")
    if result["episode_ratio"]:
        lines.append(
            f"  Over one episode with its reset, envfactory has {result['episode_ratio']:.2f} of the bare rate."
        )
    if result["determinism_ratio"]:
        lines.append(f"  Deterministic physics has {result['determinism_ratio']:.2f} of the nondeterministic rate.")
    lines += [f"  {name:24}not run: {reason}" for name, reason in result["absent"].items()]
    lines += [f"  {name:24}FAILED: the process {error}" for name, error in result["failed"].items()]
    return "\n".join(lines)
