"""The image sensors of `engine="warp"`, which one graph draws for all envs."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import torch

from envfactory.config.sensors import SensorSpec
from envfactory.core.sensors import Sensor
from envfactory.simulators.warp.operations import Operations
from envfactory.tasks.cameras import CameraDefaults, make_image_space
from envfactory.tasks.warp.device import Device, Graph, wp
from envfactory.tasks.warp.renderer import BatchRenderer
from envfactory.utils import trees

_TRACER_BYTES_PER_PIXEL = 24
_IMAGE_BYTES_PER_PIXEL = 16
"""For the copies of an image that a step holds at once."""


class WarpCameras:
    """Draws the envs in their current state, at the first read after each change."""

    def __init__(
        self,
        operations: Operations,
        device: Device,
        specs: Mapping[str, SensorSpec],
        defaults: CameraDefaults,
        frame_count: int,
    ) -> None:
        self._operations = operations
        self._physics = operations.runner.physics
        self._device = device
        self._specs = specs
        self._defaults = defaults
        self._assets: Any = None
        self._images: dict[str, torch.Tensor] = {}
        self._version = -1
        self._layout_version = -1
        world_count = self._physics.world_count
        pixel_count = sum(int(np.prod(defaults.get_size(spec))) for spec in specs.values())
        byte_count = world_count * pixel_count * (_TRACER_BYTES_PER_PIXEL + _IMAGE_BYTES_PER_PIXEL * frame_count)
        device.check_free_memory(byte_count, f"The images of {world_count:,} envs")
        self._render_images()  # This rejects what the renderer cannot draw.

    def _create_renderer(self) -> None:
        """The renderer and its graph hold the arrays that the physics has now."""
        physics = self._physics
        with self._operations.graphs.activate():
            physics.compute_poses()
            fields = physics.model_fields.renderer_fields
            renderer = BatchRenderer(
                physics.model, physics.warp_model, physics.data, self._specs, self._defaults, fields, self._assets
            )
        self._assets = renderer.assets
        self._images = {name: wp.to_torch(images) for name, images in renderer.images.items()}

        def render_state() -> None:
            physics.compute_poses()
            renderer.render()

        self._graph = Graph(self._device, render_state)
        self._layout_version = self._operations.layout_version

    def _render_images(self) -> None:
        self._operations.complete_constants()
        if self._layout_version != self._operations.layout_version:
            self._create_renderer()
        elif self._version == self._operations.version:
            return
        self._graph()
        self._version = self._operations.version

    def open_sensor(self, sensor_type: str, spec: SensorSpec) -> Sensor | None:
        """Return the sensor for a spec without its `type`, or None if another renderer has to draw it."""
        for name, full_spec in self._specs.items():
            if full_spec.get_type(name) == sensor_type and vars(full_spec) | {"type": None} == vars(spec):
                space = make_image_space(self._physics.model, sensor_type, self._defaults.get_size(spec))
                return Sensor(space, lambda rows, name=name: self._read_images(name, rows))
        return None

    def _read_images(self, name: str, rows: np.ndarray) -> torch.Tensor:
        self._render_images()
        return trees.copy_rows(self._images[name], slice(None) if len(rows) == self._physics.world_count else rows)
