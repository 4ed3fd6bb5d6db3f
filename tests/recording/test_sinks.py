"""Tests of the `Sink` interface."""

from support import collect_rollout
from video_support import ColorFrameEnv, needs_video

from envfactory import vectorized
from envfactory.recording import recorder
from envfactory.recording.sink import Sink

events = []


class ListSink(Sink):
    def add_episodes(self, split, episodes, step):
        events.extend((split, episode.rank, episode.score) for episode in episodes)

    def add_video(self, video):
        events.append(("video", video.rank, video.score))

    def flush(self, steps):
        self.steps = steps

    def close(self):
        events.append(("closed", self.steps))


@needs_video
def test_registered_sink_receives_episodes_videos_and_close(tmp_path, monkeypatch):
    monkeypatch.setitem(recorder.SINK_CLASSES, "log_dir", f"{__name__}:ListSink")
    with vectorized(ColorFrameEnv, 0, 2, tmp_path, num_val_processes=1, backend="inline") as envs:
        collect_rollout(envs, 10)
    episodes = [("train", 0, 5), ("train", 0, 10), ("val", 1, 5), ("val", 1, 10)]
    assert events.pop() == ("closed", 20)
    assert sorted(events) == [*episodes, ("video", 0, 5), ("video", 1, 5)]
