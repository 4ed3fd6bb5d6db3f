"""Writes TensorBoard event files in a helper process, because one event costs as much as many cheap env steps."""

import io
import math
import os
import time
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np

from envfactory.core.errors import require_module
from envfactory.recording.video.encoder import NICENESS

GIF_MAX_SIDE = 320
GIF_MAX_FRAMES = 300
GIF_FPS = 20


class EventFileWriter:
    """Writes one event file per split."""

    def __init__(self) -> None:
        os.nice(NICENESS)
        self._event_pb2 = require_module("tensorboard.compat.proto.event_pb2", "tensorboard")
        self._record_writer = require_module("tensorboard.summary.writer.record_writer", "tensorboard")
        self._files: dict[str, Any] = {}

    def open(self, directory: Path, first_steps: dict[str, int]) -> None:
        """Start a new file for each split. TensorBoard hides the events of older files from `first_steps` on."""
        for split, step in first_steps.items():
            if split in self._files:
                self._files[split].close()
            (directory / split).mkdir(parents=True, exist_ok=True)
            file = (directory / split / f"events.out.tfevents.{time.time():.6f}").open("xb")
            self._files[split] = self._record_writer.RecordWriter(file)
            self._write_event(split, self._event_pb2.Event(wall_time=time.time(), file_version="brain.Event:2"))
            session_log = {"status": self._event_pb2.SessionLog.START}
            self._write_event(split, self._event_pb2.Event(wall_time=time.time(), step=step, session_log=session_log))
            file.flush()

    def add_points(self, tables: dict[str, np.ndarray], tags: Sequence[Sequence[str]]) -> None:
        """Write scalars, skipping NaN. Each row has a step, a wall time, a task index and one value per tag."""
        for split, table in tables.items():
            for step, wall_time, task_index, *values in table.tolist():
                event = self._event_pb2.Event(wall_time=wall_time, step=int(step))
                for tag, value in zip(tags[int(task_index)], values, strict=True):
                    if not math.isnan(value):
                        event.summary.value.add(tag=tag, simple_value=value)
                self._write_event(split, event)
            self._files[split].flush()

    def add_video(self, split: str, tag: str, step: int, mp4: bytes) -> float:
        """Write `mp4` as an animated image, and return the CPU seconds used."""
        start_time = time.process_time()
        event = self._event_pb2.Event(wall_time=time.time(), step=step)
        event.summary.value.add(tag=tag, image=_encode_gif(mp4))
        self._write_event(split, event)
        self._files[split].flush()
        return time.process_time() - start_time

    def close(self) -> None:
        for file in self._files.values():
            file.close()

    def _write_event(self, split: str, event: Any) -> None:
        self._files[split].write(event.SerializeToString())


def _encode_gif(mp4: bytes) -> dict[str, Any]:
    """Convert `mp4` to a GIF, the only animation that TensorBoard plays. Long videos are sped up to limit size."""
    av = require_module("av", "tensorboard")
    pillow = require_module("PIL.Image", "tensorboard")
    images = []
    times = list[float]()
    with av.open(io.BytesIO(mp4)) as container:
        seconds = container.duration / av.time_base
        video_track = container.streams.video[0]
        speed = max(1, seconds * GIF_FPS / GIF_MAX_FRAMES)
        scale = min(1, GIF_MAX_SIDE / max(video_track.width, video_track.height))
        size = {"width": math.ceil(video_track.width * scale), "height": math.ceil(video_track.height * scale)}
        for index, frame in enumerate(container.decode(video_track)):
            if not times or frame.time / speed >= times[-1] + 1 / GIF_FPS - 1e-6 or index == video_track.frames - 1:
                images.append(frame.to_image(**size).quantize(method=pillow.Quantize.FASTOCTREE))
                times.append(frame.time / speed)
    milliseconds = (1000 * np.diff(times, append=seconds / speed)).clip(1000 / GIF_FPS).round().tolist()
    gif = io.BytesIO()
    images[0].save(gif, "GIF", save_all=True, append_images=images[1:], duration=milliseconds, loop=0, optimize=False)
    return size | {"colorspace": 3, "encoded_image_string": gif.getvalue()}
