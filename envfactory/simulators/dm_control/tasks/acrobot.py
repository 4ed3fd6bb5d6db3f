"""Swing the tip of a double pendulum to a target, with an actuator only at the elbow."""

from typing import Any

from envfactory.simulators.dm_control.tasks.suite_task import XZ, ZZ, Observation, SuiteTask
from envfactory.tasks import exact, physics
from envfactory.tasks.exact import Array


class Balance(SuiteTask):
    sparse: bool
    derived_fields = ("site_xpos", "xmat")
    step_stage = physics.POSITION
    reset_stage = physics.POSITION

    def find_indices(self) -> None:
        self._tip_id = self.model.site("tip").id
        self._target_id = self.model.site("target").id

    def compute_observation(self, data: Any) -> Observation:
        orientations = self.xp.concat([data.xmat[:, 1:, XZ], data.xmat[:, 1:, ZZ]], axis=1)
        return {"orientations": orientations, "velocity": data.qvel}

    def compute_reward(self, data: Any, action: Array) -> Array:
        distance = exact.norm(data.site_xpos[:, self._target_id] - data.site_xpos[:, self._tip_id])
        target_radius = data.model.site_size[:, self._target_id, 0]
        if self.sparse:
            return self.terms.convert_condition(distance <= target_radius)
        return self.terms.compute_gaussian_ramp(target_radius, distance, 1.0)
