"""Videos of envpool's MuJoCo tasks. A pool exposes no state and renders slowly, so episodes are replayed later."""

import array
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np

from envfactory.core.clips import iterate_capture_indices
from envfactory.simulators.envpool.families import GYM_MODEL_DIRECTORY
from envfactory.simulators.envpool.pool import make_pool
from envfactory.simulators.envpool.private import NativePool, envpool, get_registration

VIDEO_SIZE = {"render_height": 240, "render_width": 320}
MAX_ACTION_VALUES = 5_000_000
"""The maximum number of action values that are stored for one episode."""
MAX_IDLE_POOLS = 2

_idle_pools: dict[str, tuple[NativePool, int]] = {}
"""Earlier replays' pools and reset counts, so that replaying a late episode does not repeat all previous resets."""


class Replay:
    """Reproduces an episode in a single-env pool with the same seed, number of resets and actions."""

    def __init__(self, task: str, config: dict[str, Any], seed: int, reset_count: int) -> None:
        self._task = task
        self._config = config
        self._seed = seed
        self._reset_count = reset_count
        self.actions = array.array("d")
        self.rewards = array.array("d")
        self._is_too_long = False

    def add_step(self, action: np.ndarray, reward: float) -> None:
        if len(self.actions) < MAX_ACTION_VALUES:
            self.actions.extend(np.ravel(action).tolist())
            self.rewards.append(reward)
        else:
            self._is_too_long = True

    def __call__(self, captures: list[int]) -> Iterator[tuple[int, np.ndarray]]:
        """Yield the index and the frame of each capture, which is a number of steps since the episode's start."""
        if self._is_too_long:
            raise RuntimeError(f"an episode of more than {len(self.rewards):,} steps is too long to replay")
        pool = self._prepare_pool().public
        step_count = 0
        actions = np.array(self.actions).reshape(len(self.rewards), 1, *pool.action_space.shape)
        for index in iterate_capture_indices(len(captures)):
            while step_count < captures[index]:
                reward = pool.step(actions[step_count])[1][0]
                if reward != self.rewards[step_count]:
                    raise RuntimeError(f"{self._task} does not replay exactly, so its video would show another episode")
                step_count += 1
            yield index, pool.render()[0]

    def _prepare_pool(self) -> NativePool:
        """Return a single-env pool that has just been reset to the start of the episode."""
        key = repr((self._task, self._config, self._seed))
        pool, reset_count = _idle_pools.pop(key, (None, 0))
        if pool is None or reset_count >= self._reset_count:
            pool = self._make_pool()
            reset_count = 0
        for _ in range(self._reset_count - reset_count):
            pool.reset(pool.public.all_env_ids)
        _idle_pools[key] = pool, self._reset_count
        if len(_idle_pools) > MAX_IDLE_POOLS:
            del _idle_pools[next(iter(_idle_pools))]
        return pool

    def _make_pool(self) -> NativePool:
        family = get_registration(self._task).family
        config = self._config | VIDEO_SIZE | {"render_mode": "rgb_array", "from_pixels": False}
        if family == "mujoco.dmc":
            config.setdefault("render_camera_id", 0)  # The agent would leave the free camera's view.
        with tempfile.TemporaryDirectory() as directory:
            if family == "mujoco.gym":
                config |= self._write_low_quality_model(config, Path(directory))
            return make_pool(self._task, config, [self._seed], 1)

    def _write_low_quality_model(self, config: dict[str, Any], directory: Path) -> dict[str, str]:
        """Copy the model without shadows and multisampling, which renders 10 times faster.

        Returns:
            The `xml_file` setting for the copy. It is omitted if the model refers to other files and so cannot move.
        """
        settings = envpool.make_spec(self._task, **config).config
        model_path = Path(settings.base_path, GYM_MODEL_DIRECTORY, settings.xml_file)
        patched_path = model_path.with_name(f"{model_path.stem}_envpool.xml")
        text = (patched_path if patched_path.exists() else model_path).read_text()
        if "file=" in text:
            return {}
        low_quality = '<visual><quality shadowsize="0" offsamples="0"/></visual>'
        output_path = directory / "model.xml"
        output_path.write_text(text.replace("</mujoco>", f"{low_quality}</mujoco>"))
        return {"xml_file": str(output_path.resolve())}
