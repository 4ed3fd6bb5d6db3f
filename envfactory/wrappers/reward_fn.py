"""The wrapper for `reward_fn`."""

from typing import Any

import numpy as np

from envfactory.core.batch import Step
from envfactory.utils.user_outputs import check_output
from envfactory.wrappers.step_history import StepHistory
from envfactory.wrappers.user_function import UserFunction


class RewardFn(UserFunction):
    """Replaces the reward by the function's result. The score, which the logs use, stays the simulator's."""

    option_name = "reward_fn"

    def __init__(self, history: StepHistory, reward_shape: tuple[int, ...], *args: Any) -> None:
        super().__init__(*args)
        self._history = history
        self._reward_shape = reward_shape

    def check_result(self, result: Any, row_count: int) -> np.ndarray:
        return check_output(result, self.option_name, (row_count, *self._reward_shape), np.float64, self._device)

    def on_step(self, rows: np.ndarray, step: Step) -> None:
        step.reward = self.call_function(rows, lambda positions: self._history.make_view(rows, step, positions))
