"""The running statistics for `gae_gamma`, with the arithmetic of Stable-Baselines3's `VecNormalize`."""

import contextlib
import json
import os
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
from gymnasium import Space, spaces
from gymnasium.wrappers.utils import RunningMeanStd

from envfactory.utils import trees
from envfactory.utils.files import write_atomically
from envfactory.utils.trees import Tree
from envfactory.vector.running_statistics import CLIP, normalize_leaf

FORMAT_VERSION = 1

Moments = tuple[np.ndarray, np.ndarray, float]
"""A mean, a variance and a sample count."""


class Normalizer:
    """The running statistics of observations and discounted returns. The two envs of `train_test` share one.

    An env that was created with `gae_gamma` has one as `envs.normalizer`. It can be copied and pickled.

    Args:
        space: The raw observation space of one env.
        is_normalized: A tree with the structure of `space`, which is true for the leaves to normalize.

    Attributes:
        frozen: While true, the statistics are used but not updated.
        returns: The `mean`, `var` and `count` of the discounted returns.
        observations: A tree with the structure of an observation. It has `mean`, `var` and `count` for each normalized
            leaf, and None for the others.
        space: The space of one normalized observation.

    Example:
        >>> from envfactory import vectorized
        >>> with vectorized("Gym_CartPole-v1", num_envs=2, gae_gamma=0.99) as envs:
        ...     obs, info = envs.reset()
        >>> envs.normalizer.observations.mean.shape
        (4,)
    """

    _is_paused = False
    """Whether only `freeze_temporarily` has set `frozen`."""

    def __init__(self, space: Space, is_normalized: Tree) -> None:
        leaf_spaces = trees.space_to_tree(space)
        self.frozen = False
        self.returns = RunningMeanStd()
        self.observations: Tree = trees.map_leaves(_create_leaf_statistics, leaf_spaces, is_normalized)
        self.space = trees.tree_to_space(trees.map_leaves(_get_normalized_space, leaf_spaces, self.observations))

    def freeze(self) -> None:
        """Stop updating the statistics. Observations and rewards are still normalized.

        Example:
            >>> from envfactory import vectorized
            >>> with vectorized("Gym_CartPole-v1", gae_gamma=0.99) as envs:
            ...     envs.normalizer.freeze()
            ...     obs, info = envs.reset()
            >>> envs.normalizer.observations.mean.tolist()
            [0.0, 0.0, 0.0, 0.0]
        """
        self.frozen = True

    def unfreeze(self) -> None:
        """Resume updating the statistics.

        Example:
            >>> from envfactory import vectorized
            >>> with vectorized("Gym_CartPole-v1", gae_gamma=0.99) as envs:
            ...     envs.normalizer.freeze()
            ...     envs.normalizer.unfreeze()
            >>> envs.normalizer.frozen
            False
        """
        self.frozen = False

    @contextlib.contextmanager
    def freeze_temporarily(self) -> Iterator[None]:
        """Freeze the statistics within a `with` block. A checkpoint from inside the block stores the previous setting.

        Yields:
            None.

        Example:
            >>> from envfactory import vectorized
            >>> with vectorized("Gym_CartPole-v1", gae_gamma=0.99) as envs, envs.normalizer.freeze_temporarily():
            ...     envs.normalizer.frozen
            True
        """
        was_frozen = self.frozen
        was_paused = self._is_paused
        self.frozen = True
        self._is_paused = was_paused or not was_frozen
        try:
            yield
        finally:
            self.frozen = was_frozen
            self._is_paused = was_paused

    def normalize(self, obs: Tree) -> Tree:
        """Normalize raw observations without updating the statistics.

        Args:
            obs: One raw observation, or a batch of them.

        Returns:
            A value with the same structure, whose normalized leaves are float32 and clipped to [-10, 10].

        Example:
            >>> import numpy as np
            >>> from envfactory import vectorized
            >>> with vectorized("Gym_CartPole-v1", gae_gamma=0.99) as envs:
            ...     envs.normalizer.normalize(np.array([0.0, 1.0, -2.0, 50.0])).tolist()
            [0.0, 1.0, -2.0, 10.0]
        """
        return trees.map_leaves(normalize_leaf, self.observations, obs)

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write the statistics to a JSON file.

        Args:
            path: The file to write. An existing file is replaced atomically.

        Raises:
            OSError: The file cannot be written.

        Example:
            >>> import tempfile
            >>> from envfactory import vectorized
            >>> with vectorized("Gym_CartPole-v1", gae_gamma=0.99) as envs, tempfile.TemporaryDirectory() as directory:
            ...     envs.normalizer.save(f"{directory}/normalizer.json")
        """
        content = {"format_version": FORMAT_VERSION, "statistics": self._serialize_statistics()}
        write_atomically(Path(path).expanduser(), json.dumps(content).encode())

    def load(self, path: str | os.PathLike[str]) -> None:
        """Replace the statistics with those in a file. After an error they are unchanged.

        Args:
            path: A file that `save` wrote.

        Raises:
            OSError: The file cannot be read.
            ValueError: The file is damaged, has a newer format, or holds statistics of other shapes.

        Example:
            >>> import tempfile
            >>> from envfactory import vectorized
            >>> with vectorized("Gym_CartPole-v1", gae_gamma=0.99) as envs, tempfile.TemporaryDirectory() as directory:
            ...     envs.normalizer.save(f"{directory}/normalizer.json")
            ...     envs.normalizer.load(f"{directory}/normalizer.json")
        """
        self._replace_statistics(_read_statistics_file(path), str(path))

    def get_state(self) -> dict[str, Any]:
        """Return the statistics and `frozen` as plain data.

        Returns:
            A JSON-serializable dict for `set_state`.

        Example:
            >>> from envfactory import vectorized
            >>> with vectorized("Gym_CartPole-v1", gae_gamma=0.99) as envs:
            ...     sorted(envs.normalizer.get_state())
            ['frozen', 'statistics']
        """
        return {"frozen": self.frozen and not self._is_paused, "statistics": self._serialize_statistics()}

    def set_state(self, state: dict[str, Any]) -> None:
        """Replace the statistics and `frozen`.

        Args:
            state: A result of `get_state`.

        Raises:
            ValueError: `state` holds invalid statistics, or statistics of other shapes.

        Example:
            >>> from envfactory import vectorized
            >>> with vectorized("Gym_CartPole-v1", gae_gamma=0.99) as envs:
            ...     state = envs.normalizer.get_state()
            ...     obs, info = envs.reset()
            ...     envs.normalizer.set_state(state)
            >>> envs.normalizer.get_state() == state
            True
        """
        moments = {name: _parse_moments(entry) for name, entry in state["statistics"].items()}
        self._replace_statistics(moments, "The state")
        self.frozen = state["frozen"]

    def _serialize_statistics(self) -> dict[str, Any]:
        return {
            name: {"mean": stats.mean.tolist(), "var": stats.var.tolist(), "count": stats.count}
            for name, stats in self._get_statistics_by_name().items()
        }

    def _replace_statistics(self, moments: dict[str, Moments], source_name: str) -> None:
        statistics = self._get_statistics_by_name()
        actual_shapes = {name: mean.shape for name, (mean, _, _) in moments.items()}
        expected_shapes = {name: stats.mean.shape for name, stats in statistics.items()}
        if actual_shapes != expected_shapes:
            raise ValueError(
                f"{source_name} holds statistics of shapes {actual_shapes}, but this env has {expected_shapes}. "
                "Create the env with the ID and options that they were saved with."
            )
        for name, stats in statistics.items():
            stats.mean, stats.var, stats.count = moments[name]

    def _get_statistics_by_name(self) -> dict[str, Any]:
        return {"returns": self.returns} | _flatten_statistics(self.observations, "obs")


def _create_leaf_statistics(space: Any, is_normalized: bool) -> RunningMeanStd | None:
    return RunningMeanStd(shape=space.shape) if is_normalized else None


def _get_normalized_space(space: Any, stats: RunningMeanStd | None) -> Space:
    return spaces.Box(-CLIP, CLIP, space.shape) if stats else space


def _read_statistics_file(path: str | os.PathLike[str]) -> dict[str, Moments]:
    try:
        content = json.loads(Path(path).expanduser().read_bytes())
        version = content["format_version"]
        if version <= FORMAT_VERSION:
            return {name: _parse_moments(entry) for name, entry in content["statistics"].items()}
    except (ValueError, KeyError, TypeError, AttributeError) as error:
        cause = f"{type(error).__name__}: {error}"
        raise ValueError(f"{path} was not written by normalizer.save, or is damaged ({cause}).") from error
    raise ValueError(f"{path} has format version {version}. Upgrade envfactory to read it.")


def _parse_moments(entry: dict[str, Any]) -> Moments:
    mean = np.array(entry["mean"], float)
    variance = np.array(entry["var"], float)
    count = float(entry["count"])
    # An infinite variance is accepted, because a stored one may have overflowed.
    is_valid = mean.shape == variance.shape and np.isfinite(mean).all() and (variance >= 0).all() and 0 < count < np.inf
    if not is_valid:
        raise ValueError("expected a finite mean, a non-negative var of the same shape, and a finite positive count")
    return mean, variance, count


def _flatten_statistics(tree: Tree, path: str) -> dict[str, Any]:
    """Return the statistics in `tree` by their paths, such as `obs['position']`."""
    if not isinstance(tree, dict | tuple):
        return {path: tree} if tree else {}
    children = tree.items() if isinstance(tree, dict) else enumerate(tree)
    statistics: dict[str, Any] = {}
    for key, child in children:
        statistics |= _flatten_statistics(child, f"{path}[{key!r}]")
    return statistics
