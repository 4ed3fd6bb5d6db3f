"""Maps IDs to simulators. A simulator's module is imported on first use."""

import contextlib
import functools
import importlib.util
import inspect
import pkgutil
import re
import sys
from collections.abc import Callable
from typing import Any

import gymnasium

from envfactory.config.options import Options
from envfactory.core.errors import OptionError, require_module
from envfactory.simulator import Simulator
from envfactory.tasks.mujoco_task import MujocoTask
from envfactory.utils.names import format_suggestion, normalize_name

ENTRY_POINT_GROUP = "envfactory.simulators"

_Entry = str | type[Simulator] | type[MujocoTask]

_simulators: dict[str, _Entry] = {
    "Atari": "envfactory.simulators.atari.simulator:Atari",
    "Mujoco": "envfactory.simulators.envpool.simulator:Mujoco",
    "Envpool": "envfactory.simulators.envpool.simulator:Envpool",
    "dm": "envfactory.simulators.dm_control.simulator:DeepMindControl",
    "Doom": "envfactory.simulators.doom.simulator:Doom",
    "Gym": "envfactory.simulators.gymnasium.simulator:Gym",
    "PettingZoo": "envfactory.simulators.pettingzoo.simulator:PettingZoo",
    "Habitat": "envfactory.simulators.navigation.habitat.simulator:Habitat",
    "Indoor": "envfactory.simulators.navigation.indoor.simulator:Indoor",
    "Gibson": "envfactory.simulators.navigation.gibson.simulator:Gibson",
    "DummyGibson": "envfactory.simulators.navigation.gibson.dummy:DummyGibson",
}
_SIMULATORS_WITH_PYTHON_OPTION = ("Gibson", "DummyGibson", "Habitat")
"""These handle `python=` themselves. With that argument, any other ID is resolved in the external interpreter."""
_EXTERNAL_PYTHON_SIMULATOR = "envfactory.simulators.external_python.simulator:ExternalPython"
_CUSTOM_TASK_MODULE = "envfactory.simulators.custom_task.simulator"
_VECTOR_ENV_SIMULATOR = "envfactory.simulators.vector_env.simulator:VectorEnvSimulator"


class VectorEnvFunction(functools.partial):
    """An `env_id` whose function returns a vector env. Checkpoints describe a partial by its function."""


def register(name: str, simulator: str | type[Simulator] | type[MujocoTask]) -> None:
    """Register a simulator, whose IDs are then "<name>_<scenario>", or a task, whose ID is `name`.

    Args:
        name: The first part of the IDs: a letter, followed by letters and digits.
        simulator: A subclass of `Simulator` or of `MujocoTask`, or `"module:Class"` to import it on first use.

    Raises:
        ValueError: `name` is invalid, or is registered for a different simulator.
        TypeError: `simulator` is neither such a subclass nor a string.

    Example:
        >>> import gymnasium
        >>> class Classic(Simulator):
        ...     @classmethod
        ...     def scenarios(cls):
        ...         return ["Acrobot", "CartPole"]
        ...
        ...     def make_env(self, rank):
        ...         return gymnasium.make(f"{self.scenario}-v1")
        >>> register("Classic", Classic)
        >>> list_scenarios("Classic")
        ['Classic_Acrobot', 'Classic_CartPole']
    """
    if not isinstance(name, str) or not re.fullmatch(r"[A-Za-z][A-Za-z0-9]*", name):
        raise ValueError(f"name must have only letters and digits, since IDs are split at '_'. Got {name!r}.")
    if not (isinstance(simulator, str) or _is_simulator_class(simulator) or _is_task_class(simulator)):
        raise TypeError(
            "simulator must be a subclass of envfactory.Simulator or envfactory.MujocoTask, or 'module:Class', not "
            f"{simulator!r}."
        )
    existing_name = find_simulator(name)
    if existing_name:
        # Rerunning a notebook cell defines a new class with the same path, which may replace the old one.
        existing_path = _get_import_path(_get_simulators()[existing_name])
        if existing_path != _get_import_path(simulator):
            raise ValueError(f"The name {existing_name} is already registered for {existing_path}. Choose another.")
    _simulators[existing_name or name] = simulator


def list_simulator_names() -> list[str]:
    """Return the names of the built-in, registered and installed simulators, without importing them."""
    return list(_get_simulators())


def find_simulator(name: str) -> str | None:
    """Return the registered name that matches `name`, ignoring letter case and separators, or None."""
    normalized_name = normalize_name(name)
    if normalized_name == "dmcontrol":
        normalized_name = "dm"
    for registered_name in _get_simulators():
        if normalize_name(registered_name) == normalized_name:
            return registered_name
    return None


def list_scenarios(simulator: str | None = None) -> list[str]:
    """List the IDs that `vectorized` accepts.

    Args:
        simulator: A simulator's name, such as `"Atari"`. None selects every simulator that can be imported.

    Returns:
        IDs of the form `simulator_scenario`.

    Raises:
        OptionError: `simulator` is unknown. This is a `ValueError`.
        ImportError: `simulator` is not installed. The message names the extra to install.

    Example:
        >>> "Gym_CartPole-v1" in list_scenarios("Gym")
        True
    """
    if simulator is not None:
        name = find_simulator(str(simulator))
        if name is None:
            hint = format_suggestion(str(simulator), _get_simulators())
            raise OptionError(f"There is no simulator {simulator!r}.{hint} {_describe_simulators()}")
        if _find_task_class(name):
            return [name]
        return [f"{name}_{scenario}" for scenario in _load_simulator(name).scenarios()]
    env_ids = []
    for name in _get_simulators():
        try:
            env_ids += list_scenarios(name)
        except ImportError:
            continue
    return env_ids


def resolve_env_id(env_id: str | Callable[..., Any], options: Options | None = None) -> tuple[type[Simulator], Any]:
    """Find the simulator that an ID selects.

    Args:
        env_id: An ID, a subclass of `MujocoTask`, or a function that returns a Gymnasium env.
        options: The options of the run. Only `python` is read.

    Returns:
        The simulator's class, and the scenario to pass to it.

    Raises:
        TypeError: `env_id` is neither a string nor callable.
        OptionError: `env_id` has no scenario or a misspelled simulator, or is a function while `python` is set.
    """
    uses_external_python = options is not None and options.python is not None
    task_class = None if uses_external_python else _find_task_class(env_id)
    if task_class:
        return require_module(_CUSTOM_TASK_MODULE, extra="mujoco").CustomTask, task_class
    if callable(env_id):
        if uses_external_python:
            raise OptionError(
                "With python=, env_id cannot be a function. Put it in a module, and pass 'module:function'."
            )
        if isinstance(env_id, VectorEnvFunction):
            return pkgutil.resolve_name(_VECTOR_ENV_SIMULATOR), env_id
        return _load_simulator("Gym"), env_id
    if not isinstance(env_id, str):
        raise TypeError(f"env_id must be an ID such as 'Atari_Pong' or a function that makes an env, not {env_id!r}.")
    env_id = env_id.strip()
    module_match = re.match(r"(\w+)[\w.]*:", env_id)
    normalized_id = re.sub(r"(?i)^dm_control[._]", "dm_", env_id)
    prefix, *remainder = re.split(r"[_./\s-]", normalized_id, maxsplit=1)
    if uses_external_python and (module_match or find_simulator(prefix) not in _SIMULATORS_WITH_PYTHON_OPTION):
        return pkgutil.resolve_name(_EXTERNAL_PYTHON_SIMULATOR), env_id
    if env_id in gymnasium.registry or (module_match and _is_module_available(module_match[1])):
        return _load_simulator("Gym"), env_id
    name = find_simulator(prefix)
    if name:
        if _find_task_class(name):
            raise OptionError(f"{name} is a task, which has no scenarios. Its ID is {name!r}, not {env_id!r}.")
        if not remainder:
            raise OptionError(f"{env_id!r} names no scenario. `envfactory list {name}` shows them.")
        return _load_simulator(name), remainder[0]
    if re.fullmatch(r"[a-z_]+\.[a-z_0-9]+", env_id):
        raise OptionError(f"{env_id!r} names no simulator. For dm_control's task, write 'dm_{env_id}'.")
    hint = format_suggestion(prefix, _get_simulators())
    if "_" in env_id and hint:
        raise OptionError(
            f"{env_id!r} is not a Gymnasium ID, and {prefix!r} is not a simulator.{hint} {_describe_simulators()}"
        )
    return _load_simulator("Gym"), env_id


def convert_to_warp(simulator: Simulator) -> Simulator:
    """Return the simulator that runs the task of `simulator` with `engine="warp"`."""
    return require_module("envfactory.simulators.warp.simulator", extra="warp").WarpSimulator(simulator)


def _find_task_class(env_id: Any) -> type[MujocoTask] | None:
    """Return the `MujocoTask` that `env_id` is, is the registered name of, or names as "module:Class"."""
    entry = env_id
    if isinstance(env_id, str):
        name = None if env_id in gymnasium.registry else find_simulator(env_id)
        entry = _get_simulators()[name] if name else env_id.strip()
    if isinstance(entry, str) and re.fullmatch(r"[\w.]+:[\w.]+", entry) and not entry.startswith("envfactory."):
        # The code that handles other IDs reports a path that cannot be loaded.
        with contextlib.suppress(ImportError, AttributeError, ValueError):
            entry = pkgutil.resolve_name(entry)
    return entry if _is_task_class(entry) else None


def _is_task_class(value: Any) -> bool:
    return isinstance(value, type) and issubclass(value, MujocoTask)


def _is_module_available(module_name: str) -> bool:
    return module_name in sys.modules or importlib.util.find_spec(module_name) is not None


def _is_simulator_class(value: Any) -> bool:
    return isinstance(value, type) and issubclass(value, Simulator)


def _load_simulator(name: str) -> type[Simulator]:
    # An invalid plug-in raises ImportError, like a missing one, so that `list_scenarios` skips it.
    entry = _get_simulators()[name]
    if isinstance(entry, str) and entry.startswith("envfactory."):
        require_module(entry.partition(":")[0], extra=name.lower())
    try:
        cls: Any = pkgutil.resolve_name(entry) if isinstance(entry, str) else entry
    except (AttributeError, ValueError) as error:
        raise ImportError(f"{name} is registered as {entry}, which cannot be loaded: {error}") from error
    if not _is_simulator_class(cls):
        raise ImportError(f"{name} is registered as {entry}, which is not a subclass of envfactory.Simulator.")
    method = inspect.getattr_static(cls, "scenarios")
    if method is vars(Simulator)["scenarios"] or not isinstance(method, classmethod | staticmethod):
        raise ImportError(f"{_get_import_path(cls)} needs a @classmethod scenarios(cls) that returns a list of names.")
    cls.name = name
    return cls


def _get_simulators() -> dict[str, _Entry]:
    """Return all simulators by name. An entry point cannot replace a built-in or registered one."""
    registered_names = set(map(normalize_name, _simulators))
    plugins = {
        name: path for name, path in _find_installed_plugins().items() if normalize_name(name) not in registered_names
    }
    return _simulators | plugins


@functools.cache
def _find_installed_plugins() -> dict[str, str]:
    import importlib.metadata  # It is slow to import, and workers do not need it.

    entry_points = importlib.metadata.entry_points(group=ENTRY_POINT_GROUP)
    # Separators are removed from the names, since IDs are split at them.
    return {re.sub(r"[\W_]", "", entry_point.name): entry_point.value for entry_point in entry_points}


def _get_import_path(simulator: _Entry) -> str:
    return simulator if isinstance(simulator, str) else f"{simulator.__module__}:{simulator.__qualname__}"


def _describe_simulators() -> str:
    return f"Simulators: {', '.join(_get_simulators())}."
