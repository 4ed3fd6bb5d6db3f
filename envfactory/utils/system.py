"""Functions that depend on the operating system. Each Linux-only call has a portable fallback."""

import contextlib
import ctypes
import math
import os
import re
import sys
import tempfile
import weakref
from collections.abc import Iterator
from pathlib import Path
from typing import IO, Any

from envfactory.utils import launcher

IS_LINUX = sys.platform == "linux"
HEADLESS_GL = "egl" if IS_LINUX else "cgl"
MUJOCO_GL = "egl" if IS_LINUX else "glfw"
"""A backend that MuJoCo, Gymnasium and dm_control all accept. Only MuJoCo supports CGL."""
SHARED_MEMORY_GLOB = "/dev/shm" if IS_LINUX else "/tmp/boost_interprocess*"
"""The directory in which native libraries create named shared memory."""
_PROC_DIRECTORY = Path("/proc/self")
_MFD_CLOEXEC = 1
_CACHE_LINE_BYTES = 64
_UNSET_IF_EMPTY = ("MUJOCO_GL", "MUJOCO_EGL_DEVICE_ID")
"""Environment variables whose empty value MuJoCo, dm_control or Gymnasium would reject."""
_VARIABLES_SET_BY_IMPORT = {
    "mujoco.egl": "PYOPENGL_PLATFORM",
    "mujoco.osmesa": "PYOPENGL_PLATFORM",
    "dm_control._render": "PYOPENGL_PLATFORM",
    "pygame": "SDL_VIDEO_X11_WMCLASS",
    "envpool": "MPLCONFIGDIR",
}


def count_usable_cores() -> int:
    """Return this process's share of the cores.

    The job's cores are divided equally among its processes on this machine. A share exceeds neither the process's CPU
    affinity nor `SLURM_CPUS_PER_TASK`.
    """
    affinity = os.sched_getaffinity(0) if IS_LINUX else set(range(os.cpu_count() or 1))
    process_count = launcher.count_local_processes()
    job_cores = affinity
    if process_count > 1 and IS_LINUX:  # The launcher may have bound each process to a part of the job's cores.
        job_cores = affinity | get_launcher_affinity()
    slurm_core_count = launcher.read_integer_variable("SLURM_CPUS_ON_NODE", "SLURM_CPUS_PER_TASK") or len(job_cores)
    job_core_count = min(len(job_cores), slurm_core_count, *_iterate_cpu_quotas())
    task_core_count = launcher.read_integer_variable("SLURM_CPUS_PER_TASK") or len(affinity)
    return max(1, min(len(affinity), task_core_count, job_core_count // process_count))


def _iterate_cpu_quotas() -> Iterator[int]:
    """Yield the CPU quota of each of this process's cgroups, in whole cores."""
    for directory in _iterate_cgroup_directories("cpu"):
        values = _read_integers(directory / "cpu.max")
        if not values:  # cgroup version 1
            values = _read_integers(directory / "cpu.cfs_quota_us") + _read_integers(directory / "cpu.cfs_period_us")
        if len(values) == 2:
            quota, period = values
            yield math.ceil(quota / period)


def get_launcher_affinity() -> set[int]:
    """Return the CPU affinity of the launcher on Linux, or an empty set if it cannot be read.

    The launcher is the nearest ancestor that did not itself start with this process's count variable.
    """
    names = launcher.PROCESS_COUNT_VARIABLES
    variable = next(name for name in names if launcher.read_integer_variable(name) is not None)
    process_id = os.getppid()
    with contextlib.suppress(OSError):  # The launcher may belong to another user.
        while f"\0{variable}=".encode() in b"\0" + Path(f"/proc/{process_id}/environ").read_bytes():
            process_id = int(Path(f"/proc/{process_id}/stat").read_bytes().rpartition(b")")[2].split()[1])
    try:
        return os.sched_getaffinity(process_id)
    except OSError:
        return set()


@contextlib.contextmanager
def restrict_affinity(core_count: int) -> Iterator[None]:
    """Restrict this thread, and the processes that it starts, to its first `core_count` cores."""
    if not IS_LINUX:
        raise OSError("Restricting the number of cores needs the CPU affinity calls of Linux.")
    affinity = os.sched_getaffinity(0)
    os.sched_setaffinity(0, sorted(affinity)[:core_count])
    try:
        yield
    finally:
        os.sched_setaffinity(0, affinity)


def is_pinned_to_first_cores(core_count: int) -> bool:
    """Return whether the CPU affinity of this thread is exactly cores 0 to `core_count - 1`."""
    return IS_LINUX and os.sched_getaffinity(0) == set(range(core_count))


def get_memory_limit() -> int:
    """Return the bytes of physical memory, or the cgroup limit if that is lower."""
    limits = [os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")]
    for directory in _iterate_cgroup_directories("memory"):
        limits += _read_integers(directory / "memory.max")
        limits += _read_integers(directory / "memory.limit_in_bytes")
    return min(limits)


def _iterate_cgroup_directories(controller: str) -> Iterator[Path]:
    """Yield the directories of this process's cgroups, of versions 1 and 2, and of their ancestors."""
    cgroups_by_controller = {}  # Version 2 has the controller name "".
    for line in _read_text(_PROC_DIRECTORY / "cgroup").splitlines():
        _, controllers, path = line.split(":", 2)
        for name in controllers.split(","):
            cgroups_by_controller[name] = Path(path)
    for line in _read_text(_PROC_DIRECTORY / "mountinfo").splitlines():
        fields = line.split(" ")
        file_system_type = fields[-3]
        if file_system_type == "cgroup2":
            cgroup = cgroups_by_controller.get("")
        elif file_system_type == "cgroup" and controller in fields[-1].split(","):
            cgroup = cgroups_by_controller.get(controller)
        else:
            continue
        if cgroup is None:
            continue
        mount_root = _parse_mount_path(fields[3])  # A container may see only the subtree below this cgroup.
        mount_point = _parse_mount_path(fields[4])
        relative_path = cgroup.relative_to(mount_root) if cgroup.is_relative_to(mount_root) else Path()
        for directory in (relative_path, *relative_path.parents):
            yield mount_point / directory


def _parse_mount_path(field: str) -> Path:
    r"""Decode the octal escapes of mountinfo, such as \040 for a space."""
    return Path(re.sub(r"\\(\d{3})", lambda match: chr(int(match[1], 8)), field))


def _read_text(path: Path) -> str:
    """Return the content of `path`, or "" if it cannot be read."""
    try:
        return os.fsdecode(path.read_bytes())
    except OSError:
        return ""


def _read_integers(path: Path) -> list[int]:
    """Return the integers in a cgroup file, without "max" and -1, which mean no limit."""
    return [int(word) for word in _read_text(path).split() if word.isdigit()]


def is_headless() -> bool:
    """Return whether this is Linux without a display server."""
    return IS_LINUX and not (os.environ.get("DISPLAY") or os.environ.get("WAYLAND_DISPLAY"))


def create_anonymous_file() -> IO[bytes]:
    """Create an empty, unnamed file that several processes can map. It is freed when the last one closes it."""
    if not IS_LINUX:
        return tempfile.TemporaryFile()
    # This calls the C library, since conda's builds of Python have no os.memfd_create.
    descriptor = ctypes.CDLL(None, use_errno=True).memfd_create(b"envfactory", _MFD_CLOEXEC)
    if descriptor < 0:
        error_code = ctypes.get_errno()
        raise OSError(error_code, os.strerror(error_code))
    return open(descriptor, "r+b", buffering=0)


def align_to_cache_line(byte_count: int) -> int:
    """Round `byte_count` up to a multiple of the cache line size, to avoid false sharing between adjacent arrays."""
    return (byte_count + _CACHE_LINE_BYTES - 1) // _CACHE_LINE_BYTES * _CACHE_LINE_BYTES


def create_in_memory_executable(content: bytes) -> tuple[IO[bytes], str]:
    """Return an anonymous file with `content`, and a path that child processes can execute while the file is open."""
    if not IS_LINUX:
        raise PermissionError(f"Programs cannot run from {tempfile.gettempdir()}. Set TMPDIR to another directory.")
    file = create_anonymous_file()
    file.write(content)
    return file, f"/proc/{os.getpid()}/fd/{file.fileno()}"


def copy_environ() -> dict[str, str]:
    """Copy `os.environ` for a child process. Inheriting it makes exec fail while another thread modifies it."""
    return {name: value for name in list(os.environ) if (value := os.environ.get(name)) is not None}


def _read_inherited_variables() -> dict[str, str]:
    """Return the variables that this process started with or, if that record is unavailable, the current ones."""
    entries = _read_text(_PROC_DIRECTORY / "environ").removesuffix("\0").split("\0")
    if not all("=" in entry for entry in entries):  # setproctitle overwrites the record.
        return copy_environ()
    return dict(entry.split("=", 1) for entry in entries)


INHERITED_VARIABLES = _read_inherited_variables()
"""Read at import, since a later change of the process title would overwrite the record."""


@contextlib.contextmanager
def set_environ_defaults(**defaults: str) -> Iterator[None]:
    """Set the variables in `defaults` that are unset or empty, for the duration of the block.

    Variables that the block assigns persist, except those that importing a simulator library sets as a side effect.
    """
    original_values = copy_environ()
    pending_imports = _VARIABLES_SET_BY_IMPORT.keys() - sys.modules.keys()
    temporary_values = {}
    for name in {*defaults, *_UNSET_IF_EMPTY}:
        if not original_values.get(name):
            _set_variable(name, defaults.get(name))
            temporary_values[name] = os.environb.get(os.fsencode(name))
    try:
        yield
    finally:
        # Comparing by identity distinguishes a default from an equal value that the block assigned.
        names = [name for name, value in temporary_values.items() if os.environb.get(os.fsencode(name)) is value]
        names += [_VARIABLES_SET_BY_IMPORT[module] for module in pending_imports if module in sys.modules]
        for name in names:
            _set_variable(name, original_values.get(name))


def _set_variable(name: str, value: str | None) -> None:
    if value is None:
        os.environ.pop(name, None)
    else:
        os.environ[name] = value


close_after_fork: weakref.WeakSet[Any] = weakref.WeakSet()
"""Sockets and locked files that a forked child closes, so that peers detect when this process closes them."""
keep_alive_after_fork: weakref.WeakSet[Any] = weakref.WeakSet()
"""Objects that a forked child never destroys: their destructors would stop the parent's engines or join its threads."""
gl_process_ids: set[int] = set()
"""The IDs of the processes that have used OpenGL. Any other than the current one is an ancestor that forked."""


def can_render_in_process() -> bool:
    """Return False in a fork of a process that has used OpenGL, where GL calls hang."""
    return gl_process_ids <= {os.getpid()}


def _detach_parent_resources() -> None:
    for resource in list(close_after_fork):
        resource.close()
    for resource in list(keep_alive_after_fork):
        ctypes.pythonapi.Py_IncRef(ctypes.py_object(resource))


os.register_at_fork(after_in_child=_detach_parent_resources)
