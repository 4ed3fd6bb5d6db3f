"""The envs of a user's task, as a `Batch`."""

import copy
import functools
import math
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from gymnasium.error import ResetNeeded

from envfactory.config.options import Options
from envfactory.config.sensors import CAMERA_SENSOR_TYPES, SensorSpec
from envfactory.core.batch import Batch, Camera, Start, Step
from envfactory.core.errors import make_state_mismatch_error
from envfactory.core.protocols import CallArguments
from envfactory.core.sensors import Sensor
from envfactory.simulators.custom_task.attributes import TaskAttributes
from envfactory.simulators.custom_task.cameras import TaskCameras
from envfactory.simulators.custom_task.identity import RNG_PURPOSE, check_identity, describe_task
from envfactory.simulators.custom_task.outputs import make_action_space
from envfactory.simulators.custom_task.runner import TaskRunner
from envfactory.simulators.custom_task.simulation import Simulation
from envfactory.simulators.custom_task.task_instances import TaskInstances
from envfactory.tasks.mujoco_task import MujocoTask
from envfactory.tasks.task import Info
from envfactory.utils.env_rngs import EnvRngs
from envfactory.utils.trees import Tree

# Checkpoints store these keys.
_IDENTITY_KEY = "identity"
_STEP_COUNT_KEY = "steps"
_RNG_KEY = "rng"
_SIMULATION_KEY = "simulation"
_ATTRIBUTES_KEY = "attributes"


class CustomTaskBatch(Batch):
    """Adds seeds, the time limit, cameras and saved states to a task. `envfactory.core.protocols` has the contracts.

    Args:
        task: The instance that all envs start with.
        settings: The settings of `task`, which a saved state must have been created with.
        seeds: The initial seed of each env.
        max_threads: The number of threads for `mujoco.batch` and for the Warp renderer.
        is_serial: Whether to run one simulation at a time, without `mujoco.batch`.
        options: The options of the run.
    """

    def __init__(
        self,
        task: MujocoTask,
        settings: Mapping[str, Any],
        seeds: Sequence[int],
        max_threads: int,
        is_serial: bool,
        options: Options,
    ) -> None:
        row_count = len(seeds)
        self._rngs = EnvRngs(seeds, RNG_PURPOSE)
        self._tasks = TaskInstances(task, row_count)
        self._identity = describe_task(task, self._tasks.model_checksum, settings)
        model = copy.copy(task.model)  # A write to `task.model` is an error, and must not reach the physics.
        physics_threads = None if is_serial else max_threads
        self._simulation = Simulation(model, task.state_fields, row_count, task.frame_skip, physics_threads)
        self._options = options
        self._max_threads = max_threads
        self._runner = TaskRunner(self._simulation, self._tasks, self._rngs)
        self._attributes = TaskAttributes(self._simulation, self._tasks)
        self._step_counts = np.zeros(row_count, np.int64)
        self._has_started = np.zeros(row_count, bool)
        if task.action_space is None:
            task.action_space = make_action_space(task.model, type(task).__name__)
        task.observation_space = self._runner.observation_space
        self.action_space = task.action_space
        self.observation_space = task.observation_space
        self.step_seconds = task.dt
        self.step_limit = (not options.max_episode_steps and task.max_episode_steps) or math.inf
        self.sensors = {name: functools.partial(self._open_sensor, name) for name in CAMERA_SENSOR_TYPES}

    def reset(self, rows: np.ndarray, seeds: Sequence[int | None] | None, options: dict[str, Any] | None) -> Start:
        if seeds is not None:
            self._rngs.seed_rows(rows, seeds)
        self._runner.reset_rows(rows)
        self._step_counts[rows] = 0
        self._has_started[rows] = True
        return Start(None, self._runner.compute_info(rows))

    def refresh_start(self, rows: np.ndarray) -> Info:
        return self._runner.compute_info(rows)

    def advance(self, rows: np.ndarray, actions: Tree) -> Step:
        reward, terminated, info = self._runner.step_rows(rows, actions)
        step_counts = self._step_counts[rows] + 1
        self._step_counts[rows] = step_counts
        return Step(None, reward, terminated, step_counts >= self.step_limit, info)

    def observe(self, rows: np.ndarray) -> Tree:
        return self._runner.compute_observation(rows)

    # Rendering.

    @functools.cached_property
    def _cameras(self) -> TaskCameras:
        return TaskCameras(self._simulation)

    @functools.cached_property
    def _warp_sensors(self) -> Any:
        from envfactory.tasks.warp.render_sensors import WarpSensors  # Imports the optional Warp.

        scene = self._cameras.get_default_scene()
        return WarpSensors(self._options, scene, self._cameras.load_scene, len(self._step_counts), self._max_threads)

    def _open_sensor(self, name: str, spec: SensorSpec) -> Sensor:
        if spec.renderer == "warp":
            return self._warp_sensors.open_sensor(name, spec)
        return self._cameras.open_sensor(name, spec)

    def render(self, rows: np.ndarray) -> Sequence[np.ndarray]:
        return list(self._cameras.frame_sensor.read(rows))

    def camera(self, row: int) -> Camera:
        return self._cameras.make_video_camera(row)

    def close(self) -> None:
        if "_cameras" in vars(self):
            self._cameras.close()
        if "_warp_sensors" in vars(self):
            self._warp_sensors.close()

    # Attributes.

    def call(self, row: int, name: str, arguments: CallArguments) -> Any:
        return self._attributes.call(row, name, arguments)

    def set_attr(self, row: int, name: str, value: Any) -> None:
        self._attributes.set_attr(row, name, value)

    def read_field(self, rows: np.ndarray, name: str) -> np.ndarray:
        return self._attributes.read_field(rows, name)

    def write_fields(self, rows: np.ndarray, values: Mapping[str, np.ndarray]) -> None:
        self._attributes.write_fields(rows, values)

    # Saved states.

    def get_state(self, row: int) -> Any:
        if not self._has_started[row]:
            raise ResetNeeded("An env has no state before its first reset. Call reset() first.")
        return {
            _IDENTITY_KEY: self._identity,
            _STEP_COUNT_KEY: self._step_counts.item(row),
            _RNG_KEY: self._rngs.get_state(row),
            _SIMULATION_KEY: self._simulation.get_state(row),
            _ATTRIBUTES_KEY: self._tasks.get_state(row),
        }

    def check_state(self, row: int, state: Any) -> None:
        try:
            check_identity(state[_IDENTITY_KEY], self._identity)
            is_valid = (
                type(state[_STEP_COUNT_KEY]) is int
                and type(state[_RNG_KEY]) is int
                and 0 <= state[_RNG_KEY] < 2**64
                and isinstance(state[_ATTRIBUTES_KEY], dict)
                and self._simulation.is_valid_state(state[_SIMULATION_KEY])
            )
        except (KeyError, TypeError, AttributeError) as error:
            raise make_state_mismatch_error(error) from error
        if not is_valid:
            raise make_state_mismatch_error("the shapes or types of its entries differ from this env's")

    def set_state(self, rows: np.ndarray, state: Any) -> None:
        self.check_state(rows.item(0), state)
        self._simulation.set_state(rows, state[_SIMULATION_KEY])
        self._tasks.set_state(rows, state[_ATTRIBUTES_KEY])
        self._rngs.set_state(rows, state[_RNG_KEY])
        self._step_counts[rows] = state[_STEP_COUNT_KEY]
        self._has_started[rows] = True
