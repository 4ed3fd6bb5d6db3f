"""Implements `addl_repeat_count`, for simulators that do not have the trait `repeats_natively`."""

import copy

import numpy as np

from envfactory.core.batch import Batch, Step
from envfactory.utils import infos, trees
from envfactory.utils.trees import Tree


def repeat_action(batch: Batch, repeat_count: int, rows: np.ndarray, actions: Tree) -> Step:
    """Apply each action `repeat_count` times or until its episode ends. Rewards are summed; the rest is the latest.

    An env may change its action in place, so every repetition but the last gets a copy.
    """
    copy_actions = np.ndarray.copy if type(actions) is np.ndarray and actions.dtype != object else copy.deepcopy
    total = batch.advance(rows, copy_actions(actions))
    total.reward = total.reward.astype(np.float64)
    for remaining in reversed(range(repeat_count - 1)):
        next_actions = copy_actions(actions) if remaining else actions
        if not (trees.any_true(total.terminated) or trees.any_true(total.truncated)):
            step = batch.advance(rows, next_actions)
            if step.score is not None or total.score is not None:
                step.score = _get_score(total).astype(np.float64) + _get_score(step)
            step.reward = total.reward + step.reward
            total = step
            continue
        running = np.flatnonzero(~(total.terminated | total.truncated))
        if not len(running):
            break
        accumulate_step(total, running, batch.advance(rows[running], trees.take_rows(next_actions, running)))
    return total


def accumulate_step(total: Step, positions: np.ndarray, step: Step) -> None:
    """Update `total` in place with a further `step` of the envs at `positions`."""
    row_count = len(total.reward)
    if step.score is not None or total.score is not None:
        total.score = _get_score(total).astype(np.float64)
        total.score[positions] += _get_score(step)
    total.reward[positions] += step.reward
    total.terminated[positions] = step.terminated
    total.truncated[positions] = step.truncated
    total.info = infos.replace_info_rows(total.info, positions, step.info, row_count)
    if total.obs is not None:  # With lazy observations, the pipeline observes all envs after the last repetition.
        trees.put_rows(total.obs, positions, step.obs)
    if step.life_lost is not None:
        if total.life_lost is None:
            total.life_lost = np.zeros(row_count, bool)
        total.life_lost[positions] = step.life_lost


def _get_score(step: Step) -> np.ndarray:
    return step.reward if step.score is None else step.score
