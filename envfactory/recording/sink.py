"""The interface of a destination for a run's results."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

from envfactory.config.options import compute_task_index
from envfactory.core.clips import Clip
from envfactory.core.episodes import Episode


@dataclass
class Video:
    """An encoded video of one episode."""

    rank: int
    episode: int
    """The number of episodes that this env had finished before."""
    score: float | None
    mp4: bytes
    step: int | None = None
    """The run's training steps at the end of the episode."""
    finished_episode: Episode | None = None
    path: Path | None = None
    """Set by the sink that stores the file, for use by later sinks."""
    cost: float = 0.0
    """The CPU seconds that sinks spent converting the video. They count against the video budget."""

    @property
    def name(self) -> str:
        return f"rank{self.rank}-episode{self.episode:06d}.mp4"


class RestoreContext(NamedTuple):
    """The position from which a restored run continues."""

    record: Mapping[str, Any]
    """The run record, with the `run_id` and start time of the continued run."""
    splits: Sequence[str]
    """The splits that return to the checkpoint. Each env of `train_test` restores its split."""
    seconds: float
    """The run's `t` at the checkpoint."""
    total_steps: int
    """The agent steps of all ranks."""
    step: int
    """The agent steps of the training envs."""
    unfinished_steps: int = 0
    """The part of `step` that belongs to episodes in progress, whose logged lengths will count it again."""


class Sink:
    """Receives finished episodes and videos. To add a sink, subclass this and list it in `recorder.SINK_CLASSES`."""

    def __init__(self, record: Mapping[str, Any], ranks: range) -> None:
        """Create a sink for the run `record` (see docs/logs.md) that reports on `ranks`."""
        self.record = record
        self.num_envs = record["options"]["num_envs"]
        self.num_train = self.num_envs - record["options"]["num_val_processes"]
        self.task_env_ids = {rank: self.tasks[self.get_task_index(rank)]["env_id"] for rank in ranks}
        """The `env_id` of each rank's task."""
        self.splits = sorted({self.get_split(ranks[0]), self.get_split(ranks[-1])})

    @property
    def tasks(self) -> Sequence[Mapping[str, Any]]:
        """The tasks, each with `env_id`, `task_id` and `task_name`."""
        return self.record.get("tasks") or [self.record]

    def start(self, record: Mapping[str, Any], start_time: float) -> None:
        """Start the sink. This is called before any data arrives, and again after each `set_state`.

        Args:
            record: The run record, whose IDs are now final.
            start_time: The `time.monotonic` value at which the run's `t` was 0.
        """
        self.record = record
        self.start_time = start_time

    def get_split(self, rank: int) -> str:
        return "train" if rank % self.num_envs < self.num_train else "val"

    def get_task_index(self, rank: int) -> int:
        """Return the index in `tasks` of the task of `rank`."""
        return compute_task_index(rank, self.num_envs, self.num_train, len(self.tasks))

    def add_episodes(self, split: str, episodes: Sequence[Episode], step: int) -> None:
        """Add episodes of the "train" or "val" split, in order. This runs in their final step, so it must be fast.

        `step` is the total agent steps of the training envs, including that step.
        """

    def add_training_step(self, seconds: float, step: int) -> None:
        """Add the training step at which the next validation episodes ended, if it has grown enough to plot."""

    def add_step_offset(self, split: str, task_index: int, seconds: float, offset: int) -> None:
        """Add a correction to the summed episode lengths of one task, for the episodes from `seconds` on.

        `offset` is the steps of the episodes that `reset` or `set_state` has interrupted, minus the steps that the
        episodes started by `set_state` already had.
        """

    def add_clip(self, clip: Clip, episode: Episode, step: int) -> None:
        """Add a clip that is about to be encoded. It is called within the step that ends `episode`."""

    def release_clip(self, clip: Clip) -> None:
        """Release a clip whose video was added or dropped. This runs on a background thread."""

    def add_video(self, video: Video) -> None:
        """Add an encoded video. This runs on a background thread."""

    def flush(self, steps: int) -> None:
        """Do slow work. A background thread calls this four times a second with the run's total agent `steps`."""

    def get_state(self) -> Any:
        """Return plain data for a checkpoint. This is called immediately after `flush`."""

    def set_state(self, state: Any, context: RestoreContext) -> None:
        """Continue from a checkpoint. `state` is None if the checkpointed run did not have this sink."""

    def close(self) -> None:
        """Release resources. This is called once, after the last `flush` and the last video."""
