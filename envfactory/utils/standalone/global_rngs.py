"""Gives each env a private copy of the global random generators: `np.random`, `random` and PyTorch's CPU generator.

Swapping a generator costs more than a cheap step, so a generator is swapped only if the envs use it. That is the case
if their code refers to it, or if they draw from it in an audited call, which runs with all generators swapped.
"""

from __future__ import annotations

import collections
import contextlib
import functools
import importlib.util
import os
import random
import sys
import threading
import types
from collections.abc import Callable, Generator, Iterable, Iterator, Sequence
from typing import Any

import numpy as np

from .rng_accessors import RNG_ACCESSORS, is_rng_available
from .rng_scanner import RngReferenceScanner

AUDITED_CALL_COUNT = 2
"""How many calls of each operation are audited for each env."""
ALWAYS_AUDITED_OPERATIONS = ("construct", "apply")
_swap_lock = threading.RLock()
"""Interleaved swaps of two threads would leave an env's generator installed."""


def _replace_swap_lock() -> None:
    global _swap_lock
    _swap_lock = threading.RLock()


os.register_at_fork(after_in_child=_replace_swap_lock)


@functools.lru_cache(maxsize=1)
def _derive_seeds(seed: int, purpose: bytes) -> dict[str, int]:
    words = np.random.SeedSequence(seed, spawn_key=list(purpose)).generate_state(len(RNG_ACCESSORS)).tolist()
    return {name: words[index] for index, name in enumerate(RNG_ACCESSORS)}


def seed_process_rngs(seed: int) -> None:
    """Seed the generators of a worker process itself, including those of PyTorch's accelerators."""
    seeds = _derive_seeds(seed, b"global")
    RNG_ACCESSORS["numpy"].seed(seeds["numpy"])
    random.seed(seeds["random"])
    if is_rng_available("torch"):
        sys.modules["torch"].manual_seed(seeds["torch"])


class GlobalRngs:
    """The global generators of each row of a batch.

    Args:
        seeds: One seed for each row.
        purpose: Instances with equal seeds and different purposes have independent sequences.

    Attributes:
        direct_operations: The operations that need no swap, which a hot loop may run without this class.
    """

    def __init__(self, seeds: Sequence[int], purpose: bytes = b"global") -> None:
        self.direct_operations: set[str] = set()
        self._seeds = list(seeds)
        self._purpose = purpose
        self._snapshots: list[dict[str, Any]] = [{} for _ in self._seeds]
        self._used_names: set[str] = set()
        self._has_untrusted_code = False
        self._audit_counts: dict[str, collections.Counter[int]] = collections.defaultdict(collections.Counter)
        self._process_snapshots: dict[str, Any] = {}
        self._installed_names: list[str] = []
        self._initial_states: dict[str, Any] = {}

    def scan(self, *roots: Any, ignored: Iterable[Any] = ()) -> None:
        """Find the generators that the code of `roots` refers to. Objects in `ignored` are not searched."""
        scanner = RngReferenceScanner(ignored)
        for root in roots:
            scanner.scan(root)
        if scanner.has_untrusted_code and not self._has_untrusted_code:
            self._has_untrusted_code = True
            self.direct_operations.clear()
        self._mark_as_used(scanner.rng_names)

    def seed(self, row: int, seed: int) -> None:
        """Restart the generators of `row` from `seed`."""
        self._seeds[row] = seed
        self._snapshots[row] = {}

    def call(self, operation: str, row: int, function: Callable[..., Any], *args: Any) -> Any:
        """Return `function(*args)`, called with the generators of `row`."""
        if operation in self.direct_operations:
            return function(*args)
        return self.map(operation, [row], lambda _: function(*args))[0]

    def call_and_discard(self, row: int, function: Callable[[], Any]) -> Any:
        """Like `call`, but the draws of `function` do not advance the generators of `row`."""
        if "discard" in self.direct_operations:
            return function()
        snapshots = self._snapshots[row]
        self._snapshots[row] = {}
        try:
            return self.call("discard", row, function)
        finally:
            self._snapshots[row] = snapshots

    def map(self, operation: str, rows: Sequence[int], function: Callable[[int], Any]) -> list[Any]:
        """Return `function(row)` for each of `rows`, called with the generators of that row."""
        if operation in self.direct_operations:
            return [function(row) for row in rows]
        with contextlib.closing(self.iterate(operation, rows, rows)) as iterator:
            return [function(row) for row in iterator]

    def iterate(self, operation: str, rows: Sequence[int], items: Sequence[Any]) -> Generator[Any, None, None]:
        """Yield `items[i]` with the generators of `rows[i]` installed. The iterator must be exhausted or closed."""
        is_always_audited = operation in ALWAYS_AUDITED_OPERATIONS
        audit_counts = self._audit_counts[operation]
        with _swap_lock:
            try:
                for index, row in enumerate(rows):
                    is_audited = is_always_audited or (
                        self._has_untrusted_code and audit_counts[row] < AUDITED_CALL_COUNT
                    )
                    if is_audited:
                        audit_counts[row] += 1
                    names = list(RNG_ACCESSORS if is_audited else self._used_names)
                    hook = None
                    if "torch" in names and "torch" not in sys.modules:
                        hook = _TorchImportHook(functools.partial(self._suspend_row_rngs, row, names))
                        sys.meta_path.insert(0, hook)
                    try:
                        self._install_row_rngs(row, names)
                        yield items[index]
                    finally:
                        self._save_row_rngs(row)
                        if hook:
                            sys.meta_path.remove(hook)
            finally:
                self._restore_process_rngs()
        if not (is_always_audited or self._used_names) and self._is_audit_complete(audit_counts):
            self.direct_operations.add(operation)

    def get_state(self, row: int) -> dict[str, Any] | None:
        """Return the generators of `row` in built-in types, or None for envs that cannot depend on them."""
        if not (self._has_untrusted_code or self._used_names):
            return None
        states = {
            name: RNG_ACCESSORS[name].encode_snapshot(snapshot)
            for name, snapshot in sorted(self._snapshots[row].items())
        }
        return {"seed": int(self._seeds[row]), "states": states}

    @staticmethod
    def prepare_state(state: dict[str, Any]) -> tuple[int, dict[str, Any]]:
        """Decode a result of `get_state` for one call of `set_state`. Raises if `state` is invalid."""
        return int(state["seed"]), {
            name: RNG_ACCESSORS[name].decode_snapshot(data) for name, data in state["states"].items()
        }

    def set_state(self, row: int, prepared_state: tuple[int, dict[str, Any]]) -> None:
        """Replace the generators of `row` with a result of `prepare_state`."""
        self._seeds[row], self._snapshots[row] = prepared_state
        self._mark_as_used(self._snapshots[row])

    def _is_audit_complete(self, audit_counts: collections.Counter[int]) -> bool:
        if not self._has_untrusted_code:
            return True
        return len(audit_counts) == len(self._seeds) and min(audit_counts.values()) >= AUDITED_CALL_COUNT

    def _mark_as_used(self, names: Iterable[str]) -> None:
        self._used_names.update(names)
        if self._used_names:
            self.direct_operations.clear()

    def _install_row_rngs(self, row: int, names: list[str]) -> None:
        snapshots = self._snapshots[row]
        for name in self._process_snapshots.keys() - names:  # The previous row was audited, and this one is not.
            RNG_ACCESSORS[name].load(self._process_snapshots.pop(name))
        for name in filter(is_rng_available, names):
            rng = RNG_ACCESSORS[name]
            if name not in self._process_snapshots:
                self._process_snapshots[name] = rng.save()
            if name in snapshots:
                rng.load(snapshots[name])
            else:
                rng.seed(_derive_seeds(self._seeds[row], self._purpose)[name])
            if name not in self._used_names:
                self._initial_states[name] = rng.get_fingerprint(rng.save())
            self._installed_names.append(name)

    def _save_row_rngs(self, row: int) -> None:
        while self._installed_names:
            name = self._installed_names.pop()
            snapshot = RNG_ACCESSORS[name].save()
            if name not in self._used_names:
                if RNG_ACCESSORS[name].get_fingerprint(snapshot) == self._initial_states.pop(name):
                    RNG_ACCESSORS[name].release_snapshot(snapshot)
                    continue
                self._mark_as_used([name])
            self._snapshots[row][name] = snapshot

    def _restore_process_rngs(self) -> None:
        while self._process_snapshots:
            name, snapshot = self._process_snapshots.popitem()
            RNG_ACCESSORS[name].load(snapshot)

    @contextlib.contextmanager
    def _suspend_row_rngs(self, row: int, names: list[str]) -> Iterator[None]:
        self._save_row_rngs(row)
        self._restore_process_rngs()
        try:
            yield
        finally:
            self._install_row_rngs(row, names)


class _TorchImportHook:
    """Runs the import of PyTorch inside `context()`, so that an env's generator is installed before its first draw."""

    def __init__(self, context: Callable[[], Any]) -> None:
        self._context = context
        self._thread_id = threading.get_ident()
        self._is_searching = False

    def find_spec(self, name: str, path: Any = None, target: Any = None) -> Any:
        if name != "torch" or self._is_searching or threading.get_ident() != self._thread_id:
            return None
        self._is_searching = True
        try:
            spec: Any = importlib.util.find_spec(name)
        finally:
            self._is_searching = False
        if spec is not None and spec.loader is not None:
            spec.loader.exec_module = functools.partial(self._execute_module, spec.loader.exec_module)
        return spec

    def _execute_module(self, execute: Callable[[Any], None], module: types.ModuleType) -> None:
        with self._context() if self in sys.meta_path else contextlib.nullcontext():
            execute(module)
