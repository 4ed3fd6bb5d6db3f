"""Steps a batch whose results are tensors, with one wait for its device."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from envfactory.core.batch import Step
from envfactory.utils.trees import Tree
from envfactory.utils.user_outputs import check_output
from envfactory.wrappers.base import Wrapper


def step_on_device(
    batch: Any,
    get_default_obs: Callable[[np.ndarray, Tree], Tree],
    wrappers: Sequence[Wrapper],
    rows: np.ndarray,
    actions: Tree,
) -> Step:
    """Return a step whose observations are tensors, and whose other fields are arrays.

    `batch.advance` only queues the step, and returns tensors. `batch.finish_step(step)` downloads them, or else undoes
    the step and returns False. `wrappers` are those that change rewards and episode ends. They get the tensors, so
    their operations are queued behind the physics, and one download has the results of both.
    """
    while True:
        step = batch.advance(rows, actions)
        step.obs = get_default_obs(rows, step.obs)
        step.score = step.reward
        for wrapper in wrappers:
            wrapper.on_step(rows, step)
        has_new_reward = step.reward is not step.score
        if batch.finish_step(step):
            if has_new_reward:  # `check_output` cannot check the values of a tensor.
                check_output(step.reward, "reward_fn", rows.shape)
            return step
        for wrapper in wrappers:
            wrapper.undo_step(rows)
