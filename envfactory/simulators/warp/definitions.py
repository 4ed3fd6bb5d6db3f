"""Finds the task class, the model and the settings that a simulator would run on the CPU."""

import contextlib
import copy
import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import mujoco
from gymnasium import Space

from envfactory.core.errors import OptionError
from envfactory.simulator import Simulator
from envfactory.simulators.custom_task import callbacks
from envfactory.simulators.custom_task.cameras import get_camera_defaults
from envfactory.simulators.custom_task.definition import compile_model
from envfactory.simulators.custom_task.simulator import CustomTask
from envfactory.simulators.fallback.patches import find_patch
from envfactory.simulators.fallback.simulator import BatchingSimulator
from envfactory.simulators.gymnasium.tasks.env_task import EnvTask
from envfactory.simulators.mujoco.task import PhysicsTask
from envfactory.simulators.warp.runners import CustomRunner, GymnasiumRunner, Runner, SuiteRunner
from envfactory.tasks.cameras import CameraDefaults
from envfactory.tasks.mujoco_task import MujocoTask
from envfactory.tasks.task import NotBatchableError


@dataclass(frozen=True)
class TaskDefinition:
    """The arguments of a task's constructor, and what its library adds."""

    task_class: type[MujocoTask]
    model: mujoco.MjModel
    settings: Mapping[str, Any]
    runner_class: type[Runner]
    step_limit: float
    camera_defaults: CameraDefaults
    action_space: Space | None = None


def find_definition(simulator: Simulator) -> TaskDefinition:
    """Return the definition of the simulator's task, or raise OptionError if it is no batched MuJoCo task."""
    try:
        for name in callbacks.get_python_callbacks():
            raise NotBatchableError(f"the callback mjcb_{name} is installed")
        if isinstance(simulator, CustomTask):
            return _define_custom_task(simulator)
        if isinstance(simulator, BatchingSimulator):
            return _define_builtin_task(simulator)
        raise NotBatchableError("it is not a batched MuJoCo task")
    except NotBatchableError as reason:
        raise OptionError(
            f"engine='warp' cannot run {simulator.options.env_id}, because {reason}. It runs a subclass of MujocoTask, "
            "and the batched MuJoCo tasks among the Gym_ and dm_ IDs, such as Gym_HalfCheetah-v5. Or omit engine."
        ) from None


def _define_custom_task(simulator: CustomTask) -> TaskDefinition:
    model = compile_model(simulator.task_class, simulator.options.env_specific_kwargs)
    step_limit = simulator.kwargs["max_episode_steps"] or math.inf
    return TaskDefinition(
        simulator.task_class, model, simulator.kwargs, CustomRunner, step_limit, get_camera_defaults(model)
    )


def _define_builtin_task(simulator: BatchingSimulator) -> TaskDefinition:
    cpu_runner_class, module_specs = simulator.find_task()
    if not issubclass(cpu_runner_class, PhysicsTask):
        raise NotBatchableError("it does not use MuJoCo")
    patched_name = find_patch(module_specs)
    if patched_name:
        raise NotBatchableError(f"{patched_name} has been patched")
    with contextlib.closing(simulator.make_env(0)) as env:
        cpu_runner: Any = cpu_runner_class(env, simulator.get_task_settings(), 1, 1)
        task = cpu_runner.task
        setting_names = {"frame_skip", *task.get_setting_names()} & vars(task).keys()
        env.reset(seed=0)  # Gymnasium aims its free camera at the scene.
        return TaskDefinition(
            task_class=type(task),
            model=copy.copy(task.model),
            settings={name: getattr(task, name) for name in sorted(setting_names)},
            runner_class=GymnasiumRunner if isinstance(task, EnvTask) else SuiteRunner,
            step_limit=cpu_runner.step_limit or math.inf,
            camera_defaults=env.get_wrapper_attr("get_cameras")().get_defaults(),
            action_space=env.action_space,
        )
