"""The private names of Gymnasium and MuJoCo that the simulator-independent packages use."""

from typing import Any

RNG_ATTRIBUTES = frozenset({"_np_random", "_np_random_seed"})
"""The attributes that hold the random generator of a Gymnasium env or space."""
CONSTRUCTION_ATTRIBUTES = frozenset(
    {"_cached_spec", "_metadata", "_saved_kwargs", "_ezpickle_args", "_ezpickle_kwargs"}
)
"""The attributes in which Gymnasium records how an env was constructed."""


def get_struct_address(struct: Any) -> int:
    """Return the address of the C struct of an `MjModel` or an `MjData`."""
    return struct._address


def get_max_episode_steps(time_limit: Any) -> int:
    """Return the limit of a Gymnasium `TimeLimit` wrapper."""
    return time_limit._max_episode_steps


def get_observation_method(env: Any) -> Any:
    """Return the method that computes the observation of a Gymnasium MuJoCo env, or None if `env` has none."""
    return getattr(env, "_get_obs", None)


def has_rng(space: Any) -> bool:
    """Return whether a space has created its random generator."""
    return space._np_random is not None
