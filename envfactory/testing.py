"""The conformance suite for simulators, plug-ins included."""

import contextlib
import copy
import functools
import inspect
from collections.abc import Iterator, Sized
from typing import Any, NamedTuple

import numpy as np
from gymnasium import Space
from gymnasium.utils.env_checker import data_equivalence
from gymnasium.vector.utils import batch_space

from envfactory.config.sensors import DEFAULT_SENSOR_NAME
from envfactory.config.validation import check_int
from envfactory.core.agents import AGENT_MASK_KEY, AGENT_TERMINATED_KEY, CURRENT_PLAYER_KEY, get_reward_shape
from envfactory.core.batch import Batch, Start, Step
from envfactory.core.batch_features import BatchFeatures
from envfactory.core.errors import EnvError, NoSavedStates, RowError
from envfactory.core.legal_actions import replace_illegal_actions
from envfactory.factory import vectorized
from envfactory.preparation import EnvId, prepare_run
from envfactory.utils import trees
from envfactory.utils.dtypes import make_stack_fn
from envfactory.vector.env import FactoryVectorEnv

_SEED = 7
_MIN_STEPS = 3
_RESERVED_OPTIONS = ("seed", "num_envs", "num_processes", "backend", "num_workers", "autoreset_mode")


def check_simulator(env_id: EnvId, steps: int = 60, **options: Any) -> None:
    """Run a task with random actions, and report every rule that its simulator breaks.

    Args:
        env_id: An ID, or a function that returns a Gymnasium env.
        steps: The number of steps per rollout. It should be enough to reach the time limit twice.
        **options: Further arguments of `vectorized`.

    Raises:
        AssertionError: The message has one line per broken rule.
        TypeError: `options` has an argument that the suite sets itself, such as `seed` or `backend`.
        EnvError: The simulator raised an exception. In the main process, the exception may also arrive unwrapped.

    Example:
        >>> check_simulator("Gym_CartPole-v1")
    """
    reserved_names = [name for name in _RESERVED_OPTIONS if name in options]
    if reserved_names:
        raise TypeError(f"check_simulator() sets {', '.join(reserved_names)} itself.")
    _ConformanceSuite(env_id, check_int("steps", steps, _MIN_STEPS), options).run_checks()


class _StepRecord(NamedTuple):
    obs: Any
    reward: np.ndarray
    terminated: np.ndarray
    truncated: np.ndarray
    final_obs: list[Any]


class _Rollout(NamedTuple):
    first_obs: Any
    steps: list[_StepRecord]


class _ConformanceSuite:
    def __init__(self, env_id: EnvId, step_count: int, options: dict[str, Any]) -> None:
        self._env_id = env_id
        self._step_count = step_count
        self._options: dict[str, Any] = options | {"seed": _SEED, "num_envs": 2}
        arguments = inspect.signature(vectorized).bind(env_id, **self._options)
        arguments.apply_defaults()
        self._simulator = prepare_run(arguments.arguments).simulators[0]
        process_per_env = self._simulator.traits().process_per_env
        self._options["backend"] = "process" if process_per_env else "inline"
        self._batch_size = 1 if process_per_env else 2
        self._violations: dict[str, str] = {}
        """The first message for each broken rule."""
        self._sensor_names: list[str] = []

    def run_checks(self) -> None:
        """Run every check, even after one has failed.

        Raises:
            AssertionError: At least one rule is broken.
        """
        checks = (
            self._check_batch_results,
            self._check_saved_states,
            self._check_unknown_setting,
            self._check_seeding,
            self._check_env_independence,
            self._check_workers,
            self._check_time_limit,
            self._check_sensors,
        )
        first_error = None
        for check in checks:
            try:
                check()
            except Exception as error:
                cause: BaseException = error
                if isinstance(error, RowError) and error.__cause__:
                    cause = error.__cause__
                if not self._violations:  # Otherwise it is probably a consequence of a broken rule.
                    raise cause from cause.__cause__
                first_error = first_error or cause
        if self._violations:
            lines = [f"{self._simulator.options.env_id}: {message}" for message in self._violations.values()]
            if first_error:
                lines.append("Some checks could not finish, so more rules may be broken.")
            raise AssertionError("\n".join(lines)) from first_error

    def _check_rule(self, is_satisfied: Any, rule: str, details: str = "") -> bool:
        if not is_satisfied:
            self._violations.setdefault(rule, f"{rule}{details}.")
        return bool(is_satisfied)

    def _make_envs(self, **overrides: Any) -> FactoryVectorEnv:
        return vectorized(self._env_id, **self._options | overrides)

    def _make_batch(self, first_seed: int) -> contextlib.closing[Batch]:
        seeds = list(range(first_seed, first_seed + self._batch_size))
        return contextlib.closing(self._simulator.make_batch(range(self._batch_size), seeds, 1))

    @functools.cached_property
    def _reference(self) -> _Rollout:
        """The rollout that the checks compare with."""
        with self._make_envs() as envs:
            self._sensor_names = [name for name in envs.sensor_names if name != DEFAULT_SENSOR_NAME]
            return _collect_rollout(envs, self._step_count, _SEED)

    def _check_batch_results(self) -> None:
        """Check the batch directly, since the vector env would cast or broadcast wrong results."""
        with self._make_batch(_SEED) as batch:
            recent_results: list[tuple[Any, Any]] = []
            for rows, result in _generate_batch_results(batch, self._batch_size, self._step_count):
                rule = "reset must return a Start and advance a Step"
                if not self._check_rule(isinstance(result, Start | Step), rule, f", not a {type(result).__name__}"):
                    return
                if result.obs is None:
                    result.obs = BatchFeatures(batch).observe(rows)
                self._check_observations(batch.observation_space, len(rows), result)
                if batch.agents:
                    self._check_agent_entries(batch.agents.is_turn_based, _get_row_info(batch, result, 0))
                if isinstance(result, Step):
                    self._check_step_arrays(len(rows), get_reward_shape(batch.agents), result)
                is_unchanged = all(_are_equal(arrays, snapshot) for arrays, snapshot in recent_results)
                self._check_rule(is_unchanged, "arrays that were returned earlier have changed. Return new ones")
                arrays = [getattr(result, field, None) for field in ("obs", "reward", "terminated", "truncated")]
                recent_results = [*recent_results[-1:], (arrays, copy.deepcopy(arrays))]

    def _check_observations(self, space: Space, row_count: int, result: Start | Step) -> None:
        leaf_spaces = trees.space_to_tree(space)
        ordered_obs = trees.map_leaves(lambda _, leaf: leaf, leaf_spaces, result.obs)
        for leaf_space, array in zip(trees.iterate_leaves(leaf_spaces), trees.iterate_leaves(ordered_obs), strict=True):
            has_row_count = isinstance(array, np.ndarray) and len(array) == row_count
            details = f" with one entry for each of the {row_count} rows requested"
            if not self._check_rule(has_row_count, "observations must be arrays", details):
                continue
            for value in array:
                if not leaf_space.contains(value):
                    self._check_rule(False, f"an observation lies outside its space, {leaf_space}", f": {value!r}")
        columns: Any = trees.iterate_leaves(result.info) if isinstance(result.info, dict) else [result.info]
        has_row_count = all(isinstance(column, Sized) and len(column) == row_count for column in columns)
        self._check_rule(has_row_count, "info needs one entry per row")

    def _check_agent_entries(self, is_turn_based: bool, info: dict[str, Any]) -> None:
        keys = [AGENT_MASK_KEY, AGENT_TERMINATED_KEY, *([CURRENT_PLAYER_KEY] if is_turn_based else [])]
        self._check_rule(info.keys() >= set(keys), f"with agents, every info needs the entries {keys}")

    def _check_step_arrays(self, row_count: int, reward_shape: tuple[int, ...], step: Step) -> None:
        for name, dtype_kinds in (("reward", "fiu"), ("terminated", "b"), ("truncated", "b")):
            array = getattr(step, name)
            shape = (row_count, *reward_shape) if name == "reward" else (row_count,)
            is_valid = isinstance(array, np.ndarray) and array.shape == shape and array.dtype.kind in dtype_kinds
            expected = f"{' by '.join(map(str, shape))} {'booleans' if dtype_kinds == 'b' else 'numbers'}"
            self._check_rule(is_valid, f"{name} must be an array", f" of {expected}, not {array!r}")
        self._check_rule(np.isfinite(step.reward).all(), "rewards must be finite", f", not {step.reward}")

    def _check_saved_states(self) -> None:
        """Load the first env's state into the last env of a new batch, where it must continue identically."""
        with self._make_batch(_SEED) as batch:
            start = batch.reset(np.arange(self._batch_size), None, None)
            _, info = _step_single_env(batch, 0, _MIN_STEPS, _get_row_info(batch, start, 0))
            try:
                state = BatchFeatures(batch).get_state(0)
            except NoSavedStates:
                return
            self._check_rule(_is_plain_data(state), "a state must be plain data: numbers, text, bytes and arrays")
            snapshot = copy.deepcopy(state)
            expected, _ = _step_single_env(batch, 0, self._step_count, info)
        last_row = self._batch_size - 1
        with self._make_batch(_SEED + 2) as batch:
            for _ in range(2):
                BatchFeatures(batch).set_state(np.array([last_row]), state)
                is_replayed = _are_equal(_step_single_env(batch, last_row, self._step_count, info)[0], expected)
                self._check_rule(_are_equal(state, snapshot), "a state must share no arrays with the env. Copy them")
                self._check_rule(
                    is_replayed, "a state must determine everything that follows it, later episodes included"
                )

    def _check_unknown_setting(self) -> None:
        settings = {**(self._options.get("env_specific_kwargs") or {}), "no_such_setting": 1}
        with contextlib.suppress(ValueError, TypeError, EnvError), self._make_envs(env_specific_kwargs=settings):
            self._check_rule(False, "an unknown key in env_specific_kwargs must be rejected")

    def _check_seeding(self) -> None:
        reference = self._reference
        with self._make_envs() as envs:
            unseeded = _collect_rollout(envs, self._step_count)
            reseeded = _collect_rollout(envs, self._step_count, _SEED)
            first_observations = [_collect_first_observations(envs, seed) for seed in (_SEED, _SEED + 100)]
        self._check_rule(_are_equal(reference, reseeded), "two resets with one seed must give the same rollout")
        rule = "a first reset with no seed must use the seed it was built with"
        self._check_rule(_are_equal(reference, unseeded), rule)
        is_random = not all(_are_equal(obs, first_observations[0][0]) for obs in first_observations[0])
        ignores_seed = is_random and _are_equal(*first_observations)
        self._check_rule(not ignores_seed, "first observations are random, but another seed gives the same ones")

    def _check_env_independence(self) -> None:
        """Step env 1 alone, and reset env 0 between the steps."""
        expected_steps = self._reference.steps[: self._step_count // _MIN_STEPS]
        with self._make_envs() as envs:
            envs.reset(seed=_SEED)
            for samples, expected in zip(_sample_actions(envs, len(expected_steps)), expected_steps, strict=True):
                _, info = envs.reset(options={"reset_mask": np.array([True, False])})
                actions = replace_illegal_actions(envs.agent_layout, envs.single_action_space, samples, info)
                actual = envs.step(_select_env_1(envs.single_action_space, actions), env_ids=[1])[:4]
                expected_obs = _select_env_1(envs.single_observation_space, expected.obs)
                expected_arrays = (expected_obs, expected.reward[1:], expected.terminated[1:], expected.truncated[1:])
                rule = "an env must not depend on the steps and resets of other envs"
                self._check_rule(_are_equal(actual, expected_arrays), rule)

    def _check_workers(self) -> None:
        reference = self._reference
        with self._make_envs(backend="process", num_workers=2) as envs:
            rollout = _collect_rollout(envs, self._step_count, _SEED)
        self._check_rule(_are_equal(rollout, reference), "results must be the same in workers, for any num_workers")

    def _check_time_limit(self) -> None:
        limit = _infer_time_limit(self._reference)
        if limit is None:
            return
        with self._make_envs(max_episode_steps=limit + 1) as envs:
            truncates_early = any(step.truncated.any() for step in _collect_rollout(envs, limit, _SEED).steps)
        self._check_rule(not truncates_early, "with max_episode_steps set, the simulator must drop its own time limit")

    def _check_sensors(self) -> None:
        expected_steps = self._reference.steps[:_MIN_STEPS]
        names = self._sensor_names
        if not names:
            return
        with self._make_envs(sensors=names, render_mode="rgb_array" if "rgb" in names else None) as envs:
            rollout = _collect_rollout(envs, _MIN_STEPS, _SEED)
            observations = [rollout.first_obs, *(step.obs for step in rollout.steps)]
            for name, space in trees.space_to_tree(envs.single_observation_space).items():
                batched_space = batch_space(trees.tree_to_space(space), 2)
                is_in_space = all(batched_space.contains(obs[name]) for obs in observations)
                self._check_rule(is_in_space, f"a reading of the sensor {name!r} lies outside its space, {space}")
            frames = envs.render() if envs.render_mode else ()
        for frame in frames:
            is_rgb = frame.dtype == np.uint8 and frame.shape[2:] == (3,)
            self._check_rule(is_rgb, "a frame must be (H, W, 3) uint8", f", not {frame.shape} {frame.dtype}")
        for actual, expected in zip(rollout.steps, expected_steps, strict=True):
            rule = "reading sensors must not change rewards or episode ends"
            self._check_rule(_are_equal(actual[1:4], expected[1:4]), rule)


def _generate_batch_results(batch: Batch, row_count: int, step_count: int) -> Iterator[tuple[np.ndarray, Start | Step]]:
    """Alternately step all envs and only the last one, and reset those that end.

    Yields:
        The rows of each call, and its result.
    """
    all_rows = np.arange(row_count)
    stack_actions = make_stack_fn(batch.action_space)
    latest_results: dict[int, tuple[Start | Step, int]] = {}

    def record_result(rows: np.ndarray, result: Start | Step) -> tuple[np.ndarray, Start | Step]:
        latest_results.update({row: (result, position) for position, row in enumerate(rows.tolist())})
        return rows, result

    batch.action_space.seed(_SEED)
    yield record_result(all_rows, batch.reset(all_rows, None, None))
    for index in range(step_count):
        rows = all_rows[-1:] if index % 2 else all_rows
        actions = [_sample_legal_action(batch, _get_row_info(batch, *latest_results[row])) for row in rows.tolist()]
        step = batch.advance(rows, stack_actions(actions, None))
        yield record_result(rows, step)
        episode_over = step.get_episode_over().astype(bool)
        resumed_rows = rows[step.terminated.astype(bool) & ~episode_over]
        if len(resumed_rows):
            yield resumed_rows, BatchFeatures(batch).resume(resumed_rows)
        if episode_over.any():
            yield record_result(rows[episode_over], batch.reset(rows[episode_over], None, None))


def _get_row_info(batch: Batch, result: Start | Step, position: int) -> dict[str, Any]:
    """Return one row's info if the batch has agents, since it may then restrict the actions."""
    if batch.agents is None:
        return {}
    return trees.take_rows(result.info, position) if isinstance(result.info, dict) else result.info[position]


def _sample_legal_action(batch: Batch, info: dict[str, Any]) -> Any:
    return replace_illegal_actions(batch.agents, batch.action_space, batch.action_space.sample(), info)


def _step_single_env(batch: Batch, row: int, step_count: int, info: dict[str, Any]) -> tuple[list[Any], dict[str, Any]]:
    """Return the results of random steps of one env, which is also reset halfway, and the successor of its `info`."""
    rows = np.array([row])
    stack_actions = make_stack_fn(batch.action_space)
    results = []
    batch.action_space.seed(_SEED)
    for index in range(step_count):
        step = batch.advance(rows, stack_actions([_sample_legal_action(batch, info)], None))
        info = _get_row_info(batch, step, 0)
        obs = BatchFeatures(batch).observe(rows) if step.obs is None else step.obs
        results.append(trees.copy_tree((obs, step.reward, step.terminated, step.truncated)))
        if step.get_episode_over()[0] or index == step_count // 2:
            info = _get_row_info(batch, batch.reset(rows, None, None), 0)
        elif step.terminated[0]:
            BatchFeatures(batch).resume(rows)
    return results, info


def _is_plain_data(data: Any) -> bool:
    if type(data) is dict:
        return all(type(key) is str and _is_plain_data(value) for key, value in data.items())
    if type(data) in (list, tuple):
        return all(map(_is_plain_data, data))
    if isinstance(data, np.ndarray | np.generic):
        return not data.dtype.hasobject
    return type(data) in (type(None), bool, int, float, str, bytes)


def _sample_actions(envs: FactoryVectorEnv, step_count: int) -> list[Any]:
    envs.action_space.seed(_SEED)
    return [envs.action_space.sample() for _ in range(step_count)]


def _collect_rollout(envs: FactoryVectorEnv, step_count: int, seed: int | None = None) -> _Rollout:
    first_obs, info = envs.reset(seed=seed)
    rollout = _Rollout(first_obs, [])
    for samples in _sample_actions(envs, step_count):
        actions = replace_illegal_actions(envs.agent_layout, envs.single_action_space, samples, info)
        obs, reward, terminated, truncated, info = envs.step(actions)
        rollout.steps.append(_StepRecord(obs, reward, terminated, truncated, list(info.get("final_obs", ()))))
    return rollout


def _collect_first_observations(envs: FactoryVectorEnv, seed: int) -> list[Any]:
    """Return the observations of a reset with `seed`, and of four more without a seed."""
    return [envs.reset(seed=reset_seed)[0] for reset_seed in (seed, None, None, None, None)]


def _infer_time_limit(rollout: _Rollout) -> int | None:
    """Return the length at which several episodes were truncated, if no episode was longer."""
    lengths = np.zeros(2, int)
    max_length = 0
    truncated_lengths = []
    for step in rollout.steps:
        lengths += 1
        max_length = max(max_length, lengths.max())
        truncated_lengths += lengths[step.truncated].tolist()
        lengths[step.terminated | step.truncated] = 0
    has_limit = len(truncated_lengths) > 1 and min(truncated_lengths) == max_length
    return int(max_length) if has_limit else None


def _select_env_1(space: Space, values: Any) -> Any:
    return trees.map_leaves(lambda _, leaf: leaf[1:2], trees.space_to_tree(space), values)


def _are_equal(first: Any, second: Any) -> bool:
    return data_equivalence(first, second, exact=True)
