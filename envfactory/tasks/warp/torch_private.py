"""The private names of PyTorch that `engine="warp"` uses."""

from typing import Any


def get_write_count(tensor: Any) -> int:
    """Return the number of in-place operations on `tensor` and its views. PyTorch counts them on the host."""
    return tensor._version
