"""Collects a directory of tests only in an environment that has the modules that they need."""

import importlib.util
import os

import pytest


class ModuleRequirement:
    """The modules that a directory of tests needs. ENVFACTORY_TRAINERS=1 makes a missing one a failure."""

    def __init__(self, *module_names):
        self.missing_names = [name for name in module_names if importlib.util.find_spec(name) is None]
        self.is_enabled = os.environ.get("ENVFACTORY_TRAINERS") == "1" or not self.missing_names
        # .ci/run runs these tests separately, in the trainers' environment.
        self.ignored_globs = ["test_*.py"] if os.environ.get("CI") and not self.is_enabled else []

    def make_collector(self, module_path, parent):
        """Return the result of the hook `pytest_pycollect_makemodule`."""
        if self.is_enabled:
            return None
        collector = SkippedModule.from_parent(parent, path=module_path)
        collector.missing_names = self.missing_names
        return collector


class SkippedModule(pytest.Module):
    """Appears in the summary of skipped tests without being imported."""

    def collect(self):
        pytest.skip(f"{self.path.name} needs {', '.join(self.missing_names)}; .ci/run installs them")
