"""Assertions, rollouts and subprocess helpers that several test files share."""

import csv
import importlib.util
import os
import shutil
import subprocess
import sys
import textwrap
import time
from pathlib import Path

import numpy as np
import pytest

AUTORESET_MODES = ["same_step", "next_step", "disabled"]
LOCAL_BACKENDS = ["inline", "process"]


def skip_if_missing(*modules, programs=()):
    """Return a mark that skips a test if a module or a program on PATH is missing. In CI the test runs and fails."""
    missing = [module for module in modules if importlib.util.find_spec(module) is None]
    missing += [program for program in programs if shutil.which(program) is None]
    return pytest.mark.skipif(bool(missing) and not os.environ.get("CI"), reason=f"needs {', '.join(missing)}")


def assert_trees_equal(actual, expected, path="result"):
    """Assert equal structure, dtypes and values, except for the wall-clock `t` of `info["episode"]`."""
    if isinstance(expected, dict):
        assert set(actual) == set(expected), path
        for key in expected:
            is_episode_time = key == "t" and path.endswith("'episode']")
            if not is_episode_time:
                assert_trees_equal(actual[key], expected[key], f"{path}[{key!r}]")
    elif isinstance(expected, tuple | list) or (isinstance(expected, np.ndarray) and expected.dtype == object):
        assert len(actual) == len(expected), path
        for index, (actual_item, expected_item) in enumerate(zip(actual, expected, strict=True)):
            assert_trees_equal(actual_item, expected_item, f"{path}[{index}]")
    else:
        np.testing.assert_array_equal(actual, expected, err_msg=path, strict=True)


def collect_rollout(envs, step_count, seed=None):
    """Reset `envs`, take `step_count` seeded random actions, and return the result of every call."""
    reset_result = envs.reset(seed=seed)
    envs.action_space.seed(123)
    return [reset_result, *continue_rollout(envs, step_count)]


def continue_rollout(envs, step_count):
    """Take random actions and return every result. If autoreset is disabled, reset the ended envs by mask."""
    results = []
    for _ in range(step_count):
        result = envs.step(envs.action_space.sample())
        results.append(result)
        _, _, terminated, truncated, _ = result
        has_ended = terminated | truncated
        if envs.metadata["autoreset_mode"].name == "DISABLED" and has_ended.any():
            results.append(envs.reset(options={"reset_mask": has_ended}))
    return results


def read_log_rows(log_dir, split="train"):
    """Return the rows of all episode logs under `log_dir`, parsed independently of envfactory."""
    rows = []
    for path in sorted(Path(log_dir).glob(f"*/{split}/*.monitor.csv")):
        lines = path.read_text().splitlines()[1:]
        for row in csv.DictReader(lines):
            rows.append({key: cell if key == "task" else float(cell or "nan") for key, cell in row.items()})
    return rows


def wait_until(condition, timeout=90):
    """Poll `condition()` until it is true, and fail after `timeout` seconds."""
    deadline = time.monotonic() + timeout
    while not condition():
        assert time.monotonic() < deadline, "timed out"
        time.sleep(0.02)


def start_script(directory, code, env=None, **popen_kwargs):
    """Start `code` as a script without a main guard, in `directory`. It can import the modules in tests/helpers."""
    script_path = Path(directory, "script.py")
    script_path.write_text(textwrap.dedent(code))
    helpers_directory = Path(__file__).parent
    python_path = os.pathsep.join([str(helpers_directory), str(helpers_directory.parents[1])])
    env = os.environ | {"PYTHONPATH": python_path} | (env or {})
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
    return subprocess.Popen([sys.executable, str(script_path)], cwd=directory, env=env, **pipes, **popen_kwargs)


def run_script(directory, code, env=None):
    """Run `code` as in `start_script`, assert that it succeeds, and return its standard output."""
    with start_script(directory, code, env) as process:
        try:
            stdout, stderr = process.communicate(timeout=180)
        finally:
            process.kill()
    assert process.returncode == 0, stderr
    return stdout
