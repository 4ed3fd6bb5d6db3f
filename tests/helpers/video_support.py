"""Helpers for the tests of videos and of the Visdom page."""

import contextlib
import http.server
import itertools
import json
import logging
import os
import socket
import sys
import threading
import time
import urllib.request
from pathlib import Path

import gymnasium
import numpy as np
import pytest
from support import skip_if_missing

needs_video = skip_if_missing("av", "cv2")
# Visdom cannot be installed on Python 3.11.
needs_visdom = skip_if_missing("visdom", programs=["npm"])  # The server fetches its page's scripts with npm.
if sys.version_info < (3, 12):
    needs_visdom = pytest.mark.skip(reason="needs Python 3.12")

RED = (255, 0, 0)
GREEN = (0, 255, 0)
BLUE = (0, 0, 255)


class ColorFrameEnv(gymnasium.Env):
    """Renders a red first frame, a blue last frame and green between. Each step of episode n has reward n + 1."""

    metadata = {"render_modes": ["rgb_array"]}  # noqa: RUF012
    observation_space = gymnasium.spaces.Box(0, np.inf, (1,))
    action_space = gymnasium.spaces.Discrete(2)

    def __init__(self, render_mode=None, length=5, fps=10, size=(32, 48), pause=0, noise=False):
        self.metadata = {"render_modes": ["rgb_array"], "render_fps": fps}
        self.render_mode = render_mode
        self.length = length
        self.size = size
        self.pause = pause
        self.noise = noise
        self.episode = -1
        self.frames = 0

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.steps = 0
        self.episode = self.episode + 1
        return np.zeros(1, np.float32), {}

    def step(self, action):
        self.steps += 1
        return np.full(1, self.steps, np.float32), self.episode + 1.0, self.steps >= self.length, False, {}

    def render(self):
        self.frames += 1
        if self.pause:
            time.sleep(self.pause)
        if self.noise and 0 < self.steps < self.length:
            return np.random.default_rng(self.steps).integers(0, 256, (*self.size, 3), np.uint8)
        color = RED if self.steps == 0 else BLUE if self.steps == self.length else GREEN
        return np.full((*self.size, 3), color, np.uint8)


def take_steps(envs, count):
    for _ in range(count):
        envs.step(envs.action_space.sample())


def list_videos(log_dir, split="train"):
    return sorted(Path(log_dir).glob(f"*/{split}/videos/*.mp4"))


def list_video_episodes(log_dir, split="train"):
    return [int(path.stem.rpartition("episode")[2]) for path in list_videos(log_dir, split)]


def decode_video(file):
    """Return a video's RGB frames, their timestamps and its duration."""
    import av

    with av.open(file if hasattr(file, "read") else str(file)) as container:
        codec = container.streams.video[0].codec_context
        assert (codec.name, codec.pix_fmt) == ("h264", "yuv420p")
        frames = list(container.decode(video=0))
        pixels = [frame.to_ndarray(format="rgb24") for frame in frames]
        return pixels, [frame.time for frame in frames], container.duration / 1e6


def compute_frame_distance(frame, other):
    return np.abs(frame.astype(float) - other).mean()


def get_warnings(caplog):
    return [
        record.getMessage()
        for record in caplog.records
        if record.name == "envfactory" and record.levelno >= logging.WARNING
    ]


_ports = itertools.count(20_000 + os.getpid() % 100 * 100)  # Below the kernel's range of ephemeral ports.


def find_free_port():
    for port in _ports:
        with contextlib.suppress(OSError), socket.create_server(("127.0.0.1", port)):
            return port


def get_panes(address, name="main"):
    """Return the panes of a page on a running server, by title."""
    opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))
    with opener.open(f"{address}/win_data", json.dumps({"eid": name, "win": None}).encode(), timeout=60) as reply:
        return {pane["title"]: pane for pane in json.load(reply).values()}


def get_curves(panes, title):
    """Return a plot's curves as (label, x, y)."""
    traces = panes[title]["content"]["data"] if title in panes else []
    return [(trace["name"].partition("<")[0], trace["x"], trace["y"]) for trace in traces]


@contextlib.contextmanager
def run_mock_server(behavior):
    """Run a server whose `behavior` is "ok", "stalled", "500" or "login". Yield its URL and the received posts."""
    posts = []
    released = threading.Event()

    class Handler(http.server.BaseHTTPRequestHandler):
        def do_POST(self):
            body = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
            posts.append((self.path, body))
            if behavior == "stalled":
                released.wait()
                return
            self.send_response(500 if behavior == "500" else 200)
            self.end_headers()
            valid_reply = "true" if self.path.endswith("win_exists") else body["win"]
            self.wfile.write((valid_reply if behavior == "ok" else "<html>").encode())

        def log_message(self, *args):
            pass

    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=[0.05], daemon=True).start()
        try:
            yield f"http://127.0.0.1:{server.server_port}", posts
        finally:
            released.set()
            server.shutdown()
