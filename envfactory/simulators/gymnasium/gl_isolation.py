"""Lets an env that renders with MuJoCo share a process with other such envs, on a machine without a display."""

import contextlib
import copy
import inspect
import sys
import warnings
from collections.abc import Iterator
from typing import Any

import numpy as np
from gymnasium import Env, Wrapper

from envfactory.core.errors import MissingDependency
from envfactory.simulators.gymnasium import private
from envfactory.simulators.mujoco import gl
from envfactory.utils import system

_CAMERA_ATTRIBUTES = ("lookat", "distance", "azimuth", "elevation")


class GLContextWrapper(Wrapper):
    """Runs each call in the GL context that the env's previous call left current, as its renderer assumes."""

    is_stateless = True

    def __init__(self, env: Env, context: gl.SavedContext, draws_only_in_render: bool) -> None:
        super().__init__(env)
        self._context = context
        self._fallback_context: Any = None
        self._may_open_viewer = True
        self._centered_viewers: list[tuple[Any, np.ndarray]] = []
        """Each viewer whose camera Gymnasium has pointed at the center of the scene, with that center."""
        if draws_only_in_render:
            self.step = env.step  # type: ignore[method-assign]

    def reset(self, *, seed: int | None = None, options: dict[str, Any] | None = None) -> Any:
        self._may_open_viewer = True  # The env may load a new model.
        with self._activate_context(select_backend=self._context.exists):
            result = self.env.reset(seed=seed, options=options)
        if seed is not None:
            # Gymnasium centers the camera only at the first frame, but frames must not depend on earlier episodes.
            for viewer, center in self._centered_viewers:
                if np.array_equal(viewer.cam.lookat, center):
                    center[:] = compute_scene_center(viewer.data)
                    viewer.cam.lookat = center
        return result

    def step(self, action: Any) -> Any:
        with self._activate_context():
            return self.env.step(action)

    def render(self) -> Any:
        renderers = _find_renderers(self.env.unwrapped)
        for owner, renderer in renderers:
            _sync_renderer_model(owner, renderer)
        viewers = [renderer.viewer for _, renderer in renderers if renderer.viewer]
        if renderers and not viewers:
            with gl.preserve_current_context():
                gl.create_context(1, 1).free()  # Raises a clear error if there is no driver.
        elif not self._context.exists and self._may_open_viewer:
            self._create_fallback_context()
        lacks_viewer = len(viewers) < len(renderers)
        select_backend = self._may_open_viewer or lacks_viewer
        self._may_open_viewer = False
        with self._activate_context(select_backend):
            if len(viewers) == 1:
                viewers[0].make_context_current()  # `SavedContext` restores only EGL contexts.
            frame = self.env.render()
        if lacks_viewer:
            self._centered_viewers = _find_centered_viewers([renderer for _, renderer in renderers])
        return frame

    def get_camera_state(self) -> Any:
        """Return the free camera's attributes and whether Gymnasium has centered it, or None before the first frame."""
        viewer = self.env.unwrapped.mujoco_renderer.viewer  # type: ignore[attr-defined]
        if not viewer:
            return None
        is_centered = any(
            centered_viewer is viewer and np.array_equal(viewer.cam.lookat, center)
            for centered_viewer, center in self._centered_viewers
        )
        return {name: copy.copy(getattr(viewer.cam, name)) for name in _CAMERA_ATTRIBUTES}, is_centered

    def set_camera_state(self, state: Any) -> None:
        renderer = self.env.unwrapped.mujoco_renderer  # type: ignore[attr-defined]
        if state is None:
            _close_viewers(renderer)
            return
        attributes, is_centered = state
        if not renderer.viewer:
            self.render()
        for name, value in attributes.items():
            setattr(renderer.viewer.cam, name, value)
        self._centered_viewers = [(renderer.viewer, attributes["lookat"])] if is_centered else []

    def get_wrapper_attr(self, name: str) -> Any:
        """Return an attribute. A method is wrapped to run in the env's GL context, because it may render."""
        value = super().get_wrapper_attr(name)
        if self._context.exists and inspect.ismethod(value):
            return self._activate_context()(value)
        return value

    def close(self) -> None:
        for _, renderer in _find_renderers(self.env.unwrapped):
            _close_viewers(renderer)
        with self._activate_context():
            self.env.close()
            if self._fallback_context:
                self._fallback_context.free()

    @contextlib.contextmanager
    def _activate_context(self, select_backend: bool = False) -> Iterator[None]:
        """Make the env's GL context current. `select_backend` also sets MUJOCO_GL.

        Other threads read `os.environ`, so pass that only for calls that may open a viewer.
        """
        with self._context.activate(), contextlib.ExitStack() as stack:
            if select_backend:
                stack.enter_context(gl.select_backend())
            if self._fallback_context:
                stack.enter_context(warnings.catch_warnings())
                warnings.filterwarnings("ignore", module="glfw")
            yield

    def _create_fallback_context(self) -> None:
        """Create a GL context for dm_control, which selects GLFW if it is imported without MUJOCO_GL.

        Without a display, GLFW creates no context, and dm_control renders in whichever one is current.
        """
        if "dm_control.mujoco" in sys.modules and system.is_headless() and system.can_render_in_process():
            try:
                with self._context.activate():
                    self._fallback_context = gl.create_context(1, 1)
            except MissingDependency:
                if hasattr(self.env.unwrapped, "physics"):  # Any other env may render without OpenGL.
                    raise


def compute_scene_center(data: Any) -> np.ndarray:
    """Return the default `lookat` of Gymnasium's free camera."""
    return np.median(data.geom_xpos, axis=0)


def _find_centered_viewers(renderers: list[Any]) -> list[tuple[Any, np.ndarray]]:
    centered_viewers = []
    for renderer in renderers:
        if renderer.viewer:
            center = compute_scene_center(renderer.data)
            if np.array_equal(renderer.viewer.cam.lookat, center):
                centered_viewers.append((renderer.viewer, center))
    return centered_viewers


def _find_renderers(env: Env) -> list[tuple[Any, Any]]:
    """Return `(owner, renderer)` for each `MujocoRenderer` in `env` and, recursively, in the envs that it holds."""
    module = sys.modules.get("gymnasium.envs.mujoco.mujoco_rendering")
    if module is None:
        return []
    renderers = []
    envs = [env]
    for owner in envs:
        for value in vars(owner).values():
            if isinstance(value, module.MujocoRenderer):
                renderers.append((owner, value))
            elif isinstance(value, Env) and all(value is not visited for visited in envs):
                envs.append(value)
    return renderers


def _sync_renderer_model(owner: Any, renderer: Any) -> None:
    """Point `renderer` to the current model and data of `owner`. Gymnasium would keep rendering a replaced model."""
    model: Any = getattr(owner, "model", None)
    data = getattr(owner, "data", None)
    is_replaced = model is not renderer.model or data is not renderer.data
    if is_replaced and type(model) is type(renderer.model) and type(data) is type(renderer.data):
        _close_viewers(renderer)
        renderer.model = model
        renderer.data = data
        model.vis.global_.offwidth = max(model.vis.global_.offwidth, renderer.width)
        model.vis.global_.offheight = max(model.vis.global_.offheight, renderer.height)


def _close_viewers(renderer: Any) -> None:
    """Free the offscreen viewers. The garbage collector would free their `MjrContext`s in the wrong GL context."""
    viewers = private.get_viewers(renderer)
    for render_mode in set(viewers) - {"human"}:
        viewer = viewers.pop(render_mode)
        gl.free_contexts(viewer.opengl_context, viewer.con)
        renderer.viewer = None
