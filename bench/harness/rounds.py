"""The method of every benchmark: contenders take turns in rounds, and a figure is their median."""

import argparse
import sys
import time
from collections.abc import Callable
from pathlib import Path
from statistics import median
from typing import TypeVar

from harness.programs import BENCH

Name = TypeVar("Name")
Figures = dict[str, float]


def positive(text: str) -> int:
    if int(text) < 1:
        raise argparse.ArgumentTypeError("must be at least 1")
    return int(text)


def argument_parser(description: str | None, rounds: int = 3) -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        description=description, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--rounds", type=positive, default=rounds, help="a claim needs at least 3")
    return parser


def program_parser(description: str | None, rounds: int = 3) -> argparse.ArgumentParser:
    """For a benchmark that runs the `lockstep` program, and not the Python package."""
    parser = argument_parser(description, rounds)
    parser.add_argument("--lockstep", type=Path, default=BENCH.parent / "build/bin/lockstep")
    return parser


def seconds(action: Callable[[], object]) -> float:
    start = time.perf_counter()
    action()
    return time.perf_counter() - start


def medians(
    one_round: Callable[[], dict[Name, float]], rounds: int, warm_up: bool = False
) -> dict[Name, float]:
    """A round measures every contender once, so that a slow spell of the machine hits them all."""
    if warm_up:
        one_round()
    runs = []
    for turn in range(1, rounds + 1):
        runs.append(one_round())
        figures = ", ".join(f"{name}: {value:.4g}" for name, value in runs[-1].items())
        print(f"round {turn} of {rounds}: {figures}", file=sys.stderr)
    return {name: median(run[name] for run in runs) for name in runs[0]}
