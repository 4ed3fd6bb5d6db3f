"""The values of a model's fields in each world of MuJoCo Warp."""

import functools
from typing import Any

import mujoco
import numpy as np
import torch

from envfactory.tasks import field_names
from envfactory.tasks.warp import render_fields
from envfactory.tasks.warp.runtime import import_warp

wp, mjw = import_warp()

_CONSTANT_FIELDS = (
    *("body_subtreemass", "body_invweight0", "dof_invweight0", "dof_length", "actuator_acc0", "eq_data", "wrap_prm"),
    *("geom_aabb", "geom_rbound", "geom_fluid", "tendon_length0", "tendon_invweight0"),
    *("cam_pos0", "cam_poscom0", "cam_mat0", "light_pos0", "light_poscom0", "light_dir0"),
)
"""The fields that `set_const` computes."""
_APPEARANCE_FIELDS = render_fields.MODEL_FIELDS.keys() - {"geom_size", "geom_dataid"}
_STRUCTURAL_FIELDS = frozenset(
    {"jnt_axis", "qpos_spring", "geom_dataid", "tree_sleep_policy", "wrap_capstan", "sensor_delay", "sensor_interval"}
    | {"geom_fluid"}
)
"""MuJoCo Warp has a value per world, but derives other values from the default one."""
_FIELDS_WITH_DISABLED_ZEROS = frozenset(
    {"opt.density", "opt.viscosity", "opt.wind", "tendon_stiffness", "tendon_stiffnesspoly", "tendon_damping"}
    | {"tendon_dampingpoly", "actuator_armature", "actuator_damping", "actuator_dampingpoly", "actuator_delay"}
)
"""MuJoCo Warp skips the computation that uses one of these if its default is all zeros."""
_FLUID_FIELDS = ("opt.density", "opt.viscosity", "opt.wind")
_POSE_FIELDS = frozenset({"geom_pos", "geom_quat", "body_pos", "body_quat"})


class WarpModelFields:
    """Gives a field a value per world at its first write. The methods need the device to be active.

    Attributes:
        per_world: The live tensor of each field that has a value per world, in MuJoCo's shapes.
        renderer_fields: Those that MuJoCo Warp's model lacks, as Warp arrays.
    """

    def __init__(self, model: mujoco.MjModel, warp_model: Any, world_count: int) -> None:
        self._model = model
        self._warp_model = warp_model
        self._world_count = world_count
        self._device = str(wp.get_device())
        self._defaults: dict[str, torch.Tensor] = {}
        self.per_world: dict[str, torch.Tensor] = {}
        self.renderer_fields: dict[str, Any] = {}

    @property
    def may_move_static_geoms(self) -> bool:
        return not _POSE_FIELDS.isdisjoint(self.per_world)

    def get_default(self, field: str) -> torch.Tensor:
        """Return the model's value with a leading axis of length 1, and with floats as float32."""
        if field not in self._defaults:
            values = np.array(field_names.get_field(self._model, field, "model."))[None]
            if values.dtype.kind not in "biuf":
                raise AttributeError(f"model.{field} is not a numeric field.")
            dtype = torch.float32 if values.dtype.kind == "f" else None
            self._defaults[field] = torch.from_numpy(values).to(self._device, dtype)
        return self._defaults[field]

    def get_values(self, field: str) -> torch.Tensor:
        """Return a view with one row per world."""
        if field in self.per_world:
            return self.per_world[field]
        default = self.get_default(field)
        return default.expand(self._world_count, *default.shape[1:])

    def check_writable(self, field: str) -> None:
        """Raise AttributeError unless a write to `field` has the same effect as in MuJoCo."""
        default = self.get_default(field)
        array = self._get_warp_array(field)
        if field in _APPEARANCE_FIELDS:
            return
        has_world_axis = field in self.per_world or (
            array is not None and array.shape[:1] == (1,) and wp.to_torch(array).ndim >= default.ndim
        )
        if not has_world_axis or field in _STRUCTURAL_FIELDS or not default.is_floating_point():
            raise AttributeError(
                f"With engine='warp', model.{field} cannot change after the envs are built. Set it in the model's XML, "
                "or omit engine."
            )
        enabling_fields = _FLUID_FIELDS if field in _FLUID_FIELDS else (field,)
        is_enabled = any(np.any(field_names.get_field(self._model, name)) for name in enabling_fields)
        if field in _FIELDS_WITH_DISABLED_ZEROS and not is_enabled:
            raise AttributeError(
                f"With engine='warp', model.{field} cannot change, because it is 0 in the model and MuJoCo Warp has "
                "disabled it. Give it a small value in the model's XML."
            )

    def check_values(self, field: str, values: np.ndarray) -> None:
        """Raise ValueError for values, with one row per env, that MuJoCo rejects and MuJoCo Warp would misuse."""
        if field in ("body_ipos", "body_iquat"):
            is_changed = ~np.isclose(values, getattr(self._model, field)).all((0, 2))
            for body_id in np.flatnonzero(is_changed & (self._model.body_simple > 0) & (self._model.body_dofnum > 0)):
                raise ValueError(
                    f"model.{field} of body {body_id} cannot change, because the body is compiled as simple. Give it "
                    'simple="false" in the model\'s XML.'
                )

    def affects_constants(self, field: str) -> bool:
        """Return whether `set_const` must follow a write to `field`."""
        return field not in _APPEARANCE_FIELDS

    def expand(self, field: str) -> None:
        """Give `field` a value per world. This replaces an array, so graphs must be captured again."""
        if field in self.per_world:
            return
        values = self.get_values(field)
        array = self._get_warp_array(field)
        if field in _APPEARANCE_FIELDS and (array is None or array.shape[0] != 1 or array.ndim == 1):
            dtype = render_fields.MODEL_FIELDS[field]
            array = render_fields.repeat_field(getattr(self._model, field), dtype, self._world_count)
            self.renderer_fields[field] = array
        elif array.size:
            array = wp.array(np.repeat(array.numpy(), self._world_count, axis=0), dtype=array.dtype)
            owner_name, _, name = field.rpartition(".")
            setattr(getattr(self._warp_model, owner_name) if owner_name else self._warp_model, name, array)
        self.per_world[field] = wp.to_torch(array).view(values.shape) if array.size else values.clone()

    def list_constant_fields(self) -> list[str]:
        """Return the fields that `set_const` writes in this model. They need a value per world before it runs."""
        return [field for field in _CONSTANT_FIELDS if self.get_default(field).numel()]

    def _get_warp_array(self, field: str) -> Any:
        array = functools.reduce(lambda owner, name: getattr(owner, name, None), field.split("."), self._warp_model)
        return array if isinstance(array, wp.array) else None
