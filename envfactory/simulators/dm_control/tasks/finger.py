"""Spin a hinged body with a finger, or turn its tip to a target."""

import math
from typing import Any

from envfactory.simulators.dm_control.tasks.suite_task import Observation, SuiteTask
from envfactory.tasks import exact
from envfactory.tasks.exact import Array


class _FingerTask(SuiteTask):
    derived_fields = ("sensordata",)
    rejects_contacts = True

    def find_indices(self) -> None:
        self._angle_columns = self.find_sensor_columns("proximal", "distal")
        self._touch_columns = self.find_sensor_columns("touchtop", "touchbottom")
        self.velocity_columns = self.find_sensor_columns("proximal_velocity", "hinge_velocity")
        self._xz_columns = {}
        for name in ("tip", "target", "spinner"):
            columns = self.find_sensor_columns(name)
            self._xz_columns[name] = slice(columns.start, columns.stop, 2)
        self.hinge = self.model.joint("hinge")
        self.target_id = self.model.site("target").id

    def compute_offset(self, data: Any, site_name: str) -> Array:
        """Return the x and z of a site, relative to the hinge."""
        return data.sensordata[:, self._xz_columns[site_name]] - data.sensordata[:, self._xz_columns["spinner"]]

    def compute_observation(self, data: Any) -> Observation:
        angles = data.sensordata[:, self._angle_columns]
        return {
            "position": self.xp.concat([angles, self.compute_offset(data, "tip")], axis=1),
            "velocity": data.sensordata[:, self.velocity_columns],
            "touch": self.xp.log1p(data.sensordata[:, self._touch_columns]),
        }


class Spin(_FingerTask):
    SPIN_VELOCITY: float
    HINGE_DAMPING = 0.03

    def reset_state(self, data: Any, rng: Any) -> None:
        data.model.site_rgba[:, [self.target_id, self.model.site("tip").id], 3] = 0
        data.model.dof_damping[:, self.hinge.dofadr.item()] = self.HINGE_DAMPING

    def compute_reward(self, data: Any, action: Array) -> Array:
        hinge_velocity = data.sensordata[:, self.velocity_columns.stop - 1]
        return self.terms.convert_condition(hinge_velocity <= -self.SPIN_VELOCITY)


class Turn(_FingerTask):
    target_radius: float
    sampled_model_fields = ("site_pos",)

    def reset_state(self, data: Any, rng: Any) -> None:
        xp = self.xp
        model = data.model
        angle = rng.uniform(-math.pi, math.pi, 1)
        anchor = model.body_pos[:, self.hinge.bodyid.item(), ::2] + model.jnt_pos[:, self.hinge.id, ::2]
        radius = xp.sum(model.geom_size[:, self.model.geom("cap1").id], axis=1)[:, None]
        model.site_pos[:, self.target_id, ::2] = anchor + radius * xp.concat([xp.sin(angle), xp.cos(angle)], axis=1)
        model.site_size[:, self.target_id, 0] = self.target_radius

    def _compute_target_distance(self, data: Any) -> Array:
        center_distance = exact.norm(self.compute_offset(data, "target") - self.compute_offset(data, "tip"))
        return center_distance - data.model.site_size[:, self.target_id, 0]

    def compute_observation(self, data: Any) -> Observation:
        observation = super().compute_observation(data)
        observation["target_position"] = self.compute_offset(data, "target")
        observation["dist_to_target"] = self._compute_target_distance(data)[:, None]
        return observation

    def compute_reward(self, data: Any, action: Array) -> Array:
        return self.terms.convert_condition(self._compute_target_distance(data) <= 0.0)
