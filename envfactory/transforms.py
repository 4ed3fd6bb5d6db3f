"""Built-in values for `preprocessing_fn`. Each is `fn(space) -> (transform, new_space)`, or returns such a function.

Images have the shape (height, width, channels) or (height, width).

Example:
    >>> preprocess = compose(resize((84, 84)), grayscale, channels_first)
    >>> transform, new_space = preprocess(spaces.Box(0, 255, (120, 160, 3), np.uint8))
    >>> new_space
    Box(0, 255, (1, 84, 84), uint8)
"""

import copy
import functools
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from gymnasium import Space, spaces
from numpy.typing import ArrayLike, DTypeLike

from envfactory.config.sensors import parse_size
from envfactory.config.validation import check_int
from envfactory.core.errors import OptionError, require_module
from envfactory.core.sensors import is_image
from envfactory.utils import trees
from envfactory.utils.array_ops import cast_tensor
from envfactory.utils.dtypes import cast_array
from envfactory.utils.names import check_keys
from envfactory.utils.noise_rngs import get_noise_rng
from envfactory.utils.space_bounds import is_float_box
from envfactory.utils.trees import Tree

__all__ = [
    "add_noise",
    "blind",
    "cast",
    "center_crop",
    "channels_first",
    "compose",
    "flatten",
    "grayscale",
    "identity",
    "independent",
    "max_pool",
    "rescale",
    "resize",
    "splitting",
]

Transform = Callable[[Any], Any]
PreparedTransform = tuple[Transform, Space]
PreprocessingFn = Callable[[Space], PreparedTransform]


@dataclass(frozen=True)
class BatchTransform:
    """A stateless transform, which can therefore process the observations of all envs in one call.

    Attributes:
        on_batch: The transform for observations with a leading batch axis.
        space: The space of one input observation.
    """

    on_batch: Transform
    space: Space

    def __call__(self, value: Any) -> Any:
        """Return the transformed value of one observation."""
        batch = trees.map_leaves(lambda _, leaf: np.asarray(leaf)[None], trees.space_to_tree(self.space), value)
        return trees.take_rows(self.on_batch(batch), 0)


# Functions with settings return partials, not closures, so that the result of `call_to_run` works with plain pickle.
# Saved states hold the closure of a nested transform as a tuple, sorted by variable name. Adding, removing or
# reordering the variables that one captures would break stored checkpoints.


def identity(space: Space) -> PreparedTransform:
    """Return observations unchanged. In `splitting`, this keeps the original next to the derived entries.

    Args:
        space: Any space.

    Returns:
        The transform and `space`.

    Example:
        >>> transform, _ = identity(spaces.Box(0, 9, (2,), np.int64))
        >>> transform(np.array([3, 4])).tolist()
        [3, 4]
    """
    if trees.has_fixed_size(space):
        return BatchTransform(_return_unchanged, space), space
    return _return_unchanged, space


def _return_unchanged(value: Any) -> Any:
    return value


def resize(size: int | Sequence[int], smooth: bool | None = None) -> PreprocessingFn:
    """Resize an image.

    Args:
        size: The new (height, width), or the side of a square.
        smooth: True averages pixels, which needs OpenCV. False takes the nearest pixel, which creates no new object
            IDs or depths. None smooths uint8 images and float RGB images.

    Returns:
        A preprocessing function. It raises ValueError if its space is not an image, or cannot be smoothed.

    Raises:
        ValueError: A side is not an integer from 1 to 4096.

    Example:
        >>> resize((60, 80))(spaces.Box(0, 255, (120, 160, 3), np.uint8))[1].shape
        (60, 80, 3)
    """
    return functools.partial(_prepare_resize, parse_size(size, "resize"), smooth)


def _prepare_resize(size: tuple[int, int], smooth: bool | None, space: Space) -> PreparedTransform:
    box = _check_image_space(space, "resize")
    if smooth is None:
        is_float_rgb = box.dtype in (np.float32, np.float64) and box.shape[2:] == (3,)
        smooth = box.dtype == np.uint8 or is_float_rgb
    if not smooth:
        rows = _compute_nearest_indices(box.shape[0], size[0])
        columns = _compute_nearest_indices(box.shape[1], size[1])
        return _prepare_monotonic(lambda images: images.take(rows, 1).take(columns, 2), box)
    if box.dtype not in (np.uint8, np.uint16, np.int16, np.float32, np.float64):
        raise OptionError(f"resize cannot smooth an image of {box.dtype}. Pass smooth=False.")
    cv2 = require_module("cv2", "images")
    shape = (*size, *box.shape[2:])
    low = box.low.min((0, 1))
    high = box.high.max((0, 1))

    def resize_images(images: np.ndarray) -> np.ndarray:
        resized = [cv2.resize(image, size[::-1], interpolation=cv2.INTER_AREA).reshape(shape) for image in images]
        result = np.array(resized)
        return result if box.dtype == np.uint8 else result.clip(low, high)  # Rounding can exceed the bounds.

    return BatchTransform(resize_images, box), _make_box(np.broadcast_to(low, shape), np.broadcast_to(high, shape))


def _compute_nearest_indices(input_length: int, output_length: int) -> np.ndarray:
    """Return the index of the input pixel under the center of each output pixel."""
    return (2 * np.arange(output_length) + 1) * input_length // (2 * output_length)


def center_crop(size: int | Sequence[int]) -> PreprocessingFn:
    """Crop the center of an image.

    Args:
        size: The (height, width) to keep, or the side of a square.

    Returns:
        A preprocessing function. It raises ValueError if its space is not an image of at least `size`.

    Raises:
        ValueError: A side is not an integer from 1 to 4096.

    Example:
        >>> center_crop(84)(spaces.Box(0, 255, (120, 160, 3), np.uint8))[1].shape
        (84, 84, 3)
    """
    return functools.partial(_prepare_center_crop, parse_size(size, "center_crop"))


def _prepare_center_crop(size: tuple[int, int], space: Space) -> PreparedTransform:
    box = _check_image_space(space, "center_crop")
    top = (box.shape[0] - size[0]) // 2
    left = (box.shape[1] - size[1]) // 2
    if min(top, left) < 0:
        raise OptionError(f"center_crop's size of {size} is larger than the image, which is {box.shape[:2]}.")
    return _prepare_monotonic(lambda images: images[:, top : top + size[0], left : left + size[1]], box)


def max_pool(factor: int) -> PreprocessingFn:
    """Downsample an image to the maximum of each square window. Incomplete windows are dropped.

    Args:
        factor: The side of a window, in pixels.

    Returns:
        A preprocessing function. It raises ValueError if its space is not an image of at least one window.

    Raises:
        TypeError: `factor` is not an integer.
        ValueError: `factor` is less than 1.

    Example:
        >>> transform, _ = max_pool(2)(spaces.Box(0, 9, (2, 4), np.int64))
        >>> transform(np.array([[1, 2, 3, 4], [5, 0, 0, 0]])).tolist()
        [[5, 4]]
    """
    return functools.partial(_prepare_max_pool, check_int("max_pool's factor", factor, 1))


def _prepare_max_pool(factor: int, space: Space) -> PreparedTransform:
    box = _check_image_space(space, "max_pool")
    height = box.shape[0] // factor * factor
    width = box.shape[1] // factor * factor
    if not height or not width:
        raise OptionError(f"max_pool's factor of {factor} is larger than the image, which is {box.shape[:2]}.")

    def pool_images(images: np.ndarray) -> np.ndarray:
        # This is many times faster than a reshape and a max over two axes.
        rows = functools.reduce(np.maximum, (images[:, offset:height:factor] for offset in range(factor)))
        return functools.reduce(np.maximum, (rows[:, :, offset:width:factor] for offset in range(factor)))

    return _prepare_monotonic(pool_images, box)


def grayscale(space: Space) -> PreparedTransform:
    """Convert an RGB image to its luminance. This needs OpenCV.

    Args:
        space: A uint8 or float32 Box of shape (height, width, 3).

    Returns:
        The transform and a Box of shape (height, width, 1).

    Raises:
        OptionError: `space` is not such an image. This is a `ValueError`.

    Example:
        >>> grayscale(spaces.Box(0, 255, (120, 160, 3), np.uint8))[1].shape
        (120, 160, 1)
    """
    box = _check_image_space(space, "grayscale")
    if box.shape[2:] != (3,) or box.dtype not in (np.uint8, np.float32):
        raise OptionError(f"grayscale takes an RGB image of uint8 or float32, not {space}.")
    cv2 = require_module("cv2", "images")
    low = box.low.min(2, keepdims=True)
    high = box.high.max(2, keepdims=True)

    def convert_images(images: np.ndarray) -> np.ndarray:
        result = cv2.cvtColor(images.reshape(-1, *box.shape[1:]), cv2.COLOR_RGB2GRAY).reshape(-1, *low.shape)
        return result if box.dtype == np.uint8 else result.clip(low, high)

    return BatchTransform(convert_images, box), _make_box(low, high)


def channels_first(space: Space) -> PreparedTransform:
    """Move the channel axis of an image to the front, as PyTorch expects.

    Args:
        space: A Box of shape (height, width, channels), or (height, width) for one channel.

    Returns:
        The transform and a Box of shape (channels, height, width).

    Raises:
        ValueError: `space` is not an image.

    Example:
        >>> channels_first(spaces.Box(0, 255, (120, 160, 3), np.uint8))[1].shape
        (3, 120, 160)
    """
    box = _check_image_space(space, "channels_first")
    return _prepare_monotonic(lambda images: images[:, None] if images.ndim == 3 else images.transpose(0, 3, 1, 2), box)


def rescale(space: Space) -> PreparedTransform:
    """Map each element linearly from its bounds to [-1, 1].

    Args:
        space: A Box with finite bounds.

    Returns:
        The transform and a float32 Box of the same shape.

    Raises:
        OptionError: `space` is not a bounded Box. This is a `ValueError`.

    Example:
        >>> transform, _ = rescale(spaces.Box(0, 4, (3,), np.uint8))
        >>> transform(np.array([0, 3, 4], np.uint8)).tolist()
        [-1.0, 0.5, 1.0]
    """
    box = _check_box_space(space, "rescale")
    if not box.is_bounded():
        raise OptionError(f"rescale needs finite bounds, and {space} has none. gae_gamma normalizes such vectors.")
    half_low = box.low.astype(np.float64) / 2
    half_high = box.high.astype(np.float64) / 2
    compute_dtype = np.result_type(box.dtype, np.float32)
    middle = (half_low + half_high).astype(compute_dtype)
    radius = (half_high - half_low).astype(compute_dtype)
    radius = np.where(radius > 0, radius, 1)

    def rescale_values(values: np.ndarray) -> np.ndarray:
        result = values - middle
        result /= radius
        return result.clip(-1, 1, result).astype(np.float32, copy=False)

    return BatchTransform(rescale_values, box), spaces.Box(-1, 1, box.shape, np.float32)


def cast(dtype: DTypeLike) -> PreprocessingFn:
    """Convert a float array, or every float array in a Dict or a Tuple, to another float dtype.

    Integer and boolean entries, such as images, are unchanged. A finite value that `dtype` would turn into an infinite
    one is an error, except in a tensor.

    Args:
        dtype: float16, float32 or float64, as a name or as a dtype of NumPy or PyTorch.

    Returns:
        A preprocessing function.

    Raises:
        OptionError: `dtype` is not one of those. This is a `ValueError`.

    Example:
        >>> cast(np.float32)(spaces.Box(-1, 1, (2,), np.float64))[1]
        Box(-1.0, 1.0, (2,), float32)
    """
    if isinstance(dtype, Space):
        raise OptionError("cast needs a dtype. Write cast(np.float32), not cast alone.")
    try:
        dtype_name = "None" if dtype is None else np.dtype(dtype).name
    except (TypeError, ValueError):
        dtype_name = str(dtype).removeprefix("torch.")
    if dtype_name not in ("float16", "float32", "float64"):
        raise OptionError(f"cast's dtype must be float16, float32 or float64, not {dtype!r}.")
    return functools.partial(_prepare_cast, dtype_name)


def _prepare_cast(dtype_name: str, space: Space) -> PreparedTransform:
    leaf_spaces = trees.map_leaves(functools.partial(_cast_space, dtype_name), trees.space_to_tree(space))
    new_space = trees.tree_to_space(leaf_spaces)
    if trees.has_fixed_size(space):
        return BatchTransform(functools.partial(trees.map_leaves, _cast_rows, leaf_spaces), space), new_space
    return functools.partial(trees.map_leaves, _cast_value, leaf_spaces), new_space


def _cast_space(dtype_name: str, space: Any) -> Space:
    if not is_float_box(space):
        return space
    with np.errstate(over="ignore"):  # A bound beyond the range of the dtype becomes infinite.
        low = space.low.astype(dtype_name)
        high = space.high.astype(dtype_name)
    return spaces.Box(low, high, space.shape, low.dtype.type)


def _cast_rows(space: Any, values: Any) -> Any:
    if not is_float_box(space):
        return values
    if isinstance(values, np.ndarray):
        return cast_array(values, space, "input of transforms.cast", len(values))
    return cast_tensor(values, space.dtype)


def _cast_value(space: Space, value: Any) -> Any:
    return _cast_rows(space, np.asarray(value)[None])[0] if is_float_box(space) else value


def flatten(space: Space) -> PreparedTransform:
    """Concatenate an observation into one vector, as `gymnasium.spaces.flatten` does. Discrete values become one-hot.

    Args:
        space: Any space of fixed size.

    Returns:
        The transform and a 1-D Box.

    Raises:
        OptionError: `space` has no fixed size. This is a `ValueError`.

    Example:
        >>> transform, _ = flatten(spaces.Tuple([spaces.Discrete(3), spaces.Box(0, 1, (1,))]))
        >>> transform((1, np.array([0.5], np.float32))).tolist()
        [0.0, 1.0, 0.0, 0.5]
    """
    if not space.is_np_flattenable:
        raise OptionError(f"flatten needs a space of fixed size, not {space}.")
    parts = trees.space_to_tree(space)
    if not all(isinstance(leaf, spaces.Box | spaces.Discrete) for leaf in trees.iterate_leaves(parts)):
        return functools.partial(spaces.flatten, space), spaces.flatten_space(space)

    def flatten_values(values: Tree) -> np.ndarray:
        matrices = list(trees.iterate_leaves(trees.map_leaves(_flatten_rows, parts, values)))
        return matrices[0] if len(matrices) == 1 else np.concatenate(matrices, 1)

    return BatchTransform(flatten_values, space), spaces.flatten_space(space)


def _flatten_rows(space: Any, rows: np.ndarray) -> np.ndarray:
    if isinstance(space, spaces.Discrete):
        rows = rows[:, None] == np.arange(space.start, space.start + space.n)
    return rows.astype(space.dtype).reshape(len(rows), -1)


def blind(space: Space) -> PreparedTransform:
    """Replace an observation by the midpoint of its bounds, so that an image becomes gray.

    An unbounded element becomes 0, clipped to its one bound if it has one.

    Args:
        space: A Box.

    Returns:
        The transform and `space`.

    Raises:
        ValueError: `space` is not a Box.

    Example:
        >>> transform, _ = blind(spaces.Box(0, 255, (2,), np.uint8))
        >>> transform(np.array([0, 200], np.uint8)).tolist()
        [128, 128]
    """
    box = _check_box_space(space, "blind")
    is_bounded = box.bounded_below & box.bounded_above
    midpoint = np.where(is_bounded, box.low, 0) / 2 + np.where(is_bounded, box.high, 0) / 2
    if box.low.dtype.kind != "f":
        midpoint = np.ceil(midpoint)
    constant = np.asarray(midpoint, box.dtype).clip(box.low, box.high)
    return BatchTransform(lambda values: np.broadcast_to(constant, values.shape).copy(), box), space


def add_noise(std: ArrayLike) -> PreprocessingFn:
    """Add Gaussian noise, from a seeded generator per env, to an array or to every Box in a Dict or a Tuple.

    The result is clipped to the bounds of the space, and rounded if the space holds integers. Discrete and boolean
    entries are unchanged.

    Args:
        std: The standard deviation in the observation's units: a number, or an array that broadcasts to its shape.

    Returns:
        A preprocessing function. It raises ValueError if its space has no numeric Box, or if `std` does not fit one.

    Raises:
        TypeError: `std` is not numeric.
        OptionError: `std` is negative or not finite. This is a `ValueError`.

    Example:
        >>> transform, _ = add_noise([0.1, 0.0])(spaces.Box(-1, 1, (2,)))
        >>> transform(np.array([0.5, 0.5], np.float32))[1].item()
        0.5
    """
    std_array = np.asarray(std)
    if std_array.dtype.kind not in "iuf":
        raise TypeError(f"add_noise's std must be a number or an array of numbers, not {std!r}.")
    if not np.all(np.isfinite(std_array) & (std_array >= 0)):
        raise OptionError(f"add_noise's std must be finite and at least 0, not {std!r}.")
    return functools.partial(_prepare_noise, std_array.astype(np.float64))


def _prepare_noise(std: np.ndarray, space: Space) -> PreparedTransform:
    leaf_spaces = trees.space_to_tree(space)
    boxes = list(filter(_is_numeric_box, trees.iterate_leaves(leaf_spaces)))
    if not boxes:
        raise OptionError(f"add_noise takes a Box of numbers, or a Dict or a Tuple that has one, not {space}.")
    for box in boxes:
        try:
            np.broadcast_to(std, box.shape)
        except ValueError:
            raise OptionError(
                f"add_noise's std has shape {std.shape}, which does not broadcast to that of {box}. For the entries of "
                "a Dict, use independent({sensor: add_noise(std)})."
            ) from None
    get_noise_rng(0)  # This tells the vector env that the transform needs its generators.
    if trees.has_fixed_size(space):
        add_to_batch = functools.partial(trees.map_leaves, functools.partial(_add_noise_to_rows, std), leaf_spaces)
        return BatchTransform(add_to_batch, space), space
    return functools.partial(trees.map_leaves, functools.partial(_add_noise_to_value, std), leaf_spaces), space


def _is_numeric_box(space: Space) -> bool:
    return isinstance(space, spaces.Box) and space.low.dtype.kind != "b"


def _add_noise_to_rows(std: np.ndarray, box: Any, values: np.ndarray) -> np.ndarray:
    if not _is_numeric_box(box):
        return values
    result = get_noise_rng(len(values)).normal(0.0, std, box.shape)
    result += values
    if box.dtype.kind != "f":
        result.round(out=result)
    return result.clip(box.low, box.high, result).astype(box.dtype, copy=False)


def _add_noise_to_value(std: np.ndarray, space: Space, value: Any) -> Any:
    return _add_noise_to_rows(std, space, np.asarray(value)[None])[0] if _is_numeric_box(space) else value


def compose(*functions: PreprocessingFn) -> PreprocessingFn:
    """Chain preprocessing functions.

    Args:
        *functions: The functions to apply, from left to right.

    Returns:
        A preprocessing function.

    Raises:
        TypeError: An argument is not callable.

    Example:
        >>> compose(center_crop(8), channels_first)(spaces.Box(0, 255, (12, 16, 3), np.uint8))[1].shape
        (3, 8, 8)
    """
    return functools.partial(_prepare_compose, _check_functions(functions, "compose"))


def _prepare_compose(functions: Sequence[PreprocessingFn], space: Space) -> PreparedTransform:
    transforms = []
    new_space = space
    for function in functions:
        transform, new_space = prepare_transform(function, new_space)
        transforms.append(transform)

    def apply_in_sequence(steps: list[Transform], value: Any) -> Any:
        for step in steps:
            value = step(value)
        return value

    return _combine_transforms(apply_in_sequence, transforms, space), new_space


def _combine_transforms(apply: Callable[[list[Any], Any], Any], transforms: list[Any], space: Space) -> Transform:
    """Return `apply(transforms, value)` as a transform, which is a `BatchTransform` if all of `transforms` are."""
    if trees.has_fixed_size(space) and all(isinstance(transform, BatchTransform) for transform in transforms):
        return BatchTransform(functools.partial(apply, [transform.on_batch for transform in transforms]), space)
    return functools.partial(apply, transforms)


def independent(functions: Mapping[str, PreprocessingFn]) -> PreprocessingFn:
    """Apply a separate function to some entries of a Dict observation. The other entries are unchanged.

    Args:
        functions: `{sensor: fn}`.

    Returns:
        A preprocessing function. It raises ValueError if its space is not a Dict with those keys.

    Raises:
        TypeError: `functions` is not a mapping of callables.

    Example:
        >>> space = spaces.Dict(rgb=spaces.Box(0, 255, (12, 16, 3), np.uint8), state=spaces.Box(-1, 1, (4,)))
        >>> new_space = independent({"rgb": channels_first})(space)[1]
        >>> new_space["rgb"].shape, new_space["state"].shape
        ((3, 12, 16), (4,))
    """
    functions = _check_mapping(functions, "independent takes {sensor: fn}")
    _check_functions(functions.values(), "independent")
    outputs = {name: {name: function} for name, function in functions.items()}
    return functools.partial(_prepare_split, "independent", outputs)


def splitting(functions: Mapping[str, Mapping[str, PreprocessingFn]]) -> PreprocessingFn:
    """Replace entries of a Dict observation by several derived entries each. The other entries are unchanged.

    Args:
        functions: `{sensor: {new_name: fn}}`.

    Returns:
        A preprocessing function. It raises ValueError if its space is not a Dict with those keys, or if two output
        entries have the same name.

    Raises:
        TypeError: `functions` is not a nested mapping of callables.

    Example:
        >>> space = spaces.Dict(rgb=spaces.Box(0, 255, (12, 16, 3), np.uint8))
        >>> new_space = splitting({"rgb": {"full": identity, "center": center_crop(4)}})(space)[1]
        >>> {name: entry.shape for name, entry in new_space.items()}
        {'full': (12, 16, 3), 'center': (4, 4, 3)}
    """
    usage = "splitting takes {sensor: {new_name: fn}}"
    outputs = {name: _check_mapping(entries, usage) for name, entries in _check_mapping(functions, usage).items()}
    for entries in outputs.values():
        _check_functions(entries.values(), "splitting")
    return functools.partial(_prepare_split, "splitting", outputs)


def _prepare_split(
    function_name: str, outputs: Mapping[str, Mapping[str, PreprocessingFn]], space: Space
) -> PreparedTransform:
    if not isinstance(space, spaces.Dict):
        raise OptionError(f"{function_name} takes a Dict observation, not {space}. Pass sensors=[...] to get one.")
    check_keys(outputs, list(space), f"the sensors given to {function_name}")
    sources = {}  # The input key of each output key.
    transforms = []
    output_spaces = {}
    for sensor, sensor_space in space.items():
        functions = outputs.get(sensor, {sensor: identity})
        for name, function in functions.items():
            if name in output_spaces:
                raise OptionError(f"{function_name} would return two entries named {name!r}. Choose another name.")
            transform, output_spaces[name] = prepare_transform(function, sensor_space)
            if len(functions) > 1 and not isinstance(transform, BatchTransform):
                transform = _wrap_with_copy(transform)  # A user's transform may modify its input in place.
            sources[name] = sensor
            transforms.append(transform)

    def apply_to_entries(steps: list[Transform], obs: Any) -> dict[str, Any]:
        return {name: step(obs[sensor]) for (name, sensor), step in zip(sources.items(), steps, strict=True)}

    return _combine_transforms(apply_to_entries, transforms, space), trees.tree_to_space(output_spaces)


def _wrap_with_copy(transform: Transform) -> Transform:
    return lambda value: transform(copy.deepcopy(value))


def prepare_transform(function: PreprocessingFn, space: Space) -> PreparedTransform:
    """Call a preprocessing function, and validate its result.

    Args:
        function: A value of `preprocessing_fn`.
        space: The space of its input. The function gets a copy.

    Returns:
        The transform and the space of its output. Only a function of this module gives a `BatchTransform`.

    Raises:
        OptionError: The result is not `(transform, new_space)`.
        TypeError: `function` raised it, probably because it expects an observation.
        AttributeError: Likewise.
    """
    try:
        result = function(copy.deepcopy(space))
    except (TypeError, AttributeError) as error:
        error.add_note("preprocessing_fn is given a space, not an observation, and returns (transform, new_space).")
        raise
    match result:
        case (transform, Space() as new_space) if callable(transform):
            is_builtin = getattr(getattr(function, "func", function), "__module__", None) == __name__
            if not is_builtin:
                # A user's function may return a different `BatchTransform` for each env, so that type is hidden.
                transform = functools.partial(transform)
            return transform, new_space
        case _:
            raise OptionError(f"preprocessing_fn(space) must return (transform, new_space), not {result!r}.")


def _check_functions(functions: Any, function_name: str) -> list[PreprocessingFn]:
    for function in functions:
        if not callable(function):
            raise TypeError(f"{function_name} takes functions fn(space) -> (transform, new_space), not {function!r}.")
    return list(functions)


def _check_mapping(value: Any, usage: str) -> dict[str, Any]:
    if not isinstance(value, Mapping):
        raise TypeError(f"{usage}, not {value!r}.")
    return dict(value)


def _check_box_space(space: Space, function_name: str) -> spaces.Box:
    if not isinstance(space, spaces.Box):
        hint = " Select an entry with independent({sensor: fn})." if isinstance(space, spaces.Dict) else ""
        raise OptionError(f"{function_name} takes one array, not {space}.{hint}")
    return space


def _check_image_space(space: Space, function_name: str) -> spaces.Box:
    box = _check_box_space(space, function_name)
    if not is_image(box):
        raise OptionError(
            f"{function_name} takes an image of (height, width) or (height, width, 1 to 4 channels), not {space}."
        )
    return box


def _prepare_monotonic(on_batch: Transform, box: spaces.Box) -> PreparedTransform:
    """Return a non-decreasing transform with its output space, whose bounds are the transformed bounds of `box`."""
    transform = BatchTransform(on_batch, box)
    return transform, _make_box(transform(box.low), transform(box.high))


def _make_box(low: np.ndarray, high: np.ndarray) -> spaces.Box:
    return spaces.Box(np.ascontiguousarray(low), np.ascontiguousarray(high), dtype=low.dtype.type)
