"""The state machine of a vector env: which calls are valid in which state, and how it closes."""

import enum
import os
import threading
import weakref
from collections.abc import Callable
from typing import Any

from gymnasium import error as gymnasium_error

from envfactory.core.errors import EnvError
from envfactory.execution.distributed import CLOSE_TIMEOUT_AFTER_FAILURE
from envfactory.execution.env_errors import close_ignoring_errors
from envfactory.execution.executor import Executor
from envfactory.recording.recorder import Recorder

CLOSE_SECONDS = 60.0
"""The timeout for closing idle envs, which may have files to save."""
EXIT_SECONDS = 3.0
"""The timeout for closing busy envs, and for closing on termination, garbage collection or interpreter exit."""


class ClosedEnvironmentError(gymnasium_error.ClosedEnvironmentError, ValueError):
    """The vector env is closed."""


class ResetNeeded(gymnasium_error.ResetNeeded, ValueError):
    """The call requires a preceding reset of all envs."""


class AlreadyPendingCallError(gymnasium_error.AlreadyPendingCallError, ValueError):
    """An asynchronous call has not been finished."""


class NoAsyncCallError(gymnasium_error.NoAsyncCallError, ValueError):
    """There is no asynchronous call to wait for."""


class State(enum.Enum):
    NEW = "new"
    """Before the first reset."""
    READY = "ready"
    """All envs are idle and can be stepped."""
    SENT = "sent"
    """Between `send` and the last `recv`."""
    STEP = "step"
    """Between `step_async` and `step_wait`."""
    RESET = "reset"
    """Between `reset_async` and `reset_wait`."""
    CALL = "call"
    """Between `call_async` and `call_wait`."""
    REPORTING = "reporting"
    """While `on_episode` runs. The envs have finished the step, but `step` has not returned."""
    INTERRUPTED = "interrupted"
    """While an operation runs, so this state remains if the operation raises."""
    FORKED = "forked"
    """In a fork of the process that created the env."""
    CLOSED = "closed"


# The step path uses these aliases, because a global is faster to look up than an enum member.
NEW = State.NEW
READY = State.READY
SENT = State.SENT
INTERRUPTED = State.INTERRUPTED


class Lifecycle:
    """The state of one vector env.

    It holds no reference to the vector env, so it can close the executor when the vector env is garbage-collected.

    Attributes:
        lock: Held during every call of the vector env. It is reentrant, because `on_episode` may call the env.
    """

    def __init__(self, executor: Executor, recorder: Recorder | None) -> None:
        self.executor = executor
        self.recorder = recorder
        self.lock = threading.RLock()
        self.state = NEW
        self._failure: EnvError | None = None
        _live_instances.add(self)

    def require_open(self) -> None:
        """Raise if the env has failed, is closed, or belongs to another process."""
        if self._failure:
            message = f"This env failed earlier and can only be closed. The failure:\n{self._failure}"
            raise EnvError(message, self._failure.ranks)
        if self.state is State.CLOSED:
            raise ClosedEnvironmentError("This env is closed.")
        if self.state is State.FORKED:
            raise RuntimeError("This env belongs to the process that created it. Create a new one after a fork.")

    def require_state(self, *states: State) -> None:
        """Raise an error that names the call to make next, unless the env is in one of `states`."""
        self.require_open()
        if self.state is State.REPORTING and (self.state not in states or self.executor.get_pending_ids()):
            raise RuntimeError(
                "on_episode runs within a step. It may use call, get_attr, set_attr, apply and set_reset_options, "
                "unless other envs are still stepping. For anything else, set a flag that your loop reads."
            )
        if self.state in states:
            return
        if self.state is NEW:
            raise ResetNeeded("Call reset() without a reset_mask first.")
        if self.state is INTERRUPTED:
            raise ResetNeeded(
                "The last call was interrupted or failed, so its result is lost. "
                "Call reset() without a reset_mask to continue."
            )
        call_name = "step" if self.state is SENT else self.state.value
        hint = "step_wait() or recv()" if call_name == "step" else f"{call_name}_wait()"
        raise AlreadyPendingCallError(f"A {call_name} is in progress. Finish it with {hint} first.", call_name)

    def run_operation(
        self, operation: Callable[..., Any], *args: Any, next_state: State, error_state: State | None = None
    ) -> Any:
        """Return `operation(*args)`, and update the state.

        Args:
            operation: A function that uses the executor.
            *args: Its arguments.
            next_state: The state after it returns.
            error_state: The state after it raises, for an operation whose exceptions leave the envs unchanged. With
                None, the state is then `INTERRUPTED`.
        """
        self.state = INTERRUPTED
        try:
            result = operation(*args)
        except EnvError as error:
            self.record_failure(error)
            raise
        except Exception:
            # A signal handler can raise while replies are still pending.
            if error_state and not self.executor.has_pending_replies():
                self.state = error_state
            raise
        self.state = next_state
        return result

    def run_episode_callbacks(self, end_step: Callable[..., None], *args: Any) -> None:
        """Run the recorder's `end_step` in the state `REPORTING`, in which `on_episode` may access the envs."""
        previous_state = self.state
        self.state = State.REPORTING
        try:
            end_step(*args)
        finally:
            if self.state is State.REPORTING:
                self.state = previous_state

    def record_failure(self, error: EnvError) -> None:
        """Close the executor, and make every later call raise `error`'s message."""
        self._failure = error
        close_ignoring_errors(self.executor.close, CLOSE_TIMEOUT_AFTER_FAILURE)

    def close(self, wait: bool = False) -> None:
        """Close the executor and the recorder. With `wait`, idle envs and pending videos get up to a minute."""
        if self.state is State.FORKED:  # The workers and files belong to the parent process.
            return
        # The lock is released before the wait for videos, because `on_video` may call the env from its own thread.
        is_locked = self.lock.acquire(timeout=-1 if wait else EXIT_SECONDS)
        is_idle = self.state in (NEW, READY)
        self.state = State.CLOSED
        if is_locked:
            self.lock.release()
        try:
            if not self._failure:
                self.executor.close(CLOSE_SECONDS if wait and is_idle else EXIT_SECONDS)
        finally:
            if self.recorder:
                self.recorder.close(wait)


_live_instances: weakref.WeakSet[Lifecycle] = weakref.WeakSet()


def _mark_forked() -> None:
    for lifecycle in _live_instances:
        lifecycle.state = State.FORKED
        lifecycle.lock = threading.RLock()  # A thread that held the old lock does not exist in the child.


# The alternative, a call of os.getpid() in each step, would cost half a microsecond.
os.register_at_fork(after_in_child=_mark_forked)
