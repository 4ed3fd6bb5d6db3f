"""The wrapper for `termination_fn`."""

from typing import Any

import numpy as np

from envfactory.core.batch import Step
from envfactory.utils.user_outputs import check_output
from envfactory.wrappers.step_history import StepHistory
from envfactory.wrappers.user_function import UserFunction


class TerminationFn(UserFunction):
    """Terminates the episodes for which the function returns True. On Atari that ends all lives."""

    option_name = "termination_fn"

    def __init__(self, history: StepHistory, *args: Any) -> None:
        super().__init__(*args)
        self._history = history

    def check_result(self, result: Any, row_count: int) -> np.ndarray:
        return check_output(result, self.option_name, (row_count,), bool, self._device)

    def on_step(self, rows: np.ndarray, step: Step) -> None:
        terminated = self.call_function(rows, lambda positions: self._history.make_view(rows, step, positions))
        step.terminated = step.terminated | terminated
        if step.life_lost is not None:
            step.life_lost = step.life_lost & ~terminated
