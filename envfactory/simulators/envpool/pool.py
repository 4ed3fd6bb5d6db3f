"""An envpool pool as a batch."""

import math
import operator
import os
import warnings
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any

import numpy as np
from gymnasium import Space, spaces

from envfactory.config.sensors import SensorSpec
from envfactory.core.batch import Batch, Camera, Start, Step
from envfactory.core.batch_features import make_render_camera
from envfactory.core.errors import OptionError
from envfactory.core.sensors import Sensor, SensorFactory, make_rgb_space, make_sensor_factory
from envfactory.simulators.envpool.families import GYM_MODEL_DIRECTORY, get_family
from envfactory.simulators.envpool.limits import NO_LIMIT
from envfactory.simulators.envpool.pinning import reserve_cores
from envfactory.simulators.envpool.private import (
    NativePool,
    PythonRenderedPool,
    State,
    envpool,
    get_default_settings,
    get_registration,
)
from envfactory.simulators.mujoco import gl
from envfactory.utils import system, trees
from envfactory.utils.trees import Tree


def make_pool_seeds(task: str, seeds: Iterable[int]) -> list[int]:
    """Convert envfactory's per-env `seeds` to the signed 32-bit seeds that a pool takes."""
    derive_env_seed = get_family(task).derive_env_seed
    return [(derive_env_seed(seed) + 2**31) % 2**32 - 2**31 for seed in seeds]


def make_pool(task: str, config: dict[str, Any], seeds: Sequence[int], thread_count: int) -> NativePool:
    """Create a pool with one env for each of `seeds`."""
    family = get_family(task)
    # With short steps the scheduler often wakes two threads on one core, so pin them if there is one thread per core.
    has_short_steps = family.has_short_steps and not config.get("from_pixels")
    may_pin = has_short_steps and len(seeds) >= thread_count and "thread_affinity_offset" not in config
    reservation = reserve_cores(thread_count) if may_pin else None
    if reservation:
        config = config | {"thread_affinity_offset": reservation.cores.start}
    if family.path_settings.get("xml_file") == GYM_MODEL_DIRECTORY and os.path.isabs(config.get("xml_file", "")):
        base_path = config.get("base_path", get_default_settings(task)["base_path"])
        model_directory = Path(base_path, GYM_MODEL_DIRECTORY).resolve()
        # envpool appends xml_file to its model directory, even if the path is absolute.
        config = config | {"xml_file": os.path.relpath(config["xml_file"], model_directory)}
    config = config | {"num_envs": len(seeds), "num_threads": thread_count, "seed": make_pool_seeds(task, seeds)}
    if family.renders_in_python:
        pool = envpool.make_gymnasium(task, **config | {"render_mode": "rgb_array"})
        return PythonRenderedPool(pool, record_all_episodes="render_mode" in config)
    native_pool = NativePool(envpool.make_gymnasium(task, **config))
    native_pool.core_reservation = reservation
    return native_pool


class PoolBatch(Batch):
    """Steps all envs in one call, on the pool's threads."""

    def __init__(
        self, task: str, config: dict[str, Any], seeds: Sequence[int], thread_count: int, limit: int | None
    ) -> None:
        """Create the pool. `limit` replaces the task's time limit, and is in pool steps, before any action repeat."""
        self._task = task
        self._family = get_family(task)
        self._thread_count = thread_count
        self._settings = envpool.make_spec(task, **config).config._asdict()
        self._limit = self._family.make_limit(self._settings, limit)
        self._config = config | self._limit.config
        self.step_limit = self._limit.steps if self._limit.steps < NO_LIMIT - 1 else math.inf
        self._render_size = config.get("render_height", 0), config.get("render_width", 0)
        self._camera_id = config.get("render_camera_id", -1)
        if config.get("from_pixels"):
            # Without a GL driver such a pool aborts the process. Rendering one frame first raises an error instead.
            _probe_frame_shape(task, {}, (8, 8), -1)
        self._build_pool(seeds)

        pool = self._pool.public
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")  # Gymnasium warns about bounds that are cast to float32.
            self.observation_space = _fix_unbounded_limits(pool.observation_space)
            self.action_space = _fix_unbounded_limits(pool.action_space)
        _, _, action_spec, *other_action_specs = pool.spec.action_array_spec.values()
        if other_action_specs:
            raise OptionError(f"{task} takes several action arrays per step, which is not supported.")
        self._action_dtype = action_spec.dtype
        self._action_shape = (-1, *(size for size in action_spec.shape if size != -1))
        self._state_indices = {key: index for index, key in enumerate(self._pool.keys)}
        """The index of each key's array in a state."""
        self._info_indices = {
            key.removeprefix("info:"): index
            for key, index in self._state_indices.items()
            if key.startswith("info:") and not key.endswith("env_id")
        }
        self._info_indices["elapsed_step"] = self._state_indices["elapsed_step"]
        outcome_keys = (self._family.reward_key, "done", "elapsed_step")
        self._get_outcome = operator.itemgetter(*(self._state_indices[key] for key in outcome_keys))
        self._last_step = np.array(self._limit.steps, np.int32)  # Comparing with a Python int takes twice as long.
        self._obs_leaf_spaces = trees.space_to_tree(self.observation_space)
        self._obs_indices: Any = (
            self._state_indices.get("obs") if isinstance(self.observation_space, spaces.Box) else None
        )
        """The observation's index in a state, a dict of indices for a Dict space, or None if unknown."""
        self._sensor_buffers: dict[int, np.ndarray] = {}
        self.step_seconds = self._family.get_step_seconds(get_registration(task).env_class, self._settings)
        self.sensors: dict[str, SensorFactory] = {"rgb": self._open_rgb}

    def _build_pool(self, seeds: Sequence[int]) -> None:
        self._in_flight = True
        with gl.preserve_current_context():  # Release the old pool's threads and engines first.
            # With a call, unlike an assignment, a Ctrl-C during the destructor is raised inside this block.
            vars(self).update(_pool=None)
        self._pool = self._make_pool(seeds)
        self._core_reservation = self._pool.core_reservation
        """Outlives the pool, because its finalizer would swallow a Ctrl-C that arrived during the pool's destructor."""
        self._seeds = list(seeds)
        self._episode_count = 0
        self._rows = np.arange(len(seeds))
        self._env_ids = np.arange(len(seeds), dtype=np.int32)
        self._done = np.ones(len(seeds), bool)
        """The mask of the envs that the pool would reset on their next step."""
        self._in_flight = False

    def _make_pool(self, seeds: Sequence[int]) -> NativePool:
        return make_pool(self._task, self._config, seeds, self._thread_count)

    def reset(self, rows: np.ndarray, seeds: Sequence[Any] | None, options: dict[str, Any] | None) -> Start:
        if seeds and seeds[0] is not None and (self._in_flight or self._episode_count or list(seeds) != self._seeds):
            assert len(seeds) == len(self._seeds), "envpool would crash on rows beyond the new pool"
            self._build_pool(seeds)  # A pool cannot be reseeded in place.
        elif self._in_flight:  # Ctrl-C may have left a result in the pool's queue.
            self._build_pool([seed + self._episode_count * len(self._seeds) for seed in self._seeds])
        self._episode_count += len(rows)
        self._in_flight = True
        state = self._pool.reset(rows.astype(np.int32))
        self._done[rows] = False
        self._in_flight = False
        return Start(*self._parse_state(rows, state))

    def advance(self, rows: np.ndarray, actions: Tree) -> Step:
        state = self._step_pool(rows, actions)
        reward, done, elapsed = self._get_outcome(state)
        self._done[slice(None) if len(rows) == len(self._done) else rows] = done
        reached_limit = elapsed >= self._last_step
        if self._limit.truncates_externally:
            terminated = done
            truncated = reached_limit
        else:
            terminated, truncated = self._split_done(state, done, reached_limit)
        obs, info = self._parse_state(rows, state)
        return Step(obs, reward, terminated, truncated, info)

    def advance_or_reset(self, actions: Tree, ended: np.ndarray) -> Step | None:
        # A pool resets only the envs that it reported as done, and a PythonRenderedPool would record that as a step.
        if ended.tobytes() != self._done.tobytes() or self._family.renders_in_python:
            return None
        self._episode_count += int(np.count_nonzero(ended))
        return self.advance(self._rows, actions)

    def _split_done(self, state: State, done: np.ndarray, reached_limit: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Return `terminated` and `truncated` for a pool that enforces the time limit itself."""
        if not trees.any_true(done):
            return done, done
        indices = self._state_indices
        termination_key = self._family.termination_key
        truncated = state[indices["trunc"]] | (done & reached_limit)
        terminated = state[indices["terminated"]] if "terminated" in indices else done & ~truncated
        if termination_key:
            terminated = terminated | (done & (state[indices[termination_key]] > 0))
        return terminated, truncated

    def begin_advance(self, rows: np.ndarray, actions: Tree) -> None:
        env_ids = self._env_ids if len(rows) == len(self._env_ids) else rows.astype(np.int32)
        actions = np.ascontiguousarray(actions, self._action_dtype).reshape(self._action_shape)
        self._in_flight = True
        self._pool.send(env_ids, actions)

    def _step_pool(self, rows: np.ndarray, actions: np.ndarray) -> State:
        if not self._in_flight:
            self.begin_advance(rows, actions)
        state = self._pool.recv()
        self._in_flight = False
        return state

    def _parse_state(self, rows: np.ndarray, state: State) -> tuple[Tree, dict[str, Any]]:
        """Return the observations and infos in `state`, and update the sensors' buffers."""
        for index, buffer in self._sensor_buffers.items():
            buffer[rows] = state[index]
        obs: Tree
        if type(self._obs_indices) is int:
            obs = state[self._obs_indices]
        elif self._obs_indices:
            obs = {key: state[index] for key, index in self._obs_indices.items()}
        else:
            obs = self._unpack_observation(rows, state)
        return obs, {name: state[index] for name, index in self._info_indices.items()}

    def _unpack_observation(self, rows: np.ndarray, state: State) -> Tree:
        """Extract the observation with envpool's Python layer, and cache its indices if no array was converted."""
        obs = trees.map_leaves(
            lambda space, array: array if array.shape[1:] == space.shape else array.reshape(len(rows), *space.shape),
            self._obs_leaf_spaces,
            self._pool.get_observations(state),
        )
        index_by_id = {id(array): index for index, array in enumerate(state)}
        if isinstance(obs, dict) and all(id(array) in index_by_id for array in obs.values()):
            self._obs_indices = {key: index_by_id[id(array)] for key, array in obs.items()}
        elif id(obs) in index_by_id:
            self._obs_indices = index_by_id[id(obs)]
        return obs

    def _add_state_sensor(self, name: str, key: str, space: Space) -> None:
        """Add the sensor `name`, which reads the latest value of `key` in the pool's state."""

        def open_sensor(spec: SensorSpec) -> Sensor:
            buffer = self._sensor_buffers.setdefault(
                self._state_indices[key], trees.allocate_tree(space, len(self._seeds))
            )
            return make_sensor_factory(space, lambda rows: buffer[rows])(spec)

        self.sensors[name] = open_sensor

    def _open_rgb(self, spec: SensorSpec) -> Sensor:
        size, camera_id = self._resolve_view(spec)
        shape = _probe_frame_shape(self._task, self._config, size, camera_id)
        return Sensor(make_rgb_space(*shape), lambda rows: _render_frames(self._pool, rows, size, camera_id))

    def _resolve_view(self, spec: SensorSpec) -> tuple[tuple[int, int], int]:
        """Return the size and the camera ID with which the pool renders the sensor `spec`."""
        spec.reject_camera_options()
        return self._render_size, self._camera_id

    def render(self, rows: np.ndarray) -> Sequence[np.ndarray]:
        return list(_render_frames(self._pool, rows, self._render_size, self._camera_id))

    def camera(self, row: int) -> Camera:
        if isinstance(self._pool, PythonRenderedPool):
            self._pool.record_episode(row)
        return make_render_camera(self, row)

    def get_attr(self, row: int, name: str) -> Any:
        attributes = self._settings | {"seed": self._seeds[row], "max_episode_steps": self._limit.steps}
        if name not in attributes:
            raise AttributeError(f"{self._task} in envpool has no attribute {name!r}. It has: {', '.join(attributes)}.")
        return attributes[name]

    def close(self) -> None:
        with gl.preserve_current_context():
            vars(self).update(_pool=None)  # The pool's `close()` frees nothing, but its destructor does.
            vars(self).clear()


def _render_frames(pool: NativePool, rows: np.ndarray, size: tuple[int, int], camera_id: int) -> np.ndarray:
    system.gl_process_ids.add(os.getpid())
    gl.select_native_device()
    try:
        with gl.preserve_current_context():
            return pool.render(rows.astype(np.int32), size, camera_id)
    except (RuntimeError, IndexError) as error:
        if "GL" in str(error):
            raise gl.make_driver_error(error) from error
        raise OptionError(f"envpool cannot render with these settings: {error}") from error


def _probe_frame_shape(task: str, config: dict[str, Any], size: tuple[int, int], camera_id: int) -> tuple[int, ...]:
    """Render one frame in a temporary pool and return its height and width, which envpool does not declare."""
    with gl.preserve_current_context():  # Destroying a pool that has rendered unbinds the current GL context.
        probe = make_pool(task, config, [0], 1)
        rows = np.zeros(1, np.int32)
        probe.reset(rows)
        shape = _render_frames(probe, rows, size, camera_id).shape[1:3]
        del probe
    return shape


def _fix_unbounded_limits(space: Space) -> Space:
    """Return `space` with infinite bounds where envpool uses the float type's extremes or smallest positive value."""

    def fix_bounds(leaf: Any) -> Any:
        if not isinstance(leaf, spaces.Box) or leaf.low.dtype.kind != "f":
            return leaf
        float_info = np.finfo(leaf.low.dtype)
        low = np.where((leaf.low == float_info.tiny) | (leaf.low == float_info.min), -np.inf, leaf.low)
        high = np.where(leaf.high == float_info.max, np.inf, leaf.high)
        return spaces.Box(low.astype(float_info.dtype), high.astype(float_info.dtype), dtype=float_info.dtype.type)

    return trees.tree_to_space(trees.map_leaves(fix_bounds, trees.space_to_tree(space)))
