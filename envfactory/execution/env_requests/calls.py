"""Requests that run a method or a function on each sub-environment."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from envfactory.execution import env_errors
from envfactory.execution.env_requests.base import EnvRequest
from envfactory.pipeline.autoreset import Autoreset
from envfactory.utils import trees
from envfactory.utils.copying import copy_for_env

CallArguments = tuple[Sequence[Any], dict[str, Any]] | None
"""The args and kwargs of `call`. With None, the attribute is returned without being called, even if it is callable."""


@dataclass
class Call(EnvRequest):
    """Calls the method `name` of each env, or gets its attribute `name`."""

    name: str
    arguments: CallArguments

    def apply_to_envs(self, envs: Autoreset) -> Sequence[Any]:
        call = envs.pipeline.call
        return [trees.copy_tree(call(env_id, self.name, copy_for_env(self.arguments))) for env_id in self.ids.tolist()]


@dataclass
class Apply(EnvRequest):
    """Calls `function(env)` for each env."""

    function: Callable[[Any], Any]

    def apply_to_envs(self, envs: Autoreset) -> Sequence[Any]:
        return trees.copy_tree(envs.pipeline.features.apply(self.ids, self.function))


class Render(EnvRequest):
    """Renders a frame of each env."""

    operation = env_errors.RENDER

    def apply_to_envs(self, envs: Autoreset) -> Sequence[np.ndarray]:
        return envs.pipeline.features.render(self.ids)
