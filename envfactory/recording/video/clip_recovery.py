"""The program that encodes the clips of a `ClipSpool` whose owner has exited."""

import pickle
import shutil
import signal
from pathlib import Path

from envfactory.core.clips import Clip
from envfactory.recording.logs.run_files import RunFiles
from envfactory.recording.logs.timeline import append_entries, read_entries
from envfactory.recording.video.clip_spool import CLIP_SUFFIX
from envfactory.recording.video.encoder import VideoEncoder
from envfactory.utils.files import open_locked, write_atomically

CLIP_TIMEOUT = 120
"""The seconds that one clip may take before SIGALRM ends this process."""
MAX_ATTEMPTS = 3
"""A clip that crashes the renderer is dropped after this many recovery processes have tried it."""


def main(spool_directory: str) -> None:
    """Write the video and the timeline entry of each clip, and then delete `spool_directory`."""
    signal.pthread_sigmask(signal.SIG_SETMASK, ())
    directory = Path(spool_directory)
    with open_locked(directory / "recovery.lock", "wb"):
        encoder = VideoEncoder()
        for clip_path in sorted(directory.glob(f"*{CLIP_SUFFIX}")):
            signal.alarm(CLIP_TIMEOUT)
            if _count_attempt(clip_path) <= MAX_ATTEMPTS:
                _recover_clip(clip_path, encoder)
            clip_path.unlink()
        shutil.rmtree(directory, ignore_errors=True)


def _count_attempt(clip_path: Path) -> int:
    """Record an attempt to encode a clip, and return the number of attempts so far."""
    with clip_path.with_suffix(".attempts").open("ab") as file:
        file.write(b".")
        return file.tell()


def _recover_clip(clip_path: Path, encoder: VideoEncoder) -> None:
    """Write whichever of the video and its timeline entry is missing."""
    content = pickle.loads(clip_path.read_bytes())
    entry = content["timeline_entry"]
    files = RunFiles(clip_path.parents[1] / content["split"], content["run_id"])
    video_path = files.videos / entry["file"]
    if not video_path.exists():
        clip = Clip(
            entry["rank"],
            entry["episode"],
            content["step_seconds"],
            length=content["length"],
            steps=content["steps"],
            captures=content["captures"],
            render_frames=content["render_frames"],
        )
        video, _ = encoder.encode(clip)
        if not isinstance(video, bytes) or not clip_path.exists():  # The run's directory may have been deleted.
            return
        write_atomically(video_path, video)
    if all(listed["file"] != entry["file"] for listed in read_entries(files.timeline, "file")):
        append_entries(files.timeline, [entry])
