"""Swing a torque-limited pendulum up, and balance it."""

from typing import Any

from envfactory.simulators.dm_control.tasks.suite_task import XZ, ZZ, Observation, SuiteTask
from envfactory.tasks import physics
from envfactory.tasks.exact import Array


class SwingUp(SuiteTask):
    COSINE_BOUND: float
    derived_fields = ("xmat",)
    step_stage = physics.POSITION
    reset_stage = physics.POSITION

    def find_indices(self) -> None:
        self._pole_id = self.model.body("pole").id
        self._cosine_range = (self.xp.asarray(self.COSINE_BOUND), self.xp.asarray(1.0))  # Faster than Python scalars.

    def compute_observation(self, data: Any) -> Observation:
        cosine = data.xmat[:, self._pole_id, ZZ, None]
        sine = data.xmat[:, self._pole_id, XZ, None]
        return {"orientation": self.xp.concat([cosine, sine], axis=1), "velocity": data.qvel}

    def compute_reward(self, data: Any, action: Array) -> Array:
        return self.terms.compute_indicator(data.xmat[:, self._pole_id, ZZ], *self._cosine_range)
