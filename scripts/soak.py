#!/usr/bin/env python3
"""Run soak tests for leaks, lost episodes and superlinear costs. The exit code is 1 if a test fails."""

import argparse
import csv
import functools
import logging
import os
import random
import signal
import tempfile
import time
from collections import Counter
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

import gymnasium
import psutil

import envfactory

CARTPOLE = "Gym_CartPole-v1"
MAX_GROWTH_MEGABYTES = 5


class ResourceUsage(NamedTuple):
    megabytes: float
    descriptor_count: int
    process_count: int


def measure_usage() -> ResourceUsage:
    """Measure the memory (PSS), file descriptors and processes of this process and its descendants."""
    processes = [psutil.Process(), *psutil.Process().children(recursive=True)]
    return ResourceUsage(
        megabytes=sum(process.memory_full_info().pss for process in processes) / 1e6,
        descriptor_count=sum(process.num_fds() for process in processes),
        process_count=len(processes),
    )


def compare_usage(title: str, before: ResourceUsage, after: ResourceUsage) -> tuple[str, bool]:
    """Return a summary line, and whether nothing leaked."""
    summary = (
        f"{title}: {before.megabytes:.1f} to {after.megabytes:.1f} MB, "
        f"{before.descriptor_count} to {after.descriptor_count} descriptors"
    )
    passed = (
        after.megabytes < before.megabytes + MAX_GROWTH_MEGABYTES
        and after.descriptor_count == before.descriptor_count
        and after.process_count == before.process_count
    )
    return summary, passed


def count_temporary_files() -> tuple[int, int]:
    return len(os.listdir("/dev/shm")), len(os.listdir(tempfile.gettempdir()))


def run_steps(envs: Any, step_count: int) -> None:
    actions = [envs.action_space.sample() for _ in range(97)]
    for step in range(step_count):
        envs.step(actions[step % len(actions)])


def check_long_run(log_dir: str) -> tuple[str, bool]:
    with envfactory.vectorized(CARTPOLE, 0, 250, log_dir, vis_interval=None, backend="process") as envs:
        envs.reset()
        run_steps(envs, 2000)
        before = measure_usage()
        run_steps(envs, 40_000)
        after = measure_usage()
    return compare_usage("10 million steps", before, after)


def run_cycles(log_dir: str, seeds: range) -> None:
    for seed in seeds:
        env_id = "Doom_Basic" if seed % 10 == 0 else CARTPOLE
        with envfactory.vectorized(env_id, seed, 2, log_dir, vis_interval=None, backend="process") as envs:
            envs.reset()
            run_steps(envs, 30)


def check_cycles(log_dir: str) -> tuple[str, bool]:
    run_cycles(log_dir, range(10))  # Warm-up.
    usage_before = measure_usage()
    file_counts_before = count_temporary_files()
    run_cycles(log_dir, range(10, 210))
    summary, passed = compare_usage("200 create-and-close cycles", usage_before, measure_usage())
    return summary, passed and count_temporary_files() == file_counts_before


def check_worker_kills(log_dir: str) -> tuple[str, bool]:
    logging.getLogger("envfactory").setLevel(logging.ERROR)
    returned_episodes: Counter[tuple[int, float]] = Counter()
    rng = random.Random(0)
    restart_count = 0

    def attach_pid(env: gymnasium.Env, rank: int) -> gymnasium.Env:
        env.pid = os.getpid()  # type: ignore[attr-defined]
        return env

    options: dict[str, Any] = {"on_crash": "restart", "num_workers": 2, "wrappers": [attach_pid], "vis_interval": None}
    with envfactory.vectorized(CARTPOLE, 0, 8, log_dir, **options) as envs:
        envs.reset()
        for _ in range(100):
            worker_pid = rng.choice(envs.get_attr("pid"))
            kill_step = rng.randrange(30, 60)
            for step in range(90):
                envs.step_async(envs.action_space.sample())
                if step == kill_step:  # The signal arrives before, during or after the worker's step.
                    time.sleep(rng.uniform(0, 1e-4))
                    os.kill(worker_pid, signal.SIGKILL)
                info = envs.step_wait()[4]
                if "restarted" in info:
                    restart_count += 1
                if "episode" in info:
                    for env_id in info["_episode"].nonzero()[0]:
                        returned_episodes[env_id, info["episode"]["r"][env_id]] += 1
    (log_path,) = Path(log_dir).glob("main/train/*.csv")
    rows = [row for row in csv.DictReader(log_path.read_text().splitlines()[1:]) if row["restarted"] == "0"]
    logged_episodes = Counter((int(row["rank"]), float(row["r"])) for row in rows)
    summary = (
        f"100 worker kills: {restart_count} restarts, "
        f"{returned_episodes.total():,} episodes finished, {len(rows):,} logged"
    )
    return summary, logged_episodes == returned_episodes and restart_count == 100


def measure_startup(make_envs: Callable[[], Any]) -> tuple[float, float]:
    """Return the seconds until the first observation, and the added memory in megabytes."""
    megabytes_before = measure_usage().megabytes
    start_time = time.monotonic()
    envs = make_envs()
    envs.reset()
    seconds = time.monotonic() - start_time
    run_steps(envs, 20)
    megabytes = measure_usage().megabytes - megabytes_before
    envs.close()
    return seconds, megabytes


def check_scaling(env_id: str, small_count: int, large_count: int, log_dir: str) -> tuple[str, bool]:
    costs = {
        num_envs: measure_startup(functools.partial(envfactory.vectorized, env_id, 0, num_envs, backend="process"))
        for num_envs in (small_count, large_count)
    }
    details = [
        f"{count:,} envs {seconds:.1f} s and {megabytes:.0f} MB" for count, (seconds, megabytes) in costs.items()
    ]
    cost_pairs = zip(costs[small_count], costs[large_count], strict=True)
    passed = all(large_cost <= small_cost * large_count / small_count for small_cost, large_cost in cost_pairs)
    return f"{env_id}: {', '.join(details)}", passed


def check_memory(log_dir: str) -> tuple[str, bool]:
    base_megabytes = measure_usage().megabytes
    envfactory_megabytes = base_megabytes + measure_startup(lambda: envfactory.vectorized(CARTPOLE, 0, 64))[1]
    async_megabytes = base_megabytes + measure_startup(lambda: gymnasium.make_vec("CartPole-v1", 64, "async"))[1]
    summary = (
        f"64 CartPoles, including the main process: {envfactory_megabytes:.0f} MB, "
        f"AsyncVectorEnv {async_megabytes:.0f} MB"
    )
    return summary, envfactory_megabytes <= async_megabytes / 4


CHECKS = {
    "memory": check_memory,
    "steps": check_long_run,
    "cycles": check_cycles,
    "kills": check_worker_kills,
    "cartpoles": functools.partial(check_scaling, CARTPOLE, 128, 1024),
    "dooms": functools.partial(check_scaling, "Doom_HealthGathering", 8, 64),
}


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("checks", nargs="*", metavar="CHECK", help=f"any of {', '.join(CHECKS)} (default: all)")
    parser.add_argument("--minutes", type=int, default=15, help="timeout (default: %(default)s)")
    arguments = parser.parse_args()
    unknown_checks = set(arguments.checks) - set(CHECKS)
    if unknown_checks:
        parser.error(f"unknown check: {', '.join(unknown_checks)}")
    signal.alarm(60 * arguments.minutes)
    exit_code = 0
    for name in arguments.checks or CHECKS:
        with tempfile.TemporaryDirectory() as log_dir:
            summary, passed = CHECKS[name](log_dir)
        print("ok    " if passed else "FAILED", summary, flush=True)
        if not passed:
            exit_code = 1
    return exit_code


if __name__ == "__main__":
    raise SystemExit(main())
