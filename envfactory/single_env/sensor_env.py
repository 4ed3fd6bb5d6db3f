"""The base classes of envs and wrappers that have sensors and a video camera."""

import math
from collections.abc import Collection, Mapping
from typing import Any

import gymnasium

from envfactory.config.sensors import SensorSpec, get_canonical_name
from envfactory.core.agents import AgentLayout
from envfactory.core.batch import Camera
from envfactory.core.errors import NoSavedStates
from envfactory.core.sensors import Sensor, SensorFactory
from envfactory.single_env.frame_sensor import FrameSensorFactory
from envfactory.utils.trees import tree_to_space


class SensorEnv(gymnasium.Env):
    """A Gymnasium env that steps and observes separately, so that only requested observations are computed.

    A subclass sets `action_space`, calls `declare_sensors`, and defines `begin_episode`, `step_without_observation`
    and `render`. For example, this declares one sensor, which is also the default observation:

        self.declare_sensors({"state": make_sensor_factory(space, self.read_state)}, default="state")
    """

    metadata: dict[str, Any] = {"render_modes": ["rgb_array"]}  # noqa: RUF012
    render_mode = "rgb_array"
    dt: float = 1 / 30
    """The simulated seconds of one step."""
    agent_layout: AgentLayout | None = None
    """The agents of a multi-agent env, whose reward is then a sequence with a number for each."""
    read_only_attributes: Collection[str] = ()
    """Attributes that `set_attr` rejects, because the env reads them only at construction."""
    unsaved_attributes: tuple[str, ...] = ("sensors", "observe")
    """Attributes that saved states omit. All others are saved."""
    no_saved_states_message = "This simulator cannot save states. Gym_, dm_ and Indoor_ IDs can."

    def declare_sensors(self, sensors: Mapping[str, SensorFactory], default: str | list[str] | Sensor) -> None:
        """Set the sensors, `observation_space` and `observe`.

        Args:
            sensors: The factory of each sensor, by name.
            default: The default observation: a sensor's name, a list of names for a Dict, or a separate `Sensor`.
        """
        self.sensors = sensors
        if isinstance(default, list):
            entries = {name: sensors[get_canonical_name(name)](SensorSpec()) for name in default}
            space = tree_to_space({name: sensor.space for name, sensor in entries.items()})
            default = Sensor(space, lambda: {name: sensor.read() for name, sensor in entries.items()})
        elif isinstance(default, str):
            default = sensors[default](SensorSpec())
        self.observation_space = default.space
        self.observe = default.read

    def begin_episode(self, seed: int | None) -> dict[str, Any]:
        """Start an episode and return its info. `np_random` has already been seeded."""
        raise NotImplementedError

    def step_without_observation(self, action: Any) -> tuple[float, bool, bool, dict[str, Any]]:
        """Apply `action`, and return the reward, terminated, truncated and the info."""
        raise NotImplementedError

    def make_camera(self) -> Camera:
        """Return a camera for the episode that has just started."""
        return Camera(self.render)

    @property
    def step_limit(self) -> float:
        """The number of steps, before action repeat, after which the env truncates an episode."""
        return math.inf

    def get_saved_state(self) -> Any:
        """Return the state that is not held in attributes. An env that supports states overrides this method."""
        raise NoSavedStates(self.no_saved_states_message)

    def set_saved_state(self, state: Any) -> None:
        """Load a result of `get_saved_state`. It is called after the attributes have been restored."""

    def reset_without_observation(
        self, *, seed: int | None = None, options: dict[str, Any] | None = None
    ) -> tuple[None, dict[str, Any]]:
        """Reset the env, and return None and the info."""
        super().reset(seed=seed)
        return None, self.begin_episode(seed)

    def reset(self, *, seed: int | None = None, options: dict[str, Any] | None = None) -> tuple[Any, dict[str, Any]]:
        _, info = self.reset_without_observation(seed=seed)
        return self.observe(), info

    def step(self, action: Any) -> tuple[Any, float, bool, bool, dict[str, Any]]:
        outcome = self.step_without_observation(action)
        return self.observe(), *outcome


class SensorWrapper(gymnasium.Wrapper):
    """The base class of wrappers that add sensors and a cheaper video camera to another library's env."""

    def __init__(self, env: gymnasium.Env) -> None:
        super().__init__(env)
        self.step = env.step  # type: ignore[method-assign]  # This saves one call per step.
        self.sensors = get_sensor_factories(env)

    def make_camera(self) -> Camera:
        """Return a camera for the episode that has just started."""
        raise NotImplementedError


def get_sensor_factories(env: gymnasium.Env) -> dict[str, SensorFactory]:
    """Return the sensors that `env` declares or, for any other env that can render, `rgb`."""
    if isinstance(env, SensorEnv | SensorWrapper):
        return dict(env.sensors)
    can_render = env.render_mode == "rgb_array" or "rgb_array" in env.metadata.get("render_modes", ())
    return {"rgb": FrameSensorFactory(env)} if can_render else {}
