"""A vector env wrapper whose `reset` and `step` are JAX operations."""

from collections.abc import Callable, Iterable
from typing import Any, Self

import jax
import jax.numpy as jnp
import numpy as np
from gymnasium import Space
from gymnasium.vector import VectorEnv, VectorWrapper

from envfactory.adapters.info_columns import InfoColumns
from envfactory.adapters.jax_host_calls import HostCaller, get_types
from envfactory.adapters.vector_infos import make_final_obs_reader
from envfactory.adapters.wrapped import make_view
from envfactory.core.agents import get_reward_shape
from envfactory.core.errors import OptionError
from envfactory.utils import trees
from envfactory.utils.trees import Tree
from envfactory.vector.results import ResetResult, StepResult

_ARRAY_METHODS = frozenset({"step_async", "step_wait", "reset_async", "reset_wait", "send", "recv"})


class JaxVectorEnv(VectorWrapper):
    """The env that `to_jax` returns.

    Other members, such as `checkpoint`, are those of `vector_env`, after the steps that JAX has queued have run.
    """

    def __init__(self, envs: VectorEnv, info_keys: Iterable[str] | None) -> None:
        if not trees.has_fixed_size(envs.single_action_space):
            raise OptionError(f"to_jax needs actions of a fixed size, but got {envs.single_action_space}.")
        super().__init__(envs)
        self.vector_env = envs
        self._view = make_view(envs)
        self._info_columns = InfoColumns(envs.unwrapped, info_keys)  # type: ignore[arg-type]
        self._read_final_obs = make_final_obs_reader(envs.single_observation_space)
        self._caller = HostCaller()
        self._latest_start: ResetResult = (None, {})
        """The result of a reset that selects no env."""

        env_count = envs.num_envs
        obs = trees.allocate_tree(envs.single_observation_space, env_count)
        flags = np.zeros(env_count, bool)
        self._empty_episode = {"r": np.zeros(env_count), "l": np.zeros(env_count, np.int64)}
        self._empty_episode |= {key: np.zeros(env_count) for key in self._view.logged_info_keys}
        self._reset_types = get_types(self._convert_reset_result(obs, {}))
        rewards = np.zeros((env_count, *get_reward_shape(self._view.agent_layout)))
        self._step_types = get_types(self._convert_step_result(obs, rewards, flags, flags, {}))
        self._action_spaces = trees.space_to_tree(envs.single_action_space)

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_") or name == "vector_env":
            raise AttributeError(name)
        if name in _ARRAY_METHODS:
            raise AttributeError(f"to_jax has no {name}, which returns NumPy arrays. Use reset and step.")
        value = getattr(self._view, name)
        if callable(value) or name == "normalizer":
            self._caller.wait_for_calls()
        return value

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception_details: object) -> None:
        self.close()

    def reset(self, *, seed: Any = None, options: Any = None) -> ResetResult:
        """Reset the envs. `seed` and the values of `options` may be traced, and "reset_mask" may select no env."""
        return self._caller.call_function(self._reset_on_host, self._reset_types, seed, options)

    def step(self, actions: Any) -> StepResult:
        """Take one action in every env. No gradient flows through the env."""
        try:
            actions = trees.map_leaves(self._check_action_leaf, self._action_spaces, actions)
        except (KeyError, IndexError, TypeError) as error:
            raise ValueError(f"actions must be arrays with the structure of {self.action_space}.") from error
        return self._caller.call_function(self._step_on_host, self._step_types, actions)

    def _check_action_leaf(self, space: Space, leaf: Any) -> jax.Array:
        array = jnp.asarray(leaf)
        expected_shape = (self.num_envs, *(space.shape or ()))
        if array.shape != expected_shape:
            raise ValueError(f"actions must have shape {expected_shape}, one row per env, not {array.shape}.")
        return array.astype(jnp.float32) if array.dtype == jnp.bfloat16 else array

    def restore(self, data: bytes) -> ResetResult:
        """As the vector env's method, outside `jit`."""
        self._caller.wait_for_calls()
        return jax.device_put(self._convert_reset_result(*self._view.restore(data)))

    def set_state(self, states: Any, env_ids: Any = None) -> Tree:
        """As the vector env's method, outside `jit`."""
        self._caller.wait_for_calls()
        obs = self._view.set_state(states, env_ids)
        latest_obs = trees.copy_leaves(self._latest_start[0])
        trees.put_rows(latest_obs, slice(None) if env_ids is None else np.ravel(env_ids), obs)
        self._latest_start = (latest_obs, self._latest_start[1])
        return jax.device_put(obs)

    def render(self) -> Any:
        self._caller.wait_for_calls()
        return super().render()

    def close(self, **kwargs: Any) -> None:
        try:
            self._caller.wait_for_calls()
        finally:
            super().close(**kwargs)

    def adapt_policy(self, policy: Callable[..., Any]) -> Callable[..., Any]:
        """Convert a function of JAX arrays to a function of NumPy arrays, for `evaluate`."""
        self._caller.wait_for_calls()
        return lambda *arguments: jax.device_get(policy(*jax.device_put(arguments)))

    def _reset_on_host(self, seed: Any, options: Any) -> ResetResult:
        if isinstance(seed, np.ndarray | list):
            seed = np.asarray(seed).tolist()
        reset_mask = options.get("reset_mask") if isinstance(options, dict) else None
        if reset_mask is not None and np.shape(reset_mask) == (self.num_envs,) and not np.any(reset_mask):
            return self._latest_start  # Compiled code resets unconditionally, also if no episode has ended.
        return self._convert_reset_result(*self._view.reset(seed=seed, options=options))

    def _step_on_host(self, actions: Tree) -> StepResult:
        return self._convert_step_result(*self._view.step(actions))

    def _convert_reset_result(self, obs: Tree, info: dict[str, Any]) -> ResetResult:
        self._latest_start = (obs, self._info_columns.read_info(info, self.num_envs))
        return self._latest_start

    def _convert_step_result(
        self, obs: Tree, reward: Any, terminated: Any, truncated: Any, info: dict[str, Any]
    ) -> StepResult:
        step_columns, columns = self._info_columns.read_step_info(info, len(reward))
        self._latest_start = (obs, columns)
        episode = self._empty_episode
        has_episode = info.get("_episode")
        if has_episode is None:
            has_episode = np.zeros(len(reward), bool)
        else:
            episode = {key: info["episode"].get(key, zeros) for key, zeros in episode.items()}
        episode_entries = {
            "final_obs": self._read_final_obs(obs, info),
            "_final_obs": terminated | truncated,
            "final_info": step_columns,
            "episode": episode,
            "_episode": has_episode,
        }
        return obs, reward, terminated, truncated, columns | episode_entries
