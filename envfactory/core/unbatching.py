"""The record of which sub-environments of a batched task have been replaced by Python envs."""

import logging
from collections.abc import Callable

logger = logging.getLogger("envfactory")

UnbatchListener = Callable[[int, str], None]
"""Takes the rank of an env that has been unbatched, and the cause, which completes "because ..."."""
CALLBACK_CAUSE = "a MuJoCo callback was installed"


class UnbatchedEnvs:
    """Collects the reports of all shards in the main process, and logs each cause once."""

    def __init__(self, initial_route: str, env_count: int) -> None:
        self._initial_route = initial_route
        self._env_count = env_count
        self._ranks: set[int] = set()
        self._causes: list[str] = []

    def add(self, rank: int, cause: str) -> None:
        """Record that the env of `rank` has been unbatched."""
        self._ranks.add(rank)
        if cause not in self._causes:
            self._causes.append(cause)
            logger.warning(
                "Batched envs have been replaced by Python envs, which step more slowly, because %s. "
                "envs.options.route has their number.",
                cause,
            )

    def describe_route(self) -> str:
        """Return the text for `Options.route`."""
        reason = f"because {' and '.join(self._causes)}"
        if len(self._ranks) == self._env_count:
            return f"one env per rank, unbatched {reason}"
        return f"{self._initial_route}, with {len(self._ranks)} of {self._env_count} envs unbatched {reason}"
