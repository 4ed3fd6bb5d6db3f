"""Headless OpenGL contexts that do not interfere with other renderers in the same process."""

import contextlib
import ctypes
import functools
import gc
import importlib
import os
import sys
import threading
import weakref
from collections.abc import Iterator
from pathlib import Path
from typing import Any, ClassVar

from envfactory.core.errors import GL_INSTALL_HINT, MissingDependency
from envfactory.simulators.mujoco import gl_device
from envfactory.utils import launcher, system

_EGL_DRAW = 0x3059
_EGL_READ = 0x305A
_Binding = tuple[int | None, ...]
"""The arguments of `eglMakeCurrent`: the display, the draw and read surfaces, and the context."""


def get_backend() -> str:
    """Return the GL backend of envfactory's renderers."""
    return os.environ.get("MUJOCO_GL", "").strip().lower() or system.HEADLESS_GL


def select_backend() -> contextlib.AbstractContextManager[None]:
    """Temporarily set MUJOCO_GL and MUJOCO_EGL_DEVICE_ID for other libraries, unless the user has set them."""
    return system.set_environ_defaults(MUJOCO_GL=system.MUJOCO_GL, **_get_device_defaults())


def _choose_device() -> gl_device.RenderDevice | None:
    return gl_device.choose_device(load_egl()) if get_backend() == "egl" else None


def _get_device_defaults() -> dict[str, str]:
    device = _choose_device() if launcher.get_local_rank() else None
    # By default, MuJoCo takes the first visible GPU.
    return {gl_device.DEVICE_VARIABLE: str(device.cuda_index)} if device and device.cuda_index else {}


def select_native_device() -> None:
    """Make native code, such as envpool's threads, render on this process's GPU. `os.environ` does not change."""
    device = _choose_device()
    if device:
        os.putenv(gl_device.DEVICE_VARIABLE, str(device.egl_index))


def make_driver_error(error: BaseException) -> MissingDependency:
    backend = get_backend()
    hint = "On Debian or Ubuntu: apt-get install libosmesa6" if backend == "osmesa" else GL_INSTALL_HINT
    return MissingDependency(f"Cannot render with {backend} ({error}). {hint}")


def create_context(width: int, height: int) -> Any:
    """Create a MuJoCo `GLContext` and make it current."""
    system.gl_process_ids.add(os.getpid())
    try:
        with system.set_environ_defaults(**_get_device_defaults()):
            context = importlib.import_module(f"mujoco.{get_backend()}").GLContext(width, height)
        context.make_current()
    except Exception as error:  # Each backend raises different exception types.
        raise make_driver_error(error) from error
    return context


@contextlib.contextmanager
def preserve_current_context() -> Iterator[None]:
    """On exit, restore the EGL context that was current on entry, or release the current one if there was none.

    Gymnasium and dm_control assume that their context is still current. An envfactory context must not stay current
    either: no other thread could use it, and MuJoCo's destructors delete textures and buffers by ID in whichever
    context is current. Because of these destructors, garbage collection is disabled inside the block.
    """
    previous_binding = _get_current_binding()
    was_gc_enabled = gc.isenabled()
    try:
        try:
            gc.disable()
            yield
        finally:
            _set_current_binding(previous_binding)
    finally:  # Runs even if a KeyboardInterrupt arrives during the inner `finally`.
        if was_gc_enabled:
            gc.enable()


class SharedContext:
    """The one GL context of all of envfactory's renderers in a process. Each has its own offscreen buffers in it.

    A driver supports a limited number of contexts, and each uses megabytes of GPU memory.
    """

    _instances: ClassVar[weakref.WeakValueDictionary[tuple[int, str], "SharedContext"]] = weakref.WeakValueDictionary()

    def __init__(self) -> None:
        self._lock = threading.RLock()
        with preserve_current_context():
            self._context = create_context(1, 1)
        weakref.finalize(self, free_contexts, self._context).atexit = False

    @classmethod
    def get_instance(cls) -> "SharedContext":
        """Return the context of this process. It is freed when no renderer refers to it."""
        key = (os.getpid(), get_backend())
        return cls._instances.get(key) or cls._instances.setdefault(key, cls())

    @contextlib.contextmanager
    def activate(self) -> Iterator[None]:
        """Make the context current inside the block. Other threads wait for the block to end."""
        with self._lock, preserve_current_context():
            self._context.make_current()
            yield

    def free_mujoco_context(self, mujoco_context: Any) -> None:
        """Free an `MjrContext` that was created in this context."""
        # At exit, the EGL display may already have been terminated, which frees it.
        with contextlib.suppress(Exception), self.activate():
            mujoco_context.free()


class SavedContext:
    """The EGL context of an env that assumes that its context is the only one in the process.

    An env can render in its constructor, so create this object before the env, and call `save_and_deactivate` after.
    """

    def __init__(self) -> None:
        self._outer_binding = _get_current_binding() if "mujoco" in sys.modules else None
        self._env_binding: _Binding | None = None

    @property
    def exists(self) -> bool:
        return self._env_binding is not None

    def save_and_deactivate(self) -> None:
        """Save the context that the env has left current, and restore the previous one."""
        binding = _get_current_binding()
        if self._env_binding or binding != self._outer_binding:
            self._env_binding = binding
        if self._env_binding:
            system.gl_process_ids.add(os.getpid())
        _set_current_binding(self._outer_binding)

    @contextlib.contextmanager
    def activate(self) -> Iterator[None]:
        """Make the env's context current inside the block."""
        with preserve_current_context():
            self._outer_binding = _get_current_binding()
            if self._env_binding:
                _set_current_binding(self._env_binding)
            try:
                yield
            finally:
                self.save_and_deactivate()


def _get_current_binding() -> _Binding | None:
    egl = load_egl()
    if egl is None:
        return None
    context = egl.eglGetCurrentContext()
    if not context:
        return None
    return egl.eglGetCurrentDisplay(), egl.eglGetCurrentSurface(_EGL_DRAW), egl.eglGetCurrentSurface(_EGL_READ), context


def _set_current_binding(binding: _Binding | None) -> None:
    """Make `binding` current. If it is None or its context has been destroyed, release the current context."""
    if binding == _get_current_binding():
        return
    egl = load_egl()
    if binding and egl.eglMakeCurrent(*map(ctypes.c_void_p, binding)):
        return
    display = egl.eglGetCurrentDisplay()
    if display:
        egl.eglMakeCurrent(ctypes.c_void_p(display), None, None, None)


def free_contexts(gl_context: Any, mujoco_context: Any = None) -> None:
    """Free an `MjrContext` while the GL context that it was created in is current, and then free that GL context."""
    with preserve_current_context():
        try:
            gl_context.make_current()
            if mujoco_context is not None:
                mujoco_context.free()
            gl_context.free()
        except Exception:  # At exit, the EGL display may already have been terminated, which frees both.
            gl_context.free = lambda: None  # Otherwise its destructor would print a traceback.


@functools.cache
def load_egl() -> Any:
    """Load the system's libEGL into the global symbol table, or return None. Call this before importing envpool.

    envpool 1.2.5, the latest version for Python 3.11, bundles a libEGL. It renders through the first libEGL among the
    global symbols, and exits unless it was linked to that one. So the system's library is loaded first, unless envpool
    has already been imported and is therefore linked to its bundled one.
    """
    envpool = sys.modules.get("envpool")
    if envpool:
        for bundled_path in Path(str(envpool.__file__)).parents[1].glob("envpool.libs/libEGL*"):
            ctypes.CDLL(str(bundled_path), ctypes.RTLD_GLOBAL)
    try:
        egl = ctypes.CDLL("libEGL.so.1", ctypes.RTLD_GLOBAL)
    except OSError:
        return None
    for function in (egl.eglGetCurrentContext, egl.eglGetCurrentDisplay, egl.eglGetCurrentSurface):
        function.restype = ctypes.c_void_p
    return egl
