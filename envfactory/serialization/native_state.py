"""The interface for saving a simulator's native objects, which envs share with their renderers and sensors."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import Any

import numpy as np


class NativeStateHandler(ABC):
    """Saves one native object as plain data, and restores it in place."""

    memory_blocks: Sequence[np.ndarray] = ()
    """The object's memory, as byte arrays. An env's attributes may be views of them."""

    @abstractmethod
    def get_state(self) -> Any:
        """Return the object's state as plain data."""

    @abstractmethod
    def is_compatible(self, state: Any) -> bool:
        """Return whether `set_state` can load `state`."""

    @abstractmethod
    def set_state(self, state: Any) -> None:
        """Overwrite the object with `state`."""
