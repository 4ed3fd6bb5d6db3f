"""Saves the emulator of PettingZoo's Atari envs, whose Python object holds only an address."""

from typing import Any

import numpy as np

from envfactory.serialization.native_state import NativeStateHandler


class MultiAgentAleStateHandler(NativeStateHandler):
    """Saves an `ALEInterface` of multi-agent-ale-py, with its random generator."""

    def __init__(self, emulator: Any) -> None:
        self._emulator = emulator

    def get_state(self) -> np.ndarray:
        snapshot = self._emulator.cloneSystemState()
        try:
            return self._emulator.encodeState(snapshot)
        finally:
            self._emulator.deleteState(snapshot)

    def is_compatible(self, state: Any) -> bool:
        return isinstance(state, np.ndarray) and state.dtype == np.uint8

    def set_state(self, state: np.ndarray) -> None:
        snapshot = self._emulator.decodeState(np.array(state))
        try:
            self._emulator.restoreSystemState(snapshot)
        finally:
            self._emulator.deleteState(snapshot)
