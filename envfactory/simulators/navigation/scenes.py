"""Assigns scenes to ranks, schedules scene changes, and validates scene paths."""

import os
from collections.abc import Callable, Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any, TypeVar

import numpy as np

from envfactory.config.options import Options
from envfactory.core.errors import OptionError

T = TypeVar("T")
PRELOAD_BYTES = 50_000_000


def assign_scenes(
    scenes: Sequence[T], val_scenes: Sequence[T], options: Options, allow_overlap: bool = False
) -> dict[int, list[T]]:
    """Return the scenes of each rank. Unless `allow_overlap` is set, training excludes every scene in `val_scenes`."""
    unique_val_scenes = dict.fromkeys(val_scenes)
    train_scenes = [scene for scene in dict.fromkeys(scenes) if allow_overlap or scene not in unique_val_scenes]
    if options.num_train and not train_scenes:
        raise OptionError("No scene is left for training: `scenes` needs one that is not in `val_scenes`.")
    if options.num_val_processes and not unique_val_scenes:
        raise OptionError("Validation envs need separate scenes: set `val_scenes` in env_specific_kwargs.")
    train_assignments = _split_round_robin(train_scenes, options.num_train)
    val_assignments = _split_round_robin(list(unique_val_scenes), options.num_val_processes)
    return dict(zip(options.ranks, train_assignments + val_assignments, strict=True))


def _split_round_robin(scenes: list[T], env_count: int) -> list[list[T]]:
    """Return one list of scenes per env. With more envs than scenes, envs share scenes."""
    return [scenes[index::env_count] or [scenes[index % len(scenes)]] for index in range(env_count)]


def cycle_shuffled(items: Sequence[T], rng: np.random.Generator) -> Iterator[T]:
    """Yield `items` indefinitely, in a new random order on each pass."""
    while True:
        for index in rng.permutation(len(items)):
            yield items[index]


class SceneSchedule:
    """Uses each scene for `episodes_per_scene` consecutive episodes, in a new random order on each pass."""

    def __init__(self, episodes_per_scene: int) -> None:
        self._episodes_per_scene = episodes_per_scene
        self.restart()

    def restart(self) -> None:
        self._order = np.zeros(0, int)
        self._episode_count = 0

    def next_scene(self, scenes: Sequence[T], rng: np.random.Generator) -> T:
        """Return the scene of the next episode."""
        if self._episode_count == len(self._order) * self._episodes_per_scene:
            self._order = rng.permutation(len(scenes))
            self._episode_count = 0
        scene_index = self._order[self._episode_count // self._episodes_per_scene]
        self._episode_count += 1
        return scenes[scene_index]


def select_scenes_to_preload(scenes: Sequence[T], get_file_size: Callable[[T], int]) -> list[T]:
    """Return the scenes that an env reads on construction, so that an invalid file is reported before training.

    Reading all scenes would take too long, so the list ends once it exceeds `PRELOAD_BYTES`.
    """
    selected_scenes = []
    total_bytes = 0
    for scene in scenes:
        if total_bytes > PRELOAD_BYTES:
            break
        selected_scenes.append(scene)
        total_bytes += get_file_size(scene)
    return selected_scenes


def parse_name_list(setting_name: str, value: Any) -> list[str]:
    """Convert a setting that holds one name or path, or several, to a list of strings. A set is sorted."""
    is_collection = isinstance(value, Iterable) and not isinstance(value, str)
    items = list(value) if is_collection else [value]
    if not all(isinstance(item, str | os.PathLike) and item != "" for item in items):
        raise TypeError(f"{setting_name} must be a name or a path, or a list of them, not {value!r}.")
    names = [os.fspath(item) for item in items]
    return sorted(names) if isinstance(value, set | frozenset) else names


def check_file(description: str, path: Any) -> Path:
    """Return `path` as an absolute path, or raise an error that names `description` unless it is a non-empty file."""
    if not isinstance(path, str | os.PathLike):
        raise TypeError(f"The {description} must be a path, not {path!r}.")
    path = Path(path).expanduser().absolute()
    if path.is_dir():
        raise OptionError(f"The {description} {path} is a directory.")
    if not path.is_file():
        raise OptionError(f"The {description} {path} does not exist.")
    if not path.stat().st_size:
        raise OptionError(f"The {description} {path} is empty.")
    return path
