"""The shared memory of a broadcast step: the actions, a reply slot per worker, and the observation slots."""

import functools
import itertools
import operator
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import numpy as np
from gymnasium import Space

from envfactory.execution.buffers import map_shared_arrays
from envfactory.execution.packed_infos import PackedInfos
from envfactory.ipc.pickling import dump_reply, load_reply
from envfactory.utils import trees
from envfactory.utils.trees import Tree

REPLY_SLOT_BYTES = 1_000_000
"""A larger reply goes through the worker's pipe. Pages that are never written use no memory."""
_OVERSIZED = -1
_FLOAT_DTYPES = (None, np.float32, np.float64)
"""Float actions keep the caller's precision, so they have one buffer for each of these. None is the space's dtype."""


class BroadcastLayout(NamedTuple):
    """The arguments from which each process maps the same `BroadcastMemory`."""

    descriptor: int
    action_space: Space
    observation_space: Space
    num_envs: int
    worker_count: int
    observation_slot_count: int


class BroadcastMemory:
    """The main process writes actions and reads replies. Each worker reads its rows of the actions, and writes a reply.

    A reply is stored as a pickle followed by raw data. For `PackedInfos`, the pickle has only the keys and formats, so
    the main process unpickles one for all workers and concatenates their data.
    """

    def __init__(self, layout: BroadcastLayout) -> None:
        arrays = map_shared_arrays(layout.descriptor, functools.partial(_allocate_arrays, layout))
        self._action_buffers, indices, self._reply_sizes, reply_slots, self.observation_slots = arrays
        self._indices = indices.data
        """The index of the current step's action buffer, and that of its observation slot or -1."""
        self._reply_array = reply_slots
        self._reply_slots = [slot.data for slot in reply_slots]
        self._no_replies = bytes(self._reply_sizes.nbytes)
        self._index_by_dtypes = {_get_dtypes(buffer): index for index, buffer in enumerate(self._action_buffers)}
        self._written_sizes: tuple[int, int] | None = None
        self._info_format: tuple[Any, ...] = ()
        self._pickled_info_format = b""

    def write_actions(self, actions: Tree, observation_slot: int | None) -> bool:
        """Store the actions of all envs, and the slot for their results. Return False if no buffer has their dtypes."""
        index = self._index_by_dtypes.get(_get_dtypes(actions))
        if index is None:
            return False
        trees.put_rows(self._action_buffers[index], ..., actions)
        self._indices[0] = index
        self._indices[1] = -1 if observation_slot is None else observation_slot
        return True

    def read_actions(self, rows: slice) -> Tree:
        """Return a copy of the actions of `rows`."""
        return trees.copy_rows(self._action_buffers[self._indices[0]], rows)

    def write_observations(self, rows: slice, obs: Tree) -> None:
        """Copy `obs` to `rows` of the current step's observation slot, if it has one."""
        index = self._indices[1]
        if index >= 0:
            trees.put_rows(self.observation_slots[index], rows, obs)

    def write_reply(self, worker_index: int, reply: Any) -> None:
        """Store the reply of a worker, or mark it as too large."""
        data = b""
        if reply is None:
            pickled = b""
        elif type(reply) is PackedInfos:
            if reply[:2] != self._info_format:
                self._info_format = reply[:2]
                self._pickled_info_format = dump_reply(reply._replace(data=b""))
            pickled = self._pickled_info_format
            data = reply.data
        else:
            pickled = dump_reply(reply)
        sizes = (len(pickled), len(pickled) + len(data))
        if sizes[1] > REPLY_SLOT_BYTES:
            sizes = (_OVERSIZED, _OVERSIZED)
        elif pickled:
            self._reply_slots[worker_index][: sizes[1]] = pickled + data
        if sizes != self._written_sizes:  # A write would invalidate the cache line that other workers share.
            self._reply_sizes[worker_index] = sizes
            self._written_sizes = sizes

    def has_replies(self) -> bool:
        """Return whether any worker's reply is not None."""
        return self._reply_sizes.tobytes() != self._no_replies

    def has_oversized_reply(self) -> bool:
        """Return whether a reply did not fit in its slot."""
        return _OVERSIZED in self._reply_sizes[:, 0].tolist()

    def iterate_replies(self, workers: range) -> Iterator[tuple[range, Any]]:
        """Yield the replies of `workers` that are not None, each with the workers that it is from.

        That is one worker, except that the `PackedInfos` of consecutive workers with one format are concatenated.
        """
        sizes = self._reply_sizes[workers.start : workers.stop].tolist()
        uniform_infos = self._read_uniform_infos(workers, *sizes[0]) if sizes.count(sizes[0]) == len(sizes) else None
        if uniform_infos:
            yield workers, uniform_infos
            return
        slots = self._reply_slots[workers.start : workers.stop]
        parts = [(slot[:split].tobytes(), slot[split:end]) for slot, (split, end) in zip(slots, sizes, strict=True)]
        stop = workers.start
        for pickled, group in itertools.groupby(parts, operator.itemgetter(0)):
            chunks = [data for _, data in group]
            start = stop
            stop += len(chunks)
            if not pickled:
                continue
            reply = load_reply(pickled)
            if type(reply) is PackedInfos:
                yield range(start, stop), PackedInfos(reply.keys, reply.format_codes, b"".join(chunks))
                continue
            yield range(start, start + 1), reply
            for index in range(start + 1, stop):  # Equal replies must not share mutable objects.
                yield range(index, index + 1), load_reply(pickled)

    def _read_uniform_infos(self, workers: range, split: int, end: int) -> PackedInfos | None:
        """Return the infos of `workers`, whose replies have equal sizes, if all have one format. This needs no loop."""
        if split == end:  # Only `PackedInfos` have raw data.
            return None
        replies = self._reply_array[workers.start : workers.stop, :end].copy()
        pickles = replies[:, :split].tobytes()
        pickled = pickles[:split]
        if pickles != pickled * len(workers):
            return None
        if pickled != self._pickled_info_format:
            reply = load_reply(pickled)
            if type(reply) is not PackedInfos:  # A key cannot be unpickled.
                return None
            self._pickled_info_format = b""  # Stays empty if an interrupt arrives before the next assignment to it.
            self._info_format = reply[:2]
            self._pickled_info_format = pickled
        keys, format_codes = self._info_format
        return PackedInfos(keys, format_codes, replies[:, split:].tobytes())


def _allocate_arrays(layout: BroadcastLayout, allocate: Callable[..., np.ndarray]) -> tuple[Any, ...]:
    def allocate_actions(float_dtype: Any, shape: tuple[int, ...], dtype: np.dtype) -> np.ndarray:
        return allocate(shape, float_dtype if float_dtype and dtype.kind == "f" else dtype)

    action_buffers = [
        trees.allocate_tree(layout.action_space, layout.num_envs, functools.partial(allocate_actions, float_dtype))
        for float_dtype in _FLOAT_DTYPES
    ]
    indices = allocate((2,), np.int8)
    reply_sizes = allocate((layout.worker_count, 2), np.int32)
    reply_slots = allocate((layout.worker_count, REPLY_SLOT_BYTES), np.uint8)
    observation_slots = [
        trees.allocate_tree(layout.observation_space, layout.num_envs, allocate)
        for _ in range(layout.observation_slot_count)
    ]
    return action_buffers, indices, reply_sizes, reply_slots, observation_slots


def _get_dtypes(actions: Tree) -> Any:
    if type(actions) is np.ndarray:
        return actions.dtype
    return tuple(leaf.dtype for leaf in trees.iterate_leaves(actions))
