"""Get upright from any orientation, and walk or run forward."""

from typing import Any

import mujoco

from envfactory.simulators.dm_control.tasks.suite_task import ZZ, Observation, SuiteTask
from envfactory.tasks import exact
from envfactory.tasks.exact import Array


class Move(SuiteTask):
    desired_speed: float
    derived_fields = ("xmat", "sensordata")
    rejects_contacts = True
    HEIGHT_INCREMENT = 0.01

    def find_indices(self) -> None:
        types = mujoco.mjtSensor
        self._torso_id = self.model.body("torso").id
        self._velocity_columns = self.find_sensor_columns("velocimeter")
        self._imu_columns = self._find_columns_by_type(types.mjSENS_GYRO, types.mjSENS_ACCELEROMETER)
        self._force_torque_columns = self._find_columns_by_type(types.mjSENS_FORCE, types.mjSENS_TORQUE)

    def _find_columns_by_type(self, *sensor_types: mujoco.mjtSensor) -> Array:
        column_types = self.model.sensor_type.repeat(self.model.sensor_dim).tolist()
        return self.xp.asarray([column for column, value in enumerate(column_types) if value in map(int, sensor_types)])

    def reset_state(self, data: Any, rng: Any) -> None:
        quaternions = rng.normal(0.0, 1.0, 4)
        data.qpos[:, :3] = self.xp.asarray([0.0, 0.0, -self.HEIGHT_INCREMENT])
        data.qpos[:, 3:7] = quaternions / exact.norm(quaternions)[:, None]

    def sample_pose(self, data: Any, rng: Any) -> None:
        """Raise the torso, and keep its orientation."""
        data.qpos[:, 2] += self.HEIGHT_INCREMENT

    def compute_observation(self, data: Any) -> Observation:
        xp = self.xp
        return {
            "egocentric_state": xp.concat([data.qpos[:, 7:], data.qvel[:, 6:], data.act], axis=1),
            "torso_velocity": data.sensordata[:, self._velocity_columns],
            "torso_upright": data.xmat[:, self._torso_id, ZZ:],
            "imu": xp.take(data.sensordata, self._imu_columns, axis=1),
            "force_torque": xp.asinh(xp.take(data.sensordata, self._force_torque_columns, axis=1)),
        }

    def compute_reward(self, data: Any, action: Array) -> Array:
        speed = data.sensordata[:, self._velocity_columns.start]
        move_reward = self.terms.compute_linear_ramp(speed, self.desired_speed, self.desired_speed, 0.5)
        return self.terms.compute_linear_ramp(data.xmat[:, self._torso_id, ZZ], 1.0, 2.0) * move_reward
