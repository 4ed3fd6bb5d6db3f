"""Run Atari, MuJoCo, dm_control and Doom with random actions, and show their videos and curves in the dashboard."""

import argparse
import contextlib
import errno
import signal
import sys
from pathlib import Path

from envfactory import cli
from envfactory.recording.dashboard import get_page_url, serve_dashboard

RUN_NAME = "demo"
DEFAULT_PORT = 8097
FLAGS_BY_ENV_ID = {
    "Atari_Breakout": [],
    "Mujoco_HalfCheetah-v5": ["--max-episode-steps=200"],
    "dm_walker.walk": ["--max-episode-steps=300"],
    "Doom_HealthGathering": ["--repeat=4"],
}


def start_dashboard(stack: contextlib.ExitStack, port: int | None) -> str | None:
    """Start the dashboard, and return its address, or None if it is unavailable."""
    try:
        return stack.enter_context(serve_dashboard(DEFAULT_PORT if port is None else port))
    except (ImportError, OSError) as error:
        if port is None and getattr(error.__cause__, "errno", None) == errno.EADDRINUSE:
            return start_dashboard(stack, 0)
        if port is not None and not isinstance(error, ImportError):
            sys.exit(str(error))
        print(f"There is no dashboard. {error} The demo continues, and writes its videos to files.")
        return None


def main() -> int:
    parser = argparse.ArgumentParser(prog="scripts/demo", description=__doc__)
    parser.add_argument("--seconds", type=float, default=10, help="duration per simulator (default: %(default)s)")
    parser.add_argument("--log-dir", type=Path, default="runs", help="output directory (default: %(default)s)")
    parser.add_argument(
        "--port", type=int, help=f"dashboard port (default: {DEFAULT_PORT}, or a free port if it is in use)"
    )
    parser.add_argument("--exit", action="store_true", help="exit when done; by default the dashboard keeps running")
    arguments = parser.parse_args()

    with contextlib.ExitStack() as stack:
        common_flags = [
            f"--seconds={arguments.seconds}",
            f"--log-dir={arguments.log_dir}",
            f"--name={RUN_NAME}",
            "--num-val=1",
        ]
        address = start_dashboard(stack, arguments.port)
        if address:
            common_flags += ["--visdom", f"--visdom-server={address}"]
            print(f"Open {get_page_url(address, RUN_NAME)} to watch.")
        failed_ids = []
        for env_id, extra_flags in FLAGS_BY_ENV_ID.items():
            print(flush=True)
            exit_code = cli.main(["run", env_id, *common_flags, *extra_flags])
            if exit_code == cli.INTERRUPTED_EXIT_CODE:
                return exit_code
            if exit_code:
                failed_ids.append(env_id)

        run_directory = arguments.log_dir.expanduser() / RUN_NAME
        video_count = len(list(run_directory.glob("*/videos/*.mp4")))
        print(f"\n{video_count} videos and the episode logs are in {run_directory.absolute()}")
        if failed_ids:
            print(f"Failed: {', '.join(failed_ids)}. Run `envfactory check` for details.")
        if address and not arguments.exit:
            print(f"The dashboard runs at {get_page_url(address, RUN_NAME)} until you press Ctrl-C.", flush=True)
            with contextlib.suppress(KeyboardInterrupt):
                while True:
                    signal.pause()
    return 1 if failed_ids else 0


if __name__ == "__main__":
    sys.exit(main())
