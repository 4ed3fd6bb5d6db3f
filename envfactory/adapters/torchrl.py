"""The adapter to TorchRL's `EnvBase`.

TorchRL's `GymWrapper` is unsuitable: when all envs finish in the same step it resets them a second time, which ends an
Atari episode at its first lost life.
"""

from collections.abc import Iterable
from typing import Any

import numpy as np
import torch
from gymnasium import Space, spaces
from gymnasium.vector import VectorEnv
from tensordict import TensorDict
from torchrl.data import Binary, Bounded, Categorical, Composite, MultiCategorical, Unbounded
from torchrl.envs import EnvBase

from envfactory.adapters.info_columns import InfoColumns
from envfactory.adapters.same_step import ResetOnRequest
from envfactory.adapters.torch import to_arrays
from envfactory.adapters.wrapped import make_same_step_view
from envfactory.core.errors import OptionError
from envfactory.utils import tensors, trees
from envfactory.utils.trees import Tree

_DONE_KEYS = ("done", "terminated", "truncated")
_RESERVED_KEYS = {*_DONE_KEYS, "action", "reward", "next", "game_over", "game_score", "game_length"}


class TorchRLEnv(EnvBase):
    """The env that `to_torchrl` returns. `vector_env` is the wrapped env.

    Where `game_over` is True, `game_score` and `game_length` hold the raw return and the length of the episode.
    """

    def __init__(self, envs: VectorEnv, info_keys: Iterable[str] | None) -> None:
        base_envs: Any = envs.unwrapped
        super().__init__(batch_size=(envs.num_envs,), device=base_envs.device)
        self.vector_env = envs
        self._env_device = base_envs.device
        self._action_spaces = trees.space_to_tree(envs.single_action_space)
        action_spec = _convert_space_to_spec(envs.single_action_space)
        observation_spec = _convert_space_to_spec(envs.single_observation_space)
        if not isinstance(observation_spec, Composite):
            observation_spec = Composite(observation=observation_spec)
        conflicting_keys = sorted(_RESERVED_KEYS.intersection(observation_spec.keys()))
        if conflicting_keys:
            raise OptionError(
                f"The observation keys {conflicting_keys} are reserved by to_torchrl. "
                "Rename them with preprocessing_fn."
            )
        flag_spec = Categorical(2, (1,), dtype=torch.bool)
        episode_specs = {
            "game_over": flag_spec,
            "game_score": Unbounded((1,)),
            "game_length": Unbounded((1,), dtype=torch.int64),
        }
        info_reader = _InfoReader(InfoColumns(base_envs, info_keys), {*_RESERVED_KEYS, *observation_spec.keys()})
        self._envs = ResetOnRequest(make_same_step_view(envs), info_reader)
        observation_spec.update(episode_specs).update(info_reader.make_specs())
        self.observation_spec = observation_spec.expand(envs.num_envs)
        self.action_spec = Composite(action=action_spec).expand(envs.num_envs)
        self.reward_spec = Unbounded((envs.num_envs, 1))
        self.done_spec = Composite({key: flag_spec.clone() for key in _DONE_KEYS}).expand(envs.num_envs)
        self.is_closed = False

    def _reset(self, tensordict: Any = None, seed: int | None = None, options: Any = None) -> TensorDict:
        env_ids = _get_masked_env_ids(tensordict, "_reset")
        if env_ids is not None and not len(env_ids):
            return self.observation_spec.zero()
        result = self._build_tensordict(*self._envs.reset(env_ids, seed, options))
        if env_ids is None:
            return result
        return self._assign_rows(self.observation_spec.zero(), env_ids, result)

    def _step(self, tensordict: Any) -> TensorDict:
        env_ids = _get_masked_env_ids(tensordict, "_step")
        actions = trees.map_leaves(self._convert_action, self._action_spaces, tensordict["action"])
        if env_ids is not None:
            actions = trees.take_rows(actions, env_ids)
        obs, reward, terminated, truncated, infos = self._envs.step(actions, env_ids)
        result = self._build_tensordict(
            obs,
            infos,
            done=(terminated | truncated)[:, None],
            terminated=terminated[:, None],
            truncated=truncated[:, None],
            reward=(reward.float() if self._env_device else reward.astype(np.float32))[:, None],
        )
        if env_ids is None:
            return result
        # The envs that were not stepped keep their previous values, with reward 0.
        previous = tensordict.select(*result.keys(), strict=False).exclude("reward", "game_over").clone()
        return self._assign_rows(result.new_zeros(self.batch_size).update(previous), env_ids, result)

    def _convert_action(self, space: Space, action: torch.Tensor) -> Any:
        return action if self._env_device else to_arrays(action)

    def _convert_leaf(self, leaf: Any) -> torch.Tensor:
        if not isinstance(leaf, np.ndarray):
            return leaf
        return tensors.upload_array(leaf, self._env_device) if self._env_device else torch.from_numpy(leaf)

    def _build_tensordict(self, obs: Any, infos: Tree, **extra_entries: Any) -> TensorDict:
        entries = (obs if isinstance(obs, dict) else {"observation": obs}) | infos | extra_entries
        batch_size = (len(infos["game_over"]),)
        return TensorDict(trees.map_leaves(self._convert_leaf, entries), batch_size=batch_size, device=self.device)

    def _assign_rows(self, full_batch: TensorDict, env_ids: np.ndarray, values: TensorDict) -> TensorDict:
        full_batch[self._convert_leaf(env_ids)] = values
        return full_batch

    def _set_seed(self, seed: int | None) -> None:
        self._envs.set_seed(seed)

    def close(self, *, raise_if_closed: bool = True) -> None:
        self.vector_env.close()
        self.is_closed = True

    def __del__(self) -> None:
        """Do nothing. The base class would close the vector env, which may still be in use."""


class _InfoReader:
    """Converts vector infos to the episode entries and the numeric entries of a TensorDict.

    A scalar gets the shape (1,), as rewards and flags have. A key in `reserved_keys` gets the prefix "env_".
    """

    def __init__(self, columns: InfoColumns, reserved_keys: set[str]) -> None:
        self._columns = columns
        self._output_keys = {}
        for key in columns.templates:
            output_key = key
            while output_key in reserved_keys or (output_key != key and output_key in columns.templates):
                output_key = f"env_{output_key}"
            self._output_keys[key] = output_key

    def make_specs(self) -> Composite:
        """Return the specs of one env's numeric entries."""

        def make_spec(template: Any) -> Any:
            if isinstance(template, dict):
                return Composite({key: make_spec(entry) for key, entry in template.items()})
            shape = template.shape or (1,)
            if template.dtype == bool:
                return Binary(shape=shape, dtype=torch.bool)
            return Unbounded(shape, dtype=tensors.to_torch_dtype(template.dtype))

        return make_spec({self._output_keys[key]: entry for key, entry in self._columns.templates.items()})

    def read_info(self, info: dict[str, Any], row_count: int) -> Tree:
        return self._build_entries(self._columns.read_info(info, row_count), info, row_count)

    def read_step_info(self, info: dict[str, Any], row_count: int) -> tuple[Tree, Tree]:
        step_columns, reset_columns = self._columns.read_step_info(info, row_count)
        reset_entries = self._build_entries(reset_columns, {}, row_count) if "final_info" in info else None
        return self._build_entries(step_columns, info, row_count), reset_entries

    def _build_entries(self, columns: Tree, info: dict[str, Any], row_count: int) -> Tree:
        entries = {self._output_keys[key]: trees.map_leaves(_add_last_axis, entry) for key, entry in columns.items()}
        entries["game_over"] = np.zeros((row_count, 1), bool)
        entries["game_score"] = np.zeros((row_count, 1), np.float32)
        entries["game_length"] = np.zeros((row_count, 1), np.int64)
        if "episode" in info:
            mask = info["_episode"]
            entries["game_over"][:, 0] = mask
            entries["game_score"][mask, 0] = info["episode"]["r"][mask]
            entries["game_length"][mask, 0] = info["episode"]["l"][mask]
        return entries


def _add_last_axis(column: np.ndarray) -> np.ndarray:
    return column[:, None] if column.ndim == 1 else column


def _get_masked_env_ids(tensordict: Any, mask_key: str) -> np.ndarray | None:
    """Return the env IDs that the mask under `mask_key` selects, or None if there is no mask."""
    mask = None if tensordict is None else tensordict.get(mask_key, None)
    return None if mask is None else np.flatnonzero(mask.numpy(force=True))


def _convert_space_to_spec(space: Space) -> Any:
    if isinstance(space, spaces.Dict):
        return Composite({key: _convert_space_to_spec(subspace) for key, subspace in space.items()})
    if not isinstance(space, spaces.Box | spaces.Discrete | spaces.MultiDiscrete | spaces.MultiBinary):
        raise OptionError(f"to_torchrl supports arrays, and Dicts of arrays, but not {space}.")
    dtype = torch.as_tensor(np.zeros((), space.dtype)).dtype
    if isinstance(space, spaces.MultiBinary):
        return Binary(shape=space.shape, dtype=dtype)
    if isinstance(space, spaces.Box):
        if np.isinf(space.low).all() and np.isinf(space.high).all():
            return Unbounded(space.shape, dtype=dtype)
        return Bounded(torch.tensor(space.low), torch.tensor(space.high), space.shape, dtype=dtype)
    if np.any(space.start):
        raise OptionError(f"TorchRL indexes categories from 0, but got {space}. Shift it to start=0 with a wrapper.")
    if isinstance(space, spaces.Discrete):
        return Categorical(int(space.n), dtype=dtype)
    return MultiCategorical(torch.tensor(space.nvec), dtype=dtype)
