"""One task of the DeepMind Control Suite as a Gymnasium env."""

import copyreg
import math
import warnings
from collections.abc import Callable
from typing import Any

import numpy as np
from gymnasium import spaces

from envfactory.config.sensors import SensorSpec
from envfactory.core.batch import Camera
from envfactory.core.errors import NoSavedStates
from envfactory.core.sensors import SensorFactory, make_sensor_factory
from envfactory.simulators.dm_control import private
from envfactory.simulators.dm_control.patches import is_patched
from envfactory.simulators.mujoco import warning_log
from envfactory.single_env.sensor_env import SensorEnv
from envfactory.utils import system

with warnings.catch_warnings(), system.set_environ_defaults():
    warnings.simplefilter("ignore")  # GLFW warns if there is no display, but dm_control's renderer is never used.
    import mujoco
    from dm_control import suite
    from dm_control.mujoco.index import FieldIndexer

    from envfactory.simulators.mujoco.camera import CameraSet

copyreg.pickle(FieldIndexer, private.reduce_field_indexer)

_RK4 = int(mujoco.mjtIntegrator.mjINT_RK4)
FRAME_SIZE = (240, 320)
INVALID_STATE_MESSAGE = "The physics state is invalid: MuJoCo reported a warning during this step."


class ControlEnv(SensorEnv):
    """Reimplements `control.Environment.step` with less overhead, and computes observations only on request.

    If a method that this bypasses has been patched, at any time, dm_control's `step` or `reset` is called instead.
    """

    read_only_attributes = ("dm_env", "physics", "task", "dt", "model", "data")
    unsaved_attributes = (
        *SensorEnv.unsaved_attributes,
        "dm_env",
        "physics",
        "_cameras",
        "_render_sensor",
        "_warning_counts",
        "_step_methods",
        "_is_step_patched",
    )
    saved_in_place = ("task",)
    _step_methods: tuple[Any, ...] = ()
    """The methods for which `_is_step_patched` was computed."""
    _is_step_patched = False
    _observation: dict[str, Any] | None = None
    """The observation that a patched `step` or `reset` has returned, if the latest call was to one."""

    def __init__(self, scenario: str, settings: dict[str, Any], seed: int) -> None:
        self._scenario = scenario
        self._settings = settings
        self.dm_env = self._load_dm_env(seed)
        self.physics = self.dm_env.physics
        self.task = self.dm_env.task
        self.dt = self.dm_env.control_timestep()
        model = self.physics.model.ptr
        data = self.physics.data.ptr
        default_view = 0 if model.ncam else -1
        self._cameras = CameraSet(model, data, FRAME_SIZE, default_view, before_render=self._sync_model)
        self._data: Any = None
        self._sync_model()
        self._first_data = data
        self._substeps = private.get_substep_count(self.dm_env)
        self._step_limit = private.get_step_limit(self.dm_env)

        action_spec = self.dm_env.action_spec()
        self.action_space = spaces.Box(
            np.full(action_spec.shape, action_spec.minimum, np.float32),
            np.full(action_spec.shape, action_spec.maximum, np.float32),
        )
        self._render_sensor: Any = None
        self.declare_sensors(self._make_state_sensors() | self._cameras.sensors, "state")

    def _make_state_sensors(self) -> dict[str, SensorFactory]:
        """Return the sensor `state`, and one sensor per entry of the task's observation."""
        shapes = {name: np.shape(value) or (1,) for name, value in self.task.get_observation(self.physics).items()}
        state_size = sum(map(math.prod, shapes.values()))
        sensors = {"state": make_sensor_factory(_make_unbounded_space((state_size,)), self._read_state)}
        for name, shape in shapes.items():
            sensors[name] = make_sensor_factory(_make_unbounded_space(shape), self._make_entry_reader(name, shape))
        return sensors

    @property
    def model(self) -> Any:
        """An alias of `physics.model`, so that dotted names are the same as on Gymnasium's MuJoCo envs."""
        return self.physics.model

    @property
    def data(self) -> Any:
        return self.physics.data

    @property
    def step_limit(self) -> float:
        return float(np.ceil(self._step_limit))

    @property
    def _max_episode_steps(self) -> float:
        """The time limit in steps, under the name that `set_attr` uses for Gymnasium's `TimeLimit`."""
        return math.ceil(self._step_limit) if self._step_limit < math.inf else math.inf

    @_max_episode_steps.setter
    def _max_episode_steps(self, limit: float) -> None:
        self._step_limit = limit

    def get_saved_state(self) -> None:
        if self.physics.data.ptr is not self._first_data:
            raise NoSavedStates(
                "This env's model has been reloaded. Saved states support only the original model of a dm_ ID and "
                "changes to its fields."
            )

    def check_saved_state(self, state: None) -> None:
        self.get_saved_state()

    def set_saved_state(self, state: None) -> None:
        self._cameras.upload_terrain()

    def _load_dm_env(self, seed: int) -> Any:
        task_kwargs = dict(self._settings, random=seed % 2**32)
        visualize_reward = task_kwargs.pop("visualize_reward")
        domain_name, task_name = self._scenario.split(".")
        with warnings.catch_warnings(), warning_log.redirect_warnings_to_log():
            warnings.simplefilter("ignore", DeprecationWarning)  # NumPy warns about dm_control's indexing.
            return suite.load(domain_name, task_name, task_kwargs, visualize_reward=visualize_reward)

    def _sync_model(self) -> None:
        """Update the cached model and data, which methods such as `physics.reload_from_xml_string` replace."""
        if self.physics.data.ptr is not self._data:
            self._model = self.physics.model.ptr
            self._data = self.physics.data.ptr
            self._warning_counts = self._data.warning.number
            self._cameras.set_model(self._model, self._data)
            for indexer in self.physics.named:  # Each has a class of its own.
                type(indexer).__reduce__ = private.reduce_struct_indexer  # type: ignore[assignment]

    def begin_episode(self, seed: int | None) -> dict[str, Any]:
        self._sync_model()
        if seed is not None:
            self._seed_task(seed)
        if is_patched(self.dm_env.reset):
            self._observation = dict(self.dm_env.reset().observation)
            self._sync_model()
        else:
            self._observation = None
            with self.physics.reset_context():
                self.task.initialize_episode(_PhysicsWithoutGL(self.physics) if self._model.nhfield else self.physics)
        self._cameras.upload_terrain()
        self.elapsed_steps = 0
        return {}

    def refresh_start(self) -> None:
        """Recompute the derived quantities of a reset, after `randomize` has changed its state."""
        self._observation = None
        self.physics.after_reset()

    def _seed_task(self, seed: int) -> None:
        self.task.random.seed(seed % 2**32)
        if self._scenario.startswith("lqr."):  # This domain generates its model from the seed.
            seeded_env = self._load_dm_env(seed)
            self._model.jnt_stiffness = seeded_env.physics.model.jnt_stiffness
            self._model.dof_damping = seeded_env.physics.model.dof_damping
            self.task.random.set_state(seeded_env.task.random.get_state())

    def step_without_observation(self, action: Any) -> tuple[float, bool, bool, dict[str, Any]]:
        self._sync_model()
        task = self.task
        physics = self.physics
        model = self._model
        data = self._data
        methods = (self.dm_env.step, private.get_step_methods(physics))
        if methods != self._step_methods:
            self._step_methods = methods
            self._is_step_patched = any(map(is_patched, (methods[0], *methods[1])))
        if self._is_step_patched:
            return self._call_library_step(action)
        self._observation = None
        task.before_step(action, physics)
        if physics.legacy_step and model.opt.integrator != _RK4:
            previous_warning_counts = self._warning_counts.tobytes()
            mujoco.mj_step2(model, data)
            if self._substeps > 1:
                mujoco.mj_step(model, data, self._substeps - 1)
            mujoco.mj_step1(model, data)
            if self._warning_counts.tobytes() != previous_warning_counts:
                raise RuntimeError(INVALID_STATE_MESSAGE)
        else:
            physics.step(self._substeps)
        task.after_step(physics)
        reward = float(task.get_reward(physics))
        self.elapsed_steps += 1
        discount = task.get_termination(physics)
        return reward, discount == 0, self.elapsed_steps >= self._step_limit or bool(discount), {}

    def _call_library_step(self, action: Any) -> tuple[float, bool, bool, dict[str, Any]]:
        base_env = self.dm_env.control_timestep.__self__  # A patched `suite.load` may have added wrappers.
        private.set_progress(base_env, self.elapsed_steps, self._step_limit)
        time_step = self.dm_env.step(action)
        self.elapsed_steps = private.get_step_count(base_env)
        self._observation = dict(time_step.observation)
        terminated = bool(time_step.last() and time_step.discount == 0)
        return float(time_step.reward), terminated, time_step.last() and not terminated, {}

    def _read_state(self) -> np.ndarray:
        observation = self._observation or self.task.get_observation(self.physics)
        return np.concatenate(list(observation.values()), None, dtype=np.float32)

    def _make_entry_reader(self, name: str, shape: tuple[int, ...]) -> Callable[[], np.ndarray]:
        def read_entry() -> np.ndarray:
            observation = self._observation
            if observation is None or name not in observation:  # `flat_observation=True` leaves only one entry.
                observation = self.task.get_observation(self.physics)
            return np.array(observation[name], np.float32).reshape(shape)

        return read_entry

    def render(self) -> Any:
        if self._render_sensor is None:
            self._render_sensor = self.sensors["rgb"](SensorSpec())
        return self._render_sensor.read()

    def get_cameras(self) -> CameraSet:
        return self._cameras

    def make_camera(self) -> Camera:
        return self._cameras.make_camera()

    def close(self) -> None:
        self._cameras.close()


class _PhysicsWithoutGL:
    """A proxy of `Physics` without GL contexts. Tasks with terrain would create one at each reset to upload it."""

    contexts = None

    def __init__(self, physics: Any) -> None:
        self._physics = physics

    def __getattr__(self, name: str) -> Any:
        return getattr(self._physics, name)


def _make_unbounded_space(shape: tuple[int, ...]) -> spaces.Box:
    return spaces.Box(-np.inf, np.inf, shape, np.float32)
