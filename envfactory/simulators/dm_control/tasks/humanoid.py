"""Stand still, walk or run."""

from typing import Any

from envfactory.simulators.dm_control.tasks.suite_task import ZX, ZZ, Observation, SuiteTask
from envfactory.tasks import exact
from envfactory.tasks.exact import Array


class Humanoid(SuiteTask):
    move_speed: float
    STAND_HEIGHT: float
    derived_fields = ("xpos", "xmat", "sensordata")
    used_sensors = ("torso_subtreelinvel",)
    rejects_contacts = True
    EXTREMITIES = ("left_hand", "left_foot", "right_hand", "right_foot")

    def find_indices(self) -> None:
        self._extremity_ids = self.xp.asarray([self.model.body(name).id for name in self.EXTREMITIES])
        self._torso_id = self.model.body("torso").id
        self._head_id = self.model.body("head").id
        self._velocity_columns = self.find_sensor_columns("torso_subtreelinvel")

    def compute_observation(self, data: Any) -> Observation:
        xp = self.xp
        offsets = xp.take(data.xpos, self._extremity_ids, axis=1) - data.xpos[:, self._torso_id, None]
        rotation = data.xmat[:, self._torso_id]
        extremities = offsets[:, :, None] @ xp.reshape(rotation, (-1, 1, 3, 3))
        return {
            "joint_angles": data.qpos[:, 7:],
            "head_height": data.xpos[:, self._head_id, 2:],
            "extremities": xp.reshape(extremities, (offsets.shape[0], -1)),
            "torso_vertical": rotation[:, ZX:],
            "com_velocity": data.sensordata[:, self._velocity_columns],
            "velocity": data.qvel,
        }

    def compute_reward(self, data: Any, action: Array) -> Array:
        terms = self.terms
        standing = terms.compute_gaussian_ramp(data.xpos[:, self._head_id, 2], self.STAND_HEIGHT, self.STAND_HEIGHT / 4)
        upright = terms.compute_linear_ramp(data.xmat[:, self._torso_id, ZZ], 0.9, 1.9)
        stand_reward = terms.compute_small_control(data.ctrl) * (standing * upright)
        velocity = data.sensordata[:, self._velocity_columns][:, :2]
        if not self.move_speed:
            return stand_reward * (self.xp.sum(terms.compute_gaussian(velocity, 2.0), axis=1) / 2.0)
        move_reward = terms.compute_linear_ramp(exact.norm(velocity), self.move_speed, self.move_speed)
        return stand_reward * ((5.0 * move_reward + 1.0) / 6.0)
