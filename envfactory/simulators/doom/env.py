"""A Doom scenario as an env."""

import math
from dataclasses import dataclass
from typing import Any

import cv2
import numpy as np
from gymnasium import spaces

from envfactory.core.batch import Camera
from envfactory.core.sensors import SensorFactory, make_rgb_space, make_sensor_factory
from envfactory.simulators.doom.buttons import make_action_mapping
from envfactory.simulators.doom.config import Config
from envfactory.simulators.doom.engine import Engine
from envfactory.simulators.doom.private import read_final_state
from envfactory.simulators.doom.textures import TextureSet
from envfactory.simulators.doom.wad import EditableWad
from envfactory.single_env.sensor_env import SensorEnv

TICS_PER_SECOND = 35
DEPTH_STEP = 7.2
"""The number of map units per level of the engine's 8-bit depth buffer."""
IMAGE_SENSORS = ("rgb", "depth", "segmentation", "map")


@dataclass
class EnvSettings:
    """The settings of one env."""

    config: Config
    sensors: set[str]
    """The names of all sensors that may be read."""
    use_scenario_timeout: bool
    """Whether the scenario's time limit applies."""
    tics_per_step: int
    video_enabled: bool
    textures: TextureSet | None
    """The set from which each episode's textures are sampled, or None to keep the map's."""
    max_buttons_pressed: int | None
    in_main_process: bool
    """Whether the env runs in the main process, as opposed to a worker process."""


class DoomEnv(SensorEnv):
    """Runs a scenario in one engine process."""

    dt = 1 / TICS_PER_SECOND
    default_obs: str | list[str] = "rgb"
    read_only_attributes = ("game", "dt")
    no_saved_states_message = (
        "Doom cannot save states: an episode that is loaded from a save file diverges from the original. For "
        "first-person tasks with saved states, use Indoor_PointNav, Indoor_FindObject or Indoor_Explore."
    )

    def __init__(self, settings: EnvSettings) -> None:
        self._settings = settings
        self._is_capturing_video = False
        self._wad = self.make_wad()
        rendered_sensors = settings.sensors | ({"map"} if settings.video_enabled else set())
        self._engine = Engine(settings.config, rendered_sensors, self._wad, settings.in_main_process)
        game = self._engine.game
        self.game = game
        timeout = settings.config.make_game().get_episode_timeout() if settings.use_scenario_timeout else 0
        self.tic_limit: Any = timeout or math.inf
        self._variables = game.get_available_game_variables()
        self.action_space, self.convert_action = make_action_mapping(
            game.get_available_buttons(), settings.max_buttons_pressed
        )
        self.declare_sensors(self.make_sensors(), self.default_obs)

    @property
    def step_limit(self) -> float:
        return self.tic_limit

    def make_wad(self) -> EditableWad | None:
        """Return an editable WAD if the map changes between episodes, else None."""
        return self._settings.config.load_editable_wad() if self._settings.textures else None

    def make_sensors(self) -> dict[str, SensorFactory]:
        size = self.game.get_screen_height(), self.game.get_screen_width()
        # The engine caps the depth of walls and objects according to the screen's height. Apply that cap to floors too.
        levels = np.minimum(np.arange(256), 255 * size[0] // 480)
        self._depth_table = ((levels + 1) * DEPTH_STEP).astype(np.float32)
        sensors = {
            "rgb": make_sensor_factory(make_rgb_space(*size), self.render),
            "depth": make_sensor_factory(
                spaces.Box(0, self._depth_table[-1], (*size, 1), np.float32), self._read_depth
            ),
            "segmentation": make_sensor_factory(
                spaces.Box(0, 2**31 - 1, (*size, 1), np.int32), self._read_segmentation
            ),
            "map": make_sensor_factory(make_rgb_space(*size), lambda: self._game_state.automap_buffer),
        }
        if self._variables:
            space = spaces.Box(-np.inf, np.inf, (len(self._variables),), np.float32)
            sensors["state"] = make_sensor_factory(space, lambda: np.array(self.read_variables(), np.float32))
        return sensors

    def make_map_text(self) -> str | None:
        """Return the UDMF text of the next episode's map, before texture randomization."""
        return self._wad.text if self._wad else None

    def begin_episode(self, seed: int | None) -> dict[str, Any]:
        episode_seed = int(self.np_random.integers(2**31))
        text = self.make_map_text()
        textures = self._settings.textures
        if text and textures:
            # A separate random generator keeps layouts and monsters independent of the texture set.
            text = textures.randomize_map(text, np.random.default_rng(episode_seed))
        if self._settings.video_enabled:  # Video capture is requested only after the first frame is rendered.
            self._engine.set_automap_enabled(True)
            self._is_capturing_video = False
        self._engine.start_episode(episode_seed, text)
        self._game_state: Any = self.game.get_state()
        if self._game_state is None:
            raise RuntimeError("The episode ended before its first step. Lower episode_start_time in the .cfg file.")
        self.tics = 0
        return {}

    def step_without_observation(self, action: Any) -> tuple[float, bool, bool, dict[str, Any]]:
        return self.repeat_action(action, self._settings.tics_per_step)

    def repeat_action(self, action: Any, tics: int) -> tuple[float, bool, bool, dict[str, Any]]:
        """Repeat `action` for `tics` tics, or until the episode ends. Only the last tic is rendered."""
        if self._settings.video_enabled:
            self._engine.set_automap_enabled(self._is_capturing_video or "map" in self._settings.sensors)
        tics = min(tics, self.tic_limit - self.tics)
        reward = self._engine.press_buttons(self.convert_action(action), tics)
        self.tics += tics
        state = self.game.get_state()
        truncated = self.tics >= self.tic_limit
        if state is not None:
            self._game_state = state
            return reward, False, truncated, {}
        # An exit unloads the map before it is rendered, so the previous state is kept in that case.
        self._game_state = read_final_state(self.game) or self._game_state
        if self.game.is_episode_timeout_reached() and not self.game.is_player_dead():  # `timelimit` in game_args
            return reward, False, True, {}
        return reward, True, truncated and self._has_ended_on_last_tic(), {}

    def _has_ended_on_last_tic(self) -> bool:
        return self.game.get_episode_time() >= self.game.get_episode_start_time() + self.tic_limit

    def read_variables(self) -> list[float]:
        """Return the game variables. Unlike the images, they are up to date after the map's exit."""
        return list(map(self.game.get_game_variable, self._variables))

    def _read_depth(self) -> np.ndarray:
        return cv2.LUT(self._game_state.depth_buffer, self._depth_table)[..., None]

    def _read_segmentation(self) -> np.ndarray:
        """Return each pixel's object ID, which is constant within an episode, unlike the engine's labels."""
        object_ids = np.zeros(256, np.int32)
        for label in self._game_state.labels:
            object_ids[label.value] = label.object_id + 1
        return cv2.LUT(self._game_state.labels_buffer, object_ids)[..., None]

    def render(self) -> Any:
        return self._game_state.screen_buffer

    def make_camera(self) -> Camera:
        self._is_capturing_video = True
        return Camera(self._render_with_automap if self._settings.video_enabled else self.render)

    def _render_with_automap(self) -> np.ndarray:
        return np.hstack([self.render(), self._game_state.automap_buffer])

    def close(self) -> None:
        self._engine.close()
