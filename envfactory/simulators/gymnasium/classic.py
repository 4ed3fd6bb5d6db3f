"""Video capture for Gymnasium's classic control envs.

Rendering a frame costs as much as 500 steps, so states are captured during the episode and rendered afterwards.
"""

import copy
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np

from envfactory.core.batch import Camera
from envfactory.core.clips import iterate_capture_indices
from envfactory.single_env.sensor_env import SensorWrapper


class ClassicControlVideoWrapper(SensorWrapper):
    is_stateless = True

    def make_camera(self) -> Camera:
        base_env: Any = self.env.unwrapped
        render_env = copy.copy(base_env)
        render_env.render_mode = "rgb_array"
        render_env.screen = None
        render_env.clock = None
        render_env.surf = None

        def capture_state() -> tuple[np.ndarray, Any]:
            return np.array(base_env.state), getattr(base_env, "last_u", None)  # Pendulum renders its last torque.

        return Camera(capture_state, _FrameRenderer(render_env))


@dataclass
class _FrameRenderer:
    env: Any

    def __call__(self, captures: list[Any]) -> Iterator[tuple[int, np.ndarray]]:
        for index in iterate_capture_indices(len(captures)):
            self.env.state, self.env.last_u = captures[index]
            yield index, self.env.render()
