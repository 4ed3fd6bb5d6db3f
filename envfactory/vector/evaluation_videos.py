"""Capturing and saving the videos of `evaluate`."""

import collections
import contextlib
import dataclasses
import logging
import tempfile
from collections.abc import Iterator, Sequence
from pathlib import Path

from envfactory.config.options import Options
from envfactory.core.clips import CaptureFailure, Clip
from envfactory.recording.run_record import generate_run_id
from envfactory.recording.sink import Video
from envfactory.recording.video.video_worker import VideoWorker
from envfactory.vector.env import FactoryVectorEnv
from envfactory.vector.single_agent_view import SingleAgentView

logger = logging.getLogger("envfactory")


@contextlib.contextmanager
def capture_clips(
    envs: FactoryVectorEnv | SingleAgentView, env_ids: Sequence[int]
) -> Iterator[list[Clip | CaptureFailure]]:
    """Capture one episode for each entry of `env_ids`. The yielded list is filled when the block exits."""
    clips: list[Clip | CaptureFailure] = []
    if not env_ids:
        yield clips
        return
    episode_counts = collections.Counter(sorted(env_ids))
    cancellation = dict.fromkeys(episode_counts, 0)
    envs.request_clips(episode_counts)
    try:
        yield clips
    except BaseException:
        with contextlib.suppress(Exception):  # The vector env may have failed.
            envs.request_clips(cancellation)
        raise
    clips_by_env = dict(zip(episode_counts, envs.request_clips(cancellation), strict=True))
    for env_id in env_ids:
        env_clips = clips_by_env[env_id]
        clips.append(env_clips.pop(0) if env_clips else CaptureFailure("Its worker was restarted."))


def save_videos(envs: FactoryVectorEnv | SingleAgentView, clips: Sequence[Clip | CaptureFailure]) -> dict[int, Path]:
    """Encode `clips`, and return the file paths by episode index. A failure is logged, so the result is not lost."""
    if not clips:
        return {}
    try:
        output_directory = _create_output_directory(envs.options)
    except OSError as error:
        logger.warning("The evaluation has no videos. %s", error)
        return {}
    paths: dict[int, Path] = {}

    def write_video(video: Video) -> None:
        path = output_directory / video.name
        path.write_bytes(video.mp4)
        paths[video.episode] = path

    worker = VideoWorker(None, envs.ranks, write_video)
    try:
        for episode_index, clip in enumerate(clips):
            if isinstance(clip, CaptureFailure):
                logger.warning("Episode %d of the evaluation has no video. %s", episode_index, clip.reason)
            else:
                worker.add_clip(dataclasses.replace(clip, episode=episode_index))
    finally:
        worker.close(wait=True)
    return paths


def _create_output_directory(options: Options) -> Path:
    if not options.log_dir:
        return Path(tempfile.mkdtemp(prefix="envfactory-evaluation-"))
    directory = options.log_dir / options.visdom_name / "evaluation" / generate_run_id()
    directory.mkdir(parents=True)
    return directory
