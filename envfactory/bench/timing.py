"""Timing of steppers. Each stepper runs in separate processes, and only one stepper runs at a time."""

import contextlib
import os
import statistics
import tempfile
import time
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

from envfactory.bench.workloads import LOCKSTEP_BOUND, UPPER_BOUND, Workload
from envfactory.core.errors import EnvError
from envfactory.ipc.child import WorkerError
from envfactory.ipc.helper_process import HelperProcess
from envfactory.ipc.worker import Worker
from envfactory.utils import system


def measure_step_rate(step: Callable[[], int], seconds: float, policy_seconds: float, timestamps: list[float]) -> float:
    """Call `step` for `seconds`, and return the env steps per second.

    Each step follows a busy wait of `policy_seconds`. The start time of each step and the end time of the last step
    are appended to `timestamps`.
    """
    step_count = 0
    start_time = time.perf_counter()
    while (now := time.perf_counter()) < start_time + seconds:
        timestamps.append(now)
        while policy_seconds and time.perf_counter() < now + policy_seconds:
            pass
        step_count += step()
    timestamps.append(now)
    return step_count / (now - start_time)


class StepperRunner:
    """Runs one stepper in a worker process, on request from the main process."""

    def __init__(self) -> None:
        self._exit_stack = contextlib.ExitStack()
        # Some peers write files to the working directory.
        os.chdir(self._exit_stack.enter_context(tempfile.TemporaryDirectory()))

    def start(self, stepper: Callable[[int], Any], num_envs: int) -> str | None:
        """Open `stepper`. Return the import error's message if its library is not installed, and otherwise None."""
        try:
            self._step = self._exit_stack.enter_context(stepper(num_envs))
        except ImportError as error:
            return str(error)
        return None

    def run(self, seconds: float, policy_seconds: float) -> float:
        """Step for `seconds`, and return the env steps per second."""
        self._timestamps: list[float] = []
        return measure_step_rate(self._step, seconds, policy_seconds, self._timestamps)

    def run_steps(self, min_step_count: int) -> float:
        """Take at least `min_step_count` env steps, and return the env steps per second."""
        step_count = 0
        start_time = time.perf_counter()
        while step_count < min_step_count:
            step_count += self._step()
        return step_count / (time.perf_counter() - start_time)

    def get_step_durations(self) -> np.ndarray:
        """Return the duration of each step of the latest run, in seconds."""
        return np.diff(self._timestamps)

    def close(self) -> None:
        self._exit_stack.close()


def call_workers(workers: list[Worker], method: str, *args: Any) -> list[Any]:
    """Call `method` in all `workers` concurrently, and return their results."""
    for worker in workers:
        worker.send(method, args, by_value=True)
    return _receive_results(workers)


def _receive_results(workers: list[Worker]) -> list[Any]:
    for worker in workers:
        while not worker.wait_until_ready(1):
            pass
    return [worker.receive() for worker in workers]


@contextlib.contextmanager
def start_runners(process_count: int = 1) -> Iterator[list[Worker]]:
    """Start worker processes that each host a `StepperRunner`, and close them on exit."""
    with contextlib.ExitStack() as stack:
        workers: list[Worker] = []
        for _ in range(process_count):
            worker = HelperProcess(StepperRunner, close_timeout=20)
            stack.callback(worker.close)
            workers.append(worker)
        yield workers


def _compute_lockstep_rate(workers: list[Worker], num_envs: int) -> float:
    """Compute the rate that the latest run would have had if every step had waited for the slowest worker."""
    durations_by_worker = call_workers(workers, "get_step_durations")
    max_durations = [max(durations) for durations in zip(*durations_by_worker, strict=False)]
    stepped_env_count = num_envs // len(workers) * len(workers)
    return stepped_env_count / statistics.fmean(max_durations)


def measure_workload(workload: Workload, round_count: int, seconds: float, policy_seconds: float) -> dict[str, Any]:
    """Measure each stepper's rate in every round, and the median ratio of the first stepper's rate to each peer's.

    Raises:
        EnvError: A stepper raised an exception, or its process exited.
    """
    try:
        return _measure_steppers(workload, round_count, seconds, policy_seconds)
    except WorkerError as error:
        raise EnvError(f"A benchmark process for {workload.title} {error}") from None


def _measure_steppers(workload: Workload, round_count: int, seconds: float, policy_seconds: float) -> dict[str, Any]:
    subject = next(iter(workload.steppers))
    workers_by_name = {}
    import_errors = {}
    with contextlib.ExitStack() as stack:
        for name, stepper in workload.steppers.items():  # All steppers start concurrently.
            process_count = min(system.count_usable_cores(), workload.num_envs) if name == UPPER_BOUND else 1
            workers_by_name[name] = stack.enter_context(start_runners(process_count))
            for worker in workers_by_name[name]:
                worker.send("start", (stepper, workload.num_envs // process_count), by_value=True)
        for name in workload.steppers:
            import_error = _receive_results(workers_by_name[name])[0]
            if import_error:
                import_errors[name] = import_error
                del workers_by_name[name]
        if subject in import_errors:
            workers_by_name.clear()
        for workers in workers_by_name.values():
            call_workers(workers, "run", seconds, policy_seconds)  # Warm-up.
        rates = run_rounds(workers_by_name, workload.num_envs, round_count, seconds, policy_seconds)
    ratios = {name: statistics.median(np.divide(rates[subject], rates[name]).tolist()) for name in list(rates)[1:]}
    return {
        "workload": workload.title,
        "suite": workload.suite,
        "num_envs": workload.num_envs,
        "rates": rates,
        "ratios": ratios,
        "absent": import_errors,
    }


def run_rounds(
    workers_by_name: dict[str, list[Worker]], num_envs: int, round_count: int, seconds: float, policy_seconds: float
) -> dict[str, list[float]]:
    """Return each stepper's rate in every round. The order of the steppers is reversed in alternate rounds."""
    rates: dict[str, list[float]] = {name: [] for name in workers_by_name}
    names = list(workers_by_name)
    for _ in range(round_count):
        names.reverse()
        for name in names:
            workers = workers_by_name[name]
            rates[name].append(sum(call_workers(workers, "run", seconds, policy_seconds)))
            if name == UPPER_BOUND:
                rates.setdefault(LOCKSTEP_BOUND, []).append(_compute_lockstep_rate(workers, num_envs))
    return rates
