"""Gibson's HuskyNavigateEnv, in Gibson's interpreter. The process must have a private working directory."""

from __future__ import annotations

import contextlib
import importlib.util
import io
import json
import os
import sys
from pathlib import Path
from typing import Any

import numpy as np

os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())  # Gibson and Bullet print every reset and every link.

if not importlib.util.find_spec("gibson"):
    raise ModuleNotFoundError("No module named 'gibson'. envfactory's scripts/install_gibson builds an interpreter.")

with contextlib.redirect_stderr(io.StringIO()):  # gym prints a deprecation notice.
    import gibson
    import gym
    import pybullet
    import torch
    from gibson.assets.assets_manager import AssetsManager
    from transforms3d.quaternions import mat2quat, quat2mat

    from .depth_renderer import DepthRenderer

gym.logger.set_level(gym.logger.ERROR)  # Silences warnings about Gibson's spaces, which are not used.
CORE_DIRECTORY = Path(gibson.__file__).parent / "core"
RENDERER_DIRECTORY = CORE_DIRECTORY / "channels" / "depth_render"

# On import, Gibson reads models, scenes and networks from one assets directory, which is redirected here.
Path("dataset").mkdir()
Path("models").symlink_to(CORE_DIRECTORY / "physics" / "models")
np.save("coord.npy", np.zeros(0))  # Gibson loads this file and never uses it.
Path("assets.yaml").write_text(json.dumps({AssetsManager.KEY_ASSET_PATH: "."}))
AssetsManager.CONFIG_FILE_NAME = os.path.abspath("assets.yaml")

from gibson.envs.husky_env import HuskyNavigateEnv  # noqa: E402

CAMERA_TO_ROBOT = np.array([[0, 0, -1], [-1, 0, 0], [0, 1, 0]])
"""The axes of a forward-facing camera (right, up, backward) in the robot's frame (forward, left, up)."""
RGB_SIDES = (64, 128, 256, 512)
"""The only RGB image sizes that Gibson supports."""
NEAR_PLANE = 0.1
RESTING_HEIGHT = 0.25
"""The height of the body's centre above the floor, at `robot_scale=1`."""
STATIC_COLLISION_GROUP = 2
RAYS_PER_BATCH = 1000
SCENE_LINK = "dataset/scene"


class OptionError(ValueError):
    """Raised in the main process as `envfactory.core.errors.OptionError`."""


class HuskyEnv(HuskyNavigateEnv):
    """Takes its config as a dict, uses an existing depth renderer, and has a forward-facing camera."""

    def __init__(self, config: dict[str, Any], depth_port: int) -> None:
        self._depth_port = depth_port
        super().__init__(config)

    def parse_config(self, config: dict[str, Any]) -> dict[str, Any]:
        return config

    def setup_camera_multi(self) -> None:
        """Use the existing renderer instead of starting one on a fixed port. Gibson connects to `port_rgb - 1`."""
        self.port_rgb = self._depth_port + 1

    def get_eye_pos_orientation(self) -> tuple[np.ndarray, np.ndarray]:
        """Return a forward-facing camera pose above the robot's centre. The packaged model's camera faces the floor."""
        x, y, z, w = self.robot.get_orientation()
        rotation = quat2mat([w, x, y, z])
        height = (self.robot.eyes.get_position() - self.robot.get_position()) @ rotation[:, 2]
        return self.robot.get_position() + height * rotation[:, 2], mat2quat(rotation @ CAMERA_TO_ROBOT)


class Engine:
    """The object that the process serves. `GibsonEnv` calls its methods by name."""

    def __init__(self) -> None:
        self._renderers: dict[tuple[int, int], DepthRenderer] = {}

    def configure(self, config: dict[str, Any], assets_directory: Path | None, has_rgb: bool) -> None:
        """Set the config for all scenes. Depth images come directly from `DepthRenderer`, in any size."""
        rgb_side = next((side for side in RGB_SIDES if side >= config["resolution"]), RGB_SIDES[-1])
        self._config = {
            **config,
            "resolution": rgb_side,
            "output": ["nonviz_sensor", "rgb_filled"] if has_rgb else ["nonviz_sensor"],
            "envname": HuskyEnv.__name__,
            "model_id": "scene",
            "initial_pos": [0, 0, 0],
            "target_pos": [0, 0, 0],
        }
        self._rgb_size = (rgb_side, rgb_side)
        self._has_rgb = has_rgb
        if not has_rgb:
            return
        if not torch.cuda.is_available():
            raise OptionError(
                f"Gibson renders RGB with CUDA, which PyTorch in {sys.executable} does not find. To use only depth, "
                "remove rgb from `sensors`, and rgb_filled from the config's `output`."
            )
        network_name = f"model_small_{rgb_side}.pth" if config["fast_lq_render"] else f"model_{rgb_side}.pth"
        if assets_directory is None or not (assets_directory / network_name).is_file():
            raise OptionError(f"RGB needs {network_name} from Gibson's assets. Set `assets_dir` to their directory.")
        Path(network_name).symlink_to(assets_directory / network_name)

    def load_scene(self, directory: Path, episodes: list[tuple[str, list[float], list[float]]]) -> None:
        """Replace the current scene. Each of `episodes` has the fields of an `EpisodeSpec`."""
        self.close()
        Path(SCENE_LINK).unlink(missing_ok=True)
        Path(SCENE_LINK).symlink_to(directory)
        self._scene_directory = directory
        self._verified_depth_sizes: set[tuple[int, int]] = set()
        self._is_rgb_verified = False
        depth_port = self._get_renderer(self._rgb_size).port if self._has_rgb else 0
        try:
            self._env = HuskyEnv(self._config, depth_port)
        except pybullet.error as error:
            raise OptionError(f"Bullet cannot load {directory / 'mesh_z_up.obj'}: {error}") from error
        self._scene_body_id = self._env.scene.scene_obj_list[0][0]
        self._episodes = [self._snap_to_floor(*episode) for episode in episodes]
        self._initial_state_id = pybullet.saveState()

    def _snap_to_floor(self, source: str, start: list[float], goal: list[float]) -> tuple[list[float], list[float]]:
        """Return the start, resting on the floor below it, and the goal, as x, y, z. The start's z defaults to 0."""
        x, y, z = [*start, 0.0][:3]
        robot_scale = self._config["robot_scale"]
        hit_fraction = self._cast_rays([[x, y, z + 0.5]], [[0, 0, -2]])[0]
        if hit_fraction < np.inf:
            z += 0.5 - 2 * hit_fraction + RESTING_HEIGHT * robot_scale
            wall_rays = 0.15 * robot_scale * np.array([[1, 0, 0], [-1, 0, 0], [0, 1, 0], [0, -1, 0]])
            if z > 0 and np.isinf(self._cast_rays([[x, y, z]] * 4, wall_rays)).all():
                return [x, y, z], [*goal, z][:3]
        raise OptionError(
            f"{source}: {tuple(start)} is off the floor of {self._scene_directory}. A start must be in metres with z "
            "up, and clear of walls. Gibson ends an episode below z = 0."
        )

    def _cast_rays(self, origins: Any, offsets: Any) -> np.ndarray:
        """Return, for each ray, the fraction of its length at which it hits the scene, or infinity."""
        ends = np.add(origins, offsets)
        origins = np.array(origins, float)
        hits = []
        for start in range(0, len(origins), RAYS_PER_BATCH):
            batch = slice(start, start + RAYS_PER_BATCH)
            hits += pybullet.rayTestBatch(
                origins[batch].tolist(), ends[batch].tolist(), collisionFilterMask=STATIC_COLLISION_GROUP
            )
        return np.array([fraction if body_id == self._scene_body_id else np.inf for body_id, _, fraction, *_ in hits])

    def reset(self, episode_index: int, seed: int) -> tuple[Any, ...]:
        """Start an episode, and return the pose and the state vector."""
        pybullet.restoreState(self._initial_state_id)  # Clears the contacts of the previous episode.
        robot = self._env.robot
        self._config["initial_pos"], robot.target_pos = self._episodes[episode_index]
        robot.np_random = np.random.default_rng(seed)  # The env's `seed` method does not seed the robot.
        return self._process_observation(self._env.reset())

    def step(self, action: Any) -> tuple[Any, ...]:
        """Return the reward, whether the robot has fallen, the pose and the state vector."""
        self._env.nframe = 0  # `GibsonEnv` applies the time limit, so that `done` means only a fall.
        obs, reward, has_fallen, _ = self._env.step(action)
        return (float(reward), has_fallen, *self._process_observation(obs))

    def _process_observation(self, obs: dict[str, Any]) -> tuple[Any, ...]:
        """Keep `obs` for `render_rgb`, and return the pose and the state vector."""
        self._obs = obs
        robot = self._env.robot
        return [*robot.get_position().tolist(), robot.get_rpy()[2]], obs["nonviz_sensor"].astype(np.float32)

    def _get_renderer(self, size: tuple[int, int]) -> DepthRenderer:
        if size not in self._renderers:
            self._renderers[size] = DepthRenderer(RENDERER_DIRECTORY, SCENE_LINK, size, self._config["fov"])
        return self._renderers[size]

    def render_depth(self, size: tuple[int, int]) -> np.ndarray:
        """Return the current depth image. The first one of each scene and size is verified."""
        position, quaternion = self._env.get_eye_pos_orientation()
        rotation = quat2mat(quaternion)
        image = self._get_renderer(size).render(position, rotation)
        if size not in self._verified_depth_sizes:
            self._verify_depth(image, position, rotation)
            self._verified_depth_sizes.add(size)
        return image

    def _verify_depth(self, image: np.ndarray, position: np.ndarray, rotation: np.ndarray) -> None:
        """Compare 9x9 pixels with ray casts, since the renderer reports no error if a shader or mesh fails to load."""
        height, width = image.shape
        row_grid, column_grid = np.meshgrid(np.arange(9) * height // 9, np.arange(9) * width // 9)
        rows = row_grid.ravel()
        columns = column_grid.ravel()
        up = 1 - (2 * rows + 1) / height
        right = (2 * columns + 1) / width - 1
        slope = np.tan(self._config["fov"] / 2)
        directions = np.stack([slope * right, slope * up, -np.ones(len(rows))], 1) @ rotation.T
        expected = 100 * self._cast_rays([position] * len(directions), 100 * directions)
        errors = abs(image[rows, columns] - expected)[(expected > NEAR_PLANE) & (expected < np.inf)]
        if not len(errors):
            return
        typical_error = np.quantile(errors, 0.75)  # Pixels at the edges of objects may differ legitimately.
        if not typical_error < 0.05:  # Also rejects NaN.
            raise OptionError(
                f"Gibson's depth image of {self._scene_directory} differs by {typical_error:.2f} m from the physics "
                "engine's ray casts. mesh.obj must be mesh_z_up.obj with y up, in triangles. "
                "`envfactory check Gibson` tests the renderer."
            )

    def render_rgb(self) -> np.ndarray:
        """Return the current RGB image. The first one of each scene is verified."""
        if not self._has_rgb:
            raise OptionError("This env has no RGB camera.")
        if not self._is_rgb_verified:
            self.render_depth(self._rgb_size)  # Verifies the depth image onto which the colours are projected.
            self._env.r_camera_rgb.show[:] = 0  # Otherwise the filler network's last output would pass the check.
            self._obs = self._env.render_observations(self._env.get_eye_pos_orientation())
            if not self._env.render_rgb_prefilled.any():
                raise OptionError("Gibson's RGB image is all black, which happens if its CUDA code cannot run.")
            self._is_rgb_verified = True
        return self._obs["rgb_filled"]

    def compute_walkable_grid(self, height: float, cell_size: float) -> tuple[np.ndarray, tuple[float, float]]:
        """Return which cells have a floor and no wall at `height`, indexed by x and then y, and the grid's origin."""
        low, high = np.array(pybullet.getAABB(self._scene_body_id))[:, :2]
        axes = [np.arange(low[axis] - cell_size / 2, high[axis] + cell_size, cell_size) for axis in (0, 1)]
        x, y = np.meshgrid(*axes, indexing="ij")
        centres = np.stack([x.ravel(), y.ravel(), np.full(x.size, height)], 1)
        walkable = self._cast_rays(centres, [0, 0, -0.5]) < np.inf
        for neighbour_offset in ([cell_size, 0, 0], [0, cell_size, 0]):
            walkable[walkable] = np.isinf(self._cast_rays(centres[walkable], neighbour_offset))
        return walkable.reshape(x.shape), tuple(low - cell_size)

    def check(self) -> str:
        """Render a wall at a known distance, and describe the working features for `envfactory check`."""
        Path("mesh.obj").write_text("v 3 -9 -9\nv 3 -9 9\nv 3 9 0\nf 1 2 3\n")
        size = (8, 8)
        self._renderers[size] = DepthRenderer(RENDERER_DIRECTORY, ".", size, 1.0)
        depth = self._renderers[size].render(np.zeros(3), CAMERA_TO_ROBOT)
        if not abs(depth - 3).max() < 0.01:
            raise OptionError("Gibson's renderer runs, but its depths are wrong with this OpenGL driver.")
        rgb_status = "CUDA is available for RGB" if torch.cuda.is_available() else "RGB needs CUDA"
        return f"physics and depth work; {rgb_status}"

    def close(self) -> None:
        while self._renderers:
            _, renderer = self._renderers.popitem()
            renderer.close()
        if pybullet.isConnected():
            pybullet.disconnect()
