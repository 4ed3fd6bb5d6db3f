"""Requests that set attributes and reset options, and the log from which they are restored."""

import contextlib
import dataclasses
import logging
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from gymnasium.utils.env_checker import data_equivalence

from envfactory.core.batch_features import BatchFeatures
from envfactory.execution.env_requests.base import PerEnvValueRequest
from envfactory.pipeline.autoreset import Autoreset
from envfactory.pipeline.pipeline import Pipeline
from envfactory.utils import trees
from envfactory.utils.copying import copy_for_env

logger = logging.getLogger("envfactory")


@dataclass
class SetAttr(PerEnvValueRequest):
    """Sets the attribute `name` of each env to a copy of that env's value."""

    name: str
    number_list_length: int = 0
    """If the user passed a list of plain numbers, its length."""

    def apply_to_envs(self, envs: Autoreset) -> Sequence[Any]:
        values_by_id = self.get_values_by_id()
        if "." in self.name:
            self._check_list_is_unambiguous(envs.pipeline.features)
            self._check_shared_owners(envs.pipeline.features, values_by_id)
        for env_id, value in values_by_id.items():
            envs.pipeline.set_attr(env_id, self.name, copy_for_env(value))
        return ()

    def _check_list_is_unambiguous(self, features: BatchFeatures) -> None:
        """Reject a list with one number per env if the attribute is an array of the same length."""
        length = self.number_list_length
        if length <= 1:
            return
        current_value = features.call(self.ids.item(0), self.name, None)
        if getattr(current_value, "shape", ()) == (length,):
            raise ValueError(
                f"{self.name!r} holds {length} numbers, but a list sets one value per env. Pass an array for all "
                "envs, or a list of arrays."
            )

    def _check_shared_owners(self, features: BatchFeatures, values_by_id: dict[int, Any]) -> None:
        """Reject different values for envs that share the object on which the attribute is set."""
        owner_name = self.name.rpartition(".")[0]
        if owner_name == "unwrapped":
            return
        for env_ids in features.group_rows_by_attribute(owner_name):
            values = [values_by_id[env_id] for env_id in env_ids if env_id in values_by_id]
            equal_count = sum(
                1 for value in values if value is values[0] or data_equivalence(value, values[0], exact=True)
            )
            if 0 < equal_count < len(env_ids):
                raise ValueError(
                    f"Several envs share the same {owner_name!r} object, so they cannot differ in {self.name!r}. "
                    f"First give each env a separate one, as in set_attr({owner_name!r}, [a copy for each env])."
                )


class ReapplyAttributes(PerEnvValueRequest):
    """Repeats earlier `SetAttr` requests on new envs.

    Each env's value is a dict of attributes, and its result is the list of names that could not be set.

    Many attributes exist only after a reset. Before it, a plain name would be set on the outermost wrapper and
    permanently shadow the env's attribute, and a dotted name would raise. So if any is missing, the envs reset first.
    """

    def apply_to_envs(self, envs: Autoreset) -> Sequence[list[str]]:
        pipeline = envs.pipeline
        attributes_by_id = self.get_values_by_id()
        existing_attributes = []
        attribute_count = 0
        for env_id, attributes in attributes_by_id.items():
            for name, value in attributes.items():
                attribute_count += 1
                with contextlib.suppress(AttributeError):
                    pipeline.call(env_id, name, None)
                    existing_attributes.append((env_id, name, value))
        if len(existing_attributes) < attribute_count:
            for env_id, name, value in existing_attributes:
                _try_set_attr(pipeline, env_id, name, value)
            # This reset may fail for lack of a missing attribute. Any other error recurs in the next reset.
            with contextlib.suppress(Exception):
                pipeline.resetter.reset(np.arange(envs.env_count), None, None)
        return [
            [name for name, value in attributes.items() if not _try_set_attr(pipeline, env_id, name, value)]
            for env_id, attributes in attributes_by_id.items()
        ]


def _try_set_attr(pipeline: Pipeline, env_id: int, name: str, value: Any) -> bool:
    """Return whether `name` was set. A dotted name may refer to an object that the env creates later in an episode."""
    try:
        pipeline.set_attr(env_id, name, copy_for_env(value))
    except AttributeError:
        return False
    return True


def warn_about_missing_attributes(names_per_env: Iterable[list[str]]) -> None:
    """Log a warning if the results of `ReapplyAttributes` name any attribute."""
    missing_names = sorted({name for names in names_per_env for name in names})
    if missing_names:
        logger.warning(
            "The new envs do not have %s yet, so the values from set_attr are lost.", ", ".join(missing_names)
        )


class SetResetOptions(PerEnvValueRequest):
    """Sets the options of each env's later resets."""

    def apply_to_envs(self, envs: Autoreset) -> Sequence[Any]:
        envs.pipeline.resetter.set_options(self.ids, self.values)
        return ()


@dataclass
class AssignmentLog:
    """The attributes and reset options that the user has set, by env ID, for restarts and checkpoints."""

    attributes: dict[int, dict[str, Any]] = dataclasses.field(default_factory=dict)
    """Each env's attributes are in the order in which they were last set."""
    reset_options: dict[int, Any] = dataclasses.field(default_factory=dict)

    def record_request(self, request: object, first_env_id: int) -> None:
        """Record a successful `request` to the shard that starts at `first_env_id`. Other request types are ignored."""
        if type(request) is SetAttr:
            replaced_prefix = f"{request.name}."  # Setting "a" replaces the entries for both "a" and "a.b".
            for env_id, new_value in request.get_values_by_id(first_env_id).items():
                previous = self.attributes.get(env_id, {})
                kept = {name: value for name, value in previous.items() if not f"{name}.".startswith(replaced_prefix)}
                self.attributes[env_id] = kept | {request.name: new_value}
        elif type(request) is ReapplyAttributes:
            self.attributes |= request.get_values_by_id(first_env_id)
        elif type(request) is SetResetOptions:
            self.reset_options |= request.get_values_by_id(first_env_id)

    def make_replay_requests(self, env_ids: range) -> tuple[SetResetOptions, ReapplyAttributes]:
        """Return the requests that restore the logged values in a batch that consists of `env_ids`."""
        local_ids = np.arange(len(env_ids))
        reset_options = trees.make_object_array([self.reset_options.get(env_id) for env_id in env_ids])
        attributes = trees.make_object_array([self.attributes.get(env_id, {}) for env_id in env_ids])
        return SetResetOptions(local_ids, reset_options), ReapplyAttributes(local_ids, attributes)
