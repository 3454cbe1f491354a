"""Draws Lockstep's speed over each peer's as bars, with a panel for each shape."""

import sys
from pathlib import Path

from harness.chart import save
from harness.workloads import START
from matplotlib.figure import Figure

from comparison.contender import VARIANTS
from comparison.ours import LOCKSTEP
from comparison.results import Result
from comparison.tables import order


def label(result: Result) -> str:
    return f"{result.title}, {VARIANTS[result.variant]}, over {result.baseline.name}"


def draw(all_results: list[Result], path: Path) -> None:
    results = [r for r in all_results if r.workload != START and r.baseline.name != LOCKSTEP]
    if not results:
        sys.exit("there is nothing to draw: no result compares a rate with a peer's")
    results.sort(key=order)
    shapes = sorted({result.shape for result in results})
    rows = len(set(map(label, results)))
    figure = Figure(figsize=(3 + 3 * len(shapes), 1 + rows / 4), layout="constrained")
    figure.suptitle("Lockstep's tokens per second over the peer's")
    panels = figure.subplots(1, len(shapes), sharex=True, sharey=True, squeeze=False)[0]
    for shape, panel in zip(shapes, panels, strict=True):
        own = [result for result in results if result.shape == shape]
        colours = [f"C{list(VARIANTS).index(result.variant)}" for result in own]
        bars = panel.barh([label(r) for r in own], [r.ratio for r in own], color=colours)
        panel.bar_label(bars, fmt="%.2fx", padding=2)
        panel.axvline(1, color="black", linestyle=":")
        panel.margins(x=0.25)
        panel.set_title(shape)
    panels[0].invert_yaxis()
    save(figure, path)
