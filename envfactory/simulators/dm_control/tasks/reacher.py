"""Move the tip of a two-link arm to a target."""

import math
from typing import Any

from envfactory.simulators.dm_control.tasks.suite_task import Observation, SuiteTask
from envfactory.tasks import exact, physics
from envfactory.tasks.exact import Array


class Reacher(SuiteTask):
    target_size: float
    derived_fields = ("geom_xpos",)
    sampled_model_fields = ("geom_pos",)
    step_stage = physics.POSITION
    reset_stage = physics.POSITION

    def find_indices(self) -> None:
        self._target_id = self.model.geom("target").id
        self._finger_id = self.model.geom("finger").id

    def reset_state(self, data: Any, rng: Any) -> None:
        self.sample_pose(data, rng)
        angle = rng.uniform(0.0, math.tau, 1)
        direction = self.xp.concat([self.xp.sin(angle), self.xp.cos(angle)], axis=1)
        data.model.geom_pos[:, self._target_id, :2] = rng.uniform(0.05, 0.2, 1) * direction
        data.model.geom_size[:, self._target_id, 0] = self.target_size

    def _compute_offset(self, data: Any) -> Array:
        return data.geom_xpos[:, self._target_id, :2] - data.geom_xpos[:, self._finger_id, :2]

    def compute_observation(self, data: Any) -> Observation:
        return {"position": data.qpos, "to_target": self._compute_offset(data), "velocity": data.qvel}

    def compute_reward(self, data: Any, action: Array) -> Array:
        sizes = data.model.geom_size
        max_distance = sizes[:, self._target_id, 0] + sizes[:, self._finger_id, 0]
        return self.terms.convert_condition(exact.norm(self._compute_offset(data)) <= max_distance)
