"""Resets and steps in two halves: sending the arguments to the executor, and collecting the results later."""

import multiprocessing
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from gymnasium.vector import AutoresetMode

from envfactory.config.validation import check_int, check_number
from envfactory.core.transition import Transition
from envfactory.run import Run
from envfactory.utils import trees
from envfactory.utils.actions import ActionChecker
from envfactory.vector.arguments import (
    EnvIds,
    ResetArguments,
    check_env_ids,
    check_reset_arguments,
    check_reset_support,
)
from envfactory.vector.lifecycle import INTERRUPTED, NEW, READY, SENT, Lifecycle, NoAsyncCallError, State
from envfactory.vector.partial_calls import PartialCallChecker
from envfactory.vector.reserved_info_keys import rename_reserved_info_key
from envfactory.vector.results import ResetResult, ResultBuilder, StepResult


class Dispatcher:
    """Starts the resets and asynchronous steps of one vector env, and tracks the pending call.

    The vector env holds its lock during every method.

    Attributes:
        env_seeds: The most recent seed of each env.
    """

    def __init__(
        self, run: Run, ranks: range, lifecycle: Lifecycle, results: ResultBuilder, check_actions: ActionChecker
    ) -> None:
        self.env_seeds = [run.options.seed + rank for rank in ranks]
        self._run = run
        self._ranks = ranks
        self._env_count = len(ranks)
        self._lifecycle = lifecycle
        self._executor = lifecycle.executor
        self._recorder = lifecycle.recorder
        self._results = results
        self._check_actions = check_actions
        self._partial_calls = PartialCallChecker(run, ranks)
        self._is_autoreset_disabled = run.options.autoreset_mode is AutoresetMode.DISABLED
        self._video_ranks: Sequence[int] | None = None
        self._finish_pending_call: Callable[[], Any] | None = None
        self._state_after_pending_call = READY

    def send_actions(self, actions: Any, env_ids: EnvIds) -> tuple[int, np.ndarray | None]:
        """Validate the arguments and start a step.

        Returns:
            The number of envs, and `env_ids` as an array if it is not in ascending order, or else None.
        """
        sorted_ids = None if env_ids is None else check_env_ids(env_ids, self._env_count)
        sent_count = self._env_count if sorted_ids is None else len(sorted_ids)
        actions = self._check_actions(actions, sent_count)
        unsorted_ids = None
        if sorted_ids is not None and trees.any_true(sorted_ids[1:] < sorted_ids[:-1]):
            unsorted_ids = sorted_ids
            order = unsorted_ids.argsort()
            sorted_ids = unsorted_ids[order]
            actions = trees.take_rows(actions, order)
        if sent_count == self._env_count:
            sorted_ids = None  # The executor has a faster path for all envs.
        elif sorted_ids is not None:
            self._partial_calls.check_step(sorted_ids)

        if self._is_autoreset_disabled:
            self._results.check_not_ended(sorted_ids)
        self._executor.check_idle(sorted_ids)
        if self._results.agent_infos:
            self._results.agent_infos.check_legal_actions(sorted_ids, actions)
        if self._results.rollouts:
            self._results.rollouts.add_actions(sorted_ids, actions)
        if self._recorder:
            self.update_video_ranks(self._recorder.recording_ranks)
        self._lifecycle.run_operation(self._executor.send, sorted_ids, actions, next_state=SENT)
        return sent_count, unsorted_ids

    def finish_step(self, sent_count: int, unsorted_ids: np.ndarray | None) -> StepResult:
        """Wait for all envs of one `send_actions` call, whose return values are the arguments."""
        sorted_ids, transition = self._executor.recv(sent_count)
        if unsorted_ids is None:
            return self._results.build_step_result(sorted_ids, transition)
        transition.reorder_rows(unsorted_ids.argsort().argsort())
        return self._results.build_step_result(unsorted_ids, transition)

    def receive_first_ready(self, batch_size: int | None) -> StepResult:
        """Return the results of at least `batch_size` envs, with their IDs in `info["env_id"]`."""
        lifecycle = self._lifecycle
        lifecycle.require_state(READY, SENT, State.STEP)
        stepping_count = sum(map(len, self._executor.get_pending_ids()))
        if not stepping_count:
            raise NoAsyncCallError("recv() requires a preceding send().", "step")
        if batch_size is None:
            batch_size = min(self._run.options.batch_size or stepping_count, stepping_count)
        else:
            batch_size = check_int(f"With {stepping_count} envs stepping, batch_size", batch_size, 1, stepping_count)

        self._finish_pending_call = None
        env_ids, transition = lifecycle.run_operation(self._executor.recv, batch_size, next_state=INTERRUPTED)
        result = self._results.build_step_result(env_ids, transition)
        _, rewards, _, _, info = result
        if "env_id" in info:
            rename_reserved_info_key(info, "env_id")
        info["env_id"] = np.arange(self._env_count) if env_ids is None else env_ids.copy()
        info["_env_id"] = np.ones(len(rewards), bool)
        lifecycle.state = SENT if len(rewards) < stepping_count else READY
        return result

    def update_video_ranks(self, ranks: Sequence[int]) -> None:
        """Send the ranks that the video budget allows to record to the executor, if they have changed."""
        if ranks != self._video_ranks:
            self._executor.set_video_ranks(ranks)
            self._video_ranks = ranks

    def prepare_reset(self, seed: Any, options: Any, stepping_states: tuple[State, ...]) -> ResetArguments:
        """Validate the arguments of a reset, and wait until the executor is idle.

        Args:
            seed: The argument of `reset`.
            options: The argument of `reset`.
            stepping_states: The states with a pending step in which a reset of all envs is also allowed.
        """
        lifecycle = self._lifecycle
        lifecycle.require_open()
        arguments = check_reset_arguments(seed, options, self._ranks)
        check_reset_support(self._run, self._ranks, arguments)
        self._partial_calls.check_reset(arguments)
        if len(arguments.env_ids) == self._env_count:
            lifecycle.require_state(READY, NEW, INTERRUPTED, *stepping_states)
        else:
            lifecycle.require_state(READY)
        if lifecycle.state in stepping_states:
            # Workers have already taken the pending step, so every backend completes it and logs its episodes.
            self.receive_first_ready(sum(map(len, self._executor.get_pending_ids())))
        if lifecycle.state is INTERRUPTED:
            lifecycle.run_operation(self._executor.discard_pending_requests, next_state=INTERRUPTED)
        return arguments

    def start_reset(self, arguments: ResetArguments) -> Callable[[], ResetResult]:
        """Start the reset that `prepare_reset` has validated, and return the function that finishes it."""
        # A masked reset replaces the automatic one, so it also continues an Atari episode after a lost life.
        may_resume = arguments.is_masked and self._lifecycle.state is READY
        wait_for_transition = self._lifecycle.run_operation(
            self._executor.start_reset,
            arguments.env_ids,
            arguments.seeds,
            arguments.options,
            may_resume,
            next_state=INTERRUPTED,
        )
        return lambda: self._finish_reset(arguments, wait_for_transition())

    def _finish_reset(self, arguments: ResetArguments, transition: Transition) -> ResetResult:
        env_ids = arguments.env_ids
        if arguments.seeds:
            for env_id, seed in zip(env_ids.tolist(), arguments.seeds, strict=True):
                if seed is not None:
                    self.env_seeds[env_id] = seed
        obs = transition.obs if len(env_ids) == self._env_count else self._executor.get_latest_obs()
        return self._results.build_reset_result(env_ids, transition, obs)

    def defer_result(self, pending_state: State, finish_call: Callable[[], Any], next_state: State) -> None:
        """Enter `pending_state` until `wait_for_result` runs `finish_call` and enters `next_state`."""
        self._finish_pending_call = finish_call
        self._state_after_pending_call = next_state
        self._lifecycle.state = pending_state

    def wait_for_result(self, pending_state: State, timeout: float | None) -> Any:
        """Return the result of the call that `defer_result` registered for `pending_state`."""
        lifecycle = self._lifecycle
        call_name = pending_state.value
        if lifecycle.state is not pending_state:
            lifecycle.require_state(*set(State) - {INTERRUPTED})  # A failure or an interruption has priority.
            raise NoAsyncCallError(f"{call_name}_wait() requires a preceding {call_name}_async().", call_name)
        if timeout is not None:
            seconds = check_number("timeout", timeout, 0, np.inf) if timeout else timeout
            if not lifecycle.run_operation(self._executor.wait_for_replies, seconds, next_state=pending_state):
                raise multiprocessing.TimeoutError(
                    f"The {call_name} has not finished within timeout={timeout} s. Call {call_name}_wait() again."
                )

        assert self._finish_pending_call
        next_state = self._state_after_pending_call
        error_state = next_state if pending_state is State.CALL else None
        try:
            return lifecycle.run_operation(self._finish_pending_call, next_state=next_state, error_state=error_state)
        finally:
            self._finish_pending_call = None  # It forms a reference cycle with this object.
