"""Sensors and video capture for Gymnasium's MuJoCo envs."""

from typing import Any

import numpy as np
from gymnasium import Env, spaces
from gymnasium.envs.mujoco import MujocoEnv

from envfactory.core.batch import Camera
from envfactory.core.sensors import make_sensor_factory
from envfactory.simulators.gymnasium import private
from envfactory.simulators.gymnasium.gl_isolation import GLContextWrapper, compute_scene_center
from envfactory.simulators.mujoco.camera import CameraSet
from envfactory.single_env.frame_sensor import FrameSensorFactory
from envfactory.single_env.sensor_env import SensorWrapper


class MujocoSensors(SensorWrapper):
    unsaved_attributes = (
        "env",
        "step",
        "sensors",
        "_base_env",
        "_model",
        "_cameras",
        "_applied_free_view",
        "_has_custom_render",
        "_gl_wrapper",
    )

    def __init__(self, env: Env, may_observe_frames: bool) -> None:
        """Wrap `env`. With `may_observe_frames`, user code may observe `render()`, so its camera is saved too."""
        super().__init__(env)
        self._gl_wrapper = env if may_observe_frames and isinstance(env, GLContextWrapper) else None
        base_env: Any = env.unwrapped
        self._base_env = base_env
        self.free_view: dict[str, Any] = {}
        """The free camera's attributes, filled in at the first frame. A batched task assigns one dict per row."""
        self._applied_free_view: dict[str, Any] | None = None
        self._model = base_env.model
        self._has_custom_render = type(base_env).render is not MujocoEnv.render and env.render_mode == "rgb_array"
        self._cameras = CameraSet(
            base_env.model,
            base_env.data,
            size=(base_env.height, base_env.width),
            view=-1,
            visual_flags=private.get_visual_flags(base_env.mujoco_renderer),
            before_render=self._sync_cameras,
        )
        has_render_sensor = bool(self.sensors.get("rgb"))
        self.sensors = dict(self._cameras.sensors)
        if self._has_custom_render and has_render_sensor:
            self.sensors["rgb"] = FrameSensorFactory(env, camera_sensor=self._cameras.sensors["rgb"])
        space = base_env.observation_space
        read_state = private.get_state_reader(base_env)
        if read_state and isinstance(space, spaces.Box) and len(space.shape) == 1:
            self.sensors["state"] = make_sensor_factory(spaces.Box(-np.inf, np.inf, space.shape), read_state)

    def reset(self, *, seed: int | None = None, options: dict[str, Any] | None = None) -> Any:
        if seed is not None:  # After a seeded reset, frames must not depend on earlier episodes.
            self.free_view = {}
        return self.env.reset(seed=seed, options=options)

    def _sync_cameras(self) -> None:
        """Update the cameras if the env's model, its data or `free_view` has been replaced."""
        base_env = self._base_env
        self._cameras.set_model(base_env.model, base_env.data)
        if self._model is not base_env.model:
            self._model = base_env.model
            self.free_view = {}
        if self._applied_free_view is not self.free_view:
            self._applied_free_view = self.free_view
            if not self.free_view:
                self.free_view.update(_compute_free_view(base_env))
            camera_id = self._get_default_camera_id()
            self._cameras.set_views(self.free_view if camera_id < 0 else camera_id, self.free_view)

    def _get_default_camera_id(self) -> int:
        base_env = self._base_env
        camera_names = [base_env.model.camera(index).name for index in range(base_env.model.ncam)]
        # Gymnasium defaults to a static free camera, whose field of view the robot soon leaves.
        uses_default = base_env.mujoco_renderer.camera_id < 0 and base_env.camera_id is None
        if uses_default and "track" in camera_names and not self._has_custom_render:
            return camera_names.index("track")
        return int(base_env.mujoco_renderer.camera_id)

    def get_saved_state(self) -> Any:
        if self._gl_wrapper is None:
            return None
        return self._gl_wrapper.get_camera_state()

    def set_saved_state(self, state: Any) -> None:
        if self._gl_wrapper is not None:
            self._gl_wrapper.set_camera_state(state)

    def get_cameras(self) -> CameraSet:
        return self._cameras

    def make_camera(self) -> Camera:
        return self._cameras.make_camera()

    def close(self) -> None:
        self._cameras.close()
        self.env.close()


def _compute_free_view(env: Any) -> dict[str, Any]:
    """Return the attributes that Gymnasium would give its free camera in the env's current state."""
    defaults = {"lookat": compute_scene_center(env.data), "distance": env.model.stat.extent}
    return defaults | (env.mujoco_renderer.default_cam_config or {})
