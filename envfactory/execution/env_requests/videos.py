"""Requests to the video capture of each sub-environment."""

from collections.abc import Sequence
from typing import Any

from envfactory.execution.env_requests.base import EnvRequest, PerEnvValueRequest
from envfactory.pipeline.autoreset import Autoreset


class GetEpisodeCounts(EnvRequest):
    """Returns the count of finished episodes that numbers each env's videos, or 0 for an env without video capture."""

    def apply_to_envs(self, envs: Autoreset) -> Sequence[int]:
        episode_counts = {capture.row: capture.episode_count for capture in envs.pipeline.video_captures}
        return [episode_counts.get(env_id, 0) for env_id in self.ids.tolist()]


class SetEpisodeCounts(PerEnvValueRequest):
    """Restores the results of `GetEpisodeCounts`."""

    def apply_to_envs(self, envs: Autoreset) -> Sequence[Any]:
        episode_counts = self.get_values_by_id()
        for capture in envs.pipeline.video_captures:
            capture.episode_count = episode_counts.get(capture.row, capture.episode_count)
        return ()


class RequestVideos(PerEnvValueRequest):
    """Calls `Pipeline.request_videos` with each env's number of episodes to record."""

    def apply_to_envs(self, envs: Autoreset) -> Sequence[Any]:
        return [envs.pipeline.request_videos(env_id, count) for env_id, count in self.get_values_by_id().items()]
