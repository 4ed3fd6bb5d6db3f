"""Requests that only checkpoints and saved states need. Each is served in the process that runs the envs."""

import contextlib
from collections.abc import Sequence
from typing import Any

import numpy as np

from envfactory.core.errors import NoSavedStates, make_state_mismatch_error
from envfactory.execution import env_errors
from envfactory.execution.env_requests.base import EnvRequest, PerEnvValueRequest
from envfactory.pipeline.autoreset import Autoreset
from envfactory.serialization import pickling
from envfactory.utils.copying import copy_for_env

_OPTIONS_ATTRIBUTE = "envfactory reset options"
"""An env has this attribute only while it is saved or restored. An object in its reset options that it also holds
itself is then pickled once, and is still one object after the restore."""


class SaveEnvs(EnvRequest):
    """Returns, for each env, its state or a `NoSavedStates`, and its reset options if they hold stateful objects."""

    def apply_to_envs(self, envs: Autoreset) -> Sequence[tuple[Any, Any]]:
        batch = envs.pipeline.features
        python_env_ids = set(batch.get_python_env_rows())
        results: list[tuple[Any, Any]] = []
        for env_id in self.ids.tolist():
            options = envs.pipeline.resetter.get_stateful_options(env_id)
            is_attached = options is not None and env_id in python_env_ids
            attributes = _get_env_attributes(envs, env_id) if is_attached else {}
            attributes[_OPTIONS_ATTRIBUTE] = options
            try:
                results.append((envs.get_state(env_id), options))
            except NoSavedStates as error:
                results.append((NoSavedStates(str(error)), options))  # The traceback would keep the envs alive.
            finally:
                del attributes[_OPTIONS_ATTRIBUTE]
        return results


class AdoptResetOptions(EnvRequest):
    """Moves the reset options that `SaveEnvs` saved inside an env's state back out of the env."""

    def apply_to_envs(self, envs: Autoreset) -> Sequence[Any]:
        for env_id in set(envs.pipeline.features.get_python_env_rows()).intersection(self.ids.tolist()):
            options = _get_env_attributes(envs, env_id).pop(_OPTIONS_ATTRIBUTE, None)
            if options is not None:
                envs.pipeline.resetter.adopt_options(env_id, options)
        return ()


class CheckStates(PerEnvValueRequest):
    """Raises `ValueError` if an env would reject its state. It changes nothing."""

    operation = env_errors.SET_STATE

    def apply_to_envs(self, envs: Autoreset) -> Sequence[Any]:
        for env_id, state in self.get_values_by_id().items():
            envs.pipeline.features.check_state(env_id, state["simulator"])
            if "transform" in state:
                try:
                    pickling.loads(state["transform"]["pickle"])
                except Exception as error:
                    raise make_state_mismatch_error(error) from error
        return ()


class RestoreAttributes(PerEnvValueRequest):
    """Repeats each env's `set_attr` calls, given as a dict, without a reset."""

    def apply_to_envs(self, envs: Autoreset) -> Sequence[Any]:
        for env_id, attributes in self.get_values_by_id().items():
            for name, value in attributes.items():
                with contextlib.suppress(AttributeError):  # Its owner existed only in an earlier episode.
                    envs.pipeline.set_attr(env_id, name, copy_for_env(value))
        return ()


def _get_env_attributes(envs: Autoreset, env_id: int) -> dict[str, Any]:
    return envs.pipeline.features.apply(np.array([env_id]), lambda env: vars(env.unwrapped))[0]
