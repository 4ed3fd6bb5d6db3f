"""The fields and named accessors of `MjData`, over arrays with a leading env axis."""

import functools
from collections.abc import Callable
from typing import Any

from envfactory.tasks.task import ALL_ROWS, Rows
from envfactory.utils.names import format_suggestion

_OBJECT_TYPES = {
    **{name: name for name in ("actuator", "body", "camera", "geom", "joint", "light", "sensor", "site", "tendon")},
    **{"cam": "camera", "jnt": "joint", "ten": "tendon"},
}
"""The named accessors of `MjData`."""
FieldLocation = tuple[str, int | slice]
"""The name of a field, and the index of one object's part in one env's array."""


class FieldSource:
    """Supplies the arrays of a `DataView`. A subclass overrides one or both of the methods for fields.

    Args:
        get_model: Returns the `mujoco.MjModel`. It is called only for named accessors.
    """

    def __init__(self, get_model: Callable[[], Any]) -> None:
        self._get_model = get_model
        self._locations: dict[tuple[str, str | int, str], FieldLocation] = {}

    def get_live_field(self, name: str) -> Any:
        """Return an array over all envs that is always current, or None. It may be written unless it is read-only."""
        return None

    def compute_field(self, name: str, rows: Rows) -> Any:
        """Return the values in `rows` of a field that is not live. It is called at every read.

        Raises:
            AttributeError: There is no such field.
        """
        raise AttributeError(f"data has no field {name!r}.")

    def locate_field(self, object_type: str, key: str | int, attribute: str) -> FieldLocation:
        """Return where `MjData` stores an attribute of a named accessor, such as `body("hand").xpos`."""
        request = (object_type, key, attribute)
        if request not in self._locations:
            self._locations[request] = _locate_field(self._template_data, *request)
        return self._locations[request]

    def find_object(self, object_type: str, key: str | int) -> Any:
        """Return the model's accessor for an object, which has its `id` and `name`."""
        return getattr(self._get_model(), object_type)(key)

    @functools.cached_property
    def _template_data(self) -> Any:
        import mujoco

        return mujoco.MjData(self._get_model())


class DataView:
    """`MjData` with a leading axis over the envs `rows`.

    A live field becomes a plain attribute at its first read. With `ALL_ROWS` that is the source's own array, so one
    view can serve every step. Otherwise it is a copy: use the view for one call, and then call `write_back`.
    Assigning to a field writes into its array, which is an error with `is_read_only`.
    """

    _source: FieldSource
    _rows: Rows
    _copies: list[tuple[Any, Any]]
    _is_read_only = False

    def __init__(self, source: FieldSource, rows: Rows = ALL_ROWS, is_read_only: bool = False) -> None:
        vars(self).update(_source=source, _rows=rows, _copies=[], _is_read_only=is_read_only)

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_"):
            raise AttributeError(name)
        if name in _OBJECT_TYPES:
            return functools.partial(ObjectView, self, self._source, _OBJECT_TYPES[name])
        values = self._source.get_live_field(name)
        if values is None:
            self.write_back()  # The field may depend on what has been written.
            return self._source.compute_field(name, self._rows)
        if self._is_read_only:
            values = values[self._rows]
            values.flags.writeable = False
        elif not isinstance(self._rows, slice):
            all_values = values
            values = all_values[self._rows]
            if all_values.flags.writeable:
                self._copies.append((all_values, values))
            else:
                values.flags.writeable = False
        vars(self)[name] = values
        return values

    def __setattr__(self, name: str, value: Any) -> None:
        _assign_values(getattr(self, name), value, f"data.{name}")

    def write_back(self) -> None:
        """Copy the writable fields of a subset of envs to the source."""
        for all_values, values in self._copies:
            all_values[self._rows] = values


class ObjectView:
    """One object's part of each field of a `DataView`, such as `data.body("hand")`."""

    _data: DataView
    _source: FieldSource
    _object_type: str
    _key: str | int

    def __init__(self, data: DataView, source: FieldSource, object_type: str, key: str | int) -> None:
        vars(self).update(_data=data, _source=source, _object_type=object_type, _key=key)

    def __getattr__(self, attribute: str) -> Any:
        if attribute.startswith("_"):
            raise AttributeError(attribute)
        if attribute in ("id", "name"):
            return getattr(self._source.find_object(self._object_type, self._key), attribute)
        field, index = self._source.locate_field(self._object_type, self._key, attribute)
        return getattr(self._data, field)[:, index]

    def __setattr__(self, attribute: str, value: Any) -> None:
        _assign_values(getattr(self, attribute), value, f"data.{self._object_type}({self._key!r}).{attribute}")


def is_reserved_name(name: str) -> bool:
    """Return whether a `DataView` cannot have a field of this name."""
    return name.startswith("_") or name in _OBJECT_TYPES or hasattr(DataView, name)


def make_read_only_error(description: str) -> AttributeError:
    """Return the error for a write to the field `description`, such as "data.xpos"."""
    return AttributeError(
        f"{description} is read-only. A task can write only the state, such as qpos and ctrl, and not in "
        "compute_observation."
    )


def _assign_values(target: Any, value: Any, description: str) -> None:
    if not hasattr(target, "flags") or not target.flags.writeable:
        raise make_read_only_error(description)
    target[...] = value


def _locate_field(data: Any, object_type: str, key: str | int, attribute: str) -> FieldLocation:
    """Find the field whose memory contains the array that MuJoCo's own accessor returns."""
    accessor = getattr(data, object_type)(key)
    description = f"data.{object_type}({key!r})"
    attributes = [name for name in dir(accessor) if not name.startswith("_") and name != "moment"]
    if attribute not in attributes:  # `moment` is assembled from a sparse matrix.
        hint = format_suggestion(attribute, attributes)
        raise AttributeError(f"{description} has no field {attribute!r}.{hint} Its fields: {', '.join(attributes)}.")
    part = getattr(accessor, attribute)
    for field in dir(data):
        if not field.endswith(attribute):
            continue
        values = getattr(data, field)
        if not hasattr(values, "ctypes"):
            continue
        offset = part.ctypes.data - values.ctypes.data
        if 0 <= offset < values.nbytes:
            start = offset // values.strides[0]
            return field, start if part.ndim < values.ndim else slice(start, start + len(part))
    raise AttributeError(f"{description}.{attribute} is not part of a field of data.")
