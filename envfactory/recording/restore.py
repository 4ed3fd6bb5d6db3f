"""Decides which run a recorder continues after `restore`, and from what time."""

import re
import time
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from envfactory.config.options import Options
from envfactory.core.episodes import Episode
from envfactory.recording.logs.run_directory import needs_new_run_id
from envfactory.recording.run_record import generate_run_id


class RestoreRequest(NamedTuple):
    """The part of one vector env's `restore` that concerns the recorder."""

    state: Mapping[str, Any]
    """The result of `Recorder.get_state`."""
    ranks: range
    """The ranks of the vector env."""
    interrupted_episodes: Sequence[Episode]
    """The episodes that end at the checkpoint, because their envs have no saved state."""
    episode_lengths: np.ndarray
    """The steps of each env's episode in progress."""


class RestorePoint(NamedTuple):
    """Where the run continues."""

    record: dict[str, Any]
    splits: list[str]
    """The splits that return to the checkpoint."""
    elapsed_seconds: float


class RunRestorer:
    """Tracks the identity of a run across the restores of its vector envs.

    Args:
        options: The run's options.
        ranks: The ranks of all vector envs that share the recorder.
        run_id: The run's id before any restore.
    """

    def __init__(self, options: Options, ranks: range, run_id: str) -> None:
        self._options = options
        self._ranks = ranks
        # The current id, and that of the checkpoint from which the run has branched.
        self._known_run_ids = {run_id}
        self.deferred_request: RestoreRequest | None = None

    def defer_request(self, request: RestoreRequest) -> bool:
        """Defer the request of the test env of `train_test` until the training env has restored the same run.

        Returns:
            Whether the request was deferred.

        Raises:
            ValueError: If the checkpoint's run id is invalid.
        """
        run_id = request.state["run"]["run_id"]
        if not re.fullmatch(r"[\w-]+", run_id):
            raise ValueError(f"The checkpoint is damaged: {run_id!r} is not a valid run ID.")
        if run_id in self._known_run_ids or request.ranks.start == self._ranks.start:
            return False
        self.deferred_request = request
        return True

    def pop_deferred_request(self) -> RestoreRequest | None:
        """Remove the deferred request, and return it if it belongs to the current run."""
        request = self.deferred_request
        self.deferred_request = None
        if request and request.state["run"]["run_id"] in self._known_run_ids:
            return request
        return None

    def resolve_request(self, request: RestoreRequest, record: dict[str, Any], elapsed_seconds: float) -> RestorePoint:
        """Return where the run continues, given its current `record` and `elapsed_seconds`."""
        state = request.state
        ranks = request.ranks
        seconds = state["seconds"]
        if state["run"]["run_id"] not in self._known_run_ids:
            ranks = self._ranks  # The other env of `train_test` may never be restored.
            record = self._adopt_run(state, record)
        elif ranks != self._ranks:  # The other env's `t` must not decrease.
            seconds = max(seconds, elapsed_seconds)
        splits = {"val" if self._options.is_validation(rank) else "train" for rank in (ranks[0], ranks[-1])}
        return RestorePoint(record, sorted(splits), seconds)

    def _adopt_run(self, state: Mapping[str, Any], record: dict[str, Any]) -> dict[str, Any]:
        """Return `record` with the identity of the checkpoint's run, or with a new id if that one is in use."""
        options = self._options
        run = state["run"]
        directory = options.log_dir and options.log_dir / options.visdom_name
        if directory and needs_new_run_id(directory, run["run_id"], state["sinks"].get("log_dir")):
            record = record | {"run_id": generate_run_id(), "seed": run["seed"]}
        else:
            record = record | run
        record |= _replace_task_ids(record["tasks"], state.get("task_ids", ()))
        record["t_start"] = state["t_start"]
        self._known_run_ids = {run["run_id"], record["run_id"]}
        return record


def make_initial_state(seed: int, step_counts: Mapping[str, int]) -> dict[str, Any]:
    """Return a recorder state for a checkpoint that has none: a new run that begins at `step_counts`, by split."""
    return {
        "run": {"run_id": generate_run_id(), "seed": seed},
        "t_start": time.time(),
        "seconds": 0.0,
        "train_steps": step_counts["train"],
        "val_steps": step_counts["val"],
        "sinks": {},
    }


def _replace_task_ids(tasks: Sequence[dict[str, Any]], task_ids: Sequence[str]) -> dict[str, Any]:
    """Return record entries with the checkpoint's `task_ids`, which differ if an env function reads `sys.argv`."""
    if len(task_ids) != 1 + len(tasks):
        return {}
    tasks = [task | {"task_id": task_id} for task, task_id in zip(tasks, task_ids[1:], strict=True)]
    return {"task_id": task_ids[0], "tasks": tasks}
