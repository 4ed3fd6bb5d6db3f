"""Keeps a Visdom server up to date with a page, from a background thread.

Visdom's own client has no read timeout, prints a traceback per failure, and does not install on Python 3.11.
"""

import http.client
import ipaddress
import json
import logging
import math
import threading
import time
import urllib.error
import urllib.request
from collections.abc import Mapping
from typing import Any
from urllib.parse import urlsplit

from envfactory.recording.visdom.panes import Pane, PlotPane, RunStyle, VideoPane, encode_pane

logger = logging.getLogger("envfactory")

POST_INTERVAL = 2.0
REQUEST_TIMEOUT = 10.0
CLOSE_TIMEOUT = 2.0
MIN_VIDEO_INTERVAL = 5.0
"""The minimum seconds that a video plays before a newer one replaces it."""
RESEND_INTERVAL = 30.0
"""Unchanged curves are resent at this interval: after a server restart, another process may recreate their plot."""
PANES_ENDPOINT = "envfactory/panes"
SERVER_HEADER = "Envfactory-Panes-2"
"""The dashboard server returns its ID in this header. Increment the number whenever `encode_pane` changes its keys."""
INVALID_REPLY_MESSAGE = "the reply is not from a Visdom server with login disabled"


class VisdomClient:
    """Posts panes without a queue: `panes` holds only the latest state, and each round posts what has changed."""

    def __init__(self, url: str, page_name: str, panes: Mapping[str, Pane], is_saved: bool = False) -> None:
        """Start posting. `is_saved` marks panes from files, over which those of the live run take precedence."""
        self._url = url
        self._page_name = page_name
        self._panes = panes
        self._is_saved = is_saved
        self._server_id: str | None = None
        self._sent_panes: dict[str, tuple[Pane, float]] = {}
        self._has_warned = self._is_aborted = False
        self._closing = threading.Event()
        proxies: dict[str, str] | None = {} if is_loopback(url) else None
        self._opener = urllib.request.build_opener(urllib.request.ProxyHandler(proxies))
        self._thread = threading.Thread(target=self._post_until_closed, name="envfactory-visdom", daemon=True)
        self._thread.start()

    def close(self, timeout: float | None = None) -> None:
        self._closing.set()
        try:
            self._thread.join(timeout or CLOSE_TIMEOUT)
        finally:
            self._is_aborted = True
        if self._thread.is_alive():
            self._warn_once("the request timed out")

    def _post_until_closed(self) -> None:
        while not self._is_aborted:
            is_final = self._closing.is_set()
            try:
                self._post_changes(is_final)
            except (OSError, ValueError, http.client.HTTPException) as error:
                self._warn_once(error)
                if not isinstance(error, urllib.error.HTTPError):  # The server may restart with an older page.
                    self._sent_panes.clear()
            if is_final:
                return
            self._closing.wait(POST_INTERVAL)

    def _post_changes(self, is_final: bool) -> None:
        self._check_server()
        for key, pane in dict(self._panes).items():
            sent_pane, send_time = self._sent_panes.get(key, (None, -math.inf))
            age = time.monotonic() - send_time
            if pane is sent_pane and not (isinstance(pane, PlotPane) and age > RESEND_INTERVAL):
                continue
            if isinstance(sent_pane, VideoPane) and age < MIN_VIDEO_INTERVAL and not is_final:
                continue
            if self._server_id:
                messages = [(PANES_ENDPOINT, {"pane": encode_pane(pane), "is_saved": self._is_saved})]
            else:
                messages = pane.make_messages(RunStyle.from_sub_run(pane.sub_run))
            for endpoint, body in messages:
                if self._is_aborted:
                    return
                if self._post_message(endpoint, body)[0] != pane.window:
                    raise ValueError(INVALID_REPLY_MESSAGE)
            self._sent_panes[key] = pane, time.monotonic()

    def _check_server(self) -> None:
        """Detect a server restart by a new server ID or, on a stock Visdom server, by a missing pane."""
        windows = sorted(
            self._sent_panes, key=lambda key: isinstance(self._sent_panes[key][0], PlotPane)
        )  # Other processes may recreate a plot.
        exists, server_id = self._post_message("win_exists", {"win": windows[0] if windows else ""})
        if exists not in ("true", "false"):
            raise ValueError(INVALID_REPLY_MESSAGE)
        if exists == "false" or server_id != self._server_id:
            self._sent_panes.clear()
        self._server_id = server_id

    def _post_message(self, endpoint: str, body: dict[str, Any]) -> tuple[str, str | None]:
        """Post `body`, and return the reply with the server's ID, which is None for a stock Visdom server."""
        data = json.dumps({"eid": self._page_name, **body}).encode()
        request = urllib.request.Request(f"{self._url}/{endpoint}", data, {"Content-Type": "application/json"})
        try:
            with self._opener.open(request, timeout=REQUEST_TIMEOUT) as reply:
                return reply.read(1000).decode(errors="replace"), reply.headers[SERVER_HEADER]
        except urllib.error.HTTPError as error:
            error.close()
            raise

    def _warn_once(self, cause: object) -> None:
        if not self._has_warned:
            self._has_warned = True
            logger.warning(
                "Cannot post to Visdom at %s (%s). The run continues, and its page fills once the server responds. "
                "`envfactory dashboard` starts one.",
                self._url,
                getattr(cause, "reason", cause),
            )


def is_loopback(url: str) -> bool:
    host = urlsplit(url).hostname or ""
    try:
        address = ipaddress.ip_address(host)
    except ValueError:
        return host.rstrip(".").rpartition(".")[2] == "localhost"
    return address.is_loopback or address.is_unspecified
