"""The benchmark's measurement of the CPU time outside MuJoCo's thread pool."""

import pytest

from envfactory.bench import serial_share
from envfactory.tasks import mujoco_api


def test_task_without_physics_is_entirely_serial():
    assert serial_share.measure_serial_share("Gym_CartPole-v1", 8, seconds=0.02) == 1


def test_physics_is_excluded_and_hooks_are_removed():
    step_function = mujoco_api.load_library().mjb_step
    assert 0 < serial_share.measure_serial_share("Gym_Hopper-v5", 8, seconds=0.05) < 1
    assert mujoco_api.load_library().mjb_step is step_function


@pytest.mark.parametrize(("share", "core_count", "expected"), [(0, 64, 1), (1, 16, 1 / 16), (0.1, 16, 0.4)])
def test_efficiency_bound_follows_amdahls_law(share, core_count, expected):
    assert serial_share.compute_efficiency_bound(share, core_count) == pytest.approx(expected)


def test_bound_is_that_of_the_layout_that_auto_chooses():
    assert serial_share.format_auto_bound("Gym_Acrobot-v1", 16, 1.0, core_count=4) == "0.25"
    assert serial_share.format_auto_bound("Gym_Acrobot-v1", 4096, 1.0, core_count=4) == "1.00 in 4 processes"
