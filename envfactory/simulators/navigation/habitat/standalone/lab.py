"""habitat-lab's PointNav env, configured to run externally chosen episodes and to render only on request."""

from __future__ import annotations

import contextlib
import io
import math
import random
from collections.abc import Iterator
from typing import Any

import numpy as np

from . import private

with contextlib.redirect_stderr(io.StringIO()):  # gym prints a deprecation notice.
    import habitat
    from habitat.sims.habitat_simulator.habitat_simulator import HabitatSim
    from habitat.tasks.nav.nav import NavigationEpisode, NavigationGoal
    from habitat.tasks.nav.shortest_path_follower import ShortestPathFollower


class OptionError(ValueError):
    """Raised in the main process as `envfactory.core.errors.OptionError`."""


@habitat.registry.register_simulator(name="OnRequestSim-v0")
class OnRequestSim(HabitatSim):
    """Renders a camera only on request. `HabitatSim` renders every camera in each reset and step."""

    def reset(self) -> dict[str, Any]:
        if not self.pathfinder.is_loaded:
            raise OptionError(f"The scene {self.habitat_config.scene} has no floor. Habitat reads a .glb as z up.")
        private.move_agents_to_start(self)
        return {}

    def step(self, action: int | None) -> dict[str, Any]:
        if action is not None:
            self.get_agent(0).act(action)
        return {}


class Lab:
    """Wraps a `habitat.Env`. `HabitatEnv` calls its methods by name, with built-in types and arrays only.

    An episode is a dict with the fields of `Episode`. A camera is (`"rgb"` or `"depth"`, (height, width)).
    """

    env: Any = None

    def create_env(
        self, first_episode: dict[str, Any], cameras: list[tuple[str, tuple[int, int]]], device: int
    ) -> None:
        dataset = habitat.make_dataset("PointNav-v1")
        dataset.episodes = [_convert_episode(first_episode)]
        python_rng_state = random.getstate()
        numpy_rng_state = np.random.get_state()
        try:
            with _translate_load_errors(first_episode):
                self.env = habitat.Env(_make_config(cameras, device), dataset)
        finally:  # Habitat seeds the global random generators.
            random.setstate(python_rng_state)
            np.random.set_state(numpy_rng_state)

    def start_episode(self, episode: dict[str, Any], success_distance: float) -> tuple[list[float], float]:
        self.env.current_episode = _convert_episode(episode)
        self._goal = episode["goals"][0]
        with _translate_load_errors(episode):
            self.env.reset()
        self._follower = ShortestPathFollower(self.env.sim, success_distance, False)
        return self._get_pose_and_distance()

    def step(self, action: int) -> tuple[list[float], float]:
        self.env.step(action)
        return self._get_pose_and_distance()

    def _get_pose_and_distance(self) -> tuple[list[float], float]:
        """Return the agent's x, y, z and yaw with z up, and its geodesic distance to the goal."""
        transform = self.env.sim.get_agent(0).scene_node.absolute_transformation()
        x, y, z = transform.translation
        backward = transform.backward
        return [x, -z, y, math.atan2(backward.z, -backward.x)], float(self.env.get_metrics()["distance_to_goal"])

    def get_expert_action(self) -> int:
        return int(self._follower.get_next_action(self._goal))

    def render_camera(self, camera: tuple[str, tuple[int, int]]) -> np.ndarray:
        """Return the image as a view of a buffer, which the next call overwrites."""
        sensor = private.get_camera(self.env.sim, str(camera))
        sensor.draw_observation()
        return sensor.get_observation()

    def get_floor_height(self, x: float, y: float, z: float) -> float:
        return float(self.env.sim.pathfinder.snap_point([x, z, -y])[1])

    def compute_walkable_grid(self, height: float, cell_size: float) -> tuple[np.ndarray, tuple[float, float]]:
        """Return which cells are walkable at `height`, indexed by x and then y, and the grid's origin."""
        navmesh = self.env.sim.pathfinder
        walkable = navmesh.get_topdown_view(cell_size, height)
        low, _ = navmesh.get_bounds()
        return walkable.T[:, ::-1], (low[0], -low[2] - len(walkable) * cell_size)

    def check(self) -> str:
        """Describe this installation for `envfactory check`."""
        return f"habitat-lab {habitat.__version__}"

    def close(self) -> None:
        if self.env is not None:
            self.env.close()


def _make_config(cameras: list[tuple[str, tuple[int, int]]], device: int) -> Any:
    config = habitat.get_config("benchmark/nav/pointnav/pointnav_habitat_test.yaml").habitat
    with habitat.config.read_write(config):
        config.environment.max_episode_steps = 0
        config.environment.max_episode_seconds = 0
        config.task.lab_sensors = {}
        config.task.measurements = {"distance_to_goal": config.task.measurements.distance_to_goal}
        config.simulator.type = "OnRequestSim-v0"
        config.simulator.habitat_sim_v0.gpu_device_id = device
        agent = config.simulator.agents.main_agent
        default_sensors = agent.sim_sensors
        agent.sim_sensors = {
            str((sensor_name, size)): {
                **default_sensors[f"{sensor_name}_sensor"],
                "uuid": str((sensor_name, size)),
                "height": size[0],
                "width": size[1],
            }
            for sensor_name, size in cameras
        }
    return config


def _convert_episode(episode: dict[str, Any]) -> Any:
    return NavigationEpisode(**{**episode, "goals": [NavigationGoal(position=goal) for goal in episode["goals"]]})


@contextlib.contextmanager
def _translate_load_errors(episode: dict[str, Any]) -> Iterator[None]:
    try:
        yield
    except AssertionError as error:  # Habitat's native code raises this for a failed check.
        raise OptionError(f"Habitat cannot load the scene {episode['scene_id']}: {error}") from error
