"""The base class of the pipeline's wrappers."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from gymnasium import Space

from envfactory.core.batch import Step
from envfactory.utils.trees import Tree


class Wrapper:
    """Processes the results of a batch. Unlike a `gymnasium.Wrapper`, it does not call the env: the pipeline calls it.

    `rows` holds the ascending indices of the envs concerned, and each array has one entry for each of them. A wrapper
    does not depend on the autoreset mode: a final observation passes through `on_step`, and the next first observation
    through `on_reset`. It may replace the arrays that it gets, but must not modify those that it has passed on.

    The pipeline calls `before_step` and `before_reset` only on the wrappers that override them.

    Args:
        observation_space: The space of one env's observation after this wrapper.
    """

    def __init__(self, observation_space: Space) -> None:
        self.observation_space = observation_space

    def before_step(self, rows: np.ndarray, actions: Tree) -> Tree:
        """Return the actions to apply. It is called once per agent step, before the batch starts that step."""
        return actions

    def before_reset(self, rows: np.ndarray, seeds: Sequence[int | None] | None) -> None:
        """Prepare new episodes, before the batch resets. `seeds` is as in `Batch.reset`. A new life is no reset."""

    def on_reset(self, rows: np.ndarray, obs: Tree, new_episode: np.ndarray) -> Tree:
        """Return the processed first observations. `new_episode` is False where an Atari episode starts a new life."""
        return obs

    def on_step(self, rows: np.ndarray, step: Step) -> None:
        """Process a step by replacing fields of `step`."""

    def undo_step(self, rows: np.ndarray) -> None:
        """Revert the latest `on_step`, because a device has to repeat that step. See `step_on_device`."""

    def move_to_device(self, device: str) -> None:
        """Expect tensors on `device` as observations and actions. It is called before the first reset."""

    def get_state(self, row: int) -> dict[str, Any]:
        """Return this wrapper's state for one env, as plain data, under keys that no other wrapper uses."""
        return {}

    def set_state(self, rows: np.ndarray, state: dict[str, Any]) -> None:
        """Load one state into all of `rows`. `state` has the keys of the other wrappers too."""


def get_hooks(wrappers: Sequence[Wrapper], method_name: str) -> list[Any]:
    """Return the method `method_name` of each wrapper that overrides it."""
    default = getattr(Wrapper, method_name)
    return [getattr(wrapper, method_name) for wrapper in wrappers if getattr(type(wrapper), method_name) is not default]
