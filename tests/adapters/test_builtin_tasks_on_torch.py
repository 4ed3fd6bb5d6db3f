"""The code of every built-in MuJoCo task runs on PyTorch tensors, with the results that it has on NumPy arrays."""

import contextlib
import types

import numpy as np
import pytest
import torch
from batched_support import DM_IDS, IGNORE_LIBRARY_WARNINGS, MUJOCO_IDS, parametrize_env_ids

import envfactory
from envfactory.simulators.mujoco.task_data import BatchFields
from envfactory.tasks.task import ALL_ROWS

pytestmark = IGNORE_LIBRARY_WARNINGS

ENV_COUNT = 4
TORCH_FUNCTION_NAMES = "asarray asinh bool concat cos exp int64 isfinite log1p maximum reshape sin sum where zeros_like"
TORCH_NAMESPACE = types.SimpleNamespace(
    **{name: getattr(torch, name) for name in TORCH_FUNCTION_NAMES.split()},
    take=lambda x, indices, axis: torch.index_select(x, axis, indices),
)
"""The array API functions that the tasks use."""


@pytest.fixture(autouse=True)
def use_float64(monkeypatch):
    default_dtype = torch.get_default_dtype()
    torch.set_default_dtype(torch.float64)
    monkeypatch.delattr(torch.Tensor, "__array__")  # A NumPy function would otherwise accept a CPU tensor.
    yield
    torch.set_default_dtype(default_dtype)


def copy_data(fields, convert):
    model_arrays = fields.shared_model_fields | fields.per_row_model_fields
    model = types.SimpleNamespace(**{name: convert(array.copy()) for name, array in model_arrays.items()})
    return types.SimpleNamespace(model=model, **{name: convert(array.copy()) for name, array in fields.arrays.items()})


def compute_results(task, previous_data, data, action):
    task.apply_action(previous_data, action)
    for name in task.state_fields:
        setattr(data, name, getattr(previous_data, name))
    results = {
        "ctrl": previous_data.ctrl,
        "reward": task.compute_reward(data, action),
        "terminated": task.compute_termination(data),
    }
    observation = task.compute_observation(data)
    results |= observation if isinstance(observation, dict) else {"observation": observation}
    return results | task.compute_info(data)


@parametrize_env_ids(*MUJOCO_IDS, *DM_IDS)
def test_task_has_the_same_results_on_tensors(env_id):
    simulator = envfactory.call_to_run(env_id, 0, num_envs=ENV_COUNT).args[0].simulators[0]
    with contextlib.closing(simulator.make_batch(range(ENV_COUNT), range(ENV_COUNT), 1)) as batch:
        batch.reset(np.arange(ENV_COUNT), None, None)
        runner = batch._task
        task = runner.task
        fields = BatchFields(runner, task)
        action = np.random.default_rng(0).uniform(-1, 1, (ENV_COUNT, runner.model.nu))
        previous_arrays = copy_data(fields, np.asarray)
        previous_tensors = copy_data(fields, torch.from_numpy)
        runner_reward = runner.step(ALL_ROWS, action)[0]
        expected = compute_results(task, previous_arrays, copy_data(fields, np.asarray), action)
        settings = {name: value for name, value in vars(task).items() if name in task.get_setting_names()}
        torch_task = type(task)(task.model, settings | {"frame_skip": task.frame_skip}, TORCH_NAMESPACE)
        actual = compute_results(
            torch_task, previous_tensors, copy_data(fields, torch.from_numpy), torch.tensor(action)
        )

    np.testing.assert_array_equal(expected["reward"], runner_reward)
    assert list(actual) == list(expected)
    for name, values in actual.items():
        np.testing.assert_allclose(values.numpy(), expected[name], rtol=1e-9, atol=1e-12, err_msg=name, strict=True)
