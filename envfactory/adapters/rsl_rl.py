"""The adapter to rsl_rl's `VecEnv`."""

import math
from collections.abc import Callable
from typing import Any, Self

import numpy as np
import torch
from gymnasium import spaces
from gymnasium.vector import VectorEnv
from rsl_rl.env import VecEnv
from tensordict import TensorDict

from envfactory.adapters.torch import TorchVectorEnv, to_arrays
from envfactory.adapters.wrapped import make_same_step_view
from envfactory.core.errors import OptionError
from envfactory.utils import trees
from envfactory.utils.tensors import upload_array
from envfactory.utils.trees import Tree
from envfactory.vector.single_agent_view import SingleAgentView

DEFAULT_GROUP = "policy"
UNLIMITED_EPISODE_LENGTH = 2**31 - 1
_LOG_NAMES = {"r": "return", "l": "length"}


class RslRlVecEnv(VecEnv):
    """The `VecEnv` that `to_rsl_rl` returns. `vector_env` is the wrapped env."""

    def __init__(self, envs: VectorEnv, device: Any) -> None:
        _check_spaces(envs)
        base_envs: Any = envs.unwrapped
        action_space: Any = envs.single_action_space
        self.vector_env = envs
        self._envs = TorchVectorEnv(envs, make_same_step_view(envs), device, torch.float32)
        self.device = self._envs.device
        self.num_envs = envs.num_envs
        self.num_actions = math.prod(action_space.shape)
        self.max_episode_length = base_envs.max_episode_steps or UNLIMITED_EPISODE_LENGTH
        self.step_dt = 1 / envs.metadata["render_fps"]
        self.cfg = {"env_id": base_envs.options.env_id, "num_envs": envs.num_envs, "seed": base_envs.seed}
        self._action_shape = (envs.num_envs, *action_space.shape)
        self._action_bounds = [
            torch.tensor(bound.ravel(), dtype=torch.float32, device=self.device)
            for bound in (action_space.low, action_space.high)
        ]
        self._logged_keys = [*_LOG_NAMES, *base_envs.logged_info_keys]
        self._obs: TensorDict | None = None
        # The lengths stay on the host, as the episode ends do, so that a step needs no further synchronization.
        self._lengths = np.zeros(envs.num_envs, np.int64)
        self._is_shortened = np.zeros(envs.num_envs, bool)

    @property
    def unwrapped(self) -> Self:
        """This adapter. rsl_rl's random network distillation reads `env.unwrapped.step_dt`."""
        return self

    @property
    def episode_length_buf(self) -> torch.Tensor:
        """A copy of each env's step count. Assigning higher counts makes the current episodes time out earlier."""
        return upload_array(self._lengths, self.device)

    @episode_length_buf.setter
    def episode_length_buf(self, lengths: Any) -> None:
        self.get_observations()
        new_lengths = np.broadcast_to(to_arrays(lengths), self._lengths.shape).astype(np.int64)
        self._is_shortened |= new_lengths > self._lengths
        self._lengths = new_lengths

    def reset(self, seed: int | None = None) -> TensorDict:
        """Start new episodes in all envs, and return their observations."""
        self._obs = self._build_groups(self._envs.reset(seed=seed)[0])
        self._lengths.fill(0)
        self._is_shortened.fill(False)
        return self._obs

    def get_observations(self) -> TensorDict:
        return self.reset() if self._obs is None else self._obs

    def step(self, actions: torch.Tensor) -> tuple[TensorDict, torch.Tensor, torch.Tensor, dict[str, Any]]:
        self.get_observations()
        obs, rewards, terminated, truncated, info = self._envs.step(self._convert_actions(actions))
        self._lengths += 1
        self._lengths[info["_final_obs"]] = 0
        if trees.any_true(self._is_shortened):
            self._is_shortened &= ~info["_final_obs"]
            truncated = self._truncate_shortened_episodes(obs, truncated)
        self._obs = self._build_groups(obs)
        extras = {"time_outs": truncated & ~terminated, "final_obs": self._build_groups(info["final_obs"])}
        if "episode" in info:
            extras["log"] = self._build_log(info["episode"])
        return self._obs, rewards, terminated | truncated, extras

    def _convert_actions(self, actions: Any) -> torch.Tensor:
        actions = torch.as_tensor(actions, device=self.device)
        if actions.shape != (self.num_envs, self.num_actions):
            raise ValueError(
                f"actions must have shape {(self.num_envs, self.num_actions)}, not {tuple(actions.shape)}."
            )
        return actions.clamp(*self._action_bounds).reshape(self._action_shape)

    def _truncate_shortened_episodes(self, obs: Tree, truncated: torch.Tensor) -> torch.Tensor:
        """Reset the envs whose assigned length has reached the limit, update `obs`, and return the new flags."""
        mask = self._is_shortened & (self._lengths >= self.max_episode_length)
        if not trees.any_true(mask):
            return truncated
        base_envs = self.vector_env.unwrapped
        if isinstance(base_envs, SingleAgentView):
            mask = base_envs.expand_to_whole_envs(mask)
        rows = mask.nonzero()[0]
        trees.put_rows(obs, rows, trees.take_rows(self._envs.reset(options={"reset_mask": mask})[0], rows))
        self._lengths[rows] = 0
        self._is_shortened[rows] = False
        return truncated | upload_array(mask, self.device)

    def _build_groups(self, obs: Tree) -> TensorDict:
        groups = obs if isinstance(obs, dict) else {DEFAULT_GROUP: obs}
        # rsl_rl's networks take vectors, or images with three axes.
        groups = {
            name: (group if group.ndim == 4 else group.reshape(self.num_envs, -1)).float()
            for name, group in groups.items()
        }
        return TensorDict(groups, batch_size=(self.num_envs,), device=self.device)

    def _build_log(self, episode: dict[str, np.ndarray]) -> dict[str, torch.Tensor]:
        """Return each statistic with one value per finished episode, so that rsl_rl averages over episodes."""
        log = {}
        for key in self._logged_keys:
            if key in episode and trees.any_true(episode[f"_{key}"]):
                values = episode[key][episode[f"_{key}"]].astype(np.float32)
                log[f"Episode/{_LOG_NAMES.get(key, key)}"] = upload_array(values, self.device)
        return log

    def adapt_policy(self, policy: Callable[..., Any]) -> Callable[..., Any]:
        """Convert a function of observation groups to one for `vector_env`, for `evaluate`."""
        return self._envs.adapt_policy(
            lambda obs, starts: self._convert_actions(policy(self._build_groups(obs), starts))
        )

    def close(self) -> None:
        """Close `vector_env`."""
        self.vector_env.close()


def _check_spaces(envs: VectorEnv) -> None:
    action_space = envs.single_action_space
    if not (isinstance(action_space, spaces.Box) and action_space.low.dtype.kind == "f"):
        raise OptionError(
            f"rsl_rl's policies need a Box of floats as the action space, not {action_space}. Use to_sb3, to_tianshou "
            "or to_torchrl."
        )
    space = envs.single_observation_space
    group_spaces = space.values() if isinstance(space, spaces.Dict) else [space]
    if any(isinstance(group_space, spaces.Dict | spaces.Tuple) for group_space in group_spaces):
        raise OptionError(
            f"to_rsl_rl supports an array or a Dict of arrays as the observation, not {space}. Convert it with "
            "preprocessing_fn."
        )
