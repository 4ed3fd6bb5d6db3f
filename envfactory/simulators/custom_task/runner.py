"""Calls the methods of a user's task, on views of the envs concerned."""

from collections.abc import Callable
from typing import Any

import numpy as np
from gymnasium import Space

from envfactory.simulators.custom_task import outputs
from envfactory.simulators.custom_task.simulation import Simulation
from envfactory.simulators.custom_task.task_instances import TaskInstances
from envfactory.tasks.data_view import DataView
from envfactory.tasks.mujoco_task import MujocoTask
from envfactory.tasks.task import ALL_ROWS, Info, Rows, TaskStep
from envfactory.utils import trees
from envfactory.utils.env_rngs import EnvRngs
from envfactory.utils.trees import Tree
from envfactory.utils.user_outputs import check_output

_MODEL_CHECK_INTERVAL = 1000
"""The model is compared with its checksum after the first reset and step, and then once in this many."""

_GroupFn = Callable[[MujocoTask, DataView, np.ndarray, Tree], Tree]
"""Takes an instance, a view of its envs, their rows and their actions, and returns arrays with one row per env."""


class TaskRunner:
    """Resets, steps and observes the envs of `simulation`, and checks each result of the task's methods."""

    def __init__(self, simulation: Simulation, tasks: TaskInstances, rngs: EnvRngs) -> None:
        self._simulation = simulation
        self._tasks = tasks
        self._rngs = rngs
        self._row_count = len(simulation.state)
        self._view_of_all_rows = DataView(simulation)
        self._read_only_view_of_all_rows = DataView(simulation, is_read_only=True)
        self._reset_count = 0
        self._step_count = 0
        self._task_name = type(tasks.default_task).__name__
        declared_space = tasks.default_task.observation_space
        self.observation_space = self._infer_observation_space() if declared_space is None else declared_space
        outputs.check_observation_space(self.observation_space, self._task_name)
        self._space_tree = trees.space_to_tree(self.observation_space)

    def _infer_observation_space(self) -> Space:
        """Observe a trial reset, which does not advance the generators."""
        rng_states = self._rngs.states.copy()
        self.reset_rows(np.arange(self._row_count))
        self._rngs.states[:] = rng_states
        obs = self._tasks.default_task.compute_observation(self._read_only_view_of_all_rows)
        label = f"{self._task_name}.compute_observation"
        return outputs.infer_observation_space(outputs.check_arrays(obs, label, self._row_count))

    def reset_rows(self, rows: np.ndarray) -> None:
        self._simulation.reset_rows(self._get_index(rows))
        self._map_groups(self._reset_state, rows)
        if self._reset_count % _MODEL_CHECK_INTERVAL == 0:
            self._tasks.check_model_is_unchanged()
        self._reset_count += 1

    def step_rows(self, rows: np.ndarray, actions: Tree) -> TaskStep:
        actions = trees.copy_tree(actions)  # The task may modify them.
        self._map_groups(self._apply_action, rows, actions)
        self._simulation.step_rows(self._get_index(rows))
        results = self._map_groups(self._compute_step_results, rows, actions)
        if self._step_count % _MODEL_CHECK_INTERVAL == 0 or self._tasks.needs_model_check:
            self._tasks.check_model_is_unchanged()
        self._step_count += 1
        return results

    def compute_info(self, rows: np.ndarray) -> Info:
        return self._map_groups(self._compute_info, rows)

    def compute_observation(self, rows: np.ndarray) -> Tree:
        return self._map_groups(self._compute_observation, rows, is_read_only=True)

    def _reset_state(self, task: MujocoTask, data: DataView, rows: np.ndarray, actions: None) -> Tree:
        task.reset_state(data, self._rngs.select_rows(rows))
        return ()

    def _apply_action(self, task: MujocoTask, data: DataView, rows: np.ndarray, actions: Tree) -> Tree:
        task.apply_action(data, actions)
        return ()

    def _compute_step_results(self, task: MujocoTask, data: DataView, rows: np.ndarray, actions: Tree) -> Tree:
        name = self._task_name
        reward = check_output(task.compute_reward(data, actions), f"{name}.compute_reward", rows.shape)
        terminated = check_output(task.compute_termination(data), f"{name}.compute_termination", rows.shape, bool)
        return reward, terminated, self._compute_info(task, data, rows, None)

    def _compute_info(self, task: MujocoTask, data: DataView, rows: np.ndarray, actions: None) -> Tree:
        return outputs.check_info(task.compute_info(data), f"{self._task_name}.compute_info", len(rows))

    def _compute_observation(self, task: MujocoTask, data: DataView, rows: np.ndarray, actions: None) -> Tree:
        label = f"{self._task_name}.compute_observation"
        return outputs.check_observation(task.compute_observation(data), label, len(rows), self._space_tree)

    def _get_index(self, rows: np.ndarray) -> Rows:
        return ALL_ROWS if len(rows) == self._row_count else rows

    def _map_groups(
        self, function: _GroupFn, rows: np.ndarray, actions: Tree = None, is_read_only: bool = False
    ) -> Any:
        """Call `function` once for each instance among `rows`, and return the results in the order of `rows`."""
        shared_task = self._tasks.shared_task
        if shared_task is not None:
            return self._call_on_view(function, shared_task, rows, actions, is_read_only)
        results = []
        groups = self._tasks.group_rows(rows)
        for task, indices in groups:
            group_actions = None if actions is None else trees.take_rows(actions, indices)
            results.append(self._call_on_view(function, task, rows[indices], group_actions, is_read_only))
            if actions is not None:
                trees.put_rows(actions, indices, group_actions)
        order = np.argsort(np.concatenate([indices for _, indices in groups]))
        return trees.map_leaves(lambda *arrays: np.concatenate(arrays)[order], *results)

    def _call_on_view(
        self, function: _GroupFn, task: MujocoTask, rows: np.ndarray, actions: Tree, is_read_only: bool
    ) -> Tree:
        if len(rows) == self._row_count:
            data = self._read_only_view_of_all_rows if is_read_only else self._view_of_all_rows
            return function(task, data, rows, actions)
        data = DataView(self._simulation, rows, is_read_only)
        result = function(task, data, rows, actions)
        data.write_back()
        return result
