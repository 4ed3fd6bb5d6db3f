"""Requests that saved states and checkpoints need."""

from collections.abc import Sequence
from typing import Any

from envfactory.core.errors import NoSavedStates
from envfactory.execution.env_requests.base import EnvRequest, PerEnvValueRequest
from envfactory.pipeline.autoreset import Autoreset


class GetState(EnvRequest):
    """Returns each env's state, or a `NoSavedStates` exception if the env has none."""

    def apply_to_envs(self, envs: Autoreset) -> Sequence[Any]:
        states: list[Any] = []
        for env_id in self.ids.tolist():
            try:
                states.append(envs.get_state(env_id))
            except NoSavedStates as error:
                states.append(NoSavedStates(str(error)))  # The original's traceback would keep the envs alive.
        return states


class PreloadClasses(PerEnvValueRequest):
    """Changes no env. Unpickling `values` defines their classes in a worker, which cannot import the user's script."""

    def apply_to_envs(self, envs: Autoreset) -> Sequence[Any]:
        return ()


class SetRestartSeeds(PerEnvValueRequest):
    """Changes no env. After a crash, `Recovery` derives each env's new seed from its value."""

    def apply_to_envs(self, envs: Autoreset) -> Sequence[Any]:
        return ()
