"""Benchmark results as a Markdown table and as a bar chart."""

import statistics
from pathlib import Path
from typing import Any

from envfactory.core.errors import require_module

Results = list[dict[str, Any]]


def format_table(results: Results) -> str:
    """Format `results` in Markdown. A peer's column holds envfactory's step rate divided by the peer's."""
    peers = list_peers(results)
    rows = [
        [result["workload"], str(result["num_envs"]), format_rate(result), *format_ratios(result["ratios"], peers)]
        for result in results
    ]
    for title, means in compute_suite_means(results).items():
        rows.append([f"**{title}**", "", "", *format_ratios(means, peers)])
    return format_markdown(["Workload", "Envs", "Steps/s", *(f"x {peer}" for peer in peers)], rows)


def format_markdown(header: list[str], rows: list[list[str]]) -> str:
    """Return a Markdown table whose first column is left-aligned, and whose other columns are right-aligned."""
    rows = [header, ["---"] + ["--:"] * (len(header) - 1), *rows]
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    return "\n".join("| " + " | ".join(map(str.ljust, row, widths)) + " |" for row in rows)


def list_peers(results: Results) -> list[str]:
    """Return the name of each peer that has a ratio in `results`."""
    return list(dict.fromkeys(peer for result in results for peer in result["ratios"]))


def format_rate(result: dict[str, Any]) -> str:
    """Format envfactory's median step rate."""
    return f"{statistics.median(result['rates']['envfactory']):,.0f}" if result["rates"] else "not installed"


def format_ratios(ratios: dict[str, float], peers: list[str]) -> list[str]:
    """Return a table cell for each of `peers`."""
    return [f"{ratios[peer]:.2f}" if peer in ratios else "" for peer in peers]


def format_summary(result: dict[str, Any]) -> str:
    """Format one result as a progress line."""
    ratios = "".join(f", {ratio:.2f} x {peer}" for peer, ratio in result["ratios"].items())
    return f"{result['workload']}, {result['num_envs']} envs: {format_rate(result)} steps/s{ratios}"


def compute_suite_means(results: Results) -> dict[str, dict[str, float]]:
    """Compute the geometric mean ratio for each suite and peer. The overall mean weights all suites equally."""
    means = {}
    for suite in dict.fromkeys(result["suite"] for result in results if result["suite"]):
        suite_ratios = [result["ratios"] for result in results if result["suite"] == suite]
        means[f"{suite}, geometric mean"] = _compute_geometric_means(suite_ratios)
    if len(means) > 1:
        common_peers = set.intersection(*map(set, means.values()))
        overall_means = _compute_geometric_means(list(means.values()))
        means["all suites"] = {peer: mean for peer, mean in overall_means.items() if peer in common_peers}
    return means


def _compute_geometric_means(ratio_dicts: list[dict[str, float]]) -> dict[str, float]:
    peers = {peer for ratios in ratio_dicts for peer in ratios}
    return {peer: statistics.geometric_mean(ratios[peer] for ratios in ratio_dicts if peer in ratios) for peer in peers}


def save_chart(results: Results, path: Path) -> None:
    """Save an image with one bar chart of median step rates per workload."""
    results = [result for result in results if result["rates"]]
    row_count = max(1, (len(results) + 1) // 2)
    figure = require_module("matplotlib.figure", "dashboard").Figure((10, 2.1 * row_count), layout="constrained")
    for index, result in enumerate(results, 1):
        rates = {name: statistics.median(round_rates) for name, round_rates in reversed(result["rates"].items())}
        axes = figure.add_subplot(row_count, 2, index)
        colors = ["#d9541e" if name == "envfactory" else "#9aa5b1" for name in rates]
        bars = axes.barh(list(rates), list(rates.values()), color=colors)
        axes.bar_label(bars, fmt="{:,.0f}", padding=3)
        axes.set_title(f"{result['workload']}, {result['num_envs']} envs (steps/s)", loc="left", fontsize=10)
        axes.set(xticks=[], xlim=(0, 1.2 * max(rates.values())))
        axes.spines[["top", "right", "bottom"]].set_visible(False)
    figure.savefig(path, dpi=100)
