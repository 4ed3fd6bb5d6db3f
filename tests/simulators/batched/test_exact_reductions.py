"""The reductions of `exact` equal NumPy's on each row."""

import numpy as np
import pytest
from batched_support import assert_same_bytes
from hypothesis import given, settings
from hypothesis import strategies as st
from hypothesis.extra.numpy import arrays

from envfactory.tasks import exact


@settings(max_examples=50, deadline=None, derandomize=True)
@given(arrays(bool, st.tuples(st.integers(1, 4), st.integers(1, 4))))
def test_all_columns_matches_numpy(x):
    assert_same_bytes(exact.all_columns(x), np.all(x, axis=1))


@pytest.mark.parametrize("weight_row_count", [1, 50])
def test_average_matches_einsum_of_each_row(weight_row_count):
    rng = np.random.default_rng(0)
    vectors = rng.normal(size=(50, 14, 3))
    weights = rng.uniform(0.1, 9, (weight_row_count, 14))
    expected = [
        np.einsum("b,bj->j", row_weights, row_vectors) / row_weights.sum()
        for row_weights, row_vectors in zip(np.broadcast_to(weights, (50, 14)), vectors, strict=True)
    ]
    assert_same_bytes(exact.average(vectors, weights), np.array(expected))
