"""The wrapper for `sensors`."""

import dataclasses
import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from gymnasium import Space, spaces

from envfactory import transforms
from envfactory.config.sensors import (
    DEFAULT_SENSOR_NAME,
    TASK_ID_SENSOR_NAME,
    SensorSpec,
    check_sensor_names,
    get_canonical_name,
)
from envfactory.core.agents import AGENT_ID_SENSOR_NAME, AgentLayout
from envfactory.core.batch import Batch, Step
from envfactory.core.batch_features import BatchFeatures
from envfactory.core.errors import OptionError
from envfactory.core.fields import describe_read_error
from envfactory.core.sensors import Sensor, is_image
from envfactory.utils import tensors, trees
from envfactory.utils.array_ops import concatenate_arrays
from envfactory.utils.dtypes import make_cast_fn
from envfactory.utils.trees import Tree
from envfactory.wrappers.base import Wrapper

ReadFn = Callable[[np.ndarray, Tree], Tree]
"""Takes `rows` and their default observations, and returns one sensor's readings."""
IMAGE_WORDS = {"pixel", "pixels", "image", "images", "img", "frame", "frames", "screen", "camera", "vision", "rgbd"}


class Sensors(Wrapper):
    """Replaces the default observation by a Dict of the requested sensors, at the requested sizes.

    Args:
        batch: The envs.
        specs: The argument `sensors`.
        task_indices: For each env, the index of its task in the argument `env_id`.
        task_count: The number of entries in that argument.
        current_players: In a turn-based game, an array that holds each env's player to move.
    """

    def __init__(
        self,
        batch: Batch,
        specs: dict[str, SensorSpec],
        task_indices: Sequence[int],
        task_count: int,
        current_players: np.ndarray | None = None,
    ) -> None:
        default_space = batch.observation_space
        alias = check_sensor_names(specs, get_sensor_names(batch), not _get_entry_spaces(default_space))
        if alias and alias.casefold() in IMAGE_WORDS and len(default_space.shape or ()) < 2:
            raise OptionError(f"{alias!r} would only rename the default observation, which is no image. Ask for 'rgb'.")
        self.default_keys = [
            name for name, spec in specs.items() if name == alias or spec.get_type(name) == DEFAULT_SENSOR_NAME
        ]
        """The keys under which the whole default observation appears."""
        self.reads_default_obs = False
        self._read_fns: dict[str, ReadFn] = {}
        self._specs = specs
        self._entry_keys: dict[str, str | None] = {}
        """For the sensors that read the default observation, the key of their entry, or None for all of it."""
        self._sensor_spaces: dict[str, Space] = {}
        self._agents = batch.agents
        self._current_players = current_players
        self._agent_sensors: dict[str, str | None] = {}
        """As in `AgentLayout`."""
        for name, spec in specs.items():
            # A simulator's own sensor or entry of that name takes precedence.
            if spec.get_type(name) == TASK_ID_SENSOR_NAME and TASK_ID_SENSOR_NAME not in get_sensor_names(batch):
                space, read = _open_task_id_sensor(spec, task_indices, task_count)
            else:
                space, read = self._open_sensor(batch, name, spec)
            if spec.size and name in self._agent_sensors and batch.agents and not batch.agents.is_turn_based:
                raise OptionError(
                    f"Sensor {name!r} has an agent axis, so it takes no size. Use preprocessing_fn, with "
                    "transforms.resize."
                )
            self._sensor_spaces[name], self._read_fns[name] = _resize_sensor(name, space, read, spec)
        super().__init__(trees.tree_to_space(self._sensor_spaces))

    def get_agent_layout(self) -> AgentLayout | None:
        """Return the layout of the agents in this wrapper's output."""
        if self._agents is None or self._agents.is_turn_based:
            return self._agents
        shared_sensors = tuple(name for name in self._specs if name not in self._agent_sensors)
        return dataclasses.replace(self._agents, shared_sensors=shared_sensors, agent_sensors=self._agent_sensors)

    def compute_env_space(self, default_space: Any) -> Space:
        """Return the output space of an env whose `default_space` has narrower bounds than that of the batch."""
        sensor_spaces = dict(self._sensor_spaces)
        for name, key in self._entry_keys.items():
            space = default_space if key is None else default_space[key]
            sensor_spaces[name], _ = _resize_sensor(name, space, self._read_fns[name], self._specs[name])
        return trees.tree_to_space(sensor_spaces)

    def _open_sensor(self, batch: Batch, name: str, spec: SensorSpec) -> tuple[Space, ReadFn]:
        """Return the space and the reader of a simulator's sensor, the default observation or one of its entries."""
        if spec.fields:
            return _open_fields_sensor(BatchFeatures(batch), name, spec.fields)
        sensor_type = spec.get_type(name)
        if sensor_type in batch.sensors and name not in self.default_keys:
            sensor = batch.sensors[sensor_type](dataclasses.replace(spec, type=None))
            if sensor.has_agent_axis:
                self._agent_sensors[name] = None
            return sensor.space, _make_read_fn(name, sensor)
        spec.reject_camera_options()
        self._agent_sensors[name] = None
        entry_spaces = _get_entry_spaces(batch.observation_space)
        if batch.agents and sensor_type == AGENT_ID_SENSOR_NAME and sensor_type not in entry_spaces:
            return _open_agent_id_sensor(batch.agents, self._current_players)
        self.reads_default_obs = True
        if name in self.default_keys:
            self._entry_keys[name] = None
            return batch.observation_space, lambda rows, default_obs: default_obs
        key = spec.type or name
        if key not in entry_spaces:
            key = next(entry for entry in entry_spaces if get_canonical_name(entry) == sensor_type)
        self._entry_keys[name] = key
        if batch.agents and batch.agents.groups:
            self._agent_sensors[name] = key
        return entry_spaces[key], lambda rows, default_obs: default_obs[key]

    def on_reset(self, rows: np.ndarray, obs: Tree, new_episode: np.ndarray) -> Tree:
        return self._read_sensors(rows, obs)

    def on_step(self, rows: np.ndarray, step: Step) -> None:
        step.obs = self._read_sensors(rows, step.obs)

    def _read_sensors(self, rows: np.ndarray, default_obs: Tree) -> Tree:
        return {name: read(rows, default_obs) for name, read in self._read_fns.items()}


def get_sensor_names(batch: Batch) -> list[str]:
    """Return the batch's sensors, followed by the entries of its Dict observation."""
    entries = _get_entry_spaces(batch.observation_space)
    agent_sensors = [AGENT_ID_SENSOR_NAME] if batch.agents else []
    return list(dict.fromkeys([*batch.sensors, *agent_sensors, *entries, *map(get_canonical_name, entries)]))


def _get_entry_spaces(space: Space) -> dict[str, Space]:
    return dict(space) if isinstance(space, spaces.Dict) else {}


def _open_task_id_sensor(spec: SensorSpec, task_indices: Sequence[int], task_count: int) -> tuple[Space, ReadFn]:
    spec.reject_camera_options()
    one_hots = (np.array(task_indices)[:, None] == np.arange(task_count)).astype(np.float32)
    return spaces.Box(0, 1, (task_count,), np.float32), lambda rows, default_obs: trees.copy_rows(one_hots, rows)


def _open_agent_id_sensor(layout: AgentLayout, current_players: np.ndarray | None) -> tuple[Space, ReadFn]:
    one_hots = np.eye(len(layout.names), dtype=np.float32)
    if current_players is not None:
        return spaces.Box(0, 1, one_hots.shape[1:]), lambda rows, default_obs: one_hots[current_players[rows]]
    parts = {group: one_hots[indices] for group, indices in layout.get_group_indices().items()}
    reading = layout.merge_observation(parts, {})
    space = trees.tree_to_space(trees.map_leaves(lambda leaf: spaces.Box(0, 1, leaf.shape), reading))
    return space, lambda rows, default_obs: trees.map_leaves(lambda leaf: leaf[None].repeat(len(rows), 0), reading)


def _open_fields_sensor(features: BatchFeatures, name: str, fields: tuple[str, ...]) -> tuple[Space, ReadFn]:
    def read_fields(rows: np.ndarray, default_obs: Tree) -> np.ndarray:
        columns = [features.read_field(rows, field).reshape(len(rows), -1) for field in fields]
        if tensors.is_tensor(columns[0]):
            return concatenate_arrays([column.float() for column in columns], 1)
        return np.concatenate(columns, axis=1, dtype=np.float32)

    size = 0
    for field in fields:
        try:
            size += math.prod(features.read_field(np.zeros(1, np.intp), field).shape)
        except AttributeError as error:
            reason = describe_read_error(features.read_field, field, error)
            raise OptionError(f"Sensor {name!r} cannot read {field!r}. {reason}") from error
    return spaces.Box(-np.inf, np.inf, (size,), np.float32), read_fields


def _make_read_fn(name: str, sensor: Sensor) -> ReadFn:
    cast_readings = make_cast_fn(sensor.space, f"observation[{name!r}]")

    def read_sensor(rows: np.ndarray, default_obs: Tree) -> Tree:
        readings = sensor.read(rows)
        return readings if tensors.is_tensor(readings) else cast_readings(readings, len(rows))

    return read_sensor


def _resize_sensor(name: str, space: Space, read: ReadFn, spec: SensorSpec) -> tuple[Space, ReadFn]:
    size = spec.size
    if size is None:
        return space, read
    if not is_image(space):
        raise OptionError(f"Sensor {name!r} takes no size: it is {space}, not an image of height, width, channels.")
    if (space.shape or ())[:2] == size:
        return space, read
    # Interpolated IDs or depths would be false values.
    smooth = False if spec.get_type(name) in ("segmentation", "depth") else None
    resize, resized_space = transforms.resize(size, smooth=smooth)(space)
    return resized_space, lambda rows, default_obs: np.array([resize(image) for image in read(rows, default_obs)])
