"""A single-agent vector env with one row per agent of a multi-agent env."""

from collections.abc import Mapping
from typing import Any

import numpy as np
from gymnasium import spaces
from gymnasium.vector import AutoresetMode

from envfactory.adapters.info_rows import END_KEYS, omit_entries, put_info_rows, set_entry, set_final_obs
from envfactory.adapters.uniform_agents import UniformAgents
from envfactory.adapters.vector_infos import make_final_obs_reader
from envfactory.core.agents import ACTION_MASK_KEY, AGENT_MASK_KEY, AGENT_RETURNS_KEY, AGENT_TERMINATED_KEY
from envfactory.core.errors import OptionError
from envfactory.utils import trees
from envfactory.utils.containers import is_sequence
from envfactory.utils.trees import Tree
from envfactory.vector.arguments import EnvIds, check_reset_arguments
from envfactory.vector.results import ResetResult, StepResult
from envfactory.vector.single_agent_view import SingleAgentView

IS_PADDING_KEY = "is_padding"
_LENGTHS_KEY = "lengths"


class FlatAgentsEnv(SingleAgentView):
    """The env that `flatten_agents` returns. Row `env_id * agent_count + index` is agent `index` of env `env_id`.

    A row's episode ends when its agent's does. Until the env is reset, the row then runs a padding episode, which has
    a constant observation and no reward, and is terminated. So no value passes between padding and real steps.
    """

    adapter_name = "flatten_agents"

    def __init__(self, envs: Any) -> None:
        if envs.agent_layout.is_turn_based:
            raise OptionError(
                f"flatten_agents needs agents that all act in each step, but {envs.options.env_id} is turn-based. "
                "Use add_opponent. A policy that steps the env directly plays all seats."
            )
        if envs.autoreset_mode is not AutoresetMode.SAME_STEP:
            raise OptionError("flatten_agents needs the default autoreset mode. Remove the autoreset_mode argument.")
        self._agent_count = len(envs.agents)
        self._agents = UniformAgents(envs.agent_layout, envs.single_observation_space, envs.single_action_space)
        super().__init__(envs, self._agent_count, self._agents.observation_space, self._agents.action_space)
        self._read_final_obs = make_final_obs_reader(envs.single_observation_space)
        self._padding_obs = trees.map_leaves(_make_padding, trees.space_to_tree(self.single_observation_space))
        self._is_active = np.ones((envs.num_envs, self._agent_count), bool)
        self._lengths = np.zeros((envs.num_envs, self._agent_count), np.int64)
        """The steps that each agent has taken in its env's current episode."""

    def reset(self, *, seed: Any = None, options: Any = None) -> ResetResult:  # type: ignore[override]
        """Reset envs. A mask or a list has an entry per row, and an env takes the seed and options of its first row."""
        is_selected = np.zeros(self.num_envs, bool)
        is_selected[check_reset_arguments(seed, options, range(self.num_envs)).env_ids] = True
        agent_mask = is_selected.reshape(-1, self._agent_count)
        env_mask = np.any(agent_mask, axis=1)
        self._check_whole_envs("reset_mask", np.arange(len(env_mask)), env_mask[:, None] & ~agent_mask)
        if isinstance(options, Mapping) and "reset_mask" in options:
            options = {**options, "reset_mask": env_mask}
        obs, info = self.multi_agent_env.reset(
            seed=self._select_first_rows(seed), options=self._select_first_rows(options)
        )
        self._seed_action_spaces(seed)
        self._lengths[env_mask] = 0
        return self._convert_reset_result(obs, info)

    def step(self, actions: Any, env_ids: EnvIds = None) -> StepResult:
        """Take one action per row. `env_ids` selects rows, and must have all acting agents of each of their envs."""
        agent_count = self._agent_count
        if env_ids is None:
            actions = self._check_actions(actions, self.num_envs)
            result = self._step_envs(trees.map_leaves(self._add_agent_axis, actions), None)
            self._keep_action_masks(slice(None), result[4])
            return result
        rows = self._check_rows(env_ids)
        actions = self._check_actions(actions, len(rows))
        inner_ids, env_indices = np.unique(rows // agent_count, return_inverse=True)
        result_rows = env_indices * agent_count + rows % agent_count
        action_rows = np.full((len(inner_ids), agent_count), -1)  # An omitted agent has ended, so any action will do.
        action_rows.flat[result_rows] = np.arange(len(rows))
        self._check_whole_envs("env_ids", inner_ids, self._is_active[inner_ids] & (action_rows < 0))
        result = trees.take_rows(self._step_envs(trees.take_rows(actions, action_rows), inner_ids), result_rows)
        self._keep_action_masks(rows, result[4])
        return result

    def convert_sample_info(self, info: dict[str, Any]) -> dict[str, Any]:
        result = self._flatten_info(info, len(info[AGENT_MASK_KEY]))
        set_entry(result, IS_PADDING_KEY, ~result[AGENT_MASK_KEY], result[f"_{AGENT_MASK_KEY}"])
        return result

    def _step_envs(self, actions: Tree, env_ids: np.ndarray | None) -> StepResult:
        """Step with `actions` of shape (envs, agents, ...), and return a row for each agent of `env_ids`."""
        index: Any = slice(None) if env_ids is None else env_ids
        env_obs, rewards, env_terminated, env_truncated, env_info = self.multi_agent_env.step(
            self._agents.split_actions(actions), env_ids
        )
        was_active = self._is_active[index].copy()
        is_active = env_info[AGENT_MASK_KEY]
        self._is_active[index] = is_active
        self._lengths[index] += was_active
        is_env_ended = env_terminated | env_truncated
        is_ended = (is_env_ended[:, None] | (was_active != is_active)).ravel()
        was_active = was_active.ravel()

        obs = self._flatten_observations(env_obs, is_active.ravel())
        rewards = np.where(was_active, rewards.ravel(), 0.0)
        info = self._flatten_info(omit_entries(env_info, ("final_obs", "final_info", "episode")), len(is_env_ended))
        set_entry(info, IS_PADDING_KEY, ~was_active, np.ones_like(was_active))
        if not trees.any_true(is_ended):
            return obs, rewards, is_ended, is_ended.copy(), info

        final_obs = self._flatten_observations(self._read_final_obs(env_obs, env_info), was_active)
        set_final_obs(info, is_ended, trees.take_rows(final_obs, is_ended))
        final_info = self._build_final_info(env_info, is_env_ended, is_ended)
        set_entry(final_info, IS_PADDING_KEY, ~was_active, is_ended)
        set_entry(info, "final_info", final_info, is_ended)
        if "episode" in env_info:
            for target in (info, final_info):
                episode = self._flatten_episodes(env_info["episode"], self._lengths[index])
                set_entry(target, "episode", episode, episode["_r"])
        self._lengths[index] *= ~is_env_ended[:, None]

        terminated = ~was_active | (env_terminated & ~env_truncated).repeat(self._agent_count)
        terminated |= final_info.get(AGENT_TERMINATED_KEY, False)
        terminated &= is_ended
        truncated = was_active & (env_truncated.repeat(self._agent_count) | (is_ended & ~terminated))
        return obs, rewards, terminated, truncated, info

    def _build_final_info(self, info: dict[str, Any], is_env_ended: np.ndarray, is_ended: np.ndarray) -> dict[str, Any]:
        """Return the last info of each row in `is_ended`. It is in `info` itself if the row's env continues."""
        result: dict[str, Any] = {}
        is_reset = is_env_ended.repeat(self._agent_count)
        for source, mask in ((info, is_ended & ~is_reset), (info.get("final_info", {}), is_reset)):
            rows = mask.nonzero()[0]
            if len(rows):
                source_rows = self._flatten_info(omit_entries(source, END_KEYS), len(is_env_ended))
                put_info_rows(result, len(is_ended), rows, trees.take_rows(source_rows, rows))
        return result

    def _flatten_episodes(self, episodes: dict[str, Any], lengths: np.ndarray) -> dict[str, Any]:
        """Return `info["episode"]` with each agent's own return and length."""
        result = self._flatten_info(omit_entries(episodes, [AGENT_RETURNS_KEY]), len(lengths))
        result["r"] = episodes[AGENT_RETURNS_KEY].flatten()
        result["l"] = lengths.ravel() * result["_l"]
        return result

    def _flatten_info(self, info: dict[str, Any], env_count: int) -> dict[str, Any]:
        """Give each row its agent's part of the entries with an agent axis, and its env's value of the others."""
        result = trees.take_rows(info, np.arange(env_count).repeat(self._agent_count))
        for key in info.keys() & (AGENT_MASK_KEY, AGENT_TERMINATED_KEY):
            result[key] = info[key].flatten()
        if ACTION_MASK_KEY in info:
            result[ACTION_MASK_KEY] = self._agents.stack_action_masks(info[ACTION_MASK_KEY]).reshape(
                env_count * self._agent_count, -1
            )
        return result

    def _flatten_observations(self, env_obs: Tree, is_active: np.ndarray) -> Tree:
        obs = trees.map_leaves(
            lambda leaf: leaf.reshape(len(is_active), *leaf.shape[2:]), self._agents.stack_observations(env_obs)
        )
        if not is_active.all():
            obs = trees.copy_leaves(obs)
            trees.put_rows(obs, ~is_active, self._padding_obs)
        return obs

    def _convert_reset_result(self, obs: Tree, info: dict[str, Any]) -> ResetResult:
        self._is_active[:] = info[AGENT_MASK_KEY]
        flat_info = self._flatten_info(info, len(self._is_active))
        self._keep_action_masks(slice(None), flat_info)
        return self._flatten_observations(obs, self._is_active.ravel()), flat_info

    def _add_agent_axis(self, leaf: np.ndarray) -> np.ndarray:
        return leaf.reshape(len(self._is_active), self._agent_count, *leaf.shape[1:])

    def _select_first_rows(self, values: Any) -> Any:
        return values[:: self._agent_count] if is_sequence(values) or isinstance(values, np.ndarray) else values

    def _check_whole_envs(self, name: str, env_ids: np.ndarray, is_missing: np.ndarray) -> None:
        """Raise if the argument `name` lacks the agents in `is_missing`, which has a row for each of `env_ids`."""
        if is_missing.any():
            env_indices, agent_indices = is_missing.nonzero()
            missing_rows = env_ids[env_indices] * self._agent_count + agent_indices
            raise ValueError(
                f"{name} selects only some agents of an env, and lacks the rows {missing_rows.tolist()}. The "
                f"{self._agent_count} agents of an env step and reset together, so select all of them or none."
            )

    def _get_state(self) -> dict[str, Any]:
        return {_LENGTHS_KEY: self._lengths}

    def _resume(self, state: dict[str, Any], obs: Any, info: dict[str, Any], is_restarted: np.ndarray) -> ResetResult:
        self._lengths = state[_LENGTHS_KEY] * ~is_restarted[:, None]
        return self._convert_reset_result(obs, info)


def _make_padding(space: Any) -> np.ndarray:
    """Return the value in `space` that is nearest to zero."""
    zeros = np.zeros(space.shape, space.dtype)
    if isinstance(space, spaces.Box):
        return zeros.clip(space.low, space.high)
    return zeros + getattr(space, "start", 0)
