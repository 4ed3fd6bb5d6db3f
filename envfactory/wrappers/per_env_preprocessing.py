"""The wrapper for `preprocessing_fn` in a batch whose envs have different observation bounds."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from gymnasium import Space

from envfactory.core.batch import Step
from envfactory.core.env_spaces import merge_observation_spaces
from envfactory.core.errors import RowError
from envfactory.utils import trees
from envfactory.utils.trees import Tree
from envfactory.wrappers.base import Wrapper
from envfactory.wrappers.preprocessing import Preprocessing

_ONLY_ROW = np.zeros(1, np.intp)


class PerEnvPreprocessing(Wrapper):
    """Gives `preprocessing_fn` each env's own space. The batch's covering space would depend on the sharding."""

    def __init__(
        self,
        input_spaces: Sequence[Space],
        preprocessing_fn: Callable[[Space], Any],
        ranks: range,
        seeds: Sequence[int],
    ) -> None:
        self._wrappers = [
            Preprocessing(space, preprocessing_fn, [seed]) for space, seed in zip(input_spaces, seeds, strict=True)
        ]
        super().__init__(merge_observation_spaces(ranks, [wrapper.observation_space for wrapper in self._wrappers]))

    def before_reset(self, rows: np.ndarray, seeds: Sequence[int | None] | None) -> None:
        if seeds is not None:
            for row, seed in zip(rows.tolist(), seeds, strict=True):
                self._wrappers[row].before_reset(_ONLY_ROW, [seed])

    def on_reset(self, rows: np.ndarray, obs: Tree, new_episode: np.ndarray) -> Tree:
        return self._apply_transforms(rows, obs)

    def on_step(self, rows: np.ndarray, step: Step) -> None:
        step.obs = self._apply_transforms(rows, step.obs)

    def get_state(self, row: int) -> dict[str, Any]:
        return self._wrappers[row].get_state(0)

    def set_state(self, rows: np.ndarray, state: dict[str, Any]) -> None:
        for row in rows.tolist():
            self._wrappers[row].set_state(_ONLY_ROW, state)

    def _apply_transforms(self, rows: np.ndarray, obs: Tree) -> Tree:
        outputs = trees.allocate_tree(self.observation_space, len(rows))
        is_new_episode = np.ones(1, bool)  # `Preprocessing` ignores this argument.
        for position, row in enumerate(rows.tolist()):
            index = slice(position, position + 1)
            try:
                output = self._wrappers[row].on_reset(_ONLY_ROW, trees.take_rows(obs, index), is_new_episode)
            except RowError as error:
                raise RowError(row) from error.__cause__
            trees.put_rows(outputs, index, output)
        return outputs
