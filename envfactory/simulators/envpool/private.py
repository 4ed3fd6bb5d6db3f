"""Every use of envpool beyond its public interface. Its Python layer would add 10% to a cheap step."""

import importlib
from typing import Any, NamedTuple

import numpy as np

from envfactory.simulators.mujoco import gl
from envfactory.utils import system

gl.load_egl()
# Unless these are set, the import selects a non-interactive matplotlib backend and leaves a directory in /tmp.
with system.set_environ_defaults(MPLBACKEND="", MPLCONFIGDIR=""):
    import envpool

State = list[np.ndarray]
"""The result of a reset or a step: an array for each of the pool's `keys`, with a row for each requested env."""


class Registration(NamedTuple):
    family: str
    """Such as "atari" or "mujoco.gym"."""
    env_class: str
    """Such as "CartPole" or "GymAnt"."""


def get_registration(task: str) -> Registration:
    module, spec_class, _ = envpool.registration.registry.specs[task]
    return Registration(module.removeprefix("envpool."), spec_class.removesuffix("EnvSpec"))


def get_default_settings(task: str) -> dict[str, Any]:
    """Return the task's default config. `make_spec` would fail for a task that requires a user's file."""
    module, spec_class, registered = envpool.registration.registry.specs[task]
    return getattr(importlib.import_module(module), spec_class).gen_config(**registered)._asdict()


class NativePool:
    """The C++ side of a pool. It validates neither env IDs nor actions, and crashes on invalid ones."""

    core_reservation: object = None
    """Keeps the cores of pinned threads reserved while the pool exists."""

    def __init__(self, pool: Any) -> None:
        self.public = pool
        self.keys: list[str] = pool._state_keys
        self._send = pool._send
        self._recv = pool._recv

    def reset(self, env_ids: np.ndarray) -> State:
        self.public._reset(env_ids)
        return self._recv()

    def send(self, env_ids: np.ndarray, actions: np.ndarray) -> None:
        """Start a step on the pool's threads. An env that was done is reset instead of stepped."""
        self._send([env_ids, env_ids, actions])

    def recv(self) -> State:
        return self._recv()

    def get_observations(self, state: State) -> Any:
        """Extract the observations from `state`. Each family has a different layout for a Dict observation."""
        return self.public._to(state, True, True)[0]

    def render(self, env_ids: np.ndarray, size: tuple[int, int], camera_id: int) -> np.ndarray:
        return self.public._render(env_ids, size[1], size[0], camera_id)


class PythonRenderedPool(NativePool):
    """A Jumanji pool, which renders in Python from the episode's history. Recording it is slow, so it is optional."""

    def __init__(self, pool: Any, record_all_episodes: bool) -> None:
        super().__init__(pool)
        self._record_all_episodes = record_all_episodes
        self._is_recording = np.zeros(len(pool), bool)

    def reset(self, env_ids: np.ndarray) -> State:
        state = super().reset(env_ids)
        self._latest_reset = env_ids, state
        self._is_recording[env_ids] = self._record_all_episodes
        self._record_state(env_ids, state, None)
        return state

    def record_episode(self, env_id: int) -> None:
        """Make an env renderable until its next reset. The pool's latest call must have been that env's reset."""
        if not self._is_recording[env_id]:
            self._is_recording[env_id] = True
            self._record_state(*self._latest_reset, None)

    def send(self, env_ids: np.ndarray, actions: np.ndarray) -> None:
        super().send(env_ids, actions)
        self._latest_step = env_ids, actions

    def recv(self) -> State:
        state = super().recv()
        env_ids, actions = self._latest_step
        self._record_state(env_ids, state, actions)
        return state

    def _record_state(self, env_ids: np.ndarray, state: State, actions: np.ndarray | None) -> None:
        mask = self._is_recording[env_ids]
        if mask.any():
            is_reset = actions is None
            results = self.public._to([array[mask] for array in state], is_reset, True)
            record = envpool.jumanji.jumanji_render._cache_gymnasium_output
            record(self.public, results, is_reset, None if actions is None else actions[mask])

    def render(self, env_ids: np.ndarray, size: tuple[int, int], camera_id: int) -> np.ndarray:
        return self.public.render(env_ids)
