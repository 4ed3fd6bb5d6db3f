"""The base classes of requests to some sub-environments."""

import dataclasses
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, ClassVar, Self

import numpy as np

from envfactory.execution import env_errors
from envfactory.pipeline.autoreset import Autoreset
from envfactory.utils import trees


@dataclass
class EnvRequest:
    """A request to the envs `ids`."""

    ids: np.ndarray
    operation: ClassVar = env_errors.CALL

    def select_envs(self, local_ids: np.ndarray, positions: slice | np.ndarray) -> Self:
        """Return the request for the envs `self.ids[positions]`, whose indices in their shard are `local_ids`."""
        return dataclasses.replace(self, ids=local_ids)

    def apply_to_envs(self, envs: Autoreset) -> Sequence[Any]:
        """Apply the request to `envs`. Return one result per env, or an empty sequence."""
        raise NotImplementedError

    def run(self, shard: Any) -> Sequence[Any]:
        """Implement `messages.Request`."""
        return shard.executor.serve_request(self)


@dataclass
class PerEnvValueRequest(EnvRequest):
    """A request with one value per env."""

    values: np.ndarray
    """An object array."""

    @classmethod
    def from_dict(cls, values_by_id: dict[int, Any]) -> Self:
        """Create the request for the envs that are the keys of `values_by_id`."""
        env_ids = sorted(values_by_id)
        values = trees.make_object_array([values_by_id[env_id] for env_id in env_ids])
        return cls(np.array(env_ids, np.intp), values)

    def select_envs(self, local_ids: np.ndarray, positions: slice | np.ndarray) -> Self:
        return dataclasses.replace(self, ids=local_ids, values=self.values[positions])

    def get_values_by_id(self, first_env_id: int = 0) -> dict[int, Any]:
        """Return the values by env ID, with `first_env_id` added to each ID."""
        return dict(zip((self.ids + first_env_id).tolist(), self.values, strict=True))
