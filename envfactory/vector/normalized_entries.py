"""Selects what `gae_gamma` normalizes, from the argument `normalize`."""

from typing import Any

from gymnasium import Space, spaces

from envfactory.config.options import Options
from envfactory.config.sensors import TASK_ID_SENSOR_NAME
from envfactory.core.agents import AGENT_ID_SENSOR_NAME
from envfactory.core.errors import OptionError
from envfactory.utils import trees
from envfactory.utils.names import format_suggestion
from envfactory.utils.trees import Tree

REWARD_NAME = "reward"
OBSERVATION_NAME = "observation"


def normalizes_rewards(options: Options) -> bool:
    """Return whether `normalize` includes the rewards."""
    return options.normalize is None or REWARD_NAME in options.normalize


def select_normalized_leaves(options: Options, space: Space, is_float_vector: Tree, has_agents: bool) -> Tree:
    """Return a tree with the structure of `space`, which is true for the leaves to normalize.

    Args:
        options: The options of the run.
        space: The raw observation space of one env.
        is_float_vector: For each leaf, whether it is a 1-D float array before stacking.
        has_agents: Whether the env has several agents, and so the sensor `agent_id`.

    Raises:
        OptionError: A name in `normalize` is unknown, or selects nothing that can be normalized.
    """
    entry_spaces = space.spaces if isinstance(space, spaces.Dict) else {}
    no_leaves = trees.map_leaves(lambda _: False, is_float_vector)
    default_leaves = is_float_vector
    one_hot_types = (TASK_ID_SENSOR_NAME, AGENT_ID_SENSOR_NAME) if has_agents else (TASK_ID_SENSOR_NAME,)
    for key, spec in (options.sensors or {}).items():
        if key in entry_spaces and spec.get_type(key) in one_hot_types:
            default_leaves = default_leaves | {key: no_leaves[key]}
    if options.normalize is None:
        return default_leaves

    selection = no_leaves
    keys = [name for name in options.normalize if name != REWARD_NAME]
    if OBSERVATION_NAME in keys and OBSERVATION_NAME not in entry_spaces:  # An entry of that name takes precedence.
        keys.remove(OBSERVATION_NAME)
        selection = _check_any_selected(OBSERVATION_NAME, space, default_leaves)
    for key in keys:
        if key not in entry_spaces:
            names = list(dict.fromkeys([REWARD_NAME, OBSERVATION_NAME, *entry_spaces]))
            hint = format_suggestion(key, names)
            if not entry_spaces:
                hint += " The observation is not a Dict, so it has no keys."
            raise OptionError(f"normalize cannot have {key!r} here.{hint} Valid names: {', '.join(names)}.")
        leaves = True if isinstance(entry_spaces[key], spaces.Box) else is_float_vector[key]
        selection = selection | {key: _check_any_selected(key, entry_spaces[key], leaves)}
    return selection


def _check_any_selected(name: str, space: Space, leaves: Tree) -> Any:
    if not any(trees.iterate_leaves(leaves)):
        raise OptionError(
            f"normalize names {name!r}, but {space} has no float vector to normalize. Remove that name, or convert "
            "the observation with preprocessing_fn, such as transforms.rescale for images."
        )
    return leaves
