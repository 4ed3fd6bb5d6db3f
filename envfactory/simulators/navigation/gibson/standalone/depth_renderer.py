"""Runs Gibson's `depth_render` executable."""

from __future__ import annotations

import os
import socket
import subprocess
from pathlib import Path

import numpy as np
import zmq

_POLL_INTERVAL_MS = 200


class DepthRenderer:
    """One `depth_render` process, for one mesh and one image size. It listens on a loopback port."""

    def __init__(self, install_directory: Path, scene_directory: str, size: tuple[int, int], fov: float) -> None:
        # The process reads its shaders from the working directory. Mesa rejects `5000f`, which makes every depth 1.
        for shader in install_directory.glob("*shader"):
            Path(shader.name).write_bytes(shader.read_bytes().replace(b"5000f", b"5000.0"))
        # The system does not assign a bound port again, so no other renderer can receive this one's requests.
        self._port_reservation = socket.socket()
        self._port_reservation.bind(("127.0.0.1", 0))
        self._port_reservation.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        self.port = self._port_reservation.getsockname()[1]
        self._size = size
        self._log_path = Path(f"renderer-{self.port}.log")
        height, width = size
        arguments = ["--modelpath", scene_directory, "-h", height, "-w", width, "-f", np.degrees(fov), "-p", self.port]
        command = [str(install_directory / "depth_render"), *map(str, arguments)]
        # With an OpenGL version override, which envpool's football tasks set, Mesa omits functions that it needs.
        variables = {name: value for name, value in os.environ.items() if not name.endswith("_VERSION_OVERRIDE")}
        with self._log_path.open("wb") as log_file:
            self._process = subprocess.Popen(command, stdout=log_file, stderr=log_file, env=variables)
        self._socket = zmq.Context.instance().socket(zmq.REQ)
        self._socket.connect(f"tcp://127.0.0.1:{self.port}")

    def render(self, position: np.ndarray, rotation: np.ndarray) -> np.ndarray:
        """Return the depth in metres along the view axis, with 0 where no surface is hit."""
        camera_matrix = [*np.column_stack([rotation, position]).flat, 0, 0, 0, 1]
        self._socket.send_string(" ".join(map(str, camera_matrix)))
        while not self._socket.poll(_POLL_INTERVAL_MS):
            if self._process.poll() is not None:
                raise RuntimeError(
                    f"Gibson's renderer exited with status {self._process.returncode}. It needs EGL and OpenGL: on "
                    "Debian or Ubuntu, apt-get install libgl1 libegl1 libegl-mesa0 libgl1-mesa-dri. Its output: "
                    + self._log_path.read_text(errors="replace")[-1000:]
                )
        return np.frombuffer(self._socket.recv(), np.float32).reshape(self._size)

    def close(self) -> None:
        self._process.kill()
        self._process.wait()
        self._socket.close(0)
        self._port_reservation.close()
