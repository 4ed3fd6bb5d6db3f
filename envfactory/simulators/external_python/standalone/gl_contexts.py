"""Gives each env a separate OpenGL context. Renderers such as Gymnasium's assume that their context is current."""

from __future__ import annotations

import ctypes
import os
import sys
from collections.abc import Callable
from typing import Any

_EGL_DRAW = 0x3059
_EGL_READ = 0x305A


class GlContexts:
    """Before each call into an env, restores the EGL context that its previous call left current."""

    def __init__(self) -> None:
        self.egl: Any = None
        """libEGL, once an env has loaded it. Loading it earlier could shadow the copy that an env ships with."""
        self._module_count = 0
        self._bindings: dict[object, tuple[int | None, ...]] = {}

    def call(self, key: object, function: Callable[..., Any], *args: Any) -> Any:
        """Return `function(*args)`, called in the context of the env that `key` identifies."""
        binding = self._bindings.get(key)
        if binding and binding[-1] != self.egl.eglGetCurrentContext():
            self.egl.eglMakeCurrent(*map(ctypes.c_void_p, binding))
        try:
            return function(*args)
        finally:
            if self.egl is None and len(sys.modules) != self._module_count:
                self._module_count = len(sys.modules)
                self.egl = _find_loaded_egl()
            if self.egl is not None:
                self._save_binding(key)

    def _save_binding(self, key: object) -> None:
        egl = self.egl
        context = egl.eglGetCurrentContext()
        if context:
            surfaces = (egl.eglGetCurrentSurface(_EGL_DRAW), egl.eglGetCurrentSurface(_EGL_READ))
            self._bindings[key] = (egl.eglGetCurrentDisplay(), *surfaces, context)
        else:
            self._bindings.pop(key, None)


def activate_mujoco_viewer(env: Any) -> None:
    """Make the context of a gym or Gymnasium MuJoCo env current. This also covers GLFW and OSMesa."""
    viewer = getattr(getattr(env, "mujoco_renderer", env), "viewer", None)
    context: Any = getattr(viewer, "opengl_context", None)
    if hasattr(context, "make_current"):
        context.make_current()


def _find_loaded_egl() -> Any:
    try:
        egl = ctypes.CDLL("libEGL.so.1", os.RTLD_NOLOAD)
    except OSError:
        return None
    for function in (egl.eglGetCurrentContext, egl.eglGetCurrentDisplay, egl.eglGetCurrentSurface):
        function.restype = ctypes.c_void_p
    return egl
