"""Builds the wrappers that change observations, in their order."""

from collections.abc import Sequence
from typing import Any

from gymnasium import Space, spaces

from envfactory.config.options import Options
from envfactory.config.sensors import SensorSpec
from envfactory.core.agents import AGENT_ID_SENSOR_NAME, remove_agent_axis, require_single_agent
from envfactory.core.batch import Batch
from envfactory.core.errors import OptionError
from envfactory.utils import trees
from envfactory.utils.space_bounds import are_all_equal, is_float_box
from envfactory.utils.trees import Tree
from envfactory.wrappers.base import Wrapper
from envfactory.wrappers.frame_stack import FrameStack
from envfactory.wrappers.per_agent import PerAgent, WrapperFactory
from envfactory.wrappers.per_env_preprocessing import PerEnvPreprocessing
from envfactory.wrappers.per_player import CurrentPlayers, PerPlayer
from envfactory.wrappers.preprocessing import Preprocessing
from envfactory.wrappers.sensors import Sensors
from envfactory.wrappers.timestep import Timestep


class ObservationChain:
    """The wrappers for sensors, preprocessing, the frame stack and the timestep, as far as the options request them.

    Args:
        batch: The envs.
        options: Their options.
        ranks: The rank of each env.
        seeds: The seed that each env was built with.
        env_spaces: The observation space of each env, or no spaces if all are the batch's.
        default_stack_size: The simulator's number of stacked frames, or 0.
    """

    def __init__(
        self,
        batch: Batch,
        options: Options,
        ranks: range,
        seeds: Sequence[int],
        env_spaces: Sequence[Space],
        default_stack_size: int,
    ) -> None:
        self.wrappers: list[Wrapper] = []
        self.agents = batch.agents
        """The layout of the agents in the observation after `wrappers`, or None."""
        self.current_players: CurrentPlayers | None = None
        """The wrapper that tracks the player to move in a turn-based game, if another wrapper needs it."""
        self.reads_default_obs = True
        self._space = batch.observation_space
        self._options = options
        self._ranks = ranks
        self._seeds = seeds
        self._has_frame_stack = False

        default_keys = None  # None means that the whole observation is the default one.
        if options.sensors:
            sensors = self._add_sensors(batch, options.sensors)
            env_spaces = list(map(sensors.compute_env_space, env_spaces))
            if len(sensors.default_keys) < len(options.sensors):
                default_keys = sensors.default_keys

        function = options.preprocessing_fn
        if function and not are_all_equal(env_spaces):
            alternative = "Give all envs the same observation bounds."
            require_single_agent(self.agents, "preprocessing_fn with different bounds per env", alternative)
            self._add_wrapper(PerEnvPreprocessing(env_spaces, function, ranks, seeds))
        elif function:
            self._add_per_agent(lambda space, seeds: Preprocessing(space, function, seeds), "agent_transforms")

        self.is_float_vector: Tree = trees.map_leaves(_is_float_vector, self._get_agent_spaces())
        """For each leaf of the observation, whether it is a 1-D float array before stacking. Those are normalized."""

        if options.frame_stack:
            self._add_frame_stack(options.frame_stack, keys=None)
        elif options.frame_stack is None and default_stack_size:
            self._add_default_frame_stack(default_stack_size, default_keys)
        if options.frame_stack_axis is not None and not self._has_frame_stack:
            raise OptionError(
                f"frame_stack_axis={options.frame_stack_axis} has no frames to concatenate. Pass frame_stack too, such "
                "as frame_stack=3."
            )

        if options.add_timestep:
            self._add_timestep()

    def _add_sensors(self, batch: Batch, specs: dict[str, SensorSpec]) -> Sensors:
        options = self._options
        task_indices = list(map(options.get_task_index, self._ranks))
        needs_players = self.agents and self.agents.is_turn_based and options.requests_sensor(AGENT_ID_SENSOR_NAME)
        players = self._track_current_players().indices if needs_players else None
        sensors = Sensors(batch, specs, task_indices, len(options.tasks), players)
        self._add_wrapper(sensors)
        self.agents = sensors.get_agent_layout()
        self.reads_default_obs = sensors.reads_default_obs
        return sensors

    def _add_default_frame_stack(self, stack_size: int, default_keys: list[str] | None) -> None:
        """Add the simulator's default stack, which applies to the default observation and not to other sensors."""
        if default_keys is not None:
            # A transform may have removed some keys.
            remaining_keys = self._space.spaces if isinstance(self._space, spaces.Dict) else ()
            default_keys = [key for key in default_keys if key in remaining_keys]
            if not default_keys:
                return
        self._add_frame_stack(stack_size, default_keys)

    def _add_frame_stack(self, stack_size: int, keys: list[str] | None) -> None:
        axis = self._options.frame_stack_axis
        self._has_frame_stack = True

        def make_stack(space: Space, seeds: Sequence[int]) -> Wrapper:
            return FrameStack(space, len(seeds), stack_size, keys, axis)

        self._add_per_agent(make_stack, "agent_frames", includes_shared=keys is None)

    def _add_timestep(self) -> None:
        layout = self.agents
        if layout is None or layout.is_turn_based:  # A turn-based game counts the moves of all players.
            timestep = Timestep(self._space, len(self._ranks))
            self._add_wrapper(timestep)
            self.is_float_vector = timestep.combine_trees(self.is_float_vector, True)
            return
        wrapper: Any = self._add_per_agent(lambda space, seeds: Timestep(space, len(seeds)), "agent_timesteps")
        parts, shared = layout.split_observation(self.is_float_vector)
        parts = {group: wrapper.groups[group].wrapper.combine_trees(part, True) for group, part in parts.items()}
        self.is_float_vector = layout.merge_observation(parts, shared)

    def _add_per_agent(self, make_wrapper: WrapperFactory, state_key: str, includes_shared: bool = False) -> Wrapper:
        """Add a wrapper that processes each agent's observations separately. The arguments are those of `PerAgent`."""
        layout = self.agents
        arguments = (self._space, self._seeds, make_wrapper, state_key)
        wrapper: Wrapper
        if layout and layout.is_turn_based:
            wrapper = PerPlayer(self._track_current_players(), len(layout.names), *arguments)
        elif layout:
            wrapper = PerAgent(layout, *arguments, includes_shared)
            self.agents = wrapper.layout
        else:
            wrapper = make_wrapper(self._space, self._seeds)
        self._add_wrapper(wrapper)
        return wrapper

    def _get_agent_spaces(self) -> Tree:
        """Return the tree of the observation's spaces, without their agent axes."""
        leaf_spaces = trees.space_to_tree(self._space)
        if self.agents is None or self.agents.is_turn_based:
            return leaf_spaces
        parts, shared = self.agents.split_observation(leaf_spaces)
        return self.agents.merge_observation(trees.map_leaves(remove_agent_axis, parts), shared)

    def _track_current_players(self) -> CurrentPlayers:
        if self.current_players is None:
            self.current_players = CurrentPlayers(self._space, len(self._ranks))
            self._add_wrapper(self.current_players)
        return self.current_players

    def _add_wrapper(self, wrapper: Wrapper) -> None:
        self.wrappers.append(wrapper)
        self._space = wrapper.observation_space


def _is_float_vector(space: Space) -> bool:
    return is_float_box(space) and len(space.shape or ()) == 1
