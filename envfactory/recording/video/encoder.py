"""Encodes a clip as an MP4 file. This runs in the video worker's helper process."""

import io
import os
import pickle
import time
from collections.abc import Iterable
from fractions import Fraction
from typing import Any

import numpy as np

from envfactory.core.clips import CaptureFailure, Clip, decode_jpeg
from envfactory.core.errors import require_module

MAX_VIDEO_BYTES = 3_000_000
TICKS_PER_SECOND = 10_000
# At a lower priority, a clip takes minutes to encode on a machine that training saturates.
NICENESS = 3


class VideoEncoder:
    def __init__(self) -> None:
        os.nice(NICENESS)
        os.environ.update(SDL_VIDEODRIVER="dummy", SDL_AUDIODRIVER="dummy")  # Keep pygame headless.
        self._cpu_seconds = 0.0

    def encode(self, clip: Clip) -> tuple[bytes | CaptureFailure, float]:
        """Return the MP4 data or a failure, and the CPU seconds that this process has used since the last call."""
        video: bytes | CaptureFailure
        try:
            frames = (
                pickle.loads(clip.render_frames)(clip.captures)
                if clip.render_frames
                else enumerate(map(decode_jpeg, clip.captures))
            )
            video = _encode_h264(((clip.steps[index] * clip.step_seconds, frame) for index, frame in frames), clip)
        except Exception as error:
            video = CaptureFailure(f"{type(error).__name__}: {error}")
        previous_cpu_seconds = self._cpu_seconds
        self._cpu_seconds = time.process_time()
        return video, self._cpu_seconds - previous_cpu_seconds

    def close(self) -> None:
        pass


def _encode_h264(timed_frames: Iterable[tuple[float, np.ndarray]], clip: Clip) -> bytes:
    av = require_module("av", "video")
    duration = (clip.length + 1) * clip.step_seconds
    kilobits = max(2, int(MAX_VIDEO_BYTES * 8 / 1000 / duration))
    codec_options = {"preset": "superfast", "crf": "22", "threads": "1", "bf": "0"}
    codec_options |= {
        "maxrate": f"{min(kilobits, 8000)}k",
        "bufsize": f"{min(kilobits * max(1, int(duration / 4)), 16000)}k",
    }
    rate = Fraction(len(clip.steps) / duration).limit_denominator(1000)
    buffer = io.BytesIO()
    time_base = Fraction(1, TICKS_PER_SECOND)
    with av.open(buffer, "w", format="mp4") as container:
        track: Any = None

        def write_frame(frame: Any) -> None:
            for packet in track.encode(frame):
                # Only the last frame's duration has an effect.
                packet.duration = round(clip.step_seconds / packet.time_base) or 1
                container.mux(packet)

        ticks = -1
        for seconds, pixels in timed_frames:
            # H.264 needs an even width and height.
            pixels = np.pad(pixels, [(0, side % 2) for side in pixels.shape[:2]] + [(0, 0)], "edge")
            if track is None:
                track = container.add_stream("libx264", rate, codec_options)
                codec = track.codec_context
                codec.height, codec.width = pixels.shape[:2]
                codec.pix_fmt = "yuv420p"
                codec.time_base = time_base
                codec.colorspace = 6  # BT.601, as in the conversion from RGB. Without it, browsers guess.
            frame = av.VideoFrame.from_ndarray(pixels, format="rgb24")
            ticks = max(ticks + 1, round(seconds * TICKS_PER_SECOND))
            frame.pts = ticks
            frame.time_base = time_base
            write_frame(frame)
        write_frame(None)
    return buffer.getvalue()
