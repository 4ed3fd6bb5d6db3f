"""The argument `sensors`: the names and specs that users request."""

import difflib
from collections.abc import Collection, Mapping
from dataclasses import dataclass
from numbers import Integral
from typing import Any

import numpy as np
from gymnasium import Space

from envfactory.core.errors import OptionError
from envfactory.utils.containers import is_sequence
from envfactory.utils.names import check_keys, format_suggestion

DEFAULT_SENSOR_NAME = "DEFAULT"
TASK_ID_SENSOR_NAME = "task_id"
SENSOR_ALIASES = {"color": "rgb", "rgb_filled": "rgb"}
STANDARD_SENSOR_NAMES = ("rgb", "depth", "segmentation", "state", "ram", "map", "goal", "time", "target", "global_pos")
FIELDS_SENSOR_TYPE = "<fields>"
"""The type of a sensor whose spec has `fields`. It differs from every name of a simulator's sensor."""
CAMERA_SENSOR_TYPES = ("rgb", "depth", "segmentation")
RENDERERS = ("opengl", "warp")
MAX_IMAGE_SIDE = 4096


@dataclass(frozen=True)
class SensorSpec:
    """The settings of a requested sensor. If a simulator ignores `size`, its images are resized afterwards."""

    size: tuple[int, int] | None = None
    """Height and width."""
    camera: int | str | None = None
    fast: bool = False
    """Render without shadows and multisampling."""
    type: str | None = None
    """The simulator's name for the sensor, if the user has chosen another name."""
    fields: tuple[str, ...] = ()
    """The dotted attributes that the sensor concatenates."""
    renderer: str | None = None
    """One of `RENDERERS`. The default is "warp" with `engine="warp"`, and otherwise "opengl"."""

    def get_type(self, name: str) -> str:
        """Return the standard name of the sensor that this spec requests under the key `name`."""
        return FIELDS_SENSOR_TYPE if self.fields else get_canonical_name(self.type or name)

    def to_dict(self) -> dict[str, Any]:
        """Return the settings as checkpoints and run records store them, with the optional ones only if set."""
        settings: dict[str, Any] = {"size": self.size, "camera": self.camera, "fast": self.fast}
        if self.type:
            settings["type"] = self.type
        if self.fields:
            settings["fields"] = self.fields
        if self.renderer:
            settings["renderer"] = self.renderer
        return settings

    def reject_camera_options(self) -> None:
        """Raise OptionError if `camera`, `fast` or `renderer` is set. Sensors with one fixed view call this."""
        self.reject_renderer()
        if self.camera not in (None, 0) or self.fast:
            raise OptionError("This sensor has one fixed view, so its spec takes neither 'camera' nor 'fast'.")

    def reject_renderer(self) -> None:
        """Raise OptionError if `renderer` is set. Sensors that are not drawn from an `MjModel` call this."""
        if self.renderer:
            raise OptionError(
                f"This sensor cannot use 'renderer': {self.renderer!r}. Only the cameras of dm_ IDs, of Gym_ MuJoCo "
                "envs and of a MujocoTask have a choice of renderer. Remove the key, or use such a task."
            )


def get_canonical_name(name: str) -> str:
    """Return the standard name of a sensor, such as "rgb" for "color"."""
    return SENSOR_ALIASES.get(name, name)


def parse_sensors(sensors: Any) -> dict[str, SensorSpec] | None:
    """Validate the argument `sensors`, and return the spec of each sensor by name."""
    if sensors is None:
        return None
    if isinstance(sensors, str):
        sensors = [sensors]
    if not isinstance(sensors, Collection) or not all(isinstance(name, str) for name in sensors):
        raise TypeError(f"sensors must be a list of names or a dict of name to spec, not {sensors!r}.")
    if not sensors:
        raise OptionError("sensors is empty. Name at least one, or pass None for the default observation.")
    for name in sensors:
        if "," in name:
            raise OptionError(f"sensors needs a separate entry for each name, as in ['rgb', 'depth'], not {name!r}.")
    if isinstance(sensors, set | frozenset):
        sensors = sorted(sensors)
    specs = sensors if isinstance(sensors, Mapping) else dict.fromkeys(sensors)
    return {name: _parse_spec(name, spec) for name, spec in specs.items()}


def _parse_spec(name: str, spec: Any) -> SensorSpec:
    if spec is None:
        return SensorSpec()
    if not isinstance(spec, Mapping):
        raise TypeError(f"The spec of sensor {name!r} must be None or a dict like {{'size': (84, 84)}}, not {spec!r}.")
    check_keys(spec, ("type", "size", "camera", "fast", "renderer", "fields"), f"the spec of sensor {name!r}")
    if "fields" in spec:
        return _parse_fields_spec(name, spec)
    sensor_type = spec.get("type")
    if not isinstance(sensor_type, str | None) or sensor_type == "":
        raise TypeError(f"Sensor {name!r}: type must be the name of a sensor, such as 'rgb', not {sensor_type!r}.")
    size = spec.get("size")
    camera = spec.get("camera")
    fast = spec.get("fast", False)
    if size is not None:
        size = parse_size(size, f"Sensor {name!r}")
    if not isinstance(camera, Integral | str | None) or not isinstance(fast, bool):
        raise TypeError(f"Sensor {name!r}: camera must be an integer or a name, and fast must be True or False.")
    renderer = spec.get("renderer")
    if renderer is not None:
        _check_renderer(name, renderer, get_canonical_name(sensor_type or name))
    camera = int(camera) if isinstance(camera, Integral) else camera
    return SensorSpec(size, camera, fast, sensor_type, renderer=renderer)


def _check_renderer(name: str, renderer: Any, sensor_type: str) -> None:
    if not isinstance(renderer, str) or renderer not in RENDERERS:
        raise OptionError(f"Sensor {name!r}: renderer must be 'opengl' or 'warp', not {renderer!r}.")
    if sensor_type not in CAMERA_SENSOR_TYPES:
        raise OptionError(
            f"Sensor {name!r} takes no renderer, because its type is not 'rgb', 'depth' or 'segmentation'. To name a "
            f"camera, write {{{name!r}: {{'type': 'rgb', 'renderer': {renderer!r}}}}}."
        )


def _parse_fields_spec(name: str, spec: Mapping[str, Any]) -> SensorSpec:
    other_keys = [key for key in spec if key != "fields"]
    if other_keys:
        raise OptionError(f"Sensor {name!r} has 'fields', so its spec cannot have {other_keys[0]!r}.")
    fields = spec["fields"]
    if isinstance(fields, str):
        fields = [fields]
    if not is_sequence(fields) or not fields or not all(isinstance(field, str) for field in fields):
        raise TypeError(f"Sensor {name!r}: fields must be a list of names, such as ['data.qvel'], not {fields!r}.")
    return SensorSpec(fields=tuple(fields))


def parse_size(size: Any, label: str) -> tuple[int, int]:
    """Return (height, width) from a pair, or from the side of a square. `label` starts each error message."""
    if isinstance(size, Space):
        raise OptionError(f"{label} needs a size. Write {label}((84, 84)), not {label} alone.")
    sides = list(size) if is_sequence(size) or isinstance(size, np.ndarray) else [size, size]
    if len(sides) != 2 or not all(isinstance(side, Integral) and 0 < int(side) <= MAX_IMAGE_SIDE for side in sides):
        raise OptionError(f"{label}: size must be (height, width), each from 1 to {MAX_IMAGE_SIDE}, not {size!r}.")
    return int(sides[0]), int(sides[1])


def check_sensor_names(
    specs: Mapping[str, SensorSpec], available_names: Collection[str], is_default_plain: bool
) -> str | None:
    """Raise OptionError unless each requested sensor is available or is a custom name for the default observation.

    Args:
        specs: The argument `sensors`.
        available_names: The sensors of the task.
        is_default_plain: Whether the default observation is not a Dict. Only then may it have a custom name, which is
            the only requested one.

    Returns:
        The custom name, or None.
    """
    available_names = [DEFAULT_SENSOR_NAME, *available_names]
    requested_names = [
        spec.type or name
        for name, spec in specs.items()
        if spec.get_type(name) not in (FIELDS_SENSOR_TYPE, TASK_ID_SENSOR_NAME)
    ]
    unknown_names = [
        name
        for name in requested_names
        if name not in available_names and get_canonical_name(name) not in available_names
    ]
    if not unknown_names:
        return None
    name = unknown_names[0]
    reserved_names = (*STANDARD_SENSOR_NAMES, *SENSOR_ALIASES, *available_names)
    is_misspelled = any(_is_similar(name, reserved_name) for reserved_name in reserved_names)
    may_be_custom_name = is_default_plain and not is_misspelled and name in specs and not specs[name].type
    if may_be_custom_name and len(specs) == 1:
        return name
    hint = format_suggestion(name, available_names)
    if may_be_custom_name:
        hint += (
            f" A custom name must be the only sensor. With other sensors, use {DEFAULT_SENSOR_NAME!r}, or a spec with "
            f"a type, as in {{{name!r}: {{'type': {DEFAULT_SENSOR_NAME!r}}}}}."
        )
    names = " or ".join(map(repr, unknown_names))
    raise OptionError(f"There is no sensor {names} here.{hint} Sensors: {', '.join(available_names)}.")


def _is_similar(name: str, other_name: str) -> bool:
    """Return whether the names are anagrams or nearly equal, ignoring letter case."""
    name = name.casefold()
    other_name = other_name.casefold()
    return sorted(name) == sorted(other_name) or difflib.SequenceMatcher(None, name, other_name).ratio() >= 0.8
