"""Adds the mean and the band of each seed group to the Plotly traces of a plot."""

import zlib
from collections import defaultdict
from collections.abc import Container, Sequence
from typing import Any

import numpy as np

from envfactory.recording.seed_groups import (
    BAND_OPACITY,
    MeanCurve,
    compute_mean_curve,
    find_seed_groups,
)
from envfactory.recording.sub_runs import RunIdentity
from envfactory.recording.visdom.panes import DISABLE_NOTES, escape_plotly_text, round_values

Trace = dict[str, Any]
MEAN_RANK, RUN_RANK, AVERAGED_RUN_RANK = range(1, 4)
"""The order in the legend."""


def with_mean_traces(traces: Sequence[Trace]) -> list[Trace]:
    """Return `traces` with up-to-date means at the end. dashboard.js hides the runs that are averaged."""
    traces = [trace for trace in traces if not _get_meta(trace).get("is_mean")]
    traces_by_run: defaultdict[str, list[Trace]] = defaultdict(list)
    for trace in traces:
        if _get_meta(trace).get("identity") and trace["x"]:
            traces_by_run[trace["legendgroup"]].append(trace)
    run_ids = list(traces_by_run)
    identities = [RunIdentity(*traces_by_run[run_id][0]["meta"]["identity"]) for run_id in run_ids]
    mean_traces = []
    averaged_ids = set()
    for group in find_seed_groups(identities):
        member_ids = [run_ids[index] for index in group.indices]
        averaged_ids.update(member_ids)
        members = [trace for run_id in member_ids for trace in traces_by_run[run_id]]
        for index, split in enumerate(sorted({trace["meta"]["key"] for trace in members})):
            split_members = [trace for trace in members if trace["meta"]["key"] == split]
            curve = compute_mean_curve([(trace["x"], trace["y"]) for trace in split_members])
            line_style = split_members[0]["line"] | {"color": members[0]["line"]["color"], "width": 2}
            band, line = _make_traces(curve, group.label, split, line_style)
            mean_traces += [band, line | {"showlegend": index == 0}]
    return [_mark_trace(trace, averaged_ids) for trace in traces] + mean_traces


def _mark_trace(trace: Trace, averaged_ids: Container[str]) -> Trace:
    if not _get_meta(trace).get("identity"):
        return trace
    is_averaged = trace["legendgroup"] in averaged_ids
    rank = AVERAGED_RUN_RANK if is_averaged else RUN_RANK
    return trace | {"meta": trace["meta"] | {"is_averaged": is_averaged}, "legendrank": rank}


def _get_meta(trace: Trace) -> dict[str, Any]:
    meta = trace.get("meta")
    return meta if isinstance(meta, dict) else {}  # Other programs may post any value.


def _make_traces(curve: MeanCurve, label: str, split: str, line_style: dict[str, Any]) -> tuple[Trace, Trace]:
    """Return the band and the line."""
    name = escape_plotly_text(label) + (", validation" if split == "val" else "")
    common: Trace = {"type": "scatter", "legendgroup": f"mean-{zlib.crc32(label.encode())}", **DISABLE_NOTES}
    common |= {"meta": {"is_mean": True}, "legendrank": MEAN_RANK}
    is_finite = np.isfinite(curve.mean + curve.deviation)
    x, mean, deviation, _ = (column[is_finite] for column in curve)
    red, green, blue = bytes.fromhex(line_style["color"].removeprefix("#"))
    band = common | {
        "name": f"{name}, band",
        "x": np.append(x, x[::-1]).tolist(),
        "y": round_values(np.append(mean + deviation, (mean - deviation)[::-1]).tolist()),
        "mode": "none",
        "fill": "toself",
        "fillcolor": f"rgba({red},{green},{blue},{BAND_OPACITY})",
        "hoverinfo": "skip",
        "showlegend": False,
    }
    line = common | {
        "name": name,
        "x": curve.x.tolist(),
        "y": round_values(curve.mean.tolist()),
        "customdata": curve.run_count.tolist(),
        "hovertemplate": "(%{x}, %{y}), runs: %{customdata}",
        "hoverlabel": {"namelength": -1},
        "mode": "lines+markers",
        "line": line_style,
        "marker": {"size": 3, "maxdisplayed": 40},
    }
    return band, line
