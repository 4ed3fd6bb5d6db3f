"""Reads and writes the fields of one Python env, and keeps MuJoCo's derived quantities consistent with them."""

import contextlib
import sys
from collections.abc import Callable, Iterator, Mapping
from typing import Any

from gymnasium import Env, Wrapper

from envfactory.core.errors import OptionError
from envfactory.core.fields import convert_to_attribute_type, find_struct_name
from envfactory.single_env.attributes import set_env_attribute
from envfactory.tasks.field_names import STATE_FIELDS, get_field, make_unknown_field_error
from envfactory.utils import private


def read_env_field(env: Env, name: str) -> Any:
    """Return the attribute with the dotted `name`, without a copy. The error for an unknown one has suggestions."""
    first_name, _, other_names = name.partition(".")
    try:
        value = env.get_wrapper_attr(first_name)
    except AttributeError:
        raise make_unknown_field_error(first_name, _list_attribute_names(env)) from None
    return get_field(value, other_names, f"{first_name}.") if other_names else value


def write_env_fields(env: Env, values: Mapping[str, Any]) -> None:
    """Assign each dotted name in the type of its current value, then update the constants of a changed `MjModel`."""
    changed_model = None
    for name, value in values.items():
        set_env_attribute(env, name, convert_to_attribute_type(value, read_env_field(env, name)))
        changed_model = find_mujoco_struct(env, name, "model") or changed_model
    if changed_model:
        from envfactory.tasks.model_constants import update_model_constants  # Imports the optional mujoco.

        update_model_constants(changed_model)


def find_mujoco_struct(env: Env, name: str, struct_name: str) -> Any:
    """Return the `MjModel` or `MjData` that has the field `name`, or None. `struct_name` is "model" or "data"."""
    mujoco = sys.modules.get("mujoco")
    owner_name = find_struct_name(name, struct_name)
    if mujoco is None or owner_name is None:
        return None
    owner = read_env_field(env, owner_name)
    struct = getattr(owner, "ptr", owner)  # dm_control wraps the structs.
    return struct if isinstance(struct, mujoco.MjModel | mujoco.MjData) else None


def check_is_state_field(name: str) -> None:
    """Raise OptionError if MuJoCo recomputes the field `name` in each step. A task's own fields are writable."""
    mujoco = sys.modules.get("mujoco")
    field = name.rpartition(".")[2]
    if mujoco and hasattr(mujoco.MjData, field) and field not in STATE_FIELDS:
        raise OptionError(
            f"Cannot randomize {name!r}, which MuJoCo computes from the state. The writable fields of data are: "
            f"{', '.join(STATE_FIELDS)}."
        )


def check_initial_state_is_editable(env: Env, name: str) -> None:
    """Raise OptionError unless `edit_initial_state` supports `env`. `name` is the field, for the message."""
    base_env = env.unwrapped
    is_mujoco_env = hasattr(base_env, "reset_model") and private.get_observation_method(base_env) is not None
    if not is_mujoco_env and not hasattr(base_env, "refresh_start"):
        raise OptionError(
            f"Cannot randomize {name!r} at a reset, because {type(base_env).__name__} lacks the methods reset_model "
            "and _get_obs of Gymnasium's MuJoCo envs, which the first observation needs. Define them, or draw the "
            "values in the env's reset."
        )


@contextlib.contextmanager
def edit_initial_state(env: Env, edit: Callable[[], None]) -> Iterator[None]:
    """Make the resets of a MuJoCo env call `edit` after sampling the state, and before observing it.

    This intercepts a method of the innermost env, so that all wrappers process the edited observation.
    """
    base_env: Any = env.unwrapped
    method_name = "begin_episode" if hasattr(base_env, "refresh_start") else "reset_model"
    original_method = getattr(base_env, method_name)
    is_instance_attribute = method_name in vars(base_env)

    def reset_and_edit(*args: Any) -> Any:
        result = original_method(*args)
        edit()
        if method_name == "begin_episode":
            base_env.refresh_start()
            return result
        sys.modules["mujoco"].mj_forward(base_env.model, base_env.data)
        return private.get_observation_method(base_env)()

    setattr(base_env, method_name, reset_and_edit)
    try:
        yield
    finally:
        if is_instance_attribute:
            setattr(base_env, method_name, original_method)
        else:
            delattr(base_env, method_name)


def _list_attribute_names(env: Env) -> list[str]:
    names = [name for name in dir(env) if not name.startswith("_")]
    return names + _list_attribute_names(env.env) if isinstance(env, Wrapper) else names
