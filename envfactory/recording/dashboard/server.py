"""Extends Visdom's server with the list of runs, merged panes and video files."""

import asyncio
import json
import math
import re
import secrets
from collections.abc import Sequence
from pathlib import Path
from typing import Any
from urllib.parse import quote

from tornado import web

from envfactory.recording.dashboard import private
from envfactory.recording.dashboard.run_list import HEAD_HTML, render_run_list
from envfactory.recording.dashboard.state import DashboardState
from envfactory.recording.logs.timeline import VideoEntry, parse_video_name
from envfactory.recording.visdom.client import PANES_ENDPOINT, SERVER_HEADER, is_loopback
from envfactory.recording.visdom.panes import SPLIT_LABELS, decode_pane, sanitize_page_name

MAX_LISTED_VIDEOS = 300


def make_application(port: int, static_directory: str, notes: Sequence[str]) -> web.Application:
    """Return the application. `static_directory` has Visdom's web files, and `notes` appear in the list of runs."""
    application = private.make_application(port, static_directory, _is_allowed)
    application.settings.update(state=DashboardState(), notes=notes, id=secrets.token_hex(8), head=HEAD_HTML)
    handler_arguments = private.get_handler_arguments(application)
    routes: Any = [
        ("/", RunListHandler, handler_arguments),
        ("/env/(.*)", private.EnvPageHandler, handler_arguments),
        ("/compare/(.*)", private.ComparePageHandler, handler_arguments),
        ("/socket", private.TabSocketHandler, handler_arguments),
        ("/win_exists", WindowExistsHandler, handler_arguments),
        (f"/{PANES_ENDPOINT}", PanesHandler, handler_arguments),
        ("/envfactory/colors", ColorsHandler, handler_arguments),
        ("/envfactory/videos/([^/]+)/(train|val)/", VideoListHandler),
        ("/envfactory/videos/([^/]+/[^/]+/[^/]+)", VideoFileHandler, {"path": ""}),
        (r"/envfactory/(dashboard\.\w+)", web.StaticFileHandler, {"path": str(Path(__file__).parent / "static")}),
    ]
    application.add_handlers(".*", routes)
    return application


def _is_allowed(request: Any) -> bool:
    """Return whether to serve `request`. Visdom would serve any site in the browser, and text panes run scripts.

    A site whose name resolves to this machine sends no Origin header with a GET, so the host is checked instead.
    """
    origin = request.headers.get("Origin")
    if origin:
        return is_loopback(origin)
    return request.method == "POST" or is_loopback(f"//{request.host}")


def _free_closed_panes(handler: private.PageStateHandler) -> None:
    """Free the panes of all pages that are closed, and that Undo Close cannot restore."""
    state = handler.settings["state"]
    for page in list(state.pages):
        state.remove_closed_panes(page, handler.get_retained_windows(page))


class RunListHandler(private.PageStateHandler):
    def get(self) -> None:
        state = self.settings["state"]
        pages = self.get_windows()
        _free_closed_panes(self)
        self.finish(render_run_list(state, [page for page in pages if pages[page]], self.settings["notes"]))


class WindowExistsHandler(private.WindowExistsHandler):
    def set_default_headers(self) -> None:
        self.set_header(SERVER_HEADER, self.settings["id"])


class PanesHandler(private.PageStateHandler):
    def post(self) -> None:
        body = json.loads(self.request.body)
        page = sanitize_page_name(body["eid"])
        pane = decode_pane(body["pane"])
        self.discard_closed_window(page, pane.window)
        windows = self.get_retained_windows(page)
        self.apply_messages(page, self.settings["state"].update_pane(page, pane, body["is_saved"], windows))
        self.set_header("Content-Type", "text/plain; charset=UTF-8")
        self.finish(pane.window)


class ColorsHandler(private.PageStateHandler):
    """Receives the colors, by run ID, that a tab displayed before it lost its connection."""

    def post(self) -> None:
        try:
            colors = json.loads(self.request.body)
            is_valid = all(re.fullmatch("#[0-9a-f]{6}", color) for color in colors.values())
        except (ValueError, TypeError, AttributeError):
            is_valid = False
        if not is_valid:
            raise web.HTTPError(400, reason="The body must map run IDs to colors of the form #rrggbb")
        state = self.settings["state"]
        _free_closed_panes(self)
        for page, messages in state.restore_colors(colors).items():
            self.apply_messages(page, messages)


class VideoListHandler(web.RequestHandler):
    async def get(self, sub_run_id: str, split: str) -> None:
        try:
            rank = int(self.get_argument("rank"))
            selected_episode = int(self.get_argument("near", "-1"))
        except ValueError:
            raise web.HTTPError(400) from None
        videos = await asyncio.to_thread(self.settings["state"].list_videos, sub_run_id, split, rank)
        items = [
            {
                "episode": video.episode,
                "file": video.file,
                "address": self.request.path + quote(video.file),
                "text": str(video),
            }
            for video in _select_videos(videos, selected_episode)
        ]
        self.finish({"videos": items})


def _select_videos(videos: Sequence[VideoEntry], selected_episode: int) -> list[VideoEntry]:
    """Select videos for a menu: an even sample, plus all near `selected_episode` or, without one, near the end."""
    stride = math.ceil(len(videos) / MAX_LISTED_VIDEOS)
    selected_index = next(
        (index for index, video in enumerate(videos) if video.episode == selected_episode), len(videos)
    )
    return [video for index, video in enumerate(videos) if index % stride == 0 or abs(index - selected_index) <= stride]


class VideoFileHandler(web.StaticFileHandler):
    """Serves only the videos of displayed runs. The URL needs the run ID, which only the dashboard reveals."""

    async def get(self, path: str, include_body: bool = True) -> None:
        sub_run_id, split, name = path.split("/", 2)
        files = self.settings["state"].get_files(sub_run_id, split)
        if not (files and split in SPLIT_LABELS and parse_video_name(name, sub_run_id)):
            raise web.HTTPError(404)
        self.root = str(files.videos)
        await super().get(name, include_body)

    def compute_etag(self) -> None:
        """Disable ETags, because Tornado would cache a hash of every file that it serves."""
