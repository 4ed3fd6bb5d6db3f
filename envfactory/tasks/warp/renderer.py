"""Draws the camera sensors of many worlds with MuJoCo Warp's ray tracer."""

import contextlib
from collections.abc import Mapping
from typing import Any

import mujoco

from envfactory.config.sensors import SensorSpec
from envfactory.core.errors import OptionError
from envfactory.tasks.cameras import (
    FREE_CAMERA,
    CameraDefaults,
    compute_clipping_planes,
    compute_free_pose,
    get_camera_id,
    make_image_space,
    make_mjv_camera,
)
from envfactory.tasks.warp import render_kernels as kernels
from envfactory.tasks.warp.render_camera import Lens, TracingPass
from envfactory.tasks.warp.render_fields import FREE_CAMERA_FIELDS, collect_model_fields, repeat_field
from envfactory.tasks.warp.render_scene import Scene, load_assets
from envfactory.tasks.warp.runtime import import_warp, show_compile_progress

wp, _ = import_warp()


class BatchRenderer:
    """Draws all worlds of a MuJoCo Warp `Data`, on its device, in the units and layout of the OpenGL sensors.

    It keeps the arrays that it is given, and reads their current values at each call. A model field may change only if
    it has a row per world. If an array is replaced, create a new renderer.

    Args:
        model: The model that `warp_model` was made from.
        warp_model: A `mujoco_warp.Model`, or None. Fields that it lacks have the values of `model`.
        warp_data: A `mujoco_warp.Data`, or an object with its `nworld` and `DATA_FIELDS`.
        sensors: The specs of the camera sensors, by name.
        defaults: The simulator's default size and views.
        fields: Arrays that replace or add to those of `warp_model`, such as a `site_rgba` per world, and optionally
            `FREE_CAMERA_FIELDS`. `render_fields` has their names and dtypes.
        assets: The `assets` of another renderer of `model` on this device, to share their memory.

    Attributes:
        spaces: The space of each sensor, for one world.
        images: The array that `render` fills for each sensor, of shape (world_count, height, width, channels).
        assets: The textures and meshes.

    Raises:
        OptionError: A camera does not exist, or the model has something that the ray tracer cannot draw.
    """

    def __init__(
        self,
        model: mujoco.MjModel,
        warp_model: Any,
        warp_data: Any,
        sensors: Mapping[str, SensorSpec],
        defaults: CameraDefaults,
        fields: Mapping[str, Any] | None = None,
        assets: Any = None,
    ) -> None:
        fields = fields or {}
        self._device = warp_data.geom_xpos.device
        self.spaces = {
            name: make_image_space(model, spec.get_type(name), defaults.get_size(spec))
            for name, spec in sensors.items()
        }
        with wp.ScopedDevice(self._device), show_compile_progress("Compiling the renderer"):
            self.images = {
                name: wp.zeros((warp_data.nworld, *space.shape), dtype=wp.dtype_from_numpy(space.dtype))
                for name, space in self.spaces.items()
            }
            self.assets = load_assets(model, warp_data.nworld) if assets is None or model.nflex else assets
            self._scene = Scene(model, collect_model_fields(model, warp_model, fields), warp_data, self.assets)
            self._views = []
            for names in _group_sensors(model, sensors, defaults):
                spec = sensors[names[0]]
                camera = make_mjv_camera(model, defaults.get_view(spec))
                lens = Lens(self._scene, model, get_camera_id(camera), defaults.get_size(spec), camera.orthographic)
                pose = _select_pose(model, warp_data, camera, fields)
                outputs = [(sensors[name].get_type(name), self.images[name]) for name in names]
                self._views.append(_View(self._scene, lens, pose, outputs, not spec.fast, model))
            self.render()
            if self._scene.may_be_translucent:  # Compiles that branch too.
                self._overlay_translucent_shapes(warp_data.nworld)

    def render(self, world_count: int | None = None) -> dict[str, Any]:
        """Draw the data's current poses, and return `images`. A CUDA graph can capture this call.

        Args:
            world_count: Draw only this many of the first worlds.
        """
        scene = self._scene
        world_count = world_count or scene.world_count
        # A scope changes global state, which renderers on other threads would race for.
        with contextlib.nullcontext() if wp.get_device() == self._device else wp.ScopedDevice(self._device):
            if scene.may_be_translucent:
                scene.shapes.has_translucent.zero_()
            scene.update()
            for view in self._views:
                view.draw_opaque_shapes(world_count)
            if scene.may_be_translucent:
                wp.capture_if(scene.shapes.has_translucent, self._overlay_translucent_shapes, world_count=world_count)
        return self.images

    def _overlay_translucent_shapes(self, world_count: int) -> None:
        for view in self._views:
            view.overlay_translucent_shapes(world_count)


class _View:
    """The sensors that share their rays. `outputs` has the type and the images of each."""

    def __init__(
        self,
        scene: Scene,
        lens: Lens,
        pose: tuple[Any, Any],
        outputs: list[tuple[str, Any]],
        has_shadows: bool,
        model: mujoco.MjModel,
    ) -> None:
        self._scene = scene
        self._lens = lens
        self._far = compute_clipping_planes(model)[1]
        self._pixel_count = lens.size[0] * lens.size[1]
        self._outputs = [
            (sensor_type, images.reshape((scene.world_count, self._pixel_count, -1))) for sensor_type, images in outputs
        ]
        sensor_types = {sensor_type for sensor_type, _ in outputs}
        if "rgb" in sensor_types:
            sky = scene.skybox.get_cube_map(lens.size[0])
            self._sky_arguments = [wp.vec2i(*lens.size), lens.frustum, pose[1], sky]
        self._opaque_pass = TracingPass(scene, lens, pose, scene.shapes.opaque_rgba, sensor_types, has_shadows)
        self._translucent_pass = None
        if scene.may_be_translucent and sensor_types != {"depth"}:  # As in OpenGL, they have no depth.
            overlay_types = sensor_types | {"segmentation"}
            self._translucent_pass = TracingPass(scene, lens, pose, scene.shapes.rgba, overlay_types, has_shadows)

    def draw_opaque_shapes(self, world_count: int) -> None:
        if self._lens.is_per_world:
            self._lens.update()
        self._opaque_pass.trace_rays(world_count)
        context = self._opaque_pass.context
        shape = (world_count, self._pixel_count)
        for sensor_type, images in self._outputs:
            if sensor_type == "rgb":
                wp.launch(kernels.convert_rgb, shape, [context.rgb_data, *self._sky_arguments, images])
            elif sensor_type == "depth":
                wp.launch(kernels.convert_depth, shape, [context.depth_data, self._far, images])
            else:
                wp.launch(kernels.convert_segmentation, shape, [context.seg_data, self._scene.geom_ids, images])

    def overlay_translucent_shapes(self, world_count: int) -> None:
        if self._translucent_pass is None:
            return
        self._translucent_pass.trace_rays(world_count)
        context = self._translucent_pass.context
        shape = (world_count, self._pixel_count)
        hits = [context.seg_data, self._scene.shapes.rgba]
        for sensor_type, images in self._outputs:
            if sensor_type == "rgb":
                wp.launch(kernels.overlay_rgb, shape, [*hits, context.rgb_data, images])
            elif sensor_type == "segmentation":
                wp.launch(kernels.overlay_segmentation, shape, [*hits, self._scene.geom_ids, images])


def _group_sensors(
    model: mujoco.MjModel, sensors: Mapping[str, SensorSpec], defaults: CameraDefaults
) -> list[list[str]]:
    """Return the names of the sensors that share each view. The first one's `fast` applies to the view."""
    groups: dict[tuple[int, tuple[int, int], bool], list[str]] = {}
    for name, spec in sorted(sensors.items(), key=lambda item: item[1].get_type(item[0]) != "rgb"):
        camera_id = get_camera_id(make_mjv_camera(model, defaults.get_view(spec)))
        size = defaults.get_size(spec)
        fast = spec.fast if spec.get_type(name) == "rgb" else (camera_id, size, False) not in groups
        groups.setdefault((camera_id, size, fast), []).append(name)
    return list(groups.values())


def _select_pose(
    model: mujoco.MjModel, warp_data: Any, camera: mujoco.MjvCamera, fields: Mapping[str, Any]
) -> tuple[Any, Any]:
    """Return the arrays of shape (world_count, 1) that hold the position and the orientation of `camera`."""
    camera_id = get_camera_id(camera)
    if camera_id != FREE_CAMERA:
        return warp_data.cam_xpos[:, camera_id : camera_id + 1], warp_data.cam_xmat[:, camera_id : camera_id + 1]
    if fields.keys() >= FREE_CAMERA_FIELDS.keys():
        return fields["free_cam_xpos"], fields["free_cam_xmat"]
    if camera.type == mujoco.mjtCamera.mjCAMERA_TRACKING:
        raise OptionError(
            "With engine='warp', the free camera cannot track a body. Add a <camera mode=\"trackcom\"/> to the model, "
            "and name it in the sensor's 'camera'."
        )
    position, orientation = compute_free_pose(camera, mujoco.MjData(model))
    world_count = warp_data.nworld
    return repeat_field(position[None], wp.vec3, world_count), repeat_field(orientation, wp.mat33, world_count)
