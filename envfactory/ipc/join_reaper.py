"""Runs a command in the process group of a `ProcessGroupReaper`.

    join_reaper.py DIRECTORY PROCESS_GROUP_ID CLEANUP_GLOB COMMAND...

COMMAND runs in a subdirectory of the reaper's DIRECTORY. CLEANUP_GLOB matches the files that it creates elsewhere.
This script runs without site packages, for a fast start, so it imports only the standard library.
"""

import contextlib
import glob
import os
import sys

CLEANUP_SUFFIX = ".cleanup"
"""The suffix of the files in a reaper's directory that each hold a glob pattern of further files to delete."""


def launch_command(directory: str, process_group_id: str, cleanup_glob: str, *command: str) -> None:
    """Register `cleanup_glob` in the file `<directory>/<pid><CLEANUP_SUFFIX>`, then execute `command`."""
    try:
        os.setpgid(0, int(process_group_id))
        working_directory = os.path.join(directory, str(os.getpid()))
        with open(working_directory + CLEANUP_SUFFIX, "w") as cleanup_file:
            cleanup_file.write(cleanup_glob)
        os.makedirs(working_directory, exist_ok=True)
        os.chdir(working_directory)
    except OSError:  # The reaper has exited, so its process group or directory no longer exists.
        for path in glob.glob(cleanup_glob):
            with contextlib.suppress(OSError):
                os.remove(path)
        raise SystemExit(1) from None
    os.execv(command[0], command)


if __name__ == "__main__":
    launch_command(*sys.argv[1:])
