"""The base class of the Python envs that present a PettingZoo env with an agent axis."""

import math
from collections.abc import Mapping
from typing import Any

import numpy as np
from gymnasium import Space, spaces

from envfactory.core.agents import ACTION_MASK_KEY, AgentLayout
from envfactory.core.errors import OptionError
from envfactory.core.sensors import Sensor, SensorFactory, make_sensor_factory
from envfactory.single_env.frame_sensor import FrameSensorFactory
from envfactory.single_env.sensor_env import SensorEnv


class PettingZooEnv(SensorEnv):
    """Forwards attributes, rendering and the global state to a PettingZoo env. A subclass resets and steps it.

    Args:
        env: The PettingZoo env.
        step_limit: The number of steps or cycles that replaces the env's `max_cycles`, or None to keep that.

    Attributes:
        env: The PettingZoo env, with its wrappers.
    """

    agent_layout: AgentLayout
    saved_in_place = ("env",)  # The pickle of a built-in env has only the arguments of its constructor.
    unsaved_attributes: tuple[str, ...] = (*SensorEnv.unsaved_attributes, "agent_layout", "_agent_indices")

    def __init__(self, env: Any, step_limit: int | None) -> None:
        if not getattr(env, "possible_agents", None):
            raise OptionError(
                f"{env} must list its agents in possible_agents, which fixes the length of the agent axis."
            )
        self.env = env
        self._agent_indices = {agent: index for index, agent in enumerate(env.possible_agents)}
        self.dt = 1 / (getattr(env, "metadata", {}).get("render_fps") or 30)
        limit_owner = self._find_limit_owner()
        if step_limit and limit_owner is not None:
            limit_owner.max_cycles = step_limit

    def _declare_sensors(self, observation_space: Space, sensors: dict[str, SensorFactory]) -> None:
        """Declare the default observation, `sensors`, and the sensors that the PettingZoo env supports."""
        if hasattr(self.env, "state_space"):
            sensors["state"] = make_sensor_factory(self.env.state_space, self.env.state)
        if "rgb_array" in getattr(self.env, "metadata", {}).get("render_modes", ()):
            sensors["rgb"] = FrameSensorFactory(self)
        self.declare_sensors(sensors, Sensor(observation_space, self._get_observation))

    def _get_observation(self) -> Any:
        raise NotImplementedError

    def reset(self, *, seed: int | None = None, options: dict[str, Any] | None = None) -> tuple[Any, dict[str, Any]]:
        _, info = self.reset_without_observation(seed=seed, options=options)
        return self.observe(), info

    def _find_limit_owner(self) -> Any:
        """Return the object with the attribute `max_cycles`, or None. Several built-in envs delegate to an `env`."""
        base_env = self.env.unwrapped
        candidates = (base_env, getattr(base_env, "env", None))
        return next((candidate for candidate in candidates if hasattr(candidate, "max_cycles")), None)

    @property
    def step_limit(self) -> float:
        max_cycles = getattr(self._find_limit_owner(), "max_cycles", None) or math.inf
        return max_cycles * len(self._agent_indices) if self.agent_layout.is_turn_based else max_cycles

    def render(self) -> Any:
        # `evaluate` may record an env that was built without a render mode. Most envs read it only in `render`.
        base_env = self.env.unwrapped
        owners: list[Any] = [base_env, getattr(base_env, "env", None)]
        owners = [owner for owner in owners if getattr(owner, "render_mode", "") is None]
        for owner in owners:
            owner.render_mode = "rgb_array"
        try:
            return self.env.render()
        finally:
            for owner in owners:
                owner.render_mode = None

    def has_wrapper_attr(self, name: str) -> bool:
        return hasattr(self._find_attribute_owner(name), name)

    def get_wrapper_attr(self, name: str) -> Any:
        return getattr(self._find_attribute_owner(name), name)

    def set_wrapper_attr(self, name: str, value: Any, *, force: bool = True) -> bool:
        owner = self.env.unwrapped if hasattr(self.env.unwrapped, name) else self._find_attribute_owner(name)
        if not (force or hasattr(owner, name)):
            return False
        setattr(owner, name, value)
        return True

    def _find_attribute_owner(self, name: str) -> Any:
        return self.env if hasattr(self.env, name) else self.env.unwrapped

    def get_saved_state(self) -> None:
        """The attributes of this object and of the PettingZoo env hold the whole state."""

    def close(self) -> None:
        base_env = self.env.unwrapped
        if any(cls.__module__.startswith("mpe2.") for cls in type(base_env).__mro__):
            base_env.screen = None  # Else it calls `pygame.quit`, which invalidates the fonts of all other envs.
        self.env.close()

    def __str__(self) -> str:
        return str(self.env)


def read_action_mask(observation: Any, info: Any) -> np.ndarray | None:
    """Return an agent's mask from either of PettingZoo's two conventions, or None if it has no legal action in one."""
    for source in (observation, info):
        if isinstance(source, dict) and source.get(ACTION_MASK_KEY) is not None:
            mask = np.array(source[ACTION_MASK_KEY], bool)
            return mask if 1 in mask.tobytes() else None
    return None


def has_mask_entry(observation_space: Space) -> bool:
    """Return whether one agent's observation has the entry "action_mask"."""
    return isinstance(observation_space, spaces.Dict) and ACTION_MASK_KEY in observation_space.spaces


def select_agent_infos(infos: Mapping[Any, Any]) -> dict[Any, Any]:
    """Return the entries of PettingZoo's `infos`, apart from the empty dicts of agents."""
    return {key: info for key, info in infos.items() if type(info) is not dict or info}
