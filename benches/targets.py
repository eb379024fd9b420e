"""Sets the medians of one run against the project's targets."""

from __future__ import annotations

import operator
import statistics
from collections.abc import Iterator
from typing import NamedTuple

import checks
import collectives
import goodput
import many_nodes
import overhead
import recovery
import steps
import tenfold
import transfer
from figures import Figures, shown, size_name

# "About ten times."
TENFOLD = 12


class Ratio(NamedTuple):
    measure: str
    value: float
    target: float
    is_least: bool = False

    def row(self) -> str:
        is_met = self.value >= self.target if self.is_least else self.value <= self.target
        bound = f"at {'least' if self.is_least else 'most'} {self.target:g}"
        return (
            f"| {self.measure} | {shown(self.value)} | {bound} | {'yes' if is_met else '**no**'} |"
        )


def _collectives(figures: Figures) -> Iterator[Ratio]:
    def least(table: str, peer: str, low: int, high: int, target: float) -> Ratio:
        rows = [size_name(size) for size in collectives.SIZES if low <= size <= high]
        value = min(
            figures.median(table, r, peer) / figures.median(table, r, "reknit") for r in rows
        )
        name = f"{peer} ÷ {table.removesuffix(' (µs)')}, the least from {rows[0]} to {rows[-1]}"
        return Ratio(name, value, target, is_least=True)

    *one_node, two_nodes = collectives.THROUGH_TORCH
    for table in one_node:
        yield least(table, "Gloo", 0, 64 << 20, 3)
        yield least(table, "Gloo", 0, 128 << 10, 20)
    yield least(one_node[-1], "Gloo", 16 << 20, 64 << 20, 4)
    yield least(collectives.NATIVE, "Open MPI", 1 << 20, 64 << 20, 1.2)
    yield least(collectives.NATIVE, "Open MPI", 0, 512 << 10, 1)
    yield least(two_nodes, "Gloo", 1 << 20, 64 << 20, 1.3)


def _steps(figures: Figures) -> Iterator[Ratio]:
    for model, target in zip(steps.MODELS, (0.9, 1), strict=True):
        ours, theirs = (figures.median(steps.TABLE, model, backend) for backend in steps.COMMANDS)
        yield Ratio(
            f"a step of the {model} ÷ Gloo's".replace("the distil", "distil"), ours / theirs, target
        )


def _overhead(figures: Figures) -> Iterator[Ratio]:
    plain, *loops = overhead.LOOPS
    for model, most in zip(overhead.MODELS, (3, 5), strict=True):
        row = figures.tables[overhead.TABLE][model]
        for loop, target in zip(loops, (most, 25), strict=True):
            ratio = statistics.median(map(operator.truediv, row[loop], row[plain]))
            yield Ratio(f"what {loop} adds, in %: {model}", 100 * (ratio - 1), target)


def _many_nodes(figures: Figures) -> Iterator[Ratio]:
    def real(nodes: int) -> float:
        return figures.median(many_nodes.TABLE, str(nodes), many_nodes.CONNECTIONS)

    def simulated(column: str, nodes: int = 16_384) -> float:
        return figures.median(many_nodes.SIMULATED, str(nodes), column)

    for nodes, target in ((16, 2), (32, 2.5)):
        yield Ratio(f"a node's connections, {nodes} nodes ÷ 4", real(nodes) / real(4), target)
    for column, target in (("a vote (bytes)", 2), ("a recovery (kB)", 64)):
        ratio = simulated(column) / simulated(column, 256)
        yield Ratio(f"simulated, 16,384 nodes ÷ 256: {column}", ratio, target)
    for column, target in (("a vote (ms)", 5), ("the next plan (ms)", 1000)):
        yield Ratio(f"simulated, 16,384 nodes: {column}", simulated(column), target)


def _checks(figures: Figures) -> Iterator[Ratio]:
    for model, target in zip(checks.MODELS, (2, 1), strict=True):
        share = figures.median(checks.TABLE, model, "checks (% of a step)")
        yield Ratio(f"the checks, in % of a step's processor time: {model}", share, target)


def _recovery(figures: Figures) -> Iterator[Ratio]:
    def of(row: str, column: str = "stall") -> float:
        return figures.median(recovery.TABLE, row, column)

    scale_in, grown = of("`scale-in`"), of("`auto`") + of("`auto`", "pause to grow")
    yield Ratio(
        "`scale-in`'s stall ÷ (a step + 20 ms)", scale_in / (of("`scale-in`", "step") + 20), 1
    )
    yield Ratio("`auto`'s stall ÷ a step", of("`auto`", "stall ÷ step"), 1)
    yield Ratio("torchft's stall ÷ `scale-in`'s", of("torchft") / scale_in, 5, True)
    yield Ratio("torchft's stall ÷ `auto`'s with its pause to grow", of("torchft") / grown, 2, True)
    yield Ratio("torchrun's stall ÷ `repair`'s", of("torchrun") / of("`repair`"), 40, True)


def _transfer(figures: Figures) -> Iterator[Ratio]:
    def of(row: str, column: str) -> float:
        return figures.median(transfer.TABLE, row, column)

    yield Ratio(
        "a transfer of 1 GB ÷ a memcpy", of("1 GB", "transfer (ms)") / of("1 GB", "memcpy (ms)"), 3
    )
    for what, column in (("time", "transfer (ms)"), ("memory", "joiner's peak (MB)")):
        yield Ratio(
            f"ten times the state: {what}", of("1 GB", column) / of("100 MB", column), TENFOLD
        )


def _goodput(figures: Figures) -> Iterator[Ratio]:
    kills, calm = (figures.median(goodput.TABLE, "small GPT", kind) for kind in ("kills", "calm"))
    yield Ratio("steps with a kill every 10 s ÷ steps with none", kills / calm, 0.9, True)


def _tenfold(figures: Figures) -> Iterator[Ratio]:
    for name, rows in tenfold.PAIRS.items():
        for column in ("time (ms)", "memory (MB)"):
            small, large = (figures.median(tenfold.TABLE, row, column) for row in rows)
            yield Ratio(f"ten times the {name}: {column.split()[0]}", large / small, TENFOLD)


def markdown(figures: Figures) -> str:
    parts = {
        collectives.NATIVE: _collectives,
        steps.TABLE: _steps,
        overhead.TABLE: _overhead,
        checks.TABLE: _checks,
        recovery.TABLE: _recovery,
        goodput.TABLE: _goodput,
        transfer.TABLE: _transfer,
        tenfold.TABLE: _tenfold,
        many_nodes.TABLE: _many_nodes,
    }
    ratios = (
        it for table, part in parts.items() if table in figures.tables for it in part(figures)
    )
    return "\n".join(
        ["| ratio | measured | target | met |", "|---|--:|--:|---|", *map(Ratio.row, ratios)]
    )
