"""DeepMind's Atari conventions, which the envpool route and the ale-py route share."""

from typing import Any

import numpy as np
from gymnasium import spaces

from envfactory.config.sensors import MAX_IMAGE_SIDE
from envfactory.config.validation import check_flag, check_int, check_number
from envfactory.core.errors import OptionError
from envfactory.simulator import Simulator

MAX_STEPS = 27_000
FRAMES_PER_SECOND = 60
RAM_SPACE = spaces.Box(0, 255, (128,), np.uint8)
TALL_SCREEN_ROMS = {
    "adventure", "air_raid", "carnival", "journey_escape", "keystone_kapers", "king_kong", "klax", "laser_gates",
    "mr_do", "pacman", "pooyan", "sir_lancelot", "space_war",
}  # fmt: skip
"""The ROMs whose screens have more than the 210 rows that envpool returns."""
DEFAULTS: dict[str, Any] = {
    "episodic_life": None,  # None: on in training envs, off in validation envs
    "reward_clip": None,
    "noop_max": 30,
    "use_fire_reset": True,
    "frame_skip": 4,
    "repeat_action_probability": 0.0,
    "full_action_space": False,
    "img_height": 84,
    "img_width": 84,
    "gray_scale": True,
    "mode": None,
    "difficulty": None,
}


def check_settings(settings: dict[str, Any]) -> None:
    check_int("noop_max", settings["noop_max"], 0, 10_000)
    check_int("frame_skip", settings["frame_skip"], 1, 10_000)
    check_number("repeat_action_probability", settings["repeat_action_probability"], 0, 1)
    for name in ("img_height", "img_width"):
        check_int(name, settings[name], 1, MAX_IMAGE_SIDE)
    for name in ("use_fire_reset", "full_action_space", "gray_scale"):
        check_flag(name, settings[name])
    for name in ("episodic_life", "reward_clip"):
        check_flag(name, False if settings[name] is None else settings[name])
    for name in ("mode", "difficulty"):
        check_int(name, settings[name] or 0)


def is_enabled(simulator: Simulator, name: str, rank: int) -> bool:
    """Return whether the setting `name`, `episodic_life` or `reward_clip`, applies to the env with this rank."""
    value = simulator.kwargs[name]
    if value is None:
        return not simulator.options.is_validation(rank)
    return bool(value)


def make_frame_space(settings: dict[str, Any]) -> spaces.Box:
    size = settings["img_height"], settings["img_width"]
    return spaces.Box(0, 255, size if settings["gray_scale"] else (*size, 3), np.uint8)


def reject_stack_num(overrides: dict[str, Any]) -> None:
    if "stack_num" in overrides:
        raise OptionError("Use the frame_stack argument instead of env_specific_kwargs['stack_num'].")
