"""The features that need a capability of the simulator, with the alternative for each."""

from typing import Any, NamedTuple

from envfactory.core.errors import OptionError
from envfactory.core.traits import Traits


class Requirement(NamedTuple):
    """The capability that a feature needs."""

    capability: str
    """A boolean field of `Traits`."""
    message: str
    """The error if that is False. It may use `{env_id}`, `{alternative_id}` and `{value}`."""


REQUIREMENTS = {
    "wrappers": Requirement(
        "has_python_envs",
        "{env_id} has no Python envs in this process for `wrappers` to wrap. Use {alternative_id}, or "
        "preprocessing_fn.",
    ),
    "reset_options": Requirement(
        "supports_reset_options",
        "{env_id} takes no reset option but reset_mask, so {value} would have no effect. Pass its settings in "
        "env_specific_kwargs, or read the options in one of `wrappers`.",
    ),
    "fields": Requirement(
        "has_fields",
        "{env_id} gives no access to the fields of its envs, which {value} needs. Use {alternative_id}.",
    ),
    "partial_seed": Requirement(
        "has_per_env_seed",
        "{env_id} can only reseed all envs at once. Omit seed or reset_mask, or use {alternative_id}.",
    ),
    "seed_list": Requirement(
        "supports_seed_list",
        "{env_id} takes one seed for all its envs, so it cannot use {value}. Pass an integer, or use {alternative_id}.",
    ),
    "partial_step": Requirement(
        "supports_partial_step",
        "{env_id} can only step all its envs at once, so it does not support {value}. Step all envs, or use "
        "{alternative_id}.",
    ),
    "partial_reset": Requirement(
        "supports_partial_reset",
        "{env_id} cannot reset some envs and leave the others unchanged, which {value} needs. Implement "
        "options['reset_mask'] in its reset method, or use {alternative_id}.",
    ),
    "batch_size": Requirement(
        "is_divisible",
        "{env_id} is one vector env, whose envs finish each step together. Remove batch_size, or use {alternative_id}.",
    ),
    "host_arrays": Requirement(
        "has_host_arrays",
        "engine='warp' runs one batch on one device in the main process, so it does not support {value}.",
    ),
}


def require_capability(feature: str, env_id: str, traits: Traits, value: Any = None) -> None:
    """Raise OptionError unless a simulator with `traits` supports `feature`, a key of `REQUIREMENTS`.

    `value` is the rejected part of the request, for the message.
    """
    requirement = REQUIREMENTS[feature]
    if not getattr(traits, requirement.capability):
        raise OptionError(requirement.message.format(env_id=env_id, alternative_id=traits.per_env_id, value=value))
