"""The object that each process of an external interpreter serves. `InterpreterPool` calls its methods by name."""

from __future__ import annotations

import contextlib
import copy
import functools
import gc
import mmap
import os
import sys
from collections.abc import Callable
from typing import Any

import numpy as np

from ....utils.standalone.global_rngs import GlobalRngs
from .buffers import map_buffers, select_rows, write_rows
from .env_adapter import EnvAdapter, convert_reward, convert_step_result
from .env_loader import EnvLoader
from .errors import OptionError
from .gl_contexts import GlContexts
from .introspection import list_layers


class EnvServer:
    """Hosts several envs, which `rows` index. Results go to shared buffers, and replies hold only the remainder."""

    def __init__(self) -> None:
        self._envs: list[EnvAdapter] = []
        self._current_row: int | None = None
        self._gl_contexts = GlContexts()

    def check(self) -> str:
        """Describe this interpreter for `envfactory check`."""
        loader = EnvLoader("")
        versions = ", ".join(f"{module.__name__} {module.__version__}" for module in [np, *loader.libraries])
        return f"Python {sys.version.split()[0]}, {versions}: {len(loader.list_registered_ids())} IDs"

    def list_env_names(self, import_paths: list[str], module_name: str, env_name: str) -> list[str]:
        """Import `module_name`, if set. Return the registered IDs, preceded by `env_name` if the module defines it."""
        sys.path[:0] = import_paths
        self._loader = EnvLoader(module_name)
        function_names = [env_name] if self._loader.has_function(env_name) else []
        return function_names + self._loader.list_registered_ids()

    def build_envs(
        self,
        env_name: str,
        settings: list[dict[str, Any]],
        needs_frames: list[bool],
        seeds: list[int],
        step_limit: int | None,
    ) -> list[dict[str, Any]]:
        """Construct one env per entry of the lists, and return the `EnvAdapter.properties` of each."""
        self._env_name = env_name
        self._rngs = GlobalRngs(seeds)
        base_env_ids = set()
        for row, seed in enumerate(seeds):
            arguments = (env_name, copy.deepcopy(settings[row]), needs_frames[row])
            env = self._call_in_env("construct", row, self._loader.make_env, *arguments)
            self._rngs.scan(env)
            self._envs.append(EnvAdapter(env, seed, step_limit, has_rand_seed="rand_seed" in settings[row]))
            base_env_id = id(list_layers(env)[-1])
            if base_env_id in base_env_ids:
                raise OptionError(f"{env_name} returned the same env twice. It must construct a new env on each call.")
            base_env_ids.add(base_env_id)
        return [env.properties for env in self._envs]

    def measure_frame_size(self, settings: dict[str, Any], seed: int, options: dict[str, Any] | None) -> Any:
        """Return the height and width of a frame. gym renders only after a reset, so a temporary env is used."""

        def render_first_frame() -> np.ndarray:
            env = self._loader.make_env(self._env_name, settings, needs_frames=True)
            with contextlib.closing(EnvAdapter(env, seed)) as probe_env:
                try:
                    probe_env.reset(None, options)
                except Exception as error:
                    if options:
                        raise
                    raise OptionError(
                        f"The rgb sensor measures its frame size on a temporary env, whose reset() raised {error!r}. "
                        "If the env needs options to reset, pass reset_options."
                    ) from error
                return probe_env.render(preserve_rng=False)

        self._current_row = 0
        frame = self._gl_contexts.call("probe", self._rngs.call_and_discard, 0, render_first_frame)
        gc.collect()  # Later, the renderer's destructor would delete textures in another env's context.
        return frame.shape[:2]

    def attach_buffers(self, descriptor: int, layout: dict[str, Any], first_row: int, repeat: int) -> None:
        """Map this process's rows of the buffers, which start at `first_row`, and set the action repeat."""
        batch_buffers = map_buffers(mmap.mmap(descriptor, 0), layout)
        self._buffers = select_rows(batch_buffers, slice(first_row, first_row + len(self._envs)))
        self._step_fns = [env.make_step_fn(repeat) for env in self._envs]
        self._step_fns_in_gl_context = [
            functools.partial(self._gl_contexts.call, row, step_fn) for row, step_fn in enumerate(self._step_fns)
        ]
        os.close(descriptor)

    def reset(self, rows: list[int], seeds: list[int | None], options: dict[str, Any] | None) -> Any:
        """Reset the envs of `rows`, and return the reply that `_write_results` describes."""
        observations = []
        infos = []
        for index, row in enumerate(rows):
            seed = seeds[index]
            if seed is not None:
                self._rngs.seed(row, seed)
            env_options = copy.deepcopy(options) if options else None
            obs, info = self._call_in_env("reset", row, self._envs[row].reset, seed, env_options)
            observations.append(obs)
            infos.append(info)
        return self._write_results(rows, observations, infos)

    def step(self, rows: list[int], actions: Any) -> Any:
        """Step the envs of `rows`. `actions` has one action per row, or is the key of the buffer that has them."""
        buffers = self._buffers
        rewards = buffers["reward"]
        terminated = buffers["terminated"]
        truncated = buffers["truncated"]
        if isinstance(actions, str):
            actions = buffers["actions"][actions].copy()  # An env may keep a reference to its action.
        is_array = isinstance(actions, np.ndarray)
        # The iterator switches the global random generators to each row's before it yields that row.
        iterator = None if "step" in self._rngs.direct_operations else self._rngs.iterate("step", rows, rows)
        step_fns: Any = self._step_fns
        if iterator or self._gl_contexts.egl is not None:
            step_fns = self._step_fns_in_gl_context
        observations = []
        infos = []
        try:
            for index, row in enumerate(iterator or rows):
                self._current_row = row
                result = step_fns[row](actions[index] if is_array else select_rows(actions, index))
                if len(result) != 5:
                    result = convert_step_result(result)
                obs, reward, terminated[row], truncated[row], info = result
                rewards[row] = reward if isinstance(reward, (float, int, np.floating)) else convert_reward(reward)
                observations.append(obs)
                infos.append(info)
        finally:
            if iterator:
                iterator.close()
        return self._write_results(rows, observations, infos)

    def _write_results(self, rows: list[int], observations: list[Any], infos: list[Any]) -> Any:
        """Write the observations to their buffer, and return the reply.

        The reply is (observations, infos) if the observations do not match the buffer, in which case the receiver
        converts them or reports the error. Otherwise it is (None, infos), or None if all infos are empty.
        """
        try:
            write_rows(self._buffers["obs"], slice(None) if len(rows) == len(self._envs) else rows, observations)
        except (ValueError, TypeError, LookupError):
            return observations, infos
        return (None, infos) if any(infos) else None

    def render(self, rows: list[int], preserve_rngs: bool, gl_backend: str | None) -> list[np.ndarray]:
        """Return one frame per row. With `preserve_rngs`, rendering does not advance any random generator."""
        self.set_default_gl_backend(gl_backend)
        frames = []
        for row in rows:
            render_frame = functools.partial(self._select_env(row).render, preserve_rngs)
            if preserve_rngs:
                frames.append(self._gl_contexts.call(row, self._rngs.call_and_discard, row, render_frame))
            else:
                frames.append(self._call_in_env("render", row, render_frame))
        return frames

    def set_default_gl_backend(self, gl_backend: str | None) -> None:
        """Set `MUJOCO_GL`, unless the user has. An empty value, which Gymnasium rejects, counts as unset."""
        if not os.environ.get("MUJOCO_GL"):
            os.environ.pop("MUJOCO_GL", None)
            if gl_backend:
                os.environ["MUJOCO_GL"] = gl_backend

    def call(self, row: int, name: str, arguments: Any) -> Any:
        """Return the attribute `name` or, if it is callable and `arguments` is (args, kwargs), its result."""
        value = getattr(*self._select_env(row).resolve_attribute(name))
        if arguments is None or not callable(value):
            return value
        args, kwargs = arguments
        return self._call_in_env(f"call {name}", row, lambda: value(*args, **kwargs))

    def set_attr(self, row: int, name: str, value: Any) -> None:
        """Set the attribute `name`. An array attribute that cannot be assigned is overwritten in place."""
        owner, attribute = self._select_env(row).resolve_attribute(name)
        if "." in name:
            getattr(owner, attribute)  # Raises if it does not exist, since the env would never read a new attribute.
        try:
            self._call_in_env(f"set {name}", row, setattr, owner, attribute, value)
        except AttributeError:
            current_value = getattr(owner, attribute)
            if not isinstance(current_value, np.ndarray):
                raise
            current_value[...] = value

    def get_attributes(self, rows: list[int], name: str) -> list[Any]:
        """Return the attribute `name` of each env of `rows`."""
        return [self.call(row, name, None) for row in rows]

    def list_attribute_names(self, row: int, owner_name: str) -> list[str]:
        """Return the public attribute names of the object `owner_name`, or of the base env if that is empty."""
        try:
            owner = self.call(row, owner_name or "unwrapped", None)
        except AttributeError:
            return []
        return [name for name in dir(owner) if not name.startswith("_")]

    def update_model_constants(self, row: int, model_name: str) -> None:
        """Run `mj_setConst` if the attribute `model_name` is an `MjModel`."""
        mujoco = sys.modules.get("mujoco")
        model = self.call(row, model_name, None)
        model = getattr(model, "ptr", model)  # dm_control wraps the struct.
        if mujoco and isinstance(model, mujoco.MjModel):
            mujoco.mj_setConst(model, mujoco.MjData(model))

    def get_attribute_ids(self, name: str) -> dict[int, int]:
        """Return the `id` of the attribute `name` by row, for the envs that have it."""
        values = {}  # Keeps every value alive, so that no id is reused.
        for row, env in enumerate(self._envs):
            with contextlib.suppress(AttributeError):
                values[row] = getattr(*env.resolve_attribute(name))
        return {row: id(value) for row, value in values.items()}

    def get_current_row(self) -> int | None:
        """Return the row of the most recently used env, which after an exception is the env that raised it."""
        return self._current_row

    def close(self) -> None:
        with contextlib.ExitStack() as stack:  # Closes every env, even if one raises.
            for row, env in enumerate(self._envs):
                stack.callback(self._gl_contexts.call, row, env.close)

    def _call_in_env(self, operation: str, row: int, function: Callable[..., Any], *args: Any) -> Any:
        """Return `function(*args)`, called with the global random generators and the GL context of one env."""
        self._current_row = row
        return self._gl_contexts.call(row, self._rngs.call, operation, row, function, *args)

    def _select_env(self, row: int) -> EnvAdapter:
        self._current_row = row
        return self._envs[row]
