"""Renders the list of runs at the dashboard's root URL."""

import time
from collections.abc import Iterable, Sequence
from html import escape
from urllib.parse import quote

from envfactory.recording.dashboard.state import DashboardState, SubRunPanes
from envfactory.recording.visdom.panes import RunStyle

HEAD_HTML = '<link rel="stylesheet" href="/envfactory/dashboard.css"><script src="/envfactory/dashboard.js"></script>'
"""The elements that are added to the head of each page."""
COLUMNS = ("Page", "Run", "Task", "Steps", "Last posted", "Directory")
NO_RUNS_HTML = "No run has posted yet. Pass <code>visdom=True</code>, or try <code>envfactory run ID --visdom</code>."


def render_run_list(state: DashboardState, pages: Iterable[str], notes: Sequence[str]) -> str:
    """Return the HTML of the list. `pages` names all Visdom pages with panes, including those of other programs."""
    rows = []
    for page in sorted(pages):
        link = f'<a href="/env/{quote(page, safe="")}">{escape(page)}</a>'
        checkbox = f'<input type="checkbox" value="{escape(page)}" aria-label="Compare {escape(page)}">'
        run_cells = [_render_cells(*run) for run in state.list_runs(page)]
        if not run_cells:
            run_cells = [[""] * (len(COLUMNS) - 1)]
        for index, cells in enumerate(run_cells):
            rows.append("".join(f"<td>{cell}</td>" for cell in ["" if index else f"{checkbox} {link}", *cells]))
    head = "".join(f"<th>{name}</th>" for name in COLUMNS)
    body = "".join(f"<tr>{row}</tr>" for row in rows)
    table = f"<table><tr>{head}</tr>{body}</table>" if rows else f"<p>{NO_RUNS_HTML}"
    return f"""<!doctype html><html lang="en"><head><meta charset="utf-8"><title>envfactory runs</title>
<link rel="icon" href="/static/favicon.png">{HEAD_HTML}</head><body class="envfactory-runs"><h1>Runs</h1>
<div id="runs">{table}</div>
<p>Runs of one task on one page share its plots. To compare pages, select two or more.
<button id="compare" disabled>Compare</button></p>
{"".join(f'<p class="note">{escape(note)}</p>' for note in notes)}</body></html>"""


def _render_cells(style: RunStyle, sub_runs: list[SubRunPanes]) -> list[str]:
    steps = sum(sub_run.steps for sub_run in sub_runs)
    last_post_time = max((sub_run.last_post_time for sub_run in sub_runs if sub_run.last_post_time), default=None)
    return [
        f'<span style="color:{style.color}">■</span> {escape(style.label)}',
        escape(sub_runs[0].task_name),
        f"{steps:,.0f}" if steps else "",
        time.strftime("%b %d %H:%M:%S", time.localtime(last_post_time)) if last_post_time else "",
        escape(sub_runs[0].sub_run.directory),
    ]
