"""Ant."""

from typing import Any

from envfactory.simulators.gymnasium.tasks.env_task import HealthCheckedTask, Info
from envfactory.tasks import exact, physics
from envfactory.tasks.exact import Array


class _AntBase(HealthCheckedTask):
    ctrl_cost_weight: float
    contact_cost_weight: float
    healthy_z_range: tuple[float, float]
    contact_force_range: tuple[float, float]
    exclude_current_positions_from_observation: bool
    main_body: int | str = "torso"
    derived_fields = ("xpos", "cfrc_ext")
    has_normal_velocity_noise = True
    reset_stage = physics.ACCELERATION

    def __init__(self, *args: Any) -> None:
        super().__init__(*args)
        self._main_body_id = self.model.body(self.main_body).id

    def compute_position(self, data: Any) -> Array:
        return data.xpos[:, self._main_body_id, :2]

    def is_healthy(self, data: Any) -> Array:
        min_z, max_z = self.healthy_z_range
        return self.is_state_finite(data) & (min_z <= data.qpos[:, 2]) & (data.qpos[:, 2] <= max_z)

    def compute_common_info(self, data: Any, action: Array, terminated: Array) -> Info:
        """Return the info entries that a step has in both versions."""
        return self.compute_velocity_info(data) | {
            "reward_ctrl": -(self.ctrl_cost_weight * exact.sum_squares(action)),
            "reward_survive": self.compute_healthy_reward(data, terminated),
        }

    def clip_contact_forces(self, data: Any) -> Array:
        forces = exact.clip(data.cfrc_ext, *self.contact_force_range)
        return self.xp.reshape(forces, (forces.shape[0], -1))

    def compute_contact_reward(self, data: Any) -> Array:
        return -(self.contact_cost_weight * exact.sum_squares(self.clip_contact_forces(data)))

    def get_observed_state(self, data: Any) -> list[Array]:
        return [data.qpos[:, 2:] if self.exclude_current_positions_from_observation else data.qpos, data.qvel]


class Ant(_AntBase):
    forward_reward_weight: float
    include_cfrc_ext_in_observation: bool
    needs_contact_forces = True

    def compute_observation(self, data: Any) -> Array:
        components = self.get_observed_state(data)
        if self.include_cfrc_ext_in_observation:
            components.append(self.clip_contact_forces(data)[:, 6:])  # Columns 0 to 5 belong to the world body.
        return self.xp.concat(components, axis=1)

    def compute_reward_and_info(self, data: Any, action: Array, terminated: Array) -> tuple[Array, Info]:
        info = self.compute_common_info(data, action, terminated)
        info["reward_forward"] = info["x_velocity"] * self.forward_reward_weight
        info["reward_contact"] = self.compute_contact_reward(data)
        return info["reward_forward"] + info["reward_survive"] + (info["reward_ctrl"] + info["reward_contact"]), info

    def compute_info(self, data: Any) -> Info:
        return self.make_position_info(data.qpos[:, :2])


class AntV4(_AntBase):
    use_contact_forces: bool
    rewards_terminal_step = True

    def __init__(self, *args: Any) -> None:
        super().__init__(*args)
        self.needs_contact_forces = bool(self.use_contact_forces)

    def compute_observation(self, data: Any) -> Array:
        components = self.get_observed_state(data)
        if self.use_contact_forces:
            components.append(self.clip_contact_forces(data))
        return self.xp.concat(components, axis=1)

    def compute_reward_and_info(self, data: Any, action: Array, terminated: Array) -> tuple[Array, Info]:
        info = self.compute_common_info(data, action, terminated)
        x_velocity = info["x_velocity"]
        penalty = info["reward_ctrl"]
        if self.use_contact_forces:
            info["reward_ctrl"] = self.compute_contact_reward(data)  # Version 4 reports it under this key.
            penalty = penalty + info["reward_ctrl"]
        info |= self.make_position_info(self.compute_position(data))
        info["reward_forward"] = self.copy_array(x_velocity)
        info["forward_reward"] = self.copy_array(x_velocity)
        return x_velocity + info["reward_survive"] + penalty, info
