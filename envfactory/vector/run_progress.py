"""Keeps the run's step counts and its recorder consistent across resets, `set_state` and `restore`."""

import contextlib
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np

from envfactory.core.episodes import Episode
from envfactory.recording.recorder import Recorder
from envfactory.recording.restore import RestoreRequest, make_initial_state
from envfactory.vector.statistics import EpisodeStatistics


class RunProgress:
    """The step counts and the recorder state of one vector env.

    Args:
        ranks: The ranks of its envs.
        train_env_count: The number of training envs, which precede the validation envs.
        statistics: Its episode statistics.
        recorder: The run's recorder, or None.
        finished_episodes: The buffer that `statistics` appends to, and that the recorder consumes.
    """

    def __init__(
        self,
        ranks: range,
        train_env_count: int,
        statistics: EpisodeStatistics,
        recorder: Recorder | None,
        finished_episodes: list[Episode],
    ) -> None:
        self._ranks = ranks
        self._train_env_count = train_env_count
        self._statistics = statistics
        self._recorder = recorder
        self._finished_episodes = finished_episodes
        self._is_restoring = False
        # The run's step counts minus those of `statistics`, by split. A restore sets them.
        self._step_count_offsets = {"train": 0, "val": 0}

    def record_replaced_episodes(self, env_ids: np.ndarray, new_length: int) -> None:
        """Tell the recorder that the current episodes of `env_ids` are replaced by ones with `new_length` steps."""
        if self._recorder and not self._is_restoring:
            lengths = self._statistics.get_lengths(env_ids)
            if new_length or np.count_nonzero(lengths):
                self._recorder.replace_episodes(env_ids + self._ranks.start, lengths, new_length)

    def get_state(self) -> dict[str, Any]:
        """Return the checkpoint entries that `restore_state` reads: the recorder's state and the step counts."""
        step_counts = {split: count + self._step_count_offsets[split] for split, count in self._count_steps().items()}
        recorder_state = self._recorder.get_state(self._finished_episodes) if self._recorder else None
        return {"recorder": recorder_state, "step_counts": step_counts}

    @contextlib.contextmanager
    def restore_state(self, checkpoint: Mapping[str, Any], is_restarted: np.ndarray) -> Iterator[None]:
        """Return the step counts and the recorder to a checkpoint. Restore the envs' results within this context.

        Args:
            checkpoint: The checkpoint's content.
            is_restarted: A mask of the envs that have no saved state. Their episodes are logged as after a crash.
        """
        step_counts = self._read_step_counts(checkpoint)
        self._step_count_offsets = {split: step_counts[split] - count for split, count in self._count_steps().items()}
        if self._recorder:
            recorder_state = checkpoint["recorder"] or make_initial_state(checkpoint["seed"], step_counts)
            interrupted_episodes = self._collect_interrupted_episodes(checkpoint, is_restarted)
            lengths = np.array([episode_state["length"] for episode_state in checkpoint["running"]])
            self._recorder.set_state(RestoreRequest(recorder_state, self._ranks, interrupted_episodes, lengths))
        self._is_restoring = True
        try:
            yield
        finally:
            self._is_restoring = False

    def _collect_interrupted_episodes(self, checkpoint: Mapping[str, Any], is_restarted: np.ndarray) -> list[Episode]:
        """Return the episodes that the restarted envs had in progress at the checkpoint."""
        # A crash during the restore may have ended episodes that follow the checkpoint.
        self._finished_episodes.clear()
        for env_id in is_restarted.nonzero()[0].tolist():
            self._statistics.set_state(np.array([env_id]), checkpoint["running"][env_id])
            self._statistics.log_interrupted_episodes(slice(env_id, env_id + 1))
        interrupted_episodes = self._finished_episodes.copy()
        self._finished_episodes.clear()
        return interrupted_episodes

    def _count_steps(self) -> dict[str, int]:
        counts = self._statistics.get_step_counts()
        return {"train": int(counts[: self._train_env_count].sum()), "val": int(counts[self._train_env_count :].sum())}

    def _read_step_counts(self, checkpoint: Mapping[str, Any]) -> Mapping[str, int]:
        """Return a checkpoint's step counts by split. Without that entry, they follow from its other counters."""
        if "step_counts" in checkpoint:
            return checkpoint["step_counts"]
        if checkpoint["recorder"]:
            return {"train": checkpoint["recorder"]["train_steps"], "val": checkpoint["recorder"]["val_steps"]}
        vector_step_count = checkpoint["steps"]
        val_env_count = len(self._ranks) - self._train_env_count
        return {"train": vector_step_count * self._train_env_count, "val": vector_step_count * val_env_count}
