"""Seeds, resets and time limits for the original Procgen, whose gym interface has none of them."""

from __future__ import annotations

import sys
from typing import Any

import numpy as np

TRUNCATED_KEY = "TimeLimit.truncated"
"""The info key with which gym's old API marks a truncation."""
_END_EPISODE_ACTION = -1
_SEED_MODULUS = 2**31
_DEFAULT_STEP_LIMIT = 1000
_STEP_LIMITS = {"bigfish": 6000, "bossfight": 4000, "plunder": 4000, "leaper": 500, "maze": 500}
"""Compiled into the engine, which reports them nowhere."""
_CONSTRUCTOR_OPTIONS = (
    "env_name",
    "num_levels",
    "start_level",
    "use_sequential_levels",
    "debug_mode",
    "resource_root",
    "num_threads",
)


class ProcgenWrapper:
    """A gym3 wrapper, placed directly around the engine so that it counts every step."""

    def __init__(self, engine: Any) -> None:
        self.env = engine
        self.level_step_limit = _STEP_LIMITS.get(engine.options["env_name"], _DEFAULT_STEP_LIMIT)
        self.episode_step_limit = None if engine.options["use_sequential_levels"] else self.level_step_limit
        self._level_steps = 0
        self._is_truncated = False

    def __getattr__(self, name: str) -> Any:
        return getattr(self.env, name)

    def act(self, action: np.ndarray) -> None:
        """Step the engine, and record whether its time limit ended the episode."""
        self.env.act(action)
        self._level_steps += 1
        is_done = self.env.observe()[2][0]
        is_level_complete = False
        if is_done or self.episode_step_limit is None:
            is_level_complete = self.env.get_info()[0]["prev_level_complete"]
        self._is_truncated = self._level_steps >= self.level_step_limit and not is_level_complete
        if is_done or is_level_complete:
            self._level_steps = 0

    def get_info(self) -> list[dict[str, Any]]:
        """Return the engine's infos, with gym's truncation key."""
        infos = self.env.get_info()
        return [{**infos[0], TRUNCATED_KEY: True}] if self._is_truncated else infos

    def start_episode(self, seed: int | None) -> None:
        """Bring the engine to the first frame of an episode. `seed` restarts its sequence of levels."""
        if seed is not None:
            self._replace_engine(seed)
        while not self.env.observe()[2][0]:  # With sequential levels, completing one cancels the end of the episode.
            self.env.act(np.array([_END_EPISODE_ACTION]))
        self._level_steps = 0
        self._is_truncated = False

    def _replace_engine(self, seed: int) -> None:
        """Construct the engine again, since only its constructor takes a seed."""
        options = self.env.options
        engine = object.__new__(type(self.env))
        sys.modules["procgen.env"].BaseProcgenEnv.__init__(
            engine,
            num=1,
            options=dict(options),
            rand_seed=seed % _SEED_MODULUS,
            render_mode="rgb_array" if options["render_human"] else None,
            **{name: options[name] for name in _CONSTRUCTOR_OPTIONS},
        )
        self.env.close()  # Only now, or the library would be unloaded along with its assets.
        self.env = engine


def wrap_procgen_engine(env: Any) -> ProcgenWrapper | None:
    """Insert and return a `ProcgenWrapper`, if `env` is gym3's gym interface to a Procgen engine."""
    module = sys.modules.get("procgen.env")
    if module is None:
        return None
    while hasattr(env, "env"):
        if isinstance(env.env, module.BaseProcgenEnv):
            env.env = ProcgenWrapper(env.env)
            return env.env
        env = env.env
    return None
