"""The adapter to tianshou's `BaseVectorEnv`."""

from typing import Any

import numpy as np
from gymnasium import spaces
from gymnasium.vector import VectorEnv
from tianshou.env import BaseVectorEnv

from envfactory.adapters.same_step import ResetOnRequest, batch_actions, split_infos
from envfactory.adapters.wrapped import make_same_step_view
from envfactory.core.errors import OptionError
from envfactory.utils import trees
from envfactory.utils.infos import split_vector_info
from envfactory.vector.arguments import check_env_ids


class TianshouVectorEnv(BaseVectorEnv):
    """The env that `to_tianshou` returns. `vector_env` is the wrapped env.

    As in tianshou, each space attribute is a list with one space per env.
    """

    def __init__(self, envs: VectorEnv) -> None:
        # The base constructor is not called, because it would start tianshou's workers.
        if isinstance(envs.single_observation_space, spaces.Tuple):
            raise OptionError(
                "tianshou supports no Tuple observations. Convert them to a Dict or an array with preprocessing_fn."
            )
        self.vector_env = envs
        self._view = make_same_step_view(envs)
        self._envs = ResetOnRequest(self._view, _InfoSplitter())
        self.env_num = envs.num_envs
        self.is_async = False
        self.is_closed = False

    def reset(self, env_id: Any = None, *, seed: Any = None, options: Any = None) -> tuple[np.ndarray, np.ndarray]:
        obs, infos = self._envs.reset(self._resolve_env_ids(env_id), seed, options)
        return _unstack_dict_observation(obs, len(infos)), infos

    def step(self, action: Any, id: Any = None) -> tuple[np.ndarray, ...]:
        env_ids = self._resolve_env_ids(id)
        actions = batch_actions(self.vector_env.single_action_space, action)
        obs, reward, terminated, truncated, infos = self._envs.step(actions, env_ids)
        stepped_ids = range(self.env_num) if env_ids is None else env_ids.tolist()
        for info, env_id in zip(infos, stepped_ids, strict=True):
            info["env_id"] = env_id
            if "rollout" in info:  # A replay buffer cannot store variable-length entries.
                del info["rollout"]
        return _unstack_dict_observation(obs, len(infos)), reward, terminated, truncated, infos

    def seed(self, seed: int | list[int] | None = None) -> list[None]:
        """Start seeded episodes in all envs at the next reset or step."""
        self._envs.set_seed(seed)
        if seed is not None:
            self.vector_env.single_action_space.seed(int(np.ravel(seed)[0]))
        return [None] * self.env_num

    def get_env_attr(self, key: str, id: Any = None) -> list[Any]:
        envs = self._view
        shared_attributes = {
            "observation_space": envs.single_observation_space,
            "action_space": envs.single_action_space,
            "metadata": envs.metadata,
        }
        if key in shared_attributes:
            return [shared_attributes[key]] * len(self._wrap_id(id))
        return list(envs.call_each(id, key, None))

    def set_env_attr(self, key: str, value: Any, id: Any = None) -> None:
        self._view.set_attr(key, [value] * len(self._wrap_id(id)), id)

    def render(self) -> list[np.ndarray]:
        return list(self._view.render())

    def close(self) -> None:
        self.vector_env.close()
        self.is_closed = True

    def _resolve_env_ids(self, env_ids: Any) -> np.ndarray | None:
        return None if env_ids is None else check_env_ids(env_ids, self.env_num)


class _InfoSplitter:
    """Converts vector infos to object arrays with one dict per env."""

    def read_info(self, info: dict[str, Any], row_count: int) -> np.ndarray:
        return trees.make_object_array(split_vector_info(info, row_count))

    def read_step_info(self, info: dict[str, Any], row_count: int) -> tuple[np.ndarray, np.ndarray]:
        step_infos, reset_infos_by_row = split_infos(info, row_count)
        reset_infos = np.empty(row_count, object)
        for row, reset_info in reset_infos_by_row.items():
            reset_infos[row] = reset_info
        return trees.make_object_array(step_infos), reset_infos


def _unstack_dict_observation(obs: Any, row_count: int) -> np.ndarray:
    """Convert a batched Dict observation to tianshou's layout, an object array of dicts."""
    return trees.make_object_array(trees.unstack_tree(obs, row_count)) if isinstance(obs, dict) else obs
