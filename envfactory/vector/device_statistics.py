"""The running statistics of observations that are tensors, which a step updates without a wait for the device."""

from typing import Any

from gymnasium.wrappers.utils import RunningMeanStd

from envfactory.utils import tensors, trees


class DeviceStatistics(RunningMeanStd):
    """Keeps its moments where they were last used. `mean` and `var` are always arrays, and a pickle has only those."""

    def __init__(self, shape: tuple[int, ...]) -> None:
        self.moments: list[Any] = [None, None]
        """The mean and the variance, both as arrays or both as tensors."""
        super().__init__(shape=shape)

    def _move_to_host(self) -> list[Any]:
        self.moments = list(trees.download_tree(tuple(self.moments)))
        return self.moments

    @property
    def mean(self) -> Any:
        return self._move_to_host()[0]

    @mean.setter
    def mean(self, values: Any) -> None:
        self._move_to_host()[0] = values

    @property
    def var(self) -> Any:
        return self._move_to_host()[1]

    @var.setter
    def var(self, values: Any) -> None:
        self._move_to_host()[1] = values

    def __getstate__(self) -> dict[str, Any]:
        self._move_to_host()
        return vars(self)


def get_moment_tensors(stats: RunningMeanStd, device: Any) -> list[Any]:
    """Return the mean and the variance on `device`. `stats` may also be from an env whose observations are arrays."""
    if not isinstance(stats, DeviceStatistics):
        return [tensors.upload_array(values, device) for values in (stats.mean, stats.var)]
    if not tensors.is_tensor(stats.moments[0]) or stats.moments[0].device != device:
        stats.moments = [tensors.upload_array(values, device) for values in (stats.mean, stats.var)]
    return stats.moments


def set_moment_tensors(stats: RunningMeanStd, moments: tuple[Any, Any]) -> None:
    if isinstance(stats, DeviceStatistics):
        stats.moments = list(moments)
    else:
        stats.mean, stats.var = trees.download_tree(moments)
