"""Reward clipping, as in DeepMind's Atari agents."""

import numpy as np
from gymnasium import Space

from envfactory.core.batch import Step
from envfactory.wrappers.base import Wrapper


class ClipReward(Wrapper):
    """Replaces the reward by its sign in the envs where `is_clipped` is True."""

    def __init__(self, observation_space: Space, is_clipped: list[bool]) -> None:
        super().__init__(observation_space)
        self._is_clipped = np.array(is_clipped)
        self._clips_all = all(is_clipped)

    def on_step(self, rows: np.ndarray, step: Step) -> None:
        signs = np.sign(step.reward)
        step.reward = signs if self._clips_all else np.where(self._is_clipped[rows], signs, step.reward)
