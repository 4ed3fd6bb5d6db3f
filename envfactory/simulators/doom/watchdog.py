"""Keeps a killed engine from hanging the run.

ViZDoom reports an engine's death through a message queue. If the engine died holding that queue's lock, the report
never arrives, and the thread that waits for it cannot be interrupted. So that thread, or its process, is abandoned.
This works only for calls that release the GIL, which are those that wait for the engine.
"""

import os
import queue
import signal
import sys
import threading
import weakref
from collections.abc import Callable
from typing import Any

POLL_INTERVAL = 1.0
"""The seconds between checks of the engine, in which ViZDoom can report its death itself."""
ENGINE_KILLED_MESSAGE = "The Doom engine was killed."


class WorkerWatchdog:
    """Kills the worker process if a call is stuck, which the main process sees as a crash. It does not slow steps."""

    threads: tuple[int, ...] = ()

    def __init__(self, engine_pid: int) -> None:
        self._active_calls: list[Any] = []
        stopped = threading.Event()
        self.stop = weakref.finalize(self, stopped.set)
        threading.Thread(target=_exit_if_stuck, args=(engine_pid, self._active_calls, stopped), daemon=True).start()

    def call(self, function: Callable[..., Any], *args: Any) -> Any:
        self._active_calls.append(function)
        try:
            return function(*args)
        finally:
            self._active_calls.pop()


class MainProcessWatchdog:
    """Makes each call on another thread, since the main process must not be killed. That adds 10% to a step."""

    def __init__(self, engine_pid: int) -> None:
        self._engine_pid = engine_pid
        self._requests: queue.SimpleQueue[Any] = queue.SimpleQueue()
        self.stop = weakref.finalize(self, self._requests.put, None)
        self.stop.atexit = False  # Envs may still have to close at exit.
        self._thread = threading.Thread(target=_serve_requests, args=(self._requests,), daemon=True)
        self._thread.start()
        self.threads = (self._thread.native_id or 0,)

    def call(self, function: Callable[..., Any], *args: Any) -> Any:
        reply: queue.SimpleQueue[Any] = queue.SimpleQueue()
        self._requests.put((function, args, reply))
        while True:
            try:
                result = reply.get(timeout=POLL_INTERVAL)
            except queue.Empty:
                # Checked only on timeout: a Ctrl-C inside `is_alive` can mark a running thread as stopped.
                if not (is_running(self._engine_pid) and self._thread.is_alive()):
                    raise RuntimeError(ENGINE_KILLED_MESSAGE) from None
            else:
                if isinstance(result, Exception):
                    raise result
                return result


def _exit_if_stuck(engine_pid: int, active_calls: list[Any], stopped: threading.Event) -> None:
    was_stuck = False
    while not stopped.wait(POLL_INTERVAL):
        is_stuck = bool(active_calls) and not is_running(engine_pid)
        if is_stuck and was_stuck:
            print("envfactory: a Doom engine was killed, and this worker must exit.", file=sys.stderr, flush=True)
            os.kill(os.getpid(), signal.SIGKILL)
        was_stuck = is_stuck


def _serve_requests(requests: queue.SimpleQueue[Any]) -> None:
    for function, args, reply in iter(requests.get, None):
        try:
            reply.put(function(*args))
        except Exception as error:
            reply.put(error)
        del function  # This reference would keep the engine alive.


def is_running(pid: int) -> bool:
    try:
        os.kill(pid, 0)
    except OSError:
        return False
    return True
