"""The objects that an env consists of. States are loaded in place, because sensors and cameras refer to them."""

import functools
import io
from collections.abc import Callable, Collection
from types import FunctionType, MemberDescriptorType
from typing import Any, NamedTuple

import numpy as np
from gymnasium import Env, Space, Wrapper, spaces
from gymnasium.wrappers.utils import RunningMeanStd

from envfactory.serialization import mujoco_state
from envfactory.serialization.ale_state import MultiAgentAleStateHandler
from envfactory.serialization.native_state import NativeStateHandler
from envfactory.serialization.stored_names import get_stored_attribute_names
from envfactory.utils import private
from envfactory.utils.subspaces import iterate_descendants

IMMUTABLE_TYPES = frozenset({type(None), bool, int, float, str, bytes})
_NATIVE_HANDLER_TYPES: dict[str, Callable[[Any], NativeStateHandler]] = {
    "mujoco._structs.MjModel": mujoco_state.ModelStateHandler,
    "mujoco._structs.MjData": mujoco_state.DataStateHandler,
    "multi_agent_ale_py.ale_python_interface.ALEInterface": MultiAgentAleStateHandler,
}
_PETTINGZOO_ENV_TYPES = frozenset({"pettingzoo.utils.env.AECEnv", "pettingzoo.utils.env.ParallelEnv"})
_REDRAWING_MODULES = ("gymnasium.envs.", "mpe2.", "pettingzoo.classic.")
"""Their envs draw each frame from scratch. In any other env, a pygame surface may hold episode state."""
_DESCRIPTIVE_ATTRIBUTES = private.CONSTRUCTION_ATTRIBUTES | {"spec", "render_mode"}
"""These may differ between envs, and no episode depends on them."""
_SPACE_BOUND_ATTRIBUTES = frozenset({"low", "high", "bounded_below", "bounded_above", "n", "nvec", "start"})
"""The attributes that a curriculum may change in a space that goals are sampled from."""
_HANDLE_TYPE_PREFIXES = (
    "_thread.lock",
    "_thread.RLock",
    "pygame.time.Clock",
    "gymnasium.envs.mujoco.mujoco_rendering.",
)
"""Types that cannot be pickled and hold no episode state."""


class AttributeOwner(NamedTuple):
    """An object whose attributes are saved. The methods take and return attributes under their stored names."""

    instance: Any
    included_names: Collection[str] | None = None
    """If set, only these attributes are saved."""
    excluded_names: Collection[str] = ()

    def get_attributes(self) -> dict[str, Any]:
        """Return the attributes to save, bypassing any `__getstate__` that the class defines."""
        attributes: Any = object.__getstate__(self.instance) or {}
        if type(attributes) is tuple:
            dict_attributes, slot_attributes = attributes
            attributes = (dict_attributes or {}) | slot_attributes
        if self.included_names is not None:
            attributes = {name: value for name, value in attributes.items() if name in self.included_names}
        else:
            attributes = {name: value for name, value in attributes.items() if name not in self.excluded_names}
        stored_names = get_stored_attribute_names(type(self.instance))  # type: ignore[arg-type]
        if stored_names:
            attributes = {stored_names.get(name, name): value for name, value in attributes.items()}
        return attributes

    def update_attributes(self, attributes: dict[str, Any], removed_names: Collection[str] = ()) -> None:
        """Delete `removed_names` and set `attributes`, bypassing properties and `__setattr__`."""
        instance = self.instance
        cls: Any = type(instance)
        current_names = {stored: current for current, stored in get_stored_attribute_names(cls).items()}
        if current_names:
            attributes = {current_names.get(name, name): value for name, value in attributes.items()}
            removed_names = [current_names.get(name, name) for name in removed_names]
        for name in removed_names:
            descriptor = getattr(cls, name, None)
            if isinstance(descriptor, MemberDescriptorType):  # a slot
                descriptor.__delete__(instance)
            else:
                del vars(instance)[name]
        for name, value in attributes.items():
            descriptor = getattr(cls, name, None)
            if isinstance(descriptor, MemberDescriptorType):
                descriptor.__set__(instance, value)
            else:
                vars(instance)[name] = value

    def is_handle(self, value: Any) -> bool:
        """Return whether `value` is a resource of this process, such as a lock, a renderer or a log file."""
        if type(value) in IMMUTABLE_TYPES:
            return False
        if type(value) is list and value:
            value = value[0]
        if isinstance(value, io.TextIOWrapper | io.BufferedWriter):  # A file that is read has state: its position.
            return "r" not in getattr(value, "mode", "w")
        type_name = get_full_name(type(value))
        if type_name.startswith(_HANDLE_TYPE_PREFIXES):
            return True
        return type_name.startswith("pygame.") and _redraws_frames(type(self.instance))


class ObjectGraph:
    """An env's objects by path. A path such as `env.env.model` is the same in all envs with the same structure.

    Attributes:
        objects: The wrappers, envs, spaces, functions and native objects.
        attribute_owners: The objects whose attributes are saved.
        native_handlers: The handlers of the native objects.
        subspace_paths: The paths of the spaces inside Sequence, Graph and OneOf spaces.
    """

    def __init__(self, env: Env) -> None:
        self.objects: dict[str, Any] = {}
        self.attribute_owners: dict[str, AttributeOwner] = {}
        self.native_handlers: dict[str, NativeStateHandler] = {}
        self._paths_by_id: dict[int, str] = {}
        self._add_object("env", env, in_place=True)
        # Subspaces are added last, so that they change no path of format 1, which does not have them.
        outer_paths = set(self.objects)
        for path, value in list(self.objects.items()):
            if isinstance(value, Space):
                for subspace_path, subspace in iterate_descendants(value, path):
                    self._add_object(subspace_path, subspace, in_place=True)
        self.subspace_paths = self.objects.keys() - outer_paths

    def get_path(self, value: Any) -> str | None:
        """Return the path of `value`, or None. A copy from `copy_with_closure` has the path of its original."""
        if type(value) is FunctionType:
            original = vars(value).get("built_as", value)
            if original.__code__ is value.__code__:
                value = original
        return self._paths_by_id.get(id(value))

    def locate_view(self, array: np.ndarray) -> tuple[str, int, int] | None:
        """Return the native object's path, the block index and the byte offset, if `array` is a view of its memory."""
        if get_base_array(array).base is None:  # NumPy owns the memory.
            return None
        for path, handler in self.native_handlers.items():
            for block_index, block in enumerate(handler.memory_blocks):
                offset = array.ctypes.data - block.ctypes.data
                if 0 <= offset < len(block):
                    return path, block_index, offset
        return None

    def _add_object(self, path: str, value: Any, in_place: bool) -> None:
        """Add `value` and the objects below it. With `in_place`, its attributes are saved."""
        while in_place and getattr(type(value), "is_stateless", False):  # Only some envs have such a wrapper.
            value = value.env
        if id(value) in self._paths_by_id:
            return
        self.objects[path] = value
        self._paths_by_id[id(value)] = path
        handler_type = _NATIVE_HANDLER_TYPES.get(get_full_name(type(value)))
        if handler_type:
            self.native_handlers[path] = handler_type(value)
        elif isinstance(value, Space):
            self._add_space(path, value)
        elif in_place:
            self._add_attribute_owner(path, value)

    def _add_space(self, path: str, space: Space) -> None:
        has_fixed_bounds = "observation_space" in path or "action_space" in path
        saved_names = private.RNG_ATTRIBUTES if has_fixed_bounds else private.RNG_ATTRIBUTES | _SPACE_BOUND_ATTRIBUTES
        self.attribute_owners[path] = AttributeOwner(space, saved_names)
        if isinstance(space, spaces.Dict | spaces.Tuple):
            subspaces = space.items() if isinstance(space, spaces.Dict) else enumerate(space)
            for key, subspace in subspaces:
                self._add_object(f"{path}[{key!r}]", subspace, in_place=True)

    def _add_attribute_owner(self, path: str, instance: Any) -> None:
        cls: Any = type(instance)
        owner = AttributeOwner(instance, *_get_attribute_filters(cls))
        self.attribute_owners[path] = owner
        stored_names = get_stored_attribute_names(cls)
        in_place_names = [stored_names.get(name, name) for name in getattr(cls, "saved_in_place", ())]
        for name, value in owner.get_attributes().items():
            value_type: Any = type(value)
            is_wrapped_env = _is_pettingzoo_env(cls) and _is_pettingzoo_env(value_type)
            if _is_graph_node(value_type) or name in in_place_names or is_wrapped_env:
                self._add_object(f"{path}.{name}", value, in_place=not isinstance(value, FunctionType))
        if isinstance(instance, Wrapper):
            self._add_object(f"{path}.env", instance.env, in_place=True)


def has_state_hooks(cls: type) -> bool:
    """Return whether `cls` saves its own state with `get_saved_state` and `set_saved_state`."""
    return hasattr(cls, "get_saved_state")


def get_full_name(cls: Any) -> str:
    """Return the qualified name of `cls`, with its module."""
    return f"{get_module_name(cls)}.{cls.__qualname__}"


def get_module_name(value: Any) -> str:
    """Return `value.__module__`, or "" if it has none, as with SWIG's types."""
    return getattr(value, "__module__", None) or ""


def get_base_array(array: np.ndarray) -> np.ndarray:
    """Return the array that `array` is a view of, or `array` itself."""
    while isinstance(array.base, np.ndarray):
        array = array.base
    return array


def copy_with_closure(function: FunctionType, closure: Any) -> FunctionType:
    """Return a copy of `function` with the cells `closure`. The original cells, which the user may share, are kept."""
    if closure is None:
        return function
    copy = FunctionType(function.__code__, function.__globals__, function.__name__, function.__defaults__, closure)
    copy.__kwdefaults__ = function.__kwdefaults__
    vars(copy).update(vars(function), built_as=function)
    return copy


def _get_attribute_filters(cls: type) -> tuple[Collection[str] | None, Collection[str]]:
    """Return `included_names` and `excluded_names` for an instance of `cls`."""
    if has_state_hooks(cls) and not hasattr(cls, "unsaved_attributes"):
        return private.RNG_ATTRIBUTES, ()
    excluded_names = _DESCRIPTIVE_ATTRIBUTES | set(getattr(cls, "unsaved_attributes", ()))
    if get_module_name(cls).startswith(("gymnasium.", "envfactory.")):  # A user's class may keep state in `metadata`.
        excluded_names = excluded_names | {"metadata"}
    return None, excluded_names


@functools.lru_cache(1000)
def _is_graph_node(cls: Any) -> bool:
    """Return whether instances of `cls` are nodes. Other objects may be shared, so they are replaced, not modified."""
    return issubclass(cls, Env | Space | RunningMeanStd | FunctionType) or get_full_name(cls) in _NATIVE_HANDLER_TYPES


@functools.lru_cache(1000)
def _is_pettingzoo_env(cls: Any) -> bool:
    return not _PETTINGZOO_ENV_TYPES.isdisjoint(map(get_full_name, cls.__mro__))


def _redraws_frames(cls: type) -> bool:
    return any(base.__module__.startswith(_REDRAWING_MODULES) for base in cls.__mro__)
