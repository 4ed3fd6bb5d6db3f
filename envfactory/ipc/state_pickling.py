"""Pickles module globals deterministically: equal values give equal bytes in every process."""

import enum
import functools
import importlib
import io
import logging
import os
import pickle
import random
import site
import sys
import sysconfig
import threading
import types
import zlib
from typing import Any, NamedTuple, NoReturn

import numpy as np

from envfactory.core.errors import OptionError
from envfactory.ipc.pickling import PICKLE_PROTOCOL, RequestPickler
from envfactory.utils.importable import is_importable

MAX_VALUE_BYTES = 128_000_000
"""A larger value is compared by its checksum, but not sent."""
_MAX_MODULE_REFERENCE_LENGTH = 100
_LIBRARY_DIRECTORIES = (sysconfig.get_path("stdlib"), site.getusersitepackages(), *site.getsitepackages())
_ATOMIC_TYPES = {str, bytes, int, float, bool, complex, type(None), tuple, range, np.ufunc, types.BuiltinFunctionType}
_UNTRACKED_TYPES = (type, types.ModuleType, enum.Enum, np.dtype, np.generic, logging.Logger, frozenset, types.CodeType)
"""Two variables that refer to the same instance of these types need not be sent together."""
_LOCK_FACTORIES = {type(threading.Lock()): threading.Lock, type(threading.RLock()): threading.RLock}
_SINGLEDISPATCH_CODE = functools.singledispatch(print).__code__  # type: ignore[attr-defined]
_RNG_TYPES = (np.random.Generator, np.random.RandomState, random.Random)
_FUNCTION_ATTRIBUTES = ("__name__", "__qualname__", "__module__", "__defaults__", "__kwdefaults__", "__dict__")


class PickledValue(NamedTuple):
    """The result of `dump_state`."""

    digest: Any
    """The checksum of the pickle or, if the value cannot be pickled, the name of its type."""
    data: bytes | None
    """None if the value cannot be sent."""
    objects: dict[int, Any]
    """The objects inside the value that other values may share, by `id`."""
    names: set[str]
    """The modules that the value refers to, and the names that its code uses."""


def dump_state(value: Any) -> PickledValue:
    """Pickle `value`, and collect its checksum and references."""
    file = _ChecksumFile()
    pickler = _StatePickler(file)
    cls = type(value)
    try:
        pickler.dump(value)
        # An instance of a library class that holds a socket or a thread is compared only by its type.
        if pickler.is_complete or cls.__module__ == "builtins" or is_user_module(sys.modules.get(cls.__module__)):
            data = b"".join(file.chunks) if file.size <= MAX_VALUE_BYTES else None
            return PickledValue(file.checksum, data, pickler.objects, pickler.names)
    except Exception:
        pass
    return PickledValue(cls.__qualname__, None, {}, pickler.names)


def load_state(data: bytes, first_rank: int, variable_name: str) -> Any:
    """Unpickle the value of `variable_name`. Its random generators are reseeded unless `first_rank` is 0."""

    class StateUnpickler(pickle.Unpickler):
        def persistent_load(self, value: Any) -> Any:
            return value

        def find_class(self, module: str, name: str) -> Any:
            if (module, name) == (__name__, _load_rng.__name__):
                return functools.partial(_load_rng, first_rank=first_rank)
            if (module, name) == (__name__, UnavailableValue.__name__):
                return lambda type_name: UnavailableValue(f"The {type_name} in {variable_name}")
            return super().find_class(module, name)

    return StateUnpickler(io.BytesIO(data)).load()[0]


class UnavailableValue:
    """A placeholder for a value that could not be sent. It raises only on use, because most envs never use it."""

    def __init__(self, name: str) -> None:
        self.__name = name

    def _raise_error(self, *args: Any, **kwargs: Any) -> NoReturn:
        raise OptionError(
            f"{self.__name} was changed at run time, and its new value cannot be sent to a worker: it cannot be "
            f"pickled, or is larger than {MAX_VALUE_BYTES // 10**6} MB. Create it inside the env or in a function with "
            "functools.cache, or pass backend='inline'."
        )

    def __getattr__(self, name: str) -> NoReturn:
        if name.startswith("__"):
            raise AttributeError(name)
        self._raise_error()

    __call__ = __bool__ = __len__ = __iter__ = __getitem__ = __setitem__ = __contains__ = __enter__ = _raise_error
    __array__ = __float__ = __index__ = __str__ = _raise_error


class _ChecksumFile:
    """Computes the checksum of all written bytes, and stores them up to `MAX_VALUE_BYTES`."""

    def __init__(self) -> None:
        self.chunks: list[bytes] = []
        self.size = 0
        self.checksum = 0

    def write(self, data: Any) -> None:
        view = data.raw() if hasattr(data, "raw") else memoryview(data)
        self.size += view.nbytes
        self.checksum = zlib.crc32(view, self.checksum)
        if self.size <= MAX_VALUE_BYTES:
            self.chunks.append(bytes(view))


class _SortedSet:
    """Pickles a set in sorted order, because its iteration order differs between processes."""

    def __init__(self, members: Any) -> None:
        self._members = members

    def __reduce__(self) -> Any:
        return type(self._members), (sorted(self._members, key=repr),)


class _StatePickler(RequestPickler):
    """Pickles deterministically, and collects the `objects` and `names` of a `PickledValue`."""

    def __init__(self, file: _ChecksumFile) -> None:
        super().__init__(file, PICKLE_PROTOCOL)
        self.objects: dict[int, Any] = {}
        self.names: set[str] = set()
        self.is_complete = True
        """False once an `UnavailableValue` has replaced a part of the value."""
        self._sorted_sets: dict[int, _SortedSet] = {}

    def persistent_id(self, value: Any) -> Any:
        """Record the references of `value`, and sort it if it is a set. Only this hook is called for every object."""
        cls = type(value)
        if cls in _ATOMIC_TYPES:
            return None
        if cls is types.CodeType:
            self.names.update(value.co_names)
            for constant in value.co_consts:
                if type(constant) is str and len(constant) < _MAX_MODULE_REFERENCE_LENGTH:
                    self.names.add(constant.partition(":")[0])  # An env ID such as "module:Id-v0" names a module.
        elif issubclass(cls, types.ModuleType):
            self.names.add(value.__name__)
        elif issubclass(cls, type | types.FunctionType):
            self.names.add(str(value.__module__))
        elif not issubclass(cls, _UNTRACKED_TYPES):
            self.objects[id(value)] = value
        if cls in (set, frozenset):
            return self._sorted_sets.setdefault(id(value), _SortedSet(value))
        return None

    def reducer_override(self, value: Any) -> Any:
        cls = type(value)
        if cls in _LOCK_FACTORIES:
            return _LOCK_FACTORIES[cls], ()
        if cls in _RNG_TYPES:
            return _load_rng, (pickle.dumps(value),)
        if cls is np.memmap and value.filename:
            return _reduce_memmap(value)
        if cls.__module__ == "torch.storage" and cls.__name__ == "TypedStorage":
            return _reduce_torch_storage(value)
        if cls is types.FunctionType:
            return self._reduce_function(value)
        if cls in self.dispatch_table or issubclass(cls, type):
            return super().reducer_override(value)
        try:
            return value.__reduce_ex__(PICKLE_PROTOCOL)
        except Exception:
            self.is_complete = False
            return UnavailableValue, (cls.__qualname__,)

    def _reduce_function(self, function: Any) -> Any:
        if function.__code__ is _SINGLEDISPATCH_CODE and is_user_module(sys.modules.get(function.__module__)):
            return _make_dispatcher, (dict(function.registry),)
        module_name = function.__globals__.get("__name__")
        if module_name == "__main__":
            # cloudpickle pickles a copy by value, even if functools.wraps gave it the name of an importable function.
            function = _make_function(module_name, *_get_function_fields(function))
        elif (
            module_name in sys.modules
            and not module_name.startswith("envfactory.")
            and (is_user_module(sys.modules[module_name]) or not is_importable(function))
        ):
            self.names.add(module_name)
            self.objects[id(function)] = function
            return _make_function, (module_name, *_get_function_fields(function))
        return super().reducer_override(function)


def _load_rng(pickled_rng: bytes, first_rank: int) -> Any:
    rng = pickle.loads(pickled_rng)
    if first_rank == 0:
        return rng
    seed = np.random.SeedSequence([zlib.crc32(pickled_rng), first_rank]).generate_state(1).item()
    if isinstance(rng, np.random.Generator):
        return np.random.default_rng(seed)
    return type(rng)(seed)


def _reduce_memmap(array: Any) -> Any:
    """Reduce a memory-mapped array of any size to its file name and offset."""
    base = array.base
    if not isinstance(base, np.memmap):
        order = "C" if array.flags.c_contiguous else "F"
        mode = array.mode.replace("w", "r")
        return np.memmap, (array.filename, array.dtype, mode, array.offset, array.shape, order)
    while isinstance(base.base, np.memmap):
        base = base.base
    offset = array.ctypes.data - base.ctypes.data
    return np.ndarray, (array.shape, array.dtype, base, offset, array.strides)


def _reduce_torch_storage(storage: Any) -> Any:
    """Reduce a storage to its contents. PyTorch's reducer includes the memory address."""
    torch = sys.modules["torch"]
    contents = torch.empty(0, dtype=torch.uint8).set_(storage.untyped().cpu())
    return _make_torch_storage, (contents.numpy(), storage.dtype, str(storage.device))


def _make_torch_storage(contents: np.ndarray, dtype: Any, device: str) -> Any:
    torch = importlib.import_module("torch")
    return torch.from_numpy(contents.copy()).view(dtype).to(device).storage()


def _make_dispatcher(registry: dict[type, Any]) -> Any:
    dispatcher = functools.singledispatch(registry[object])
    for cls, function in registry.items():
        dispatcher.register(cls, function)
    return dispatcher


def _get_function_fields(function: Any) -> tuple[Any, ...]:
    attributes = {name: getattr(function, name) for name in _FUNCTION_ATTRIBUTES}
    return function.__code__, function.__closure__, attributes


def _make_function(
    module_name: str, code: types.CodeType, closure: Any, attributes: dict[str, Any]
) -> types.FunctionType:
    """Create a function that shares the globals of its module. cloudpickle would give it copies of them."""
    function = types.FunctionType(code, vars(importlib.import_module(module_name)), closure=closure)
    for name, value in attributes.items():
        setattr(function, name, value)
    return function


def get_source_file(module: Any) -> str:
    """Return the path of the module's `.py` file, or "" if it has none. This does not trigger a lazy import."""
    if not issubclass(type(module), types.ModuleType):
        return ""
    path = object.__getattribute__(module, "__dict__").get("__file__")
    return path if isinstance(path, str) and path.endswith(".py") else ""


def is_user_module(module: Any) -> bool:
    """Return whether `module` has a source file outside the standard library and the installed packages."""
    return _is_user_file(get_source_file(module))


@functools.cache
def _is_user_file(path: str) -> bool:
    is_in_library = any(path.startswith(os.path.join(directory, "")) for directory in _LIBRARY_DIRECTORIES)
    return os.path.isabs(path) and not is_in_library and f"-packages{os.sep}" not in path
