"""The paths of a run's files."""

import glob
from pathlib import Path
from typing import NamedTuple


class RunFiles(NamedTuple):
    """The files of one split of a run."""

    directory: Path
    run_id: str
    backup_suffix: str = ""
    """The suffix of the backup files that a restore creates."""

    @property
    def log(self) -> Path:
        return self.directory / f"{self.run_id}.monitor.csv{self.backup_suffix}"

    @property
    def timeline(self) -> Path:
        return self.directory / f"{self.run_id}.timeline.jsonl{self.backup_suffix}"

    @property
    def videos(self) -> Path:
        return self.directory / "videos"

    def list_versions(self) -> list["RunFiles"]:
        """Return these files, followed by their backups, newest first."""
        logs = sorted(self.directory.glob(f"{glob.escape(self.log.name)}.*.bak"), reverse=True)
        return [self, *(self._replace(backup_suffix=log.name.removeprefix(self.log.name)) for log in logs)]
