"""A recorded episode, as the training loop passes it to the video worker."""

import time
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from envfactory.core.errors import require_module

MAX_FRAME_SIDE = 720
MAX_RENDER_SECONDS = 10
JPEG_QUALITY = 92


@dataclass
class Clip:
    """The captures of one episode of one env."""

    rank: int
    episode: int
    step_seconds: float
    score: float = 0.0
    length: int = 0
    steps: list[int] = field(default_factory=list)
    """The agent step at which each capture was taken."""
    captures: list[Any] = field(default_factory=list)
    """JPEG frames, or the snapshots that `render_frames` renders. Empty if the episode was interrupted."""
    render_frames: bytes | None = None
    """`Camera.render_frames`, pickled so that only the video worker loads it."""
    capture_seconds: float = 0.0
    """The time that the training loop has spent on these captures."""


@dataclass
class CaptureFailure:
    """Replaces a clip whose capture raised an exception."""

    reason: str


def encode_jpeg(frame: np.ndarray) -> bytes:
    """Compress an RGB frame, downscaled to at most `MAX_FRAME_SIDE`, so that a long episode takes only a few MB."""
    cv2 = require_module("cv2", "video")
    if frame.ndim != 3 or frame.shape[2] not in (3, 4) or frame.dtype != np.uint8:
        raise ValueError(f"a frame must be uint8 of shape (height, width, 3), not {frame.dtype} of {frame.shape}")
    scale = MAX_FRAME_SIDE / max(frame.shape)
    if scale < 1:
        frame = cv2.resize(frame, None, fx=scale, fy=scale, interpolation=cv2.INTER_AREA)
    bgr_frame = cv2.cvtColor(frame, cv2.COLOR_RGB2BGR)
    _, buffer = cv2.imencode(".jpg", bgr_frame, [cv2.IMWRITE_JPEG_QUALITY, JPEG_QUALITY])
    return buffer.tobytes()


def decode_jpeg(jpeg: bytes) -> np.ndarray:
    """Return the RGB frame in `jpeg`."""
    cv2 = require_module("cv2", "video")
    bgr_frame = cv2.imdecode(np.frombuffer(jpeg, np.uint8), cv2.IMREAD_COLOR)
    return cv2.cvtColor(bgr_frame, cv2.COLOR_BGR2RGB)


def iterate_capture_indices(capture_count: int) -> Iterator[int]:
    """Yield the indices to render, skipping any but the first and last as needed to meet `MAX_RENDER_SECONDS`."""
    yield 0
    start_time = time.monotonic()  # The first frame is not timed, since it includes starting the renderer.
    index = 0
    while index < capture_count - 1:
        scheduled_index = int((time.monotonic() - start_time) / MAX_RENDER_SECONDS * capture_count)
        index = min(max(index + 1, scheduled_index), capture_count - 1)
        yield index
