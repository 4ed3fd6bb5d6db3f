"""The throughput and episode statistics that `envfactory run` reports."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np


@dataclass
class RunSummary:
    """Accumulates steps and finished episodes."""

    step_count: int = 0
    step_seconds: float = 0.0
    """The time spent in `step`, which excludes sampling the actions."""
    episode_blocks: list[np.ndarray] = field(default_factory=list)
    """Arrays with one row per finished episode: env ID, return and length."""

    @property
    def steps_per_second(self) -> float:
        return self.step_count / self.step_seconds

    def add_episodes(self, info: dict[str, Any]) -> None:
        """Record the episodes in `info["episode"]`."""
        env_ids = np.flatnonzero(info["_episode"])
        episodes = info["episode"]
        self.episode_blocks.append(np.column_stack([env_ids, episodes["r"][env_ids], episodes["l"][env_ids]]))

    def format_text(self, is_validation: np.ndarray, tasks: Sequence[str]) -> str:
        """Format the throughput, followed by one line per split and task. Both arguments have one entry per env."""
        totals = f"{self.step_count:,} in {self.step_seconds:.1f} s"
        lines = [f"  speed       {self.steps_per_second:,.0f} steps/s ({totals})"]
        env_ids, returns, lengths = np.concatenate([np.empty((0, 3)), *self.episode_blocks]).T
        env_ids_by_label: dict[str, list[int]] = {}
        has_multiple_tasks = len(set(tasks)) > 1
        for env_id, task in enumerate(tasks):
            split = "validation" if is_validation[env_id] else "training"
            label = f"{split:12}{task}, " if has_multiple_tasks else f"{split:12}"
            env_ids_by_label.setdefault(label, []).append(env_id)
        for label, group_env_ids in env_ids_by_label.items():
            mask = np.isin(env_ids, group_env_ids)
            lines.append(f"  {label}{_format_episodes(returns[mask], lengths[mask])}")
        return "\n".join(lines)


def _format_episodes(returns: np.ndarray, lengths: np.ndarray) -> str:
    if not len(returns):
        return "no episode has ended; run longer, or pass --max-episode-steps"
    return (
        f"episodes: {len(returns):,}, mean length: {lengths.mean():,.0f}, "
        f"mean return: {returns.mean():.2f} (from {returns.min():.2f} to {returns.max():.2f})"
    )
