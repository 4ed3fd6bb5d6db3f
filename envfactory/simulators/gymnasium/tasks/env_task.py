"""The base classes of the tasks that reimplement Gymnasium's MuJoCo envs."""

from typing import Any

from envfactory.simulators.mujoco.builtin_task import BuiltinTask
from envfactory.tasks import exact
from envfactory.tasks.exact import Array

Info = dict[str, Array]

_MUJOCO_ENV_SETTINGS = {
    "xml_file",
    "frame_skip",
    "default_camera_config",
    "width",
    "height",
    "max_geom",
    "visual_options",
    "camera_id",
    "camera_name",
}
"""The settings that `MujocoEnv` applies, and that a task inherits through the Python env."""


class EnvTask(BuiltinTask):
    """The task of a `MujocoEnv`. As in Gymnasium, derived fields such as `xpos` are one substep behind `qpos`.

    The info of a reset is `compute_info`. That of a step also has the entries of `compute_reward_and_info`.
    `apply_action` can write only `ctrl` and the `state_fields`, which are valid until the end of that step.
    """

    reset_noise_scale: float
    has_normal_velocity_noise = False
    needs_contact_forces = False

    @classmethod
    def get_supported_settings(cls) -> set[str]:
        return cls.get_setting_names() | _MUJOCO_ENV_SETTINGS

    def __init__(self, *args: Any) -> None:
        super().__init__(*args)
        self.initial_qpos = self.copy_array(self.model.qpos0)
        self.step_seconds = self.xp.asarray(self.dt)  # NumPy processes 0-d arrays faster than Python scalars.
        self.nq = self.model.nq
        self.nv = self.model.nv

    def reset_state(self, data: Any, rng: Any) -> None:
        scale = float(self.reset_noise_scale)
        if self.has_normal_velocity_noise:
            data.qpos[:] = self.initial_qpos + rng.uniform(-scale, scale, self.nq)
            data.qvel[:] = rng.normal(0.0, scale, self.nv)
        else:
            noise = rng.uniform(-scale, scale, self.nq + self.nv)
            data.qpos[:] = self.initial_qpos + noise[:, : self.nq]
            data.qvel[:] = noise[:, self.nq :]

    def compute_reward(self, data: Any, action: Array) -> Array:
        return self.compute_reward_and_info(data, action, self.compute_termination(data))[0]

    def compute_reward_and_info(self, data: Any, action: Array, terminated: Array) -> tuple[Array, Info]:
        """Return the reward, and the info entries that only a step has, such as the reward's terms."""
        raise NotImplementedError

    def copy_array(self, values: Array) -> Array:
        return self.xp.asarray(values, copy=True)

    def is_state_finite(self, data: Any) -> Array:
        return exact.all_columns(self.xp.isfinite(self.xp.concat([data.qpos, data.qvel], axis=1)))

    def make_position_info(self, xy: Array) -> Info:
        return {
            "x_position": self.copy_array(xy[:, 0]),
            "y_position": self.copy_array(xy[:, 1]),
            "distance_from_origin": exact.norm(xy),
        }


class LocomotionTask(EnvTask):
    """A task that measures the mean velocity of a point during each step."""

    state_fields = {"previous_position": (2,)}  # noqa: RUF012

    def compute_position(self, data: Any) -> Array:
        """Return two coordinates of the point, of which the first is x."""
        return data.qpos[:, :2]

    def apply_action(self, data: Any, action: Array) -> None:
        data.previous_position[:] = self.compute_position(data)
        data.ctrl[:] = action

    def compute_velocity_info(self, data: Any) -> Info:
        displacement = self.compute_position(data) - data.previous_position
        return {
            "x_velocity": displacement[:, 0] / self.step_seconds,
            "y_velocity": displacement[:, 1] / self.step_seconds,
        }


class HealthCheckedTask(LocomotionTask):
    """A task that rewards a healthy state, and whose episode can terminate in an unhealthy one."""

    healthy_reward: float
    terminate_when_unhealthy: bool
    rewards_terminal_step = False
    """Whether the step that terminates the episode gets `healthy_reward` too, as in version 4."""

    def is_healthy(self, data: Any) -> Array:
        raise NotImplementedError

    def compute_termination(self, data: Any) -> Array:
        return ~self.is_healthy(data) if self.terminate_when_unhealthy else super().compute_termination(data)

    def compute_healthy_reward(self, data: Any, terminated: Array) -> Array:
        is_healthy = ~terminated if self.terminate_when_unhealthy else self.is_healthy(data)
        if self.rewards_terminal_step:
            return 1.0 * (is_healthy | terminated) * self.healthy_reward
        return is_healthy * self.healthy_reward


def is_between(x: Array, bounds: tuple[float, float]) -> Array:
    """Return whether each element of `x` is in the open interval `bounds`."""
    return (bounds[0] < x) & (x < bounds[1])
