"""Connects the Warp renderer to Python envs that have MuJoCo cameras."""

from collections.abc import Callable, Sequence
from typing import Any

from envfactory.config.options import Options
from envfactory.config.sensors import SensorSpec
from envfactory.core.sensors import Sensor
from envfactory.single_env.sensor_env import SensorEnv, SensorWrapper


class EnvWarpSensors:
    """The sensors with `"renderer": "warp"` of one batch. Warp is imported only when one is opened.

    Args:
        options: The options of the run.
        initial_envs: The envs that exist before the first reset.
        row_count: The number of rows of the batch.
        max_threads: The number of threads that the batch may use.
    """

    def __init__(self, options: Options, initial_envs: Sequence[Any], row_count: int, max_threads: int) -> None:
        self.initial_envs = initial_envs
        self._options = options
        self._row_count = row_count
        self._max_threads = max_threads
        self._sensors: Any = None

    def can_serve(self, spec: SensorSpec) -> bool:
        """Return whether `spec` requests the Warp renderer, and all envs have MuJoCo cameras."""
        return spec.renderer == "warp" and all(
            isinstance(env, SensorEnv | SensorWrapper) and hasattr(env, "get_cameras") for env in self.initial_envs
        )

    def open_sensor(self, name: str, spec: SensorSpec, get_env: Callable[[int], Any]) -> Sensor:
        """Return the sensor of type `name`. `get_env(row)` returns a Python env with the state of that row."""
        if self._sensors is None:
            from envfactory.tasks.warp.render_sensors import WarpSensors

            camera_sets = [env.get_cameras() for env in self.initial_envs]
            for cameras in camera_sets:
                cameras.reject_visual_options()
            self._sensors = WarpSensors(
                self._options,
                camera_sets[0].get_scene(),
                lambda row: get_env(row).get_cameras().get_scene(),
                self._row_count,
                self._max_threads,
            )
        return self._sensors.open_sensor(name, spec)

    def close(self) -> None:
        if self._sensors is not None:
            self._sensors.close()
            self._sensors = None
