"""Prints figures as Markdown, under the name of the machine that gave them."""

import os
import platform
import re
from collections.abc import Iterable, Sequence
from pathlib import Path

FEATURES = ["avx2", "avx512f", "avx512_bf16", "avx512_vnni"]


def describe_machine() -> str:
    """A virtual machine often hides the CPU's generation, so the instructions are named too."""
    cpu = Path("/proc/cpuinfo").read_text()
    model = re.search(r"model name\s*: (.*)", cpu)
    features = ", ".join(name.upper() for name in FEATURES if name in cpu.split()) or "no AVX2"
    threads = len(os.sched_getaffinity(0))
    return f"{model[1] if model else platform.machine()} ({features}), {threads} threads"


def table(header: Sequence[str], rows: Iterable[Sequence[object]]) -> str:
    def line(cells: Sequence[object]) -> str:
        texts = (f"{cell:.2f}" if isinstance(cell, float) else str(cell) for cell in cells)
        return f"| {' | '.join(texts)} |"

    return "\n".join(map(line, [header, ["---"] * len(header), *rows]))


def report(figures: dict[str, float]) -> None:
    print(table([describe_machine(), "Measured"], figures.items()))
