"""Measure the wall time of Stable-Baselines3's PPO on its native vector envs and on `to_sb3`.

Rounds are interleaved, and the table reports medians. Env creation is timed separately from training.
"""

import argparse
import statistics
import time

import torch
from stable_baselines3 import PPO
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.vec_env import DummyVecEnv, SubprocVecEnv

import envfactory
from envfactory.adapters import to_sb3

NUM_ENVS = 8
HORIZON = 128
SIMULATORS_BY_TASK = {"CartPole-v1": ["Gym"], "HalfCheetah-v5": ["Gym", "Mujoco"]}


def iterate_constructors(task):
    """Yield a name and a constructor for each vector env. All keep episode statistics, and none writes files."""
    yield "DummyVecEnv", lambda: make_vec_env(task, NUM_ENVS, seed=0, vec_env_cls=DummyVecEnv)
    yield "SubprocVecEnv", lambda: make_vec_env(task, NUM_ENVS, seed=0, vec_env_cls=SubprocVecEnv)
    for simulator in SIMULATORS_BY_TASK[task]:
        env_id = f"{simulator}_{task}"
        yield f"to_sb3, {env_id}", lambda env_id=env_id: to_sb3(envfactory.vectorized(env_id, 0, NUM_ENVS))


def time_training(envs, step_count):
    model = PPO("MlpPolicy", envs, n_steps=HORIZON, batch_size=256, n_epochs=4, seed=0, device="cpu")
    start_time = time.perf_counter()
    model.learn(step_count)
    return time.perf_counter() - start_time


def measure_task(task, step_count, round_count):
    """Return, for each vector env, the startup time and the training time of each round, in seconds."""
    envs_by_name = {}
    startup_seconds = {}
    try:
        for name, make_envs in iterate_constructors(task):
            start_time = time.perf_counter()
            envs_by_name[name] = make_envs()
            envs_by_name[name].reset()
            startup_seconds[name] = time.perf_counter() - start_time
            time_training(envs_by_name[name], NUM_ENVS * HORIZON)  # Warm-up.
        training_seconds = {name: [] for name in envs_by_name}
        for _ in range(round_count):
            for name, envs in envs_by_name.items():
                training_seconds[name].append(time_training(envs, step_count))
    finally:
        for envs in envs_by_name.values():
            envs.close()
    return {name: (startup_seconds[name], training_seconds[name]) for name in envs_by_name}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=8 * NUM_ENVS * HORIZON)
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--tasks", nargs="+", choices=SIMULATORS_BY_TASK, default=list(SIMULATORS_BY_TASK))
    args = parser.parse_args()
    torch.set_num_threads(1)
    print(f"PPO, {args.steps:,} steps, {NUM_ENVS} envs, one torch thread, median of {args.rounds} rounds\n")
    print("| Task | Vector env | Training (s) | Range (s) | Startup (s) |\n|---|---|---|---|---|")
    for task in args.tasks:
        for name, (startup_seconds, seconds) in measure_task(task, args.steps, args.rounds).items():
            spread = f"{min(seconds):.2f} to {max(seconds):.2f}"
            print(
                f"| {task} | {name} | {statistics.median(seconds):.2f} | {spread} | {startup_seconds:.2f} |", flush=True
            )


if __name__ == "__main__":
    main()
