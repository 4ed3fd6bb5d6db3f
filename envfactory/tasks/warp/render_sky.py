"""The model's skybox, filtered for an image size.

The ray tracer can draw a skybox, but that takes a third of its time on the CPU, and it has no mipmaps: the stars of
dm_control's sky would flicker.
"""

from typing import Any

import mujoco
import numpy as np

from envfactory.tasks.warp.runtime import import_warp

wp, _ = import_warp()

_FACE_COUNT = 6
_MAX_FACE_WIDTH = 512
_TEXELS_PER_IMAGE_ROW = 2.4
"""This gives one texel per pixel at MuJoCo's default `fovy` of 45 degrees."""


class Skybox:
    """The first skybox texture of `model`. Without one, the sky is black."""

    def __init__(self, model: mujoco.MjModel) -> None:
        self._faces = _read_faces(model)
        self._cube_maps: dict[int, Any] = {}

    def get_cube_map(self, image_height: int) -> Any:
        """Return a Warp array of shape (6, width, width) with colors as the ray tracer packs them."""
        if self._faces is None:
            return wp.zeros((_FACE_COUNT, 1, 1), dtype=wp.uint32)
        width = min(_MAX_FACE_WIDTH, round(_TEXELS_PER_IMAGE_ROW * image_height))
        if width not in self._cube_maps:
            red, green, blue = _resample_faces(self._faces, width).astype(np.uint32)
            self._cube_maps[width] = wp.array(red << 16 | green << 8 | blue, dtype=wp.uint32)
        return self._cube_maps[width]


def _read_faces(model: mujoco.MjModel) -> np.ndarray | None:
    """Return the texels with the shape (3, 6, width, width), or None if the model has no skybox."""
    texture_ids = np.flatnonzero(model.tex_type == mujoco.mjtTexture.mjTEXTURE_SKYBOX)
    if not len(texture_ids):
        return None
    index = texture_ids[0]
    if model.tex_adr[index] < 0:  # The model only refers to the file.
        texels = mujoco.mj_loadTexture(model, index)[0]
    else:
        shape = (model.tex_height[index], model.tex_width[index], model.tex_nchannel[index])
        texels = model.tex_data[model.tex_adr[index] :][: np.prod(shape)].reshape(shape)
    width = texels.shape[1]
    faces = np.moveaxis(texels[..., :3], 2, 0).reshape(-1, len(texels) // width, width, width)
    return np.broadcast_to(faces, (3, _FACE_COUNT, width, width))  # A square texture is the same on each face.


def _resample_faces(faces: np.ndarray, width: int) -> np.ndarray:
    """Apply a tent filter. Its weights are integers, so that the result does not depend on the order of the sums."""
    source_width = faces.shape[-1]
    scale = source_width / width
    distances = np.abs((np.arange(width)[:, None] + 0.5) * scale - (np.arange(source_width) + 0.5))
    weights = np.round(256 * np.maximum(0, 1 - distances / max(1, scale)))
    totals = weights.sum(axis=1)
    sums = np.array([[weights @ face @ weights.T for face in channel] for channel in faces])
    return np.round(sums / np.outer(totals, totals))
