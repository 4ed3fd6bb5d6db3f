"""Runs a shard in a Ray actor. A step takes one request and one reply, and no shared file system is needed."""

import contextlib
import math
import signal
import sys
import time
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from envfactory.core.errors import OptionError
from envfactory.execution.hosts import Host
from envfactory.execution.messages import Request, Shard
from envfactory.execution.ray_private import is_unscheduled, make_node_affinity_strategy, ray, use_single_node_mode
from envfactory.execution.ray_resources import get_reserved_resources, wait_for_capacity
from envfactory.ipc.child import SINGLE_THREAD_ENV_VARS, WorkerError
from envfactory.ipc.pickling import dump_reply, dump_request, load_reply, load_request
from envfactory.ipc.shared_bytes import SharedBytes, SharedBytesStore
from envfactory.utils import system
from envfactory.utils.containers import is_sequence

# By default, an actor whose node fails kills its subprocesses, so a `ProcessGroupReaper` could not clean up.
_ACTOR_ENVIRONMENT = SINGLE_THREAD_ENV_VARS | {"RAY_kill_child_processes_on_worker_exit": "false"}
SCHEDULING_TIMEOUT_SECONDS = 60.0
"""For an actor that seemed to fit, but lost its resources to another job or has constraints that no node meets."""
RUNTIME_ENV_TIMEOUT_SECONDS = 600.0
"""Ray's default limit for installing a `runtime_env`, during which an actor has no worker either."""
_actor_object_refs: list[Any] = []
"""In an actor, the `object_refs` of the main process's `RayBytesStore`."""


class RayBytesStore(SharedBytesStore):
    """Puts the data in Ray's object store, from which each node fetches it once."""

    def __init__(self) -> None:
        super().__init__()
        self.object_refs: list[Any] = []

    def _write_data(self, data: bytes) -> SharedBytes:
        self.object_refs.append(ray.put(data))
        return _ObjectIndex(len(self.object_refs) - 1)


class _ObjectIndex(NamedTuple):
    """Stands for an `ObjectRef`, which Ray tracks only as an argument of a call and not inside a pickled request."""

    ref_index: int

    def load_data(self) -> bytes:
        return ray.get(_actor_object_refs[self.ref_index])


class RayActorFactory:
    """Starts the actors of one vector env, on the cluster that the user has connected to or else on a local one."""

    def __init__(self, ray_options: dict[str, Any]) -> None:
        if not ray.is_initialized():
            _start_local_cluster()
        ray_options = _convert_containers(ray_options)
        self._ray_options = ray_options
        self._reserved = get_reserved_resources(ray_options)
        self._node_ids, self.core_count = wait_for_capacity(ray_options)
        self.actor_limit = len(self._node_ids) if self._reserved else sys.maxsize
        self._started_indices: set[int] = set()
        self.object_store = RayBytesStore()

    def reserve_capacity(self, fraction: float, num_workers: int | None) -> None:
        """Lower the limits for a vector env that starts later: by `fraction`, or with `num_workers` by one actor."""
        if fraction and self._reserved:
            reserved_count = 1 if num_workers else math.ceil(fraction * self.actor_limit)
            self.actor_limit = max(1, self.actor_limit - reserved_count)
            self.core_count = min(self.core_count, self.actor_limit)

    def require_actors(self, count: int) -> None:
        """Raise OptionError if `count` actors do not fit."""
        if self._reserved and count > len(self._node_ids):
            raise OptionError(
                f"This task needs a process per env, so {count} actors that each reserve {self._reserved}, but the "
                f"free resources of the Ray cluster fit {len(self._node_ids)}. Lower num_envs, or reserve less."
            )

    def start_actor(self, index: int) -> "RayHost":
        """Start actor `index`, or its replacement."""
        if index in self._started_indices:  # Nodes and free resources may have changed.
            if not ray.is_initialized():
                raise OptionError("ray.shutdown() has disconnected its cluster.")
            self._node_ids = wait_for_capacity(self._ray_options).node_ids
        self._started_indices.add(index)
        return RayHost(self._node_ids[index % len(self._node_ids)], self._ray_options, self.object_store)


def _convert_containers(value: Any) -> Any:
    """Return `value` with each nested Mapping as a dict and each Sequence as a list, since Ray accepts no others."""
    if isinstance(value, Mapping):
        return {key: _convert_containers(item) for key, item in value.items()}
    if is_sequence(value):
        return [_convert_containers(item) for item in value]
    return value


def _start_local_cluster() -> None:
    previous_handler = signal.getsignal(signal.SIGTERM)
    try:
        # With Ray's default niceness of 15, any busy process would starve the envs.
        with use_single_node_mode(), system.set_environ_defaults(RAY_USAGE_STATS_ENABLED="0", RAY_worker_niceness="0"):
            ray.init(address="local", include_dashboard=False, num_cpus=system.count_usable_cores())
    finally:
        if previous_handler not in (None, signal.SIG_DFL, signal.getsignal(signal.SIGTERM)):
            # Ray has replaced the user's handler, which may save a checkpoint.
            signal.signal(signal.SIGTERM, previous_handler)


class ShardActor:
    """The actor class. Its requests and replies are bytes, which Ray transfers faster than it serializes arrays."""

    def __init__(self, parent_import_path: list[str]) -> None:
        sys.path += [directory for directory in parent_import_path if directory not in sys.path]
        self._shard = Shard()

    def serve_request(self, request: bytes, new_object_refs: Sequence[Any] = ()) -> bytes:
        _actor_object_refs.extend(new_object_refs)
        return dump_reply(self._shard.serve_request(load_request(request)))

    def close(self) -> None:
        self._shard.close()


class RayHost(Host):
    """Runs the shard in an actor.

    It does not call Ray after `ray.shutdown()`, because most calls would start a cluster on all network interfaces.
    """

    def __init__(self, node_id: str, ray_options: dict[str, Any], object_store: RayBytesStore) -> None:
        self._object_store = object_store
        self._sent_ref_count = 0
        user_runtime_env = ray_options.get("runtime_env", {})
        runtime_env = {**user_runtime_env, "env_vars": _ACTOR_ENVIRONMENT | user_runtime_env.get("env_vars", {})}
        strategy = make_node_affinity_strategy(node_id)
        # By default, an actor that reserves any resource also reserves a CPU, and one that reserves nothing is placed
        # on a random node. `num_cpus` and `memory` prevent both.
        options = {
            "num_cpus": 0,
            "memory": 1,
            "scheduling_strategy": strategy,
            **ray_options,
            "runtime_env": runtime_env,
        }
        self.actor = ray.remote(ShardActor).options(**options).remote(sys.path)
        self.reply_ref: Any = None
        self._close_ref: Any = None
        self._start_time = time.monotonic()
        self._scheduling_timeout = SCHEDULING_TIMEOUT_SECONDS
        if user_runtime_env.keys() - {"env_vars"}:
            self._scheduling_timeout += RUNTIME_ENV_TIMEOUT_SECONDS
        self._is_scheduled = False
        self._has_timed_out = False

    def send(self, request: Request, by_value: bool) -> None:
        if not ray.is_initialized():
            return
        arguments: list[Any] = [dump_request(request, by_value)]
        object_refs = self._object_store.object_refs
        if len(object_refs) > self._sent_ref_count:
            arguments.append(object_refs[self._sent_ref_count :])
        self.reply_ref = self.actor.serve_request.remote(*arguments)
        self._sent_ref_count = len(object_refs)

    def wait_until_ready(self, timeout: float) -> bool:
        if not ray.is_initialized() or ray.wait([self.reply_ref], timeout=timeout)[0]:
            self._is_scheduled = True
            return True
        if not self._is_scheduled and time.monotonic() - self._start_time > self._scheduling_timeout:
            self._has_timed_out = is_unscheduled(self.actor)
            self._is_scheduled = not self._has_timed_out
        return self._has_timed_out

    def receive(self) -> Any:
        if not ray.is_initialized():
            raise WorkerError("was lost to ray.shutdown().")
        if self._has_timed_out:
            raise WorkerError(
                f"was not scheduled by Ray within {self._scheduling_timeout:g} s. No node has enough free resources "
                "for ray_options. Close the envs or actors that hold them, or reserve less."
            )
        try:
            return load_reply(ray.get(self.reply_ref))
        except ray.exceptions.RayError as error:
            raise WorkerError(f"was lost.\n\n{error}") from None

    @classmethod
    def wait_for_any(cls, hosts: Sequence["RayHost"], timeout: float) -> None:
        ray.wait([host.reply_ref for host in hosts], timeout=timeout)

    def begin_close(self) -> None:
        if self._close_ref is None and ray.is_initialized():
            with contextlib.suppress(Exception):  # The actor's cluster may no longer exist.
                self._close_ref = self.actor.close.remote()

    def close(self, timeout: float) -> bool:
        self.begin_close()
        if self._close_ref is None or not ray.is_initialized():
            return True
        finished_refs, _ = ray.wait([self._close_ref], timeout=timeout)
        ray.kill(self.actor)
        return bool(finished_refs)
