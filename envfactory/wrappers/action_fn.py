"""The wrapper for `action_fn`."""

import functools
from typing import Any

import numpy as np
from gymnasium import Space

from envfactory.utils import trees
from envfactory.utils.actions import make_action_checker
from envfactory.utils.trees import Tree
from envfactory.wrappers.user_function import UserFunction


class ActionFn(UserFunction):
    """Replaces the actions by the function's result, which must pass the same checks as the argument of `step`."""

    option_name = "action_fn"

    def __init__(self, action_space: Space, *args: Any) -> None:
        super().__init__(*args)
        self._make_checker = functools.partial(make_action_checker, action_space, "action_fn(actions)")
        self._check_actions = self._make_checker()

    def move_to_device(self, device: str) -> None:
        self._check_actions = self._make_checker(device)

    def check_result(self, result: Any, row_count: int) -> Tree:
        return self._check_actions(result, row_count)

    def before_step(self, rows: np.ndarray, actions: Tree) -> Tree:
        return self.call_function(rows, lambda positions: trees.copy_rows(actions, positions))
