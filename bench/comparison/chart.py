"""Draws Lockstep's speed over each peer's as an SVG of bars, with a panel for each shape."""

import sys
from html import escape

from comparison.contender import VARIANTS
from comparison.ours import LOCKSTEP
from comparison.results import Result
from comparison.tables import order
from comparison.workloads import START

LABELS = {
    "prefill": "Prefill",
    "decode1": "Decode, 1 stream",
    "decode8": "Decode, 8 streams",
    "decode64": "Decode, 64 streams",
    "rollout": "Rollout job",
    "group": "Group job",
}
COLOURS = {"bf16": "#2f81f7", "int8": "#d9822b", "avx2": "#8d7bd8"}
MARGIN, ROW, LABEL_WIDTH, PANEL_WIDTH, BAR_WIDTH = 16, 20, 150, 260, 160
LONGEST_BAR = 6  # A larger ratio is cut short, or it would flatten all the other bars.

# The chart has a background of its own, as a page's theme may differ from the browser's.
STYLE = """<style>
text { font: 13px system-ui, sans-serif; fill: #1f2328 }
.title { font-weight: 600 } .page { fill: #fff } line { stroke: #1f2328; stroke-dasharray: 2 2 }
@media (prefers-color-scheme: dark) {
  text { fill: #e6edf3 } .page { fill: #0d1117 } line { stroke: #e6edf3 }
}
</style>"""


def text(x: float, y: float, content: str, style: str = "plain") -> str:
    return f'<text x="{x:.0f}" y="{y + 14:.0f}" class="{style}">{escape(content)}</text>'


def panel_left(index: int) -> int:
    return MARGIN + LABEL_WIDTH + index * PANEL_WIDTH


def bar(x: int, y: int, result: Result, unit: float) -> list[str]:
    width, colour = min(result.ratio, LONGEST_BAR) * unit, COLOURS[result.variant]
    cut = " (cut)" if result.ratio > LONGEST_BAR else ""
    return [
        f'<rect x="{x}" y="{y + 2}" width="{width:.1f}" height="{ROW - 5}" fill="{colour}"/>',
        f'<line x1="{x + unit:.1f}" x2="{x + unit:.1f}" y1="{y}" y2="{y + ROW}"/>',
        text(x + max(width, unit) + 5, y, f"{result.ratio:.2f}x{cut}"),
    ]


def sections(results: list[Result]) -> dict[str, list[Result]]:
    found: dict[str, list[Result]] = {}
    for result in sorted(results, key=lambda r: (r.baseline.name != "llama.cpp", order(r))):
        title = f"{VARIANTS[result.variant]} against {result.baseline.name}"
        found.setdefault(title, []).append(result)
    return found


def svg(all_results: list[Result]) -> str:
    results = [r for r in all_results if r.workload != START and r.baseline.name != LOCKSTEP]
    if not results:
        sys.exit("there is nothing to draw: no result compares a rate with a peer's")
    shapes = list(dict.fromkeys(result.shape for result in results))
    longest = min(LONGEST_BAR, max(result.ratio for result in results))
    unit = BAR_WIDTH / max(1, longest)
    title = "Lockstep's tokens/s over the peer's (dashed: equal)"
    parts = [text(MARGIN, MARGIN, title, "title")]
    y = MARGIN + ROW + ROW // 2
    parts += [text(panel_left(index), y, shape, "title") for index, shape in enumerate(shapes)]
    for heading, members in sections(results).items():
        y += ROW
        parts.append(text(MARGIN, y, heading, "title"))
        for workload, label in LABELS.items():
            if row := [result for result in members if result.workload == workload]:
                y += ROW
                parts.append(text(MARGIN, y, label))
                for result in row:
                    parts += bar(panel_left(shapes.index(result.shape)), y, result, unit)
        y += ROW // 2
    size = f'width="{panel_left(len(shapes)) + MARGIN}" height="{y + ROW + MARGIN // 2}"'
    opening = [f'<svg xmlns="http://www.w3.org/2000/svg" {size}>', f"<title>{title}</title>", STYLE]
    return "\n".join([*opening, f'<rect class="page" {size} rx="6"/>', *parts, "</svg>\n"])
