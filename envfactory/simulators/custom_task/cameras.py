"""The image sensors and videos of a user's task, in which each env is drawn with its own model values."""

import copy
import functools
from typing import Protocol

import mujoco
import numpy as np

from envfactory.config.sensors import SensorSpec
from envfactory.core.batch import Camera
from envfactory.core.sensors import Sensor
from envfactory.simulators.mujoco.camera import VIDEO_SIZE, CameraSet
from envfactory.tasks.cameras import FREE_CAMERA, CameraDefaults, CameraScene


class RowSource(Protocol):
    """What the cameras need from a simulation. `Simulation` documents each member."""

    model: mujoco.MjModel
    model_versions: np.ndarray

    def load_row_model(self, row: int, model: mujoco.MjModel) -> None: ...

    def load_row_state(self, row: int, model: mujoco.MjModel, data: mujoco.MjData) -> None: ...

    def copy_row_model(self, row: int) -> mujoco.MjModel: ...


class TaskCameras:
    """Renders any env of a simulation through one model and one `MjData`, which it loads that env into."""

    def __init__(self, simulation: RowSource, defaults: CameraDefaults | None = None) -> None:
        self._simulation = simulation
        self._model = copy.copy(simulation.model)
        self._data = mujoco.MjData(self._model)
        self._defaults = defaults or get_camera_defaults(self._model)
        self._view = self._defaults.view
        self._cameras = CameraSet(self._model, self._data, self._defaults.size, self._view)
        self._cameras.set_views(self._view, self._defaults.free_view)

    def open_sensor(self, name: str, spec: SensorSpec) -> Sensor:
        sensor = self._cameras.sensors[name](spec)

        def read_rows(rows: np.ndarray) -> np.ndarray:
            images = []
            for row in rows.tolist():
                self._load_row(row)
                mujoco.mj_fwdPosition(self._model, self._data)
                images.append(sensor.read())
            return np.array(images)

        return Sensor(sensor.space, read_rows)

    def load_scene(self, row: int) -> CameraScene:
        """Return the scene of an env for the Warp renderer. It is valid until the next env is loaded."""
        self._load_row(row)
        mujoco.mj_fwdKinematics(self._model, self._data)
        return CameraScene(self._model, self._data, self._defaults)

    def get_default_scene(self) -> CameraScene:
        """Return a scene with the default model. Call this before any env is loaded."""
        return CameraScene(self._model, self._data, self._defaults)

    def _load_row(self, row: int) -> None:
        self._simulation.load_row_model(row, self._model)
        self._simulation.load_row_state(row, self._model, self._data)

    @functools.cached_property
    def frame_sensor(self) -> Sensor:
        """The sensor that `render` reads."""
        return self.open_sensor("rgb", SensorSpec())

    def make_video_camera(self, row: int) -> Camera:
        simulation = self._simulation

        # Frames are rendered after the episode, so each version of the env's model needs a copy that stays unchanged.
        @functools.lru_cache(1)
        def get_model(version: int) -> mujoco.MjModel:
            return simulation.copy_row_model(row) if version else simulation.model

        def load_row() -> None:
            model = get_model(simulation.model_versions.item(row))
            cameras.set_model(model, self._data)
            simulation.load_row_state(row, model, self._data)

        cameras = CameraSet(simulation.model, self._data, VIDEO_SIZE, self._view, before_render=load_row)
        return cameras.make_camera()

    def close(self) -> None:
        self._cameras.close()


def get_camera_defaults(model: mujoco.MjModel) -> CameraDefaults:
    """Return the defaults of a task. Its view is the camera named "track", or else the first or the free one."""
    if any(model.camera(index).name == "track" for index in range(model.ncam)):
        return CameraDefaults(VIDEO_SIZE, "track")
    return CameraDefaults(VIDEO_SIZE, 0 if model.ncam else FREE_CAMERA)
