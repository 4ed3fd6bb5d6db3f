"""Signatures: the settings that two envs must share for a state or checkpoint of one to load into the other."""

from collections.abc import Callable
from typing import Any

from envfactory.config.option_spec import MustMatch
from envfactory.config.options import Options, get_matching_options
from envfactory.execution.executor import BatchSpec
from envfactory.serialization.describe import describe_value
from envfactory.simulator import Simulator

Signature = dict[str, str]
"""Descriptions by name, so that an error can name the setting that differs."""


def create_task_signature(
    simulator: Simulator, env_id: Any, batch_spec: BatchSpec, describe: Callable[[Any], str] = describe_value
) -> Signature:
    """Return the settings that must match for the state of one env. `env_id` is the task's entry of that argument."""
    options = simulator.options
    values = get_matching_options(options, MustMatch.STATE)
    values["env_id"] = env_id
    values["sensors"] = options.sensors
    if options.sensors:
        values["sensors"] = {name: spec.to_dict() for name, spec in options.sensors.items()}
    values["observation space"] = batch_spec.observation_space
    values["action space"] = batch_spec.action_space
    signature = {name: describe(value) for name, value in values.items()}
    if not callable(env_id):
        signature["env_id"] = f"{simulator.name}_{simulator.namespace}{simulator.scenario}"
    if options.preprocessing_fn and len(options.sensors or ()) > 1:  # A transform may join them in this order.
        signature["order of sensors"] = ", ".join(options.sensors or ())
    return signature


def create_run_signature(options: Options, ranks: range) -> Signature:
    """Return the settings that must also match for a checkpoint."""
    values = get_matching_options(options, MustMatch.CHECKPOINT)
    values |= {"first rank": ranks.start, "last rank": ranks[-1]}
    return {name: describe_value(value) for name, value in values.items()}


def check_signature(saved: Signature, expected: Signature, subject: str) -> None:
    """Raise `ValueError`, naming the first entry that differs."""
    if saved == expected:
        return
    # An option that only one of them sets may be the cause of other differences, such as that of the spaces.
    for name in sorted(expected | saved, key=lambda name: name in expected and name in saved):
        saved_description = saved.get(name, "unset")
        description = expected.get(name, "unset")
        if saved_description != description:
            raise ValueError(
                f"{subject} is from an env whose {name} is {saved_description}, but this env's is {description}. "
                "Create the env with the ID and options that it was saved with."
            )
