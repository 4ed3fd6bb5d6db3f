"""Resolves conflicts between the envs' info keys and the keys that the vector env adds."""

from typing import Any

RESERVED_INFO_KEYS = ("episode", "final_obs", "final_info", "restarted")
"""Always reserved. `record_rollouts` also reserves "rollout", next-step mode "is_first", and `recv` "env_id"."""


def rename_reserved_info_key(info: dict[str, Any], key: str) -> None:
    """Rename the entry `key` of a vector info, and its mask, to `env_<key>`. An entry of that name is renamed first."""
    new_key = f"env_{key}"
    if new_key in info:
        rename_reserved_info_key(info, new_key)
    info[new_key] = info.pop(key)
    info[f"_{new_key}"] = info.pop(f"_{key}")
