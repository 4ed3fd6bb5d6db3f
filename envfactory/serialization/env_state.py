"""Saves and restores a Python env: the attributes of the env and its wrappers, and the native objects among them."""

import functools
from collections.abc import Callable, Iterable
from typing import Any

from gymnasium import Env, Space, spaces

from envfactory.core.errors import NoSavedStates, make_state_mismatch_error
from envfactory.serialization import pickling, plain_data
from envfactory.serialization.object_graph import AttributeOwner, ObjectGraph, get_full_name, has_state_hooks
from envfactory.serialization.stored_names import get_stored_name
from envfactory.utils.subspaces import create_missing_rng

_NON_SAMPLING_MODULES = ("gymnasium.envs.", "gymnasium.wrappers.common.", "envfactory.simulators")
_HINT = (
    "List attributes that no episode depends on in the class's unsaved_attributes, or give the class "
    "get_saved_state() and set_saved_state(state). IDs such as Gym_Hopper-v5, Gym_ALE/Pong-v5 and "
    "dm_cheetah.run can be saved."
)

ObjectState = tuple[dict[str, Any], list[str], Any]
"""One object's saved attributes, the names of its unsaved handles, and the result of its `get_saved_state`."""


class StateSaver:
    """Saves and restores one env. Create it right after the env, when all envs of a task have the same structure."""

    def __init__(self, env: Env) -> None:
        self._graph = ObjectGraph(env)

    def get_state(self) -> dict[str, Any]:
        """Return the env's state as plain data. If an attribute is not plain data, all are in the entry "pickle"."""
        graph = self._graph
        for space in self._sampled_spaces:
            create_missing_rng(space)  # Otherwise each copy of an unseeded space would choose its own seed later.
        contents = {path: _get_object_state(owner) for path, owner in graph.attribute_owners.items()}
        state = {
            "layout": dict(self._layout),
            "engines": {path: handler.get_state() for path, handler in graph.native_handlers.items()},
        }
        try:
            return state | {"attributes": plain_data.Encoder(graph).encode(contents)}
        except (plain_data.NotPlainDataError, RecursionError, ValueError):
            # A reference cycle raises RecursionError, and an empty closure cell raises ValueError.
            return state | {"pickle": self._pickle_contents(contents)}

    def prepare_restore(self, state: Any) -> Callable[[], None]:
        """Validate and decode `state` without changing the env, and return the function that loads it."""
        graph = self._graph
        try:
            self._check_layout(state["layout"])
            for path, handler in graph.native_handlers.items():
                if not handler.is_compatible(state["engines"][path]):
                    raise ValueError(f"{path} differs in its sizes, its files or its version")
            if "pickle" in state:
                contents = pickling.loads(state["pickle"], graph)
            else:
                contents = plain_data.Decoder(graph).decode(state["attributes"])
            object_states = []
            for path, owner in graph.attribute_owners.items():
                if path in state["layout"]:
                    attributes, handle_names, custom_state = contents[path]
                    object_states.append((owner, dict(attributes), handle_names, custom_state))
            for owner, _, _, custom_state in object_states:
                if hasattr(type(owner.instance), "check_saved_state"):
                    owner.instance.check_saved_state(custom_state)
        except Exception as error:
            raise make_state_mismatch_error(error) from error

        def load_state() -> None:
            for path, handler in graph.native_handlers.items():
                handler.set_state(state["engines"][path])
            for owner, attributes, handle_names, _ in object_states:
                _replace_attributes(owner, attributes, handle_names)
            for owner, _, _, custom_state in reversed(object_states):
                if has_state_hooks(type(owner.instance)):
                    owner.instance.set_saved_state(custom_state)

        return load_state

    @functools.cached_property
    def _layout(self) -> dict[str, str]:
        """The stored name of each object's class, or of the function itself, by path."""
        return {
            path: get_stored_name(value if hasattr(value, "__name__") else type(value))
            for path, value in self._graph.objects.items()
        }

    @functools.cached_property
    def _sampled_spaces(self) -> list[Any]:
        """The leaf spaces that the env might sample from. Only user code does so."""
        objects = self._graph.objects.values()
        env_class_names = [get_full_name(type(value)) for value in objects if isinstance(value, Env)]
        if all(name.startswith(_NON_SAMPLING_MODULES) for name in env_class_names):
            return []
        return [
            value for value in objects if isinstance(value, Space) and not isinstance(value, spaces.Dict | spaces.Tuple)
        ]

    def _pickle_contents(self, contents: dict[str, ObjectState]) -> bytes:
        try:
            return pickling.dumps(contents, self._graph)
        except Exception as error:
            raise NoSavedStates(f"Cannot save {self._find_unpicklable(contents)}: {error}. {_HINT}") from error

    def _find_unpicklable(self, contents: dict[str, ObjectState]) -> str:
        """Return a description of the last attribute that cannot be pickled, for an error message."""
        description = "this env"
        for path, (attributes, _, custom_state) in contents.items():
            for name, value in (attributes | {"get_saved_state()": custom_state}).items():
                try:
                    pickling.dumps(value, self._graph)
                except Exception:
                    description = f"{self._layout[path]}.{name}, a {get_full_name(type(value))}"
        return description

    def _check_layout(self, saved: dict[str, str]) -> None:
        expected = self._layout
        subspace_paths = self._graph.subspace_paths
        if subspace_paths and subspace_paths.isdisjoint(saved):  # Format 1 does not have them.
            expected = {path: name for path, name in expected.items() if path not in subspace_paths}
        if saved != expected:
            extra_names = ", ".join(name for path, name in saved.items() if expected.get(path) != name)
            missing_names = ", ".join(name for path, name in expected.items() if saved.get(path) != name)
            raise ValueError(f"it has {extra_names or 'nothing'} where this env has {missing_names or 'nothing'}")


def _get_object_state(owner: AttributeOwner) -> ObjectState:
    custom_state = None
    if has_state_hooks(type(owner.instance)):
        custom_state = owner.instance.get_saved_state()
    elif not owner.included_names:
        _check_attributes_hold_all_state(owner.instance)
    attributes = owner.get_attributes()
    handle_names = sorted(name for name, value in attributes.items() if owner.is_handle(value))
    saved_attributes = {name: attributes[name] for name in sorted(attributes.keys() - handle_names)}
    return saved_attributes, handle_names, custom_state


def _replace_attributes(owner: AttributeOwner, attributes: dict[str, Any], saved_handle_names: Iterable[str]) -> None:
    """Give `owner` exactly `attributes`. An attribute that is a handle now, or was one when saved, is left as it is."""
    current_attributes = owner.get_attributes()
    handle_names = {name for name, value in current_attributes.items() if owner.is_handle(value)}
    handle_names.update(saved_handle_names)
    new_attributes = {name: value for name, value in attributes.items() if name not in handle_names}
    owner.update_attributes(new_attributes, removed_names=current_attributes.keys() - attributes.keys() - handle_names)


def _check_attributes_hold_all_state(instance: Any) -> None:
    try:
        if not pickling.has_only_attribute_state(type(instance)):
            raise TypeError("it has a native base class")
        pickling.check_allows_pickling(instance)
    except Exception as error:
        raise NoSavedStates(f"Cannot save a {type(instance).__name__}: {error}. {_HINT}") from error
