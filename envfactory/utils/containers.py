"""Detects list-like arguments, including the containers of OmegaConf and other libraries."""

import sys
from collections.abc import Sequence
from typing import Any, TypeGuard

from gymnasium import Space


def is_sequence(value: object) -> TypeGuard[Sequence[Any]]:
    """Return whether `value` is a `Sequence` of separate items.

    Text, bytes, spaces and the proxies of a `multiprocessing.Manager` are single values.
    """
    proxy_type = getattr(sys.modules.get("multiprocessing.managers"), "BaseProxy", ())
    single_value_types = (str, bytes, bytearray, memoryview, Space, proxy_type)
    return isinstance(value, Sequence) and not isinstance(value, single_value_types)
