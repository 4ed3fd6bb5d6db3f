"""Redirects MuJoCo's warnings to the debug log.

Some standard models load with a deprecation warning, which MuJoCo prints once per env and writes to MUJOCO_LOG.TXT.
"""

import contextlib
import logging
import sys
from collections.abc import Iterator


@contextlib.contextmanager
def redirect_warnings_to_log() -> Iterator[None]:
    mujoco = sys.modules.get("mujoco")
    if mujoco is None:
        yield
        return
    previous_handler = mujoco.get_mju_user_warning()
    mujoco.set_mju_user_warning(lambda message: logging.getLogger("envfactory").debug("MuJoCo: %s", message))
    try:
        yield
    finally:
        mujoco.set_mju_user_warning(previous_handler)
