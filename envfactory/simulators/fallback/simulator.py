"""Chooses between a batched task and one Python env per rank. Both routes give the same results."""

import contextlib
import ctypes
import dataclasses
import warnings
from collections.abc import Callable, Mapping, Sequence
from typing import Any, Self

import numpy as np

from envfactory.config.sensors import SensorSpec
from envfactory.core.batch import Batch
from envfactory.core.errors import make_state_mismatch_error
from envfactory.core.sensors import Sensor
from envfactory.core.traits import Traits
from envfactory.simulator import Simulator
from envfactory.simulators.fallback.batch import FallbackBatch
from envfactory.simulators.fallback.mirrored_task import MirroredTask
from envfactory.simulators.fallback.patches import find_patch
from envfactory.simulators.fallback.verification import verify_task
from envfactory.simulators.fallback.warp_sensors import EnvWarpSensors
from envfactory.single_env.env_batch import EnvBatch
from envfactory.tasks.row_states import TASK_ID, is_row_state
from envfactory.tasks.task import NotBatchableError

_WARP_FRAME_COST = 1e-3
"""The approximate CPU seconds that the Warp renderer takes for a small image."""


class BatchingSimulator(Simulator):
    """A simulator of Python envs that runs some of its scenarios as batched tasks."""

    _task_class: type[MirroredTask] | None = None
    _route = Traits.route
    _step_costs: Mapping[str, Any] = {}

    def find_task(self) -> tuple[type[MirroredTask], Sequence[str]]:
        """Return the scenario's task class and the library modules that it mirrors, or raise `NotBatchableError`."""
        raise NotImplementedError

    def get_python_env_traits(self) -> Traits:
        """Return the traits that apply with one Python env per rank."""
        raise NotImplementedError

    def get_task_settings(self) -> Mapping[str, Any]:
        return {**self.get_default_settings(), **self.kwargs}

    def select_route(self) -> Self:
        """Select the batched route if it is exact and no slower. `create_for_task` calls this in the main process."""
        try:
            self._task_class = self._find_verified_task()
        except NotBatchableError as reason:
            self._route = f"one env per rank, because {reason}"
            return self
        _release_free_memory()
        self._route = "batched"
        if self.options.renders_each_step:
            self._route = "batched in each worker, because it renders at every step"
        return self

    def _find_verified_task(self) -> type[MirroredTask]:
        task_class, module_specs = self.find_task()
        if self.options.wrappers:
            raise NotBatchableError("wrappers need Python envs")
        if self.options.is_small_group:
            raise NotBatchableError("too few consecutive envs share these env_specific_kwargs")
        if self.options.num_envs < task_class.min_env_count:
            raise NotBatchableError(
                f"num_envs is {self.options.num_envs}, and batching needs at least {task_class.min_env_count}"
            )
        try:
            with warnings.catch_warnings(action="ignore"):  # The actual envs emit the same warnings later.
                patched_name = find_patch(module_specs)
                if patched_name:
                    raise NotBatchableError(f"{patched_name} has been patched")
                with contextlib.closing(self.make_env(0)) as env:
                    task = task_class(env, self.get_task_settings(), 2, 1)
                    verify_task(task, env)
                    self._step_costs = {"step_cost": task.step_cost, "serial_step_cost": task.serial_step_cost}
        except NotBatchableError:
            raise
        except Exception as error:  # If the arguments are invalid, the Python envs raise the error again.
            raise NotBatchableError(f"the batched version raised {error!r}") from error
        return task_class

    def traits(self) -> Traits:
        traits = dataclasses.replace(self.get_python_env_traits(), route=self._route)
        if self.options.warp_sensors:
            traits = dataclasses.replace(traits, step_cost=_WARP_FRAME_COST)
        if self._task_class is None:
            return traits
        traits = dataclasses.replace(
            traits, has_python_envs=False, returns_valid_arrays=True, memory_per_env=self._task_class.memory_per_env
        )
        if self.options.renders_each_step:  # A batch renders on one thread, so one batch per worker is faster.
            return traits
        if self.options.warp_sensors:  # Its threads render in parallel, and each worker would load Warp again.
            return dataclasses.replace(traits, has_own_threads=True)
        return dataclasses.replace(traits, has_own_threads=True, **self._step_costs)

    def make_batch(self, ranks: range, seeds: Sequence[int], threads: int) -> Batch:
        if self._task_class is None or len(ranks) < self._task_class.min_env_count:
            return super().make_batch(ranks, seeds, threads)
        return FallbackBatch(self, self._task_class, self.get_task_settings(), ranks, seeds, threads)

    def make_single_envs(
        self, get_simulator: Callable[[int], Self], ranks: range, seeds: Sequence[int], threads: int
    ) -> Batch:
        return _StateConvertingEnvBatch(get_simulator, ranks, seeds, threads)


class _StateConvertingEnvBatch(EnvBatch):
    """Python envs that also load the states of batched rows, such as those of a larger run or shard.

    Their sensors with the Warp renderer are drawn together, as those of batched rows are.
    """

    def __init__(
        self, get_simulator: Callable[[int], BatchingSimulator], ranks: range, seeds: Sequence[int], max_threads: int
    ) -> None:
        self._get_simulator = get_simulator
        self._ranks = ranks
        self._converters: dict[BatchingSimulator, FallbackBatch] = {}
        options = get_simulator(ranks[0]).options
        self._warp_sensors = EnvWarpSensors(options, [], len(ranks), max_threads)
        super().__init__(lambda rank: get_simulator(rank).make_env(rank), ranks, seeds, options)
        self._warp_sensors.initial_envs = self._base_envs

    def _make_sensor(self, name: str, spec: SensorSpec) -> Sensor:
        if not self._warp_sensors.can_serve(spec):
            return super()._make_sensor(name, spec)
        self._reads_base_envs = True
        return self._warp_sensors.open_sensor(name, spec, self._base_envs.__getitem__)

    def check_state(self, row: int, state: Any) -> None:
        super().check_state(row, self._convert_state(row, state))

    def set_state(self, rows: np.ndarray, state: Any) -> None:
        # All rows that accept the same state have the same settings, so one conversion is enough.
        super().set_state(rows, self._convert_state(rows.item(0), state))

    def _convert_state(self, row: int, state: Any) -> Any:
        """Convert the state of a batched row to that of a Python env. Return any other state unchanged."""
        rank = self._ranks[row]
        simulator = self._get_simulator(rank)
        if not is_row_state(state) or simulator.options.wrappers:
            return state
        if simulator not in self._converters:
            try:
                task_class, _ = simulator.find_task()
                self._converters[simulator] = FallbackBatch(
                    simulator, task_class, simulator.get_task_settings(), range(rank, rank + 1), [0], 1
                )
            except NotBatchableError as reason:
                raise make_state_mismatch_error(
                    f"it was saved from a batched {state[TASK_ID]}, and this env cannot be batched, because {reason}"
                ) from None
        converter = self._converters[simulator]
        converter.set_state(np.zeros(1, np.intp), state)
        return converter.get_env_state(0)

    def close(self) -> None:
        with contextlib.ExitStack() as stack:
            stack.callback(super().close)
            stack.callback(self._warp_sensors.close)
            for converter in self._converters.values():
                stack.callback(converter.close)


def _release_free_memory() -> None:
    """Return the memory of the verification's models to the OS. glibc would keep it: 25 MB for dm_control."""
    malloc_trim = getattr(ctypes.CDLL(None), "malloc_trim", None)
    if malloc_trim:
        malloc_trim(0)
