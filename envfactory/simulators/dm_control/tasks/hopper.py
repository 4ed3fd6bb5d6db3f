"""Stand up on one leg, or hop forward."""

from typing import Any

from envfactory.simulators.dm_control.tasks.suite_task import Observation, SuiteTask
from envfactory.tasks.exact import Array


class Hopper(SuiteTask):
    hopping: bool
    STAND_HEIGHT: float
    HOP_SPEED: float
    derived_fields = ("xipos", "sensordata")

    def find_indices(self) -> None:
        self._torso_id = self.model.body("torso").id
        self._foot_id = self.model.body("foot").id
        self._touch_columns = self.find_sensor_columns("touch_toe", "touch_heel")
        self._speed_column = self.find_sensor_columns("torso_subtreelinvel").start

    def compute_observation(self, data: Any) -> Observation:
        touch = self.xp.log1p(data.sensordata[:, self._touch_columns])
        return {"position": data.qpos[:, 1:], "velocity": data.qvel, "touch": touch}

    def compute_reward(self, data: Any, action: Array) -> Array:
        height = data.xipos[:, self._torso_id, 2] - data.xipos[:, self._foot_id, 2]
        standing = self.terms.compute_indicator(height, self.STAND_HEIGHT, 2.0)
        if not self.hopping:
            return standing * self.terms.compute_small_control(data.ctrl)
        speed = data.sensordata[:, self._speed_column]
        return standing * self.terms.compute_linear_ramp(speed, self.HOP_SPEED, self.HOP_SPEED / 2, 0.5)
