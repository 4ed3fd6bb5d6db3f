"""The external interpreters that tests use. scripts/install_old_gym and scripts/install_gibson build them."""

import os
from pathlib import Path

import pytest
from support import run_script

ROOT = Path(__file__).parents[2]
OLD_GYM = ROOT / ".venv-old-gym"
GIBSON = ROOT / ".venv-gibson"


def _make_skip_mark(venv_directory, install_script):
    """Skip a test if `venv_directory` is missing. In CI, the test runs and fails instead."""
    should_skip = not venv_directory.exists() and not os.environ.get("CI")
    return pytest.mark.skipif(should_skip, reason=f"needs scripts/{install_script}")


needs_old_gym = _make_skip_mark(OLD_GYM, "install_old_gym")
needs_gibson = _make_skip_mark(GIBSON, "install_gibson")


def run_docs_example(page_name, directory):
    """Run the first example of a docs page in `directory`, with the interpreters linked at the documented paths."""
    for venv_directory in (OLD_GYM, GIBSON):
        (directory / venv_directory.name).symlink_to(venv_directory)
    page_text = (ROOT / "docs" / page_name).read_text()
    code = page_text.split("```py\n")[1].split("```")[0]
    return run_script(directory, code)
