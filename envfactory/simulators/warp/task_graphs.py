"""Runs `Programs` through graphs, unless a trial shows that the task's code does something that a graph would miss."""

import collections
import contextlib
import functools
import logging
import pickle
import random
from collections.abc import Callable, Iterator, Mapping
from types import ModuleType
from typing import Any

import numpy as np
import torch

from envfactory.simulators.custom_task.definition import get_class_settings
from envfactory.simulators.warp.programs import Programs
from envfactory.tasks.warp.device import Device, Graph
from envfactory.tasks.warp.physics import NOTHING
from envfactory.tasks.warp.runtime import show_compile_progress
from envfactory.tasks.warp.task_arrays import Constants

logger = logging.getLogger("envfactory")
_PICKLED_TYPES = (int, float, str, np.generic, np.ndarray, np.random.Generator, np.random.RandomState, random.Random)
_OPAQUE_TYPES = (type, ModuleType, logging.Logger)


class TaskGraphs:
    """The graphs of one batch.

    Attributes:
        is_reset_capturable: Whether a graph of the task's reset has the same effect as a call, by the latest trial.
        is_step_capturable: The same for its step.
    """

    def __init__(self, programs: Programs, device: Device, constants: Constants) -> None:
        self._programs = programs
        self._physics = programs.runner.physics
        self._device = device
        self._constants = constants
        self._graphs: dict[tuple[Any, ...], Graph] = {}
        self.is_reset_capturable = False
        self.is_step_capturable = False

    @contextlib.contextmanager
    def activate(self) -> Iterator[None]:
        """Allow calls to the runner and the physics outside of a graph."""
        with self._device.activate(), self._constants.activate(), show_compile_progress("Compiling the physics"):
            self._physics.set_level(NOTHING)
            yield

    def run(self, function: Callable[..., Any], *args: Any, is_capturable: bool = True) -> Any:
        """Call `function`, through the graph for these `args` if the device has graphs of tensor operations."""
        key = (function.__name__, *args)
        graph = self._graphs.get(key)
        if graph is not None:
            return graph()
        call = functools.partial(self._call_function, function, *args)
        self._graphs[key] = Graph(self._device, call, is_capturable and self._device.can_capture_tensors)
        with show_compile_progress("Compiling the physics"):
            return self._graphs[key]()

    def _call_function(self, function: Callable[..., Any], *args: Any) -> Any:
        self._physics.set_level(NOTHING)  # A graph must not depend on what ran before its capture.
        with self._constants.activate():
            return function(*args)

    def discard(self) -> None:
        self._device.wait_until_idle()
        self._graphs.clear()
        self._physics.discard_graphs()

    def run_trial(self) -> None:
        """Compile the kernels, upload the task's constants, and find out what can be captured. No env changes."""
        programs = self._programs
        runner = programs.runner
        programs.start_outputs = None
        with self.activate():
            current_state = runner.copy_state()
            overflow_flags = self._physics.overflow_flags.clone()
            self._constants.is_recording = True
            programs.compute_starts()
            runner.load_state(programs.start_state)
            self._call_function(programs.step_envs)
            self._constants.is_recording = False
            self.is_reset_capturable = not runner.waits_in_reset and self._audit(programs.compute_starts, "reset")
            self.is_step_capturable = self._audit(programs.step_envs, "step")
            runner.load_state(current_state)
            self._physics.overflow_flags.copy_(overflow_flags)
        self.discard()

    def _audit(self, function: Callable[[], Any], operation_name: str) -> bool:
        """Call `function`, and return whether replaying its device operations would have the same effect."""
        task = self._programs.runner.task
        objects: list[Any] = []  # They must stay alive, so that no other object gets the ID of one.
        previous_snapshot = _snapshot_python_state(task, objects)
        waits = self._device.waits_for_device(functools.partial(self._call_function, function))
        if _snapshot_python_state(task, objects) != previous_snapshot:
            reason = "changes attributes of the task, or draws from a generator other than rng"
        elif waits:
            reason = "reads a tensor on the host, as `if`, `.item()` and indexing with a mask do"
        else:
            return True
        if self._device.can_capture_tensors:
            message = "The %s of %s runs without a CUDA graph, which is slower, because it %s."
            logger.warning(message, operation_name, type(task).__name__, reason)
        return False


def _snapshot_python_state(task: Any, objects: list[Any]) -> Any:
    """Describe the attributes of `task` and the global generators, by value or else by the IDs of `objects`."""

    def describe_value(value: Any) -> Any:
        if isinstance(value, _PICKLED_TYPES):
            return pickle.dumps(value)
        if isinstance(value, torch.Generator):
            return value.get_state().tolist()
        objects.append(value)
        if id(value) in visited_ids or isinstance(value, _OPAQUE_TYPES):
            return id(value)
        visited_ids.add(id(value))
        if isinstance(value, Mapping):
            return list(map(describe_value, [*value.keys(), *value.values()]))
        if isinstance(value, list | tuple | set | collections.deque):
            return list(map(describe_value, value))
        return id(value), list(map(describe_value, getattr(value, "__dict__", {}).values()))

    visited_ids: set[int] = set()
    torch_states = [torch.get_rng_state(), *(torch.cuda.get_rng_state_all() if torch.cuda.is_initialized() else ())]
    rng_states = [np.random.get_state(legacy=False), hash(random.getstate()), *map(np.asarray, torch_states)]
    return describe_value([get_class_settings(type(task)), vars(task), rng_states])
