"""Prepares a model for MuJoCo Warp, and sizes its contact and constraint buffers."""

import copy
from typing import Any, NamedTuple

import mujoco
import numpy as np

from envfactory.core.errors import OptionError
from envfactory.tasks.warp.runtime import import_warp

wp, mjw = import_warp()

CONTACT_OVERFLOWS = mjw.OverflowType.BROADPHASE | mjw.OverflowType.NARROWPHASE | mjw.OverflowType.CCD
CONSTRAINT_OVERFLOWS = mjw.OverflowType.NEFC | mjw.OverflowType.NJMAX_NNZ
_CONTACTS_PER_GEOM = 2
_MAX_INITIAL_CONTACT_ROWS = 48
"""Few of a model's geoms touch anything at the same time, and unused rows cost time."""
_ROWS_PER_EQUALITY = 6
_ROW_COUNT_MULTIPLE = 16


class BufferSizes(NamedTuple):
    """The capacities per env. The envs share their contacts' buffer, so only the mean number of those has to fit."""

    contact_count: int
    constraint_count: int

    def grow(self, overflow_flags: int) -> "BufferSizes":
        """Double each size that `overflow_flags`, of MuJoCo Warp's `OverflowType`, reports as exceeded."""
        return BufferSizes(
            self.contact_count * (2 if overflow_flags & CONTACT_OVERFLOWS else 1),
            self.constraint_count * (2 if overflow_flags & CONSTRAINT_OVERFLOWS else 1),
        )


def estimate_buffer_sizes(model: mujoco.MjModel) -> BufferSizes:
    """Return sizes for all limits, friction losses and equalities, and for two contacts per moving geom."""
    can_collide = (model.geom_contype | model.geom_conaffinity).astype(bool)
    geom_count = np.count_nonzero(can_collide & (model.body_weldid[model.geom_bodyid] > 0))
    contact_count = int(_CONTACTS_PER_GEOM * (geom_count + model.npair) + model.nflexvert)
    if model.opt.disableflags & mujoco.mjtDisableBit.mjDSBL_CONTACT:
        contact_count = 0
    rows_per_contact = max(1, 2 * (max([1, *model.geom_condim[can_collide], *model.pair_dim]) - 1))
    row_flags = (model.jnt_limited, model.tendon_limited, model.dof_frictionloss, model.tendon_frictionloss)
    row_count = sum(map(np.count_nonzero, row_flags)) + _ROWS_PER_EQUALITY * model.neq
    row_count += min(contact_count * rows_per_contact, _MAX_INITIAL_CONTACT_ROWS)
    return BufferSizes(max(1, contact_count), int(row_count // _ROW_COUNT_MULTIPLE + 1) * _ROW_COUNT_MULTIPLE)


def needs_other_solver(model: mujoco.MjModel) -> bool:
    """Return whether `put_model` replaces the solver by Newton's, because MuJoCo Warp has no PGS."""
    return model.opt.solver == mujoco.mjtSolver.mjSOL_PGS


def put_model(model: mujoco.MjModel) -> Any:
    """Return the `mujoco_warp.Model` on the active device, with repeatable results and without printed warnings.

    Raises:
        OptionError: MuJoCo Warp does not support the model.
    """
    if needs_other_solver(model):
        model = copy.copy(model)
        model.opt.solver = mujoco.mjtSolver.mjSOL_NEWTON
    try:
        warp_model = mjw.put_model(model)
    except (NotImplementedError, ValueError) as error:
        raise OptionError(f"MuJoCo Warp does not support this model: {error} Change it, or omit engine.") from error
    warp_model.opt.warn_overflow = False
    warp_model.opt.deterministic = True
    return warp_model


def make_data(model: mujoco.MjModel, world_count: int, sizes: BufferSizes) -> Any:
    """Return a `mujoco_warp.Data` on the active device."""
    return mjw.make_data(model, world_count, nconmax=sizes.contact_count, njmax=sizes.constraint_count)


def count_bytes(struct: Any) -> int:
    """Return the size of the Warp arrays in a struct of MuJoCo Warp, such as a `Data`."""
    if isinstance(struct, wp.array):
        return struct.capacity
    return sum(map(count_bytes, vars(struct).values())) if hasattr(struct, "__dataclass_fields__") else 0
