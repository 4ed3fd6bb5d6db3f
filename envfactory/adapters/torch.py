"""A vector env wrapper that converts between NumPy arrays and PyTorch tensors."""

from collections.abc import Callable, Mapping
from functools import partial
from typing import Any, Self

import numpy as np
import torch
from gymnasium import Space, spaces
from gymnasium.vector import VectorEnv, VectorWrapper
from gymnasium.vector.utils import batch_space

from envfactory.adapters.vector_infos import make_final_obs_reader
from envfactory.utils import trees
from envfactory.utils.containers import is_sequence
from envfactory.utils.tensors import to_numpy_dtype
from envfactory.utils.trees import Tree
from envfactory.vector.arguments import EnvIds

TensorResult = tuple[Any, torch.Tensor, torch.Tensor, torch.Tensor, dict[str, Any]]
_NON_TENSOR_TYPES = frozenset({np.ndarray, int, float, bool, type(None)})
"""Common types for which `to_arrays` skips the slower container checks."""


class TorchVectorEnv(VectorWrapper):
    """The env that `to_torch` returns.

    Members that involve no observations or actions, such as `checkpoint`, are forwarded to `vector_env`.

    Args:
        envs: The argument of `to_torch`.
        view: `envs` with the methods of an unwrapped env.
        device: The device of the results. None means that of `envs`, or else the CPU.
        dtype: The dtype of rewards and of float observations, or None to keep each one's own.
    """

    def __init__(self, envs: VectorEnv, view: Any, device: Any, dtype: torch.dtype | None) -> None:
        if dtype is not None and not (isinstance(dtype, torch.dtype) and dtype.is_floating_point):
            raise TypeError(f"dtype must be a floating-point PyTorch dtype, such as torch.float32, not {dtype!r}.")
        super().__init__(envs)
        self.vector_env = envs
        self._view = view
        env_device = envs.unwrapped.device  # type: ignore[attr-defined]
        self.device = torch.empty(0, device=(env_device or "cpu") if device is None else device).device
        self.dtype = dtype
        self._read_final_obs = make_final_obs_reader(envs.single_observation_space)
        self._convert_input: Callable[[Any], Any] = _stack_tensor_list if env_device else to_arrays
        self._convert_leaf: Callable[[Any], torch.Tensor] = self._move_leaf
        if self.device.type == "cpu" and not env_device and dtype is not torch.bfloat16:
            # NumPy's cast takes a fraction of the time of `Tensor.to`.
            self._convert_leaf = torch.from_numpy if dtype is None else partial(_cast_array, to_numpy_dtype(dtype))
        if dtype is not None:
            self.single_observation_space = _cast_space(envs.single_observation_space, to_numpy_dtype(dtype))
            self.observation_space = batch_space(self.single_observation_space, envs.num_envs)

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_") or name == "vector_env":
            raise AttributeError(name)
        return getattr(self._view, name)

    @property
    def normalizer(self) -> Any:
        return self._view.normalizer

    @normalizer.setter
    def normalizer(self, normalizer: Any) -> None:
        self.unwrapped.normalizer = normalizer  # type: ignore[attr-defined]

    def __enter__(self) -> Self:
        return self

    def __exit__(self, exception_type: Any, *exception_details: object) -> None:
        self.close(**({"terminate": True} if exception_type is KeyboardInterrupt else {}))

    def to_tensors(self, tree: Tree) -> Tree:
        """Convert the leaves of `tree` to tensors on `device`. Those that need no conversion share memory."""
        return self._convert_leaf(tree) if type(tree) is np.ndarray else trees.map_leaves(self._convert_leaf, tree)

    def _move_leaf(self, leaf: Any) -> torch.Tensor:
        tensor = torch.from_numpy(leaf) if isinstance(leaf, np.ndarray) else leaf
        return tensor.to(self.device, self.dtype if tensor.is_floating_point() else None)

    def adapt_policy(self, policy: Callable[..., Any]) -> Callable[..., Any]:
        """Convert a function of tensors to one for `vector_env` that runs without gradients, for `evaluate`."""

        @torch.no_grad()
        def call_policy(*arguments: Any) -> Any:
            return self._convert_input(policy(*self.to_tensors(arguments)))

        return call_policy

    def reset(self, *, seed: Any = None, options: Any = None) -> tuple[Any, dict[str, Any]]:
        obs, info = self._view.reset(seed=seed, options=_convert_reset_mask(options))
        return self.to_tensors(obs), info

    def reset_async(self, seed: Any = None, options: Any = None) -> None:
        self._view.reset_async(seed, _convert_reset_mask(options))

    def reset_wait(self, timeout: float | None = None) -> tuple[Any, dict[str, Any]]:
        obs, info = self._view.reset_wait(timeout)
        return self.to_tensors(obs), info

    def restore(self, data: bytes) -> tuple[Any, dict[str, Any]]:
        obs, info = self._view.restore(data)
        return self.to_tensors(obs), info

    def get_state(self, env_ids: EnvIds = None) -> Any:
        return self._view.get_state(to_arrays(env_ids))

    def set_state(self, states: Any, env_ids: EnvIds = None) -> Any:
        return self.to_tensors(self._view.set_state(states, to_arrays(env_ids)))

    def step(self, actions: Any, env_ids: EnvIds = None) -> TensorResult:
        if env_ids is not None:
            env_ids = to_arrays(env_ids)
        return self._convert_step_result(*self._view.step(self._convert_input(actions), env_ids))

    def step_async(self, actions: Any, env_ids: EnvIds = None) -> None:
        self._view.step_async(self._convert_input(actions), to_arrays(env_ids))

    def step_wait(self, timeout: float | None = None) -> TensorResult:
        return self._convert_step_result(*self._view.step_wait(timeout))

    def send(self, actions: Any, env_ids: EnvIds = None) -> None:
        self._view.send(self._convert_input(actions), to_arrays(env_ids))

    def recv(self, batch_size: int | None = None) -> TensorResult:
        return self._convert_step_result(*self._view.recv(batch_size))

    def _convert_step_result(
        self, obs: Tree, reward: Any, terminated: Any, truncated: Any, info: dict[str, Any]
    ) -> TensorResult:
        # It is a copy even if no episode ended, because the user may modify `obs` or `final_obs` in place.
        final_obs = self._read_final_obs(obs, info)
        if "_final_obs" not in info:
            info["_final_obs"] = terminated | truncated
        convert_leaf = self._convert_leaf
        convert_obs = convert_leaf if type(obs) is np.ndarray else self.to_tensors
        info["final_obs"] = convert_obs(final_obs)
        return convert_obs(obs), convert_leaf(reward), convert_leaf(terminated), convert_leaf(truncated), info


def _cast_array(dtype: np.dtype, array: np.ndarray) -> torch.Tensor:
    return torch.from_numpy(array.astype(dtype, copy=False) if array.dtype.kind == "f" else array)


def _cast_space(space: Space, dtype: Any) -> Space:
    """Return `space` with `dtype` in each Box of floats."""

    def cast_leaf(leaf: Any) -> Any:
        if not (isinstance(leaf, spaces.Box) and leaf.low.dtype.kind == "f"):
            return leaf
        with np.errstate(over="ignore"):
            return spaces.Box(leaf.low.astype(dtype), leaf.high.astype(dtype), dtype=dtype)

    return trees.tree_to_space(trees.map_leaves(cast_leaf, trees.space_to_tree(space)))


def _stack_tensor_list(value: Any) -> Any:
    """Return the actions for an env on a device, which takes tensors, but no list of them."""
    if isinstance(value, list) and value and isinstance(value[0], torch.Tensor):
        return torch.stack(value)
    return value


def to_arrays(value: Any) -> Any:
    """Convert tensors to arrays, also inside dicts, tuples and lists. Return other values unchanged."""
    if isinstance(value, torch.Tensor):
        if value.dtype is torch.bfloat16:  # NumPy has no bfloat16.
            value = value.float()
        return value.numpy(force=True)
    if type(value) in _NON_TENSOR_TYPES:
        return value
    if isinstance(value, Mapping):
        return {key: to_arrays(item) for key, item in value.items()}
    if isinstance(value, tuple):
        return tuple(map(to_arrays, value))
    return list(map(to_arrays, value)) if is_sequence(value) else value


def _convert_reset_mask(options: Any) -> Any:
    if isinstance(options, Mapping) and "reset_mask" in options:
        return {**options, "reset_mask": to_arrays(options["reset_mask"])}
    return options
