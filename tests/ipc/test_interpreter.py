"""Finding an external interpreter, and sending values to it."""

import contextlib
import shutil
import sys
import venv
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from hypothesis.extra import numpy as arrays
from interpreters import OLD_GYM, needs_old_gym

import envfactory
from envfactory.ipc.interpreter import Interpreter, find_interpreter

DTYPES = arrays.scalar_dtypes() | arrays.unicode_string_dtypes() | arrays.array_dtypes()
NUMBERS = arrays.boolean_dtypes() | arrays.integer_dtypes(endianness="=") | arrays.floating_dtypes(endianness="=")
LEAVES = st.one_of(
    *(st.none(), st.booleans(), st.integers(), st.floats(), st.text(), st.binary()),
    arrays.arrays(DTYPES, arrays.array_shapes(min_dims=0, min_side=0)).map(lambda array: array.T),
    NUMBERS.flatmap(arrays.from_dtype),
)
VALUES = st.recursive(LEAVES, lambda item: st.lists(item) | st.tuples(item, item) | st.dictionaries(st.text(), item))


@pytest.fixture(scope="module")
def echo(tmp_path_factory):
    script = tmp_path_factory.mktemp("echo") / "echo.py"
    script.write_text("class Echo:\n    def echo(self, value): return value\n    def close(self): pass\n")
    with contextlib.closing(Interpreter(find_interpreter(OLD_GYM), script, "Echo")) as interpreter:
        yield lambda value: interpreter.call("echo", value)


def describe_with_types(value):
    if isinstance(value, np.ndarray):
        return value.dtype, value.shape, value.tobytes()
    if isinstance(value, dict | list | tuple):
        items = value.items() if isinstance(value, dict) else value
        return type(value), [describe_with_types(item) for item in items]
    return type(value), repr(value)


@needs_old_gym
@settings(max_examples=150, derandomize=True, deadline=None)
@given(value=VALUES)
def test_plain_data_round_trips_through_old_numpy(echo, value):
    assert describe_with_types(echo(value)) == describe_with_types(value)


@needs_old_gym
@pytest.mark.parametrize("align", [False, True])
def test_structured_array_keeps_its_dtype(echo, align):
    contact = np.dtype([("id", "u1"), ("force", "f8", (2,))], align=align)
    expected = np.zeros(2, np.dtype([(("Title", "flag"), "?"), ("contacts", contact, (3,))], align=align))
    expected["contacts"]["force"] = 1.5
    actual = echo(expected)
    assert actual.dtype == expected.dtype
    assert actual.dtype.isalignedstruct == align
    np.testing.assert_array_equal(actual, expected)


@needs_old_gym
def test_results_are_copies_and_shared_memory_grows(echo):
    small = echo(np.arange(5))
    large = echo([np.full(size, 7, np.uint8) for size in (10, 5_000_000)])
    assert small.tolist() == [0, 1, 2, 3, 4]
    assert [item.sum() for item in large] == [70, 35_000_000]
    assert echo(np.array([[None, [1]]], object)).tolist() == [[None, [1]]]


def test_find_interpreter_accepts_executables_and_directories(tmp_path, monkeypatch):
    venv_directory = tmp_path / "my env é"
    venv.create(venv_directory, symlinks=True)
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("HOME", str(tmp_path))
    for name in (venv_directory, venv_directory / "bin", venv_directory / "bin/python", "my env é/", "~/my env é"):
        assert find_interpreter(Path(name)) == venv_directory / "bin/python"
    assert find_interpreter(Path("sh")) == Path(shutil.which("sh"))
    with pytest.raises(ImportError, match=r"my env é/bin/python cannot import NumPy"):
        envfactory.vectorized("CartPole-v1", python=venv_directory)
    for name, message in [
        ("missing", "does not exist"),
        (".", "has no bin/python"),
        (venv_directory / "pyvenv.cfg", "not executable"),
    ]:
        with pytest.raises(ValueError, match=message):
            envfactory.vectorized("CartPole-v1", python=name)


def test_bare_command_is_looked_up_on_path(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("PATH", str(Path(sys.executable).parent), prepend=":")
    with envfactory.vectorized("CartPole-v1", python="python3") as envs:
        assert envs.reset()[0].shape == (1, 4)


def test_python_below_3_8_is_rejected(tmp_path, monkeypatch):
    (tmp_path / "sitecustomize.py").write_text("import runpy, sys\nsys.version_info = (3, 7, 16)\n")
    monkeypatch.setenv("PYTHONPATH", str(tmp_path))
    with pytest.raises(ImportError, match=r"older than Python 3\.8"):
        envfactory.vectorized("CartPole-v1", python=sys.executable)
