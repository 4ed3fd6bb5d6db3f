"""Merges the plots of several pages."""

import secrets
from collections.abc import Mapping
from typing import Any

from envfactory.recording.dashboard.mean_traces import with_mean_traces


def merge_plots(pages: Mapping[str, Mapping[str, Any]]) -> list[dict[str, Any]]:
    """Return one Visdom window per plot title in `pages`, which has the windows by page name and window ID.

    Each trace name starts with its page name and an underscore, as in Visdom's own comparisons. Seed groups
    are formed over all pages.
    """
    merged: dict[str, dict[str, Any]] = {}
    for page, windows in pages.items():
        for window in windows.values():
            title = window.get("title")
            if window.get("type") != "plot" or not title:
                continue
            if title not in merged:
                is_id_used = any(plot["id"] == window["id"] for plot in merged.values())
                layout = (window["content"].get("layout") or {}) | {"showlegend": True}
                merged[title] = window | {
                    "id": f"{page}_{window['id']}" if is_id_used else window["id"],
                    "i": len(merged),
                    "has_compare": True,
                    "contentID": secrets.token_hex(8),
                    "content": {"data": [], "layout": layout},
                }
            merged[title]["content"]["data"] += [
                trace | {"name": f"{page}_{trace.get('name', '')}"} for trace in window["content"]["data"]
            ]
    for plot in merged.values():
        plot["content"]["data"] = with_mean_traces(plot["content"]["data"])
    return list(merged.values())
