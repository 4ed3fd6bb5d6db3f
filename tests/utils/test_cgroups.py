"""The CPU and memory limits of containers and job schedulers, read from fake cgroup trees."""

import os

import pytest

from envfactory.utils import system

MB = 2**20
NO_LIMIT = 9223372036854771712


@pytest.fixture
def read_limits(tmp_path, monkeypatch):
    """Return a function that builds a fake /proc/self, and returns the core count and the memory limit.

    It takes the lines of /proc/self/cgroup, the mounts as (root, directory, type, options), and the cgroups' files.
    """
    monkeypatch.setattr(system, "_PROC_DIRECTORY", tmp_path)
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: set(range(64)))

    def read_fake_limits(cgroup_lines, mounts, files):
        mount_lines = ["22 1 8:1 / / rw,relatime shared:1 - ext4 /dev/sda1 rw,cpu,memory"]
        for root, directory, fs_type, options in mounts:
            mount_point = str(tmp_path / directory).replace(" ", r"\040")
            mount_lines.append(
                f"30 22 0:26 {root} {mount_point} rw,nosuid shared:9 master:2 - {fs_type} {fs_type} {options}"
            )
        proc_files = {"cgroup": "\n".join(cgroup_lines), "mountinfo": "\n".join(mount_lines)}
        for name, text in (files | proc_files).items():
            (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
            (tmp_path / name).write_text(f"{text}\n")
        return system.count_usable_cores(), system.get_memory_limit()

    return read_fake_limits


def make_v1_mounts(root):
    return [(root, "fs/cpu,cpuacct", "cgroup", "rw,cpu,cpuacct"), (root, "fs/my memory", "cgroup", "rw,memory")]


def make_v1_files(directory, cpu_quota, memory_limit):
    return {
        f"fs/cpu,cpuacct/{directory}/cpu.cfs_quota_us": cpu_quota,
        f"fs/cpu,cpuacct/{directory}/cpu.cfs_period_us": 100_000,
        f"fs/my memory/{directory}/memory.limit_in_bytes": memory_limit,
    }


def test_lowest_limit_of_nested_cgroups_applies(read_limits):
    cgroup_lines = ["5:cpuset:/other", "4:cpu,cpuacct:/slurm/job:7/step", "3:memory:/slurm/job:7/step", "0::/"]
    files = make_v1_files(".", -1, NO_LIMIT)
    files |= make_v1_files("slurm", 800_000, 90 * MB)
    files |= make_v1_files("slurm/job:7", 250_000, 200 * MB)
    files |= make_v1_files("slurm/job:7/step", -1, NO_LIMIT)
    files |= make_v1_files("other", 100_000, MB)
    assert read_limits(cgroup_lines, make_v1_mounts("/"), files) == (3, 90 * MB)


@pytest.mark.parametrize("root", ["/docker/abc", ""], ids=["host paths", "cgroup namespace"])
def test_limits_apply_in_container_that_mounts_a_subtree(read_limits, root):
    cgroup_lines = [f"4:cpu,cpuacct:{root}/job", f"3:memory:{root}/job"]
    files = make_v1_files(".", 400_000, 50 * MB) | make_v1_files("job", 200_000, NO_LIMIT)
    assert read_limits(cgroup_lines, make_v1_mounts(root or "/"), files) == (2, 50 * MB)


def test_cgroup_v2_limits_apply(read_limits):
    files = {"fs/a/cpu.max": "150000 100000", "fs/a/b/cpu.max": "max 100000"}
    files |= {"fs/a/memory.max": "max", "fs/a/b/memory.max": 70 * MB}
    assert read_limits(["0::/a/b"], [("/", "fs", "cgroup2", "rw,nsdelegate")], files) == (2, 70 * MB)


def test_whole_machine_is_usable_without_limits(read_limits):
    physical_memory = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
    files = make_v1_files(".", -1, NO_LIMIT)
    assert read_limits(["4:cpu,cpuacct:/", "3:memory:/"], make_v1_mounts("/"), files) == (64, physical_memory)
