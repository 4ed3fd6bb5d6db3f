"""MuJoCo Warp without any task code, as the baseline of `engine="warp"`."""

import itertools
from typing import Any

import numpy as np

from envfactory.tasks.warp.model import BufferSizes, estimate_buffer_sizes, make_data, mjw, put_model, wp


class BarePhysics:
    """Launches one graph per step, on the active device. The model and the buffer sizes are those of the engine.

    The worlds return to their initial states after each episode, so that they have as many contacts as the engine's.

    Args:
        task: A `gpu_steppers.TaskPhysics`.
        actions: The batches of controls, which are applied in a cycle.
        episode_length: The number of steps per episode.
        image_size: If given, the graph also draws the first camera, at this height and width.
        deterministic: Whether MuJoCo Warp's results are repeatable, as the engine's are.
    """

    def __init__(
        self,
        task: Any,
        actions: np.ndarray,
        episode_length: int,
        image_size: tuple[int, int] | None,
        deterministic: bool,
    ) -> None:
        self._task = task
        self._world_count = actions.shape[1]
        self._actions = itertools.cycle([wp.array(batch) for batch in actions])
        self._step_numbers = itertools.cycle(range(1, episode_length + 1))
        self._episode_length = episode_length
        self._initial_qpos = wp.array(np.resize(task.initial_qpos, (self._world_count, task.model.nq)), dtype=float)
        self._initial_qvel = wp.array(np.resize(task.initial_qvel, (self._world_count, task.model.nv)), dtype=float)
        self._model = put_model(task.model)
        self._model.opt.deterministic = deterministic
        self.render_context = self._create_render_context(image_size) if image_size else None
        self._capture_step(estimate_buffer_sizes(task.model))
        self._reset()

    def _create_render_context(self, image_size: tuple[int, int]) -> Any:
        """Return a context with the textures, sky and shadows of the sensor `rgb`."""
        height, width = image_size
        return mjw.create_render_context(
            self._task.model,
            self._world_count,
            cam_res=(width, height),
            cam_active=[camera_id == 0 for camera_id in range(self._task.model.ncam)],
            render_rgb=True,
            render_depth=False,
            render_seg=False,
            use_shadows=True,
            render_skybox=True,
        )

    def _capture_step(self, buffer_sizes: BufferSizes) -> None:
        self.buffer_sizes = buffer_sizes
        self.data = make_data(self._task.model, self._world_count, buffer_sizes)
        with wp.ScopedCapture() as capture:
            for _ in range(self._task.substep_count):
                mjw.step(self._model, self.data)
            if self.render_context is not None:
                mjw.refit_bvh(self._model, self.data, self.render_context)
                mjw.render(self._model, self.data, self.render_context)
        self._graph = capture.graph

    def _reset(self) -> None:
        """Start an episode. Buffers that have overflowed grow, since dropped contacts would make the physics faster."""
        buffer_sizes = self.buffer_sizes.grow(int(np.bitwise_or.reduce(self.data.overflow.numpy())))
        if buffer_sizes != self.buffer_sizes:
            self._capture_step(buffer_sizes)
        wp.copy(self.data.qpos, self._initial_qpos)
        wp.copy(self.data.qvel, self._initial_qvel)

    def step(self) -> None:
        wp.copy(self.data.ctrl, next(self._actions))
        wp.capture_launch(self._graph)
        if next(self._step_numbers) == self._episode_length:
            self._reset()
