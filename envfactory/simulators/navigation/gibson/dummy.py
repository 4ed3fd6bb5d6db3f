"""`DummyGibson_HuskyNavigate`: Gibson's spaces without its engine, for testing a training script."""

import logging
from collections.abc import Sequence
from typing import Any

import numpy as np
from gymnasium import Env

from envfactory.config.options import Options
from envfactory.simulators.navigation.drawing import MAX_DEPTH, VIEW_SIZE
from envfactory.simulators.navigation.gibson.env import STATE_SIZE, BaseHuskyEnv
from envfactory.simulators.navigation.gibson.simulator import BaseHuskySimulator

logger = logging.getLogger("envfactory")


class DummyGibson(BaseHuskySimulator):
    route = "a dummy, with Gibson's spaces and no engine: its observations are noise, and its rewards 0"

    def __init__(self, scenario: str, options: Options) -> None:
        super().__init__(scenario, options)
        logger.warning("%s is %s.", options.env_id, self.route)

    def make_env(self, rank: int) -> Env:
        return DummyEnv(["dummy"], self.kwargs, self.options)


class DummyEnv(BaseHuskyEnv):
    def start_episode(self, scene: str) -> None:
        self.scene = scene
        _, _, pose, self.state = self.step_robot(None)
        self.set_start_and_goal(pose, goal=(5, 0))

    def step_robot(self, action: Any) -> tuple[float, bool, Sequence[float], np.ndarray]:
        # Images have a separate generator, so that reading them does not change the rollout.
        self._image_seed = int(self.np_random.integers(2**32))
        pose = self.np_random.uniform(-1, 1, 4).tolist()
        state = self.np_random.random(STATE_SIZE, np.float32)
        return 0.0, False, pose, state

    def render_camera(self, sensor: str, size: tuple[int, int]) -> np.ndarray:
        rng = np.random.default_rng(self._image_seed)
        if sensor == "rgb":
            return rng.integers(256, size=(*size, 3), dtype=np.uint8)
        return rng.random((*size, 1), np.float32) * MAX_DEPTH

    def render(self) -> Any:
        return self.render_camera("rgb", VIEW_SIZE)
