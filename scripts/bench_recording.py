#!/usr/bin/env python3
"""Measure the throughput with logs, videos and Visdom, or with one sink, relative to a run without recording.

The two runs alternate. While the baseline steps, the recorded run's processes and the server are suspended, so that
all of their work is attributed to the recorded run.
"""

import argparse
import contextlib
import csv
import functools
import itertools
import json
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import psutil

from envfactory.bench.steppers import open_envfactory
from envfactory.bench.timing import call_workers, start_runners
from envfactory.cli.run import add_simulator_arguments
from envfactory.ipc.worker import Worker
from envfactory.recording.dashboard import serve_dashboard

WORKLOADS = {
    "Atari_Pong": {"num_envs": 16},
    "Mujoco_HalfCheetah-v5": {"num_envs": 16},
    "dm_cheetah.run": {"num_envs": 16},
    "Doom_HealthGathering": {"num_envs": 8, "addl_repeat_count": 3},
    "Gym_CartPole-v1": {"num_envs": 16},
    "Habitat_PointNav": {"num_envs": 2, "sensors": ["depth"]},
}
SINKS = ("all", "log", "videos", "visdom", "tensorboard", "on_episode")
BASELINE_ROUND_SECONDS = 0.4
RECORDED_ROUND_SECONDS = 1.6


def build_sink_options(sink: str, log_dir: str, address: str) -> dict[str, Any]:
    """Return the arguments that enable `sink`. Videos and TensorBoard need `log_dir`, so they include the log."""
    log = {"log_dir": log_dir}
    visdom = {"visdom": True, "visdom_server": address}
    no_videos = {"vis_interval": None}
    options_by_sink = {
        "all": log | visdom,
        "log": log | no_videos,
        "videos": log,
        "visdom": visdom | no_videos,
        "tensorboard": log | {"tensorboard": True} | no_videos,
        "on_episode": {"on_episode": id} | no_videos,
    }
    return options_by_sink[sink]


@contextlib.contextmanager
def suspend_processes(processes: list[psutil.Process]) -> Iterator[None]:
    with contextlib.ExitStack() as stack:
        for process in processes:
            process.suspend()
            stack.callback(process.resume)
        yield


def measure_relative_speed(
    baseline: list[Worker], recorded: list[Worker], server_processes: list[psutil.Process], seconds: float
) -> float:
    baseline_total = 0.0
    recorded_total = 0.0
    for _ in range(round(seconds / RECORDED_ROUND_SECONDS)):
        recorded_total += call_workers(recorded, "run", RECORDED_ROUND_SECONDS, 0)[0]
        runner = psutil.Process(recorded[0].process.pid)
        with suspend_processes([runner, *runner.children(recursive=True), *server_processes]):
            baseline_total += call_workers(baseline, "run", BASELINE_ROUND_SECONDS, 0)[0]
    return recorded_total / baseline_total


def compute_video_delay(log_dir: Path) -> float | None:
    """Return the seconds from the end of rank 0's first episode to its video, or None if there is no video."""
    video_times = [path.stat().st_mtime for path in log_dir.glob("main/train/videos/*.mp4")]
    if not video_times:
        return None
    header, *table = next(log_dir.glob("main/train/*.csv")).read_text().splitlines()
    first_episode = next(row for row in csv.DictReader(table) if row["rank"] == "0")
    episode_end_time = json.loads(header.removeprefix("#"))["t_start"] + float(first_episode["t"])
    return min(video_times) - episode_end_time


def measure_sink(
    options: dict[str, Any], sink: str, seconds: float, address: str, server_processes: list[psutil.Process]
) -> tuple[list[float], float | None]:
    """Return the relative speed in two consecutive periods of `seconds`, and the delay of the first video."""
    num_envs = options.pop("num_envs")
    stepper = functools.partial(open_envfactory, **options)
    with tempfile.TemporaryDirectory() as log_dir, start_runners() as baseline, start_runners() as recorded:
        recorded_stepper = functools.partial(stepper, **build_sink_options(sink, log_dir, address))
        call_workers(baseline, "start", stepper, num_envs)
        call_workers(recorded, "start", recorded_stepper, num_envs)
        # The first period includes the initial allowance of video_budget.
        speeds = [measure_relative_speed(baseline, recorded, server_processes, seconds) for _ in range(2)]
        return speeds, compute_video_delay(Path(log_dir))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "env_ids", nargs="*", metavar="ID", help=f"any of {', '.join(WORKLOADS)} (default: all except Habitat)"
    )
    add_simulator_arguments(parser)
    parser.add_argument("--seconds", type=float, default=60, help="recorded time per half (default: %(default)s)")
    parser.add_argument("--sinks", nargs="+", choices=SINKS, default=["all"], help="each is measured separately")
    arguments = parser.parse_args()
    print("| Workload | Sink | First half | Second half | First video |\n|---|---|--:|--:|--:|")
    with serve_dashboard(port=0) as address:
        server_processes = psutil.Process().children(recursive=True)
        for env_id, sink in itertools.product(arguments.env_ids or list(WORKLOADS)[:-1], arguments.sinks):
            options = {"env_id": env_id, "env_specific_kwargs": dict(arguments.set), "python": arguments.python}
            speeds, delay = measure_sink(
                WORKLOADS[env_id] | options, sink, arguments.seconds, address, server_processes
            )
            delay_text = "" if delay is None else f"{delay:.1f} s"
            print(f"| `{env_id}` | {sink} | {speeds[0]:.2f} | {speeds[1]:.2f} | {delay_text} |", flush=True)


if __name__ == "__main__":
    main()
