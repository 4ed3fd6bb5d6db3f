"""A finished episode, as the vector env passes it to the logs. On Atari it spans all lives."""

from collections.abc import Sequence
from typing import NamedTuple


class Episode(NamedTuple):
    """The statistics of one episode of one env."""

    rank: int
    score: float
    """With several agents, the sum of their returns."""
    length: int
    end_time: float
    """A value of `time.monotonic`."""
    truncated: bool
    """Whether a time limit or a crash ended it, rather than a terminal state."""
    restarted: bool
    info_values: Sequence[float | None]
    """A value for each of `Run.log_columns`."""
