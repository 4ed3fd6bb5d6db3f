"""Builds a `Run` from the arguments of `vectorized`: validates them, and finds the simulator of every env."""

import dataclasses
import itertools
import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

from gymnasium import Env
from gymnasium.utils.env_checker import data_equivalence

from envfactory import registry
from envfactory.config.options import OPTION_SPECS, Options, check_memory, parse_options
from envfactory.config.sensors import TASK_ID_SENSOR_NAME, check_sensor_names
from envfactory.config.validation import check_dict, get_display_name, list_env_ids
from envfactory.core.capabilities import require_capability
from envfactory.run import RankGroup, Run
from envfactory.simulator import Simulator
from envfactory.tasks.mujoco_task import MujocoTask
from envfactory.utils.trees import deep_copy_value

EnvId = str | Callable[..., Env] | type[MujocoTask]
_WORKER_BACKENDS = ("process", "ray")
MIN_BATCHED_GROUP_SIZE = 8
"""If settings differ between envs, the number of consecutive envs with equal settings that batching needs."""


def prepare_run(arguments: Mapping[str, Any]) -> Run:
    """Validate everything that needs no env. `arguments` holds those of `vectorized`, by name."""
    options = parse_options(arguments)
    env_ids = list_env_ids(arguments["env_id"])
    _check_image_memory(options)
    if options.requests_sensor("rgb") and callable(options.reset_options):
        # `measure_frame_size` needs the results too. Caching them keeps it at one call per env.
        options_by_rank = {rank: deep_copy_value(options.reset_options(rank)) for rank in options.ranks}
        options = dataclasses.replace(options, reset_options=options_by_rank.get)
    groups = _make_groups(options, env_ids)
    _check_device_support(options, groups)
    route = _describe_routes(groups, has_several_tasks=len(env_ids) > 1)
    return Run(dataclasses.replace(options, route=route), env_ids, groups)


def _check_image_memory(options: Options) -> None:
    specs = (options.sensors or {}).values()
    bytes_per_frame = sum(3 * math.prod(spec.size) for spec in specs if spec.size)
    frame_count = options.num_envs * (options.frame_stack or 1)
    check_memory(bytes_per_frame * frame_count, f"The images of {options.num_envs:,} envs")


def _check_device_support(options: Options, groups: Sequence[RankGroup]) -> None:
    """Reject the options that need NumPy observations or other processes, if the observations are tensors."""
    simulator = groups[0].simulator
    if options.engine is None:
        return
    requests = {
        "several tasks or per-env env_specific_kwargs. Create a vector env for each, or use randomize": len(groups) > 1,
        "preprocessing_fn. Transform the tensors in the policy, or use a sensor's 'size'": options.preprocessing_fn,
        "record_rollouts. Store the tensors that step returns": options.record_rollouts,
        "the sensor task_id. Add it to the tensors in the policy": options.requests_sensor(TASK_ID_SENSOR_NAME),
        f"backend={options.backend!r}. Remove it, and use replica for several GPUs": options.backend
        in _WORKER_BACKENDS,
        "num_workers. Remove it, and use replica for several GPUs": (options.num_workers or 1) > 1,
        "step_timeout, which needs a worker process. Remove it": options.step_timeout,
        "on_crash='restart', which needs a worker process. Resume from a checkpoint": options.on_crash == "restart",
        "batch_size, since all envs finish a step together. Use step": 0 < (options.batch_size or 0) < options.num_envs,
    }
    for description, is_requested in requests.items():
        if is_requested:
            require_capability("host_arrays", options.env_id, simulator.traits(), description)


def _make_groups(options: Options, env_ids: Sequence[EnvId]) -> list[RankGroup]:
    """Return the groups of the run. Those with the same task and settings share one simulator."""
    shared_options = _remove_main_process_options(options)
    groups = []
    # Keyed by repr, since comparing each request with all others would take quadratic time.
    cache: dict[str, list[tuple[Any, Simulator]]] = {}
    for ranks, task_index, settings in _iterate_rank_ranges(options):
        is_small_group = options.settings_fn is not None and len(ranks) < min(MIN_BATCHED_GROUP_SIZE, options.num_envs)
        request = (task_index, settings, is_small_group)
        candidates = cache.setdefault(repr(request), [])
        matches = (simulator for cached_request, simulator in candidates if _are_equal(cached_request, request))
        simulator = next(matches, None)
        if simulator is None:
            env_id = env_ids[task_index]
            group_options = dataclasses.replace(
                shared_options,
                env_id=get_display_name(env_id),
                env_specific_kwargs=settings,
                is_small_group=is_small_group,
            )
            simulator = _make_simulator(env_id, group_options)
            candidates.append((request, simulator))
        groups.append(RankGroup(ranks, simulator))
    return groups


def _remove_main_process_options(options: Options) -> Options:
    """Return the options for simulators, which are pickled for the workers, without the functions they do not need."""
    removed: dict[str, Any] = {name: None for name, spec in OPTION_SPECS.items() if spec.is_main_process_only}
    if options.requests_sensor("rgb"):
        del removed["reset_options"]  # `measure_frame_size` resets an env.
    return dataclasses.replace(options, settings_fn=None, **removed)


def _describe_routes(groups: Sequence[RankGroup], has_several_tasks: bool) -> str:
    routes = dict.fromkeys((simulator.options.env_id, simulator.options.route) for _, simulator in groups)
    return "; ".join(f"{task_name}: {route}" if has_several_tasks else route for task_name, route in routes)


def _iterate_rank_ranges(options: Options) -> Iterator[tuple[range, int, dict[str, Any]]]:
    """Yield each range of consecutive ranks that share a task and settings, with the task index and the settings."""
    for task_index, rank_iterator in itertools.groupby(options.ranks, options.get_task_index):
        ranks = list(rank_iterator)
        start_rank = ranks[0]
        settings = _get_settings(options, start_rank)
        if options.settings_fn is not None:
            for rank in ranks[1:]:
                rank_settings = _get_settings(options, rank)
                if not _are_equal(rank_settings, settings):
                    yield range(start_rank, rank), task_index, settings
                    start_rank = rank
                    settings = rank_settings
        yield range(start_rank, ranks[-1] + 1), task_index, settings


def _get_settings(options: Options, rank: int) -> dict[str, Any]:
    if options.settings_fn is None:
        return options.env_specific_kwargs
    return check_dict(f"env_specific_kwargs({rank})", options.settings_fn(rank))


def _are_equal(first: Sequence[Any] | Mapping[str, Any], second: Sequence[Any] | Mapping[str, Any]) -> bool:
    try:
        return bool(data_equivalence(first, second, exact=True))
    except (ValueError, RuntimeError):  # For tensors, for example, == does not return one boolean.
        return False


def _make_simulator(env_id: EnvId, options: Options) -> Simulator:
    simulator_type, scenario = registry.resolve_env_id(env_id, options)
    simulator = simulator_type.create_for_task(scenario, options)
    if options.engine == "warp":
        simulator = registry.convert_to_warp(simulator)
    traits = simulator.traits()
    simulator.options = dataclasses.replace(simulator.options, route=traits.route)
    if options.wrappers:
        require_capability("wrappers", options.env_id, traits)
    if options.randomize:
        require_capability("fields", options.env_id, traits, "randomize")
    if any(spec.fields for spec in (options.sensors or {}).values()):
        require_capability("fields", options.env_id, traits, "a sensor with 'fields'")
    if options.sensors and traits.sensor_names is not None and not options.wrappers:
        check_sensor_names(options.sensors, traits.sensor_names, is_default_plain=not traits.default_obs_is_dict)
    return simulator
