"""Generates the textures and the furniture of rooms. The order of random draws determines each generated scene."""

import colorsys
from typing import Any

import numpy as np
from PIL import Image

Range = tuple[float, float]
ColouredBox = tuple[Range, Range, Range, Any]
"""The ranges of a box along a wall, away from the wall and upwards, followed by its colour."""

WHITE = (250, 250, 246)
OFF_WHITE = (236, 234, 228)
BLACK = (28, 28, 32)
SKY_BLUE = (170, 215, 255)
TEXTURE_SHAPE = (64, 64)
_ROWS, _COLUMNS = np.indices(TEXTURE_SHAPE)


def sample_colour(rng: np.random.Generator, saturation: float, value: float, hues: Range = (0.06, 0.85)) -> np.ndarray:
    """Return a random RGB colour. The default `hues` exclude red, which is reserved for FindObject's cube."""
    shade = np.array([saturation, value]) * rng.uniform(0.7, 1, 2)
    return 255 * np.array(colorsys.hsv_to_rgb(rng.uniform(*hues), *shade))


def _sample_wood_colour(rng: np.random.Generator) -> np.ndarray:
    return sample_colour(rng, 0.6, 0.72, (0.065, 0.1))


def make_wall_texture(rng: np.random.Generator) -> Image.Image:
    plaster = np.ones(TEXTURE_SHAPE)
    stripes = 1 - 0.07 * (_COLUMNS // 4 % 2)
    bricks = _make_tile_pattern(rng, height=8, width=16, stagger=8, shade_std=0.04)
    pattern = [plaster, plaster, stripes, bricks][rng.integers(4)]
    noise = rng.normal(0, 0.012, pattern.shape)
    return _make_image(pattern + noise, 70 + sample_colour(rng, 0.4, 0.72))


def make_floor_texture(rng: np.random.Generator) -> Image.Image:
    style = rng.integers(4)
    if style == 0:
        tiles = _make_tile_pattern(rng, height=32, width=32, stagger=0, shade_std=0.05)
        return _make_image(tiles, sample_colour(rng, 0.12, 0.85))
    if style == 1:
        carpet = rng.normal(1, 0.06, TEXTURE_SHAPE)
        return _make_image(carpet, sample_colour(rng, 0.25, 0.65))
    planks = _make_tile_pattern(rng, height=8, width=64, stagger=24, shade_std=0.09)
    grain = rng.normal(0, 0.03, (TEXTURE_SHAPE[0], 1))
    return _make_image(planks + grain, _sample_wood_colour(rng))


def _make_tile_pattern(rng: np.random.Generator, height: int, width: int, stagger: int, shade_std: float) -> np.ndarray:
    """Return the brightness of bricks, tiles or planks, with a random shade per tile and darker joints."""
    tile_rows = _ROWS // height
    shifted_columns = (_COLUMNS + tile_rows * stagger) % TEXTURE_SHAPE[1]
    shades = rng.normal(1, shade_std, TEXTURE_SHAPE)[tile_rows, shifted_columns // width]
    is_joint = (_ROWS % height == 0) | (shifted_columns % width == 0)
    return np.where(is_joint, 0.8, shades)


def _make_image(brightness: np.ndarray, colour: np.ndarray) -> Image.Image:
    return Image.fromarray((brightness[..., None] * colour).clip(0, 255).astype(np.uint8))


def measure_footprint(boxes: list[ColouredBox]) -> tuple[float, float]:
    """Return the width along the wall and the depth away from it."""
    return max(box[0][1] for box in boxes), max(box[1][1] for box in boxes)


def make_window() -> list[ColouredBox]:
    pane_heights = ((1.02, 1.7), (1.75, 2.13))
    panes = [((x, x + 0.6), (0, 0.025), z_range, SKY_BLUE) for x in (0.07, 0.73) for z_range in pane_heights]
    return [((0, 1.4), (0, 0.02), (0.95, 2.2), WHITE), *panes]


def make_picture(rng: np.random.Generator) -> list[ColouredBox]:
    width = rng.uniform(0.5, 1)
    horizon = rng.uniform(1.5, 1.7)
    band_heights = ((1.34, horizon), (horizon, 1.86))
    canvas = [((0.04, width - 0.04), (0, 0.025), z_range, sample_colour(rng, 0.6, 1)) for z_range in band_heights]
    return [((0, width), (0, 0.02), (1.3, 1.9), _sample_wood_colour(rng) / 2), *canvas]


def sample_furniture(rng: np.random.Generator) -> list[list[ColouredBox]]:
    """Return the furniture of a bedroom, a living room, a kitchen or a study, in order of priority."""
    wood = _sample_wood_colour(rng)
    cloth = sample_colour(rng, 0.55, 0.7)
    leaves = sample_colour(rng, 0.7, 0.55, (0.25, 0.36))
    sofa = _make_sofa(cloth)
    shelves = _make_shelves(rng, wood)
    chair = [*_make_table(0.35, 0.8, 0.9, 1.35, 0.45, cloth), ((0.35, 0.8), (1.31, 1.35), (0.45, 0.9), cloth)]
    table = _make_table(0, 1.3, 0.03, 0.8, 0.75, wood) + chair
    television = [*_make_cabinet(3, 0.4, 0.45, wood), ((0.2, 1.3), (0.15, 0.2), (0.45, 1.1), BLACK)]
    counter = [*_make_cabinet(4, 0.6, 0.86, cloth), ((0, 2), (0, 0.63), (0.86, 0.9), OFF_WHITE)]
    wardrobe = _make_cabinet(2, 0.6, 2, wood)
    chest = _make_cabinet(2, 0.45, 0.8, wood)
    fridge = _make_cabinet(1, 0.6, 1.8, WHITE)
    furniture_sets = [
        [_make_bed(wood, cloth), wardrobe, chest],
        [sofa, television, shelves],
        [counter, table, fridge],
        [table, shelves, sofa],
    ]
    return [*furniture_sets[rng.integers(len(furniture_sets))], _make_plant(wood, leaves), chest]


def _make_bed(wood: np.ndarray, cloth: np.ndarray) -> list[ColouredBox]:
    return [
        ((0, 1.5), (0, 0.08), (0, 1), wood),
        ((0, 1.5), (0.08, 2), (0, 0.3), wood),
        ((0.03, 1.47), (0.08, 1.97), (0.3, 0.48), WHITE),
        ((0.01, 1.49), (0.65, 1.99), (0.3, 0.52), cloth),
        *(((x, x + 0.55), (0.15, 0.5), (0.48, 0.6), OFF_WHITE) for x in (0.12, 0.83)),
    ]


def _make_sofa(cloth: np.ndarray) -> list[ColouredBox]:
    return [
        ((0.2, 1.8), (0, 0.25), (0, 0.85), cloth),
        ((0.2, 1.8), (0.25, 0.85), (0, 0.28), cloth * 0.8),
        *(((x, x + 0.2), (0, 0.85), (0, 0.62), cloth * 0.9) for x in (0, 1.8)),
        *(((x, x + 0.77), (0.25, 0.88), (0.28, 0.45), cloth * 1.2) for x in (0.21, 1.02)),
    ]


def _make_shelves(rng: np.random.Generator, wood: np.ndarray) -> list[ColouredBox]:
    boxes: list[ColouredBox] = [
        ((0.04, 0.96), (0, 0.04), (0, 1.9), wood * 0.6),
        *(((x, x + 0.04), (0, 0.35), (0, 1.9), wood) for x in (0, 0.96)),
        *(((0.04, 0.96), (0.04, 0.35), (z, z + 0.04), wood) for z in (0.02, 0.48, 0.94, 1.4, 1.86)),
    ]
    for z in (0.52, 0.98, 1.44):
        for x in (0.08, 0.36, 0.66):
            book_width = rng.uniform(0.1, 0.25)
            book_height = rng.uniform(0.2, 0.34)
            boxes.append(((x, x + book_width), (0.04, 0.28), (z, z + book_height), sample_colour(rng, 0.6, 0.8)))
    return boxes


def _make_plant(wood: np.ndarray, leaves: np.ndarray) -> list[ColouredBox]:
    return [
        ((0.12, 0.38), (0.12, 0.38), (0, 0.35), OFF_WHITE),
        ((0.23, 0.27), (0.23, 0.27), (0.35, 0.6), wood / 2),
        *(((x, 0.5 - x), (x, 0.5 - x), (z, z + 0.22), leaves) for x, z in ((0.02, 0.6), (0.09, 0.82), (0.16, 1.04))),
    ]


def _make_table(left: float, right: float, back: float, front: float, height: float, colour: Any) -> list[ColouredBox]:
    corners = [(x, y) for x in (left, right - 0.05) for y in (back, front - 0.05)]
    legs = [((x, x + 0.05), (y, y + 0.05), (0, height - 0.05), colour * 0.8) for x, y in corners]
    return [((left, right), (back, front), (height - 0.05, height), colour), *legs]


def _make_cabinet(door_count: int, depth: float, height: float, colour: Any) -> list[ColouredBox]:
    boxes: list[ColouredBox] = [((0, door_count / 2), (0, depth - 0.03), (0, height), np.multiply(colour, 0.75))]
    for x in np.arange(door_count) / 2:
        door = ((x + 0.02, x + 0.48), (depth - 0.03, depth - 0.02), (0.06, height - 0.03), colour)
        handle = ((x + 0.4, x + 0.43), (depth - 0.02, depth), (height * 0.5, height * 0.5 + 0.12), BLACK)
        boxes += [door, handle]
    return boxes
