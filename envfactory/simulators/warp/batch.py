"""The envs of a task on MuJoCo Warp, as a `Batch` whose observations and actions are tensors."""

import copy
import functools
import math
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from gymnasium import Space, spaces
from gymnasium.error import ResetNeeded

from envfactory.config.options import Options
from envfactory.config.sensors import CAMERA_SENSOR_TYPES, SensorSpec
from envfactory.core.batch import Batch, Camera, Start, Step
from envfactory.core.errors import OptionError, make_state_mismatch_error
from envfactory.core.fields import normalize_field_name
from envfactory.core.protocols import CallArguments
from envfactory.core.sensors import Sensor, SensorFactory, make_sensor_factory
from envfactory.simulators.custom_task import outputs
from envfactory.simulators.custom_task.attributes import TaskAttributes
from envfactory.simulators.custom_task.cameras import TaskCameras
from envfactory.simulators.custom_task.identity import RNG_PURPOSE, check_identity, describe_task
from envfactory.simulators.custom_task.task_instances import TaskInstances
from envfactory.simulators.warp.cameras import WarpCameras
from envfactory.simulators.warp.definitions import TaskDefinition
from envfactory.simulators.warp.fields import WarpFields
from envfactory.simulators.warp.operations import Operations
from envfactory.simulators.warp.programs import Programs
from envfactory.simulators.warp.runners import CustomRunner, SuiteRunner
from envfactory.tasks.task import Info
from envfactory.tasks.warp.device import Device
from envfactory.tasks.warp.physics import WarpPhysics
from envfactory.tasks.warp.runtime import show_compile_progress
from envfactory.tasks.warp.task_arrays import Constants, TaskNamespace
from envfactory.utils import tensors, trees
from envfactory.utils.env_rngs import hash_seeds
from envfactory.utils.trees import Tree

_TIME_LIMIT_ATTRIBUTE = "_max_episode_steps"

# Checkpoints store these keys.
_IDENTITY_KEY = "identity"
_SIMULATION_KEY = "simulation"
_ATTRIBUTES_KEY = "attributes"


class WarpBatch(Batch):
    """`envfactory.core.protocols` has the contracts of the methods, and `step_on_device` that of a step."""

    def __init__(self, definition: TaskDefinition, options: Options, device: Device, seeds: Sequence[int]) -> None:
        self._definition = definition
        self._device = device
        self._row_count = len(seeds)
        self._has_started = np.zeros(self._row_count, bool)
        with show_compile_progress(f"Compiling {options.env_id} for {device.name}"):
            self._create_operations(options)
            self._operations.seed_rows(np.arange(self._row_count), hash_seeds(seeds, RNG_PURPOSE))
            self.observation_space = self._find_observation_space()
            self._cameras: WarpCameras | None = None
            if options.warp_sensors:
                self._cameras = WarpCameras(
                    self._operations, device, options.warp_sensors, definition.camera_defaults, options.frame_stack or 1
                )
        self._fields = WarpFields(self._operations)
        self._attributes = TaskAttributes(self._fields, self._tasks)
        self._identity = describe_task(self._runner.task, self._tasks.model_checksum, definition.settings)
        self.step_seconds = self._runner.task.dt
        self.step_limit = math.inf if options.max_episode_steps else definition.step_limit
        tensors.assign_items(self._programs.step_limits, slice(None), self.step_limit)
        self.sensors = self._make_state_sensors()
        self.sensors |= {name: functools.partial(self._open_camera_sensor, name) for name in CAMERA_SENSOR_TYPES}

    def _create_operations(self, options: Options) -> None:
        definition = self._definition
        device = self._device
        self._constants = Constants(device.name)
        with device.activate(), self._constants.activate():
            task = definition.task_class(
                copy.copy(definition.model), definition.settings, TaskNamespace(self._constants)
            )
            self._tasks = TaskInstances(task, self._row_count)
            physics = WarpPhysics(copy.copy(task.model), task.state_fields, self._row_count, device)
            self._runner = definition.runner_class(task, physics)
            action_space = definition.action_space or task.action_space
            self.action_space = action_space or outputs.make_action_space(task.model, type(task).__name__)
            if not trees.has_fixed_size(self.action_space):
                raise OptionError(f"engine='warp' needs actions of a fixed size, not {self.action_space}.")
            task.action_space = self.action_space
            self._programs = Programs(self._runner, self.action_space, options.repeat)
            self._operations = Operations(self._programs, device, self._constants, not options.randomize)

    def _find_observation_space(self) -> Space:
        """Run the trial, and return the declared space with float32 for float64, or else the space of its results."""
        runner = self._runner
        task = runner.task
        space = task.observation_space
        if space is not None and isinstance(runner, CustomRunner):
            outputs.check_observation_space(space, type(task).__name__)
            space = trees.tree_to_space(trees.map_leaves(_narrow_to_float32, trees.space_to_tree(space)))
            runner.observation_space_tree = trees.space_to_tree(space)
        self._operations.complete_changes()
        self._tasks.check_model_is_unchanged()
        if space is None:
            space = outputs.infer_observation_space(trees.download_tree(self._programs.start_outputs.obs))
        task.observation_space = space
        return space

    # Resets and steps.

    def _adopt_task_changes(self) -> None:
        """Use the instance that `set_attr` or `call` has given the envs."""
        task = self._tasks.shared_task
        if task is None:
            raise OptionError(
                "With engine='warp', all envs share the attributes of the task, but they have been given different "
                "values. Declare a value per env in state_fields, and set 'data.<name>'."
            )
        if task is not self._runner.task:
            self._runner.task = task
            self._operations.record_layout_change()
        if self._tasks.needs_model_check:
            self._tasks.check_model_is_unchanged()

    def reset(self, rows: np.ndarray, seeds: Sequence[int | None] | None, options: dict[str, Any] | None) -> Start:
        self._adopt_task_changes()
        seeds_by_row = (
            {row: seed for row, seed in zip(rows.tolist(), seeds, strict=True) if seed is not None} if seeds else {}
        )
        if seeds_by_row:
            self._operations.seed_rows(
                np.array(list(seeds_by_row)), hash_seeds(list(seeds_by_row.values()), RNG_PURPOSE)
            )
        self._has_started[rows] = True
        self._fields.record_reset(rows)
        return Start(None, self._operations.reset(rows))

    def refresh_start(self, rows: np.ndarray) -> Info:
        return self._operations.refresh_starts(rows)

    def advance(self, rows: np.ndarray, actions: Tree) -> Step:
        self._adopt_task_changes()
        return self._operations.launch_step(rows, actions)

    def finish_step(self, step: Step) -> bool:
        return self._operations.finish_step(step)

    def observe(self, rows: np.ndarray) -> Tree:
        return self._copy_rows(self._operations.obs, rows)

    def _copy_rows(self, tree: Tree, rows: np.ndarray) -> Tree:
        return trees.copy_rows(tree, slice(None) if len(rows) == self._row_count else rows)

    # Sensors and rendering.

    def _make_state_sensors(self) -> dict[str, SensorFactory]:
        """Return the sensor "state" of a built-in task, and a sensor for each entry of a dm_control observation."""
        runner = self._runner
        if isinstance(runner, CustomRunner):
            return {}
        columns = {"state": range(np.prod(self.observation_space.shape or ()))}
        if isinstance(runner, SuiteRunner):
            with self._operations.graphs.activate():
                entries = runner.compute_observation_entries()
            start = 0
            for name, values in entries.items():
                columns[name] = range(start, start + values.shape[1])
                start += values.shape[1]
        return {
            name: make_sensor_factory(
                spaces.Box(-np.inf, np.inf, (len(indices),)), functools.partial(self._read_columns, indices)
            )
            for name, indices in columns.items()
        }

    def _read_columns(self, columns: range, rows: np.ndarray) -> Tree:
        return self._copy_rows(self._operations.obs[:, columns.start : columns.stop], rows)

    @functools.cached_property
    def _opengl_cameras(self) -> TaskCameras:
        return TaskCameras(self._fields, self._definition.camera_defaults)

    def _open_camera_sensor(self, sensor_type: str, spec: SensorSpec) -> Sensor:
        sensor = self._cameras.open_sensor(sensor_type, spec) if self._cameras else None
        if sensor is not None:
            return sensor
        opengl_sensor = self._opengl_cameras.open_sensor(sensor_type, spec)
        return Sensor(
            opengl_sensor.space, lambda rows: tensors.upload_array(opengl_sensor.read(rows), self._device.name)
        )

    def render(self, rows: np.ndarray) -> Sequence[np.ndarray]:
        return list(self._opengl_cameras.frame_sensor.read(rows))

    def camera(self, row: int) -> Camera:
        return self._opengl_cameras.make_video_camera(row)

    def close(self) -> None:
        if "_opengl_cameras" in vars(self):
            self._opengl_cameras.close()
        self._operations.graphs.discard()
        vars(self).clear()  # This frees the device's memory, even if a traceback refers to the batch.

    # Attributes.

    def call(self, row: int, name: str, arguments: CallArguments) -> Any:
        if name == "buffer_sizes":
            return self._runner.physics.buffer_sizes
        if name == _TIME_LIMIT_ATTRIBUTE:
            limit = self._programs.step_limits[row].item()
            return math.ceil(limit) if limit < math.inf else limit
        with self._constants.activate():
            return self._attributes.call(row, normalize_field_name(name), arguments)

    def set_attr(self, row: int, name: str, value: Any) -> None:
        if name == _TIME_LIMIT_ATTRIBUTE:
            tensors.assign_items(self._programs.step_limits, row, value)
            self._operations.record_model_change(needs_constants=False)
            return
        name = normalize_field_name(name)
        if "." not in name and not isinstance(self._runner, CustomRunner):
            raise AttributeError(
                f"Cannot set {name!r}: engine='warp' has no Python envs. Pass it in env_specific_kwargs, or set a "
                "field such as 'model.body_mass' or 'data.qvel'."
            )
        self._attributes.set_attr(row, name, value)

    def read_field(self, rows: np.ndarray, name: str) -> Any:
        owner, _, field = normalize_field_name(name).partition(".")
        if owner == "model" and field:
            return self._copy_rows(self._fields.get_model_tensor(field), rows)
        if owner == "data" and field:
            return self._copy_rows(self._fields.get_data_tensor(field), rows)
        raise AttributeError(
            f"With engine='warp', a field must start with 'model.' or 'data.', unlike {name!r}. A task declares its "
            "own values per env in state_fields."
        )

    def write_fields(self, rows: np.ndarray, values: Mapping[str, np.ndarray]) -> None:
        self._attributes.write_fields(rows, {normalize_field_name(name): array for name, array in values.items()})

    # Saved states.

    def get_state(self, row: int) -> Any:
        if not self._has_started[row]:
            raise ResetNeeded("An env has no state before its first reset. Call reset() first.")
        return {
            _IDENTITY_KEY: self._identity,
            _SIMULATION_KEY: self._fields.get_state(row),
            _ATTRIBUTES_KEY: self._tasks.get_state(row),
        }

    def check_state(self, row: int, state: Any) -> None:
        try:
            check_identity(state[_IDENTITY_KEY], self._identity)
            is_valid = isinstance(state[_ATTRIBUTES_KEY], dict) and self._fields.is_valid_state(state[_SIMULATION_KEY])
        except (KeyError, TypeError, AttributeError) as error:
            raise make_state_mismatch_error(error) from error
        if not is_valid:
            raise make_state_mismatch_error("the shapes or types of its entries differ from this env's")

    def set_state(self, rows: np.ndarray, state: Any) -> None:
        self.check_state(rows.item(0), state)
        self._fields.set_state(rows, state[_SIMULATION_KEY])
        self._tasks.set_state(rows, state[_ATTRIBUTES_KEY])
        self._has_started[rows] = True


def _narrow_to_float32(space: Space) -> Space:
    if isinstance(space, spaces.Box) and space.dtype == np.float64:
        return spaces.Box(space.low.astype(np.float32), space.high.astype(np.float32))
    return space
