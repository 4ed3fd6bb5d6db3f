"""The wrapper between a simulator's env and the user's `wrappers`."""

import dataclasses
from typing import Any

import gymnasium
from gymnasium.envs.registration import EnvSpec

from envfactory.config.options import Options
from envfactory.utils.dtypes import check_reward


class BaseEnvMonitor(gymnasium.Wrapper):
    """Records the simulator's raw reward for the logs, and exposes `max_episode_steps` to the wrappers above it.

    An outer step or reset is a call to the outermost wrapper, and a frame is a step of the base env. A wrapper may
    skip frames. The time limit counts outer steps, so `truncated` is set on the last frame of an outer step.
    """

    unsaved_attributes = ("env",)

    def __init__(self, env: gymnasium.Env, options: Options) -> None:
        super().__init__(env)
        self._was_reset = False
        self._is_resetting = False
        self._action_repeat = options.repeat
        self._score = 0.0
        self._max_episode_steps = options.step_limit
        self._outer_step_count = 0
        self._frame_count = 0
        self._frames_per_step = 1

    @property
    def spec(self) -> EnvSpec | None:  # type: ignore[override]
        spec = self.env.spec
        if self._max_episode_steps is None:
            return spec
        return dataclasses.replace(spec or EnvSpec("Unregistered"), max_episode_steps=self._max_episode_steps)

    def reset(self, *, seed: int | None = None, options: dict[str, Any] | None = None) -> Any:
        self._was_reset = True
        if getattr(self.env, "continue_episode", False):
            # A lost life interrupts a repeated action, so round up to a whole agent step.
            self._outer_step_count += -self._outer_step_count % self._action_repeat
        else:
            self._outer_step_count = 0
        self._score = 0.0
        return self.env.reset(seed=seed, options=options)

    def step(self, action: Any) -> Any:
        obs, reward, terminated, truncated, info = self.env.step(action)
        self._score += check_reward(reward)
        self._frame_count += 1
        limit = self._max_episode_steps
        if limit and not self._is_resetting and self._outer_step_count + 1 >= limit:
            truncated = truncated or self._frame_count >= self._frames_per_step > 0
        return obs, reward, terminated, truncated, info

    def begin_outer_reset(self) -> None:
        """Suspend the time limit, which does not count the steps that wrappers take during a reset."""
        self._is_resetting = True

    def end_outer_reset(self) -> bool:
        """Resume the time limit. Return False if the wrappers have replaced or bypassed this monitor."""
        self._is_resetting = False
        self._frame_count = 0
        return self._was_reset

    def end_outer_step(self, outer_reward: float, has_ended: bool) -> float:
        """Return the simulator's reward since the previous call, or `outer_reward` if this monitor is bypassed."""
        score = self._score
        self._score = 0.0
        self._outer_step_count += 1
        if not has_ended:  # The last step of an episode may have fewer frames.
            self._frames_per_step = self._frame_count
        self._frame_count = 0
        return score if self._was_reset else outer_reward
