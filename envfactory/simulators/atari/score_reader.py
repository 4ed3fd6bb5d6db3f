"""Computes scores from an Atari console's RAM, since envpool discards the rewards of its no-op frames."""

import numpy as np

from envfactory.core.errors import require_module
from envfactory.simulators.atari.private import copy_with_halted_cpu


class ScoreReader:
    """An emulator with a halted CPU, in which a frame only evaluates ale-py's reward function on the RAM."""

    def __init__(self, rom: str, mode: int) -> None:
        ale_py = require_module("ale_py", "atari")
        ale_py.ALEInterface.setLoggerMode(ale_py.LoggerMode.Error)
        ale = ale_py.ALEInterface()
        self._ale = ale
        ale.loadROM(ale_py.roms.get_rom_path(rom))
        if mode >= 0:
            ale.setMode(mode)
        ale.reset_game()
        self._running_state = ale.cloneState()
        self._halted_state = copy_with_halted_cpu(self._running_state)

    def compute_score(self, *rams: np.ndarray) -> float:
        """Return the score gained between two RAM snapshots or, with only one, since the start of the episode."""
        ale = self._ale
        ale.restoreState(self._halted_state)
        for ram in rams:
            self._write_ram(ram)
            reward = ale.act(0)
        return reward

    def replay_final_frames(self, ram: np.ndarray, max_frames: int) -> float:
        """Return the points that no-ops score from `ram` until the episode ends.

        envpool resets an emulator whose episode ends during its no-op frames, and never reports the final RAM. The
        console's state between frames is almost entirely its RAM, so this emulator runs those frames again.

        Args:
            ram: The RAM before the first no-op frame.
            max_frames: The maximum number of no-op frames that envpool may have run. A replay that needs more has
                diverged from envpool's episode, and counts as 0 points.
        """
        self._ale.restoreState(self._running_state)
        self._write_ram(ram)
        for _ in range(max_frames):
            self._ale.act(0)
            if self._ale.game_over():
                return self.compute_score(ram, self._ale.getRAM().copy())
        return 0.0

    def _write_ram(self, ram: np.ndarray) -> None:
        for address, value in enumerate(ram.tolist()):
            self._ale.setRAM(address, value)
