"""Parsing and validation of ViZDoom's .cfg files. The engine skips invalid lines, and hangs on a missing map."""

import re
import zipfile
from dataclasses import dataclass, field
from pathlib import Path

import vizdoom

from envfactory.core.errors import OptionError
from envfactory.simulators.doom.wad import EditableWad, Wad
from envfactory.utils.names import normalize_name

FREEDOOM = Path(vizdoom.root_path, "freedoom2.wad")
SCENARIO_DIRECTORY = Path(vizdoom.scenarios_path)
RESOLUTIONS = {
    (int(name.partition("X")[2]), int(name[4:].partition("X")[0])): value
    for name, value in vizdoom.ScreenResolution.__members__.items()
}
"""The engine's screen resolutions, by (height, width)."""
_STATEMENT = re.compile(r"(\w+)[ \t]*(\+?=)(\s*\{[^{}]*\}|.*)|\S.*")
_NETWORK_FLAGS = {"-host", "-join", "-deathmatch", "-altdeath"}
_FILE_FLAGS = {"-file", "-deh", "-bex", "+exec"}


@dataclass
class Config:
    """A scenario's configuration. Paths are absolute, since the engine runs in a temporary directory."""

    statements: list[str] = field(default_factory=list)
    game_wad: Path = FREEDOOM
    scenario_wad: Path | None = None
    ini: Path | None = None
    map: str | None = None
    resolution: tuple[int, int] | None = None
    """Height and width."""

    def make_game(self) -> vizdoom.DoomGame:
        """Return a `DoomGame` with this configuration, without starting it."""
        game = vizdoom.DoomGame()
        game.set_config("\n".join(self.statements))
        game.set_doom_game_path(str(self.game_wad))
        game.set_doom_scenario_path(str(self.scenario_wad or ""))
        game.set_doom_map(self.map or "MAP01")
        if self.resolution:
            game.set_screen_resolution(RESOLUTIONS[self.resolution])
        return game

    def load_editable_wad(self) -> EditableWad | None:
        """Return the scenario's WAD, or None unless the selected map is in the UDMF format."""
        if not self.scenario_wad or not self.map or _is_archive(self.scenario_wad):
            return None
        return Wad(self.scenario_wad).make_editable(self.map)

    def select_map(self, name: str | None) -> None:
        """Set `map` to `name`, else to the .cfg file's map, else to MAP01 or the WAD's first map."""
        wad = self.scenario_wad if self.scenario_wad and _list_maps(self.scenario_wad) else self.game_wad
        maps = _list_maps(wad)
        default_map = maps[0] if maps and "MAP01" not in maps else "MAP01"
        self.map = (name or self.map or default_map).strip().upper()
        if self.map not in maps:
            raise OptionError(f"{wad} has no map {self.map!r}. Its maps: {', '.join(maps) or 'none'}.")


def read_config(path: Path) -> Config:
    """Parse the .cfg file at `path`, and raise `OptionError` for an invalid line or a missing file."""
    if not path.is_file():
        raise OptionError(f"There is no Doom configuration file {path}.")
    text = re.sub(r"(?m)(^|[ \t])#.*", "", path.read_text("utf-8-sig", errors="replace"))
    if "\0" in text:
        raise OptionError(f"{path} is not plain text. Save it as UTF-8.")
    config = Config()
    game = vizdoom.DoomGame()
    for match in _STATEMENT.finditer(text):
        line_number = text.count("\n", 0, match.start()) + 1
        location = f"{path}, line {line_number}"
        key = normalize_name(match[1] or "")
        value = (match[3] or "").strip()
        if key == "doomscenariopath":
            config.scenario_wad = _find_file(value, [path.parent, SCENARIO_DIRECTORY], location)
        elif key == "doomgamepath":
            config.game_wad = _find_file(value, [path.parent, FREEDOOM.parent], location)
        elif key == "doomconfigpath":
            config.ini = path.parent / value
        elif key == "doommap":
            config.map = value
        else:
            words = _resolve_game_args(value, path.parent, location) if key == "gameargs" else value.split()
            statement = f"{match[1]} {match[2]} {' '.join(words)}"
            if not key or not game.set_config(statement):
                excerpt = " ".join(match[0].split())[:200]
                raise OptionError(f"{location}: ViZDoom cannot parse {excerpt!r}. Check the key and its value.")
            config.statements.append(statement)
            if key == "screenresolution":
                config.resolution = game.get_screen_height(), game.get_screen_width()
    if not game.get_available_buttons():
        raise OptionError(f"{path} gives the agent no actions. Add a line like: available_buttons = {{ ATTACK }}")
    return config


def _find_file(name: str, directories: list[Path], location: str) -> Path:
    for directory in directories:
        path = directory / Path(name.strip("\"'")).expanduser()
        if path.is_file():
            return path
    raise OptionError(f"{location}: there is no file {name!r}. A relative path starts from {directories[0]}.")


def _resolve_game_args(value: str, directory: Path, location: str) -> list[str]:
    """Split `value` into words with absolute paths. The engine would silently ignore a missing file."""
    words = value.split()
    flag = ""
    for index, word in enumerate(words):
        if word[0] in "+-":
            flag = word.lower()
            if flag in _NETWORK_FLAGS:
                raise OptionError(
                    f"{location}: multiplayer games are not supported, because their engine listens on every network "
                    f"interface. Remove {value!r}."
                )
        elif flag in _FILE_FLAGS:
            words[index] = str(_find_file(word, [directory, Path.cwd()], location))
            if len(words[index].split()) > 1:
                raise OptionError(f"{location}: game_args cannot contain a path with spaces. Move {words[index]!r}.")
    return words


def _is_archive(path: Path) -> bool:
    return path.suffix.lower() != ".wad" and zipfile.is_zipfile(path)


def _list_maps(path: Path) -> list[str]:
    if _is_archive(path):
        with zipfile.ZipFile(path) as archive:
            return re.findall(r"(?m)^MAPS/(.+)\.WAD$", "\n".join(archive.namelist()).upper())
    return Wad(path).list_maps()
