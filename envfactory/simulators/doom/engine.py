"""One running Doom engine."""

import ctypes
import functools
import shutil
from collections.abc import Collection
from typing import Any

import vizdoom

from envfactory.ipc.cpu_affinity import SameCoreAffinity
from envfactory.ipc.signals import block_job_signals
from envfactory.simulators.doom.config import Config
from envfactory.simulators.doom.launcher import get_launcher
from envfactory.simulators.doom.wad import EditableWad
from envfactory.simulators.doom.watchdog import ENGINE_KILLED_MESSAGE, MainProcessWatchdog, WorkerWatchdog, is_running


class Engine:
    """An engine process with no time limit, which renders the screen and the other buffers that `sensors` names."""

    def __init__(
        self, config: Config, sensors: Collection[str], wad: EditableWad | None, in_main_process: bool
    ) -> None:
        """Start the engine. `wad`, if not None, replaces the scenario WAD of `config`."""
        self._launcher: Any = get_launcher(vizdoom.exe_path)
        game = config.make_game()
        self.game = game
        game.set_vizdoom_path(self._launcher.path)
        game.set_config(
            {
                "mode": vizdoom.Mode.PLAYER,
                "window_visible": False,
                "episode_timeout": 0,  # At its own timeout the engine returns no final frame.
                "screen_format": vizdoom.ScreenFormat.RGB24,
                "depth_buffer_enabled": "depth" in sensors,
                "labels_buffer_enabled": "segmentation" in sensors,
                "automap_buffer_enabled": "map" in sensors,
            }
            | dict.fromkeys(_DISABLED_FEATURES, False)
        )
        self._is_automap_enabled = "map" in sensors
        if wad:
            path = self._launcher.directory / f"scenario-{id(self)}.wad"
            self._replace_text = functools.partial(wad.replace_text, path, wad.save(path))
            game.set_doom_scenario_path(str(path))
        if config.ini and config.ini.is_file():
            # An engine rewrites its .ini file on exit, so each engine gets a copy.
            ini_copy = shutil.copyfile(config.ini, self._launcher.directory / f"{id(self)}.ini")
            game.set_doom_config_path(str(ini_copy))
        with block_job_signals():  # The engine inherits the signal mask, as does the ViZDoom thread that waits for it.
            game.init()
        self._pid = self._launcher.find_engine_pid(game.get_instance_id())
        self._watchdog = MainProcessWatchdog(self._pid) if in_main_process else WorkerWatchdog(self._pid)
        self._same_core = SameCoreAffinity(self._pid, *self._watchdog.threads)

    def start_episode(self, seed: int, map_text: str | None) -> None:
        self._watchdog.call(self._check_alive)  # This also waits for a step that Ctrl-C has left running.
        if map_text:
            self._replace_text(map_text)
        self.game.set_seed(seed)
        with self._same_core:
            self._watchdog.call(self.game.new_episode)

    def press_buttons(self, buttons: list[float], tics: int) -> float:
        """Hold `buttons` for `tics` tics and return the reward. Only the last tic is rendered."""
        with self._same_core:
            return self._watchdog.call(self.game.make_action, buttons, tics)

    def set_automap_enabled(self, enabled: bool) -> None:
        """Pause or resume the automap, which takes a third of a step. The engine must have started with it."""
        if enabled != self._is_automap_enabled:
            self._is_automap_enabled = enabled
            self._check_alive()
            self.game.send_game_command(f"viz_automap {enabled:d}")  # The setter has no effect after `init()`.

    def _check_alive(self) -> None:
        """Raise if the engine has exited. This must precede any call that the watchdog cannot guard."""
        if not is_running(self._pid):
            raise RuntimeError(ENGINE_KILLED_MESSAGE)

    def close(self) -> None:
        try:
            if is_running(self._pid):
                self.game.close()
            else:  # `close()` and the destructor could hang, so leak the object. The reaper removes its files.
                ctypes.pythonapi.Py_IncRef(ctypes.py_object(self.game))
        finally:
            self._watchdog.stop()
            self._launcher = None


_DISABLED_FEATURES = (
    "audio_buffer_enabled",
    "sound_enabled",
    "notifications_buffer_enabled",
    "objects_info_enabled",
    "sectors_info_enabled",
    "render_all_frames",
)
