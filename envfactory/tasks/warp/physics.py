"""Many simulations of one model on MuJoCo Warp, as the source of a task's `data`."""

import contextlib
import functools
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any

import mujoco
import torch

from envfactory.tasks import field_names
from envfactory.tasks.data_view import FieldSource, make_read_only_error
from envfactory.tasks.task import Rows
from envfactory.tasks.warp import kernels
from envfactory.tasks.warp.device import Device, Graph, wp
from envfactory.tasks.warp.model import (
    CONTACT_OVERFLOWS,
    BufferSizes,
    count_bytes,
    estimate_buffer_sizes,
    make_data,
    mjw,
    put_model,
)
from envfactory.tasks.warp.model_fields import WarpModelFields
from envfactory.tasks.warp.task_arrays import TaskArray
from envfactory.tasks.warp.torch_private import get_write_count

NOTHING, POSES, SMOOTH, FORCES = range(4)
"""The levels of computation. Each includes the lower ones. `SMOOTH` is all that needs no contacts or constraints."""
_LEVEL_BY_STAGE = {field_names.POSITION: POSES, field_names.VELOCITY: SMOOTH, field_names.ACCELERATION: FORCES}
_LEVEL_EXCEPTIONS = {
    **dict.fromkeys(("crb", "M", "actuator_length", "actuator_force", "qfrc_actuator", "act_dot"), SMOOTH),
    "ncon": FORCES,
}
_CONSTRAINT_SENSORS = (
    "JOINTLIMITPOS",
    "JOINTLIMITVEL",
    "TENDONLIMITPOS",
    "TENDONLIMITVEL",
    "GEOMDIST",
    "GEOMNORMAL",
    "GEOMFROMTO",
)
_QUATERNION_FIELDS = {"xmat": "xquat", "ximat": "xiquat", "geom_xmat": "geom_xquat", "site_xmat": "site_xquat"}
"""MuJoCo Warp stores these orientations only as quaternions."""
_MEMORY_FACTOR = 3
"""The solver's scratch arrays, in each of several graphs, come on top of the `Data`."""
State = dict[str, torch.Tensor]


class WarpPhysics(FieldSource):
    """Every operation applies to all worlds, and needs the device to be active.

    Args:
        model: The model, with its default values.
        state_fields: The per-env shape of each of the task's own fields.
        world_count: The number of envs.
        device: The device of all arrays.

    Attributes:
        state: The writable fields of `data`, which stay in place when the buffers grow.
    """

    def __init__(
        self, model: mujoco.MjModel, state_fields: Mapping[str, tuple[int, ...]], world_count: int, device: Device
    ) -> None:
        super().__init__(lambda: model)
        self.model = model
        self.world_count = world_count
        self._device = device
        self.warp_model = put_model(model)
        self.model_fields = WarpModelFields(model, self.warp_model, world_count)
        self.buffer_sizes = estimate_buffer_sizes(model)
        self.data = self._allocate_data(self.buffer_sizes)
        self.overflow_flags = wp.to_torch(self.data.overflow)
        self._mujoco_state_names = [name for name in field_names.STATE_FIELDS if hasattr(self.data, name)]
        self.state = {name: self._view_array(getattr(self.data, name)) for name in self._mujoco_state_names}
        self._task_fields = {
            name: torch.zeros((world_count, *shape), dtype=torch.float32, device=device.name)
            for name, shape in state_fields.items()
        }
        self.state |= self._task_fields
        self._level = NOTHING
        self._completed_passes: set[Callable[..., None]] = set()
        """The passes after `mj_forward` that have run in the current state."""
        self._write_count = 0
        self._read_only_copies: list[tuple[str, torch.Tensor]] = []
        self._graphs: dict[Callable[..., None], Graph] = {}

    # Buffers.

    def _allocate_data(self, sizes: BufferSizes) -> Any:
        bytes_per_world = count_bytes(make_data(self.model, 2, sizes)) // 2
        subject = f"{self.world_count:,} envs with room for {sizes.constraint_count} constraints each"
        self._device.check_free_memory(_MEMORY_FACTOR * bytes_per_world * self.world_count, subject)
        return make_data(self.model, self.world_count, sizes)

    def resize_buffers(self, sizes: BufferSizes) -> None:
        """Replace the `Data`, and keep the state. Graphs must then be captured again."""
        self.discard_graphs()
        data = self._allocate_data(sizes)
        for name in (*self._mujoco_state_names, "overflow"):
            setattr(data, name, getattr(self.data, name))
        self.data = data
        self.buffer_sizes = sizes

    def discard_graphs(self) -> None:
        self._graphs.clear()

    def _view_array(self, array: Any) -> torch.Tensor:
        if array.size:
            return wp.to_torch(array)
        return torch.from_numpy(array.numpy()).to(self._device.name)  # It has no memory to share.

    def run_pass(self, function: Callable[[Any, Any], None]) -> None:
        """Call `function(warp_model, data)` through a graph, since launching its kernels from Python is slow."""
        if function not in self._graphs:
            self._graphs[function] = Graph(self._device, lambda: function(self.warp_model, self.data))
        self._graphs[function]()

    # Changing the state.

    def reset(self) -> None:
        """Run `mj_resetData`, and set the task's own fields to zero."""
        overflow_flags = self.overflow_flags.clone()
        self.run_pass(mjw.reset_data)
        self.overflow_flags.copy_(overflow_flags)
        for values in self._task_fields.values():
            values.zero_()
        self.set_level(NOTHING)

    def step(self, substep_count: int) -> None:
        """Run `mj_step`. The derived fields are then those of the last substep's start, and count as outdated."""
        self._place_static_geoms()
        for _ in range(substep_count):
            self.run_pass(mjw.step)
        self.set_level(NOTHING)

    def update_constants(self) -> None:
        """Run `mj_setConst`."""
        self.run_pass(_set_constants)

    def _place_static_geoms(self) -> None:
        if self.model_fields.may_move_static_geoms:
            self.run_pass(_place_static_geoms)

    # Derived fields.

    def set_level(self, level: int) -> None:
        """Declare the derived fields up to `level` as current, until the state is written."""
        self._level = level
        self._completed_passes.clear()
        self._write_count = self._count_writes()

    def _count_writes(self) -> int:
        return sum(get_write_count(self.state[name]) for name in self._mujoco_state_names)

    def find_level(self, names: Iterable[str]) -> int:
        """Return the level that computes all of the derived fields `names`."""
        return max(map(self._find_field_level, names), default=NOTHING)

    def _find_field_level(self, name: str) -> int:
        if name == "sensordata":
            return FORCES if field_names.ACCELERATION in self.model.sensor_needstage else SMOOTH
        return _LEVEL_EXCEPTIONS.get(name, _LEVEL_BY_STAGE[field_names.DERIVED_FIELD_STAGES[name]])

    @functools.cached_property
    def _smooth_pass(self) -> Callable[[Any, Any], None]:
        """`mj_step1` with actuation, without its contacts and constraints if nothing before the solver reads those."""
        model = self.model
        sensor_types = [getattr(mujoco.mjtSensor, f"mjSENS_{name}") for name in _CONSTRAINT_SENSORS]
        has_sensors = any(int(sensor_type) in model.sensor_type for sensor_type in sensor_types)
        has_adhesion = int(mujoco.mjtTrn.mjTRN_BODY) in model.actuator_trntype or model.geom_adhesion.any()
        return _compute_with_contacts if has_sensors or has_adhesion or model.pair_adhesion.any() else _compute_smooth

    def compute_level(self, level: int, has_actuation: bool = True) -> None:
        """Compute the derived fields up to `level` for the current state, unless they are current."""
        if level == NOTHING or (level <= self._level and self._write_count == self._count_writes()):
            return
        self._place_static_geoms()
        forward = mjw.forward if has_actuation else _forward_without_actuation
        self.run_pass({POSES: mjw.fwd_kinematics, SMOOTH: self._smooth_pass, FORCES: forward}[level])
        self.set_level(level)

    def compute_poses(self) -> None:
        """Compute the poses with Warp's operations alone, so that any device can capture this."""
        self.set_level(NOTHING)
        self.compute_level(POSES)

    def read_derived_field(self, name: str) -> torch.Tensor:
        """Return a field as the latest computation has left it, in MuJoCo's shape. It may be a view."""
        if name in field_names.POST_CONSTRAINT_FIELDS:
            self._complete_pass(mjw.rne_postconstraint)
        if name in field_names.SUBTREE_VELOCITY_FIELDS:
            self._complete_pass(mjw.subtree_vel)
        if name == "ncon":
            return self._count_contacts()
        if name in _QUATERNION_FIELDS:
            quaternions = getattr(self.data, _QUATERNION_FIELDS[name])
            matrices = torch.empty((*quaternions.shape, 3, 3), dtype=torch.float32, device=self._device.name)
            wp.launch(kernels.convert_to_matrices, quaternions.shape, [quaternions, wp.from_torch(matrices, wp.mat33)])
            return matrices.flatten(2)
        values = self._view_array(getattr(self.data, name))
        return values.flatten(2) if name == "cam_xmat" else values

    def _complete_pass(self, function: Callable[[Any, Any], None]) -> None:
        if function not in self._completed_passes:
            self.run_pass(function)
            self._completed_passes.add(function)

    def _count_contacts(self) -> torch.Tensor:
        data = self.data
        counts = torch.zeros(self.world_count, dtype=torch.int32, device=self._device.name)
        wp.launch(kernels.count_contacts, data.naconmax, [data.nacon, data.contact.worldid, wp.from_torch(counts)])
        return counts

    def detect_contacts(self) -> torch.Tensor:
        """Return whether each world has a contact in its current pose."""
        self.compute_level(POSES)
        self.run_pass(mjw.collision)
        return self._count_contacts() > 0

    def has_contact_overflow(self) -> bool:
        """Return whether contacts have been lost. This waits for the device."""
        return bool((self.overflow_flags & int(CONTACT_OVERFLOWS)).any())

    def compute_derived_field(self, name: str) -> torch.Tensor:
        """Return a field as after `mj_forward` in the current state. It may be a view."""
        if name not in field_names.DERIVED_FIELD_STAGES:
            raise field_names.make_unknown_data_field_error(name, self._task_fields)
        self.compute_level(self._find_field_level(name))
        return self.read_derived_field(name)

    # The task's `data`.

    def get_live_field(self, name: str) -> Any:
        return self.state[name].as_subclass(TaskArray) if name in self.state else None

    def compute_field(self, name: str, rows: Rows) -> Any:
        values = self.compute_derived_field(name).clone()
        self._read_only_copies.append((name, values))
        return values.as_subclass(TaskArray)

    @contextlib.contextmanager
    def check_writes(self, may_write_state: bool) -> Iterator[None]:
        """Raise AttributeError if the block writes to a derived field, or to the state without `may_write_state`."""
        self._read_only_copies.clear()
        write_counts = {} if may_write_state else {name: get_write_count(values) for name, values in self.state.items()}
        yield
        names = [name for name, values in self._read_only_copies if get_write_count(values)]
        names += [name for name, count in write_counts.items() if get_write_count(self.state[name]) != count]
        if names:
            raise make_read_only_error(f"data.{names[0]}")


def _compute_smooth(model: Any, data: Any) -> None:
    passes = (mjw.fwd_kinematics, mjw.crb, mjw.transmission, mjw.sensor_pos, mjw.fwd_velocity, mjw.sensor_vel)
    for run_pass in (*passes, mjw.fwd_actuation):
        run_pass(model, data)


def _compute_with_contacts(model: Any, data: Any) -> None:
    mjw.step1(model, data)
    mjw.fwd_actuation(model, data)


def _forward_without_actuation(model: Any, data: Any) -> None:
    flags = model.opt.disableflags
    model.opt.disableflags |= mjw.DisableBit.ACTUATION
    try:
        mjw.forward(model, data)
    finally:
        model.opt.disableflags = flags


def _set_constants(model: Any, data: Any) -> None:
    mjw.set_const(model, data, restore=False)


def _place_static_geoms(model: Any, data: Any) -> None:
    mjw.kinematics(model, data)
    inputs = [model.geom_bodyid, model.geom_pos, model.geom_quat, data.xpos, data.xquat]
    wp.launch(kernels.place_geoms, data.geom_xpos.shape, [*inputs, data.geom_xpos, data.geom_xquat])
