"""Runs a `SuiteTask` on a batch, with the constants and random generators of dm_control's task."""

import pkgutil
import sys
from collections.abc import Mapping
from typing import Any

import mujoco
import numpy as np

from envfactory.simulators.dm_control import private
from envfactory.simulators.dm_control.tasks.base import ControlTask
from envfactory.simulators.dm_control.tasks.suite_task import SuiteTask
from envfactory.simulators.mujoco.library_rng import LibraryRng
from envfactory.simulators.mujoco.task_data import BatchFields, SubsetData, TaskData
from envfactory.tasks.task import Rows


class SuiteRunner(ControlTask):
    """Runs the task of this package that has the module name and the class name of `env.task`."""

    def __init__(self, env: Any, settings: Mapping[str, Any], row_count: int, max_threads: int) -> None:
        domain_name = type(env.task).__module__.rpartition(".")[2]
        task_class = pkgutil.resolve_name(f"{__package__}.{domain_name}:{type(env.task).__name__}")
        constants = {name: _read_constant(env.task, name) for name in task_class.get_setting_names()}
        frame_skip = private.get_substep_count(env.dm_env)
        self.task: SuiteTask = task_class(env.physics.model.ptr, constants | {"frame_skip": frame_skip})
        self.step_stage = self.task.step_stage
        self.reset_stage = self.task.reset_stage
        self.used_sensors = self.task.used_sensors
        super().__init__(env, settings, row_count, max_threads)
        self._fields = BatchFields(self, self.task)
        self._all_data = TaskData(self._fields)
        for field in self.task.sampled_model_fields:
            self.expand_model_field(field)

    def reset_state(self, rows: np.ndarray) -> None:
        self._call_reset_method(self.task.reset_state, rows)
        if self.task.rejects_contacts:
            self.repeat_until_no_contacts(rows, lambda rows: self._call_reset_method(self.task.sample_pose, rows))
        if self.task.settling_step_count:
            self._settle_rows(rows)

    def _call_reset_method(self, method: Any, rows: np.ndarray) -> None:
        data = SubsetData(self._fields, rows)
        method(data, LibraryRng(self.rngs, rows))
        data.write_back()

    def _settle_rows(self, rows: np.ndarray) -> None:
        poses = self.qpos[rows]
        # dm_control computes the first step's velocity in the default pose, and integrates the sampled pose with it.
        self.physics.reset(rows)
        self.physics.step(rows, 1)
        for pose, velocity in zip(poses, self.qvel[rows], strict=True):
            mujoco.mj_integratePos(self.model, pose, velocity, self.model.opt.timestep)
        self.qpos[rows] = poses
        self.physics.step(rows, self.task.settling_step_count - 1)
        self.physics.state[rows, 0] = 0  # Column 0 is the time.

    def compute_observation_dict(self, rows: Rows) -> dict[str, np.ndarray]:
        return self.task.compute_observation(
            self._all_data if isinstance(rows, slice) else SubsetData(self._fields, rows)
        )

    def compute_reward(self, rows: Rows) -> np.ndarray:
        data = self._all_data if isinstance(rows, slice) else SubsetData(self._fields, rows)
        return self.task.compute_reward(data, data.ctrl)


def _read_constant(library_task: Any, name: str) -> Any:
    """Return the constant `_<name>` of dm_control's task object or, if that has none, of its module."""
    try:
        value = private.get_constant(library_task, name)
    except AttributeError:
        value = private.get_constant(sys.modules[type(library_task).__module__], name)
    return float(value) if type(value) is int else value  # NumPy is faster if it need not convert an operand.
