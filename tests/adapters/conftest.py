"""These tests need PyTorch, JAX and the trainers."""

import importlib
import warnings

import pytest
from trainer_modules import ModuleRequirement

REQUIREMENT = ModuleRequirement(
    "torch", "stable_baselines3", "tianshou", "torchrl", "imitation", "jax", "rsl_rl", "skrl"
)
collect_ignore_glob = REQUIREMENT.ignored_globs


def pytest_pycollect_makemodule(module_path, parent):
    return REQUIREMENT.make_collector(module_path, parent)


if REQUIREMENT.is_enabled:
    with warnings.catch_warnings():  # TorchRL subclasses its own deprecated classes on import
        warnings.simplefilter("ignore")
        importlib.import_module("torchrl.collectors")


@pytest.fixture
def single_thread():
    """Run PyTorch on one thread, which is faster for small networks."""
    import torch

    thread_count = torch.get_num_threads()
    torch.set_num_threads(1)
    yield
    torch.set_num_threads(thread_count)
