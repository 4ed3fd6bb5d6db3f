"""Episodes with lives, as on Atari: a lost life sets `terminated`, and the episode continues after the reset."""

from dataclasses import dataclass

import numpy as np

from envfactory.core.batch import Start, Step
from envfactory.core.batch_features import BatchFeatures
from envfactory.pipeline.resets import Resetter, merge_starts
from envfactory.utils import trees


@dataclass(slots=True)
class ResumedStart(Start):
    """A `Start` in which some envs begin their next life."""

    episode_over: np.ndarray | None = None
    """True where the last life was lost during the no-op steps at that beginning."""


class LifeTracker:
    """Tracks which envs have lost a life, and so need the batch's `resume` in place of its `reset`."""

    def __init__(self, features: BatchFeatures, resetter: Resetter, env_count: int) -> None:
        self._features = features
        self._resetter = resetter
        self.has_lives = False
        """False until the batch first reports lives, so that other simulators skip this class."""
        self.life_lost = np.zeros(env_count, bool)
        """True where the latest step lost a life and the episode continues."""

    def record_step(self, rows: np.ndarray, step: Step) -> None:
        self.has_lives = True
        self.life_lost[rows] = False if step.life_lost is None else step.life_lost & ~step.truncated

    def reset_or_resume(self, rows: np.ndarray) -> Start:
        """Start the next life, or else a new episode, in envs that are terminated or truncated."""
        if not self.has_lives or not trees.any_true(self.life_lost[rows]):
            return self._resetter.reset(rows, None, None)
        life_lost = self.life_lost[rows]
        resume_positions = life_lost.nonzero()[0]
        reset_positions = (~life_lost).nonzero()[0]
        reset_starts = []
        if len(reset_positions):
            reset_starts.append((reset_positions, self._resetter.reset(rows[reset_positions], None, None)))
        resumed = self._features.resume(rows[resume_positions])

        episode_over = np.zeros(len(rows), bool)
        episode_over[resume_positions] = resumed.new_episode
        self.life_lost[rows[episode_over]] = False
        score = np.zeros(len(rows))
        if resumed.score is not None:
            score[resume_positions] = resumed.score
        merged = merge_starts([(resume_positions, resumed), *reset_starts])
        return ResumedStart(merged.obs, merged.info, ~life_lost | episode_over, score, episode_over)
