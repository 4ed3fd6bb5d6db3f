"""MuJoCo's global physics callbacks, as installed through its Python bindings."""

import contextlib
from collections.abc import Iterator, Mapping
from typing import Any

import mujoco

from envfactory.tasks.mujoco_api import CALLBACK_NAMES


def get_python_callbacks() -> dict[str, Any]:
    """Return the installed callbacks by name."""
    callbacks = {name: getattr(mujoco, f"get_mjcb_{name}")() for name in CALLBACK_NAMES}
    return {name: callback for name, callback in callbacks.items() if callback is not None}


def set_python_callbacks(callbacks: Mapping[str, Any]) -> None:
    for name, callback in callbacks.items():
        getattr(mujoco, f"set_mjcb_{name}")(callback)


@contextlib.contextmanager
def suspend_python_callbacks() -> Iterator[None]:
    """Temporarily remove the callbacks. The compiler steps a model that has no Python object to pass to them."""
    callbacks = get_python_callbacks()
    set_python_callbacks(dict.fromkeys(callbacks))
    try:
        yield
    finally:
        set_python_callbacks(callbacks)
