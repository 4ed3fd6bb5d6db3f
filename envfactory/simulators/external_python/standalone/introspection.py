"""Inspects envs and wrappers without importing gym or Gymnasium, so that any version of either works."""

from __future__ import annotations

import inspect
from typing import Any

VAR_KEYWORD = "**"
"""Represents a `**kwargs` parameter in the result of `get_parameter_names`."""


def get_parameter_names(function: Any) -> set[str]:
    """Return the parameter names of `function`, or an empty set if it is None or has no signature."""
    try:
        parameters = inspect.signature(function).parameters.values()
    except (TypeError, ValueError):
        return set()
    return {VAR_KEYWORD if parameter.kind is parameter.VAR_KEYWORD else parameter.name for parameter in parameters}


def get_class_names(instance: Any) -> set[str]:
    """Return the names of the class of `instance` and of its base classes."""
    return {cls.__name__ for cls in type(instance).__mro__}


def is_wrapper(env: Any) -> bool:
    return "Wrapper" in get_class_names(env)


def list_layers(env: Any) -> list[Any]:
    """Return the wrappers of `env`, outermost first, followed by the base env."""
    return [env, *list_layers(env.env)] if is_wrapper(env) else [env]


def get_render_modes(env: Any) -> list[str]:
    """Return the render modes in the metadata of an env or an env class, under Gymnasium's key or gym's."""
    metadata = getattr(env, "metadata", None)
    if not isinstance(metadata, dict):
        return []
    return [*metadata.get("render_modes", ()), *metadata.get("render.modes", ())]
