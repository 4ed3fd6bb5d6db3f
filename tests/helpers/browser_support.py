"""Helpers for the tests that drive the dashboard in a browser."""

import contextlib
import socket
import socketserver
import threading

from support import wait_until


@contextlib.contextmanager
def forward_port(url):
    """Relay TCP connections from another loopback port to `url`, as `ssh -L` does, and yield the new URL."""

    def copy_bytes(source, destination):
        with contextlib.suppress(OSError):
            while data := source.recv(65536):
                destination.sendall(data)
        with contextlib.suppress(OSError):
            destination.shutdown(socket.SHUT_RDWR)

    class Handler(socketserver.BaseRequestHandler):
        def handle(self):
            with socket.create_connection(("127.0.0.1", int(url.rpartition(":")[2]))) as upstream:
                threading.Thread(target=copy_bytes, args=[upstream, self.request], daemon=True).start()
                copy_bytes(self.request, upstream)

    with socketserver.ThreadingTCPServer(("127.0.0.1", 0), Handler) as relay:
        relay.daemon_threads = True
        threading.Thread(target=relay.serve_forever, daemon=True).start()
        try:
            yield f"http://localhost:{relay.server_address[1]}"
        finally:
            relay.shutdown()


def locate_pane(tab, title):
    return tab.locator(".react-grid-item", has=tab.locator(".bar", has_text=title))


def get_traces(tab, title, field="y"):
    script = f"plots => plots[0]?.data?.map(trace => trace.{field})"
    return locate_pane(tab, title).locator(".js-plotly-plot").evaluate_all(script)


def get_subjects(tab):
    """Return the subject of each pane, in reading order."""
    script = """panes => panes
        .map(pane => [pane.getBoundingClientRect(), pane.querySelector('.bar > div.pull-right').textContent])
        .sort(([a], [b]) => a.y - b.y || a.x - b.x).map(([_, title]) => title)"""
    titles = tab.locator(".react-grid-item").evaluate_all(script)
    return [title.rpartition(": ")[2].partition(",")[0] for title in titles]


def wait_for_playing(video):
    wait_until(lambda: video.evaluate("video => video.currentTime > 0 && video.loop && !video.paused"))
