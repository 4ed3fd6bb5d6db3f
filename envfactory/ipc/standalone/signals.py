"""A scheduler or a terminal signals every process of a job. Subprocesses leave the response to the main process."""

from __future__ import annotations

import os
import signal

JOB_SIGNALS = (
    signal.SIGINT,
    signal.SIGTERM,
    signal.SIGHUP,
    signal.SIGQUIT,
    signal.SIGUSR1,
    signal.SIGUSR2,
    signal.SIGXCPU,
)


def ignore_job_signals() -> None:
    """Ignore `JOB_SIGNALS` in this process. Its subprocesses get the defaults, so that an env can terminate them."""
    for signal_number in JOB_SIGNALS:
        signal.signal(signal_number, _ignore_signal)
        signal.siginterrupt(signal_number, False)
    signal.pthread_sigmask(signal.SIG_UNBLOCK, JOB_SIGNALS)
    # Block them during a fork, since Python drops a signal that reaches the child before its handlers are ready.
    masks: list[set[int | signal.Signals]] = []
    os.register_at_fork(
        before=lambda: masks.append(signal.pthread_sigmask(signal.SIG_BLOCK, JOB_SIGNALS)),
        after_in_parent=lambda: signal.pthread_sigmask(signal.SIG_SETMASK, masks.pop()),
        after_in_child=lambda: _restore_default_handlers(masks.pop()),
    )


def _ignore_signal(*_: object) -> None:
    pass


def _restore_default_handlers(mask: set[int | signal.Signals]) -> None:
    for signal_number in JOB_SIGNALS:
        if signal.getsignal(signal_number) is _ignore_signal:
            signal.signal(signal_number, signal.SIG_DFL)
    signal.pthread_sigmask(signal.SIG_SETMASK, mask)
