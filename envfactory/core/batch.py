"""The interface that every simulator implements. An envpool pool is a batch, and so is a list of Gymnasium envs.

`rows` is always an ascending array of indices into the batch, and results have one entry for each index.
"""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from gymnasium import Space

from envfactory.core.agents import AgentLayout
from envfactory.core.sensors import SensorFactory
from envfactory.utils.infos import Info
from envfactory.utils.trees import Tree


@dataclass(slots=True)
class Start:
    """The result of `Batch.reset`, with one entry per requested row.

    Attributes:
        obs: The first observations: an array, or dicts and tuples of arrays. None if the batch defines `observe`.
        info: A dict of arrays, which may be empty, or one dict per row.
        new_episode: Required from `resume` only. False where the episode continues with its next life, and True where
            it ended during the start-up steps of that life.
        score: From `resume` only: the raw reward of the start-up steps, which the logs add to the episode in progress.

    Example:
        >>> Start(obs=np.zeros((2, 3)), info={"level": np.array([1, 4])}).obs.shape
        (2, 3)
    """

    obs: Tree
    info: Info
    new_episode: np.ndarray | None = None
    score: np.ndarray | None = None


@dataclass(slots=True)
class Step:
    """The result of `Batch.advance`, with one entry per requested row.

    The receiver takes ownership of the arrays, so a batch must not reuse them.

    Attributes:
        obs: The observations: an array, or dicts and tuples of arrays. None if the batch defines `observe`.
        reward: The rewards. In a batch with `agents`, each row has one per agent.
        terminated: Whether each env has reached a terminal state, as booleans.
        truncated: Whether each env has reached its time limit, as booleans.
        info: A dict of arrays, which may be empty, or one dict per row.
        score: The simulator's raw reward, for the logs, if it differs from `reward`.
        life_lost: Where `terminated` means a lost life, after which `resume` continues the episode.

    Example:
        >>> step = Step(np.zeros((2, 3)), np.ones(2), np.array([True, False]), np.zeros(2, bool), {})
        >>> step.get_episode_over().tolist()
        [True, False]
    """

    obs: Tree
    reward: np.ndarray
    terminated: np.ndarray
    truncated: np.ndarray
    info: Info
    score: np.ndarray | None = None
    life_lost: np.ndarray | None = None

    def get_episode_over(self) -> np.ndarray:
        """Return a mask of the rows whose episode has ended. A lost life does not count."""
        if self.life_lost is None:
            return self.truncated | self.terminated
        return self.truncated | (self.terminated & ~self.life_lost)


@dataclass
class Camera:
    """Records a video of one episode of one env.

    Attributes:
        capture: Called in the training loop. It returns an RGB frame or, with `render_frames`, a small snapshot of
            the simulator's state.
        render_frames: Converts the snapshots to `(index, frame)` pairs. It is pickled at the end of the episode, and
            runs in another process.
    """

    capture: Callable[[], Any]
    render_frames: Callable[[list[Any]], Iterable[tuple[int, np.ndarray]]] | None = None


class Batch(ABC):
    """Several envs with the same spaces. Subclass it for a simulator that vectorizes itself.

    A batch never resets automatically, and is never asked to step an env whose episode has ended. Rendering,
    attributes, saved states and other features are optional: `envfactory.core.protocols` has their methods.

    Attributes:
        observation_space: The space of one env's default observation.
        action_space: The space of one env's action.
        agents: The agents of a multi-agent env, or None. See docs/multi_agent.md.
        sensors: The factory of each additional sensor, by name. `Sensor.read` takes `rows`.
        step_seconds: The simulated time of one step before action repeat, which sets the speed of videos.
        step_limit: The simulator's own time limit, in steps before action repeat.
        resets_during_advance: Whether, in next-step mode, `advance` must precede the `reset` of the envs that it omits.

    Example:
        >>> from gymnasium.spaces import Discrete
        >>> class EchoBatch(Batch):
        ...     observation_space = action_space = Discrete(3)
        ...
        ...     def reset(self, rows, seeds, options):
        ...         return Start(np.zeros(len(rows), int), {})
        ...
        ...     def advance(self, rows, actions):
        ...         return Step(actions.copy(), np.ones(len(rows)), actions == 2, np.zeros(len(rows), bool), {})
        >>> EchoBatch().advance(np.array([0, 1]), np.array([1, 2])).terminated.tolist()
        [False, True]
    """

    observation_space: Space
    action_space: Space
    agents: AgentLayout | None = None
    sensors: Mapping[str, SensorFactory] = {}
    step_seconds: float = 1 / 30
    step_limit: float = math.inf
    resets_during_advance: bool = False

    @abstractmethod
    def reset(self, rows: np.ndarray, seeds: Sequence[int | None] | None, options: dict[str, Any] | None) -> Start:
        """Start new episodes in some envs, and leave the others unchanged.

        Args:
            rows: The ascending indices of the envs.
            seeds: None, or a seed or None for each of `rows`. Without a seed, an env's random generator continues
                its sequence, which starts from the seed that the batch was built with.
            options: The reset options for all of `rows`, or None.

        Returns:
            The first observations and infos.
        """

    @abstractmethod
    def advance(self, rows: np.ndarray, actions: Tree) -> Step:
        """Step some envs, and leave the others unchanged.

        Args:
            rows: The ascending indices of the envs.
            actions: One action for each of `rows`.

        Returns:
            The results, in arrays that the batch does not modify afterwards.
        """

    def close(self) -> None:  # noqa: B027
        """Release the resources of the batch."""
