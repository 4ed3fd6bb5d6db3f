"""All uses of Ray's private API."""

import contextlib
from collections.abc import Iterator
from typing import Any

from envfactory.core.errors import require_module
from envfactory.utils import system

ray = require_module("ray", "ray")


@contextlib.contextmanager
def use_single_node_mode() -> Iterator[None]:
    """Disable multi-node clusters. Otherwise Ray replaces a loopback address with the machine's external one."""
    constants = ray._private.ray_constants
    previous_value = constants.ENABLE_RAY_CLUSTER
    constants.ENABLE_RAY_CLUSTER = False
    try:
        with system.set_environ_defaults(**{constants.ENABLE_RAY_CLUSTERS_ENV_VAR: "0"}):
            yield
    finally:
        constants.ENABLE_RAY_CLUSTER = previous_value


def make_node_affinity_strategy(node_id: str) -> Any:
    """Return a scheduling strategy that prefers `node_id`, and uses another node if that one is full or dead."""
    return ray.util.scheduling_strategies.NodeAffinitySchedulingStrategy(node_id, soft=True, _spill_on_unavailable=True)


def get_free_resources_by_node() -> dict[str, dict[str, float]]:
    """Return the resources that nothing has reserved, by node ID."""
    return ray._private.state.available_resources_per_node()


def is_unscheduled(actor: Any) -> bool:
    """Return whether Ray has not assigned a worker process to `actor` yet."""
    record = ray._private.state.actors(actor._actor_id.hex())
    return record.get("State") == "PENDING_CREATION" and not record["Address"]["IPAddress"]
