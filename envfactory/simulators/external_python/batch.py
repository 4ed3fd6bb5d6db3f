"""A `Batch` whose envs run in processes of an external interpreter."""

import itertools
import math
import mmap
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import IO, Any

import numpy as np
from gymnasium import spaces

from envfactory.config.options import Options
from envfactory.config.sensors import SensorSpec, get_canonical_name
from envfactory.core.batch import Batch, Camera, Start, Step
from envfactory.core.env_spaces import PerEnvSpaces, merge_env_spaces
from envfactory.core.errors import OptionError, RowError
from envfactory.core.fields import find_struct_name, stack_field_values, write_fields_per_env
from envfactory.core.sensors import Sensor, make_rgb_space
from envfactory.simulators.external_python.pool import InterpreterPool, Partition
from envfactory.simulators.external_python.spaces import build_space
from envfactory.simulators.external_python.standalone.buffers import map_buffers
from envfactory.simulators.mujoco import gl
from envfactory.tasks.field_names import make_unknown_field_error
from envfactory.utils import system, trees
from envfactory.utils.dtypes import make_stack_fn
from envfactory.utils.infos import Info
from envfactory.utils.names import format_suggestion, normalize_name
from envfactory.utils.trees import Tree

_SPACE_NAMES = ("observation_space", "action_space")
_DEFAULT_FPS = 30


class ExternalPythonBatch(Batch):
    """Each process steps its envs sequentially, and all processes step concurrently."""

    def __init__(
        self,
        python: Path,
        import_paths: list[str],
        env_id: str,
        options: Options,
        settings: list[dict[str, Any]],
        ranks: range,
        seeds: Sequence[int],
        process_count: int,
    ) -> None:
        self._options = options
        self._ranks = ranks
        self._first_settings = settings[0]
        core_count = system.count_usable_cores()
        busy_wait = core_count > 1 and core_count >= process_count and len(ranks) == options.num_envs
        with system.create_anonymous_file() as memory:
            self._pool = InterpreterPool(python, len(ranks), process_count, busy_wait, [memory.fileno()])
            try:
                self._set_properties(self._build_envs(python, import_paths, env_id, settings, seeds))
                self._create_buffers(memory)
            except BaseException:
                self.close()
                raise

    def _build_envs(
        self, python: Path, import_paths: list[str], env_id: str, settings: list[dict[str, Any]], seeds: Sequence[int]
    ) -> list[dict[str, Any]]:
        """Construct the envs, and return the `EnvAdapter.properties` of each row."""
        options = self._options
        needs_frames = [options.renders or options.records_video(rank) for rank in self._ranks]
        # MuJoCo reads MUJOCO_GL on import, so the default is set before any env module is imported.
        self._pool.call_all("set_default_gl_backend", _get_headless_gl_backend() if any(needs_frames) else None)
        env_name = self._resolve_env_name(python, import_paths, env_id)
        first_seeds = list(map(int, seeds))

        def get_arguments(partition: Partition) -> tuple[Any, ...]:
            indices = partition.indices
            return env_name, settings[indices], needs_frames[indices], first_seeds[indices], options.step_limit

        properties_by_process = self._pool.call_method(self._pool.all_partitions, "build_envs", get_arguments)
        return list(itertools.chain(*properties_by_process))

    def _resolve_env_name(self, python: Path, import_paths: list[str], env_id: str) -> str:
        """Import the module of `env_id` in every process, and return the name under which the env is known there."""
        module_name, _, env_name = env_id.rpartition(":")
        module_name = module_name.removeprefix("Gym_")  # Case-sensitive, since many packages are named gym_*.
        known_names = self._pool.call_all("list_env_names", import_paths, module_name, env_name)[0]
        matches = [
            name
            for name in known_names
            if normalize_name(env_name) in (normalize_name(name), normalize_name(f"Gym{name}"))
        ]
        if not matches:
            raise OptionError(
                f"{python} has no env {env_id!r}.{format_suggestion(env_name, known_names)} Write "
                "'module:ID' if a package registers it. Of the other simulators, Gibson and Habitat take python=."
            )
        return env_name if env_name in matches else matches[0]

    def _set_properties(self, env_properties: list[dict[str, Any]]) -> None:
        """Set the spaces, step duration, step limit and sensors from the properties that the envs reported."""
        first_properties = env_properties[0]
        observation_spaces, action_spaces = (
            [build_space(*properties[name]) for properties in env_properties] for name in _SPACE_NAMES
        )
        self.observation_space, self.action_space, self._per_env_spaces = merge_env_spaces(
            self._ranks, observation_spaces, action_spaces, self._options.rescale_actions
        )
        self._stack_observations = make_stack_fn(self.observation_space)
        self.step_seconds = 1 / (first_properties["fps"] or _DEFAULT_FPS)
        self.step_limit = max(properties["time_limit"] or math.inf for properties in env_properties)
        observation_keys = self.observation_space if isinstance(self.observation_space, spaces.Dict) else ()
        if first_properties["can_render"] and "rgb" not in map(get_canonical_name, observation_keys):
            self.sensors = {"rgb": self._make_rgb_sensor}

    def get_per_env_spaces(self) -> PerEnvSpaces:
        return self._per_env_spaces

    def _create_buffers(self, memory: IO[bytes]) -> None:
        """Lay out the buffers for actions and results in `memory`, and map them here and in every process."""
        row_count = len(self._ranks)
        total_bytes = 0

        def reserve_array(shape: tuple[int, ...], dtype: Any) -> Any:
            nonlocal total_bytes
            offset = total_bytes
            total_bytes += system.align_to_cache_line(math.prod(shape) * np.dtype(dtype).itemsize)
            return [shape, np.dtype(dtype).str, offset]

        layout: dict[str, Any] = {}
        if trees.has_fixed_size(self.observation_space):  # Variable-size observations are sent in the replies.
            layout["obs"] = trees.allocate_tree(self.observation_space, row_count, reserve_array)
        action_dtypes: set[np.dtype] = set()
        if trees.has_fixed_size(self.action_space) and self.action_space.shape is not None:
            action_dtypes = {np.dtype(self.action_space.dtype), np.dtype(float)}  # float64 actions are not rounded.
        action_shape = (row_count, *(self.action_space.shape or ()))
        layout["actions"] = {dtype.str: reserve_array(action_shape, dtype) for dtype in action_dtypes}
        layout["reward"] = reserve_array((row_count,), float)
        layout["terminated"] = reserve_array((row_count,), bool)
        layout["truncated"] = reserve_array((row_count,), bool)

        memory.truncate(total_bytes)
        self._buffers = map_buffers(mmap.mmap(memory.fileno(), 0), layout)
        partitions = self._pool.all_partitions
        self._pool.call_method(
            partitions,
            "attach_buffers",
            lambda partition: (memory.fileno(), layout, partition.process_rows.start, self._options.repeat),
        )
        # A step of all rows with actions in a buffer always sends the same bytes, so they are encoded only once.
        self._cached_step_requests = {
            dtype: [
                partition.interpreter.encode_request("step", partition.local_rows, dtype.str)
                for partition in partitions
            ]
            for dtype in action_dtypes
        }

    def reset(self, rows: np.ndarray, seeds: Sequence[int | None] | None, options: dict[str, Any] | None) -> Start:
        if seeds is None:
            seeds = [None] * len(rows)
        int_seeds = [None if seed is None else int(seed) for seed in seeds]
        partitions = self._pool.partition_rows(rows.tolist())
        self._pool.send_requests(
            partitions, "reset", lambda partition: (partition.local_rows, int_seeds[partition.indices], options)
        )
        return Start(*self._receive_results(partitions, rows))

    def begin_advance(self, rows: np.ndarray, actions: Tree) -> None:
        pool = self._pool
        requests = None
        if len(rows) == len(self._ranks):
            partitions = pool.all_partitions
            if type(actions) is np.ndarray:
                requests = self._cached_step_requests.get(actions.dtype)
        else:
            partitions = pool.partition_rows(rows.tolist())
        if requests:
            self._buffers["actions"][actions.dtype.str][...] = actions
            for partition, request in zip(partitions, requests, strict=True):
                partition.interpreter.send(request)
        else:
            pool.send_requests(
                partitions,
                "step",
                lambda partition: (partition.local_rows, trees.take_rows(actions, partition.indices)),
            )
        pool.pending_step = partitions

    def advance(self, rows: np.ndarray, actions: Tree) -> Step:
        pool = self._pool
        if pool.pending_step is None:
            self.begin_advance(rows, actions)
        partitions = pool.pending_step or []
        pool.pending_step = None
        obs, infos = self._receive_results(partitions, rows)
        buffers = self._buffers
        return Step(obs, buffers["reward"][rows], buffers["terminated"][rows], buffers["truncated"][rows], infos)

    def _receive_results(self, partitions: list[Partition], rows: np.ndarray) -> tuple[Tree, Info]:
        """Wait for a reset or a step, and return its observations and infos."""
        replies = [partition.receive_reply() for partition in partitions]
        buffer = self._buffers.get("obs")
        obs = (
            trees.allocate_tree(self.observation_space, len(rows)) if buffer is None else trees.copy_rows(buffer, rows)
        )
        if not any(replies):
            return obs, {}
        infos: list[dict[str, Any]] = []
        for partition, reply in zip(partitions, replies, strict=True):
            if reply is None:
                infos += [{} for _ in partition.local_rows]
                continue
            unbuffered_obs, partition_infos = reply
            if unbuffered_obs is not None:
                trees.put_rows(
                    obs, partition.indices, self._stack_observations(unbuffered_obs, rows[partition.indices])
                )
            infos += partition_infos
        return obs, infos

    def render(self, rows: np.ndarray, preserve_rngs: bool = False) -> Sequence[np.ndarray]:
        """Return one frame per row. With `preserve_rngs`, rendering does not advance any random generator."""
        gl_backend = _get_headless_gl_backend()
        partitions = self._pool.partition_rows(rows.tolist())
        frames_by_process = self._pool.call_method(
            partitions, "render", lambda partition: (partition.local_rows, preserve_rngs, gl_backend)
        )
        return list(itertools.chain(*frames_by_process))

    def camera(self, row: int) -> Camera:
        return Camera(lambda: self.render(np.array([row]), preserve_rngs=True)[0])

    def _make_rgb_sensor(self, spec: SensorSpec) -> Sensor:
        spec.reject_camera_options()
        first_rank = self._ranks.start
        reset_options = self._options.reset_options
        if callable(reset_options):
            reset_options = reset_options(first_rank)
        arguments = (self._first_settings, self._options.seed + first_rank, reset_options)
        (size,) = self._pool.call_method(self._pool.all_partitions[:1], "measure_frame_size", lambda _: arguments)
        return Sensor(make_rgb_space(*size), lambda rows: np.array(self.render(rows)))

    def call(self, row: int, name: str, arguments: Any) -> Any:
        if name in _SPACE_NAMES:
            return getattr(self, name)
        return self._pool.call_for_row(row, "call", name, arguments)

    def get_attr(self, row: int, name: str) -> Any:
        return self.call(row, name, None)

    def set_attr(self, row: int, name: str, value: Any) -> None:
        if name in (*_SPACE_NAMES, "unwrapped"):
            raise AttributeError(f"Cannot replace {name!r} once the env is built.")
        self._pool.call_for_row(row, "set_attr", name, value)

    def read_field(self, rows: np.ndarray, name: str) -> np.ndarray:
        pool = self._pool
        try:
            partitions = pool.partition_rows(rows.tolist())
            values = pool.call_method(partitions, "get_attributes", lambda partition: (partition.local_rows, name))
        except RowError as error:
            if not isinstance(error.__cause__, AttributeError):
                raise
            owner_name, separator, attribute_name = name.rpartition(".")
            known_names = pool.call_for_row(rows.item(0), "list_attribute_names", owner_name)
            raise make_unknown_field_error(attribute_name, known_names, owner_name + separator) from None
        return stack_field_values(list(itertools.chain(*values)), name)

    def write_fields(self, rows: np.ndarray, values: Mapping[str, np.ndarray]) -> None:
        write_fields_per_env(self.call, self.set_attr, rows, values)
        for model_name in {find_struct_name(name, "model") for name in values} - {None}:
            for row in rows.tolist():
                self._pool.call_for_row(row, "update_model_constants", model_name)

    def group_rows_by_attribute(self, name: str) -> list[list[int]]:
        rows_by_object: dict[tuple[int, int], list[int]] = {}
        ids_by_process = self._pool.call_all("get_attribute_ids", name)
        for partition, object_ids in zip(self._pool.all_partitions, ids_by_process, strict=True):
            process_rows = partition.process_rows
            for local_row, object_id in object_ids.items():
                rows_by_object.setdefault((process_rows.start, object_id), []).append(process_rows[local_row])
        return [rows for rows in rows_by_object.values() if len(rows) > 1]

    def apply(self, rows: np.ndarray, fn: Callable[[Any], Any]) -> list[Any]:
        raise TypeError(
            "apply() cannot send a function to another interpreter (python=). "
            "Use call, get_attr or set_attr with a dotted name."
        )

    def close(self) -> None:
        self._pool.close()
        self._buffers = {}


def _get_headless_gl_backend() -> str | None:
    """Return the default for `MUJOCO_GL`. Without libEGL there is none, since `import mujoco` would then fail."""
    return system.MUJOCO_GL if system.is_headless() and gl.load_egl() else None
