"""Finds and constructs envs: registered IDs of gym or Gymnasium, and functions of a user's module."""

from __future__ import annotations

import functools
import importlib
import importlib.util
import sys
from collections.abc import Callable, Mapping
from typing import Any

from .introspection import VAR_KEYWORD, get_parameter_names, get_render_modes

_LIBRARY_NAMES = ("gymnasium", "gym")
"""In order of precedence."""


class EnvLoader:
    """Uses the libraries that the module `module_name` imports or, if that name is empty, all installed ones."""

    def __init__(self, module_name: str) -> None:
        self._module = importlib.import_module(module_name) if module_name else None
        library_names = [name for name in _LIBRARY_NAMES if name in sys.modules or not module_name]
        self.libraries = [importlib.import_module(name) for name in library_names if importlib.util.find_spec(name)]
        if not (self._module or self.libraries):
            raise ModuleNotFoundError("No module named 'gym' or 'gymnasium'")

    def list_registered_ids(self) -> list[str]:
        return [env_id for library in self.libraries for env_id in _get_registry(library)]

    def has_function(self, name: str) -> bool:
        """Return whether the module has a function or a class called `name`."""
        return callable(getattr(self._module, name, None))

    def make_env(self, name: str, settings: dict[str, Any], needs_frames: bool) -> Any:
        """Construct an env from a registered ID or a function of the module. May add keys to `settings`."""
        library = next((library for library in self.libraries if name in _get_registry(library)), None)
        if library is None:
            entry_point = getattr(self._module, name)
            construct_env = entry_point
        else:
            entry_point = _load_entry_point(_get_registry(library)[name].entry_point)
            construct_env = functools.partial(library.make, name)
            if "disable_env_checker" in get_parameter_names(library.make):
                settings["disable_env_checker"] = True
        if needs_frames and _needs_render_mode(entry_point):
            settings.setdefault("render_mode", "rgb_array")
        return construct_env(**settings)


def _get_registry(library: Any) -> Mapping[str, Any]:
    registry = library.envs.registry
    return registry if isinstance(registry, dict) else registry.env_specs


def _load_entry_point(entry_point: Any) -> Any:
    if not isinstance(entry_point, str):
        return entry_point
    module_name, _, attribute = entry_point.partition(":")
    return getattr(importlib.import_module(module_name), attribute)


def _needs_render_mode(entry_point: Callable[..., Any]) -> bool:
    """Return whether to pass `render_mode="rgb_array"` to `entry_point`.

    An env that supports `render(mode=...)` does not get it, since gym 0.25 would then return lists of frames.
    """
    modes = get_render_modes(entry_point)
    if "single_rgb_array" in modes or "mode" in get_parameter_names(getattr(entry_point, "render", None)):
        return False
    constructor = entry_point.__init__ if isinstance(entry_point, type) else entry_point  # type: ignore[misc]
    parameters = set() if constructor is object.__init__ else get_parameter_names(constructor)
    if not modes:
        return "render_mode" in parameters
    return "rgb_array" in modes and ("render_mode" in parameters or VAR_KEYWORD in parameters)
