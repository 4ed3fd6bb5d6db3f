"""Updates a `Normalizer` from the resets and steps of one vector env, and applies it to their results."""

from typing import Any

import numpy as np
from gymnasium.wrappers.utils import RunningMeanStd

from envfactory.core.transition import ALL_ROWS, Transition
from envfactory.utils import trees
from envfactory.utils.trees import Tree
from envfactory.vector.normalizer import Normalizer
from envfactory.vector.running_statistics import normalize_leaf, scale_and_clip, update_from_tensor, update_statistics


class Normalization:
    """Normalizes the observations and rewards of one vector env.

    Args:
        normalizer: The statistics, which other vector envs may share.
        gamma: The discount factor of the returns that scale the rewards.
        is_training: A mask of the training envs. Only they update the statistics and get scaled rewards.
        scales_rewards: If false, rewards are unchanged, and their statistics are not updated.

    Attributes:
        discounted_returns: The discounted return of each env's current episode.
    """

    def __init__(self, normalizer: Normalizer, gamma: float, is_training: np.ndarray, scales_rewards: bool) -> None:
        self.normalizer = normalizer
        self.discounted_returns = np.zeros(len(is_training))
        self._gamma = np.array(gamma)  # NumPy would convert a float on each step.
        self._scales_rewards = scales_rewards
        self._is_training = is_training
        self._are_all_training = bool(is_training.all())

    def set_normalizer(self, normalizer: Normalizer) -> None:
        """Replace the normalizer with one for the same observation space."""
        if not isinstance(normalizer, Normalizer):
            raise TypeError(
                f"normalizer must be another env's Normalizer, not {normalizer!r}. For raw values, omit gae_gamma."
            )
        if normalizer.space != self.normalizer.space:
            raise ValueError(f"That normalizer is for {normalizer.space}, but this env has {self.normalizer.space}.")
        self.normalizer = normalizer

    def has_statistics(self) -> bool:
        """Return whether the normalizer has counted a step, or, if it does not count rewards, an observation."""
        statistics = self.normalizer.returns if self._scales_rewards else self.normalizer.observations
        return any(stats and stats.count >= 1 for stats in trees.iterate_leaves(statistics))

    def normalize_reset(self, obs: Tree, env_ids: np.ndarray, info: dict[str, Any]) -> Tree:
        """Return the normalized `obs` of all envs. Only the envs that were reset, `env_ids`, update the statistics."""
        self.discounted_returns[env_ids] = 0
        return self._update_and_normalize(obs, env_ids[self._is_training[env_ids]])

    def normalize_step(self, env_ids: np.ndarray | None, transition: Transition, info: dict[str, Any]) -> None:
        """Update the statistics from `transition`, and replace its observations and rewards with normalized ones."""
        is_training = self._is_training if env_ids is None else self._is_training[env_ids]
        training_rows = ALL_ROWS if self._are_all_training else is_training  # A slice is several times faster.
        if transition.final_obs is not None:
            self._normalize_with_final_obs(transition, training_rows)
        elif len(transition.ended):  # No autoreset mode counts final observations.
            counted_rows = is_training & ~(transition.terminated | transition.truncated)
            transition.obs = self._update_and_normalize(transition.obs, counted_rows)
        else:
            transition.obs = self._update_and_normalize(transition.obs, training_rows)
        if not self._scales_rewards:
            return

        if not self.normalizer.frozen:
            stepped_rows = training_rows if transition.stepped is None else is_training & transition.stepped
            self._update_returns(env_ids, transition.reward, stepped_rows)
        ended_rows = transition.ended
        if len(ended_rows):
            self.discounted_returns[ended_rows if env_ids is None else env_ids[ended_rows]] = 0
        rewards = scale_and_clip(transition.reward, self.normalizer.returns)
        if not self._are_all_training:
            rewards[~is_training] = transition.reward[~is_training]
        transition.reward = rewards

    def _update_returns(self, env_ids: np.ndarray | None, rewards: np.ndarray, rows: Any) -> None:
        """Add `rewards[rows]` to the discounted returns, and those to the statistics."""
        stepped_ids = rows if env_ids is None else env_ids[rows]
        if stepped_ids is ALL_ROWS:
            returns = self.discounted_returns
            returns *= self._gamma
            returns += rewards
        else:
            returns = self.discounted_returns[stepped_ids] * self._gamma + rewards[rows]
            self.discounted_returns[stepped_ids] = returns
        is_valid = update_statistics(self.normalizer.returns, returns)
        if is_valid is not None:  # An outlier would otherwise decay below the limit, and then be counted.
            self.discounted_returns[stepped_ids] = np.where(is_valid, returns, np.nan)

    def _normalize_with_final_obs(self, transition: Transition, counted_rows: Any) -> None:
        """Normalize `transition.obs`, whose `counted_rows` update the statistics, and `transition.final_obs`."""
        stats = self.normalizer.observations
        if type(transition.obs) is not np.ndarray or stats is None:
            transition.obs = self._update_and_normalize(transition.obs, counted_rows)
            transition.final_obs = self.normalizer.normalize(transition.final_obs)
            return
        row_count = len(transition.obs)  # One array for both needs half as many NumPy calls.
        values = np.concatenate((transition.obs, transition.final_obs), dtype=np.float64)
        if not self.normalizer.frozen:
            update_statistics(stats, values[:row_count][counted_rows])
        values = normalize_leaf(stats, values)
        transition.obs = values[:row_count]
        transition.final_obs = values[row_count:]

    def _update_and_normalize(self, obs: Tree, counted_rows: Any) -> Tree:
        """Add `obs[counted_rows]` to the statistics unless they are frozen, and return all of `obs` normalized."""

        def process_leaf(stats: RunningMeanStd | None, values: np.ndarray) -> np.ndarray:
            if stats is None:
                return values
            if type(values) is not np.ndarray:
                if not self.normalizer.frozen:
                    update_from_tensor(stats, trees.take_rows(values, counted_rows))
                return normalize_leaf(stats, values)
            values = values.astype(np.float64, copy=False)
            if not self.normalizer.frozen:
                update_statistics(stats, values[counted_rows])
            return normalize_leaf(stats, values)

        return trees.map_leaves(process_leaf, self.normalizer.observations, obs)
