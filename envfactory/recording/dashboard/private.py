"""All uses of Visdom's internals, for the version that pyproject.toml pins."""

import asyncio
import contextlib
import json
import re
import sys
from collections.abc import Callable, Iterable, Mapping
from types import SimpleNamespace
from typing import Any

from tornado.web import ErrorHandler
from tornado.websocket import WebSocketClosedError
from visdom.server import app
from visdom.server.handlers import base_handlers, socket_handlers, web_handlers
from visdom.utils import server_utils, shared_utils

from envfactory.recording.dashboard.comparison import merge_plots
from envfactory.recording.dashboard.mean_traces import with_mean_traces

WindowExistsHandler = web_handlers.ExistsHandler
VIDEO_MESSAGE = re.compile(r'{"command": "window", "version": \d+, "id": "video-[^"]*"')


def make_application(port: int, static_directory: str, is_allowed: Callable[[Any], bool]) -> Any:
    """Return Visdom's Tornado application, which serves `static_directory` and keeps its pages in memory."""

    class Application(app.Application):
        def find_handler(self, request: Any, **kwargs: Any) -> Any:
            if not is_allowed(request):
                return self.get_handler_delegate(request, ErrorHandler, {"status_code": 403})
            return super().find_handler(request, **kwargs)

    app.tornado_settings["static_path"] = static_directory
    server_utils.MAX_ENV_NAME_LEN = sys.maxsize  # A comparison would replace longer page names with indices.
    application = Application(port, env_path=None)
    # Visdom stores closed windows only in files, so without `env_path` it could not restore them.
    undo_stacks: dict[str, list[Any]] = {}
    application.storage.load_undo = lambda page: list(undo_stacks.get(page, ()))
    application.storage.save_undo = undo_stacks.__setitem__
    application.storage.clear_undo = lambda page: undo_stacks.pop(page, None)
    return application


def get_handler_arguments(application: Any) -> dict[str, Any]:
    return {"server_state": application.server_state}


class PageStateHandler(base_handlers.BaseHandler):
    """A request handler that can read and modify Visdom's pages."""

    def get_windows(self) -> dict[str, Mapping[str, Any]]:
        """Return the windows by page name and window ID."""
        return {page: content["jsons"] for page, content in self.state.items()}

    def get_retained_windows(self, page: str) -> set[str]:
        """Return the IDs of the windows of `page` that are open, or that Undo Close can restore."""
        return {*self.get_windows().get(page, ()), *(window for window, _ in self.storage.load_undo(page))}

    def discard_closed_window(self, page: str, window: str) -> None:
        """Remove `window` from the undo stack of `page`, so that Undo Close cannot replace newer content."""
        stack = self.storage.load_undo(page)
        remaining = [entry for entry in stack if entry[0] != window]
        if len(remaining) < len(stack):
            self.storage.save_undo(page, remaining)
            server_utils.broadcast_undo_state(self, page, self.storage)

    def apply_messages(self, page: str, messages: Iterable[tuple[str, dict[str, Any]]]) -> None:
        """Apply each message to `page` as if it had been posted to its endpoint, unless its window is closed."""
        is_new = page not in self.state
        closed_windows = {window for window, _ in self.storage.load_undo(page)}
        updated_plots = set()
        for endpoint, body in messages:
            if body["win"] in closed_windows:
                continue
            if endpoint == "update":
                updated_plots.add(body["win"])
            if endpoint == "events":
                server_utils.register_window(self, server_utils.window(body), page)
            elif not self._patch_trace(page, body):
                web_handlers.UpdateHandler.wrap_func(self, {"eid": page, **body})
        for window in updated_plots.intersection(self.get_windows().get(page, ())):
            self._update_means(page, window)
        self.clear()  # Discard the responses that Visdom's handlers have written.
        if is_new:  # Visdom does not broadcast a new page whose first window is a plot.
            server_utils.broadcast_envs(self)

    def _patch_trace(self, page: str, body: dict[str, Any]) -> bool:
        """Add a trace or replace its points, and return whether that completes the update.

        Visdom would copy and diff the entire plot, which cannot keep up with tens of runs.
        """
        plot = self.get_windows().get(page, {}).get(body["win"])
        if plot is None or body.get("delete"):
            return False
        traces = plot["content"]["data"]
        (new_trace,) = body["data"]
        index = next((index for index, trace in enumerate(traces) if trace["name"] == body["name"]), None)
        if index is None:
            changes = {f"/content/data/{len(traces)}": new_trace}
            traces.append(new_trace)
        elif body["append"]:
            return False
        else:
            changes = {
                f"/content/data/{index}/{axis}": new_trace[axis]
                for axis in "xy"
                if new_trace[axis] != traces[index][axis]
            }
            traces[index] |= {axis: new_trace[axis] for axis in "xy"}
        self._broadcast_changes(page, plot, changes)
        return not body["append"]

    def _update_means(self, page: str, window: str) -> None:
        """Recompute the mean traces of a plot, and send only the changed fields if its traces are the same."""
        plot = self.get_windows()[page][window]
        old_traces = plot["content"]["data"]
        new_traces = with_mean_traces(old_traces)
        plot["content"]["data"] = new_traces
        changes: dict[str, Any] = {"/content/data": new_traces}
        if [trace["name"] for trace in old_traces] == [trace["name"] for trace in new_traces]:
            changes = {
                f"/content/data/{index}/{key}": value
                for index, trace in enumerate(new_traces)
                for key, value in trace.items()
                if value != old_traces[index].get(key)
            }
        self._broadcast_changes(page, plot, changes)

    def _broadcast_changes(self, page: str, plot: dict[str, Any], changes: dict[str, Any]) -> None:
        """Send `changes`, which has new values by JSON pointer, to the tabs that show `plot`."""
        if changes:
            plot.update(version=plot["version"] + 1, contentID=shared_utils.get_rand_id())
            changes = changes | {"/version": plot["version"], "/contentID": plot["contentID"]}
            patch = [{"op": "add", "path": path, "value": value} for path, value in changes.items()]
            web_handlers.UpdateHandler.broadcast_window_update(self, {"win": plot["id"]}, page, plot, patch)

    def write_text(self, body: str) -> None:
        """Discard `body`. Visdom's implementation would finish the request."""


class TabSocketHandler(socket_handlers.SocketHandler):
    """Sends one message at a time. A slow browser tab skips videos, which would otherwise accumulate in memory."""

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        self._pending_messages: dict[object, str] = {}
        self._sender: asyncio.Task[None] | None = None
        super().__init__(*args, **kwargs)

    def write_message(self, message: str) -> None:
        video = VIDEO_MESSAGE.match(message)
        self._pending_messages[video[0] if video else object()] = message
        if self._sender is None or self._sender.done():
            self._sender = asyncio.create_task(self._send_pending_messages())

    async def _send_pending_messages(self) -> None:
        while self._pending_messages:
            with contextlib.suppress(WebSocketClosedError):
                oldest_key = next(iter(self._pending_messages))
                future = super().write_message(self._pending_messages.pop(oldest_key))
                if future:
                    await future


class _InjectedHeadHandler(base_handlers.BaseHandler):
    def get(self, pages: str) -> None:
        """Render the page, even if no run has posted to it yet."""
        self.render("index.html", wrap_socket=False)

    def render_string(self, template_name: str, **kwargs: Any) -> bytes:
        page = super().render_string(template_name, **kwargs)
        return page.replace(b"</head>", self.settings["head"].encode() + b"</head>")


class EnvPageHandler(_InjectedHeadHandler, web_handlers.EnvHandler):
    pass


class ComparePageHandler(_InjectedHeadHandler, web_handlers.CompareHandler):
    async def post(self, pages: str) -> None:
        """Send a tab every plot of `pages`. Visdom would omit those that the first page lacks."""
        body = json.loads(self.request.body)
        socket = self.subs.get(body["sid"])
        if socket is None:
            return
        names = [server_utils.escape_eid(name) for name in pages.split("+")]
        plots = merge_plots({name: self.state[name]["jsons"] for name in names if name in self.state})
        for plot in plots:
            socket.write_message(json.dumps(plot, cls=server_utils.NanSafeEncoder))
        # Visdom still compares images, and implements Show All Windows.
        messages: list[str] = []
        collector = SimpleNamespace(write_message=messages.append)
        server_utils.compare_envs(self.state, names, collector, self.storage, body.get("show_all", False), warmed=True)
        replaced_ids = {"window_compare_legend", *(plot["id"] for plot in plots)}
        for message in messages:
            if json.loads(message).get("id") not in replaced_ids:
                socket.write_message(message)
        socket.eid = names
