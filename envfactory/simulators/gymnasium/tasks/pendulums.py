"""InvertedPendulum and InvertedDoublePendulum."""

from typing import Any

from envfactory.simulators.gymnasium.tasks.env_task import EnvTask, Info
from envfactory.tasks import exact, physics
from envfactory.tasks.exact import Array


class InvertedPendulum(EnvTask):
    MAX_ANGLE = 0.2

    def compute_observation(self, data: Any) -> Array:
        return self.xp.concat([data.qpos, data.qvel], axis=1)

    def compute_termination(self, data: Any) -> Array:
        return ~(self.is_state_finite(data) & (abs(data.qpos[:, 1]) <= self.MAX_ANGLE))

    def compute_reward_and_info(self, data: Any, action: Array, terminated: Array) -> tuple[Array, Info]:
        xp = self.xp
        is_upright = ~terminated
        return xp.asarray(is_upright, dtype=data.qpos.dtype), {"reward_survive": xp.asarray(is_upright, dtype=xp.int64)}


class InvertedDoublePendulum(EnvTask):
    healthy_reward: float
    derived_fields = ("site_xpos", "qfrc_constraint")
    has_normal_velocity_noise = True
    reset_stage = physics.ACCELERATION
    MIN_TIP_HEIGHT = 1.0
    TARGET_TIP_HEIGHT = 2.0
    OBSERVATION_LIMIT = 10.0

    def compute_observation(self, data: Any) -> Array:
        xp = self.xp
        angles = data.qpos[:, 1:]
        unclipped = xp.concat([data.qvel, data.qfrc_constraint[:, :1]], axis=1)
        clipped = exact.clip(unclipped, -self.OBSERVATION_LIMIT, self.OBSERVATION_LIMIT)
        return xp.concat([data.qpos[:, :1], xp.sin(angles), xp.cos(angles), clipped], axis=1)

    def compute_termination(self, data: Any) -> Array:
        return data.site_xpos[:, 0, 2] <= self.MIN_TIP_HEIGHT

    def compute_reward_and_info(self, data: Any, action: Array, terminated: Array) -> tuple[Array, Info]:
        tip = data.site_xpos[:, 0]
        squared_velocities = exact.square(data.qvel[:, 1:3])
        healthy_reward = self.healthy_reward * self.xp.asarray(~terminated, dtype=self.xp.int64)
        distance_reward = -(0.01 * exact.square(tip[:, 0]) + exact.square(tip[:, 2] - self.TARGET_TIP_HEIGHT))
        velocity_reward = -(0.001 * squared_velocities[:, 0] + 0.005 * squared_velocities[:, 1])
        info = {
            "reward_survive": healthy_reward,
            "distance_penalty": distance_reward,
            "velocity_penalty": velocity_reward,
        }
        return healthy_reward + distance_reward + velocity_reward, info
