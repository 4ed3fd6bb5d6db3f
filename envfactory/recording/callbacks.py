"""The sink that calls the user's `on_episode` and `on_video`."""

import contextlib
import tempfile
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from envfactory.config.options import Options
from envfactory.core.episodes import Episode
from envfactory.recording.sink import Sink, Video


@dataclass
class EpisodeReport:
    """A finished episode, as passed to `on_episode` and `on_video`.

    Attributes:
        r: The simulator's raw return.
        l: The episode length in agent steps.
        t: The seconds from the start of the run to the end of the episode.
        rank: The env's index over all replicas.
        task: The ID of the env's task.
        validation: Whether the env is a validation env.
        step: The total agent steps of the run's training envs so far.
        info: The values of the logged info keys that the episode had.
        env_id: The env's index in its vector env, which `env_ids=` takes.
    """

    r: float
    l: int  # noqa: E741
    t: float
    rank: int
    task: str
    validation: bool
    step: int
    info: dict[str, float]
    env_id: int


class CallbackSink(Sink):
    """Calls the user's callbacks. It runs after the other sinks, so an exception in a callback loses no data."""

    def __init__(
        self, record: Mapping[str, Any], ranks: range, options: Options, get_env_id: Callable[[int], int]
    ) -> None:
        super().__init__(record, ranks)
        self._get_env_id = get_env_id
        self._on_episode = options.on_episode
        self._on_video = options.on_video
        self._video_error: Exception | None = None

    def add_episodes(self, split: str, episodes: Sequence[Episode], step: int) -> None:
        if self._on_episode:
            for episode in episodes:
                if not episode.restarted:  # The return of a crashed episode does not measure the agent.
                    self._on_episode(self._make_report(episode, split, step))
        if self._video_error:
            self._raise_video_error()

    def add_video(self, video: Video) -> None:
        if not self._on_video:
            return
        assert video.finished_episode
        assert video.step is not None
        with contextlib.ExitStack() as stack:
            path = video.path
            if path is None:
                directory = stack.enter_context(tempfile.TemporaryDirectory(prefix="envfactory-video-"))
                path = Path(directory, video.name)
                path.write_bytes(video.mp4)
            try:
                self._on_video(path, self._make_report(video.finished_episode, self.get_split(video.rank), video.step))
            except Exception as error:  # This is a background thread, so a later step or `close` raises the error.
                if self._video_error is None:
                    self._video_error = error

    def close(self) -> None:
        self._raise_video_error()

    def _raise_video_error(self) -> None:
        error = self._video_error
        if error:
            self._video_error = None
            error.add_note("It was raised by on_video.")
            raise error

    def _make_report(self, episode: Episode, split: str, step: int) -> EpisodeReport:
        rank, score, length, end_time, _, _, info_values = episode
        names = self.record["logged_info"]
        info = {}
        if names:
            info = {name: value for name, value in zip(names, info_values, strict=True) if value is not None}
        seconds = end_time - self.start_time
        task = self.task_env_ids[rank]
        return EpisodeReport(score, length, seconds, rank, task, split == "val", step, info, self._get_env_id(rank))
