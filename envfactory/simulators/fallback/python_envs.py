"""The Python envs that replace some rows of a batch, and the merging of their results with the other rows'."""

import contextlib
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np
from gymnasium import Space

from envfactory.config.options import Options
from envfactory.core.batch import Step
from envfactory.core.errors import RowError
from envfactory.core.sensors import Sensor
from envfactory.simulator import Simulator
from envfactory.single_env.env_batch import EnvBatch
from envfactory.utils import trees
from envfactory.utils.infos import Info


class PythonEnv:
    """One Python env, and a batch of only that env, for its sensors, frames and attributes."""

    def __init__(self, simulator: Simulator, rank: int) -> None:
        env = simulator.make_env(rank)
        self.env = env
        self.batch = EnvBatch(lambda _: env, range(rank, rank + 1), [rank], simulator.options)
        self.saver = self.batch.state_savers[0]
        self.sensors: list[Sensor] = []
        self._has_reset = False

    def reset_once(self) -> None:
        if not self._has_reset:
            self.env.reset(seed=0)
            self._has_reset = True


class UnbatchedRows:
    """Resets, steps and observes the rows that are Python envs. `rows` are always indices into the whole batch."""

    def __init__(self, observation_space: Space, row_count: int, options: Options) -> None:
        self.envs: dict[int, PythonEnv] = {}
        self.mask = np.zeros(row_count, bool)
        self._options = options
        self._batch: EnvBatch | None = None
        """The batch of all `envs`. It is rebuilt after one is added."""
        self._observations = trees.allocate_tree(observation_space, row_count)
        self._has_observation = np.zeros(row_count, bool)

    def add_env(self, row: int, env: PythonEnv) -> None:
        self.envs[row] = env
        self.mask[row] = True
        self._batch = None

    def reset(self, rows: np.ndarray, seeds: Sequence[int | None], options: Any) -> Info:
        with self._select_rows(rows) as (batch, indices):
            start = batch.reset(indices, seeds, options)
        self._store_observations(rows, start.obs)
        return start.info

    def advance(self, rows: np.ndarray, actions: np.ndarray) -> Step:
        with self._select_rows(rows) as (batch, indices):
            step = batch.advance(indices, actions)
        self._store_observations(rows, step.obs)
        return step

    def apply(self, rows: np.ndarray, function: Callable[[Any], Any]) -> list[Any]:
        with self._select_rows(rows) as (batch, indices):
            return batch.apply(indices, function)

    def overwrite_observations(self, rows: np.ndarray, observations: np.ndarray) -> None:
        """Replace the entries of `observations`, which has one for each of `rows`, that belong to Python envs."""
        is_stored = self._has_observation[rows]
        if trees.any_true(is_stored):
            observations[is_stored] = self._observations[rows[is_stored]]
        is_missing = self.mask[rows] & ~is_stored
        if trees.any_true(is_missing):
            with self._select_rows(rows[is_missing]) as (batch, indices):
                observations[is_missing] = batch.observe(indices)

    def _store_observations(self, rows: np.ndarray, observations: np.ndarray | None) -> None:
        self._has_observation[rows] = observations is not None
        if observations is not None:
            self._observations[rows] = observations

    @contextlib.contextmanager
    def _select_rows(self, rows: np.ndarray) -> Iterator[tuple[EnvBatch, np.ndarray]]:
        """Yield the batch of all Python envs, and the indices of `rows` in it."""
        unbatched_rows = np.flatnonzero(self.mask)
        if self._batch is None:
            envs = [self.envs[row].env for row in unbatched_rows.tolist()]
            no_seeds: Any = [None] * len(envs)
            self._batch = EnvBatch(envs.__getitem__, range(len(envs)), no_seeds, self._options)
        try:
            yield self._batch, unbatched_rows.searchsorted(rows)
        except RowError as error:
            raise RowError(unbatched_rows[error.row]) from error.__cause__


def merge_steps(is_unbatched: np.ndarray, unbatched: Step, batched: Step) -> Step:
    """Interleave the results of the rows where `is_unbatched` is True with those of the others."""
    return Step(
        None,
        merge_arrays(is_unbatched, unbatched.reward, batched.reward),
        merge_arrays(is_unbatched, unbatched.terminated, batched.terminated),
        merge_arrays(is_unbatched, unbatched.truncated, batched.truncated),
        merge_infos(is_unbatched, unbatched.info, batched.info),
    )


def merge_infos(is_unbatched: np.ndarray, unbatched: Any, batched: Any) -> Info:
    """Interleave infos. The result is a dict of arrays if all rows have the same keys, and otherwise a list."""
    infos = trees.unstack_tree(unbatched, int(is_unbatched.sum())) if isinstance(unbatched, dict) else unbatched
    if all(info.keys() == batched.keys() for info in infos):
        columns = {key: np.array([info[key] for info in infos]) for key in batched}
        return {key: merge_arrays(is_unbatched, columns[key], batched[key]) for key in batched}
    batched_infos = trees.unstack_tree(batched, len(is_unbatched) - len(infos))
    return merge_arrays(is_unbatched, trees.make_object_array(infos), trees.make_object_array(batched_infos)).tolist()


def merge_arrays(is_unbatched: np.ndarray, unbatched: np.ndarray, batched: np.ndarray) -> np.ndarray:
    """Interleave the arrays along their first axis."""
    values = np.empty((len(is_unbatched), *batched.shape[1:]), np.result_type(unbatched, batched))
    values[is_unbatched] = unbatched
    values[~is_unbatched] = batched
    return values
