"""The arithmetic of normalization. Its results are bit-identical to those of Stable-Baselines3's `VecNormalize`.

On cheap envs the time goes to the overhead of NumPy calls. So constants are 0-d arrays, which need no conversion, and
the statistics of a few elements are updated as Python floats.
"""

from typing import Any

import numpy as np
from gymnasium.wrappers.utils import RunningMeanStd

from envfactory.utils.tensors import is_tensor
from envfactory.vector.device_statistics import get_moment_tensors, set_moment_tensors

CLIP = 10.0
EPSILON = 1e-8
OUTLIER_LIMIT = np.array(np.finfo(np.float32).max, np.float64)
"""Values of at least this magnitude count as infinite, because `np.nan_to_num` replaces infinities with them."""
_MIN_RESULT = np.array(-CLIP)
_MAX_RESULT = np.array(CLIP)
_MAX_SIZE_FOR_PYTHON_FLOATS = 8
_MIN_ROWS_FOR_EINSUM = 64


def normalize_leaf(stats: RunningMeanStd | None, obs: Any) -> Any:
    """Return one leaf of an observation standardized by `stats`, or unchanged if `stats` is None."""
    if stats is None:
        return obs
    if type(obs) is not np.ndarray and is_tensor(obs):
        mean, variance = get_moment_tensors(stats, obs.device)
        return ((obs - mean) / (variance + EPSILON).sqrt()).clamp(-CLIP, CLIP).float()
    return scale_and_clip(obs - stats.mean, stats).astype(np.float32)


def scale_and_clip(values: Any, stats: Any) -> Any:
    """Return `values` divided by the standard deviation of `stats`, and clipped to `CLIP`."""
    return np.minimum(np.maximum(values / np.sqrt(stats.var + EPSILON), _MIN_RESULT), _MAX_RESULT)


def update_statistics(stats: Any, values: np.ndarray) -> np.ndarray | None:
    """Add the float64 rows `values` to `stats`, and return the mask of valid values, or None if all are valid.

    One NaN or value beyond `OUTLIER_LIMIT` would corrupt the statistics permanently, so it counts as the mean.
    """
    row_count = len(values)
    if not row_count:
        return None
    is_valid = abs(values) < OUTLIER_LIMIT
    has_outliers = 0 in is_valid.tobytes()  # Faster than `not is_valid.all()`.
    if has_outliers:
        values = np.where(is_valid, values, stats.mean)

    sum_rows: Any = np.add.reduce
    if row_count >= _MIN_ROWS_FOR_EINSUM and values.size > row_count and values.flags.c_contiguous:
        sum_rows = _sum_rows_in_order
    batch_count = float(row_count)
    batch_mean = sum_rows(values) / batch_count
    deviations = values - batch_mean
    deviations *= deviations
    square_sum = sum_rows(deviations)

    count = stats.count
    if values.ndim == 1:
        mean, variance = _merge_moments(
            float(stats.mean), float(stats.var), float(batch_mean), float(square_sum), count, batch_count
        )
        stats.mean = np.float64(mean)
        stats.var = np.float64(variance)
    elif values.ndim == 2 and 0 < len(batch_mean) <= _MAX_SIZE_FOR_PYTHON_FLOATS:
        columns = (stats.mean.tolist(), stats.var.tolist(), batch_mean.tolist(), square_sum.tolist())
        size = len(batch_mean)
        means, variances = zip(*map(_merge_moments, *columns, [count] * size, [batch_count] * size), strict=True)
        stats.mean = np.array(means)
        stats.var = np.array(variances)
    else:
        stats.mean, stats.var = _merge_moments(stats.mean, stats.var, batch_mean, square_sum, count, batch_count)
    stats.count = count + batch_count
    return is_valid if has_outliers else None


def update_from_tensor(stats: RunningMeanStd, values: Any) -> None:
    """Add the rows of a tensor to `stats`. Its engine has checked that they are finite."""
    if len(values):
        values = values.double()
        batch_count = float(len(values))
        batch_mean = values.mean(0)
        square_sum = (values - batch_mean).square().sum(0)
        mean, variance = get_moment_tensors(stats, values.device)
        set_moment_tensors(stats, _merge_moments(mean, variance, batch_mean, square_sum, stats.count, batch_count))
        stats.count += batch_count


def _sum_rows_in_order(values: np.ndarray) -> np.ndarray:
    """Add the rows one after another, as `np.add.reduce` does if they have several elements, but with less overhead."""
    return np.einsum("i...->...", values)


def _merge_moments(
    mean: Any, variance: Any, batch_mean: Any, square_sum: Any, count: float, batch_count: float
) -> tuple[Any, Any]:
    """Return the mean and variance with a batch added. `square_sum` is the sum of its squared deviations."""
    total_count = count + batch_count
    delta = batch_mean - mean
    batch_variance = square_sum / batch_count
    total_square_sum = (
        variance * count + batch_variance * batch_count + delta * delta * count * batch_count / total_count
    )
    return mean + delta * batch_count / total_count, total_square_sum / total_count
