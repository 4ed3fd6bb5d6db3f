"""Logs one warning if the workers' communication overhead outweighs their parallelism."""

import logging

import numpy as np

logger = logging.getLogger("envfactory")

TIMED_STEPS = range(200, 2200)
MIN_REPORTED_SPEEDUP = 2


class InlineBackendAdvisor:
    """Compares the wall-clock time of the steps in `TIMED_STEPS` with the time that the envs spent stepping."""

    def __init__(self, env_id: str) -> None:
        self._env_id = env_id
        self._step_count = 0
        self._elapsed_seconds = 0.0
        self._initial_busy_seconds = 0.0

    def record_step(self, step_seconds: float, busy_seconds: np.ndarray) -> bool:
        """Record a step's duration and `StepBuffers.busy_seconds`. Return whether more steps are needed."""
        self._step_count += 1
        self._elapsed_seconds += step_seconds
        if self._step_count == TIMED_STEPS.start:
            self._elapsed_seconds = 0.0
            self._initial_busy_seconds = busy_seconds.sum()
        if self._step_count < TIMED_STEPS.stop:
            return True
        speedup = self._elapsed_seconds / (busy_seconds.sum() - self._initial_busy_seconds)
        if speedup >= MIN_REPORTED_SPEEDUP:
            message = "%s steps so fast that backend='inline' would be at least %.1f times as fast as its workers."
            logger.warning(message, self._env_id, speedup)
        return False
