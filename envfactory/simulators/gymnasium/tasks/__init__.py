"""Batched versions of Gymnasium's built-in envs. A module is imported only when one of its tasks is requested."""

import pkgutil
from collections.abc import Mapping
from typing import Any

import gymnasium
from gymnasium.envs import registration
from gymnasium.envs.registration import EnvSpec

from envfactory.simulators.fallback.mirrored_task import MirroredTask
from envfactory.tasks.mujoco_task import MujocoTask
from envfactory.tasks.task import NotBatchableError

TASKS = {
    "classic_control.acrobot:AcrobotEnv": "classic_control:Acrobot",
    "classic_control.cartpole:CartPoleEnv": "classic_control:CartPole",
    "classic_control.continuous_mountain_car:Continuous_MountainCarEnv": "classic_control:ContinuousMountainCar",
    "classic_control.mountain_car:MountainCarEnv": "classic_control:MountainCar",
    "classic_control.pendulum:PendulumEnv": "classic_control:Pendulum",
    "mujoco.ant_v4:AntEnv": "ant:AntV4",
    "mujoco.ant_v5:AntEnv": "ant:Ant",
    "mujoco.half_cheetah_v4:HalfCheetahEnv": "planar:HalfCheetahV4",
    "mujoco.half_cheetah_v5:HalfCheetahEnv": "planar:HalfCheetah",
    "mujoco.hopper_v4:HopperEnv": "planar:HopperV4",
    "mujoco.hopper_v5:HopperEnv": "planar:Hopper",
    "mujoco.humanoid_v4:HumanoidEnv": "humanoid:HumanoidV4",
    "mujoco.humanoid_v5:HumanoidEnv": "humanoid:Humanoid",
    "mujoco.humanoidstandup_v5:HumanoidStandupEnv": "humanoid:HumanoidStandup",
    "mujoco.inverted_double_pendulum_v5:InvertedDoublePendulumEnv": "pendulums:InvertedDoublePendulum",
    "mujoco.inverted_pendulum_v5:InvertedPendulumEnv": "pendulums:InvertedPendulum",
    "mujoco.pusher_v5:PusherEnv": "arms:Pusher",
    "mujoco.reacher_v5:ReacherEnv": "arms:Reacher",
    "mujoco.swimmer_v5:SwimmerEnv": "planar:Swimmer",
    "mujoco.walker2d_v4:Walker2dEnv": "planar:Walker2dV4",
    "mujoco.walker2d_v5:Walker2dEnv": "planar:Walker2d",
}
"""Entry points under `gymnasium.envs`, and their tasks in this package."""
_TASK_PATHS = {f"gymnasium.envs.{entry_point}": task_path for entry_point, task_path in TASKS.items()}


def find_task(spec: EnvSpec | None, settings: Mapping[str, Any]) -> tuple[type[MirroredTask], list[str]]:
    """Return the class that runs a registered env as a batch, and the modules whose code it mirrors."""
    if spec is None or str(spec.entry_point) not in _TASK_PATHS:
        raise NotBatchableError("its class has no batched version")
    if spec.additional_wrappers:
        raise NotBatchableError("it is registered with wrappers")
    if gymnasium.make is not registration.make:
        raise NotBatchableError("gymnasium.make has been patched")
    entry_point = str(spec.entry_point)
    task_class = load_task_class(entry_point)
    unsupported_settings = {*spec.kwargs, *settings} - task_class.get_supported_settings()
    if unsupported_settings:
        raise NotBatchableError(f"the batched version does not support the setting {min(unsupported_settings)}")
    if issubclass(task_class, MujocoTask):
        task_class = pkgutil.resolve_name(f"{__name__}.runner:select_runner")(task_class)
    return task_class, [entry_point.partition(":")[0], *task_class.mirrored_modules]


def load_task_class(entry_point: str) -> Any:
    """Import and return the class that `TASKS` lists for the full `entry_point` of an env."""
    return pkgutil.resolve_name(f"{__name__}.{_TASK_PATHS[entry_point]}")
