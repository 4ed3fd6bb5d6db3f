"""The adapter to Stable-Baselines3's `VecEnv`."""

import importlib.util
from collections.abc import Sequence
from typing import Any

import numpy as np
from gymnasium import spaces
from gymnasium.vector import AutoresetMode, VectorEnv, VectorWrapper
from stable_baselines3.common.monitor import Monitor
from stable_baselines3.common.vec_env import VecEnv

from envfactory.adapters.same_step import Infos, batch_actions, split_infos
from envfactory.adapters.wrapped import make_same_step_view
from envfactory.core.errors import OptionError
from envfactory.utils import trees
from envfactory.utils.infos import split_vector_info

MAX_CHANNELS = 4


class SB3VecEnv(VecEnv):
    """The `VecEnv` that `to_sb3` returns. `vector_env` is the wrapped env."""

    def __init__(self, envs: VectorEnv) -> None:
        self.vector_env = envs
        self._envs = make_same_step_view(envs)
        self._leaf_spaces = trees.space_to_tree(envs.single_observation_space)
        observation_space = trees.tree_to_space(trees.map_leaves(_convert_leaf_space, self._leaf_spaces))
        super().__init__(envs.num_envs, observation_space, envs.single_action_space)
        self._has_rollouts = self._envs.options.record_rollouts
        self._has_image_stacks = any(map(_is_image_stack, trees.iterate_leaves(self._leaf_spaces)))
        self.metadata["render_fps"] = envs.metadata["render_fps"]

    def reset(self) -> Any:
        # Each env adds its rank to a single seed, so the seeds of a test env differ from the training seeds.
        seed = self._seeds[0]
        options: Any = self._options
        if not any(options) or all(env_options is options[0] for env_options in options):
            options = options[0]
        obs, info = self._envs.reset(seed=seed, options=options)
        self.reset_infos = split_vector_info(info, self.num_envs)
        self._reset_seeds()
        self._reset_options()
        return self._convert_observation(obs)

    def step_async(self, actions: Any) -> None:
        self._envs.step_async(batch_actions(self.action_space, actions))

    def step_wait(self) -> tuple[Any, np.ndarray, np.ndarray, Infos]:
        return self._convert_step_result(*self._envs.step_wait())

    def step(self, actions: Any) -> tuple[Any, np.ndarray, np.ndarray, Infos]:
        return self._convert_step_result(*self._envs.step(batch_actions(self.action_space, actions)))

    def _convert_step_result(self, obs: Any, reward: np.ndarray, terminated: Any, truncated: Any, info: Any) -> Any:
        infos, reset_infos = split_infos(info, self.num_envs)
        for env_info in infos:
            env_info["TimeLimit.truncated"] = False
        for env_id, reset_info in reset_infos.items():
            self.reset_infos[env_id] = reset_info
            env_info = infos[env_id]
            env_info["TimeLimit.truncated"] = truncated.item(env_id) and not terminated.item(env_id)
            env_info["terminal_observation"] = self._convert_observation(info["final_obs"][env_id])
            if self._has_rollouts:
                rollout = env_info["rollout"]
                rollout["obs"] = _wrap_for_imitation(self._convert_observation(rollout["obs"]))
        return self._convert_observation(obs), reward.astype(np.float32), terminated | truncated, infos

    def _convert_observation(self, obs: Any) -> Any:
        if not self._has_image_stacks:
            return obs
        return trees.map_leaves(_convert_leaf, self._leaf_spaces, obs)

    def has_attr(self, attr_name: str) -> bool:
        """Query the envs where they run, because fetching a bound method from a worker would pickle its env."""
        try:
            return all(self.env_method("has_wrapper_attr", attr_name))
        except AttributeError:  # The simulator has no Python envs.
            return super().has_attr(attr_name)

    def get_attr(self, attr_name: str, indices: Any = None) -> list[Any]:
        if attr_name in ("render_mode", "metadata"):
            return [getattr(self._envs, attr_name) for _ in self._resolve_env_ids(indices)]
        return self._call_envs(indices, attr_name, None)

    def set_attr(self, attr_name: str, value: Any, indices: Any = None) -> None:
        env_ids = sorted(set(self._resolve_env_ids(indices)))
        if env_ids:
            self._envs.set_attr(attr_name, [value] * len(env_ids), env_ids)

    def env_method(self, method_name: str, *args: Any, indices: Any = None, **kwargs: Any) -> list[Any]:
        if method_name == "compute_reward" and self._envs.normalizer:
            raise OptionError("Hindsight replay needs raw goals and rewards. Use VecNormalize instead of gae_gamma.")
        return self._call_envs(indices, method_name, (args, kwargs))

    def _resolve_env_ids(self, indices: Any) -> list[int]:
        """Convert SB3's list indices, which may be negative, to env IDs."""
        return [range(self.num_envs)[index] for index in self._get_indices(indices)]

    def _call_envs(self, indices: Any, name: str, arguments: Any) -> list[Any]:
        """Call a method or read an attribute. Unlike the vector env, SB3 allows empty and repeated `indices`."""
        env_ids = self._resolve_env_ids(indices)
        if env_ids and len(set(env_ids)) == len(env_ids):
            return list(self._envs.call_each(env_ids, name, arguments))
        return [self._envs.call_each([env_id], name, arguments)[0] for env_id in env_ids]

    def env_is_wrapped(self, wrapper_class: type, indices: Any = None) -> list[bool]:
        """Return True only for `Monitor`, so that `evaluate_policy` reads `info["episode"]` and ignores lost lives."""
        return [wrapper_class is Monitor for _ in self._get_indices(indices)]

    def get_images(self) -> Sequence[np.ndarray]:
        return self._envs.render()

    def close(self) -> None:
        self._envs.close()

    def create_gymnasium_view(self, outer_env: VecEnv) -> VectorWrapper:
        """Return a Gymnasium vector env that steps `outer_env`, which is this adapter or a wrapper around it."""
        return _GymnasiumView(self.vector_env, outer_env)


class _GymnasiumView(VectorWrapper):
    """Gymnasium's `reset` and `step` for `evaluate`. Observations, actions and infos keep SB3's format."""

    def __init__(self, base_env: VectorEnv, outer_env: VecEnv) -> None:
        super().__init__(base_env)
        self.metadata = base_env.metadata | {"autoreset_mode": AutoresetMode.SAME_STEP}
        self._outer_env = outer_env

    def reset(self, *, seed: Any = None, options: Any = None) -> tuple[Any, Any]:
        if seed is not None:
            self._outer_env.seed(seed)
        return self._outer_env.reset(), self._outer_env.unwrapped.reset_infos

    def step(self, actions: Any) -> tuple[Any, Any, Any, Any, Any]:
        obs, rewards, dones, infos = self._outer_env.step(actions)
        truncated = np.array([info["TimeLimit.truncated"] for info in infos])
        return obs, rewards, dones & ~truncated, truncated, infos


def _is_image_stack(space: Any) -> bool:
    return isinstance(space, spaces.Box) and len(space.shape) == 4 and min(space.shape[1::2]) <= MAX_CHANNELS


def _merge_frames_into_channels(stacks: np.ndarray) -> np.ndarray:
    """Convert (..., k, H, W, C) or (..., k, C, H, W) to (..., k * C, H, W), the input layout of SB3's networks."""
    if stacks.shape[-1] <= MAX_CHANNELS:
        stacks = np.moveaxis(stacks, -1, -3)
    return stacks.reshape(*stacks.shape[:-4], -1, *stacks.shape[-2:])


def _convert_leaf(space: Any, leaf: Any) -> Any:
    return _merge_frames_into_channels(leaf) if _is_image_stack(space) else leaf


def _convert_leaf_space(space: Any) -> Any:
    if not _is_image_stack(space):
        return space
    low = _merge_frames_into_channels(space.low)
    high = _merge_frames_into_channels(space.high)
    return spaces.Box(low, high, dtype=space.dtype)


def _wrap_for_imitation(obs: Any) -> Any:
    """Wrap a sequence of Dict observations in `DictObs`, which imitation requires, if imitation is installed."""
    if isinstance(obs, dict) and importlib.util.find_spec("imitation"):
        from imitation.data.types import DictObs

        return DictObs(obs)
    return obs
