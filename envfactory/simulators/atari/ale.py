"""Gymnasium's Atari games, with the same preprocessing as envpool."""

import dataclasses
import math
import re
from collections.abc import Callable, Mapping, Sequence
from typing import Any, Self, cast

import gymnasium
import numpy as np
from gymnasium.envs.registration import EnvSpec

from envfactory.config.options import Options
from envfactory.core.batch import Batch
from envfactory.core.errors import OptionError, require_module
from envfactory.core.sensors import Sensor, make_rgb_space, make_sensor_factory
from envfactory.core.traits import Traits
from envfactory.simulator import Simulator
from envfactory.simulators.atari import rules as atari_rules
from envfactory.simulators.atari.action_history import ActionHistory
from envfactory.simulators.atari.ale_batch import AleBatch
from envfactory.single_env.sensor_env import SensorEnv
from envfactory.utils.containers import is_sequence

ale_py = require_module("ale_py", "atari")
cv2 = require_module("cv2", "atari")

NOOP = ale_py.Action.NOOP.value
FIRE = ale_py.Action.FIRE.value
DEFAULT_FRAME_LIMIT = 108_000
ALE_DEFAULTS = {"frameskip": 4, "repeat_action_probability": 0.25}
"""ale-py's values for the kwargs that a spec omits."""


class AleAtari(Simulator):
    """The simulator for Gymnasium's Atari IDs, which runs one ale-py emulator per env."""

    name = "Gym"

    def __init__(self, spec: EnvSpec, options: Options) -> None:
        self._spec = spec
        _reject_unsupported_spec(spec)
        super().__init__(spec.id, options)
        atari_rules.check_settings(self.kwargs)

    def resolve_scenario(self, scenario: str) -> str:
        return scenario

    def get_default_settings(self) -> dict[str, Any]:
        registered = ALE_DEFAULTS | self._spec.kwargs
        defaults = {name: registered.get(name, default) for name, default in atari_rules.DEFAULTS.items()}
        if not _is_builtin_spec(self._spec):
            defaults["frame_skip"] = registered["frameskip"]
        return defaults

    def resolve_settings(self, overrides: dict[str, Any]) -> dict[str, Any]:
        atari_rules.reject_stack_num(overrides)
        settings = super().resolve_settings(overrides)
        if "frame_skip" not in overrides and is_sequence(settings["frame_skip"]):
            raise OptionError(
                f"{self._spec.id} is registered with a random frameskip, which DeepMind's preprocessing would ignore. "
                "Set frame_skip in env_specific_kwargs, or pass a function that creates the env."
            )
        return settings

    def traits(self) -> Traits:
        return Traits(
            supports_reset_options=False,
            spec=self._spec,
            sensor_names=("rgb", "ram"),
            frame_stack=4,
            safe_in_caller=True,
            memory_per_env=2_000_000,
        )

    def clips_rewards(self, rank: int) -> bool:
        return atari_rules.is_enabled(self, "reward_clip", rank)

    def make_env(self, rank: int) -> "AtariGame":
        settings = self.kwargs | {"episodic_life": atari_rules.is_enabled(self, "episodic_life", rank)}
        default_frame_skip = self.get_default_settings()["frame_skip"]
        if self.options.max_episode_steps:
            max_steps = math.inf
        elif isinstance(default_frame_skip, int):
            max_steps = DEFAULT_FRAME_LIMIT / default_frame_skip
        else:
            max_steps = atari_rules.MAX_STEPS
        return AtariGame(self._spec, settings, max_steps)

    def make_single_envs(
        self, get_simulator: Callable[[int], Self], ranks: range, seeds: Sequence[int], threads: int
    ) -> Batch:
        return AleBatch(lambda rank: get_simulator(rank).make_env(rank), ranks, seeds, self.options)


class TallScreenAtari(AleAtari):
    """Replaces an envpool simulator for a ROM whose screen envpool would crop."""

    def __init__(self, pool_simulator: Simulator, rom: str, defaults: Mapping[str, Any]) -> None:
        self.name = pool_simulator.name
        self._defaults = {**atari_rules.DEFAULTS, **defaults}
        self._frame_stack = pool_simulator.kwargs.get("stack_num", 4)
        super().__init__(
            EnvSpec(pool_simulator.scenario, "ale_py.env:AtariEnv", kwargs={"game": rom}), pool_simulator.options
        )
        self.namespace = pool_simulator.namespace

    def get_default_settings(self) -> dict[str, Any]:
        return self._defaults

    def resolve_settings(self, overrides: dict[str, Any]) -> dict[str, Any]:
        return super().resolve_settings(
            {name: value for name, value in overrides.items() if name not in ("task", "stack_num")}
        )

    def traits(self) -> Traits:
        route = "one env per rank, on ale-py, since envpool crops this game's screen"
        return dataclasses.replace(super().traits(), spec=None, route=route, frame_stack=self._frame_stack)


def _is_builtin_spec(spec: EnvSpec) -> bool:
    """Return whether ale-py registered `spec`, in which case the preprocessing's frame skip replaces the spec's."""
    game = str(spec.kwargs.get("game")).title().replace("_", "")
    frame_skips = {rf"{game}NoFrameskip-v[04]": 1, rf"{game}-v[04]": (2, 5), rf"ALE/{game}-v5": 4}
    return any(
        re.fullmatch(id_pattern, spec.id) and spec.kwargs.get("frameskip") == frame_skip
        for id_pattern, frame_skip in frame_skips.items()
    )


def _reject_unsupported_spec(spec: EnvSpec) -> None:
    """Raise if `spec` has a feature that would be ignored, since `AtariGame` steps the emulator directly."""
    frame_limit = spec.kwargs.get("max_num_frames_per_episode")
    features = {
        "additional_wrappers": spec.additional_wrappers,
        "max_episode_steps": spec.max_episode_steps,
        "max_num_frames_per_episode": frame_limit not in (None, DEFAULT_FRAME_LIMIT),
        "obs_type": spec.kwargs.get("obs_type") == "ram",
        "continuous": spec.kwargs.get("continuous"),
        "sound_obs": spec.kwargs.get("sound_obs"),
    }
    names = [name for name, value in features.items() if value]
    if names:
        raise OptionError(
            f"{spec.id} is registered with {', '.join(names)}, which DeepMind's preprocessing would ignore. "
            "Use the game's built-in ID with envfactory's options, or pass a function that creates the env."
        )


class AtariGame(SensorEnv):
    """One ale-py emulator with no-op starts, frame skipping, max pooling, resizing and episodic lives."""

    life_lost = False
    """Whether the last step lost a life other than the last one."""
    continue_episode = False
    """Set before a reset that follows a lost life. `begin_episode` clears it if it has to reset the emulator."""
    resume_reward = 0.0
    """The reward of the no-op and FIRE frames after a lost life."""
    pending_reset_reward = 0.0
    """The reward of the no-op and FIRE frames after an emulator reset. `AleBatch` logs it with the next step."""
    read_only_attributes = ("ale", "dt")
    unsaved_attributes = (
        *SensorEnv.unsaved_attributes,
        "ale",
        "get_action_meanings",
        "_ale_env",
        "_read_screen",
        "_action_history",
        "_restored_screen",
        "_episodic_life",  # Like reward clipping, this depends on the env's split and not on the episode.
    )

    def __init__(self, spec: EnvSpec, settings: dict[str, Any], max_steps: float) -> None:
        ale_py.ALEInterface.setLoggerMode(ale_py.LoggerMode.Error)
        ale_kwargs = {
            name: settings[name] for name in ("repeat_action_probability", "full_action_space", "mode", "difficulty")
        }
        kwargs = spec.kwargs | ale_kwargs | {"frameskip": 1, "max_num_frames_per_episode": None}
        self._ale_env = cast(Any, gymnasium.make(dataclasses.replace(spec, kwargs=kwargs)).unwrapped)
        self.ale = self._ale_env.ale
        self.action_space = self._ale_env.action_space
        self.get_action_meanings = self._ale_env.get_action_meanings
        self.dt = settings["frame_skip"] / atari_rules.FRAMES_PER_SECOND
        self._settings = settings
        self._max_steps = max_steps
        self._episodic_life = settings["episodic_life"]
        actions = self.ale.getLegalActionSet() if settings["full_action_space"] else self.ale.getMinimalActionSet()
        self._actions = [action.value for action in actions]
        self._fire_on_reset = settings["use_fire_reset"] and FIRE in self._actions
        self._action_history = ActionHistory(self.ale, spec.kwargs["game"])
        self._restored_screen: np.ndarray | None = None
        """The screen of a state that was just loaded. The emulator's screen is stale until its next frame."""
        self._read_screen = self.ale.getScreenGrayscale if settings["gray_scale"] else self.ale.getScreenRGB
        self._screens = [self._read_screen(), self._read_screen()]
        sensors = {
            "rgb": make_sensor_factory(make_rgb_space(*self.ale.getScreenDims()), self.render),
            "ram": make_sensor_factory(atari_rules.RAM_SPACE, self.ale.getRAM),
        }
        self.declare_sensors(sensors, Sensor(atari_rules.make_frame_space(settings), self._make_observation))

    @property
    def step_limit(self) -> float:
        return float(np.ceil(self._max_steps))

    def begin_episode(self, seed: int | None) -> dict[str, Any]:
        self.continue_episode = self.continue_episode and self.life_lost and seed is None
        if not self.continue_episode:
            if seed is not None:
                self._ale_env.seed_game(seed)
                self._ale_env.load_game()
            self._action_history.reset_game()
            self._step_count = 0
        reset_actions = self._sample_reset_actions()
        self._run_reset_actions(reset_actions)
        self.life_lost = False
        self._lives = self.ale.lives()
        if reset_actions or not self.continue_episode:
            self._restored_screen = None
            self._fill_screen_buffers()
        else:
            self._screens[1][:] = self._screens[0]
        return {"lives": self._lives}

    def _sample_reset_actions(self) -> list[int]:
        """Return the no-ops and the FIRE action that start an episode or a life."""
        noop_max = self._settings["noop_max"]
        fire_count = int(self._fire_on_reset)
        noop_count = self.np_random.integers(noop_max) + 1 - fire_count if noop_max else 0
        return [NOOP] * noop_count + [FIRE] * fire_count

    def _run_reset_actions(self, actions: list[int]) -> None:
        """Run `actions` and record their reward. If the episode ends meanwhile, the rest run in a new one."""
        self.resume_reward = 0.0
        self.pending_reset_reward = 0.0
        for action in actions:
            self._action_history.actions.append(action)
            if self.continue_episode:
                self.resume_reward += self.ale.act(action)
            else:
                self.pending_reset_reward += self.ale.act(action)
            if self.ale.game_over():
                self._action_history.reset_game()
                self._step_count = 0
                self.continue_episode = False
                self.pending_reset_reward = 0.0

    def step_without_observation(self, action: Any) -> tuple[float, bool, bool, dict[str, Any]]:
        ale = self.ale
        ale_action = self._actions[action]
        frame_skip = self._settings["frame_skip"]
        record_action = self._action_history.actions.append
        self._restored_screen = None
        reward = 0.0
        for frames_left in reversed(range(frame_skip)):
            record_action(ale_action)
            reward += ale.act(ale_action)
            episode_over = ale.game_over()
            if episode_over:
                break
            if frames_left < 2:
                self._read_screen(self._screens[frames_left])
        self._step_count += 1
        lives = ale.lives()
        self.life_lost = self._episodic_life and not episode_over and 0 < lives < self._lives
        self._lives = lives
        if episode_over or frame_skip == 1:
            self._fill_screen_buffers()
        return reward, episode_over or self.life_lost, self._step_count >= self._max_steps, {"lives": lives}

    def _fill_screen_buffers(self) -> None:
        for screen in self._screens:
            self._read_screen(screen)

    def _make_observation(self) -> np.ndarray:
        """Resize the pixelwise maximum of the last two frames, which removes sprite flicker."""
        size = self._settings["img_width"], self._settings["img_height"]
        return cv2.resize(np.maximum(*self._screens), size, interpolation=cv2.INTER_AREA)

    def render(self) -> Any:
        return self.ale.getScreenRGB() if self._restored_screen is None else self._restored_screen.copy()

    def get_saved_state(self) -> dict[str, Any]:
        return {
            "settings": self._get_fixed_settings(),
            "tape": self._action_history.get_state(),
            "screen": self.render(),
        }

    def check_saved_state(self, state: dict[str, Any]) -> None:
        self._action_history.check_state(state["tape"])
        if state["settings"] != self._get_fixed_settings():
            raise ValueError(f"it was saved with the settings {state['settings']}")

    def set_saved_state(self, state: dict[str, Any]) -> None:
        self._action_history.set_state(state["tape"])
        self._restored_screen = state["screen"]

    def _get_fixed_settings(self) -> dict[str, Any]:
        """Return the settings that the emulator and the spaces were built with."""
        names = ("repeat_action_probability", "full_action_space", "mode", "difficulty", "gray_scale")
        return {name: self._settings[name] for name in (*names, "img_height", "img_width")}
