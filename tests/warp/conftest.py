"""These tests need PyTorch and MuJoCo Warp."""

import pytest
from trainer_modules import ModuleRequirement

REQUIREMENT = ModuleRequirement("torch", "mujoco_warp", "array_api_compat")
collect_ignore_glob = REQUIREMENT.ignored_globs


def pytest_pycollect_makemodule(module_path, parent):
    return REQUIREMENT.make_collector(module_path, parent)


@pytest.fixture
def replay_graphs(monkeypatch):
    """Give envs on the CPU a `ReplayDevice`."""
    from replay_device import ReplayDevice

    from envfactory.simulators.warp import simulator

    open_device = simulator.open_device
    monkeypatch.setattr(
        simulator, "open_device", lambda name: ReplayDevice(name) if name == "cpu" else open_device(name)
    )
