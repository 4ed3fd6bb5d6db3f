"""Converts an exception from an env into the exception that the vector env raises."""

import contextlib
import traceback
from collections.abc import Callable
from typing import NamedTuple

from envfactory.core.errors import (
    EnvError,
    MissingDependency,
    NoSavedStates,
    OptionError,
    RowError,
    SpaceMismatch,
    describe_ranks,
)


class Operation(NamedTuple):
    """An operation on envs that can raise."""

    name: str
    recoverable_errors: tuple[type[Exception], ...] = ()
    """Exceptions that keep their type and leave the env usable. Any other becomes an EnvError."""


BUILD = Operation("build", (SpaceMismatch, OptionError, MissingDependency))
STEP = Operation("step")
RESET = Operation("reset")
RESET_WITH_OPTIONS = Operation("reset with options", (TypeError, ValueError))
SET_STATE = Operation("set_state", (NoSavedStates, ValueError))
RENDER = Operation("render", (OptionError, MissingDependency))
CALL = Operation(
    "call", (AttributeError, TypeError, ValueError, KeyError, IndexError, OSError, RuntimeError, Exception)
)


def wrap_env_exception(error: BaseException, operation: Operation, env_id: str, shard_ranks: range) -> Exception:
    """Return the exception to raise for `error`, which becomes its `__cause__`."""
    ranks = list(shard_ranks)
    while isinstance(error, RowError) and error.__cause__:
        ranks = [shard_ranks[error.row]]
        error = error.__cause__
    traceback_text = "".join(traceback.format_exception(error))
    location = f"{env_id}, {describe_ranks(ranks)}"
    matching_types = [error_type for error_type in operation.recoverable_errors if isinstance(error, error_type)]
    wrapped: Exception
    if matching_types:
        wrapped = matching_types[0](str(error))  # Unlike a user's subclass, every process can unpickle this type.
        if not isinstance(error, OptionError | MissingDependency):
            wrapped.add_note(f"In {location}:\n{traceback_text}")
    else:
        wrapped = EnvError(f"{location}: {operation.name} raised an exception.\n\n{traceback_text}", ranks)
    wrapped.__cause__ = error
    return wrapped


def make_step_pending_error(start: int, stop: int) -> ValueError:
    """Return the error for a request to the shard of `range(start, stop)` while its step is pending."""
    return ValueError(f"Envs {start} to {stop - 1} share a shard that is still stepping. Call recv() first.")


def close_ignoring_errors(close: Callable[..., object], *args: object) -> None:
    """Call `close(*args)` after a failure. An exception from it would hide the original one, so it is suppressed."""
    with contextlib.suppress(Exception):
        close(*args)
