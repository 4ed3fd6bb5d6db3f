"""Install the package in new environments outside the checkout, and use it there. Run it with .venv's Python.

  wheel, sdist, git   the base install from that source runs CartPole in workers
  extras              each extra, installed alone, runs its scenarios
  robots              the `mujoco` extra runs Meta-World and gymnasium-robotics, on the older MuJoCo that they need
  all                 the `all` extra, installed by pip from a directory, runs the demo and writes videos
  lowest              the lowest versions that pyproject.toml allows run all of the above

Only `git` checks the last commit; the others check the working tree.
"""

import argparse
import os
import shutil
import subprocess
import sys
import tempfile
import time
import tomllib
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]
CHECKS = ("wheel", "sdist", "git", "extras", "robots", "all", "lowest")
UV = (sys.executable, "-m", "uv", "--quiet", "--system-certs")
TIMEOUT_SECONDS = 1200

PIXEL_FLAGS = "--sensors rgb --size 32"
RUN_ARGUMENTS = {
    "": ["Gym_CartPole-v1 --backend process --log-dir logs --vis-interval 0"],
    "envpool": ["Envpool_Pendulum-v1"],
    "atari": [f"Atari_Pong {PIXEL_FLAGS}", "Gym_ALE/Pong-v5"],
    "mujoco": ["Mujoco_Hopper-v5", f"Gym_Hopper-v5 {PIXEL_FLAGS}"],
    "dm": [f"dm_cheetah.run {PIXEL_FLAGS}", "dm_quadruped.escape"],
    "doom": [f"Doom_HealthGathering {PIXEL_FLAGS}", "Doom_PointGoal"],
    "pettingzoo": ["PettingZoo_mpe2.simple_spread_v4 --log-dir logs", "PettingZoo_classic.connect_four_v3"],
    "indoor": ["Indoor_PointNav"],
    "gibson": ["DummyGibson_HuskyNavigate"],
    "video": ["Gym_CartPole-v1 --log-dir logs"],
    "tensorboard": ["Gym_CartPole-v1 --log-dir boards --tensorboard"],
    "ray": ["Gym_CartPole-v1 --backend ray"],
}
"""For each extra, the `envfactory run` arguments that must succeed."""
SCRIPTS = {
    "": """
import importlib.resources, envfactory
assert (importlib.resources.files("envfactory") / "py.typed").is_file()
assert "site-packages" in envfactory.__file__
""",
    "images": """
import gymnasium
from envfactory import transforms
space = gymnasium.spaces.Box(0, 255, (8, 8, 3), "uint8")
transform, small = transforms.compose(transforms.resize(4), transforms.grayscale)(space)
assert transform(space.sample()) in small
""",
    "mujoco": "import mujoco; assert int(mujoco.__version__.split('.')[0]) >= 4",
    "video": "import glob; assert glob.glob('logs/*/train/videos/*.mp4')",
    "tensorboard": "import glob; assert glob.glob('boards/*/tensorboard/*/train/events.*')",
    "dashboard": """
import sys, urllib.request
from envfactory.cli import main
from envfactory.recording.dashboard import serve_dashboard
assert main("run CartPole-v1 --steps 2000 --log-dir curves --vis-interval 0".split()) == 0
assert main(["plot", "curves"]) == 0
if sys.version_info >= (3, 12):
    with serve_dashboard(0) as address:
        assert urllib.request.urlopen(address, timeout=30).status == 200
""",
}
ROBOTS_SCRIPT = """
import envfactory, mujoco
assert mujoco.__version__.startswith("3.")
small = {"width": 32, "height": 32}
for env_id, settings in [
    ("gymnasium_robotics:PointMaze_UMaze-v3", small),
    ("gymnasium_robotics:FetchReach-v4", small),
    ("metaworld:Meta-World/MT1", small | {"env_name": "reach-v3"}),
]:
    with envfactory.vectorized(env_id, 0, 2, sensors=["rgb"], env_specific_kwargs=settings) as envs:
        envs.reset()
        assert all(frame.std() > 5 for frame in envs.step(envs.action_space.sample())[0]["rgb"]), env_id
"""
EXTRAS = [extra for extra in RUN_ARGUMENTS | SCRIPTS if extra]


def run_command(*command: str | Path, cwd: Path) -> str:
    env = {name: value for name, value in os.environ.items() if name not in ("PYTHONPATH", "PYTHONDONTWRITEBYTECODE")}
    capture_options = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True}
    return subprocess.run(command, cwd=cwd, env=env, check=True, timeout=TIMEOUT_SECONDS, **capture_options).stdout


class Sources:
    """A copy of the working tree, and the distributions built from it."""

    def __init__(self, directory: Path) -> None:
        self.tree = directory / "tree"
        for name in run_command("git", "ls-files", "-z", "--cached", "--others", "--exclude-standard", cwd=ROOT).split(
            "\0"
        ):
            if (ROOT / name).is_file():
                (self.tree / name).parent.mkdir(parents=True, exist_ok=True)
                shutil.copy(ROOT / name, self.tree / name)
        # uv builds the wheel from the sdist.
        run_command(*UV, "build", "--python", sys.executable, "--out-dir", directory, cwd=self.tree)
        self.wheel = next(directory.glob("*.whl"))
        self.sdist = next(directory.glob("*.tar.gz"))
        self.git = f"git+{ROOT.as_uri()}"


class Environment:
    """A new virtual environment, with one method per check."""

    def __init__(self, version: str, directory: Path, sources: Sources) -> None:
        self._version = version
        self._directory = directory
        self._sources = sources
        self._python = directory / "venv" / "bin" / "python"
        base_python = run_command("sh", "-c", '. scripts/venv.sh; find_python "$0"', version, cwd=ROOT).strip()
        run_command(*UV, "venv", "--python", base_python, directory / "venv", cwd=ROOT)

    def check_base(self, source: str) -> None:
        self._install_packages(getattr(self._sources, source))
        self._exercise_extra("")

    def check_extra(self, extra: str) -> None:
        self._install_packages(f"{self._sources.wheel}[{extra}]")
        if extra == "dm":
            self._install_dm_control()
        self._exercise_extra(extra)

    def check_robots(self) -> None:
        self._install_packages(f"{self._sources.wheel}[mujoco]", "metaworld>=3.1", "gymnasium-robotics")
        for line in (*RUN_ARGUMENTS["mujoco"], "Gym_HalfCheetah-v5"):
            self._run_scenario(line)
        run_command(self._python, "-c", ROBOTS_SCRIPT, cwd=self._directory)

    def check_all(self) -> None:
        self._install_packages("pip")
        run_command(self._python, "-m", "pip", "install", "--no-compile", ".[all]", cwd=self._sources.tree)
        self._install_dm_control()
        self._run_demo()

    def check_lowest(self) -> None:
        """Pass the project's requirements explicitly, because uv minimizes only direct requirements."""
        project = tomllib.loads((self._sources.tree / "pyproject.toml").read_text())["project"]
        groups = [project["dependencies"], *(project["optional-dependencies"][extra] for extra in EXTRAS)]
        requirements = [line for group in groups for line in group if not line.startswith("envfactory")]
        # Skip old releases that have no wheel for this Python version.
        binary_flags = ("--only-binary", ":all:", "--no-binary", "visdom")
        self._install_packages("--resolution", "lowest-direct", *binary_flags, *requirements)
        self._install_packages("--no-deps", self._sources.wheel)
        self._install_dm_control()
        for extra in ("", *EXTRAS):
            self._exercise_extra(extra)
        self._run_demo()

    def _install_dm_control(self) -> None:
        if int(self._version.split(".")[1]) >= 13:  # See the dm extra in pyproject.toml.
            self._install_packages("--no-deps", "dm-control")

    def _install_packages(self, *arguments: str | Path) -> None:
        run_command(*UV, "pip", "install", "--python", self._python, *arguments, cwd=self._directory)

    def _exercise_extra(self, extra: str) -> None:
        for line in RUN_ARGUMENTS.get(extra, ()):
            self._run_scenario(line)
        if extra in SCRIPTS:
            run_command(self._python, "-c", SCRIPTS[extra], cwd=self._directory)

    def _run_scenario(self, line: str) -> None:
        limit_flags = "--num-envs 2 --steps 40 --max-episode-steps 10"
        run_command(
            self._python.with_name("envfactory"), "run", *line.split(), *limit_flags.split(), cwd=self._directory
        )

    def _run_demo(self) -> None:
        demo_path = self._sources.tree / "scripts" / "demo.py"
        output = run_command(self._python, demo_path, "--exit", "--port=0", cwd=self._directory)
        run_ids = {video.name.partition("-rank")[0] for video in self._directory.glob("runs/demo/*/videos/*.mp4")}
        if len(run_ids) != 4 or ("no dashboard" in output) != (self._version == "3.11"):
            raise subprocess.CalledProcessError(
                1, demo_path, f"{output}\n{len(run_ids)} of 4 simulators wrote a video."
            )


def iterate_cases(checks: list[str], extras: list[str]) -> Iterator[tuple[str, Callable[[Environment], None]]]:
    methods = {"robots": Environment.check_robots, "all": Environment.check_all, "lowest": Environment.check_lowest}
    for check in checks:
        if check == "extras":
            for extra in extras:
                yield f"extra {extra}", partial(Environment.check_extra, extra=extra)
        elif check in methods:
            yield check, methods[check]
        else:
            yield check, partial(Environment.check_base, source=check)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("checks", nargs="*", metavar="CHECK", help="default: all")
    parser.add_argument("--python", action="append", metavar="X.Y", help="may be repeated (default: 3.11, 3.12, 3.13)")
    parser.add_argument("--extra", action="append", choices=EXTRAS, help="limits `extras`; may be repeated")
    arguments = parser.parse_args()
    if set(arguments.checks) - set(CHECKS):
        parser.error(f"the checks are {', '.join(CHECKS)}")

    exit_code = 0
    with tempfile.TemporaryDirectory(prefix="envfactory-build-") as build_directory:
        try:
            sources = Sources(Path(build_directory))
        except subprocess.CalledProcessError as error:
            sys.exit(f"The build failed:\n{error.output}")
        for version in arguments.python or ("3.11", "3.12", "3.13"):
            for name, check in iterate_cases(arguments.checks or list(CHECKS), arguments.extra or EXTRAS):
                start_time = time.monotonic()
                result = "ok"
                with tempfile.TemporaryDirectory(prefix="envfactory-install-") as directory:
                    try:
                        check(Environment(version, Path(directory), sources))
                    except (subprocess.CalledProcessError, subprocess.TimeoutExpired) as error:
                        exit_code = 1
                        result = f"FAILED\n{error}\n{(error.output or '')[-3000:]}"
                print(f"{version}  {name:16}{time.monotonic() - start_time:5.0f} s  {result}", flush=True)
    return exit_code


if __name__ == "__main__":
    sys.exit(main())
