"""The base class of the batched versions of Gymnasium's envs."""

import inspect
from collections.abc import Mapping
from typing import Any

import numpy as np

from envfactory.simulators.fallback.mirrored_task import MirroredTask
from envfactory.simulators.gymnasium import private
from envfactory.tasks.rngs import GymnasiumRngs


class GymnasiumTask(MirroredTask):
    """A subclass annotates each keyword argument of the env that it supports, and gets the value as an attribute."""

    mirrored_modules: tuple[str, ...] = ("gymnasium.core", "gymnasium.utils.seeding", "gymnasium.wrappers.common")
    """The modules that a Python env's results depend on, besides the one that defines its class."""

    @classmethod
    def get_supported_settings(cls) -> set[str]:
        return {name for base in cls.__mro__ for name in inspect.get_annotations(base)}

    def __init__(self, env: Any, settings: Mapping[str, Any], row_count: int, max_threads: int) -> None:
        super().__init__(env.unwrapped, settings, row_count, max_threads)
        for name in self.get_supported_settings() & settings.keys():
            setattr(self, name, settings[name])
        self.step_limit = private.get_time_limit(env)  # `env.spec` also reports the limit that the pipeline enforces.
        self.rngs = GymnasiumRngs(row_count)

    def copy_to_env(self, env: Any, row: int, step_count: int) -> None:
        rng_state = self.rngs.get_state(row)
        env.unwrapped.np_random = self.rngs.load_state(None, rng_state)
        private.set_progress(env, step_count, seed=rng_state[0])

    def copy_from_env(self, env: Any, row: int) -> int | None:
        rng_state = self.rngs.export_state(env.np_random)
        if not isinstance(env.np_random.bit_generator, np.random.PCG64) or rng_state[0] != env.np_random_seed:
            return None
        self.rngs.set_state(np.array([row]), rng_state)
        return private.get_elapsed_steps(env)
