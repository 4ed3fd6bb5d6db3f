"""Stand, walk or run on two legs, in a plane."""

from typing import Any

from envfactory.simulators.dm_control.tasks.suite_task import XX, XZ, ZZ, Observation, SuiteTask
from envfactory.tasks.exact import Array


class PlanarWalker(SuiteTask):
    move_speed: float
    STAND_HEIGHT: float
    derived_fields = ("xmat", "xpos", "sensordata")

    def find_indices(self) -> None:
        self._torso_id = self.model.body("torso").id
        self._speed_column = self.find_sensor_columns("torso_subtreelinvel").start

    def compute_observation(self, data: Any) -> Observation:
        height = data.xpos[:, self._torso_id, 2:]
        orientations = self.xp.reshape(data.xmat[:, 1:, XX : XZ + 1 : XZ - XX], (height.shape[0], -1))
        return {"orientations": orientations, "height": height, "velocity": data.qvel}

    def compute_reward(self, data: Any, action: Array) -> Array:
        height = data.xpos[:, self._torso_id, 2]
        standing = self.terms.compute_gaussian_ramp(height, self.STAND_HEIGHT, self.STAND_HEIGHT / 2)
        stand_reward = (3.0 * standing + (1.0 + data.xmat[:, self._torso_id, ZZ]) / 2.0) / 4.0
        if not self.move_speed:
            return stand_reward
        speed = data.sensordata[:, self._speed_column]
        move_reward = self.terms.compute_linear_ramp(speed, self.move_speed, self.move_speed / 2, 0.5)
        return stand_reward * (5.0 * move_reward + 1.0) / 6.0
