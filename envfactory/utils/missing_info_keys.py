"""Warns about keys in `log_info` that no episode reports, which are most likely misspelled."""

import logging
from collections.abc import Iterable, Mapping
from typing import Any

from envfactory.utils.names import format_suggestion

logger = logging.getLogger("envfactory")

MAX_EPISODES_WITHOUT_KEY = 20
"""The number of episodes after which a key that has not appeared is reported."""


class MissingInfoKeyWarner:
    """Tracks which of the requested info keys have appeared.

    Attributes:
        missing_keys: The keys that have neither appeared nor been reported.
    """

    def __init__(self, keys: Iterable[str]) -> None:
        self.missing_keys = list(keys)
        self._seen_keys: set[str] = set()
        self._episode_count = 0

    def record_episodes(self, final_info: Mapping[Any, Any], episode: Mapping[str, Any]) -> None:
        """Record the vector info of a step that ended episodes. `episode` is its `info["episode"]`."""
        has_ended = episode["_r"]
        self.missing_keys = [key for key in self.missing_keys if not episode[f"_{key}"].any()]
        self._seen_keys |= {str(key) for key in final_info if (final_info.get(f"_{key}", False) & has_ended).any()}
        self._episode_count += int(has_ended.sum())
        if self._episode_count >= MAX_EPISODES_WITHOUT_KEY:
            self.warn_about_missing_keys()

    def warn_about_missing_keys(self) -> None:
        """Log one warning for each missing key, unless no episode has ended yet."""
        if not self._episode_count:
            return
        for key in self.missing_keys:
            if key in self._seen_keys:
                hint = " It is present, but is not one number."
            else:
                hint = format_suggestion(key, self._seen_keys)
            logger.warning(
                "log_info names %r, which none of the %d episodes so far had in its final info.%s Keys seen: %s.",
                key,
                self._episode_count,
                hint,
                ", ".join(sorted(self._seen_keys)) or "none",
            )
        self.missing_keys = []
