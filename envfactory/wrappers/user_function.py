"""The base class of the wrappers that call a user's function on a whole batch."""

import warnings
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from gymnasium import Space

from envfactory.core.errors import RowError
from envfactory.utils import trees
from envfactory.utils.array_ops import concatenate_arrays
from envfactory.utils.held_state import snapshot_held_state
from envfactory.utils.standalone.global_rngs import GlobalRngs
from envfactory.utils.standalone.rng_scanner import RngReferenceScanner
from envfactory.utils.trees import Tree
from envfactory.wrappers.base import Wrapper

AUDITED_CALL_COUNT = 2
"""How many of the first calls are checked for draws from the global generators, and for state."""
ArgumentFactory = Callable[[slice], Any]
"""Returns a new argument for the user's function, for a slice of the rows of a step."""
_ALL_POSITIONS = slice(None)


class UserFunction(Wrapper):
    """Calls a function once per batch, or once per env if it draws from the global random generators.

    In that case each env has its own copy of those generators, so that its draws do not depend on the sharding.

    Args:
        observation_space: The space of one env's observation, which this wrapper does not change.
        function: The user's function.
        seeds: The seed of each env.
        is_sharded: Whether the run has other envs than those of this batch.
    """

    option_name: str
    """The argument of `vectorized`. It is also the key in saved states, and selects the random sequences."""

    def __init__(
        self, observation_space: Space, function: Callable[[Any], Any], seeds: Sequence[int], is_sharded: bool
    ) -> None:
        super().__init__(observation_space)
        self._function = function
        self._device: str | None = None
        self._is_sharded = is_sharded
        self._rngs = GlobalRngs(seeds, self.option_name.encode())
        self._rngs.scan(function)
        scanner = RngReferenceScanner(())
        scanner.scan(function)
        # Any use of PyTorch counts as a reference, but a learned reward should stay batched. Audits find its draws.
        self._is_called_per_env = bool(scanner.rng_names - {"torch"})
        self._remaining_audit_count = AUDITED_CALL_COUNT

    def move_to_device(self, device: str) -> None:
        self._device = device

    def check_result(self, result: Any, row_count: int) -> Tree:
        """Return a validated copy of the function's result for `row_count` envs."""
        raise NotImplementedError

    def call_function(self, rows: np.ndarray, make_argument: ArgumentFactory) -> Tree:
        """Return the function's validated result for `rows`."""
        if self._is_called_per_env:
            return self._call_per_env(rows, make_argument)
        if self._remaining_audit_count:
            return self._call_audited(rows, make_argument)
        return self.check_result(self._function(make_argument(_ALL_POSITIONS)), len(rows))

    def _call_audited(self, rows: np.ndarray, make_argument: ArgumentFactory) -> Tree:
        self._remaining_audit_count -= 1
        held_state = snapshot_held_state(self._function, len(rows))
        probe_rngs = GlobalRngs([0])
        result = probe_rngs.call("apply", 0, self._function, make_argument(_ALL_POSITIONS))
        if self._is_sharded:
            self._warn_if_state_changed(held_state, len(rows))
        if probe_rngs.get_state(0) is None:
            return self.check_result(result, len(rows))
        self._is_called_per_env = True
        return self._call_per_env(rows, make_argument)

    def _warn_if_state_changed(self, previous_state: dict[str, bytes], row_count: int) -> None:
        for name, snapshot in snapshot_held_state(self._function, row_count).items():
            if snapshot != previous_state.get(name):
                self._is_sharded = False  # One warning is enough.
                warnings.warn(
                    f"{self.option_name} changes {name} when it is called. Each call gets only some of the envs, so "
                    "the results depend on num_workers and are not saved in checkpoints. Draw random numbers from "
                    "np.random, which is separate for each env, and keep per-env state in the env or in `wrappers`.",
                    stacklevel=2,
                )
                return

    def _call_per_env(self, rows: np.ndarray, make_argument: ArgumentFactory) -> Tree:
        results: list[Tree] = []

        def call_for_row(row: int) -> None:
            position = len(results)
            try:
                results.append(self.check_result(self._function(make_argument(slice(position, position + 1))), 1))
            except Exception as error:
                raise RowError(row) from error

        self._rngs.map("step", rows.tolist(), call_for_row)
        return trees.map_leaves(lambda *leaves: concatenate_arrays(leaves, 0), *results)

    def before_reset(self, rows: np.ndarray, seeds: Sequence[int | None] | None) -> None:
        if seeds is None:
            return
        for row, seed in zip(rows.tolist(), seeds, strict=True):
            if seed is not None:
                self._rngs.seed(row, seed)

    def get_state(self, row: int) -> dict[str, Any]:
        return {self.option_name: self._rngs.get_state(row)}

    def set_state(self, rows: np.ndarray, state: dict[str, Any]) -> None:
        rng_state = state[self.option_name]
        if rng_state is None:
            return
        self._is_called_per_env |= bool(rng_state["states"])
        for row in rows.tolist():
            self._rngs.set_state(row, self._rngs.prepare_state(rng_state))
