"""Runs requests such as `Call` and `SetAttr` on envs in any order. The executor requires ascending env IDs."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from envfactory.execution.env_requests.base import EnvRequest
from envfactory.execution.env_requests.calls import Call
from envfactory.execution.env_requests.proxies import ProxyCall
from envfactory.utils import trees
from envfactory.vector.lifecycle import INTERRUPTED, NEW, READY, Lifecycle, State


def run_request(lifecycle: Lifecycle, request: EnvRequest) -> tuple[Any, ...]:
    """Run `request` and return its results in the order of `request.ids`. The lifecycle state is preserved."""
    previous_state = lifecycle.state
    finish_request = start_request(lifecycle, request)
    return lifecycle.run_operation(finish_request, next_state=previous_state, error_state=previous_state)


def start_request(lifecycle: Lifecycle, request: EnvRequest) -> Callable[[], tuple[Any, ...]]:
    """Start `request`, and return a function that waits for its results, in the order of `request.ids`."""
    if type(request) is Call and lifecycle.executor.forwards_proxies:
        request = ProxyCall(request.ids, request.name, request.arguments)
    order = request.ids.argsort()
    sorted_request = request.select_envs(request.ids[order], order)
    wait_for_results = lifecycle.run_operation(
        lifecycle.executor.start_request, sorted_request, next_state=INTERRUPTED, error_state=lifecycle.state
    )
    if isinstance(request, ProxyCall):
        run_for_proxy = functools.partial(_run_request_if_idle, lifecycle)
        return lambda: request.create_proxies(restore_order(wait_for_results(), order), run_for_proxy)
    return lambda: restore_order(wait_for_results(), order)


def _run_request_if_idle(lifecycle: Lifecycle, request: EnvRequest) -> tuple[Any, ...]:
    with lifecycle.lock:
        lifecycle.require_state(NEW, READY, State.REPORTING)
        return run_request(lifecycle, request)


def restore_order(results: Sequence[Any], order: np.ndarray) -> tuple[Any, ...]:
    """Reorder the results for `env_ids[order]` so that they match `env_ids`."""
    if not len(results):
        return ()
    return tuple(trees.make_object_array(results)[order.argsort()])
