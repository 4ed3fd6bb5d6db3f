"""The fields of a model and its data that the batch renderer reads, as Warp arrays."""

from collections.abc import Mapping
from typing import Any

import mujoco
import numpy as np

from envfactory.tasks.warp.runtime import import_warp

wp, _ = import_warp()

LENS_FIELDS = {"cam_fovy": float, "cam_sensorsize": wp.vec2, "cam_intrinsic": wp.vec4}
COLOR_FIELDS = {
    **dict.fromkeys(("geom_rgba", "site_rgba", "tendon_rgba", "mat_rgba"), wp.vec4),
    **dict.fromkeys(("geom_matid", "site_matid", "tendon_matid", "geom_group", "site_group", "tendon_group"), int),
}
SHADING_FIELDS = {
    **dict.fromkeys(("light_active", "light_castshadow", "mat_texuniform"), bool),
    **dict.fromkeys(("light_ambient", "light_diffuse", "light_specular", "light_attenuation"), wp.vec3),
    **dict.fromkeys(("light_cutoff", "light_exponent", "mat_emission", "mat_specular", "mat_shininess"), float),
    **dict.fromkeys(("light_type", "mat_texid"), int),
    "mat_texrepeat": wp.vec2,
}
MODEL_FIELDS = {
    **LENS_FIELDS,
    **COLOR_FIELDS,
    **SHADING_FIELDS,
    **dict.fromkeys(("geom_size", "site_size"), wp.vec3),
    **dict.fromkeys(("geom_dataid", "site_dataid"), int),
    **dict.fromkeys(("tendon_range", "tendon_lengthspring"), wp.vec2),
    "tendon_width": float,
}
"""The dtype of each model field that may differ between worlds."""
DATA_FIELDS = {
    **dict.fromkeys(("geom_xpos", "site_xpos", "cam_xpos", "light_xpos", "light_xdir", "flexvert_xpos"), wp.vec3),
    **dict.fromkeys(("geom_xquat", "site_xquat"), wp.quat),
    **dict.fromkeys(("ten_wrapadr", "ten_wrapnum"), int),
    "cam_xmat": wp.mat33,
    "wrap_obj": wp.vec2i,
    "wrap_xpos": wp.spatial_vector,
}
"""The dtype of each data field."""
FREE_CAMERA_FIELDS = {"free_cam_xpos": wp.vec3, "free_cam_xmat": wp.mat33}
"""The pose of the free camera, with the shape (world_count, 1)."""


def repeat_field(values: np.ndarray, dtype: Any, world_count: int, device: Any = None) -> Any:
    """Return a Warp array of `dtype` that has `values`, as MuJoCo shapes them, in each world."""
    if dtype is wp.mat33:
        values = values.reshape(-1, 3, 3)
    return wp.array(np.repeat(values[None], world_count, axis=0), dtype=dtype, device=device)


def collect_model_fields(model: mujoco.MjModel, warp_model: Any, overrides: Mapping[str, Any]) -> dict[str, Any]:
    """Return each of `MODEL_FIELDS` that `overrides` or `warp_model` has with an axis of worlds."""
    fields = {}
    for name in MODEL_FIELDS:
        array = overrides.get(name, getattr(warp_model, name, None))
        if array is not None and not (array.ndim == 1 and array.shape == getattr(model, name).shape):
            fields[name] = array
    return fields
