"""The simulator for `engine="warp"`, which takes its task from the simulator of the ID."""

from collections.abc import Sequence

from envfactory.core.batch import Batch
from envfactory.core.traits import Traits
from envfactory.simulator import Simulator
from envfactory.simulators.warp.batch import WarpBatch
from envfactory.simulators.warp.definitions import find_definition
from envfactory.tasks.warp.device import open_device, resolve_device
from envfactory.tasks.warp.model import needs_other_solver


class WarpSimulator(Simulator):
    """It has the name and the settings of `simulator`, so that logs count both engines' runs as the same task."""

    def __init__(self, simulator: Simulator) -> None:
        self._definition = find_definition(simulator)
        self._device_name = resolve_device(simulator.options.warp_device)
        self._spec = simulator.traits().spec
        self.name = simulator.name
        self.namespace = simulator.namespace
        self.scenario = simulator.scenario
        self.kwargs = simulator.kwargs
        self.options = simulator.options
        self.task_class = self._definition.task_class

    def traits(self) -> Traits:
        route = f"batched on MuJoCo Warp, on {self._device_name}"
        if needs_other_solver(self._definition.model):
            route += ", with the Newton solver because it has no PGS"
        return Traits(
            has_own_threads=True,
            has_python_envs=False,
            returns_valid_arrays=True,
            supports_reset_options=False,
            repeats_natively=True,
            safe_in_caller=True,
            route=route,
            per_env_id="the same task without engine='warp'",
            spec=self._spec,
            device=self._device_name,
        )

    def make_batch(self, ranks: range, seeds: Sequence[int], threads: int) -> Batch:
        return WarpBatch(self._definition, self.options, open_device(self._device_name), seeds)
