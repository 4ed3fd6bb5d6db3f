"""Runs an `EnvTask` on a batch, with the settings and random generators of Gymnasium's env."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from envfactory.simulators.gymnasium.tasks import arms, load_task_class
from envfactory.simulators.gymnasium.tasks.env_task import EnvTask
from envfactory.simulators.gymnasium.tasks.mujoco_task import GymnasiumMujocoTask
from envfactory.simulators.mujoco.library_rng import LibraryRng
from envfactory.simulators.mujoco.task_data import BatchFields, SubsetData, TaskData
from envfactory.tasks import physics
from envfactory.tasks.mujoco_task import MujocoTask
from envfactory.tasks.task import Info, Rows, TaskStep


class EnvRunner(GymnasiumMujocoTask):
    """Runs the task that `TASKS` lists for the class of `env`."""

    def __init__(self, env: Any, settings: Mapping[str, Any], row_count: int, max_threads: int) -> None:
        base_env = env.unwrapped
        task_class = load_task_class(f"{type(base_env).__module__}:{type(base_env).__name__}")
        task_settings = {name: settings[name] for name in task_class.get_setting_names() & settings.keys()}
        self.task: EnvTask = task_class(base_env.model, task_settings | {"frame_skip": base_env.frame_skip})
        self.reset_stage = self.task.reset_stage
        self.needs_contact_forces = self.task.needs_contact_forces
        super().__init__(env, settings, row_count, max_threads)
        self.set_step_cost(self.physics.step_cost)
        self._fields = BatchFields(self, self.task)
        self._all_data = TaskData(self._fields)
        # The default methods are skipped, because their results are known.
        self._has_info_method = task_class.compute_info is not MujocoTask.compute_info
        self._has_action_method = task_class.apply_action is not MujocoTask.apply_action
        self._has_termination_method = task_class.compute_termination is not MujocoTask.compute_termination

    def select_data(self, rows: Rows) -> TaskData:
        return self._all_data if isinstance(rows, slice) else SubsetData(self._fields, rows)

    def reset_state(self, rows: np.ndarray) -> None:
        data = self.select_data(rows)
        self.task.reset_state(data, LibraryRng(self.rngs, rows))
        data.write_back()

    def step(self, rows: Rows, actions: np.ndarray) -> TaskStep:
        task = self.task
        if self._has_action_method:
            previous_data = self.select_data(rows)
            task.apply_action(previous_data, actions)
            self.step_physics(rows, previous_data.ctrl)
            data = self.select_data(rows)
            if data is not previous_data:
                for name in task.state_fields:
                    vars(data)[name] = getattr(previous_data, name)
        else:
            self.step_physics(rows, actions)
            data = self.select_data(rows)
        terminated = task.compute_termination(data) if self._has_termination_method else np.zeros(len(actions), bool)
        reward, step_info = task.compute_reward_and_info(data, actions, terminated)
        return reward, terminated, task.compute_info(data) | step_info

    def compute_observation(self, rows: Rows) -> np.ndarray:
        return self.task.compute_observation(self.select_data(rows))

    def compute_info(self, rows: Rows) -> Info:
        return self.task.compute_info(self.select_data(rows)) if self._has_info_method else {}


class ContactForceRunner(EnvRunner):
    memory_per_env = physics.PERSISTENT_MEMORY


class _ArmRunner(EnvRunner):
    """Saves the initial `qpos` of the objects, which the Python env keeps in an attribute."""

    def __init__(self, *args: Any) -> None:
        super().__init__(*args)
        assert isinstance(self.task, arms.ArmTask)
        self._object_qpos = self.qpos[:, -self.task.object_joint_count :]
        self.initial_object_qpos = np.zeros(self._object_qpos.shape)

    def reset_state(self, rows: np.ndarray) -> None:
        super().reset_state(rows)
        self.initial_object_qpos[rows] = self._object_qpos[rows]

    def get_state_arrays(self) -> list[np.ndarray]:
        return [*super().get_state_arrays(), self.initial_object_qpos]


class ReacherRunner(_ArmRunner):
    def copy_to_env(self, env: Any, row: int, step_count: int) -> None:
        super().copy_to_env(env, row, step_count)
        env.unwrapped.goal = self.initial_object_qpos[row].copy()

    def copy_from_env(self, env: Any, row: int) -> int | None:
        self.initial_object_qpos[row] = env.unwrapped.goal
        return super().copy_from_env(env, row)


class PusherRunner(_ArmRunner):
    def copy_to_env(self, env: Any, row: int, step_count: int) -> None:
        super().copy_to_env(env, row, step_count)
        env.unwrapped.cylinder_pos = self.initial_object_qpos[row, :2].copy()
        env.unwrapped.init_qpos[-4:] = self.initial_object_qpos[row]  # `PusherEnv.reset_model` modifies `init_qpos`.

    def copy_from_env(self, env: Any, row: int) -> int | None:
        self.initial_object_qpos[row] = (*env.unwrapped.cylinder_pos, 0, 0)
        return super().copy_from_env(env, row)


def select_runner(task_class: type[EnvTask]) -> type[EnvRunner]:
    if task_class is arms.Reacher:
        return ReacherRunner
    if task_class is arms.Pusher:
        return PusherRunner
    return ContactForceRunner if task_class.needs_contact_forces else EnvRunner
