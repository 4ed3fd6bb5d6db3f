"""Renders a MuJoCo model, for every simulator that is based on the `mujoco` package."""

import contextlib
import dataclasses
import functools
import itertools
import weakref
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import mujoco
import numpy as np

from envfactory.config.sensors import CAMERA_SENSOR_TYPES, SensorSpec
from envfactory.core.batch import Camera
from envfactory.core.clips import iterate_capture_indices
from envfactory.core.errors import OptionError
from envfactory.core.sensors import Sensor, SensorFactory
from envfactory.simulators.mujoco import gl
from envfactory.tasks.cameras import (
    CameraDefaults,
    CameraScene,
    View,
    compute_clipping_planes,
    make_image_space,
    make_mjv_camera,
)

VIDEO_SIZE = (240, 320)
VisualFlags = Mapping[int, bool]
"""The values of `mjtVisFlag`s that differ from MuJoCo's defaults."""
DM_CONTROL_FLAGS: VisualFlags = {mujoco.mjtVisFlag.mjVIS_RANGEFINDER: False}
_COLOR_ONLY_FLAGS = (mujoco.mjtRndFlag.mjRND_SKYBOX, mujoco.mjtRndFlag.mjRND_HAZE, mujoco.mjtRndFlag.mjRND_REFLECTION)
"""Disabled for depth images. The skybox is a cylinder around the camera, which would give empty space a depth."""


class Renderer:
    """Renders one view at one size, into a separate offscreen buffer."""

    def __init__(
        self,
        model: mujoco.MjModel,
        size: tuple[int, int],
        view: View,
        fast: bool,
        visual_flags: VisualFlags = DM_CONTROL_FLAGS,
    ) -> None:
        """Create a renderer of `size`, which is (height, width). `fast` disables shadows and multisampling."""
        self._model = model
        self._size = size
        height, width = size
        self.view = make_mjv_camera(model, view)
        self._options = mujoco.MjvOption()
        for flag, value in visual_flags.items():
            self._options.flags[flag] = value
        self._scene = mujoco.MjvScene(model, max(1000, 2 * (model.ngeom + model.nsite)))
        self._viewport = mujoco.MjrRect(0, 0, width, height)
        self._gl_context = gl.SharedContext.get_instance()
        with _override_framebuffer_settings(model, size, fast), self._gl_context.activate():
            self._context = mujoco.MjrContext(model, mujoco.mjtFontScale.mjFONTSCALE_50)
        self._finalizer = weakref.finalize(self, self._gl_context.free_mujoco_context, self._context)
        self._finalizer.atexit = False
        self._context.readDepthMap = mujoco.mjtDepthMap.mjDEPTH_ZEROFAR
        self._near, self.far = compute_clipping_planes(model)

    def render(self, data: mujoco.MjData, rgb: bool = True, depth: bool = False) -> tuple[Any, Any]:
        """Return the RGB image and the depth in meters along the view axis. Each is None unless requested."""
        rgb_image = np.empty((*self._size, 3), np.uint8) if rgb else None
        depth_image: Any = np.empty(self._size, np.float32) if depth else None
        for flag in _COLOR_ONLY_FLAGS:
            self._scene.flags[flag] = rgb
        mujoco.mjv_updateScene(
            self._model, data, self._options, None, self.view, mujoco.mjtCatBit.mjCAT_ALL, self._scene
        )
        with self._gl_context.activate():
            mujoco.mjr_setBuffer(mujoco.mjtFramebuffer.mjFB_OFFSCREEN, self._context)
            mujoco.mjr_render(self._viewport, self._scene, self._context)
            mujoco.mjr_readPixels(rgb_image, depth_image, self._viewport, self._context)
        if rgb_image is not None:
            rgb_image = rgb_image[::-1]
        if depth_image is not None:  # The depth buffer ranges from 1 at the near plane to 0 at the far plane.
            depth_image = depth_image[::-1, :, None]
            if self._scene.camera[0].orthographic:
                depth_image = self.far - depth_image * (self.far - self._near)
            else:
                depth_image = self.far / (1 + depth_image * (self.far / self._near - 1))
        return rgb_image, depth_image

    def render_geom_ids(self, data: mujoco.MjData) -> np.ndarray:
        """Return the ID of the geom at each pixel, or -1 where there is none."""
        for flag in (mujoco.mjtRndFlag.mjRND_SEGMENT, mujoco.mjtRndFlag.mjRND_IDCOLOR):
            self._scene.flags[flag] = True
        color_codes = self.render(data)[0].astype(np.int32) @ np.array([1, 1 << 8, 1 << 16], np.int32)
        geom_id_by_code = np.full(self._scene.ngeom + 2, -1, np.int32)
        for geom in self._scene.geoms[: self._scene.ngeom]:
            if geom.segid >= 0 and geom.objtype == mujoco.mjtObj.mjOBJ_GEOM:
                geom_id_by_code[geom.segid + 1] = geom.objid
        return geom_id_by_code.take(color_codes, mode="clip")[..., None]

    def upload_terrain(self) -> None:
        with self._gl_context.activate():
            for field_id in range(self._model.nhfield):
                mujoco.mjr_uploadHField(self._model, self._context, field_id)

    def close(self) -> None:
        self._finalizer()


@contextlib.contextmanager
def _override_framebuffer_settings(model: mujoco.MjModel, size: tuple[int, int], fast: bool) -> Iterator[None]:
    """Temporarily set the fields of `model.vis` that an `MjrContext` reads once, at its creation."""
    buffer = model.vis.global_
    quality = model.vis.quality
    original_values = (buffer.offheight, buffer.offwidth, quality.shadowsize, quality.offsamples)
    try:
        buffer.offheight, buffer.offwidth = size
        if fast:
            quality.shadowsize = 0
            quality.offsamples = 0
        yield
    finally:
        buffer.offheight, buffer.offwidth, quality.shadowsize, quality.offsamples = original_values


class CameraSet:
    """The image sensors and the video camera of one env."""

    def __init__(
        self,
        model: mujoco.MjModel,
        data: mujoco.MjData,
        size: tuple[int, int],
        view: View,
        visual_flags: VisualFlags = DM_CONTROL_FLAGS,
        before_render: Callable[[], None] = lambda: None,
    ) -> None:
        """Set the default `size` and `view`. If the env can replace its model, `before_render` calls `set_model`."""
        self._model = model
        self._data = data
        self._defaults = CameraDefaults(size, view)
        self._visual_flags = visual_flags
        self._before_render = before_render
        self._renderers: dict[tuple[str, SensorSpec], Renderer] = {}
        self.sensors: dict[str, SensorFactory] = {
            name: functools.partial(self._open_sensor, name) for name in CAMERA_SENSOR_TYPES
        }

    def set_model(self, model: mujoco.MjModel, data: mujoco.MjData) -> None:
        """Render `model` and `data` from now on."""
        if model is not self._model:
            self.close()
        self._model = model
        self._data = data

    def set_views(self, default_view: View, free_view: View) -> None:
        """Set the view of sensors that name no camera, and of those that name camera -1."""
        self._defaults = dataclasses.replace(self._defaults, view=default_view, free_view=free_view)
        for (_, spec), renderer in self._renderers.items():
            renderer.view = make_mjv_camera(self._model, self._defaults.get_view(spec))

    def get_defaults(self) -> CameraDefaults:
        """Return the size and the views of sensors that do not set them."""
        self._before_render()
        return self._defaults

    def get_scene(self) -> CameraScene:
        """Return the current model and data, for the Warp renderer."""
        self._before_render()
        return CameraScene(self._model, self._data, self._defaults)

    def reject_visual_options(self) -> None:
        """Raise OptionError if the env sets a visual flag, which the Warp renderer would ignore."""
        default_flags = mujoco.MjvOption().flags
        for flag, value in self._visual_flags.items():
            if bool(value) != bool(default_flags[flag]) and DM_CONTROL_FLAGS.get(flag) != value:
                raise OptionError(
                    f"'renderer': 'warp' cannot apply {mujoco.mjtVisFlag(flag).name} of visual_options. Remove it, "
                    "or use 'renderer': 'opengl'."
                )

    def _get_renderer(self, name: str, spec: SensorSpec) -> Renderer:
        self._before_render()
        if (name, spec) not in self._renderers:
            fast = spec.fast or name != "rgb"  # Multisampling would blend depths and IDs along edges.
            self._renderers[name, spec] = Renderer(
                self._model, self._defaults.get_size(spec), self._defaults.get_view(spec), fast, self._visual_flags
            )
        return self._renderers[name, spec]

    def _open_sensor(self, name: str, spec: SensorSpec) -> Sensor:
        if spec.renderer == "warp":  # Its batch serves that, through `get_scene`.
            spec.reject_renderer()
        get_renderer = functools.partial(self._get_renderer, name, spec)
        max_depth = np.float32(get_renderer().far)

        def read_rgb() -> np.ndarray:
            return get_renderer().render(self._data)[0]

        def read_depth() -> np.ndarray:
            _, depth = get_renderer().render(self._data, rgb=False, depth=True)
            return depth.clip(0, max_depth)  # A model that replaces this one can have a more distant far plane.

        def read_segmentation() -> np.ndarray:
            return get_renderer().render_geom_ids(self._data)

        read_fns = {"rgb": read_rgb, "depth": read_depth, "segmentation": read_segmentation}
        return Sensor(make_image_space(self._model, name, self._defaults.get_size(spec)), read_fns[name])

    def upload_terrain(self) -> None:
        """Upload the model's height fields to all renderers. Call this whenever they may have changed."""
        if self._model.nhfield:
            for renderer in self._renderers.values():
                renderer.upload_terrain()

    def make_camera(self) -> Camera:
        """Return a video camera that captures only positions, because a frame costs as much as 1,000 steps."""
        self._before_render()
        frame_renderer = _FrameRenderer([self._model], self._defaults.view, self._visual_flags)

        def capture_positions() -> tuple[Any, ...]:
            self._before_render()
            if self._model is not frame_renderer.models[-1]:
                frame_renderer.models.append(self._model)
            data = self._data
            return len(frame_renderer.models) - 1, data.qpos.copy(), data.mocap_pos.copy(), data.mocap_quat.copy()

        return Camera(capture_positions, frame_renderer)

    def close(self) -> None:
        while self._renderers:
            _, renderer = self._renderers.popitem()
            renderer.close()


@dataclasses.dataclass
class _FrameRenderer:
    models: list[mujoco.MjModel]
    """The models of one episode. The first element of each capture is an index into this list."""
    view: View
    visual_flags: VisualFlags

    def __call__(self, captures: list[Any]) -> Iterator[tuple[int, np.ndarray]]:
        all_indices = iterate_capture_indices(len(captures))
        for model_index, indices in itertools.groupby(all_indices, lambda index: captures[index][0]):
            model = self.models[model_index]
            data = mujoco.MjData(model)
            renderer = Renderer(model, VIDEO_SIZE, self.view, fast=True, visual_flags=self.visual_flags)
            with contextlib.closing(renderer):
                for index in indices:
                    _, data.qpos, data.mocap_pos, data.mocap_quat = captures[index]
                    mujoco.mj_fwdPosition(model, data)
                    yield index, renderer.render(data)[0]
