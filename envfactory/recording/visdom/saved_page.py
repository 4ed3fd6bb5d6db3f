"""Posts a saved run to the dashboard, with the panes that it had while live."""

import dataclasses
from pathlib import Path

from envfactory.recording.logs.run_files import RunFiles
from envfactory.recording.logs.saved_runs import SavedRun
from envfactory.recording.logs.saved_sub_run import SavedSubRun
from envfactory.recording.sink import Sink
from envfactory.recording.sub_runs import SubRun
from envfactory.recording.visdom import layout
from envfactory.recording.visdom.client import VisdomClient
from envfactory.recording.visdom.panes import Pane, sanitize_page_name

POST_TIMEOUT = 60.0


def show_run(run: SavedRun, url: str, default_page: str) -> str:
    """Post `run` to the dashboard server at `url`, and return the name of its page.

    A run that posted to Visdom keeps its page, because it may still be posting. Other runs go to `default_page`.
    """
    options = run.record["options"]
    if options.get("visdom_url") and isinstance(options.get("visdom_name"), str):
        page = options["visdom_name"]
        name = Path(str(options.get("log_dir"))).name
    else:
        page = default_page
        name = "" if run.sub_runs[0].logs[0].is_native else run.sub_runs[0].name
    for sub_run in run.sub_runs:
        label = layout.format_run_label(run.record, name)
        metadata = dataclasses.replace(
            sub_run.metadata, group_key=layout.get_group_key(run.record), label=label, identity=run.get_identity()
        )
        panes = {pane.window: pane for pane in _make_panes(run, sub_run, metadata)}
        VisdomClient(url, sanitize_page_name(page), panes, is_saved=True).close(POST_TIMEOUT)
    return page


def _make_panes(run: SavedRun, sub_run: SavedSubRun, metadata: SubRun) -> list[Pane]:
    tasks = run.record["tasks"]
    panes = []
    logs = {log.split: log for log in sub_run.logs}
    for (split, rank), videos in sub_run.videos.items():
        task = tasks[Sink(run.record, range(1)).get_task_index(rank) if run.sub_runs[0].has_record else 0]
        try:
            mp4 = (RunFiles(logs[split].path.parent, sub_run.name).videos / videos[-1].file).read_bytes()
        except OSError:  # Earlier videos may still exist.
            mp4 = b""
        panes.append(layout.make_video_pane(metadata, task, split, videos, mp4, ""))
    task_splits = [(task, split) for task in tasks for split in logs]
    panes += layout.make_plot_panes(metadata, run.record, task_splits, sub_run.curve_set)
    if sub_run.has_record and metadata.first_rank == 0:
        panes.append(layout.make_settings_pane(metadata, run.record))
    return panes
