"""Helpers that test the saved states of a `Batch` directly."""

import contextlib
import inspect
import pickle

import numpy as np
from batched_support import assert_same_bytes

import envfactory
from envfactory import testing
from envfactory.preparation import prepare_run
from envfactory.utils import trees

UNBATCHED_OPTIONS = {"wrappers": [lambda env, rank: env]}


@contextlib.contextmanager
def open_batch(env_id, count, seed=0, reset=True, **options):
    """Yield the batch that `vectorized` would create for these arguments."""
    arguments = inspect.signature(envfactory.vectorized).bind(env_id, seed, count, **options)
    arguments.apply_defaults()
    simulator = prepare_run(arguments.arguments).simulators[0]
    with contextlib.closing(simulator.make_batch(range(count), range(seed, seed + count), 1)) as batch:
        if reset:
            batch.reset(np.arange(count), None, None)
        yield batch


def collect_row_rollout(batch, row, steps, seed=1, reset_every=9, sensors=()):
    """Return one row's results for seeded actions. It is reset when an episode ends and every `reset_every` steps."""
    rows = np.array([row])
    results = []
    batch.action_space.seed(seed)

    def record_result(result, *step_values):
        obs = batch.observe(rows) if result.obs is None else result.obs
        info = trees.take_rows(result.info, 0) if isinstance(result.info, dict) else result.info[0]
        readings = tuple(sensor.read(rows) for sensor in sensors)
        results.append((trees.copy_tree(obs), *step_values, readings, {key: np.asarray(info[key]) for key in info}))

    for step_number in range(1, steps + 1):
        step = batch.advance(rows, np.array([batch.action_space.sample()]))
        record_result(step, step.reward.round(10), step.terminated, step.truncated)
        if step.get_episode_over()[0] or step_number % reset_every == 0:
            record_result(batch.reset(rows, None, None))
        elif step.terminated[0]:
            record_result(batch.resume(rows))
    return tuple(results)


def is_plain_state(state):
    return "pickle" not in state and testing._is_plain_data(state)


def check_state_round_trip(source, target, rows=(0,), row=0, steps=20, **rollout_options):
    """Assert that the state of `row` in `source` reproduces its rollout in `rows` of `target`. Return the state."""
    state = source.get_state(row)
    pickled_state = pickle.dumps(state)
    expected = collect_row_rollout(source, row, steps, **rollout_options)
    target.set_state(np.array(rows), state)
    for target_row in rows:
        assert_same_bytes(collect_row_rollout(target, target_row, steps, **rollout_options), expected)
    assert pickle.dumps(state) == pickled_state
    return state
