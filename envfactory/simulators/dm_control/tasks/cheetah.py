"""Run forward, in a plane."""

from typing import Any

from envfactory.simulators.dm_control.tasks.suite_task import Observation, SuiteTask
from envfactory.tasks.exact import Array


class Cheetah(SuiteTask):
    RUN_SPEED: float
    derived_fields = ("sensordata",)
    settling_step_count = 200

    def find_indices(self) -> None:
        self._speed_column = self.find_sensor_columns("torso_subtreelinvel").start
        self._limited_ids = self.xp.asarray(self.model.jnt_limited.nonzero()[0])

    def sample_pose(self, data: Any, rng: Any) -> None:
        ranges = data.model.jnt_range[:, self._limited_ids]
        data.qpos[:, self._limited_ids] = rng.uniform(ranges[:, :, 0], ranges[:, :, 1], ranges.shape[1])

    def compute_observation(self, data: Any) -> Observation:
        return {"position": data.qpos[:, 1:], "velocity": data.qvel}

    def compute_reward(self, data: Any, action: Array) -> Array:
        return self.terms.compute_linear_ramp(data.sensordata[:, self._speed_column], self.RUN_SPEED, self.RUN_SPEED)
