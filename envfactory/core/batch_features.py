"""Calls the optional methods of a batch, with the default behavior or the error for those that it lacks."""

import contextlib
import functools
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

import numpy as np

from envfactory.core import fields, protocols
from envfactory.core.batch import Batch, Camera, Start
from envfactory.core.env_spaces import PerEnvSpaces
from envfactory.core.errors import NoSavedStates
from envfactory.core.protocols import CallArguments
from envfactory.core.traits import Traits
from envfactory.core.unbatching import UnbatchListener
from envfactory.utils.infos import Info


class BatchFeatures:
    """Has the methods of every protocol in `protocols.py`, which documents them.

    Args:
        batch: The batch to call.
        alternative_id: The ID that error messages suggest if the batch lacks a feature.
    """

    def __init__(self, batch: Batch, alternative_id: str = Traits.per_env_id) -> None:
        self._batch = batch
        self._alternative_id = alternative_id
        # A protocol check takes microseconds, so those for frequent calls are made once.
        self.begin_advance = _get_method(batch, protocols.SupportsBackgroundStep, "begin_advance", _skip_call)
        self.advance_or_reset = _get_method(batch, protocols.SupportsNativeAutoreset, "advance_or_reset", _skip_call)
        self.observe = _get_method(batch, protocols.SupportsLazyObservations, "observe", _raise_no_observations)
        self.check_state = _get_method(batch, protocols.SupportsStateCheck, "check_state", _skip_call)
        get_attr = _get_method(batch, protocols.SupportsGetAttr, "get_attr", lambda row, name: getattr(batch, name))
        self.call = _get_method(batch, protocols.SupportsCall, "call", functools.partial(call_attribute, get_attr))
        self._stateful_batch = batch if isinstance(batch, protocols.SupportsStates) else None
        self._settable_batch = batch if isinstance(batch, protocols.SupportsSetAttr) else None
        read_per_env = functools.partial(fields.read_field_per_env, self.call)
        self.read_field = _get_method(batch, protocols.SupportsFields, "read_field", read_per_env)
        self._field_batch = batch if isinstance(batch, protocols.SupportsFields) else None
        self.can_write_fields = self._field_batch is not None or self._settable_batch is not None
        self._refreshable_batch = batch if isinstance(batch, protocols.SupportsStartRefresh) else None
        self.can_refresh_start = self._refreshable_batch is not None

    def get_per_env_spaces(self) -> PerEnvSpaces:
        batch = self._batch
        return batch.get_per_env_spaces() if isinstance(batch, protocols.HasPerEnvSpaces) else PerEnvSpaces()

    def resume(self, rows: np.ndarray) -> Start:
        if not isinstance(self._batch, protocols.SupportsLives):
            raise NotImplementedError("a batch that sets life_lost must define resume(rows)")
        return self._batch.resume(rows)

    def render(self, rows: np.ndarray) -> Sequence[np.ndarray]:
        return self._require_rendering().render(rows)

    def camera(self, row: int) -> Camera:
        if isinstance(self._batch, protocols.SupportsCamera):
            return self._batch.camera(row)
        return make_render_camera(self._require_rendering(), row)

    def _require_rendering(self) -> protocols.SupportsRendering:
        if not isinstance(self._batch, protocols.SupportsRendering):
            raise NotImplementedError("this simulator does not render")
        return self._batch

    def set_attr(self, row: int, name: str, value: Any) -> None:
        if self._settable_batch is None:
            raise AttributeError(f"Cannot set {name!r}: this simulator has no Python envs. Use env_specific_kwargs.")
        self._settable_batch.set_attr(row, name, value)

    def write_fields(self, rows: np.ndarray, values: Mapping[str, np.ndarray]) -> None:
        if self._field_batch is None:
            fields.write_fields_per_env(self.call, self.set_attr, rows, values)
        else:
            self._field_batch.write_fields(rows, values)

    def refresh_start(self, rows: np.ndarray) -> Info:
        if self._refreshable_batch is None:
            raise NotImplementedError("a batch must define refresh_start(rows) for `randomize` to assign data fields")
        return self._refreshable_batch.refresh_start(rows)

    def apply(self, rows: np.ndarray, fn: Callable[[Any], Any]) -> list[Any]:
        if not isinstance(self._batch, protocols.SupportsApply):
            raise TypeError(f"apply needs Python envs, and this simulator has none. Use {self._alternative_id}.")
        return self._batch.apply(rows, fn)

    def get_python_env_rows(self) -> Iterable[int]:
        return self._batch.get_python_env_rows() if isinstance(self._batch, protocols.HasPythonEnvs) else ()

    def group_rows_by_attribute(self, name: str) -> list[list[int]]:
        if isinstance(self._batch, protocols.HasExternalEnvs):
            return self._batch.group_rows_by_attribute(name)
        groups: dict[int, tuple[Any, list[int]]] = {}  # It holds the values, so their IDs are not reused.
        for row in self.get_python_env_rows():
            with contextlib.suppress(AttributeError):
                value = self.call(row, name, None)
                groups.setdefault(id(value), (value, []))[1].append(row)
        return [rows for _, rows in groups.values() if len(rows) > 1]

    def get_state(self, row: int) -> Any:
        if self._stateful_batch is None:
            raise NoSavedStates(f"This simulator cannot save states. Use {self._alternative_id}.")
        return self._stateful_batch.get_state(row)

    def set_state(self, rows: np.ndarray, state: Any) -> None:
        if self._stateful_batch is None:
            raise NoSavedStates(f"This simulator cannot load states. Use {self._alternative_id}.")
        self._stateful_batch.set_state(rows, state)

    def set_unbatch_listener(self, listener: UnbatchListener) -> None:
        if isinstance(self._batch, protocols.SupportsUnbatching):
            self._batch.set_unbatch_listener(listener)


def call_attribute(get_attr: Callable[[int, str], Any], row: int, name: str, arguments: CallArguments) -> Any:
    """Look up the dotted `name`, starting with `get_attr`. Call the result if `arguments` is not None."""
    first_name, *other_names = name.split(".")
    value = functools.reduce(getattr, other_names, get_attr(row, first_name))
    if arguments is None or not callable(value):
        return value
    args, kwargs = arguments
    return value(*args, **kwargs)


def make_render_camera(batch: protocols.SupportsRendering, row: int) -> Camera:
    """Return a camera that calls `batch.render` for each frame."""
    return Camera(lambda: batch.render(np.array([row]))[0])


def _get_method(batch: Batch, protocol: type, name: str, default: Callable[..., Any]) -> Callable[..., Any]:
    """Return the method `name` of `batch` if it implements `protocol`, and otherwise `default`."""
    return getattr(batch, name) if isinstance(batch, protocol) else default


def _skip_call(*args: Any) -> None:
    pass


def _raise_no_observations(rows: np.ndarray) -> Any:
    raise NotImplementedError("a batch must return observations, or define observe(rows)")
