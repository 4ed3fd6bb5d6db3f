"""The wrapper for `preprocessing_fn`."""

import functools
import inspect
import operator
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from gymnasium import Space

from envfactory import transforms
from envfactory.core.batch import Step
from envfactory.core.errors import NoSavedStates, RowError
from envfactory.serialization import pickling
from envfactory.utils import trees
from envfactory.utils.dtypes import make_cast_fn, make_stack_fn
from envfactory.utils.noise_rngs import NoiseRngs
from envfactory.utils.standalone.global_rngs import GlobalRngs
from envfactory.utils.trees import Tree
from envfactory.wrappers.base import Wrapper

TRANSFORM_KEY = "transform"
"""The optional entry of a saved state that holds the env's pickled transform."""
TRANSFORM_RNGS_KEY = "transform_rngs"
"""The optional entry of a saved state that holds the global generators of the env's transform."""
NOISE_RNG_KEY = "noise_rng"
"""The optional entry of a saved state that holds the env's generator for `transforms.add_noise`."""


class Preprocessing(Wrapper):
    """Applies the user's transform to single observations.

    Each env has its own transform and its own global random generators, so a transform may keep state. Those of
    `envfactory.transforms` keep none, and process the whole batch at once.
    """

    def __init__(self, input_space: Space, preprocessing_fn: Callable[[Space], Any], seeds: Sequence[int]) -> None:
        prepare_transform = functools.partial(transforms.prepare_transform, preprocessing_fn)

        def make_transform(row: int) -> Any:
            return self._noise_rngs.call_with_rows(np.array([row]), prepare_transform, input_space)

        env_count = len(seeds)
        self._rngs = GlobalRngs(seeds, b"preprocessing")
        self._noise_rngs = NoiseRngs(seeds)
        transform, output_space = self._rngs.call("construct", 0, make_transform, 0)
        super().__init__(output_space)
        self._transform_batch = transform.on_batch if isinstance(transform, transforms.BatchTransform) else None
        self._transforms = [transform]
        if not self._transform_batch:
            self._transforms += [other for other, _ in self._rngs.map("construct", range(1, env_count), make_transform)]
            self._rngs.scan(*self._transforms)
        self._cast_outputs = make_cast_fn(output_space, "transformed observation")
        self._stack_outputs = make_stack_fn(output_space, "transformed observation")
        self._is_first_call = True
        """Only the first outputs are checked against the bounds of the declared space."""

    def before_reset(self, rows: np.ndarray, seeds: Sequence[int | None] | None) -> None:
        """Restart the generators of each env whose seed is not None."""
        if seeds is None:
            return
        self._noise_rngs.seed_rows(rows, seeds)
        for row, seed in zip(rows.tolist(), seeds, strict=True):
            if seed is not None:
                self._rngs.seed(row, seed)

    def on_reset(self, rows: np.ndarray, obs: Tree, new_episode: np.ndarray) -> Tree:
        return self._apply_transforms(rows, obs)

    def on_step(self, rows: np.ndarray, step: Step) -> None:
        step.obs = self._apply_transforms(rows, step.obs)

    def get_state(self, row: int) -> dict[str, Any]:
        rng_state = self._rngs.get_state(row)
        state: dict[str, Any] = {} if rng_state is None else {TRANSFORM_RNGS_KEY: rng_state}
        if self._noise_rngs.is_used:
            state[NOISE_RNG_KEY] = self._noise_rngs.get_state(row)
        if self._transform_batch or not _can_have_state(self._transforms[row]):
            return state
        try:
            return state | {TRANSFORM_KEY: {"pickle": pickling.dumps(self._transforms[row])}}
        except Exception as error:
            raise NoSavedStates(
                f"The transform of preprocessing_fn may keep state, and cannot be pickled: {error}"
            ) from error

    def set_state(self, rows: np.ndarray, state: dict[str, Any]) -> None:
        if NOISE_RNG_KEY in state:
            self._noise_rngs.is_used = True
            self._noise_rngs.set_state(rows, state[NOISE_RNG_KEY])
        for row in rows.tolist():
            if TRANSFORM_KEY in state:
                self._transforms[row] = pickling.loads(state[TRANSFORM_KEY]["pickle"])
            if TRANSFORM_RNGS_KEY in state:
                self._rngs.set_state(row, self._rngs.prepare_state(state[TRANSFORM_RNGS_KEY]))

    def _apply_transforms(self, rows: np.ndarray, obs: Tree) -> Tree:
        if self._transform_batch:
            if self._noise_rngs.is_used:
                return self._cast_outputs(self._noise_rngs.call_with_rows(rows, self._transform_batch, obs), len(rows))
            return self._cast_outputs(self._transform_batch(obs), len(rows))
        row_transforms = self._transforms
        if len(rows) < len(row_transforms):
            row_transforms = [row_transforms[row] for row in rows.tolist()]
        if self._noise_rngs.is_used or self._is_first_call:  # A user's transform may hold noise prepared elsewhere.
            row_transforms = [
                functools.partial(self._noise_rngs.call_with_rows, rows[position : position + 1], transform)
                for position, transform in enumerate(row_transforms)
            ]
        rng_iterator = None
        if "transform" not in self._rngs.direct_operations:
            rng_iterator = self._rngs.iterate("transform", rows.tolist(), row_transforms)
        results = map(operator.call, rng_iterator or row_transforms, trees.unstack_tree(obs, len(rows)))
        outputs: list[Any] = []
        try:
            outputs.extend(map(self._validate_output, results) if self._is_first_call else results)
        except Exception as error:
            raise RowError(rows[len(outputs)]) from error
        finally:
            if rng_iterator:
                rng_iterator.close()
        self._is_first_call = False
        return self._stack_outputs(outputs, rows)

    def _validate_output(self, output: Any) -> Any:
        _check_in_spaces(output, trees.space_to_tree(self.observation_space), "output")
        return output


def _can_have_state(value: Any) -> bool:
    """Return False for a function that holds no values, which a checkpoint then need not pickle."""
    if isinstance(value, functools.partial):
        return _can_have_state([value.func, *value.args, *value.keywords.values()])
    if isinstance(value, list) and value and callable(value[0]):  # the stages of `compose`
        return any(map(_can_have_state, value))
    if inspect.isfunction(value):
        return bool(value.__closure__ or value.__defaults__ or value.__kwdefaults__ or vars(value))
    return not isinstance(value, transforms.BatchTransform | np.ufunc | int | float | str | None)


def _check_in_spaces(value: Any, spaces: Tree, path: str) -> None:
    """Raise ValueError unless `value` lies in the tree of `spaces`. `path` names `value` in the message."""
    if not isinstance(spaces, dict | tuple):
        mismatch = _describe_mismatch(value, spaces)
    elif set(_list_keys(value)) != set(_list_keys(spaces)):
        mismatch = f"has the entries {_list_keys(value)}"
    else:
        mismatch = None
        for key in _list_keys(spaces):
            _check_in_spaces(value[key], spaces[key], f"{path}[{key!r}]")
    if mismatch:
        raise ValueError(f"The transform's {path} {mismatch}, but preprocessing_fn declared {spaces}.")


def _list_keys(value: Any) -> list[Any]:
    if isinstance(value, dict):
        return list(value)
    return list(range(len(value))) if isinstance(value, tuple | list) else []


def _describe_mismatch(value: Any, space: Any) -> str | None:
    if not trees.has_fixed_size(space):
        return None if space.contains(value) else f"is {value!r}"
    array = np.asarray(value)
    is_float_space = space.dtype.kind == "f"
    if array.shape != space.shape or (array.dtype.kind == "f" and not is_float_space):
        return f"has shape {array.shape} and dtype {array.dtype}"
    converted = array.astype(space.dtype)
    if not space.contains(converted) or (not is_float_space and (converted != array).any()):
        return f"has values from {array.min()} to {array.max()}"
    return None
