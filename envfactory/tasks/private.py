"""The private names of MuJoCo that only batched tasks use."""

from typing import Any


def get_set_const_outputs(model: Any) -> list[str]:
    """Return the names of the array fields of an `MjModel` that `mj_setConst` writes."""
    return sorted(model._setconst_outputs)
