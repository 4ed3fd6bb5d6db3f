"""Describes the spaces of any version of gym or Gymnasium with built-in types and arrays."""

from __future__ import annotations

from typing import Any

import numpy as np

from .errors import OptionError
from .introspection import get_class_names

_ARRAY_SPACE_FIELDS = {
    "Box": ("low", "high"),
    "Discrete": ("n", "start"),
    "MultiDiscrete": ("nvec", "start"),
    "MultiBinary": ("n",),
}


def describe_space(space: Any) -> tuple[str, Any]:
    """Return the name of the Gymnasium class for `space`, and its constructor arguments."""
    class_names = get_class_names(space)
    if "Dict" in class_names:
        return "Dict", {key: describe_space(subspace) for key, subspace in space.spaces.items()}
    if "Tuple" in class_names:
        return "Tuple", [describe_space(subspace) for subspace in space.spaces]
    if "Text" in class_names:
        charset = "".join(space.character_list)
        return "Text", {"max_length": space.max_length, "min_length": space.min_length, "charset": charset}
    for class_name, fields in _ARRAY_SPACE_FIELDS.items():
        if class_name in class_names:
            arguments = {name: getattr(space, name) for name in fields if hasattr(space, name)}
            return class_name, {**arguments, "shape": tuple(space.shape), "dtype": np.dtype(space.dtype).str}
    raise OptionError(
        f"The space {space} is not supported with python=: only {', '.join(_ARRAY_SPACE_FIELDS)}, Text, Dict and Tuple "
        "are. Wrap the env in a function that the external interpreter can import, and pass 'module:function' as "
        "the ID."
    )
