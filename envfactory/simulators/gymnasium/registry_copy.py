"""Copies Gymnasium's registry to worker processes, which would otherwise lack the envs registered at run time."""

import contextlib
import dataclasses
import importlib
import pickle
import pkgutil
import sys
import uuid

import cloudpickle
import gymnasium

_installed_copy_ids: set[uuid.UUID] = set()
"""The copies that this process has created or installed."""


class RegistryCopy:
    """Holds all specs, because an env can call `gymnasium.make` itself. Specs that cannot be pickled are skipped."""

    def __init__(self) -> None:
        self._id = uuid.uuid4()
        self._has_atari = "ale_py" in sys.modules
        _installed_copy_ids.add(self._id)
        self._pickled_specs = []
        for spec in gymnasium.registry.values():
            with contextlib.suppress(Exception):
                if isinstance(spec.entry_point, str) and spec.entry_point.startswith("__main__:"):
                    spec = dataclasses.replace(spec, entry_point=pkgutil.resolve_name(spec.entry_point))
                self._pickled_specs.append(cloudpickle.dumps(spec))

    def install(self) -> None:
        """Add the specs to the registry of this process, once."""
        if self._id in _installed_copy_ids:
            return
        _installed_copy_ids.add(self._id)
        if self._has_atari:
            importlib.import_module("ale_py")  # A later import would warn about each ID that is already registered.
        for pickled_spec in self._pickled_specs:
            with contextlib.suppress(Exception):
                spec = pickle.loads(pickled_spec)
                gymnasium.registry[spec.id] = spec
