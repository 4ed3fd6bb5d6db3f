"""Many simulations of one MuJoCo model, stepped on MuJoCo's thread pool."""

import contextlib
import ctypes
import functools
import weakref
from collections.abc import Collection, Iterator
from typing import Any

import mujoco
import numpy as np

from envfactory.core.errors import RowError
from envfactory.tasks import field_names, mujoco_api
from envfactory.tasks.private import get_set_const_outputs
from envfactory.tasks.task import NotBatchableError, Rows
from envfactory.utils import private

NONE = field_names.NONE
POSITION = field_names.POSITION
VELOCITY = field_names.VELOCITY
ACCELERATION = field_names.ACCELERATION

PERSISTENT_MEMORY = 150_000
"""The bytes per simulation if each has a separate `MjData`."""
MIN_SECONDS_PER_THREAD = 25e-6
"""The physics time per step below which waking a thread costs more than the thread saves."""

_STATE_SPEC = int(mujoco.mjtState.mjSTATE_INTEGRATION)
_DISABLE_SENSORS = int(mujoco.mjtDisableBit.mjDSBL_SENSOR)
_DISABLE_ACTUATION = int(mujoco.mjtDisableBit.mjDSBL_ACTUATION)
_DISABLE_CONTACTS = int(mujoco.mjtDisableBit.mjDSBL_CONTACT)
_DISABLE_FORCES = int(mujoco.mjtDisableBit.mjDSBL_CONSTRAINT) | _DISABLE_ACTUATION


@contextlib.contextmanager
def _disable_unused_computations(model: mujoco.MjModel, sensor_names: Collection[str] | None) -> Iterator[None]:
    """Temporarily disable what only rendering and diagnostics need. The simulation stays bitwise equal.

    `model` is modified in place and restored, because a copy of its textures can take many MB.
    """
    enable_flags = model.opt.enableflags
    disable_flags = model.opt.disableflags
    arrays = (model.cam_mode, model.light_mode, model.sensor_needstage)
    original_arrays = [array.copy() for array in arrays]
    model.cam_mode[:] = mujoco.mjtCamLight.mjCAMLIGHT_FIXED
    model.light_mode[:] = mujoco.mjtCamLight.mjCAMLIGHT_FIXED
    model.opt.enableflags &= ~int(mujoco.mjtEnableBit.mjENBL_ENERGY)
    if sensor_names is not None:
        is_unused = [model.sensor(index).name not in sensor_names for index in range(model.nsensor)]
        model.sensor_needstage[is_unused] = NONE
    if not _can_have_contacts(model):
        model.opt.disableflags |= _DISABLE_CONTACTS
    try:
        yield
    finally:
        model.opt.enableflags = enable_flags
        model.opt.disableflags = disable_flags
        for array, original in zip(arrays, original_arrays, strict=True):
            array[:] = original


def _can_have_contacts(model: mujoco.MjModel) -> bool:
    all_types = np.bitwise_or.reduce(model.geom_contype)
    all_affinities = np.bitwise_or.reduce(model.geom_conaffinity)
    can_collide = ((model.geom_contype & all_affinities) | (model.geom_conaffinity & all_types)) != 0
    return len(set(model.geom_bodyid[can_collide])) >= 2 or model.npair > 0 or model.nflex > 0


def _estimate_substep_seconds(model: mujoco.MjModel) -> float:
    seconds_per_unit = 4e-6 if model.opt.integrator == mujoco.mjtIntegrator.mjINT_RK4 else 1e-6
    return (0.5 + 0.6 * model.nv) * seconds_per_unit


class _MemoryOwner:
    """Frees an `mjBatch` once neither its `Physics` nor any view of its memory is referenced."""

    def __init__(self, batch_address: int) -> None:
        finalizer = weakref.finalize(self, mujoco_api.load_library().mjb_deleteBatch, batch_address)
        finalizer.atexit = False


class Physics:
    """A batch of simulations. `qpos`, `qvel`, `act`, `ctrl` and all outputs are views with one row per simulation."""

    def __init__(
        self,
        model: mujoco.MjModel,
        row_count: int,
        substep_count: int,
        max_threads: int,
        persistent: bool = False,
        sensor_names: Collection[str] | None = None,
        computes_all_fields: bool = False,
    ) -> None:
        """Create `row_count` simulations of `model`.

        With `persistent`, each simulation has a separate `MjData`, which is kept between calls. With `sensor_names`,
        only those sensors are computed. With `computes_all_fields`, all sensors, the energy and the poses of tracking
        cameras and lights are.
        """
        mujoco_api.check_available()
        if model.opt.enableflags & int(mujoco.mjtEnableBit.mjENBL_SLEEP):
            raise NotBatchableError("its model enables sleeping, and a batch cannot save which bodies are asleep")
        self._library = mujoco_api.load_library()
        self._model = model
        self._row_count = row_count

        config = mujoco_api.BatchConfig()
        self._library.mjb_defaultConfig(ctypes.byref(config))
        self.step_cost = substep_count * _estimate_substep_seconds(model)
        """The approximate CPU seconds per step of one simulation."""
        config.nthread = max(1, min(max_threads, int(row_count * self.step_cost / MIN_SECONDS_PER_THREAD)))
        self.thread_count = config.nthread
        config.persistent = persistent
        error_buffer = ctypes.create_string_buffer(1000)
        self._model_flags = model.opt.disableflags
        with contextlib.nullcontext() if computes_all_fields else _disable_unused_computations(model, sensor_names):
            self._batch = self._library.mjb_makeBatch(
                private.get_struct_address(model), row_count, ctypes.byref(config), error_buffer, len(error_buffer)
            )
            self._default_flags = model.opt.disableflags
            is_force_sensor = model.sensor_needstage == ACCELERATION
            self._force_sensor_columns = np.flatnonzero(np.repeat(is_force_sensor, model.sensor_dim))
        if not self._batch:
            raise NotBatchableError(f"MuJoCo cannot batch this model: {error_buffer.value.decode()}")
        self._memory_owner = _MemoryOwner(self._batch)
        self._template_data = mujoco.MjData(model)
        self._timer_callback = mujoco_api.get_callback_pointer("time")
        self._callbacks = [mujoco_api.get_callback_pointer(name) for name in mujoco_api.CALLBACK_NAMES]
        self._outputs: dict[str, np.ndarray] = {}
        self._data_fields: dict[str, np.ndarray] = {}
        self.all_outputs: dict[str, np.ndarray] = {}
        """The views of the saved and unsaved outputs."""
        self.model_fields: dict[str, np.ndarray] = {}
        """The views of the fields that `expand_model_field` and `set_const` have expanded."""
        self.skips_unused_stages = True
        """Whether a step up to `VELOCITY` computes only the kinematics, the velocities and `sensordata`."""

        state_template = np.empty(mujoco.mj_stateSize(model, _STATE_SPEC))
        self.state = self._make_view(self._library.mjb_state(self._batch), state_template)
        self.qpos = self.get_data_field("qpos")
        self.qvel = self.get_data_field("qvel")
        self.act = self.get_data_field("act")
        self.ctrl = self.get_data_field("ctrl")
        self.qpos_qvel = self.state[:, 1 : 1 + model.nq + model.nv]  # Column 0 is the time.
        self._previous_state = self.state.copy()
        warnings_template = np.empty((int(mujoco.mjtWarning.mjNWARNING), 2), np.intc)
        self.warnings = self._make_view(self._library.mjb_warning(self._batch), warnings_template)
        """Per simulation and warning type: `lastinfo`, and the number of warnings since the last reset."""

    def _make_view(self, address: int, template: np.ndarray) -> np.ndarray:
        """Return a view of the memory at `address`, whose rows have the shape and dtype of `template`."""
        if not template.size:
            return np.empty((self._row_count, *template.shape), template.dtype)
        memory: Any = (ctypes.c_char * (self._row_count * template.nbytes)).from_address(address)
        memory.owner = self._memory_owner
        return np.frombuffer(memory, template.dtype).reshape(self._row_count, *template.shape)

    def get_state_columns(self, field: str) -> slice:
        """Return the columns of `state` that hold a state field."""
        component = int(getattr(mujoco.mjtState, f"mjSTATE_{field_names.STATE_FIELDS[field]}"))
        address = self._library.mjb_stateComponent(self._batch, component, None)
        start = (address - self.state.ctypes.data) // self.state.itemsize
        return slice(start, start + mujoco.mj_stateSize(self._model, component))

    def get_output(self, field: str) -> np.ndarray:
        """Return a view of an `MjData` field. A row is valid only if its last call has computed that field.

        The field becomes part of saved states, so request it during construction. Checkpoints depend on the order of
        the first requests.
        """
        if field not in self._outputs:
            self._outputs[field] = self.get_unsaved_output(field)
        return self._outputs[field]

    def get_unsaved_output(self, field: str) -> np.ndarray:
        """Return a view of an `MjData` field without adding it to saved states."""
        if field not in self.all_outputs:
            template = getattr(self._template_data, field)
            if isinstance(template, int):
                template = np.zeros((), np.intc)
            address = self._library.mjb_output(self._batch, field.encode(), None, None)
            self.all_outputs[field] = self._make_view(address, template)
        return self.all_outputs[field]

    def get_data_field(self, field: str) -> np.ndarray:
        """Return a view of a state field, which is writable and always float64, or of an unsaved output.

        An output is zero until the first call after its first request.
        """
        if field not in self._data_fields:
            if field in field_names.STATE_FIELDS:
                values = self.state[:, self.get_state_columns(field)]
                self._data_fields[field] = values.reshape(len(values), *np.shape(getattr(self._template_data, field)))
            elif field in field_names.DERIVED_FIELD_STAGES:
                self._data_fields[field] = self.get_unsaved_output(field)
            else:
                known_names = [*field_names.STATE_FIELDS, *field_names.DERIVED_FIELD_STAGES]
                raise field_names.make_unknown_field_error(field, known_names, "data.")
        return self._data_fields[field]

    def expand_model_field(self, field: str) -> np.ndarray:
        """Give each simulation a separate value of an `MjModel` field, and return a view of these values."""
        if field not in self.model_fields:
            template = np.asarray(field_names.get_field(self._model, field, "model."))
            if field not in field_names.list_per_env_model_fields():
                raise ValueError(f"model.{field} cannot differ between envs: it is an asset or the model's structure.")
            self.model_fields[field] = self._expand_field(field, template)
            if field.endswith(("_contype", "_conaffinity")) and self._default_flags != self._model_flags:
                self._default_flags = self._model_flags  # The new values may allow contacts.
                self._disable_flags.fill(self._default_flags)
        return self.model_fields[field]

    def _expand_field(self, field: str, template: np.ndarray) -> np.ndarray:
        size = ctypes.c_int()
        address = self._library.mjb_expand(self._batch, field.encode(), ctypes.byref(size), None)
        if field == "bvh_aabb":  # Only the bodies' volumes, which precede those of the meshes.
            template = template[: size.value // template.shape[1]]
        return self._make_view(address, template.astype(np.intc) if template.dtype == np.int64 else template)

    def get_model_fields(self) -> dict[str, np.ndarray]:
        """Return the views of all fields that `expand_model_field` and `set_const` have expanded."""
        return self.model_fields

    def set_const(self, rows: Rows) -> None:
        """Run `mj_setConst`, which also updates the collision bounds. It expands the fields whose values change."""
        self._call_batch_fn(self._library.mjb_setConst, rows)
        for field in self._constant_fields:
            if field not in self.model_fields and self._library.mjb_expanded(self._batch, field.encode(), None, None):
                self.expand_model_field(field)

    @functools.cached_property
    def _constant_fields(self) -> list[str]:
        """The fields that `set_const` can expand."""
        return [
            field
            for field in get_set_const_outputs(self._model)
            if field in field_names.list_per_env_model_fields() and getattr(self._model, field).size
        ]

    def get_state_arrays(self) -> list[np.ndarray]:
        return [self.state, self._previous_state, self.warnings, *self._outputs.values()]

    def reset(self, rows: Rows) -> None:
        """Run `mj_resetData`."""
        self._call_batch_fn(self._library.mjb_reset, rows, None, NONE)

    def forward(self, rows: Rows, stage: int = ACCELERATION) -> None:
        """Run `mj_forward` up to `stage`."""
        self._call_batch_fn(self._library.mjb_forward, rows, stage)

    def forward_without_actuation(self, rows: Rows, stage: int) -> None:
        """Run `mj_forward` up to `stage`, with `mjDSBL_ACTUATION` set."""
        if stage < ACCELERATION:  # Forces are computed in the last stage.
            self.forward(rows, stage)
            return
        self._forward_with_flags(rows, stage, _DISABLE_ACTUATION)

    def forward_without_constraints(self, rows: Rows, stage: int) -> None:
        """Run `mj_forward` up to `stage` without collision detection, which poses and velocities do not depend on."""
        self._forward_with_flags(rows, stage, _DISABLE_FORCES)

    def _forward_with_flags(self, rows: Rows, stage: int, disable_flags: int) -> None:
        self._disable_flags.fill(self._default_flags | disable_flags)
        try:
            self.forward(rows, stage)
        finally:
            self._disable_flags.fill(self._default_flags)

    def step(self, rows: Rows, substep_count: int, stage: int = NONE) -> None:
        """Run `mj_step` `substep_count` times, and then `mj_forward` up to `stage`."""
        self._previous_state[rows] = self.state[rows]
        can_skip = stage == VELOCITY and self.skips_unused_stages
        if can_skip and (substep_count > 2 or not len(self._force_sensor_columns)):
            self._step_with_fewer_computations(rows, substep_count)
        else:
            self._call_batch_fn(self._library.mjb_step, rows, substep_count, stage)

    def record_previous_state(self, rows: Rows) -> None:
        """Keep the current state as the one before the last step, for a step that runs in another batch."""
        self._previous_state[rows] = self.state[rows]

    def _step_with_fewer_computations(self, rows: Rows, substep_count: int) -> None:
        """Compute the same state and `sensordata`, but skip the sensors of early substeps and the final contacts."""
        flags = self._disable_flags
        default_flags = self._default_flags
        sensor_data = self._sensor_data
        has_force_sensors = len(self._force_sensor_columns) > 0
        try:
            flags.fill(default_flags | _DISABLE_SENSORS)
            if has_force_sensors:
                self._call_batch_fn(self._library.mjb_step, rows, substep_count - 1, NONE)
                flags.fill(default_flags)  # Force sensors are computed in the last substep.
                self._call_batch_fn(self._library.mjb_step, rows, 1, NONE)
                row_index = rows if isinstance(rows, slice) else rows[:, None]
                forces = sensor_data[row_index, self._force_sensor_columns]
            else:
                self._call_batch_fn(self._library.mjb_step, rows, substep_count, NONE)
            flags.fill(default_flags | _DISABLE_FORCES)
            self.forward(rows, VELOCITY)
            if has_force_sensors:
                sensor_data[row_index, self._force_sensor_columns] = forces
        finally:
            flags.fill(default_flags)

    @functools.cached_property
    def _disable_flags(self) -> np.ndarray:
        return self._expand_field("opt.disableflags", np.zeros((), np.intc))

    @functools.cached_property
    def _sensor_data(self) -> np.ndarray:
        return self.get_unsaved_output("sensordata")

    def compute_contact_forces(self, rows: Rows) -> None:
        """Run `mj_rnePostConstraint`. This requires `persistent=True`."""
        self._call_batch_fn(self._library.mjb_apply, rows, self._library.mj_rnePostConstraint, None, 0)
        self.forward(rows, NONE)  # Only copies the outputs.

    def compute_subtree_velocities(self, rows: Rows) -> None:
        """Run `mj_subtreeVel`. This requires `persistent=True`."""
        self._call_batch_fn(self._library.mjb_apply, rows, self._library.mj_subtreeVel, None, 0)
        self.forward(rows, NONE)

    def _call_batch_fn(self, function: Any, rows: Rows, *arguments: Any) -> None:
        if isinstance(rows, slice):
            indices = None
            index_count = 0
        else:
            indices = rows.astype(np.intc).tobytes()
            index_count = len(rows)
        # The Python bindings enable MuJoCo's profiler, which takes up to half of a step. A batch exposes no timers.
        timer_address = self._timer_callback.value
        self._timer_callback.value = None
        try:
            failure_count = function(self._batch, indices, index_count, *arguments)
        finally:
            if timer_address:  # Otherwise a batch in another thread has cleared the callback, and will restore it.
                self._timer_callback.value = timer_address
        if failure_count:
            for row in np.arange(self._row_count)[rows].tolist():
                message = self._library.mjb_error(self._batch, row)
                if message:
                    raise RowError(row) from mujoco.FatalError(message.decode())
            raise mujoco.FatalError(f"MuJoCo rejected a call to {function.__name__}.")

    def has_callbacks(self) -> bool:
        """Return whether a global MuJoCo callback is installed. A batch cannot call one that is written in Python."""
        return any(self._callbacks)

    @contextlib.contextmanager
    def suspend_callbacks(self) -> Iterator[None]:
        installed = [(callback, callback.value) for callback in self._callbacks if callback]
        try:
            for callback, _ in installed:
                callback.value = None
            yield
        finally:
            for callback, address in installed:
                callback.value = address

    def copy_to_data(self, model: mujoco.MjModel, data: mujoco.MjData, row: int, before_step: bool) -> None:
        """Load a row's state into `data`. With `before_step`, load the state and controls before its last step."""
        mujoco.mj_resetData(model, data)
        set_data_state(model, data, self.get_row_state(row, before_step))

    def get_row_state(self, row: int | np.ndarray, before_step: bool) -> np.ndarray:
        """Return a row's state. With `before_step`, return the state and controls before its last step."""
        return (self._previous_state if before_step else self.state)[row]

    def copy_from_data(self, model: mujoco.MjModel, data: mujoco.MjData, row: int) -> None:
        """Load the state and outputs of `data` into a row."""
        mujoco.mj_getState(model, data, self.state[row], _STATE_SPEC)
        self.copy_outputs_from_data(data, row)

    def copy_outputs_from_data(self, data: mujoco.MjData, row: int) -> None:
        for field, values in self.all_outputs.items():
            values[row] = getattr(data, field)


def set_data_state(model: mujoco.MjModel, data: mujoco.MjData, state: np.ndarray) -> None:
    """Load a row of `Physics.state` into `data`, and leave its derived fields unchanged."""
    mujoco.mj_setState(model, data, state, _STATE_SPEC)
