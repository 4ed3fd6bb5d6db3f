"""Reads and validates `gibson_config`, Gibson's YAML file, and fills in its defaults."""

import contextlib
import math
from collections.abc import Mapping
from typing import Any

import yaml  # type: ignore[import-untyped]

from envfactory.config.sensors import MAX_IMAGE_SIDE
from envfactory.config.validation import check_flag, check_int, check_number
from envfactory.core.errors import OptionError
from envfactory.simulators.navigation.scenes import check_file
from envfactory.utils.containers import is_sequence
from envfactory.utils.names import check_keys

SENSORS_BY_OUTPUT = {"rgb_filled": "rgb", "depth": "depth", "nonviz_sensor": "state"}
"""The sensor name for each of Gibson's outputs."""
_RANDOM_RANGE_KEYS = [f"random_init_{axis}_range" for axis in ("x", "y", "z", "rot")]
DEFAULTS: dict[str, Any] = {
    "envname": "HuskyNavigateEnv",
    "model_id": None,
    "initial_pos": None,
    "target_pos": None,
    "z_offset": None,
    "initial_orn": [0, 0, 0],
    "target_orn": [0, 0, 0],
    "robot_scale": 0.6,
    "is_discrete": True,
    "output": ["depth", "nonviz_sensor"],
    "resolution": 128,
    "fov": math.pi / 2,
    "use_filler": True,
    "fast_lq_render": False,
    "speed": {"timestep": 0.01, "frameskip": 4},
    "random": {"random_initial_pose": False} | {key: [0, 0] for key in _RANDOM_RANGE_KEYS},
}
HEADLESS_OVERRIDES = {
    "mode": "headless",
    "display_ui": False,
    "show_diagnostics": False,
    "ui_num": 0,
    "ui_components": [],
}
"""These replace the values in the user's config."""
_UNUSED_KEYS = ("verbose", "semantic_source", "semantic_color")
_UNUSED_KEYS_BY_SECTION = {"speed": (), "random": ("random_target_pose", "random_target_range")}


def read_config(setting: Any) -> dict[str, Any]:
    """Return the complete config for a `setting` that is a path, a dict with the file's keys, or None."""
    user_config, source = _load_user_config(setting)
    _check_section(user_config, [*DEFAULTS, *HEADLESS_OVERRIDES, *_UNUSED_KEYS], source)
    config: dict[str, Any] = DEFAULTS | _drop_none_values(user_config) | HEADLESS_OVERRIDES
    for section, unused_keys in _UNUSED_KEYS_BY_SECTION.items():
        _check_section(config[section], [*DEFAULTS[section], *unused_keys], f"{section!r} of {source}")
        config[section] = DEFAULTS[section] | dict(config[section])
    try:
        _convert_values(config)
    except (TypeError, ValueError) as error:
        raise OptionError(f"In {source}: {error}") from error
    return _drop_none_values(config)


def _load_user_config(setting: Any) -> tuple[Any, str]:
    """Return the unvalidated config, and the name of its source for error messages."""
    if setting is None:
        return {}, "gibson_config"
    if isinstance(setting, Mapping):
        return setting, "gibson_config"
    path = check_file("gibson_config", setting)
    try:
        return yaml.safe_load(path.read_bytes()), str(path)
    except yaml.YAMLError as error:
        raise OptionError(f"The gibson_config {path} is not YAML: {error}") from error


def _drop_none_values(config: Mapping[str, Any]) -> dict[str, Any]:
    return {key: value for key, value in config.items() if value is not None}


def _check_section(section: Any, keys: list[str], source: str) -> None:
    if not isinstance(section, Mapping):
        raise OptionError(f"{source} must be a mapping with entries such as `{keys[0]}: ...`, not {section!r}.")
    check_keys(section, keys, source)


def _convert_values(config: dict[str, Any]) -> None:
    """Validate the values, and convert them in place to built-in types, which the external interpreter can read."""
    if config["envname"] not in ("HuskyNavigateEnv", "TestEnv"):
        raise ValueError(f"envname is {config['envname']!r}, but only HuskyNavigateEnv is supported.")
    outputs = config["output"]
    if not is_sequence(outputs) or not set(outputs) <= set(SENSORS_BY_OUTPUT):
        raise ValueError(f"output must be a list of some of {', '.join(SENSORS_BY_OUTPUT)}, not {outputs!r}.")
    config["output"] = [str(name) for name in outputs]
    for key in ("initial_pos", "target_pos", "initial_orn", "target_orn"):
        if config[key] is not None:
            config[key] = _parse_numbers(key, config[key], 3)
    random_section = config["random"]
    for key in _RANDOM_RANGE_KEYS:
        random_section[key] = _parse_numbers(key, random_section[key], 2)
    for key in ("is_discrete", "use_filler", "fast_lq_render"):
        config[key] = check_flag(key, config[key])
    random_section["random_initial_pose"] = check_flag("random_initial_pose", random_section["random_initial_pose"])
    config["resolution"] = check_int("resolution", config["resolution"], 1, MAX_IMAGE_SIDE)
    config["speed"]["frameskip"] = check_int("frameskip", config["speed"]["frameskip"], 1)
    config["speed"]["timestep"] = _parse_number("timestep", config["speed"]["timestep"], 1e-6, 1)
    config["fov"] = _parse_number("fov, in radians,", config["fov"], 0.01, 3.1)
    config["robot_scale"] = _parse_number("robot_scale", config["robot_scale"], 0.01, 100)


def _parse_numbers(key: str, values: Any, count: int) -> list[float]:
    if isinstance(values, str) or not hasattr(values, "__len__") or len(values) != count:
        raise ValueError(f"{key} must be a list of {count} numbers, not {values!r}.")
    return [_parse_number(key, value, -1e9, 1e9) for value in values]


def _parse_number(key: str, value: Any, low: float, high: float) -> float:
    """Accept numeric strings too, since YAML parses 1e-2 as a string. An error shows `value` unconverted."""
    with contextlib.suppress(TypeError, ValueError):
        return check_number(key, float(value), low, high)
    return check_number(key, value, low, high)
