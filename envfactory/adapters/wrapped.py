"""Gives an env inside Gymnasium's vector wrappers the interface of an unwrapped one, for the adapters.

A wrapper has only `reset` and `step`, for all envs. For any other call, that method of the base env is replaced while
the outermost wrapper's runs, so that the results still pass through every wrapper.
"""

import contextlib
import functools
from collections.abc import Callable
from typing import Any, NoReturn

import numpy as np
from gymnasium.vector import AutoresetMode, VectorEnv
from gymnasium.wrappers.vector import RecordEpisodeStatistics

from envfactory.adapters import vector_infos
from envfactory.core.errors import OptionError
from envfactory.utils import trees
from envfactory.utils.actions import make_action_checker
from envfactory.utils.tensors import download_array, match_device
from envfactory.utils.trees import Tree
from envfactory.utils.vector_wrappers import list_wrappers, replace_method, reset_through_wrappers
from envfactory.vector.arguments import EnvIds, check_env_ids
from envfactory.vector.env import FactoryVectorEnv
from envfactory.vector.lifecycle import NoAsyncCallError
from envfactory.vector.reserved_info_keys import rename_reserved_info_key
from envfactory.vector.results import ResetResult, StepResult


def make_view(envs: VectorEnv) -> Any:
    """Return `envs` with the methods of a `FactoryVectorEnv`, in its own autoreset mode."""
    return envs if isinstance(envs, FactoryVectorEnv) else WrappedView(envs)


def make_same_step_view(envs: VectorEnv) -> Any:
    """Return `envs` with the methods of a `FactoryVectorEnv`, and with same-step autoreset."""
    if envs.unwrapped.metadata["autoreset_mode"] is AutoresetMode.SAME_STEP:
        return make_view(envs)
    return SameStepView(envs)


class WrappedView:
    """Steps and resets through the wrappers. Other members are those of the outermost object that has them."""

    def __init__(self, envs: VectorEnv) -> None:
        self._envs = envs
        self._base_envs: Any = envs.unwrapped
        self._wrappers = list_wrappers(envs)
        self._pending_calls: dict[str, Callable[[], Any]] = {}

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_"):
            raise AttributeError(name)
        owner = next((wrapper for wrapper in self._wrappers if hasattr(wrapper, name)), self._base_envs)
        return getattr(owner, name)

    def reset(self, *, seed: Any = None, options: Any = None) -> ResetResult:
        self._pending_calls.clear()
        if isinstance(options, dict) and "reset_mask" in options:
            options = options | {"reset_mask": np.asarray(download_array(options["reset_mask"]))}
        obs, info = reset_through_wrappers(self._envs, seed, options)
        return obs, vector_infos.standardize_info(info, self._envs.num_envs)

    def step(self, actions: Any, env_ids: EnvIds = None) -> StepResult:
        if env_ids is not None:
            return self._step_subset(actions, check_env_ids(env_ids, self._envs.num_envs))
        return self._step_all_envs(actions)

    def _step_all_envs(self, actions: Any) -> StepResult:
        with contextlib.ExitStack() as stack:
            for wrapper in self._wrappers:
                if isinstance(wrapper, RecordEpisodeStatistics):
                    stack.enter_context(replace_method(wrapper, "step", functools.partial(_step_statistics, wrapper)))
            obs, reward, terminated, truncated, info = self._envs.step(actions)
        info = vector_infos.standardize_info(info, self._envs.num_envs)
        if "final_info" in info:  # A wrapper adds the entries that describe a final step at the top level.
            vector_infos.add_missing_final_entries(info)
        elif self._base_envs.device:
            info["final_obs"] = trees.copy_leaves(obs)
        return obs, reward, terminated, truncated, info

    def _step_subset(self, actions: Any, env_ids: np.ndarray) -> StepResult:
        """Step only `env_ids`. For the other envs, the wrappers get copies of the first row, with reward 0."""
        base_envs = self._base_envs
        rows = np.zeros(base_envs.num_envs, np.intp)
        rows[env_ids] = np.arange(len(env_ids))
        is_stepped = np.isin(np.arange(base_envs.num_envs), env_ids)

        def step_base_envs(all_actions: Any) -> StepResult:
            obs, *columns, info = type(base_envs).step(base_envs, trees.take_rows(all_actions, env_ids), env_ids)
            obs = trees.take_rows(vector_infos.make_indexable(base_envs.single_observation_space, obs), rows)
            selected = match_device(is_stepped, columns[0])
            reward, terminated, truncated = (trees.take_rows(column, rows) * selected for column in columns)
            return obs, reward, terminated, truncated, vector_infos.mask_rows(trees.take_rows(info, rows), is_stepped)

        actions = make_action_checker(self._envs.single_action_space, device=base_envs.device)(actions, len(env_ids))
        with replace_method(base_envs, "step", step_base_envs):
            obs, *results = self._step_all_envs(trees.take_rows(actions, rows))
        obs = vector_infos.make_indexable(self._envs.single_observation_space, obs)
        return trees.take_rows((obs, *results), env_ids)

    def step_async(self, actions: Any, env_ids: EnvIds = None) -> None:
        self._pending_calls["step"] = functools.partial(self.step, trees.copy_tree(actions), env_ids)

    def step_wait(self, timeout: float | None = None) -> StepResult:
        return self._finish_call("step")

    def reset_async(self, seed: Any = None, options: Any = None) -> None:
        self._pending_calls["reset"] = functools.partial(self.reset, seed=seed, options=options)

    def reset_wait(self, timeout: float | None = None) -> ResetResult:
        return self._finish_call("reset")

    def _finish_call(self, name: str) -> Any:
        if name not in self._pending_calls:
            raise NoAsyncCallError(f"{name}_wait() requires a preceding {name}_async().", name)
        return self._pending_calls.pop(name)()

    def restore(self, data: bytes) -> ResetResult:
        return self._pass_through_wrappers(self._base_envs.restore(data))

    def set_state(self, states: Any, env_ids: EnvIds = None) -> Tree:
        if env_ids is not None:
            raise OptionError("Gymnasium's vector wrappers transform all envs at once. Call set_state without env_ids.")
        return self._pass_through_wrappers((self._base_envs.set_state(states), {}))[0]

    def _pass_through_wrappers(self, result: ResetResult) -> ResetResult:
        with replace_method(self._base_envs, "reset", lambda **arguments: result):
            return self.reset()

    def send(self, *args: Any) -> NoReturn:
        raise OptionError("send and recv would bypass Gymnasium's vector wrappers. Use step, or remove the wrappers.")

    recv = send


class SameStepView(WrappedView):
    """Resets each env in the step that ends its episode. Gymnasium's observation wrappers reject same-step envs."""

    autoreset_mode = AutoresetMode.SAME_STEP

    def step(self, actions: Any, env_ids: EnvIds = None) -> StepResult:
        obs, reward, terminated, truncated, info = super().step(actions, env_ids)
        is_ended = info["_final_obs"] if self._base_envs.device else terminated | truncated
        if not trees.any_true(is_ended):
            return obs, reward, terminated, truncated, info

        env_count = self._envs.num_envs
        stepped_ids = np.arange(env_count) if env_ids is None else check_env_ids(env_ids, env_count)
        rows = is_ended.nonzero()[0]
        space = self._envs.single_observation_space
        # The reset may modify the arrays that a wrapper has returned.
        final_obs = trees.copy_leaves(vector_infos.make_indexable(space, obs))
        info = trees.copy_tree(info)
        first_obs, reset_info = self.reset(options={"reset_mask": np.isin(np.arange(env_count), stepped_ids[rows])})
        obs = trees.copy_leaves(final_obs)
        trees.put_rows(obs, rows, trees.take_rows(vector_infos.make_indexable(space, first_obs), stepped_ids[rows]))

        info = vector_infos.build_same_step_info(info, trees.take_rows(reset_info, stepped_ids), is_ended)
        info["_final_obs"] = is_ended.copy()
        info["final_obs"] = final_obs
        if not self._base_envs.device:
            info["final_obs"] = np.full(len(is_ended), None)
            info["final_obs"][rows] = trees.unstack_to_object_array(trees.take_rows(final_obs, rows), len(rows))
        return obs, reward, terminated, truncated, info


def _step_statistics(wrapper: Any, actions: Any) -> Any:
    """Hide the env's "episode" entry from the wrapper, which would raise, and rename its own to "env_episode"."""
    step_inner_envs = wrapper.env.step
    episode_entries = {}

    def step_without_episode(actions: Any) -> Any:
        *results, info = step_inner_envs(actions)
        episode_entries.update({key: info.pop(key) for key in ("episode", "_episode") if key in info})
        return *results, info

    with replace_method(wrapper.env, "step", step_without_episode):
        *results, info = type(wrapper).step(wrapper, actions)
    if "episode" in info:
        rename_reserved_info_key(info, "episode")
    return *results, info | episode_entries
