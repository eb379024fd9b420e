"""Draws the figures of a run. Its argument is the folder that has figures.json."""

from __future__ import annotations

import json
import statistics
import sys
from pathlib import Path

from matplotlib.figure import Figure

import collectives
import recovery
from figures import shown

Table = dict[str, dict[str, list[float]]]
OURS = "#0072b2"
COLOURS = {"reknit": OURS, "Gloo": "#d55e00", "Open MPI": "#009e73", "copy and add": "#777777"}


def all_reduce(tables: dict[str, Table]) -> Figure:
    figure = Figure(figsize=(10, 6.5), layout="constrained")
    names = [collectives.NATIVE, *collectives.THROUGH_TORCH]
    for name, axes in zip(names, figure.subplots(2, 2).flat, strict=True):
        rows = tables[name]
        for column in next(iter(rows.values())):
            samples, colour = [row[column] for row in rows.values()], COLOURS[column]
            axes.plot(
                list(rows), list(map(statistics.median, samples)), ".-", color=colour, label=column
            )
            axes.fill_between(
                list(rows),
                list(map(min, samples)),
                list(map(max, samples)),
                color=colour,
                alpha=0.2,
                linewidth=0,
            )
        axes.set(
            title=name.replace("`", "").removesuffix(" (µs)"), yscale="log", ylabel="µs a call"
        )
        axes.set_xticks(list(rows)[1::2] if len(rows) > 7 else list(rows))
        axes.grid(alpha=0.3)
        axes.legend()
    return figure


def stalls(table: Table) -> Figure:
    figure = Figure(figsize=(8, 3), layout="constrained")
    axes = figure.subplots()
    for name, row in sorted(table.items(), key=lambda it: statistics.median(it[1]["stall"])):
        samples, label = row["stall"], name.replace("`", "reknit ", 1).replace("`", "")
        median, colour = statistics.median(samples), OURS if "`" in name else "#999999"
        axes.barh(
            label, median, xerr=[[median - min(samples)], [max(samples) - median]], color=colour
        )
        axes.text(max(samples) * 1.1, label, shown(median), va="center")
    axes.set(xscale="log", xlim=(10, 1e5), xlabel="stall after kill -9 (ms), median and range")
    return figure


if __name__ == "__main__":
    folder = Path(sys.argv[1])
    found = json.loads((folder / "figures.json").read_text())["tables"]
    if collectives.NATIVE in found:
        all_reduce(found).savefig(folder / "all-reduce.png", dpi=90)
    if recovery.TABLE in found:
        stalls(found[recovery.TABLE]).savefig(folder / "stalls.png", dpi=90)
