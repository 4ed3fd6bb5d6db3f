"""Exact saving and loading of an emulator's state.

ale-py's snapshots omit the action that a sticky action would repeat, and the progress of a frame that spans several
`act` calls. Both are recovered from the episode's action history.
"""

from typing import Any

import numpy as np

from envfactory.core.errors import NoSavedStates, require_module
from envfactory.simulators.atari import private

ale_py = require_module("ale_py", "atari")

ALWAYS_REPLAYED_ROMS = frozenset({"miniature_golf", "tic_tac_toe_3d", "trondead", "yars_revenge"})
"""ROMs whose rewards or pixels differ after a snapshot is loaded."""
MAX_COMPLETE_FRAME_CYCLES = 30_000
"""An upper bound on the CPU cycles of a frame that completes within one `act` call."""


class ActionHistory:
    """The emulator actions of the current episode. Every `ale.act` call must also be appended to `actions`."""

    def __init__(self, ale: Any, rom: str) -> None:
        self._ale = ale
        self._rom = rom
        self._repeat_probability = ale.getFloat("repeat_action_probability")
        self._is_sticky = 0 < self._repeat_probability < 1
        self.actions = bytearray()
        self._snapshot_before_reset = b""
        self._snapshot_after_reset = b""

    def reset_game(self) -> None:
        self._snapshot_before_reset = self._take_snapshot()
        self._ale.reset_game()
        self._snapshot_after_reset = self._take_snapshot()
        self.actions.clear()

    def get_state(self) -> dict[str, Any]:
        snapshot = self._take_snapshot()
        last_action = 0
        if self._is_sticky or self._needs_replay(snapshot):
            last_action = self._get_last_applied_action(snapshot)
        return {
            "snapshots": [self._snapshot_before_reset, self._snapshot_after_reset, snapshot],
            "pressed": bytes(self.actions),
            "held": last_action,
        }

    def _get_last_applied_action(self, snapshot: bytes) -> int:
        """Return the last action that the emulator applied, and verify that the history is complete."""
        sticky_rng = private.read_sticky_rng(self._snapshot_after_reset)
        applied_indices = np.flatnonzero(self._draw_applied_mask(sticky_rng, len(self.actions)))
        if sticky_rng.random_raw() != private.read_sticky_rng(snapshot).random_raw():
            raise NoSavedStates(
                "The emulator was stepped or reset directly through `ale`. Save the state after the next reset."
            )
        return self.actions[applied_indices[-1]] if len(applied_indices) else 0

    def _needs_replay(self, snapshot: bytes) -> bool:
        return self._rom in ALWAYS_REPLAYED_ROMS or private.read_frame_cycles(snapshot) > MAX_COMPLETE_FRAME_CYCLES

    def check_state(self, state: dict[str, Any]) -> None:
        expected_checksum = private.read_rom_checksum(self._take_snapshot())
        checksums = [private.read_rom_checksum(snapshot) for snapshot in state["snapshots"]]
        if checksums != [expected_checksum] * 3:
            raise ValueError(f"it was saved with a ROM other than {self._rom}")

    def set_state(self, state: dict[str, Any]) -> None:
        self._snapshot_before_reset, self._snapshot_after_reset, snapshot = state["snapshots"]
        self.actions[:] = state["pressed"]
        self._finish_frame()
        if self._needs_replay(snapshot):
            self._replay_episode(snapshot)
            return
        if self._is_sticky:
            self._restore_last_action(snapshot, state["held"])
        self._load_snapshot(snapshot)

    def _replay_episode(self, expected_snapshot: bytes) -> None:
        self._load_snapshot(self._snapshot_before_reset)
        self._ale.reset_game()
        for action in self.actions:
            self._ale.act(action)
        if self._take_snapshot() != expected_snapshot:
            raise RuntimeError(
                "Replaying the episode gave a different state. The emulator may have been modified through `ale`."
            )

    def _restore_last_action(self, snapshot: bytes, action: int) -> None:
        """Send `action` until the emulator applies it, which makes it the one that sticky actions repeat."""
        self._load_snapshot(snapshot)
        sticky_rng = private.read_sticky_rng(snapshot)
        is_applied = False
        while not is_applied:
            self._ale.act(action)
            is_applied = self._draw_applied_mask(sticky_rng, 1)[0]
        self._finish_frame(action)

    def _draw_applied_mask(self, sticky_rng: np.random.MT19937, frame_count: int) -> np.ndarray:
        """Return whether each frame applies its new action. The emulator draws a number for each of two players."""
        return sticky_rng.random_raw(2 * frame_count)[::2] / 2**32 >= self._repeat_probability

    def _finish_frame(self, action: int = 0) -> None:
        """Complete the current frame, which the emulator would otherwise continue after a snapshot is loaded."""
        while private.read_frame_cycles(self._take_snapshot()) > MAX_COMPLETE_FRAME_CYCLES:
            if self._ale.game_over():  # `act` does not advance a finished episode.
                self._ale.reset_game()
            self._ale.act(action)

    def _take_snapshot(self) -> bytes:
        return self._ale.cloneState(include_rng=True).serialize()

    def _load_snapshot(self, snapshot: bytes) -> None:
        self._ale.restoreState(ale_py.ALEState(snapshot))
