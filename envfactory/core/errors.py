"""The exception types, and the message fragments that several packages share."""

import importlib
import sys
from collections.abc import Iterable, Sequence
from types import ModuleType
from typing import Any

GL_INSTALL_HINT = "On Debian or Ubuntu: apt-get install libegl1 libopengl0 libegl-mesa0 libgl1-mesa-dri"


class EnvError(RuntimeError):
    """An env raised an exception or timed out, or its worker process died.

    Args:
        message: The description, which includes the traceback or the signal.
        ranks: The ranks of the affected envs.

    Attributes:
        ranks: The ranks of the affected envs, as a list.

    Example:
        >>> import envfactory
        >>> try:
        ...     envfactory.vectorized(lambda: 1 / 0, backend="inline")
        ... except envfactory.EnvError as error:
        ...     print(error.ranks)
        [0]
    """

    def __init__(self, message: str, ranks: Iterable[int] = ()) -> None:
        super().__init__(message)
        self.ranks = list(ranks)

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (str(self), self.ranks)


class OptionError(ValueError):
    """An argument is invalid or not supported. During env construction it propagates unwrapped, not as `EnvError`."""


class SpaceMismatch(OptionError, RuntimeError):
    """Sub-environments have different spaces. It is also a RuntimeError, as in Gymnasium."""


class MissingDependency(ImportError):
    """A package or system library is not installed. The message says how to install it."""


class NoSavedStates(NotImplementedError):
    """The env's state cannot be saved exactly. The message gives the reason, and an ID that supports states."""


class RowError(Exception):
    """Attributes its `__cause__` to one row of a batch, rather than to all rows."""

    def __init__(self, row: int) -> None:
        super().__init__(row)
        self.row = int(row)


def make_state_mismatch_error(reason: Exception | str) -> ValueError:
    """Return the error for a saved state that does not fit the env."""
    if isinstance(reason, KeyError):
        reason = f"it has no entry {reason}"
    return ValueError(f"This is not a state of the same task with the same options: {reason}.")


def describe_ranks(ranks: Sequence[int]) -> str:
    """Return text such as "rank 1", "ranks 0 to 3" or "ranks 0, 2"."""
    if len(ranks) == 1:
        return f"rank {ranks[0]}"
    if len(ranks) > 2 and list(ranks) == list(range(ranks[0], ranks[-1] + 1)):
        return f"ranks {ranks[0]} to {ranks[-1]}"
    return "ranks " + ", ".join(map(str, ranks))


def require_module(module_name: str, extra: str) -> ModuleType:
    """Import a module that needs optional packages.

    Args:
        module_name: The module to import.
        extra: The extra of envfactory that installs its requirements.

    Returns:
        The module.

    Raises:
        MissingDependency: The import failed. The message has the installation command.
    """
    try:
        return importlib.import_module(module_name)
    except MissingDependency:
        raise
    except ImportError as error:
        if any(library in str(error) for library in ("libEGL", "libOpenGL", "libGL.")):
            hint = GL_INSTALL_HINT
        else:
            hint = f'In a clone of envfactory, run: pip install ".[{extra}]"'
            if extra == "dm" and sys.version_info >= (3, 13):  # One of dm-control's requirements has no wheel.
                hint += " && pip install --no-deps dm-control"
        raise MissingDependency(f"This needs the extra envfactory[{extra}] ({error}). {hint}") from error
