"""Every use of ViZDoom beyond its public interface: three fields of the engine's shared memory."""

import glob
from typing import Any

from envfactory.utils import system

# Byte offsets in the `SMGameState` struct of ViZDoom 1.3 on 64-bit systems.
_TIC_LIMIT_OFFSET = 220
_MAP_END_OFFSET = 480
_PLAYER_DEAD_OFFSET = 482


def read_final_state(game: Any) -> Any:
    """Return the `GameState` of the tic that ended the episode, or None if that tic unloaded the map.

    The engine renders that tic, but the client library does not copy the buffers while the player is dead or the tic
    limit is reached. This clears both fields during an update of zero tics, which sends nothing to the engine.
    """
    for path in glob.glob(f"{system.SHARED_MEMORY_GLOB}/ViZDoomSM{game.get_instance_id()}"):
        with open(path, "r+b", buffering=0) as memory:
            header = memory.read(_PLAYER_DEAD_OFFSET + 1)
            if header[_MAP_END_OFFSET]:  # The buffers hold the intermission screen.
                return None
            running_header = bytearray(header)
            running_header[_TIC_LIMIT_OFFSET : _TIC_LIMIT_OFFSET + 4] = bytes(4)
            running_header[_PLAYER_DEAD_OFFSET] = False
            try:
                memory.seek(0)
                memory.write(running_header)
                game.advance_action(0)
            finally:
                memory.seek(0)
                memory.write(header)
    return game.get_state()
