"""What identifies a task in its saved states and in its random generators, on every engine."""

from collections.abc import Mapping
from typing import Any

from envfactory.core.errors import make_state_mismatch_error
from envfactory.serialization.describe import describe_value
from envfactory.simulators.custom_task.definition import MODEL_SETTINGS
from envfactory.tasks.mujoco_task import MujocoTask

RNG_PURPOSE = "task"

# Checkpoints store these keys.
_CLASS_KEY = "task class"
_MODEL_KEY = "model checksum"
_SETTING_KEY_PREFIX = "setting "


def describe_task(task: MujocoTask, model_checksum: int, settings: Mapping[str, Any]) -> dict[str, str]:
    """Return the entries that must be equal in a state and in the batch that loads it."""
    identity = {_CLASS_KEY: type(task).__name__, _MODEL_KEY: str(model_checksum)}
    for name, value in settings.items():
        if name not in MODEL_SETTINGS:  # The same model may be loaded from another path.
            identity[_SETTING_KEY_PREFIX + name] = describe_value(value)
    return identity


def check_identity(saved: dict[str, str], expected: dict[str, str]) -> None:
    """Raise ValueError that names the first entry that differs between two results of `describe_task`."""
    if saved != expected:
        key = next(key for key in expected | saved if saved.get(key) != expected.get(key))
        raise make_state_mismatch_error(
            f"its {key} is {saved.get(key, 'undefined')}, but this env's is {expected.get(key, 'undefined')}"
        )
