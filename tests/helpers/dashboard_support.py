"""Helpers for the dashboard tests."""

import contextlib
import functools
import json
import re
import subprocess
import sys
import time
import urllib.request
from pathlib import Path

import numpy as np
from video_support import get_curves, get_panes

from envfactory.core.episodes import Episode
from envfactory.recording.run_record import generate_run_id
from envfactory.recording.visdom import page


@contextlib.contextmanager
def run_dashboard(directory, *arguments, port=0):
    """Run `envfactory dashboard` in `directory`, and yield its process and its URL."""
    command = [sys.executable, "-m", "envfactory", "dashboard", "--port", str(port), *arguments]
    with subprocess.Popen(command, cwd=directory, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True) as process:
        try:
            address = re.search(r"http://\S+", process.stdout.readline())
            assert address, process.stderr.read()
            yield process, address[0]
        finally:
            process.terminate()


def make_visdom_sink(url, name, log_file=None, seed=0, ranks=range(1), num_envs=1, num_val=0, log_dir=None):
    """Return a started Visdom sink without envs, for a task named Long."""
    options = {"num_envs": num_envs, "num_val_processes": num_val, "films": True, "log_dir": log_dir}
    options |= {"visdom_url": url, "visdom_name": name, "visdom_log_file": log_file and str(log_file)}
    record = {"run_id": generate_run_id(), "env_id": "Long", "task_id": "0", "task_name": "Long", "seed": seed}
    record |= {"started": "2030-01-01T00:00:00", "t_start": time.time(), "logged_info": []}
    record |= {"simulator": {"settings": {}}, "versions": {}, "options": options}
    sink = page.VisdomSink(record, ranks)
    sink.start(record, 0)
    return sink


def add_episodes(sink, scores, seconds=0, split="train", rank=0):
    """Add one episode of 10 steps per score, and flush."""
    sink.add_episodes(split, [Episode(rank, score, 10, seconds, False, False, ()) for score in scores], 0)
    sink.flush(0)


def post_run(url, name, scores=(1,), **options):
    """Post a finished run with one episode per score."""
    sink = make_visdom_sink(url, name, **options)
    add_episodes(sink, scores)
    sink.close()


def get_plot_points(address, name, title):
    """Return the x and y values of each curve of a plot."""
    return [(x, y) for _, x, y in get_curves(get_panes(address, name), title)]


def get_panes_by_id(address, name):
    """Return a page's panes by window ID, since titles can repeat."""
    opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))
    with opener.open(f"{address}/win_data", json.dumps({"eid": name, "win": None}).encode(), timeout=60) as reply:
        return json.load(reply)


def find_panes(panes, prefix):
    return [pane for title, pane in panes.items() if title.startswith(prefix)]


def get_caption(panes, prefix):
    """Return the caption of the only video whose title starts with `prefix`, or None."""
    matches = [re.search(r">([^<]*)</envfactory-videos>", pane["content"]) for pane in find_panes(panes, prefix)]
    return matches[0][1] if len(matches) == 1 and matches[0] else None


@functools.cache
def make_noise_video(frames):
    """Return a valid MP4 of about 13 kB per frame."""
    from envfactory.core.clips import Clip
    from envfactory.recording.video.encoder import _encode_h264

    pixels = np.random.default_rng(0).integers(0, 256, (frames, 120, 160, 3), np.uint8)
    return _encode_h264(
        ((index / 10, frame) for index, frame in enumerate(pixels)), Clip(0, 0, 0.1, 0, frames, [0] * frames)
    )


def write_log(path, lines, columns="r,l,t,rank,truncated,restarted", **header):
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    with open(path, "w") as file:
        file.write(f"#{json.dumps({'t_start': 1.7e9, 'env_id': 'Long'} | header)}\n{columns}\n")
        file.writelines(lines)
