"""The methods of Gymnasium's and dm_control's objects that have no side effects, and so need no unbatching.

Names identify them, because a batched task runs only on unpatched library classes.
"""

from typing import Any

_ENV_QUERIES = {"has_wrapper_attr", "class_name", "wrapper_spec", "render", "state_vector", "get_body_com", "_get_obs"}
_ENV_QUERIES |= {"control_cost", "_get_ob", "_terminal", "_height", "observe"}
_DM_CONTROL_QUERIES = {"time", "timestep", "control_timestep", "control", "activation", "state", "position", "velocity"}
_DM_CONTROL_QUERIES |= {"get_state", "get_observation", "get_reward", "get_termination", "name2id", "id2name"}
_DM_CONTROL_QUERIES |= {"action_spec", "observation_spec", "reward_spec", "discount_spec"}
_QUERIES = frozenset(_ENV_QUERIES | _DM_CONTROL_QUERIES)

_MUJOCO_ACCESSORS = {"actuator", "body", "camera", "geom", "joint", "key", "light", "sensor", "site", "tendon"}
_ACCESSORS = frozenset({"get_wrapper_attr", *_MUJOCO_ACCESSORS})


def is_query(method: Any) -> bool:
    """Return whether `method` only computes a value from the env's state."""
    name = getattr(method, "__name__", "")
    module = getattr(method, "__module__", None) or ""
    if module.startswith("dm_control.suite.") and method.__qualname__.startswith("Physics."):
        return not name.startswith("_")  # A domain's Physics class adds only getters, such as torso_height.
    return name in _QUERIES


def is_accessor(method: Any) -> bool:
    """Return whether `method` only looks up a component of the env, through which the env can be modified."""
    return getattr(method, "__name__", "") in _ACCESSORS
