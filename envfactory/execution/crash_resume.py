"""Makes a restarted shard continue from the last results of the shard that crashed."""

from typing import Any

import numpy as np
from gymnasium.vector import AutoresetMode

from envfactory.core.batch import Step
from envfactory.core.errors import NoSavedStates
from envfactory.core.transition import Transition
from envfactory.execution.messages import Shard
from envfactory.pipeline.action_repeat import accumulate_step
from envfactory.pipeline.autoreset import Autoreset
from envfactory.utils import trees
from envfactory.utils.infos import RESTARTED_PLACEHOLDER_KEY, InfoBlock
from envfactory.utils.trees import Tree


class ResumeAfterCrash:
    """A request that resets a new shard and makes it continue from the results in its buffers."""

    def run(self, shard: Shard) -> None:
        executor = shard.executor
        finish_reset = executor.start_reset(executor.rows, seeds=None, options=None, may_resume=False)
        finish_reset()
        last_obs = trees.copy_tree(shard.buffers.obs)
        ended = shard.buffers.terminated | shard.buffers.truncated
        executor.autoreset = _PostCrashAutoreset(executor.autoreset, last_obs, ended)


class _PostCrashAutoreset(Autoreset):
    """Reports truncation instead of taking the next step of each episode that a crash interrupted.

    Args:
        original: The `Autoreset` to replace.
        obs: The last observations before the crash.
        ended: For each env, whether the last step before the crash ended its episode.
    """

    def __init__(self, original: Autoreset, obs: Tree, ended: np.ndarray) -> None:
        super().__init__(original.pipeline, original.mode, len(ended))
        self.obs = obs
        self._step_pipeline = self._step_or_truncate
        self._step_or_reset_pipeline = self._step_or_reset_unless_interrupted
        self._needs_reset = ended & (self.mode is not AutoresetMode.SAME_STEP)
        self._interrupted = ~self._needs_reset

    def reset(self, rows: np.ndarray, *args: Any) -> Transition:  # type: ignore[override]
        self._interrupted[rows] = False
        return super().reset(rows, *args)

    def get_state(self, row: int) -> dict[str, Any]:
        if self._interrupted[row]:
            raise NoSavedStates("A crash has ended this env's episode. It has a state again after its next step.")
        return super().get_state(row)

    def set_state(self, rows: np.ndarray, states: np.ndarray) -> Transition:
        self._interrupted[rows] = False
        return super().set_state(rows, states)

    def step(self, rows: np.ndarray, actions: Tree) -> Transition:
        interrupted = self._interrupted[rows]
        transition = super().step(rows, actions)
        interrupted_indices = interrupted.nonzero()[0]
        if len(interrupted_indices):
            self._interrupted[rows] = False
            transition.stepped = ~interrupted if transition.stepped is None else transition.stepped & ~interrupted
            transition.episode_over = transition.episode_over & ~interrupted  # type: ignore[operator]
            info = {RESTARTED_PLACEHOLDER_KEY: np.ones(len(interrupted_indices), bool)}
            transition.infos.append(InfoBlock(interrupted_indices, info))
        return transition

    def _step_or_reset_unless_interrupted(self, rows: np.ndarray, actions: Tree, ended: np.ndarray) -> Step | None:
        if trees.any_true(self._interrupted):
            return None
        return self.pipeline.step_or_reset(rows, actions, ended)

    def _step_or_truncate(self, rows: np.ndarray, actions: Tree) -> Step:
        interrupted = self._interrupted[rows]
        if not trees.any_true(interrupted):
            return self.pipeline.step(rows, actions)
        row_count = len(rows)
        reward = np.zeros((row_count, *self.pipeline.reward_shape))
        terminated = np.zeros(row_count, bool)
        step = Step(trees.copy_rows(self.obs, rows), reward, terminated, interrupted, [{}] * row_count)
        active_indices = (~interrupted).nonzero()[0]
        if len(active_indices):
            active_step = self.pipeline.step(rows[active_indices], trees.take_rows(actions, active_indices))
            accumulate_step(step, active_indices, active_step)
        return step
