"""Chooses the executor for a vector env."""

from envfactory.execution.distributed import DistributedExecutor
from envfactory.execution.executor import Executor
from envfactory.execution.local import LocalExecutor, ShardPlan
from envfactory.execution.placement import Placement
from envfactory.run import Run


def create_executor(run: Run, ranks: range) -> Executor:
    """Build the envs of `ranks`. A single shard in the main process needs no messages or buffers."""
    simulator = run.get_simulator(ranks.start)
    if simulator.traits().device:  # All envs are in one batch, whose tensors cannot leave this process.
        seeds = [run.options.seed + rank for rank in ranks]
        return LocalExecutor(simulator, ShardPlan(ranks, 1, seeds, [0] * len(ranks)))
    placement = Placement(run, ranks)
    if placement.is_local:
        assignment = placement.assignments[0]
        return LocalExecutor(assignment.simulator, assignment.plan)
    return DistributedExecutor(run.options, placement)
