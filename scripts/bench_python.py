"""Measure python= on 16 cheap envs, against envfactory's workers and the external interpreter's AsyncVectorEnv."""

import argparse
import functools
import inspect
import statistics
import subprocess
import sys
from pathlib import Path

import gymnasium

import envfactory

NUM_ENVS = 16
ROUND_COUNT = 3


def measure_step_rate(envs):
    """Return the env steps per second, and close `envs`. This source also runs in the external interpreter."""
    import time

    envs.reset()
    actions = [envs.action_space.sample() for _ in range(64)]
    for seconds in (0.1, 0.6):  # The first pass is a warm-up.
        step_count = 0
        start_time = time.perf_counter()
        while time.perf_counter() - start_time < seconds:
            envs.step(actions[step_count % 64])
            step_count += 1
    rate = step_count * envs.num_envs / (time.perf_counter() - start_time)
    envs.close()
    return rate


def measure_envfactory(env_id, **options) -> float:
    return measure_step_rate(envfactory.vectorized(env_id, 0, NUM_ENVS, **options))


def measure_gym_async(python: Path, env_id: str) -> float:
    script = inspect.getsource(measure_step_rate)
    script += f"import gym\nprint(measure_step_rate(gym.vector.make({env_id!r}, {NUM_ENVS})))"
    output = subprocess.run([python, "-c", script], capture_output=True, check=True).stdout
    return float(output.split()[-1])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("env_id", nargs="?", default="CartPole-v1")
    parser.add_argument("--python", type=Path, default=Path(".venv-old-gym/bin/python"), help="default: %(default)s")
    arguments = parser.parse_args()
    env_id = arguments.env_id
    env_fn = functools.partial(gymnasium.make, env_id, disable_env_checker=True)  # A function is never batched.
    measurements = {
        "worker processes": lambda: measure_envfactory(env_fn, backend="process"),
        "python=, this interpreter": lambda: measure_envfactory(env_id, python=sys.executable),
        "python=, external": lambda: measure_envfactory(env_id, python=arguments.python),
        "AsyncVectorEnv, external": lambda: measure_gym_async(arguments.python, env_id),
    }
    rounds = [[measure() for measure in measurements.values()] for _ in range(ROUND_COUNT)]
    for name, rates in zip(measurements, zip(*rounds, strict=True), strict=True):
        print(f"{name:28}{statistics.median(rates):9,.0f} steps/s ({min(rates):,.0f} to {max(rates):,.0f})")


if __name__ == "__main__":
    main()
