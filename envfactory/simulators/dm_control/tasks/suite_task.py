"""The base class of the tasks that reimplement those of the DeepMind Control Suite."""

import functools
import math
from typing import Any

import mujoco

from envfactory.simulators.dm_control.tasks.rewards import RewardTerms
from envfactory.simulators.mujoco.builtin_task import BuiltinTask
from envfactory.tasks import exact, physics
from envfactory.tasks.exact import Array

# Indices into a flattened 3x3 rotation matrix.
XX = 0
XZ = 2
ZX = 6
ZZ = 8

Observation = dict[str, Array]
"""The entries of an observation, in order, as 2-d arrays. They can be views."""


class SuiteTask(BuiltinTask):
    """A task whose actions are the controls, and whose episodes never terminate.

    An annotated setting is the constant `_<name>` of dm_control's task object or of its module.

    Attributes:
        step_stage: The last stage of `mj_forward` that the observation and the reward need after a step.
        used_sensors: If set, only these MuJoCo sensors are computed.
        sampled_model_fields: The fields of `data.model` to which `reset_state` gives a different value per env.
        rejects_contacts: Whether `sample_pose` follows `reset_state`, and is repeated until the env has no contact.
        settling_step_count: The number of `mj_step` calls after `reset_state`, which do not count as simulated time.
    """

    step_stage = physics.VELOCITY
    reset_stage = physics.ACCELERATION
    used_sensors: tuple[str, ...] | None = None
    sampled_model_fields: tuple[str, ...] = ()
    rejects_contacts = False
    settling_step_count = 0

    @classmethod
    def get_setting_names(cls) -> set[str]:
        return super().get_setting_names() - vars(SuiteTask).keys()

    def __init__(self, *args: Any) -> None:
        super().__init__(*args)
        self.terms = RewardTerms(self.xp)
        self.find_indices()

    def find_indices(self) -> None:
        """Look up the IDs and sensor columns that the task reads."""

    def find_sensor_columns(self, first_name: str, last_name: str | None = None) -> slice:
        """Return the columns of `sensordata` of one sensor, or of the sensors from `first_name` to `last_name`."""
        last_sensor = self.model.sensor(last_name or first_name)
        return slice(self.model.sensor(first_name).adr.item(), (last_sensor.adr + last_sensor.dim).item())

    def reset_state(self, data: Any, rng: Any) -> None:
        if not self.rejects_contacts:
            self.sample_pose(data, rng)

    def sample_pose(self, data: Any, rng: Any) -> None:
        """Write a random `qpos`. By default, limited joints are within their range, and others have any orientation."""
        self._joint_sampler.sample_qpos(data, rng)

    @functools.cached_property
    def _joint_sampler(self) -> "_JointSampler":
        return _JointSampler(self.model, self.xp)


class _JointSampler:
    """Samples all of `qpos` but unlimited slide joints and the positions of free joints, in dm_control's order."""

    def __init__(self, model: mujoco.MjModel, xp: Any) -> None:
        self._xp = xp
        self._quaternion_slices: list[slice] = []
        columns: list[tuple[int, int, bool, tuple[float, float]]] = []
        for joint in map(model.joint, range(model.njnt)):
            address = joint.qposadr.item()
            if joint.type.item() == mujoco.mjtJoint.mjJNT_FREE:
                self._quaternion_slices.append(slice(len(columns), len(columns) + 4))
                columns += [(address + offset, joint.id, False, (0.0, 1.0)) for offset in range(3, 7)]
            elif joint.limited.item() or joint.type.item() == mujoco.mjtJoint.mjJNT_HINGE:
                columns.append((address, joint.id, bool(joint.limited.item()), (-math.pi, math.pi)))
        self._qpos_indices, self._joint_ids, self._is_limited, self._unlimited_bounds = (
            xp.asarray(values) for values in zip(*columns, strict=True)
        )

    def sample_qpos(self, data: Any, rng: Any) -> None:
        ranges = data.model.jnt_range[:, self._joint_ids]
        bounds = self._xp.where(self._is_limited[:, None], ranges, self._unlimited_bounds)
        samples = rng.uniform(bounds[:, :, 0], bounds[:, :, 1], bounds.shape[1])
        for columns in self._quaternion_slices:
            samples[:, columns] /= exact.norm(samples[:, columns])[:, None]
        data.qpos[:, self._qpos_indices] = samples
