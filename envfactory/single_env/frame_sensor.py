"""The `rgb` sensor of an env that has only Gymnasium's `render`."""

import contextlib
from collections.abc import Mapping
from dataclasses import dataclass

from gymnasium import Env, spaces

from envfactory.config.options import Options
from envfactory.config.sensors import SensorSpec, get_canonical_name
from envfactory.core.errors import OptionError
from envfactory.core.sensors import Sensor, SensorFactory, make_rgb_space
from envfactory.single_env.rendering import render_frame
from envfactory.utils.trees import deep_copy_value


@dataclass
class FrameSensorFactory:
    """Creates the sensor, after `size` has been set to the result of `measure_frame_size`."""

    env: Env
    camera_sensor: SensorFactory | None = None
    """Handles specs with `camera`, `fast` or the Warp renderer, which `render` does not support."""
    size: tuple[int, int] | None = None

    def __call__(self, spec: SensorSpec) -> Sensor:
        if self.camera_sensor and (spec.camera is not None or spec.fast or spec.renderer == "warp"):
            return self.camera_sensor(spec)
        if not self.camera_sensor:
            spec.reject_camera_options()
        assert self.size is not None
        return Sensor(make_rgb_space(*self.size), lambda: render_frame(self.env))


def set_frame_size(sensors: Mapping[str, SensorFactory], size: tuple[int, int] | None) -> None:
    """Set the `size` of the `rgb` sensor in `sensors`, if that sensor calls `env.render`."""
    factory = sensors.get("rgb")
    if isinstance(factory, FrameSensorFactory):
        factory.size = size


def needs_frame_size(env: Env, sensors: Mapping[str, SensorFactory], options: Options) -> bool:
    """Return whether `options` requests an `rgb` sensor that calls `env.render`."""
    if not options.renders_each_step:  # All cameras are Warp's, so the env has no render mode.
        return False
    if not options.requests_sensor("rgb") or not isinstance(sensors.get("rgb"), FrameSensorFactory):
        return False
    space = env.observation_space
    has_rgb_entry = isinstance(space, spaces.Dict) and "rgb" in map(get_canonical_name, space)
    return not has_rgb_entry or bool(options.wrappers)


def measure_frame_size(probe_env: Env, rank: int, options: Options) -> tuple[int, int]:
    """Reset, render and close `probe_env`, and return the height and width of its frame.

    Gymnasium declares no frame size and renders only after a reset, so a disposable env takes that reset.
    """
    reset_options = options.reset_options(rank) if callable(options.reset_options) else options.reset_options
    with contextlib.closing(probe_env):
        try:
            probe_env.reset(seed=options.seed + rank, options=deep_copy_value(reset_options))
        except Exception as error:
            if reset_options:
                raise
            raise OptionError(
                f"The rgb sensor measures its frame size on a disposable env, whose reset() raised {error!r}. If "
                "the env needs options to reset, pass reset_options. Those given to reset() then override them."
            ) from error
        height, width = render_frame(probe_env).shape[:2]
    return height, width
