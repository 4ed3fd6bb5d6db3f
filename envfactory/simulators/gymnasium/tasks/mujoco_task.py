"""The base class of the batched versions of Gymnasium's MuJoCo envs."""

from abc import abstractmethod
from collections.abc import Callable, Mapping
from typing import Any

import mujoco
import numpy as np

from envfactory.simulators.gymnasium.tasks.base import GymnasiumTask
from envfactory.simulators.mujoco.task import PhysicsTask, compute_model_checksum
from envfactory.tasks import field_names, physics
from envfactory.tasks.contact_forces import ContactForceStepper
from envfactory.tasks.task import Info, Rows
from envfactory.utils import trees

# Checkpoints store this key.
_FREE_VIEW_KEY = "free_view"


class GymnasiumMujocoTask(GymnasiumTask, PhysicsTask):
    """A batched `MujocoEnv`. As in Gymnasium, derived fields such as `xpos` are one substep behind `qpos`."""

    mirrored_modules = (*GymnasiumTask.mirrored_modules, "gymnasium.envs.mujoco.mujoco_env")
    reset_stage = physics.NONE
    """The last stage of `mj_forward` that the first observation and the first step need."""
    needs_contact_forces = False

    def __init__(self, env: Any, settings: Mapping[str, Any], row_count: int, max_threads: int) -> None:
        super().__init__(env, settings, row_count, max_threads)
        model = self.env.model
        self.attach_physics(
            model, physics.Physics(model, row_count, self.env.frame_skip, max_threads, self.needs_contact_forces)
        )
        if self.needs_contact_forces:
            self.physics.get_output("cfrc_ext")  # The first output of saved states.
        self._contact_force_stepper: ContactForceStepper | None = None
        self._free_views: dict[int, dict[str, Any]] = {}
        self.model_checksum = compute_model_checksum(model)
        self._default_state = self.physics.state[0].copy()

    def seed(self, row: int, seed: int) -> None:
        super().seed(row, seed)
        self._free_views[row] = {}

    def reset(self, rows: np.ndarray, options: dict[str, Any] | None) -> Info:
        # The default state has the poses of mocap bodies and the active equalities, which come from the model.
        if self.needs_contact_forces or (self.per_row_fields and (self.model.nmocap or self.model.neq)):
            self.physics.reset(rows)
        else:
            self.physics.state[rows] = self._default_state
        self.reset_state(rows)
        return self.refresh_start(rows)

    def refresh_start(self, rows: np.ndarray) -> Info:
        self.clear_model_history(rows)
        if self.reset_stage:
            self.physics.forward(rows, self.reset_stage)
        return self.compute_info(rows)

    @abstractmethod
    def reset_state(self, rows: np.ndarray) -> None:
        """Sample the initial `qpos` and `qvel` of `rows`."""

    @abstractmethod
    def compute_info(self, rows: Rows) -> Info:
        """Return the info entries that depend only on the current state, which both `reset` and `step` report."""

    def step_physics(self, rows: Rows, actions: np.ndarray) -> None:
        self.advance_model_history(rows)
        self.physics.ctrl[rows] = actions
        if self._contact_force_stepper:
            self._contact_force_stepper.step(rows)
            return
        self.physics.step(rows, self.env.frame_skip)
        if self.needs_contact_forces:
            self.physics.compute_contact_forces(rows)

    def request_field(self, field: str) -> None:
        super().request_field(field)
        is_post_constraint = field in field_names.POST_CONSTRAINT_FIELDS
        if is_post_constraint and not (self.needs_contact_forces or self._contact_force_stepper):
            self._contact_force_stepper = ContactForceStepper(self.model, self.physics, self.env.frame_skip)
        stage = physics.POSITION if is_post_constraint else field_names.DERIVED_FIELD_STAGES[field]
        if self.model.nsensor:  # A sensor of any stage can run `mj_rnePostConstraint` or `mj_subtreeVel`.
            stage = physics.ACCELERATION
        self.reset_stage = max(self.reset_stage, stage)

    def get_sensor_reader(self, name: str) -> Callable[[Rows], np.ndarray] | None:
        if name != "state":
            return None
        return lambda rows: self.compute_observation(rows).astype(np.float32)

    def copy_to_env(self, env: Any, row: int, step_count: int) -> None:
        super().copy_to_env(env, row, step_count)
        env.set_wrapper_attr("free_view", self._free_views[row])
        self.copy_physics_to_env(env, row, step_count)

    def copy_scene_to_env(self, env: Any, row: int) -> bool:
        env.free_view = self._free_views[row]
        return super().copy_scene_to_env(env, row)

    def copy_physics_to_env(self, env: Any, row: int, step_count: int) -> None:
        base_env = env.unwrapped

        def step_env() -> None:
            base_env.do_simulation(base_env.data.ctrl.copy(), base_env.frame_skip)

        if step_count:
            self.replay_last_step(env, row, prepare=lambda: None, step=step_env)
        else:
            self.replay_last_step(env, row, prepare=lambda: mujoco.mj_forward(base_env.model, base_env.data), step=None)

    def copy_from_env(self, env: Any, row: int) -> int | None:
        self.copy_physics_from_env(env, row)
        self._free_views[row] = env.get_wrapper_attr("free_view")
        return super().copy_from_env(env, row)

    def get_model_and_data(self, env: Any) -> tuple[mujoco.MjModel, mujoco.MjData]:
        return env.unwrapped.model, env.unwrapped.data

    def get_state(self, row: int) -> dict[str, Any]:
        return super().get_state(row) | {_FREE_VIEW_KEY: trees.copy_tree(self._free_views[row])}

    def is_valid_state(self, state: dict[str, Any]) -> bool:
        return super().is_valid_state(state) and type(state[_FREE_VIEW_KEY]) is dict

    def set_state(self, rows: np.ndarray, state: dict[str, Any]) -> None:
        super().set_state(rows, state)
        free_view = trees.copy_tree(state[_FREE_VIEW_KEY])
        self._free_views |= {row: free_view.copy() for row in rows.tolist()}
