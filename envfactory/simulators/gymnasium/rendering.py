"""Builds Gymnasium envs that provide frames, sensors and videos, with or without a display."""

import contextlib
import copy
import inspect
import sys
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from gymnasium import Env

from envfactory.config.options import Options
from envfactory.simulators.gymnasium.classic import ClassicControlVideoWrapper
from envfactory.simulators.gymnasium.gl_isolation import GLContextWrapper
from envfactory.simulators.mujoco import gl, warning_log
from envfactory.single_env.sensor_env import SensorEnv
from envfactory.utils import system


@dataclass(frozen=True)
class RenderableEnvBuilder:
    options: Options
    creator: Callable[..., Env]
    is_registered: bool
    family: str | None
    """The package under `gymnasium.envs` that defines the env, if any."""

    def build_env(self, make_env: Callable[..., Env], kwargs: dict[str, Any], rank: int) -> Env:
        """Call `make_env(**kwargs)`, with a render mode if `rank` needs frames, and add the sensors and the camera."""
        records_video = self.options.records_video(rank)
        context = gl.SavedContext()
        environ_scope = gl.select_backend() if self.options.renders else system.set_environ_defaults()
        with environ_scope, warning_log.redirect_warnings_to_log():
            if self.options.renders or records_video:
                env = self._make_with_render_mode(make_env, kwargs)
            else:
                env = make_env(**kwargs)
        if self.family == "classic_control" and records_video:
            return ClassicControlVideoWrapper(env)
        if "mujoco" not in sys.modules or self.family not in (None, "mujoco") or isinstance(env, SensorEnv):
            return env
        context.save_and_deactivate()
        if env.render_mode or context.exists:
            env = GLContextWrapper(env, context, draws_only_in_render=self.family == "mujoco")
        mujoco_env = sys.modules.get("gymnasium.envs.mujoco.mujoco_env")
        if mujoco_env and isinstance(env.unwrapped, mujoco_env.MujocoEnv):
            from envfactory.simulators.gymnasium.mujoco_env import MujocoSensors  # Imports the optional mujoco.

            return MujocoSensors(env, may_observe_frames=bool(self.options.wrappers) or self.family != "mujoco")
        return env

    def _make_with_render_mode(self, make_env: Callable[..., Env], kwargs: dict[str, Any]) -> Env:
        """Call `make_env` with `render_mode="rgb_array"` if the creator supports that, and otherwise without."""
        parameters = inspect.signature(self.creator).parameters
        has_var_kwargs = any(parameter.kind is parameter.VAR_KEYWORD for parameter in parameters.values())
        metadata = getattr(self.creator, "metadata", None)
        render_kwargs = {"render_mode": "rgb_array"} | kwargs
        if isinstance(metadata, dict):
            accepts_render_mode = has_var_kwargs or "render_mode" in parameters
            can_render = "rgb_array" in metadata.get("render_modes", ()) and accepts_render_mode
        elif has_var_kwargs and self.is_registered and not self.options.renders:
            # Only a call shows whether the creator accepts `render_mode`, and video capture must not fail the run.
            with contextlib.suppress(Exception):
                return make_env(**copy.deepcopy(render_kwargs))
            can_render = False
        else:
            can_render = "render_mode" in parameters or (has_var_kwargs and self.is_registered)
        if can_render:
            return make_env(**render_kwargs)
        return make_env(**kwargs)
