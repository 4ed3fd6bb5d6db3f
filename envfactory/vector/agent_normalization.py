"""Normalization with an agent axis. The agents of a group share statistics, as they may share a policy."""

from typing import Any

import numpy as np
from gymnasium.wrappers.utils import RunningMeanStd

from envfactory.core.agents import AGENT_MASK_KEY, AgentLayout
from envfactory.core.transition import Transition
from envfactory.utils import trees
from envfactory.utils.trees import Tree
from envfactory.vector.normalization import Normalization
from envfactory.vector.normalizer import Normalizer
from envfactory.vector.running_statistics import normalize_leaf, update_statistics


class AgentNormalization(Normalization):
    """Keeps a discounted return per agent, and scales all rewards by one statistic, so that zero sums stay zero.

    With simultaneous moves, only the agents in `info["agent_mask"]` update the statistics of the observations.
    """

    def __init__(
        self, normalizer: Normalizer, gamma: float, is_training: np.ndarray, scales_rewards: bool, layout: AgentLayout
    ) -> None:
        super().__init__(normalizer, gamma, is_training, scales_rewards)
        self.discounted_returns = np.zeros((len(is_training), len(layout.names)))
        self._layout = layout
        self._group_indices = layout.get_group_indices()
        self._agent_mask = np.zeros((0, len(layout.names)), bool)
        """That of the result that is being normalized."""

    def normalize_reset(self, obs: Tree, env_ids: np.ndarray, info: dict[str, Any]) -> Tree:
        self._agent_mask = info[AGENT_MASK_KEY]
        return super().normalize_reset(obs, env_ids, info)

    def normalize_step(self, env_ids: np.ndarray | None, transition: Transition, info: dict[str, Any]) -> None:
        self._agent_mask = info[AGENT_MASK_KEY]
        super().normalize_step(env_ids, transition, info)

    def _update_returns(self, env_ids: np.ndarray | None, rewards: np.ndarray, rows: Any) -> None:
        stepped_ids = rows if env_ids is None else env_ids[rows]
        returns = self.discounted_returns[stepped_ids] * self._gamma + rewards[rows]
        is_valid = update_statistics(self.normalizer.returns, returns.ravel())
        if is_valid is not None:  # An outlier would otherwise decay below the limit, and then be counted.
            returns[~is_valid.reshape(returns.shape)] = np.nan
        self.discounted_returns[stepped_ids] = returns

    def _normalize_with_final_obs(self, transition: Transition, counted_rows: Any) -> None:
        transition.obs = self._update_and_normalize(transition.obs, counted_rows)
        transition.final_obs = self.normalizer.normalize(transition.final_obs)

    def _update_and_normalize(self, obs: Tree, counted_rows: Any) -> Tree:
        if self._layout.is_turn_based:
            return super()._update_and_normalize(obs, counted_rows)
        if not self.normalizer.frozen:
            part_stats, shared_stats = self._layout.split_observation(self.normalizer.observations)
            parts, shared = self._layout.split_observation(trees.take_rows(obs, counted_rows))
            agent_mask = self._agent_mask[counted_rows]
            for group, part in parts.items():
                _update_leaves(part_stats[group], part, agent_mask[:, self._group_indices[group]])
            _update_leaves(shared_stats, shared, slice(None))
        return trees.map_leaves(normalize_leaf, self.normalizer.observations, obs)


def share_statistics_among_agents(normalizer: Normalizer, layout: AgentLayout) -> None:
    """Remove the agent axis from the statistics of a new `normalizer`. They then broadcast over that axis."""
    if layout.is_turn_based:
        return
    parts, shared = layout.split_observation(normalizer.observations)
    parts = trees.map_leaves(lambda stats: stats and RunningMeanStd(shape=stats.mean.shape[1:]), parts)
    merged = layout.merge_observation(parts, shared)
    normalizer.observations = trees.map_leaves(lambda _, stats: stats, normalizer.observations, merged)


def _update_leaves(stats_tree: Tree, obs: Tree, index: Any) -> None:
    """Add `leaf[index]` of each leaf of `obs` to its statistics, if it has any."""
    trees.map_leaves(
        lambda stats, leaf: stats and update_statistics(stats, leaf[index].astype(np.float64)), stats_tree, obs
    )
