"""Compares Lockstep with its peers, prints Markdown tables, and redraws the chart.

All take turns on each workload, with the same CPUs and a random model of the same shape. A figure
is the median of the rounds. llama.cpp gets its best setting for each workload, and does no
sampling. The other peers run the rollout and group jobs in BF16, sampling as Lockstep does, and
vLLM also runs reasoning, agent and long.

It needs the peers from bench/install_peers, a C++ compiler, and gguf, matplotlib, torch and
transformers in this Python.
"""

import argparse
import os
import sys
from collections import defaultdict
from collections.abc import Iterator
from contextlib import ExitStack
from pathlib import Path

from comparison import chart, results, tables
from comparison.contender import VARIANTS, Contender, Match, Measurement
from comparison.llama_cpp import LlamaCpp
from comparison.ours import LAYOUTS, Lockstep
from comparison.python_peers import PYTHON_PEERS
from comparison.results import Result, Side
from harness.models import CACHE
from harness.programs import BENCH
from harness.report import describe_machine
from harness.rounds import program_parser
from harness.workloads import LONG_WORKLOADS, START, WORKLOADS, read_workloads

PEERS = [LlamaCpp.name, *PYTHON_PEERS]
DEFAULT_SHAPES = [BENCH / "shapes/smollm2-135m", BENCH / "shapes/qwen2.5-0.5b"]
VARIANT_WORKLOADS = {
    "bf16": WORKLOADS,
    "int8": [workload for workload in WORKLOADS if workload != START],
    "avx2": ["rollout", *LONG_WORKLOADS],
}

# By workload, those who take turns on it. Lockstep in one process is the first.
Schedule = dict[str, list[Contender]]


def make_schedule(args: argparse.Namespace, match: Match, workers: ExitStack) -> Schedule:
    others: list[Contender] = [Lockstep(match, args.lockstep, LAYOUTS[n]) for n in args.layouts]
    for name in args.peers:
        if name == LlamaCpp.name:
            others.append(LlamaCpp(match, args.peers_folder))
        else:
            others.append(PYTHON_PEERS[name](match, args.peers_folder, args.peer_dtype, workers))
    ours = Lockstep(match, args.lockstep)
    schedule: Schedule = {}
    for workload in VARIANT_WORKLOADS[match.variant]:
        if workload not in args.workloads:
            continue
        if rivals := [contender for contender in others if contender.takes(workload)]:
            schedule[workload] = [ours, *rivals]
        if absent := [peer.name for peer in others[len(args.layouts) :] if peer not in rivals]:
            print(f"{match.variant} {workload} runs without {', '.join(absent)}", file=sys.stderr)
    for contender in [ours, *others]:
        if workloads := [name for name, field in schedule.items() if contender in field]:
            contender.prepare(workloads)
    return schedule


def pair_up(match: Match, workload: str, runs: dict[str, list[Measurement]]) -> Iterator[Result]:
    ours, *others = (Side.of(name, measurements) for name, measurements in runs.items())
    layout_names = [layout.name for layout in LAYOUTS.values()]
    machine = describe_machine()
    for other in others:
        first, baseline = (other, ours) if other.name in layout_names else (ours, other)
        yield Result(
            match.shape.name, match.variant, workload, first, baseline, machine, match.scale
        )


def take_turns(match: Match, schedule: Schedule, rounds: int) -> Iterator[list[Result]]:
    """Yields a workload's results so far after each measurement."""
    runs: dict[str, dict[str, list[Measurement]]] = {name: defaultdict(list) for name in schedule}
    for turn in range(1, rounds + 1):
        for workload, field in schedule.items():
            for contender in field:
                run = contender.measure(workload)
                runs[workload][contender.name].append(run)
                label = f"{match.shape.name} {match.variant} {workload} {turn}/{rounds}"
                print(f"{label}: {contender.name} {run.value:.4g}", file=sys.stderr)
                yield list(pair_up(match, workload, runs[workload]))


def compare(args: argparse.Namespace) -> Iterator[list[Result]]:
    # Every program inherits these CPUs, so a busy neighbour competes for the same ones.
    os.sched_setaffinity(0, sorted(os.sched_getaffinity(0))[: args.threads])
    workloads = read_workloads(args.lockstep, args.scale)
    for shape in args.shapes:
        for variant in args.precisions:
            match = Match(shape, variant, args.threads, args.scale, workloads)
            with ExitStack() as workers:
                schedule = make_schedule(args, match, workers)
                yield from take_turns(match, schedule, 0 if args.prepare else args.rounds)


def shape_folder(name: str) -> Path:
    for folder in (BENCH / "shapes" / name, Path(name)):
        if (folder / "config.json").exists():
            return folder.resolve()
    raise argparse.ArgumentTypeError(f"{name} is neither in bench/shapes nor has a config.json")


def make_parser() -> argparse.ArgumentParser:
    parser = program_parser(__doc__)
    add = parser.add_argument
    add("--peers-folder", type=Path, default=CACHE / "peers", help="see bench/install_peers")
    add("--shapes", nargs="+", type=shape_folder, default=DEFAULT_SHAPES, help="names or folders")
    add("--workloads", nargs="+", choices=WORKLOADS, default=WORKLOADS)
    add("--scale", type=float, default=1, help="shorten prompts and samples to this share")
    add("--precisions", nargs="+", choices=VARIANTS, default=list(VARIANTS))
    add("--peers", nargs="*", choices=PEERS, default=PEERS)
    add(
        "--peer-dtype",
        choices=["bfloat16", "float32"],
        default="bfloat16",
        help="of the peers but llama.cpp; float32 can be faster on a CPU without BF16 instructions",
    )
    add("--layouts", nargs="*", choices=LAYOUTS, default=list(LAYOUTS), help="on the rollout job")
    add("--threads", type=int, default=2, help="in all, shared among the ranks")
    add("--results", type=Path, help="a JSON file; a result replaces its like, and others stay")
    add("--chart", type=Path, nargs="?", const=BENCH.parent / "docs/speed.svg", help="an SVG file")
    only = parser.add_mutually_exclusive_group()
    only.add_argument("--prepare", action="store_true", help="only fill the caches of models")
    only.add_argument("--redraw", action="store_true", help="only report what --results holds")
    return parser


def parse_arguments() -> argparse.Namespace:
    parser = make_parser()
    args = parser.parse_args()
    cpus = len(os.sched_getaffinity(0))
    if args.redraw:
        if not (args.results and args.results.exists()):
            parser.error("--redraw needs an existing --results file")
    elif not args.lockstep.exists():
        parser.error(f"{args.lockstep} is missing: build it, or pass --lockstep")
    elif not 1 <= args.threads <= cpus:
        parser.error(f"--threads must be from 1 to the {cpus} CPUs that this process may use")
    elif any(args.threads % (LAYOUTS[name].tp * LAYOUTS[name].dp) for name in args.layouts):
        parser.error("--threads must divide evenly among the ranks of each layout")
    return args


def main() -> None:
    args = parse_arguments()
    known = results.load(args.results) if args.results and args.results.exists() else []
    for latest in [] if args.redraw else compare(args):
        known = results.merge(known, latest)
        if args.results:  # At once, so that an interrupted run loses little.
            results.save(known, args.results)
    if args.prepare:
        return
    if not known:
        sys.exit("none of these peers and layouts runs these workloads at these precisions")
    print(tables.markdown(known))
    if args.chart:
        chart.draw(known, args.chart)


if __name__ == "__main__":
    main()
