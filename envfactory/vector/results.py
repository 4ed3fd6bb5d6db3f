"""Converts the executor's transitions into the return values of `reset` and `step`.

Throughout this module, `env_ids` has the env of each row of a transition, and None stands for all envs in order.
"""

import time
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from gymnasium.vector import AutoresetMode

from envfactory.core.agents import get_reward_shape
from envfactory.core.clips import CaptureFailure, Clip
from envfactory.core.transition import Transition
from envfactory.execution.executor import BatchSpec
from envfactory.recording.recorder import Recorder
from envfactory.run import Run
from envfactory.utils import infos, trees
from envfactory.utils.infos import InfoBlock
from envfactory.utils.trees import Tree
from envfactory.vector.agent_infos import AgentInfos
from envfactory.vector.device_results import build_device_result
from envfactory.vector.first_steps import IS_FIRST_KEY, FirstStepMarker
from envfactory.vector.normalization import Normalization
from envfactory.vector.reserved_info_keys import RESERVED_INFO_KEYS, rename_reserved_info_key
from envfactory.vector.rollouts import RolloutBuffer
from envfactory.vector.run_progress import RunProgress
from envfactory.vector.statistics import EpisodeStatistics

ResetResult = tuple[Any, dict[str, Any]]
"""Observations and the vector info."""
StepResult = tuple[Any, np.ndarray, np.ndarray, np.ndarray, dict[str, Any]]
"""Observations, rewards, terminations, truncations and the vector info."""


class ResultBuilder:
    """Adds episode statistics, rollouts and normalization to transitions, and reports them to the recorder.

    It runs in the main process, so its results do not depend on how the envs are sharded.

    Attributes:
        statistics: The return and length of each env's current episode.
        progress: The run's step counts and log position, for checkpoints.
        rollouts: The buffer for `record_rollouts`, or None.
        first_step_marker: The source of `info["is_first"]` in next-step mode, or None.
        agent_infos: The latest masks of a multi-agent env, or None.
        normalization: The normalization for `gae_gamma`, or None. The vector env sets it.
        end_step: The recorder's `end_step`, or None without a recorder. The vector env wraps it for `on_episode`.
    """

    def __init__(self, run: Run, batch_spec: BatchSpec, ranks: range, recorder: Recorder | None) -> None:
        options = run.options
        self._env_count = len(ranks)
        self._device = run.simulators[0].traits().device
        self._train_env_count = sum(not options.is_validation(rank) for rank in ranks)
        self._has_variable_size_obs = not trees.has_fixed_size(batch_spec.observation_space)
        self._missing_info_key_warner = run.missing_info_key_warner
        self._reserved_info_keys = list(RESERVED_INFO_KEYS)

        # `statistics` appends finished episodes to this buffer, and `end_step` consumes them.
        self._finished_episodes = recorder.create_episode_buffer() if recorder else []
        self.end_step: Callable[..., None] | None = recorder.end_step if recorder else None
        report_episode = self._finished_episodes.append if recorder else None
        reward_shape = get_reward_shape(batch_spec.agents)
        self.statistics = EpisodeStatistics(ranks, run.info_aggregates, report_episode, reward_shape)
        self._has_aggregates = bool(self.statistics.aggregates)
        self.progress = RunProgress(ranks, self._train_env_count, self.statistics, recorder, self._finished_episodes)

        self.normalization: Normalization | None = None
        self.rollouts: RolloutBuffer | None = None
        if options.record_rollouts:
            self.rollouts = RolloutBuffer(
                batch_spec.observation_space, batch_spec.action_space, self._env_count, reward_shape
            )
            self._reserved_info_keys.append("rollout")

        self.first_step_marker: FirstStepMarker | None = None
        if options.autoreset_mode is AutoresetMode.NEXT_STEP:
            self.first_step_marker = FirstStepMarker(self._env_count)
            self._reserved_info_keys.append(IS_FIRST_KEY)

        self.agent_infos: AgentInfos | None = None
        if batch_spec.agents:
            self.agent_infos = AgentInfos(batch_spec.agents, batch_spec.action_space, self._env_count, options)

        self._needs_reset: np.ndarray | None = None
        if options.autoreset_mode is AutoresetMode.DISABLED:
            self._needs_reset = np.zeros(self._env_count, bool)

    def build_step_result(self, env_ids: np.ndarray | None, transition: Transition) -> StepResult:
        """Return the result of `step`. Statistics and rollouts come first, because they use unnormalized values."""
        row_count = len(transition.reward)
        info = self._build_info(transition.infos, row_count) if transition.infos else {}

        self.statistics.add_transition(env_ids, transition)
        if self._has_aggregates:
            self._aggregate_infos(env_ids, transition, info, is_final=False)
        if len(transition.ended) or transition.episode_over is not None:
            self._handle_episode_ends(env_ids, transition, info)
        if self.agent_infos:
            self.agent_infos.process_step(env_ids, transition, info)
        if self.rollouts:
            info |= self.rollouts.add_transition(env_ids, transition)
        if self.first_step_marker:
            self.first_step_marker.mark_step(env_ids, transition, info)

        if self.normalization:
            self.normalization.normalize_step(env_ids, transition, info)
        if transition.final_obs is not None and not self._device:
            final_obs = np.empty(row_count, object)
            final_obs[transition.ended] = trees.unstack_to_object_array(transition.final_obs, len(transition.ended))
            info["final_obs"] = final_obs

        if self.end_step:
            stepped_ids = env_ids
            step_count = row_count
            if transition.stepped is not None:  # An env that was only reset has not taken a step.
                stepped_ids = transition.stepped.nonzero()[0] if env_ids is None else env_ids[transition.stepped]
                step_count = len(stepped_ids)
            if stepped_ids is None:
                train_step_count = self._train_env_count
            else:
                train_step_count = int(np.count_nonzero(stepped_ids < self._train_env_count))
            self.end_step(self._finished_episodes, train_step_count, step_count - train_step_count, transition.clips)

        if self._device:
            return build_device_result(transition, info, self._device)
        obs = _convert_object_arrays(transition.obs) if self._has_variable_size_obs else transition.obs
        return obs, transition.reward, transition.terminated, transition.truncated, info

    def build_reset_result(self, env_ids: np.ndarray, transition: Transition, obs: Tree) -> ResetResult:
        """Return the result of `reset`. `transition` has a row for each of `env_ids`, and `obs` has all envs."""
        if self._needs_reset is not None:
            self._needs_reset[env_ids] = False
        restarted_ids = env_ids if transition.resumed is None else env_ids[~transition.resumed]
        self.progress.record_replaced_episodes(restarted_ids, new_length=0)
        self.statistics.reset_counters(restarted_ids, time.monotonic())

        info_blocks = [InfoBlock(env_ids[block.rows], block.info) for block in transition.infos]
        info = self._build_info(info_blocks, self._env_count)
        if self.agent_infos:
            self.agent_infos.process_reset(info)
        self.statistics.add_transition(env_ids, transition)
        if transition.episode_over is not None:  # An Atari episode lost its last life during the no-op frames.
            for key, entry in self.statistics.finish_episodes(env_ids, transition, {}).items():
                info[key] = trees.map_leaves(lambda values: _scatter_rows(values, env_ids, self._env_count), entry)

        if self.rollouts:
            self.rollouts.start_episodes(env_ids, transition.obs)
        if self.first_step_marker:
            self.first_step_marker.mark_reset(env_ids, info)
        if self.normalization:
            obs = self.normalization.normalize_reset(obs, env_ids, info)
        self.record_clips(transition.clips)
        return _convert_object_arrays(obs), info

    def check_not_ended(self, env_ids: np.ndarray | None) -> None:
        """Raise `ValueError` if autoreset is disabled and one of `env_ids` has not been reset since its episode."""
        if self._needs_reset is None:
            return
        needs_reset = self._needs_reset if env_ids is None else self._needs_reset[env_ids]
        if trees.any_true(needs_reset):
            ended_ids = np.flatnonzero(needs_reset) if env_ids is None else env_ids[needs_reset]
            raise ValueError(
                f"Envs {ended_ids.tolist()} have ended, and autoreset is disabled. Reset them with a reset_mask."
            )

    def record_clips(self, clips: Sequence[Clip | CaptureFailure]) -> None:
        """Pass the clips and episodes that finished outside a step to the recorder."""
        if self.end_step:
            self.end_step(self._finished_episodes, 0, 0, clips)

    def format_observations(self, obs: Tree) -> Any:
        """Convert raw observations to the format that `step` returns, without updating the normalizer."""
        if self.normalization:
            obs = self.normalization.normalizer.normalize(obs)
        return _convert_object_arrays(obs)

    def get_state(self, env_id: int) -> dict[str, Any]:
        """Return the statistics, discounted return and rollout of one env's current episode."""
        state = self.statistics.get_state(env_id)
        if self.normalization:
            state["discounted_return"] = self.normalization.discounted_returns[env_id].tolist()
        if self.rollouts:
            state["rollout"] = self.rollouts.get_state(env_id)
        if self.first_step_marker:
            state |= self.first_step_marker.get_state(env_id)
        if self.agent_infos:
            state["agents"] = self.agent_infos.get_state(env_id)
        return state

    def set_state(self, env_ids: np.ndarray, state: dict[str, Any], obs: Tree, ended: bool) -> None:
        """Load one result of `get_state` into `env_ids`.

        Args:
            env_ids: The envs to change.
            state: If it has no discounted return or no rollout, that part starts from this step.
            obs: The raw observation that was saved with `state`.
            ended: Whether the saved env was waiting for a reset.
        """
        self.progress.record_replaced_episodes(env_ids, new_length=state["length"])
        self.statistics.set_state(env_ids, state)
        if self._needs_reset is not None:
            self._needs_reset[env_ids] = ended
        if self.agent_infos:
            self.agent_infos.set_state(env_ids, state["agents"])
        if self.first_step_marker:
            self.first_step_marker.set_state(env_ids, state, has_no_steps=state["length"] == 0 and not ended)
        if self.normalization:
            self.normalization.discounted_returns[env_ids] = state.get("discounted_return", 0.0)
        if self.rollouts:
            if "rollout" in state:
                self.rollouts.set_state(env_ids, state["rollout"])
            else:
                self.rollouts.start_episodes(env_ids, obs)

    def _build_info(self, blocks: Any, row_count: int) -> dict[str, Any]:
        """Merge the envs' infos into a vector info, and rename the entries that conflict with reserved keys."""
        info = infos.build_vector_info(blocks, row_count) if blocks else {}
        for key in self._reserved_info_keys:
            if key in info:
                rename_reserved_info_key(info, key)
        if infos.RESTARTED_PLACEHOLDER_KEY in info:
            info["restarted"] = info.pop(infos.RESTARTED_PLACEHOLDER_KEY)
            info["_restarted"] = info.pop(f"_{infos.RESTARTED_PLACEHOLDER_KEY}")
        return info

    def _handle_episode_ends(self, env_ids: np.ndarray | None, transition: Transition, info: dict[str, Any]) -> None:
        """Add "final_info" and "episode" to `info`, and mark the envs that need a manual reset."""
        last_info = info
        if transition.final_obs is not None:  # In same-step mode, `info` is already from the next episode's reset.
            last_info = self._build_info(transition.final_infos, len(transition.reward))
            if self.agent_infos:
                self.agent_infos.process_final_info(env_ids, transition, last_info)
            ended_mask = transition.terminated | transition.truncated
            info["final_info"] = last_info
            info["_final_info"] = ended_mask
            info["_final_obs"] = ended_mask.copy()
            if self._has_aggregates:
                self._aggregate_infos(env_ids, transition, last_info, is_final=True)
        elif self._needs_reset is not None:
            ended_ids = transition.ended if env_ids is None else env_ids[transition.ended]
            self._needs_reset[ended_ids] = True

        if transition.episode_over is None:  # A lost Atari life ends no episode.
            return
        episode_entries = self.statistics.finish_episodes(env_ids, transition, last_info)
        if not episode_entries:
            return
        if self._missing_info_key_warner.missing_keys:
            self._missing_info_key_warner.record_episodes(last_info, episode_entries["episode"])
        info |= episode_entries
        if last_info is not info:
            last_info["episode"] = {key: values.copy() for key, values in episode_entries["episode"].items()}
            last_info["_episode"] = episode_entries["_episode"].copy()

    def _aggregate_infos(
        self, env_ids: np.ndarray | None, transition: Transition, info: dict[str, Any], is_final: bool
    ) -> None:
        """Aggregate the rows of `info` that come from a step and not from a reset. `is_final` marks `final_info`."""
        selected = transition.stepped
        if transition.final_obs is not None:
            ended_mask = transition.terminated | transition.truncated
            is_from_step = ended_mask if is_final else ~ended_mask
            selected = is_from_step if selected is None else selected & is_from_step
        self.statistics.aggregate_infos(env_ids, info, selected)


def _scatter_rows(values: np.ndarray, env_ids: np.ndarray, env_count: int) -> np.ndarray:
    """Return an array for all envs, with `values` at `env_ids` and zeros elsewhere."""
    column = np.zeros(env_count, values.dtype)
    column[env_ids] = values
    return column


def _convert_object_arrays(obs: Any) -> Any:
    """Convert object arrays to tuples, which is how Gymnasium batches values that have no fixed size."""
    return trees.map_leaves(lambda leaf: tuple(leaf) if leaf.dtype == object else leaf, obs)
