"""Start a Visdom server that shows live or finished runs.

It listens on the loopback interface only, keeps its pages in memory, and runs until Ctrl-C.
"""

import argparse
import contextlib
import signal
from pathlib import Path


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("log_dirs", nargs="*", type=Path, metavar="LOG_DIR", help="show the runs in these directories")
    parser.add_argument(
        "--port", type=int, default=8097, help="port to listen on; 0 selects a free port (default: %(default)s)"
    )


def main(arguments: argparse.Namespace) -> int:
    from envfactory.recording.dashboard import get_page_url, serve_dashboard
    from envfactory.recording.logs.saved_runs import find_runs, get_short_names, print_problem
    from envfactory.recording.visdom.saved_page import show_run

    problems: list[str] = []
    try:
        runs = find_runs(arguments.log_dirs, problems.append)
    finally:
        for problem in problems:
            print_problem(problem)
    directory_names = get_short_names(runs)
    with serve_dashboard(arguments.port, problems) as address, contextlib.suppress(KeyboardInterrupt):
        pages = [(run.directory, show_run(run, address, directory_names[run.directory])) for run in runs]
        lines = [f"Visdom is at {address} until you press Ctrl-C."]
        lines += [f"{directory}: {get_page_url(address, page)}" for directory, page in dict.fromkeys(pages)]
        print("\n".join(lines), flush=True)
        while True:
            signal.pause()
    return 0
