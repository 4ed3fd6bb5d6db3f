"""The base class of the single-agent vector envs that adapters build on a multi-agent one."""

import contextlib
from abc import abstractmethod
from collections.abc import Iterator, Mapping
from typing import Any, Self

import numpy as np
from gymnasium import Space, spaces
from gymnasium.vector import VectorEnv
from gymnasium.vector.utils import batch_space

from envfactory.core.agents import ACTION_MASK_KEY
from envfactory.execution.env_requests.calls import CallArguments
from envfactory.serialization import checkpoint_format
from envfactory.utils.actions import make_action_checker
from envfactory.vector.arguments import EnvIds, broadcast_to_envs, check_env_ids
from envfactory.vector.normalizer import Normalizer
from envfactory.vector.results import ResetResult

_FORWARDED_ATTRIBUTES = frozenset(
    {
        "autoreset_mode",
        "device",
        "logged_info_keys",
        "max_episode_steps",
        "options",
        "seed",
        "sensor_names",
        "supports_partial_step",
    }
)
_ACTION_MASKS_METHOD = "action_masks"
"""The env method from which sb3-contrib's `MaskablePPO` gets its masks."""
_ADAPTER_KEY = "adapter"
_STATE_KEY = "adapter_state"
_CHECKPOINT_KEY = "envs"

EpisodeList = list[tuple[int, dict[str, Any]]]
"""Pairs of a row and its `info["episode"]`."""


class SingleAgentView(VectorEnv):
    """Has the members of a `FactoryVectorEnv` that trainers and `evaluate` use, with one entry per row of its own.

    It is no `VectorWrapper`, because its rows and episodes are not those of the env inside.

    Args:
        envs: The multi-agent env, with the methods of an unwrapped one.
        rows_per_env: The number of consecutive rows that belong to one of its envs.
        observation_space: The space of one row's observation.
        action_space: The space of one row's action.

    Attributes:
        multi_agent_env: The argument `envs`.
    """

    adapter_name: str
    """The function that creates the view. Checkpoints store it."""
    agents: tuple[str, ...] = ()
    agent_layout = None
    scored_agents: tuple[str, ...] = ()
    """The names of the columns of `info["episode"]["agent_returns"]`, if the view has that entry."""

    def __init__(self, envs: Any, rows_per_env: int, observation_space: Space, action_space: Space) -> None:
        self.multi_agent_env = envs
        self._rows_per_env = rows_per_env
        self.num_envs = envs.num_envs * rows_per_env
        self.metadata = dict(envs.metadata)
        self.render_mode = envs.render_mode
        self.spec = envs.spec
        self.single_observation_space = observation_space
        self.single_action_space = action_space
        self.observation_space = batch_space(observation_space, self.num_envs)
        self.action_space = batch_space(action_space, self.num_envs)
        self._check_actions = make_action_checker(action_space)
        self._action_masks: np.ndarray | None = None
        if isinstance(action_space, spaces.Discrete):
            self._action_masks = np.ones((self.num_envs, int(action_space.n)), bool)
        self._unplayed_episodes: EpisodeList | None = None
        self._seed_action_spaces(envs.seed)

    def __getattr__(self, name: str) -> Any:
        if name not in _FORWARDED_ATTRIBUTES:
            raise AttributeError(
                f"The env from {self.adapter_name} has no attribute {name!r}. The env inside is its multi_agent_env."
            )
        return getattr(self.multi_agent_env, name)

    @property
    def normalizer(self) -> Normalizer | None:
        """The running statistics of the multi-agent env."""
        return self.multi_agent_env.normalizer

    @normalizer.setter
    def normalizer(self, normalizer: Normalizer) -> None:
        self.multi_agent_env.unwrapped.normalizer = normalizer

    @property
    def is_validation(self) -> np.ndarray:
        """A boolean mask of the rows of validation envs."""
        return self.multi_agent_env.is_validation.repeat(self._rows_per_env)

    @property
    def ranks(self) -> tuple[int, ...]:
        """The rank of each row's env."""
        return self._repeat_per_row(self.multi_agent_env.ranks)

    @property
    def tasks(self) -> tuple[str, ...]:
        """The task ID of each row's env."""
        return self._repeat_per_row(self.multi_agent_env.tasks)

    def render(self) -> tuple[np.ndarray, ...]:
        """Return the frame of each row's env."""
        return self._repeat_per_row(self.multi_agent_env.render())

    def request_clips(self, episode_counts: Mapping[int, int]) -> tuple[list[Any], ...]:
        """Capture the next episodes of each row's env, and return the clips since the previous request."""
        env_counts: dict[int, int] = {}
        for row, count in episode_counts.items():
            env_id = row // self._rows_per_env
            env_counts[env_id] = max(count, env_counts.get(env_id, 0))
        clips = dict(zip(env_counts, self.multi_agent_env.request_clips(env_counts), strict=True))
        return tuple(list(clips[row // self._rows_per_env]) for row in episode_counts)

    def expand_to_whole_envs(self, mask: np.ndarray) -> np.ndarray:
        """Return a mask of all rows of the envs that have a row in `mask`. An env's rows step and reset together."""
        return np.any(mask.reshape(-1, self._rows_per_env), axis=1).repeat(self._rows_per_env)

    @contextlib.contextmanager
    def collect_unplayed_episodes(self, episodes: EpisodeList) -> Iterator[None]:
        """Append to `episodes` each episode that ends before its row's first step, since no info reports it."""
        self._unplayed_episodes = episodes
        try:
            yield
        finally:
            self._unplayed_episodes = None

    def call_each(self, env_ids: EnvIds, name: str, arguments: CallArguments) -> tuple[Any, ...]:
        """Call a method once in each env that the rows `env_ids` belong to, and return a result per row.

        With Discrete actions, the view itself serves the method "action_masks", which returns a row's legal actions.
        """
        if self._action_masks is not None:
            masks = self._action_masks[self._check_rows(env_ids)]
            if name == _ACTION_MASKS_METHOD:
                return tuple(masks)
            if name == "has_wrapper_attr" and arguments and tuple(arguments[0]) == (_ACTION_MASKS_METHOD,):
                return (True,) * len(masks)
        inner_ids, indices = np.unique(self._check_rows(env_ids) // self._rows_per_env, return_inverse=True)
        results = self.multi_agent_env.call_each(inner_ids, name, arguments)
        return tuple(results[index] for index in indices)

    def call(self, name: str, *args: Any, **kwargs: Any) -> tuple[Any, ...]:
        """Call a method once in every env, and return a result per row."""
        return self.call_each(None, name, (args, kwargs))

    def get_attr(self, name: str) -> tuple[Any, ...]:
        """Read an attribute of each row's env."""
        return self.call(name)

    def set_attr(self, name: str, values: Any, env_ids: EnvIds = None) -> None:
        """Set an attribute in the envs of the rows `env_ids`. An env gets the value of its first row among them."""
        rows = self._check_rows(env_ids)
        inner_ids, indices = np.unique(rows // self._rows_per_env, return_index=True)
        row_values = broadcast_to_envs(values, len(rows), "values")
        self.multi_agent_env.set_attr(name, list(row_values[indices]), inner_ids)

    def checkpoint(self) -> bytes:
        """Return a checkpoint of the multi-agent env and of this adapter."""
        inner_checkpoint = self.multi_agent_env.checkpoint()
        return checkpoint_format.dumps(
            {_ADAPTER_KEY: self.adapter_name, _STATE_KEY: self._get_state(), _CHECKPOINT_KEY: inner_checkpoint}
        )

    def restore(self, data: bytes) -> ResetResult:
        """Continue from a result of `checkpoint`, and return the latest observations and infos."""
        content = checkpoint_format.loads(data)
        if content.get(_ADAPTER_KEY) != self.adapter_name:
            raise ValueError(f"This checkpoint is not from {self.adapter_name}. Restore it in the env that saved it.")
        obs, info = self.multi_agent_env.restore(content[_CHECKPOINT_KEY])
        is_restarted = info.get("restarted", np.zeros(self.multi_agent_env.num_envs, bool))
        return self._resume(content[_STATE_KEY], obs, info, is_restarted)

    def close_extras(self, **kwargs: Any) -> None:
        """Close the multi-agent env."""
        self.multi_agent_env.close(**kwargs)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, exception_type: Any, *exception_details: object) -> None:
        self.close(terminate=exception_type is KeyboardInterrupt)

    def __repr__(self) -> str:
        return f"{self.adapter_name}({self.multi_agent_env.unwrapped!r})"

    @abstractmethod
    def convert_sample_info(self, info: dict[str, Any]) -> dict[str, Any]:
        """Return an info with the keys, shapes and dtypes of this env's, from one of the multi-agent env."""

    @abstractmethod
    def _get_state(self) -> dict[str, Any]:
        """Return what the adapter adds to a checkpoint."""

    @abstractmethod
    def _resume(self, state: dict[str, Any], obs: Any, info: dict[str, Any], is_restarted: np.ndarray) -> ResetResult:
        """Load `state`, and convert the result of `restore`. The envs in `is_restarted` have begun new episodes."""

    def _keep_action_masks(self, rows: Any, info: dict[str, Any]) -> None:
        """Store the masks in an info that the view returns for `rows`."""
        if self._action_masks is not None and ACTION_MASK_KEY in info:
            self._action_masks[rows] = info[ACTION_MASK_KEY]

    def _check_rows(self, env_ids: EnvIds) -> np.ndarray:
        return np.arange(self.num_envs) if env_ids is None else check_env_ids(env_ids, self.num_envs)

    def _repeat_per_row(self, values: Any) -> tuple[Any, ...]:
        return tuple(value for value in values for _ in range(self._rows_per_env))

    def _seed_action_spaces(self, seed: Any) -> None:
        """Seed the action spaces as the env inside does, if `seed` is one integer."""
        if isinstance(seed, int | np.integer):
            first_seed = int(seed) + self.multi_agent_env.ranks.start
            self.action_space.seed(first_seed)
            self.single_action_space.seed(first_seed)
