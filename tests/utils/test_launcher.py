"""Each process of a job takes its share of the machine's cores, and its own GPU."""

import os
import subprocess
import sys

import pytest
from toys import Counter

from envfactory import vectorized
from envfactory.simulators.mujoco import gl, gl_device
from envfactory.utils import launcher, system

GPU_VARIABLES = ("CUDA_VISIBLE_DEVICES", "MUJOCO_EGL_DEVICE_ID", "MUJOCO_GL")


@pytest.fixture
def set_variables(monkeypatch):
    """Clear all variables of launchers, and return a function that sets some."""
    slurm_variables = ("SLURM_CPUS_PER_TASK", "SLURM_CPUS_ON_NODE")
    for name in (*launcher.RANK_VARIABLES, *launcher.PROCESS_COUNT_VARIABLES, *slurm_variables, *GPU_VARIABLES):
        monkeypatch.delenv(name, raising=False)

    def set_all(variables):
        for name, value in variables.items():
            monkeypatch.setenv(name, str(value))

    return set_all


@pytest.fixture
def set_affinities(monkeypatch, tmp_path):
    """Return a function that sets the core counts of this process and of all others, without any cgroup."""
    monkeypatch.setattr(system, "_PROC_DIRECTORY", tmp_path)

    def set_core_counts(own_count, launcher_count):
        monkeypatch.setattr(os, "sched_getaffinity", lambda pid: set(range(launcher_count if pid else own_count)))
        monkeypatch.setattr(os, "cpu_count", lambda: launcher_count)

    return set_core_counts


@pytest.mark.parametrize(
    ("variables", "own_cores", "launcher_cores", "expected"),
    [
        ({}, 64, 64, 64),
        ({}, 4, 64, 4),
        ({"LOCAL_WORLD_SIZE": 8}, 64, 64, 8),
        ({"LOCAL_WORLD_SIZE": 3}, 64, 64, 21),
        ({"LOCAL_WORLD_SIZE": 8}, 4, 4, 1),
        pytest.param({"LOCAL_WORLD_SIZE": 8}, 16, 16, 2, id="taskset before the launcher"),
        pytest.param({"OMPI_COMM_WORLD_LOCAL_SIZE": 8}, 8, 64, 8, id="bound to cores"),
        pytest.param({"MPI_LOCALNRANKS": 8}, 32, 64, 8, id="bound to a socket"),
        pytest.param({"LOCAL_WORLD_SIZE": 8, "WORLD_SIZE": 32, "RANK": 30}, 64, 64, 8, id="several machines"),
        ({"SLURM_CPUS_PER_TASK": 6}, 64, 64, 6),
        ({"SLURM_CPUS_PER_TASK": 6}, 2, 64, 2),
        ({"SLURM_CPUS_PER_TASK": 32, "LOCAL_WORLD_SIZE": 4}, 64, 64, 8),
        ({"SLURM_CPUS_PER_TASK": 8, "SLURM_CPUS_ON_NODE": 32, "SLURM_STEP_TASKS_PER_NODE": "4(x2)"}, 64, 64, 8),
        ({"SLURM_CPUS_PER_TASK": 8, "SLURM_CPUS_ON_NODE": 32, "LOCAL_WORLD_SIZE": 4}, 8, 64, 8),
        ({"SLURM_CPUS_PER_TASK": "", "LOCAL_WORLD_SIZE": 0, "LOCAL_RANK": -1}, 64, 64, 64),
    ],
)
def test_core_share(variables, own_cores, launcher_cores, expected, set_variables, set_affinities):
    set_variables(variables)
    set_affinities(own_cores, launcher_cores)
    assert system.count_usable_cores() == expected


def test_launcher_is_found_behind_a_wrapper_that_is_bound_too(set_variables):
    affinity = os.sched_getaffinity(0)
    code = "from envfactory.utils import system; print(len(system.get_launcher_affinity()))"
    command = ["taskset", "-c", str(min(affinity)), "sh", "-c", '"$0" -c "$1"; true', sys.executable, code]
    output = subprocess.check_output(command, env=os.environ | {"LOCAL_WORLD_SIZE": "2"}, text=True)
    assert int(output) == len(affinity)


def test_replica_starts_workers_only_for_its_share(set_variables, set_affinities, caplog):
    set_variables({"LOCAL_WORLD_SIZE": 32, "LOCAL_RANK": 3})
    set_affinities(64, 64)
    with vectorized(Counter, 0, 8, replica=35) as envs:
        assert len(set(envs.call("pid"))) == 2
    assert not caplog.text


def test_replica_without_a_launcher_warns_if_it_takes_all_cores(set_variables, set_affinities, caplog):
    set_affinities(2, 2)
    vectorized(Counter, 0, 2, replica=1).close()
    assert "LOCAL_WORLD_SIZE" in caplog.text


@pytest.mark.parametrize(
    ("variables", "egl_indices", "expected"),
    [
        ({}, {0: 1, 1: 0}, None),
        ({"LOCAL_RANK": 1}, {}, None),
        ({"LOCAL_RANK": 1, "MUJOCO_EGL_DEVICE_ID": 0}, {0: 1, 1: 0}, None),
        ({"LOCAL_RANK": 1}, {0: 1, 1: 0}, (1, 0)),
        ({"SLURM_LOCALID": 2}, {0: 1, 1: 0}, (0, 1)),
        ({"CUDA_VISIBLE_DEVICES": "2"}, {0: 3, 1: 2, 2: 1, 3: 0}, (0, 1)),
        ({"CUDA_VISIBLE_DEVICES": "3,1", "LOCAL_RANK": 1}, {0: 3, 1: 2, 2: 1, 3: 0}, (1, 2)),
        ({"CUDA_VISIBLE_DEVICES": "5", "LOCAL_RANK": 5}, {0: 5}, (0, 5)),
        ({"CUDA_VISIBLE_DEVICES": "GPU-ab,GPU-cd", "LOCAL_RANK": 1}, {0: 4, 1: 6}, (1, 6)),
    ],
)
def test_render_device(variables, egl_indices, expected, set_variables, monkeypatch):
    set_variables(variables)
    monkeypatch.setattr(gl_device, "query_cuda_devices", lambda egl: egl_indices)
    assert gl_device.choose_device(egl=object()) == expected


def test_device_variable_is_set_only_while_a_library_selects_its_backend(set_variables, monkeypatch):
    set_variables({"LOCAL_RANK": 1})
    monkeypatch.setattr(gl_device, "query_cuda_devices", lambda egl: {0: 0, 1: 1})
    with gl.select_backend():
        assert os.environ["MUJOCO_EGL_DEVICE_ID"] == "1"
    assert "MUJOCO_EGL_DEVICE_ID" not in os.environ
