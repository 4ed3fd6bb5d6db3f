"""The result of a step or a reset, as the pipeline passes it to the vector env."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from envfactory.core.clips import CaptureFailure, Clip
from envfactory.utils import trees
from envfactory.utils.infos import InfoBlock
from envfactory.utils.trees import Tree

ALL_ROWS = slice(None)
NO_ROWS = np.zeros(0, np.intp)


@dataclass(slots=True)
class Transition:
    """A result after autoreset, with one entry per requested row. An optional mask is None in the common case."""

    obs: Tree
    reward: np.ndarray
    terminated: np.ndarray
    truncated: np.ndarray
    score: np.ndarray
    """The simulator's raw reward, for the logs."""
    infos: list[InfoBlock]
    ended: np.ndarray
    """The indices of the rows that are terminated or truncated."""
    episode_over: np.ndarray | None = None
    """A mask of the rows whose episode has ended, which excludes lost lives. None means no row."""
    stepped: np.ndarray | None = None
    """A mask of the rows that applied an action, rather than being reset or crashing. None means all rows."""
    final_obs: Tree = None
    """In same-step mode, the last observation for each of `ended`. `obs` then has the observation after the reset."""
    final_infos: Sequence[InfoBlock] = ()
    resumed: np.ndarray | None = None
    """After a reset: a mask of the rows whose episode continues with its next life. None means no row."""
    clips: Sequence[Clip | CaptureFailure] = ()

    @classmethod
    def make_empty(cls, row_count: int, reward_shape: tuple[int, ...] = ()) -> "Transition":
        """Return a transition for rows that apply no action. Its `obs` is None and must be assigned."""
        return cls(
            obs=None,
            reward=np.zeros((row_count, *reward_shape)),
            terminated=np.zeros(row_count, bool),
            truncated=np.zeros(row_count, bool),
            score=np.zeros((row_count, *reward_shape)),
            infos=[],
            ended=NO_ROWS,
            stepped=np.zeros(row_count, bool),
        )

    def reorder_rows(self, order: np.ndarray) -> None:
        """Move the row at `order[i]` to index i."""
        for name in ("obs", "reward", "terminated", "truncated", "score", "episode_over", "stepped"):
            values = getattr(self, name)
            if values is not None:
                setattr(self, name, trees.take_rows(values, order))
        new_indices = order.argsort()
        self.infos = [InfoBlock(new_indices[block.rows], block.info) for block in self.infos]
        self.final_infos = [InfoBlock(new_indices[block.rows], block.info) for block in self.final_infos]
        if self.final_obs is not None:
            self.final_obs = trees.take_rows(self.final_obs, new_indices[self.ended].argsort())
        self.ended = np.sort(new_indices[self.ended])
