"""The result of `evaluate`, and its statistics."""

import itertools
import math
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np

CONFIDENCE = 0.95
TRAINING_SPLIT = "train"
VALIDATION_SPLIT = "val"
_SPLIT_TITLES = {TRAINING_SPLIT: "Training envs", VALIDATION_SPLIT: "Validation envs"}


@dataclass(frozen=True, eq=False)
class Evaluation:
    """The episodes that `evaluate` ran. The arrays and tuples have one entry per episode.

    Attributes:
        returns: The raw returns. An Atari episode includes all lives. With several agents, each is their sum.
        lengths: The lengths in agent steps.
        info: The logged info entries of each episode, with NaN where an episode had none.
        tasks: The ID of each episode's task.
        splits: "train" or "val", for an episode of a training env or of a validation env.
        video_paths: The path of each episode's video, or None.
        agents: The agents of a multi-agent env. Otherwise it is empty.
        agent_returns: The raw returns, with a column for each of `agents`, or None.

    Example:
        >>> import numpy as np
        >>> from envfactory import evaluate, vectorized
        >>> with vectorized("Gym_CartPole-v1", num_envs=2, max_episode_steps=5) as envs:
        ...     result = evaluate(envs, lambda obs: np.zeros(2, int), episodes=4, seed=0)
        >>> result.returns.tolist()
        [5.0, 5.0, 5.0, 5.0]
        >>> result.mean, result.interval
        (5.0, (5.0, 5.0))
        >>> list(result.by_task), list(result.by_split), result.videos
        (['Gym_CartPole-v1'], ['train'], [])
    """

    returns: np.ndarray
    lengths: np.ndarray
    info: dict[str, np.ndarray]
    tasks: tuple[str, ...]
    splits: tuple[str, ...]
    video_paths: tuple[Path | None, ...] = field(repr=False)
    agents: tuple[str, ...] = ()
    agent_returns: np.ndarray | None = None

    @property
    def videos(self) -> list[Path]:
        """The paths of the recorded videos, in episode order."""
        return [path for path in self.video_paths if path is not None]

    @property
    def mean(self) -> float:
        """The mean return."""
        return float(self.returns.mean())

    @property
    def agent_means(self) -> dict[str, float]:
        """The mean return of each of `agents`."""
        if self.agent_returns is None:
            return {}
        return dict(zip(self.agents, self.agent_returns.mean(axis=0).tolist(), strict=True))

    @property
    def win_rate(self) -> float | None:
        """With two agents, the fraction of episodes in which the first has the higher return. Otherwise None."""
        return self._compute_outcome_rate(np.greater)

    @property
    def draw_rate(self) -> float | None:
        """With two agents, the fraction of episodes in which their returns are equal. Otherwise None."""
        return self._compute_outcome_rate(np.equal)

    @property
    def loss_rate(self) -> float | None:
        """With two agents, the fraction of episodes in which the first has the lower return. Otherwise None."""
        return self._compute_outcome_rate(np.less)

    def _compute_outcome_rate(self, compare: np.ufunc) -> float | None:
        if self.agent_returns is None or len(self.agents) != 2:
            return None
        return float(compare(*self.agent_returns.T).mean())

    @property
    def interval(self) -> tuple[float, float]:
        """Student's 95% confidence interval of the mean return. It is unbounded for a single episode."""
        episode_count = len(self.returns)
        if episode_count == 1:
            return -math.inf, math.inf
        # The episode count of each task and split is fixed, so differences between them are not sampling error.
        strata = [task_result.returns for split in self.by_split.values() for task_result in split.by_task.values()]
        if min(map(len, strata)) == 1:
            strata = [self.returns]
        variances = np.array([len(stratum) * stratum.var(ddof=1) for stratum in strata]) / episode_count**2
        total_variance = float(variances.sum())
        if not total_variance > 0:  # zero or NaN
            return self.mean - total_variance, self.mean + total_variance
        # The Welch-Satterthwaite equation.
        degrees_of_freedom = 1 / ((variances / total_variance) ** 2 / [len(stratum) - 1 for stratum in strata]).sum()
        margin = _compute_student_quantile(degrees_of_freedom) * math.sqrt(total_variance)
        return self.mean - margin, self.mean + margin

    @property
    def by_task(self) -> dict[str, "Evaluation"]:
        """A separate result for each task ID."""
        return self._group_episodes(self.tasks)

    @property
    def by_split(self) -> dict[str, "Evaluation"]:
        """A separate result for "train" and for "val", if the split has episodes."""
        return self._group_episodes(self.splits)

    def _group_episodes(self, labels: Sequence[str]) -> dict[str, "Evaluation"]:
        groups = {}
        for label in dict.fromkeys(labels):
            mask = np.array(labels) == label
            groups[label] = Evaluation(
                returns=self.returns[mask],
                lengths=self.lengths[mask],
                info={key: values[mask] for key, values in self.info.items()},
                tasks=tuple(itertools.compress(self.tasks, mask)),
                splits=tuple(itertools.compress(self.splits, mask)),
                video_paths=tuple(itertools.compress(self.video_paths, mask)),
                agents=self.agents,
                agent_returns=None if self.agent_returns is None else self.agent_returns[mask],
            )
        return groups

    def __str__(self) -> str:
        by_split = self.by_split
        if len(by_split) > 1:
            lines = []
            for split, result in by_split.items():
                lines.append(f"{_SPLIT_TITLES[split]}:")
                lines.extend(f"  {line}" for line in str(result).splitlines())
            return "\n".join(lines)
        by_task = self.by_task
        if len(by_task) > 1:
            return "\n".join([f"All tasks: {self._format_summary()}", *(f"  {result}" for result in by_task.values())])
        return f"{self.tasks[0]}: {self._format_summary()}"

    def _format_summary(self) -> str:
        episode_count = len(self.returns)
        low, high = self.interval
        fields = [f"return {self.mean:.5g} (95%: {low:.5g} to {high:.5g})", f"length {self.lengths.mean():.5g}"]
        fields += [f"{agent} {mean:.5g}" for agent, mean in self.agent_means.items()]
        if self.win_rate is not None:
            rates = f"wins {self.win_rate:.1%}, draws {self.draw_rate:.1%}, loses {self.loss_rate:.1%}"
            fields.append(f"{self.agents[0]} {rates}")
        for key, values in self.info.items():
            present_values = values[~np.isnan(values)]
            if len(present_values):
                suffix = f" (of {len(present_values):,})" if len(present_values) < episode_count else ""
                fields.append(f"{key} {present_values.mean():.3g}{suffix}")
        unit = "episode" if episode_count == 1 else "episodes"
        return f"{', '.join(fields)}, over {episode_count:,} {unit}"


def _compute_student_quantile(degrees_of_freedom: float) -> float:
    """Return the t for which [-t, t] holds `CONFIDENCE` of Student's distribution.

    With t = sqrt(degrees_of_freedom) * tan(angle), the density of the angle is proportional to
    cos(angle) ** (degrees_of_freedom - 1), which is integrated numerically.
    """
    scale = math.sqrt(degrees_of_freedom)
    edges = np.linspace(0, min(math.pi / 2, 10 / scale), 20_001)
    cumulative_mass = np.cumsum(np.cos((edges[:-1] + edges[1:]) / 2) ** (degrees_of_freedom - 1))
    return scale * math.tan(np.interp(CONFIDENCE * cumulative_mass[-1], cumulative_mass, edges[1:]))
