"""Rejects the steps and resets of only some envs that a simulator does not support, before any env changes."""

import numpy as np

from envfactory.core.capabilities import require_capability
from envfactory.run import Run
from envfactory.vector.arguments import ResetArguments


class PartialCallChecker:
    """Checks the calls of the vector env that has `ranks`."""

    def __init__(self, run: Run, ranks: range) -> None:
        self._groups = []
        """The env ID bounds, name and traits of the groups that lack one of these capabilities."""
        for group_ranks, simulator in run.slice_groups(ranks):
            traits = simulator.traits()
            if not (traits.supports_partial_step and traits.supports_partial_reset and traits.supports_seed_list):
                bounds = (group_ranks.start - ranks.start, group_ranks.stop - ranks.start)
                self._groups.append((bounds, simulator.options.env_id, traits))

    def check_step(self, env_ids: np.ndarray) -> None:
        """Raise `ValueError` if the ascending `env_ids` select a part of a group that can only step as a whole."""
        for bounds, name, traits in self._groups:
            start, stop = env_ids.searchsorted(bounds)
            if 0 < stop - start < bounds[1] - bounds[0]:
                require_capability("partial_step", name, traits, "a subset in env_ids")

    def check_reset(self, arguments: ResetArguments) -> None:
        """Raise `ValueError` if a group supports no mask, options per env or seeds per env, and gets them."""
        for bounds, name, traits in self._groups:
            start, stop = arguments.env_ids.searchsorted(bounds)
            env_count = bounds[1] - bounds[0]
            if 0 < stop - start < env_count:
                require_capability("partial_reset", name, traits, "reset_mask")
            if env_count > 1 and isinstance(arguments.options, list) and any(arguments.options[start:stop]):
                require_capability("partial_reset", name, traits, "a list of reset options")
            seeds = [seed for seed in (arguments.seeds or [])[start:stop] if seed is not None]
            if seeds and seeds != list(range(seeds[0], seeds[0] + len(seeds))):
                require_capability("seed_list", name, traits, "a list of seeds")
