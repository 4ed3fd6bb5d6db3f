"""The wrapper for `randomize`."""

import contextlib
import functools
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from gymnasium import Env

from envfactory.config.options import Options
from envfactory.core.batch import Batch, Start
from envfactory.core.batch_features import BatchFeatures
from envfactory.core.errors import OptionError
from envfactory.core.fields import describe_read_error, normalize_field_name
from envfactory.randomization import RandomizeFn, get_step_interval
from envfactory.single_env import env_fields
from envfactory.utils import infos, tensors
from envfactory.utils.env_rngs import EnvRngs
from envfactory.utils.trees import Tree
from envfactory.utils.user_outputs import check_output
from envfactory.wrappers.base import Wrapper

# Checkpoints store these keys.
_STATE_KEY = "randomize"
_STEP_COUNT_KEY = "step_count"
_HAS_DRAWN_VALUES_KEY = "has_drawn_values"
_RNGS_KEY = "rngs"
_DEFAULTS_KEY = "defaults"

_NON_NEGATIVE_FIELDS = frozenset(
    f"model.{name}"
    for name in (
        *("body_mass", "body_inertia", "geom_size", "geom_friction", "dof_armature", "dof_damping", "dof_frictionloss"),
        *("tendon_damping", "tendon_frictionloss", "opt.timestep", "opt.density", "opt.viscosity"),
    )
)
"""MuJoCo does not validate these after compilation, and a negative value makes the simulation wrong or unstable."""
_FIELDS_WITH_UNUSED_ZEROS = frozenset({"model.body_mass", "model.body_inertia", "model.geom_size"})
"""An element of these that is 0, such as the world's mass or the third size of a capsule, may be unused."""


@dataclass
class _Field:
    """One entry of the argument `randomize`."""

    name: str
    fn: RandomizeFn
    rngs: EnvRngs
    """Each field has separate generators, so that its draws do not depend on the other entries."""
    step_interval: int | None
    defaults: np.ndarray | None
    """One row per env. It is None for a field of `MjData`, whose default is the value that each reset gives it."""

    def draw_values(self, rows: np.ndarray, values: np.ndarray) -> np.ndarray:
        """Call the user's function on `values`, which it may modify, and return its validated result."""
        label = f"randomize[{self.name!r}]"
        key = normalize_field_name(self.name)
        used_elements = values > 0 if key in _FIELDS_WITH_UNUSED_ZEROS else slice(None)
        try:
            result = self.fn(values, self.rngs.select_rows(rows))
        except Exception as error:
            error.add_note(f"In {label}, which was called with values of shape {values.shape} and an rng.")
            raise
        # A Python attribute may be an integer only because its default was written without a decimal point.
        may_become_float = values.dtype.kind in "iu" and not _is_mujoco_name(self.name)
        is_float = may_become_float and np.asarray(result).dtype.kind == "f"
        new_values = check_output(result, label, values.shape, np.float64 if is_float else values.dtype)
        if key in _NON_NEGATIVE_FIELDS and np.any(new_values[used_elements] < 0):
            raise ValueError(
                f"{label} must return values >= 0, but returned {new_values[used_elements].min()}. Use scale_uniform, "
                "or clip the values."
            )
        return new_values

    def store_default(self, rows: np.ndarray, value: np.ndarray) -> None:
        assert self.defaults is not None
        self.defaults = self.defaults.astype(np.result_type(self.defaults, value), copy=False)
        self.defaults[rows] = value


class Randomize(Wrapper):
    """Assigns new values to fields of the training envs at each reset and, with `apply_every`, during episodes.

    The pipeline calls `reset` in place of the batch's, since fields of `MjData` are written within or after that call,
    and all others before it.
    """

    def __init__(
        self, batch: Batch, features: BatchFeatures, options: Options, ranks: range, seeds: Sequence[int]
    ) -> None:
        super().__init__(batch.observation_space)
        if not features.can_write_fields:
            raise OptionError(
                f"randomize needs set_attr or write_fields, and the batch of {options.env_id} has neither."
            )
        self._batch = batch
        self._features = features
        self._rows = np.arange(len(ranks))
        self._is_training = np.array([not options.is_validation(rank) for rank in ranks])
        self._has_drawn_values = np.zeros(len(ranks), bool)
        """A validation env has them only after loading a training env's state, and its next reset undoes that."""
        self._step_counts = np.zeros(len(ranks), np.int64)
        self._fields: dict[str, _Field] = {}
        for name, fn in sorted(options.randomize.items()):
            key = normalize_field_name(name)
            if key in self._fields:
                raise OptionError(f"randomize has both {self._fields[key].name!r} and {name!r}, which are one field.")
            rngs = EnvRngs(seeds, f"randomize {key}")
            step_interval = get_step_interval(fn)
            self._fields[key] = _Field(name, fn, rngs, step_interval, self._read_defaults(name, step_interval))
        fields = self._fields.values()
        self._parameters = [field for field in fields if field.defaults is not None]
        self._initial_state_fields = [field for field in fields if field.defaults is None and not field.step_interval]
        self._periodic_fields = [field for field in fields if field.step_interval]
        self._unverified_fields = [field for field in self._parameters if not field.step_interval]
        """The attributes that the env's reset or `mj_setConst` might overwrite."""

    def _read_defaults(self, name: str, step_interval: int | None) -> np.ndarray | None:
        """Validate the field `name`. Return its value in each env, or None if it is a field of `MjData`."""
        try:
            values = self._read_field(self._rows, name)
        except AttributeError as error:
            reason = describe_read_error(self._features.read_field, name, error)
            raise OptionError(f"Cannot randomize {name!r}. {reason}") from error
        owner_name = name.rpartition(".")[0]
        if owner_name not in ("", "unwrapped") and self._features.group_rows_by_attribute(owner_name):
            raise OptionError(
                f"Cannot randomize {name!r}: several envs share the same {owner_name!r} object. Give each env a copy."
            )
        if not normalize_field_name(name).startswith("data."):
            return values
        python_envs = self._get_python_envs(self._rows)
        env = next(iter(python_envs.values()), None)
        if env is None:
            is_mujoco_field = self._features.can_refresh_start
        else:
            is_mujoco_field = env_fields.find_mujoco_struct(env, name, "data") is not None
        if not is_mujoco_field:
            return values
        env_fields.check_is_state_field(name)
        if env is not None and not step_interval:
            env_fields.check_initial_state_is_editable(env, name)
        return None

    def _read_field(self, rows: np.ndarray, name: str) -> np.ndarray:
        """Return an array, even from a device, so that the user's functions draw the same values on every engine."""
        values = self._features.read_field(rows, name)
        if not tensors.is_tensor(values):
            return values
        values = tensors.download_array(values)
        return values.astype(np.float64) if values.dtype.kind == "f" else values

    def _get_python_envs(self, rows: np.ndarray) -> dict[int, Env]:
        """Return the Python env of each of `rows` that has one."""
        env_rows = sorted(set(self._features.get_python_env_rows()).intersection(rows.tolist()))
        if not env_rows:
            return {}
        return dict(zip(env_rows, self._features.apply(np.array(env_rows), lambda env: env), strict=True))

    def reset(self, rows: np.ndarray, seeds: Sequence[int | None] | None, options: dict[str, Any] | None) -> Start:
        """Reset the batch's envs `rows` with new values."""
        if seeds is not None:
            for field in self._fields.values():
                field.rngs.seed_rows(rows, seeds)
        is_training = self._is_training[rows]
        training_rows = rows[is_training]
        values = self._write_parameters(training_rows, rows[~is_training & self._has_drawn_values[rows]])
        if self._initial_state_fields:
            start = self._reset_with_initial_state(rows, seeds, options)
        else:
            start = self._batch.reset(rows, seeds, options)
        if self._unverified_fields and values:
            self._verify_values_survived(training_rows, values)
        self._has_drawn_values[rows] = is_training
        self._step_counts[rows] = 0
        return start

    def _write_parameters(self, training_rows: np.ndarray, default_rows: np.ndarray) -> dict[str, np.ndarray]:
        """Write new values to `training_rows` and return them, and write the defaults to `default_rows`."""
        values = {}
        default_values = {}
        for field in self._parameters:
            assert field.defaults is not None
            if len(default_rows):
                default_values[field.name] = field.defaults[default_rows]
            if len(training_rows):
                defaults = field.defaults[training_rows]
                values[field.name] = defaults if field.step_interval else field.draw_values(training_rows, defaults)
        if default_values:
            self._features.write_fields(default_rows, default_values)
        if values:
            try:
                self._features.write_fields(training_rows, values)
            except Exception as error:
                error.add_note(f"In randomize, while writing the new values of {', '.join(values)}.")
                raise
        return values

    def _reset_with_initial_state(
        self, rows: np.ndarray, seeds: Sequence[int | None] | None, options: dict[str, Any] | None
    ) -> Start:
        """Reset `rows`, and change the fields of `MjData` before the first observation."""
        is_pending = self._is_training[rows]
        python_envs = self._get_python_envs(rows[is_pending])
        with contextlib.ExitStack() as stack:
            for row, env in python_envs.items():
                stack.enter_context(env_fields.edit_initial_state(env, functools.partial(self._edit_env, row, env)))
            start = self._batch.reset(rows, seeds, options)
        if python_envs:
            is_pending &= ~np.isin(rows, list(python_envs))
        batched_rows = rows[is_pending]
        if len(batched_rows):
            self._update_current_values(batched_rows, self._initial_state_fields)
            info = self._features.refresh_start(batched_rows)
            start.info = infos.replace_info_rows(start.info, is_pending.nonzero()[0], info, len(rows))
        return start

    def _edit_env(self, row: int, env: Env) -> None:
        values = {}
        for field in self._initial_state_fields:
            current_values = np.array([env_fields.read_env_field(env, field.name)])
            values[field.name] = field.draw_values(np.array([row]), current_values)[0]
        env_fields.write_env_fields(env, values)

    def _update_current_values(self, rows: np.ndarray, fields: Sequence[_Field]) -> None:
        values = {field.name: field.draw_values(rows, self._read_field(rows, field.name)) for field in fields}
        self._features.write_fields(rows, values)

    def _verify_values_survived(self, rows: np.ndarray, values: dict[str, np.ndarray]) -> None:
        """Raise ValueError if the first reset has replaced all changed elements of an attribute.

        It may replace some of them, as a task does that assigns the position of its target.
        """
        for field in self._unverified_fields:
            assert field.defaults is not None
            expected = values[field.name]
            actual = self._read_field(rows, field.name)
            is_changed = expected != field.defaults[rows]
            if is_changed.any() and (
                actual.shape != expected.shape or not np.any(_are_close(actual, expected) & is_changed)
            ):
                cause = "mj_setConst or the env's reset" if _is_mujoco_name(field.name) else "the env's reset"
                raise ValueError(
                    f"randomize[{field.name!r}] has no effect, because {cause} assigns that attribute. Randomize an "
                    "attribute that it is computed from, or use reset_options."
                )
        self._unverified_fields = []

    def before_step(self, rows: np.ndarray, actions: Tree) -> Tree:
        if not self._periodic_fields:
            return actions
        step_counts = self._step_counts[rows]
        self._step_counts[rows] = step_counts + 1
        for field in self._periodic_fields:
            remainders = step_counts % field.step_interval
            if np.count_nonzero(remainders) < len(rows):
                due_rows = rows[(remainders == 0) & (step_counts > 0) & self._is_training[rows]]
                if len(due_rows):
                    self._update_current_values(due_rows, [field])
        return actions

    def update_default(self, row: int, name: str) -> None:
        """Adopt new defaults after `set_attr` has assigned `name`, which may be a field or an object that has some."""
        prefix = f"{normalize_field_name(name)}."
        rows = np.array([row])
        for key, field in self._fields.items():
            if field.defaults is not None and f"{key}.".startswith(prefix):
                field.store_default(rows, self._read_field(rows, field.name))

    def get_state(self, row: int) -> dict[str, Any]:
        defaults = {key: field.defaults for key, field in self._fields.items() if field.defaults is not None}
        state = {
            _STEP_COUNT_KEY: self._step_counts.item(row),
            _HAS_DRAWN_VALUES_KEY: self._has_drawn_values.item(row),
            _RNGS_KEY: {key: field.rngs.get_state(row) for key, field in self._fields.items()},
            _DEFAULTS_KEY: {key: np.array(values[row]) for key, values in defaults.items()},
        }
        return {_STATE_KEY: state}

    def set_state(self, rows: np.ndarray, state: dict[str, Any]) -> None:
        state = state[_STATE_KEY]
        self._step_counts[rows] = state[_STEP_COUNT_KEY]
        self._has_drawn_values[rows] = state[_HAS_DRAWN_VALUES_KEY]
        for key, field in self._fields.items():
            field.rngs.set_state(rows, state[_RNGS_KEY][key])
            if field.defaults is not None:
                field.store_default(rows, state[_DEFAULTS_KEY][key])


def _are_close(actual: np.ndarray, expected: np.ndarray) -> np.ndarray:
    """A device stores values as float32."""
    return (actual == expected) | (actual == expected.astype(np.float32))


def _is_mujoco_name(name: str) -> bool:
    return normalize_field_name(name).startswith(("model.", "data."))
