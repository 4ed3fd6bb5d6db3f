"""Reads a task class: its settings and its model."""

import difflib
import inspect
import os
import sys
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import mujoco
from gymnasium import Space

from envfactory.config.validation import check_int
from envfactory.core.errors import OptionError
from envfactory.simulators.custom_task import callbacks
from envfactory.simulators.mujoco.warning_log import redirect_warnings_to_log
from envfactory.tasks.data_view import is_reserved_name
from envfactory.tasks.mujoco_task import MujocoTask
from envfactory.utils.names import normalize_name

MODEL_SETTINGS = ("xml_file", "xml_string")
_REQUIRED_METHODS = ("compute_observation", "compute_reward")
_MISSPELLING_SIMILARITY = 0.85
_FLAGS_WITH_UNSAVED_STATE = {"mjENBL_SLEEP": "sleep", "mjENBL_IPC": "ipc"}
"""The features that keep state outside `mj_getState`, each with its attribute of MJCF's `flag` element."""


def get_class_settings(task_class: type[MujocoTask]) -> dict[str, Any]:
    """Return the public class attributes, except for methods and properties."""
    attributes = {name: inspect.getattr_static(task_class, name) for name in dir(task_class) if name[0] != "_"}
    return {name: value for name, value in attributes.items() if not hasattr(type(value), "__get__")}


def check_task_class(task_class: type[MujocoTask]) -> None:
    """Raise TypeError if a required method is missing, or if a misspelled override would be ignored."""
    for name in vars(MujocoTask):
        misspelled_name = _find_misspelled_override(task_class, name)
        if misspelled_name:
            raise TypeError(
                f"{task_class.__name__} defines {misspelled_name}, but not {name}. Rename it to {name} or, if it is "
                f"no override, to _{misspelled_name}."
            )
    for name in _REQUIRED_METHODS:
        if getattr(task_class, name) is getattr(MujocoTask, name):
            raise TypeError(f"{task_class.__name__} must define the method {name}. See docs/tasks.md.")


def _find_misspelled_override(task_class: type[MujocoTask], base_name: str) -> str | None:
    """Return a new public name that resembles `base_name`, unless the class overrides `base_name` itself.

    A setting must be equal except for letter case and underscores, since `action_scale` is close to `action_space`.
    """
    default = vars(MujocoTask)[base_name]
    if base_name.startswith("_") or inspect.getattr_static(task_class, base_name) is not default:
        return None
    for name in dir(task_class):
        if name.startswith("_") or name in vars(MujocoTask):
            continue
        if inspect.isfunction(default) and inspect.isfunction(getattr(task_class, name)):
            if difflib.SequenceMatcher(None, name, base_name).ratio() >= _MISSPELLING_SIMILARITY:
                return name
        elif normalize_name(name) == normalize_name(base_name):
            return name
    return None


def validate_settings(task_name: str, settings: Mapping[str, Any]) -> dict[str, Any]:
    """Return `settings`, with those that `MujocoTask` declares validated and normalized."""
    settings = dict(settings)
    settings["frame_skip"] = check_int(f"{task_name}.frame_skip", settings["frame_skip"], 1)
    if settings["max_episode_steps"] is not None:
        settings["max_episode_steps"] = check_int(f"{task_name}.max_episode_steps", settings["max_episode_steps"], 1)
    for name in ("observation_space", "action_space"):
        if not isinstance(settings[name], Space | None):
            raise TypeError(f"{task_name}.{name} must be a Gymnasium space or None, not {settings[name]!r}.")
    settings["state_fields"] = _validate_state_fields(f"{task_name}.state_fields", settings["state_fields"])
    return settings


def _validate_state_fields(label: str, state_fields: Any) -> dict[str, tuple[int, ...]]:
    if not isinstance(state_fields, Mapping):
        raise TypeError(f"{label} must be a dict of shapes, such as {{'goal': (3,)}}, not {state_fields!r}.")
    shapes = {}
    for name, shape in state_fields.items():
        if not isinstance(name, str) or not name.isidentifier():
            raise OptionError(f"{label} has the key {name!r}, which is not a Python identifier.")
        if is_reserved_name(name) or hasattr(mujoco.MjData, name):
            raise OptionError(f"{label} cannot have the key {name!r}, because data.{name} is reserved. Rename it.")
        sizes = shape if isinstance(shape, tuple | list) else (shape,)
        shapes[name] = tuple(check_int(f"A size in {label}[{name!r}]", size) for size in sizes)
    return shapes


def compile_model(task_class: type[MujocoTask], overrides: Mapping[str, Any]) -> mujoco.MjModel:
    """Compile the MJCF that `overrides` names, or else that of the most derived class that names one."""
    task_name = task_class.__name__
    owners = [(task_class, overrides), *((base, vars(base)) for base in task_class.__mro__)]
    for owner, attributes in owners:
        sources = {name: attributes[name] for name in MODEL_SETTINGS if attributes.get(name) is not None}
        if len(sources) > 1:
            raise OptionError(f"{task_name} has both xml_file and xml_string. Set only one of them.")
        if sources:
            model = _compile_source(owner, sources)
            _check_state_is_complete(task_name, model)
            return model
    raise OptionError(f"{task_name} has no model. Set its class attribute xml_file or xml_string.")


def _compile_source(owner: type, sources: Mapping[str, Any]) -> mujoco.MjModel:
    if "xml_file" in sources:
        source = str(_find_model_file(owner, sources["xml_file"]))
        compile_fn = mujoco.MjModel.from_xml_path
    else:
        source = sources["xml_string"]
        compile_fn = mujoco.MjModel.from_xml_string
        if not isinstance(source, str):
            raise TypeError(f"{owner.__name__}.xml_string must be a string, not {source!r:.80}.")
    try:
        with callbacks.suspend_python_callbacks(), redirect_warnings_to_log():
            return compile_fn(source)
    except ValueError as error:
        raise OptionError(f"MuJoCo cannot compile the {next(iter(sources))} of {owner.__name__}: {error}") from None


def _find_model_file(owner: type, xml_file: Any) -> Path:
    """Look for `xml_file` next to the file that defines `owner`, and then in the working directory."""
    if not isinstance(xml_file, str | os.PathLike):
        raise TypeError(f"{owner.__name__}.xml_file must be a path, not {xml_file!r:.80}.")
    module_file = getattr(sys.modules.get(owner.__module__), "__file__", None)
    directories = [Path(module_file).absolute().parent, Path.cwd()] if module_file else [Path.cwd()]
    paths = list(dict.fromkeys(directory / Path(xml_file).expanduser() for directory in directories))
    for path in paths:
        if path.is_file():
            return path
    raise FileNotFoundError(f"The xml_file of {owner.__name__} does not exist at {' or '.join(map(str, paths))}.")


def _check_state_is_complete(task_name: str, model: mujoco.MjModel) -> None:
    for constant, flag in _FLAGS_WITH_UNSAVED_STATE.items():
        if model.opt.enableflags & int(getattr(mujoco.mjtEnableBit, constant, 0)):
            raise OptionError(
                f"The model of {task_name} enables {flag}, whose state MuJoCo cannot save or batch. Remove "
                f'{flag}="enable" from its <flag> element.'
            )
