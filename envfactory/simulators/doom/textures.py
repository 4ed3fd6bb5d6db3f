"""The game's wall and floor textures, split into a training set and a validation set with no image in common."""

import functools
import re
import struct
from collections.abc import Hashable, Iterator
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from envfactory.simulators.doom.wad import Wad, decode_lump_name

VALIDATION_FRACTION = 0.25
LIGHT_LEVELS = (176, 256)
BRIGHTNESS_RANGE = (32, 170)
"""Bounds on a usable texture's mean brightest channel. Darker textures show no detail, and brighter ones are lamps."""
MIN_SIDE = 32
TILE_SIZE = 16
# A recolored image has a similarity of 0.3 to 1 with its original, and unrelated images have about 0.1.
RELATED_SIMILARITY = 0.6
DISTINCT_SIMILARITY = 0.3
_COLOR_HASHES = np.random.PCG64(0).random_raw(256)
_UNSUITABLE = re.compile(
    r"AAS|ZZZ|.*SKY|SW[12]|.*EXIT"  # placeholders, skies, switches and signs; the rest are animated
    r"|BLOD|SLADRIP|FIRE|GSTFONT|ROCKRED|[BSW]FALL|DBRAIN|NUKAGE|[FS]WATER|LAVA|BLOOD|RROCK0[5-8]|SLIME(0|1[0-2])"
)
_NEAR_DUPLICATES = re.compile(
    r"CEIL[13]_1|COMPOHSO|DEM1_[12]|FLOOR7_1|GATE4|MARBGRAY|REDWALL|SKINEDGE|SKSNAKE[34]|SKULWAL[L3]|SK_LEFT"
    r"|SLOPPY1|SPCDOOR[012]|STUCCO1|TEKGREN3|ZIMMER[358]"
)
"""Freedoom's shifted and recolored copies of training textures. They are listed because the search takes seconds."""
_TEXTURE_FIELD = re.compile(r'(?i)(texture(floor|ceiling|top|middle|bottom)\s*=\s*)"([^"]*)"')
_LIGHT_FIELD = re.compile(r"(?i)(lightlevel\s*=\s*)\d+")


@dataclass(frozen=True)
class TextureSet:
    walls: tuple[str, ...]
    flats: tuple[str, ...]
    """The textures for floors and ceilings."""
    preserved: frozenset[str]
    """The names that are never replaced: "-" (no texture), the sky, and textures with transparent pixels."""

    def randomize_map(self, map_text: str, rng: np.random.Generator) -> str:
        """Return the UDMF `map_text` with a random light level and a random replacement for each texture."""
        replacements: dict[tuple[str, str], str] = {}

        def replace_texture(match: re.Match[str]) -> str:
            name = match[3].upper()
            surface = match[2].lower()
            if surface not in ("floor", "ceiling"):
                surface = "wall"
            key = name, surface
            if key not in replacements:
                candidates = self.walls if surface == "wall" else self.flats
                replacements[key] = name if name in self.preserved else candidates[rng.integers(len(candidates))]
            return f'{match[1]}"{replacements[key]}"'

        light_level = rng.integers(*LIGHT_LEVELS)
        map_text = _LIGHT_FIELD.sub(rf"\g<1>{light_level}", map_text)
        return _TEXTURE_FIELD.sub(replace_texture, map_text)


@dataclass
class Texture:
    name: str
    is_wall: bool
    patches: list[str]
    """The lumps that it is composed of."""
    pixels: np.ndarray
    """Palette indices, and -1 for transparent pixels."""

    def iter_fingerprints(self) -> Iterator[Hashable]:
        """Yield the texture's fingerprints. Textures that share one count as the same image."""
        yield from self.patches
        yield "family", self.is_wall, re.sub(r"(?<=\D)\d+$", "", self.name)
        yield (np.bincount(self.pixels.ravel()) / self.pixels.size).tobytes()  # Invariant to shifts and flips.
        yield from self.hash_tiles(TILE_SIZE).tolist()

    def hash_tiles(self, stride: int) -> np.ndarray:
        """Return a hash of the colors in each square of TILE_SIZE pixels, with `stride` pixels between squares."""
        sums = np.zeros(np.add(self.pixels.shape, 1), np.uint64)
        sums[1:, 1:] = _COLOR_HASHES.take(self.pixels).cumsum(0).cumsum(1)
        strips = sums[TILE_SIZE::stride] - sums[:-TILE_SIZE:stride]
        return (strips[:, TILE_SIZE::stride] - strips[:, :-TILE_SIZE:stride]).ravel()


@functools.cache
def split_textures(game_wad: Path) -> tuple[TextureSet, TextureSet]:
    """Return the training set and the validation set, which depend only on `game_wad`."""
    wad = Wad(game_wad)
    brightness = np.frombuffer(wad.read(wad.names.index("PLAYPAL")), np.uint8, 768).reshape(256, 3).max(1)
    textures = read_textures(wad)
    preserved = frozenset({"-", "F_SKY1"} | {texture.name for texture in textures if texture.pixels.min() < 0})
    usable = [
        texture
        for texture in textures
        if texture.name not in preserved
        and not _UNSUITABLE.match(texture.name)
        and min(texture.pixels.shape) >= MIN_SIDE
        and BRIGHTNESS_RANGE[0] <= brightness[texture.pixels].mean() <= BRIGHTNESS_RANGE[1]
    ]
    corners = np.array([brightness[np.tile(texture.pixels[:64, :64], (2, 2))[:64, :64]] for texture in usable], float)
    spectra = np.sqrt(abs(np.fft.rfft2(corners)))[:, 1:, 1:]  # Invariant to shifts.
    similarity = np.maximum(_compute_similarity(corners[:, :MIN_SIDE, :MIN_SIDE]), _compute_similarity(spectra))
    training_indices, candidate_indices = _assign_groups(usable, _group_related(usable, similarity))
    training = [usable[index] for index in training_indices]
    # A crop of a training image can have any offset. If it is two tiles wide, it contains one of that image's tiles.
    training_tiles = {tile for texture in training for tile in texture.hash_tiles(TILE_SIZE).tolist()}
    validation = [
        usable[index]
        for index in candidate_indices
        if similarity[index, training_indices].max(initial=0) < DISTINCT_SIMILARITY
        and training_tiles.isdisjoint(usable[index].hash_tiles(1).tolist())
        and not _NEAR_DUPLICATES.fullmatch(usable[index].name)
    ]
    return _make_texture_set(training, preserved), _make_texture_set(validation, preserved)


def _assign_groups(textures: list[Texture], groups: list[list[int]]) -> tuple[list[int], list[int]]:
    """Return the training and validation indices. Walls and flats each have at most VALIDATION_FRACTION held out."""
    training_indices: list[int] = []
    validation_indices: list[int] = []
    for group in sorted(groups, key=len, reverse=True):
        is_wall = textures[group[0]].is_wall
        training_count = sum(textures[index].is_wall == is_wall for index in training_indices)
        validation_count = sum(textures[index].is_wall == is_wall for index in validation_indices) + len(group)
        if validation_count <= VALIDATION_FRACTION * (training_count + validation_count):
            validation_indices.extend(group)
        else:
            training_indices.extend(group)
    return training_indices, validation_indices


def read_textures(wad: Wad) -> list[Texture]:
    """Return the wall textures, composed from their patches, and then the flats."""
    lump_indices = {name: index for index, name in enumerate(wad.names)}
    patch_names = [decode_lump_name(name) for (name,) in struct.iter_unpack("8s", wad.read(lump_indices["PNAMES"])[4:])]
    read_patch = functools.cache(lambda name: _decode_patch(wad.read(lump_indices[name])))
    textures = []
    for table in (wad.read(lump_indices[name]) for name in ("TEXTURE1", "TEXTURE2") if name in lump_indices):
        for offset in struct.unpack_from(f"<{int.from_bytes(table[:4], 'little')}I", table, 4):
            name, width, height, patch_count = struct.unpack_from("<8s4xhh4xh", table, offset)
            texture = Texture(decode_lump_name(name), True, [], np.full((height, width), -1, np.int16))
            for x, y, patch_index in struct.iter_unpack("<hhh4x", table[offset + 22 : offset + 22 + 10 * patch_count]):
                texture.patches.append(patch_names[patch_index])
                _paste_patch(texture.pixels, read_patch(patch_names[patch_index]), x, y)
            textures.append(texture)
    for index in range(lump_indices["F_START"], lump_indices["F_END"]):
        data = wad.read(index)
        if len(data) == 64 * 64:
            pixels = np.frombuffer(data, np.uint8).reshape(64, 64).astype(np.int16)
            textures.append(Texture(wad.names[index], False, [], pixels))
    return textures


def _decode_patch(data: bytes) -> np.ndarray:
    """Decode a patch, whose columns are runs of opaque pixels: first row, length, padding, pixels, padding."""
    width, height = struct.unpack_from("<hh", data)
    columns = np.full((width, height + 512), -1, np.int16)
    values = np.frombuffer(data, np.uint8)
    for x, offset in enumerate(struct.unpack_from(f"<{width}I", data, 8)):
        while data[offset] != 255:
            top = data[offset]
            length = data[offset + 1]
            columns[x, top : top + length] = values[offset + 3 : offset + 3 + length]
            offset += length + 4
    return columns[:, :height].T


def _paste_patch(canvas: np.ndarray, patch: np.ndarray, x: int, y: int) -> None:
    target = canvas[max(y, 0) :, max(x, 0) :]
    source = patch[max(-y, 0) :, max(-x, 0) :]
    overlap = tuple(map(slice, map(min, target.shape, source.shape)))
    np.copyto(target[overlap], source[overlap], where=source[overlap] >= 0)


def _compute_similarity(images: np.ndarray) -> np.ndarray:
    """Return the pairwise correlation of the images' high-frequency detail, which recoloring preserves."""
    details = np.diff(np.diff(images, axis=1), axis=2).reshape(len(images), -1)
    details /= np.linalg.norm(details, axis=1, keepdims=True).clip(1)
    return abs(details @ details.T)


def _group_related(textures: list[Texture], similarity: np.ndarray) -> list[list[int]]:
    """Return the groups of texture indices that are connected by common fingerprints or high similarity."""
    parents = list(range(len(textures)))

    def find_root(index: int) -> int:
        while parents[index] != index:
            index = parents[index]
        return index

    first_index_by_fingerprint: dict[Hashable, int] = {}
    for index, texture in enumerate(textures):
        recolored = np.flatnonzero(similarity[index] > RELATED_SIMILARITY).tolist()
        duplicates = {first_index_by_fingerprint.setdefault(key, index) for key in texture.iter_fingerprints()}
        for other in duplicates.union(recolored):
            parents[find_root(other)] = find_root(index)
    groups: dict[int, list[int]] = {}
    for index in range(len(textures)):
        groups.setdefault(find_root(index), []).append(index)
    return list(groups.values())


def _make_texture_set(textures: list[Texture], preserved: frozenset[str]) -> TextureSet:
    walls = sorted(texture.name for texture in textures if texture.is_wall)
    flats = sorted(texture.name for texture in textures if not texture.is_wall)
    return TextureSet(tuple(walls), tuple(flats), preserved)
