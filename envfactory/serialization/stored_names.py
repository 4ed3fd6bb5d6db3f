"""The names under which checkpoints and pickled states hold envfactory's own classes, functions and attributes.

A stored name is the name that the object had when it was first released, and it never changes. To rename or move an
object that is stored, add one entry to `RENAMED`. Never edit a key.
"""

import functools
import importlib
from collections.abc import Mapping
from typing import Any

RENAMED = {
    "envfactory.core.beneath_wrappers": "envfactory.single_env.base_env_monitor",
    "envfactory.core.sensor_env": "envfactory.single_env.sensor_env",
    "envfactory.core.states.parts": "envfactory.serialization.object_graph",
    "envfactory.core.states.pickled": "envfactory.serialization.pickling",
    "envfactory.core.trees": "envfactory.utils.trees",
    "envfactory.core.beneath_wrappers:BeneathWrappers": "BaseEnvMonitor",
    "envfactory.core.beneath_wrappers:BeneathWrappers._frames": "_frame_count",
    "envfactory.core.beneath_wrappers:BeneathWrappers._in_use": "_was_reset",
    "envfactory.core.beneath_wrappers:BeneathWrappers._outer_steps": "_outer_step_count",
    "envfactory.core.beneath_wrappers:BeneathWrappers._repeat": "_action_repeat",
    "envfactory.core.beneath_wrappers:BeneathWrappers._resetting": "_is_resetting",
    "envfactory.core.beneath_wrappers:BeneathWrappers._step_limit": "_max_episode_steps",
    "envfactory.core.states.parts:with_closure": "copy_with_closure",
    "envfactory.core.states.pickled:_blank": "_create_uninitialized",
    "envfactory.core.states.pickled:_local_class": "_find_local_class",
    "envfactory.core.states.pickled:_new_cell": "_create_cell",
    "envfactory.core.states.pickled:_view": "_create_view",
    "envfactory.core.states.pickled:_with_cells": "_copy_with_cells",
    "envfactory.core.trees:leaves": "iterate_leaves",
    "envfactory.simulators.atari.ale:AtariGame._fires": "_fire_on_reset",
    "envfactory.simulators.atari.ale:AtariGame._steps": "_step_count",
    "envfactory.simulators.atari.ale:AtariGame.continue_game": "continue_episode",
    "envfactory.simulators.atari.ale:AtariGame.resumed_score": "resume_reward",
    "envfactory.simulators.atari.ale:AtariGame.unpaid_score": "pending_reset_reward",
    "envfactory.simulators.navigation.scenes:SceneSchedule._episodes": "_episode_count",
    "envfactory.simulators.navigation.scenes:SceneSchedule._episodes_each": "_episodes_per_scene",
    "envfactory.transforms:_center_crop": "_prepare_center_crop",
    "envfactory.transforms:_compose": "_prepare_compose",
    "envfactory.transforms:_flat_rows": "_flatten_rows",
    "envfactory.transforms:_max_pool": "_prepare_max_pool",
    "envfactory.transforms:_resize": "_prepare_resize",
    "envfactory.transforms:_split": "_prepare_split",
    "envfactory.transforms:_unchanged": "_return_unchanged",
}
"""Stored name to current name, in one of three forms. Each part of a key is the stored one.

- A module: `"envfactory.old": "envfactory.new"`.
- A class or a function: `"envfactory.old:Old": "New"`, or `"envfactory.other:New"` if it has left its module.
- An attribute, of the class and its subclasses: `"envfactory.old:Old.attribute": "new_attribute"`.
"""


def is_envfactory_module(module_name: Any) -> bool:
    """Return whether `module_name` is that of a module in this package."""
    return isinstance(module_name, str) and module_name.startswith("envfactory.")


def load_global(stored_path: str) -> Any:
    """Return the class or function that is stored as `"module:name"`."""
    module_name, _, name = _get_current_path(stored_path).partition(":")
    return functools.reduce(getattr, name.split("."), importlib.import_module(module_name))


def get_stored_path(value: Any) -> str:
    """Return the `"module:name"` that a class or function of envfactory is stored as."""
    return _get_stored_path(value.__module__, value.__qualname__)


def get_stored_name(value: Any) -> str:
    """Return the `__name__` of a class or function or, for one of envfactory's own, the name that it is stored as."""
    if is_envfactory_module(getattr(value, "__module__", None)) and value.__name__ == value.__qualname__:
        return get_stored_path(value).partition(":")[2]
    return value.__name__


@functools.lru_cache(1000)
def get_stored_attribute_names(cls: type) -> Mapping[str, str]:
    """Return the stored name of each renamed attribute of `cls`, by its current name."""
    base_paths = {f"{base.__module__}:{base.__qualname__}" for base in cls.__mro__}
    stored_names = {}
    for key, current_name in RENAMED.items():
        module_name, _, qualified_name = key.partition(":")
        class_name, _, stored_name = qualified_name.partition(".")
        if stored_name and _get_current_path(f"{module_name}:{class_name}") in base_paths:
            stored_names[current_name] = stored_name
    return stored_names


def _get_current_path(stored_path: str) -> str:
    module_name, _, name = stored_path.partition(":")
    name = RENAMED.get(stored_path, name)
    return name if ":" in name else f"{RENAMED.get(module_name, module_name)}:{name}"


@functools.cache
def _get_stored_path(module_name: str, name: str) -> str:
    current_path = f"{module_name}:{name}"
    renamed_paths = [key for key in RENAMED if ":" in key and "." not in key.partition(":")[2]]
    moved_paths = [f"{key}:{name}" for key in RENAMED if ":" not in key]
    for stored_path in (*renamed_paths, *moved_paths):
        if _get_current_path(stored_path) == current_path:
            return stored_path
    return current_path
