"""An envpool pool of MuJoCo tasks."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
from gymnasium import spaces

from envfactory.config.sensors import SensorSpec
from envfactory.core.batch import Camera, Start, Step
from envfactory.core.errors import OptionError, require_module
from envfactory.simulators.envpool.families import get_family
from envfactory.simulators.envpool.pool import PoolBatch
from envfactory.simulators.envpool.private import get_default_settings, get_registration
from envfactory.simulators.envpool.replay import Replay
from envfactory.simulators.mujoco import warning_log
from envfactory.utils.trees import Tree


class MujocoPool(PoolBatch):
    """Adds camera selection and the `state` sensor, and records videos by replaying episodes."""

    def __init__(self, task: str, config: dict[str, Any], *args: Any) -> None:
        if "xml_file" in config:
            _check_model(task, config)
        super().__init__(task, config, *args)
        shape = self.observation_space.shape or ()
        if get_registration(task).family == "mujoco.gym" and len(shape) == 1:
            self._add_state_sensor("state", "obs", spaces.Box(-np.inf, np.inf, shape))

    def _build_pool(self, seeds: Sequence[int]) -> None:
        super()._build_pool(seeds)
        self._reset_counts = np.zeros(len(seeds), np.int64)
        self._replays: dict[int, Replay] = {}

    def reset(self, rows: np.ndarray, seeds: Sequence[Any] | None, options: dict[str, Any] | None) -> Start:
        start = super().reset(rows, seeds, options)
        self._reset_counts[rows] += 1
        self._replays = {row: replay for row, replay in self._replays.items() if row not in rows}
        return start

    def advance_or_reset(self, actions: Tree, ended: np.ndarray) -> Step | None:
        if self._replays and ended[list(self._replays)].any():  # A replay would record the reset as a step.
            return None
        step = super().advance_or_reset(actions, ended)
        if step is not None:
            self._reset_counts += ended
        return step

    def advance(self, rows: np.ndarray, actions: Tree) -> Step:
        step = super().advance(rows, actions)
        for row, replay in self._replays.items():
            index = rows.searchsorted(row)
            if index < len(rows) and rows[index] == row:
                replay.add_step(actions[index], step.reward[index])
        return step

    def _resolve_view(self, spec: SensorSpec) -> tuple[tuple[int, int], int]:
        spec.reject_renderer()
        if spec.fast or isinstance(spec.camera, str):
            raise OptionError(
                "envpool selects a camera by index, not by name, and has no fast mode. Use a Gym_ or dm_ ID for either."
            )
        camera_id = self._camera_id if spec.camera is None else int(spec.camera)
        return spec.size or self._render_size, camera_id

    def camera(self, row: int) -> Camera:
        replay = Replay(self._task, self._config, self._seeds[row], int(self._reset_counts[row]))
        self._replays[row] = replay
        return Camera(lambda: len(replay.rewards), replay)


def _check_model(task: str, config: dict[str, Any]) -> None:
    """Raise if `xml_file` differs in size from the built-in model, which would overflow envpool's fixed buffers."""
    defaults = get_default_settings(task)
    base_path = config.get("base_path", defaults["base_path"])
    model_directory = Path(base_path, get_family(task).path_settings["xml_file"] or "")
    expected = _read_model_sizes(model_directory / defaults["xml_file"])
    actual = _read_model_sizes(model_directory / config["xml_file"])
    if actual != expected:
        raise OptionError(f"envpool's {task} needs an xml_file with the sizes {expected}, not {actual}. Use a Gym_ ID.")


def _read_model_sizes(path: Path) -> dict[str, int]:
    mujoco = require_module("mujoco", "mujoco")
    with warning_log.redirect_warnings_to_log():
        model = mujoco.MjModel.from_xml_path(str(path))
    return {name: getattr(model, name) for name in ("nq", "nv", "nu", "nbody")}
