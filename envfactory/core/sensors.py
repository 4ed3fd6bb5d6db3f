"""The interface of a sensor: an optional observation that users request by name."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np
from gymnasium import Space, spaces

from envfactory.config.sensors import SensorSpec


@dataclass
class Sensor:
    """An observation that is computed only if the argument `sensors` requests it.

    Attributes:
        space: The space of one env's reading.
        read: Reads the current state. In a `Batch`, `read(rows)` returns an array with one reading per row. In a
            Python env, `read()` returns that env's reading.
        has_agent_axis: In a multi-agent env with simultaneous moves, whether each agent has its own reading.

    Example:
        >>> speeds = np.array([[0.25], [0.5]], np.float32)
        >>> sensor = Sensor(spaces.Box(0, 1, (1,)), lambda rows: speeds[rows])
        >>> sensor.read(np.array([1])).tolist()
        [[0.5]]
    """

    space: Space
    read: Callable[..., Any]
    has_agent_axis: bool = False


SensorFactory = Callable[[SensorSpec], Sensor]
"""Creates a sensor. It is called only if that sensor is requested, and before the first reset."""


def make_sensor_factory(space: Space, read: Callable[..., Any]) -> SensorFactory:
    """Return the factory of a sensor that needs no setup and has no camera options."""

    def make_sensor(spec: SensorSpec) -> Sensor:
        spec.reject_camera_options()
        return Sensor(space, read)

    return make_sensor


def make_rgb_space(height: int, width: int) -> spaces.Box:
    """Return the space of a uint8 RGB image."""
    return spaces.Box(0, 255, (height, width, 3), np.uint8)


def is_image(space: Space) -> bool:
    """Return whether `space` is a Box of shape (height, width), or (height, width, channels) with 1 to 4 channels."""
    return isinstance(space, spaces.Box) and len(space.shape) > 1 and space.shape[2:] in ((), (1,), (2,), (3,), (4,))
