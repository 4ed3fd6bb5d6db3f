"""The panes of a page, and their conversion to idempotent messages of Visdom's wire protocol."""

import dataclasses
import html
import json
import math
import re
import zlib
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from envfactory.recording.curve import EMPTY_CURVE, TRAINING_STEP_CURVES, Curve, merge_curves, sum_speeds
from envfactory.recording.logs.timeline import VideoEntry
from envfactory.recording.sub_runs import RunIdentity, SubRun, get_color

Message = tuple[str, dict[str, Any]]
"""An endpoint, and the body to post to it without the `eid`."""

METRIC_LABELS = {"r": "episode return", "l": "episode length"}
_INFO_WINDOW_PREFIX = "info-"
SPLIT_LABELS = {"train": "training", "val": "validation"}
WIDTH = 371
HEIGHT = 336
"""Visdom's default plot size, in pixels."""
CAPTION_HEIGHT = 38
VIDEO_WIDTH_RANGE = 265, 1000
"""The limits of a video pane's width. All panes have one height, or the grid would move them up out of order."""
DISABLE_NOTES = {"scene": "scene"}
"""Plotly ignores this in a 2D trace, and Visdom then omits its notes button. Visdom recreates that button on each
update, so Plotly 3.7 rebuilds the plot, and two overlapping updates undo each other until the tab freezes."""
_FILL_STYLE = "position:absolute;inset:0"


class RunStyle(NamedTuple):
    """The label and color of a run in every pane."""

    id: str
    label: str
    color: str
    identity: RunIdentity | None = None
    """With it, the dashboard server averages the run with those that differ only in their seed."""

    @classmethod
    def from_sub_run(cls, sub_run: SubRun) -> "RunStyle":
        """Return a style for a stock Visdom server, where each process is drawn separately."""
        label = f"{sub_run.label}, rank {sub_run.first_rank}" if sub_run.first_rank else sub_run.label
        return cls(sub_run.id, label, get_color(zlib.crc32(sub_run.id.encode())))


@dataclass(frozen=True, eq=False)
class Pane:
    """The content that one sub-run contributes to one Visdom window."""

    sub_run: SubRun
    window: str
    task_id: str
    task_name: str
    subject: str

    def make_messages(self, style: RunStyle) -> list[Message]:
        """Return the messages that create or update the window."""
        raise NotImplementedError

    def _make_text_messages(self, style: RunStyle, markup: str, width: int = WIDTH) -> list[Message]:
        """Return the messages of a text window. `markup` must be escaped: it is raw HTML, and event handlers run."""
        name = f'<div><span style="color:{style.color}">■</span> {self.subject}: {html.escape(style.label)}</div>'
        # This element fills the pane and has a separate scrollbar, because Visdom scrolls a text pane to its end.
        css = f"{_FILL_STYLE};padding:2px 6px;font-size:11px;line-height:16px;white-space:nowrap;overflow:hidden auto"
        content = f'<div class="envfactory mathjax_ignore" style="{css}">{name}{markup}</div>'
        options = {"title": f"{self.task_name}: {self.subject}, {style.label}", "width": width, "height": HEIGHT}
        return [("events", {"win": self.window, "opts": options, "data": [{"type": "text", "content": content}]})]


@dataclass(frozen=True, eq=False)
class TextPane(Pane):
    """A pane of static HTML."""

    markup: str

    def make_messages(self, style: RunStyle) -> list[Message]:
        return self._make_text_messages(style, self.markup)


@dataclass(frozen=True, eq=False)
class VideoPane(Pane):
    """The latest video of one rank."""

    split: str
    videos: Sequence[VideoEntry]
    """Oldest first. Videos before the latest are included only if no timeline lists them."""
    aspect_ratio: float
    source: str
    """The video's URL, which may be a data URL."""
    list_url: str = ""
    """The URL at which the dashboard server lists this rank's videos."""

    def make_messages(self, style: RunStyle) -> list[Message]:
        latest = self.videos[-1]
        file = latest.file or f"{self.sub_run.id}-rank{latest.rank}-episode{latest.episode:06d}.mp4"
        data = {"window": self.window, "file": file, "others": self.list_url}
        attributes = "".join(f' data-{name}="{html.escape(value)}"' for name, value in data.items())
        css = f"{_FILL_STYLE};top:{CAPTION_HEIGHT}px;width:100%;height:calc(100% - {CAPTION_HEIGHT}px);background:#000"
        video = f'<video autoplay loop muted playsinline controls style="{css}" src="{html.escape(self.source)}">'
        markup = f"{video}</video><envfactory-videos{attributes}>{latest}</envfactory-videos>"
        width = round(np.clip(self.aspect_ratio * (HEIGHT - CAPTION_HEIGHT), *VIDEO_WIDTH_RANGE))
        return self._make_text_messages(style, markup, width)


@dataclass(frozen=True, eq=False)
class PlotPane(Pane):
    """One run's curves in a plot that all runs of the task share."""

    curves: Mapping[str, Curve]
    """The "train" and "val" curves with the `TRAINING_STEP_CURVES`, or only the "speed" curve."""

    @property
    def length_window(self) -> str | None:
        """For the plot of a logged info key, the window of the task's episode lengths."""
        return get_plot_window("l", self.task_id) if self.window.startswith(_INFO_WINDOW_PREFIX) else None

    def merge_sub_runs(self, sub_run_plots: Sequence[Mapping[str, "PlotPane"]]) -> "PlotPane":
        """Return this window's plot for a whole run. `sub_run_plots` has the plots of each sub-run, by window."""
        plots = []
        lengths = []
        for windows in sub_run_plots:
            length_plot = windows.get(self.length_window or "")
            plot = windows.get(self.window) or (length_plot and length_plot._without_values())
            if plot:
                plots.append(plot)
                lengths.append(length_plot.curves if length_plot else {})
        start_times = [plot.sub_run.start_time for plot in plots]
        merged = {}
        for key in sorted({key for plot in plots for key in plot.curves}):
            curves = [plot.curves.get(key, EMPTY_CURVE) for plot in plots]
            if key == "speed":
                merged[key] = sum_speeds(curves, start_times)
            else:
                length_curves = [] if key in TRAINING_STEP_CURVES else [each.get(key, EMPTY_CURVE) for each in lengths]
                merged[key] = merge_curves(curves, start_times, length_curves)
        return dataclasses.replace(self, sub_run=plots[0].sub_run, curves=merged)

    def _without_values(self) -> "PlotPane":
        """Return the plot with only its `TRAINING_STEP_CURVES`."""
        curves = {key: curve for key, curve in self.curves.items() if key in TRAINING_STEP_CURVES}
        return dataclasses.replace(self, curves=curves)

    def make_traces(self, style: RunStyle) -> list[dict[str, Any]]:
        """Return Plotly traces without points. A run has one legend entry."""
        keys = [key for key in self.curves if key not in TRAINING_STEP_CURVES]
        legend_key = next((key for key in keys if self.curves[key]), keys[0])
        traces = []
        for key in keys:
            name = escape_plotly_text(style.label) + (", validation" if key == "val" else "")
            # Visdom identifies traces only by name.
            name += f'<span title="{zlib.crc32(style.id.encode()):08x}"></span>'
            line = {"color": style.color, "width": 1.5, "dash": "dot" if key == "val" else "solid"}
            marker = {"size": 3, "maxdisplayed": 40}
            trace = {"type": "scatter", "mode": "lines+markers", "line": line, "marker": marker, "x": [], "y": []}
            meta = {"name": name, "key": key, "identity": None if key == "speed" else style.identity}
            trace |= {"name": name, "meta": meta, "hoverlabel": {"namelength": -1}}
            traces.append(trace | DISABLE_NOTES | {"legendgroup": style.id, "showlegend": key == legend_key})
        return traces

    def make_messages(self, style: RunStyle) -> list[Message]:
        """Return the messages. They set no size, because Visdom would undo the user's resizing on each update."""
        unit = "minutes" if "speed" in self.curves else "steps"
        messages = []
        for trace in self.make_traces(style):
            key = trace["meta"]["key"]
            training_curves = [
                self.curves[name] for name in TRAINING_STEP_CURVES if name in self.curves and key == "val"
            ]
            x, y = self.curves[key].compute_xy(unit, *training_curves)
            x = [float(f"{value:.12g}") if unit == "steps" else round(value, 4) for value in x]
            # An empty append creates the plot and the trace if they are missing, and does not affect other traces.
            create_body = {"append": True, "data": [trace], "opts": {"title": f"{self.task_name}: {self.subject}"}}
            create_body |= {"layout": self._make_layout() if key == "val" else {}, "layout_create": self._make_layout()}
            points_body = {"append": False, "data": [{"type": "scatter", "x": x, "y": round_values(y)}]}
            messages += [
                ("update", {"win": self.window, "name": trace["name"], **body}) for body in (create_body, points_body)
            ]
        return messages

    def _make_layout(self) -> dict[str, Any]:
        """Return the Plotly layout. The margins are fixed, so a long legend scrolls instead of shrinking the plot."""
        if "speed" in self.curves:
            x_label = "minutes"
        elif "clock" in self.curves:
            x_label = "training steps (validation is dotted)"
        else:
            x_label = "training steps" if "train" in self.curves else "validation steps"
        y_label = escape_plotly_text(self.subject)
        y_range = "tozero" if "speed" in self.curves else "normal"
        legend = {"orientation": "h", "xref": "container", "x": 0.01, "yref": "container", "y": 0, "yanchor": "bottom"}
        return {
            "xaxis": {"title": {"text": x_label, "standoff": 4, "font": {"size": 11}}, "rangemode": "tozero"},
            "yaxis": {"title": {"text": y_label, "font": {"size": 11}}, "rangemode": y_range},
            "font": {"size": 10},
            "margin": {"l": 58, "r": 12, "t": 30, "b": 95, "autoexpand": False},
            "showlegend": True,
            "legend": legend | {"maxheight": 58, "tracegroupgap": 0},
        }


def get_plot_window(metric: str, task_id: str) -> str:
    """Return the window ID of a task's plot of `metric`, which is a column of the episode log."""
    if metric in METRIC_LABELS:
        return f"{METRIC_LABELS[metric].replace(' ', '-')}-{task_id}"
    return f"{_INFO_WINDOW_PREFIX}{metric.encode().hex()}-{task_id}"


def escape_plotly_text(text: str) -> str:
    """Escape `text`, in which Plotly would parse HTML tags and TeX."""
    return html.escape(text, quote=False).replace("$", "&#36;")


def round_values(values: Sequence[float]) -> list[float | None]:
    """Return `values` with six significant digits, and with None for those that JSON cannot represent."""
    return [float(f"{value:.6g}") if math.isfinite(value) else None for value in values]


def encode_pane(pane: Pane) -> dict[str, Any]:
    """Return `pane` as JSON data for the dashboard server. The keys are a wire format: see `client.SERVER_HEADER`."""
    sub_run = pane.sub_run
    data: dict[str, Any] = {
        "part": {
            "id": sub_run.id,
            "family": sub_run.group_key,
            "first_rank": sub_run.first_rank,
            "last_rank": sub_run.last_rank,
            "seed": sub_run.seed,
            "began": sub_run.start_time,
            "label": sub_run.label,
            "folder": sub_run.directory,
            "identity": sub_run.identity,
        },
        "window": pane.window,
        "task_id": pane.task_id,
        "task_name": pane.task_name,
        "subject": pane.subject,
    }
    if isinstance(pane, TextPane):
        return data | {"markup": pane.markup, "kind": "Text"}
    if isinstance(pane, VideoPane):
        return data | {
            "split": pane.split,
            "videos": pane.videos,
            "aspect": pane.aspect_ratio,
            "source": pane.source,
            "others": pane.list_url,
            "kind": "Player",
        }
    assert isinstance(pane, PlotPane)
    return data | {"curves": {key: curve.points.tolist() for key, curve in pane.curves.items()}, "kind": "Plot"}


def decode_pane(data: Mapping[str, Any]) -> Pane:
    """Rebuild a pane from the result of `encode_pane`."""
    sub_run_data = data["part"]
    sub_run = SubRun(
        id=sub_run_data["id"],
        group_key=sub_run_data["family"],
        first_rank=sub_run_data["first_rank"],
        last_rank=sub_run_data["last_rank"],
        seed=sub_run_data["seed"],
        start_time=sub_run_data["began"],
        label=sub_run_data["label"],
        directory=sub_run_data["folder"],
        identity=RunIdentity(*sub_run_data["identity"]) if sub_run_data["identity"] else None,
    )
    common_fields = (sub_run, data["window"], data["task_id"], data["task_name"], data["subject"])
    if data["kind"] == "Text":
        return TextPane(*common_fields, data["markup"])
    if data["kind"] == "Player":
        videos = [VideoEntry(*video) for video in data["videos"]]
        return VideoPane(*common_fields, data["split"], videos, data["aspect"], data["source"], data["others"])
    if data["kind"] == "Plot":
        curves = {key: Curve(np.reshape(points, (-1, 4))) for key, points in data["curves"].items()}
        return PlotPane(*common_fields, curves)
    raise ValueError(f"Unknown pane type {data['kind']!r}.")


def sanitize_page_name(visdom_name: str) -> str:
    """Return the Visdom environment name, without characters that the server changes or its page cannot open."""
    return re.sub(r"[/\\\n\r#?+]|%(?=[0-9a-fA-F]{2})", "_", visdom_name.strip())


def render_settings_table(record: Mapping[str, Any]) -> str:
    """Return a run record as an HTML table, without disabled or empty options."""
    options = {name: value for name, value in record["options"].items() if value or name == "seed"}
    rows = {key: record[key] for key in ("started", "run_id", "task_id") if key in record} | options
    rows |= record["simulator"]["settings"] | record["versions"]
    cells = "".join(
        f'<tr><td style="opacity:.65">{_escape_value(name)}</td><td>{_escape_value(value)}</td></tr>'
        for name, value in rows.items()
    )
    return f'<table style="width:100%;table-layout:fixed;white-space:normal;overflow-wrap:anywhere">{cells}</table>'


def _escape_value(value: Any) -> str:
    return html.escape(value if isinstance(value, str) else json.dumps(value, ensure_ascii=False))
