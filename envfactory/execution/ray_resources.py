"""Counts the actors that a Ray cluster can start now. Ray keeps any further actor pending, with no timeout."""

import math
import time
from collections.abc import Mapping
from typing import Any, NamedTuple

from envfactory.core.errors import OptionError
from envfactory.execution.ray_private import get_free_resources_by_node, ray

RELEASE_TIMEOUT_SECONDS = 10.0
"""How long to wait for the resources of one actor."""
REPORT_DELAY_SECONDS = 1.0
"""How long Ray may take to report the resources of a killed actor as free."""
MAX_ACTORS_PER_NODE = 1024
_POLL_SECONDS = 0.1
_ROUNDING_TOLERANCE = 1e-9
_RESOURCE_OPTIONS = {"CPU": "num_cpus", "GPU": "num_gpus", "memory": "memory"}


class Capacity(NamedTuple):
    """The actors that fit into a cluster."""

    node_ids: list[str]
    """A node for each actor, in round-robin order, which Ray's "SPREAD" strategy does not ensure."""
    core_count: int
    """How many of the actors have a core each. They come first in `node_ids`."""


def get_reserved_resources(ray_options: Mapping[str, Any]) -> dict[str, float]:
    """Return the amount of each resource that one actor reserves."""
    amounts = {name: ray_options.get(key) for name, key in _RESOURCE_OPTIONS.items()}
    amounts.update(ray_options.get("resources") or {})
    return {name: amount for name, amount in amounts.items() if amount}


def count_fitting_actors(resources: Mapping[str, float], reserved: Mapping[str, float]) -> int:
    """Return how many actors that each reserve `reserved` fit into one node's `resources`."""
    count = MAX_ACTORS_PER_NODE
    for name, amount in reserved.items():
        available = resources.get(name, 0)
        if name == "GPU" and amount < 1:  # Ray never splits a fraction across two GPUs.
            whole_count = _floor_divide(available, 1)
            fitting_count = whole_count * _floor_divide(1, amount) + _floor_divide(available - whole_count, amount)
        else:
            fitting_count = _floor_divide(available, amount)
        count = min(count, fitting_count)
    return count


def _floor_divide(dividend: float, divisor: float) -> int:
    return max(0, math.floor(dividend / divisor + _ROUNDING_TOLERANCE))


def wait_for_capacity(ray_options: Mapping[str, Any]) -> Capacity:
    """Return the capacity of the free resources, once it is at least one actor.

    Raises:
        OptionError: If no node has the resources, or they stay reserved for `RELEASE_TIMEOUT_SECONDS`.
    """
    reserved = get_reserved_resources(ray_options)
    total = _compute_capacity(ray_options, {node["NodeID"]: node["Resources"] for node in ray.nodes()})
    if not total.node_ids:
        raise OptionError(
            f"No node of the Ray cluster has a core and the resources that ray_options reserves: {reserved}."
        )
    # The user's scheduling strategy may name a placement group, whose resources Ray reports as reserved.
    if not reserved or not isinstance(ray_options.get("scheduling_strategy"), str | None):
        return total
    start_time = time.monotonic()
    while True:
        free = _compute_capacity(ray_options, get_free_resources_by_node())
        elapsed_seconds = time.monotonic() - start_time
        if free == total or (free.node_ids and elapsed_seconds > REPORT_DELAY_SECONDS):
            return free
        if elapsed_seconds > RELEASE_TIMEOUT_SECONDS:
            raise OptionError(
                f"ray_options reserves {reserved} per actor, but no node of the Ray cluster has had that free for "
                f"{RELEASE_TIMEOUT_SECONDS:g} s. Close the envs or actors that hold it, or reserve less."
            )
        time.sleep(_POLL_SECONDS)


def _compute_capacity(ray_options: Mapping[str, Any], resources_by_node: Mapping[str, Mapping[str, float]]) -> Capacity:
    reserved = get_reserved_resources(ray_options)
    slots = []
    for node in ray.nodes():
        # A head node with no cores is used only with an explicit num_cpus=0.
        default_core_count = 1 if ray_options.get("num_cpus") == 0 else 0
        core_count = int(node["Resources"].get("CPU") or default_core_count)
        if not (node["Alive"] and core_count):
            continue
        node_id = node["NodeID"]
        actor_count = count_fitting_actors(resources_by_node.get(node_id, {}), reserved) if reserved else core_count
        slots += [(index >= core_count, index, node_id) for index in range(actor_count)]
    slots.sort()
    return Capacity([node_id for _, _, node_id in slots], sum(not shares_core for shares_core, _, _ in slots))
