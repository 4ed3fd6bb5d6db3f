"""Runs envs in the current process. The vector env uses a `LocalExecutor` directly, or each shard holds one."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from envfactory.config.memory import check_observation_memory
from envfactory.core.transition import Transition
from envfactory.core.unbatching import UnbatchListener
from envfactory.execution import env_errors
from envfactory.execution.env_errors import Operation
from envfactory.execution.env_requests.base import EnvRequest
from envfactory.execution.env_requests.settings import AssignmentLog
from envfactory.execution.executor import BatchSpec, Executor
from envfactory.pipeline.autoreset import Autoreset, ResetOptions
from envfactory.pipeline.pipeline import Pipeline
from envfactory.simulator import Simulator
from envfactory.utils import system, trees
from envfactory.utils.copying import copy_for_env
from envfactory.utils.trees import Tree
from envfactory.wrappers.sensors import get_sensor_names


class ShardPlan(NamedTuple):
    """The envs that one `LocalExecutor` builds."""

    ranks: range
    num_threads: int
    seeds: Sequence[int]
    initial_episode_counts: Sequence[int]
    """The episodes that each env finished before a restart, so that video numbering continues."""


class LocalExecutor(Executor):
    """Builds a simulator's batch and steps it through `Autoreset` and `Pipeline`.

    `env_errors.wrap_env_exception` adds the task and the ranks to each exception from the envs.
    """

    def __init__(self, simulator: Simulator, plan: ShardPlan) -> None:
        options = simulator.options
        num_envs = len(plan.ranks)
        self._env_id = options.env_id
        self._ranks = plan.ranks
        self.rows = np.arange(num_envs)
        self.assignment_log = AssignmentLog()
        self._pending_step: tuple[np.ndarray | None, Tree] | None = None
        """The arguments of `send`, until `recv` is called."""

        batch = self._run_operation(env_errors.BUILD, simulator.make_batch, plan.ranks, plan.seeds, plan.num_threads)
        self._batch = batch
        system.keep_alive_after_fork.add(batch)
        try:
            pipeline: Pipeline = self._run_operation(
                env_errors.BUILD, Pipeline, batch, simulator, plan.ranks, plan.initial_episode_counts, plan.seeds
            )
            check_observation_memory(pipeline.observation_space, num_envs)
        except BaseException:
            env_errors.close_ignoring_errors(batch.close)
            raise
        self.autoreset = Autoreset(pipeline, options.autoreset_mode, num_envs)
        self._video_captures = pipeline.video_captures

        default_step_limit = np.ceil(batch.step_limit / options.repeat).item()
        self.batch_spec = BatchSpec(
            observation_space=pipeline.observation_space,
            action_space=pipeline.action_space,
            is_float_vector=pipeline.is_float_vector,
            sensor_names=get_sensor_names(batch),
            step_seconds=batch.step_seconds * options.repeat,
            step_limit=options.max_episode_steps or default_step_limit,
            agents=pipeline.agents,
        )

    def set_unbatch_listener(self, listener: UnbatchListener) -> None:
        self.autoreset.pipeline.features.set_unbatch_listener(listener)

    def set_video_ranks(self, ranks: Sequence[int]) -> None:
        for capture in self._video_captures:
            capture.recording_ranks = ranks

    def step(self, actions: Tree, ids: np.ndarray | None = None, copy: bool = True) -> Transition:
        """Step the envs `ids`, or all envs.

        Args:
            actions: One action per stepped env.
            ids: The envs to step, or None for all.
            copy: Whether to return a copy of the observations. A masked reset returns the originals again, so user
                code must not be able to modify them.
        """
        try:  # This inlines `_run_operation`, to save a call per step.
            transition = self.autoreset.step(self.rows if ids is None else ids, actions)
        except Exception as error:
            raise env_errors.wrap_env_exception(error, env_errors.STEP, self._env_id, self._ranks)  # noqa: B904
        if copy:
            transition.obs = trees.copy_leaves(transition.obs)
        if self._video_captures:
            self._attach_clips(transition)
        return transition

    def check_idle(self, ids: np.ndarray | None) -> None:
        if self._pending_step:
            raise env_errors.make_step_pending_error(0, len(self.rows))

    def send(self, ids: np.ndarray | None, actions: Tree) -> None:
        self._pending_step = (ids, actions)
        self.begin_step(ids, actions)

    def begin_step(self, ids: np.ndarray | None, actions: Tree) -> None:
        """Start a step if the batch can run it on background threads. `step` completes it."""
        self._run_operation(env_errors.STEP, self.autoreset.begin_step, self.rows if ids is None else ids, actions)

    def recv(self, count: int) -> tuple[np.ndarray | None, Transition]:
        assert self._pending_step
        ids, actions = self._pending_step
        self._pending_step = None
        return ids, self.step(actions, ids=ids)

    def get_pending_ids(self) -> list[np.ndarray]:
        if not self._pending_step:
            return []
        ids, _ = self._pending_step
        return [self.rows if ids is None else ids]

    def discard_pending_requests(self) -> None:
        self._pending_step = None

    def start_reset(
        self, ids: np.ndarray, seeds: Sequence[int | None] | None, options: ResetOptions, may_resume: bool
    ) -> Callable[[], Transition]:
        operation = env_errors.RESET_WITH_OPTIONS if options else env_errors.RESET
        options = copy_for_env(options)

        def finish_reset() -> Transition:
            transition = self._run_operation(operation, self.autoreset.reset, ids, seeds, options, may_resume)
            self._attach_clips(transition)
            return transition

        return finish_reset

    def _attach_clips(self, transition: Transition) -> None:
        """Move the finished video clips into `transition`."""
        for capture in self._video_captures:
            if capture.finished_clips:
                transition.clips = [*transition.clips, *capture.finished_clips]
                capture.finished_clips = []

    def get_latest_obs(self) -> Tree:
        return trees.copy_leaves(self.autoreset.obs)

    def start_request(self, request: EnvRequest) -> Callable[[], Sequence[Any]]:
        def finish_request() -> Sequence[Any]:
            results = self.serve_request(request)
            self.assignment_log.record_request(request, first_env_id=0)
            return results

        return finish_request

    def serve_request(self, request: EnvRequest) -> Sequence[Any]:
        """Apply `request` to the envs, and return its results."""
        return self._run_operation(request.operation, request.apply_to_envs, self.autoreset)

    def set_state(self, ids: np.ndarray, states: np.ndarray) -> Transition:
        transition = self._run_operation(env_errors.SET_STATE, self.autoreset.set_state, ids, states)
        self._attach_clips(transition)
        return transition

    def _run_operation(self, operation: Operation, function: Callable[..., Any], *args: Any) -> Any:
        try:
            return function(*args)
        except Exception as error:
            raise env_errors.wrap_env_exception(error, operation, self._env_id, self._ranks)  # noqa: B904

    def close(self, timeout: float = 0) -> None:
        batch = vars(self).get("_batch")
        vars(self).clear()  # Frees the envs, even if a traceback refers to this executor.
        if batch is not None:
            batch.close()
