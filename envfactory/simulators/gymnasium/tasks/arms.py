"""Reacher and Pusher."""

from typing import Any

from envfactory.simulators.gymnasium.tasks.env_task import EnvTask, Info
from envfactory.tasks import exact, physics
from envfactory.tasks.exact import Array


class ArmTask(EnvTask):
    """The last `object_joint_count` joints of the model are slide joints that position the objects at a reset."""

    reward_dist_weight: float
    reward_control_weight: float
    derived_fields = ("xpos",)
    reset_stage = physics.POSITION
    object_joint_count = 0
    VELOCITY_NOISE = 0.005

    def reset_velocities(self, data: Any, rng: Any) -> None:
        data.qvel[:] = rng.uniform(-self.VELOCITY_NOISE, self.VELOCITY_NOISE, self.nv)
        data.qvel[:, -self.object_joint_count :] = 0

    def compute_control_reward(self, action: Array) -> Array:
        return -exact.sum_squares(action) * self.reward_control_weight


class Reacher(ArmTask):
    object_joint_count = 2
    POSITION_NOISE = 0.1
    MAX_GOAL_DISTANCE = 0.2

    def __init__(self, *args: Any) -> None:
        super().__init__(*args)
        self._fingertip_id = self.model.body("fingertip").id
        self._target_id = self.model.body("target").id

    def reset_state(self, data: Any, rng: Any) -> None:
        data.qpos[:] = self.initial_qpos + rng.uniform(-self.POSITION_NOISE, self.POSITION_NOISE, self.nq)
        data.qpos[:, -2:] = rng.sample_with_rejection(
            lambda rng: rng.uniform(-self.MAX_GOAL_DISTANCE, self.MAX_GOAL_DISTANCE, 2),
            is_rejected=lambda goal: exact.norm(goal) >= self.MAX_GOAL_DISTANCE,
        )
        self.reset_velocities(data, rng)

    def _compute_offset(self, data: Any) -> Array:
        return data.xpos[:, self._fingertip_id] - data.xpos[:, self._target_id]

    def compute_observation(self, data: Any) -> Array:
        xp = self.xp
        angles = data.qpos[:, :2]
        offset = self._compute_offset(data)[:, :2]
        return xp.concat([xp.cos(angles), xp.sin(angles), data.qpos[:, 2:], data.qvel[:, :2], offset], axis=1)

    def compute_reward_and_info(self, data: Any, action: Array, terminated: Array) -> tuple[Array, Info]:
        distance_reward = -exact.norm(self._compute_offset(data)) * self.reward_dist_weight
        control_reward = self.compute_control_reward(action)
        return distance_reward + control_reward, {"reward_dist": distance_reward, "reward_ctrl": control_reward}


class Pusher(ArmTask):
    reward_near_weight: float
    object_joint_count = 4
    ARM_JOINT_COUNT = 7
    MIN_GOAL_DISTANCE = 0.17

    def __init__(self, *args: Any) -> None:
        super().__init__(*args)
        self._body_ids = [self.model.body(name).id for name in ("tips_arm", "object", "goal")]

    def reset_state(self, data: Any, rng: Any) -> None:
        data.qpos[:] = self.initial_qpos
        data.qpos[:, -4:-2] = rng.sample_with_rejection(
            lambda rng: self.xp.concat([rng.uniform(-0.3, 0.0, 1), rng.uniform(-0.2, 0.2, 1)], axis=1),
            is_rejected=lambda cylinder: exact.norm(cylinder) <= self.MIN_GOAL_DISTANCE,
        )
        data.qpos[:, -2:] = 0  # The goal is at the origin.
        self.reset_velocities(data, rng)

    def _get_body_positions(self, data: Any) -> list[Array]:
        return [data.xpos[:, body_id] for body_id in self._body_ids]

    def compute_observation(self, data: Any) -> Array:
        arm_qpos = data.qpos[:, : self.ARM_JOINT_COUNT]
        arm_qvel = data.qvel[:, : self.ARM_JOINT_COUNT]
        return self.xp.concat([arm_qpos, arm_qvel, *self._get_body_positions(data)], axis=1)

    def compute_reward_and_info(self, data: Any, action: Array, terminated: Array) -> tuple[Array, Info]:
        tip, cylinder, goal = self._get_body_positions(data)
        near_reward = -exact.norm(cylinder - tip) * self.reward_near_weight
        distance_reward = -exact.norm(cylinder - goal) * self.reward_dist_weight
        control_reward = self.compute_control_reward(action)
        info = {"reward_dist": distance_reward, "reward_ctrl": control_reward, "reward_near": near_reward}
        return distance_reward + control_reward + near_reward, info
