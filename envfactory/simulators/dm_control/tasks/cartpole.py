"""Balance one pole on a cart, optionally after swinging it up."""

import math
from typing import Any

from envfactory.simulators.dm_control.tasks.suite_task import XZ, ZZ, Observation, SuiteTask
from envfactory.tasks import physics
from envfactory.tasks.exact import Array


class Balance(SuiteTask):
    sparse: bool
    swing_up: bool
    CART_RANGE: tuple[float, float]
    ANGLE_COSINE_RANGE: tuple[float, float]
    derived_fields = ("xmat",)
    step_stage = physics.POSITION
    reset_stage = physics.POSITION

    def find_indices(self) -> None:
        self._pole_id = self.model.body("pole_1").id

    def reset_state(self, data: Any, rng: Any) -> None:
        if self.swing_up:
            data.qpos[:] = rng.normal(self.xp.asarray([0.0, math.pi]), 0.01, 2)
        else:
            limits = self.xp.asarray([0.1, 0.034])
            data.qpos[:] = rng.uniform(-limits, limits, 2)
        data.qvel[:] = rng.normal(0.0, 0.01, 2)

    def compute_observation(self, data: Any) -> Observation:
        cosine = data.xmat[:, self._pole_id, ZZ, None]
        sine = data.xmat[:, self._pole_id, XZ, None]
        return {"position": self.xp.concat([data.qpos[:, :1], cosine, sine], axis=1), "velocity": data.qvel}

    def compute_reward(self, data: Any, action: Array) -> Array:
        terms = self.terms
        cart_position = data.qpos[:, 0]
        cosine = data.xmat[:, self._pole_id, ZZ]
        if self.sparse:
            cart_in_bounds = terms.compute_indicator(cart_position, *self.CART_RANGE)
            return cart_in_bounds * terms.compute_indicator(cosine, *self.ANGLE_COSINE_RANGE)
        upright = (cosine + 1.0) / 2.0
        centered = (1.0 + terms.compute_gaussian(cart_position, 2.0)) / 2.0
        small_velocity = (1.0 + terms.compute_gaussian(data.qvel[:, 1:], 5.0)[:, 0]) / 2.0
        return upright * terms.compute_small_control(data.ctrl) * small_velocity * centered
