"""The names of MuJoCo's model and data fields, and the error for an unknown field. Importing this needs no MuJoCo."""

import functools
from collections.abc import Iterable
from typing import Any

import numpy as np

from envfactory.utils.names import format_suggestion

# The stages of `mj_forward`, as in `mjtStage`.
NONE, POSITION, VELOCITY, ACCELERATION = range(4)

STATE_FIELDS = {
    "time": "TIME",
    "qpos": "QPOS",
    "qvel": "QVEL",
    "act": "ACT",
    "history": "HISTORY",
    "qacc_warmstart": "WARMSTART",
    "ctrl": "CTRL",
    "qfrc_applied": "QFRC_APPLIED",
    "xfrc_applied": "XFRC_APPLIED",
    "eq_active": "EQ_ACTIVE",
    "mocap_pos": "MOCAP_POS",
    "mocap_quat": "MOCAP_QUAT",
    "userdata": "USERDATA",
    "plugin_state": "PLUGIN",
    "plastic": "PLASTIC",
}
"""The writable fields of `MjData`, each with the name of its `mjtState` component."""

POST_CONSTRAINT_FIELDS = frozenset({"cacc", "cfrc_int", "cfrc_ext"})
"""The fields that need `mj_rnePostConstraint` after their stage."""
SUBTREE_VELOCITY_FIELDS = frozenset({"subtree_linvel", "subtree_angmom"})
"""The fields that need `mj_subtreeVel` after their stage."""
RENDERING_FIELDS = frozenset({"cam_xpos", "cam_xmat", "light_xpos", "light_xdir"})
"""The fields that `Physics` computes correctly only with `computes_all_fields=True`."""

_POSITION_FIELDS = (
    *("xpos", "xquat", "xmat", "xipos", "xiquat", "ximat", "xanchor", "xaxis", "subtree_com", "cdof", "cinert", "crb"),
    *("geom_xpos", "geom_xmat", "geom_xquat", "site_xpos", "site_xmat", "site_xquat", "M", "ncon"),
    *("ten_length", "actuator_length", "flexvert_xpos", "flexedge_length", *RENDERING_FIELDS),
)
_VELOCITY_FIELDS = (
    *("cvel", "cdof_dot", "ten_velocity", "actuator_velocity", "flexedge_velocity", "qfrc_bias", "qfrc_passive"),
    *("qfrc_spring", "qfrc_damper", "qfrc_gravcomp", "qfrc_fluid", *SUBTREE_VELOCITY_FIELDS),
)
_ACCELERATION_FIELDS = (
    *("qacc", "qacc_smooth", "act_dot", "actuator_force", "qfrc_actuator", "qfrc_smooth", "qfrc_constraint"),
    *("sensordata", *POST_CONSTRAINT_FIELDS),
)
DERIVED_FIELD_STAGES = (
    dict.fromkeys(_POSITION_FIELDS, POSITION)
    | dict.fromkeys(_VELOCITY_FIELDS, VELOCITY)
    | dict.fromkeys(_ACCELERATION_FIELDS, ACCELERATION)
)
"""The stage that computes each read-only field. `sensordata` is complete at the maximum of `sensor_needstage`."""

_INTEGER_PARAMETER_SUFFIXES = (
    *("geom_contype", "geom_conaffinity", "body_contype", "body_conaffinity", "geom_condim", "geom_priority"),
    *("_group", "_matid", "_texid", "_texuniform", "_castshadow", "_sameframe", "limited", "light_active"),
    *("eq_active0", "iterations", "opt.disableactuator"),
)
"""Integer fields with other names are addresses, counts, types and flags, which define the model's structure."""


class UnknownFieldError(AttributeError):
    """A name is not that of a field."""


def make_unknown_field_error(name: str, known_names: Iterable[str], prefix: str = "") -> UnknownFieldError:
    """Return the error for `prefix + name`, with the closest of `known_names`. `prefix` is "data.", for example."""
    suggestion = format_suggestion(name, known_names, prefix)
    return UnknownFieldError(f"Unknown field {prefix + name!r}.{suggestion}")


def make_unknown_data_field_error(name: str, state_fields: Iterable[str]) -> UnknownFieldError:
    """Return the error for `data.<name>` in a task that declares `state_fields`."""
    import mujoco

    if hasattr(mujoco.MjData, name):
        return UnknownFieldError(
            f"data.{name} is not available for a batch of envs. For contacts and constraints, read data.cfrc_ext, "
            "data.qfrc_constraint, or a touch or contact sensor of the model."
        )
    error = make_unknown_field_error(name, [*state_fields, *STATE_FIELDS, *DERIVED_FIELD_STAGES], "data.")
    return UnknownFieldError(f"{error} A task declares its own fields in state_fields.")


def get_field(owner: Any, name: str, prefix: str = "") -> Any:
    """Return the attribute of `owner` with the dotted `name`, or raise `UnknownFieldError`."""
    for part in name.split("."):
        if not hasattr(owner, part):
            raise make_unknown_field_error(part, (known for known in dir(owner) if not known.startswith("_")), prefix)
        owner = getattr(owner, part)
        prefix += f"{part}."
    return owner


def assign_model_field(model: Any, field: str, values: Any) -> None:
    """Write one env's values of a field such as "geom_size" or "opt.gravity". Those of `bvh_aabb` are a prefix."""
    if field.startswith("opt."):
        setattr(model.opt, field.removeprefix("opt."), values)
    else:
        getattr(model, field)[: len(values)] = values


@functools.cache
def list_per_env_model_fields() -> frozenset[str]:
    """Return the `MjModel` fields that can differ between the envs of a batch, such as "geom_size" or "opt.gravity"."""
    import mujoco
    from mujoco.batch import MODEL_FIELDS

    model = mujoco.MjModel.from_xml_string("<mujoco/>")
    return frozenset(
        name
        for name in MODEL_FIELDS
        if name.endswith(_INTEGER_PARAMETER_SUFFIXES) or np.asarray(get_field(model, name)).dtype.kind == "f"
    )
