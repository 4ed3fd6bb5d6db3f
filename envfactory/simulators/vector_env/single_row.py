"""A Python env over a vector env with one sub-environment, which can be reset and paused by itself."""

import math
from typing import Any

import gymnasium
import numpy as np
from gymnasium.envs.registration import EnvSpec

from envfactory.simulators.vector_env.batch import VectorEnvBatch
from envfactory.utils import trees
from envfactory.utils.dtypes import make_stack_fn
from envfactory.utils.infos import Info

_ROWS = np.zeros(1, np.intp)


class SingleRowEnv(gymnasium.Env):
    """The only env of `batch`."""

    render_mode = "rgb_array"

    def __init__(self, batch: VectorEnvBatch) -> None:
        self.batch = batch
        self.observation_space = batch.observation_space
        self.action_space = batch.action_space
        self.metadata = {"render_modes": ["rgb_array"], "render_fps": 1 / batch.step_seconds}
        if batch.step_limit < math.inf:
            self.spec = EnvSpec("SingleRow", max_episode_steps=int(batch.step_limit))
        self._stack_actions = make_stack_fn(batch.action_space, "action")

    def reset(self, *, seed: int | None = None, options: dict[str, Any] | None = None) -> tuple[Any, dict[str, Any]]:
        start = self.batch.reset(_ROWS, [seed], options)
        return trees.take_rows(start.obs, 0), _get_first_info(start.info)

    def step(self, action: Any) -> tuple[Any, float, bool, bool, dict[str, Any]]:
        actions = action[None] if isinstance(action, np.ndarray) else self._stack_actions([action], None)
        step = self.batch.advance(_ROWS, actions)
        obs = trees.take_rows(step.obs, 0)
        return obs, step.reward.item(), step.terminated.item(), step.truncated.item(), _get_first_info(step.info)

    def render(self) -> Any:
        return self.batch.render(_ROWS)[0]

    def close(self) -> None:
        self.batch.close()


def _get_first_info(info: Info) -> dict[str, Any]:
    return trees.take_rows(info, 0) if isinstance(info, dict) else info[0]
