"""Parses Habitat's episodes files without Habitat, so that each error names its file."""

import collections
import functools
import gzip
import json
import math
import re
import struct
import zlib
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

from envfactory.core.errors import OptionError
from envfactory.simulators.navigation.scenes import check_file

_GZIP_MAGIC = b"\x1f\x8b"


class Episode(NamedTuple):
    """One episode, in Habitat's coordinates, where y is up."""

    episode_id: str
    scene_id: str
    start_position: list[float]
    start_rotation: list[float]
    goals: list[list[float]]
    scene_dataset_config: str


class EpisodesFile(NamedTuple):
    """The contents of an episodes file."""

    episodes: list[Episode]
    content_scenes_path: str
    """The path template of the per-scene episodes files."""


@dataclass(frozen=True)
class Scene:
    name: str
    scene_ids_by_file: dict[Path, str | None] = field(compare=False)
    """The files with this scene's episodes, and its `scene_id` in each. The value is None for a per-scene file."""
    scenes_directory: Path = field(compare=False)

    def get_file_size(self) -> int:
        """Return the total size in bytes of the per-scene episodes files."""
        return sum(file.stat().st_size for file, scene_id in self.scene_ids_by_file.items() if scene_id is None)

    def describe_files(self) -> str:
        return " or ".join(map(str, self.scene_ids_by_file))

    def load_episodes(self) -> list[Episode]:
        """Return this scene's episodes, with each `scene_id` replaced by the absolute path of a valid scene file."""
        episodes = [
            episode
            for file, scene_id in self.scene_ids_by_file.items()
            for episode in _read_episodes_file(file).episodes
            if scene_id in (None, episode.scene_id)
        ]
        if not episodes:
            raise OptionError(f"The episodes file {self.describe_files()} has no episodes.")
        scene_ids = {episode.scene_id for episode in episodes}
        paths = {scene_id: _check_scene_file(self.scenes_directory / scene_id) for scene_id in scene_ids}
        return [episode._replace(scene_id=paths[episode.scene_id]) for episode in episodes]


def get_scene_name(path: str) -> str:
    return re.sub(r"(?i)(\.basis|\.stage_config|\.scene_instance)?\.(glb|gltf|obj|ply|json)$", "", Path(path).name)


def find_scenes(episodes_file: Any, scenes_directory: Path) -> dict[str, Scene]:
    """Return a dataset's scenes by name. As in Habitat, a dataset is `episodes_file` and its per-scene files."""
    file = check_file("episodes file", episodes_file)
    contents = _read_episodes_file(file)
    scene_ids = sorted({episode.scene_id for episode in contents.episodes})
    name_counts = collections.Counter(map(get_scene_name, scene_ids))
    files_by_name: dict[str, dict[Path, str | None]] = collections.defaultdict(dict)
    for scene_id in scene_ids:
        _check_scene_file(scenes_directory / scene_id)
        name = get_scene_name(scene_id)
        unique_name = name if name_counts[name] == 1 else scene_id
        files_by_name[unique_name][file] = scene_id
    prefix, _, suffix = contents.content_scenes_path.partition("{scene}")
    content_directory = Path(prefix.replace("{data_path}", str(file.parent)))
    for content_file in sorted(content_directory.glob("[!.]*")):
        if content_file.name.endswith(suffix) and content_file != file:
            name = content_file.name.removesuffix(suffix).removesuffix(".basis")
            files_by_name[name][check_file("episodes file", content_file)] = None
    if not files_by_name:
        raise OptionError(f"The episodes file {file} has no episodes, and there are none in {content_directory}.")
    return {name: Scene(name, files, scenes_directory) for name, files in files_by_name.items()}


def _check_scene_file(path: Path) -> str:
    """Return `path` as a string, after checking that the file exists and that a .glb file is not truncated."""
    with check_file("scene", path).open("rb") as file:
        header = file.read(12).ljust(12, b"\xff")
    if path.suffix.lower() == ".glb":
        magic, _, length = struct.unpack("<4sII", header)
        if magic != b"glTF" or length > path.stat().st_size:
            raise OptionError(f"The scene {path} is not a complete binary glTF file.")
    return str(path)


def _read_episodes_file(file: Path) -> EpisodesFile:
    status = file.stat()
    return _parse_episodes_file(file, status.st_mtime_ns, status.st_size)


@functools.lru_cache(maxsize=1)
def _parse_episodes_file(file: Path, *cache_key: int) -> EpisodesFile:
    try:
        content = file.read_bytes()
        fields = json.loads(gzip.decompress(content) if content.startswith(_GZIP_MAGIC) else content)
        entries = list(fields["episodes"])
    except (OSError, EOFError, zlib.error, ValueError, KeyError, TypeError) as error:
        raise OptionError(
            f"The episodes file {file} is not JSON, gzipped or plain, with a list `episodes` "
            f"({type(error).__name__}: {error})."
        ) from error
    episodes = []
    for index, entry in enumerate(entries):
        try:
            episodes.append(_parse_episode(entry))
        except KeyError as error:
            raise OptionError(f"In {file}, the episode at index {index} lacks {error}.") from error
        except (TypeError, ValueError, AttributeError) as error:
            raise OptionError(f"In {file}, the episode at index {index} is malformed: {error}.") from error
    template = fields.get("content_scenes_path", "{data_path}/content/{scene}.json.gz")
    if not isinstance(template, str) or "{scene}" not in template:
        raise OptionError(f"In {file}, content_scenes_path must be a path that contains {{scene}}, not {template!r}.")
    return EpisodesFile(episodes, template)


def _parse_episode(entry: dict[str, Any]) -> Episode:
    rotation = _parse_vector(entry, "start_rotation", 4)
    norm = math.hypot(*rotation)
    if not norm:
        raise ValueError("start_rotation is zero")
    if not entry["goals"]:
        raise ValueError("it has no goal")
    return Episode(
        str(entry["episode_id"]),
        entry["scene_id"].removeprefix("./").removeprefix("data/scene_datasets/"),
        _parse_vector(entry, "start_position", 3),
        [component / norm for component in rotation],
        [_parse_vector(goal, "position", 3) for goal in entry["goals"]],
        entry.get("scene_dataset_config") or "default",
    )


def _parse_vector(entry: dict[str, Any], key: str, length: int) -> list[float]:
    values = list(map(float, entry[key]))
    if len(values) != length or not all(map(math.isfinite, values)):
        raise ValueError(f"{key} must be {length} numbers, not {entry[key]}")
    return values
