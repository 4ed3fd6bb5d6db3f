"""A batch of a mirrored task, whose rows become Python envs when the user modifies them. Other rows stay batched."""

import contextlib
import copy
import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np
from gymnasium.utils.env_checker import data_equivalence

from envfactory.config.sensors import SensorSpec
from envfactory.core.batch import Camera, Start, Step
from envfactory.core.batch_features import call_attribute
from envfactory.core.errors import RowError
from envfactory.core.sensors import Sensor
from envfactory.core.unbatching import CALLBACK_CAUSE, UnbatchListener
from envfactory.simulator import Simulator
from envfactory.simulators.fallback.mirrored_task import MirroredTask
from envfactory.simulators.fallback.python_envs import PythonEnv, UnbatchedRows, merge_arrays, merge_infos, merge_steps
from envfactory.simulators.fallback.warp_sensors import EnvWarpSensors
from envfactory.single_env.attribute_proxy import make_proxy_or_copy
from envfactory.tasks.batch import TaskBatch
from envfactory.tasks.row_states import is_row_state
from envfactory.tasks.task import ALL_ROWS, Info
from envfactory.utils import trees

_FIRST_ROW = np.zeros(1, np.intp)
_ACTION_DTYPES = frozenset(map(np.dtype, (np.float32, np.float64, np.int64)))
"""The action dtypes for which tasks reproduce their libraries' rounding."""
_SPACE_NAMES = ("action_space", "observation_space")


class FallbackBatch(TaskBatch):
    """Reads whatever the task's arrays lack from a scratch env, into which one row's state is copied at a time."""

    _task: MirroredTask

    def __init__(
        self,
        simulator: Simulator,
        task_class: type[MirroredTask],
        settings: Mapping[str, Any],
        ranks: range,
        seeds: Sequence[int],
        max_threads: int,
    ) -> None:
        scratch_rank = next(filter(simulator.options.records_video, ranks), ranks[0])
        scratch_env = PythonEnv(simulator, scratch_rank)
        task = task_class(scratch_env.env, settings, len(ranks), max_threads)
        super().__init__(task, f"{simulator.name}_{simulator.scenario}", settings, seeds)
        self._simulator = simulator
        self._unbatch_listener: UnbatchListener | None = None
        self._ranks = ranks
        self._scratch_env = scratch_env
        self._scratch_row: int | None = None
        """The row whose current state the scratch env has."""
        self._env_states: dict[int, Any] = {}
        """The states of Python envs that batched rows have loaded. A row is read from that until its next step."""
        self._unbatched = UnbatchedRows(scratch_env.batch.observation_space, len(ranks), simulator.options)
        self._python_envs = self._unbatched.envs
        self._row_spaces: dict[tuple[int, str], Any] = {}
        """By row and name, the spaces that `get_attr` has returned. Each has a separate random generator."""
        self._open_sensors: list[tuple[str, SensorSpec]] = []
        self._warp_sensors = EnvWarpSensors(simulator.options, [scratch_env.env], len(ranks), max_threads)

        self.observation_space = scratch_env.batch.observation_space
        self.action_space = scratch_env.batch.action_space
        self.step_seconds = scratch_env.batch.step_seconds
        self.step_limit = scratch_env.batch.step_limit
        self.sensors = {name: functools.partial(self._open_sensor, name) for name in scratch_env.batch.sensors}

    def reset(self, rows: np.ndarray, seeds: Sequence[int | None] | None, options: dict[str, Any] | None) -> Start:
        if self._task.is_outdated():
            self._unbatch_rows(rows, CALLBACK_CAUSE)
        self._scratch_row = None
        start = super().reset(rows, seeds, options)
        if self._env_states:
            self._discard_env_states(rows)
        return start

    def _start_episodes(self, rows: np.ndarray, seeds: Sequence[int | None] | None, options: Any) -> Any:
        if not self._python_envs or not trees.any_true(self._unbatched.mask[rows]):
            return super()._start_episodes(rows, seeds, options)
        mask = self._unbatched.mask[rows]
        row_seeds = trees.make_object_array(seeds or [None] * len(rows))
        info = self._unbatched.reset(rows[mask], row_seeds[mask].tolist(), options)
        if mask.all():
            return info
        return merge_infos(mask, info, super()._start_episodes(rows[~mask], row_seeds[~mask].tolist(), options))

    def advance(self, rows: np.ndarray, actions: np.ndarray) -> Step:
        if actions.dtype not in _ACTION_DTYPES:
            self._unbatch_rows(rows, f"actions had dtype {actions.dtype}")
        elif self._task.is_outdated():
            self._unbatch_rows(rows, CALLBACK_CAUSE)
        self._scratch_row = None
        if self._env_states:
            self._discard_env_states(rows)
        if not self._python_envs or not trees.any_true(self._unbatched.mask[rows]):
            return TaskBatch.advance(self, rows, actions)
        mask = self._unbatched.mask[rows]
        step = self._unbatched.advance(rows[mask], actions[mask])
        if mask.all():
            return step
        return merge_steps(mask, step, super().advance(rows[~mask], actions[~mask]))

    def advance_or_reset(self, actions: np.ndarray, ended: np.ndarray) -> Step | None:
        if self._python_envs or self._env_states or actions.dtype not in _ACTION_DTYPES:
            return None
        self._scratch_row = None
        return TaskBatch.advance_or_reset(self, actions, ended)

    def observe(self, rows: np.ndarray) -> np.ndarray:
        observations = self._task.compute_observation(ALL_ROWS if len(rows) == self._row_count else rows)
        if self._python_envs:
            self._unbatched.overwrite_observations(rows, observations)
        return observations

    def close(self) -> None:
        self.sensors = {}  # Breaks a reference cycle that would keep the threads until garbage collection.
        with contextlib.ExitStack() as stack:  # Closes all envs, even if one raises an error.
            stack.callback(self._warp_sensors.close)
            for python_env in (self._scratch_env, *self._python_envs.values()):
                stack.callback(python_env.env.close)

    # Unbatching.

    def set_unbatch_listener(self, listener: UnbatchListener) -> None:
        self._unbatch_listener = listener

    def _unbatch_row(self, row: int, cause: str, copy_state: bool = True) -> PythonEnv:
        """Return the row's Python env, which is built and reported to the listener if the row is still batched."""
        if row not in self._python_envs:
            with self._task.suspend_global_changes():
                python_env = PythonEnv(self._simulator, self._ranks[row])
                self._task.check_new_env(python_env.env)
                python_env.sensors = [python_env.batch.sensors[name](spec) for name, spec in self._open_sensors]
                if copy_state:
                    self._copy_row_to_env(row, python_env)
            for name in _SPACE_NAMES:
                if (row, name) in self._row_spaces:
                    rng_state = self._row_spaces.pop((row, name)).np_random.bit_generator.state
                    getattr(python_env.env, name).np_random.bit_generator.state = rng_state
            self._unbatched.add_env(row, python_env)
            self._env_states.pop(row, None)
            if self._unbatch_listener:
                self._unbatch_listener(self._ranks[row], cause)
        return self._python_envs[row]

    def _unbatch_rows(self, rows: np.ndarray, cause: str) -> None:
        for row in rows[~self._unbatched.mask[rows]].tolist():
            self._unbatch_row(row, cause)

    def _copy_row_to_env(self, row: int, target: PythonEnv) -> None:
        if row in self._initial_seeds:
            self._task.copy_overrides_to_env(target.env, row)
        elif row in self._env_states:
            target.saver.prepare_restore(self._env_states[row])()
        else:
            target.reset_once()
            self._task.copy_to_env(target.env, row, int(self._step_counts[row]))

    def _get_env_for_row(self, row: int) -> PythonEnv:
        """Return a Python env with the state of `row`. The scratch env is valid only until the next such call."""
        if row in self._python_envs:
            return self._python_envs[row]
        if self._scratch_row != row:
            with self._task.suspend_global_changes():
                self._copy_row_to_env(row, self._scratch_env)
            self._scratch_row = row
        return self._scratch_env

    # Sensors and frames.

    def _read_rows(self, rows: np.ndarray, read: Callable[[PythonEnv], Any]) -> list[Any]:
        results = []
        for row in rows.tolist():
            try:
                results.append(read(self._get_env_for_row(row))[0])
            except RowError as error:
                raise RowError(row) from error.__cause__
        return results

    def _get_env_with_scene(self, row: int) -> Any:
        """Return an env whose cameras see `row`. This is faster than `_get_env_for_row`, which replays a step."""
        if row not in self._python_envs and row not in self._env_states and row not in self._initial_seeds:
            self._scratch_row = None
            if self._task.copy_scene_to_env(self._scratch_env.env, row):
                return self._scratch_env.env
        return self._get_env_for_row(row).env

    def _open_sensor(self, name: str, spec: SensorSpec) -> Sensor:
        if self._warp_sensors.can_serve(spec):
            return self._warp_sensors.open_sensor(name, spec, self._get_env_with_scene)
        index = len(self._open_sensors)
        task_reader = self._task.get_sensor_reader(name)
        self._open_sensors.append((name, spec))
        for python_env in (self._scratch_env, *self._python_envs.values()):
            python_env.sensors.append(python_env.batch.sensors[name](spec))

        def read_from_envs(rows: np.ndarray) -> np.ndarray:
            return np.array(self._read_rows(rows, lambda python_env: python_env.sensors[index].read(_FIRST_ROW)))

        def read_from_task_and_envs(rows: np.ndarray) -> np.ndarray:
            assert task_reader
            values = task_reader(ALL_ROWS if len(rows) == self._row_count else rows)
            if self._python_envs:
                mask = self._unbatched.mask[rows]
                if trees.any_true(mask):
                    values[mask] = read_from_envs(rows[mask])
            return values

        return Sensor(
            self._scratch_env.sensors[index].space, read_from_task_and_envs if task_reader else read_from_envs
        )

    def render(self, rows: np.ndarray) -> Sequence[np.ndarray]:
        return self._read_rows(rows, lambda python_env: python_env.batch.render(_FIRST_ROW))

    def camera(self, row: int) -> Camera:
        get_camera = functools.cache(lambda python_env: python_env.batch.camera(0))

        def capture_frame() -> Any:
            env_camera = get_camera(self._get_env_for_row(row))  # The row may be unbatched during the recording.
            camera.render_frames = env_camera.render_frames
            return env_camera.capture()

        camera = Camera(capture_frame, get_camera(self._get_env_for_row(row)).render_frames)
        return camera

    # Attributes.

    def get_attr(self, row: int, name: str) -> Any:
        def resolve_attribute(for_writing: bool) -> Any:
            if for_writing:
                self._unbatch_row(row, f"of a call or an assignment through {name!r}")
            return self._get_env_for_row(row).batch.get_attr(0, name)

        if row in self._python_envs:
            return resolve_attribute(False)
        if name in _SPACE_NAMES:
            if (row, name) not in self._row_spaces:
                self._row_spaces[row, name] = copy.deepcopy(getattr(self._scratch_env.env, name))
            return self._row_spaces[row, name]
        return make_proxy_or_copy(resolve_attribute)

    def call(self, row: int, name: str, arguments: Any) -> Any:
        is_in_arrays = not (row in self._python_envs or row in self._initial_seeds or row in self._env_states)
        if is_in_arrays and not self._task.is_outdated():
            self._scratch_row = None
            value = self._task.read_attribute(row, name.removeprefix("unwrapped."), self._step_counts)
            if value is not None:
                return value
        return call_attribute(self.get_attr, row, name, arguments)

    def set_attr(self, row: int, name: str, value: Any) -> None:
        def assign_on_scratch() -> None:
            if row in self._env_states:
                self._get_env_for_row(row)
            self._scratch_row = None
            self._scratch_env.batch.set_attr(0, name, value)
            if row in self._env_states:
                self._env_states[row] = self._scratch_env.saver.get_state()

        is_batched = row not in self._python_envs
        if is_batched and self._task.write_attribute(row, name.removeprefix("unwrapped."), assign_on_scratch):
            return
        self._unbatch_row(row, f"set_attr assigned {name!r}").batch.set_attr(0, name, value)

    def read_field(self, rows: np.ndarray, name: str) -> np.ndarray:
        def read_from_envs(env_rows: np.ndarray) -> np.ndarray:
            return np.array(self._read_rows(env_rows, lambda python_env: python_env.batch.read_field(_FIRST_ROW, name)))

        def read_from_task(task_rows: np.ndarray) -> np.ndarray:
            self._scratch_row = None
            values = self._task.read_field(task_rows, name.removeprefix("unwrapped."), self._step_counts)
            return read_from_envs(task_rows) if values is None else values

        if self._task.is_outdated():
            return read_from_envs(rows)
        if not self._python_envs and not self._env_states:
            return read_from_task(rows)
        mask = self._unbatched.mask[rows] | np.isin(rows, list(self._env_states))
        if not mask.any():
            return read_from_task(rows)
        if mask.all():
            return read_from_envs(rows)
        return merge_arrays(mask, read_from_envs(rows[mask]), read_from_task(rows[~mask]))

    def write_fields(self, rows: np.ndarray, values: Mapping[str, np.ndarray]) -> None:
        task_values = {name.removeprefix("unwrapped."): field_values for name, field_values in values.items()}
        for name in task_values:
            if not self._task.can_write_field(name) and not self._unbatched.mask[rows].all():
                self.read_field(rows[:1], name)  # An unknown name must not unbatch.
                self._unbatch_rows(rows, f"{name!r} cannot differ between batched envs")
        mask = self._unbatched.mask[rows]
        if not mask.all():
            self._task.write_fields(rows[~mask], {name: array[~mask] for name, array in task_values.items()})
        if self._python_envs or self._env_states:
            for index in np.flatnonzero(mask | np.isin(rows, list(self._env_states))).tolist():
                row = rows.item(index)
                self._scratch_row = None
                python_env = self._get_env_for_row(row)
                python_env.batch.write_fields(_FIRST_ROW, {name: array[[index]] for name, array in values.items()})
                if row in self._env_states:
                    self._env_states[row] = python_env.saver.get_state()
        self._scratch_row = None

    def refresh_start(self, rows: np.ndarray) -> Info:
        self._scratch_row = None
        return self._task.refresh_start(rows)

    def get_python_env_rows(self) -> list[int]:
        return list(self._python_envs)

    def apply(self, rows: np.ndarray, fn: Callable[[Any], Any]) -> list[Any]:
        self._unbatch_rows(rows, "apply needs a Python env")
        return self._unbatched.apply(rows, fn)

    # Saved states. A batched row saves a few arrays and a Python env all its attributes. Both can load either format.

    def get_state(self, row: int) -> Any:
        if (row in self._python_envs or row in self._env_states) and row not in self._initial_seeds:
            return self.get_env_state(row)
        return super().get_state(row)

    def get_env_state(self, row: int) -> Any:
        """Return the row's state in the format of a Python env."""
        return self._get_env_for_row(row).saver.get_state()

    def check_state(self, row: int, state: Any) -> None:
        if is_row_state(state):
            super().check_state(row, state)
        else:
            self._python_envs.get(row, self._scratch_env).saver.prepare_restore(state)

    def set_state(self, rows: np.ndarray, state: Any) -> None:
        self._scratch_row = None
        env_rows = rows[self._unbatched.mask[rows]] if self._python_envs else rows[:0]
        if is_row_state(state):
            super().set_state(rows, state)
            if self._env_states:
                self._discard_env_states(rows)
            if not len(env_rows):
                return
            with self._task.suspend_global_changes():
                self._copy_row_to_env(env_rows.item(0), self._scratch_env)
            state = self._scratch_env.saver.get_state()
        elif len(env_rows) < len(rows):
            is_loaded = self._load_env_state(rows[~self._unbatched.mask[rows]], state)
            if not is_loaded:
                env_rows = rows
        cause = "a loaded state came from a Python env"
        loaders = [
            self._unbatch_row(row, cause, copy_state=False).saver.prepare_restore(state) for row in env_rows.tolist()
        ]
        for load in loaders:
            load()
        self._discard_initial_seeds(rows)

    def _discard_env_states(self, rows: np.ndarray) -> None:
        for row in rows.tolist():
            self._env_states.pop(row, None)

    def _load_env_state(self, rows: np.ndarray, state: Any) -> bool:
        """Load a Python env's `state` into batched `rows`. Return False if they cannot represent it."""
        task = self._task
        scratch_env = self._scratch_env
        row = rows.item(0)
        load = scratch_env.saver.prepare_restore(state)
        if "pickle" in state:
            return False

        def overlay_row(step_count: int) -> Any:
            task.copy_to_env(scratch_env.env, row, step_count)
            return scratch_env.saver.get_state()

        with task.suspend_global_changes():
            scratch_env.reset_once()
            restore_scratch = scratch_env.saver.prepare_restore(scratch_env.saver.get_state())
            try:
                load()
                step_count = task.copy_from_env(scratch_env.env, row)
                if step_count is None:
                    return False
                loaded_state = overlay_row(step_count)
            except Exception:  # An attribute has a value that the library's env never assigns.
                return False
            finally:
                restore_scratch()
            if not _are_equal_without_data(loaded_state, overlay_row(step_count)):
                return False
        self._load_rows(rows, task.get_state(row), step_count)
        self._env_states |= dict.fromkeys(rows.tolist(), trees.copy_tree(state))
        return True


def _are_equal_without_data(first: dict[str, Any], second: dict[str, Any]) -> bool:
    """Compare two states without `MjData`, which has uninitialized bytes. A row holds all its relevant fields."""
    first_contents, second_contents = (
        [state["attributes"], *(engine for path, engine in state["engines"].items() if not path.endswith(".data"))]
        for state in (first, second)
    )
    return data_equivalence(first_contents, second_contents, exact=True)
