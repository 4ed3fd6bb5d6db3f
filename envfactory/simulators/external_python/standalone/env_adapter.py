"""Adapts one env with any version of gym's API to Gymnasium's API."""

from __future__ import annotations

import contextlib
import copy
import functools
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from .errors import OptionError
from .gl_contexts import activate_mujoco_viewer
from .introspection import VAR_KEYWORD, get_parameter_names, get_render_modes, list_layers
from .procgen import TRUNCATED_KEY, wrap_procgen_engine
from .spaces import describe_space
from .time_limits import list_time_limits, remove_time_limits, set_spec_step_limit


class EnvAdapter:
    """Detects an env's API from its method signatures, since many envs use an older API than their version of gym.

    `first_seed` seeds the first reset if that gets no seed, unless the env is Procgen and `has_rand_seed` is set.
    `step_limit`, if set, replaces the env's time limits.
    """

    def __init__(self, env: Any, first_seed: int, step_limit: int | None = None, has_rand_seed: bool = False) -> None:
        if not all(hasattr(env, name) for name in ("reset", "step", "observation_space", "action_space")):
            raise OptionError(f"{env!r} is not an env: it needs reset, step, observation_space and action_space.")
        if step_limit:
            env = remove_time_limits(env)
            set_spec_step_limit(env, step_limit)
        self._env = env
        self._layers = list_layers(env)
        self._procgen = wrap_procgen_engine(self._layers[-1])
        self._first_seed = None if self._procgen and has_rand_seed else first_seed
        self._reset_parameters = {name for name in ("seed", "options") if self._is_reset_parameter(name)}
        self._layers_with_seed_method = [layer for layer in reversed(self._layers) if _needs_seed_call(layer)]
        time_limits = list_time_limits(env)
        if self._procgen:
            engine_limit = self._procgen.episode_step_limit
            time_limits.append(engine_limit)
            if step_limit and engine_limit and step_limit > engine_limit:
                raise OptionError(
                    f"Procgen ends this task's episodes after {engine_limit} steps, and that limit cannot be raised. "
                    f"max_episode_steps, times any action repeat, must be at most {engine_limit}, not {step_limit}."
                )
        metadata = getattr(env, "metadata", None) or {}
        self.properties: dict[str, Any] = {
            "observation_space": describe_space(env.observation_space),
            "action_space": describe_space(env.action_space),
            "can_render": "rgb_array" in get_render_modes(env) or getattr(env, "render_mode", None) == "rgb_array",
            "fps": metadata.get("render_fps") or metadata.get("video.frames_per_second"),
            "time_limit": min(filter(None, time_limits), default=None),
        }

    def _is_reset_parameter(self, name: str) -> bool:
        """Return whether every layer's `reset` accepts `name`, and a class of the base env declares it."""
        for layer in self._layers:
            parameters = get_parameter_names(layer.reset)
            if name not in parameters and VAR_KEYWORD not in parameters:
                return False
        return any(name in get_parameter_names(vars(cls).get("reset")) for cls in type(self._layers[-1]).__mro__)

    def reset(self, seed: int | None, options: dict[str, Any] | None) -> tuple[Any, Any]:
        """Seed and reset the env, and return the observation and the info."""
        arguments: dict[str, Any] = {}
        if seed is None:
            seed = self._first_seed
        if options:
            if "options" not in self._reset_parameters:
                raise ValueError(f"reset() of {self._env} takes no options, as in gym's old API.")
            arguments["options"] = options
        self._first_seed = None
        if self._procgen:
            self._procgen.start_episode(seed)
        if "seed" in self._reset_parameters:
            arguments["seed"] = seed
        if seed is not None:
            self._call_seed_methods(seed)
        result = self._env.reset(**arguments)
        return result if self._has_info(result) else (result, {})

    def _call_seed_methods(self, seed: int) -> None:
        """Seed the layers that do not get `seed` through `reset`."""
        if "seed" in self._reset_parameters:
            for layer in self._layers_with_seed_method:
                with contextlib.suppress(AttributeError):  # It may forward the call to an env without `seed`.
                    layer.seed(seed)
        elif get_parameter_names(getattr(self._layers[-1], "seed", None)):  # Procgen's `seed` has no parameters.
            self._env.seed(seed)

    def _has_info(self, result: Any) -> bool:
        """Return whether `result` is (observation, info), and not an observation of a Tuple space that resembles it."""
        if not (isinstance(result, tuple) and len(result) == 2 and isinstance(result[1], Mapping)):
            return False
        class_name, subspaces = self.properties["observation_space"]
        if class_name != "Tuple" or len(subspaces) != 2:
            return True
        second_class_name, second_subspaces = subspaces[1]
        return second_class_name != "Dict" or set(second_subspaces) != set(result[1])

    def make_step_fn(self, repeat: int) -> Callable[[Any], Any]:
        """Return a `step` that applies its action `repeat` times, or until the episode ends."""

        def repeat_step(action: Any) -> tuple[Any, ...]:
            total_reward = 0.0
            copy_action = np.ndarray.copy if type(action) is np.ndarray else _copy_action
            for _ in range(repeat):
                result = self._env.step(copy_action(action))  # An env may change its action in place.
                if len(result) != 5:
                    result = convert_step_result(result)
                obs, reward, terminated, truncated, info = result
                total_reward += convert_reward(reward)
                if terminated or truncated:
                    break
            return obs, total_reward, terminated, truncated, info

        return repeat_step if repeat > 1 else self._env.step

    def render(self, preserve_rng: bool) -> np.ndarray:
        """Return a frame. `preserve_rng` restores `np_random` afterwards, so that videos do not change the rollout."""
        base_env = self._layers[-1]
        activate_mujoco_viewer(base_env)
        parameters = get_parameter_names(base_env.render)
        rng = getattr(base_env, "np_random", None) if preserve_rng else None
        with contextlib.ExitStack() as stack:
            # `evaluate` may record an env that was built without a render mode. Most envs read it only in `render`.
            if getattr(base_env, "render_mode", "") is None and "mode" not in parameters:
                base_env.render_mode = "rgb_array" if self.properties["can_render"] else None
                stack.callback(setattr, base_env, "render_mode", None)
            if isinstance(rng, np.random.RandomState):
                stack.callback(rng.set_state, rng.get_state())
            elif isinstance(rng, np.random.Generator):
                stack.callback(setattr, rng.bit_generator, "state", rng.bit_generator.state)
            render_mode = getattr(self._env, "render_mode", None)
            takes_mode = "mode" in parameters or (VAR_KEYWORD in parameters and not render_mode)
            frame = self._env.render(mode="rgb_array") if takes_mode else self._env.render()
        if frame is None:
            raise OptionError(f"render() of {self._env} returned no image. The env must support the mode 'rgb_array'.")
        return np.array(frame)

    def resolve_attribute(self, dotted_name: str) -> tuple[Any, str]:
        """Return the owner of the last component of `dotted_name`, and that component. Outer wrappers come first."""
        names = dotted_name.split(".")
        # `hasattr` would match every layer, since gym's old wrappers forward attribute access.
        root = next((layer for layer in self._layers if names[0] in dir(layer)), self._layers[-1])
        return functools.reduce(getattr, names[:-1], root), names[-1]

    def close(self) -> None:
        if hasattr(self._env, "close"):
            self._env.close()


def convert_step_result(result: Any) -> tuple[Any, ...]:
    """Convert gym's (obs, reward, done, info) to Gymnasium's (obs, reward, terminated, truncated, info)."""
    if len(result) != 4:
        raise ValueError(f"step() must return four values, as in gym, or five, as in Gymnasium, not {len(result)}.")
    obs, reward, done, info = result
    if not (done and info and TRUNCATED_KEY in info):
        return obs, reward, done, False, info or {}
    info_copy = dict(info)
    truncated = info.pop(TRUNCATED_KEY)  # If the env reuses its dict, the key would remain in all later episodes.
    return obs, reward, not truncated, truncated, info_copy


def convert_reward(reward: Any) -> float:
    """Return a scalar or a one-element array as a float."""
    array = np.asarray(reward)
    if array.size != 1 or array.dtype.kind not in "biuf":
        raise ValueError(f"The reward must be one real number, not {reward!r}.")
    return float(array.item())


def _needs_seed_call(layer: Any) -> bool:
    """Return whether `layer` overrides `seed`, and its `reset` can only drop a seed or forward it."""
    seed_module = getattr(getattr(type(layer), "seed", None), "__module__", "gym.core")
    if seed_module == "gym.core" or not get_parameter_names(layer.seed):
        return False
    return "seed" not in get_parameter_names(layer.reset)


def _copy_action(action: Any) -> Any:
    return action if isinstance(action, np.number) else copy.deepcopy(action)
