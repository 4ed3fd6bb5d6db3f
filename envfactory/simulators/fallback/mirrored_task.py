"""What the fallback to Python envs needs from a task that reimplements an env of another library."""

from abc import abstractmethod
from collections.abc import Callable, Mapping
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import numpy as np

from envfactory.tasks.task import Info, Task


class MirroredTask(Task):
    """A task that gives the same results as a library's Python env, and can copy a row's state to and from one."""

    min_env_count = 2
    """With fewer envs than this, Python envs are at least as fast."""

    def __init__(self, env: Any, settings: Mapping[str, Any], row_count: int, max_threads: int) -> None:
        """Read the model and constants from `env`, a Python env that was built with `settings`."""
        super().__init__(row_count)
        self.env = env

    def is_outdated(self) -> bool:
        """Return whether global state that only Python envs follow has changed since construction."""
        return False

    def suspend_global_changes(self) -> AbstractContextManager[Any]:
        """Undo the changes that `is_outdated` detects, while a Python env is built or receives a row's state."""
        return nullcontext()

    def check_new_env(self, env: Any) -> None:
        """Raise an error if the newly built `env` differs from the env that this task was created from."""

    @abstractmethod
    def copy_to_env(self, env: Any, row: int, step_count: int) -> None:
        """Copy the state of `row`, which is `step_count` steps into its episode, to an `env` that has been reset."""

    def copy_from_env(self, env: Any, row: int) -> int | None:
        """Invert `copy_to_env`. Return the step count, or None if a row cannot represent the state of `env`."""
        return None

    def copy_scene_to_env(self, env: Any, row: int) -> bool:
        """Copy only what the cameras of `env` read, or return False if that needs `copy_to_env`."""
        return False

    # Attribute access without unbatching.

    def read_field(self, rows: np.ndarray, name: str, step_counts: np.ndarray) -> np.ndarray | None:
        """Return an attribute of `rows` in a new array, or None if that needs Python envs. May modify `self.env`.

        `step_counts` has an element for every row of the task.
        """
        return None

    def can_write_field(self, name: str) -> bool:
        """Return whether `write_fields` accepts the attribute `name`."""
        return False

    def write_fields(self, rows: np.ndarray, values: Mapping[str, np.ndarray]) -> None:
        """Assign one value per row to each attribute, and update the MuJoCo constants that depend on them."""
        raise NotImplementedError

    def refresh_start(self, rows: np.ndarray) -> Info:
        """Repeat what a reset computes from the initial state, which has been changed, and return the reset's info."""
        return {}

    def read_attribute(self, row: int, name: str, step_counts: np.ndarray) -> Any:
        """Return a copy of an attribute if that is faster than `copy_to_env`, else None. May modify `self.env`."""
        return None

    def write_attribute(self, row: int, name: str, assign_on_env: Callable[[], None]) -> bool:
        """Set an attribute of `row`, or return False if the attribute cannot vary between rows.

        `assign_on_env` sets the attribute on `self.env`, from which the value is then copied.
        """
        return False

    def copy_overrides_to_env(self, env: Any, row: int) -> None:
        """Copy to `env` what `write_attribute` has changed. This works before the first reset of `row` too."""
