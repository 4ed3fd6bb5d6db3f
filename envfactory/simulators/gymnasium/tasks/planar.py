"""HalfCheetah, Swimmer, Hopper and Walker2d, which are rewarded for their velocity along the x axis."""

from typing import Any

from envfactory.simulators.gymnasium.tasks.env_task import HealthCheckedTask, Info, LocomotionTask, is_between
from envfactory.tasks import exact
from envfactory.tasks.exact import Array


class _PlanarTask(LocomotionTask):
    forward_reward_weight: float
    ctrl_cost_weight: float
    exclude_current_positions_from_observation: bool
    position_size = 1

    def get_observed_qpos(self, data: Any) -> Array:
        return data.qpos[:, self.position_size :] if self.exclude_current_positions_from_observation else data.qpos

    def compute_observation(self, data: Any) -> Array:
        return self.xp.concat([self.get_observed_qpos(data), data.qvel], axis=1)

    def compute_motion_info(self, data: Any, action: Array) -> Info:
        x_velocity = (data.qpos[:, 0] - data.previous_position[:, 0]) / self.step_seconds
        return {
            "x_velocity": x_velocity,
            "reward_forward": self.forward_reward_weight * x_velocity,
            "reward_ctrl": -(self.ctrl_cost_weight * exact.sum_squares(action)),
        }

    def compute_reward_and_info(self, data: Any, action: Array, terminated: Array) -> tuple[Array, Info]:
        info = self.compute_motion_info(data, action)
        return info["reward_forward"] + info["reward_ctrl"], info

    def compute_info(self, data: Any) -> Info:
        return {"x_position": self.copy_array(data.qpos[:, 0])}


class HalfCheetah(_PlanarTask):
    has_normal_velocity_noise = True


class Swimmer(_PlanarTask):
    position_size = 2

    def compute_motion_info(self, data: Any, action: Array) -> Info:
        y_velocity = (data.qpos[:, 1] - data.previous_position[:, 1]) / self.step_seconds
        return super().compute_motion_info(data, action) | {"y_velocity": y_velocity}

    def compute_info(self, data: Any) -> Info:
        return self.make_position_info(data.qpos[:, :2])


class Walker2d(_PlanarTask, HealthCheckedTask):
    healthy_z_range: tuple[float, float]
    healthy_angle_range: tuple[float, float]
    MAX_OBSERVED_VELOCITY = 10.0

    def is_healthy(self, data: Any) -> Array:
        return is_between(data.qpos[:, 1], self.healthy_z_range) & is_between(data.qpos[:, 2], self.healthy_angle_range)

    def compute_observation(self, data: Any) -> Array:
        velocities = exact.clip(data.qvel, -self.MAX_OBSERVED_VELOCITY, self.MAX_OBSERVED_VELOCITY)
        return self.xp.concat([self.get_observed_qpos(data), velocities], axis=1)

    def compute_reward_and_info(self, data: Any, action: Array, terminated: Array) -> tuple[Array, Info]:
        info = self.compute_motion_info(data, action)
        info["reward_survive"] = self.compute_healthy_reward(data, terminated)
        return info["reward_forward"] + info["reward_survive"] + info["reward_ctrl"], info

    def compute_info(self, data: Any) -> Info:
        return super().compute_info(data) | {"z_distance_from_origin": data.qpos[:, 1] - self.initial_qpos[1]}


class Hopper(Walker2d):
    healthy_state_range: tuple[float, float]

    def is_healthy(self, data: Any) -> Array:
        state = self.xp.concat([data.qpos[:, 2:], data.qvel], axis=1)
        return super().is_healthy(data) & exact.all_columns(is_between(state, self.healthy_state_range))


class _PlanarTaskV4(_PlanarTask):
    """In version 4, a reset has an empty info, and a step has fewer entries than in version 5."""

    rewards_terminal_step = True
    info_keys: tuple[tuple[str, str], ...] = (("x_velocity", "x_velocity"),)
    """The key of each info entry after `x_position`, in version 4 and in version 5."""

    def compute_reward_and_info(self, data: Any, action: Array, terminated: Array) -> tuple[Array, Info]:
        reward, v5_info = super().compute_reward_and_info(data, action, terminated)
        info = {"x_position": self.copy_array(data.qpos[:, 0])}
        return reward, info | {v4_key: v5_info[v5_key] for v4_key, v5_key in self.info_keys}

    def compute_info(self, data: Any) -> Info:
        return {}


class HalfCheetahV4(_PlanarTaskV4, HalfCheetah):
    info_keys = (*_PlanarTaskV4.info_keys, ("reward_run", "reward_forward"), ("reward_ctrl", "reward_ctrl"))


class HopperV4(_PlanarTaskV4, Hopper):
    pass


class Walker2dV4(_PlanarTaskV4, Walker2d):
    pass
