"""The argument of `reward_fn` and `termination_fn`."""

import copy
import functools
from typing import Any

import numpy as np

from envfactory.core.batch import Step
from envfactory.core.batch_features import BatchFeatures
from envfactory.tasks.array_namespace import NUMPY_NAMESPACE
from envfactory.tasks.data_view import DataView, FieldSource
from envfactory.utils import infos, tensors, trees
from envfactory.utils.infos import InfoBlock
from envfactory.utils.trees import Tree

_NO_DATA_MESSAGE = (
    "step.data needs MuJoCo envs that have a `data` attribute, as Gym_ and dm_ IDs and MujocoTask classes do. Use "
    "step.next_obs or step.info with this simulator."
)


class StepFields(FieldSource):
    """Reads the `MjData` fields of any batch, as read-only copies."""

    def __init__(self, features: BatchFeatures) -> None:
        super().__init__(lambda: self._model)
        self._features = features

    def check_available(self) -> None:
        """Raise AttributeError unless the batch has MuJoCo's data."""
        if not self._has_data:
            raise AttributeError(_NO_DATA_MESSAGE)

    @functools.cached_property
    def _has_data(self) -> bool:
        try:
            self._features.read_field(np.zeros(1, np.intp), "data.qpos")
        except (AttributeError, TypeError, ValueError):
            return False
        return True

    @functools.cached_property
    def _model(self) -> Any:
        # A batched task returns a proxy, which would unbatch its env if MuJoCo got it. A copy is no proxy.
        model = copy.deepcopy(self._features.call(0, "model", None))
        model = getattr(model, "ptr", model)  # dm_control wraps the model.
        if not hasattr(model, "body"):
            raise TypeError(
                "Named accessors such as step.data.body(name) need the env's mujoco.MjModel, which python= leaves in "
                "the other interpreter. Index the fields instead, as in step.data.xpos[:, 1]."
            )
        return model

    def compute_field(self, name: str, rows: Any) -> np.ndarray:
        values = self._features.read_field(rows, f"data.{name}")
        if type(values) is np.ndarray:
            values.flags.writeable = False
        return values


class StepView:
    """One agent step of some envs, as the simulator saw it. Every array has one row per env.

    An attribute is copied at its first read, so a function pays only for what it uses, and cannot change the results
    by writing to it. The object is valid only during the call.
    """

    def __init__(
        self, rows: np.ndarray, positions: slice, obs: Tree, actions: Tree, step: Step, fields: StepFields
    ) -> None:
        self._rows = rows
        self._positions = positions
        self._obs = obs
        self._actions = actions
        self._step = step
        self._fields = fields

    @property
    def xp(self) -> Any:
        """The array API functions for this step's arrays, which are tensors with `engine="warp"`."""
        return tensors.get_namespace() if tensors.is_tensor(self._step.reward) else NUMPY_NAMESPACE

    @functools.cached_property
    def obs(self) -> Tree:
        """The default observation before the step, without sensors, preprocessing, stacking or normalization."""
        return trees.copy_rows(self._obs, self._positions)

    @functools.cached_property
    def action(self) -> Tree:
        """The action that the simulator applied, after `action_fn` and `action_delay`."""
        return trees.copy_rows(self._actions, self._positions)

    @functools.cached_property
    def next_obs(self) -> Tree:
        """The default observation after the step. At the end of an episode it is the final one."""
        return trees.copy_rows(self._step.obs, self._positions)

    @functools.cached_property
    def reward(self) -> np.ndarray:
        """The reward that the agent would get without `reward_fn`, before normalization."""
        return trees.copy_rows(self._step.reward, self._positions)

    @functools.cached_property
    def terminated(self) -> np.ndarray:
        """Whether the step is terminal. In `reward_fn`, this includes the result of `termination_fn`."""
        return trees.copy_rows(self._step.terminated, self._positions)

    @functools.cached_property
    def truncated(self) -> np.ndarray:
        """Whether the step reached the time limit."""
        return trees.copy_rows(self._step.truncated, self._positions)

    @functools.cached_property
    def info(self) -> dict[str, Any]:
        """The step's info as arrays by key, with a mask under `_key`, as in a vector env's info."""
        info = self._step.info
        info = trees.copy_rows(info, self._positions) if isinstance(info, dict) else info[self._positions]
        row_count = len(self._rows[self._positions])
        return infos.build_vector_info([InfoBlock(slice(0, row_count), info)], row_count)

    @functools.cached_property
    def data(self) -> DataView:
        """On MuJoCo, the read-only fields and named accessors of `MjData` after the step."""
        self._fields.check_available()
        return DataView(self._fields, self._rows[self._positions])
