"""The simulator of a user's subclass of `MujocoTask`."""

import copy
import os
from collections.abc import Mapping, Sequence
from typing import Any

import mujoco

from envfactory.config.options import Options
from envfactory.config.sensors import CAMERA_SENSOR_TYPES
from envfactory.core.batch import Batch
from envfactory.core.traits import Traits
from envfactory.simulator import Simulator
from envfactory.simulators.custom_task import callbacks, definition
from envfactory.simulators.custom_task.batch import CustomTaskBatch
from envfactory.tasks import mujoco_api
from envfactory.tasks.mujoco_task import MujocoTask
from envfactory.tasks.task import NotBatchableError, estimate_serial_step_cost


class CustomTask(Simulator):
    """Compiles the model in the main process, so that workers and restarts need none of its files."""

    name = "MujocoTask"

    def __init__(self, task_class: Any, options: Options) -> None:
        definition.check_task_class(task_class)
        self.task_class: type[MujocoTask] = task_class
        super().__init__(task_class.__name__, options)
        self._model = definition.compile_model(task_class, options.env_specific_kwargs)
        self._callbacks = callbacks.get_python_callbacks()
        self._main_process_id = os.getpid()
        self._serial_reason = _find_serial_reason(self._model)

    def resolve_scenario(self, scenario: str) -> str:
        return scenario

    def get_default_settings(self) -> Mapping[str, Any]:
        return definition.get_class_settings(self.task_class)

    def resolve_settings(self, settings: dict[str, Any]) -> dict[str, Any]:
        return definition.validate_settings(self.scenario, super().resolve_settings(settings))

    def traits(self) -> Traits:
        if self._serial_reason:
            route = f"one simulation at a time, because {self._serial_reason}"
        elif self.options.renders_each_step:
            route = "batched in each worker, because it renders at every step"
        else:
            route = "batched"
        has_cameras = self.options.requests_sensor(*CAMERA_SENSOR_TYPES)
        step_cost = 1e-3 if has_cameras else 1e-6 * self.kwargs["frame_skip"] * (1 + self._model.nv)
        return Traits(
            has_own_threads=route == "batched",
            has_python_envs=False,
            supports_reset_options=False,
            route=route,
            per_env_id="the task's own methods, action_fn, reward_fn",
            safe_in_caller=False,  # The task may read variables of the script, whose later changes no worker sees.
            step_cost=step_cost,
            serial_step_cost=None if has_cameras else estimate_serial_step_cost(step_cost),
            memory_per_env=1000,
        )

    def make_batch(self, ranks: range, seeds: Sequence[int], threads: int) -> Batch:
        if os.getpid() != self._main_process_id:
            callbacks.set_python_callbacks(self._callbacks)
        model = copy.copy(self._model)  # The task's constructor may modify it.
        return CustomTaskBatch(
            self.task_class(model, self.kwargs),
            self.kwargs,
            seeds,
            max_threads=threads,
            is_serial=bool(_find_serial_reason(model)),
            options=self.options,
        )


def _find_serial_reason(model: mujoco.MjModel) -> str | None:
    """Return why `mujoco.batch` cannot run `model` exactly in this process, or None if it can."""
    if model.nplugin:
        return "the model has a plug-in, which may keep state of its own"
    callback_names = list(callbacks.get_python_callbacks())
    if callback_names:  # This comes first, because a Python callback makes the import of `mujoco.batch` fail.
        return f"the callback mjcb_{callback_names[0]} is installed"
    try:
        mujoco_api.check_available()
    except NotBatchableError as reason:
        return str(reason)
    return None
