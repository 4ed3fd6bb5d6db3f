"""The public base class of batched MuJoCo tasks. It contains no physics engine, and does not import MuJoCo."""

from collections.abc import Mapping
from typing import Any

from gymnasium import Space

from envfactory.tasks.array_namespace import NUMPY_NAMESPACE


class MujocoTask:
    """A task on a MuJoCo model, written as array expressions over many envs. Pass the subclass to `vectorized`.

    A subclass names its model, and defines `compute_observation` and `compute_reward`. In every method, `data` has the
    fields and named accessors of `MjData`, with a leading axis over the envs concerned. One instance serves many envs,
    so per-env values belong in `state_fields`, and not in attributes. See docs/tasks.md.

    Any further public class attribute is a setting, which `env_specific_kwargs` may replace.

    Args:
        model: The compiled `mujoco.MjModel`.
        settings: The values that replace class attributes.
        xp: The array namespace of the physics engine.

    Attributes:
        xml_file: The path of the MJCF file. A relative path is looked up next to the file that defines the class, and
            then in the working directory.
        xml_string: The MJCF text, as an alternative to `xml_file`.
        frame_skip: The number of `mj_step` calls per step.
        max_episode_steps: The step count at which an episode is truncated, or None for no limit.
        state_fields: The per-env shape of each float array of the task's own, which is then a field of `data`.
        observation_space: The space of one env's observation. None infers it from `compute_observation`.
        action_space: The space of one env's action. None derives it from the actuators' `ctrlrange`.
        model: The compiled model, with its default values.
        xp: The namespace of array API functions, such as `xp.concat`.

    Example:
        >>> import envfactory
        >>> class Slide(envfactory.MujocoTask):
        ...     xml_string = '''
        ...     <mujoco>
        ...       <worldbody><body name="cart"><joint name="x" type="slide" axis="1 0 0"/><geom size=".1"/></body>
        ...       </worldbody>
        ...       <actuator><motor joint="x" ctrlrange="-1 1"/></actuator>
        ...     </mujoco>'''
        ...     target = 0.5
        ...
        ...     def compute_observation(self, data):
        ...         return self.xp.concat([data.qpos, data.qvel], axis=1)
        ...
        ...     def compute_reward(self, data, action):
        ...         return -self.xp.abs(data.body("cart").xpos[:, 0] - self.target)
        >>> with envfactory.vectorized(Slide, num_envs=4) as envs:
        ...     envs.reset()[0].shape
        (4, 2)
    """

    xml_file: Any = None
    xml_string: str | None = None
    frame_skip: int = 1
    max_episode_steps: int | None = 1000
    state_fields: Mapping[str, tuple[int, ...]] = {}
    observation_space: Space | None = None
    action_space: Space | None = None

    def __init__(self, model: Any, settings: Mapping[str, Any] | None = None, xp: Any = NUMPY_NAMESPACE) -> None:
        self.model = model
        self.xp = xp
        for name, value in (settings or {}).items():
            setattr(self, name, value)

    @property
    def dt(self) -> float:
        """The simulated seconds per step."""
        return self.model.opt.timestep * self.frame_skip

    def reset_state(self, data: Any, rng: Any) -> None:
        """Write the initial state of an episode. By default it is the model's reference pose, at rest.

        Args:
            data: The envs that start an episode, as after `mj_resetData`. `state_fields` are zero.
            rng: Its methods `uniform`, `normal` and `integers` make one draw of `shape` per env.
        """

    def apply_action(self, data: Any, action: Any) -> None:
        """Write the controls or forces of a step. By default `action` becomes `data.ctrl`.

        Args:
            data: The envs before the step.
            action: One action per env.
        """
        data.ctrl[:] = action

    def compute_observation(self, data: Any) -> Any:
        """Return an array, or a dict of arrays, with one row per env."""
        raise NotImplementedError

    def compute_reward(self, data: Any, action: Any) -> Any:
        """Return one reward per env, for the step that applied `action` and led to `data`."""
        raise NotImplementedError

    def compute_termination(self, data: Any) -> Any:
        """Return one boolean per env: whether its episode has reached a terminal state. By default none has."""
        return self.xp.zeros_like(data.time, dtype=self.xp.bool)

    def compute_info(self, data: Any) -> dict[str, Any]:
        """Return the info of a step or a reset: a dict of arrays with one row per env. By default it is empty."""
        return {}
