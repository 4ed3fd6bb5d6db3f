"""The scenario of `simple_spread`, with the same bits in fewer NumPy calls. Those calls are 40% of its step."""

import functools
import math
from typing import Any

import numpy as np
from mpe2._mpe_utils import partial_observability
from mpe2.simple_spread import simple_spread
from mpe2.simple_spread.simple_spread import Scenario

from envfactory.simulators.fallback.patches import find_patch

_MIRRORED_MODULES = (
    "mpe2.simple_spread.simple_spread:Scenario,padded_relative_positions,padded_comms",
    "mpe2._mpe_utils.partial_observability:padded_relative_positions,padded_comms",
    "mpe2._mpe_utils.partial_observability:observed_entity_slots,nearest_entities",
)
_POSITION_DTYPES = frozenset({np.dtype(np.float64)})


class FastScenario(Scenario):
    """Computes distances with Python's floats, and full observations without the search for neighbors."""

    def is_collision(self, agent1: Any, agent2: Any) -> bool:
        return _compute_distance(agent1.state.p_pos.tolist(), agent2.state.p_pos.tolist()) < agent1.size + agent2.size

    def global_reward(self, world: Any) -> float:
        agent_positions = [agent.state.p_pos.tolist() for agent in world.agents]
        reward = 0.0
        for landmark in world.landmarks:
            target = landmark.state.p_pos.tolist()
            reward -= min([_compute_distance(position, target) for position in agent_positions])
        return reward

    def observation(self, agent: Any, world: Any) -> np.ndarray:
        if not (self.num_agent_neighbors is self.num_landmark_neighbors is self.radius is None):
            return super().observation(agent, world)
        other_agents = [other for other in world.agents if other is not agent]
        x, y = agent.state.p_pos.tolist()
        values = [*agent.state.p_vel.tolist(), x, y]
        for entity in world.landmarks + other_agents:
            entity_x, entity_y = entity.state.p_pos.tolist()
            values += (entity_x - x, entity_y - y)
        for other in other_agents:
            values += other.state.c.tolist()
        return np.array(values)


def select_scenario_class(scenario: Any, world: Any) -> None:
    """Make the library's own `scenario` a `FastScenario` while that gives the same results, and else a `Scenario`.

    It runs before every reset and step, since a patch or a new attribute value may arrive at any time.
    """
    if type(scenario) is not FastScenario and type(scenario) is not Scenario:
        return
    is_patched = _is_patched(
        Scenario.is_collision,
        Scenario.global_reward,
        Scenario.observation,
        simple_spread.padded_relative_positions,
        simple_spread.padded_comms,
        partial_observability.observed_entity_slots,
        partial_observability.nearest_entities,
    )
    scenario_type = Scenario if is_patched or not _has_float64_positions_in_2d(world) else FastScenario
    if type(scenario) is not scenario_type:
        scenario.__class__ = scenario_type


@functools.lru_cache
def _is_patched(*functions: Any) -> bool:
    """Return whether the mirrored code differs from its source. `functions` is only the cache key."""
    return find_patch(_MIRRORED_MODULES) is not None


def _has_float64_positions_in_2d(world: Any) -> bool:
    return world.dim_p == 2 and {entity.state.p_pos.dtype for entity in world.entities} == _POSITION_DTYPES


def _compute_distance(first: list[float], second: list[float]) -> float:
    """Return the distance with NumPy's rounding, which `math.dist` does not have."""
    delta_x = first[0] - second[0]
    delta_y = first[1] - second[1]
    return math.sqrt(delta_x * delta_x + delta_y * delta_y)
