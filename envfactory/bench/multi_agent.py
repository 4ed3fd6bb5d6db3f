"""The workloads that compare PettingZoo envs with SuperSuit's vector envs."""

from contextlib import closing, contextmanager
from functools import partial
from typing import Any

from envfactory.bench.steppers import StepperContext, open_envfactory, sample_action_cycle
from envfactory.utils import system

_SIMPLE_SPREAD_ID = "PettingZoo_mpe2.simple_spread_v4"
_PROCESSES_PER_CORE = (0.5, 1, 2)


@contextmanager
def open_supersuit(num_envs: int, processes_per_core: float = 0) -> StepperContext:
    """Step `simple_spread` with SuperSuit. As for envfactory, a step of all agents of one env counts once."""
    import supersuit
    from mpe2 import simple_spread_v4

    process_count = max(2, round(processes_per_core * system.count_usable_cores())) if processes_per_core else 0
    agent_envs = supersuit.pettingzoo_env_to_vec_env_v1(simple_spread_v4.parallel_env())
    with closing(supersuit.concat_vec_envs_v1(agent_envs, num_envs, num_cpus=process_count)) as envs:
        actions = sample_action_cycle(agent_envs.action_space, envs.num_envs)
        envs.reset(seed=0)

        def step() -> int:
            envs.step(next(actions))
            return num_envs

        yield step


WORKLOAD_FIELDS: dict[str, tuple[str, int, dict[str, Any]]] = {
    "simple-spread-inline": (
        "simple_spread in one process",
        64,
        {
            "envfactory": partial(open_envfactory, env_id=_SIMPLE_SPREAD_ID, backend="inline"),
            "SuperSuit": open_supersuit,
        },
    ),
    "simple-spread": (
        "simple_spread",
        64,
        {"envfactory": partial(open_envfactory, env_id=_SIMPLE_SPREAD_ID)}
        | {
            f"SuperSuit, {ratio:g} per core": partial(open_supersuit, processes_per_core=ratio)
            for ratio in _PROCESSES_PER_CORE
        },
    ),
}
"""The title, the number of envs and the steppers of each workload."""
