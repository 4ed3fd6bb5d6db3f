"""Builds the run record, which has the settings needed to reproduce a run."""

import dataclasses
import enum
import platform
import secrets
import time
from collections.abc import Mapping
from typing import Any

import numpy as np

from envfactory.config.options import OPTION_SPECS
from envfactory.config.sensors import SensorSpec
from envfactory.recording.task import describe_tasks
from envfactory.run import Run

FORMAT_VERSION = 1
LIBRARIES = "envfactory gymnasium numpy envpool ale-py mujoco dm-control vizdoom habitat-lab habitat-sim ray".split()  # noqa: SIM905
OMITTED_ARGUMENTS = ("num_processes", "visdom", "visdom_server", "visdom_port")
"""The record has these as `num_envs` and `visdom_url`."""


def generate_run_id() -> str:
    return f"{time.strftime('%Y%m%d-%H%M%S')}-{secrets.token_hex(4)}"


def describe_run(run: Run, ranks: range) -> dict[str, Any]:
    """Return the run record of the process that owns `ranks`. See docs/logs.md for its keys."""
    import importlib.metadata  # This import is large, and workers do not need it.

    versions = {"python": platform.python_version()}
    for library in LIBRARIES:
        for distribution in importlib.metadata.distributions(name=library):
            versions.setdefault(library, distribution.version)
    simulator = run.simulators[0]
    return {
        "format_version": FORMAT_VERSION,
        "run_id": generate_run_id(),
        "env_id": run.options.env_id,
        **describe_tasks(run),
        "replica": run.options.replica,
        "ranks": [ranks.start, ranks.stop],
        "seed": run.options.seed,
        "t_start": time.time(),
        "started": time.strftime("%Y-%m-%dT%H:%M:%S%z"),
        "simulator": {
            "name": simulator.name,
            "scenario": simulator.scenario,
            "settings": _to_json_value(simulator.kwargs),
        },
        "options": _describe_options(run),
        "logged_info": run.log_columns,
        "versions": versions,
    }


def _describe_options(run: Run) -> dict[str, Any]:
    """Return the record's `options`. The keys are the public argument names and the constants below."""
    options = run.options
    values = {name: getattr(options, name) for name in OPTION_SPECS if name not in OMITTED_ARGUMENTS}
    values |= {
        "log_info": list(options.log_info),
        "visdom_url": options.visdom_url,
        "tasks": options.tasks,
        "settings_of_rank": options.settings_fn,
        "films": options.video_enabled,
        "few_alike": options.is_small_group,
        "route": options.route,
    }
    if any(aggregate != "last" for aggregate in run.info_aggregates.values()):
        values["log_info_aggregates"] = run.info_aggregates
    description = _to_json_value(values)
    description["ray_options"].pop("runtime_env", None)  # Its variables and addresses often hold access tokens.
    return description


def _to_json_value(value: Any) -> Any:
    """Convert `value` to data that strict JSON can represent."""
    if isinstance(value, SensorSpec):
        value = value.to_dict()
    if dataclasses.is_dataclass(value) and not isinstance(value, type):
        value = {field.name: getattr(value, field.name) for field in dataclasses.fields(value)}
    if isinstance(value, np.generic) or (isinstance(value, np.ndarray) and value.size <= 100):
        value = value.tolist()
    if isinstance(value, Mapping):
        return {str(key): _to_json_value(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_to_json_value(item) for item in value]
    if isinstance(value, enum.Enum):
        return value.name.lower()
    if isinstance(value, str | int | None) or (isinstance(value, float) and np.isfinite(value)):
        return value
    return getattr(value, "__qualname__", None) or str(value)
