"""The sensors with `"renderer": "warp"` of envs whose physics is MuJoCo's own."""

import collections
import concurrent.futures
import copy
import dataclasses
import math
import threading
import weakref
import zlib
from collections.abc import Callable, Hashable
from typing import Any

import mujoco
import numpy as np

from envfactory.config.options import Options
from envfactory.config.sensors import SensorSpec
from envfactory.core.sensors import Sensor
from envfactory.tasks.cameras import (
    FREE_CAMERA,
    CameraScene,
    compute_clipping_planes,
    get_camera_id,
    make_image_space,
    make_mjv_camera,
)
from envfactory.tasks.warp.render_chunk import RenderChunk
from envfactory.tasks.warp.render_fields import LENS_FIELDS
from envfactory.tasks.warp.runtime import find_device, import_warp

wp, _ = import_warp()

_MAX_CHUNK_PIXELS = {"cpu": 2**18, "cuda": 2**24}
"""By type of device. This bounds the memory of the ray tracer's buffers."""
_ASSET_FIELD_PREFIXES = (
    "tex_",
    "mesh_",
    "flex_elem",
    "flex_edge",
    "flex_shell",
    "skin_vert",
    "wrap_type",
    "tendon_num",
)
_STRUCTURE_FIELDS = (
    *("geom_type", "site_type", "light_type", "cam_projection", "cam_distortion"),
    *("hfield_data", "hfield_size", "flex_rgba", "flex_radius"),
)
"""The fields that a chunk cannot vary between its worlds, and that are small enough to compare at each frame."""
_render_lock = threading.Lock()
"""Warp's current device and its capture of CPU graphs are global, so the batches of a process take turns."""


class WarpSensors:
    """Draws all of `options.warp_sensors` together, in chunks of envs that run on separate threads.

    Args:
        options: The options of the run.
        first_scene: The first env before its first reset, which defines the spaces.
        load_scene: Returns the scene of a row, which is valid until the next call.
        row_count: The number of envs.
        max_threads: The number of threads that may render on the CPU.
    """

    def __init__(
        self,
        options: Options,
        first_scene: CameraScene,
        load_scene: Callable[[int], CameraScene],
        row_count: int,
        max_threads: int,
    ) -> None:
        model = first_scene.model
        self._load_scene = load_scene
        self._device = find_device(options.warp_device)
        self._specs = {
            name: dataclasses.replace(spec, type=spec.get_type(name), size=first_scene.defaults.get_size(spec))
            for name, spec in options.warp_sensors.items()
        }
        self._names = {
            (spec.get_type(name), dataclasses.replace(spec, type=None)): name
            for name, spec in options.warp_sensors.items()
        }
        self._spaces = {
            name: make_image_space(model, spec.get_type(name), first_scene.defaults.get_size(spec))
            for name, spec in self._specs.items()
        }
        self._max_depth = np.float32(compute_clipping_planes(model)[1])
        self._default_lens = _read_lens(model)

        self._thread_count = 1 if self._device.is_cuda else max_threads
        pixel_count = sum(math.prod(space.shape[:2]) for space in self._spaces.values())
        max_capacity = _MAX_CHUNK_PIXELS["cuda" if self._device.is_cuda else "cpu"] // pixel_count
        self._capacity = max(1, min(max_capacity, math.ceil(row_count / self._thread_count)))
        self._executor = concurrent.futures.ThreadPoolExecutor(self._thread_count, "envfactory-render")
        self._running: collections.deque[tuple[concurrent.futures.Future, RenderChunk, _ChunkPool]] = (
            collections.deque()
        )
        self._models: weakref.WeakKeyDictionary[mujoco.MjModel, _ModelRecord] = weakref.WeakKeyDictionary()
        self._pools: weakref.WeakValueDictionary[Hashable, _ChunkPool] = weakref.WeakValueDictionary()
        self._first_name: str | None = None
        self._unread_images: dict[str, np.ndarray] = {}

        pool = self._get_pool(first_scene)
        self._row_pools = [pool] * row_count
        """The pool that each row has used last. This keeps it alive."""
        with _render_lock, wp.ScopedDevice(self._device):
            pool.idle_chunks.append(self._acquire_chunk(pool))  # Compiles the kernels, and rejects what they lack.

    def open_sensor(self, sensor_type: str, spec: SensorSpec) -> Sensor:
        """Return one of the sensors. They must be read in the order of opening: the first one draws for all."""
        name = self._names[sensor_type, spec]
        self._first_name = self._first_name or name

        def read_rows(rows: np.ndarray) -> np.ndarray:
            if name == self._first_name or name not in self._unread_images:
                self._unread_images = self._render_rows(rows)
            images = self._unread_images.pop(name)
            if sensor_type == "depth":  # Another model than the first can have a more distant far plane.
                np.minimum(images, self._max_depth, out=images)
            return images

        return Sensor(self._spaces[name], read_rows)

    def close(self) -> None:
        self._executor.shutdown()
        self._running.clear()
        self._row_pools.clear()

    def _render_rows(self, rows: np.ndarray) -> dict[str, np.ndarray]:
        images = {name: np.empty((len(rows), *space.shape), space.dtype) for name, space in self._spaces.items()}
        chunk_size = min(self._capacity, math.ceil(len(rows) / self._thread_count))
        open_chunks: dict[_ChunkPool, RenderChunk] = {}
        with _render_lock, wp.ScopedDevice(self._device):
            for index, row in enumerate(rows.tolist()):
                scene = self._load_scene(row)
                pool = self._get_pool(scene)
                self._row_pools[row] = pool
                if pool not in open_chunks:
                    open_chunks[pool] = self._acquire_chunk(pool)
                chunk = open_chunks[pool]
                chunk.load_world(index, scene.model, scene.data, self._models[scene.model].free_camera)
                if len(chunk.indices) == chunk_size and index < len(rows) - 1:
                    self._start_chunk(open_chunks.pop(pool), pool, images)
            while open_chunks:
                pool, chunk = open_chunks.popitem()
                self._start_chunk(chunk, pool, images, is_last=not open_chunks)
            self._wait_for_chunks(0)
        return images

    def _start_chunk(
        self, chunk: RenderChunk, pool: "_ChunkPool", images: dict[str, np.ndarray], is_last: bool = False
    ) -> None:
        self._wait_for_chunks(self._thread_count - 1)
        if is_last or self._thread_count == 1:
            chunk.render_into(images)
            pool.idle_chunks.append(chunk)
        else:
            self._running.append((self._executor.submit(chunk.render_into, images), chunk, pool))

    def _wait_for_chunks(self, max_running_count: int) -> None:
        while len(self._running) > max_running_count:
            future, chunk, pool = self._running.popleft()
            future.result()
            pool.idle_chunks.append(chunk)

    def _acquire_chunk(self, pool: "_ChunkPool") -> RenderChunk:
        if pool.idle_chunks:
            return pool.idle_chunks.pop()
        # The new chunk's graph would capture what other threads launch.
        concurrent.futures.wait([future for future, _, _ in self._running])
        scene = pool.scene
        chunk = RenderChunk(
            scene.model, self._specs, scene.defaults, self._capacity, self._device, pool.has_per_world_lens, pool.assets
        )
        pool.assets = chunk.assets
        return chunk

    def _get_model_record(self, scene: CameraScene) -> "_ModelRecord":
        record = self._models.get(scene.model)
        if record is None:
            record = _ModelRecord(_describe_assets(scene.model))
            self._models[scene.model] = record
        if record.defaults is not scene.defaults:
            cameras = [make_mjv_camera(scene.model, scene.defaults.get_view(spec)) for spec in self._specs.values()]
            record.camera_ids = tuple(map(get_camera_id, cameras))
            record.free_camera = dict(zip(record.camera_ids, cameras, strict=True)).get(FREE_CAMERA)
            record.defaults = scene.defaults
        return record

    def _get_pool(self, scene: CameraScene) -> "_ChunkPool":
        """Return the chunks that can draw `scene`. The choice depends only on its env, and so do the pixels."""
        model = scene.model
        record = self._get_model_record(scene)
        headlight = model.vis.headlight
        has_per_world_lens = _read_lens(model) != self._default_lens
        key = (
            record.assets_key,
            record.camera_ids,
            record.free_camera and (record.free_camera.orthographic, model.vis.global_.fovy),
            has_per_world_lens,
            compute_clipping_planes(model),
            headlight.active,
            *[values.tobytes() for values in (headlight.ambient, headlight.diffuse, headlight.specular)],
            *[getattr(model, name).tobytes() for name in _STRUCTURE_FIELDS],
        )
        pool = self._pools.get(key)
        if pool is None:
            pool = _ChunkPool(scene._replace(model=copy.copy(model)), has_per_world_lens)
            self._pools[key] = pool
        return pool


@dataclasses.dataclass(eq=False)
class _ChunkPool:
    """The chunks for envs whose models have the same structure and assets."""

    scene: CameraScene
    has_per_world_lens: bool
    assets: Any = None
    idle_chunks: list[RenderChunk] = dataclasses.field(default_factory=list)


@dataclasses.dataclass
class _ModelRecord:
    """What is too slow to compute from a model at each frame."""

    assets_key: Hashable
    defaults: Any = None
    """The `CameraDefaults` that the next two fields were computed with."""
    camera_ids: tuple[int, ...] = ()
    free_camera: mujoco.MjvCamera | None = None


def _read_lens(model: mujoco.MjModel) -> list[bytes]:
    return [getattr(model, name).tobytes() for name in LENS_FIELDS]


def _describe_assets(model: mujoco.MjModel) -> Hashable:
    arrays = [getattr(model, name) for name in dir(model) if name.startswith(_ASSET_FIELD_PREFIXES)]
    return model.nmat, model.nflexvert, *map(zlib.crc32, arrays)
