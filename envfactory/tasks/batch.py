"""Runs a task as a batch, without Python envs. `simulators.fallback` adds those."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from gymnasium.error import ResetNeeded

from envfactory.core.batch import Batch, Start, Step
from envfactory.tasks import row_states
from envfactory.tasks.task import ALL_ROWS, Task


class TaskBatch(Batch):
    """Adds initial seeds, the time limit and saved states to a task. A subclass sets the spaces."""

    def __init__(self, task: Task, task_id: str, settings: Mapping[str, Any], seeds: Sequence[int]) -> None:
        self._task = task
        self._row_count = task.row_count
        self._all_rows = np.arange(task.row_count)
        self._step_counts = np.zeros(task.row_count)
        # NumPy processes 0-d arrays faster than Python scalars.
        self._one = np.ones(())
        self._step_limit = np.array(float(task.step_limit))
        self._initial_seeds = dict(enumerate(seeds))
        """The seed of each row that has not been reset yet."""
        self._identity = row_states.make_identity(task, task_id, settings)

    def reset(self, rows: np.ndarray, seeds: Sequence[int | None] | None, options: dict[str, Any] | None) -> Start:
        if not self._initial_seeds:
            return Start(None, self._start_episodes(rows, seeds, options))
        row_seeds = [self._initial_seeds.get(row) for row in rows.tolist()]
        if seeds:
            for index, seed in enumerate(seeds):
                if seed is not None:
                    row_seeds[index] = seed
        info = self._start_episodes(rows, row_seeds, options)
        self._discard_initial_seeds(rows)
        return Start(None, info)

    def _start_episodes(self, rows: np.ndarray, seeds: Sequence[int | None] | None, options: Any) -> Any:
        if seeds:
            for row, seed in zip(rows.tolist(), seeds, strict=True):
                if seed is not None:
                    self._task.seed(row, seed)
        info = self._task.reset(rows, options)
        self._step_counts[rows] = 0
        return info

    def _discard_initial_seeds(self, rows: np.ndarray) -> None:
        if self._initial_seeds:
            for row in rows.tolist():
                self._initial_seeds.pop(row, None)

    def advance(self, rows: np.ndarray, actions: np.ndarray) -> Step:
        if len(rows) == self._row_count:
            reward, terminated, info = self._task.step(ALL_ROWS, actions)
            step_counts = np.add(self._step_counts, self._one, self._step_counts)
        else:
            reward, terminated, info = self._task.step(rows, actions)
            step_counts = self._step_counts[rows] + self._one
            self._step_counts[rows] = step_counts
        return Step(None, reward, terminated, step_counts >= self._step_limit, info)

    def advance_or_reset(self, actions: np.ndarray, ended: np.ndarray) -> Step | None:
        if not self._task.may_step_ended_rows:
            return None
        step = TaskBatch.advance(self, self._all_rows, actions)
        ended_rows = ended.nonzero()[0]
        step.reward[ended_rows] = 0
        step.terminated[ended_rows] = False
        step.truncated[ended_rows] = False
        TaskBatch._start_episodes(self, ended_rows, None, None)
        return step

    def observe(self, rows: np.ndarray) -> np.ndarray:
        return self._task.compute_observation(ALL_ROWS if len(rows) == self._row_count else rows)

    def get_state(self, row: int) -> Any:
        if row in self._initial_seeds:
            raise ResetNeeded("An env has no state before its first reset. Call reset() first.")
        return {**self._identity, row_states.STEP_COUNT: int(self._step_counts[row]), **self._task.get_state(row)}

    def check_state(self, row: int, state: Any) -> None:
        row_states.check_row_state(state, self._identity, self._task)

    def set_state(self, rows: np.ndarray, state: Any) -> None:
        row_states.check_row_state(state, self._identity, self._task)
        self._load_rows(rows, state, state[row_states.STEP_COUNT])

    def _load_rows(self, rows: np.ndarray, task_state: dict[str, Any], step_count: int) -> None:
        self._task.set_state(rows, task_state)
        self._step_counts[rows] = step_count
        self._discard_initial_seeds(rows)
