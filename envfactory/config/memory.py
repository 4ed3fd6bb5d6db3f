"""The check that the observations of a batch fit in memory, before they are allocated."""

import math

from gymnasium import Space

from envfactory.config.options import check_memory
from envfactory.utils import trees

OBSERVATION_COPY_COUNT = 4
"""The latest observations, the copy that `step` returns, and the two bounds of the batched observation space."""


def check_observation_memory(space: Space, env_count: int, frame_count: int = 1) -> None:
    """Raise OptionError if `env_count` stacks of `frame_count` observations from `space` exceed the memory limit."""
    byte_count = 0
    for leaf in trees.iterate_leaves(trees.space_to_tree(space)):
        if trees.has_fixed_size(leaf):
            byte_count += math.prod(leaf.shape) * leaf.dtype.itemsize
    subject = f"The observations of {env_count:,} envs"
    if frame_count > 1:
        subject += f" with frame_stack={frame_count}"
    check_memory(OBSERVATION_COPY_COUNT * byte_count * env_count * frame_count, subject)
