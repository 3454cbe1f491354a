"""Results as Markdown."""

from collections.abc import Callable

from harness import report
from harness.workloads import START, WORKLOADS

from comparison.contender import VARIANTS
from comparison.cpu_targets import verdict
from comparison.ours import LOCKSTEP
from comparison.results import Result

Columns = dict[str, Callable[[Result], object]]

MATCH: Columns = {
    "Shape": lambda result: result.shape,
    "Precision": lambda result: VARIANTS[result.variant],
}
RATIO: Columns = {
    "Ratio": lambda result: f"{result.ratio:.2f}x",
    "Target": verdict,
    "Rounds": lambda result: min(len(result.ours.runs), len(result.baseline.runs)),
}


def table(caption: str, columns: Columns, results: list[Result]) -> str:
    rows = [[cell(result) for cell in columns.values()] for result in results]
    return f"{caption}\n\n{report.table(list(columns), rows)}"


def roofline_share(result: Result) -> str:
    share = result.ours.roofline_share
    return "" if share is None else f"{share:.0%}"


def ratio_at_roofline(result: Result) -> str:
    share = result.ours.roofline_share
    return "" if share is None else f"{result.ratio / share:.2f}x"


def peer_table(peer: str, results: list[Result]) -> str:
    versions = ", ".join(sorted({result.baseline.version for result in results}))
    columns: Columns = {
        **MATCH,
        "Workload": lambda result: result.title,
        LOCKSTEP: lambda result: f"{result.ours.median:.1f}",
        peer: lambda result: f"{result.baseline.median:.1f}",
        **RATIO,
        "Share of roofline": roofline_share,
        "Ratio at roofline": ratio_at_roofline,
        "Its setting": lambda result: f"`{result.baseline.setting}`",
        "Memory": lambda result: f"{result.ours.memory:.2f}",
    }
    return table(f"Tokens/s against {peer} ({versions}):", columns, results)


def layout_table(results: list[Result]) -> str:
    columns: Columns = {
        **MATCH,
        "Layout": lambda result: result.ours.name,
        "Tokens/s": lambda result: f"{result.ours.median:.1f}",
        "One process, alone": lambda result: f"{result.baseline.median:.1f}",
        **RATIO,
        "Share of roofline": roofline_share,
        "Memory": lambda result: f"{result.ours.memory:.2f}",
    }
    return table("Lockstep's layouts on the rollout job:", columns, results)


def start_table(results: list[Result]) -> str:
    columns: Columns = {
        **MATCH,
        LOCKSTEP: lambda result: f"{result.ours.median:.3f}",
        results[0].baseline.name: lambda result: f"{result.baseline.median:.3f}",
        **RATIO,
    }
    return table("Seconds from start to first token (lower is better):", columns, results)


def order(result: Result) -> tuple[int, str, int]:
    return list(VARIANTS).index(result.variant), result.shape, WORKLOADS.index(result.workload)


def markdown(results: list[Result]) -> str:
    machines = "; ".join(sorted({result.machine for result in results}))
    sections = [
        f"{machines}. Each figure is the median of its rounds.\n"
        "Memory is Lockstep's highest peak over (weights + KV in use + 100 MB).\n"
        "The roofline is of the whole job; the ratio at it is what Lockstep would have at 100%."
    ]
    by_baseline: dict[str, list[Result]] = {result.baseline.name: [] for result in results}
    starts: list[Result] = []
    for result in sorted(results, key=order):
        (starts if result.workload == START else by_baseline[result.baseline.name]).append(result)
    layouts = by_baseline.pop(LOCKSTEP, [])
    sections += [peer_table(peer, rows) for peer, rows in by_baseline.items() if rows]
    if layouts:
        sections.append(layout_table(layouts))
    if starts:
        sections.append(start_table(starts))
    return "\n\n".join(sections)
