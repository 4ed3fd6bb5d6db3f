"""`describe_value`: equal settings have equal descriptions, and different settings have different ones."""

import argparse
import collections
import functools
import json
import pathlib

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from envfactory.serialization.describe import describe_value

json_values = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats(allow_nan=False) | st.text(),
    lambda items: st.lists(items).map(tuple) | st.dictionaries(st.text(), items),
    max_leaves=8,
)


@settings(derandomize=True, deadline=None, database=None, max_examples=50)
@given(json_values)
def test_description_survives_json_round_trip(value):
    assert describe_value(json.loads(json.dumps(value, sort_keys=True))) == describe_value(value)


@pytest.mark.parametrize(
    ("first", "second"),
    [
        (np.float64(0.5), 0.5),
        (np.int8(2), 2.0),
        (np.str_("a"), pathlib.Path("a")),
        (collections.UserList([1, 2]), np.array([1, 2])),
        (collections.UserDict(a=1, b=2), {"b": 2, "a": 1}),
        (np.arange(600, dtype=np.int32).reshape(20, 30).T, np.arange(600).reshape(20, 30).T.tolist()),
    ],
)
def test_equal_values_have_equal_descriptions(first, second):
    with np.printoptions(precision=1, threshold=1, legacy="1.13"):
        description = describe_value(first)
    assert description == describe_value(second)


def create_large_array(value):
    array = np.zeros(10_000_002, np.int8)
    array[-1] = value
    return array


def capture_attribute(value):
    arguments = argparse.Namespace(env={"scale": value})
    return lambda env: [lambda reward: reward * arguments.env["scale"] for _ in env]


def capture_function(value):
    def scale_reward(reward):
        return reward * value

    return lambda env: env.wrap(scale_reward)


@pytest.mark.parametrize(
    "create_value",
    [
        create_large_array,
        capture_attribute,
        capture_function,
        lambda value: collections.UserList([str(value)]),
        lambda value: functools.partial(max, value),
        lambda value: (lambda: lambda x: x * 2, lambda: lambda x: x + 2)[value],
        lambda value: (lambda x: x * 2 + 3, lambda x: x * 3 + 2)[value],
        lambda value: (lambda: sorted([], key=1), lambda: sorted([], reverse=1))[value],
    ],
)
def test_different_values_have_different_descriptions(create_value):
    assert describe_value(create_value(0)) == describe_value(create_value(0)) != describe_value(create_value(1))


def test_function_description_ignores_command_line_log_path_and_seed():
    def create_wrapper(log_path, seed, job_index):
        arguments = argparse.Namespace(resume=bool(job_index), scale=2)
        return lambda env: env.wrap(arguments, arguments.scale, log_path, seed, f"job-{job_index}")

    assert describe_value(create_wrapper("first", 0, 0)) == describe_value(create_wrapper("second", 1, 1))


def test_function_description_is_the_same_in_every_python_version():
    scale = 0.5

    def compute_total(rows):
        """A docstring is no part of the description."""
        try:
            return sum([max(row, default=1) * scale for row in rows[2:] if len(row) > 3])
        except KeyError:
            return abs(-rows.size if rows else 4)

    assert describe_value(compute_total) == (
        "a function compute_total that uses "
        "(sum, max, 1, ['default'], *, 2, len, >, 3, KeyError, abs, size, unary_negative, 4, scale=0.5)"
    )


def test_cyclic_values_are_described():
    items = [1]
    items.append(items)
    assert describe_value(items) == "[1, itself]"
