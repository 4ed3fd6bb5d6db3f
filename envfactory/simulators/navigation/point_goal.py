"""The reward and the metrics of an episode with a goal."""

from dataclasses import dataclass
from typing import Any

SLACK_PENALTY = 0.01
POINT_NAV_DEFAULTS = {"success_reward": 10.0, "success_distance": 0.2, "auto_stop": True, "target_dim": None}
METRIC_KEYS = ("success", "spl")

_ATTRIBUTES_BY_STATE_KEY = {
    "shortest": "shortest_distance",
    "success_distance": "success_distance",
    "auto_stop": "auto_stop",
    "distance": "distance",
    "progress": "progress",
    "walked": "path_length",
    "over": "terminated",
    "success": "success",
}
"""Checkpoints store these keys, so they must not change."""


@dataclass
class GoalTracker:
    """Tracks one episode's progress towards its goal. Distances to the goal are geodesic."""

    shortest_distance: float
    success_distance: float
    auto_stop: bool = True

    def __post_init__(self) -> None:
        self.distance = self.shortest_distance
        self.progress = 0.0
        self.path_length = 0.0
        self.terminated = False
        self.success = False

    @property
    def is_near_goal(self) -> bool:
        return self.distance < self.success_distance

    def update(self, distance: float, step_distance: float, stopped: bool) -> None:
        """Record a step that moved the agent by `step_distance` and ended `distance` from the goal."""
        self.progress = self.distance - distance
        self.distance = distance
        self.path_length += step_distance
        self.terminated = stopped or (self.auto_stop and self.is_near_goal)
        self.success = self.terminated and self.is_near_goal

    def compute_reward(self, success_reward: float) -> float:
        return self.progress - SLACK_PENALTY + success_reward * self.success

    def get_info(self) -> dict[str, Any]:
        """Return the metrics. SPL is success weighted by `shortest_distance / path_length`, which is capped at 1."""
        efficiency = self.shortest_distance / self.path_length if self.path_length > self.shortest_distance else 1.0
        return {"success": float(self.success), "spl": self.success * efficiency, "distance_to_goal": self.distance}

    def get_state(self) -> dict[str, Any]:
        return {key: getattr(self, attribute) for key, attribute in _ATTRIBUTES_BY_STATE_KEY.items()}

    def set_state(self, state: dict[str, Any]) -> None:
        for key, attribute in _ATTRIBUTES_BY_STATE_KEY.items():
            setattr(self, attribute, state[key])
