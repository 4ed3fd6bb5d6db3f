"""List the scenarios, or describe one.

envfactory list                  the simulators and their scenario counts
envfactory list Atari            every ID of one simulator, one per line
envfactory list cheetah          every ID that contains a word
envfactory list dm_cheetah.run   a scenario's spaces, route, sensors and settings
"""

import argparse
import dataclasses
import re
import reprlib
from typing import Any

import gymnasium
from gymnasium import Space, spaces

from envfactory import registry
from envfactory.cli.run import add_simulator_arguments
from envfactory.config.options import Options
from envfactory.config.sensors import DEFAULT_SENSOR_NAME
from envfactory.core.errors import OptionError
from envfactory.factory import vectorized
from envfactory.utils.names import format_suggestion, normalize_name


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("name", nargs="?", metavar="NAME", help="a simulator, a scenario ID, or a substring of an ID")
    add_simulator_arguments(parser)


def main(arguments: argparse.Namespace) -> int:
    name = arguments.name
    if name is None:
        _list_simulators()
        return 0
    simulator_name = registry.find_simulator(name)
    if simulator_name:
        print(*registry.list_scenarios(simulator_name), sep="\n")
    elif arguments.set or arguments.python or _is_id_like(name):
        _describe_or_search(name, dict(arguments.set), arguments.python)
    else:
        _list_matching_ids(name)
    return 0


def _is_id_like(name: str) -> bool:
    prefix, *scenario = re.split(r"[_./\s-]", name.strip(), maxsplit=1)
    has_simulator = bool(scenario and registry.find_simulator(prefix))
    return has_simulator or ":" in name or normalize_name(name) in map(normalize_name, gymnasium.registry)


def _search_ids(substring: str) -> list[str]:
    return [env_id for env_id in registry.list_scenarios() if normalize_name(substring) in normalize_name(env_id)]


def _list_matching_ids(substring: str) -> None:
    matches = _search_ids(substring)
    if not matches:
        hint = format_suggestion(substring, registry.list_simulator_names()) or format_suggestion(
            substring, registry.list_scenarios()
        )
        raise OptionError(f"No simulator or ID has {substring!r} in its name.{hint}")
    print(*matches, sep="\n")


def _list_simulators() -> None:
    for name in registry.list_simulator_names():
        try:
            env_ids = registry.list_scenarios(name)
        except ImportError:
            print(f"{name:12}not available; run `envfactory check {name}` for details")
            continue
        examples = ", ".join(env_ids[:2])
        if len(env_ids) > 2:
            examples += ", ..."
        print(f"{name:12}{len(env_ids):5} scenarios: {examples}")
    print(
        "\n`envfactory list WORD` lists a simulator's IDs, or all IDs that contain WORD. "
        "`envfactory list ID` describes a scenario."
    )


def _describe_or_search(name: str, settings: dict[str, Any], python: str | None) -> None:
    """Describe the scenario `name`. If `name` is only part of some IDs, such as dm_cheetah, list those IDs."""
    try:
        _describe_scenario(name, {"env_specific_kwargs": settings, "python": python})
    except OptionError:
        matches = [] if settings else _search_ids(name)
        if not matches or normalize_name(name) in map(normalize_name, matches):
            raise
        print(*matches, sep="\n")


def _describe_scenario(env_id: str, options: dict[str, Any]) -> None:
    with vectorized(env_id, **options) as envs:
        simulator = envs._run.simulators[0]
        overview = {
            "observation": _format_space(envs.single_observation_space),
            "action": _format_space(envs.single_action_space),
            "route": _resolve_route(env_id, envs.options),
        }
        _print_table(f"{simulator.name}_{simulator.scenario}", overview)
        sensor_names = [DEFAULT_SENSOR_NAME, *envs.sensor_names]
    _print_table("\nSensors", _format_sensor_spaces(env_id, options, sensor_names))
    settings = {**simulator.get_default_settings(), **simulator.kwargs}
    formatted_settings = {key: reprlib.repr(value) for key, value in settings.items()}
    _print_table("\nSettings (--set, or env_specific_kwargs)", formatted_settings)


def _resolve_route(env_id: str, options: Options) -> str:
    """Return the route for 16 envs, because a single env is never batched."""
    simulator_type, scenario = registry.resolve_env_id(env_id, options)
    return simulator_type.create_for_task(scenario, dataclasses.replace(options, num_envs=16)).traits().route


def _format_sensor_spaces(env_id: str, options: dict[str, Any], names: list[str]) -> dict[str, str]:
    """Open the sensors to read their spaces. On failure, retry each sensor separately to report the others."""
    try:
        with vectorized(env_id, sensors=names, **options) as envs:
            space: Any = envs.single_observation_space
            return {name: _format_space(space[name]) for name in names}
    except (ImportError, OptionError) as error:
        if len(names) == 1:
            return {names[0]: f"not available: {error}"}
    return {name: _format_sensor_spaces(env_id, options, [name])[name] for name in names}


def _format_space(space: Space) -> str:
    """Format `space` on one line. The per-element bounds of a Box are reduced to their minimum and maximum."""
    if isinstance(space, spaces.Dict):
        return "{" + ", ".join(f"{key}: {_format_space(subspace)}" for key, subspace in space.items()) + "}"
    if isinstance(space, spaces.Box) and space.low.size:
        return f"Box({space.low.min():g}, {space.high.max():g}, {space.shape}, {space.dtype})"
    return " ".join(str(space).split())


def _print_table(title: str, entries: dict[str, str]) -> None:
    entries = entries or {"none": ""}
    name_width = max(map(len, entries))
    print(title)
    for name, text in entries.items():
        print(f"  {name:{name_width}}  {text}".rstrip())
