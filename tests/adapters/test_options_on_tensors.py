"""The wrappers and transforms that also get tensors give the same results for those as for NumPy arrays."""

import numpy as np
import pytest
import torch
from gymnasium import spaces

from envfactory import transforms
from envfactory.config.validation import check_device
from envfactory.wrappers.rescale_actions import RescaleActions


@pytest.fixture(autouse=True)
def forbid_conversion_to_numpy(monkeypatch):
    monkeypatch.delattr(torch.Tensor, "__array__")  # A NumPy function would otherwise accept a CPU tensor.


@pytest.mark.parametrize("space_dtype", [np.float32, np.float64])
@pytest.mark.parametrize("action_dtype", [np.float32, np.float64])
def test_rescale_actions(space_dtype, action_dtype):
    wrapper = RescaleActions(spaces.Discrete(1), [spaces.Box(-1, 1.1, (3,), space_dtype)])
    actions = np.array([[-1, 0.3, 1], [0, 0.5, -0.7]], action_dtype)
    result = wrapper.before_step(np.arange(2), torch.from_numpy(actions))
    np.testing.assert_array_equal(result.numpy(), wrapper.before_step(np.arange(2), actions), strict=True)


def test_cast_takes_tensors_and_pytorchs_dtypes():
    space = spaces.Dict(x=spaces.Box(0, 1, (2,), np.float64), level=spaces.Discrete(3))
    transform, new_space = transforms.cast(torch.float32)(space)
    obs = transform.on_batch({"x": torch.ones(4, 2, dtype=torch.float64), "level": torch.ones(4, dtype=torch.int64)})
    assert new_space["x"].dtype == np.float32
    assert (obs["x"].dtype, obs["level"].dtype) == (torch.float32, torch.int64)


def test_device_takes_a_torch_device():
    assert check_device("device", torch.device("cuda", 1)) == "cuda:1"
