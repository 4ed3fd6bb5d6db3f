"""Indoor's scenes: finds mesh files, and loads or generates meshes with z up."""

import gc
import io
import itertools
import logging
import os
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np
import trimesh
from PIL import Image

from envfactory.core.errors import OptionError
from envfactory.simulators.navigation.indoor.floor_plans import generate_floor_plan
from envfactory.simulators.navigation.scenes import check_file

GIBSON_MESH_NAME = "mesh_z_up.obj"
MESH_SUFFIXES = (".glb", ".gltf", ".obj", ".ply", ".stl")
MAX_EXTENT = 300.0
MAX_ROOM_HEIGHT = 4.5

# A mesh has reference cycles, so only a full garbage collection frees it. Python schedules those by object count and
# not by size, and would keep hundreds of old scenes. A collection costs a third as much as generating a floor plan.
_should_collect_garbage = itertools.cycle([False] * 9 + [True])


@dataclass(frozen=True)
class GeneratedScene:
    """A floor plan that is generated from `index` and `held_out`."""

    index: int
    held_out: bool
    file_size = 1_000_000
    """Nominal: reading a file of this size takes as long as generating a floor plan."""

    @property
    def name(self) -> str:
        split = "val" if self.held_out else "train"
        return f"{split}-{self.index}"

    def __str__(self) -> str:
        return self.name

    def load_meshes(self) -> list[trimesh.Trimesh]:
        if next(_should_collect_garbage):
            gc.collect()
        return generate_floor_plan(np.random.default_rng([self.index, self.held_out]))


@dataclass(frozen=True)
class SceneFile:
    """A scene in a mesh file."""

    path: Path = field(compare=False)
    resolved_path: str
    """`path` with symbolic links resolved, so that all links to one file compare equal."""
    up_axis: str | None
    needs_textures: bool

    @property
    def name(self) -> str:
        return self.path.parent.name if self.path.name == GIBSON_MESH_NAME else self.path.stem

    @property
    def file_size(self) -> int:
        return self.path.stat().st_size

    def __str__(self) -> str:
        return str(self.path)

    def load_meshes(self) -> list[trimesh.Trimesh]:
        """Return one mesh per material, with z up."""
        gc.collect()  # The previous scene may be a large scan, so it is freed now.
        resolver = _AssetResolver(self.path)
        try:
            geometries = trimesh.load(self.path, force="scene", process=False, resolver=resolver).dump()
        except Exception as error:  # Each format's reader raises different exception types.
            raise OptionError(f"The scene {self} cannot be read as a mesh ({error!r}).") from error
        meshes = [geometry for geometry in geometries if isinstance(geometry, trimesh.Trimesh) and len(geometry.faces)]
        if not meshes:
            raise OptionError(f"The scene {self} has no triangles.")
        if resolver.unreadable_names:
            self._report_unreadable_asset(resolver.unreadable_names[0], meshes)
        self._check_extents(meshes)
        if self.up_axis in ("y", "Y"):
            for mesh in meshes:
                mesh.apply_transform(trimesh.transformations.rotation_matrix(np.pi / 2, [1, 0, 0]))
        return meshes

    def _report_unreadable_asset(self, asset_name: str, meshes: list[trimesh.Trimesh]) -> None:
        """Raise an error if the agent would see textures, and otherwise log a warning."""
        message = f"The scene {self} references {asset_name}, which is missing or cannot be read."
        if self.needs_textures and any(getattr(mesh.visual, "uv", None) is not None for mesh in meshes):
            raise OptionError(f"{message} Put it in the mesh's directory, or remove rgb from sensors.")
        logging.getLogger("envfactory").warning(message)

    def _check_extents(self, meshes: list[trimesh.Trimesh]) -> None:
        """Reject a scene whose size suggests another unit than metres, or another up axis than z."""
        extents = np.ptp(np.concatenate([mesh.bounds for mesh in meshes]), axis=0)
        if not extents.max() <= MAX_EXTENT:  # Also rejects NaN.
            raise OptionError(f"The scene {self} is {extents.max():,.0f} units across. Scale it to metres.")
        if self.up_axis is None and extents[1] < MAX_ROOM_HEIGHT < extents[2]:
            raise OptionError(
                f"The scene {self} appears to have y up: it is {extents[2]:.1f} m along z and {extents[1]:.1f} m "
                "along y. Set up_axis='y' or 'z' in env_specific_kwargs."
            )


Scene = GeneratedScene | SceneFile


class _AssetResolver(trimesh.resolvers.FilePathResolver):
    """Loads a mesh's materials and textures, and records the unreadable ones, which trimesh silently omits."""

    def __init__(self, path: Path) -> None:
        super().__init__(path)
        self.unreadable_names: list[str] = []

    def get(self, name: str) -> Any:
        try:
            data = super().get(name)
            if Path(name).suffix.lower() in Image.registered_extensions():
                Image.open(io.BytesIO(data))
        except (OSError, ValueError):
            self.unreadable_names.append(name)
            raise
        return data


def find_scene_files(location: str, up_axis: str | None, needs_textures: bool) -> list[SceneFile]:
    """Return the scenes at `location`: a mesh file, a Gibson scene directory, or a directory that contains either."""
    path = Path(location).expanduser().absolute()
    if (path / GIBSON_MESH_NAME).exists():
        files = [path / GIBSON_MESH_NAME]
    elif path.is_dir():
        visible_entries = [entry for entry in path.iterdir() if not entry.name.startswith(".")]
        mesh_files = [entry for entry in visible_entries if entry.suffix.lower() in MESH_SUFFIXES]
        files = sorted([*mesh_files, *path.glob(f"*/{GIBSON_MESH_NAME}")])
    else:
        files = [path]
    if not files:
        raise OptionError(
            f"The directory {path} has no scene: no {', '.join(MESH_SUFFIXES)} file, and no */{GIBSON_MESH_NAME}."
        )
    return [SceneFile(check_file("scene", file), os.path.realpath(file), up_axis, needs_textures) for file in files]
