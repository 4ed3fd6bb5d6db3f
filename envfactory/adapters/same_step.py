"""Conversion of same-step autoreset results, which combine an episode's final step with the next episode's start."""

from collections.abc import Mapping
from typing import Any, Protocol

import numpy as np
from gymnasium import Space, spaces

from envfactory.adapters.vector_infos import EPISODE_END_KEYS, FINAL_STEP_KEYS, make_final_obs_reader, make_indexable
from envfactory.utils import trees
from envfactory.utils.actions import make_action_checker
from envfactory.utils.infos import get_env_info, split_vector_info
from envfactory.utils.trees import Tree
from envfactory.vector.env import FactoryVectorEnv

Infos = list[dict[str, Any]]
StepResult = tuple[Tree, Any, Any, Any, Tree]


def batch_actions(space: Space, actions: Any) -> Any:
    """Convert one action per env to Gymnasium's layout, which batches each subspace of a Dict or Tuple separately."""
    if isinstance(space, spaces.Dict) and not isinstance(actions, Mapping):
        return {key: batch_actions(subspace, [action[key] for action in actions]) for key, subspace in space.items()}
    if isinstance(space, spaces.Tuple):
        columns = zip(*actions, strict=True)
        return tuple(batch_actions(subspace, column) for subspace, column in zip(space, columns, strict=True))
    return actions


def split_infos(info: dict[str, Any], row_count: int) -> tuple[Infos, dict[int, dict[str, Any]]]:
    """Split a batched info into the step info of every row and the reset info of each row whose episode ended."""
    if "final_obs" not in info:
        return split_vector_info(info, row_count), {}
    # The adapters read `final_obs` directly, and `final_info` also contains `episode`.
    remaining_info = {key: values for key, values in info.items() if key not in EPISODE_END_KEYS}
    step_infos = split_vector_info(remaining_info, row_count)
    reset_infos = {}
    for row in info["_final_obs"].nonzero()[0].tolist():
        reset_info = step_infos[row]
        reset_infos[row] = reset_info
        step_infos[row] = get_env_info(info["final_info"], row)
        if reset_info:
            step_infos[row] |= {key: reset_info.pop(key) for key in FINAL_STEP_KEYS if key in reset_info}
    return step_infos, reset_infos


class InfoReader(Protocol):
    """Converts vector infos to trees whose structure is always the same."""

    def read_info(self, info: dict[str, Any], row_count: int) -> Tree:
        """Return the infos of a reset."""

    def read_step_info(self, info: dict[str, Any], row_count: int) -> tuple[Tree, Tree]:
        """Return the infos of a step, and a tree that has the reset info in each row whose episode ended."""


class ResetOnRequest:
    """Manual resets on top of same-step autoreset, for trainers that reset finished envs themselves.

    When the trainer requests a reset, the vector env has already done it. A second reset would skip an episode and,
    after a lost Atari life, discard the remaining lives, so the first observation is buffered until it is requested.
    Until then, a step of that env repeats its final step with reward 0. TorchRL's `FrameSkipTransform` depends on
    this, because it reads only the flags of its last step.

    Results have one row per entry of `env_ids`. With `engine="warp"` they stay on the device.
    """

    def __init__(self, envs: FactoryVectorEnv, info_reader: InfoReader) -> None:
        self._envs = envs
        self._info_reader = info_reader
        self._observation_space = envs.single_observation_space
        self._read_final_obs = make_final_obs_reader(self._observation_space)
        self._all_ids = np.arange(envs.num_envs)
        self._is_ended = np.zeros(envs.num_envs, bool)
        # These two have a row per env, which is valid where `_is_ended` is set.
        self._final_steps: Tree = None
        self._starts: Tree = None
        self._pending_seed: Any = None

    def set_seed(self, seed: Any) -> None:
        """Reset all envs with `seed` at the next `reset` or `step`, since a collector may request no full reset."""
        self._pending_seed = seed

    def step(self, actions: Any, env_ids: np.ndarray | None) -> StepResult:
        """Step the envs in `env_ids`, or all envs if it is None."""
        if self._pending_seed is not None:
            self.reset(None)
        if env_ids is None:
            env_ids = self._all_ids
        if trees.any_true(self._is_ended) and trees.any_true(self._is_ended[env_ids]):
            return self._step_with_ended_envs(actions, env_ids)
        return self._step_running_envs(actions, env_ids)

    def _step_running_envs(self, actions: Any, env_ids: np.ndarray) -> StepResult:
        is_full_batch = env_ids is self._all_ids or env_ids.tobytes() == self._all_ids.tobytes()
        obs, reward, terminated, truncated, info = self._envs.step(actions, None if is_full_batch else env_ids)
        obs = make_indexable(self._observation_space, obs)
        step_infos, reset_infos = self._info_reader.read_step_info(info, len(env_ids))
        if "final_info" not in info:
            return obs, reward, terminated, truncated, step_infos

        result = (self._read_final_obs(obs, info), reward, terminated, truncated, step_infos)
        start = (obs, reset_infos)
        if is_full_batch:  # No other env has a buffered row.
            self._is_ended = info["_final_obs"].copy()
            self._starts = start
            self._final_steps = tuple(map(trees.copy_leaves, result))
            return result
        if self._starts is None:
            first_rows = np.zeros_like(self._all_ids)
            self._starts = trees.take_rows(start, first_rows)
            self._final_steps = trees.take_rows(result, first_rows)
        self._is_ended[env_ids] = info["_final_obs"]
        trees.put_rows(self._starts, env_ids, start)
        trees.put_rows(self._final_steps, env_ids, result)
        return result

    def _step_with_ended_envs(self, actions: Any, env_ids: np.ndarray) -> StepResult:
        check_actions = make_action_checker(self._envs.single_action_space, device=self._envs.device)
        actions = check_actions(actions, len(env_ids))
        obs, reward, *other_results = trees.copy_rows(self._final_steps, env_ids)
        reward[:] = 0
        result: Any = (obs, reward, *other_results)
        running_rows = np.flatnonzero(~self._is_ended[env_ids])
        if len(running_rows):
            running_result = self._step_running_envs(trees.take_rows(actions, running_rows), env_ids[running_rows])
            trees.put_rows(result, running_rows, running_result)
        return result

    def reset(self, env_ids: np.ndarray | None, seed: Any = None, options: Any = None) -> tuple[Tree, Tree]:
        """Start the next episode in the envs in `env_ids`, or fully reset all envs if it is None.

        A buffered first observation is used only for a request with `env_ids`, no `seed` and no `options`.
        """
        uses_buffer = env_ids is not None and seed is None and not options
        if env_ids is None:
            env_ids = self._all_ids
        if self._pending_seed is not None:
            if len(env_ids) == len(self._all_ids):
                return self._reset_envs(env_ids, self._pending_seed if seed is None else seed, options)
            all_starts = self._reset_envs(self._all_ids, self._pending_seed, None)
            if uses_buffer:
                return trees.copy_rows(all_starts, env_ids)
        is_buffered = self._is_ended[env_ids] & uses_buffer
        if not trees.any_true(is_buffered):
            return self._reset_envs(env_ids, seed, options)
        first_obs, reset_infos = self._starts
        starts = (trees.copy_rows(first_obs, env_ids), trees.copy_rows(reset_infos, env_ids))
        if 0 in is_buffered.tobytes():
            missing_rows = np.flatnonzero(~is_buffered)
            trees.put_rows(starts, missing_rows, self._reset_envs(env_ids[missing_rows], None, None))
        self._is_ended[env_ids] = False
        return starts

    def _reset_envs(self, env_ids: np.ndarray, seed: Any, options: Any) -> tuple[Tree, Tree]:
        """Reset envs of the vector env, and return their observations and infos."""
        reset_mask = np.isin(self._all_ids, env_ids)
        obs, info = self._envs.reset(seed=seed, options={**(options or {}), "reset_mask": reset_mask})
        self._pending_seed = None
        self._is_ended[env_ids] = False
        start = (make_indexable(self._observation_space, obs), self._info_reader.read_info(info, len(self._all_ids)))
        return trees.copy_rows(start, env_ids)
