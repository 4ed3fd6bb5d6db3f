"""Tracks the runs that post to the dashboard server, and merges the panes of their processes."""

import dataclasses
import os
import time
from collections import defaultdict
from collections.abc import Container, Iterator, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from urllib.parse import quote

from envfactory.recording.curve import STEPS
from envfactory.recording.logs.run_files import RunFiles
from envfactory.recording.logs.timeline import VideoEntry, read_videos
from envfactory.recording.sub_runs import SubRun, disambiguate_names, get_color, group_runs
from envfactory.recording.visdom.layout import disambiguate_labels
from envfactory.recording.visdom.panes import Message, Pane, PlotPane, RunStyle, VideoPane


@dataclass
class SubRunPanes:
    """The latest panes that one sub-run has posted to one page."""

    sub_run: SubRun
    panes: dict[str, Pane] = field(default_factory=dict)
    """By window ID."""
    live_windows: set[str] = field(default_factory=set)
    """The windows that the live process has posted, as opposed to those loaded from its files."""
    last_post_time: float | None = None
    """The Unix time of the live process's last post."""
    task_name: str = ""
    steps: float = 0


class DashboardState:
    """Gives each run one color and one curve per plot, over all its processes and its saved files."""

    def __init__(self) -> None:
        self.pages: defaultdict[str, dict[str, SubRunPanes]] = defaultdict(dict)
        """By page name and sub-run ID."""
        self._runs: dict[str, list[list[SubRun]]] = {}
        self._traces: dict[tuple[str, str, str], list[dict]] = {}
        """The displayed traces, by page name, window ID and run ID."""
        self._colors: dict[str, str] = {}
        self._restored_colors: dict[str, str] = {}
        """The colors that runs had on an earlier server, by run ID. No other run gets them."""
        self._labels: dict[str, str] = {}
        self._task_names: dict[str, str] = {}
        self._directories: dict[str, Path] = {}

    def update_pane(self, page: str, pane: Pane, is_saved: bool, windows: Container[str]) -> list[Message]:
        """Store `pane`, and return the messages that update Visdom's page, which currently has `windows`."""
        self.remove_closed_panes(page, windows)
        sub_run = pane.sub_run
        if sub_run.directory and os.path.isdir(sub_run.directory):  # A live run may be on another machine.
            self._directories[sub_run.id] = Path(sub_run.directory)
        entry = self.pages[page].setdefault(sub_run.id, SubRunPanes(sub_run))
        if not is_saved:
            entry.live_windows.add(pane.window)
            entry.last_post_time = time.time()
        elif pane.window in entry.live_windows:
            return []
        entry.panes[pane.window] = pane
        speed = pane.curves.get("speed") if isinstance(pane, PlotPane) else None
        if speed is not None or not entry.task_name:  # The speed plot names all tasks of the run.
            entry.task_name = pane.task_name
        if speed:
            entry.steps = speed.points[-1, STEPS]
        self._task_names.setdefault(pane.task_id, pane.task_name)
        messages = list(self._regroup_runs(page)) if len(entry.panes) == 1 else []
        run = next(run for run in self._runs[page] if entry.sub_run in run)
        messages += self._draw_pane(page, run, pane)
        if len(run) > 1:  # One sub-run's episode lengths shift the info values of the others.
            plots = {window: plot for plots in self._get_plots(page, run) for window, plot in plots.items()}
            for plot in plots.values():
                if plot.length_window == pane.window:
                    messages += self._draw_pane(page, run, plot)
        return messages

    def restore_colors(self, colors: Mapping[str, str]) -> dict[str, list[Message]]:
        """Assign `colors`, which is keyed by run ID, and return the messages that redraw each affected page."""
        self._restored_colors |= colors
        changed_ids = {
            run_id
            for run_id, color in self._colors.items()
            if color != colors.get(run_id) and (run_id in colors or color in colors.values())
        }
        for run_id in changed_ids:
            del self._colors[run_id]
            if run_id not in colors:
                self._restored_colors.pop(run_id, None)
        return {
            page: [message for run in runs if run[0].id in changed_ids for message in self._draw_run(page, run)]
            for page, runs in self._runs.items()
            if self.pages[page]
        }

    def remove_closed_panes(self, page: str, windows: Container[str]) -> None:
        """Free the panes that are not in `windows`. They reappear only if they are posted again."""
        entries = self.pages[page]
        for entry in list(entries.values()):
            closed_windows = [window for window in entry.panes if window not in windows]
            for window in closed_windows:
                del entry.panes[window]
                entry.live_windows.discard(window)
                self._traces.pop((page, window, entry.sub_run.id), None)
            if not entry.panes:
                del entries[entry.sub_run.id]

    def list_runs(self, page: str) -> list[tuple[RunStyle, list[SubRunPanes]]]:
        """Return the style and the panes of each run on `page`."""
        entries = self.pages[page]
        runs = []
        for run in self._runs.get(page, ()):
            run_entries = [entries[sub_run.id] for sub_run in run if sub_run.id in entries]
            if run_entries:
                runs.append((self._get_style(run), run_entries))
        return runs

    def get_files(self, sub_run_id: str, split: str) -> RunFiles | None:
        """Return the files of a sub-run, or None if its directory is not on this machine."""
        if sub_run_id not in self._directories:
            return None
        return RunFiles(self._directories[sub_run_id] / split, sub_run_id)

    def list_videos(self, sub_run_id: str, split: str, rank: int) -> list[VideoEntry]:
        """Return the videos of `rank` that exist on disk. This reads files, so it runs on another thread."""
        files = self.get_files(sub_run_id, split)
        if not files:
            return []
        videos = [video for video in read_videos(files) if video.rank == rank]
        for entries in list(self.pages.values()):
            if videos or sub_run_id not in entries:
                continue
            for pane in list(entries[sub_run_id].panes.values()):
                if isinstance(pane, VideoPane) and pane.videos[-1].rank == rank:
                    videos = list(pane.videos)
        file_names = set(os.listdir(files.videos)) if files.videos.is_dir() else set()
        return [video for video in videos if video.file in file_names]

    def _regroup_runs(self, page: str) -> Iterator[Message]:
        """Regroup the sub-runs after a new one has posted. For example, replica 1 can post before replica 0."""
        entries = self.pages[page]
        old_runs = self._runs.get(page, [])
        new_runs = group_runs(entry.sub_run for entry in entries.values())
        self._runs[page] = new_runs
        for run in old_runs:
            if run in new_runs:
                continue
            for trace_page, window, run_id in list(self._traces):
                if trace_page == page and run_id == run[0].id:
                    yield from _make_delete_messages(window, self._traces.pop((page, window, run_id)))
        run_ids = {run[0].id for runs in self._runs.values() for run in runs}
        self._colors = {run_id: color for run_id, color in self._colors.items() if run_id in run_ids}
        old_labels = self._labels
        self._labels = {run_id: label for run_id, label in old_labels.items() if run_id in run_ids}
        self._labels |= disambiguate_labels([run[0] for run in new_runs])
        for run in new_runs:
            if run not in old_runs or old_labels.get(run[0].id) != self._labels[run[0].id]:
                yield from self._draw_run(page, run)

    def _draw_run(self, page: str, run: list[SubRun]) -> Iterator[Message]:
        entries = [self.pages[page][sub_run.id] for sub_run in run if sub_run.id in self.pages[page]]
        panes = {window: pane for entry in entries for window, pane in entry.panes.items()}
        for pane in panes.values():
            yield from self._draw_pane(page, run, pane)

    def _get_plots(self, page: str, run: list[SubRun]) -> list[dict[str, PlotPane]]:
        """Return the plots of each sub-run of `run`, by window."""
        entries = [self.pages[page][sub_run.id] for sub_run in run if sub_run.id in self.pages[page]]
        return [{key: pane for key, pane in entry.panes.items() if isinstance(pane, PlotPane)} for entry in entries]

    def _get_style(self, run: list[SubRun]) -> RunStyle:
        run_id = run[0].id
        if run_id not in self._colors:
            used_colors = [*self._colors.values(), *self._restored_colors.values()]
            # `get_color` has a finite range, so the search is bounded, and then reuses a color.
            candidates = map(get_color, range(len(used_colors) + 1))
            free_color = next((color for color in candidates if color not in used_colors), get_color(len(used_colors)))
            self._colors[run_id] = self._restored_colors.get(run_id, free_color)
        return RunStyle(run_id, self._labels[run_id], self._colors[run_id], run[0].identity)

    def _draw_pane(self, page: str, run: list[SubRun], pane: Pane) -> list[Message]:
        style = self._get_style(run)
        messages = []
        if isinstance(pane, PlotPane):
            pane = pane.merge_sub_runs(self._get_plots(page, run))
            key = (page, pane.window, style.id)
            traces = pane.make_traces(style)
            if self._traces.get(key, traces) != traces:  # An update changes only the points, so recreate the traces.
                messages = _make_delete_messages(pane.window, self._traces[key])
            self._traces[key] = traces
        elif isinstance(pane, VideoPane) and pane.sub_run.id in self._directories:
            base_url = f"/envfactory/videos/{quote(pane.sub_run.id, safe='')}/{pane.split}"
            latest_video = pane.videos[-1]
            source = pane.source or f"{base_url}/{quote(latest_video.file)}"
            pane = dataclasses.replace(pane, source=source, list_url=f"{base_url}/?rank={latest_video.rank}")
        # Visdom compares pages by the titles of their plots.
        pane = dataclasses.replace(pane, task_name=disambiguate_names(self._task_names)[pane.task_id])
        return messages + pane.make_messages(style)


def _make_delete_messages(window: str, traces: list[dict]) -> list[Message]:
    return [("update", {"win": window, "name": trace["name"], "delete": True, "data": []}) for trace in traces]
