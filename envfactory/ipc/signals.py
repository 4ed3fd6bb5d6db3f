"""Starts subprocesses with the job signals blocked, until they install their signal handlers."""

import contextlib
import signal
from collections.abc import Iterator

from envfactory.ipc.standalone.signals import JOB_SIGNALS


@contextlib.contextmanager
def block_job_signals() -> Iterator[None]:
    """Block `JOB_SIGNALS` in this thread. A subprocess that starts in this context inherits the signal mask."""
    previous_mask = signal.pthread_sigmask(signal.SIG_BLOCK, ())
    try:
        signal.pthread_sigmask(signal.SIG_BLOCK, JOB_SIGNALS)
        yield
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, previous_mask)
