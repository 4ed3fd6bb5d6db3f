"""Queries about other processes. Unlike psutil's methods, they tolerate a process that exits during the query."""

from pathlib import Path

import psutil


def query_process(process, method_name, default):
    """Call a psutil method such as "cmdline". Return `default` if the process has exited."""
    try:
        return getattr(process, method_name)()
    except psutil.NoSuchProcess:
        return default


def is_alive(process):
    return process.is_running() and query_process(process, "status", psutil.STATUS_ZOMBIE) != psutil.STATUS_ZOMBIE


def have_exited(processes):
    return not any(map(is_alive, processes))


def get_descendants(pid=None):
    """Return all descendants of `pid`, or of the current process."""
    return set(psutil.Process(pid).children(recursive=True))


def find_by_name(name):
    """Return the live descendants whose program is called `name`."""
    return {
        process for process in get_descendants() if query_process(process, "name", None) == name and is_alive(process)
    }


def find_by_command_line(text):
    """Return the live descendants whose command line contains `text`."""
    return {process for process in get_descendants() if text in " ".join(query_process(process, "cmdline", []))}


def get_sockets(processes):
    return [connection for process in processes for connection in query_process(process, "net_connections", [])]


def get_listening_addresses(processes):
    return [connection.laddr for connection in get_sockets(processes) if connection.status == psutil.CONN_LISTEN]


def get_resident_bytes(process):
    memory_info = query_process(process, "memory_info", None)
    return memory_info.rss if memory_info else 0


def find_doom_files(processes):
    """Return the message queues and shared memory files of the Doom engines among `processes`."""
    paths = []
    for process in processes:
        command = query_process(process, "cmdline", [])
        if "+viz_instance_id" in command:
            instance_id = command[command.index("+viz_instance_id") + 1]
            paths.extend(Path("/dev/shm").glob(f"*{instance_id}"))
    return paths
