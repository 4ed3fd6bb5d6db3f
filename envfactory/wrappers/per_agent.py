"""Applies a wrapper of single observations to each agent of an env with simultaneous moves."""

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np
from gymnasium import Space

from envfactory.core.agents import AgentLayout, add_agent_axis, remove_agent_axis
from envfactory.core.batch import Step
from envfactory.core.errors import OptionError, RowError
from envfactory.utils import trees
from envfactory.utils.trees import Tree
from envfactory.wrappers.base import Wrapper

WrapperFactory = Callable[[Space, Sequence[int]], Wrapper]
"""Takes the space of one observation, and a seed for each row of the new wrapper."""


class AgentRows(NamedTuple):
    """A wrapper that has a row for each of some agents of each env, with the rows of one env adjacent."""

    wrapper: Wrapper
    agent_indices: Sequence[int]

    @classmethod
    def create(
        cls, make_wrapper: WrapperFactory, space: Space, env_seeds: Sequence[int], agent_indices: Sequence[int]
    ) -> "AgentRows":
        """Build the wrapper for one agent's observation `space`."""
        return cls(make_wrapper(space, _derive_seeds(env_seeds, agent_indices)), agent_indices)

    def expand_rows(self, rows: np.ndarray) -> np.ndarray:
        """Return the wrapper's rows for all agents of the envs `rows`."""
        agent_count = len(self.agent_indices)
        return (rows[:, None] * agent_count + np.arange(agent_count)).ravel()

    def call(self, method: Callable[..., Any], *args: Any) -> Any:
        """Call a method of the wrapper, and attribute an error in one of its rows to that row's env."""
        try:
            return method(*args)
        except RowError as error:
            raise RowError(error.row // len(self.agent_indices)) from error.__cause__

    def before_reset(self, rows: np.ndarray, seeds: Sequence[int | None] | None) -> None:
        agent_seeds = None if seeds is None else _derive_seeds(seeds, self.agent_indices)
        self.wrapper.before_reset(self.expand_rows(rows), agent_seeds)

    def get_state(self, row: int) -> list[dict[str, Any]]:
        return list(map(self.wrapper.get_state, self.expand_rows(np.array([row])).tolist()))

    def set_state(self, rows: np.ndarray, states: Sequence[dict[str, Any]]) -> None:
        for index, state in enumerate(states):
            self.wrapper.set_state(rows * len(self.agent_indices) + index, state)


class PerAgent(Wrapper):
    """Merges the agent axis into the rows, so that an inner wrapper per group sees one agent's observation per row.

    Args:
        layout: The agents, and the parts of the observation.
        input_space: The space of one env's observation.
        env_seeds: The seed of each env.
        make_wrapper: Builds an inner wrapper, which may only change observations.
        state_key: The key of the inner wrappers' states in a saved state.
        includes_shared: Whether a further inner wrapper processes the sensors that have no agent axis.

    Attributes:
        layout: The layout of this wrapper's output.
        groups: The inner wrapper of each group.
    """

    def __init__(
        self,
        layout: AgentLayout,
        input_space: Space,
        env_seeds: Sequence[int],
        make_wrapper: WrapperFactory,
        state_key: str,
        includes_shared: bool,
    ) -> None:
        self._input_layout = layout
        self._state_key = state_key
        part_spaces, shared_spaces = layout.split_observation(trees.space_to_tree(input_space))
        if not (part_spaces or includes_shared):
            raise OptionError(
                "preprocessing_fn and add_timestep change each agent's observation, but the sensors "
                f"{list(shared_spaces)} have no agent axis. Add the sensor 'DEFAULT', or use a sensor's 'size'."
            )
        group_indices = layout.get_group_indices()
        self.groups: dict[str, AgentRows] = {}
        output_spaces = {}
        for group, part_space in part_spaces.items():
            agent_space = remove_agent_axis(trees.tree_to_space(part_space))
            self.groups[group] = AgentRows.create(make_wrapper, agent_space, env_seeds, group_indices[group])
            output_space = self.groups[group].wrapper.observation_space
            if not trees.has_fixed_size(output_space):
                raise OptionError(f"An agent axis needs observations of a fixed size, not {output_space}.")
            output_spaces[group] = trees.space_to_tree(add_agent_axis(output_space, len(group_indices[group])))
        self._shared_wrapper: Wrapper | None = None
        if shared_spaces and includes_shared:
            self._shared_wrapper = make_wrapper(trees.tree_to_space(shared_spaces), env_seeds)
            shared_spaces = trees.space_to_tree(self._shared_wrapper.observation_space)
        output_tree = layout.merge_observation(output_spaces, shared_spaces)
        self.layout = layout.adapt_to_observation(output_tree)
        super().__init__(trees.tree_to_space(output_tree))

    def before_reset(self, rows: np.ndarray, seeds: Sequence[int | None] | None) -> None:
        for agent_rows in self.groups.values():
            agent_rows.before_reset(rows, seeds)

    def on_reset(self, rows: np.ndarray, obs: Tree, new_episode: np.ndarray) -> Tree:
        def reset_wrapper(wrapper: Wrapper, wrapper_rows: np.ndarray, part: Tree) -> Tree:
            return wrapper.on_reset(wrapper_rows, part, new_episode.repeat(len(wrapper_rows) // len(rows)))

        return self._map_parts(reset_wrapper, rows, obs)

    def on_step(self, rows: np.ndarray, step: Step) -> None:
        def step_wrapper(wrapper: Wrapper, wrapper_rows: np.ndarray, part: Tree) -> Tree:
            part_step = dataclasses.replace(step, obs=part)
            wrapper.on_step(wrapper_rows, part_step)
            return part_step.obs

        step.obs = self._map_parts(step_wrapper, rows, step.obs)

    def _map_parts(self, process: Callable[[Wrapper, np.ndarray, Tree], Tree], rows: np.ndarray, obs: Tree) -> Tree:
        parts, shared = self._input_layout.split_observation(obs)
        for group, agent_rows in self.groups.items():
            part = trees.map_leaves(lambda leaf: leaf.reshape(-1, *leaf.shape[2:]), parts[group])
            part = agent_rows.call(process, agent_rows.wrapper, agent_rows.expand_rows(rows), part)
            parts[group] = trees.map_leaves(lambda leaf: leaf.reshape(len(rows), -1, *leaf.shape[1:]), part)
        if self._shared_wrapper:
            shared = process(self._shared_wrapper, rows, shared)
        return self._input_layout.merge_observation(parts, shared)

    def get_state(self, row: int) -> dict[str, Any]:
        state = {
            "groups": {group: agent_rows.get_state(row) for group, agent_rows in self.groups.items()},
            "shared": self._shared_wrapper.get_state(row) if self._shared_wrapper else None,
        }
        return {self._state_key: state}

    def set_state(self, rows: np.ndarray, state: dict[str, Any]) -> None:
        for group, agent_rows in self.groups.items():
            agent_rows.set_state(rows, state[self._state_key]["groups"][group])
        if self._shared_wrapper:
            self._shared_wrapper.set_state(rows, state[self._state_key]["shared"])


def _derive_seeds(env_seeds: Sequence[int | None], agent_indices: Sequence[int]) -> list[Any]:
    """Return an independent seed for each agent of each env, or None where the env's seed is None."""
    return [
        None if seed is None else np.random.SeedSequence(seed, spawn_key=(index,)).generate_state(1).item()
        for seed in env_seeds
        for index in agent_indices
    ]
