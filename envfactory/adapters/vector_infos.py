"""Operations on the infos and final observations of a vector env's results."""

from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
from gymnasium import Space

from envfactory.utils import trees
from envfactory.utils.dtypes import make_stack_fn
from envfactory.utils.infos import InfoBlock, build_vector_info, split_vector_info
from envfactory.utils.trees import Tree

FINAL_STEP_KEYS = ("rollout", "restarted")
"""Top-level info keys that describe the final step, not the reset."""
EPISODE_END_KEYS = {"final_obs", "_final_obs", "final_info", "_final_info", "episode", "_episode"}


def make_final_obs_reader(space: Space) -> Callable[[Tree, dict[str, Any]], Tree]:
    """Return `read(obs, info)`, which returns a copy of `obs` with the final observation of each env that was reset."""
    stack_observations = make_stack_fn(space)

    def read_final_obs(obs: Tree, info: dict[str, Any]) -> Tree:
        final_obs = info.get("final_obs")
        if final_obs is not None and type(final_obs) is not np.ndarray:
            return final_obs  # With engine="warp" it has this layout already.
        result = trees.copy_leaves(obs)
        if final_obs is not None:
            rows = info["_final_obs"].nonzero()[0]
            if len(rows) == 1:  # This is the common case, and an integer index is much faster.
                trees.put_rows(result, rows.item(), final_obs[rows.item()])
            elif len(rows):
                trees.put_rows(result, rows, stack_observations(final_obs[rows].tolist(), None))
        return result

    return read_final_obs


def make_indexable(space: Space, obs: Any) -> Tree:
    """Convert variable-size leaves, which Gymnasium batches as tuples, to object arrays."""
    if type(obs) is np.ndarray:
        return obs
    return trees.map_leaves(
        lambda _, leaf: trees.make_object_array(leaf) if type(leaf) is tuple else leaf, trees.space_to_tree(space), obs
    )


def standardize_info(info: Any, row_count: int) -> dict[str, Any]:
    """Return a wrapper's info as a vector info in which every entry has one row per env and a mask."""
    if not isinstance(info, Mapping):
        return _merge_env_infos(info)
    result = dict(info)
    for key, values in info.items():
        if _is_mask(info, key) or key == "final_obs":
            continue
        if isinstance(values, Mapping):
            result[key] = standardize_info(values, row_count)
        elif not (isinstance(values, np.ndarray) and values.shape[:1] == (row_count,)):
            has_rows = isinstance(values, list | tuple) and len(values) == row_count
            env_values = values if has_rows else [values] * row_count
            result[key] = _merge_env_infos([{key: value} for value in env_values])[key]
        if f"_{key}" not in info:
            result[f"_{key}"] = np.ones(row_count, bool)
    return result


def add_missing_final_entries(info: dict[str, Any]) -> None:
    """Add the top-level entries that `info["final_info"]` lacks to it."""
    final_info = info["final_info"]
    for key, values in info.items():
        if key not in final_info and key not in EPISODE_END_KEYS and not _is_mask(info, key):
            final_info[key] = values
            final_info[f"_{key}"] = info[f"_{key}"] & info["_final_info"]


def mask_rows(info: dict[str, Any], selected: np.ndarray) -> dict[str, Any]:
    """Return `info` with its masks cleared outside the `selected` rows."""
    result = dict(info)
    for key, values in info.items():
        if _is_mask(info, key):
            result[key] = values & selected
        elif type(values) is dict:
            result[key] = mask_rows(values, selected)
    return result


def build_same_step_info(step_info: dict[str, Any], reset_info: dict[str, Any], is_ended: np.ndarray) -> dict[str, Any]:
    """Combine the infos of a step and of the following reset of the rows in `is_ended`, except for "final_obs"."""
    row_count = len(is_ended)
    step_info = {key: values for key, values in step_info.items() if key not in ("final_obs", "_final_obs")}
    env_infos = split_vector_info(step_info, row_count)
    reset_infos = split_vector_info(reset_info, row_count)
    final_infos: list[dict[str, Any]] = [{} for _ in range(row_count)]
    for row in is_ended.nonzero()[0].tolist():
        final_info = env_infos[row]
        if "episode" in reset_infos[row]:  # An Atari episode lost its last life during the no-op frames.
            final_info["episode"] = reset_infos[row]["episode"]
        env_infos[row] = reset_infos[row] | {key: final_info.pop(key) for key in FINAL_STEP_KEYS if key in final_info}
        if "episode" in final_info:
            env_infos[row]["episode"] = final_info["episode"]
        final_infos[row] = final_info
    return _merge_env_infos(env_infos) | {"final_info": _merge_env_infos(final_infos), "_final_info": is_ended.copy()}


def _merge_env_infos(env_infos: Any) -> dict[str, Any]:
    """Convert one dict per env to a vector info. Final observations and rollouts stay objects."""
    row_count = len(env_infos)
    object_keys = ("final_obs", "rollout")
    entries = [{key: value for key, value in info.items() if key not in object_keys} for info in env_infos]
    result = build_vector_info([InfoBlock(slice(0, row_count), entries)], row_count)
    for key in object_keys:
        mask = np.array([key in info for info in env_infos])
        if mask.any():
            result[key] = trees.make_object_array([info.get(key) for info in env_infos])
            result[f"_{key}"] = mask
    return result


def _is_mask(info: Mapping[Any, Any], key: Any) -> bool:
    return isinstance(key, str) and key.startswith("_") and key[1:] in info
