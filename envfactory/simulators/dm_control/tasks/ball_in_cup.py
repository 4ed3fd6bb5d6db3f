"""Swing a ball on a string into a cup."""

from typing import Any

from envfactory.simulators.dm_control.tasks.suite_task import Observation, SuiteTask
from envfactory.tasks import physics
from envfactory.tasks.exact import Array


class BallInCup(SuiteTask):
    derived_fields = ("site_xpos", "xpos")
    step_stage = physics.POSITION
    reset_stage = physics.POSITION
    rejects_contacts = True

    def find_indices(self) -> None:
        self._target_id = self.model.site("target").id
        self._ball_body_id = self.model.body("ball").id
        self._ball_geom_id = self.model.geom("ball").id

    def sample_pose(self, data: Any, rng: Any) -> None:
        data.qpos[:, -2:] = rng.uniform(self.xp.asarray([-0.2, 0.2]), self.xp.asarray([0.2, 0.5]), 2)  # The ball.

    def compute_observation(self, data: Any) -> Observation:
        return {"position": data.qpos, "velocity": data.qvel}

    def compute_reward(self, data: Any, action: Array) -> Array:
        offset = data.site_xpos[:, self._target_id, ::2] - data.xpos[:, self._ball_body_id, ::2]
        max_offset = data.model.site_size[:, self._target_id, ::2] - data.model.geom_size[:, self._ball_geom_id, :1]
        is_inside = abs(offset) < max_offset
        return self.terms.convert_condition(is_inside[:, 0] & is_inside[:, 1])
