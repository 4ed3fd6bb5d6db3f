"""The views and image spaces of a MuJoCo model's cameras, which are the same for every renderer."""

import copy
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

import mujoco
import numpy as np
from gymnasium import spaces

from envfactory.config.sensors import SensorSpec
from envfactory.core.errors import OptionError
from envfactory.core.sensors import make_rgb_space

FREE_CAMERA = -1
View = int | str | Mapping[str, Any]
"""The index or name of a camera in the model, `FREE_CAMERA` for the default free camera, or a free camera's fields."""


@dataclass(frozen=True)
class CameraDefaults:
    """What a simulator uses for the settings that a sensor's spec omits."""

    size: tuple[int, int]
    view: View
    """The view of sensors that name no camera."""
    free_view: View = FREE_CAMERA
    """The view of sensors that name `FREE_CAMERA`."""

    def get_size(self, spec: SensorSpec) -> tuple[int, int]:
        return spec.size or self.size

    def get_view(self, spec: SensorSpec) -> View:
        if spec.camera is None:
            return self.view
        return self.free_view if spec.camera == FREE_CAMERA else spec.camera


class CameraScene(NamedTuple):
    """One env, as a renderer needs it. The poses in `data` are current."""

    model: mujoco.MjModel
    data: mujoco.MjData
    defaults: CameraDefaults


def make_mjv_camera(model: mujoco.MjModel, view: View) -> mujoco.MjvCamera:
    """Return the abstract camera of `view`, or raise OptionError if the model has no such camera."""
    camera = mujoco.MjvCamera()
    if isinstance(view, Mapping):
        for attribute, value in view.items():
            setattr(camera, attribute, copy.copy(value))
        return camera
    names = [model.camera(index).name for index in range(model.ncam)]
    if view in names or view in range(model.ncam):
        camera.type = mujoco.mjtCamera.mjCAMERA_FIXED
        camera.fixedcamid = names.index(view) if isinstance(view, str) else view
    elif view == FREE_CAMERA:
        mujoco.mjv_defaultFreeCamera(model, camera)
    else:
        raise OptionError(
            f"The model has no camera {view!r}. Use -1 for the free camera, or one of {dict(enumerate(names))}."
        )
    return camera


def get_camera_id(camera: mujoco.MjvCamera) -> int:
    """Return the ID of the model's camera that `camera` uses, or `FREE_CAMERA`."""
    return camera.fixedcamid if camera.type == mujoco.mjtCamera.mjCAMERA_FIXED else FREE_CAMERA


def compute_free_pose(camera: mujoco.MjvCamera, data: mujoco.MjData) -> tuple[np.ndarray, np.ndarray]:
    """Return the position and the orientation matrix of a free or tracking camera, as in `cam_xpos` and `cam_xmat`."""
    if camera.type == mujoco.mjtCamera.mjCAMERA_TRACKING:
        camera.lookat = data.subtree_com[camera.trackbodyid]
    position, forward, up, right = np.empty((4, 3))
    mujoco.mjv_cameraFrame(position, forward, up, right, data, camera)
    return position, np.array([right, up, -forward]).T


def compute_clipping_planes(model: mujoco.MjModel) -> tuple[float, float]:
    """Return the distances of the near plane and the far plane."""
    return float(model.vis.map.znear * model.stat.extent), float(model.vis.map.zfar * model.stat.extent)


def make_image_space(model: mujoco.MjModel, sensor_type: str, size: tuple[int, int]) -> spaces.Box:
    """Return the space of the sensor "rgb", "depth" or "segmentation"."""
    if sensor_type == "rgb":
        return make_rgb_space(*size)
    if sensor_type == "depth":
        return spaces.Box(0, np.float32(compute_clipping_planes(model)[1]), (*size, 1))
    return spaces.Box(-1, model.ngeom, (*size, 1), np.int32)
