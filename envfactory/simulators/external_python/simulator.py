"""The simulator for `python=`. Only the external interpreter knows which env IDs and settings exist."""

import os
import sys
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, Self

from envfactory.config.options import Options
from envfactory.core.batch import Batch
from envfactory.core.errors import OptionError
from envfactory.core.traits import Traits
from envfactory.ipc.interpreter import find_interpreter
from envfactory.simulator import Simulator
from envfactory.simulators.external_python.batch import ExternalPythonBatch


class ExternalPython(Simulator):
    """Builds gym or Gymnasium envs in the interpreter that `options.python` names."""

    name = "Gym"

    def __init__(self, scenario: str, options: Options) -> None:
        super().__init__(scenario, options)
        assert options.python is not None
        self._python = find_interpreter(options.python)
        self._import_paths = _get_user_import_paths()

    def resolve_scenario(self, scenario: str) -> str:
        return scenario

    def resolve_settings(self, overrides: dict[str, Any]) -> dict[str, Any]:
        for name in ("render_mode", "max_episode_steps"):
            if name in overrides:
                raise OptionError(f"Pass {name} as an argument of its own, not in env_specific_kwargs.")
        return overrides

    def traits(self) -> Traits:
        return Traits(
            has_own_threads=True,
            has_python_envs=False,
            route=f"one env per rank, in {self._python}",
            per_env_id="an ID without python= (or, for wrappers, an ID 'module:function')",
            steps_in_background=True,
            repeats_natively=True,
            mixes_settings=True,
        )

    def make_single_envs(
        self, get_simulator: Callable[[int], Self], ranks: range, seeds: Sequence[int], threads: int
    ) -> Batch:
        settings = [get_simulator(rank).kwargs for rank in ranks]
        return ExternalPythonBatch(
            self._python, self._import_paths, self.scenario, self.options, settings, ranks, seeds, threads
        )


def _get_user_import_paths() -> list[str]:
    """Return the script's directory, unless it is part of this Python installation, and the working directory."""
    script_directory = Path(sys.path[0])
    if script_directory.is_relative_to(sys.prefix) or script_directory.is_relative_to(sys.base_prefix):
        return [os.getcwd()]
    return [os.path.abspath(script_directory), os.getcwd()]
