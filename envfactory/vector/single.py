"""A single env as a plain Gymnasium env, for `call_to_run`."""

from typing import Any

import gymnasium
import numpy as np

from envfactory.utils import trees
from envfactory.utils.infos import split_vector_info
from envfactory.vector.env import FactoryVectorEnv


class SingleEnv(gymnasium.Env):
    """Wraps a vector env that has one env and autoreset disabled, and removes the batch axis."""

    def __init__(self, envs: FactoryVectorEnv) -> None:
        self._envs = envs
        self.observation_space = envs.single_observation_space
        self.action_space = envs.single_action_space
        self.metadata = {key: value for key, value in envs.metadata.items() if key != "autoreset_mode"}
        self.render_mode = envs.render_mode
        self._observation_leaves = trees.space_to_tree(self.observation_space)
        self._action_leaves = trees.space_to_tree(self.action_space)

    def reset(self, *, seed: int | None = None, options: dict[str, Any] | None = None) -> tuple[Any, dict[str, Any]]:
        super().reset(seed=seed)
        # An outer vector env resets after a lost Atari life. With a mask and no seed, the episode then continues.
        obs, info = self._envs.reset(seed=[seed], options={**(options or {}), "reset_mask": np.ones(1, bool)})
        return self._unbatch_observation(obs), split_vector_info(info, 1)[0]

    def step(self, action: Any) -> tuple[Any, float, bool, bool, dict[str, Any]]:
        actions = trees.map_leaves(lambda _, leaf_action: [leaf_action], self._action_leaves, action)
        obs, reward, terminated, truncated, info = self._envs.step(actions)
        return (
            self._unbatch_observation(obs),
            float(reward[0]),
            bool(terminated[0]),
            bool(truncated[0]),
            split_vector_info(info, 1)[0],
        )

    def _unbatch_observation(self, obs: Any) -> Any:
        return trees.map_leaves(lambda _, rows: rows[0], self._observation_leaves, obs)

    def render(self) -> Any:
        return self._envs.render()[0] if self.render_mode else None

    def get_wrapper_attr(self, name: str) -> Any:
        return getattr(self, name) if hasattr(self, name) else self._envs.call_each(None, name, None)[0]

    def set_wrapper_attr(self, name: str, value: Any, *, force: bool = True) -> bool:
        is_settable = force or self.has_wrapper_attr(name)
        if is_settable:
            self._envs.set_attr(name, [value])
        return is_settable

    def has_wrapper_attr(self, name: str) -> bool:
        try:
            self.get_wrapper_attr(name)
        except AttributeError:
            return False
        return True

    def close(self) -> None:
        self._envs.close()
