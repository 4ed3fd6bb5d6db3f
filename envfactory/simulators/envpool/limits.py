"""Time limits for envpool's tasks.

Each function takes a task's `settings` and the user's limit in `steps`, which is None for the task's default.
"""

from collections.abc import Mapping
from typing import Any, NamedTuple

from envfactory.core.errors import OptionError

NO_LIMIT = 2**31 - 1
Settings = Mapping[str, Any]


class TimeLimit(NamedTuple):
    """A time limit and the pool configuration that implements it."""

    steps: int
    config: dict[str, Any]
    """The settings to pass to the pool."""
    truncates_externally: bool
    """Whether envfactory truncates before the pool would. A pool reports termination on its last step as a timeout."""


def make_external_limit(settings: Settings, steps: int | None) -> TimeLimit:
    """Return a limit that envfactory enforces, for a task whose dynamics do not depend on it."""
    steps = min(steps or settings["max_episode_steps"], NO_LIMIT)
    return TimeLimit(steps, {"max_episode_steps": min(steps + 1, NO_LIMIT)}, truncates_externally=True)


def make_atari_limit(settings: Settings, steps: int | None) -> TimeLimit:
    """Disable the pool's limit, whose counter is not reset if an episode ends in the no-ops after a lost life."""
    return make_external_limit(settings, steps)._replace(config={"max_episode_steps": NO_LIMIT - 1})


def make_duration_limit(settings: Settings, steps: int | None) -> TimeLimit:
    """Return the limit of a task that ignores `max_episode_steps` and has an integer `duration` in seconds."""
    steps_per_second = settings["policy_frequency"]
    steps = min(steps or settings["duration"] * steps_per_second, NO_LIMIT - steps_per_second)
    return TimeLimit(
        steps, {"duration": steps // steps_per_second + 1, "max_episode_steps": steps + 1}, truncates_externally=True
    )


def make_optional_limit(settings: Settings, steps: int | None) -> TimeLimit:
    """Return the limit of a task that by default has none, whatever value it is registered with."""
    return make_external_limit(settings, steps or NO_LIMIT)


def make_native_limit(settings: Settings, steps: int | None) -> TimeLimit:
    """Return a limit that the pool enforces, since rewards, observations or infos can depend on it."""
    if steps is None:  # BabyAI is registered with 0, and chooses a limit for each level.
        return TimeLimit(settings["max_episode_steps"] or NO_LIMIT, {}, truncates_externally=False)
    return TimeLimit(min(steps, NO_LIMIT), {"max_episode_steps": min(steps, NO_LIMIT)}, truncates_externally=False)


def make_locomotion_limit(settings: Settings, steps: int | None) -> TimeLimit:
    """Return the limit of a task that ends at `max_episode_steps` or at `time_limit`, whichever comes first."""
    limit = make_native_limit(settings, steps)
    return limit._replace(config=limit.config | {"time_limit": float(NO_LIMIT)}) if steps else limit


def make_capped_limit(settings: Settings, steps: int | None) -> TimeLimit:
    """Return the limit of a task whose engine has a built-in limit, which can be lowered but not raised."""
    builtin_limit = settings["max_episode_steps"]
    if steps and steps > builtin_limit:
        raise OptionError(
            f"This task ends its episodes after {builtin_limit} steps, and envpool cannot raise that limit. "
            f"max_episode_steps, times any action repeat, must be at most {builtin_limit}, not {steps}."
        )
    steps = steps or builtin_limit
    return TimeLimit(steps, {}, truncates_externally=steps < builtin_limit)
