"""The base class of the batched versions of Gymnasium's classic control envs."""

from abc import abstractmethod
from collections.abc import Callable, Mapping, Sequence
from types import SimpleNamespace
from typing import Any

import numpy as np

from envfactory.simulators.gymnasium.tasks.base import GymnasiumTask
from envfactory.simulators.gymnasium.tasks.classic_attributes import AttributeArrays
from envfactory.tasks.rngs import BLOCK_SIZE, GymnasiumRngs
from envfactory.tasks.task import ALL_ROWS, Info, NotBatchableError, Rows, TaskStep

Variables = Sequence[np.ndarray]
"""One array per state variable, each with one element per env."""

# Checkpoints store this key.
_ATTRIBUTES_KEY = "attribute_values"


def make_constants(dtype: Any = np.float64, **values: Any) -> Any:
    """Return a namespace of arrays. Scalars become 0-d arrays, which NumPy processes in half the time."""
    return SimpleNamespace(**{name: np.array(value, dtype) for name, value in values.items()})


class ClassicControlTask(GymnasiumTask):
    """`state` has the shape `(variable_count, row_count)`. Its first variables are the observation."""

    mirrored_modules = (*GymnasiumTask.mirrored_modules, "gymnasium.envs.classic_control.utils")
    rngs: GymnasiumRngs
    min_env_count = 3
    memory_per_env = 3000
    step_cost = serial_step_cost = 3e-8
    may_step_ended_rows = True
    variable_count = 0
    samples_per_reset = 0
    """The number of uniform samples that a reset draws. It must divide `BLOCK_SIZE`."""
    default_reset_bounds = (0.0, 0.0)
    attribute_names: tuple[str, ...] = ()
    """The numeric attributes of the Python env, which can have a value per row."""
    python_scalar_names: tuple[str, ...] = ()
    """Those for which a NumPy scalar needs a Python env, because it would promote float32 operands."""

    def __init__(self, *args: Any) -> None:
        super().__init__(*args)
        if self.env.action_space.shape and np.__version__.startswith("1."):
            raise NotBatchableError("NumPy 1 has different promotion rules for float32 and float64")
        self.state = np.zeros((self.variable_count, self.row_count))
        self._variables = tuple(self.state)
        self._state_by_row = self.state.T
        self._observed_state = self._state_by_row[:, : self.env.observation_space.shape[0]]
        self._samples = self.rngs.blocks.reshape(self.row_count, -1, self.samples_per_reset)
        self._initial_states = np.empty((self.row_count, BLOCK_SIZE // self.samples_per_reset, self.variable_count))
        """The result of each entry of `_samples` for a reset without options. Computing one costs as much as 100."""
        self._samples_per_reset = np.array(self.samples_per_reset)
        self._validated_options: set[Any] = set()
        self._attributes = AttributeArrays(self.env, self.attribute_names, self.python_scalar_names, self.row_count)
        self._has_stale_constants = False
        self.load_constants(self._attributes.select_rows(ALL_ROWS))

    @abstractmethod
    def load_constants(self, env: Any) -> None:
        """Compute the constants from `env`, a result of `AttributeArrays.select_rows` for the rows of the next step."""

    @abstractmethod
    def make_initial_state(self, samples: np.ndarray) -> Any:
        """Return one array per state variable. The first axis of `samples` has the length `samples_per_reset`."""

    @abstractmethod
    def step_state(self, state: np.ndarray, variables: Variables, actions: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Step `state` in place, and return the rewards and `terminated`. `variables` is a cached `tuple(state)`."""

    def to_env_state(self, row_state: np.ndarray, step_count: int) -> Any:
        """Convert the state of one row to the `state` attribute of the Python env."""
        return row_state

    def to_row_state(self, env: Any) -> Any:
        """Convert the state of the Python env to that of one row."""
        return env.state

    def get_reset_bounds(self, options: dict[str, Any]) -> tuple[Any, Any]:
        default_low, default_high = self.default_reset_bounds
        return float(options.get("low", default_low)), float(options.get("high", default_high))

    def reset(self, rows: np.ndarray, options: dict[str, Any] | None) -> Info:
        if options:
            self._validate_options(options)
        offsets, refilled_rows = self.rngs.reserve_samples(rows, self._samples_per_reset)
        if len(refilled_rows):
            self._initial_states[refilled_rows] = self._compute_initial_states(self._samples[refilled_rows], {})
        indices = offsets // self._samples_per_reset
        if options:
            self._state_by_row[rows] = self._compute_initial_states(self._samples[rows, indices], options)
        else:
            self._state_by_row[rows] = self._initial_states[rows, indices]
        return {}

    def _validate_options(self, options: dict[str, Any]) -> None:
        """Let the Python env reject invalid `options`. That is slow, so valid numeric options are cached."""
        is_numeric = all(isinstance(value, int | float) for value in options.values())
        cache_key = tuple(options.items()) if is_numeric else None
        if cache_key in self._validated_options:
            return
        self.env.reset(options=options)
        if len(self._validated_options) > 2 * self.row_count:
            self._validated_options.clear()
        if is_numeric:
            self._validated_options.add(cache_key)

    def _compute_initial_states(self, samples: np.ndarray, options: dict[str, Any]) -> np.ndarray:
        low, high = self.get_reset_bounds(options)
        return np.transpose(self.make_initial_state((low + (high - low) * samples).T))

    def step(self, rows: Rows, actions: np.ndarray) -> TaskStep:
        if isinstance(rows, slice):
            if self._has_stale_constants:
                self.load_constants(self._attributes.select_rows(rows))
                self._has_stale_constants = False
            reward, terminated = self.step_state(self.state, self._variables, actions)
        else:
            if self._attributes.per_row:
                self.load_constants(self._attributes.select_rows(rows))
                self._has_stale_constants = True
            state = self.state.take(rows, 1)
            reward, terminated = self.step_state(state, tuple(state), actions)
            self.state[:, rows] = state
        return reward, terminated, {}

    def compute_observation(self, rows: Rows) -> np.ndarray:
        observed_state = self._observed_state if rows is ALL_ROWS else self._observed_state[rows]
        return observed_state.astype(np.float32, order="C")

    def read_field(self, rows: np.ndarray, name: str, step_counts: np.ndarray) -> np.ndarray | None:
        return self._attributes.read(rows, name) if name in self._attributes.defaults else None

    def read_attribute(self, row: int, name: str, step_counts: np.ndarray) -> Any:
        return self._attributes.get_row(row).get(name, self._attributes.defaults.get(name))

    def can_write_field(self, name: str) -> bool:
        return name in self._attributes.defaults

    def write_fields(self, rows: np.ndarray, values: Mapping[str, np.ndarray]) -> None:
        self._has_stale_constants = True
        for name, field_values in values.items():
            self._attributes.write(rows, name, field_values)

    def write_attribute(self, row: int, name: str, assign_on_env: Callable[[], None]) -> bool:
        if not self.can_write_field(name):
            return False
        self._attributes.expand(name)  # From now on, `copy_to_env` overwrites what is assigned to `self.env`.
        assign_on_env()
        return self._load_attribute(self.env, row, name)

    def _load_attribute(self, env: Any, row: int, name: str) -> bool:
        """Copy an attribute of `env` to `row`, or return False if a row cannot store its type."""
        value = getattr(env, name)
        if not self._attributes.accepts(name, value):
            return False
        self._attributes.assign(row, name, value)
        self._has_stale_constants = True
        return True

    def copy_overrides_to_env(self, env: Any, row: int) -> None:
        for name, value in self._attributes.get_row(row).items():
            setattr(env.unwrapped, name, value)

    def copy_to_env(self, env: Any, row: int, step_count: int) -> None:
        self.copy_overrides_to_env(env, row)
        super().copy_to_env(env, row, step_count)
        env.unwrapped.state = self.to_env_state(self.state[:, row].copy(), step_count)

    def copy_from_env(self, env: Any, row: int) -> int | None:
        dtype = np.asarray(env.unwrapped.state).dtype
        step_count = super().copy_from_env(env, row)
        self._state_by_row[row] = self.to_row_state(env.unwrapped)
        if step_count is None:
            return None
        for name, default in self._attributes.defaults.items():
            value = getattr(env.unwrapped, name)
            is_changed = name in self._attributes.per_row or type(value) is not type(default) or value != default
            if is_changed and not self._load_attribute(env.unwrapped, row, name):
                return None
        # An env without a time limit reports 0 steps, but the dtype of its state can show that it has stepped.
        for candidate in (step_count, step_count or 1):
            if np.asarray(self.to_env_state(self.state[:, row], candidate)).dtype == dtype:
                return candidate
        return None

    def get_state_arrays(self) -> list[np.ndarray]:
        return [self._state_by_row]

    def get_state(self, row: int) -> dict[str, Any]:
        state = super().get_state(row)
        if self._attributes.per_row:
            state[_ATTRIBUTES_KEY] = self._attributes.get_row(row)
        return state

    def is_valid_state(self, state: dict[str, Any]) -> bool:
        return super().is_valid_state(state) and all(
            self.can_write_field(name) and self._attributes.accepts(name, value)
            for name, value in state.get(_ATTRIBUTES_KEY, {}).items()
        )

    def set_state(self, rows: np.ndarray, state: dict[str, Any]) -> None:
        super().set_state(rows, state)
        if self._attributes.per_row or _ATTRIBUTES_KEY in state:
            self._attributes.set_rows(rows, state.get(_ATTRIBUTES_KEY, {}))
            self._has_stale_constants = True
