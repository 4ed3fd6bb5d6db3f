"""Downloads the scripts and styles that Visdom's page needs and its wheel lacks into the user's cache, once."""

import json
import shutil
import subprocess
import sys
import tarfile
import tempfile
from pathlib import Path

from envfactory.core.errors import MissingDependency, require_module

ASSETS = {
    "js/plotly-plotly.min.js": ("plotly.js-dist-min@3.7.0", "plotly.min.js"),
    "js/layout_bin_packer.js": ("layout-bin-packer@1.4.0", "dist/layout-bin-packer.js"),
    "js/d3.v3.min.js": ("d3@3.5.17", "d3.min.js"),
    "js/d3-selection-multi.v1.js": ("d3-selection-multi@1.0.1", "build/d3-selection-multi.js"),
    "js/saveSvgAsPng.js": ("save-svg-as-png@1.4.17", "lib/saveSvgAsPng.js"),
    "js/mathjax/3.2.2/es5/tex-mml-svg.js": ("mathjax@3.2.2", "es5/tex-mml-svg.js"),
    "css/react-resizable-styles.css": ("react-resizable@3.1.3", "css/styles.css"),
    "css/react-grid-layout-styles.css": ("react-grid-layout@2.2.3", "css/styles.css"),
}
"""Maps each file in Visdom's static directory to its npm package and its path in that package."""
FETCH_TIMEOUT = 120
DOWNLOAD_PROGRAM = "import sys, visdom.server.build as build; build.download_scripts(install_dir=sys.argv[1])"
"""Runs Visdom's downloader, which writes to the `static` directory below its argument."""


def prepare_static_directory(package: Path, version: str) -> Path:
    """Return a complete copy of the static directory of the Visdom package at `package`."""
    cache = Path(require_module("platformdirs", "dashboard").user_cache_dir("envfactory"), f"visdom-{version}")
    if _is_complete(cache):
        return cache
    cache.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=cache.parent) as temporary_directory:
        static_directory = Path(shutil.copytree(package / "static", Path(temporary_directory, "static")))
        failures = []
        fetchers = [_fetch_with_npm, _fetch_with_visdom] if shutil.which("npm") else [_fetch_with_visdom]
        for fetch in fetchers:
            if not _is_complete(static_directory):
                try:
                    fetch(static_directory)
                except (OSError, KeyError, ValueError, subprocess.SubprocessError, tarfile.TarError) as error:
                    failures.append(str(error))
        if not _is_complete(static_directory):
            raise MissingDependency(
                f"Cannot download the scripts of Visdom's page ({'; '.join(failures) or 'some files are missing'}). "
                f"Install npm and point it at a registry that you can reach, or copy {cache} from another machine."
            )
        # Move the files individually, because another process may be filling the cache too.
        for file in filter(Path.is_file, list(static_directory.rglob("*"))):
            target = cache / file.relative_to(static_directory)
            target.parent.mkdir(parents=True, exist_ok=True)
            file.replace(target)
    return cache


def _is_complete(static_directory: Path) -> bool:
    files = [static_directory / name for name in (*ASSETS, "js/main.js", "css/base.css", "css/style.css")]
    return all(file.is_file() and file.stat().st_size for file in files)


def _fetch_with_npm(static_directory: Path) -> None:
    packages = sorted({package for package, _ in ASSETS.values()})
    options = ["--json", "--ignore-scripts", "--no-update-notifier", "--prefer-offline"]
    options += ["--fetch-retry-mintimeout=1000", "--fetch-retry-maxtimeout=3000"]  # Offline, npm retries for 1 min.
    output = _run_command("npm", ["npm", "pack", *options, *packages], static_directory.parent)
    archives = {packed["id"]: static_directory.parent / packed["filename"] for packed in json.loads(output)}
    for name, (package, member) in ASSETS.items():
        (static_directory / name).parent.mkdir(parents=True, exist_ok=True)
        with tarfile.open(archives[package]) as archive:
            content = archive.extractfile(f"package/{member}")
            (static_directory / name).write_bytes(content.read() if content else b"")


def _fetch_with_visdom(static_directory: Path) -> None:
    # The downloader runs in a subprocess, because it has no timeouts and replaces urllib's global opener.
    _run_command(
        "Visdom's download",
        [sys.executable, "-P", "-c", DOWNLOAD_PROGRAM, str(static_directory.parent)],
        static_directory.parent,
    )


def _run_command(name: str, command: list[str], directory: Path) -> str:
    try:
        result = subprocess.run(
            command, cwd=directory, stdin=subprocess.DEVNULL, capture_output=True, text=True, timeout=FETCH_TIMEOUT
        )
    except subprocess.TimeoutExpired:
        raise OSError(f"{name} took more than {FETCH_TIMEOUT} s") from None
    if result.returncode:
        lines = result.stderr.strip().splitlines() or [f"status {result.returncode}"]
        raise OSError(f"{name} failed: {lines[0][:200]}")
    return result.stdout
