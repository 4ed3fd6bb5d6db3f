"""Checkpoints and pickled states that an earlier release stored continue with the results that it computed."""

import gzip
import json
import pickle

import numpy as np
import pytest
from stored_envs import CASES, DIRECTORY, ROLLOUT_LENGTH, STATE_LIST_CASES, flatten_results, get_checkpoint_path
from support import continue_rollout, skip_if_missing

from envfactory import vectorized


def parametrize_cases(names):
    return pytest.mark.parametrize(
        "name", [pytest.param(name, marks=skip_if_missing(*CASES[name].modules)) for name in names]
    )


def assert_matches_stored(results, file_name, is_rendered=False):
    """Compare with a stored rollout. It may lack info keys that were added later."""
    actual_arrays = flatten_results(results)
    expected_arrays = json.loads(gzip.decompress((DIRECTORY / file_name).read_bytes()))
    assert expected_arrays
    for path, (dtype, values) in expected_arrays.items():
        actual = actual_arrays[path]
        expected = np.array(values, dtype)
        assert (actual.dtype, actual.shape) == (expected.dtype, expected.shape), path
        if expected.dtype.kind == "f":
            np.testing.assert_allclose(actual, expected, rtol=1e-6, atol=1e-9, err_msg=path)
        elif is_rendered and expected.dtype == np.uint8:
            assert np.abs(actual.astype(int) - expected).mean() < 1, path
        else:
            np.testing.assert_array_equal(actual, expected, err_msg=path)


@parametrize_cases(CASES)
def test_a_stored_checkpoint_continues_with_the_stored_rollout(name):
    case = CASES[name]
    path = get_checkpoint_path(name)
    if case.has_bytecode and not path.exists():
        pytest.skip("the stored bytecode is for Python 3.11 and 3.12")
    with vectorized(**case.arguments) as envs:
        results = [envs.restore(path.read_bytes()), *continue_rollout(envs, ROLLOUT_LENGTH)]
    assert_matches_stored(results, f"{name}.rollout.json.gz", case.is_rendered)


@parametrize_cases(STATE_LIST_CASES)
def test_pickled_states_continue_with_the_stored_rollout(name):
    states = pickle.loads(gzip.decompress((DIRECTORY / f"{name}.states.pickle.gz").read_bytes()))
    with vectorized(**CASES[name].arguments) as envs:
        envs.reset()
        results = [envs.set_state(states), *continue_rollout(envs, ROLLOUT_LENGTH)]
    assert_matches_stored(results, f"{name}.states.rollout.json.gz")


def test_a_pickled_normalizer_has_the_statistics_of_the_checkpoint():
    normalizer = pickle.loads((DIRECTORY / "several-tasks.normalizer.pickle").read_bytes())
    with vectorized(**CASES["several-tasks"].arguments) as envs:
        envs.restore(get_checkpoint_path("several-tasks").read_bytes())
        expected = envs.normalizer.get_state()
        envs.normalizer = normalizer
        assert envs.normalizer.get_state() == expected
