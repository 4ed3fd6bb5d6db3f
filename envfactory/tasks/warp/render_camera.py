"""One camera at one image size, as MuJoCo Warp's ray tracer draws it."""

import copy
from collections.abc import Collection
from typing import Any

import mujoco

from envfactory.core.errors import OptionError
from envfactory.tasks.cameras import FREE_CAMERA
from envfactory.tasks.warp import render_kernels as kernels
from envfactory.tasks.warp.render_fields import LENS_FIELDS, repeat_field
from envfactory.tasks.warp.render_scene import Scene
from envfactory.tasks.warp.runtime import import_warp

wp, mujoco_warp = import_warp()

_LENS_MODEL_XML = '<mujoco><worldbody><camera/><geom size="1"/></worldbody></mujoco>'
_CAMERA_CONTEXT_FIELDS = (
    *("nrender", "cam_res", "cam_id_map", "total_rays", "ray", "ray_offset", "use_precomputed_rays", "use_shadows"),
    *("render_rgb", "render_depth", "render_seg", "any_rgb", "any_depth", "any_seg", "has_orthographic_camera"),
    *("rgb_adr", "depth_adr", "seg_adr", "rgb_data", "depth_data", "seg_data"),
)
"""The fields of a render context that depend on its cameras, and not on its scene."""


class Lens:
    """The projection of a camera of the model, or of the free camera, onto an image of `size`.

    Attributes:
        is_per_world: Whether the projection may differ between worlds. Otherwise the rays are computed only once.
        model: A model whose only camera has this projection.
        fields: The camera's fields in the ray tracer's `Model`.
        frustum: The bounds of the rays' directions, as `fit_lens` computes them.
    """

    def __init__(
        self, scene: Scene, model: mujoco.MjModel, camera_id: int, size: tuple[int, int], is_orthographic: bool
    ):
        self.size = size
        self.model = mujoco.MjModel.from_xml_string(_LENS_MODEL_XML)
        self.is_per_world = camera_id != FREE_CAMERA and not scene.per_world_fields.isdisjoint(LENS_FIELDS)
        if camera_id == FREE_CAMERA:
            self.model.cam_fovy = model.vis.global_.fovy
            self.model.cam_projection = int(mujoco.mjtProjection.mjPROJ_ORTHOGRAPHIC) if is_orthographic else 0
            source = {name: repeat_field(getattr(self.model, name), dtype, 1) for name, dtype in LENS_FIELDS.items()}
        else:
            _check_no_distortion(model, camera_id)
            self.model.cam_projection = model.cam_projection[camera_id]
            source = {name: scene.fields[name][:, camera_id : camera_id + 1] for name in LENS_FIELDS}
        self._source = source
        row_count = scene.world_count if self.is_per_world else 1
        self.fields = {
            "cam_projection": wp.array(self.model.cam_projection, dtype=int),
            "cam_distortion": None,
            "cam_fovy": source["cam_fovy"],
            "cam_sensorsize": wp.zeros((row_count, 1), dtype=wp.vec2),
            "cam_intrinsic": wp.zeros((row_count, 1), dtype=wp.vec4),
        }
        self.frustum = wp.zeros(row_count, dtype=wp.vec4)
        self._is_orthographic = bool(self.model.cam_projection[0] == mujoco.mjtProjection.mjPROJ_ORTHOGRAPHIC)
        self.update()
        for name in LENS_FIELDS:
            setattr(self.model, name, self.fields[name].numpy()[0])

    def update(self) -> None:
        """Read the current values of the camera's fields."""
        height, width = self.size
        inputs = [*self._source.values(), width / height, self._is_orthographic]
        outputs = [self.fields["cam_sensorsize"], self.fields["cam_intrinsic"], self.frustum]
        wp.launch(kernels.fit_lens, len(self.frustum), inputs, outputs)


class TracingPass:
    """One launch of the ray tracer.

    Args:
        scene: The shapes.
        lens: The projection.
        pose: The camera's `cam_xpos` and `cam_xmat`, each of shape (world_count, 1).
        rgba: The color of each shape. Rays pass through those whose alpha is 0.
        sensor_types: The buffers to fill.
        has_shadows: Whether to trace shadow rays.

    Attributes:
        context: Has the results in `rgb_data`, `depth_data` and `seg_data`.
    """

    def __init__(
        self,
        scene: Scene,
        lens: Lens,
        pose: tuple[Any, Any],
        rgba: Any,
        sensor_types: Collection[str],
        has_shadows: bool,
    ) -> None:
        height, width = lens.size
        camera_context = mujoco_warp.create_render_context(
            lens.model,
            scene.world_count,
            cam_res=(width, height),
            render_rgb="rgb" in sensor_types,
            render_depth="depth" in sensor_types,
            render_seg="segmentation" in sensor_types,
            use_shadows=has_shadows and "rgb" in sensor_types,
            use_precomputed_rays=not lens.is_per_world,
        )
        self.context = copy.copy(scene.context)
        for name in _CAMERA_CONTEXT_FIELDS:
            setattr(self.context, name, getattr(camera_context, name))
        self._model = scene.make_model(geom_rgba=rgba, **lens.fields)
        self._data = scene.make_data(cam_xpos=pose[0], cam_xmat=pose[1])

    def trace_rays(self, world_count: int) -> None:
        """Draw the first `world_count` worlds."""
        self._data.nworld = world_count
        mujoco_warp.render(self._model, self._data, self.context)


def _check_no_distortion(model: mujoco.MjModel, camera_id: int) -> None:
    if model.cam_projection[camera_id] == mujoco.mjtProjection.mjPROJ_FISHEYE or model.cam_distortion[camera_id].any():
        raise OptionError(
            f"Camera {model.camera(camera_id).name or camera_id!r} has a fisheye projection or lens distortion, and "
            "'renderer': 'warp' draws only perspective and orthographic cameras without distortion."
        )
