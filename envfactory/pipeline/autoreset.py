"""Gymnasium's three autoreset modes. Nothing below this class depends on the mode."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from gymnasium.vector import AutoresetMode

from envfactory.core.batch import Start, Step
from envfactory.core.transition import NO_ROWS, Transition
from envfactory.pipeline.latest_infos import LatestInfos
from envfactory.pipeline.lives import ResumedStart
from envfactory.pipeline.pipeline import Pipeline
from envfactory.utils import infos, trees
from envfactory.utils.infos import InfoBlock, has_entries
from envfactory.utils.trees import Tree

ResetOptions = dict[str, Any] | list[dict[str, Any] | None] | None
"""One dict for all envs of a reset, or a list with one for each."""


class Autoreset:
    """Resets the envs that are terminated or truncated. With autoreset disabled, it is never asked to step one.

    `rows` are indices into the batch, and `positions` are indices into `rows`, and so into a result.
    """

    def __init__(self, pipeline: Pipeline, mode: AutoresetMode, env_count: int) -> None:
        self.pipeline = pipeline
        self.mode = mode
        self.env_count = env_count
        self.obs: Tree = trees.allocate_tree(pipeline.observation_space, env_count)
        """The latest observation of every env. A transition may hold this same array, so copy it to keep it."""
        if pipeline.device:
            self.obs = trees.upload_tree(self.obs, pipeline.device)
        self._is_same_step = mode is AutoresetMode.SAME_STEP
        self._is_next_step = mode is AutoresetMode.NEXT_STEP
        self._needs_reset = np.zeros(env_count, bool)
        self._latest_infos = LatestInfos(env_count)
        # The subclass that continues after a crash replaces these two.
        self._step_pipeline = pipeline.step
        self._step_or_reset_pipeline = pipeline.step_or_reset

    def begin_step(self, rows: np.ndarray, actions: Tree) -> None:
        """Let the batch start the next `step` in the background, unless that step must reset an env first."""
        if not trees.any_true(self._needs_reset):
            self.pipeline.begin_step(rows, actions)

    def step(self, rows: np.ndarray, actions: Tree) -> Transition:
        """Step the envs `rows`, and reset those that the mode requires."""
        if self._is_next_step and trees.any_true(self._needs_reset):
            transition = self._step_with_pending_resets(rows, actions)
        else:
            transition = self._build_transition(rows, self._step_pipeline(rows, actions))
        self._latest_infos.record(rows, transition.infos)
        return transition

    def _build_transition(self, rows: np.ndarray, step: Step) -> Transition:
        """Convert a step. Envs that it ended are reset now in same-step mode, and otherwise marked for a reset."""
        row_count = len(rows)
        is_full_batch = row_count == self.env_count
        if is_full_batch:
            self.obs = step.obs
        else:
            trees.put_rows(self.obs, rows, step.obs)
        info_blocks = [InfoBlock(slice(0, row_count), step.info)] if has_entries(step.info) else []
        score = step.reward if step.score is None else step.score
        transition = Transition(step.obs, step.reward, step.terminated, step.truncated, score, info_blocks, NO_ROWS)
        if not (trees.any_true(step.terminated) or trees.any_true(step.truncated)):
            return transition

        done = step.terminated | step.truncated
        positions = done.nonzero()[0]
        transition.ended = positions
        transition.episode_over = done if step.life_lost is None else step.get_episode_over()
        ended_rows = positions if is_full_batch else rows[positions]
        if not self._is_same_step:
            self._needs_reset[ended_rows] = True
            return transition

        transition.final_obs = trees.copy_rows(step.obs, positions)
        if info_blocks:
            transition.final_infos = [InfoBlock(positions, infos.select_info_rows(step.info, positions))]
            if type(step.info) is not dict:  # These are the envs' own dicts, which a reset may modify.
                transition.final_infos = infos.convert_to_columns(transition.final_infos)
        start = self._reset_ended_envs(ended_rows, positions, transition)
        if not is_full_batch:  # Otherwise `step.obs` is `self.obs`, which has the new observations already.
            trees.put_rows(step.obs, positions, start.obs)
        transition.infos = infos.replace_info_rows_as_blocks(step.info, positions, start.info, row_count)
        return transition

    def _step_with_pending_resets(self, rows: np.ndarray, actions: Tree) -> Transition:
        """Step in next-step mode, where the envs that ended in the previous step ignore their action and reset."""
        needs_reset = self._needs_reset[rows]
        is_full_batch = len(rows) == self.env_count
        step = self._step_or_reset_pipeline(rows, actions, needs_reset) if is_full_batch else None
        if step:  # The batch did both in one call.
            self._needs_reset.fill(False)
            transition = self._build_transition(rows, step)
            transition.stepped = ~needs_reset
            return transition

        transition = Transition.make_empty(len(rows), self.pipeline.reward_shape)
        if self.pipeline.batch.resets_during_advance:
            self._step_running_envs(rows, actions, needs_reset, transition)
            self._reset_pending_envs(rows, needs_reset, transition)
        else:
            self._reset_pending_envs(rows, needs_reset, transition)
            self._step_running_envs(rows, actions, needs_reset, transition)
        transition.obs = self.obs if is_full_batch else trees.copy_rows(self.obs, rows)
        return transition

    def _reset_pending_envs(self, rows: np.ndarray, needs_reset: np.ndarray, transition: Transition) -> None:
        positions = needs_reset.nonzero()[0]
        if len(positions):
            reset_rows = rows[positions]
            start = self._reset_ended_envs(reset_rows, positions, transition)
            transition.infos.append(InfoBlock(positions, start.info))
            self._needs_reset[reset_rows] = False
            self.pipeline.lives.life_lost[reset_rows] = False

    def _step_running_envs(
        self, rows: np.ndarray, actions: Tree, needs_reset: np.ndarray, transition: Transition
    ) -> None:
        positions = (~needs_reset).nonzero()[0]
        if len(positions):
            step_rows = rows[positions]
            step = self._step_pipeline(step_rows, trees.take_rows(actions, positions))
            _insert_transition(transition, positions, self._build_transition(step_rows, step))
            transition.stepped = ~needs_reset

    def reset(
        self, rows: np.ndarray, seeds: Sequence[int | None] | None, options: ResetOptions, may_resume: bool
    ) -> Transition:
        """Reset the envs `rows`.

        With `may_resume` the call replaces an automatic reset, so an unseeded env that has lost a life continues its
        episode.
        """
        transition = Transition.make_empty(len(rows), self.pipeline.reward_shape)
        life_lost = self.pipeline.lives.life_lost
        is_unseeded = [seed is None for seed in seeds or [None]]
        transition.resumed = life_lost[rows] & may_resume & is_unseeded
        # In same-step mode no env needs a reset, since `step` has resumed them already.
        resume_positions = (transition.resumed & self._needs_reset[rows]).nonzero()[0]
        if len(resume_positions):
            start = self._reset_ended_envs(rows[resume_positions], resume_positions, transition)
            transition.infos.append(InfoBlock(resume_positions, start.info))
        self._needs_reset[rows] = False
        life_lost[rows] = False

        for positions, group_options in _group_by_options((~transition.resumed).nonzero()[0], options):
            group_seeds = [seeds[position] for position in positions] if seeds else None
            start = self.pipeline.reset(rows[positions], group_seeds, group_options)
            trees.put_rows(self.obs, rows[positions], start.obs)
            transition.infos.append(InfoBlock(positions, start.info))
        for block in transition.infos:
            block_rows = rows[block.rows]
            self._latest_infos.record(block_rows, [InfoBlock(slice(0, len(block_rows)), block.info)])
        transition.obs = trees.copy_rows(self.obs, rows)
        return transition

    def get_state(self, row: int) -> dict[str, Any]:
        """Return the state of one env and of its wrappers, with its latest observation and info."""
        obs = trees.copy_rows(self.obs, slice(row, row + 1))
        return self.pipeline.get_state(row) | {
            "obs": trees.download_tree(obs) if self.pipeline.device else obs,
            "info": self._latest_infos.get_info(row),
            "ended": self._needs_reset.item(row),
        }

    def set_state(self, rows: np.ndarray, states: np.ndarray) -> Transition:
        """Load one state per env. The result has their observations, and is `terminated` where one needs a reset."""
        saved_infos: Any = np.empty(len(rows), object)
        for state, positions in trees.group_by_identity(states):
            state_rows = rows[positions]
            self.pipeline.set_state(state_rows, state)
            trees.put_rows(self.obs, state_rows, state["obs"])
            self._needs_reset[state_rows] = state["ended"]
            saved_infos[positions] = state.get("info", {})  # Checkpoint format 1 has no infos.
        self._latest_infos.record(rows, [InfoBlock(slice(0, len(rows)), saved_infos)])
        transition = Transition.make_empty(len(rows), self.pipeline.reward_shape)
        transition.obs = trees.copy_rows(self.obs, rows)
        transition.terminated = self._needs_reset[rows]
        return transition

    def _reset_ended_envs(self, rows: np.ndarray, positions: np.ndarray, transition: Transition) -> Start:
        """Reset or resume `rows`. Scores and episode ends from the start of a life are added to `transition`."""
        start = self.pipeline.reset_or_resume(rows)
        trees.put_rows(self.obs, rows, start.obs)
        if type(start) is ResumedStart:
            transition.score = transition.score.astype(np.float64)  # a copy, since it may be the reward array itself
            transition.score[positions] += start.score
            _mark_episodes_over(transition, positions, start.episode_over)
        return start


def _group_by_options(positions: np.ndarray, options: ResetOptions) -> list[tuple[np.ndarray, dict[str, Any] | None]]:
    """Split `positions` into groups that can be reset in one call, each with its options."""
    if not len(positions):
        return []
    if not isinstance(options, list):
        return [(positions, options)]
    if not any(options):  # envpool takes no options, and can only be seeded in one call for all envs.
        return [(positions, None)]
    return [(np.array([position]), options[position]) for position in positions.tolist()]


def _insert_transition(target: Transition, positions: np.ndarray, source: Transition) -> None:
    """Copy all of `source` but its observations to `positions` in `target`."""
    target.reward[positions] = source.reward
    target.score[positions] = source.score
    target.infos += [InfoBlock(positions, block.info) for block in source.infos]
    if source.episode_over is not None:
        target.terminated[positions] = source.terminated
        target.truncated[positions] = source.truncated
        target.ended = positions[source.ended]
        _mark_episodes_over(target, positions, source.episode_over)


def _mark_episodes_over(transition: Transition, positions: np.ndarray, episode_over: Any) -> None:
    if transition.episode_over is None:
        transition.episode_over = np.zeros(len(transition.reward), bool)
    transition.episode_over[positions] |= episode_over
