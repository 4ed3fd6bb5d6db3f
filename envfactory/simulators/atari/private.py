"""Every use of ale-py beyond its public interface: the byte layout of a serialized state."""

from typing import Any

import numpy as np

_CPU_NAME = b"M6502Low"
_STATUS_OFFSET = 13 * 4
"""The CPU's status follows its name, six registers and seven flags. Each register and flag takes four bytes."""
_FATAL_ERROR = 2
_CONSOLE_NAME = b"\x06\0\0\0System"
_TRAILER_SIZE = 8
"""The number of bytes that follow the last random generator in a snapshot."""


def copy_with_halted_cpu(state: Any) -> Any:
    """Return a copy of an `ALEState` in which the CPU executes no instructions."""
    data = bytearray(state.serialize())
    data[data.index(_CPU_NAME) + len(_CPU_NAME) + _STATUS_OFFSET] = _FATAL_ERROR
    return type(state)(bytes(data))


def read_rom_checksum(snapshot: bytes) -> bytes:
    """Return the ROM's checksum, which directly precedes the console's state."""
    return snapshot[: snapshot.index(_CONSOLE_NAME)][-32:]


def read_frame_cycles(snapshot: bytes) -> int:
    """Return the number of CPU cycles since the start of the console's latest frame."""
    return int.from_bytes(snapshot.partition(_CONSOLE_NAME)[2][:4], "little")


def read_sticky_rng(snapshot: bytes) -> np.random.MT19937:
    """Return the random generator for sticky actions.

    It is the last generator in `snapshot`, stored as text: 624 key words and a position, separated by spaces.
    """
    prefix, *words = snapshot[:-_TRAILER_SIZE].rsplit(b" ", 624)
    first_word = prefix.rpartition(b"\0")[2]
    *key, position = map(int, [first_word, *words])
    rng = np.random.MT19937(0)
    rng.state = {"bit_generator": "MT19937", "state": {"key": key, "pos": position}}  # type: ignore[typeddict-item]
    return rng
