"""A batch together with the wrappers that the options request, in their order."""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from gymnasium import Space

from envfactory.config.options import Options
from envfactory.config.validation import check_number
from envfactory.core.agents import get_reward_shape
from envfactory.core.batch import Batch, Start, Step
from envfactory.core.batch_features import BatchFeatures
from envfactory.core.clips import CaptureFailure, Clip
from envfactory.core.protocols import CallArguments
from envfactory.pipeline.action_repeat import repeat_action
from envfactory.pipeline.agent_options import reject_action_changes
from envfactory.pipeline.device_step import step_on_device
from envfactory.pipeline.lives import LifeTracker
from envfactory.pipeline.observation_chain import ObservationChain
from envfactory.pipeline.resets import Resetter
from envfactory.simulator import Simulator
from envfactory.utils import trees
from envfactory.utils.dtypes import make_cast_fn
from envfactory.utils.trees import Tree
from envfactory.wrappers.action_delay import ActionDelay
from envfactory.wrappers.action_fn import ActionFn
from envfactory.wrappers.base import Wrapper, get_hooks
from envfactory.wrappers.clip_reward import ClipReward
from envfactory.wrappers.randomize import Randomize
from envfactory.wrappers.rescale_actions import RescaleActions
from envfactory.wrappers.reward_fn import RewardFn
from envfactory.wrappers.step_history import StepHistory
from envfactory.wrappers.termination_fn import TerminationFn
from envfactory.wrappers.time_limit import TIME_LIMIT_ATTRIBUTE, TimeLimit
from envfactory.wrappers.video_capture import VideoCapture

_DEVICE_WRAPPER_TYPES = (TimeLimit, StepHistory, TerminationFn, RewardFn)


class Pipeline:
    """Steps a batch, and passes its results through the wrappers.

    Actions pass through rescaling, `action_fn` and the action delay. The order for results is: batch, action repeat,
    time limit, reward clipping, `termination_fn`, video capture, `reward_fn`, sensors, preprocessing, frame stack,
    timestep. `Autoreset` sits above the pipeline.

    Args:
        batch: The envs.
        simulator: The simulator that built them, which has the options.
        ranks: The rank of each env.
        episode_counts: The episodes that each env has already finished, by which videos are numbered.
        seeds: The seed that each env was built with.
    """

    def __init__(
        self, batch: Batch, simulator: Simulator, ranks: range, episode_counts: Sequence[int], seeds: Sequence[int]
    ) -> None:
        options = simulator.options
        traits = simulator.traits()
        self.batch = batch
        self.agents = batch.agents
        """The layout of the agents in the observation after all wrappers that have been added, or None."""
        self.reward_shape = get_reward_shape(batch.agents)
        self.features = BatchFeatures(batch, traits.per_env_id)
        self.resetter = Resetter(batch, len(ranks))
        self.lives = LifeTracker(self.features, self.resetter, len(ranks))
        self._options = options
        self._ranks = ranks
        self._seeds = seeds
        self._all_new_episodes = np.ones(len(ranks), bool)
        # A batch of Python envs validates each env's results itself.
        needs_validation = not (traits.has_python_envs or traits.returns_valid_arrays)
        self._cast_obs = make_cast_fn(batch.observation_space) if needs_validation else None
        self._repeats_actions = options.repeat > 1 and not traits.repeats_natively
        self._advance_batch = batch.advance
        if self._repeats_actions:
            self._advance_batch = functools.partial(repeat_action, batch, options.repeat)

        self.observation_space: Space = batch.observation_space
        """The space of one env's observation after all wrappers that have been added."""
        self.action_space: Space = batch.action_space
        """The space of one env's action as the agent passes it."""
        self._wrappers: list[Wrapper] = []
        self._step_wrappers = self._wrappers
        """Those whose `on_step` follows `_advance_batch`."""
        self._randomize: Randomize | None = None
        if options.randomize:
            self._randomize = Randomize(batch, self.features, options, ranks, seeds)
            self.resetter.reset_batch = self._randomize.reset
            self._add_wrapper(self._randomize)
        self._add_action_wrappers(options)
        self._add_episode_wrappers(simulator, episode_counts)
        self._add_observation_wrappers(traits.frame_stack)
        self.device = traits.device
        if self.device:
            self._move_to_device(self.device)
        self._action_hooks = get_hooks(self._wrappers, "before_step")
        if self._rescale_actions:
            self._action_hooks.insert(0, self._rescale_actions.before_step)
        self._begun_actions: Tree = None
        """The actions of the step that `begin_step` has started, after the action hooks."""
        self.resetter.before_hooks = get_hooks(self._wrappers, "before_reset")

    def _move_to_device(self, device: str) -> None:
        """Take the wrappers that precede the download of a step out of `_step_wrappers`."""
        for wrapper in self._wrappers:
            wrapper.move_to_device(device)
        device_wrappers = [wrapper for wrapper in self._wrappers if isinstance(wrapper, _DEVICE_WRAPPER_TYPES)]
        self._step_wrappers = [wrapper for wrapper in self._wrappers if wrapper not in device_wrappers]
        self._advance_batch = functools.partial(step_on_device, self.batch, self._get_default_obs, device_wrappers)

    def _add_action_wrappers(self, options: Options) -> None:
        """Add the wrappers that change actions."""
        if self.agents and self.agents.is_turn_based:
            reject_action_changes(options, "a turn-based game")
        action_space = self.batch.action_space
        env_action_spaces = self.features.get_per_env_spaces().action_spaces or [action_space]
        self._rescale_actions: RescaleActions | None = None
        """It is not among `_wrappers`, since `step_or_reset` can apply it to envs that are only reset."""
        if options.rescale_actions:
            rescale_actions = RescaleActions(self.observation_space, env_action_spaces)
            self.action_space = rescale_actions.action_space
            if rescale_actions.changes_actions:
                self._rescale_actions = rescale_actions
        if options.action_fn is not None:
            self._add_wrapper(ActionFn(action_space, *self._get_function_arguments(options.action_fn)))
        if options.action_delay:
            env_count = len(self._ranks)
            self._add_wrapper(ActionDelay(self.observation_space, env_action_spaces, env_count, options.action_delay))

    def _add_episode_wrappers(self, simulator: Simulator, episode_counts: Sequence[int]) -> None:
        """Add the wrappers that use or change rewards and episode ends."""
        options = simulator.options
        self._time_limit: TimeLimit | None = None
        if options.max_episode_steps:
            self._time_limit = TimeLimit(self.observation_space, len(self._ranks), options.max_episode_steps)
            self._add_wrapper(self._time_limit)

        is_clipped = [simulator.clips_rewards(rank) for rank in self._ranks]
        if any(is_clipped):
            self._add_wrapper(ClipReward(self.observation_space, is_clipped))

        self._needs_history = options.reward_fn is not None or options.termination_fn is not None
        if self._needs_history:
            history = StepHistory(self.observation_space, self.features, len(self._ranks))
            self._add_wrapper(history)
        if options.termination_fn is not None:
            self._add_wrapper(TerminationFn(history, *self._get_function_arguments(options.termination_fn)))

        self._video_capture_index = len(self._wrappers)
        self.video_captures = [
            VideoCapture(self.batch, row, rank, options.vis_interval, options.repeat, episode_counts[row])
            for row, rank in enumerate(self._ranks)
            if options.records_video(rank)
        ]
        self._wrappers += self.video_captures

        if options.reward_fn is not None:
            self._add_wrapper(RewardFn(history, self.reward_shape, *self._get_function_arguments(options.reward_fn)))

    def _get_function_arguments(self, function: Callable[[Any], Any]) -> tuple[Any, ...]:
        """Return the arguments of `UserFunction`."""
        return self.observation_space, function, self._seeds, len(self._ranks) < self._options.num_envs

    def _add_observation_wrappers(self, default_stack_size: int) -> None:
        """Add the wrappers that change observations."""
        env_spaces = self.features.get_per_env_spaces().observation_spaces
        chain = ObservationChain(self.batch, self._options, self._ranks, self._seeds, env_spaces, default_stack_size)
        for wrapper in chain.wrappers:
            self._add_wrapper(wrapper)
        self.agents = chain.agents
        self.is_float_vector = chain.is_float_vector
        self._current_players = chain.current_players
        self._needs_default_obs = chain.reads_default_obs or self._needs_history

    def _add_wrapper(self, wrapper: Wrapper) -> None:
        self._wrappers.append(wrapper)
        self.observation_space = wrapper.observation_space

    def begin_step(self, rows: np.ndarray, actions: Tree) -> None:
        """Let the batch start a step in the background. The next call must be `step`, with the same arguments."""
        if self._action_hooks:
            actions = self._run_action_hooks(rows, actions)
        self.features.begin_advance(rows, actions)
        if self._action_hooks:
            self._begun_actions = actions

    def _run_action_hooks(self, rows: np.ndarray, actions: Tree) -> Tree:
        if self._begun_actions is not None:
            actions = self._begun_actions
            self._begun_actions = None
            return actions
        for before_step in self._action_hooks:
            actions = before_step(rows, actions)
        return actions

    def step(self, rows: np.ndarray, actions: Tree) -> Step:
        """Take one agent step in the envs `rows`."""
        if self._action_hooks:
            actions = self._run_action_hooks(rows, actions)
        step = self._advance_batch(rows, actions)
        if step.obs is None or self._cast_obs:
            self._complete_step(rows, step)
        if step.score is None:  # The logs keep the simulator's reward, even if a wrapper replaces it.
            step.score = step.reward
        for wrapper in self._step_wrappers:
            wrapper.on_step(rows, step)
        if step.life_lost is not None or self.lives.has_lives:
            self.lives.record_step(rows, step)
        return step

    def step_or_reset(self, rows: np.ndarray, actions: Tree, ended: np.ndarray) -> Step | None:
        """Use the batch's `advance_or_reset`. Return None if anything here must tell a reset from a step."""
        if self._wrappers or self._repeats_actions or self.lives.has_lives or self.resetter.has_options:
            return None
        if self._rescale_actions:
            actions = self._rescale_actions.before_step(rows, actions)
        step = self.features.advance_or_reset(actions, ended)
        if step:
            self._complete_step(rows, step)
        return step

    def reset(self, rows: np.ndarray, seeds: Sequence[int | None] | None, options: dict[str, Any] | None) -> Start:
        """Start new episodes in the envs `rows`, as `reset()` does."""
        self._begun_actions = None  # Ctrl-C may have interrupted a step.
        return self._process_start(rows, self.resetter.reset(rows, seeds, options))

    def reset_or_resume(self, rows: np.ndarray) -> Start:
        """Start new episodes, or on Atari the next lives, as autoreset does."""
        start = self.lives.reset_or_resume(rows)
        if start.score is not None:
            for capture in self.video_captures:
                capture.add_score(rows, start.score)
        return self._process_start(rows, start)

    def request_videos(self, row: int, episode_count: int) -> list[Clip | CaptureFailure]:
        """Capture an env's next episodes. Return the clips of the previous request, which this one replaces."""
        captures = [wrapper for wrapper in self._wrappers if isinstance(wrapper, VideoCapture) and wrapper.row == row]
        if captures:
            capture = captures[0]
        else:
            capture = VideoCapture(self.batch, row, self._ranks[row], 0, self._options.repeat, 0)
            self._wrappers.insert(self._video_capture_index, capture)
            if self.device:
                self._step_wrappers.insert(0, capture)
        if not episode_count and capture not in self.video_captures:
            self._wrappers.remove(capture)
            if self.device:
                self._step_wrappers.remove(capture)
        clips = capture.requested_clips
        capture.requested_clips = []
        capture.requested_count = episode_count
        return clips

    def call(self, row: int, name: str, arguments: CallArguments) -> Any:
        """Call a method or read an attribute of an env. The limit of `max_episode_steps` counts as an attribute."""
        if name == TIME_LIMIT_ATTRIBUTE and self._time_limit:
            limit = self._time_limit.limits.item(row) * self._options.repeat
            return round(limit) if limit < math.inf else limit
        return self.features.call(row, name, arguments)

    def set_attr(self, row: int, name: str, value: Any) -> None:
        """Assign an attribute of an env. The limit of `max_episode_steps` counts as an attribute."""
        if name != TIME_LIMIT_ATTRIBUTE:
            self.features.set_attr(row, name, value)
            if self._randomize:
                self._randomize.update_default(row, name)
            return
        limit = check_number(name, value, 1, math.inf)
        if self._time_limit:
            if limit > self.batch.step_limit and not self._options.wrappers:
                raise ValueError(
                    f"Cannot set {name!r} to {value}: the engine was built with a limit of {self.batch.step_limit} "
                    "steps. Pass the largest limit that you need as max_episode_steps, and lower it with set_attr."
                )
            self._time_limit.limits[row] = limit / self._options.repeat
            if not self._options.wrappers:  # The user's wrappers see the limit through an attribute of this name.
                return
        try:
            self.features.call(row, name, None)
        except AttributeError:
            raise AttributeError(
                f"Cannot set {name!r}: this env has no TimeLimit wrapper. Make it with max_episode_steps."
            ) from None
        self.features.set_attr(row, name, value)

    def get_state(self, row: int) -> dict[str, Any]:
        state = {"simulator": self.features.get_state(row), "life_lost": self.lives.life_lost.item(row)}
        for wrapper in self._wrappers:
            state |= trees.download_tree(wrapper.get_state(row)) if self.device else wrapper.get_state(row)
        return state

    def set_state(self, rows: np.ndarray, state: dict[str, Any]) -> None:
        self._begun_actions = None
        self.features.set_state(rows, state["simulator"])
        self.lives.life_lost[rows] = state["life_lost"]
        self.lives.has_lives |= state["life_lost"]
        for wrapper in self._wrappers:
            wrapper.set_state(rows, state)

    def _process_start(self, rows: np.ndarray, start: Start) -> Start:
        start.obs = self._get_default_obs(rows, start.obs)
        if self._current_players:
            self._current_players.read_info(rows, start.info)
        for wrapper in self._wrappers:
            new_episode = self._all_new_episodes[: len(rows)] if start.new_episode is None else start.new_episode
            start.obs = wrapper.on_reset(rows, start.obs, new_episode)
        return start

    def _complete_step(self, rows: np.ndarray, step: Step) -> None:
        """Fetch lazy observations, and validate the results if the batch does not."""
        step.obs = self._get_default_obs(rows, step.obs)
        if self._cast_obs:
            reward_shape = rows.shape + self.reward_shape
            if step.reward.shape != reward_shape or not step.terminated.shape == step.truncated.shape == rows.shape:
                hint = f" With agents, the reward needs the shape {reward_shape}." if self.agents else ""
                raise ValueError(f"The reward, terminated and truncated of a batch each need one number per row.{hint}")
            # These are copies, since the user keeps the arrays and a plug-in may reuse its own.
            step.reward = step.reward.astype(np.float64)
            step.terminated = step.terminated.astype(bool)
            step.truncated = step.truncated.astype(bool)

    def _get_default_obs(self, rows: np.ndarray, obs: Tree) -> Tree:
        if not self._needs_default_obs:
            return None
        if obs is None:
            obs = self.features.observe(rows)
        return self._cast_obs(obs, len(rows)) if self._cast_obs else obs
