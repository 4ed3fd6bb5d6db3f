"""Runs a Visdom server on the loopback interface, in a helper process that exits with this one."""

import asyncio
import contextlib
import errno
import importlib.metadata
import importlib.util
import logging
import socket
import sys
import threading
import warnings
from collections.abc import Iterator, Sequence
from concurrent.futures import Future
from pathlib import Path
from urllib.parse import quote

from envfactory.config.validation import check_int
from envfactory.core.errors import MissingDependency, require_module
from envfactory.ipc.child import WorkerError
from envfactory.ipc.helper_process import HelperProcess
from envfactory.recording.dashboard.assets import prepare_static_directory
from envfactory.recording.visdom.panes import sanitize_page_name


@contextlib.contextmanager
def serve_dashboard(port: int = 8097, notes: Sequence[str] = ()) -> Iterator[str]:
    """Run the dashboard server for the duration of a `with` block.

    The server listens on 127.0.0.1, keeps its pages in memory and saves none of them. The first start downloads the
    scripts of Visdom's web page into the user's cache directory. It needs Python 3.12 and the `dashboard` extra.

    Args:
        port: The TCP port. 0 selects a free port.
        notes: Lines of text to show below the list of runs.

    Yields:
        The server's URL, which can be passed as `visdom_server`.

    Raises:
        TypeError: If `port` is not an integer.
        ValueError: If `port` is not between 0 and 65535.
        MissingDependency: If Visdom is not installed, or its scripts cannot be downloaded.
        OSError: If `port` is in use, or the server fails to start.

    Example:
        >>> from envfactory.recording.dashboard import serve_dashboard
        >>> with serve_dashboard(port=0) as url:
        ...     url.startswith("http://127.0.0.1:")
        True
    """
    check_int("port", port, 0, 65535)
    spec = importlib.util.find_spec("visdom")
    if spec is None or spec.origin is None:
        if sys.version_info < (3, 12):
            raise MissingDependency("Visdom's server needs Python 3.12 or newer. Runs on 3.11 can still post to one.")
        require_module("visdom", "dashboard")
    assert spec
    assert spec.origin
    with contextlib.ExitStack() as stack:
        with _create_listener(port) as listener:
            static_directory = prepare_static_directory(Path(spec.origin).parent, importlib.metadata.version("visdom"))
            server = stack.enter_context(contextlib.closing(HelperProcess(DashboardServer, [listener.fileno()])))
            try:
                server.call("start", [listener.fileno(), str(static_directory), notes])
            except WorkerError as error:
                raise OSError(f"The Visdom server {error}") from None
            url = f"http://127.0.0.1:{listener.getsockname()[1]}"
        yield url


def get_page_url(server: str, visdom_name: str) -> str:
    """Return the URL of a run's page.

    Args:
        server: The server's URL, as yielded by `serve_dashboard`.
        visdom_name: The run's `visdom_name`.

    Returns:
        The URL to open in a browser.
    """
    return f"{server}/env/{quote(sanitize_page_name(visdom_name), safe='')}"


def _create_listener(port: int) -> socket.socket:
    """Return a socket bound to `port`. Visdom would fall back to a random port that runs do not post to."""
    try:
        return socket.create_server(("127.0.0.1", port))
    except OSError as error:
        cause = "it is in use" if error.errno == errno.EADDRINUSE else error.strerror
        raise type(error)(
            f"Cannot listen on port {port}: {cause}. Choose another with --port, and pass it as visdom_port."
        ) from error


class DashboardServer:
    """Runs Visdom in the helper process."""

    def start(self, descriptor: int, static_directory: str, notes: Sequence[str]) -> None:
        """Serve on the listening socket `descriptor` from a background thread."""
        # Only this process needs Visdom, which is slow to import and reconfigures logging on import.
        from tornado.httpserver import HTTPServer

        from envfactory.recording.dashboard.server import make_application

        async def serve() -> None:
            try:
                listener = socket.socket(fileno=descriptor)
                listener.setblocking(False)
                HTTPServer(make_application(listener.getsockname()[1], static_directory, notes)).add_socket(listener)
            except Exception as error:
                started.set_exception(error)
            else:
                started.set_result(None)
                await asyncio.Event().wait()

        warnings.simplefilter("ignore")  # Visdom warns that it saves no pages.
        logging.disable(logging.WARNING)
        started: Future[None] = Future()
        threading.Thread(target=asyncio.run, args=[serve()], daemon=True).start()
        started.result()

    def close(self) -> None:
        """Do nothing: the server thread ends with the process."""
