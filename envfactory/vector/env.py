"""The vector env that `vectorized` returns, for every simulator and backend.

This module is the public interface. A step passes through four objects: `Lifecycle` checks that the call is in order,
the action checker validates the actions, the executor steps the envs, and `ResultBuilder` builds the return value.
"""

import dataclasses
import functools
import weakref
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NoReturn, Self

import numpy as np
from gymnasium.vector import AutoresetMode, VectorEnv
from gymnasium.vector.utils import batch_space

from envfactory.config.options import Options
from envfactory.config.sensors import TASK_ID_SENSOR_NAME
from envfactory.core.agents import AgentLayout
from envfactory.core.errors import EnvError
from envfactory.execution.creation import create_executor
from envfactory.execution.env_requests.calls import Apply, Call, CallArguments, Render
from envfactory.execution.env_requests.settings import SetAttr, SetResetOptions
from envfactory.execution.env_requests.videos import RequestVideos
from envfactory.recording.recorder import Recorder
from envfactory.run import Run
from envfactory.utils import trees
from envfactory.utils.actions import make_action_checker
from envfactory.utils.containers import is_sequence
from envfactory.utils.copying import copy_for_env
from envfactory.utils.tensors import download_array
from envfactory.vector.arguments import (
    EnvIds,
    broadcast_to_envs,
    check_env_ids,
    check_reset_options,
    check_shared_value,
)
from envfactory.vector.checkpoints import CheckpointManager
from envfactory.vector.decorators import reject_property_assignment, synchronized
from envfactory.vector.dispatcher import Dispatcher
from envfactory.vector.env_spec import create_env_spec, get_longest_time_limit
from envfactory.vector.lifecycle import INTERRUPTED, NEW, READY, SENT, Lifecycle, State
from envfactory.vector.normalization_factory import create_normalization
from envfactory.vector.normalizer import Normalizer
from envfactory.vector.requests import restore_order, run_request, start_request
from envfactory.vector.results import ResetResult, ResultBuilder, StepResult
from envfactory.vector.states import EnvState, StateManager
from envfactory.wrappers.time_limit import TIME_LIMIT_ATTRIBUTE

Seed = int | Sequence[int | None] | None
ResetOptions = Mapping[str, Any] | Sequence[Mapping[str, Any] | None] | None


@reject_property_assignment
class FactoryVectorEnv(VectorEnv):
    """A Gymnasium vector env and a context manager. Create one with `vectorized` or `train_test`.

    A call that is out of order raises Gymnasium's `ResetNeeded`, `AlreadyPendingCallError`, `NoAsyncCallError` or
    `ClosedEnvironmentError`, each of which is also a `ValueError`. After an `EnvError`, the env can only be closed.

    Attributes:
        sensor_names: The names of the sensors that the scenario provides.
        spec: The task's `EnvSpec`, with this env's settings and time limit.

    Example:
        >>> from envfactory import vectorized
        >>> with vectorized("Gym_CartPole-v1", seed=0, num_envs=2) as envs:
        ...     obs, info = envs.reset()
        ...     obs, rewards, terminated, truncated, info = envs.step(envs.action_space.sample())
        >>> obs.shape
        (2, 4)
    """

    def __init__(self, run: Run, ranks: range, recorder: Recorder | None, normalizer: Normalizer | None = None) -> None:
        options = run.options
        self._run = run
        self._ranks = ranks
        self._env_count = len(ranks)
        self._recorder = recorder
        self._is_autoreset_disabled = options.autoreset_mode is AutoresetMode.DISABLED

        reset_options = check_reset_options(run, ranks, options.reset_options)
        self._executor = create_executor(run, ranks)
        self._executor.set_unbatch_listener(run.record_unbatched_env)
        self._lifecycle = Lifecycle(self._executor, recorder)
        self._finalizer = weakref.finalize(self, self._lifecycle.close)
        batch_spec = self._executor.batch_spec
        self._agent_layout = batch_spec.agents
        run.agents = self.agents
        try:
            normalization = create_normalization(options, batch_spec, ~self.is_validation, normalizer)
            if any(reset_options):
                run_request(self._lifecycle, SetResetOptions(np.arange(self._env_count), reset_options))
            if recorder:
                recorder.open(ranks)
        except BaseException:
            self._finalizer()
            raise

        self._results = ResultBuilder(run, batch_spec, ranks, recorder)
        self._results.normalization = normalization
        self._executor.on_restart = self._results.statistics.log_interrupted_episodes
        if recorder and options.on_episode:
            self._results.end_step = functools.partial(self._lifecycle.run_episode_callbacks, recorder.end_step)

        self._check_actions = make_action_checker(batch_spec.action_space, device=self.device)
        self._dispatcher = Dispatcher(run, ranks, self._lifecycle, self._results, self._check_actions)
        self._states = StateManager(run, ranks, self._executor, self._results)
        self._checkpoints = CheckpointManager(options, ranks, self._states, self._executor, self._results)

        self._default_step_limit = batch_spec.step_limit
        self.spec = create_env_spec(run, batch_spec.step_limit)
        self.sensor_names = batch_spec.sensor_names
        if len(options.tasks) > 1 and TASK_ID_SENSOR_NAME not in self.sensor_names:
            self.sensor_names = [*self.sensor_names, TASK_ID_SENSOR_NAME]
        self.metadata = {
            "autoreset_mode": options.autoreset_mode,
            "render_modes": ["rgb_array"],
            "render_fps": 1 / batch_spec.step_seconds,
        }
        self.single_observation_space = self.normalizer.space if self.normalizer else batch_spec.observation_space
        self.single_action_space = batch_spec.action_space
        self.observation_space = batch_space(self.single_observation_space, self._env_count)
        self.action_space = batch_space(self.single_action_space, self._env_count)
        self._seed_action_spaces(options.seed + ranks.start)

    # Properties

    @property
    def num_envs(self) -> int:  # type: ignore[override]
        """The number of sub-environments."""
        return self._env_count

    @property
    def options(self) -> Options:
        """The validated arguments of `vectorized`."""
        return self._run.options

    @property
    def seed(self) -> int:
        """The run's seed. To reseed, call reset(seed=...)."""
        return self.options.seed

    @property
    def np_random_seed(self) -> Any:
        """A tuple with the most recent seed of each env."""
        return tuple(self._dispatcher.env_seeds)

    @functools.cached_property
    def device(self) -> str | None:
        """With `engine="warp"`, the device of the tensors, such as "cuda:0". Otherwise results are arrays, and None."""
        return self._run.simulators[0].traits().device

    @property
    def supports_partial_step(self) -> bool:
        """Whether `step` and `send` accept a subset in `env_ids`. An env from `from_vector_env` may not."""
        return all(simulator.traits().supports_partial_step for _, simulator in self._run.groups)

    @property
    def agents(self) -> tuple[str, ...]:
        """The names of the agents, in the order of the agent axis. It is empty for a single-agent env."""
        return self._agent_layout.names if self._agent_layout else ()

    @property
    def agent_groups(self) -> dict[str, tuple[str, ...]]:
        """If the agents' spaces differ, the agents under each key of the observations and actions. Otherwise empty."""
        return dict(self._agent_layout.groups) if self._agent_layout else {}

    @property
    def agent_layout(self) -> AgentLayout | None:
        """Whether the agents take turns, and which sensors have no agent axis. It is None for a single-agent env."""
        return self._agent_layout

    @property
    def autoreset_mode(self) -> AutoresetMode:
        """When an env is reset after its episode ends."""
        return self.options.autoreset_mode

    @property
    def render_mode(self) -> str | None:  # type: ignore[override]
        """The `render_mode` argument: "rgb_array" or None."""
        return self.options.render_mode

    @property
    def ranks(self) -> range:
        """The rank of each env, which is its index over all replicas."""
        return self._ranks

    @property
    def is_validation(self) -> np.ndarray:
        """A boolean mask of the validation envs."""
        first_validation_rank = self.options.ranks.start + self.options.num_train
        return np.array(self._ranks) >= first_validation_rank

    @property
    def tasks(self) -> tuple[str, ...]:
        """The task ID of each env."""
        options = self.options
        return tuple(options.tasks[options.get_task_index(rank)] for rank in self._ranks)

    @property
    def logged_info_keys(self) -> tuple[str, ...]:
        """The names of the info entries in the episode log."""
        return tuple(self._run.logged_info)

    @property
    def max_episode_steps(self) -> int | None:
        """The longest time limit among the envs, in agent steps, or None if an env has no limit."""
        attributes = self._executor.assignment_log.attributes
        return get_longest_time_limit(attributes, self._env_count, self._default_step_limit, self.options.repeat)

    @property
    def normalizer(self) -> Normalizer | None:
        """The running statistics, or None without `gae_gamma`. Assign another env's normalizer to share it."""
        normalization = self._results.normalization
        return normalization.normalizer if normalization else None

    @normalizer.setter
    def normalizer(self, normalizer: Normalizer) -> None:
        if not self._results.normalization:
            raise ValueError("This env has no normalizer to replace. Create it with gae_gamma.")
        self._results.normalization.set_normalizer(normalizer)

    # Resetting and stepping

    @synchronized
    def reset(self, *, seed: Seed = None, options: ResetOptions = None) -> ResetResult:  # type: ignore[override]
        """Start new episodes in all envs, or in those that `options["reset_mask"]` selects.

        Args:
            seed: An integer, for which the env of rank r gets `seed + r`, or a list with an integer or None per env.
                With None, each env's random generator continues.
            options: A dict for all envs, or a list with a dict or None per env. The entry "reset_mask" is a boolean
                array that selects the envs to reset. All other entries are passed to the envs.

        Returns:
            The observations of all envs, including those that were not reset, and the vector info.

        Raises:
            TypeError: `seed`, `options` or the mask has the wrong type.
            ValueError: A list or the mask has the wrong length, or the simulator does not support the arguments.
            EnvError: An env raised an exception or crashed.

        Example:
            >>> from envfactory import vectorized
            >>> with vectorized("Gym_CartPole-v1", num_envs=2) as envs:
            ...     first_obs, info = envs.reset(seed=0)
            ...     obs, info = envs.reset(options={"reset_mask": [False, True]})
            >>> (obs == first_obs).all(axis=1).tolist()
            [True, False]
        """
        finish_reset = self._start_reset(seed, options, stepping_states=(SENT, State.STEP))
        return self._lifecycle.run_operation(finish_reset, next_state=READY)

    def step(self, actions: Any, env_ids: EnvIds = None) -> StepResult:
        """Take one action in every env, or in the envs of `env_ids`.

        Args:
            actions: A batch of actions, with one row per stepped env.
            env_ids: The indices of the envs to step, in any order, or None for all.

        Returns:
            The observations, rewards, terminations, truncations and vector info, with one row per stepped env in the
            order of `env_ids`. When an episode ends, `info["episode"]` has its length "l", its duration "t" and "r",
            the sum of the simulator's own rewards, before wrappers and normalization.

        Raises:
            TypeError: `actions` is not numeric, or `env_ids` does not hold integers.
            ValueError: `actions` or `env_ids` is invalid, an action is illegal in a game with action masks, or an env
                needs a reset. No env has been stepped.
            EnvError: An env raised an exception or crashed.

        Example:
            >>> from envfactory import vectorized
            >>> with vectorized("Gym_CartPole-v1", seed=0, num_envs=3) as envs:
            ...     obs, info = envs.reset()
            ...     obs, rewards, terminated, truncated, info = envs.step([0, 1], env_ids=[2, 0])
            >>> rewards.tolist()
            [1.0, 1.0]
        """
        # `synchronized` and `Lifecycle.run_operation` are inlined here, because their calls slow down cheap envs.
        lifecycle = self._lifecycle
        with lifecycle.lock:
            if lifecycle.state is not READY:
                lifecycle.require_state(READY)
            if env_ids is not None:
                self.step_async(actions, env_ids)
                return self.step_wait()

            results = self._results
            actions = self._check_actions(actions, self._env_count)
            if self._is_autoreset_disabled:
                results.check_not_ended(None)
            if results.agent_infos:
                results.agent_infos.check_legal_actions(None, actions)
            if results.rollouts:
                results.rollouts.add_actions(None, actions)

            lifecycle.state = INTERRUPTED  # This state remains if the step raises.
            if self._recorder:
                self._dispatcher.update_video_ranks(self._recorder.recording_ranks)
            try:
                transition = self._executor.step(actions)
            except EnvError as error:
                lifecycle.record_failure(error)
                raise
            result = results.build_step_result(None, transition)
            lifecycle.state = READY
            return result

    # Asynchronous resetting and stepping

    @synchronized
    def reset_async(self, seed: Seed = None, options: ResetOptions = None) -> None:
        """Start a reset. Workers begin immediately, and envs in the main process are reset in `reset_wait`.

        Args:
            seed: As for `reset`.
            options: As for `reset`.

        Raises:
            ValueError: An argument is invalid, or another call is pending.

        Example:
            >>> from envfactory import vectorized
            >>> with vectorized("Gym_CartPole-v1", num_envs=2) as envs:
            ...     envs.reset_async(seed=0)
            ...     obs, info = envs.reset_wait()
        """
        self._dispatcher.defer_result(State.RESET, self._start_reset(seed, options), READY)

    @synchronized
    def reset_wait(self, timeout: float | None = None) -> ResetResult:
        """Finish the reset that `reset_async` started.

        Args:
            timeout: The maximum number of seconds to wait for workers, or None for no limit.

        Returns:
            The same as `reset`.

        Raises:
            multiprocessing.TimeoutError: `timeout` expired. The reset is still pending, so call this method again.
            NoAsyncCallError: No reset is pending.

        Example:
            >>> from envfactory import vectorized
            >>> with vectorized("Gym_CartPole-v1", num_envs=2) as envs:
            ...     envs.reset_async()
            ...     obs, info = envs.reset_wait(timeout=60)
        """
        return self._dispatcher.wait_for_result(State.RESET, timeout)

    @synchronized
    def step_async(self, actions: Any, env_ids: EnvIds = None) -> None:
        """Start a step. Workers begin immediately, and envs in the main process are stepped in `step_wait`.

        Args:
            actions: As for `step`.
            env_ids: As for `step`.

        Raises:
            ValueError: An argument is invalid, or another call is pending.

        Example:
            >>> from envfactory import vectorized
            >>> with vectorized("Gym_CartPole-v1", num_envs=2) as envs:
            ...     obs, info = envs.reset()
            ...     envs.step_async([0, 1])
            ...     obs, rewards, terminated, truncated, info = envs.step_wait()
        """
        self._lifecycle.require_state(READY)
        sent_count, unsorted_ids = self._dispatcher.send_actions(actions, env_ids)
        finish_step = functools.partial(self._dispatcher.finish_step, sent_count, unsorted_ids)
        self._dispatcher.defer_result(State.STEP, finish_step, READY)

    @synchronized
    def step_wait(self, timeout: float | None = None) -> StepResult:
        """Finish the step that `step_async` started.

        Args:
            timeout: The maximum number of seconds to wait for workers, or None for no limit.

        Returns:
            The same as `step`.

        Raises:
            multiprocessing.TimeoutError: `timeout` expired. The step is still pending, so call this method again.
            NoAsyncCallError: No step is pending.

        Example:
            >>> from envfactory import vectorized
            >>> with vectorized("Gym_CartPole-v1", num_envs=2) as envs:
            ...     obs, info = envs.reset()
            ...     envs.step_async([0, 1])
            ...     obs, rewards, terminated, truncated, info = envs.step_wait(timeout=60)
        """
        return self._dispatcher.wait_for_result(State.STEP, timeout)

    @synchronized
    def send(self, actions: Any, env_ids: EnvIds = None) -> None:
        """Start a step of some envs while others may still be stepping. `recv` returns the results.

        Args:
            actions: A batch of actions, with one row per stepped env.
            env_ids: The indices of idle envs, usually `info["env_id"]` from `recv`, or None for all.

        Raises:
            ValueError: An argument is invalid, or one of the envs is still stepping.

        Example:
            >>> from envfactory import vectorized
            >>> with vectorized("Gym_CartPole-v1", num_envs=3) as envs:
            ...     obs, info = envs.reset()
            ...     envs.send([0, 1], env_ids=[0, 2])
            ...     obs, rewards, terminated, truncated, info = envs.recv()
            >>> info["env_id"].tolist()
            [0, 2]
        """
        self._lifecycle.require_state(READY, SENT)
        self._dispatcher.send_actions(actions, env_ids)

    @synchronized
    def recv(self, batch_size: int | None = None) -> StepResult:
        """Return the results of the shards that finish their step first.

        Args:
            batch_size: The minimum number of envs to return. The default is the `batch_size` of `vectorized`, or else
                all envs that are stepping.

        Returns:
            The same as `step`. `info["env_id"]` has the env index of each row.

        Raises:
            NoAsyncCallError: No env is stepping.
            ValueError: `batch_size` exceeds the number of envs that are stepping.
            EnvError: An env raised an exception or crashed.

        Example:
            >>> from envfactory import vectorized
            >>> with vectorized("Gym_CartPole-v1", num_envs=2) as envs:
            ...     obs, info = envs.reset()
            ...     envs.send([0, 1])
            ...     obs, rewards, terminated, truncated, info = envs.recv(batch_size=2)
            >>> info["env_id"].tolist()
            [0, 1]
        """
        return self._dispatcher.receive_first_ready(batch_size)

    # Rendering

    @synchronized
    def render(self) -> tuple[np.ndarray, ...]:
        """Render the current frame of every env.

        Returns:
            One RGB array of shape (height, width, 3) per env.

        Raises:
            ValueError: The env was created without `render_mode="rgb_array"`, or has not been reset.

        Example:
            >>> from envfactory import vectorized
            >>> with vectorized("Gym_CartPole-v1", render_mode="rgb_array") as envs:
            ...     obs, info = envs.reset()
            ...     envs.render()[0].shape
            (400, 600, 3)
        """
        if self.render_mode is None:
            raise ValueError("render() requires an env that was created with render_mode='rgb_array'.")
        self._lifecycle.require_state(READY)
        return run_request(self._lifecycle, Render(np.arange(self._env_count)))

    @synchronized
    def request_clips(self, episode_counts: Mapping[int, int]) -> tuple[list[Any], ...]:
        """Capture the frames of the next episodes, regardless of `vis_interval` and `video_budget`.

        Args:
            episode_counts: For each env ID, the number of episodes to capture. 0 cancels an earlier request.

        Returns:
            For each of those envs, the clips that were captured since its previous request.

        Example:
            >>> from envfactory import vectorized
            >>> with vectorized("Gym_CartPole-v1", max_episode_steps=1) as envs:
            ...     _ = envs.request_clips({0: 1})
            ...     _ = envs.reset()
            ...     _ = envs.step([0])
            ...     (clips,) = envs.request_clips({0: 0})
            >>> len(clips)
            1
        """
        self._select_idle_envs(list(episode_counts))
        return run_request(self._lifecycle, RequestVideos.from_dict(dict(episode_counts)))

    # Attributes and methods of the sub-environments

    def get_attr(self, name: str) -> tuple[Any, ...]:
        """Read an attribute of every env. As in Gymnasium, a callable attribute is called without arguments.

        Args:
            name: The attribute's name or dotted path, such as "model.opt.gravity".

        Returns:
            One value per env.

        Raises:
            AttributeError: An env has no such attribute.

        Example:
            >>> from envfactory import vectorized
            >>> with vectorized("Gym_CartPole-v1", num_envs=2) as envs:
            ...     envs.get_attr("gravity")
            (9.8, 9.8)
        """
        return self.call(name)

    @synchronized
    def set_attr(self, name: str, values: Any, env_ids: EnvIds = None) -> None:
        """Set an attribute of every env, or of the envs of `env_ids`. Each env gets a copy of its value.

        Args:
            name: The attribute's name or dotted path, such as "model.opt.timestep".
            values: A list or tuple with one value per env, or a single value for all. Pass a vector as an array.
            env_ids: The indices of the envs to change, or None for all.

        Raises:
            ValueError: `values` has the wrong length, or the attribute cannot be replaced.

        Example:
            >>> from envfactory import vectorized
            >>> with vectorized("Gym_CartPole-v1", num_envs=2) as envs:
            ...     envs.set_attr("gravity", 1.6, env_ids=[1])
            ...     envs.get_attr("gravity")
            (9.8, 1.6)
        """
        selected_ids = self._select_idle_envs(env_ids)
        values = download_array(values)
        number_list_length = 0  # Lets an env detect a vector that was passed as a list of per-env values.
        if is_sequence(values):
            values = list(values)
            if all(map(np.isscalar, values)):
                number_list_length = len(values)
        env_values = broadcast_to_envs(copy_for_env(values), len(selected_ids), "values")
        if self.device and "." not in name and name != TIME_LIMIT_ATTRIBUTE:
            check_shared_value(name, env_values, self._env_count)
        run_request(self._lifecycle, SetAttr(selected_ids, env_values, name, number_list_length))

    def call(self, name: str, *args: Any, **kwargs: Any) -> tuple[Any, ...]:
        """Call a method of every env, or read an attribute that is not callable.

        Args:
            name: The method's name or dotted path.
            *args: Its positional arguments. Each env gets a copy.
            **kwargs: Its keyword arguments. Each env gets a copy.

        Returns:
            One result per env.

        Raises:
            AttributeError: An env has no such attribute.

        Example:
            >>> from envfactory import vectorized
            >>> with vectorized("CartPole-v1", num_envs=2) as envs:
            ...     envs.call("action_space.contains", 1)
            (True, True)
        """
        return self.call_each(None, name, (args, kwargs))

    @synchronized
    def call_each(self, env_ids: Any, name: str, arguments: CallArguments) -> tuple[Any, ...]:
        """Call a method of the envs of `env_ids`.

        Args:
            env_ids: The indices of the envs, in any order, or None for all.
            name: The method's name or dotted path.
            arguments: The pair `(args, kwargs)`, or None to return the attribute without calling it.

        Returns:
            One result per env, in the order of `env_ids`.

        Raises:
            AttributeError: An env has no such attribute.

        Example:
            >>> from envfactory import vectorized
            >>> with vectorized("CartPole-v1", num_envs=2) as envs:
            ...     envs.call_each([1], "action_space.contains", ((5,), {}))
            (False,)
        """
        return run_request(self._lifecycle, Call(self._select_idle_envs(env_ids), name, copy_for_env(arguments)))

    @synchronized
    def call_async(self, name: str, *args: Any, **kwargs: Any) -> None:
        """Start a `call`, whose results `call_wait` returns.

        Args:
            name: As for `call`.
            *args: As for `call`.
            **kwargs: As for `call`.

        Raises:
            AlreadyPendingCallError: Another call is pending.

        Example:
            >>> from envfactory import vectorized
            >>> with vectorized("Gym_CartPole-v1", num_envs=2) as envs:
            ...     envs.call_async("gravity")
            ...     envs.call_wait()
            (9.8, 9.8)
        """
        self._lifecycle.require_state(NEW, READY)
        previous_state = self._lifecycle.state
        request = Call(self._select_idle_envs(None), name, copy_for_env((args, kwargs)))
        self._dispatcher.defer_result(State.CALL, start_request(self._lifecycle, request), previous_state)

    @synchronized
    def call_wait(self, timeout: float | None = None) -> tuple[Any, ...]:
        """Finish the call that `call_async` started.

        Args:
            timeout: The maximum number of seconds to wait for workers, or None for no limit.

        Returns:
            One result per env.

        Raises:
            multiprocessing.TimeoutError: `timeout` expired. The call is still pending, so call this method again.
            NoAsyncCallError: No call is pending.

        Example:
            >>> from envfactory import vectorized
            >>> with vectorized("Gym_CartPole-v1", num_envs=2) as envs:
            ...     envs.call_async("gravity")
            ...     envs.call_wait(timeout=60)
            (9.8, 9.8)
        """
        return self._dispatcher.wait_for_result(State.CALL, timeout)

    @synchronized
    def apply(self, fn: Callable[[Any], Any], env_ids: EnvIds = None) -> tuple[Any, ...]:
        """Run `fn(env)` on each env object, in the process that holds it.

        Args:
            fn: A function of one env. Changes that it makes to the env persist.
            env_ids: The indices of the envs, in any order, or None for all.

        Returns:
            One result per env, in the order of `env_ids`.

        Raises:
            TypeError: `fn` is not callable.

        Example:
            >>> from envfactory import vectorized
            >>> with vectorized("CartPole-v1", num_envs=2) as envs:
            ...     envs.apply(lambda env: env.unwrapped.length, env_ids=[0])
            (0.5,)
        """
        if not callable(fn):
            raise TypeError(f"apply takes a function fn(env), not {fn!r}. To pass a method's name, use call.")
        return run_request(self._lifecycle, Apply(self._select_idle_envs(env_ids), fn))

    @synchronized
    def set_reset_options(self, options: Any, env_ids: EnvIds = None) -> None:
        """Replace the options that every reset gets, automatic ones included, from each env's next reset on.

        Args:
            options: A dict or None for all selected envs, a list with one per env, or a function `fn(rank)`.
            env_ids: The indices of the envs to change, or None for all.

        Raises:
            ValueError: `options` has the wrong length or a "reset_mask", or the simulator takes no reset options.

        Example:
            >>> from envfactory import vectorized
            >>> with vectorized("Gym_CartPole-v1") as envs:
            ...     envs.set_reset_options({"low": 0.0, "high": 0.0})
            ...     obs, info = envs.reset()
            >>> obs.tolist()
            [[0.0, 0.0, 0.0, 0.0]]
        """
        selected_ids = self._select_idle_envs(env_ids)
        selected_ranks = (selected_ids + self._ranks.start).tolist()
        env_options = check_reset_options(self._run, selected_ranks, options)
        run_request(self._lifecycle, SetResetOptions(selected_ids, env_options))

    # States and checkpoints

    @synchronized
    def get_state(self, env_ids: EnvIds = None) -> list[EnvState]:
        """Save the state of each env: its simulator, random generator, frame stack, step counts and return so far.

        Args:
            env_ids: The indices of the envs, in any order, or None for all.

        Returns:
            One picklable state per env, in the order of `env_ids`, for `set_state`.

        Raises:
            NoSavedStates: The simulator cannot save its state. This is a `NotImplementedError`.

        Example:
            >>> from envfactory import vectorized
            >>> with vectorized("Gym_CartPole-v1") as envs:
            ...     obs, info = envs.reset()
            ...     envs.get_state()
            [<state of Gym_CartPole-v1 after 0 steps>]
        """
        lifecycle = self._lifecycle
        lifecycle.require_state(READY)
        selected_ids = self._select_idle_envs(env_ids)
        order = selected_ids.argsort()
        states = lifecycle.run_operation(
            self._states.get_states, selected_ids[order], next_state=READY, error_state=READY
        )
        return list(restore_order(states, order))

    @synchronized
    def set_state(self, states: EnvState | Sequence[EnvState], env_ids: EnvIds = None) -> Any:
        """Load saved states into every env, or into the envs of `env_ids`. Setting all envs replaces `reset`.

        Args:
            states: A list with one state per env, or a single state for all. They may come from any envs of any vector
                env with the same task and options.
            env_ids: The indices of the envs, in any order, or None for all.

        Returns:
            The observations of those envs, in the order of `env_ids`.

        Raises:
            TypeError: `states` does not come from `get_state`.
            ValueError: `states` has the wrong length, or a state is from another task or other options.

        Example:
            >>> from envfactory import vectorized
            >>> with vectorized("Gym_CartPole-v1", num_envs=3) as envs:
            ...     first_obs, info = envs.reset()
            ...     obs = envs.set_state(envs.get_state([0])[0])
            >>> bool((obs == first_obs[0]).all())
            True
        """
        lifecycle = self._lifecycle
        selected_ids = self._select_idle_envs(env_ids)
        if len(selected_ids) < self._env_count:
            lifecycle.require_state(READY)
        else:
            lifecycle.require_state(NEW, READY)
        order = selected_ids.argsort()
        sorted_ids = selected_ids[order]
        sorted_states = broadcast_to_envs(states, len(selected_ids), "states")[order]

        previous_state = lifecycle.state
        lifecycle.run_operation(
            self._states.check_states, sorted_ids, sorted_states, next_state=previous_state, error_state=previous_state
        )
        obs = lifecycle.run_operation(self._states.set_states, sorted_ids, sorted_states, next_state=READY)
        if env_ids is not None:
            obs = trees.take_rows(obs, order.argsort())
        return self._results.format_observations(obs)

    @synchronized
    def checkpoint(self) -> bytes:
        """Save everything that the run needs to continue from this step. This changes no later result.

        Returns:
            The checkpoint, for `restore`.

        Raises:
            TypeError: A reset option or a value from `set_attr` cannot be pickled.
            ValueError: The env has not been reset, or a call is pending.

        Example:
            >>> from envfactory import vectorized
            >>> with vectorized("Gym_CartPole-v1") as envs:
            ...     obs, info = envs.reset()
            ...     type(envs.checkpoint())
            <class 'bytes'>
        """
        self._lifecycle.require_state(READY)
        return self._lifecycle.run_operation(
            self._checkpoints.create_checkpoint,
            self,
            self.seed,
            self._dispatcher.env_seeds,
            next_state=READY,
            error_state=READY,
        )

    @synchronized
    def restore(self, data: bytes) -> ResetResult:
        """Continue a run from a checkpoint. Call this instead of `reset`.

        Envs whose simulator cannot save its state start new episodes from fresh seeds, and have `info["restarted"]`.
        A checkpoint may contain pickles, so restore only checkpoints that you trust.

        Args:
            data: The result of `checkpoint` on an env with the same arguments. The backend and the number of workers
                may differ.

        Returns:
            Each env's latest observation, and the info that the env returned with it.

        Raises:
            TypeError: `data` is not a bytes-like object.
            ValueError: `data` is damaged, or is from an env with other arguments. Nothing has changed.

        Example:
            >>> from envfactory import vectorized
            >>> with vectorized("Gym_CartPole-v1") as envs:
            ...     saved_obs, info = envs.reset()
            ...     data = envs.checkpoint()
            >>> with vectorized("Gym_CartPole-v1") as envs:
            ...     obs, info = envs.restore(data)
            >>> bool((obs == saved_obs).all())
            True
        """
        lifecycle = self._lifecycle
        checkpoints = self._checkpoints
        lifecycle.require_state(NEW, READY)
        content = checkpoints.load(data)
        lifecycle.run_operation(checkpoints.check_states, content, next_state=INTERRUPTED, error_state=lifecycle.state)
        result = lifecycle.run_operation(checkpoints.restore, content, self, next_state=READY)
        self._run.options = dataclasses.replace(self.options, seed=result.run_seed)
        self._dispatcher.env_seeds = result.env_seeds
        return self._results.format_observations(result.obs), result.info

    # Closing

    def close_extras(self, terminate: bool = False, **kwargs: Any) -> None:
        """Stop the envs and finalize the log. Gymnasium's `close` calls this method with its keyword arguments.

        Args:
            terminate: If true, do not wait for the videos of finished episodes to be encoded.
            **kwargs: Ignored. They are accepted for compatibility with Gymnasium's vector envs.

        Example:
            >>> from envfactory import vectorized
            >>> envs = vectorized("Gym_CartPole-v1")
            >>> envs.close(terminate=True)
            >>> envs.closed
            True
        """
        if self._finalizer.detach():
            self._run.missing_info_key_warner.warn_about_missing_keys()
            self._lifecycle.close(wait=not terminate)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, exception_type: Any, *exception_details: object) -> None:
        self.close(terminate=exception_type is KeyboardInterrupt)  # Ctrl-C does not wait for videos.

    def __reduce__(self) -> NoReturn:
        raise TypeError(
            "A live vector env cannot be copied or pickled. Make another with the same arguments, or pass a function "
            "that does, such as one from call_to_run. envs.normalizer can be copied."
        )

    def __repr__(self) -> str:
        return f"{type(self).__name__}({self.options.env_id}, num_envs={self.num_envs})"

    # Private helpers

    def _start_reset(
        self, seed: Seed, options: ResetOptions, stepping_states: tuple[State, ...] = ()
    ) -> Callable[[], ResetResult]:
        """Return the function that finishes a reset, after seeding the vector env's generators and starting it."""
        arguments = self._dispatcher.prepare_reset(seed, options, stepping_states)
        if isinstance(seed, int | np.integer):
            super().reset(seed=int(seed))
            self._seed_action_spaces(int(seed) + self._ranks.start)
        return self._dispatcher.start_reset(arguments)

    def _seed_action_spaces(self, seed: int) -> None:
        self.action_space.seed(seed)
        self.single_action_space.seed(seed)

    def _select_idle_envs(self, env_ids: Any) -> np.ndarray:
        """Return `env_ids` as a validated array, or raise if a call is pending. None selects all envs."""
        self._lifecycle.require_state(NEW, READY, State.REPORTING)
        return np.arange(self._env_count) if env_ids is None else check_env_ids(env_ids, self._env_count)
