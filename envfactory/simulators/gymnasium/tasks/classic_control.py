"""CartPole, Pendulum, Acrobot, MountainCar and MountainCarContinuous.

Rounding depends on the order of operations and on the conversions between float32 and float64, so each task
reproduces both. `c` is always a namespace from `make_constants`. A constant is a scalar, or has one element per env.
"""

import math
from typing import Any

import numpy as np
from gymnasium.envs.classic_control import pendulum

from envfactory.simulators.gymnasium.tasks.classic_task import ClassicControlTask, Variables, make_constants
from envfactory.tasks import exact
from envfactory.utils.trees import any_true


def _square_attribute(value: Any) -> Any:
    return exact.square(value) if isinstance(value, np.ndarray) else value**2


def _select_by_action(table: np.ndarray, actions: np.ndarray) -> np.ndarray:
    """Return each env's entry of `table`, whose first axis is the action and whose optional second axis is the env."""
    return table[actions] if table.ndim == 1 else table[actions, np.arange(len(actions))]


class CartPole(ClassicControlTask):
    sutton_barto_reward: bool
    variable_count = 4
    samples_per_reset = 4
    default_reset_bounds = (-0.05, 0.05)
    attribute_names = (
        *("gravity", "masscart", "masspole", "total_mass", "length", "polemass_length", "force_mag", "tau"),
        *("x_threshold", "theta_threshold_radians"),
    )

    def load_constants(self, env: Any) -> None:
        self._forces = np.array([-env.force_mag, env.force_mag])
        self._rewards = np.ones(self.row_count)
        self._constants = make_constants(
            gravity=env.gravity,
            length=env.length,
            pole_mass=env.masspole,
            total_mass=env.total_mass,
            dt=env.tau,
            pole_moment=env.polemass_length,
            inertia_factor=4 / 3,
            max_position=env.x_threshold,
            max_angle=env.theta_threshold_radians,
        )

    def make_initial_state(self, samples: np.ndarray) -> Any:
        return samples

    def step_state(self, state: np.ndarray, variables: Variables, actions: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        c = self._constants
        position, velocity, angle, angular_velocity = variables
        cos = np.cos(angle)
        sin = np.sin(angle)
        force = _select_by_action(self._forces, actions) + c.pole_moment * (angular_velocity * angular_velocity) * sin
        force_per_mass = force / c.total_mass
        effective_length = c.length * (c.inertia_factor - c.pole_mass * (cos * cos) / c.total_mass)
        angular_acceleration = (c.gravity * sin - cos * force_per_mass) / effective_length
        acceleration = force_per_mass - c.pole_moment * angular_acceleration * cos / c.total_mass
        state += c.dt * np.array([velocity, acceleration, angular_velocity, angular_acceleration])
        terminated = (abs(position) > c.max_position) | (abs(angle) > c.max_angle)
        if self.sutton_barto_reward:
            return 0.0 - terminated, terminated
        return self._rewards[: len(actions)].copy(), terminated

    def copy_to_env(self, env: Any, row: int, step_count: int) -> None:
        super().copy_to_env(env, row, step_count)
        env.unwrapped.steps_beyond_terminated = None  # An env is never stepped after its episode has ended.


class Pendulum(ClassicControlTask):
    """The state variables are the angle's cosine and sine, the angular velocity, the angle, and the last torque."""

    g: float
    min_env_count = 2
    step_cost = serial_step_cost = 1e-7
    variable_count = 5
    samples_per_reset = 2
    attribute_names = ("g", "m", "l", "dt", "max_speed", "max_torque")
    python_scalar_names = ("max_torque",)

    def load_constants(self, env: Any) -> None:
        self._constants = make_constants(
            gravity=3 * env.g / (2 * env.l),
            dt=env.dt,
            min_velocity=-env.max_speed,
            max_velocity=env.max_speed,
            pi=math.pi,
            two_pi=math.tau,
            velocity_cost=0.1,
        )
        gain = 3 / (env.m * _square_attribute(env.l))
        # Where `m` or `l` is a NumPy scalar, the gain is one too, and promotes a float32 torque to float64.
        masks = [env.numpy_scalar_masks[name] for name in ("m", "l") if name in env.numpy_scalar_masks]
        self._promotes_torque = np.logical_or.reduce(masks) if np.any(masks) else None
        self._gain = gain
        motor = {"low": -env.max_torque, "high": env.max_torque, "gain": gain, "cost": 0.001}
        self._motor_by_dtype = {np.dtype(dtype): make_constants(dtype, **motor) for dtype in (np.float32, np.float64)}

    def get_reset_bounds(self, options: dict[str, Any]) -> tuple[Any, Any]:
        high = np.array([options.get("x_init", pendulum.DEFAULT_X), options.get("y_init", pendulum.DEFAULT_Y)], float)
        return -high, high

    def make_initial_state(self, samples: np.ndarray) -> Any:
        angle, velocity = samples
        return np.cos(angle), np.sin(angle), velocity, angle, np.zeros_like(angle)

    def step_state(self, state: np.ndarray, variables: Variables, actions: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        c = self._constants
        motor = self._motor_by_dtype[actions.dtype]
        cos, sin, velocity, angle, last_torque = variables
        torque = exact.clip(actions.ravel(), motor.low, motor.high)
        last_torque[...] = torque
        cost = exact.square((angle + c.pi) % c.two_pi - c.pi) + c.velocity_cost * exact.square(velocity)
        cost += motor.cost * exact.square(torque)
        motor_acceleration = motor.gain * torque
        if self._promotes_torque is not None:
            motor_acceleration = np.where(self._promotes_torque, self._gain * torque, motor_acceleration)
        acceleration = c.gravity * sin + motor_acceleration
        velocity[...] = exact.clip(velocity + acceleration * c.dt, c.min_velocity, c.max_velocity)
        angle += velocity * c.dt
        np.cos(angle, cos)
        np.sin(angle, sin)
        return -cost, np.zeros(len(actions), bool)

    def to_env_state(self, row_state: np.ndarray, step_count: int) -> Any:
        return row_state[[3, 2]]

    def to_row_state(self, env: Any) -> Any:
        angle, velocity = env.state
        return np.cos(angle), np.sin(angle), velocity, angle, env.last_u or 0.0

    def copy_to_env(self, env: Any, row: int, step_count: int) -> None:
        super().copy_to_env(env, row, step_count)
        env.unwrapped.last_u = self.state[4, row] if step_count else None


class Acrobot(ClassicControlTask):
    """Integrates Sutton and Barto's equations with RK4.

    The state variables are the cosine and sine of each joint angle, both angular velocities, and both angles.
    """

    step_cost = serial_step_cost = 5e-7
    variable_count = 8
    samples_per_reset = 4
    default_reset_bounds = (-0.1, 0.1)
    attribute_names = (
        *("dt", "LINK_MASS_1", "LINK_MASS_2", "LINK_LENGTH_1", "LINK_LENGTH_2", "LINK_COM_POS_1", "LINK_COM_POS_2"),
        *("LINK_MOI", "MAX_VEL_1", "MAX_VEL_2"),
    )
    GRAVITY = 9.8

    def load_constants(self, env: Any) -> None:
        upper_mass = env.LINK_MASS_1
        lower_mass = env.LINK_MASS_2
        upper_length = env.LINK_LENGTH_1
        upper_center = env.LINK_COM_POS_1
        lower_center = env.LINK_COM_POS_2
        self._torques = np.array(self.env.AVAIL_TORQUE, float)
        self._max_velocities = np.reshape(np.broadcast_arrays(env.MAX_VEL_1, env.MAX_VEL_2), (2, -1)).astype(float)
        self._min_velocities = -self._max_velocities
        self._constants = make_constants(
            dt=env.dt,
            half_dt=env.dt / 2,
            sixth_dt=env.dt / 6,
            pi=math.pi,
            half_pi=math.pi / 2,
            two_pi=math.tau,
            minus_one=-1,
            lower_mass=lower_mass,
            moment=env.LINK_MOI,
            upper_inertia=upper_mass * _square_attribute(upper_center),
            lower_inertia=lower_mass * _square_attribute(lower_center) + env.LINK_MOI,
            squared_lengths=_square_attribute(upper_length) + _square_attribute(lower_center),
            squared_center=_square_attribute(lower_center),
            length_product=upper_length * lower_center,
            coupling=lower_mass * upper_length * lower_center,
            double_coupling=2 * lower_mass * upper_length * lower_center,
            upper_weight=(upper_mass * upper_center + lower_mass * upper_length) * self.GRAVITY,
            lower_weight=lower_mass * lower_center * self.GRAVITY,
        )

    def make_initial_state(self, samples: np.ndarray) -> Any:
        shoulder, elbow, *velocities = samples.astype(np.float32)
        return np.cos(shoulder), np.sin(shoulder), np.cos(elbow), np.sin(elbow), *velocities, shoulder, elbow

    def step_state(self, state: np.ndarray, variables: Variables, actions: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        c = self._constants
        torque = self._torques[actions]
        angles = state[6:]
        # The angles of a stage depend only on the accelerations from two stages earlier, so two stages share the calls.
        v1 = state[4:6]
        pose1, pose2 = self._compute_pose_terms(angles, angles + c.half_dt * v1)
        a1 = self._compute_accelerations(pose1, v1, torque)
        v2 = v1 + c.half_dt * a1
        a2 = self._compute_accelerations(pose2, v2, torque)
        v3 = v1 + c.half_dt * a2
        pose3, pose4 = self._compute_pose_terms(angles + c.half_dt * v2, angles + c.dt * v3)
        a3 = self._compute_accelerations(pose3, v3, torque)
        v4 = v1 + c.dt * a3
        a4 = self._compute_accelerations(pose4, v4, torque)
        angles += c.sixth_dt * (v1 + (v2 + v2) + (v3 + v3) + v4)
        velocities = v1 + c.sixth_dt * (a1 + (a2 + a2) + (a3 + a3) + a4)

        while any_true(is_out_of_range := abs(angles) > c.pi):
            np.subtract(angles, np.copysign(c.two_pi, angles), out=angles, where=is_out_of_range)
        v1[...] = exact.clip(velocities, self._min_velocities, self._max_velocities)
        state[0:4:2] = np.cos(angles)
        state[1:4:2] = np.sin(angles)
        negative_tip_height = variables[0] + np.cos(variables[7] + variables[6])
        terminated = negative_tip_height < c.minus_one
        return terminated + c.minus_one, terminated

    def _compute_pose_terms(self, first_angles: np.ndarray, second_angles: np.ndarray) -> tuple[Variables, Variables]:
        """Return the terms that do not depend on velocities, for each of two stages."""
        c = self._constants
        angles = np.concatenate([first_angles, second_angles], 1).reshape(2, 2, -1)  # By joint, stage and env.
        shoulder = angles[0]
        elbow = angles[1]
        cos_term = c.length_product * np.cos(elbow)
        inertia = c.upper_inertia + c.lower_mass * (c.squared_lengths + (cos_term + cos_term)) + c.moment + c.moment
        cross_inertia = c.lower_mass * (c.squared_center + cos_term) + c.moment
        terms = (
            np.sin(elbow),
            c.upper_weight * np.cos(shoulder - c.half_pi),
            c.lower_weight * np.cos(shoulder + elbow - c.half_pi),
            -inertia,
            cross_inertia,
            cross_inertia / inertia,
            c.lower_inertia - exact.square(cross_inertia) / inertia,
        )
        return [term[0] for term in terms], [term[1] for term in terms]

    def _compute_accelerations(self, pose_terms: Variables, velocities: np.ndarray, torque: np.ndarray) -> np.ndarray:
        c = self._constants
        sin, upper_gravity, lower_gravity, negative_inertia, cross_inertia, inertia_ratio, elbow_inertia = pose_terms
        centrifugal = c.coupling * exact.square(velocities)
        coriolis = c.double_coupling * velocities[1] * velocities[0] * sin
        shoulder_bias = upper_gravity - (centrifugal[1] * sin + coriolis) + lower_gravity
        elbow_torque = torque + inertia_ratio * shoulder_bias - centrifugal[0] * sin - lower_gravity
        accelerations = np.empty(velocities.shape)
        elbow_acceleration = np.divide(elbow_torque, elbow_inertia, accelerations[1])
        np.divide(cross_inertia * elbow_acceleration + shoulder_bias, negative_inertia, accelerations[0])
        return accelerations

    def to_env_state(self, row_state: np.ndarray, step_count: int) -> Any:
        return row_state[[6, 7, 4, 5]].astype(np.float64 if step_count else np.float32)

    def to_row_state(self, env: Any) -> Any:
        shoulder, elbow, *velocities = env.state
        return np.cos(shoulder), np.sin(shoulder), np.cos(elbow), np.sin(elbow), *velocities, shoulder, elbow


class _MountainCarBase(ClassicControlTask):
    goal_velocity: float
    variable_count = 2
    samples_per_reset = 1
    default_reset_bounds = (-0.6, -0.4)
    attribute_names: tuple[str, ...] = ("min_position", "max_position", "max_speed", "goal_position", "goal_velocity")

    def load_constants(self, env: Any) -> None:
        track = {
            "min_position": env.min_position,
            "max_position": env.max_position,
            "goal_position": env.goal_position,
            "frequency": 3,
            "min_velocity": -env.max_speed,
            "max_velocity": env.max_speed,
            "goal_velocity": env.goal_velocity,
        }
        self.track64 = make_constants(np.float64, **track)
        self.track32 = make_constants(np.float32, **track)

    def make_initial_state(self, samples: np.ndarray) -> Any:
        return samples[0], *np.zeros((self.variable_count - 1, *samples[0].shape))

    def move_car(
        self, track: Any, position: np.ndarray, velocity: np.ndarray
    ) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """Return the next position, the next velocity and `terminated`. `track` must have the dtype of the arrays."""
        velocity = exact.clip(velocity, track.min_velocity, track.max_velocity)
        position = exact.clip(position + velocity, track.min_position, track.max_position)
        touches_wall = position == track.min_position
        if any_true(touches_wall):
            velocity[touches_wall & (velocity < 0)] = 0
        terminated = position >= track.goal_position
        if any_true(terminated):
            terminated &= velocity >= track.goal_velocity
        return position, velocity, terminated


class MountainCar(_MountainCarBase):
    min_env_count = 2
    attribute_names = (*_MountainCarBase.attribute_names, "force", "gravity")

    def load_constants(self, env: Any) -> None:
        super().load_constants(env)
        self._forces = np.multiply.outer([-1, 0, 1], env.force)
        self._gravity = np.array(-env.gravity)
        self._rewards = np.full(self.row_count, -1.0)

    def step_state(self, state: np.ndarray, variables: Variables, actions: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        position, velocity = variables
        force = _select_by_action(self._forces, actions)
        acceleration = force + exact.cos(self.track64.frequency * position) * self._gravity
        position[...], velocity[...], terminated = self.move_car(self.track64, position, velocity + acceleration)
        return self._rewards[: len(actions)].copy(), terminated

    def to_env_state(self, row_state: np.ndarray, step_count: int) -> Any:
        return tuple(row_state) if step_count else row_state


class ContinuousMountainCar(_MountainCarBase):
    """The Python env's state is float64 after a reset and float32 after a step.

    Where it clips a value, the result is a Python float, which adopts the dtype of the other operand. The third state
    variable is 1 once the episode has had a step.
    """

    min_env_count = 5
    variable_count = 3
    attribute_names = (*_MountainCarBase.attribute_names, "min_action", "max_action", "power")
    python_scalar_names = attribute_names
    GRAVITY = 0.0025
    GOAL_REWARD = 100.0
    CONTROL_COST = 0.1

    def load_constants(self, env: Any) -> None:
        super().load_constants(env)
        self._constants = make_constants(
            gravity=self.GRAVITY,
            control_cost=self.CONTROL_COST,
            power=env.power,
            min_force=env.min_action,
            max_force=env.max_action,
            zero=0,
        )
        motor = {"low": env.min_action, "high": env.max_action, "power": env.power}
        self._motor_by_dtype = {np.dtype(dtype): make_constants(dtype, **motor) for dtype in (np.float32, np.float64)}

    def step_state(self, state: np.ndarray, variables: Variables, actions: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        c = self._constants
        motor = self._motor_by_dtype[actions.dtype]
        action = actions.ravel()
        position, velocity, has_stepped = variables
        position32 = position.astype(np.float32)
        is_first_step = has_stepped == c.zero
        phase = (self.track32.frequency * position32).astype(float)
        if any_true(is_first_step):
            phase[is_first_step] = 3 * position[is_first_step]
            has_stepped[...] = 1

        gravity_force = c.gravity * exact.cos(phase)
        force = exact.clip(action, motor.low, motor.high)
        acceleration = force * motor.power - gravity_force.astype(action.dtype)
        is_clipped = force != action
        if any_true(is_clipped):  # A clipped force is a Python float.
            clipped_force = np.where(action < motor.low, c.min_force, c.max_force)
            acceleration = np.where(is_clipped, clipped_force * c.power - gravity_force, acceleration)

        results = self.move_car(self.track32, position32, velocity.astype(np.float32) + acceleration.astype(np.float32))
        uses_float64 = is_first_step if action.dtype == np.float32 else is_first_step | ~is_clipped
        if any_true(uses_float64):
            velocity64 = velocity + acceleration
            self._overwrite_results(results, uses_float64, self.move_car(self.track64, position, velocity64))
            exceeds_limit = uses_float64 & ~is_first_step & (abs(velocity64) > self.track64.max_velocity)
            if any_true(exceeds_limit):  # A clipped velocity is a Python float too.
                results32 = self.move_car(self.track32, position32, velocity64.astype(np.float32))
                self._overwrite_results(results, exceeds_limit, results32)
        position[...], velocity[...], terminated = results

        squared_action = exact.square(action) if action.dtype == np.float64 else np.square(action.astype(float))
        goal_reward = self.GOAL_REWARD * terminated if any_true(terminated) else c.zero
        return goal_reward - squared_action * c.control_cost, terminated

    @staticmethod
    def _overwrite_results(results: Variables, mask: np.ndarray, replacements: Variables) -> None:
        for result, replacement in zip(results, replacements, strict=True):
            np.copyto(result, replacement, where=mask)

    def to_env_state(self, row_state: np.ndarray, step_count: int) -> Any:
        return row_state[:2].astype(np.float32 if row_state[2] else np.float64)

    def to_row_state(self, env: Any) -> Any:
        return *env.state, env.state.dtype == np.float32
