"""Seeds, saves and loads the global random generators of `np.random`, `random` and PyTorch, through one interface."""

from __future__ import annotations

import ctypes
import importlib
import random
import sys
import types
from collections.abc import Callable
from typing import Any

import numpy as np

_MT19937_STATE_BYTES = 625 * 4
"""624 words and a position."""


class MT19937(np.random.MT19937):
    """NumPy's default bit generator, with a state that can be skipped. NumPy requires this class name.

    `np.random` caches every second Gaussian, and exposes the cache only together with the bit generator's state, which
    takes 40 microseconds to copy.
    """

    skips_state = False

    @property
    def state(self) -> Any:
        return {"bit_generator": "MT19937", "state": None} if self.skips_state else super().state

    @state.setter
    def state(self, value: Any) -> None:
        if not self.skips_state:
            np.random.MT19937.state.__set__(self, value)  # type: ignore[attr-defined]


class _PythonRng:
    """Access to the global generator of `random`. The other accessors have the same methods."""

    def seed(self, seed: int) -> None:
        """Install a newly seeded state, without modifying any snapshot."""
        random.seed(seed)

    def save(self) -> Any:
        """Return a snapshot, which stays valid until it is loaded."""
        return random.getstate()

    def load(self, snapshot: Any) -> None:
        random.setstate(snapshot)

    def get_fingerprint(self, snapshot: Any) -> Any:
        """Return a value that is equal for equal states."""
        return snapshot

    def release_snapshot(self, snapshot: Any) -> None:
        """Allow the memory of an unmodified snapshot to be reused."""

    def encode_snapshot(self, snapshot: Any) -> Any:
        """Convert a snapshot to built-in types."""
        return [snapshot[0], list(snapshot[1]), snapshot[2]]

    def decode_snapshot(self, data: Any) -> Any:
        """Convert the result of `encode_snapshot` to a new snapshot. Raises if `data` is invalid."""
        snapshot = (data[0], tuple(data[1]), data[2])
        random.Random(0).setstate(snapshot)
        return snapshot


class _NumpyRng:
    """A snapshot is the bit generator itself, and the cached Gaussian or None."""

    def __init__(self) -> None:
        self._spare_bit_generators: list[Any] = []  # Constructing one takes 120 microseconds.

    def seed(self, seed: int) -> None:
        self.load((self._spare_bit_generators.pop() if self._spare_bit_generators else MT19937(0), None))
        np.random.seed(seed)

    def release_snapshot(self, snapshot: Any) -> None:
        if type(snapshot[0]) is MT19937:
            self._spare_bit_generators.append(snapshot[0])

    def get_fingerprint(self, snapshot: Any) -> Any:
        bit_generator, gaussian = snapshot
        if type(bit_generator) is not MT19937:
            return self.encode_snapshot(snapshot)
        return ctypes.string_at(bit_generator.ctypes.state_address, _MT19937_STATE_BYTES), gaussian

    def save(self) -> Any:
        bit_generator = np.random.get_bit_generator()  # type: ignore[attr-defined]
        state = self._call_without_state(bit_generator, np.random.get_state, False)
        return bit_generator, state["gauss"] if state["has_gauss"] else None

    def load(self, snapshot: Any) -> None:
        bit_generator, gaussian = snapshot
        np.random.set_bit_generator(bit_generator)  # type: ignore[attr-defined]
        if gaussian is not None:
            state = self._call_without_state(bit_generator, np.random.get_state, False)
            self._call_without_state(bit_generator, np.random.set_state, dict(state, has_gauss=1, gauss=gaussian))

    @staticmethod
    def _call_without_state(bit_generator: Any, function: Callable[[Any], Any], argument: Any) -> Any:
        if type(bit_generator) is not MT19937:
            return function(argument)
        bit_generator.skips_state = True
        try:
            return function(argument)
        finally:
            bit_generator.skips_state = False

    def encode_snapshot(self, snapshot: Any) -> Any:
        return [_convert_arrays_to_lists(snapshot[0].state), snapshot[1]]

    def decode_snapshot(self, data: Any) -> Any:
        state, gaussian = data
        name = state["bit_generator"]
        classes = {cls.__name__: cls for cls in np.random.BitGenerator.__subclasses__()}
        bit_generator = MT19937(0) if name == "MT19937" else classes[name](0)
        bit_generator.state = state
        return bit_generator, None if gaussian is None else float(gaussian)


class _LegacyNumpyRng(_NumpyRng):
    """For NumPy before 1.24, which cannot replace the global bit generator."""

    def seed(self, seed: int) -> None:
        np.random.seed(seed)

    def save(self) -> Any:
        _, key, position, has_gaussian, gaussian = np.random.get_state()
        state = {"bit_generator": "MT19937", "state": {"key": key, "pos": position}}
        return types.SimpleNamespace(state=state), gaussian if has_gaussian else None

    def load(self, snapshot: Any) -> None:
        bit_generator, gaussian = snapshot
        np.random.set_state(dict(bit_generator.state, has_gauss=int(gaussian is not None), gauss=gaussian or 0.0))


class _TorchRng:
    def seed(self, seed: int) -> None:
        sys.modules["torch"].default_generator.manual_seed(seed)

    def save(self) -> Any:
        return sys.modules["torch"].get_rng_state()

    def load(self, snapshot: Any) -> None:
        sys.modules["torch"].set_rng_state(snapshot)

    def encode_snapshot(self, snapshot: Any) -> Any:
        return snapshot.numpy().tobytes()

    get_fingerprint = encode_snapshot

    def release_snapshot(self, snapshot: Any) -> None:
        pass

    def decode_snapshot(self, data: Any) -> Any:
        torch = importlib.import_module("torch")
        snapshot = torch.from_numpy(np.frombuffer(data, np.uint8).copy())
        torch.Generator().set_state(snapshot)
        return snapshot


RNG_ACCESSORS: dict[str, Any] = {
    "numpy": _NumpyRng() if hasattr(np.random, "set_bit_generator") else _LegacyNumpyRng(),
    "random": _PythonRng(),
    "torch": _TorchRng(),
}
"""Saved states hold these keys, and the seeds depend on their order."""


def _convert_arrays_to_lists(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: _convert_arrays_to_lists(item) for key, item in value.items()}
    return value.tolist() if isinstance(value, np.ndarray) else value


def is_rng_available(name: str) -> bool:
    """Return whether the library of `RNG_ACCESSORS[name]` is imported."""
    return name != "torch" or hasattr(sys.modules.get("torch"), "get_rng_state")
