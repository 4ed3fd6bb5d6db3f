"""The mapping from an agent's actions to a scenario's button values."""

import itertools
from collections.abc import Callable
from typing import Any

import numpy as np
import vizdoom
from gymnasium import Space, spaces

TURN_PER_TIC = 3.0
WALKING_SPEED = 25.0
ActionConverter = Callable[[Any], list[float]]
"""Converts an action to a value for each button."""


def make_action_mapping(buttons: list[vizdoom.Button], max_pressed: int | None) -> tuple[Space, ActionConverter]:
    """Return the action space and the function that converts its actions. `max_pressed` is `max_buttons_pressed`."""
    if max_pressed is None:
        button_values = _list_single_button_actions(buttons)
        return spaces.Discrete(len(button_values)), button_values.__getitem__
    return _make_combination_mapping(buttons, max_pressed)


def _list_single_button_actions(buttons: list[vizdoom.Button]) -> list[list[float]]:
    """Return the button values of each action: one action per binary button, and two per delta button."""
    actions = []
    for button in buttons:
        values = [1.0]
        if vizdoom.is_delta_button(button):
            delta = WALKING_SPEED if button.name.startswith("MOVE") else TURN_PER_TIC
            values = [delta, -delta]
        for value in values:
            actions.append([value * (other == button) for other in buttons])
    return actions


def _make_combination_mapping(buttons: list[vizdoom.Button], max_pressed: int) -> tuple[Space, ActionConverter]:
    """Return the actions of ViZDoom's Gymnasium wrapper, in which `max_pressed=0` allows any number of buttons."""
    is_delta = np.array([vizdoom.is_delta_button(button) for button in buttons])
    binary_indices = np.flatnonzero(~is_delta)
    delta_indices = np.flatnonzero(is_delta)
    combinations = sorted(
        [int(index in pressed) for index in binary_indices]
        for count in range(max_pressed + 1)
        for pressed in itertools.combinations(binary_indices, count)
    )
    subspaces: dict[str, Space] = {}
    if len(binary_indices) and max_pressed:
        subspaces["binary"] = spaces.Discrete(len(combinations))
    elif len(binary_indices):
        subspaces["binary"] = spaces.MultiBinary(len(binary_indices))
    if len(delta_indices):
        float_info = np.finfo(np.float32)
        subspaces["continuous"] = spaces.Box(float_info.min, float_info.max, (len(delta_indices),))
    is_dict = len(subspaces) > 1

    def convert_action(action: Any) -> list[float]:
        components = action if is_dict else dict.fromkeys(subspaces, action)
        values = np.zeros(len(buttons), np.float32)
        if "binary" in subspaces:
            values[binary_indices] = combinations[components["binary"]] if max_pressed else components["binary"]
        if "continuous" in subspaces:
            values[delta_indices] = components["continuous"]
        return values.tolist()

    action_space = spaces.Dict(subspaces) if is_dict else next(iter(subspaces.values()))
    return action_space, convert_action
