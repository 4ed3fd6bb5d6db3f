"""The base class of the tasks that reimplement another library's MuJoCo envs."""

import inspect

from envfactory.tasks import physics
from envfactory.tasks.mujoco_task import MujocoTask

TASK_MODEL_FIELDS = (
    *("body_mass", "body_pos", "dof_damping", "geom_pos", "geom_size", "jnt_pos", "jnt_range"),
    *("site_pos", "site_rgba", "site_size"),
)
"""The fields of `data.model`."""


class BuiltinTask(MujocoTask):
    """A `MujocoTask` that its library's runner executes, with the library's settings and random generator.

    A subclass annotates each setting that it needs, and gets the library's value as an attribute. It reads the model
    fields that can differ between envs from `data.model`.

    Attributes:
        derived_fields: The fields of `data` that the task reads, besides the state. Saved states depend on the order.
        reset_stage: The last stage of `mj_forward` that the task needs after a reset.
    """

    derived_fields: tuple[str, ...] = ()
    reset_stage = physics.NONE

    @classmethod
    def get_setting_names(cls) -> set[str]:
        """Return the names that this class or a base annotates, without those that `BuiltinTask` defines."""
        annotated_names = {name for base in cls.__mro__ for name in inspect.get_annotations(base)}
        return {name for name in annotated_names if not hasattr(BuiltinTask, name)}
