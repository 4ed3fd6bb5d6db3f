"""Run a few short episodes on each simulator, validate the results, and print a table.

The exit code is 1 if a simulator fails or is missing. Habitat and Gibson are skipped if they are not installed,
unless they are named on the command line.
"""

import argparse
import importlib.util
import runpy
import sys
import tempfile
import time
import traceback
from pathlib import Path
from typing import Any

import numpy as np

import envfactory

SCENARIOS = {
    "Gym": "CartPole-v1",
    "Atari": "Pong",
    "Mujoco": "HalfCheetah-v5",
    "Envpool": "Pendulum-v1",
    "dm": "cheetah.run",
    "Doom": "HealthGathering",
    "PettingZoo": "mpe2.simple_tag_v4",
    "Indoor": "PointNav",
    "Habitat": "PointNav",
    "Gibson": "HuskyNavigate",
    "DummyGibson": "HuskyNavigate",
}
ROOT = Path(__file__).parents[1]
STEP_COUNT = 30
MAX_EPISODE_STEPS = 10
NUM_ENVS = 2


def check_condition(condition: Any, description: str) -> None:
    if not condition:
        raise AssertionError(f"expected {description}")


def create_settings(simulator: str, directory: Path) -> dict[str, Any]:
    """Generate scenes in `directory` if `simulator` needs them, and return its env_specific_kwargs."""
    if simulator == "Habitat":
        return runpy.run_path(str(ROOT / "tests/helpers/habitat_scenes.py"))["make_dataset"](directory / "scenes")
    if simulator == "Gibson":
        return runpy.run_path(str(ROOT / "tests/helpers/gibson_scenes.py"))["make_settings"](directory / "scene")
    return {}


def run_smoke_test(simulator: str, log_dir: Path, gibson_python: Path) -> int:
    """Run and validate one scenario of `simulator`, and return the number of finished episodes."""
    episode_count = 0
    with envfactory.vectorized(
        f"{simulator}_{SCENARIOS[simulator]}",
        seed=0,
        num_envs=NUM_ENVS,
        backend="process",
        env_specific_kwargs=create_settings(simulator, log_dir),
        max_episode_steps=MAX_EPISODE_STEPS,
        log_dir=log_dir,
        vis_interval=None,
        python=gibson_python if simulator == "Gibson" else None,
    ) as envs:
        first_obs, _ = envs.reset(seed=0)
        for _ in range(STEP_COUNT):
            obs, reward, terminated, truncated, info = envs.step(envs.action_space.sample())
            check_condition(obs in envs.observation_space, "observations in observation_space")
            check_condition(np.isfinite(reward).all(), "finite rewards")
            for env_id in np.flatnonzero(terminated | truncated):
                check_condition(info["final_obs"][env_id] in envs.single_observation_space, "final_obs in its space")
                check_condition(info["episode"]["l"][env_id] <= MAX_EPISODE_STEPS, "episodes within the time limit")
                episode_count += 1
        check_condition(
            episode_count >= NUM_ENVS * STEP_COUNT // MAX_EPISODE_STEPS, "episodes to end at the time limit"
        )
        np.testing.assert_equal(envs.reset(seed=0)[0], first_obs, "the same seed gave a different first observation")
    log_paths = log_dir.glob("*/train/*.monitor.csv")
    row_count = sum(len(path.read_text().splitlines()) - 2 for path in log_paths)  # Each log has two header lines.
    check_condition(row_count == episode_count, f"{episode_count} rows in the log, but found {row_count}")
    return episode_count


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("simulators", nargs="*", metavar="SIMULATOR", help=f"{', '.join(SCENARIOS)} (default: all)")
    parser.add_argument("--gibson-python", type=Path, default=ROOT / ".venv-gibson", help="default: %(default)s")
    arguments = parser.parse_args()
    simulators_by_lowercase = {name.lower(): name for name in SCENARIOS}
    for name in arguments.simulators:
        if name.lower() not in simulators_by_lowercase:
            parser.error(f"unknown simulator {name!r}; choose from {', '.join(SCENARIOS)}")
    requested = [simulators_by_lowercase[name.lower()] for name in arguments.simulators]
    is_missing = {
        "Habitat": importlib.util.find_spec("habitat_sim") is None,
        "Gibson": not arguments.gibson_python.exists(),
    }

    exit_code = 0
    print(f"{'ID':31}{'seconds':>8}  result")
    for simulator in requested or SCENARIOS:
        start_time = time.monotonic()
        try:
            if is_missing.get(simulator) and not requested:
                result = f"skipped: {simulator} is not installed"
            else:
                with tempfile.TemporaryDirectory() as log_dir:
                    result = f"ok: {run_smoke_test(simulator, Path(log_dir), arguments.gibson_python)} episodes"
        except Exception as error:
            if not isinstance(error, ImportError):
                traceback.print_exc()
            first_line = str(error).strip().partition("\n")[0]
            result = f"FAILED: {first_line}"
            exit_code = 1
        scenario_id = f"{simulator}_{SCENARIOS[simulator]}"
        print(f"{scenario_id:31}{time.monotonic() - start_time:8.1f}  {result}", flush=True)
    return exit_code


if __name__ == "__main__":
    sys.exit(main())
