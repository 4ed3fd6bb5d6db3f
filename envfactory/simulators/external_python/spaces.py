"""Builds Gymnasium spaces from the descriptions that `standalone.spaces.describe_space` returns."""

from typing import Any

from gymnasium import Space, spaces

_IGNORED_ARGUMENTS = {"Discrete": ("shape",), "MultiDiscrete": ("shape",), "MultiBinary": ("shape", "dtype")}
"""By class name: the entries of a description that the constructor does not accept."""


def build_space(class_name: str, arguments: Any) -> Space:
    """Return the Gymnasium space of the class `class_name`. For Dict and Tuple, `arguments` describes the subspaces."""
    if class_name == "Dict":
        return spaces.Dict([(key, build_space(*description)) for key, description in arguments.items()])
    if class_name == "Tuple":
        return spaces.Tuple([build_space(*description) for description in arguments])
    ignored = _IGNORED_ARGUMENTS.get(class_name, ())
    return getattr(spaces, class_name)(**{name: value for name, value in arguments.items() if name not in ignored})
