"""Calls the methods of a task on all envs of a `WarpPhysics`, in the order that the task's library does.

Nothing here waits for the device, unless `waits_in_reset` says so. So graphs can capture these calls.
"""

import contextlib
from abc import ABC, abstractmethod
from collections.abc import Iterator
from typing import Any

import torch

from envfactory.simulators.custom_task import outputs
from envfactory.simulators.mujoco.builtin_task import TASK_MODEL_FIELDS
from envfactory.tasks import field_names
from envfactory.tasks.data_view import DataView, FieldSource
from envfactory.tasks.warp.physics import SMOOTH, State, WarpPhysics
from envfactory.tasks.warp.rng import DeviceRng
from envfactory.tasks.warp.task_arrays import TaskArray
from envfactory.utils import trees
from envfactory.utils.trees import Tree
from envfactory.utils.user_outputs import check_output

MAX_RESET_ATTEMPTS = 10_000
TaskStep = tuple[Any, Any, dict[str, Any]]
"""Rewards, `terminated`, and the info."""

# Checkpoints store these keys.
RNG_KEY = "rng"
STEP_COUNT_KEY = "steps"
DERIVED_PREFIX = "derived."
MODEL_PREFIX = "model."
_DATA_PREFIX = "data."


class Runner(ABC):
    """A task with its physics and its generators.

    Attributes:
        task: The instance that all envs use.
        derived_fields: A copy of each derived field that is read after the operation that computed it. MuJoCo Warp
            overwrites its own arrays for all envs, even if an operation concerns only some.
        waits_in_reset: Whether `reset` has a loop that runs on the host.
        follows_writes: Whether a write changes `derived_fields` at once. Otherwise the next step does.
    """

    waits_in_reset = False
    follows_writes = False

    def __init__(self, task: Any, physics: WarpPhysics) -> None:
        self.task = task
        self.physics = physics
        self.rng_states = torch.zeros_like(physics.state["time"], dtype=torch.int64)
        self.step_counts = torch.zeros_like(self.rng_states)
        self.derived_fields: State = {}

    @abstractmethod
    def _reset_state(self) -> None:
        """Sample the initial state, starting as after `mj_resetData`."""

    @abstractmethod
    def _step_task(self, actions: Tree) -> TaskStep:
        """Apply the actions, step the physics, and update `derived_fields`."""

    @abstractmethod
    def refresh_start(self) -> dict[str, Any]:
        """Update `derived_fields` for a state that no step has led to, and return the info of a reset."""

    @abstractmethod
    def compute_observation(self) -> Tree:
        """Return the default observations, in new tensors."""

    def reset(self) -> dict[str, Any]:
        self.physics.reset()
        self.step_counts.zero_()
        self._reset_state()
        return self.refresh_start()

    def step(self, actions: Tree) -> TaskStep:
        self.step_counts += 1
        return self._step_task(trees.map_leaves(lambda leaf: leaf.clone().as_subclass(TaskArray), actions))

    def add_derived_field(self, name: str) -> None:
        """Keep the field `name` from now on. Until the next step it is as after `mj_forward`."""
        self.derived_fields[name] = self.physics.compute_derived_field(name).clone()

    def update_derived_fields(self) -> None:
        """Make `derived_fields` as after `mj_forward`."""
        self.physics.compute_level(self.physics.find_level(self.derived_fields))
        for name, values in self.derived_fields.items():
            values.copy_(self.physics.read_derived_field(name))

    def _make_rng(self) -> DeviceRng:
        return DeviceRng(self.rng_states, self.task.xp)

    # The state.

    def get_state_tensors(self) -> State:
        """Return the live tensors that a reset or a step changes, each with one row per env."""
        tensors = {_DATA_PREFIX + name: values for name, values in self.physics.state.items() if values.numel()}
        tensors |= {DERIVED_PREFIX + name: values for name, values in self.derived_fields.items()}
        return tensors | {RNG_KEY: self.rng_states, STEP_COUNT_KEY: self.step_counts}

    def copy_state(self) -> State:
        return {key: values.clone() for key, values in self.get_state_tensors().items()}

    def load_state(self, state: State, mask: torch.Tensor | None = None) -> None:
        """Load a result of `copy_state` into the envs of `mask`, or into all."""
        tensors = self.get_state_tensors()
        for key, values in state.items():
            tensors[key].copy_(values if mask is None else select_rows(mask, values, tensors[key]))

    @contextlib.contextmanager
    def restrict_changes(self, mask: torch.Tensor | None) -> Iterator[None]:
        """Undo the block's changes to the envs outside `mask`. None stands for all envs."""
        previous_state = {} if mask is None else self.copy_state()
        yield
        if mask is not None:
            self.load_state(previous_state, ~mask)


def select_rows(mask: torch.Tensor, values: torch.Tensor, other_values: torch.Tensor) -> torch.Tensor:
    """Return the rows of `values` where `mask` is true, and those of `other_values` elsewhere."""
    return torch.where(mask.view(-1, *[1] * (values.ndim - 1)), values, other_values)


class CustomRunner(Runner):
    """Runs a user's task, whose derived fields are computed when it reads them, and checks each of its results."""

    follows_writes = True
    observation_space_tree: Tree = None
    """From `trees.space_to_tree`. While it is None, observations may have any shape."""

    def _call_method(self, name: str, *args: Any) -> Any:
        with self.physics.check_writes(may_write_state=name != "compute_observation"):
            try:
                return getattr(self.task, name)(DataView(self.physics), *args)
            except (TypeError, AttributeError, RuntimeError) as error:
                error.add_note("With engine='warp', data holds PyTorch tensors. Use operators, indexing and self.xp.")
                raise

    def _get_label(self, method_name: str) -> str:
        return f"{type(self.task).__name__}.{method_name}"

    def _reset_state(self) -> None:
        self._call_method("reset_state", self._make_rng())

    def _step_task(self, actions: Tree) -> TaskStep:
        self._call_method("apply_action", actions)
        self.physics.step(self.task.frame_skip)
        shape = (self.physics.world_count,)
        device = self.rng_states.device
        reward = self._call_method("compute_reward", actions)
        reward = check_output(reward, self._get_label("compute_reward"), shape, "float32", device)
        terminated = self._call_method("compute_termination")
        terminated = check_output(terminated, self._get_label("compute_termination"), shape, bool, device)
        return reward, terminated, self.refresh_start()

    def refresh_start(self) -> dict[str, Any]:
        info = self._call_method("compute_info")
        label = self._get_label("compute_info")
        info = outputs.check_info(info, label, self.physics.world_count, self.rng_states.device)
        self.update_derived_fields()
        return info

    def compute_observation(self) -> Tree:
        obs = self._call_method("compute_observation")
        label = self._get_label("compute_observation")
        row_count = self.physics.world_count
        if self.observation_space_tree is None:
            return outputs.check_arrays(obs, label, row_count, self.rng_states.device)
        return outputs.check_observation(obs, label, row_count, self.observation_space_tree, self.rng_states.device)


class _BuiltinRunner(Runner):
    """Runs a `BuiltinTask`, whose `data` has the fields in `derived_fields` and the attribute `model`."""

    def __init__(self, task: Any, physics: WarpPhysics) -> None:
        super().__init__(task, physics)
        for name in task.derived_fields:
            self.add_derived_field(name)
        self._fields = _BuiltinFields(physics, self.derived_fields)

    @property
    def _data(self) -> DataView:
        return DataView(self._fields)

    def _copy_derived_fields(self, names: Any) -> None:
        for name in names:
            self.derived_fields[name].copy_(self.physics.read_derived_field(name))


class GymnasiumRunner(_BuiltinRunner):
    """Runs an `EnvTask`. After a step, the derived fields are those of its last substep."""

    def _reset_state(self) -> None:
        self.task.reset_state(self._data, self._make_rng())

    def refresh_start(self) -> dict[str, Any]:
        names = self.derived_fields.keys() - field_names.POST_CONSTRAINT_FIELDS  # `mj_forward` leaves those at 0.
        self.physics.compute_level(self.physics.find_level(names))
        for values in self.derived_fields.values():
            values.zero_()
        self._copy_derived_fields(sorted(names))
        return self.task.compute_info(self._data)

    def _step_task(self, actions: Tree) -> TaskStep:
        data = self._data
        self.task.apply_action(data, actions)
        self.physics.step(self.task.frame_skip)
        self._copy_derived_fields(self.derived_fields)
        terminated = self.task.compute_termination(data)
        reward, step_info = self.task.compute_reward_and_info(data, actions, terminated)
        return reward, terminated, self.task.compute_info(data) | step_info

    def compute_observation(self) -> Tree:
        return self.task.compute_observation(self._data)


class SuiteRunner(_BuiltinRunner):
    """Runs a `SuiteTask`. After a step, the fields that `mj_step1` computes are current, and the others are not."""

    def __init__(self, task: Any, physics: WarpPhysics) -> None:
        for field in task.sampled_model_fields:
            physics.model_fields.expand(field)
        super().__init__(task, physics)
        self.waits_in_reset = task.rejects_contacts or task.settling_step_count > 0

    def get_state_tensors(self) -> State:
        per_world = self.physics.model_fields.per_world
        names = [name for name in TASK_MODEL_FIELDS if name in per_world]  # A reset may write these.
        return super().get_state_tensors() | {MODEL_PREFIX + name: per_world[name] for name in names}

    def _reset_state(self) -> None:
        self.task.reset_state(self._data, self._make_rng())
        if self.task.rejects_contacts:
            self._sample_poses_without_contacts()
        if self.task.settling_step_count:
            self.physics.step(self.task.settling_step_count)
            self.physics.state["time"].zero_()

    def _sample_poses_without_contacts(self) -> None:
        has_contacts = None
        for _ in range(MAX_RESET_ATTEMPTS):
            with self.restrict_changes(has_contacts):
                self.task.sample_pose(self._data, self._make_rng())
            has_contacts = self.physics.detect_contacts()
            if not has_contacts.any() or self.physics.has_contact_overflow():  # The reset is repeated after that.
                return
        raise RuntimeError(f"Found no initial state without contacts in {MAX_RESET_ATTEMPTS} attempts.")

    def refresh_start(self) -> dict[str, Any]:
        self.physics.compute_level(self.physics.find_level(self.derived_fields), has_actuation=False)
        self._copy_derived_fields(self.derived_fields)
        return {}

    def _step_task(self, actions: Tree) -> TaskStep:
        data = self._data
        self.task.apply_action(data, actions)
        self.physics.step(self.task.frame_skip)
        stages = field_names.DERIVED_FIELD_STAGES
        step1_names = [
            name for name in self.derived_fields if stages[name] < field_names.ACCELERATION or name == "sensordata"
        ]
        self._copy_derived_fields(name for name in self.derived_fields if name not in step1_names)
        self.physics.compute_level(min(self.physics.find_level(step1_names), SMOOTH))
        self._copy_derived_fields(step1_names)
        return self.task.compute_reward(data, data.ctrl), self.task.compute_termination(data), {}

    def compute_observation_entries(self) -> dict[str, Any]:
        return self.task.compute_observation(self._data)

    def compute_observation(self) -> Tree:
        return torch.cat(list(self.compute_observation_entries().values()), 1)


class _BuiltinFields(FieldSource):
    def __init__(self, physics: WarpPhysics, derived_fields: State) -> None:
        super().__init__(lambda: physics.model)
        self._physics = physics
        self._derived_fields = derived_fields
        self.model = _ModelView(physics)

    def get_live_field(self, name: str) -> Any:
        if name == "model":
            return self.model
        if name in self._derived_fields:
            return self._derived_fields[name].as_subclass(TaskArray)
        return self._physics.get_live_field(name)


class _ModelView:
    """The fields of `MjModel`, with a leading env axis. Its length is 1 for a field that all envs share.

    A reset writes only constants to such a field, which the model has already, so it gets a copy.
    """

    def __init__(self, physics: WarpPhysics) -> None:
        self._fields = physics.model_fields

    def __getattr__(self, name: str) -> Any:
        values = self._fields.per_world.get(name)
        return (self._fields.get_default(name).clone() if values is None else values).as_subclass(TaskArray)
