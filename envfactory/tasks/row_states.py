"""The entries that a batch adds to a task's saved state, and the check that a batch can load a state."""

from collections.abc import Mapping
from typing import Any

from envfactory.core.errors import make_state_mismatch_error
from envfactory.serialization.describe import describe_value
from envfactory.tasks.task import Task

# Checkpoints store these keys.
TASK_ID = "task"
SETTINGS = "settings"
STEP_LIMIT = "step_limit"
MODEL_CHECKSUM = "model_checksum"
STEP_COUNT = "steps"


def is_row_state(state: Any) -> bool:
    """Return whether `state` was saved from a batched row, as opposed to a Python env."""
    return isinstance(state, dict) and TASK_ID in state


def make_identity(task: Task, task_id: str, settings: Mapping[str, Any]) -> dict[str, Any]:
    """Return the entries that must be equal in a state and in the batch that loads it."""
    return {
        TASK_ID: task_id,
        SETTINGS: describe_value(settings),
        STEP_LIMIT: float(task.step_limit),
        MODEL_CHECKSUM: task.model_checksum,
    }


def check_row_state(state: Any, identity: dict[str, Any], task: Task) -> None:
    """Raise ValueError unless a batch of `task` with this `identity` can load `state`."""
    try:
        if not identity.items() <= state.items():
            _check_identity(state, identity)
        is_valid = type(state[STEP_COUNT]) is int and task.is_valid_state(state)
    except (KeyError, TypeError, AttributeError) as error:
        raise make_state_mismatch_error(error) from error
    if not is_valid:
        raise make_state_mismatch_error("the shapes or types of its entries differ from this env's")


def _check_identity(state: dict[str, Any], expected: dict[str, Any]) -> None:
    """Raise ValueError that names the first entry of `state` that differs from `expected`.

    A state of checkpoint format 1 has only `TASK_ID`, followed by the `repr` of the settings. That part is ignored,
    because it depends on NumPy's print options. The signature that is stored with the state has the settings too.
    """
    actual = expected | state
    task_id = str(state[TASK_ID]).partition(" with ")[0]
    if task_id != expected[TASK_ID]:
        raise make_state_mismatch_error(f"it was saved from {task_id}, but this env is {expected[TASK_ID]}")
    for key in (SETTINGS, STEP_LIMIT):
        if actual[key] != expected[key]:
            raise make_state_mismatch_error(f"it has the {key} {actual[key]}, but this env has {expected[key]}")
    if actual[MODEL_CHECKSUM] != expected[MODEL_CHECKSUM]:
        raise make_state_mismatch_error(
            "it was saved with another compiled MuJoCo model. Use the xml_file, the included files and the library "
            "versions that it was saved with"
        )
