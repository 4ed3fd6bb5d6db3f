"""The test for whether a class or function can be referenced by name, as `pickle` references it."""

import sys
from typing import Any


def is_importable(value: Any) -> bool:
    """Return whether `value.__module__` and `value.__qualname__` resolve to `value` itself in this process."""
    resolved: Any = sys.modules.get(getattr(value, "__module__", None) or "")
    for name in value.__qualname__.split("."):
        resolved = getattr(resolved, name, None)
    return resolved is value
