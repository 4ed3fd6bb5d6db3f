"""`info["is_first"]`, which marks the first observations of episodes in next-step mode."""

from typing import Any

import numpy as np

from envfactory.core.transition import Transition

IS_FIRST_KEY = "is_first"
_MASK_KEY = "_is_first"
_STATE_KEY = "is_first"


class FirstStepMarker:
    """Adds `is_first` to the infos, and keeps each env's latest value for saved states."""

    def __init__(self, env_count: int) -> None:
        self._all_false = np.zeros(env_count, bool)
        self._all_true = np.ones(env_count, bool)
        self._is_first = self._all_false
        """Never modified in place, so that a step without a reset only assigns `_all_false`."""

    def mark_step(self, env_ids: np.ndarray | None, transition: Transition, info: dict[str, Any]) -> None:
        """Mark the rows of `transition` that were reset instead of stepped."""
        if transition.stepped is not None:
            is_first = ~(transition.stepped | transition.truncated)  # After a crash, an env is truncated with no step.
        elif env_ids is None:
            is_first = self._all_false
        else:
            is_first = self._all_false[: len(env_ids)]
        info[IS_FIRST_KEY] = is_first.copy()
        if env_ids is None:
            info[_MASK_KEY] = self._all_true.copy()
            self._is_first = is_first
        else:
            info[_MASK_KEY] = np.ones(len(env_ids), bool)
            self._set_values(env_ids, is_first)

    def mark_reset(self, env_ids: np.ndarray, info: dict[str, Any]) -> None:
        """Mark `env_ids` in the info of a reset. As for its other entries, the mask excludes the other envs."""
        is_reset = self._all_false.copy()
        is_reset[env_ids] = True
        info[IS_FIRST_KEY] = is_reset
        info[_MASK_KEY] = is_reset.copy()
        self._set_values(env_ids, True)

    def mark_restore(self, info: dict[str, Any]) -> None:
        """Put each env's latest value into the info of `restore`."""
        info[IS_FIRST_KEY] = self._is_first.copy()

    def get_state(self, env_id: int) -> dict[str, Any]:
        return {_STATE_KEY: self._is_first.item(env_id)}

    def set_state(self, env_ids: np.ndarray, state: dict[str, Any], has_no_steps: bool) -> None:
        """Load a result of `get_state`. `has_no_steps` is the value for a state that lacks the entry."""
        self._set_values(env_ids, state.get(_STATE_KEY, has_no_steps))

    def _set_values(self, env_ids: np.ndarray, values: np.ndarray | bool) -> None:
        self._is_first = self._is_first.copy()
        self._is_first[env_ids] = values
