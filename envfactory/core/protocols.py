"""The optional methods of a `Batch`, one protocol per feature.

A batch supports a feature by defining its methods; it need not inherit from the protocol. `BatchFeatures` supplies
the default behavior, or the error, for each one that a batch lacks.
"""

from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, Protocol, runtime_checkable

import numpy as np

from envfactory.core.batch import Camera, Start, Step
from envfactory.core.env_spaces import PerEnvSpaces
from envfactory.core.unbatching import UnbatchListener
from envfactory.utils.infos import Info
from envfactory.utils.trees import Tree

CallArguments = tuple[Sequence[Any], Mapping[str, Any]] | None
"""The args and kwargs of `call`. With None, the attribute itself is returned, even if it is callable."""


@runtime_checkable
class SupportsBackgroundStep(Protocol):
    """For a batch with its own threads or processes."""

    def begin_advance(self, rows: np.ndarray, actions: Tree) -> None:
        """Start a step in the background. The next call is `advance`, with the same arguments."""


@runtime_checkable
class SupportsNativeAutoreset(Protocol):
    """A faster path for next-step autoreset."""

    def advance_or_reset(self, actions: Tree, ended: np.ndarray) -> Step | None:
        """Reset the envs in the mask `ended` and advance the others. Reset envs have reward 0 and neither flag.

        None means that nothing was done, and that `reset` and `advance` must be called instead.
        """


@runtime_checkable
class SupportsLazyObservations(Protocol):
    """For a batch whose results have None for `obs`, so that it computes only the observations that are used."""

    def observe(self, rows: np.ndarray) -> Tree:
        """Return the current default observations."""


@runtime_checkable
class HasPerEnvSpaces(Protocol):
    """For a batch whose spaces cover those of its envs, which may differ in their bounds."""

    def get_per_env_spaces(self) -> PerEnvSpaces:
        """Return the spaces of each env, from `merge_env_spaces`."""


@runtime_checkable
class SupportsLives(Protocol):
    """For a batch that sets `Step.life_lost`."""

    def resume(self, rows: np.ndarray) -> Start:
        """Start the next life of episodes that reported `life_lost`."""


@runtime_checkable
class SupportsRendering(Protocol):
    """Enables `render()` and videos."""

    def render(self, rows: np.ndarray) -> Sequence[np.ndarray]:
        """Return one RGB frame per row."""


@runtime_checkable
class SupportsCamera(Protocol):
    """Records videos more cheaply than by calling `render` at every step."""

    def camera(self, row: int) -> Camera:
        """Return a camera for the episode that the env has just started."""


@runtime_checkable
class SupportsGetAttr(Protocol):
    """Gives each env its own attributes. By default every env has those of the batch."""

    def get_attr(self, row: int, name: str) -> Any:
        """Return an attribute whose `name` has no dots."""


@runtime_checkable
class SupportsCall(Protocol):
    """Replaces the default `call`, which is `call_attribute` over `get_attr`."""

    def call(self, row: int, name: str, arguments: CallArguments) -> Any:
        """Call a method or read an attribute. `name` may have dots."""


@runtime_checkable
class SupportsSetAttr(Protocol):
    """Enables `set_attr`."""

    def set_attr(self, row: int, name: str, value: Any) -> None:
        """Assign an attribute. `name` may have dots."""


@runtime_checkable
class SupportsFields(Protocol):
    """Reads and writes a numeric attribute of many envs at once. By default, `call` and `set_attr` serve each env."""

    def read_field(self, rows: np.ndarray, name: str) -> np.ndarray:
        """Return a new array with each env's value of a dotted `name`, such as "data.qvel" or "model.body_mass".

        The values are those that `get_attr` returns. Fields can be read, and model fields written, before the first
        reset. An unknown `name` raises `AttributeError`.
        """

    def write_fields(self, rows: np.ndarray, values: Mapping[str, np.ndarray]) -> None:
        """Assign one value per env to each dotted name, and update the MuJoCo constants that depend on them."""


@runtime_checkable
class SupportsStartRefresh(Protocol):
    """Lets `randomize` assign fields of `data`, which a reset overwrites, in envs that are not Python envs."""

    def refresh_start(self, rows: np.ndarray) -> Info:
        """Recompute the derived quantities and the info of a reset, after `write_fields` has changed its state."""


@runtime_checkable
class SupportsApply(Protocol):
    """Enables `apply`."""

    def apply(self, rows: np.ndarray, fn: Callable[[Any], Any]) -> list[Any]:
        """Return `fn(env)` for the Python env of each row."""


@runtime_checkable
class HasPythonEnvs(Protocol):
    """For a batch in which some or all envs are `gymnasium.Env` objects in this process."""

    def get_python_env_rows(self) -> Iterable[int]:
        """Return the rows of those envs."""


@runtime_checkable
class HasExternalEnvs(Protocol):
    """For a batch whose envs are in other processes, where only it can compare the identity of their attributes."""

    def group_rows_by_attribute(self, name: str) -> list[list[int]]:
        """Return the groups of rows whose attribute `name` is the same object."""


@runtime_checkable
class SupportsStates(Protocol):
    """Enables `get_state` and `set_state`, and makes `restore` exact."""

    def get_state(self, row: int) -> Any:
        """Return everything that the env's later results depend on, its random generator included, as plain data.

        Plain data is None, numbers, strings, bytes and NumPy arrays, in lists, tuples and dicts with string keys.
        """

    def set_state(self, rows: np.ndarray, state: Any) -> None:
        """Load copies of one state into these envs, which need not have been reset.

        The state may be from any env of any batch of this task. An incompatible one raises before anything changes.
        """


@runtime_checkable
class SupportsStateCheck(Protocol):
    """Lets `restore` reject a checkpoint before any env has changed."""

    def check_state(self, row: int, state: Any) -> None:
        """Raise `ValueError` if `set_state` would reject `state` for this env. It must change nothing."""


@runtime_checkable
class SupportsUnbatching(Protocol):
    """For a batch that may replace one of its array-based envs by a Python env."""

    def set_unbatch_listener(self, listener: UnbatchListener) -> None:
        """Register the function to call after each such replacement."""
