"""A task, and changes to a stock task, written with the public API as a user would write them."""

from pathlib import Path
from typing import Any

import gymnasium
import numpy as np

from envfactory.randomization import add_normal, apply_every, scale_uniform
from envfactory.tasks.mujoco_task import MujocoTask


class HalfCheetah(MujocoTask):
    """Gymnasium's HalfCheetah-v5, with the same observation, reward and info entries."""

    xml_file = Path(gymnasium.__file__).parent / "envs/mujoco/assets/half_cheetah.xml"
    frame_skip = 5
    max_episode_steps = 1000
    state_fields = {"previous_x": ()}  # noqa: RUF012
    ctrl_cost_weight = 0.1

    def reset_state(self, data: Any, rng: Any) -> None:
        data.qpos[:] += rng.uniform(-0.1, 0.1, self.model.nq)
        data.qvel[:] = rng.normal(0, 0.1, self.model.nv)
        data.previous_x[:] = data.qpos[:, 0]

    def apply_action(self, data: Any, action: Any) -> None:
        data.previous_x[:] = data.qpos[:, 0]
        data.ctrl[:] = action

    def compute_observation(self, data: Any) -> Any:
        return self.xp.concat([data.qpos[:, 1:], data.qvel], axis=1)

    def compute_reward(self, data: Any, action: Any) -> Any:
        return self._compute_velocity(data) - self._compute_ctrl_cost(data)

    def compute_info(self, data: Any) -> dict[str, Any]:
        velocity = self._compute_velocity(data)
        return {
            "x_position": data.qpos[:, 0],
            "x_velocity": velocity,
            "reward_forward": velocity,
            "reward_ctrl": -self._compute_ctrl_cost(data),
        }

    def _compute_velocity(self, data: Any) -> Any:
        return (data.qpos[:, 0] - data.previous_x) / self.dt

    def _compute_ctrl_cost(self, data: Any) -> Any:
        return self.ctrl_cost_weight * self.xp.sum(data.ctrl**2, axis=1)


def _clip_actions(actions: np.ndarray) -> np.ndarray:
    return np.clip(actions, -0.99, 0.99)  # Tighter bounds would change the motion, and with it the cost of the physics.


def _compute_tracking_reward(step: Any) -> np.ndarray:
    velocity_error = step.data.qvel[:, 0] - 2
    return np.exp(-(velocity_error**2)) - 0.1 * np.sum(step.action**2, axis=1)


REWARD_OPTIONS: dict[str, Any] = {"action_fn": _clip_actions, "reward_fn": _compute_tracking_reward}
RANDOMIZATION_OPTIONS: dict[str, Any] = {
    "randomize": {
        "model.body_mass": scale_uniform(0.8, 1.2),
        "model.geom_friction": scale_uniform(0.8, 1.2),
        "model.geom_size": scale_uniform(0.95, 1.05),
        "data.qvel": apply_every(50, add_normal(0.2)),
    },
    "sensors": {"DEFAULT": None, "critic": {"fields": ["data.xpos", "data.cfrc_ext", "data.qvel", "model.body_mass"]}},
}
