"""A `Batch` over a list of Gymnasium envs, for every simulator that does not vectorize itself."""

import contextlib
import copy
import functools
import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

import numpy as np
from gymnasium import Env, Wrapper, spaces
from gymnasium.error import ResetNeeded
from gymnasium.wrappers import TimeLimit

from envfactory.config.options import Options
from envfactory.config.sensors import SensorSpec, get_canonical_name
from envfactory.core.agents import AgentLayout, check_same_agents, get_reward_shape, require_single_agent
from envfactory.core.batch import Batch, Camera, Start, Step
from envfactory.core.batch_features import call_attribute
from envfactory.core.env_spaces import PerEnvSpaces, merge_env_spaces
from envfactory.core.errors import OptionError, RowError, make_state_mismatch_error
from envfactory.core.fields import stack_field_values
from envfactory.core.sensors import Sensor
from envfactory.serialization.env_state import StateSaver
from envfactory.single_env.attributes import set_env_attribute
from envfactory.single_env.base_env_monitor import BaseEnvMonitor
from envfactory.single_env.env_fields import read_env_field, write_env_fields
from envfactory.single_env.frame_sensor import measure_frame_size, needs_frame_size, set_frame_size
from envfactory.single_env.rendering import render_frame, render_video_frame
from envfactory.single_env.sensor_env import SensorEnv, SensorWrapper, get_sensor_factories
from envfactory.utils import private, trees
from envfactory.utils.dtypes import make_stack_fn, stack_rewards
from envfactory.utils.standalone.global_rngs import GlobalRngs
from envfactory.utils.trees import Tree

GLOBAL_RNGS_KEY = "global_rngs"
"""The optional entry of a saved state that holds the env's global generators."""


class EnvBatch(Batch):
    """Steps its envs sequentially, each with a private copy of the global random generators."""

    def __init__(self, make_env: Callable[[int], Env], ranks: range, seeds: Sequence[int], options: Options) -> None:
        self._envs: list[Any] = []
        self._base_envs: list[Any] = []
        """The simulator's envs, below the user's wrappers."""
        self._monitors: list[BaseEnvMonitor] = []
        """Empty unless there are `wrappers`."""
        self.state_savers: list[StateSaver] = []
        self._unwrapped_object_ids: set[int] = set()
        self._pending_seeds = dict(enumerate(seeds))
        """The seed of each row that has not been reset yet."""
        self._reads_base_envs = False
        self._rngs = GlobalRngs(seeds)
        self._frame_size: Any = None
        try:
            _call_per_row(range(len(ranks)), lambda row: self._construct_env(make_env, row, ranks[row], options))
            self._rngs.scan(*self._envs, ignored=[options])
            layouts = list(map(_get_agent_layout, self._base_envs))
            check_same_agents([f"rank {rank}" for rank in ranks], layouts)
            merged_spaces = merge_env_spaces(
                ranks,
                [env.observation_space for env in self._envs],
                [env.action_space for env in self._envs],
                options.rescale_actions,
            )
        except BaseException:
            with contextlib.suppress(Exception):  # An error in close would hide the original one.
                self.close()
            raise
        env = self._envs[0]
        # The spaces are copied, since their random generators are part of the env's state.
        self.observation_space, self.action_space, self._per_env_spaces = copy.deepcopy(merged_spaces)
        self.step_limit = max(map(_get_step_limit, self._envs))
        if isinstance(env.unwrapped, SensorEnv):
            self.step_seconds = env.unwrapped.dt
        else:
            self.step_seconds = 1 / (env.metadata.get("render_fps") or 30)
        self._stack_observations = make_stack_fn(self.observation_space)
        self.agents = layouts[0]
        self._stack_rewards: Callable[[Sequence[Any], np.ndarray], Any] = stack_rewards
        if self.agents:
            reward_space = spaces.Box(-np.inf, np.inf, get_reward_shape(self.agents), np.float64)
            self._stack_rewards = make_stack_fn(reward_space, "reward")
        self._observes_lazily = all(isinstance(env, SensorEnv) for env in self._envs)
        self._sensor_factories = [get_sensor_factories(base_env) for base_env in self._base_envs]
        for factories in self._sensor_factories:
            set_frame_size(factories, self._frame_size)
        self.sensors = {name: functools.partial(self._make_sensor, name) for name in self._list_sensor_names()}

    def get_per_env_spaces(self) -> PerEnvSpaces:
        return self._per_env_spaces

    def _list_sensor_names(self) -> list[str]:
        """Return the sensors that no entry of a Dict observation shadows. Wrappers may have changed the entries."""
        entry_names = set()
        if isinstance(self.observation_space, spaces.Dict) and not self._observes_lazily:
            entry_names = set(map(get_canonical_name, self.observation_space))
        return [name for name in self._sensor_factories[0] if name not in entry_names]

    def _construct_env(self, make_env: Callable[[int], Env], row: int, rank: int, options: Options) -> None:
        env = self._rngs.call("construct", row, make_env, rank)
        if row == 0 and needs_frame_size(env, get_sensor_factories(env), options):
            self._frame_size = self._rngs.call("construct", row, measure_frame_size, env, rank, options)
            self._rngs.seed(row, self._pending_seeds[row])
            env = self._rngs.call("construct", row, make_env, rank)
        if options.wrappers:
            self._rngs.call("construct", row, self._add_env, env, rank, options)
        else:
            self._add_env(env, rank, options)

    def _add_env(self, env: Env, rank: int, options: Options) -> None:
        self._envs.append(env)
        self._base_envs.append(env)
        if id(env.unwrapped) in self._unwrapped_object_ids:
            raise OptionError(f"Rank {rank} got the same env as another. The function must build a new one each time.")
        self._unwrapped_object_ids.add(id(env.unwrapped))
        if options.wrappers:
            alternative = "Pass a function that returns the wrapped PettingZoo env as env_id, or use preprocessing_fn."
            require_single_agent(_get_agent_layout(env), "`wrappers`", alternative)
            env = BaseEnvMonitor(env, options)
            self._monitors.append(env)
        for wrap in options.wrappers:
            env = wrap(env, rank)
            if not isinstance(env, Env):
                raise OptionError(f"Each of wrappers must be fn(env, rank) -> env, but one returned {env!r}.")
            self._envs[-1] = env
        self.state_savers.append(StateSaver(env))

    def _map_rows(self, operation: str, rows: Sequence[int], function: Callable[[int], Any]) -> list[Any]:
        """Return `function(row)` for each of `rows`, called with the global generators of that row."""
        if operation in self._rngs.direct_operations:
            return _call_per_row(rows, function)
        with contextlib.closing(self._rngs.iterate(operation, rows, rows)) as iterator:
            return _call_per_row(iterator, function)

    def reset(self, rows: np.ndarray, seeds: Sequence[int | None] | None, options: dict[str, Any] | None) -> Start:
        observations = []
        infos = []
        row_list = rows.tolist()
        if seeds is not None:
            for row, seed in zip(row_list, seeds, strict=True):
                if seed is not None:
                    self._rngs.seed(row, seed)
        iterator = None if "reset" in self._rngs.direct_operations else self._rngs.iterate("reset", row_list, row_list)
        try:
            for index, row in enumerate(iterator or row_list):
                env = self._envs[row]
                seed = self._pending_seeds.pop(row, None)
                if seeds is not None and seeds[index] is not None:
                    seed = seeds[index]
                reset_env = env.reset_without_observation if self._observes_lazily else env.reset
                if self._monitors:
                    self._monitors[row].begin_outer_reset()
                observation, info = reset_env(seed=seed, options=trees.copy_tree(options) if options else options)
                if self._monitors and not self._monitors[row].end_outer_reset():
                    self._close_replaced_env(row)
                observations.append(observation)
                infos.append(info)
        except Exception as error:
            raise RowError(row_list[len(observations)]) from error
        finally:
            if iterator:
                iterator.close()
        return Start(None if self._observes_lazily else self._stack_observations(observations, rows), infos)

    def _close_replaced_env(self, row: int) -> None:
        """Close the simulator's env if one of the user's wrappers has returned a different env instead."""
        env = self._envs[row]
        base_env = self._base_envs[row]
        if env.unwrapped is base_env.unwrapped:
            return
        if self._reads_base_envs:
            raise OptionError(
                "One of wrappers returns another env, so sensors and lives would be read from one that never "
                "steps. Pass a function that makes your env as env_id."
            )
        self._base_envs[row] = env
        base_env.close()

    def advance(self, rows: np.ndarray, actions: Tree) -> Step:
        envs = self._envs
        row_count = len(rows)
        if row_count < len(envs):
            envs = [envs[row] for row in rows.tolist()]
        if type(actions) is not np.ndarray:
            actions = trees.unstack_tree(actions, row_count)
        observes_lazily = self._observes_lazily
        observations = []
        rewards = []
        infos: list[Any] = []
        terminated = np.zeros(row_count, bool)
        truncated = np.zeros(row_count, bool)
        iterator = None if "step" in self._rngs.direct_operations else self._rngs.iterate("step", rows.tolist(), envs)
        try:
            for index, env in enumerate(iterator or envs):
                if observes_lazily:
                    result = (None, *env.step_without_observation(actions[index]))
                else:
                    result = env.step(actions[index])
                if len(result) != 5:
                    raise ValueError("step() must return five values, as in Gymnasium. shimmy converts old Gym envs.")
                observation, reward, is_terminated, is_truncated, info = result
                observations.append(observation)
                rewards.append(reward)
                infos.append(info)
                if is_terminated or is_truncated:
                    terminated[index] = bool(is_terminated)
                    truncated[index] = bool(is_truncated)
        except Exception as error:
            raise RowError(rows[index]) from error
        finally:
            if iterator:
                iterator.close()
        obs = None if observes_lazily else self._stack_observations(observations, rows)
        step = Step(obs, self._stack_rewards(rewards, rows), terminated, truncated, infos)
        if self._monitors:
            outcomes = zip(rows.tolist(), step.reward.tolist(), terminated | truncated, strict=True)
            scores = [self._monitors[row].end_outer_step(reward, has_ended) for row, reward, has_ended in outcomes]
            step.score = np.array(scores)
        return step

    def observe(self, rows: np.ndarray) -> Tree:
        observations = self._map_rows("observe", rows.tolist(), lambda row: self._envs[row].observe())
        return self._stack_observations(observations, rows)

    def _make_sensor(self, name: str, spec: SensorSpec) -> Sensor:
        self._reads_base_envs = True
        all_rows = range(len(self._envs))
        env_sensors = self._map_rows(f"open {name}", all_rows, lambda row: self._sensor_factories[row][name](spec))
        space = env_sensors[0].space
        stack_readings = make_stack_fn(space, f"observation[{name!r}]")
        operation = f"read {name}"

        def read_sensor(rows: np.ndarray) -> Tree:
            return stack_readings(self._map_rows(operation, rows.tolist(), lambda row: env_sensors[row].read()), rows)

        return Sensor(space, read_sensor, env_sensors[0].has_agent_axis)

    def render(self, rows: np.ndarray) -> Sequence[np.ndarray]:
        return self._map_rows("render", rows.tolist(), lambda row: render_frame(self._envs[row]))

    def camera(self, row: int) -> Camera:
        base_env = self._base_envs[row]
        if isinstance(base_env, SensorEnv | SensorWrapper):
            camera = base_env.make_camera()
        else:
            camera = Camera(lambda: render_video_frame(self._envs[row]))
        return Camera(functools.partial(self._rngs.call_and_discard, row, camera.capture), camera.render_frames)

    def get_attr(self, row: int, name: str) -> Any:
        return self._envs[row].get_wrapper_attr(name)

    def set_attr(self, row: int, name: str, value: Any) -> None:
        self._rngs.scan(value)
        self._rngs.call(f"set {name}", row, set_env_attribute, self._envs[row], name, value)

    def call(self, row: int, name: str, arguments: Any) -> Any:
        return self._rngs.call(f"call {name}", row, call_attribute, self.get_attr, row, name, arguments)

    def read_field(self, rows: np.ndarray, name: str) -> np.ndarray:
        values = [self._rngs.call(f"get {name}", row, read_env_field, self._envs[row], name) for row in rows.tolist()]
        return stack_field_values(values, name)

    def write_fields(self, rows: np.ndarray, values: Mapping[str, np.ndarray]) -> None:
        for index, row in enumerate(rows.tolist()):
            env_values = {name: column[index] for name, column in values.items()}
            self._rngs.call("write_fields", row, write_env_fields, self._envs[row], env_values)

    def get_python_env_rows(self) -> Iterable[int]:
        return range(len(self._envs))

    def apply(self, rows: np.ndarray, fn: Callable[[Any], Any]) -> list[Any]:
        return self._map_rows("apply", rows.tolist(), lambda row: fn(self._envs[row]))

    def get_state(self, row: int) -> Any:
        if row in self._pending_seeds:
            raise ResetNeeded("An env has no state before its first reset.")
        state = self._rngs.call("get_state", row, self.state_savers[row].get_state)
        rng_state = self._rngs.get_state(row)
        return state if rng_state is None else state | {GLOBAL_RNGS_KEY: rng_state}

    def check_state(self, row: int, state: Any) -> None:
        self.state_savers[row].prepare_restore(state)
        if GLOBAL_RNGS_KEY in state:
            self._prepare_rng_state(state)

    def _prepare_rng_state(self, state: dict[str, Any]) -> tuple[int, dict[str, Any]]:
        try:
            return self._rngs.prepare_state(state[GLOBAL_RNGS_KEY])
        except Exception as error:
            raise make_state_mismatch_error(error) from error

    def set_state(self, rows: np.ndarray, state: Any) -> None:
        restore_fns = {row: self.state_savers[row].prepare_restore(state) for row in rows.tolist()}
        rng_states = {row: self._prepare_rng_state(state) for row in restore_fns if GLOBAL_RNGS_KEY in state}
        self._map_rows("set_state", list(restore_fns), lambda row: restore_fns[row]())
        for row, rng_state in rng_states.items():
            self._rngs.set_state(row, rng_state)
        for row in restore_fns:
            self._pending_seeds.pop(row, None)

    def close(self) -> None:
        with contextlib.ExitStack() as exit_stack:  # It closes every env, even if one raises.
            while self._envs:
                exit_stack.callback(self._envs.pop(0).close)


def _call_per_row(rows: Iterable[int], function: Callable[[int], Any]) -> list[Any]:
    """Return `function(row)` for each of `rows`, and attribute an exception to its row."""
    results = []
    for row in rows:
        try:
            results.append(function(row))
        except Exception as error:
            raise RowError(row) from error
    return results


def _get_agent_layout(env: Env) -> AgentLayout | None:
    return env.agent_layout if isinstance(env, SensorEnv) else None


def _get_step_limit(env: Env) -> float:
    """Return the lowest time limit of `env` and its wrappers, or infinity if there is none."""
    if not isinstance(env, Wrapper):
        return env.step_limit if isinstance(env, SensorEnv) else math.inf
    wrapper_limit = private.get_max_episode_steps(env) if isinstance(env, TimeLimit) else math.inf
    return min(wrapper_limit, _get_step_limit(env.env))
