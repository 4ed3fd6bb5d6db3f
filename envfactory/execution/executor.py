"""The interface through which the vector env runs its sub-environments, on every backend."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np
from gymnasium import Space

from envfactory.core.agents import AgentLayout
from envfactory.core.transition import Transition
from envfactory.core.unbatching import UnbatchListener
from envfactory.execution.env_requests.base import EnvRequest
from envfactory.execution.env_requests.settings import AssignmentLog
from envfactory.pipeline.autoreset import ResetOptions
from envfactory.utils.trees import Tree


class BatchSpec(NamedTuple):
    """The properties that are known only after the envs have been built."""

    observation_space: Space
    action_space: Space
    is_float_vector: Tree
    """For each leaf of the observation, whether it is a 1-D float array before stacking. Only those are normalized."""
    sensor_names: list[str]
    step_seconds: float
    """The simulated duration of one agent step."""
    step_limit: float
    """The time limit in agent steps, or infinity."""
    agents: AgentLayout | None = None
    """The agents of a multi-agent env."""


class Executor(ABC):
    """Runs the sub-environments of one vector env.

    An `ids` argument holds env indices in ascending order, or is None for all envs. A `start_` method sends its request
    to the workers, and returns a function that waits for the result.
    """

    batch_spec: BatchSpec
    assignment_log: AssignmentLog
    on_restart: Callable[[slice], None]
    """Set by the vector env. Called with the envs whose episodes a crash has interrupted."""
    forwards_proxies = False
    """Whether "auto" has moved batched envs to workers for speed, so that `get_attr` must still return proxies."""

    @abstractmethod
    def step(self, actions: Tree) -> Transition:
        """Step all envs."""

    @abstractmethod
    def set_unbatch_listener(self, listener: UnbatchListener) -> None:
        """Set the function that is called, in this process, for each env that is unbatched."""

    @abstractmethod
    def set_video_ranks(self, ranks: Sequence[int]) -> None:
        """Set the ranks that the video budget allows to start a recording, from their next step on."""

    @abstractmethod
    def check_idle(self, ids: np.ndarray | None) -> None:
        """Raise ValueError if an env of `ids` is in a shard whose step is pending."""

    @abstractmethod
    def send(self, ids: np.ndarray | None, actions: Tree) -> None:
        """Start a step of the envs `ids`."""

    @abstractmethod
    def recv(self, count: int) -> tuple[np.ndarray | None, Transition]:
        """Return the IDs and the transition of at least `count` envs, from the shards that finished first."""

    @abstractmethod
    def get_pending_ids(self) -> list[np.ndarray]:
        """Return the env IDs of each shard's step that `send` has started and `recv` has not returned."""

    @abstractmethod
    def start_reset(
        self, ids: np.ndarray, seeds: Sequence[int | None] | None, options: ResetOptions, may_resume: bool
    ) -> Callable[[], Transition]:
        """Start a reset of the envs `ids`. With `may_resume`, an env that has lost a life continues its episode."""

    @abstractmethod
    def start_request(self, request: EnvRequest) -> Callable[[], Sequence[Any]]:
        """Start serving `request` in the processes that run its envs."""

    @abstractmethod
    def set_state(self, ids: np.ndarray, states: np.ndarray) -> Transition:
        """Load one state into each env of `ids`."""

    @abstractmethod
    def get_latest_obs(self) -> Tree:
        """Return a copy of every env's latest observation."""

    def wait_for_replies(self, timeout: float) -> bool:
        """Return whether all requests finish within `timeout` seconds. Envs in the main process have no timeout."""
        return True

    def has_pending_replies(self) -> bool:
        """Return whether a worker has received a request whose reply has not been consumed."""
        return False

    @abstractmethod
    def discard_pending_requests(self) -> None:
        """Discard all requests that are in progress, after an interruption such as Ctrl-C."""

    @abstractmethod
    def close(self, timeout: float) -> None:
        """Close the envs, and kill the workers that have not exited after `timeout` seconds."""
