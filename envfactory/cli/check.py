"""Check which components work on this machine, and print the fix for each that does not.

It checks every simulator, the renderer, video encoding, the dashboard, Ray and the GPU for engine="warp", and
reports the usable cores.
With --python, it checks that interpreter for gym envs, or for Gibson or Habitat if one is named.
The exit code is 1 if a component named on the command line fails, and otherwise 0.
"""

import argparse
import contextlib
import ctypes
import importlib.metadata
import importlib.util
import itertools
import os
import shutil
import subprocess
import sys
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from envfactory import registry
from envfactory.core.errors import GL_INSTALL_HINT, MissingDependency, OptionError, require_module
from envfactory.ipc.interpreter import find_interpreter
from envfactory.simulators.mujoco import gl
from envfactory.utils import system
from envfactory.utils.names import format_suggestion, normalize_name

PROBE_TIMEOUT_SECONDS = 120
_INTERPRETER_LAUNCHERS = {
    "Gym": ("external_python.pool", "start_env_server"),
    "Gibson": ("navigation.gibson.env", "start_engine"),
    "Habitat": ("navigation.habitat.hosts", "start_lab"),
}
"""For each simulator that supports python=, the module and the function that start it in the external interpreter."""
_GL_RENDERER = 0x1F01
_GPU_MODULES = {"Warp": "warp", "MuJoCo Warp": "mujoco_warp", "PyTorch": "torch"}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    components_help = f"a simulator or one of {', '.join(_FEATURE_CHECKS)} (default: all)"
    parser.add_argument("components", nargs="*", metavar="COMPONENT", help=components_help)
    parser.add_argument("--python", metavar="PATH", help="an external interpreter, as for python=")
    parser.add_argument("-q", "--quiet", action="store_true", help="print only the failures")


def main(arguments: argparse.Namespace) -> int:
    all_components = [*registry.list_simulator_names(), *_FEATURE_CHECKS]
    requested = [_resolve_component(name, all_components) for name in arguments.components]
    if arguments.python and not requested:
        requested = ["Gym"]
    components = requested or all_components
    core_count = system.count_usable_cores()
    if not arguments.quiet:
        print(
            f"envfactory {importlib.metadata.version('envfactory')}, Python {sys.version.split()[0]}, {sys.executable}"
        )
        print(f"Usable: {core_count} of {os.cpu_count()} cores, {system.get_memory_limit() / 1e9:.1f} GB of memory\n")
    has_failure = False
    with ThreadPoolExecutor(core_count) as executor:
        results = executor.map(_probe_in_subprocess, components, itertools.repeat(arguments.python or ""))
        for component, (passed, detail) in zip(components, results, strict=True):
            if not passed:
                has_failure = True
                print(f"{component:13}{'MISSING':9}{detail}", flush=True)
            elif not arguments.quiet:
                print(f"{component:13}{'ok':9}{detail}", flush=True)
    return 1 if requested and has_failure else 0


def _resolve_component(name: str, components: list[str]) -> str:
    for component in components:
        if normalize_name(component) == normalize_name(name):
            return component
    raise OptionError(
        f"Cannot check {name!r}.{format_suggestion(name, components)} Components: {', '.join(components)}."
    )


def _probe_in_subprocess(component: str, python: str) -> tuple[bool, str]:
    """Run `probe_component` in a subprocess, because a broken native library can crash or hang its process."""
    script = f"import sys, {__name__} as check; check.probe_component(*sys.argv[1:])"
    command = [sys.executable, "-P", "-c", script, component, python]
    try:
        result = subprocess.run(
            command, capture_output=True, text=True, errors="replace", timeout=PROBE_TIMEOUT_SECONDS
        )
    except subprocess.TimeoutExpired:
        return False, f"timed out after {PROBE_TIMEOUT_SECONDS} s"
    if result.returncode < 0:
        return False, f"crashed with signal {-result.returncode}; reinstall its packages"
    output = result.stdout.strip() or result.stderr.strip()
    last_line = output.rpartition("\n")[2]
    return result.returncode == 0, last_line


def probe_component(component: str, python: str) -> None:
    """Print one line about `component`, and exit with code 1 if it does not work."""
    try:
        if component in _FEATURE_CHECKS:
            print(_FEATURE_CHECKS[component]())
        else:
            print(_check_simulator(component, python))
    except Exception as error:
        prefix = "" if isinstance(error, MissingDependency | OptionError) else f"{type(error).__name__}:"
        message = str(error).partition("\n\nTraceback")[0]
        print(prefix, *message.split())
        sys.exit(1)


def _check_simulator(name: str, python: str) -> str:
    if python and name in _INTERPRETER_LAUNCHERS:
        module_name, function_name = _INTERPRETER_LAUNCHERS[name]
        launch = getattr(require_module(f"envfactory.simulators.{module_name}", name.lower()), function_name)
        with contextlib.closing(launch(find_interpreter(Path(python)))) as interpreter:
            return interpreter.call("check")
    scenario_count = len(registry.list_scenarios(name))
    if name == "Gibson":
        raise MissingDependency(
            "Gibson needs a separate interpreter. Run scripts/install_gibson, then check with --python PATH."
        )
    return f"{scenario_count} scenarios"


def _check_renderer() -> str:
    if gl.get_backend() == "egl":
        try:
            ctypes.CDLL("libEGL.so.1")
            ctypes.CDLL("libOpenGL.so.0")
        except OSError as error:
            raise MissingDependency(f"{error}. envpool and all MuJoCo rendering need it. {GL_INSTALL_HINT}") from error
    require_module("mujoco", "mujoco")
    context = gl.create_context(1, 1)
    device = importlib.import_module("OpenGL.GL").glGetString(_GL_RENDERER).decode()
    context.free()
    return f"{gl.get_backend()}: {device}"


def _check_video() -> str:
    require_module("cv2", "video")
    require_module("av", "video").Codec("libx264", "w")
    return f"H.264 through PyAV {importlib.metadata.version('av')}"


def _check_dashboard() -> str:
    if importlib.util.find_spec("visdom") is None and sys.version_info < (3, 12):
        raise MissingDependency("Visdom's server needs Python 3.12 or newer. Runs on 3.11 can still post to a server.")
    require_module("visdom", "dashboard")
    source = "npm" if shutil.which("npm") else "the internet, since npm is not installed"
    return f"Visdom {importlib.metadata.version('visdom')}; its first start downloads static assets from {source}"


def _check_ray() -> str:
    require_module("ray", "ray")
    return f"Ray {importlib.metadata.version('ray')}"


def _check_gpu() -> str:
    device = require_module("envfactory.tasks.warp.device", "warp")
    device.resolve_device("cuda")
    gpus = [f"{gpu.alias} {gpu.name}, {gpu.total_memory / 1e9:.1f} GB" for gpu in device.wp.get_cuda_devices()]
    driver = "driver for CUDA {}.{}".format(*device.wp.get_cuda_driver_version())
    libraries = ", ".join(
        f"{name} {require_module(module, 'warp').__version__}" for name, module in _GPU_MODULES.items()
    )
    return "; ".join([*gpus, driver, libraries])


_FEATURE_CHECKS: dict[str, Callable[[], str]] = {
    "renderer": _check_renderer,
    "video": _check_video,
    "dashboard": _check_dashboard,
    "ray": _check_ray,
    "gpu": _check_gpu,
}
