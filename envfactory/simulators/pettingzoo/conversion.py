"""Converts a PettingZoo env to a Python env with an agent axis. It imports PettingZoo only for such an env."""

import sys
from typing import Any

from envfactory.config.options import Options
from envfactory.simulators.pettingzoo.env import PettingZooEnv
from envfactory.simulators.pettingzoo.parallel import SimultaneousEnv
from envfactory.simulators.pettingzoo.turn_based import TurnBasedEnv


def is_pettingzoo_env(env: Any) -> bool:
    """Return whether `env` is a `ParallelEnv` or an `AECEnv`."""
    pettingzoo = sys.modules.get("pettingzoo")
    return pettingzoo is not None and isinstance(env, pettingzoo.ParallelEnv | pettingzoo.AECEnv)


def convert_pettingzoo_env(env: Any, options: Options) -> PettingZooEnv:
    """Return the adapter of `env`. `options.max_episode_steps` replaces the env's `max_cycles`."""
    from pettingzoo import AECEnv

    from envfactory.simulators.pettingzoo.mpe import accelerate_mpe_env

    step_limit = options.max_episode_steps * options.repeat if options.max_episode_steps else None
    if isinstance(env, AECEnv):
        return TurnBasedEnv(env, step_limit)
    return SimultaneousEnv(accelerate_mpe_env(env), step_limit, options.repeat)
