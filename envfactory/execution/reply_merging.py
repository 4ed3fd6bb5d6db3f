"""Merges the infos and clips in the replies of shards into the transition of the vector env."""

from collections.abc import Iterable
from typing import Any

import numpy as np

from envfactory.core.transition import Transition
from envfactory.execution.messages import StepReply
from envfactory.execution.packed_infos import PackedInfos
from envfactory.utils.infos import InfoBlock


def add_replies(transition: Transition, replies: Iterable[tuple[int, int, StepReply | PackedInfos]]) -> None:
    """Add each `(start, stop, reply)` to the rows from `start` to `stop` of `transition`. The rows must ascend."""
    final_infos: list[InfoBlock] = []
    transition.final_infos = final_infos
    packed_blocks: list[tuple[int, int, Any]] = []
    for start, stop, reply in replies:
        if isinstance(reply, PackedInfos):
            # Adjacent blocks with the same format are concatenated, so that they are unpacked only once.
            if packed_blocks and packed_blocks[-1][1] == start:
                previous_start, _, previous_infos = packed_blocks[-1]
                concatenated = previous_infos.concatenate(reply)
                if concatenated:
                    packed_blocks[-1] = (previous_start, stop, concatenated)
                    continue
            packed_blocks.append((start, stop, reply))
            continue
        transition.infos += [_shift_block(block, start) for block in reply.infos]
        final_infos += [_shift_block(block, start) for block in reply.final_infos]
        transition.clips = [*transition.clips, *reply.clips]
        if reply.resumed is not None:
            earlier_resumed = [] if transition.resumed is None else [transition.resumed]
            transition.resumed = np.concatenate([*earlier_resumed, reply.resumed])
    for start, stop, packed_infos in packed_blocks:
        transition.infos.append(InfoBlock(slice(start, stop), packed_infos.unpack()))


def _shift_block(block: InfoBlock, offset: int) -> InfoBlock:
    rows = block.rows
    if isinstance(rows, slice):
        return InfoBlock(slice(rows.start + offset, rows.stop + offset), block.info)
    return InfoBlock(rows + offset, block.info)
