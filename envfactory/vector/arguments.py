"""Validates the env IDs, seeds, masks and options that are passed to the vector env's methods."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
from gymnasium.utils.env_checker import data_equivalence

from envfactory.config.validation import check_dict, check_int
from envfactory.core.capabilities import require_capability
from envfactory.core.errors import OptionError
from envfactory.pipeline.autoreset import ResetOptions
from envfactory.run import Run
from envfactory.simulator import Simulator
from envfactory.utils import trees
from envfactory.utils.containers import is_sequence
from envfactory.utils.tensors import download_array

EnvIds = Sequence[int] | np.ndarray | None


class ResetArguments(NamedTuple):
    """The validated arguments of `reset`."""

    env_ids: np.ndarray
    seeds: list[int | None] | None
    """One for each of `env_ids`."""
    options: ResetOptions
    is_masked: bool
    """Whether the options had a "reset_mask", which `env_ids` replaces."""


def check_reset_arguments(seed: Any, options: Any, ranks: range) -> ResetArguments:
    """Validate the arguments of `reset` for a vector env with `ranks`."""
    env_count = len(ranks)
    env_ids = np.arange(env_count)
    is_masked = False
    if is_sequence(options):
        options = _check_options_list(options, env_count)
    elif isinstance(options, Mapping | None):
        options = dict(options or {})
        is_masked = "reset_mask" in options
        if is_masked:
            env_ids = _check_reset_mask(options.pop("reset_mask"), env_count)
    else:
        raise TypeError(f"options must be a dict, or a list with one for each env, not {options!r}.")
    return ResetArguments(env_ids, _check_seeds(seed, env_ids, ranks), options or None, is_masked)


def check_reset_support(run: Run, ranks: range, arguments: ResetArguments) -> None:
    """Raise if a simulator does not support the options or the partial seeding that its envs would get."""
    for group_ranks, simulator in run.slice_groups(ranks):
        start, stop = arguments.env_ids.searchsorted([group_ranks.start - ranks.start, group_ranks.stop - ranks.start])
        if start == stop:
            continue
        group_options = arguments.options[start:stop] if isinstance(arguments.options, list) else [arguments.options]
        option_keys = {key for env_options in group_options if env_options for key in env_options}
        if option_keys:
            _require_reset_options(simulator, option_keys)
        seed_count = sum(seed is not None for seed in arguments.seeds[start:stop]) if arguments.seeds else 0
        if 0 < seed_count < len(group_ranks):
            require_capability("partial_seed", simulator.options.env_id, simulator.traits())


def check_reset_options(run: Run, ranks: Sequence[int], options: Any) -> np.ndarray:
    """Return a dict or None for each of `ranks`. `options` is one value for all, a list, or `fn(rank)`."""
    if callable(options):  # The results are copied, because the function may return the same dict each time.
        options = [trees.deep_copy_value(options(rank)) for rank in ranks]
    env_options = broadcast_to_envs(options, len(ranks), "options")
    for value, indices in trees.group_by_identity(env_options):
        checked_options = None if value is None else check_dict("Each env's reset options", value)
        env_options[indices] = checked_options or None
        if not checked_options:
            continue
        if "reset_mask" in checked_options:
            raise ValueError("reset_mask applies to one call of reset(), so it cannot be in reset_options.")
        for simulator in {run.get_simulator(ranks[index]) for index in indices.tolist()}:
            _require_reset_options(simulator, checked_options)
            require_capability("partial_reset", simulator.options.env_id, simulator.traits(), "reset_options")
    return env_options


def broadcast_to_envs(values: Any, env_count: int, name: str) -> np.ndarray:
    """Return an object array from a sequence with one entry per env, or from one value for all.

    `name` is the parameter's name, for the error message.
    """
    if not is_sequence(values):
        values = [values] * env_count
    if len(values) != env_count:
        raise ValueError(f"A list of {name} needs one for each of the {env_count} envs, not {len(values)}.")
    return trees.make_object_array(list(values))


def check_shared_value(name: str, env_values: np.ndarray, env_count: int) -> None:
    """Raise OptionError unless `set_attr` gives all envs the same value, as a task on a device needs."""
    values = [value for value, _ in trees.group_by_identity(env_values)]
    if len(env_values) < env_count or not all(data_equivalence(value, values[0], exact=True) for value in values[1:]):
        raise OptionError(
            f"With engine='warp', all envs share the task's {name!r}, so set one value for all of them. For a value "
            "per env, declare it in the task's state_fields, and set 'data.<name>'."
        )


def check_env_ids(env_ids: Sequence[int] | np.ndarray | int, env_count: int) -> np.ndarray:
    """Return `env_ids` as a new array of distinct, valid indices, in the same order."""
    array = np.array(download_array(env_ids), ndmin=1)
    if array.ndim != 1 or not len(array):
        raise ValueError(f"env_ids must be a non-empty list of env indices, not {env_ids!r}.")
    if array.dtype.kind not in "iu":
        raise TypeError(f"env_ids must be integers, not {array.dtype}. For a mask, pass np.flatnonzero(mask).")
    sorted_ids = np.sort(array)
    if sorted_ids[0] < 0 or sorted_ids[-1] >= env_count or trees.any_true(sorted_ids[1:] == sorted_ids[:-1]):
        raise ValueError(f"env_ids must be distinct and from 0 to {env_count - 1}, not {array.tolist()}.")
    return array.astype(np.intp)


def _require_reset_options(simulator: Simulator, option_keys: Iterable[Any]) -> None:
    if not simulator.options.wrappers:  # A wrapper may read options that the simulator does not.
        require_capability("reset_options", simulator.options.env_id, simulator.traits(), sorted(option_keys, key=str))


def _check_options_list(options: Sequence[Any], env_count: int) -> list[dict[str, Any] | None] | None:
    """Return a copy of each env's options, or None if no env has any."""
    if len(options) != env_count or not all(isinstance(entry, Mapping | None) for entry in options):
        raise ValueError(f"A list of options needs a dict, or None, for each of the {env_count} envs, not {options!r}.")
    if any("reset_mask" in entry for entry in options if entry):
        raise ValueError("reset_mask must be in a single dict of options for all envs, not in a list of options.")
    if not any(options):
        return None
    return [dict(entry) if entry else None for entry in options]


def _check_reset_mask(mask: Any, env_count: int) -> np.ndarray:
    """Return the IDs of the envs that `mask` selects."""
    mask = np.asarray(download_array(mask))
    if mask.dtype != bool:
        raise TypeError(f"reset_mask must be boolean, not {mask.dtype}.")
    if mask.shape != (env_count,) or not mask.any():
        raise ValueError(f"reset_mask must have shape ({env_count},) and at least one True.")
    return np.flatnonzero(mask)


def _check_seeds(seed: Any, env_ids: np.ndarray, ranks: range) -> list[int | None] | None:
    """Return the seed for each of `env_ids`, or None if `seed` is None."""
    if seed is None:
        return None
    if not (is_sequence(seed) or isinstance(seed, np.ndarray)):
        first_seed = check_int("seed", seed) + ranks.start
        return [first_seed + env_id for env_id in env_ids.tolist()]
    if len(seed) != len(ranks):
        raise ValueError(f"A list of seeds needs one for each of the {len(ranks)} envs, not {len(seed)}.")
    return [None if seed[env_id] is None else check_int("Each seed", seed[env_id]) for env_id in env_ids.tolist()]
