"""Humanoid and HumanoidStandup."""

from typing import Any

from envfactory.simulators.gymnasium.tasks.env_task import EnvTask, HealthCheckedTask, Info, is_between
from envfactory.tasks import exact, physics
from envfactory.tasks.exact import Array

_ZERO_COLUMN_COUNTS = {"cinert": 10, "cvel": 6, "qfrc_actuator": 6, "cfrc_ext": 6}
"""Per observed field, the leading columns that are always 0: the world body's, or the free joint's actuator forces."""


class _HumanoidBase(EnvTask):
    ctrl_cost_weight: float
    exclude_current_positions_from_observation: bool
    include_cinert_in_observation: bool = True
    include_cvel_in_observation: bool = True
    include_qfrc_actuator_in_observation: bool = True
    include_cfrc_ext_in_observation: bool = True
    observes_zero_columns = False
    reset_stage = physics.ACCELERATION
    needs_contact_forces = True

    def __init__(self, *args: Any) -> None:
        super().__init__(*args)
        observed_fields = [field for field in _ZERO_COLUMN_COUNTS if getattr(self, f"include_{field}_in_observation")]
        self.derived_fields = ("cfrc_ext", *observed_fields, "ten_length", "ten_velocity")
        self._first_columns = {"qpos": 2 if self.exclude_current_positions_from_observation else 0, "qvel": 0}
        for field in observed_fields:
            self._first_columns[field] = 0 if self.observes_zero_columns else _ZERO_COLUMN_COUNTS[field]

    def compute_observation(self, data: Any) -> Array:
        shape = (data.qpos.shape[0], -1)
        components = [
            self.xp.reshape(getattr(data, field), shape)[:, first_column:]
            for field, first_column in self._first_columns.items()
        ]
        return self.xp.concat(components, axis=1)

    def compute_control_reward(self, data: Any) -> Array:
        return -(self.ctrl_cost_weight * exact.sum_squares(data.ctrl))

    def compute_contact_reward(self, data: Any, weight: float, cost_range: tuple[float, float]) -> Array:
        return -exact.clip(weight * exact.sum_squares(data.cfrc_ext), *cost_range)

    def make_tendon_info(self, data: Any) -> Info:
        return {
            "tendon_length": self.copy_array(data.ten_length),
            "tendon_velocity": self.copy_array(data.ten_velocity),
        }


class _WalkingHumanoid(_HumanoidBase, HealthCheckedTask):
    forward_reward_weight: float
    healthy_z_range: tuple[float, float]

    def __init__(self, *args: Any) -> None:
        super().__init__(*args)
        self.derived_fields += ("xipos",)

    def compute_position(self, data: Any) -> Array:
        return exact.average(data.xipos, data.model.body_mass)[:, :2]

    def is_healthy(self, data: Any) -> Array:
        return is_between(data.qpos[:, 2], self.healthy_z_range)


class Humanoid(_WalkingHumanoid):
    contact_cost_weight: float
    contact_cost_range: tuple[float, float]

    def compute_reward_and_info(self, data: Any, action: Array, terminated: Array) -> tuple[Array, Info]:
        info = self.compute_velocity_info(data)
        info["reward_survive"] = self.compute_healthy_reward(data, terminated)
        info["reward_forward"] = self.forward_reward_weight * info["x_velocity"]
        info["reward_ctrl"] = self.compute_control_reward(data)
        info["reward_contact"] = self.compute_contact_reward(data, self.contact_cost_weight, self.contact_cost_range)
        return info["reward_forward"] + info["reward_survive"] + (info["reward_ctrl"] + info["reward_contact"]), info

    def compute_info(self, data: Any) -> Info:
        return self.make_position_info(data.qpos[:, :2]) | self.make_tendon_info(data)


class HumanoidV4(_WalkingHumanoid):
    observes_zero_columns = True
    rewards_terminal_step = True

    def compute_reward_and_info(self, data: Any, action: Array, terminated: Array) -> tuple[Array, Info]:
        info = self.compute_velocity_info(data)
        info["reward_linvel"] = self.forward_reward_weight * info["x_velocity"]
        info["reward_quadctrl"] = self.compute_control_reward(data)
        info["reward_alive"] = self.compute_healthy_reward(data, terminated)
        info |= self.make_position_info(self.compute_position(data))
        info["forward_reward"] = self.copy_array(info["reward_linvel"])
        return info["reward_linvel"] + info["reward_alive"] + info["reward_quadctrl"], info


class HumanoidStandup(_HumanoidBase):
    uph_cost_weight: float  # Gymnasium accepts this setting and ignores it.
    impact_cost_weight: float
    impact_cost_range: tuple[float, float]

    def compute_reward_and_info(self, data: Any, action: Array, terminated: Array) -> tuple[Array, Info]:
        info = {
            "reward_linup": data.qpos[:, 2] / self.model.opt.timestep,
            "reward_quadctrl": self.compute_control_reward(data),
            "reward_impact": self.compute_contact_reward(data, self.impact_cost_weight, self.impact_cost_range),
        }
        return info["reward_linup"] + info["reward_quadctrl"] + info["reward_impact"] + 1, info

    def compute_info(self, data: Any) -> Info:
        position_info = {
            "x_position": self.copy_array(data.qpos[:, 0]),
            "y_position": self.copy_array(data.qpos[:, 1]),
            "z_distance_from_origin": data.qpos[:, 2] - self.initial_qpos[2],
        }
        return position_info | self.make_tendon_info(data)
