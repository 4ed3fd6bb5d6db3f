"""Generates Gibson scenes for the tests and scripts/smoke.py."""

import itertools
from pathlib import Path

BOX_FACES = [(0, 1, 3, 2), (4, 6, 7, 5), (0, 4, 5, 1), (2, 3, 7, 6), (0, 2, 6, 4), (1, 5, 7, 3)]


def make_room(directory, length=8, width=6):
    """Write an empty room, 2.5 m high, with one corner of its floor at the origin."""
    directory = Path(directory)
    directory.mkdir(parents=True)
    corners = list(itertools.product((0, length), (0, width), (0, 2.5)))
    faces = "".join(f"f {a + 1} {b + 1} {c + 1}\nf {a + 1} {c + 1} {d + 1}\n" for a, d, c, b in BOX_FACES)
    (directory / "mesh_z_up.obj").write_text("".join(f"v {x} {y} {z}\n" for x, y, z in corners) + faces)
    (directory / "mesh.obj").write_text("".join(f"v {x} {z} {-y}\n" for x, y, z in corners) + faces)
    return directory


def make_settings(directory):
    """Write a room, and return `env_specific_kwargs` with a start and a goal in it."""
    return {"scenes": make_room(directory), "gibson_config": {"initial_pos": [2, 2, 0.2], "target_pos": [6, 4, 0.2]}}
