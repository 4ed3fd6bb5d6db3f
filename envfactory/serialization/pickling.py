"""Pickles an env's attributes, or another value from the user, without loss. A pickle that might lose state raises.

Stored pickles call the module-level functions that the reducers return, so their positional parameters cannot change.
"""

import contextlib
import functools
import importlib
import inspect
import io
import pickle
import sys
import threading
from collections.abc import Iterator
from types import CellType, FunctionType, SimpleNamespace
from typing import Any, NamedTuple

import cloudpickle
import numpy as np

from envfactory.serialization import stored_names
from envfactory.serialization.object_graph import (
    AttributeOwner,
    ObjectGraph,
    copy_with_closure,
    get_base_array,
    get_full_name,
    get_module_name,
)
from envfactory.utils.importable import is_importable

_PROTOCOL = 5
_TRUSTED_LIBRARIES = {"numpy", "scipy", "pandas", "torch", "jax", "sklearn", "networkx"}
_TRUSTED_PACKAGES = (sys.stdlib_module_names - {"__main__"}) | _TRUSTED_LIBRARIES
"""Packages whose pickle hooks lose no state. Another hook might construct a fresh object, as `EzPickle` does."""
_PICKLE_HOOKS = ("__reduce__", "__reduce_ex__", "__getstate__", "__setstate__")
_LOCK_FACTORIES = {type(create_lock()): create_lock for create_lock in (threading.Lock, threading.RLock)}
_NO_CELLS_MARKER = "has_no_cells"
_EMPTY_GRAPH = ObjectGraph(SimpleNamespace())  # type: ignore[arg-type]
"""For a value that belongs to no env."""


def dumps(value: Any, graph: ObjectGraph = _EMPTY_GRAPH) -> bytes:
    """Pickle `value`. The objects of `graph` are stored as references to their paths."""
    file = io.BytesIO()
    pickler = _Pickler(file, graph)
    pickler.dump(value)
    if pickler.has_mujoco_copies and pickler.has_native_views:
        raise TypeError("a copy of a MuJoCo model or its data would be disconnected from the arrays that are its views")
    return file.getvalue()


def loads(data: bytes, graph: ObjectGraph = _EMPTY_GRAPH) -> Any:
    """Unpickle `data`, and resolve its references to the objects of `graph`."""
    return _Unpickler(data, graph).load()


def check_allows_pickling(value: Any) -> None:
    """Raise if the class of `value` forbids pickling, which suggests state outside its attributes."""
    with contextlib.suppress(AttributeError):  # An EzPickle whose constructor never ran raises this.
        value.__reduce_ex__(_PROTOCOL)


def has_only_attribute_state(cls: type) -> bool:
    """Return whether attributes are all the state of an instance, which is not so with a native base class."""
    return not any(inspect.isbuiltin(vars(base).get("__new__")) for base in cls.__mro__[:-1])


class _PersistentId(NamedTuple):
    """A reference to a function or a memory block that the loading env already has."""

    key: Any


class _Pickler(cloudpickle.Pickler):
    def __init__(self, file: io.BytesIO, graph: ObjectGraph) -> None:
        super().__init__(file, _PROTOCOL)
        self._graph = graph
        self.has_mujoco_copies = False
        self.has_native_views = False

    def persistent_id(self, value: Any) -> Any:
        if type(value) is _PersistentId:
            return value.key
        path = self._graph.get_path(value)
        if not isinstance(value, type | FunctionType):
            return path
        if stored_names.is_envfactory_module(get_module_name(value)) and is_importable(value):
            return stored_names.get_stored_path(value) if path is None else None
        return None if type(value) is FunctionType else path  # `reducer_override` also saves a function's closure.

    def reducer_override(self, value: Any) -> Any:
        cls: Any = type(value)
        path = self._graph.get_path(value) if cls is FunctionType else None
        if path:
            return copy_with_closure, (_PersistentId(path), value.__closure__)
        if isinstance(value, type | FunctionType):
            # cloudpickle would copy a class of `__main__` by value, and `isinstance` would then fail.
            if is_importable(value):
                return NotImplemented
            if isinstance(value, type) and not _is_trusted(value):
                return _find_local_class, (get_full_name(value), id(value))
            if isinstance(value, FunctionType) and value.__closure__ and _NO_CELLS_MARKER not in vars(value):
                return _copy_with_cells, (_copy_without_cells(value), value.__closure__), vars(value)
        elif cls is CellType:
            with contextlib.suppress(ValueError):  # The cell is empty.
                return _create_cell, (), [value.cell_contents], None, None, _fill_cell
        elif cls is np.ndarray:
            return self._reduce_array(value)
        elif get_module_name(cls).startswith("mujoco."):
            self.has_mujoco_copies = True
        elif cls in _LOCK_FACTORIES:
            return _LOCK_FACTORIES[cls], ()
        elif _may_lose_state(cls):
            check_allows_pickling(value)
            return _create_uninitialized, (cls,), AttributeOwner(value).get_attributes(), None, None, _set_attributes
        return super().reducer_override(value)

    def _reduce_array(self, array: np.ndarray) -> Any:
        """Reduce `array` so that a view is unpickled as a view of the same array or native memory."""
        location = self._graph.locate_view(array)
        if location:
            path, block_index, offset = location
            return _create_view, (_PersistentId((path, block_index)), offset, array.shape, array.strides, array.dtype)
        base_array = get_base_array(array)
        self.has_native_views |= type(base_array.base).__name__ == "PyCapsule"
        if base_array is array or base_array.dtype.hasobject or not base_array.flags.forc or not array.size:
            return array.__reduce__()
        offset = array.ctypes.data - base_array.ctypes.data
        return _create_view, (base_array, offset, array.shape, array.strides, array.dtype)


class _Unpickler(pickle.Unpickler):
    def __init__(self, data: bytes, graph: ObjectGraph) -> None:
        super().__init__(io.BytesIO(data))
        self._graph = graph

    def persistent_load(self, key: Any) -> Any:
        if stored_names.is_envfactory_module(key):
            return stored_names.load_global(key)
        if isinstance(key, str):
            return self._graph.objects[key]
        path, block_index = key
        return self._graph.native_handlers[path].memory_blocks[block_index]

    def find_class(self, module_name: str, name: str) -> Any:
        if stored_names.is_envfactory_module(module_name):
            return stored_names.load_global(f"{module_name}:{name}")
        if module_name.startswith("cloudpickle") and name == "subimport":
            return _import_module
        return super().find_class(module_name, name)


class _StoredModule:
    """A module of envfactory, for the bytecode of a pickled function, which refers to its members by stored names."""

    def __init__(self, module_name: str) -> None:
        self._module_name = module_name

    def __getattr__(self, name: str) -> Any:
        if name.startswith("__"):  # pickle and copy look for hooks before `_module_name` is set.
            raise AttributeError(name)
        return stored_names.load_global(f"{self._module_name}:{name}")


def _import_module(name: str) -> Any:
    return _StoredModule(name) if stored_names.is_envfactory_module(name) else importlib.import_module(name)


def _is_trusted(cls: type) -> bool:
    return get_module_name(cls).partition(".")[0] in _TRUSTED_PACKAGES


@functools.lru_cache(1000)
def _may_lose_state(cls: type) -> bool:
    """Return whether `cls` has untrusted pickle hooks, so that its attributes must be saved directly instead."""
    if inspect.isfunction(getattr(cls, "__del__", None)):
        raise TypeError(f"{cls.__name__} has a __del__, so it manages a resource outside Python")
    bases_with_hooks = [
        base for base in cls.__mro__ if any(inspect.isfunction(vars(base).get(hook)) for hook in _PICKLE_HOOKS)
    ]
    if all(map(_is_trusted, bases_with_hooks)):
        return False
    if not has_only_attribute_state(cls):
        raise TypeError(f"{cls.__name__} has custom pickle hooks, which may omit state")
    return True


def _create_uninitialized(cls: type) -> Any:
    return object.__new__(cls)


def _set_attributes(instance: Any, attributes: dict[str, Any]) -> None:
    AttributeOwner(instance).update_attributes(attributes)


def _copy_without_cells(function: FunctionType) -> FunctionType:
    """Return a copy with placeholder cells. cloudpickle creates new cells, which would unshare a shared variable."""
    copy = _copy_with_cells(function, tuple(CellType(None) for _ in function.__closure__ or ()))
    vars(copy)[_NO_CELLS_MARKER] = True
    return copy


def _copy_with_cells(function: FunctionType, cells: tuple[CellType, ...]) -> FunctionType:
    copy: Any = copy_with_closure(function, cells)
    vars(copy).clear()
    return copy


def _create_cell() -> CellType:
    return CellType()


def _fill_cell(cell: CellType, contents: list[Any]) -> None:
    cell.cell_contents = contents[0]


def _create_view(memory: np.ndarray, offset: int, shape: Any, strides: Any, dtype: np.dtype) -> np.ndarray:
    return np.ndarray(shape, dtype, memory, offset, strides)


def _find_local_class(full_name: str, class_id: int) -> type:
    """Return a class that was defined in a function: by `id` in the same process, or else the latest of that name."""
    candidates = {id(cls): cls for cls in _iterate_subclasses(object) if get_full_name(cls) == full_name}
    if not candidates:
        raise ValueError(f"the class {full_name} has not been defined")
    return candidates.get(class_id) or candidates.popitem()[1]


def _iterate_subclasses(cls: Any) -> Iterator[type]:
    for subclass in list[type](type.__subclasses__(cls)):
        yield subclass
        yield from _iterate_subclasses(subclass)
