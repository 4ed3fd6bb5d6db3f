"""A batch renderer whose worlds are copied from an `MjModel` and an `MjData`, one at a time."""

from collections.abc import Mapping
from types import SimpleNamespace
from typing import Any

import mujoco
import numpy as np

from envfactory.config.sensors import SensorSpec
from envfactory.tasks.cameras import CameraDefaults, compute_free_pose
from envfactory.tasks.warp.render_fields import (
    DATA_FIELDS,
    FREE_CAMERA_FIELDS,
    LENS_FIELDS,
    MODEL_FIELDS,
    repeat_field,
)
from envfactory.tasks.warp.renderer import BatchRenderer
from envfactory.tasks.warp.runtime import import_warp

wp, _ = import_warp()


class RenderChunk:
    """The envs that one thread draws in one call. Each world has its own values of all model fields.

    Args:
        model: The structure and the assets of each env's model.
        sensors: The specs of the camera sensors, by name.
        defaults: The simulator's default size and views.
        capacity: The number of worlds.
        device: The Warp device.
        has_per_world_lens: Whether to copy `LENS_FIELDS` too, which makes rendering slower.
        assets: The `assets` of another chunk of `model`, or None.

    Attributes:
        indices: For each loaded world, its index in the arrays that `render_into` fills.
        assets: The textures and meshes.
    """

    def __init__(
        self,
        model: mujoco.MjModel,
        sensors: Mapping[str, SensorSpec],
        defaults: CameraDefaults,
        capacity: int,
        device: Any,
        has_per_world_lens: bool,
        assets: Any,
    ) -> None:
        self.indices: list[int] = []
        self._uploads: list[tuple[Any, Any]] = []
        self._capacity = capacity
        self._device = device
        data = mujoco.MjData(model)
        mujoco.mj_fwdKinematics(model, data)
        dtypes = {name: dtype for name, dtype in MODEL_FIELDS.items() if has_per_world_lens or name not in LENS_FIELDS}
        model_arrays, self._model_buffers = self._allocate_fields(model, dtypes)
        data_arrays, self._data_buffers = self._allocate_fields(data, DATA_FIELDS)
        free_pose = SimpleNamespace(free_cam_xpos=np.zeros((1, 3)), free_cam_xmat=np.eye(3))
        free_arrays, self._free_camera_buffers = self._allocate_fields(free_pose, FREE_CAMERA_FIELDS)
        warp_data = SimpleNamespace(nworld=capacity, **data_arrays)
        self._renderer = BatchRenderer(model, None, warp_data, sensors, defaults, model_arrays | free_arrays, assets)
        self.assets = self._renderer.assets
        # Launching the kernels from Python takes as long as a frame, and holds the GIL. A graph does neither.
        with wp.ScopedCapture(device) as capture:
            self._renderer.render()
        self._full_graph = capture.graph

    def _allocate_fields(self, struct: Any, dtypes: Mapping[str, Any]) -> tuple[dict[str, Any], dict[str, np.ndarray]]:
        """Return an array on the device for each field, and host buffers for those that are not empty."""
        arrays = {}
        buffers = {}
        for name, dtype in dtypes.items():
            values = getattr(struct, name)
            host_array = repeat_field(values, dtype, self._capacity, "cpu")
            arrays[name] = host_array.to(self._device)  # On the CPU, this is the same array.
            if values.size:
                buffers[name] = host_array.numpy().reshape(self._capacity, *values.shape)
                if self._device.is_cuda:
                    self._uploads.append((arrays[name], host_array))
        return arrays, buffers

    def load_world(
        self, index: int, model: mujoco.MjModel, data: mujoco.MjData, free_camera: mujoco.MjvCamera | None
    ) -> None:
        """Copy an env to the next world, whose images will have `index`."""
        world = len(self.indices)
        self.indices.append(index)
        for name, buffer in self._model_buffers.items():
            buffer[world] = getattr(model, name)
        for name, buffer in self._data_buffers.items():
            buffer[world] = getattr(data, name)
        if free_camera is not None:
            position, orientation = compute_free_pose(free_camera, data)
            self._free_camera_buffers["free_cam_xpos"][world] = position
            self._free_camera_buffers["free_cam_xmat"][world] = orientation

    def render_into(self, images: Mapping[str, np.ndarray]) -> None:
        """Draw the loaded worlds into each sensor's array, and unload them."""
        indices = self.indices
        self.indices = []
        for device_array, host_array in self._uploads:
            wp.copy(device_array, host_array)
        if len(indices) == self._capacity:
            wp.capture_launch(self._full_graph)
        else:
            self._renderer.render(len(indices))
        for name, world_images in self._renderer.images.items():
            images[name][indices] = world_images.numpy()[: len(indices)]
