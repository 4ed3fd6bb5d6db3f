"""Calls the `render` method of a third-party env, and suppresses its side effects."""

import contextlib
import sys
from typing import Any

import numpy as np
from gymnasium import Env

from envfactory.core.errors import OptionError
from envfactory.utils import system

_rendered_env_types: set[type] = set()


def render_frame(env: Env) -> np.ndarray:
    """Return a copy of `env.render()`. pygame is prevented from needing a display or installing signal handlers."""
    if env.render_mode != "rgb_array":
        raise OptionError(f"{env} was not built with render_mode='rgb_array', so it returns no frames.")
    pygame = sys.modules.get("pygame")
    sdl_variables = {}
    # Other threads read os.environ, so it is modified only if this call may initialize pygame.
    if type(env.unwrapped) not in _rendered_env_types or (pygame and not pygame.display.get_init()):
        _rendered_env_types.add(type(env.unwrapped))
        sdl_variables = {"SDL_NO_SIGNAL_HANDLERS": "1"}  # Otherwise SDL's handler makes the process ignore SIGTERM.
        if system.is_headless():
            sdl_variables |= {"SDL_VIDEODRIVER": "dummy", "SDL_AUDIODRIVER": "dummy"}
    context = system.set_environ_defaults(**sdl_variables) if sdl_variables else contextlib.nullcontext()
    with context:
        frame = env.render()
    if frame is None:
        raise OptionError(f"render() of {env} returned None. With render_mode='rgb_array' it must return an image.")
    return np.array(frame)


def render_video_frame(env: Env) -> np.ndarray:
    """Render a frame and restore `env.np_random`, so that recording a video does not change the rollout."""
    base_env: Any = env.unwrapped
    rng = base_env.np_random
    is_legacy_rng = isinstance(rng, np.random.RandomState)
    rng_state = rng.get_state() if is_legacy_rng else rng.bit_generator.state
    # `evaluate` may record an env that was built without a render mode. Most envs read it only in `render`.
    overrides_mode = base_env.render_mode is None and "rgb_array" in base_env.metadata.get("render_modes", ())
    try:
        if overrides_mode:
            base_env.render_mode = "rgb_array"
        return render_frame(env)
    finally:
        if overrides_mode:
            base_env.render_mode = None
        if is_legacy_rng:
            rng.set_state(rng_state)
        else:
            rng.bit_generator.state = rng_state
